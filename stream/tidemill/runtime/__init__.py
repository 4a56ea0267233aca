"""Drives the engine: checkpoints, the run loop, and the jobs that run in one process."""
