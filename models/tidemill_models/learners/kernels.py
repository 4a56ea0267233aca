"""The row loops that predict, sample and train: one for single-margin models and one for softmax.

Numba prunes the branches on an argument that is None, so the default model compiles only what it uses.
"""

import math
from typing import Any

import numpy as np

from tidemill_models.jit import in_place_kernel, inline_kernel, kernel
from tidemill_models.learners import losses, mixing, updates
from tidemill_models.learners.frozen import FrozenState
from tidemill_models.learners.frozen_kernels import (
    prefetch_inputs,
    score_linear_segment,
    score_softmax_segment,
)
from tidemill_models.learners.losses import HINGE, POISSON, SQUARED, sigmoid
from tidemill_models.learners.margins import (
    apply_softmax,
    compute_class_lanes,
    compute_class_losses,
    compute_lanes,
    get_factor_scale,
    get_offsets,
    mix_classes,
)
from tidemill_models.learners.mixing import calibrate_margin, mix_lanes
from tidemill_models.learners.protocol import CACHE_WIDTH, LearnerBatch
from tidemill_models.learners.simd import LANE_COUNT, Lanes, load, splat, store
from tidemill_models.learners.undo import UndoLog
from tidemill_models.randomness import draw_uniform
from tidemill_models.sampling.acceptance import compute_acceptance
from tidemill_models.types import F32, F64

# The columns of the prediction cache after the lane margins.
_MIXED_MARGIN, _TREND, _INTERCEPT = 4, 5, 6
_MAX_MIXER_WEIGHT = 20.0
_PREFETCH_ROWS, _INPUT_PREFETCH_ROWS = 3, 10


@inline_kernel
def _recalibrate_prediction(mixer: Any, statistics: Any, cached: Any, offset: float) -> float:
    """Apply the current calibration to a `cached` margin, since delayed feedback would oscillate."""
    mixed_margin, trend, intercept = cached
    margin = intercept + calibrate_margin(mixer, float(mixed_margin), float(trend)) + offset
    return losses.apply_inverse_link(statistics.loss, margin)


@inline_kernel
def _update_calibration(
    mixer: Any, statistics: Any, cached: Any, prediction: float, current: float, label: float, weight: float
) -> None:
    """`prediction` is from the `cached` values of prediction time, and `current` from the weights now."""
    (mixed_margin, trend, _), scale = cached, 1.0
    residual, current_residual = label - prediction, label - current
    dispersion = losses.get_dispersion(statistics)
    if statistics.loss == SQUARED:
        residual = losses.clip_residual(statistics, residual)
        current_residual, scale = losses.clip_residual(statistics, current_residual), math.sqrt(dispersion)
    trend_residual = residual / (prediction + label + 1) if statistics.loss == POISSON else residual
    weight /= dispersion
    mixing.update_slopes(mixer, weight * residual, float(mixed_margin), float(trend), trend_residual)
    mixing.update_intercept(mixer, weight * current_residual, scale)


@in_place_kernel
def run_linear(
    table: F32,
    intercepts: F32,
    label_statistics: Any,
    mixers: Any,
    penalties: Any,
    factor_table: Any,
    factor_sums: Any,
    samplers: Any,
    pilots: Any,
    frozen_state: FrozenState,
    undo_log: UndoLog,
    batch: LearnerBatch,
    margins: F64,
    predictions: F64,
    acceptances: F64,
    frozen_predictions: F64,
) -> None:
    """Fill the last four arrays. `pilots` are the probabilities to sample by, or None for the model's."""
    statistics, mixer, rows, cache = label_statistics[0], mixers[0], batch.rows, batch.prediction_cache
    segment_stop = 0
    for row in range(len(margins)):
        if row == segment_stop:
            segment_stop = score_linear_segment(
                frozen_state,
                undo_log,
                table,
                intercepts,
                label_statistics,
                penalties,
                factor_table,
                factor_sums,
                batch,
                row,
                frozen_predictions,
            )
        (origin, base_margin), scale = get_offsets(statistics), get_factor_scale(statistics)
        next_row = row + _PREFETCH_ROWS
        prefetch_inputs(batch, min(row + _INPUT_PREFETCH_ROWS, len(margins) - 1))
        lanes, variance, shrinkage = compute_lanes(
            table, intercepts, statistics, penalties, factor_table, factor_sums, rows, row, next_row
        )
        mixed_margin = mix_lanes(mixer, lanes) - base_margin
        intercept = base_margin + mixer.calibration_intercept
        margin = intercept + calibrate_margin(mixer, mixed_margin, mixer.trend)
        prediction = losses.apply_inverse_link(statistics.loss, origin + margin)
        margins[row], predictions[row], acceptances[row] = origin + margin, prediction, 0.0
        index, label, weight = batch.cache_indices[row], batch.labels[row], batch.weights[row]
        is_new = math.isnan(cache[index, _INTERCEPT])
        if is_new:
            store(cache, index * CACHE_WIDTH, lanes)
            cache[index, _MIXED_MARGIN], cache[index, _TREND] = mixed_margin, mixer.trend
            cache[index, _INTERCEPT] = intercept
        if math.isnan(label) or weight == 0:
            continue

        acceptance, offset, unsampled_weight = 1.0, 0.0, weight
        if samplers is not None and statistics.row_count >= samplers[0].warm_up:
            pilot, base_rate = prediction, sigmoid(statistics.base_margin)
            if pilots is not None:
                pilot = pilots[row]
            acceptance, offset, correction = compute_acceptance(samplers[0], pilot, label, base_rate)
            # An offset would change the optimum of a penalised or a hinge fit. Weights do not.
            if penalties is not None or statistics.loss == HINGE:
                offset, correction = 0.0, 1 / acceptance
            weight *= correction
        losses.update_label_statistics(statistics, label, unsampled_weight, prediction)
        if samplers is not None and draw_uniform(samplers[0].seed, batch.positions[row]) >= acceptance:
            continue
        acceptances[row] = acceptance
        if statistics.loss == SQUARED and statistics.variance == 0:
            continue

        label -= origin
        weight *= statistics.row_count / statistics.weight_sum
        slopes = losses.compute_derivatives(statistics, lanes + offset, label)
        effective_weight = weight * losses.get_row_precision(statistics) if penalties is None else weight
        if factor_table is not None and scale > 0:
            gradient = effective_weight * mix_lanes(mixer, slopes[0]) / scale
            curvature = effective_weight * mix_lanes(mixer, slopes[2])
            mixed_variance = mix_lanes(mixer, variance)
            updates.update_factors(factor_table, factor_sums, rows, row, gradient, curvature, mixed_variance)
        lane_losses = losses.compute_lane_losses(statistics, load(cache, index * CACHE_WIDTH) + offset, label)
        mixer_weight = weight if penalties is not None else min(weight, _MAX_MIXER_WEIGHT)
        mixing.update_lane_weights(mixer, lane_losses, mixer_weight)
        # Calibration would undo a penalty's shrinkage, but a hinge margin needs it to become a probability.
        if penalties is None or statistics.loss == HINGE:
            current = prediction - origin if offset == 0 else sigmoid(margin + offset)
            cached = cache[index, _MIXED_MARGIN], cache[index, _TREND], cache[index, _INTERCEPT]
            original = current if is_new else _recalibrate_prediction(mixer, statistics, cached, offset)
            _update_calibration(mixer, statistics, cached, original, current, label, weight)
        damped_weight = updates.update_weights(
            table, intercepts, penalties, rows, row, 0, slopes, variance, shrinkage, effective_weight, 1.0
        )
        if penalties is not None:
            updates.accumulate_penalty(table, penalties[0], damped_weight)


