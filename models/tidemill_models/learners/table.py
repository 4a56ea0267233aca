"""The hash table of weights. A slot is two `Lanes` (half a cache line), and is all zeros until written."""

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tidemill_models.features.rows import SparseRows
from tidemill_models.jit import in_place_kernel, inline_kernel
from tidemill_models.learners.lazy_rows import take_or_borrow
from tidemill_models.learners.simd import LANE_COUNT
from tidemill_models.types import F32, I64, U32, U64, State

SLOT_SIZE = 2 * LANE_COUNT
"""The number of floats in a slot."""
_SLOT_BYTES = 4 * SLOT_SIZE
_MADV_COLLAPSE = 25  # Linux 6.1 and later. Earlier versions collapse the pages gradually.
_FILLING_SLOTS_PER_PAGE, _DENSE_SLOTS_PER_PAGE = 0.25, 1.5
"""With this many used slots, a fifth and three quarters of the pages are resident."""
MAX_PREFETCHED_FEATURES = 256
_SAMPLED_SLOTS, _SAMPLED_FEATURES = 1 << 14, 1 << 17


def create_table(bits: int, state: State | None = None, *, huge_pages: bool = False) -> F32:
    """Return a flat, aligned, lazily paged table of 2**`bits` slots, filled from `state` if given.

    `huge_pages` reduces the TLB misses of random access, but makes the whole table resident at once.
    """
    table = np.frombuffer(mmap.mmap(-1, _SLOT_BYTES << bits, access=mmap.ACCESS_COPY), np.float32)
    if huge_pages or (state is not None and is_dense_state(state, bits)):
        use_huge_pages(table)
    if state is not None:
        view_slots(table)[state["slots"]] = state["contents"]
    return table


def use_huge_pages(table: Any) -> None:
    """Move `table`, a result of `create_table`, to huge pages if the system has them."""
    if sys.platform == "linux":
        with suppress(OSError):
            table.base.obj.madvise(mmap.MADV_HUGEPAGE)
            table.base.obj.madvise(_MADV_COLLAPSE)


def is_filling_pages(table: F32, rows: SparseRows) -> bool:
    """Whether `table` has, or `rows` will use, so many slots that it is cheaper to move it to huge pages.

    A small page faults twice, when it is first read and first written, and is then copied by the move.
    """
    sample = table[: _SAMPLED_SLOTS * SLOT_SIZE]
    row_count = np.cumsum(rows.ends - rows.starts).searchsorted(_SAMPLED_FEATURES)
    slots = rows.feature_hashes[rows.take(slice(row_count)).list_indices()] & (len(table) // SLOT_SIZE - 1)
    used_count = max(count_used_slots(sample), len(set(slots[slots < _SAMPLED_SLOTS].tolist())))
    return used_count * mmap.PAGESIZE >= _FILLING_SLOTS_PER_PAGE * sample.nbytes


def is_dense_state(state: State, bits: int) -> bool:
    """Whether the `state` of a table of 2**`bits` slots makes most of its pages resident anyway."""
    return len(state["slots"]) * mmap.PAGESIZE >= _DENSE_SLOTS_PER_PAGE * (_SLOT_BYTES << bits)


def view_slots(table: F32) -> F32:
    """Return a view of `table` with shape (slots, `SLOT_SIZE`)."""
    return table.reshape(-1, SLOT_SIZE)


@inline_kernel
def get_slot_offset(table: F32, feature_hash: int) -> int:
    """Return the flat index in `table` of the slot for `feature_hash`."""
    return (feature_hash * SLOT_SIZE) & (len(table) - 1)


@inline_kernel
def get_prefetch_end(rows: SparseRows, row: int) -> int:
    """Return the end of the features of `row` to prefetch. More would leave the cache before their use."""
    return int(min(rows.ends[row], rows.starts[row] + MAX_PREFETCHED_FEATURES))


@in_place_kernel
def _find_used_slots(words: U64, slots: U32) -> int:
    """Write the first non-zero slots to all but the last entry of `slots`, and return the number of all."""
    count = 0
    for slot in range(len(words)):
        slots[np.uint64(min(count, len(slots) - 1))] = slot
        count += (words[slot, 0] | words[slot, 1] | words[slot, 2] | words[slot, 3]) != 0
    return count


def count_used_slots(table: F32) -> int:
    """Return the number of non-zero slots in `table`."""
    return _find_used_slots(view_slots(table).view(np.uint64), np.empty(1, np.uint32))


def list_used_slots(table: F32) -> U32:
    """Return the indices of the non-zero slots in `table`."""
    slots = np.empty(len(table) // SLOT_SIZE + 1, np.uint32)
    return slots[: _find_used_slots(view_slots(table).view(np.uint64), slots)].copy()


def get_table_state(table: F32) -> State:
    """Return the indices and contents of the non-zero slots in `table`."""
    slots = list_used_slots(table)
    return {"slots": slots, "contents": take_or_borrow(view_slots(table), slots)}


def map_tables(state: Any, convert: Callable[[State, str], Any]) -> Any:
    """Return a nested `state` with each table and undo log replaced by `convert(it, key of its slots)`."""
    if isinstance(state, list):
        return [map_tables(item, convert) for item in state]
    if not isinstance(state, dict):
        return state
    if state.keys() in ({"slots", "contents"}, {"keys", "contents"}):
        return convert(state, "slots" if "slots" in state else "keys")
    return {key: map_tables(item, convert) for key, item in state.items()}


def select_slots(state: Any, slots: I64, bits: int) -> Any:
    """Return a nested `state` in which each table and undo log of 2**`bits` slots has only `slots`."""

    def select_entries(table: State, key: str) -> State:
        mask = np.isin(table[key] & ((1 << bits) - 1), slots, kind="table")
        return {name: array[mask] for name, array in table.items()}

    return map_tables(state, select_entries)
