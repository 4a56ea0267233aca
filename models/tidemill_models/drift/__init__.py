"""Drift scores and incidents, in fixed memory."""
