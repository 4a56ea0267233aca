"""Releases each event at the end of a delay bucket, before its window closes, to train its hazard."""

from pathlib import Path
from typing import Any

import numpy as np

from tidemill.labels.matching import (
    DEFAULTED,
    MAX_LABELS_PER_ID,
    MAX_LOSS_PROBABILITY,
    MIN_MISS_THRESHOLD,
    Matcher,
)
from tidemill.labels.pending import JoinedEvents, PendingEvents
from tidemill.labels.table import PREFETCH_DISTANCE, hash_ids
from tidemill.labels.windows import MEAN_GAP_MULTIPLIER, MIN_WARMUP_GAP_THRESHOLD, ExpiredWindows, Ticks
from tidemill.settings.learning import LabelSettings
from tidemill.steps import SKIP
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64, I64, Bools, State

_GAP, _MEAN_GAP, _MAX_GAP, _LABEL_COUNT = range(4)
"""Statistics of the number of events between a bucket's labels."""
_WARMUP_LABEL_COUNT, _SMOOTHING_LABEL_COUNT = 30, 64


class DelayBucket:
    """Bucket `number`, from 1, which ends `edge` seconds after each event.

    An event's label is the opposite of `default_label` if its first label record has arrived, differs from
    the default and was not learned by an earlier bucket. It is NaN if one did learn it, and else the default.
    """

    def __init__(
        self, settings: LabelSettings, directory: Path | None, number: int, edge: float, default_label: float
    ) -> None:
        self.pending = PendingEvents(settings, directory, edge)
        self._rules = number, edge, default_label, settings.outage == "hold"
        self._statistics = np.zeros(4)

    def release_events(
        self, expired: ExpiredWindows, ticks: Ticks, matcher: Matcher, gaps: F64
    ) -> JoinedEvents:
        """Label the `expired` events. `gaps` are those of the `OutageDetector`."""
        (joined, outcomes), table, edge = self.pending.pop(expired), matcher.table, self._rules[1]
        examples, release_rows = joined.examples, ticks.rows[expired.tick_indices]
        assert examples.ids is not None and examples.times is not None
        times = examples.times
        is_valid = (outcomes == DEFAULTED) & (times >= matcher.evicted_until)
        for start, end, row in gaps[(gaps[:, 1] > times.min()) & (gaps[:, 0] < times.max() + edge)]:
            overlaps = np.minimum(end, times + edge) - np.maximum(start, times)
            is_valid &= (overlaps <= MAX_LOSS_PROBABILITY * edge) | (release_rows < row)
        table.ensure_loaded()
        index = table.entries[: table.end], table.buckets, table.start
        _label_events(
            index, hash_ids(examples.ids), times, is_valid, self._rules, self._statistics, examples.labels
        )
        return joined

    def get_state(self) -> State:
        return self.pending.get_state() | {"statistics": self._statistics.copy()}

    def set_state(self, state: State) -> None:
        self.pending.set_state(state)
        self._statistics = np.array(state["statistics"])


@inline_kernel
def _find_first_label(entries: Any, index: int, start: int, key: int, time: float, edge: float) -> int:
    """Return the entry of the event's earliest label within `edge`, or of a withdrawal, or else -1."""
    selected, visited_count = -1, 0
    while index >= start and visited_count < MAX_LABELS_PER_ID:
        label = entries[index]
        if label.key == key and time <= label.time <= time + edge:
            if label.value == SKIP:
                return index
            if selected < 0 or label.time <= entries[selected].time:
                selected = index
        index, visited_count = label.previous, visited_count + 1
    return selected


@inline_kernel
def _count_gap(statistics: F64, has_label: bool) -> bool:
    """Add an event. Return whether labels have stopped matching, as when the ids of one input change."""
    gap, count = statistics[_GAP], statistics[_LABEL_COUNT]
    minimum = MIN_MISS_THRESHOLD if count >= _WARMUP_LABEL_COUNT else MIN_WARMUP_GAP_THRESHOLD
    threshold = max(minimum, MEAN_GAP_MULTIPLIER * statistics[_MEAN_GAP], 3 * statistics[_MAX_GAP])
    if has_label:
        gap = min(gap, threshold) if count else gap
        statistics[_MEAN_GAP] += (gap - statistics[_MEAN_GAP]) / min(count + 1, _SMOOTHING_LABEL_COUNT)
        statistics[_GAP], statistics[_MAX_GAP], statistics[_LABEL_COUNT] = (
            0,
            max(gap, statistics[_MAX_GAP]),
            count + 1,
        )
        return False
    statistics[_GAP] += 1
    return bool(count and gap > threshold)


@kernel
def _label_events(
    index: Any, keys: I64, times: F64, is_valid: Bools, rules: Any, statistics: F64, labels: F64
) -> None:
    (entries, slots, start), (number, edge, default_label, can_hold) = index, rules
    for event in range(len(keys)):
        prefetch(get_address(slots, keys[min(event + PREFETCH_DISTANCE, len(keys) - 1)] & (len(slots) - 1)))
        first = slots[keys[event] & (len(slots) - 1)]
        selected, label = (
            _find_first_label(entries, first, start, keys[event], times[event], edge),
            default_label,
        )
        if selected >= 0 and entries[selected].value != default_label:
            entry = entries[selected]
            entry.bucket = entry.bucket or number
            if entry.value == SKIP or entry.bucket < number:
                continue
            label = entry.value
        if is_valid[event] and not (_count_gap(statistics, label != default_label) and can_hold):
            labels[event] = label
