"""Sliding-window and reference histograms of one signal, with each column's detector status."""

from typing import Any, NamedTuple

import numpy as np

from tidemill_models.drift.counting import BIN_COUNT, UNBINNED
from tidemill_models.drift.options import DriftOptions
from tidemill_models.drift.periodicity import STEP_HISTORY_SIZE
from tidemill_models.drift.statistics import SCRATCH_SHAPE
from tidemill_models.jit import inline_kernel
from tidemill_models.types import F32, F64, I64, State

_STATUS = np.dtype(
    [
        ("score", np.float64),  # PSI, minus its expectation under no change
        ("p_value", np.float64),
        ("residual_score", np.float64),  # the dependence of residuals on the bin, on the same scale
        ("baseline_psi", np.float64),  # the moving average of the score between consecutive windows
        ("last_window_psi", np.float64),
        ("max_missing", np.float64),  # the largest missing fraction of past episodes
        ("min_score", np.float64),  # the range of the score during an alarm
        ("max_score", np.float64),
        ("episode_time", np.float64),  # the event time at which the last episode started
        ("overflow_seconds", np.float64),  # how long nearly all values have been in an overflow bin
        ("reference_windows", np.int64),
        ("overlap_windows", np.int64),  # recent windows that the reference already includes
        ("shifted", np.int64),  # these four count consecutive windows in a state
        ("warning", np.int64),
        ("residual_shifted", np.int64),
        ("alarmed", np.int64),
        ("onset", np.int64),  # the position at which the warning started
        ("reference_was_reset", np.int64),  # whether the last episode ended by replacing the reference
        ("episodes", np.int64),  # drift episodes in the current and in the previous generation
        ("old_episodes", np.int64),
        ("is_daily", np.int64),  # whether this episode started at the same time of day as the last
        ("is_cyclic", np.int64),  # whether it has had a large or repeated gradual change
        ("is_periodic", np.int64),  # whether this episode's step continues a daily or weekly period
        ("held_windows", np.int64),  # windows until all recent ones follow a change that the blocks found
        ("step_score", np.float64),  # the largest abrupt change in this episode
        ("step_ends", np.int64),  # windows of this episode that differ abruptly from both neighbours
        ("peak_score", np.float64),
        ("onset_row", np.int64),  # the estimated row and event time (or 0) of the change behind the warning
        ("onset_time", np.float64),
    ]
)

MIN_REFERENCE_WINDOWS = 3
BASELINE_FACTOR = 3.0
"""A change must score this multiple of the column's baseline PSI."""
CURRENT_EPISODE, NEW_GENERATION, OLD_GENERATION, NEW_STEPS, OLD_STEPS = range(5)
LOW, HIGH = range(2)
_COLUMN_ARRAYS = {"tables": "tables", "recents": "recent", "statuses": "statuses", "envelopes": "seen_ranges"}
_COLUMN_ARRAYS |= {"steps": "steps"}
"""The attribute name for each stored key."""


class HistogramArrays(NamedTuple):
    """A `WindowedHistograms`, for kernels."""

    tables: F64
    recent: F64
    totals: F64
    statuses: Any
    seen_ranges: F32
    steps: F64
    window_counts: I64
    """One entry: the number of closed windows."""
    has_labels: bool
    fractions: F64
    """Scratch space for `after` and `before` of two comparisons."""
    sums: F64
    """Scratch space of `SCRATCH_SHAPE`."""


@inline_kernel
def get_open_slot(histograms: HistogramArrays) -> int:
    return int(histograms.window_counts[0] % (histograms.tables.shape[1] - 1))


def count_episodes(statuses: Any) -> I64:
    """Return each status's number of drift episodes in both generations."""
    return np.asarray(statuses["episodes"] + statuses["old_episodes"])


