"""The mixture of lanes for frozen scoring, selected by the loss of weights that have stopped learning.

The live mixer weights each lane by its loss on the very next row. When labels cluster, that favours the lane
with the shortest memory, which is the worst one to freeze. So the stream is divided into epochs of
`EPOCH_ROWS` labelled rows, and each row is also scored with the weights from the start of its epoch. Those
losses set the frozen lane weights, and one Newton step per epoch calibrates their mixture.

A segment is the part of an epoch that lies in one batch. It is scored before any of it is learned, so only an
epoch that continues into the next batch needs the undo log. During an anomalous run of one class the epoch
does not end, and frozen scoring uses the weights from its start.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.learners import undo
from tidemill_models.learners.label_runs import RUN, update_run
from tidemill_models.learners.losses import LABEL_STATISTICS, sigmoid
from tidemill_models.learners.protocol import LearnerBatch
from tidemill_models.learners.simd import LANE_COUNT, Lanes, load, reduce_min, reduce_sum, store
from tidemill_models.learners.table import SLOT_SIZE
from tidemill_models.learners.updates import PENALTY
from tidemill_models.randomness import draw_uniform
from tidemill_models.types import F32, F64, I64

EPOCH_ROWS = 1000
_FIRST_EPOCH_ROWS = 16
"""Epochs double from this size, so that a small data set has a selected mixture too."""
_FULLY_EVALUATED_ROWS, _SAMPLING_INTERVAL, _SAMPLING_SEED = 1 << 19, 8, 0x5EED

_LOG_PRIOR = np.array([0.0, 0.0, -0.3, -3.0])
_MIN_INVERSE_TEMPERATURE, _MAX_INVERSE_TEMPERATURE = 0.005, 0.3
_TEMPERATURE_ROWS, _TEMPERATURE_SCALE = 10.0, 0.4
_MAX_LOG_RATIO = 20.0
_DECAY_PER_EPOCH = 0.95
_CALIBRATION_PRIOR_PRECISION = 30.0

MIXTURE = np.dtype(
    [
        ("lane_weights", np.float32, LANE_COUNT),
        ("scratch", np.float32, LANE_COUNT),
        ("regrets", np.float64, LANE_COUNT),
        ("loss_variance", np.float64),
        ("slope", np.float64),
        ("intercept", np.float64),
        ("information", np.float64, 3),  # the slope-slope, slope-intercept and intercept-intercept entries
        # Sums over the current epoch.
        ("losses", np.float64, LANE_COUNT),
        ("gradients", np.float64, 2),
        ("curvatures", np.float64, 3),
        ("row_count", np.int64),  # labelled rows
        ("epoch_start", np.int64),
        ("is_epoch_open", np.int64),
        ("class_count", np.int64),  # for softmax, at the start of the epoch
    ]
)


class FrozenState(NamedTuple):
    """The first five arrays have one record. `intercepts`, `statistics` and `penalties` are the epoch's."""

    mixtures: Any
    runs: Any
    statistics: Any
    penalties: Any
    intercepts: F32
    classes: F64
    """Each class's row count and longest run. Empty for numeric labels."""


def create_frozen_state(head_count: int, class_count: int) -> FrozenState:
    """Return the state of an untrained learner with `head_count` margins and up to `class_count` classes."""
    mixtures, weights = np.zeros(1, MIXTURE), np.exp(_LOG_PRIOR)
    mixtures["lane_weights"], mixtures["slope"] = weights / weights.sum(), 1
    records = np.zeros(1, RUN), np.zeros(1, LABEL_STATISTICS), np.zeros(1, PENALTY)
    return FrozenState(
        mixtures, *records, np.zeros(head_count * SLOT_SIZE, np.float32), np.zeros((class_count, 2))
    )


@inline_kernel
def get_evaluation_weight(position: int) -> float:
    """Return 0 if the event at stream `position` is not scored frozen, else its inverse sampling rate."""
    if position < _FULLY_EVALUATED_ROWS:
        return 1.0
    return float(_SAMPLING_INTERVAL * (draw_uniform(_SAMPLING_SEED, position) * _SAMPLING_INTERVAL < 1))


@kernel
def get_evaluation_weights(positions: I64) -> F64:
    weights = np.empty(len(positions))
    for index in range(len(positions)):
        weights[index] = get_evaluation_weight(positions[index])
    return weights


@inline_kernel
def is_labelled(batch: LearnerBatch, row: int) -> bool:
    return not math.isnan(batch.labels[row]) and batch.weights[row] > 0


@inline_kernel
def open_epoch(state: FrozenState, intercepts: F32, penalties: Any) -> None:
    """Copy the dense parameters, with which the epoch's rows are scored."""
    for index in range(len(intercepts)):
        state.intercepts[index] = intercepts[index]
    if penalties is not None:
        state.penalties[0] = penalties[0]
    state.mixtures[0].is_epoch_open = 1


