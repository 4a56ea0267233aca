"""The meaning of an event's columns: selection, label encoding, event time and validation."""
