"""`--workers`: the same engine in several Ray actors, whose models are merged."""