@inline_kernel
def _compute_class_derivatives(lanes: F32, head: int, label: float) -> tuple[Lanes, Lanes, Lanes]:
    return losses.compute_log_loss_derivatives(load(lanes, head * LANE_COUNT), 1.0 * (head == label))


@kernel
def run_softmax(
    table: F32,
    intercepts: F32,
    totals: F64,
    mixers: Any,
    penalties: Any,
    frozen_state: FrozenState,
    undo_log: UndoLog,
    batch: LearnerBatch,
    probabilities: F64,
    acceptances: F64,
    frozen_probabilities: F64,
) -> None:
    """Fill the last three arrays. The weights of a feature's classes are in adjacent slots.

    `totals` holds the training row count, the weight sum and the number of known classes.
    """
    mixer, rows, scratch = mixers[0], batch.rows, np.empty(LANE_COUNT, np.float32)
    lanes, variances = np.empty(len(intercepts), np.float32), np.empty(len(intercepts), np.float32)
    segment_stop = 0
    for row in range(len(probabilities)):
        if row == segment_stop:
            segment_stop = score_softmax_segment(
                frozen_state,
                undo_log,
                table,
                intercepts,
                totals,
                penalties,
                batch,
                row,
                (lanes, variances),
                frozen_probabilities,
            )
        label, weight = batch.labels[row], batch.weights[row]
        is_training, known_count = not math.isnan(label) and weight > 0, int(totals[2])
        class_count = max(known_count, int(label) + 1) if is_training else known_count
        class_counts = known_count, class_count
        shrinkage = compute_class_lanes(
            table, intercepts, penalties, rows, row, class_counts, lanes, variances
        )
        mix_classes(lanes, mixer.lane_weights, known_count, probabilities, row)
        acceptances[row] = is_training
        if not is_training:
            continue

        totals[0], totals[1], totals[2] = totals[0] + 1, totals[1] + weight, class_count
        weight *= totals[0] / totals[1]
        apply_softmax(lanes, class_count)
        # All classes must have the same damping, or the sum of the margins would drift.
        damping, damped_weight = splat(0.0), splat(0.0)
        for head in range(class_count):
            curvature_bound = _compute_class_derivatives(lanes, head, label)[2]
            damping = damping + curvature_bound * load(variances, head * LANE_COUNT)
        # A diagonal covariance divides a row's information among its features, so wide rows converge slowly.
        gain_scale = math.sqrt(rows.ends[row] - rows.starts[row] + 1)
        for head in range(class_count):
            gradient, curvature, _ = _compute_class_derivatives(lanes, head, label)
            slopes = gradient, curvature, splat(1.0)
            damped_weight = updates.update_weights(
                table, intercepts, penalties, rows, row, head, slopes, damping, shrinkage, weight, gain_scale
            )
        if penalties is not None:
            updates.accumulate_penalty(table, penalties[0], damped_weight)
        lane_losses = compute_class_losses(lanes, int(label), scratch)
        mixing.update_lane_weights(mixer, lane_losses, weight)
