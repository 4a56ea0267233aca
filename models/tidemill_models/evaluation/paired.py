"""A sequential paired test of models' losses on the same rows, which decides promotions."""

import math
from typing import NamedTuple

import numpy as np

from tidemill_models.types import F64, State

_ROWS_PER_BLOCK = 1000
_RECENT_BLOCK_COUNT = 50
_CRITICAL_Z_SCORE = 4.0
"""It is large because the test is repeated after every block."""
_MIN_BLOCK_COUNT, _MIN_ROW_COUNT = 5, 2000
_MIN_CLASS_SIZE = 30
"""With few minority labels, a model that only predicts them less often appears significantly better."""

# An accumulator holds the row moments, the same moments with each block as one row, and two further sums.
_COUNT, _WEIGHT, _DIFFERENCE, _WEIGHT_SQUARES, _PRODUCTS, _DIFFERENCE_SQUARES, _MOMENT_COUNT = range(7)
_CHAMPION_LOSS, _POSITIVES, _ACCUMULATOR_SIZE = range(2 * _MOMENT_COUNT, 2 * _MOMENT_COUNT + 3)


class Difference(NamedTuple):
    """A model's mean loss minus the champion's."""

    mean: float
    standard_error: float


class Promotion(NamedTuple):
    """The model at `champion_index` becomes the champion after the row at `row_index` of the update."""

    row_index: int
    champion_index: int
    difference: Difference


def _compute_moments(weights: F64, differences: F64) -> list[float]:
    sums = weights, differences, weights * weights, weights * differences, differences * differences
    return [float(np.count_nonzero(weights)), *(terms.sum() for terms in sums)]


def _estimate_difference(sums: F64) -> Difference | None:
    """Adjacent rows may be correlated, so the variance is the larger of the row and block estimates."""
    if sums[_COUNT] < 2:
        return None
    mean, variance = sums[_DIFFERENCE] / sums[_WEIGHT], 0.0
    for count, _, _, weight_squares, products, difference_squares in sums[:_CHAMPION_LOSS].reshape(2, -1):
        if count > 1:
            squares = difference_squares - mean * (2 * products - mean * weight_squares)
            variance = max(variance, squares * count / (count - 1))
    return Difference(float(mean), math.sqrt(variance) / float(sums[_WEIGHT]))


class PairedLossTest:
    """Paired differences in loss since the last promotion. Results are independent of batch boundaries."""

    def __init__(self, model_count: int, *, binary: bool) -> None:
        self._is_binary = binary
        self._block = np.zeros((2 + model_count, _ROWS_PER_BLOCK))  # labels, weights, then each model's loss
        self.reset_champion(0)

    def reset_champion(self, champion_index: int) -> None:
        """Restart the test against the model at `champion_index`."""
        self.champion_index, self._buffered_count, self._block_count = champion_index, 0, 0
        self._overall = np.zeros((len(self._block) - 2, _ACCUMULATOR_SIZE))
        self._recent = np.zeros((_RECENT_BLOCK_COUNT, *self._overall.shape))

    def update(self, labels: F64, weights: F64, losses: F64, min_gains: F64) -> list[Promotion]:
        """Add `losses`, of shape (models, rows) and NaN for a missing prediction, and return the promotions.

        A model must save its `min_gains` fraction of the champion's loss, so infinity excludes it.
        """
        matrix, promotions, start = np.vstack([labels, weights, losses]), [], 0
        while start < len(labels):
            offset = self._buffered_count
            count = min(len(labels) - start, _ROWS_PER_BLOCK - offset)
            self._block[:, offset : offset + count] = matrix[:, start : start + count]
            self._buffered_count, start = offset + count, start + count
            if self._buffered_count == _ROWS_PER_BLOCK:
                self._recent[self._block_count % _RECENT_BLOCK_COUNT] = sums = self._accumulate_block()
                self._overall += sums
                self._buffered_count, self._block_count = 0, self._block_count + 1
                results = [
                    (self._test_improvement(index, gain), index) for index, gain in enumerate(min_gains)
                ]
                if best := min(((result, model) for result, model in results if result), default=None):
                    promotions.append(Promotion(start - 1, best[1], best[0]))
                    self.reset_champion(best[1])
        return promotions

    def get_differences(self) -> list[Difference | None]:
        """Return each model's difference from the champion, or None if it has under two paired rows."""
        return [_estimate_difference(sums) for sums in self._overall + self._accumulate_block()]

    def get_state(self) -> State:
        return {
            "leader": self.champion_index,
            "block": self._block[:, : self._buffered_count].copy(),
            "blocks": self._block_count,
            "overall": self._overall.copy(),
            "recent": self._recent.copy(),
        }

    def set_state(self, state: State) -> None:
        self.champion_index, self._block_count = state["leader"], state["blocks"]
        self._buffered_count = state["block"].shape[1]
        self._block[:, : self._buffered_count] = state["block"]
        self._overall, self._recent = state["overall"].copy(), state["recent"].copy()

    def _accumulate_block(self) -> F64:
        labels, weights, *losses = self._block[:, : self._buffered_count]
        sums = np.zeros((len(losses), _ACCUMULATOR_SIZE))
        for model, loss in enumerate(losses):
            paired_mask = np.isfinite(loss - losses[self.champion_index])
            if model != self.champion_index and paired_mask.any():
                row_weights, champion_loss = weights[paired_mask], losses[self.champion_index][paired_mask]
                rows = _compute_moments(row_weights, row_weights * (loss[paired_mask] - champion_loss))
                block = _compute_moments(np.array([rows[_WEIGHT]]), np.array([rows[_DIFFERENCE]]))
                sums[model] = *rows, *block, (row_weights * champion_loss).sum(), labels[paired_mask].sum()
        return sums

    def _test_improvement(self, model: int, min_gain: float) -> Difference | None:
        """Return the difference if `model` is better recently, and significantly so recently or overall."""
        recent = self._recent[:, model].sum(axis=0)
        for sums in (recent, self._overall[model]) if recent[_DIFFERENCE] < 0 and min_gain < np.inf else ():
            class_size = min(sums[_POSITIVES], sums[_COUNT] - sums[_POSITIVES]) if self._is_binary else np.inf
            if (
                sums[_MOMENT_COUNT + _COUNT] >= _MIN_BLOCK_COUNT
                and sums[_COUNT] >= _MIN_ROW_COUNT
                and class_size >= _MIN_CLASS_SIZE
                and -sums[_DIFFERENCE] > min_gain * sums[_CHAMPION_LOSS]
                and (difference := _estimate_difference(sums))
                and difference.mean + _CRITICAL_Z_SCORE * difference.standard_error < 0
            ):
                return difference
        return None
