"""The drift monitor, which splits the stream into windows of rows and turns their alarms into incidents."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.drift import evidence, observation, reporting
from tidemill_models.drift.binning import TokenDescriber
from tidemill_models.drift.blocks import BLOCKS_PER_WINDOW, MAX_SEGMENT_WINDOWS
from tidemill_models.drift.detector import WindowEnd, raise_alarm
from tidemill_models.drift.histograms import MIN_REFERENCE_WINDOWS, WindowedHistograms
from tidemill_models.drift.incidents import (
    KINDS,
    DriftSignal,
    IncidentRecord,
    IncidentTracker,
    Kind,
    format_incidents,
)
from tidemill_models.drift.labels import LabelSignal
from tidemill_models.drift.observation import CURSOR, PROGRESS, Events, Labels, MonitorArrays, Scratch
from tidemill_models.drift.options import DriftOptions
from tidemill_models.drift.signals import FeatureSignals, PredictionSignal
from tidemill_models.drift.statistics import compare_histograms
from tidemill_models.features.rows import ColumnValues
from tidemill_models.jit import to_kernel_array
from tidemill_models.types import F64, I64, State, Task

_PROGRESS_KEYS = ["window", "windows", "scored", "released", "time", "window_began", "looked_at"]
_PROGRESS_KEYS += ["generation_window", "generation_time", "window_start_count"]
"""The stored key of each field of `PROGRESS`."""


class ScoredBatch(NamedTuple):
    """Events at prediction time. `names` is indexed by `cells.columns`."""

    names: list[str]
    cells: ColumnValues
    margins: F64  # log-odds if binary, the top class's log-probability for classes, otherwise the prediction
    rows: I64
    times: F64 | None


class LabelledBatch(NamedTuple):
    """Events with their labels, in scoring order. A row with a NaN label is skipped."""

    names: list[str]
    cells: ColumnValues
    labels: F64
    predictions: F64  # as served; for classes, `[event, class]` probabilities
    rows: I64  # the event row at which each label was released


_NO_INDICES, _NO_NUMBERS = np.zeros(0, np.int64), np.zeros(0)
_NO_CELLS = ColumnValues(_NO_INDICES, np.zeros((0, 0), np.uint32), np.zeros((0, 0)), _NO_INDICES)
_NOTHING_SCORED = ScoredBatch([], _NO_CELLS, _NO_NUMBERS, _NO_INDICES, None)
_NOTHING_LABELLED = LabelledBatch([], _NO_CELLS, _NO_NUMBERS, _NO_NUMBERS, _NO_INDICES)


class DriftMonitor:
    """Results and state depend only on the rows, not on batch boundaries or column order."""

    def __init__(
        self,
        options: DriftOptions,
        task: Task,
        is_sensitive: Callable[[str], bool] = lambda _: False,
        describe_token: TokenDescriber = lambda _: None,
    ) -> None:
        """No value of a column for which `is_sensitive(name)` is true is stored or reported."""
        self.options, self.task, self._is_sensitive = options, task, is_sensitive
        self._describe_token = describe_token
        self._features = FeatureSignals(options, task, is_sensitive)
        self._prediction, self._label = PredictionSignal(options, task), LabelSignal(options, task)
        self._incidents = IncidentTracker(tolerance=(options.persistence + 1) * options.window)
        self._progress_array = np.array(
            [(0, 0, 0, 0, math.nan, math.nan, math.nan, 0, math.nan, 0)], PROGRESS
        )

    def observe_step(
        self, scored: ScoredBatch | None, labelled: LabelledBatch | None
    ) -> list[IncidentRecord]:
        """Count a step's `scored` events and the `labelled` ones released among them. Return new records."""
        if not self.options.enabled:
            return []
        scored, labelled = scored or _NOTHING_SCORED, labelled or _NOTHING_LABELLED
        times = _NO_NUMBERS if scored.times is None else to_kernel_array(scored.times, np.float64)
        margins = to_kernel_array(scored.margins, np.float64)
        labels, residuals = to_kernel_array(labelled.labels, np.float64), self._compute_residuals(labelled)
        event_rows, label_rows = (to_kernel_array(batch.rows, np.int64) for batch in (scored, labelled))
        features, records, cursors = self._features, [], np.zeros(1, CURSOR)
        scratch = Scratch.create(max(len(margins), len(labels)), len(features.concept.totals))
        while True:  # Serving a request may replace any array, and change the columns' indices.
            cells = self._index_cells(scored)
            label_cells = cells if labelled.cells is scored.cells else self._index_cells(labelled)
            is_selected = np.zeros(len(features.indices) + 1, np.bool_)
            cursors["request"] = request = observation.observe_rows(
                self._get_arrays(),
                Events(cells, event_rows, margins, times, self.task == "binary"),
                Labels(label_cells, label_rows, labels, residuals),
                cursors,
                bool(self._incidents.open) or not features.has_spare_capacity,
                is_selected,
                scratch,
            )
            match request:
                case observation.REGISTER_COLUMNS:
                    rows = slice(cursors["event_start"][0], cursors["event_stop"][0])
                    features.register_columns(scored.names, scored.cells, cells.column_indices, rows)
                case observation.RAISE_ALARMS:
                    records += self._raise_alarms(np.flatnonzero(is_selected).tolist())
                case observation.FIT_BINS:
                    self._fit_bins(np.flatnonzero(is_selected).tolist(), cursors[0])
                case observation.FINISH_WINDOW:
                    records += self._finish_window(cursors[0])
                    features.update_capacity()
                case _:
                    return records

    def get_open_incidents(self) -> list[IncidentRecord]:
        return format_incidents(self._incidents.open)

    def get_summary(self) -> dict[str, Any]:
        """Return the `drift` section of `summary.json`."""
        return {
            "warming_up": self._progress["window_count"] < self.options.persistence + MIN_REFERENCE_WINDOWS,
            "incidents": sum(self._incidents.counts.values()),
            "open": len(self._incidents.open),
            "by_kind": dict(self._incidents.counts),
            "max_score": float(self._features.values.statuses["score"].max()),
            "columns": len(self._features.indices),
            "unwatched_columns": len(self._features.unmonitored),
        }

    def get_report(self, describe_token: TokenDescriber, limit: int = 50) -> dict[str, Any]:
        """Return the summary with the histograms of the `limit` most drifted columns."""
        return self.get_summary() | {
            "threshold": self.options.threshold,
            "features": reporting.report_features(self._features, describe_token, limit),
            "prediction": reporting.report_prediction(self._prediction),
            "label": reporting.report_label(self._label),
            "open_incidents": self.get_open_incidents(),
            "recent_incidents": format_incidents(self._incidents.closed),
        }

    def get_state(self) -> State:
        values = (None if math.isnan(value) else value for value in self._progress.values())
        progress = dict(zip(_PROGRESS_KEYS, values, strict=True))
        return {"clock": progress} | {key: part.get_state() for key, part in self._components.items()}

    def set_state(self, state: State) -> None:
        clock = {"window_start_count": state["clock"]["scored"]} | state["clock"]
        self._progress_array[0] = tuple(
            math.nan if clock[key] is None else clock[key] for key in _PROGRESS_KEYS
        )
        for key, part in self._components.items():
            part.set_state(state[key])
        self._features.blocks.skip_to_window(clock["window"])  # Snapshot format 1 has no blocks.

    def warm_start(self, state: State) -> None:
        """Start from the references in another run's `state`. An ongoing shift opens a new incident."""
        self.set_state(state | {"incidents": IncidentTracker(0).get_state()})
        self._progress_array["window_index"] = 0
        self._features.reset_blocks()
        for histograms in self._histograms.values():
            for field in ("alarmed", "held_windows", "onset_row", "onset_time"):
                histograms.statuses[field] = 0

    def merge(self, state: State) -> None:
        """Add the counts and incidents in another shard's `state`, for a combined report."""
        other = DriftMonitor(self.options, self.task, self._is_sensitive)
        other.set_state(state)
        for key, part in self._components.items():
            part.merge(other._components[key])

    @property
    def _progress(self) -> dict[str, Any]:
        """A copy of the `PROGRESS` record, as Python numbers."""
        return dict(zip(PROGRESS.names or (), self._progress_array.item(), strict=True))

    @property
    def _components(self) -> dict[str, Any]:
        parts = self._features, self._prediction, self._label, self._incidents
        return dict(zip(("columns", "prediction", "label", "incidents"), parts, strict=True))

    @property
    def _histograms(self) -> dict[Kind, WindowedHistograms]:
        outputs = self._label.histograms, self._prediction.histograms
        return dict(zip(KINDS, (self._features.values, self._features.concept, *outputs), strict=True))

    def _get_arrays(self) -> MonitorArrays:
        features, prediction = self._features, self._prediction
        return MonitorArrays(
            features.values.get_arrays(),
            features.concept.get_arrays(),
            features.binner.get_arrays(),
            features.blocks.get_arrays(),
            prediction.histograms.get_arrays(),
            prediction.binner.get_arrays(),
            self._label.get_arrays(),
            self._progress_array,
            self.options,
        )

    def _index_cells(self, batch: ScoredBatch | LabelledBatch) -> ColumnValues:
        """Return the cells of `batch`, with the column indices of the histograms."""
        return batch.cells._replace(column_indices=self._features.get_indices(batch.names, batch.cells))

    def _compute_residuals(self, batch: LabelledBatch) -> F64:
        if batch.predictions.ndim == 1:
            return batch.labels - batch.predictions
        if not batch.predictions.shape[1]:
            return np.zeros(len(batch.labels))
        residuals: F64 = (batch.predictions.argmax(axis=1) == batch.labels) - batch.predictions.max(axis=1)
        return residuals

    def _fit_bins(self, columns: list[int], cursor: Any) -> None:
        self._features.fit_bins(columns)
        if cursor["is_label_ready"]:
            self._label.fit_bins()
        if cursor["is_prediction_ready"]:
            self._prediction.binner.fit_column(0)

    def _raise_alarms(self, columns: list[int]) -> list[IncidentRecord]:
        """Raise an alarm for the abrupt change of each of `columns` in the last tested block."""
        features, progress = self._features, self._progress
        blocks, values = features.blocks, features.values
        row, time = blocks.get_first_row(blocks.next_block), blocks.get_time(blocks.next_block - 1)
        # `scored_count` includes the rest of the window's batch, so the position is derived from the window.
        position = progress["window_start_count"] + row - progress["window_index"] * self.options.window
        duration = time - blocks.get_time(blocks.next_block - 1 - BLOCKS_PER_WINDOW)
        end = WindowEnd(position, time, duration, row)
        for column in columns:
            counts, reference = features.find_segment(column).counts, values.reference[column]
            score = float(compare_histograms(counts[None], reference[None]).score[0])
            raise_alarm(values.get_arrays(), self.options, column, score, end)
        return self._update_incidents(row, position)

    def _update_incidents(self, row: int, position: int) -> list[IncidentRecord]:
        return self._incidents.update(self._get_signals(), self._was_reset, self._describe, row, position)

    def _finish_window(self, cursor: Any) -> list[IncidentRecord]:
        """Act on the results of a closed window, which are in the `CURSOR` record."""
        progress, features, label = self._progress, self._features, self._label
        row, has_changed = (progress["window_index"] + 1) * self.options.window, cursor["has_alarm_change"]
        if cursor["has_prediction_change"]:
            if self._is_prediction_alarm_benign():
                self._prediction.reset()
            else:
                has_changed = True
        if cursor["is_overflow_check_due"]:
            features.refit_overflowing_bins(cursor["overflow_seconds"])
        if cursor["is_generation_over"]:
            for histograms in self._histograms.values():
                histograms.rotate_generations()
            features.refit_saturated_bins()
        self._incidents.refresh_evidence(self._describe, row - MAX_SEGMENT_WINDOWS * self.options.window)
        if not has_changed:
            return []
        records = self._update_incidents(row, progress["scored_count"])
        features.refit_saturated_bins()
        status = label.histograms.statuses[0]
        if status["reference_was_reset"] and status["episodes"] == 1 and label.is_out_of_range():
            label.reset()
            features.reset_concept()
        return records

    def _is_prediction_alarm_benign(self) -> bool:
        """Whether the predictions are alarmed because of a familiar shift elsewhere, or of training."""
        if not self._prediction.histograms.statuses["alarmed"][0]:
            return False
        causes = self._features.values, self._features.concept, self._label.histograms
        is_recurring = not self._incidents.open and any(each.statuses["shifted"].any() for each in causes)
        return is_recurring or self._prediction.is_converging(self._label)

    def _get_signals(self) -> list[DriftSignal]:
        features, signals = self._features, []
        held_columns = np.flatnonzero(features.values.statuses["held_windows"]).tolist()
        impacts = features.compute_impacts({column: features.find_segment(column) for column in held_columns})
        names = [None, *features.indices]
        for kind, histograms in self._histograms.items():
            for column in np.flatnonzero(histograms.statuses["warning"]).tolist():
                status = histograms.statuses[column]
                score, onset = float(max(status["score"], status["residual_score"])), int(status["onset"])
                impact = float(impacts[column]) if kind == "feature" else score
                signals.append(
                    DriftSignal(kind, names[column], bool(status["alarmed"]), onset, score, impact)
                )
        return signals

    def _was_reset(self, kind: Kind, name: str | None) -> bool:
        return bool(self._get_column_status(kind, name)["reference_was_reset"])

    def _get_column_status(self, kind: Kind, name: str | None) -> Any:
        """Return the status of column `name`. An evicted column has that of column 0."""
        return self._histograms[kind].statuses[0 if name is None else self._features.indices.get(name, 0)]

    def _describe(self, kind: Kind, name: str | None) -> evidence.Evidence | None:
        if not self._get_column_status(kind, name)["warning"]:
            return None
        if name is None:
            if kind == "label":
                return evidence.describe_label(self._label, self.task)
            return evidence.describe_prediction(self._prediction)
        if kind == "feature":
            return evidence.describe_feature(self._features, name, self._describe_token)
        return evidence.describe_concept(self._features, name, self.task, self._describe_token)
