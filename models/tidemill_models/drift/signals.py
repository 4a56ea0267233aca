"""The monitored distributions of the feature columns and the predictions."""

import math
from collections.abc import Callable

import numpy as np

from tidemill_models.drift.binning import Binner
from tidemill_models.drift.blocks import BlockHistograms, Segment
from tidemill_models.drift.counting import MISSING, NUMERIC
from tidemill_models.drift.histograms import WindowedHistograms, count_episodes
from tidemill_models.drift.labels import LABEL_GROUP_COUNTS, LabelSignal
from tidemill_models.drift.observation import UNKNOWN_COLUMN
from tidemill_models.drift.options import DriftOptions
from tidemill_models.features.rows import MISSING_TOKEN, ColumnValues
from tidemill_models.types import F64, I64, State, Task

_MIN_SHIFT_STANDARD_ERRORS, _MIN_SHIFT_STD, _MIN_SHIFT_LOG_ODDS = 5.0, 0.25, 0.45
_UNMONITORED = UNKNOWN_COLUMN - 1
_SATURATED_FRACTION, _OVERFLOW_FRACTION = 0.6, 0.9
_MAX_CYCLE_SECONDS = 35 * 86400
_MAX_ABSENT_COLUMNS, _MAX_ABSENT_FRACTION = 64, 0.01
_MAX_UNMONITORED_NAMES = 20_000
_MIN_COLUMN_LIMIT = 512


