"""When join windows close: `OutageDetector` computes the close watermark, and `WindowTimers` applies it.

A label is processed when the event watermark reaches its time, so label read-ahead has no effect. The label
gap is measured in events, not seconds, so low traffic does not trigger an outage.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.schema.watermark import CONFIRMATION_COUNT, REWIND_HORIZON, WatermarkSeries
from tidemill.store.spill import SpillQueue
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, I64, Bools, State

MEAN_GAP_MULTIPLIER = 25
"""A Poisson stream has a gap of this many times its mean with probability e^-25."""
MIN_GAP_THRESHOLD, MIN_WARMUP_GAP_THRESHOLD = 100, 1000
OUTAGE_TIMEOUT_SECONDS = 300.0
MAX_RECORDED_GAPS = 256
MAX_BURST_SIZE, RELEASES_PER_TICK = 1 << 16, 4
"""The capacity and refill rate of the release budget, in events. They bound a step's memory."""

_OUTLIER_LOOKAHEAD_COUNT = 256
_WARMUP_LABEL_COUNT = 30
_SMOOTHING_LABEL_COUNT = 64
_MAX_GAP_DECAY = 1 - 1e-5

_DETECTOR = np.dtype(
    [
        ("time", np.float64),
        ("last_event_time", np.float64),
        ("last_label_time", np.float64),  # the start time, before the first label
        ("label_time_count", np.int64),  # distinct times, as many labels may share a coarse timestamp
        # The current gap, as an event count and as the integral of smoothed traffic. The first stops growing
        # when traffic stops, and the second allows for the label delay after a burst.
        ("gap_event_count", np.float64),
        ("gap_smoothed_count", np.float64),
        ("smoothed_traffic", np.float64),
        ("mean_gap", np.float64),
        ("max_gap", np.float64),
        ("gap_threshold", np.float64),
        ("first_label_delay", np.float64),  # from the start; estimates the minimum label delay
        ("late_start_time", np.float64),
        ("gap_first_event_time", np.float64),
        ("is_holding", np.bool_),
        ("is_outage", np.bool_),
        ("gap_count", np.int64),
        ("gaps", np.float64, (MAX_RECORDED_GAPS, 3)),
    ]
)


class Ticks(NamedTuple):
    """The points at which a step can close windows: one before each event, or one if it has no events."""

    times: F64
    rows: I64
    is_event: Bools


class ExpiredWindows(NamedTuple):
    """The windows that close in one step, oldest first."""

    tick_indices: I64
    start_times: F64  # the event's time, unless that was an outlier
    overflow_mask: Bools  # closed early, because more than `max_pending` events were pending


class OutageDetector:
    """If `is_enabled`, holds windows open while the label gap is longer than the label rate explains."""

    _queued_times: F64  # sorted times of the labels that were read but not yet processed
    _processed_times: F64  # of the processed labels that a rewind may queue again

    def __init__(self, window: float, max_labels: int, *, is_enabled: bool) -> None:
        self._window, self._max_labels, self._is_enabled = window, max_labels, is_enabled
        record = np.zeros(1, _DETECTOR)
        record["time"] = record["last_label_time"] = record["late_start_time"] = -np.inf
        record["gap_first_event_time"], record["gap_threshold"] = np.inf, MIN_WARMUP_GAP_THRESHOLD
        self.set_state({"record": record, "ahead": np.empty(0)})

    @property
    def last_label_time(self) -> float:
        return float(self._record["last_label_time"][0])

    @property
    def is_holding(self) -> bool:
        return self._is_enabled and bool(self._record["is_holding"][0])

    @property
    def is_outage(self) -> bool:
        return self._is_enabled and bool(self._record["is_outage"][0])

    @property
    def gaps(self) -> F64:
        """The latest gaps above the threshold, shape (n, 3): start time, end time, event row at detection."""
        return np.asarray(self._record["gaps"][0, : self._record["gap_count"][0] if self._is_enabled else 0])

    @property
    def late_start_time(self) -> float:
        """The first label's time if many events preceded it, as when its producer starts late, or -inf."""
        return float(self._record["late_start_time"][0]) if self._is_enabled else -np.inf

    def add_label_times(self, times: F64) -> None:
        self._unsorted_times.append(times)

    def get_queued_times(self) -> F64:
        """Return the sorted times of the labels that were read but not yet processed."""
        self._sort_label_times()
        return self._queued_times

    def rewind(self, time: float) -> None:
        """Return to the event time `time`, and queue the later labels again."""
        state, processed_times = self._record[0], self._processed_times
        self.add_label_times(processed_times[processed_times > time])
        self._processed_times = processed_times[processed_times <= time]
        # While the watermark was ahead, each label ended only a negligible fraction of the gap.
        if state["last_label_time"] > time or not state["is_outage"]:
            state["gap_event_count"] = state["gap_smoothed_count"] = state["is_outage"] = 0
        state["gap_count"] = np.count_nonzero(self.gaps[:, 0] <= time)
        for name in ("time", "last_event_time", "last_label_time", "gap_first_event_time"):
            state[name] = min(state[name], time)
        if state["late_start_time"] > time:
            state["late_start_time"] = -np.inf

    def prune_processed_times(self, min_time: float) -> None:
        """Drop the processed labels that a rewind to `min_time` or later would not queue again."""
        self._processed_times = self._processed_times[self._processed_times > min_time][-self._max_labels :]

    def advance(self, ticks: Ticks, read_until: float) -> tuple[F64, Bools]:
        """Return the close watermark and outage flag at each tick. Labels are read up to `read_until`."""
        self._sort_label_times()
        watermarks, outage_mask = np.empty(len(ticks.times)), np.empty(len(ticks.times), np.bool_)
        processed_count = _detect_outages(
            self._record, ticks, self._queued_times, read_until, self._window, watermarks, outage_mask
        )
        self._processed_times = np.concatenate([self._processed_times, self._queued_times[:processed_count]])
        self._queued_times = self._queued_times[processed_count:]
        watermarks = watermarks if self._is_enabled else np.minimum(ticks.times, read_until)
        return watermarks, outage_mask & self._is_enabled

    def reset_incidents(self) -> None:
        """Clear the open outage and the row numbers, which belong to the parent run after a warm start."""
        self._record["gaps"][0, :, 2] = self._record["is_outage"] = 0

    def get_state(self) -> State:
        self._sort_label_times()
        return {
            "record": self._record.copy(),
            "ahead": self._queued_times,
            "processed": self._processed_times,
        }

    def set_state(self, state: State) -> None:
        self._record, self._queued_times = state["record"].astype(_DETECTOR), np.array(state["ahead"])
        self._processed_times = state.get("processed", np.empty(0))
        self._unsorted_times: list[F64] = []

    def _sort_label_times(self) -> None:
        if self._unsorted_times:
            merged = np.concatenate([self._queued_times, *self._unsorted_times])
            merged.sort(kind="stable")  # linear on presorted runs, which is the usual input
            self._queued_times, self._unsorted_times = merged[-self._max_labels :], []


