"""Counts the events whose `data.id` occurred before, in fixed memory."""

import logging

import numpy as np
import pyarrow as pa

from tidemill.labels.table import hash_ids
from tidemill_models.features.parsing import read_column
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import I64, State

log = logging.getLogger(__name__)

_CACHE_SLOTS, _SAMPLE_SLOTS = 1 << 14, 1 << 16
_MAX_SAMPLE_SIZE = _SAMPLE_SLOTS // 2
_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION = 100, 0.01


def is_frequent(duplicate_count: int, event_count: int) -> bool:
    """Whether there are enough duplicates to bias the metrics."""
    return duplicate_count >= max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION * event_count)


class DuplicateCounter:
    """An unbiased count, which is exact up to 32,768 distinct ids and is 0 if no id repeats.

    A direct-mapped cache of id hashes finds recent repeats. Older ones are found in a sample of one in
    2^level ids, chosen by hash, and each of those counts 2^level times.
    """

    def __init__(self) -> None:
        self.duplicate_count = self._level = self._free_count = 0
        self._cache = np.zeros(_CACHE_SLOTS, np.int64)
        self._has_warned = False
        self._build_sample(np.empty(0, np.int64))

    def add_ids(self, ids: pa.Array, event_count: int) -> None:
        """Add the string `ids`, ignoring missing ones. `event_count` is the run's total, including these."""
        keys = hash_ids(ids)[~read_column(ids, as_time=True)[1]]
        while len(keys):
            consumed_count, duplicate_count, self._free_count = _count_keys(
                keys, self._cache, self._sample, self._level, self._free_count
            )
            keys, self.duplicate_count = keys[consumed_count:], self.duplicate_count + duplicate_count
            if len(keys):
                self._level += 1
                self._build_sample(self._sample)
        if not self._has_warned and is_frequent(self.duplicate_count, event_count):
            self._has_warned = True
            log.warning(
                "%s of %s events repeat an earlier data.id. If they are copies, the model scores events "
                "that it has learned, and the metrics are too good. Remove the copies from the input.",
                f"{self.duplicate_count:,}",
                f"{event_count:,}",
            )

    def get_state(self) -> State:
        keys = {"cache": self._cache[self._cache != 0], "sample": np.sort(self._sample[self._sample != 0])}
        return {"count": self.duplicate_count, "level": self._level, **keys}

    def set_state(self, state: State) -> None:
        self.duplicate_count, self._level = state["count"], state["level"]
        self._cache[:] = 0
        self._cache[state["cache"] % _CACHE_SLOTS] = state["cache"]
        self._build_sample(state["sample"])

    def merge(self, state: State) -> None:
        """Add the count in another shard's `state`. An id that repeats across shards is not counted."""
        self.duplicate_count += state["count"]

    def _build_sample(self, keys: I64) -> None:
        self._sample = np.zeros(_SAMPLE_SLOTS, np.int64)
        self._free_count = _MAX_SAMPLE_SIZE - _insert_keys(keys[keys != 0], self._sample, self._level)


@inline_kernel
def _is_sampled(key: int, level: int) -> bool:
    """The low bits of `key` select its slot, so sampling uses higher ones."""
    return (key >> 16) & ((1 << level) - 1) == 0


@inline_kernel
def _find_slot(sample: I64, key: int) -> int:
    """Return the slot of `key`, or the empty slot for it, by linear probing."""
    slot = key & (_SAMPLE_SLOTS - 1)
    while sample[slot] != 0 and sample[slot] != key:
        slot = (slot + 1) & (_SAMPLE_SLOTS - 1)
    return slot


@kernel
def _insert_keys(keys: I64, sample: I64, level: int) -> int:
    """Insert the distinct `keys` that are sampled at `level`, and return their count."""
    count = 0
    for key in keys:
        if _is_sampled(key, level):
            sample[_find_slot(sample, key)] = key
            count += 1
    return count


@kernel
def _count_keys(keys: I64, cache: I64, sample: I64, level: int, free_count: int) -> tuple[int, int, int]:
    """Add `keys` until the sample overflows. Return the consumed, duplicate and remaining free counts."""
    duplicate_count = 0
    for index in range(len(keys)):
        key = keys[index]
        if cache[key & (_CACHE_SLOTS - 1)] == key:
            duplicate_count += 1
        elif _is_sampled(key, level):
            slot = _find_slot(sample, key)
            if sample[slot] == key:
                duplicate_count += 1 << level
            elif free_count:
                sample[slot], free_count = key, free_count - 1
            else:
                return index, duplicate_count, free_count
        cache[key & (_CACHE_SLOTS - 1)] = key
    return len(keys), duplicate_count, free_count