class FeatureSignals:
    """Histograms of each column's values (`values`) and of its values by label group (`concept`).

    Column 0 is always missing. A new column starts as a copy of it, because it has been missing so far.
    """

    def __init__(self, options: DriftOptions, task: Task, is_sensitive: Callable[[str], bool]) -> None:
        self._options, self._task, self._is_sensitive = options, task, is_sensitive
        self.indices: dict[str, int] = {}
        self.unmonitored: set[str] = set()
        self.binner, self.values = Binner(), WindowedHistograms(options)
        self.concept = WindowedHistograms(options, LABEL_GROUP_COUNTS[task], has_labels=True)
        self.blocks = BlockHistograms(options.window)
        self._was_full = False  # whether `unmonitored` was cleared at the end of the last window
        self._column_limit = _MIN_COLUMN_LIMIT

    def get_indices(self, names: list[str], cells: ColumnValues) -> I64:
        """Return the histogram index of each column of `cells`, which is negative if it has none."""
        batch_names, unmonitored = [names[index] for index in cells.column_indices.tolist()], self.unmonitored
        indices = [
            self.indices.get(name, _UNMONITORED if name in unmonitored else UNKNOWN_COLUMN)
            for name in batch_names
        ]
        return np.array(indices, np.int64)

    def register_columns(self, names: list[str], cells: ColumnValues, indices: I64, rows: slice) -> None:
        """Add the columns first present in `rows`, by first row and then name.

        `indices` are those of `cells`.
        """
        unknown = np.flatnonzero(indices == UNKNOWN_COLUMN)
        is_present = cells.tokens[unknown, rows] != MISSING_TOKEN
        is_new = is_present.any(axis=1)
        new_names = [names[index] for index in cells.column_indices[unknown[is_new]].tolist()]
        first_rows = is_present[is_new].argmax(axis=1)
        ordered_names = [name for _, name in sorted(zip(first_rows, new_names, strict=True))]
        self._add_columns(ordered_names, min(self._column_limit, self._options.max_columns))

    @property
    def has_spare_capacity(self) -> bool:
        """Whether `update_capacity` would change nothing."""
        return self._column_limit == _MIN_COLUMN_LIMIT and not (self._can_evict or self._was_full)

    @property
    def _can_evict(self) -> bool:
        return len(self.indices) >= _MAX_ABSENT_COLUMNS or bool(self.unmonitored)

    def update_capacity(self) -> None:
        """Evict columns and set the next window's limit.

        The table at most doubles in a window, so one very wide record allocates few histograms.
        """
        was_limited = bool(self.unmonitored) and len(self.indices) < self._options.max_columns
        self._evict_absent_columns()
        self._column_limit = max(_MIN_COLUMN_LIMIT, 2 * len(self.indices))
        if was_limited:
            self._was_full, self.unmonitored = True, set()

    def _evict_absent_columns(self) -> None:
        """Remove columns that no longer occur, if they are many or the table is full.

        They equal column 0, so nothing is lost. The columns in `unmonitored` can then be registered again.
        """
        self._was_full = False
        if not self._can_evict:
            return
        recent, reference = self.values.recent[..., 0], self.values.reference[..., 0]
        is_absent = recent[:, MISSING] == recent[0, MISSING]
        is_absent &= reference[:, MISSING] >= (1 - _MAX_ABSENT_FRACTION) * reference.sum(axis=1)
        is_absent &= self.values.statuses["warning"] + self.concept.statuses["warning"] == 0
        is_absent[0] = False
        if is_absent.sum() < (1 if self.unmonitored else _MAX_ABSENT_COLUMNS):
            return
        for part in (self.binner, self.values, self.concept, self.blocks):
            part.select_columns(np.flatnonzero(~is_absent))
        names = [name for name, index in self.indices.items() if not is_absent[index]]
        self.indices = {name: index for index, name in enumerate(names, 1)}
        self._was_full, self.unmonitored = bool(self.unmonitored), set()

    def find_segment(self, column: int) -> Segment:
        is_numeric = self.binner.columns["mode"][column] == NUMERIC
        return self.blocks.find_segment(column, self.values.reference[column], is_numeric=is_numeric)

    def fit_bins(self, columns: list[int]) -> None:
        for column in columns:
            if self.binner.fit_column(column):
                self._clear_bins(column)

    def refit_saturated_bins(self) -> None:
        """Refit stationary columns whose new reference lies mostly in an overflow bin."""
        statuses, reference = self.values.statuses, self.values.reference
        is_stationary = (count_episodes(statuses) <= 1) & (statuses["shifted"] == 0)
        for column in np.flatnonzero(is_stationary & (statuses["reference_was_reset"] > 0)).tolist():
            if self.binner.compute_overflow_fraction(column, reference[column, :, 0]) > _SATURATED_FRACTION:
                self.binner.reset_column(column)
                self._clear_bins(column)

    def refit_overflowing_bins(self, seconds: float) -> None:
        """Advance event time by `seconds`. Refit columns in an overflow bin for over `_MAX_CYCLE_SECONDS`."""
        for column in np.flatnonzero(count_episodes(self.values.statuses)).tolist():
            status, counts = self.values.statuses[column], self.values.recent[column, :, 0]
            overflows = self.binner.compute_overflow_fraction(column, counts) > _OVERFLOW_FRACTION
            status["overflow_seconds"] = (status["overflow_seconds"] + seconds) * overflows
            if status["overflow_seconds"] > _MAX_CYCLE_SECONDS and not status["warning"]:
                self.binner.reset_column(column)
                self._clear_bins(column)

    def reset_concept(self) -> None:
        self.concept = WindowedHistograms(self._options, LABEL_GROUP_COUNTS[self._task], has_labels=True)
        self.concept.add_columns(len(self.indices))

    def compute_impacts(self, segments: dict[int, Segment] | None = None) -> F64:
        """Return, per column, the sum over bins of |change in fraction| * |mean prediction's deviation|.

        The change of a column in `segments` is measured there instead of in the recent windows.
        """
        recent, reference = tables = self.values.recent, self.values.reference
        after, before = (table[..., 0] / np.maximum(table[..., 0].sum(1)[:, None], 1) for table in tables)
        # Centred within each period, so that a mean shift caused by other columns is not attributed here.
        deviation = sum(
            table[..., 1] - fractions * table[..., 1].sum(axis=1, keepdims=True)
            for table, fractions in ((recent, after), (reference, before))
        )
        distance = np.abs(deviation) / np.maximum(recent[..., 0] + reference[..., 0], 1)
        for column, segment in (segments or {}).items():
            after[column] = segment.counts[:, 0] / max(segment.counts[:, 0].sum(), 1)
        impacts: F64 = (np.abs(after - before) * distance).sum(axis=1)
        return impacts

    def merge(self, other: "FeatureSignals") -> None:
        """Add the counts of `other`, rebinned because each shard fits its own bins."""
        self._add_columns(list(other.indices), self._options.max_columns)
        self.unmonitored |= other.unmonitored - self.indices.keys()
        for column, source in enumerate([0, *(other.indices.get(name, 0) for name in self.indices)]):
            bin_map = self.binner.map_bins(column, other.binner, source)
            self.values.merge(column, other.values, source, bin_map)
            self.concept.merge(column, other.concept, source, bin_map)

    def get_state(self) -> State:
        parts = {
            "bins": self.binner.get_state(),
            "values": self.values.get_state(),
            "concept": self.concept.get_state(),
            "blocks": self.blocks.get_state(),
            "was_full": self._was_full,
            "column_limit": self._column_limit,
        }
        return {"names": list(self.indices), "unwatched": sorted(self.unmonitored)} | parts

    def set_state(self, state: State) -> None:
        self.indices = {name: index for index, name in enumerate(state["names"], 1)}
        self.unmonitored = set(state["unwatched"])
        self.binner.set_state(state["bins"])
        self.values.set_state(state["values"])
        self.concept.set_state(state["concept"])
        self._was_full = state.get("was_full", False)
        self._column_limit = state.get("column_limit", self._options.max_columns)
        self.reset_blocks()
        if "blocks" in state:
            self.blocks.set_state(state["blocks"])

    def reset_blocks(self) -> None:
        self.blocks = BlockHistograms(self._options.window, len(self.indices) + 1)

    def _add_columns(self, names: list[str], limit: int) -> None:
        names = [name for name in dict.fromkeys(names) if name not in self.indices]
        capacity = max(limit - len(self.indices), 0)
        self.unmonitored.update(names[capacity:][: max(_MAX_UNMONITORED_NAMES - len(self.unmonitored), 0)])
        if added := names[:capacity]:
            self.indices.update({name: index for index, name in enumerate(added, len(self.indices) + 1)})
            self.binner.add_columns([self._is_sensitive(name) for name in added])
            self.blocks.add_columns(len(added))
            for histograms in (self.values, self.concept):
                histograms.add_columns(len(added))
                if self._was_full:  # They may have occurred for long, so their appearance is not a change.
                    histograms.restart_columns(slice(-len(added), None))

    def _clear_bins(self, column: int) -> None:
        self.values.clear_bins(column)
        self.concept.clear_bins(column)
        self.blocks.clear_bins(column)


