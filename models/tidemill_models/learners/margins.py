"""The lane margins of one row, which live and frozen scoring share."""

import math
from typing import Any

from tidemill_models.features.rows import SparseRows
from tidemill_models.jit import inline_kernel
from tidemill_models.learners import losses, updates
from tidemill_models.learners.losses import HINGE, LOGISTIC, MAX_MARGIN, SQUARED
from tidemill_models.learners.simd import LANE_COUNT, Lanes, exp, load, maximum, reduce_sum, splat, store
from tidemill_models.types import F32, F64


@inline_kernel
def get_offsets(statistics: Any) -> tuple[float, float]:
    """Return the origin of the labels and the base margin within the lanes.

    Lanes are float32, so in regression they exclude the label mean, which may far exceed the std.
    """
    origin = statistics.base_margin if statistics.loss == SQUARED else 0.0
    return origin, 0.0 if statistics.loss == HINGE else statistics.base_margin - origin


@inline_kernel
def get_factor_scale(statistics: Any) -> float:
    return math.sqrt(statistics.variance) if statistics.loss == SQUARED else 1.0


@inline_kernel
def compute_lanes(
    table: F32,
    intercepts: F32,
    statistics: Any,
    penalties: Any,
    factor_table: Any,
    factor_sums: Any,
    rows: SparseRows,
    row: int,
    next_row: int,
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the margins of `row` after shrinkage, their variances, and the shrinkage factors.

    The weights of `next_row` are prefetched.
    """
    lanes, variance = updates.predict_margin(table, intercepts, penalties, rows, row, next_row, 0)
    if factor_table is not None:
        lanes = lanes + get_factor_scale(statistics) * updates.predict_pairwise(
            factor_table, factor_sums, rows, row
        )
    shrinkage = losses.get_shrinkage(statistics.loss, variance) if penalties is None else splat(1.0)
    return (lanes + get_offsets(statistics)[1]) * shrinkage, variance, shrinkage


@inline_kernel
def compute_class_lanes(
    table: F32,
    intercepts: F32,
    penalties: Any,
    rows: SparseRows,
    row: int,
    class_counts: tuple[int, int],
    lanes: F32,
    variances: F32,
) -> Lanes:
    """Fill `lanes` and `variances` by class, and return the shrinkage. `class_counts` are (known, all)."""
    (known_count, class_count), mean_variance = class_counts, splat(0.0)
    for head in range(class_count):
        margin, variance = updates.predict_margin(table, intercepts, penalties, rows, row, row + 1, head)
        store(lanes, head * LANE_COUNT, margin)
        store(variances, head * LANE_COUNT, variance)
        if head < known_count:
            mean_variance = mean_variance + variance / known_count
    shrinkage = losses.get_shrinkage(LOGISTIC, mean_variance) if penalties is None else splat(1.0)
    for head in range(class_count):
        store(lanes, head * LANE_COUNT, load(lanes, head * LANE_COUNT) * shrinkage)
    return shrinkage


@inline_kernel
def mix_classes(lanes: F32, lane_weights: F32, class_count: int, probabilities: F64, row: int) -> None:
    """Write the softmax of the first `class_count` mixed margins to `probabilities[row]`, padded with 0."""
    normaliser, max_margin = 0.0, -math.inf
    for head in range(class_count):
        probabilities[row, head] = reduce_sum(load(lanes, head * LANE_COUNT) * load(lane_weights, 0))
        max_margin = max(max_margin, probabilities[row, head])
    for head in range(class_count):
        probabilities[row, head] = math.exp(probabilities[row, head] - max_margin)
        normaliser += probabilities[row, head]
    for head in range(probabilities.shape[1]):
        probabilities[row, head] = probabilities[row, head] / normaliser if head < class_count else 0.0


@inline_kernel
def apply_softmax(lanes: F32, class_count: int) -> None:
    """Replace the margins of the first `class_count` classes in `lanes` by probabilities."""
    max_margin, total = splat(-math.inf), splat(0.0)
    for head in range(class_count):
        max_margin = maximum(max_margin, load(lanes, head * LANE_COUNT))
    for head in range(class_count):
        exponential = exp(maximum(load(lanes, head * LANE_COUNT) - max_margin, -MAX_MARGIN))
        store(lanes, head * LANE_COUNT, exponential)
        total = total + exponential
    for head in range(class_count):
        store(lanes, head * LANE_COUNT, load(lanes, head * LANE_COUNT) / total)


@inline_kernel
def compute_class_losses(lanes: F32, label: int, scratch: F32) -> Lanes:
    """Return each lane's log loss for class `label`, given the probabilities in `lanes`."""
    for lane in range(LANE_COUNT):
        scratch[lane] = math.log(lanes[label * LANE_COUNT + lane])
    return 0 - load(scratch, 0)
