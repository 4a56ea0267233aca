"""A hash table of labels by id.

An event looks up its label once, when its window closes. So pending events need no index, and a label may
arrive before or after its event.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill.store.spill import SpillQueue
from tidemill_models.features.hashing import FNV_OFFSET_BASIS, hash_fnv1a
from tidemill_models.features.parsing import BUFFERS, get_buffers, get_text_bounds
from tidemill_models.intrinsics import get_address, load_uint8, prefetch
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.randomness import mix_bits
from tidemill_models.types import F64, I32, I64, U8, State

PENDING, ORPHAN, LATE, DUPLICATE, MATCHED = range(5)
"""The status of a label, which only increases."""
PREFETCH_DISTANCE = 16

_LOG_COLUMNS = ["key", "time", "value"]
_ENTRY = np.dtype(
    {
        "names": [*_LOG_COLUMNS, "previous", "status", "bucket"],
        "formats": ["i8", "f8", "f8", "i4", "i2", "i2"],
    }
)
"""`bucket` is the number, from 1, of the delay bucket that has learned the label early, or else 0."""
_STATUS_BITS = 3
_BLOCK_SIZE = 4096
_GROWTH_FACTOR = 1.3
_POINT, _ZERO, _NINE = b".09"


def hash_ids(ids: pa.Array) -> I64:
    """Return the 64-bit hash of each string id, without its padding. Snapshots depend on every bit."""
    keys = np.empty(len(ids), np.int64)
    _hash_column(np.array([get_buffers(ids, [])], BUFFERS), keys)
    return keys


class LabelTable:
    """The labels are `entries[start:end]`, in arrival order, chained from `buckets` newest first.

    A log mirrors the entries, so that a snapshot writes only the new ones and one status byte per label.
    """

    start: int
    end: int

    def __init__(self, run_directory: Path | None) -> None:
        self._log = SpillQueue(run_directory, "labels")
        self.set_state({"log": self._log.get_state(), "statuses": np.empty(0, np.uint8)})

    def __len__(self) -> int:
        return len(self._log)

    def ensure_loaded(self) -> None:
        """Rebuild the entries after `set_state`. This is lazy, because snapshot readers never need them."""
        if len(self._unloaded_statuses):
            self._reallocate(int(_GROWTH_FACTOR * len(self)) + _BLOCK_SIZE)

    def add_labels(self, keys: I64, times: F64, values: F64, statuses: Any) -> None:
        self._ensure_capacity(len(keys))
        self._insert_entries(keys, times, values, statuses)
        self._log.push(pa.record_batch([keys, times, values], _LOG_COLUMNS))

    def pop_oldest(self, count: int) -> Any:
        """Remove and return the oldest `count` entries."""
        removed = self.entries[self.start : self.start + count].copy()
        self.start += count
        for offset in range(0, count, _BLOCK_SIZE):
            self._log.pop(min(_BLOCK_SIZE, count - offset))
        return removed

    def expire_labels(self, min_time: float, max_time: float) -> int:
        """Drop old labels outside `[min_time, max_time]`. Return how many of them were still `PENDING`."""
        pending_count = 0
        for _ in range(len(self) // _BLOCK_SIZE):
            times = self.entries["time"][self.start : self.start + _BLOCK_SIZE].copy()
            retain_mask = (times >= min_time) & (times <= max_time)
            if np.count_nonzero(retain_mask) > _BLOCK_SIZE // 4:
                break
            removed = self.pop_oldest(_BLOCK_SIZE)
            pending_count += int(np.count_nonzero(removed["status"][~retain_mask] == PENDING))
            # Requeue the few out-of-order labels, so that they do not block the expiry of later ones.
            retained = removed[retain_mask]
            self.add_labels(retained["key"], retained["time"], retained["value"], _pack_statuses(retained))
        return pending_count

    def get_state(self) -> State:
        return {"log": self._log.get_state(), "statuses": self._get_statuses()}

    def set_state(self, state: State) -> None:
        self._log.set_state(state["log"])
        self._unloaded_statuses: U8 = state["statuses"]
        self.entries = np.empty(0, _ENTRY)
        self.buckets: I32 = np.full(1, -1, np.int32)
        self.start = self.end = 0

    def _get_statuses(self) -> U8:
        statuses = _pack_statuses(self.entries[self.start : self.end])
        return self._unloaded_statuses if len(self._unloaded_statuses) else statuses

    def _insert_entries(self, *columns: Any) -> None:
        added = self.entries[self.end : self.end + len(columns[0])]
        added["key"], added["time"], added["value"], statuses = columns
        added["bucket"], added["status"] = np.divmod(statuses, 1 << _STATUS_BITS)
        _link_entries(self.entries, self.buckets, self.end, self.end + len(added), 0)
        self.end += len(added)

    def _ensure_capacity(self, extra_count: int) -> None:
        if self.end + extra_count <= len(self.entries):
            return
        if (capacity := int(_GROWTH_FACTOR * (len(self) + extra_count)) + _BLOCK_SIZE) > len(self.entries):
            self._reallocate(capacity)
        else:
            self.buckets.fill(-1)
            _link_entries(self.entries, self.buckets, 0, len(self), self.start)
            self.start, self.end = 0, len(self)

    def _reallocate(self, capacity: int) -> None:
        """Copy from the log, not from the old array: holding both arrays would double peak memory."""
        statuses, self._unloaded_statuses = self._get_statuses(), np.empty(0, np.uint8)
        self.entries = np.empty(capacity, _ENTRY)
        self.buckets = np.full(1 << capacity.bit_length(), -1, np.int32)
        self.start = self.end = 0
        for batch in self._log.iter_batches():
            columns = (column.to_numpy() for column in batch)
            self._insert_entries(*columns, statuses[self.end : self.end + batch.num_rows])


def _pack_statuses(entries: Any) -> U8:
    return np.asarray(entries["status"] | entries["bucket"] << _STATUS_BITS, np.uint8)


@kernel
def _link_entries(entries: Any, buckets: I32, start: int, end: int, shift: int) -> None:
    """Move `entries[start + shift : end + shift]` to `entries[start:end]` and chain them from `buckets`."""
    mask = len(buckets) - 1
    for index in range(start, end):
        prefetch(get_address(buckets, entries[min(index + PREFETCH_DISTANCE, end - 1) + shift].key & mask))
        entries[index] = entries[index + shift]
        bucket = entries[index].key & mask
        entries[index].previous = buckets[bucket]
        buckets[bucket] = index


@inline_kernel
def _is_integral_float(start: int, end: int) -> bool:
    """Return whether the text is like `7.0`, which is how integer ids are saved in a column with nulls."""
    if end - start < 3 or load_uint8(end - 2) != _POINT or load_uint8(end - 1) != _ZERO:
        return False
    while start < end - 2 and _ZERO <= load_uint8(start) <= _NINE:
        start += 1
    return start == end - 2


@kernel
def _hash_column(column: Any, keys: I64) -> None:
    for row in range(len(keys)):
        start, end = get_text_bounds(column[0], row)
        if _is_integral_float(start, end):
            end -= 2
        keys[row] = np.int64(mix_bits(np.uint64(hash_fnv1a(FNV_OFFSET_BASIS, start, end))))
