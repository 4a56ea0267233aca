"""Looks up each event's label when its window closes, and counts the outcomes of events and labels."""

from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from tidemill.labels.table import (
    DUPLICATE,
    LATE,
    MATCHED,
    ORPHAN,
    PENDING,
    PREFETCH_DISTANCE,
    LabelTable,
    hash_ids,
)
from tidemill.labels.windows import MEAN_GAP_MULTIPLIER, OutageDetector
from tidemill.schema.watermark import CONFIRMATION_COUNT, get_max_time_jump
from tidemill.settings.learning import LabelSettings
from tidemill.steps import SKIP
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, I32, I64, U8, Bools, State


class OutcomeCounts(TypedDict):
    defaulted: int
    observed: int
    withdrawn: int
    unlearned_outage: int
    unlearned_untimely: int
    unlearned_overflow: int
    unlearned_repeated: int
    unlearned_unmatched: int


class LabelCounts(TypedDict):
    labels_matched: int
    labels_early: int
    labels_duplicate: int
    labels_late: int
    labels_orphan: int


JOIN_OUTCOMES = tuple(OutcomeCounts.__annotations__)
DEFAULTED, OBSERVED, WITHDRAWN, OUTAGE, INVALID_TIME, OVERFLOW, REPEATED, UNMATCHED = range(
    len(JOIN_OUTCOMES)
)

MAX_LOSS_PROBABILITY = 0.03
"""An event is not learned if label gaps cover more than this fraction of its label delay distribution."""
GENERATION_SIZE = 1 << 19
"""Labels are retained for at least this many events after their windows, for out-of-order events."""
MAX_LABELS_PER_ID = 1024
MIN_MISS_THRESHOLD = 200
"""This many consecutive unmatched labels, if far above the mean, indicate mismatched ids or times."""

_FINGERPRINT_MASK = (1 << 20) - 1
_DELAY_BIN_COUNT = 128
_PRIOR_LABEL_COUNT = 0.1
_SMOOTHING_MATCH_COUNT = 64
_LATE_START_EVENT_COUNT = 200
_MAX_OUTLIER_RUN = 1024

_MATCHER = np.dtype(
    [
        ("frontier", np.float64),  # the latest time of a released event
        ("generation_start", np.float64),  # the frontier when this generation began
        ("evicted_until", np.float64),  # labels of earlier events may have been evicted
        ("released_count", np.int64),
        ("scanned_count", np.int64),  # how many of the oldest labels the frontier has passed
        ("early_count", np.int64),
        ("status_counts", np.int64, MATCHED + 1),
        ("delay_histogram", np.float64, _DELAY_BIN_COUNT),
        ("match_count", np.int64),
        # Since the last match. At most one per event, so that a gap in the events adds few misses.
        ("miss_count", np.int64),
        ("mean_miss_count", np.float64),
    ]
)


class ReleasedEvents(NamedTuple):
    """The input and output columns of `Matcher.match_events`, each of shape (n,)."""

    keys: I64
    times: F64
    release_rows: I64
    watermarks: F64  # the event watermark at each release
    outcomes: U8  # only those that are `DEFAULTED` on input are matched and updated
    labels: F64  # output, valid where `observed_mask`
    observed_mask: Bools  # output, all false on input
    early_mask: Bools  # output, likewise: whether a delay bucket has learned the label


