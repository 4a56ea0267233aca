"""Output files that can be truncated to the position stored in a snapshot."""
