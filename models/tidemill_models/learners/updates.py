"""The weight update rules. `head` is a class index, added to feature hashes, or 0 for a single margin.

Kalman, the default: an extended Kalman filter with a diagonal covariance. A slot holds a weight and its
variance per lane. A weight's step is proportional to its variance, so rare features adapt fast and common
ones converge. Process noise adds variance back, discounting old rows. Priors and noise increase by lane.

FTRL-Proximal (McMahan and others, 2013), for penalised models: weights can be exactly zero. A slot holds a
feature's sum of descent directions and its sum of curvatures, for four learning rates. The penalties grow
with the row count, which puts them on glmnet's scale.

Factorization machine: the pairwise term uses the Kalman update. A second table holds each feature's vector,
four factors per slot, as its difference from a hashed initial value.
"""

import math
from typing import Any

import numpy as np

from tidemill_models.features.rows import SparseRows
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.learners import simd
from tidemill_models.learners.simd import (
    LANE_COUNT,
    Lanes,
    load,
    maximum,
    multiply_add,
    replace_zeros,
    splat,
    sqrt,
    store,
)
from tidemill_models.learners.table import (
    MAX_PREFETCHED_FEATURES,
    SLOT_SIZE,
    get_prefetch_end,
    get_slot_offset,
)
from tidemill_models.types import F32, F64, U32

_PRIOR_VARIANCES = np.array([0.02, 0.1, 0.8, 1.5], np.float32)
_PROCESS_NOISES = np.array([1e-9, 1e-5, 2e-4, 1.5e-2], np.float32)
_REFERENCE_WIDTH = 32
"""The priors and noises above apply to rows with this many features, and are scaled down for wider rows."""

_INTERCEPT_PRIOR_VARIANCE = 2.0
_INTERCEPT_NOISES = np.array([1e-7, 1e-3, 1e-4, 1.0], np.float32)
_PENALISED_INTERCEPT_NOISE = 1e-5

PENALTY = np.dtype(
    [
        ("l1", np.float64),
        ("l2", np.float64),
        ("noise_multiple", np.float64),  # an extra threshold, in standard deviations of a null feature's sum
        ("row_count", np.int64),
        ("weight_sum", np.float32, LANE_COUNT),
        ("squared_steps", np.float32, LANE_COUNT),
        ("curvatures", np.float32, LANE_COUNT),
        ("exact_weight_sum", np.float64, LANE_COUNT),
        ("scratch", np.float32, LANE_COUNT),
    ]
)
_INVERSE_RATES = np.array([1 / 0.03, 1 / 0.12, 1 / 0.5, 1 / 2], np.float32)
HALVING_INTERVAL_ROWS = 1 << 21

_INITIAL_FACTORS = np.random.RandomState(0).standard_normal(4096 + LANE_COUNT).astype(np.float32)
_INITIAL_FACTOR_SCALE = 0.3
_PAIRWISE_PRIOR_VARIANCE = 0.5


@inline_kernel
def _prefetch_slot(table: F32, feature_hash: int) -> None:
    prefetch(get_address(table, get_slot_offset(table, feature_hash)))


@inline_kernel
def _get_width_scale(rows: SparseRows, row: int) -> float:
    return float(_REFERENCE_WIDTH / (rows.ends[row] - rows.starts[row] + 1))


