"""Regularisation paths on tables: from labelled rows to a fitted model and its report."""