class WindowedHistograms:
    """Count tables for each column: one slot per recent window, then the reference in the last slot.

    `seen_ranges[column, age, low or high, bin, group]` bounds the fractions seen in the current drift episode
    and in two generations of past ones. A distribution within the past ranges is not novel. The ranges of
    steps are separate from those of gradual episodes, and apply only to a periodic step.
    """

    def __init__(self, options: DriftOptions, group_count: int = 1, *, has_labels: bool = False) -> None:
        self.options, self.group_count, self.has_labels = options, group_count, has_labels
        self._window_counts = np.zeros(1, np.int64)
        self.totals = np.zeros(group_count + 2)
        self.tables = np.zeros((1, options.persistence + 1, BIN_COUNT, group_count + 2))
        self.recent = np.zeros((1, BIN_COUNT, group_count + 2))  # the recent windows' sum at the last close
        self.statuses: Any = np.zeros(1, _STATUS)
        self.statuses["p_value"] = 1
        self.seen_ranges = np.zeros((1, OLD_STEPS + 1, 2, BIN_COUNT, group_count), np.float32)
        self.seen_ranges[:, :, LOW] = 1
        self.steps = np.zeros((1, STEP_HISTORY_SIZE, 2))  # the row and time of the last steps
        self._scratch = np.empty((4, BIN_COUNT, group_count)), np.empty(SCRATCH_SHAPE)

    def get_arrays(self) -> HistogramArrays:
        arrays = self.tables, self.recent, self.totals, self.statuses, self.seen_ranges, self.steps
        return HistogramArrays(*arrays, self._window_counts, self.has_labels, *self._scratch)

    @property
    def reference(self) -> F64:
        return self.tables[:, -1]

    def add_columns(self, count: int) -> None:
        """Append `count` copies of column 0."""
        for name in _COLUMN_ARRAYS.values():
            array = getattr(self, name)
            setattr(self, name, np.concatenate([array, np.repeat(array[:1], count, axis=0)]))

    def select_columns(self, columns: I64) -> None:
        for name in _COLUMN_ARRAYS.values():
            setattr(self, name, getattr(self, name)[columns])

    def restart_columns(self, columns: slice) -> None:
        """Discard the counts of `columns`, so that they collect a reference from the next window on."""
        self.tables[columns] = self.recent[columns] = 0
        self.statuses["reference_windows"][columns] = 0
        self.statuses["overlap_windows"][columns] = self.options.persistence

    def sum_newest_windows(self, column: int) -> F64:
        """Return the table of `column` without the oldest recent window, which may precede a change."""
        oldest_slot = self._window_counts[0] % self.options.persistence
        table: F64 = np.delete(self.tables[column, :-1], oldest_slot, axis=0).sum(axis=0)
        return table

    def clear_bins(self, column: int) -> None:
        """Discard everything that depends on the bins of `column`, before they are refitted."""
        status, ranges = self.statuses[column], self.seen_ranges[column]
        for table in (*self.tables[column], self.recent[column]):
            table[UNBINNED] = table[UNBINNED:].sum(axis=0)
            table[UNBINNED + 1 :] = 0
        ranges[:, LOW, UNBINNED:], ranges[:, HIGH, UNBINNED:] = 1, 0
        status["reference_windows"] = min(status["reference_windows"], self.options.persistence)
        self.reference[column] *= self.recent[column, :, 0].sum() / max(self.reference[column, :, 0].sum(), 1)

    def rotate_generations(self) -> None:
        """Discard the old generation of episodes, and start a new one."""
        ranges, statuses = self.seen_ranges, self.statuses
        for new, old in ((NEW_GENERATION, OLD_GENERATION), (NEW_STEPS, OLD_STEPS)):
            ranges[:, old] = ranges[:, new]
            ranges[:, new, LOW], ranges[:, new, HIGH] = 1, 0
        statuses["is_cyclic"] *= statuses["episodes"] > 0
        statuses["max_missing"] *= statuses["episodes"] > 0
        statuses["old_episodes"], statuses["episodes"] = statuses["episodes"], 0

    def merge(self, column: int, source: "WindowedHistograms", source_column: int, bin_map: F64) -> None:
        """Add the counts of `source_column`, rebinned by `bin_map`. Keep the more drifted status."""
        self.reference[column] += bin_map @ source.reference[source_column]
        self.recent[column] += bin_map @ source.recent[source_column]
        status, other = self.statuses[column], source.statuses[source_column]
        if (other["alarmed"] > 0, other["score"]) > (status["alarmed"] > 0, status["score"]):
            for field in ("alarmed", "warning", "shifted", "score", "p_value"):
                status[field] = other[field]

    def get_state(self) -> State:
        arrays = {key: getattr(self, name).copy() for key, name in _COLUMN_ARRAYS.items()}
        return {"windows": int(self._window_counts[0]), "totals": self.totals.copy()} | arrays

    def set_state(self, state: State) -> None:
        self._window_counts[0], self.totals = state["windows"], state["totals"].copy()
        self.tables, self.recent = state["tables"].copy(), state["recents"].copy()
        # Snapshot format 1 lacks the last status fields, the steps and their ranges.
        statuses, ranges = state["statuses"], state["envelopes"]
        self.statuses = np.zeros(len(statuses), _STATUS)
        for name, stored_name in zip(_STATUS.names or (), statuses.dtype.names, strict=False):
            self.statuses[name] = statuses[stored_name]
        self.seen_ranges = np.zeros((len(ranges), *self.seen_ranges.shape[1:]), np.float32)
        self.seen_ranges[:, :, LOW] = 1
        self.seen_ranges[:, : ranges.shape[1]] = ranges
        self.steps = np.array(state.get("steps", np.zeros((len(statuses), *self.steps.shape[1:]))))
