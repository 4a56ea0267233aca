"""Detects the events of a warm-started run (`--from`) that its parent run already processed."""

import numpy as np
import pyarrow as pa

from tidemill.labels.table import hash_ids
from tidemill.schema.watermark import Watermark, WatermarkSeries
from tidemill_models.types import F64, I64, Bools, State

MAX_RECENT_EVENTS = 100_000


class WarmStartDeduplicator:
    """Events before the parent run's watermark are duplicates. Later ones are compared by id.

    So are those that a provisional jump skipped, because the parent may have ended on future timestamps.
    """

    def __init__(self, window: float = 0.0) -> None:
        self._window, self.watermark = window, Watermark(window)
        self._recent_keys = self._parent_keys = np.empty(0, np.int64)
        self._recent_times = self._parent_times = np.empty(0)
        self._parent_bounds = np.array([-np.inf])

    def add_events(self, ids: pa.Array | None, times: F64) -> tuple[Bools, WatermarkSeries]:
        """Add events with finite `times`. Return the duplicate mask and the watermark after each event."""
        duplicate_mask = ~_is_open(self._parent_bounds, times)
        if len(self._parent_times) and len(indices := np.flatnonzero(np.isin(times, self._parent_times))):
            duplicate_mask[indices] = np.isin(_compute_keys(ids, times, indices), self._parent_keys)
        watermarks, bounds = self.watermark.advance(times, duplicate_mask), self.watermark.get_open_bounds()
        indices, retain_mask = np.flatnonzero(_is_open(bounds, times)), _is_open(bounds, self._recent_times)
        keys = np.concatenate([self._recent_keys[retain_mask], _compute_keys(ids, times, indices)])
        times = np.concatenate([self._recent_times[retain_mask], times[indices]])
        self._recent_keys, self._recent_times = keys[-MAX_RECENT_EVENTS:], times[-MAX_RECENT_EVENTS:]
        return duplicate_mask, watermarks

    def get_state(self) -> State:
        return {
            "clock": self.watermark.get_state(),
            "newest": [self._recent_keys, self._recent_times],
            "seen": [self._parent_keys, self._parent_times, self._parent_bounds],
        }

    def set_state(self, state: State) -> None:
        self.watermark = Watermark(self._window, state["clock"])
        self._recent_keys, self._recent_times = state["newest"]
        self._parent_keys, self._parent_times, bounds = state["seen"]
        self._parent_bounds = np.atleast_1d(bounds)

    def warm_start(self, state: State) -> None:
        """Start from the parent run's `state`."""
        self.set_state(state)
        self._parent_keys, self._parent_times = state["newest"]
        self._parent_bounds = self.watermark.get_open_bounds()


def _is_open(bounds: F64, times: F64) -> Bools:
    """Return which `times` are skipped or not yet reached, given `Watermark.get_open_bounds`."""
    return np.asarray(
        times >= bounds[0] if len(bounds) == 1 else np.searchsorted(bounds, times, "right") % 2 == 1
    )


def _compute_keys(ids: pa.Array | None, times: F64, indices: I64) -> I64:
    if ids is None or not len(indices):
        return times[indices].view(np.int64)
    return np.asarray(hash_ids(ids.slice(indices[0]))[indices - indices[0]])