class Matcher:
    """Matches an event with the labels that have its id and are within `window` seconds of it."""

    def __init__(self, settings: LabelSettings, window: float, run_directory: Path | None) -> None:
        self._settings, self._window, self.table = settings, window, LabelTable(run_directory)
        self._record = record = np.zeros(1, _MATCHER)
        record["frontier"] = record["generation_start"] = record["evicted_until"] = -np.inf
        # The prior: half of the delays are near zero, and half are uniform over the window.
        record["delay_histogram"] = _PRIOR_LABEL_COUNT / _DELAY_BIN_COUNT
        record["delay_histogram"][0, 0] += _PRIOR_LABEL_COUNT
        # Of the released events' keys, to distinguish late labels from orphans.
        self._fingerprints: I32 = np.zeros(_FINGERPRINT_MASK + 1, np.int32)

    @property
    def evicted_until(self) -> float:
        """The labels of events before this time may have been evicted."""
        return float(self._record["evicted_until"][0])

    def add_labels(self, ids: pa.Array, times: F64, values: F64, watermark: float) -> None:
        """Insert labels, and evict the oldest above `labels.max_labels`. `watermark` covers both streams."""
        self.table.ensure_loaded()
        keys, record = hash_ids(ids), self._record
        is_late = self._fingerprints[keys & _FINGERPRINT_MASK] == (keys >> 32) | 1
        record["status_counts"][0, LATE] += np.count_nonzero(is_late)
        self.table.add_labels(keys, times, values, np.where(is_late, LATE, PENDING))
        if (excess_count := len(self.table) - self._settings.max_labels) > 0:
            evicted = self.table.pop_oldest(excess_count)
            self._count_evicted(excess_count, int(np.count_nonzero(evicted["status"] == PENDING)))
            max_time = evicted["time"].max(initial=-np.inf, where=evicted["time"] <= watermark + self._window)
            record["evicted_until"] = np.maximum(record["evicted_until"], np.nextafter(max_time, np.inf))

    def match_events(self, events: ReleasedEvents, detector: OutageDetector) -> None:
        """Fill in the output columns of `events`."""
        table, window, gaps = self.table, self._window, detector.gaps
        table.ensure_loaded()
        gaps = gaps[(gaps[:, 1] > events.times.min()) & (gaps[:, 0] < events.times.max() + window)]
        index = (table.entries[: table.end], table.buckets, table.start, self._fingerprints)
        use_last, can_hold = self._settings.duplicates == "last", self._settings.outage == "hold"
        rules = (window, get_max_time_jump(window), use_last, can_hold, detector.late_start_time)
        _match_events(self._record, index, events, gaps, rules)

    def expire_labels(self, watermark: float) -> None:
        """Evict labels that can no longer match an event. `watermark` covers both streams."""
        label_count, min_time = len(self.table), self._record["evicted_until"][0] - self._window
        if min_time > -np.inf:
            pending_count = self.table.expire_labels(min_time, watermark + get_max_time_jump(self._window))
            self._count_evicted(label_count - len(self.table), pending_count)

    def get_counts(self) -> LabelCounts:
        counts = self._record["status_counts"][0].tolist()
        return {
            "labels_matched": counts[MATCHED],
            "labels_early": int(self._record["early_count"][0]),
            "labels_duplicate": counts[DUPLICATE],
            "labels_late": counts[LATE],
            "labels_orphan": counts[ORPHAN],
        }

    def reset_counts(self) -> None:
        self._record["status_counts"] = self._record["early_count"] = 0

    def get_state(self) -> State:
        slots = np.flatnonzero(self._fingerprints).astype(np.int32)
        released = {"slots": slots, "prints": self._fingerprints[slots]}
        return {"record": self._record.copy(), "table": self.table.get_state(), "released": released}

    def set_state(self, state: State) -> None:
        self._record = state["record"].astype(_MATCHER)
        self.table.set_state(state["table"])
        self._fingerprints = np.zeros(_FINGERPRINT_MASK + 1, np.int32)
        self._fingerprints[state["released"]["slots"]] = state["released"]["prints"]

    def _count_evicted(self, evicted_count: int, pending_count: int) -> None:
        self._record["scanned_count"] = max(0, self._record["scanned_count"][0] - evicted_count)
        self._record["status_counts"][0, ORPHAN] += pending_count


