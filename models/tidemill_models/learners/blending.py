"""Blends two margins as m + w (g - m). A Kalman filter learns w, in [0, 1], from served margins."""

import math

import numpy as np

from tidemill_models.jit import kernel
from tidemill_models.learners.losses import MAX_MARGIN, sigmoid
from tidemill_models.learners.protocol import LearnerBatch
from tidemill_models.types import F32, F64

WEIGHT, _VARIANCE, _ROW_COUNT, _WEIGHT_SUM, _NOISE = range(5)
"""The entries of a filter's state. The last is the mean squared residual of a numeric label."""
MAX_DIFFERENCE = 8.0
"""The limit on g - m, in log-odds."""
_PRIOR_VARIANCE, _PROCESS_NOISE = 0.25, 1e-7
_NOISE_WINDOW_ROWS, _MAX_ROW_WEIGHT = 2000.0, 20.0


def create_filter(initial_weight: float) -> F64:
    return np.array([initial_weight, _PRIOR_VARIANCE, 0.0, 0.0, 0.0])


def to_margins(probabilities: F64) -> F64:
    """Return the log-odds of `probabilities`, within the learners' range."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.clip(np.log(probabilities / (1 - probabilities)), -MAX_MARGIN, MAX_MARGIN))


def to_probabilities(margins: F64) -> F64:
    return np.asarray(1 / (1 + np.exp(-np.clip(margins, -MAX_MARGIN, MAX_MARGIN))))


def blend_margins(state: F64, is_binary: bool, margins: F64, alternatives: F64) -> F64:
    """Return the blend at the current weight. It is `margins` where `alternatives` are NaN."""
    limit = MAX_DIFFERENCE if is_binary else math.inf
    return np.asarray(margins + state[WEIGHT] * np.nan_to_num(np.clip(alternatives - margins, -limit, limit)))


@kernel
def run_filter(
    state: F64, is_binary: bool, batch: LearnerBatch, cache: F32, margins: F64, differences: F64, outputs: F64
) -> None:
    """Fill `outputs` with the blend of `margins`, and learn from the labels of `batch`, in row order.

    `differences` is g - m in each row that scores an event and has both, and NaN in the others. `cache` saves
    three values for each such event: m, in two parts for precision, and g - m.
    """
    limit = MAX_DIFFERENCE if is_binary else math.inf
    for row in range(len(margins)):
        index, label, outputs[row] = batch.cache_indices[row], batch.labels[row], margins[row]
        if not math.isnan(differences[row]):
            cache[index, 0], cache[index, 2] = margins[row], max(-limit, min(differences[row], limit))
            cache[index, 1] = margins[row] - cache[index, 0]
            outputs[row] += state[WEIGHT] * max(-limit, min(differences[row], limit))
        difference = float(cache[index, 2])
        if math.isnan(label) or batch.weights[row] == 0 or not math.isfinite(difference):
            continue
        state[_ROW_COUNT], state[_WEIGHT_SUM] = state[_ROW_COUNT] + 1, state[_WEIGHT_SUM] + batch.weights[row]
        weight = min(batch.weights[row] * state[_ROW_COUNT] / state[_WEIGHT_SUM], _MAX_ROW_WEIGHT)
        prediction = float(cache[index, 0]) + float(cache[index, 1]) + state[WEIGHT] * difference
        if is_binary:
            prediction = sigmoid(prediction)
            gradient, curvature = label - prediction, prediction * (1 - prediction)
        else:
            state[_NOISE] += ((label - prediction) ** 2 - state[_NOISE]) / min(
                state[_ROW_COUNT], _NOISE_WINDOW_ROWS
            )
            curvature = 1 / max(state[_NOISE], 1e-200)
            gradient = (label - prediction) * curvature
        variance = 1 / (
            1 / (state[_VARIANCE] + _PROCESS_NOISE) + weight * curvature * difference * difference
        )
        state[WEIGHT] = min(max(state[WEIGHT] + variance * weight * gradient * difference, 0.0), 1.0)
        state[_VARIANCE] = variance
