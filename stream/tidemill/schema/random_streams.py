"""The independent random streams that are derived from `engine.seed`."""

from enum import IntEnum


class RandomStream(IntEnum):
    """One use of the seed. The values are part of every stored model's results, so they never change."""

    SAMPLER = 0
    SAMPLE = 1
    HOLDOUT = 2
    REPLICAS = 3
    REBUILD = 4
    TREES = 5

    def derive_seed(self, seed: int) -> int:
        """Return this stream's seed for the run's `seed`."""
        return seed ^ (self << 56)