class PredictionSignal:
    """The histogram of the sampled predictions."""

    def __init__(self, options: DriftOptions, task: Task) -> None:
        self._options, self._task = options, task
        self.reset()

    def reset(self) -> None:
        self.binner, self.histograms = Binner(), WindowedHistograms(self._options)
        self.binner.columns["decrease_count"] = 1  # Disables counter detection.

    def is_converging(self, label: LabelSignal) -> bool:
        """Return whether training explains the shift: the mean is stable, or approaches that of `label`."""
        before, std = compute_moments(self.histograms.reference[0])
        after, recent_std = compute_moments(self.histograms.recent[0])
        standard_error = max(std, recent_std) / math.sqrt(self.histograms.recent[0, :, 0].sum())
        if abs(after - before) <= _MIN_SHIFT_STANDARD_ERRORS * standard_error:
            return True
        if self._task == "classes":
            return after > before - _MIN_SHIFT_LOG_ODDS / 2
        label_mean, label_std = compute_moments(label.histograms.recent[0])
        if label.histograms.recent.any() and abs(after - label_mean) < abs(before - label_mean):
            return True
        if self._task != "binary":
            return abs(after - before) <= _MIN_SHIFT_STD * max(std, label_std)
        odds = sorted([after * (1 - before), before * (1 - after)])
        return odds[1] <= odds[0] * math.exp(_MIN_SHIFT_LOG_ODDS)

    def merge(self, other: "PredictionSignal") -> None:
        self.histograms.merge(0, other.histograms, 0, self.binner.map_bins(0, other.binner, 0))

    def get_state(self) -> State:
        return {"bins": self.binner.get_state(), "panel": self.histograms.get_state()}

    def set_state(self, state: State) -> None:
        self.binner.set_state(state["bins"])
        self.histograms.set_state(state["panel"])


def compute_moments(table: F64) -> tuple[float, float]:
    """Return the mean and standard deviation of the outputs in a `[bin, channel]` table with one group."""
    count, total, sum_of_squares = table.sum(axis=0).tolist()
    mean = total / max(count, 1)
    return mean, math.sqrt(max(sum_of_squares / max(count, 1) - mean * mean, 0))
