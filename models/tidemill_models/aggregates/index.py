"""A dense array of records with a hash index. A record is an int64 key followed by float64 fields."""

import weakref
from collections.abc import Callable

import numpy as np

from tidemill_models.intrinsics import float_to_bits, get_address, prefetch
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64, I32, Bools

KEY = 0
"""The field that holds the bits of a record's key."""
_MIN_CAPACITY, _PREFETCH_DISTANCE = 1024, 16


class IndexedRecords:
    """`records[:count]` are in insertion order. `slots` holds each one's index plus 1, by linear probing."""

    records: F64
    count: int
    _get_stored_view: Callable[[], F64 | None]

    def __init__(self, width: int) -> None:
        self.set_state(np.zeros((0, width)))

    def reserve(self, extra_count: int) -> None:
        """Prepare for changes to the records, and for `extra_count` new ones."""
        if self._get_stored_view() is not None or not self.records.flags.owndata:
            self.records = self.records.copy()
        self._get_stored_view = _return_none
        if (required := self.count + extra_count) > len(self.records):
            # `realloc` remaps a large block, so that growth needs no second copy.
            self.records.resize((required + required // 16, self.records.shape[1]), refcheck=False)
        if 3 * required > 2 * len(self.slots):
            self._build_index(required)

    def retain(self, mask: Bools) -> None:
        """Remove the records that are false in `mask`, keeping the order of the others."""
        self.reserve(0)
        self.count = _compact_records(self.records, mask)
        self._build_index(2 * len(self.slots) // 3 - 1)

    def get_state(self) -> F64:
        """Return the records. They are copied only if they change while the result is still referenced."""
        if (view := self._get_stored_view()) is None:
            view = self.records[: self.count]
            view.flags.writeable = False
            self._get_stored_view = weakref.ref(view)
        return view

    def set_state(self, records: F64) -> None:
        self.records, self.count = records[:] if records.flags.writeable else records.copy(), len(records)
        self._get_stored_view = _return_none
        self._build_index(self.count)

    def _build_index(self, capacity: int) -> None:
        self.slots = np.zeros(1 << (3 * max(capacity, _MIN_CAPACITY) // 2).bit_length(), np.int32)
        _insert_records(self.records, self.count, self.slots)


def _return_none() -> None:
    return None


@inline_kernel
def find_slot(records: F64, slots: I32, key: int) -> int:
    """Return the slot of `key`, or the empty slot for it."""
    slot = key & (len(slots) - 1)
    while slots[slot] and float_to_bits(records[slots[slot] - 1, KEY]) != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline_kernel
def prefetch_slot(slots: I32, key: int) -> None:
    prefetch(get_address(slots, key & (len(slots) - 1)))


@inline_kernel
def prefetch_record(records: F64, slots: I32, key: int) -> None:
    """Prefetch the record in the first slot for `key`, which should have been prefetched itself."""
    address = get_address(records, max(slots[key & (len(slots) - 1)] - 1, 0) * records.shape[1])
    prefetch(address)
    prefetch(address + 4 * records.shape[1])
    prefetch(address + 8 * records.shape[1] - 8)


@kernel
def _insert_records(records: F64, count: int, slots: I32) -> None:
    """Of several records with one key, the last is indexed."""
    for index in range(count):
        prefetch_slot(slots, float_to_bits(records[min(index + _PREFETCH_DISTANCE, count - 1), KEY]))
        slots[find_slot(records, slots, float_to_bits(records[index, KEY]))] = index + 1


@kernel
def _compact_records(records: F64, mask: Bools) -> int:
    count = 0
    for index in range(len(mask)):
        for field in range(records.shape[1] * mask[index]):
            records[count, field] = records[index, field]
        count += mask[index]
    return count
