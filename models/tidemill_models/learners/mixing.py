"""Combines four lanes into one margin: exponential weights on their recent losses, then a calibration.

The calibration scales the mixture and adds a multiple of the recent residuals, which tracks a base rate that
drifts faster than any weight adapts. Both train on the lane margins cached at prediction time, so with late
labels they favour what stays accurate over the delay. An intercept keeps the mean prediction unbiased, which
damped steps and averaged log-odds alone do not when positives are rare. `mixer` is a `MIXER` record.
"""

import math
from typing import Any

import numpy as np

from tidemill_models.jit import inline_kernel
from tidemill_models.learners.simd import LANE_COUNT, Lanes, exp, load, minimum, reduce_min, reduce_sum, store

# Each `*_squares` field is AdaGrad's sum of squared gradients for the field before it.
MIXER = np.dtype(
    [
        ("regrets", np.float32, LANE_COUNT),
        ("lane_weights", np.float32, LANE_COUNT),
        ("calibration_slope", np.float64),
        ("slope_squares", np.float64),
        ("calibration_intercept", np.float64),
        ("intercept_squares", np.float64),
        ("trend", np.float64),  # the decayed sum of residuals
        ("trend_weight", np.float64),
        ("trend_squares", np.float64),
    ]
)

_INVERSE_TEMPERATURE = 0.3
_MAX_REGRET = 150.0
_INITIAL_REGRETS = (0.0, 0.0, 1.0, 2.0)
_SLOPE_LEARNING_RATE, _INTERCEPT_LEARNING_RATE, _TREND_LEARNING_RATE = 0.03, 0.03, 0.08
_REGRET_DECAY, _TREND_DECAY, _ADAGRAD_DECAY = 1 - 3e-4, 0.9, 1 - 1e-6


def create_mixer() -> Any:
    """Return an initial `MIXER` array of length 1."""
    mixer = np.zeros(1, MIXER)
    weights = np.exp(-_INVERSE_TEMPERATURE * np.array(_INITIAL_REGRETS))
    mixer["regrets"], mixer["lane_weights"] = _INITIAL_REGRETS, weights / weights.sum()
    mixer["calibration_slope"] = 1
    return mixer


@inline_kernel
def mix_lanes(mixer: Any, lanes: Lanes) -> float:
    """Return the weighted mean of `lanes`."""
    return float(reduce_sum(lanes * load(mixer.lane_weights, 0)))


@inline_kernel
def update_lane_weights(mixer: Any, losses: Lanes, weight: float) -> None:
    """Add one row's `losses`, with row `weight`, to the regrets, and recompute the lane weights."""
    regrets = load(mixer.regrets, 0) * _REGRET_DECAY + (losses - reduce_min(losses)) * weight
    regrets = minimum(regrets - reduce_min(regrets), _MAX_REGRET)
    lane_weights = exp(regrets * -_INVERSE_TEMPERATURE)
    store(mixer.regrets, 0, regrets)
    store(mixer.lane_weights, 0, lane_weights / reduce_sum(lane_weights))


@inline_kernel
def calibrate_margin(mixer: Any, mixed_margin: float, trend: float) -> float:
    """Return the calibrated `mixed_margin`, excluding `calibration_intercept`."""
    return float(mixer.calibration_slope * mixed_margin + mixer.trend_weight * trend)


@inline_kernel
def _step_adagrad(squares: float, gradient: float, epsilon: float) -> tuple[float, float]:
    squares = squares * _ADAGRAD_DECAY + gradient * gradient
    return squares, gradient / math.sqrt(squares + epsilon)


@inline_kernel
def update_slopes(mixer: Any, gradient: float, mixed_margin: float, trend: float, residual: float) -> None:
    """Update the slope and the trend. `gradient` is that of the log-likelihood with respect to the margin."""
    mixer.slope_squares, step = _step_adagrad(mixer.slope_squares, gradient * mixed_margin, 1.0)
    mixer.calibration_slope += _SLOPE_LEARNING_RATE * step
    mixer.trend_squares, step = _step_adagrad(mixer.trend_squares, gradient * trend, 0.01)
    mixer.trend_weight += _TREND_LEARNING_RATE * step
    mixer.trend = mixer.trend * _TREND_DECAY + residual


@inline_kernel
def update_intercept(mixer: Any, gradient: float, scale: float) -> None:
    """Update `calibration_intercept`. `scale` is that of the margin's errors."""
    mixer.intercept_squares, step = _step_adagrad(mixer.intercept_squares, gradient * scale, 1.0)
    mixer.calibration_intercept += _INTERCEPT_LEARNING_RATE * scale * step
