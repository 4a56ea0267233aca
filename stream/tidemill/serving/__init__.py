"""Scoring over HTTP, from the snapshots of a run directory."""
