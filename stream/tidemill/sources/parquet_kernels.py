"""Parses the pages of a dictionary-encoded Parquet column. Every length and index in them is checked."""

from typing import Any

import numpy as np

from tidemill.sources.varints import read_varint, read_zigzag
from tidemill_models.intrinsics import (
    FAILED,
    VECTOR_BYTES,
    copy_half_vector,
    copy_vector,
    get_address,
    get_pointer,
    load_int64,
    load_uint8,
    load_uint32,
)
from tidemill_models.jit import kernel, noinline_kernel, short_kernel
from tidemill_models.types import I32, I64, U8, U32

PAGE_PADDING_BYTES = 2 * VECTOR_BYTES
"""The kernels read up to this far past a page, and write up to this many bytes past keys, levels or text."""
NULL_KEY = -1
ABSENT = 1 << 32
"""The value of a field that a page header lacks. It is no int32."""
HEADER_SHAPE = 3, 16
WORD_ROWS = 32
"""The rows in a word of a validity bitmap."""

PAGE = np.dtype([(name, np.int64) for name in ("start", "end", "levels_start", "levels_end", "row_count")])
"""The addresses of an uncompressed data page and, in version 2, of its separate definition levels."""
COLUMN = np.dtype(
    [
        ("is_optional", np.int64),
        ("dictionary_size", np.int64),
        ("numbers", np.int64),  # the address of a dictionary of numbers, which has an entry -1, or 0
        ("page_index", np.int64),  # the next page
        ("keys", np.int64),  # the address of the keys of the last decoded page
        ("key_count", np.int64),
        ("position", np.int64),  # the next of those keys
        ("has_nulls", np.int64),
    ]
)

_STOP, _TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 0, 1, 2, 5, 6, 8, 12  # Thrift's compact types
_MAX_BIT_WIDTH = 32


@short_kernel
def read_page_header(data: U8, offset: int, fields: I64) -> int:
    """Parse the Thrift struct at `offset`, and return the offset after it or `FAILED`.

    `fields[depth, id]`, of `HEADER_SHAPE`, receives each integer or boolean. Column 0 is scratch space.
    """
    for index in range(fields.size):
        get_pointer(get_address(fields, 0), np.int64)[index] = ABSENT
    base, depth, fields[0, 0] = get_address(data, 0), 0, 0
    address, end = base + offset, base + len(data)
    while base <= address < end:
        delta, field_type, address = load_uint8(address) >> 4, load_uint8(address) & 15, address + 1
        if field_type == _STOP and depth == 0:
            return int(address - base)
        field_id = fields[depth, 0] = fields[depth, 0] + delta
        if field_type == _STOP:
            depth -= 1
        elif not delta or field_id >= fields.shape[1]:
            break
        elif field_type in (_TRUE, _FALSE):
            fields[depth, field_id] = field_type == _TRUE
        elif field_type in (_I32, _I64):
            fields[depth, field_id], address = read_zigzag(address, end)
        elif field_type == _BINARY:
            length, address = read_varint(address, end)
            address = address + length if address != FAILED and 0 <= length <= end - address else FAILED
        elif field_type == _STRUCT and depth + 1 < len(fields):
            depth += 1
            fields[depth, 0] = 0
        else:
            break
    return FAILED


@noinline_kernel
def _decode_runs(address: int, end: int, bit_width: int, target: int, count: int) -> bool:
    """Write `count` int32 values of the run-length and bit-packing hybrid at `target`. Return success."""
    index, mask = 0, (1 << bit_width) - 1
    while index < count:
        header, address = read_varint(address, end)
        if address == FAILED or not 2 <= header < 1 << 32:
            return False
        is_packed, values = header & 1, get_pointer(target + 4 * index, np.int32)
        length = min((header >> 1) * (8 if is_packed else 1), count - index)
        size = ((length if is_packed else 1) * bit_width + 7) >> 3
        if size > end - address:
            return False
        if not is_packed:
            value = load_uint32(address) & (1 << 8 * size) - 1
            for step in range(length):
                values[step] = value
        for group in range(length + 7 >> 3 if is_packed else 0):
            for step in range(8):
                word = load_int64(address + group * bit_width + (step * bit_width >> 3))
                values[8 * group + step] = word >> (step * bit_width & 7) & mask
        index, address = index + length, address + size
    return True


