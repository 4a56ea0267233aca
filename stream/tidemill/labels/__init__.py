"""The windowed join of events with delayed labels."""