@noinline_kernel
def plan_segment(state: FrozenState, batch: LearnerBatch, start: int) -> tuple[int, bool]:
    """Count labels from row `start`. Return the row after the segment, and whether it ends the epoch."""
    mixture, run = state.mixtures[0], state.runs[0]
    next_multiple = (mixture.epoch_start // EPOCH_ROWS + 1) * EPOCH_ROWS
    epoch_end = min(max(_FIRST_EPOCH_ROWS, 2 * mixture.epoch_start), next_multiple)
    for row in range(start, len(batch.labels)):
        if is_labelled(batch, row):
            if len(state.classes):
                update_run(run, state.classes, int(batch.labels[row]), mixture.row_count)
            mixture.row_count += 1
            if mixture.row_count >= epoch_end and mixture.row_count > run.hold_until:
                return row + 1, True
    return len(batch.labels), False


@inline_kernel
def mix_frozen_lanes(mixture: Any, lanes: Lanes) -> float:
    return float(reduce_sum(lanes * load(mixture.lane_weights, 0)))


@inline_kernel
def add_lane_losses(mixture: Any, losses: Lanes, weight: float) -> None:
    store(mixture.scratch, 0, losses - reduce_min(losses))
    for lane in range(LANE_COUNT):
        mixture.losses[lane] += weight * mixture.scratch[lane]


@inline_kernel
def add_calibration_row(
    mixture: Any, base_margin: float, deviation: float, label: float, weight: float
) -> None:
    """Add a 0/1 `label` whose uncalibrated margin is `base_margin` + `deviation`."""
    probability = sigmoid(base_margin + mixture.slope * deviation + mixture.intercept)
    residual = label - probability
    # The bound on the curvature stops a Newton step from overshooting on confident errors.
    curvature = weight * max(probability * (1 - probability), abs(residual) / 32)
    mixture.gradients[0] += weight * residual * deviation
    mixture.gradients[1] += weight * residual
    mixture.curvatures[0] += curvature * deviation * deviation
    mixture.curvatures[1] += curvature * deviation
    mixture.curvatures[2] += curvature


@inline_kernel
def _update_lane_weights(mixture: Any, decay: float) -> None:
    """Take exponential weights, at a rate that is high while the lanes' losses per epoch differ little."""
    mean_loss, min_regret, total = 0.0, math.inf, 0.0
    for lane in range(LANE_COUNT):
        mean_loss += mixture.lane_weights[lane] * mixture.losses[lane]
    mixture.loss_variance *= decay
    for lane in range(LANE_COUNT):
        mixture.loss_variance += mixture.lane_weights[lane] * (mixture.losses[lane] - mean_loss) ** 2
        mixture.regrets[lane] = mixture.regrets[lane] * decay + mixture.losses[lane]
        min_regret = min(min_regret, mixture.regrets[lane])
    rate = max(
        _TEMPERATURE_ROWS / mixture.row_count, _TEMPERATURE_SCALE / math.sqrt(mixture.loss_variance + 1e-9)
    )
    rate = min(max(rate, _MIN_INVERSE_TEMPERATURE), _MAX_INVERSE_TEMPERATURE)
    for lane in range(LANE_COUNT):
        mixture.regrets[lane] = min(mixture.regrets[lane] - min_regret, _MAX_LOG_RATIO / rate)
        mixture.lane_weights[lane] = math.exp(_LOG_PRIOR[lane] - rate * mixture.regrets[lane])
        total += mixture.lane_weights[lane]
    for lane in range(LANE_COUNT):
        mixture.lane_weights[lane] /= total


@inline_kernel
def _update_calibration(mixture: Any, decay: float) -> None:
    """Take a Newton step under a prior at slope 1 and intercept 0, which replaces the decayed information."""
    information, prior = mixture.information, _CALIBRATION_PRIOR_PRECISION
    for index in range(3):
        information[index] = information[index] * decay + mixture.curvatures[index]
    slope_gradient = mixture.gradients[0] - (1 - decay) * prior * (mixture.slope - 1)
    intercept_gradient = mixture.gradients[1] - (1 - decay) * prior * mixture.intercept
    slope_precision, cross, intercept_precision = (
        information[0] + prior,
        information[1],
        information[2] + prior,
    )
    determinant = slope_precision * intercept_precision - cross * cross
    mixture.slope += (intercept_precision * slope_gradient - cross * intercept_gradient) / determinant
    mixture.intercept += (slope_precision * intercept_gradient - cross * slope_gradient) / determinant


@noinline_kernel
def close_epoch(state: FrozenState, log: undo.UndoLog) -> None:
    """Update the mixture from the epoch's sums, unless the epoch had an anomalous run."""
    mixture = state.mixtures[0]
    if state.runs[0].hold_until <= mixture.epoch_start:
        decay = _DECAY_PER_EPOCH ** ((mixture.row_count - mixture.epoch_start) / EPOCH_ROWS)
        _update_lane_weights(mixture, decay)
        _update_calibration(mixture, decay)
    for lane in range(LANE_COUNT):
        mixture.losses[lane] = mixture.gradients[lane % 2] = mixture.curvatures[lane % 3] = 0
    mixture.epoch_start, mixture.is_epoch_open = mixture.row_count, 0
    undo.clear_log(log)
