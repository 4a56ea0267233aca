"""Prequential metrics: those of predictions made before their labels were observed."""

from typing import TypedDict

import numpy as np

from tidemill_models.evaluation import accumulator as layout
from tidemill_models.evaluation.accumulator import ACCUMULATOR_SIZE, CLASS_WEIGHTS, ROW_COUNT, SUM_COUNT
from tidemill_models.evaluation.summary import (
    LOSS_NAMES,
    ChartData,
    Costs,
    WindowMetrics,
    compute_chart_data,
    compute_metrics,
    safe_divide,
)
from tidemill_models.jit import to_kernel_array
from tidemill_models.types import F64, I64, TASKS, State, Task

MAX_HISTORY_POINTS = 256
_INITIAL_STRIDE = 32
_BLOCK_COUNT = 10
_SERIES_INDICES = {
    "loss": layout.MODEL + layout.LOSS,
    "base_rate_loss": layout.BASELINE + layout.LOSS,
    "mean_label": layout.LABEL,
    "mean_prediction": layout.MODEL + layout.PREDICTION,
}


class MetricsSummary(WindowMetrics, total=False):
    """The overall metrics, with those of the window in `recent`. `expected` needs pending predictions."""

    loss_name: str
    warmup_count: int
    recent: WindowMetrics
    expected: dict[str, float | None]


class MetricsReport(TypedDict):
    task: Task
    history: dict[str, list[float | None]]
    overall: ChartData
    recent: ChartData


class _History:
    """Points of (event row, cumulative sums) every `stride` rows. When full, the stride doubles."""

    def __init__(self) -> None:
        self._points: list[F64] = []
        self._stride = self.rows_until_point = _INITIAL_STRIDE

    def add_point(self, point: F64) -> None:
        self._points.append(point)
        if len(self._points) == MAX_HISTORY_POINTS:
            self._downsample()
        self.rows_until_point = self._stride

    def _downsample(self) -> None:
        self._points, self._stride = self._points[1::2], 2 * self._stride

    def get_series(self, latest_point: F64) -> dict[str, list[float | None]]:
        """Return the means between consecutive points. The last interval extends to `latest_point`."""
        points = np.array([np.zeros_like(latest_point), *self._points[:-1], latest_point])
        with np.errstate(invalid="ignore"):
            intervals = np.diff(points[:, 1:], axis=0)
        nonempty_mask = intervals[:, ROW_COUNT] > 0
        means = {
            name: [safe_divide(sums[index], sums[layout.WEIGHT]) for sums in intervals[nonempty_mask]]
            for name, index in _SERIES_INDICES.items()
        }
        totals, loss_index = points[1:, 1:][nonempty_mask], _SERIES_INDICES["loss"]
        means["loss_so_far"] = [safe_divide(sums[loss_index], sums[layout.WEIGHT]) for sums in totals]
        return {"row": points[1:, 0][nonempty_mask].astype(int).tolist(), **means}

    def get_state(self) -> State:
        points = np.array(self._points).reshape(-1, 1 + SUM_COUNT)
        return {"marks": points, "stride": self._stride, "rows_to_mark": self.rows_until_point}

    def set_state(self, state: State) -> None:
        self._points = list(np.array(state["marks"]))
        self._stride, self.rows_until_point = state["stride"], state["rows_to_mark"]

    def merge(self, other: "_History", latest_point: F64, other_latest_point: F64) -> None:
        """Add the points of the shard `other` to these, as if both had run concurrently."""
        while self._stride != other._stride:
            min(self, other, key=lambda history: history._stride)._downsample()
        length = max(len(self._points), len(other._points))
        points = self._points + [latest_point] * (length - len(self._points))
        other_points = other._points + [other_latest_point] * (length - len(other._points))
        self._points = [left + right for left, right in zip(points, other_points, strict=True)]


