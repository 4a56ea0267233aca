"""The command line. Each command imports its implementation lazily, so that `--help` is fast."""
