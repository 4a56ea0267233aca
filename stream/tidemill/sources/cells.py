"""Splits CSV records into string columns, at a fifth of Arrow's cost, and pads records for kernels.

The kernels load up to `CHUNK_BYTES` at a time with no bounds check, so they read past the end of a record.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.sources.column_buffers import TILE_ROWS, ColumnBuffers, build_columns, store_texts
from tidemill.sources.ranges import CHUNK_BYTES, RecordRanges, find_byte, match_chunk
from tidemill_models.intrinsics import (
    FAILED,
    count_set_bits,
    count_trailing_zeros,
    get_address,
    load_uint8,
)
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import I64, U8

_UNROLLED_CELLS = 4
_CR = ord("\r")
PADDING_BYTES = CHUNK_BYTES + 8
SPARE_OFFSETS = CHUNK_BYTES + 1

_Carry = tuple[int, int, int]
"""Whether the byte before a chunk is inside quotes, may precede an opening quote, and is a closing one."""


class PaddedRecords(NamedTuple):
    """Records followed by a sentinel (LF or NUL), which ends any scan, and `PADDING_BYTES` more bytes."""

    buffer: U8
    starts: I64
    ends: I64


def pad_records(records: RecordRanges) -> PaddedRecords:
    """Return `records` in a padded buffer, which is a copy only if their own data lacks the padding."""
    start, end = int(records.starts.min()), int(records.ends.max())
    if start < 0 or end > len(records.data) or records.lengths.min() < 0:
        raise ValueError(f"records must satisfy 0 <= starts <= ends <= {len(records.data)}.")
    buffer = records.buffer[start:]
    if records.data.find(b"\n", end, -PADDING_BYTES) < 0:
        buffer = np.concatenate([buffer[: end - start], np.zeros(PADDING_BYTES + 1, np.uint8)])
    buffer.flags.writeable = False  # A writable array would compile a second signature of each kernel.
    return PaddedRecords(buffer, records.starts - start, records.ends - start)


def concatenate_records(texts: Sequence[bytes]) -> RecordRanges:
    """Return `texts` as the records of one padded buffer."""
    data = b"\n".join([*texts, bytes(PADDING_BYTES + 1)])
    ends, absent_bytes = find_byte(np.frombuffer(data, np.uint8), ord("\n"))
    if len(ends) > len(texts):  # The scan is faster than this, and releases the GIL.
        ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1) - 1
    return RecordRanges(data, np.append(0, ends + 1)[:-1], ends, absent_bytes)


@inline_kernel
def _mask_quoted(delimiters: int, quotes: int, carry: _Carry) -> tuple[int, int, _Carry]:
    """Return a chunk's `delimiters` outside quotes, the bytes that make it irregular, and the next carry."""
    inside = quotes
    for shift in (1, 2, 4, 8, 16, 32):  # Each bit becomes the parity of the quotes up to it.
        inside ^= inside << shift
    inside ^= -carry[0]
    delimiters, closing = delimiters & ~inside, quotes & ~inside
    openers = delimiters | closing
    misplaced = quotes & inside & ~(openers << 1 | carry[1]) | (closing << 1 | carry[2]) & ~(
        delimiters | quotes
    )
    return delimiters, misplaced, (inside >> 63 & 1, openers >> 63 & 1, closing >> 63 & 1)


@inline_kernel
def find_delimiters(
    address: int, start: int, end: int, delimiter: int, quote: int | None, width: int, delimiters: I64
) -> int:
    """Return the number of cells in a record. Store the offsets of `width` delimiters, from index 1.

    `delimiters` needs `SPARE_OFFSETS` more entries. With a `quote`, return `FAILED` unless the record is
    regular: it has no carriage return, and quotes only around whole cells or doubled within those.
    """
    count, misplaced, carry = 0, 0, (0, 1, 0)
    for chunk in range(start, end, CHUNK_BYTES):
        valid = (1 << end - chunk) - 1 if end - chunk < CHUNK_BYTES else -1
        mask = match_chunk(address + chunk, delimiter) & valid
        if quote is not None:
            mask, errors, carry = _mask_quoted(mask, match_chunk(address + chunk, quote) & valid, carry)
            misplaced |= (errors | match_chunk(address + chunk, _CR)) & valid
        index, count = min(count, width) + 1, count + count_set_bits(mask)
        while True:  # Storing a fixed number of offsets, used or not, avoids a misprediction per chunk.
            for step in range(_UNROLLED_CELLS):
                delimiters[np.uint64(index + step)] = chunk + count_trailing_zeros(mask)
                mask &= mask - 1
            if not mask:
                break
            index += _UNROLLED_CELLS
    return FAILED if misplaced | carry[0] else count + 1


@kernel
def _split_records(
    records: PaddedRecords,
    delimiter: int,
    quote: int | None,
    counts: I64,
    stride: int,
    buffers: ColumnBuffers,
) -> int:
    """A `Parser` of the records that have a cell for each field. It fills `counts` with their cell counts."""
    (buffer, starts, ends), width, row_count = records, len(buffers.text_fields), 0
    address, tile = (
        get_address(buffer, 0),
        np.empty((min(TILE_ROWS, buffers.offsets.shape[1]), width), np.int64),
    )
    delimiters = np.empty(width + SPARE_OFFSETS, np.int64)
    for record in range(0, len(starts), stride):
        counts[record] = find_delimiters(
            address, starts[record], ends[record], delimiter, quote, width, delimiters
        )
        if counts[record] != width:
            continue
        delimiters[0], delimiters[width], cells = (
            starts[record] - 1,
            ends[record],
            tile[row_count % TILE_ROWS],
        )
        for field in range(np.uint64(width)):
            start, end = delimiters[field] + 1, delimiters[field + np.uint64(1)]
            if quote is not None:
                is_quoted = load_uint8(address + start) == quote
                start, end = start + is_quoted, end - is_quoted
            cells[field] = start << 32 | end - start
        row_count += 1
        if row_count % TILE_ROWS == 0:
            store_texts(buffers, address, tile, row_count - TILE_ROWS, TILE_ROWS)
    store_texts(buffers, address, tile, row_count - row_count % TILE_ROWS, row_count % TILE_ROWS)
    return row_count


def split_cells(
    records: RecordRanges, delimiter: str, width: int, quote: str = ""
) -> tuple[list[pa.Array], I64]:
    """Return the columns of the `records` that have `width` cells, and each record's cell count.

    The count is `FAILED` if a record is not regular, as `find_delimiters` defines it.
    """
    if width < 1:
        raise ValueError(f"width must be at least 1, not {width}.")
    counts = np.empty(len(records), np.int64)
    parse = partial(
        _split_records, pad_records(records), ord(delimiter), ord(quote) if quote else None, counts
    )
    # A record of `width` cells has at least a byte per delimiter, so shorter records need no capacity.
    max_rows = int(np.count_nonzero(records.lengths >= width - 1))
    columns = build_columns(parse, max_rows, len(records), np.zeros(width, np.bool_), has_nulls=False)
    return [_undouble_quotes(column, quote) for column in columns] if quote else columns, counts


def _undouble_quotes(column: pa.Array, quote: str) -> pa.Array:
    if quote.encode() not in column.buffers()[2].to_pybytes():
        return column
    import pyarrow.compute as pc

    return pc.replace_substring(column, 2 * quote, quote)
