"""The kernel that parses JSON records of a known schema straight to flat columns.

It takes scalars and nested objects, with no arrays or escapes. `json_kernels` has the padding contract.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.sources.cells import PaddedRecords
from tidemill.sources.column_buffers import (
    NULL,
    TILE_ROWS,
    ColumnBuffers,
    build_columns,
    store_integers,
    store_texts,
    store_validity,
)
from tidemill.sources.json_kernels import (
    MAX_EXACT_DIGITS,
    NULL_WORD,
    check_padding,
    is_canonical_number,
    is_shortest_decimal,
    skip_integer,
    skip_literal,
    skip_number,
    skip_unescaped,
)
from tidemill_models.intrinsics import FAILED, VECTOR_BYTES, get_address, load_int64, load_uint8, load_uint32
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import I64, U8, Bools

_MAX_FIELDS = 256
"""A key that is out of schema order is found by linear search."""
_NULL, _STRING, _INTEGER, _FLOAT, _BOOLEAN, _OBJECT = range(6)
_ARROW_TYPES = [pa.null(), pa.string(), pa.int64(), pa.float64(), pa.bool_()]
_SPACE, _QUOTE, _COMMA, _ZERO, _OPEN_BRACE, _CLOSE_BRACE = b' ",0{}'
_UNSET = _NO_PARENT = -1
_KEY_START, _KEY_LENGTH, _NEXT_SIBLING, _PARENT = range(4)


class FlatSchema(NamedTuple):
    """The fields at every depth, each object before its members."""

    names: list[str]
    """Dotted names."""
    types: list[int]
    keys: U8
    """The quoted keys with their colons, and 8 bytes of padding."""
    links: I64
    """Shape (fields, 4). The next sibling of an object's last member is its first."""


def compile_flat_schema(schema: pa.Schema) -> FlatSchema | None:
    """Return None unless `schema` has few fields, of the supported types, whose names need no escapes."""
    names, types, keys, links = list[str](), list[int](), bytearray(), list[list[int]]()

    def add_fields(fields: pa.Schema | pa.StructType, parent: int, prefix: str) -> bool:
        first, previous = len(links), [0] * 4
        for field in fields:
            is_object, is_plain = (
                pa.types.is_struct(field.type),
                field.name.isprintable() and not {'"', "\\"} & set(field.name),
            )
            if len(links) == _MAX_FIELDS or not is_plain or not (is_object or field.type in _ARROW_TYPES):
                return False
            key, previous[_NEXT_SIBLING] = f'"{field.name}":'.encode(), len(links)
            links.append(previous := [len(keys), len(key), first, parent])
            keys.extend(key)
            names.append(prefix + field.name)
            types.append(_OBJECT if is_object else _ARROW_TYPES.index(field.type))
            if is_object and not add_fields(field.type, len(links) - 1, f"{names[-1]}."):
                return False
        return len(links) > first

    if not add_fields(schema, _NO_PARENT, ""):
        return None
    return FlatSchema(names, types, np.frombuffer(bytes(keys) + bytes(8), np.uint8), np.array(links))


@inline_kernel
def _skip_spaces(address: int) -> int:
    while load_uint8(address) == _SPACE:
        address += 1
    return address


@inline_kernel
def _has_prefix(address: int, prefix: int, length: int) -> bool:
    while length > 8:
        if load_int64(address) != load_int64(prefix):
            return False
        address, prefix, length = address + 8, prefix + 8, length - 8
    return bool((load_int64(address) ^ load_int64(prefix)) << (64 - 8 * length) == 0)


@inline_kernel
def _scan_value(address: int, column_type: int) -> tuple[int, int, int]:
    """Return the start and end of a value's text (0 for null), and the next address or `FAILED`."""
    if load_uint32(address) == NULL_WORD:
        return 0, 0, address + 4
    if column_type == _STRING and load_uint8(address) == _QUOTE:
        end = skip_unescaped(address + 1)
        return address + 1, end, end + 1 if load_uint8(end) == _QUOTE else FAILED
    end = FAILED
    if column_type == _INTEGER:
        end = skip_integer(address, VECTOR_BYTES)
    elif column_type == _FLOAT:
        end = skip_number(address, MAX_EXACT_DIGITS, 2)  # Arrow checks longer exponents for overflow.
    elif column_type == _BOOLEAN:
        end = skip_literal(address)
    return address, end, end


@noinline_kernel
def _scan_as_string(address: int) -> tuple[int, int, int]:
    """Like `_scan_value`, for any scalar. A number must be in canonical form, apart from a final `.0`."""
    if load_uint8(address) == _QUOTE:
        return _scan_value(address, _STRING)
    end = skip_number(address, VECTOR_BYTES, 0)
    if end == FAILED:
        return _scan_value(address, _BOOLEAN)
    integer_end = skip_integer(address, VECTOR_BYTES)
    if end > integer_end and load_uint8(end - 1) == _ZERO:
        return address, integer_end, end if end == integer_end + 2 else FAILED
    is_canonical = end == integer_end or (
        is_canonical_number(address, end) and is_shortest_decimal(address, end)
    )
    return address, end, end if is_canonical else FAILED


