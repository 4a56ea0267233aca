"""The sufficient statistics of every metric, and the kernels that add rows to them.

An accumulator is one flat array: the sums indexed below, then a histogram of the predictions. Accumulators
are additive over disjoint sets of rows, which is all that windows and shards require.
"""

import math

from tidemill_models.intrinsics import float_to_bits
from tidemill_models.jit import in_place_kernel, inline_kernel, short_kernel
from tidemill_models.types import F64, TASKS

_BINARY, _NUMBER, _COUNT, _CLASSES = range(len(TASKS))
_EPSILON = 1e-7
"""The minimum probability or rate from which a loss is computed."""

ROW_COUNT, WEIGHT, LABEL = 0, 1, 2
MODEL, BASELINE = 3, 7
"""The offsets of the following four sums, for the model and for the base-rate model (the baseline)."""
PREDICTION, LOSS, SQUARED_ERROR, MISCLASSIFIED = range(4)
SQUARED_WEIGHT = 11
LOSS_MOMENTS, GAIN_MOMENTS = 12, 14
"""Sums of a value and of its square under squared weights. The gain is the baseline's excess loss."""
SUM_COUNT = 16

# The leading bits of a float are a cheap, monotonic approximation of its logarithm. Those of the odds give
# 64 bins per doubling, so small probabilities have the same relative resolution as large ones.
BIN_COUNT = 48 * 64
DROPPED_BITS = 52 - 6
FIRST_BIN = (1023 - 24) * 64
_BIN_WEIGHT, _BIN_LABEL, _BIN_PREDICTION = range(3)
ACCUMULATOR_SIZE = SUM_COUNT + 3 * BIN_COUNT

_BASE_ROWS, _BASE_WEIGHT, _BASE_LABEL, _BASE_DEVIATION, CLASS_COUNT, CLASS_WEIGHTS = range(6)
"""The state of the baseline: five sums, then the weight of each class from index `CLASS_WEIGHTS`."""


@inline_kernel
def _negative_log(probability: float) -> float:
    return -math.log(min(max(probability, _EPSILON), 1 - _EPSILON))


@inline_kernel
def _compute_loss(task: int, label: float, prediction: float) -> float:
    """Return the log loss, the Poisson deviance or the squared error of one prediction."""
    if task == _BINARY:
        return _negative_log(prediction if label > 0.5 else 1 - prediction)
    if task == _COUNT:
        rate = max(prediction, _EPSILON)
        return 2 * (rate - label + (label * math.log(label / rate) if label > 0 else 0.0))
    return (label - prediction) * (label - prediction)


@inline_kernel
def get_probability_bin(probability: float) -> int:
    clipped = min(max(probability, _EPSILON), 1 - _EPSILON)
    return int((float_to_bits(clipped / (1 - clipped)) >> DROPPED_BITS) - FIRST_BIN)


