"""The deterministic core: a step in, an output out. It has no source or sink."""
