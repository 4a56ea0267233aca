"""The kernel that passes flat JSON objects to the encoder, each as a one-row table that points into its text.

Building an Arrow batch costs far more than learning a row. This kernel reads only what `orjson` writes, with
no whitespace, and stops at anything that a table might read differently.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill.sources.cells import PADDING_BYTES
from tidemill.sources.json_kernels import (
    is_canonical_number,
    skip_literal,
    skip_number,
    skip_unescaped,
)
from tidemill_models.features.columns import has_missing_indicator
from tidemill_models.features.encoding import EncodingPlan, create_scratch, encode_rows, reserve_rows
from tidemill_models.features.hashing import hash_fnv1a
from tidemill_models.features.parsing import BUFFERS, STRINGS, strip_point_zero
from tidemill_models.features.rows import Kind
from tidemill_models.intrinsics import FAILED, VECTOR_BYTES, get_address, load_uint8
from tidemill_models.jit import in_place_kernel, inline_kernel, noinline_kernel
from tidemill_models.types import F32, F64, I32, I64, U32

PADDING = bytes(1 + PADDING_BYTES)
"""Must follow the records. Every scan ends at its first byte (see `json_kernels`)."""
DONE, UNRESOLVED_NAMES, BUFFER_FULL, NOT_FLAT = range(4)
"""Status codes."""
START, END, RANK, IS_ACTIVE, IS_CROSSED, PLAN_INDEX, FIELD_WIDTH = range(7)
"""Indices in a row of `fields`, which has one per column. `START` and `END` are an Arrow string's offsets."""
ACTIVE_COUNT, UNRESOLVED_COUNT, NAME_COUNT = range(3)
"""Indices in `counts`."""
IGNORED, _UNRESOLVED = -1, -2
"""Values in `name_table`, besides column indices and `get_unknown_marker`. `IGNORED` is never a feature."""

_QUOTE, _COMMA, _CLOSE_BRACE, _MINUS, _ZERO = b'",}-0'
_NUMBER = int(Kind.NUMBER)

Scanner = tuple[I64, I64, I32, I64, I64]
"""`name_table` (hash, value), `unresolved` (slot, start, end), `fields`, `active` (columns) and `counts`."""


class RowScratch(NamedTuple):
    """The arguments of `encode_rows` for one record, in arrays that are reused."""

    layout: Any
    range_indices: I64
    number_indices: I64
    crosses: I64
    tokens: U32
    numbers: F64
    ranges: I64
    tiles: tuple[Any, Any]

    @staticmethod
    def create(column_count: int, cross_count: int) -> "RowScratch":
        return RowScratch(
            np.zeros(column_count, BUFFERS),
            np.arange(column_count) if cross_count else np.full(column_count, -1),
            np.zeros(column_count, np.int64),
            np.empty((cross_count, 2), np.int64),
            np.empty((column_count, 1), np.uint32),
            np.empty((1, 1)),
            np.empty((column_count, 1, 2), np.int64),
            create_scratch(),
        )


def get_unknown_marker(column_count: int) -> int:
    """Return the `name_table` value for a name that the encoder lacked when it had `column_count` columns."""
    return _UNRESOLVED - 1 - column_count


_get_unknown_marker = inline_kernel(get_unknown_marker)


@inline_kernel
def _find_slot(name_table: I64, counts: I64, start: int, end: int) -> int:
    """Return the slot of the name between two addresses, inserting it if it is new."""
    digest = (hash_fnv1a(end - start, start, end) << 1) | 1
    slot = (digest ^ (digest >> 29) ^ (digest >> 43)) & (len(name_table) - 1)
    while name_table[slot, 0] != digest:
        if name_table[slot, 0] == 0:
            name_table[slot, 0], name_table[slot, 1] = digest, _UNRESOLVED
            counts[NAME_COUNT] += 1
        else:
            slot = (slot + 1) & (len(name_table) - 1)
    return slot


@inline_kernel
def _activate_column(fields: I32, active: I64, counts: I64, column: int) -> None:
    """Insert `column` in `active`, which is sorted by `RANK`."""
    index = counts[ACTIVE_COUNT]
    while index and fields[active[index - 1], RANK] > fields[column, RANK]:
        active[index] = active[index - 1]
        index -= 1
    active[index], fields[column, IS_ACTIVE] = column, 1
    counts[ACTIVE_COUNT] += 1


