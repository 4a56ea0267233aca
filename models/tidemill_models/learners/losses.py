"""The loss functions: value, gradient and curvature per lane. `statistics` is a `LABEL_STATISTICS` record."""

import math
from typing import Any

import numpy as np

from tidemill_models.jit import inline_kernel
from tidemill_models.learners.simd import Lanes, absolute, exp, maximum, minimum, multiply_add, splat, sqrt

LOGISTIC, HINGE, SQUARED, POISSON = range(4)

LABEL_STATISTICS = np.dtype(
    [
        ("loss", np.int64),
        ("row_count", np.float64),
        ("weight_sum", np.float64),
        ("mean", np.float64),
        ("variance", np.float64),
        ("residual_variance", np.float64),  # the moving mean of squared residuals, Pearson's for counts
        ("base_margin", np.float64),  # the margin that predicts the mean label
    ]
)

MAX_MARGIN = 30.0
_MAX_RESIDUAL_STDS = 30.0
_RESIDUAL_WINDOW_ROWS = 2000.0
_MIN_NOISE_FRACTION = 1e-6
_EXACT_BASE_ROWS, _BASE_UPDATE_INTERVAL = 1 << 16, 16
"""After this many rows one row barely moves the base rate, so its logarithm is taken at this interval."""


@inline_kernel
def sigmoid(margin: float) -> float:
    return 1 / (1 + math.exp(-margin))


@inline_kernel
def apply_inverse_link(loss: int, margin: float) -> float:
    """Return the mean label that `margin` predicts under `loss`."""
    if loss == SQUARED:
        return margin
    margin = max(-MAX_MARGIN, min(margin, MAX_MARGIN))
    return math.exp(margin) if loss == POISSON else sigmoid(margin)


@inline_kernel
def clip_residual(statistics: Any, residual: float) -> float:
    """Clip a `residual` of the squared loss, to bound the influence of an outlier label."""
    if statistics.row_count < 10 or statistics.residual_variance == 0:
        return residual
    limit = _MAX_RESIDUAL_STDS * math.sqrt(statistics.residual_variance)
    return max(-limit, min(residual, limit))


@inline_kernel
def update_label_statistics(statistics: Any, label: float, weight: float, prediction: float) -> None:
    """Track the base rate, so that the weights only have to fit deviations from it."""
    statistics.row_count += 1
    statistics.weight_sum += weight
    row_count, residual = statistics.row_count, label - prediction
    if statistics.loss == SQUARED and row_count > 1:
        residual = clip_residual(statistics, residual)
        label = prediction + residual
    deviation, fraction = label - statistics.mean, weight / statistics.weight_sum
    statistics.mean += fraction * deviation
    statistics.variance = (1 - fraction) * (statistics.variance + fraction * deviation * deviation)
    if statistics.loss == SQUARED:
        statistics.base_margin = statistics.mean
    elif row_count < _EXACT_BASE_ROWS or int(row_count) % _BASE_UPDATE_INTERVAL == 0:
        # A pseudocount of 0.5 per outcome keeps `base_margin` finite until both have occurred.
        smoothed_sum = statistics.mean * row_count + 0.5
        denominator = row_count if statistics.loss == POISSON else row_count + 1 - smoothed_sum
        statistics.base_margin = math.log(smoothed_sum / denominator)
    if statistics.loss >= SQUARED and row_count > 1:
        squared, previous = residual * residual, statistics.residual_variance
        if statistics.loss == POISSON:
            squared = min(squared / max(prediction, label), 100 * max(previous, 1.0))
        statistics.residual_variance += (squared - previous) / min(row_count - 1, _RESIDUAL_WINDOW_ROWS)


@inline_kernel
def get_dispersion(statistics: Any) -> float:
    """Return the dispersion that converts a loss into a negative log-likelihood."""
    if statistics.loss == SQUARED:
        return float(max(statistics.residual_variance, _MIN_NOISE_FRACTION * statistics.variance, 1e-30))
    return float(max(statistics.residual_variance, 1.0))


@inline_kernel
def get_row_precision(statistics: Any) -> float:
    """Return the observation precision of one row, on the scale of the weights' variances."""
    if statistics.loss == SQUARED:
        return float(statistics.variance / get_dispersion(statistics))
    return 1 / get_dispersion(statistics)


@inline_kernel
def get_shrinkage(loss: int, variance: Lanes) -> Lanes:
    """Return the factor by which a log-odds with posterior `variance` shrinks (the probit approximation)."""
    return 1 / sqrt(1 + variance * (math.pi / 8)) if loss == LOGISTIC else splat(1.0)


@inline_kernel
def _clip_margins(margins: Lanes) -> Lanes:
    return maximum(-MAX_MARGIN, minimum(margins, MAX_MARGIN))


@inline_kernel
def _approximate_log1p(value: Lanes) -> Lanes:
    """Return log(1 + `value`), within 2e-5 for `value` between 0 and 1."""
    ratio = value / (2 + value)
    square = ratio * ratio
    return ratio * multiply_add(square, multiply_add(square, multiply_add(square, 2 / 7, 2 / 5), 2 / 3), 2.0)


@inline_kernel
def compute_lane_losses(statistics: Any, margins: Lanes, label: float) -> Lanes:
    """Return the negative log-likelihoods of `label`, up to a term common to all lanes."""
    if statistics.loss == SQUARED:
        return minimum((margins - label) * (margins - label) * (0.5 / get_dispersion(statistics)), 1000.0)
    if statistics.loss == POISSON:
        log_ratio, precision = _clip_margins(margins - math.log(label + 0.5)), get_row_precision(statistics)
        return minimum((exp(log_ratio) * (label + 0.5) - log_ratio * label) * precision, 1e15)
    negated = margins * (1 - 2 * label)
    if statistics.loss == HINGE:
        return maximum(1 + negated, 0.0)
    return maximum(negated, 0.0) + _approximate_log1p(exp(0 - absolute(_clip_margins(negated))))


@inline_kernel
def compute_derivatives(statistics: Any, margins: Lanes, label: float) -> tuple[Lanes, Lanes, Lanes]:
    """Return the gradient, the curvature, and a curvature bound that stops a Newton step overshooting."""
    if statistics.loss == SQUARED:
        limit = abs(clip_residual(statistics, 1e30))
        return maximum(-limit, minimum(margins - label, limit)), splat(1.0), splat(1.0)
    if statistics.loss == POISSON:
        means = exp(_clip_margins(margins))
        return means - label, means, maximum(means, (means + label) * 0.5)
    if statistics.loss == HINGE:
        # The hinge is smoothed over a tenth of the margin.
        sign = 2 * label - 1
        violation = maximum(1 - margins * sign, 0.0)
        slope = minimum(violation * 10, 1.0)
        return slope * -sign, slope * 0.5, slope / maximum(violation, 0.1)
    return compute_log_loss_derivatives(1 / (1 + exp(0 - _clip_margins(margins))), label)


@inline_kernel
def compute_log_loss_derivatives(probabilities: Lanes, label: float) -> tuple[Lanes, Lanes, Lanes]:
    """Like `compute_derivatives`, given the predicted `probabilities` of a 0/1 `label`."""
    gradient, curvature = probabilities - label, probabilities * (1 - probabilities)
    return gradient, curvature, maximum(curvature, absolute(gradient) * (1 / 32))
