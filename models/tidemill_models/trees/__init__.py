"""Boosted trees on the values of columns: fitted by LightGBM, and stored and scored as arrays."""
