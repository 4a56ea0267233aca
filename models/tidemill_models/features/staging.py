"""Holds the features of consecutive ordinary columns of a tile, and then appends them row by row.

Appending one column at a time would touch a different cache line for every cell.
"""

from typing import Any

import numpy as np

from tidemill_models.features.tokenization import NUMBER_WIDTH
from tidemill_models.intrinsics import copy_half_vector, get_address, get_pointer
from tidemill_models.jit import inline_kernel, noinline_kernel

TILE_ROWS = 64
MAX_STAGED_COLUMNS = 32
_UNROLLED_COLUMNS = 4

VECTOR_WIDTH = NUMBER_WIDTH + 1

STAGED_COLUMN = np.dtype(
    [
        ("hashes", np.uint32, VECTOR_WIDTH * TILE_ROWS),
        ("values", np.float32, VECTOR_WIDTH * TILE_ROWS),
        ("padding", np.uint8, 64),  # It spreads the columns of a row over the cache sets.
    ]
)
"""A number has `VECTOR_WIDTH` entries in each array, and its last hash is its feature count. A category has
one hash, and its value is 1."""


@inline_kernel
def _copy_categories(staged: Any, first: int, count: int, row: int, hashes: Any, values: Any) -> None:
    for index in range(first, first + count):
        hashes[index] = staged[index].hashes[row]
    for index in range(first, first + count):
        values[index] = 1.0


@noinline_kernel
def append_categories(staged: Any, count: int, hashes: int, values: int, ends: Any, row_count: int) -> None:
    """Append `count` `staged` columns to the arrays at the addresses `hashes` and `values`."""
    for row in range(row_count):
        offset = 4 * ends[row]
        targets = get_pointer(hashes + offset, np.uint32), get_pointer(values + offset, np.float32)
        first = 0
        while first + _UNROLLED_COLUMNS <= count:
            _copy_categories(staged, first, _UNROLLED_COLUMNS, row, *targets)
            first += _UNROLLED_COLUMNS
        for remaining in range(_UNROLLED_COLUMNS - 1):
            if first + remaining < count:
                _copy_categories(staged, first + remaining, 1, row, *targets)
        ends[row] += count


@noinline_kernel
def append_numbers(staged: Any, count: int, hashes: int, values: int, ends: Any, row_count: int) -> None:
    """Like `append_categories`. The unused entries of a number are overwritten, or stay after the row."""
    for row in range(row_count):
        cursor, first = ends[row], VECTOR_WIDTH * row
        for index in range(count):
            copy_half_vector(get_address(staged[index].hashes, first), hashes + 4 * cursor)
            copy_half_vector(get_address(staged[index].values, first), values + 4 * cursor)
            cursor += staged[index].hashes[first + NUMBER_WIDTH]
        ends[row] = cursor
