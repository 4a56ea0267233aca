"""Keeps windows open across a jump of the event watermark that the labels contradict."""

import numpy as np

from tidemill.schema.watermark import LONG_JUMP_CONFIRMATION_COUNT
from tidemill_models.types import F64, State

_MIN_LABEL_COUNT = 8


class TimeJumpFilter:
    """Delays a jump until the watermark rewinds, or for `LONG_JUMP_CONFIRMATION_COUNT` events.

    After a real gap in the events starts, the labels stop within about one window. If most labels in the
    skipped range are later than that, the jump probably comes from future timestamps.
    """

    def __init__(self, window: float, state: State | None = None) -> None:
        self._window = window
        self._held_time: float = state["held_time"] if state else 0.0
        self._remaining_count: int = state["remaining_count"] if state else 0

    def filter_watermarks(self, previous: float, watermarks: F64, label_times: F64) -> F64:
        """Return the non-decreasing `watermarks`, with `previous` before them, without the delayed jumps.

        `label_times` is sorted, and has the labels from `previous` up to the last watermark.
        """
        if watermarks[0] < previous:
            self._remaining_count = 0
        starts, filtered = np.append(previous, watermarks[:-1]), watermarks.copy()
        indices = np.flatnonzero((watermarks > starts + self._window) & (starts > -np.inf))
        bounds = [starts[indices], starts[indices] + self._window, watermarks[indices]]
        timely_counts, late_counts = np.diff(np.searchsorted(label_times, bounds, "right"), axis=0)
        end = self._remaining_count
        filtered[:end] = self._held_time
        for index in indices[late_counts >= np.maximum(timely_counts, _MIN_LABEL_COUNT)].tolist():
            if index >= end:
                self._held_time, end = float(starts[index]), index + LONG_JUMP_CONFIRMATION_COUNT
                filtered[index:end] = self._held_time
        self._remaining_count = max(0, end - len(watermarks))
        return filtered

    def get_state(self) -> State:
        return {"held_time": self._held_time, "remaining_count": self._remaining_count}