@inline_kernel
def _predict_kalman(table: F32, rows: SparseRows, row: int, next_row: int, head: int) -> tuple[Lanes, Lanes]:
    """Prefetching `next_row` in the same loop overlaps its cache and TLB misses with the arithmetic."""
    start, count = rows.starts[row], rows.ends[row] - rows.starts[row]
    next_row = min(next_row, len(rows.starts) - 1)
    next_start, next_end = rows.starts[next_row], get_prefetch_end(rows, next_row)
    if count > MAX_PREFETCHED_FEATURES:  # A wide row prefetches its own later features instead.
        next_start = next_end = start + MAX_PREFETCHED_FEATURES // 8
    next_start = min(next_start, len(rows.feature_hashes) - count)
    prior = load(_PRIOR_VARIANCES, 0) * math.sqrt(_get_width_scale(rows, row))
    margin, variance = splat(0.0), splat(0.0)
    for step in range(count):
        _prefetch_slot(table, rows.feature_hashes[np.uint64(next_start + step)] + head)
        index = np.uint64(start + step)
        offset, value = get_slot_offset(table, rows.feature_hashes[index] + head), splat(rows.values[index])
        # These are not fused, so that a stored model's predictions keep every bit.
        margin = margin + load(table, offset) * value
        square = multiply_add(value, value, 0.0)  # A product would be computed as a scalar, then broadcast.
        variance = variance + replace_zeros(load(table, offset + LANE_COUNT), prior) * square
    for step in range(count, next_end - next_start):
        _prefetch_slot(table, rows.feature_hashes[np.uint64(next_start + step)] + head)
    return margin, variance


@inline_kernel
def _kalman_update(
    table: F32, offset: int, prior: Lanes, value: Lanes, step: Lanes, gain: Lanes, noise: Lanes
) -> None:
    """Update the weight and variance at `offset`. `step` and `gain` are the damped gradient and curvature."""
    weight, variance = load(table, offset), replace_zeros(load(table, offset + LANE_COUNT), prior)
    covariance = variance * value
    posterior_variance = variance * maximum(multiply_add(covariance * value, gain * -1, 1.0), 0.01)
    store(table, offset, multiply_add(covariance, step * -1, weight))
    store(table, offset + LANE_COUNT, multiply_add(noise * value, value, posterior_variance))


@inline_kernel
def _train_kalman(
    table: F32, rows: SparseRows, row: int, head: int, step: Lanes, gain: Lanes, curvature: Lanes
) -> None:
    prior = load(_PRIOR_VARIANCES, 0) * math.sqrt(_get_width_scale(rows, row))
    noise = load(_PROCESS_NOISES, 0) * curvature * _get_width_scale(rows, row)
    for index in range(np.uint64(rows.starts[row]), np.uint64(rows.ends[row])):
        offset, value = get_slot_offset(table, rows.feature_hashes[index] + head), splat(rows.values[index])
        _kalman_update(table, offset, prior, value, step, gain, noise)


@inline_kernel
def prefetch_row(table: F32, rows: SparseRows, row: int) -> None:
    """Prefetch the slots of `row`, if it exists, into the CPU cache."""
    if row < len(rows.starts):
        for index in range(np.uint64(rows.starts[row]), np.uint64(get_prefetch_end(rows, row))):
            _prefetch_slot(table, rows.feature_hashes[index])


@inline_kernel
def _get_penalty_terms(penalty: Any) -> tuple[Lanes, Lanes, Lanes]:
    """Return the fixed threshold, the threshold per square root of curvature, and the ridge term."""
    weight_sum = load(penalty.weight_sum, 0)
    dispersion = load(penalty.squared_steps, 0) / maximum(load(penalty.curvatures, 0), 1e-30)
    return weight_sum * penalty.l1, sqrt(dispersion) * penalty.noise_multiple, weight_sum * penalty.l2


@inline_kernel
def _read_ftrl_slot(table: F32, offset: int, terms: tuple[Lanes, Lanes, Lanes]) -> tuple[Lanes, Lanes, Lanes]:
    """Return the weight at `offset`, its learning rate, and the gradient needed to make it non-zero."""
    descent, sqrt_curvature = load(table, offset), sqrt(load(table, offset + LANE_COUNT))
    threshold = terms[0] + terms[1] * (0.5 + sqrt_curvature)
    rate = 1 / ((1 + sqrt_curvature) * load(_INVERSE_RATES, 0) + terms[2])
    weight = (descent - maximum(0 - threshold, simd.minimum(descent, threshold))) * rate
    return weight, rate, threshold - simd.absolute(descent)


