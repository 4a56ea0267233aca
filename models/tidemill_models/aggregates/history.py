"""The bounded state of the aggregates: each key's sums, the pending events' keys, and labels not yet due."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tidemill_models.aggregates import kernels
from tidemill_models.aggregates.index import IndexedRecords
from tidemill_models.aggregates.kernels import Events, Labels, Rules, Tables
from tidemill_models.types import F64, State

_EVICTED_FRACTION = 0.125
_MIN_DISORDER_SECONDS = 86400.0
_PRUNING_INTERVAL = 1 << 14
_NO_LABELS = Labels(np.empty(0, np.int64), np.empty(0), np.empty(0))


class LabelRules(NamedTuple):
    """How late labels join their events."""

    window: float = 0.0
    default: float = 0.0
    uses_last: bool = False
    max_labels: int = 1
    max_pending: int = 1


class KeyHistory:
    """An event's features depend only on the events before it, and on labels from before its watermark.

    `half_lives` are in seconds. When `max_keys` are stored, the least recently updated eighth is evicted.
    """

    def __init__(
        self, key_count: int, value_count: int, half_lives: Sequence[float], max_keys: int, labels: LabelRules
    ) -> None:
        rates, max_disorder = math.log(2) / np.array(half_lives), max(*half_lives, _MIN_DISORDER_SECONDS)
        self._rules = Rules(rates, max_keys, max_disorder, labels.window, labels.default, labels.uses_last)
        self._limits, self._feature_count = labels, 1 + (3 + value_count) * len(half_lives)
        self._keys = IndexedRecords(kernels.FIRST_SUM + (2 + 2 * value_count) * len(half_lives))
        self._pending = IndexedRecords(kernels.FIRST_KEY + key_count)
        self._labels, self._recent_times = _NO_LABELS, np.full(kernels.RECENT_TIME_COUNT, -np.inf)
        self._event_count = self.evicted_count = 0
        self._next_pruning = _PRUNING_INTERVAL

    @property
    def key_count(self) -> int:
        return self._keys.count

    @property
    def current_time(self) -> float:
        """The median time of the last few events, or 0 before any."""
        times = self._recent_times[np.isfinite(self._recent_times)]
        return float(np.sort(times)[len(times) // 2]) if len(times) else 0.0

    def add_labels(self, labels: Labels) -> None:
        """Queue `labels`, in any order, until an event's watermark passes their times."""
        merged = Labels._make(map(np.concatenate, zip(self._labels, labels, strict=True)))
        if (merged.times[1:] < merged.times[:-1]).any():
            order = np.argsort(merged.times, kind="stable")
            merged = Labels._make(array[order] for array in merged)
        self._labels = Labels._make(array[: self._limits.max_labels] for array in merged)

    def look_up(self, events: Events) -> F64:
        """Return the features of `events`, which are not added, with shape (keys, features, events)."""
        features = np.empty((len(events.keys), self._feature_count, len(events.times)))
        events = events._replace(update_mask=np.zeros(len(events.times), np.bool_))
        kernels.process_events(self._get_tables(), self._rules, events, _NO_LABELS, 0, features)
        return features

    def add_events(self, events: Events) -> F64:
        """Return each event's features from just before it is added, as `look_up` does."""
        features, row = np.empty((len(events.keys), self._feature_count, len(events.times))), 0
        due_count = int(np.searchsorted(self._labels.times, events.watermarks.max(initial=-np.inf)))
        self._pending.reserve(len(events.ids) + due_count)
        while True:
            self._keys.reserve(min(events.keys.size, self._rules.max_keys - self._keys.count))
            tables = self._get_tables()
            row = kernels.process_events(tables, self._rules, events, self._labels, row, features)
            self._keys.count, self._pending.count, used_count, self._event_count = tables.counters.tolist()
            self._labels = Labels._make(array[used_count:] for array in self._labels)
            if row == len(events.times):
                break
            self._evict_keys(len(events.keys))
        if self._pending.count >= self._next_pruning:
            self._prune_pending(float(events.watermarks.min()))
        return features

    def get_state(self) -> State:
        tables = {"keys": self._keys.get_state(), "pending": self._pending.get_state()}
        counts = {"event_count": self._event_count, "evicted_count": self.evicted_count}
        counts["next_pruning"] = self._next_pruning
        return tables | counts | {"labels": list(self._labels), "recent_times": self._recent_times.copy()}

    def set_state(self, state: State) -> None:
        self._keys.set_state(state["keys"])
        # Events that were pending when a key was added have `NO_KEY` for it.
        added_count = self._pending.records.shape[1] - state["pending"].shape[1]
        self._pending.set_state(
            np.pad(state["pending"], ((0, 0), (0, added_count))) if added_count else state["pending"]
        )
        self._labels, self._recent_times = (
            Labels(*map(np.array, state["labels"])),
            np.array(state["recent_times"]),
        )
        self._event_count, self.evicted_count = state["event_count"], state["evicted_count"]
        self._next_pruning = state["next_pruning"]

    def _get_tables(self) -> Tables:
        counters = np.array([self._keys.count, self._pending.count, 0, self._event_count])
        keys, pending = self._keys, self._pending
        return Tables(keys.records, keys.slots, pending.records, pending.slots, counters, self._recent_times)

    def _evict_keys(self, min_count: int) -> None:
        clocks = self._keys.records[: self._keys.count, kernels.CLOCK].copy()
        count = min(max(int(len(clocks) * _EVICTED_FRACTION), min_count), len(clocks))
        cutoff = np.partition(clocks, count - 1)[count - 1]
        mask = clocks >= cutoff
        mask[np.flatnonzero(clocks == cutoff)[: count - np.count_nonzero(~mask)]] = (
            False  # The oldest of ties.
        )
        self._keys.retain(mask)
        self.evicted_count += count

    def _prune_pending(self, watermark: float) -> None:
        """Remove the expired records, after a quarter of a window in which lagging labels still find them."""
        records = self._pending.records[: self._pending.count]
        mask = records[:, kernels.EXPIRY] >= watermark - self._limits.window / 4
        mask[: -self._limits.max_pending] = False
        del records
        self._pending.retain(mask)
        self._next_pruning = self._pending.count + max(self._pending.count // 2, _PRUNING_INTERVAL)
