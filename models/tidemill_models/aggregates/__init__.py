"""Exponentially decayed history for each key."""
