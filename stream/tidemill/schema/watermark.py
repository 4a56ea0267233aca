"""The event-time watermark of a stream, robust to outlier timestamps.

When a time jump occurs, a gap in the stream is indistinguishable from a few future timestamps. So the
watermark follows it provisionally, and rewinds if most of the records after it fall inside the skipped range.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, Bools, State

CONFIRMATION_COUNT = 4
"""The watermark follows a time jump once this many consecutive records confirm it."""
LONG_JUMP_CONFIRMATION_COUNT = 1000
REWIND_CONFIRMATION_COUNT = 8
"""A rewind requires this many consecutive records behind the watermark."""
REWIND_HORIZON = 1 << 14
"""A jump is provisional for this many records."""

_MAX_JUMPS = 16
_DISORDER_MULTIPLIER, _DISORDER_SMOOTHING_COUNT = 16, 256
_WINDOWLESS_TOLERANCE_SECONDS = 600.0
_MIN_TIME = -sys.float_info.max  # JSON has no infinity
_START, _END, _RECORD_COUNT, _VOTES = range(4)
"""The columns of `jumps`: the skipped time range, and two counters at the time of the jump."""

_WATERMARK = np.dtype(
    [
        ("time", np.float64),
        ("max_time", np.float64),
        ("recent_times", np.float64, CONFIRMATION_COUNT),
        ("record_count", np.int64),
        ("recent_advances", np.float64, 2),
        ("long_jump_count", np.int64),
        ("disorder", np.float64),  # the mean backward step between records, each clipped to the window
        ("behind_count", np.int64),  # consecutive records behind the watermark by over the tolerance
        ("votes", np.int64),  # the records that were not behind, minus those that were
        ("confirmed_at", np.int64),  # `record_count` at the last jump that needed confirmation, or 0
        ("jump_count", np.int64),
        ("jumps", np.float64, (_MAX_JUMPS, 4)),  # oldest first
    ]
)
_FIELDS_BY_STATE_KEY = {
    "recent": "recent_times",
    "seen": "record_count",
    "strides": "recent_advances",
    "leaping": "long_jump_count",
    **{name: name for name in ("disorder", "behind_count", "votes", "confirmed_at")},
}


class WatermarkSeries(NamedTuple):
    """The values after each record, in seconds."""

    times: F64
    tolerances: F64  # the distance from the watermark that the stream's disorder explains


def get_max_time_jump(window: float) -> float:
    """Return the jump, in seconds, above which a faulty producer is more likely than an idle stream."""
    return max(30 * 86400.0, 4 * window)


def get_min_tolerance(window: float) -> float:
    """Return the distance from the watermark, in seconds, within which a time is never an outlier."""
    return window / 10 or _WINDOWLESS_TOLERANCE_SECONDS


class Watermark:
    """-inf before `CONFIRMATION_COUNT` records. `window` is the join window in seconds, or 0 with no join."""

    def __init__(self, window: float, state: State | None = None) -> None:
        self._window = window
        self._record = record = np.zeros(1, _WATERMARK)
        record["time"] = record["max_time"] = -np.inf
        if state:
            record["time"], record["max_time"] = float(state["now"]), float(state.get("max") or state["now"])
            for key, field in _FIELDS_BY_STATE_KEY.items():
                record[field] = state.get(key, 0)
            jumps = np.reshape(state.get("jumps", ()), (-1, 4))
            record["jump_count"], record["jumps"][0, : len(jumps)] = len(jumps), jumps

    @property
    def current_time(self) -> float:
        return float(self._record["time"][0])

    @property
    def max_time(self) -> float:
        """The highest value so far, which a rewind does not lower."""
        return float(self._record["max_time"][0])

    def advance(self, times: F64, repeated_mask: Bools | None = None) -> WatermarkSeries:
        """Return the watermark after each of `times`, in epoch seconds. Repeated records cannot rewind it."""
        series, window = WatermarkSeries(np.empty(len(times)), np.empty(len(times))), self._window
        repeated_mask = np.zeros(len(times), np.bool_) if repeated_mask is None else repeated_mask
        limits = (window, get_min_tolerance(window), get_max_time_jump(window))
        _advance(self._record, np.array(times), repeated_mask, limits, series)
        return series

    def has_jumped_within(self, record_count: int) -> bool:
        """Return whether one of the last `record_count` records confirmed an unusually large advance."""
        state = self._record[0]
        return bool(state["confirmed_at"] > max(0, state["record_count"] - record_count))

    def get_time_before_jumps(self, record_count: int) -> float:
        """Return the watermark before the last `record_count` records' provisional jumps of over a window."""
        starts, ends = self._get_provisional_jumps(record_count)[:, :_RECORD_COUNT].T
        is_long = (starts > _MIN_TIME) & (ends > starts + self._window)
        return float(starts[is_long].min(initial=self.current_time))

    def get_open_bounds(self) -> F64:
        """Return the start and end of each provisional jump, then the watermark, in ascending order."""
        return np.append(self._get_provisional_jumps()[:, :_RECORD_COUNT], self.current_time)

    def get_state(self) -> State:
        """Return plain JSON. The times are strings, because JSON has no infinity."""
        return {key: self._record[field][0].tolist() for key, field in _FIELDS_BY_STATE_KEY.items()} | {
            "now": str(self.current_time),
            "max": str(self.max_time),
            "jumps": self._get_provisional_jumps().tolist(),
        }

    def _get_provisional_jumps(self, record_count: int = REWIND_HORIZON) -> F64:
        state = self._record[0]
        jumps: F64 = state["jumps"][: state["jump_count"]]
        return np.compress(jumps[:, _RECORD_COUNT] > state["record_count"] - record_count, jumps, axis=0)


