"""The run directory: snapshots, operator commands and spill files."""
