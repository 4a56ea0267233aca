"""Sampling of rows, for training and for storage."""