@noinline_kernel
def _predict_ftrl(table: F32, penalty: Any, rows: SparseRows, row: int, head: int) -> tuple[Lanes, Lanes]:
    """Return the margin of `row`, and its change per unit of gradient."""
    terms, margin, sensitivity = _get_penalty_terms(penalty), splat(0.0), splat(0.0)
    for index in range(rows.starts[row], rows.ends[row]):
        value = splat(rows.values[index])
        weight, rate, slack = _read_ftrl_slot(
            table, get_slot_offset(table, rows.feature_hashes[index] + head), terms
        )
        excess = maximum(simd.absolute(value) - maximum(slack, 0.0), 0.0)
        margin, sensitivity = margin + weight * value, sensitivity + rate * excess * simd.absolute(value)
    return margin, sensitivity


@noinline_kernel
def _train_ftrl(
    table: F32, penalty: Any, rows: SparseRows, row: int, head: int, step: Lanes, gain: Lanes
) -> None:
    terms = _get_penalty_terms(penalty)
    for index in range(rows.starts[row], rows.ends[row]):
        offset, value = get_slot_offset(table, rows.feature_hashes[index] + head), splat(rows.values[index])
        weight, old_curvature = _read_ftrl_slot(table, offset, terms)[0], load(table, offset + LANE_COUNT)
        new_curvature = old_curvature + gain * value * value
        proximal_term = (sqrt(new_curvature) - sqrt(old_curvature)) * load(_INVERSE_RATES, 0) * weight
        store(table, offset, load(table, offset) - step * value + proximal_term)
        store(table, offset + LANE_COUNT, new_curvature)
    store(penalty.squared_steps, 0, load(penalty.squared_steps, 0) + step * step)
    store(penalty.curvatures, 0, load(penalty.curvatures, 0) + gain)


@noinline_kernel
def accumulate_penalty(table: F32, penalty: Any, row_weight: Lanes) -> None:
    """Add `row_weight` to `penalty`. Sums are halved periodically, so that float32 still resolves one row."""
    penalty.row_count += 1
    decay = 1.0
    if penalty.row_count % HALVING_INTERVAL_ROWS == 0:
        decay = 0.5
        for offset in range(0, len(table), SLOT_SIZE):
            if simd.reduce_sum(load(table, offset + LANE_COUNT)) > 0:
                store(table, offset, load(table, offset) * decay)
                store(table, offset + LANE_COUNT, load(table, offset + LANE_COUNT) * decay**2)
        store(penalty.squared_steps, 0, load(penalty.squared_steps, 0) * decay**2)
        store(penalty.curvatures, 0, load(penalty.curvatures, 0) * decay**2)
    store(penalty.scratch, 0, row_weight)
    for lane in range(LANE_COUNT):
        penalty.exact_weight_sum[lane] = (penalty.exact_weight_sum[lane] + penalty.scratch[lane]) * decay
        penalty.weight_sum[lane] = penalty.exact_weight_sum[lane]


@kernel
def compute_ftrl_weights(table: F32, penalties: Any, lane_weights: F32, feature_hashes: U32) -> F64:
    """Return the weight of each of `feature_hashes`, averaged over the lanes by `lane_weights`."""
    terms, weights = _get_penalty_terms(penalties[0]), np.empty(len(feature_hashes))
    for index in range(len(feature_hashes)):
        weight = _read_ftrl_slot(table, get_slot_offset(table, feature_hashes[index]), terms)[0]
        weights[index] = simd.reduce_sum(weight * load(lane_weights, 0))
    return weights


@inline_kernel
def predict_margin(
    table: F32, intercepts: F32, penalties: Any, rows: SparseRows, row: int, next_row: int, head: int
) -> tuple[Lanes, Lanes]:
    """Return the linear margin of `row` and its variance, and prefetch `next_row`, which need not exist.

    `penalties` is a `PENALTY` array, or None.
    """
    if penalties is None:
        margin, variance = _predict_kalman(table, rows, row, next_row, head)
    else:
        if head == 0:
            prefetch_row(table, rows, next_row)
        margin, variance = _predict_ftrl(table, penalties[0], rows, row, head)
    offset = head * SLOT_SIZE
    intercept_variance = replace_zeros(load(intercepts, offset + LANE_COUNT), _INTERCEPT_PRIOR_VARIANCE)
    return margin + load(intercepts, offset), variance + intercept_variance


