"""Prequential metrics in fixed memory."""
