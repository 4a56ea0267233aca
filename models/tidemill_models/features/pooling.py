"""The pooling of shards' numeric scales."""

from typing import Any, NamedTuple

import numpy as np

from tidemill_models.features.rows import Kind
from tidemill_models.types import F64, U32


class Rescaling(NamedTuple):
    """For each numeric feature, a shard's z-score is `factors` times the merged one, plus a mean `shifts`."""

    feature_hashes: U32
    factors: F64
    shifts: F64


def pool_moments(pooled: Any, shards: Any) -> None:
    """`count` stays that of the largest shard, since all shards share the history before the last merge."""
    indices = np.flatnonzero((shards["count"].sum(axis=0) > 0) & (pooled["kind"] == Kind.NUMBER))
    shards = shards[:, indices]
    largest = shards[shards["count"].argmax(axis=0), np.arange(len(indices))]
    weights = shards["count"] / shards["count"].sum(axis=0)
    # Centring on one shard's mean keeps a constant column exactly constant.
    deviations = np.where(weights > 0, shards["mean"] - largest["mean"], 0)
    shift = (weights * deviations).sum(axis=0)
    mean = largest["mean"] + shift
    std = np.sqrt((weights * (shards["std"] ** 2 + (deviations - shift) ** 2)).sum(axis=0))
    for field in ("count", "mean_exponent", "min_knot", "knot_shift"):
        pooled[field][indices] = largest[field]
    pooled["mean"][indices], pooled["std"][indices] = mean, std
    pooled["inverse_std"][indices] = np.divide(1, std, out=np.zeros(len(std)), where=std > 1e-12 * abs(mean))


def compute_rescaling(shard: Any, position: int, pooled: Any) -> Rescaling:
    has_scale = (shard["inverse_std"] > 0) & (pooled["inverse_std"] > 0)
    shard, pooled = shard[has_scale], pooled[has_scale]
    # A row in which the number is missing has no z-score under either scale.
    present_fraction = np.minimum(shard["present_count"] / np.maximum(position - shard["first_row"], 1), 1)
    shifts = (pooled["mean"] - shard["mean"]) * shard["inverse_std"] * present_fraction
    return Rescaling(shard["seed"].astype(np.uint32), shard["inverse_std"] * pooled["std"], shifts)