class Metrics:
    """Weighted metrics of a model and a base-rate baseline, over the whole stream and a recent window.

    The window advances in tenths of its length, so it holds the last 90% to 100% of `window` labelled
    rows. Memory is fixed, and no metric depends on batch boundaries.

    >>> metrics = Metrics("binary")
    >>> metrics.update(np.array([0.0, 1.0]), np.array([0.2, 0.9]), np.ones(2), np.arange(2))
    >>> metrics.get_summary()["auc"]
    1.0
    """

    def __init__(self, task: Task, window: int = 20_000, costs: Costs | None = None) -> None:
        self.task, self.window, self._costs = task, window, costs or Costs()
        self._rows_per_block = max(window // _BLOCK_COUNT, 1)
        self._blocks, self._block_index = np.zeros((_BLOCK_COUNT, ACCUMULATOR_SIZE)), 0
        self._completed = np.zeros(ACCUMULATOR_SIZE)  # all rows before the current block
        self._baseline, self._entropy = np.zeros(CLASS_WEIGHTS), np.zeros(2)
        self._history, self.last_row = _History(), -1
        self.warmup_count = 0
        """The events that were scored before the model had learned a label."""

    def train_baseline(self, labels: F64, weights: F64, rows: I64) -> None:
        """Let the baseline learn warm-up rows, as the model does, without adding them to any metric."""
        mask = np.isfinite(labels) & (weights > 0)
        if mask.any():
            self.last_row = int(rows[mask][-1])
            labels, weights, discarded = labels[mask], weights[mask], np.zeros(ACCUMULATOR_SIZE)
            if self.task == "classes":
                self._ensure_capacity(CLASS_WEIGHTS + int(labels.max()) + 1)
            layout.accumulate_rows(
                TASKS.index(self.task), labels, np.zeros(len(labels)), weights, discarded, self._baseline
            )

    def update(self, labels: F64, predictions: F64, weights: F64, rows: I64) -> None:
        """Evaluate `predictions`, of shape (rows,) or (rows, classes), at the event row numbers `rows`.

        Rows with no label, no prediction or no weight are skipped.
        """
        matrix = predictions if predictions.ndim == 2 else predictions[:, None]
        if not matrix.shape[1]:  # No class is known yet.
            matrix = np.zeros((len(matrix), 1))
        valid_mask = np.isfinite(labels + (matrix[:, 0] if matrix.shape[1] == 1 else matrix.sum(axis=1))) & (
            weights > 0
        )
        if not valid_mask.all():
            indices = np.flatnonzero(valid_mask)
            labels, matrix = labels.take(indices), matrix.take(indices, axis=0)
            weights, rows = weights.take(indices), rows.take(indices)
        if self.task == "classes" and len(labels):
            self._ensure_capacity(CLASS_WEIGHTS + int(labels.max()) + 1)
        labels, weights, matrix = (
            to_kernel_array(values, np.float64) for values in (labels, weights, matrix)
        )
        start = 0
        while start < len(labels):
            capacity = max(self._rows_per_block - int(self._blocks[self._block_index, ROW_COUNT]), 1)
            stop = min(len(labels), start + capacity, start + self._history.rows_until_point)
            self.last_row = int(rows[stop - 1])
            self._add_rows(labels[start:stop], matrix[start:stop], weights[start:stop])
            start = stop

    def _add_rows(self, labels: F64, matrix: F64, weights: F64) -> None:
        block, task_index = self._blocks[self._block_index], TASKS.index(self.task)
        layout.accumulate_rows(task_index, labels, matrix.ravel(), weights, block, self._baseline)
        self._history.rows_until_point -= len(labels)
        if not self._history.rows_until_point:
            self._history.add_point(self._get_latest_point())
        if block[ROW_COUNT] >= self._rows_per_block:
            self._completed += block
            self._start_block()

    def _start_block(self) -> None:
        self._block_index = (self._block_index + 1) % _BLOCK_COUNT
        self._blocks[self._block_index] = 0

    def _ensure_capacity(self, size: int) -> None:
        if size > len(self._baseline):
            self._baseline = np.pad(self._baseline, (0, size - len(self._baseline)))

    def _get_latest_point(self) -> F64:
        sums = self._completed[:SUM_COUNT] + self._blocks[self._block_index, :SUM_COUNT]
        return np.append(self.last_row + 1, sums)

    def _get_accumulators(self) -> tuple[F64, F64]:
        return self._completed + self._blocks[self._block_index], self._blocks.sum(axis=0)

    def update_expected_loss(self, predictions: F64) -> None:
        """Add the entropy of `predictions` whose labels are pending. Only probabilities imply a loss."""
        if self.task == "classes" and predictions.shape[1] < 2:  # One column would be read as binary.
            predictions = np.pad(predictions, ((0, 0), (0, 2)))
        if LOSS_NAMES[self.task] == "log_loss" and predictions.size:
            # This decay gives rows the same mean age as the window does.
            decay, width = max(1 - 2 / self.window, 0.0), predictions.size // len(predictions)
            layout.accumulate_entropy(
                to_kernel_array(predictions, np.float64).ravel(), width, decay, self._entropy
            )

    def get_summary(self) -> MetricsSummary:
        """Return the overall and the recent metrics. An undefined metric is None."""
        overall, recent = (compute_metrics(self.task, sums, self._costs) for sums in self._get_accumulators())
        result: MetricsSummary = {"loss_name": LOSS_NAMES[self.task], **overall, "recent": recent}  # type: ignore[typeddict-item]
        result["warmup_count"] = self.warmup_count
        if self._entropy[1]:
            result["expected"] = {"log_loss": safe_divide(*self._entropy), "estimate": True}
        return result

    def get_history(self) -> dict[str, list[float | None]]:
        """Return the losses and means along the stream, as series of up to `MAX_HISTORY_POINTS` values."""
        return self._history.get_series(self._get_latest_point())

    def get_report(self) -> MetricsReport:
        """Return the data for the dashboard's charts."""
        overall, recent = (compute_chart_data(self.task, sums) for sums in self._get_accumulators())
        return {"task": self.task, "history": self.get_history(), "overall": overall, "recent": recent}

    def get_state(self) -> State:
        values = np.vstack([self._blocks, self._completed]).reshape(-1)
        nonzero_indices = np.flatnonzero(values)
        return {
            "touched": nonzero_indices.astype(np.int32),
            "sums": values[nonzero_indices],
            "filling": self._block_index,
            "seen": self._baseline.copy(),
            "entropy": self._entropy.copy(),
            "history": self._history.get_state(),
            "last_row": self.last_row,
            "warmup_count": self.warmup_count,
        }

    def set_state(self, state: State) -> None:
        accumulators = np.zeros((_BLOCK_COUNT + 1, ACCUMULATOR_SIZE))
        accumulators.flat[state["touched"]] = state["sums"]
        self._blocks, self._completed = accumulators[:-1], accumulators[-1]
        self._block_index, self.last_row = state["filling"], state["last_row"]
        self._baseline, self._entropy = np.array(state["seen"]), np.array(state["entropy"])
        self._history.set_state(state["history"])
        self.warmup_count = state.get("warmup_count", 0)  # Format 1 has none.

    def restore_window(self, state: State) -> None:
        """Replace the recent window by that of an earlier `state`. The overall metrics are unchanged."""
        earlier = Metrics(self.task, self.window)
        earlier.set_state(state)
        self._completed += self._blocks[self._block_index]
        self._blocks, self._block_index = earlier._blocks, earlier._block_index
        if self._blocks[self._block_index, ROW_COUNT]:  # Its rows are already in `_completed`.
            self._start_block()

    def merge(self, state: State) -> None:
        """Add the `state` of a shard that numbers its events from 0. The window becomes the union of both."""
        other = Metrics(self.task, self.window)
        other.set_state(state)
        self._history.merge(other._history, self._get_latest_point(), other._get_latest_point())
        self._blocks += np.roll(other._blocks, self._block_index - other._block_index, axis=0)
        self._completed += other._completed
        self._ensure_capacity(len(other._baseline))
        self._baseline[: len(other._baseline)] += other._baseline
        self._baseline[layout.CLASS_COUNT] = np.count_nonzero(self._baseline[CLASS_WEIGHTS:])
        self._entropy += other._entropy
        self.warmup_count += other.warmup_count
        self.last_row += other.last_row + 1
