"""An undo log for the weight tables: each slot's contents before its first update since the log was cleared.

It lets a learner score with earlier weights, at a memory cost proportional to the slots updated since. A key
is a slot index, plus `base` for the factor table. A row's slots are at each feature hash plus 0 to `width`.
"""

import mmap
from typing import NamedTuple

import numpy as np

from tidemill_models.features.rows import SparseRows
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.learners.simd import LANE_COUNT, load, store
from tidemill_models.learners.table import SLOT_SIZE, get_prefetch_end, get_slot_offset, view_slots
from tidemill_models.types import F32, I32, State

_PREFETCH_ENTRIES = 16


class UndoLog(NamedTuple):
    entry_numbers: I32
    """For each key, 0 or its entry's index in `keys`. It is negated while the entry is swapped in."""
    keys: I32
    """The number of entries, then each entry's key."""
    contents: F32
    """`SLOT_SIZE` floats for each index of `keys`."""


def create_undo_log(key_count: int, state: State | None = None) -> UndoLog:
    """Return a lazily paged log for `key_count` keys, filled from `state` if given."""
    numbers, keys, contents = (
        mmap.mmap(-1, 4 * size * (key_count + 1), access=mmap.ACCESS_COPY) for size in (1, 1, SLOT_SIZE)
    )
    log = UndoLog(
        np.frombuffer(numbers, np.int32), np.frombuffer(keys, np.int32), np.frombuffer(contents, "f")
    )
    if state is not None:
        log.keys[0] = count = len(state["keys"])
        log.keys[1 : count + 1], view_slots(log.contents)[1 : count + 1] = state["keys"], state["contents"]
        log.entry_numbers[state["keys"]] = np.arange(1, count + 1)
    return log


def get_undo_state(log: UndoLog) -> State:
    entries = slice(1, log.keys[0] + 1)
    return {"keys": log.keys[entries].copy(), "contents": view_slots(log.contents)[entries].copy()}


@inline_kernel
def clear_log(log: UndoLog) -> None:
    for number in range(1, log.keys[0] + 1):
        log.entry_numbers[log.keys[number]] = 0
    log.keys[0] = 0


@noinline_kernel
def prefetch_entries(log: UndoLog, table: F32, rows: SparseRows, row: int) -> None:
    """Prefetch the entry numbers of `row`, if it exists, into the CPU cache."""
    if row < len(rows.starts):
        for index in range(np.uint64(rows.starts[row]), np.uint64(get_prefetch_end(rows, row))):
            slot = get_slot_offset(table, rows.feature_hashes[index]) // SLOT_SIZE
            prefetch(get_address(log.entry_numbers, slot))


@noinline_kernel
def record_row(
    log: UndoLog, table: F32, base: int, rows: SparseRows, row: int, width: int, scale: float
) -> None:
    """Log the slots of `row` that have no entry. `scale` reverses any later halving of FTRL sums."""
    for index in range(rows.starts[row], rows.ends[row]):
        for step in range(width):
            offset = get_slot_offset(table, rows.feature_hashes[index] + step)
            key = base + offset // SLOT_SIZE
            if log.entry_numbers[key] == 0:
                number = log.entry_numbers[key] = log.keys[0] = log.keys[0] + 1
                log.keys[number] = key
                store(log.contents, number * SLOT_SIZE, load(table, offset) * scale)
                store(
                    log.contents, number * SLOT_SIZE + LANE_COUNT, load(table, offset + LANE_COUNT) * scale**2
                )


@noinline_kernel
def swap_row(log: UndoLog, table: F32, base: int, rows: SparseRows, row: int, width: int, sign: int) -> None:
    """Exchange the slots of `row` with their entries: `sign` 1 rewinds the table, and -1 then restores it."""
    for index in range(rows.starts[row], rows.ends[row]):
        for step in range(width):
            offset = get_slot_offset(table, rows.feature_hashes[index] + step)
            key = base + offset // SLOT_SIZE
            number = sign * log.entry_numbers[key]
            if number > 0:  # The negation prevents a second exchange, if the row has the slot twice.
                log.entry_numbers[key] = -log.entry_numbers[key]
                _swap_entry(log, number, table, offset)


@noinline_kernel
def swap_all(log: UndoLog, table: F32) -> None:
    """Exchange every entry with its slot, which must be in `table`. A second call restores both."""
    for number in range(1, log.keys[0] + 1):
        prefetch(get_address(table, log.keys[min(number + _PREFETCH_ENTRIES, log.keys[0])] * SLOT_SIZE))
        _swap_entry(log, number, table, log.keys[number] * SLOT_SIZE)


@inline_kernel
def _swap_entry(log: UndoLog, number: int, table: F32, offset: int) -> None:
    for half in (0, LANE_COUNT):
        current = load(table, offset + half)
        store(table, offset + half, load(log.contents, number * SLOT_SIZE + half))
        store(log.contents, number * SLOT_SIZE + half, current)