@inline_kernel
def update_weights(
    table: F32,
    intercepts: F32,
    penalties: Any,
    rows: SparseRows,
    row: int,
    head: int,
    derivatives: tuple[Lanes, Lanes, Lanes],
    variance: Lanes,
    shrinkage: Lanes,
    weight: float,
    gain_scale: float,
) -> Lanes:
    """Take one step, damped so that no row `weight` overshoots the label, and return the damped weight.

    `gain_scale` multiplies the decrease in the weights' variances. The intercept is never penalised.
    """
    gradient, curvature, curvature_bound = derivatives
    damped_weight = weight / (1 + curvature_bound * variance * shrinkage * weight)
    step, gain = gradient * damped_weight, curvature * shrinkage * damped_weight
    information = curvature * min(weight, 4.0)
    if penalties is None:
        _train_kalman(table, rows, row, head, step, gain * gain_scale, information)
        noise = load(_INTERCEPT_NOISES, 0) * information
    else:
        _train_ftrl(table, penalties[0], rows, row, head, step, gain)
        noise = information * _PENALISED_INTERCEPT_NOISE
    _kalman_update(intercepts, head * SLOT_SIZE, _INTERCEPT_PRIOR_VARIANCE, splat(1.0), step, gain, noise)
    return damped_weight


@inline_kernel
def _get_factor_prior(sums: F32, rows: SparseRows, row: int) -> float:
    width = max(rows.ends[row] - rows.starts[row], 2)
    return float((_PAIRWISE_PRIOR_VARIANCE / (len(sums) * width * (width - 1) / 2)) ** 0.5)


@inline_kernel
def _read_factors(table: F32, key: int, prior: float) -> Lanes:
    initial = load(_INITIAL_FACTORS, ((key * 0x9E3779B1) >> 20) & 4095) * (_INITIAL_FACTOR_SCALE * prior**0.5)
    return load(table, get_slot_offset(table, key)) + initial


@noinline_kernel
def predict_pairwise(table: F32, sums: F32, rows: SparseRows, row: int) -> float:
    """Return the pairwise term of `row`. Write each factor's sum to `sums`, for `update_factors`."""
    prior, term = _get_factor_prior(sums, rows, row), 0.0
    for block in range(len(sums) // LANE_COUNT):
        total, squares = splat(0.0), splat(0.0)
        for index in range(rows.starts[row], rows.ends[row]):
            product = _read_factors(table, rows.feature_hashes[index] + block, prior) * rows.values[index]
            total, squares = total + product, squares + product * product
        store(sums, block * LANE_COUNT, total)
        term += simd.reduce_sum(total * total - squares) / 2
    return term


@noinline_kernel
def update_factors(
    table: F32, sums: F32, rows: SparseRows, row: int, gradient: float, curvature: float, variance: float
) -> None:
    """Update the factors of `row`. A first pass adds their variance to `variance`, the linear term's."""
    prior = _get_factor_prior(sums, rows, row)
    for is_update_pass in (False, True):
        damping = 1 / (1 + curvature * variance)
        step, gain = splat(gradient * damping), splat(curvature * damping)
        for block in range(len(sums) // LANE_COUNT):
            for index in range(rows.starts[row], rows.ends[row]):
                key, value = rows.feature_hashes[index] + block, rows.values[index]
                offset = get_slot_offset(table, key)
                slope = (load(sums, block * LANE_COUNT) - _read_factors(table, key, prior) * value) * value
                if is_update_pass:
                    _kalman_update(table, offset, prior, slope, step, gain, splat(0.0))
                else:
                    factor_variance = replace_zeros(load(table, offset + LANE_COUNT), prior)
                    variance += simd.reduce_sum(factor_variance * slope * slope)