@kernel
def _advance(record: Any, times: F64, repeated_mask: Bools, limits: Any, series: WatermarkSeries) -> None:
    state, advances = record[0], record[0].recent_advances
    window, min_tolerance, max_time_jump = limits
    for index, time in enumerate(times):
        if state.record_count:
            step = state.recent_times[(state.record_count - 1) % CONFIRMATION_COUNT] - time
            residual = min(max(step, 0.0), 10 * min_tolerance) - state.disorder
            state.disorder += residual * (1 / min(state.record_count, _DISORDER_SMOOTHING_COUNT))
        tolerance = max(min_tolerance, _DISORDER_MULTIPLIER * state.disorder)
        state.recent_times[state.record_count % CONFIRMATION_COUNT] = time
        state.record_count += 1
        if not repeated_mask[index]:
            is_behind = time < state.time - tolerance
            state.behind_count = state.behind_count + 1 if is_behind else 0
            state.votes += -1 if is_behind else 1
            if state.behind_count >= REWIND_CONFIRMATION_COUNT:
                _rewind_if_outvoted(state, tolerance)
        if state.record_count == CONFIRMATION_COUNT:
            state.time = _find_two_earliest(state.recent_times)[1]
            _record_jump(state, _MIN_TIME)
        elif state.record_count > CONFIRMATION_COUNT:
            state.long_jump_count = state.long_jump_count + 1 if time > state.time + max_time_jump else 0
            # On a sparse stream, large advances are normal and need no confirmation.
            needs_confirmation = time > state.time + max(window / 10, 4 * min(advances[0], advances[1]))
            if needs_confirmation:
                is_unconfirmed = 0 < state.long_jump_count < LONG_JUMP_CONFIRMATION_COUNT
                time = state.time if is_unconfirmed else _find_two_earliest(state.recent_times)[0]
            if time > state.time:
                start, state.time = state.time, time
                advances[0], advances[1] = time - start, advances[0]
                if time > start + min_tolerance:
                    _record_jump(state, start)
                    state.confirmed_at = state.record_count if needs_confirmation else state.confirmed_at
        state.max_time = max(state.max_time, state.time)
        series.times[index], series.tolerances[index] = state.time, tolerance


@noinline_kernel
def _record_jump(state: Any, start: float) -> None:
    """Append a jump from `start` to the watermark. If full, evict an expired one, or the newest short one."""
    jumps = state.jumps
    if state.jump_count == _MAX_JUMPS:
        evicted, min_length = 0, np.inf
        if jumps[0, _RECORD_COUNT] > state.record_count - REWIND_HORIZON:
            for index in range(_MAX_JUMPS):
                length = jumps[index, _END] - jumps[index, _START]
                min_length = min(min_length, length)
                evicted = index if length <= 2 * min_length else evicted
        for index in range(evicted, _MAX_JUMPS - 1):
            for column in range(4):
                jumps[index, column] = jumps[index + 1, column]
        state.jump_count -= 1
    index = state.jump_count
    jumps[index, _START], jumps[index, _END] = start, state.time
    jumps[index, _RECORD_COUNT], jumps[index, _VOTES] = state.record_count, state.votes
    state.jump_count += 1


@noinline_kernel
def _rewind_if_outvoted(state: Any, tolerance: float) -> None:
    """Undo the provisional jump that skipped the recent times, if most records since then were behind."""
    jumps, time = state.jumps, _find_two_earliest(state.recent_times)[0]
    for index in range(state.jump_count):
        if (
            jumps[index, _START] <= time < jumps[index, _END]
            and jumps[index, _RECORD_COUNT] > state.record_count - REWIND_HORIZON
            and state.votes < jumps[index, _VOTES] - CONFIRMATION_COUNT
        ):
            state.time, state.behind_count, state.jump_count = time, 0, index
            state.recent_advances[0] = state.recent_advances[1] = 0.0
            if time > jumps[index, _START] + tolerance:  # The recent times may be outliers too.
                jumps[index, _END], jumps[index, _VOTES], state.jump_count = time, state.votes, index + 1
            return


@inline_kernel
def _find_two_earliest(times: F64) -> tuple[float, float]:
    first = second = np.inf
    for time in times:
        first, second = min(first, time), min(second, max(first, time))
    return first, second
