"""Builds Arrow columns from the cells that a parser finds, a tile at a time while their text is in the cache.

A cell is an int64 with its start offset in the high 32 bits and its length in the low 32 bits. The kernels
load `VECTOR_BYTES` at a time with no bounds check, so the text must extend that far past each cell.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tidemill_models.features.parsing import prefetch_range
from tidemill_models.features.word_parsing import parse_word
from tidemill_models.intrinsics import (
    VECTOR_BYTES,
    copy_half_vector,
    copy_vector,
    get_address,
    get_pointer,
    load_int64,
)
from tidemill_models.jit import noinline_kernel
from tidemill_models.types import I32, I64, U8, Bools

TILE_ROWS = 64
"""A tile has shape (`TILE_ROWS`, fields), and its validity is one word for each field."""
NULL = 0
"""The cell of a null value, in a format in which no value starts at offset 0."""

_SAMPLE_RECORDS, _SPARE_FRACTION, _SPARE_ROW_BYTES = 256, 0.08, 0.5
_MIN_SAMPLE_RECORDS, _MIN_STRIDE = 32, 8
"""Few records have a smaller sample, and their columns more spare capacity."""


class ColumnBuffers(NamedTuple):
    """The columns of the `text_fields` and of the `integer_fields`."""

    text_fields: I64
    text: U8
    bases: I64
    """The start of each text column in `text`, and then the end of the last."""
    offsets: I32
    """Shape (text fields, rows + 1). They are exact even for a column that has exceeded its capacity."""
    integer_fields: I64
    integers: I64
    is_integer: Bools
    """Whether every cell of each integer field is null, or one to eight digits."""
    validity: I64
    """Shape (fields, tiles)."""


Parser: TypeAlias = Callable[[int, ColumnBuffers], int]
"""Stores the rows of every nth record, given n, and returns their number."""


@noinline_kernel
def store_texts(buffers: ColumnBuffers, address: int, tile: I64, first_row: int, row_count: int) -> None:
    """Append the text fields of `tile`, whose offsets are from `address`. Omit text beyond the capacity."""
    stride = 2 * tile.shape[1]
    for index in range(len(buffers.text_fields)):
        column = get_address(buffers.text, buffers.bases[index])
        capacity = buffers.bases[index + 1] - buffers.bases[index] - VECTOR_BYTES
        halves = get_pointer(get_address(tile, buffers.text_fields[index]), np.uint32)
        ends = get_pointer(get_address(buffers.offsets[index], first_row + 1), np.int32)
        size = previous_size = np.int64(ends[-1])
        for row in range(row_count):
            length, source = np.int64(halves[row * stride]), address + np.int64(halves[row * stride + 1])
            copy_half_vector(source, column + min(size, capacity))
            if length > VECTOR_BYTES // 2 and size + length <= capacity:
                for copied in range(VECTOR_BYTES // 2, length, VECTOR_BYTES):
                    copy_vector(source + copied, column + size + copied)
            size += length
            ends[row] = size
        # The hardware prefetcher cannot track so many short streams.
        prefetch_range(column + size, column + size + min(size - previous_size, 2048) + VECTOR_BYTES)
        next_offsets = get_address(buffers.offsets[index], first_row + TILE_ROWS)
        prefetch_range(next_offsets, next_offsets + 4 * TILE_ROWS)


@noinline_kernel
def store_integers(buffers: ColumnBuffers, address: int, tile: I64, first_row: int, row_count: int) -> None:
    """Like `store_texts`, for the integer fields."""
    for index in range(len(buffers.integer_fields)):
        cells = get_pointer(get_address(tile, buffers.integer_fields[index]), np.int64)
        first = get_address(buffers.integers[index], first_row)
        values, minimum = get_pointer(first, np.int64), 0
        prefetch_range(first + 8 * TILE_ROWS, first + 16 * TILE_ROWS)
        for row in range(row_count):
            cell = cells[row * tile.shape[1]]
            values[row] = parse_word(load_int64(address + (cell >> 32)), cell & 0xFFFFFFFF) * (cell != NULL)
            minimum = min(minimum, values[row])
        buffers.is_integer[index] &= minimum >= 0


@noinline_kernel
def store_validity(buffers: ColumnBuffers, tile: I64, first_row: int, row_count: int, words: I64) -> None:
    """Mark the `NULL` cells of `tile`. `words` is scratch space, with one entry for each field."""
    for field in range(len(words)):
        words[field] = 0
    for row in range(row_count):
        cells = tile[row]
        for field in range(len(words)):
            words[field] |= np.int64(cells[field] != NULL) << row
    for field in range(len(words) if row_count else 0):
        buffers.validity[field, first_row // TILE_ROWS] = words[field]


def build_columns(
    parse: Parser, max_rows: int, record_count: int, integer_mask: Bools, *, has_nulls: bool
) -> list[pa.Array]:
    """Return the columns that `parse` finds in `record_count` records, of which at most `max_rows` are rows.

    A field is int64 if it is in `integer_mask` and all its values have one to eight digits, and else string.
    A sample of the records gives each column's capacity. They are parsed again if that was too small.
    """
    stride = max(record_count // _SAMPLE_RECORDS, min(record_count // _MIN_SAMPLE_RECORDS, _MIN_STRIDE), 1)
    spare_fraction = _SPARE_FRACTION * max(_SAMPLE_RECORDS * stride / max(record_count, 1), 1)
    buffers = _allocate_buffers(min(max_rows, 2 * _SAMPLE_RECORDS), integer_mask, np.zeros(len(integer_mask)))
    row_count, scale = parse(stride, buffers), stride * (1 + spare_fraction)
    while True:
        sizes, integer_mask = np.zeros(len(integer_mask)), integer_mask.copy()
        sizes[buffers.text_fields] = scale * buffers.offsets[:, row_count]
        integer_mask[failed_fields := buffers.integer_fields[~buffers.is_integer]] = False
        sizes[failed_fields] = VECTOR_BYTES // 2 * max_rows
        buffers = _allocate_buffers(max_rows, integer_mask, sizes + _SPARE_ROW_BYTES * max_rows)
        row_count, scale = parse(1, buffers), 1
        has_capacity = buffers.offsets[:, row_count] <= np.diff(buffers.bases) - VECTOR_BYTES
        if has_capacity.all() and buffers.is_integer.all():
            return _wrap_buffers(buffers, row_count, has_nulls)


def _allocate_buffers(row_count: int, integer_mask: Bools, sizes: np.ndarray) -> ColumnBuffers:
    text_fields, integer_fields = np.flatnonzero(~integer_mask), np.flatnonzero(integer_mask)
    bases = np.zeros(len(text_fields) + 1, np.int64)
    np.cumsum(sizes[text_fields].astype(np.int64) + VECTOR_BYTES, out=bases[1:])
    offsets = np.empty((len(text_fields), row_count + 1), np.int32)
    offsets[:, 0] = 0
    return ColumnBuffers(
        text_fields,
        np.empty(bases[-1], np.uint8),
        bases,
        offsets,
        integer_fields,
        np.empty((len(integer_fields), row_count), np.int64),
        np.ones(len(integer_fields), np.bool_),
        np.empty((len(integer_mask), row_count // TILE_ROWS + 1), np.int64),
    )


def split_rows(matrix: np.ndarray) -> list[pa.Buffer]:
    """Return a buffer for each row. Slicing one buffer is faster than wrapping each row."""
    buffer, size = pa.py_buffer(matrix), matrix.shape[1] * matrix.itemsize
    return [buffer.slice(index * size, size) for index in range(len(matrix))]


def _wrap_buffers(buffers: ColumnBuffers, row_count: int, has_nulls: bool) -> list[pa.Array]:
    width, text = len(buffers.validity), pa.py_buffer(buffers.text)
    validity: list[pa.Buffer | None] = list(split_rows(buffers.validity)) if has_nulls else [None] * width
    texts = map(text.slice, buffers.bases.tolist(), buffers.offsets[:, row_count].tolist())
    columns: list[pa.Array] = [None] * width
    for field, *data in zip(buffers.text_fields.tolist(), split_rows(buffers.offsets), texts, strict=True):
        columns[field] = pa.Array.from_buffers(pa.string(), row_count, [validity[field], *data])
    for field, values in zip(buffers.integer_fields.tolist(), split_rows(buffers.integers), strict=True):
        columns[field] = pa.Array.from_buffers(pa.int64(), row_count, [validity[field], values])
    return columns