@noinline_kernel
def _decode_page(page: Any, column: Any, levels: I32) -> bool:
    """Write the keys of `page` to the `keys` of `column`, with `NULL_KEY` for a null. Return success."""
    start, levels_start, levels_end = page.start, page.levels_start, page.levels_end
    keys, count = get_pointer(column.keys, np.int32), page.row_count
    if column.is_optional:
        if not levels_start:  # In a version 1 page, their size and the levels precede the keys.
            levels_start = start + 4
            start = levels_end = levels_start + load_uint32(start)
        if start > page.end or not _decode_runs(levels_start, levels_end, 1, get_address(levels, 0), count):
            return False
        total, bits = np.int32(0), np.int32(0)
        for row in range(count):
            total, bits = np.int32(total + levels[row]), np.int32(bits | levels[row])
        if bits > 1:
            return False
        count = total
    bit_width, max_key = load_uint8(start), np.uint32(0)
    if count and (
        bit_width > _MAX_BIT_WIDTH or not _decode_runs(start + 1, page.end, bit_width, column.keys, count)
    ):
        return False
    for index in range(count):
        max_key = max(max_key, np.uint32(keys[index]))
    if count and max_key >= column.dictionary_size:
        return False
    column.has_nulls |= count < page.row_count
    for row in range(page.row_count - 1 if count < page.row_count else -1, -1, -1):
        level = levels[np.uint64(row)]
        count -= level
        keys[row] = keys[count] | level - 1  # `NULL_KEY` has every bit set.
    return True


@noinline_kernel
def _copy_keys(column: Any, pages: Any, levels: I32, keys: I32) -> bool:
    """Fill `keys` with the next ones of `column`. Return success."""
    row = 0
    while row < len(keys):
        if column.position == column.key_count:
            page = pages[column.page_index]
            if not _decode_page(page, column, levels):
                return False
            column.page_index, column.position, column.key_count = column.page_index + 1, 0, page.row_count
        count = min(len(keys) - row, column.key_count - column.position)
        source = get_pointer(column.keys + 4 * column.position, np.int32)
        target = get_pointer(get_address(keys, row), np.int32)
        for index in range(count):
            target[index] = source[index]
        row, column.position = row + count, column.position + count
    return True


@kernel
def decode_rows(columns: Any, pages: Any, levels: I32, keys: I32, numbers: I64, validity: U32) -> int:
    """Decode the next rows of `columns`, which their pages must have. Return a corrupt column's index, or -1.

    A string column fills the next row of `keys`, whose last row is scratch space, and a number column fills
    the next row of `numbers`. A column that `has_nulls` fills its row of `validity`, which has a word
    for every `WORD_ROWS` entries in a row of `keys`.
    """
    row_count, string_count = numbers.shape[1], 0
    for index in range(len(columns)):
        column = columns[index]
        column_keys = keys[-1 if column.numbers else string_count, :row_count]
        if not _copy_keys(column, pages, levels, column_keys):
            return index
        for word in range(validity.shape[1] * column.has_nulls):
            source, bits = get_pointer(get_address(column_keys, WORD_ROWS * word), np.int32), np.uint32(0)
            for row in range(WORD_ROWS):
                bits = np.uint32(bits | np.uint32(source[row] != NULL_KEY) << np.uint32(row))
            validity[index, word] = bits
        if column.numbers:
            dictionary, values = get_pointer(column.numbers, np.int64), numbers[index - string_count]
            for row in range(row_count):
                values[row] = dictionary[column_keys[row]]
        else:
            string_count += 1
    return -1


@kernel
def decode_strings(address: int, end: int, offsets: I32, text: U8) -> bool:
    """Fill `offsets` and the padded `text` from the length-prefixed strings at `address`. Return success."""
    target, size, offsets[0] = get_address(text, 0), 0, 0
    for index in range(1, len(offsets)):
        length, address = load_uint32(address), address + 4
        if length > end - address:
            return False
        copy_half_vector(address, target + size)
        for copied in range(VECTOR_BYTES // 2, length, VECTOR_BYTES):
            copy_vector(address + copied, target + size + copied)
        size, address = size + length, address + length
        offsets[np.uint64(index)] = size
    return True