@noinline_kernel
def scan_record(
    base: int, address: int, learn: bool, max_fields: int, columns: Any, scanner: Scanner
) -> tuple[int, int]:
    """Store the offsets from `base` of the values of the object at `address`. Return a status and its end."""
    name_table, unresolved, fields, active, counts = scanner
    for index in range(counts[ACTIVE_COUNT]):
        fields[active[index], START] = fields[active[index], END] = 0
    counts[UNRESOLVED_COUNT] = 0
    if counts[NAME_COUNT] > len(name_table) // 2:
        counts[NAME_COUNT] = 0
        for slot in range(len(name_table)):
            name_table[slot, 0] = 0
    if load_uint8(address + 1) == _CLOSE_BRACE:
        return DONE, address + 2
    for _ in range(min(max_fields, len(name_table) // 4)):
        name_start = address + 2
        name_end = skip_unescaped(name_start)
        if load_uint8(name_end) != _QUOTE:
            break
        start = name_end + 2
        is_string = load_uint8(start) == _QUOTE
        if is_string:
            start, end = start + 1, skip_unescaped(start + 1)
            address = end + 1
            if load_uint8(end) != _QUOTE:
                break
        else:
            address = max(skip_number(start, VECTOR_BYTES, VECTOR_BYTES), skip_literal(start))
            if address == FAILED:
                break
            end = strip_point_zero(start, address)
            start += end - start == 2 and load_uint8(start) == _MINUS and load_uint8(start + 1) == _ZERO

        slot = _find_slot(name_table, counts, name_start, name_end)
        column = name_table[slot, 1]
        if column >= 0:
            is_numeric = columns[column].kind == _NUMBER
            if fields[column, END] or not (is_string or is_numeric or is_canonical_number(start, end)):
                break
            fields[column, START], fields[column, END] = start - base, end - base
            if not fields[column, IS_ACTIVE]:
                _activate_column(fields, active, counts, column)
        elif column != IGNORED and (learn or column != _get_unknown_marker(len(columns))):
            entry = unresolved[counts[UNRESOLVED_COUNT]]
            entry[0], entry[1], entry[2] = slot, name_start - base, name_end - base
            counts[UNRESOLVED_COUNT] += 1
        if load_uint8(address) == _CLOSE_BRACE or counts[UNRESOLVED_COUNT] == len(unresolved):
            return (UNRESOLVED_NAMES if counts[UNRESOLVED_COUNT] else DONE), address + 1
    return NOT_FLAT, address


@noinline_kernel
def _fill_layout(base: int, position: int, columns: Any, scanner: Scanner, layout: Any) -> int:
    """Keep active the columns that can give this row a feature, and point `layout` at their values."""
    _, _, fields, active, counts = scanner
    count = 0
    for index in range(counts[ACTIVE_COUNT]):
        column = active[index]
        if (
            fields[column, END]
            or fields[column, IS_CROSSED]
            or has_missing_indicator(columns[column], position)
        ):
            active[count], fields[column, PLAN_INDEX] = column, count
            buffers = layout[count]
            buffers.storage, buffers.text = STRINGS, base
            buffers.offsets = np.int64(fields.ctypes.data) + column * FIELD_WIDTH * 4
            count += 1
        else:
            fields[column, IS_ACTIVE] = 0
    counts[ACTIVE_COUNT] = count
    return count


@in_place_kernel
def encode_records(
    text: bytes,
    offset: int,
    row: int,
    learn_count: int,
    first_position: int,
    columns: Any,
    names: Any,
    additive: bool,
    max_fields: int,
    name_table: I64,
    unresolved: I64,
    fields: I32,
    active: I64,
    counts: I64,
    crossed_columns: I64,
    row_metadata: I64,
    keys: U32,
    values: F32,
    labels: F64,
    prediction_cache: F32,
    scratch: RowScratch,
) -> tuple[int, int, int]:
    """Encode the objects in `text`, which ends with `PADDING`, from `offset` on as the rows from `row` on.

    Rows before `learn_count` are learned. `row_metadata[:, row]` receives a row's start, end and stream
    position. Returns a status, and the offset and row of the first object that was not encoded.
    """
    scanner = name_table, unresolved, fields, active, counts  # A tuple argument is slower to dispatch.
    base = get_address(text, 0)
    layout, range_indices, number_indices, crosses, tokens, numbers, ranges, tiles = scratch
    while offset < len(text) - PADDING_BYTES - 1:
        learn, position = row < learn_count, first_position + min(row, learn_count)
        status, record_end = scan_record(base, base + offset, learn, max_fields, columns, scanner)
        if status != DONE:
            return status, offset, row
        count = _fill_layout(base, position, columns, scanner, layout)
        for cross in range(len(crosses)):
            for side in range(2):
                crosses[cross, side] = fields[crossed_columns[cross, side], PLAN_INDEX]
        plan = EncodingPlan(layout[:count], active[:count], range_indices, number_indices, crosses, additive)

        start, ends = (row_metadata[1, row - 1] if row else 0), row_metadata[1, row : row + 1]
        ends[0] = 0
        if start + reserve_rows(plan, columns, ends) > len(keys):
            return BUFFER_FULL, offset, row
        row_metadata[0, row], ends[0], row_metadata[2, row] = start, start, position
        encode_rows(plan, columns, names, position, learn, ends, keys, values, tokens, numbers, ranges, tiles)
        for index in range(prediction_cache.shape[1]):  # A row with a cache is not scored by frozen weights.
            prediction_cache[row, index] = math.nan if learn else 0
        if not learn:
            labels[row] = math.nan
        offset, row = int(record_end - base), row + 1
    return DONE, offset, row