@kernel
def _match_events(record: Any, index: Any, events: ReleasedEvents, gaps: F64, rules: Any) -> None:
    entries, buckets, start, fingerprints = index
    keys, times, release_rows, watermarks, outcomes, labels, observed_mask, early_mask = events
    window, max_time_jump, use_last, can_hold, late_start_time = rules
    state, mask, last = record[0], len(buckets) - 1, len(keys) - 1
    for event in range(len(keys)):
        upcoming_key = keys[min(event + PREFETCH_DISTANCE, last)]
        prefetch(get_address(buckets, upcoming_key & mask))
        prefetch(get_address(fingerprints, upcoming_key & _FINGERPRINT_MASK))
        prefetch(
            get_address(entries, max(0, buckets[keys[min(event + PREFETCH_DISTANCE // 2, last)] & mask]))
        )
        key, time = keys[event], times[event]
        fingerprints[key & _FINGERPRINT_MASK] = (key >> 32) | 1
        state.frontier = min(state.frontier, watermarks[event])  # The watermark may have been rewound.
        if outcomes[event] != DEFAULTED:
            continue
        outcome, selected = _select_label(
            state, entries, buckets[key & mask], start, key, time, window, use_last
        )
        miss_threshold = max(MIN_MISS_THRESHOLD, MEAN_GAP_MULTIPLIER * state.mean_miss_count)
        if selected >= 0:
            labels[event], observed_mask[event] = entries[selected].value, True
            early_mask[event] = entries[selected].bucket > 0
            state.match_count += 1
            residual = min(state.miss_count, miss_threshold) - state.mean_miss_count
            state.mean_miss_count += residual / min(state.match_count, _SMOOTHING_MATCH_COUNT)
            state.miss_count = 0
        is_suspect = not state.match_count and state.released_count >= _LATE_START_EVENT_COUNT
        if time < max(state.evicted_until, state.frontier - max_time_jump):
            outcome = INVALID_TIME
        elif (is_suspect and time < late_start_time) or (
            len(gaps) and _is_loss_likely(state.delay_histogram, gaps, time, release_rows[event], window)
        ):
            outcome = OUTAGE
        elif can_hold and outcome == DEFAULTED and state.miss_count >= miss_threshold:
            outcome = UNMATCHED
        elif outcome == OBSERVED:
            delay = max(0.0, entries[selected].time - time)
            state.delay_histogram[min(int(delay / window * _DELAY_BIN_COUNT), _DELAY_BIN_COUNT - 1)] += 1
        outcomes[event] = outcome
        _advance_frontier(state, entries, start, min(time, watermarks[event]), window)


@inline_kernel
def _select_label(
    state: Any, entries: Any, index: int, start: int, key: int, time: float, window: float, use_last: bool
) -> tuple[int, int]:
    """Traverse the chain from `index`. Return the event's outcome and its label's entry index, or -1."""
    selected, is_withdrawn, visited_count = -1, False, 0
    while index >= start and visited_count < MAX_LABELS_PER_ID:
        label = entries[index]
        # An already matched label that precedes this event belongs to an earlier use of the id.
        min_time = time if label.status >= DUPLICATE else time - window
        if label.key == key and label.time > time + window:
            _promote_status(state, label, LATE)
        elif label.key == key and label.time >= min_time:
            _promote_status(state, label, MATCHED if label.value == SKIP else DUPLICATE)
            if label.value == SKIP:
                is_withdrawn = True
            elif selected < 0 or (label.time > entries[selected].time) == use_last:
                selected = index
        index, visited_count = label.previous, visited_count + 1
    if selected >= 0:
        state.early_count += entries[selected].time < time
        _promote_status(state, entries[selected], MATCHED)
    outcome = OBSERVED if selected >= 0 else INVALID_TIME if index >= start else DEFAULTED
    return (WITHDRAWN if is_withdrawn else outcome), selected


@inline_kernel
def _promote_status(state: Any, label: Any, status: int) -> None:
    if status > label.status:
        # Clamped at zero, because a label inherited from the parent run was not counted in this run.
        state.status_counts[label.status] = max(0, state.status_counts[label.status] - 1)
        state.status_counts[status] += 1
        label.status = status


@inline_kernel
def _advance_frontier(state: Any, entries: Any, start: int, time: float, window: float) -> None:
    """Advance the frontier to `time`, and mark the unmatched labels that it passes as orphans."""
    state.frontier = max(state.frontier, time)
    state.released_count += 1
    if state.released_count % GENERATION_SIZE == 0:
        state.evicted_until = max(state.evicted_until, min(state.generation_start, state.frontier))
        state.generation_start = state.frontier
    has_miss = False
    for index in range(start + state.scanned_count, len(entries)):
        if entries[index].time < state.frontier:
            _promote_status(state, entries[index], ORPHAN)
            has_miss |= entries[index].status <= LATE
        elif not _is_out_of_order(entries, index, state.frontier, window):
            break
        state.scanned_count += 1
    state.miss_count += has_miss


@inline_kernel
def _is_out_of_order(entries: Any, index: int, frontier: float, window: float) -> bool:
    """Return whether `frontier` has passed one of a few labels after the unreached one at `index`."""
    max_distance = _MAX_OUTLIER_RUN if entries[index].time > frontier + window else CONFIRMATION_COUNT
    distance = CONFIRMATION_COUNT
    while distance <= max_distance and index + distance < len(entries):
        if entries[index + distance].time < frontier:
            return True
        distance *= 4
    return False


@noinline_kernel
def _is_loss_likely(histogram: F64, gaps: F64, time: float, release_row: int, window: float) -> bool:
    """Return whether a label for the event at `time` falls in `gaps` with over `MAX_LOSS_PROBABILITY`."""
    lost = total = 0.0
    for gap in range(len(gaps)):
        start = (gaps[gap, 0] - time) / window * _DELAY_BIN_COUNT
        end = (gaps[gap, 1] - time) / window * _DELAY_BIN_COUNT
        if gaps[gap, 2] <= release_row and start < _DELAY_BIN_COUNT and end > 0:
            total = 0.0
            for delay in range(_DELAY_BIN_COUNT):
                lost += histogram[delay] * max(0.0, min(end, delay + 1.0) - max(start, float(delay)))
                total += histogram[delay]
    return lost > MAX_LOSS_PROBABILITY * total