@kernel
def _detect_outages(
    record: Any, ticks: Ticks, labels: F64, read_until: float, window: float, watermarks: F64, outages: Bools
) -> int:
    state, label_index = record[0], 0
    for tick, time in enumerate(ticks.times):
        if state.time == -np.inf:
            state.time = state.last_event_time = state.last_label_time = time
        watermark = min(time, read_until)
        while label_index < len(labels) and labels[label_index] <= watermark:
            if labels[label_index] > state.last_label_time:
                _decay_traffic(state, labels[label_index], window)
                _end_gap(state, labels[label_index], ticks.rows[tick], window)
            label_index += 1
        _decay_traffic(state, time, window)
        if ticks.is_event[tick] and time > -np.inf:
            state.time = state.last_event_time = time  # idle ticks may have advanced it further
            state.gap_event_count += 1
            state.smoothed_traffic += 1
            state.gap_first_event_time = min(state.gap_first_event_time, time)
        state.is_holding = min(state.gap_event_count, state.gap_smoothed_count) > state.gap_threshold
        timeout = min(window / 2, OUTAGE_TIMEOUT_SECONDS) + state.first_label_delay
        deadline = state.gap_first_event_time + (timeout if state.label_time_count else window)
        if state.is_holding and read_until >= time > deadline:
            state.is_outage = True
        watermarks[tick] = min(watermark, state.last_label_time) if state.is_holding else watermark
        outages[tick] = state.is_outage
    return label_index


@inline_kernel
def _decay_traffic(state: Any, time: float, window: float) -> None:
    """Advance to `time`. Events enter `gap_smoothed_count` with a mean delay of `window / 4`."""
    if time > state.time:
        decayed = state.smoothed_traffic * (1 - math.exp(4 * (state.time - time) / window))
        state.gap_smoothed_count += decayed
        state.smoothed_traffic -= decayed
        state.time = time


@noinline_kernel
def _end_gap(state: Any, time: float, row: int, window: float) -> None:
    # A label that is behind the event watermark ends only a fraction of the gap.
    fraction = (time - state.last_label_time) / (max(time, state.last_event_time) - state.last_label_time)
    gap = fraction * min(state.gap_event_count, state.gap_smoothed_count)
    state.gap_event_count *= 1 - fraction
    state.gap_smoothed_count *= 1 - fraction
    if state.label_time_count == 0 and time - state.last_label_time <= window:
        state.first_label_delay = time - state.last_label_time
        state.late_start_time = time if gap > state.gap_threshold else -np.inf
    elif gap > state.gap_threshold:
        _record_gap(state, time, row)
    else:
        state.max_gap = max(gap, state.max_gap * _MAX_GAP_DECAY)
    state.label_time_count += 1
    # Clipping limits the effect of one outage on the mean, while a lasting fall in the rate is still tracked.
    residual = min(gap, state.gap_threshold) - state.mean_gap
    state.mean_gap += residual / min(state.label_time_count, _SMOOTHING_LABEL_COUNT)
    minimum = MIN_GAP_THRESHOLD if state.label_time_count >= _WARMUP_LABEL_COUNT else MIN_WARMUP_GAP_THRESHOLD
    state.gap_threshold = max(minimum, MEAN_GAP_MULTIPLIER * state.mean_gap, 3 * state.max_gap)
    state.last_label_time, state.gap_first_event_time, state.is_outage = time, np.inf, False


