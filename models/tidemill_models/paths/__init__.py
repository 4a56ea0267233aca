"""Regularisation paths: a block coordinate descent solver and the term types that it selects from."""