@inline_kernel
def _get_regression_bin(distance: float, scale: float) -> int:
    """Regression has no fixed range, so predictions are binned by `distance` from the running mean label."""
    ratio = distance / (abs(distance) + scale)
    return min(int((ratio + 1) * (BIN_COUNT // 2)), BIN_COUNT - 1) if abs(ratio) < 1 else BIN_COUNT // 2


@inline_kernel
def _argmax(values: F64, start: int, stop: int) -> int:
    best = start
    for index in range(start, stop):
        if values[index] > values[best]:
            best = index
    return best - start


@inline_kernel
def _add_prediction(
    sums: F64, offset: int, weight: float, label: float, prediction: float, loss: float, is_error: bool
) -> None:
    sums[offset + PREDICTION] += weight * prediction
    sums[offset + LOSS] += weight * loss
    sums[offset + SQUARED_ERROR] += weight * (label - prediction) * (label - prediction)
    sums[offset + MISCLASSIFIED] += weight if is_error else 0.0


@inline_kernel
def _add_moments(sums: F64, offset: int, weight: float, value: float) -> None:
    sums[offset] += weight * weight * value
    sums[offset + 1] += weight * weight * value * value


@in_place_kernel
def accumulate_rows(task: int, labels: F64, predictions: F64, weights: F64, sums: F64, baseline: F64) -> None:
    """Add rows to the accumulator `sums`, and train `baseline`. `predictions` is flat, in row-major order."""
    width = len(predictions) // len(labels)
    for row in range(len(labels)):
        label, weight, prediction = labels[row], weights[row], predictions[row * width]
        # The baseline's prior is half a row of each outcome, whatever the scale of the weights.
        weight_sum = baseline[_BASE_WEIGHT]
        pseudocount = 0.5 * (weight_sum + weight) / (baseline[_BASE_ROWS] + 1)
        base_rate = (baseline[_BASE_LABEL] + pseudocount) / (weight_sum + 2 * pseudocount)
        if task == _NUMBER:
            base_rate = baseline[_BASE_LABEL] / weight_sum if baseline[_BASE_ROWS] > 0 else 0.0
        if task == _CLASSES:
            true_class, start = int(label), row * width
            predicted_class = _argmax(predictions, start, start + width)
            is_error = predicted_class != true_class
            is_base_error = _argmax(baseline, CLASS_WEIGHTS, len(baseline)) != true_class
            class_weight = baseline[CLASS_WEIGHTS + true_class]
            class_count = max(baseline[CLASS_COUNT] + 1, 2.0)
            probability = predictions[start + true_class] if true_class < width else 0.0
            base_loss = _negative_log((class_weight + pseudocount) / (weight_sum + class_count * pseudocount))
            # A class that the model did not yet know costs it the same as the baseline.
            loss = _negative_log(probability) if probability > 0 else base_loss
            baseline[CLASS_COUNT] += 1.0 if class_weight == 0 else 0.0
            baseline[CLASS_WEIGHTS + true_class] += weight
            # Calibration compares the top class's probability with its accuracy.
            label, prediction = 0.0 if is_error else 1.0, predictions[start + predicted_class]
        else:
            loss, base_loss = _compute_loss(task, label, prediction), _compute_loss(task, label, base_rate)
            is_error = task == _BINARY and (prediction > 0.5) != (label > 0.5)
            is_base_error = task == _BINARY and (base_rate > 0.5) != (label > 0.5)
        if task == _BINARY or task == _CLASSES:  # noqa: SIM109
            bin_index = get_probability_bin(prediction)
        else:
            bin_index = _get_regression_bin(prediction - base_rate, baseline[_BASE_DEVIATION] / weight_sum)
            baseline[_BASE_DEVIATION] += weight * abs(label - base_rate)

        baseline[_BASE_ROWS] += 1
        baseline[_BASE_WEIGHT] += weight
        baseline[_BASE_LABEL] += weight * label
        sums[ROW_COUNT] += 1
        sums[WEIGHT] += weight
        sums[LABEL] += weight * label
        sums[SQUARED_WEIGHT] += weight * weight
        _add_prediction(sums, MODEL, weight, label, prediction, loss, is_error)
        _add_prediction(sums, BASELINE, weight, label, base_rate, base_loss, is_base_error)
        _add_moments(sums, LOSS_MOMENTS, weight, loss)
        _add_moments(sums, GAIN_MOMENTS, weight, base_loss - loss)
        sums[SUM_COUNT + 3 * bin_index + _BIN_WEIGHT] += weight
        sums[SUM_COUNT + 3 * bin_index + _BIN_LABEL] += weight * label
        sums[SUM_COUNT + 3 * bin_index + _BIN_PREDICTION] += weight * prediction


@short_kernel
def accumulate_entropy(probabilities: F64, width: int, decay: float, totals: F64) -> None:
    """Add the entropy of each row of `width` flat `probabilities` to `totals`, a decayed sum and count."""
    for start in range(0, len(probabilities), width):
        entropy = 0.0
        for index in range(start, start + width):
            entropy += probabilities[index] * _negative_log(probabilities[index])
        if width == 1:
            entropy += (1 - probabilities[start]) * _negative_log(1 - probabilities[start])
        if math.isfinite(entropy):
            totals[0], totals[1] = totals[0] * decay + entropy, totals[1] * decay + 1