@inline_kernel
def _record_gap(state: Any, end_time: float, row: int) -> None:
    gaps, index = state.gaps, min(state.gap_count, MAX_RECORDED_GAPS - 1)
    if state.gap_count == MAX_RECORDED_GAPS:
        for gap in range(index):
            gaps[gap, 0], gaps[gap, 1], gaps[gap, 2] = gaps[gap + 1, 0], gaps[gap + 1, 1], gaps[gap + 1, 2]
    gaps[index, 0], gaps[index, 1], gaps[index, 2] = state.last_label_time, end_time, row
    state.gap_count = index + 1


class WindowTimers:
    """The start time of each open window, in FIFO order: `_head`, then `_queue`, then `_unconfirmed`.

    `_unconfirmed` has the last `REWIND_HORIZON` windows, whose times may yet turn out to be outliers.
    """

    def __init__(
        self, window: float, max_pending: int, run_directory: Path | None, duration: float | None = None
    ) -> None:
        """Each timer runs for `duration` seconds, by default the whole `window`."""
        self._duration = duration or window
        self._window, self._max_pending, self._budget = window, max_pending, MAX_BURST_SIZE
        self._queue = SpillQueue(run_directory, "starts")
        self._head = self._unconfirmed = np.empty(0)

    def open_windows(self, times: F64, watermarks: WatermarkSeries) -> None:
        """Open a window at each of `times`, given the event watermark after each.

        A time is an outlier if it is still ahead of the watermark by one window after `CONFIRMATION_COUNT`
        records, or by the tolerance after `_OUTLIER_LOOKAHEAD_COUNT`. It would block the queue, so its window
        starts at the watermark instead.
        """
        starts = np.concatenate([self._unconfirmed, times])
        for lag, limit in (
            (CONFIRMATION_COUNT - 1, self._window),
            (_OUTLIER_LOOKAHEAD_COUNT, watermarks.tolerances),
        ):
            end = max(0, len(starts) - lag)
            checked = starts[max(0, end - len(times)) : end]
            later = slice(len(times) - len(checked), None)
            np.copyto(checked, watermarks.times[later], where=checked > (watermarks.times + limit)[later])
        count = max(0, len(starts) - REWIND_HORIZON)
        self._queue.push(pa.record_batch([starts[:count].copy()], ["start"]))
        self._unconfirmed = starts[count:]

    def rewind(self, time: float, tolerance: float) -> None:
        """Treat the times that are over `tolerance` ahead of the rewound watermark `time` as outliers."""
        self._unconfirmed = np.where(self._unconfirmed > time + tolerance, time, self._unconfirmed)

    def pop_expired(self, watermarks: F64, new_count: int) -> ExpiredWindows:
        """Close windows, given each tick's close watermark. The last `new_count` opened at these ticks."""
        if not new_count:
            self._budget = MAX_BURST_SIZE
        max_count = MAX_BURST_SIZE + RELEASES_PER_TICK * len(watermarks)
        if len(self._head) < max_count and len(self._queue):
            chunks = (batch.column(0).to_numpy() for batch in self._queue.pop(2 * max_count))
            self._head = np.concatenate([self._head, *chunks])
        starts = self._head if len(self._queue) else np.concatenate([self._head, self._unconfirmed])
        open_count = len(self._head) + len(self._queue) + len(self._unconfirmed) - new_count
        ticks = np.empty(min(max_count, len(starts)), np.int64)
        count, self._budget = _assign_close_ticks(
            starts, watermarks, self._duration, open_count, self._max_pending, self._budget, ticks
        )
        self._unconfirmed = self._unconfirmed[max(0, count - len(self._head)) :]
        self._head, ticks, starts = self._head[count:], ticks[:count], starts[:count]
        return ExpiredWindows(ticks, starts, starts + self._duration > watermarks[ticks])

    def get_state(self) -> State:
        in_memory = {"front": self._head, "unconfirmed": self._unconfirmed, "allowance": self._budget}
        return {**in_memory, "queue": self._queue.get_state()}

    def set_state(self, state: State) -> None:
        self._head, self._unconfirmed, self._budget = state["front"], state["unconfirmed"], state["allowance"]
        self._queue.set_state(state["queue"])


@kernel
def _assign_close_ticks(
    starts: F64, watermarks: F64, window: float, open_count: int, max_pending: int, budget: int, ticks: I64
) -> tuple[int, int]:
    count = 0
    for tick in range(len(watermarks)):
        budget = min(MAX_BURST_SIZE, budget + RELEASES_PER_TICK)
        while budget and count < open_count + tick:
            if starts[count] + window > watermarks[tick] and open_count + tick - count <= max_pending:
                break
            ticks[count] = tick
            count, budget = count + 1, budget - 1
    return count, budget
