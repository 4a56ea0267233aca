"""Kafka as a source and a sink, exactly once."""
