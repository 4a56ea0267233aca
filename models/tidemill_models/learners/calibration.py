"""A small online logistic regression that calibrates another model's scores into probabilities."""

import math

import numpy as np

from tidemill_models.jit import kernel
from tidemill_models.types import F64, State

_PRIOR_VARIANCE = 0.25
_PROCESS_NOISE = 1e-5
"""The variance added to a coefficient per unit of information, since the scores are non-stationary."""
_MIN_PROBABILITY = 1e-7


def to_log_odds(probabilities: F64) -> F64:
    """Return the logit of `probabilities`, which are first clipped to [1e-7, 1 - 1e-7]."""
    clipped = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))


def to_probabilities(margins: F64) -> F64:
    """Return the sigmoid of `margins`."""
    return np.exp(-np.logaddexp(0, -margins))


@kernel
def _run_kalman_filter(
    mean: F64, covariance: F64, totals: F64, features: F64, labels: F64, weights: F64, margins: F64
) -> None:
    """On entry `margins` holds the offsets. `totals` holds the row count and the weight sum."""
    feature_count = len(mean)
    gain = np.empty(feature_count)
    for row in range(len(margins)):
        for index in range(feature_count):
            margins[row] += mean[index] * features[row, index]
        if math.isnan(labels[row]) or weights[row] == 0:
            continue
        totals[0], totals[1] = totals[0] + 1, totals[1] + weights[row]
        weight, variance = weights[row] * totals[0] / totals[1], 0.0
        for index in range(feature_count):
            gain[index] = 0.0
            for column in range(feature_count):
                gain[index] += covariance[index, column] * features[row, column]
            variance += gain[index] * features[row, index]
        probability = 1 / (1 + math.exp(-margins[row]))
        residual = labels[row] - probability
        # Both terms estimate the curvature. The second limits the step for a mispredicted rare label.
        curvature = weight * (probability * (1 - probability) + residual * residual) / 2
        damping = 1 / (1 + curvature * variance)
        for index in range(feature_count):
            mean[index] += gain[index] * weight * residual * damping
            for column in range(feature_count):
                covariance[index, column] -= gain[index] * gain[column] * curvature * damping
            if covariance[index, index] < _PRIOR_VARIANCE:
                covariance[index, index] += _PROCESS_NOISE * curvature


class Calibration:
    """Adds a linear combination of `feature_count` features to an offset. The coefficients start at zero."""

    def __init__(self, feature_count: int) -> None:
        self._mean, self._totals = np.zeros(feature_count), np.zeros(2)
        self._covariance = _PRIOR_VARIANCE * np.eye(feature_count)

    def predict_and_learn(self, offsets: F64, features: F64, labels: F64, weights: F64) -> F64:
        """Return each row's log-odds before training on it. `features` has shape (rows, `feature_count`)."""
        margins = offsets.copy()
        _run_kalman_filter(self._mean, self._covariance, self._totals, features, labels, weights, margins)
        return margins

    def get_state(self) -> State:
        arrays = {"mean": self._mean, "covariance": self._covariance, "totals": self._totals}
        return {name: array.copy() for name, array in arrays.items()}

    def set_state(self, state: State) -> None:
        self._mean, self._covariance = state["mean"].copy(), state["covariance"].copy()
        self._totals = state["totals"].copy()
