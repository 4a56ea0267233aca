"""Readers that decode files, pipes and messages into record batches."""