@inline_kernel
def _scan_flat_record(base: int, address: int, end: int, keys: int, links: I64, types: I64, row: I64) -> bool:
    """Fill `row` with cells, scanning from after the opening brace to the closing brace at `end`."""
    field = np.uint64(0)  # An unsigned index skips the negative-index check.
    while True:
        address, expected = _skip_spaces(address), field
        while not _has_prefix(address, keys + links[field, _KEY_START], links[field, _KEY_LENGTH]):
            field = np.uint64(links[field, _NEXT_SIBLING])
            if field == expected:
                return False
        if row[field] != _UNSET:
            return False
        value_address = _skip_spaces(address + links[field, _KEY_LENGTH])
        start, stop, address = _scan_value(value_address, types[field])
        if address == FAILED:
            if types[field] == _OBJECT and load_uint8(value_address) == _OPEN_BRACE:
                row[field], address, field = NULL, value_address + 1, field + np.uint64(1)
                continue
            start, stop, address = _scan_as_string(value_address)
            if address == FAILED or types[field] in (_NULL, _OBJECT):
                return False
            types[field] = _STRING
        row[field] = (start - base) << 32 | stop - start if start else NULL
        address = _skip_spaces(address)
        while address >= end or load_uint8(address) != _COMMA:
            parent = links[field, _PARENT]
            if parent == _NO_PARENT or address >= end or load_uint8(address) != _CLOSE_BRACE:
                return bool(address == end and parent == _NO_PARENT)
            address, field = _skip_spaces(address + 1), np.uint64(parent)
        address, field = address + 1, np.uint64(links[field, _NEXT_SIBLING])


@inline_kernel
def _store_tile(buffers: ColumnBuffers, base: int, tile: I64, end_row: int, count: int, words: I64) -> None:
    store_texts(buffers, base, tile, end_row - count, count)
    store_integers(buffers, base, tile, end_row - count, count)
    store_validity(buffers, tile, end_row - count, count, words)


@kernel
def _scan_flat_records(
    records: PaddedRecords,
    keys: U8,
    links: I64,
    types: I64,
    parsed: Bools,
    stride: int,
    buffers: ColumnBuffers,
) -> int:
    """A `Parser` of the records that it marks in `parsed`. It widens `types` where values need strings."""
    (buffer, starts, ends), row_count = records, 0
    base, tile, words = (
        get_address(buffer, 0),
        np.empty((TILE_ROWS, len(types)), np.int64),
        np.empty(len(types), np.int64),
    )
    for record in range(0, len(starts), stride):
        row = tile[row_count % TILE_ROWS]
        for field in range(len(types)):
            row[field] = _UNSET
        first, last = base + starts[record] + 1, base + ends[record] - 1
        parsed[record] = _scan_flat_record(base, first, last, get_address(keys, 0), links, types, row)
        for field in range(len(types)):
            row[field] = max(row[field], NULL)
        row_count += parsed[record]
        if parsed[record] and row_count % TILE_ROWS == 0:
            _store_tile(buffers, base, tile, row_count, TILE_ROWS, words)
    _store_tile(buffers, base, tile, row_count, row_count % TILE_ROWS, words)
    return row_count


def parse_flat(buffer: U8, starts: I64, ends: I64, schema: FlatSchema) -> tuple[pa.RecordBatch, Bools]:
    """Parse the records that have only fields of `schema` and no escapes. Return them and their mask.

    Record i is `buffer[starts[i]:ends[i]]`, enclosed in braces, and `buffer` meets the padding contract. The
    table equals Arrow's once flattened, but a column of mixed types or of overlong integers becomes strings.
    """
    check_padding(buffer, starts, ends)
    types = np.array(schema.types)
    parsed, previous_types = np.empty(len(starts), np.bool_), None
    parse = partial(
        _scan_flat_records, PaddedRecords(buffer, starts, ends), schema.keys, schema.links, types, parsed
    )
    while not np.array_equal(types, previous_types):  # type: ignore[arg-type]
        # If the kernel widens a column to strings, its earlier numbers must be scanned as strings too.
        previous_types = types.copy()
        columns = build_columns(parse, len(starts), len(starts), types == _INTEGER, has_nulls=True)
    fields = np.flatnonzero(types != _OBJECT).tolist()
    columns = [_cast_column(columns[field], types[field]) for field in fields]
    return pa.record_batch(columns, [schema.names[field] for field in fields]), parsed


def _cast_column(column: pa.Array, column_type: int) -> pa.Array:
    if column.type == _ARROW_TYPES[column_type]:
        return column
    if column_type == _NULL:
        return pa.nulls(len(column))
    try:
        return column.cast(_ARROW_TYPES[column_type])
    except pa.ArrowInvalid:  # An integer overflows int64.
        return column
