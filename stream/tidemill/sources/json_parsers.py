"""The general JSON parsers: Arrow for many records at once, and a Python fallback for a single record."""

import json
import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from tidemill.sources.ranges import RecordRanges
from tidemill.sources.table_shape import MAX_DEPTH, CellLimit, is_too_deep
from tidemill_models.features.tables import (
    KEY_FIELDS,
    LIST_SUFFIX,
    LIST_TYPE,
    VALUE_FIELD,
    TooManyKeysError,
    build_table,
    decode_bytes,
    flatten_table,
    format_float,
    is_union_field,
)

_MIN_PRUNING_RECORDS, _MAX_UNUSED_FIELDS = 1000, 256
_PARALLEL_BLOCK_BYTES = 2**19
_MAX_EXACT_INTEGER = 2**53
_LONG_INTEGER = re.compile(rb"[\[:,\s-]\d{16}")
_LARGE_FLOAT = re.compile(rb"[\[:,\s-](?:\d{16,}[.eE]|[\d.]+[eE]\+?\d+\s*[,\]}])")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
# Integers of any length stay as text. NaN and Infinity, which Python writes, are missing values.
_DECODER = json.JSONDecoder(parse_int=str, parse_constant=lambda _: None)

Row = dict[str, Any]
"""Maps dotted names to None, a float, a string or a list of strings."""


class DecodeError(Exception):
    """A record must be rejected. The message is the reason, and quotes no value."""


def read_json(text: bytes | memoryview, schema: pa.Schema | None, infer: bool, parallel: bool) -> pa.Table:
    """Parse concatenated objects. A field outside `schema` is an error unless `infer`.

    With `parallel`, `text` is split at line ends, so a multi-line object may fail.
    """
    block_size = _PARALLEL_BLOCK_BYTES if parallel and pa.cpu_count() > 1 else len(text) + 1
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=len(text) > block_size, block_size=block_size),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if infer else "error"),
    ).combine_chunks()


class ArrowParser:
    """Parses records that each begin with `{` and end with `}`, and caches their schema.

    In JSON, `{` cannot follow `}` inside a value, so no object spans two such records. Each therefore holds
    at least one object, and equal counts prove that rows correspond to records.
    """

    def __init__(self, max_fields: int, max_cells: int) -> None:
        self._max_fields, self._max_cells = max_fields, max_cells
        self.schema: pa.Schema | None = None
        self._column_count = 0

    def parse_with_schema(self, records: RecordRanges) -> pa.RecordBatch | None:
        """Return the flattened `records`, or None unless all match the cached schema."""
        if self.schema is None or self._is_schema_too_wide(records):
            return None
        return self._parse_records(records, self.schema, infer=False)

    def parse_with_inference(self, records: RecordRanges) -> pa.RecordBatch | None:
        """Return the flattened `records`, or None if Arrow fails. Pass few, since every field may be new."""
        if self._is_schema_too_wide(records):
            self.schema = None
        table = None if self.schema is None else self._parse_records(records, self.schema, infer=True)
        return self._parse_records(records, None, infer=True) if table is None else table

    def drop_outdated_fields(self, tables: Sequence[pa.RecordBatch]) -> None:
        """Forget the fields that have no value in the flattened `tables`, if they are many.

        Each cached field costs time in every record. One of the null type stays, since records do name it.
        """
        row_count, width = sum(map(len, tables)), tables[0].num_columns
        null_counts = np.sum([[column.null_count for column in table.columns] for table in tables], axis=0)
        unused_names = set(compress(tables[0].schema.names, null_counts == row_count))
        if row_count and len(unused_names) > max(_MAX_UNUSED_FIELDS, width // 2):
            self.schema = None
        elif self.schema is not None and row_count >= _MIN_PRUNING_RECORDS:
            fields = [
                field for field in self.schema if field.name not in unused_names or field.type == pa.null()
            ]
            if (count := len(self.schema) - len(fields)) > width // 4:
                self.schema, self._column_count = pa.schema(fields), self._column_count - count

    def _is_schema_too_wide(self, records: RecordRanges) -> bool:
        return CellLimit(self._max_cells, records.byte_count).is_exceeded(len(records), self._column_count)

    def _parse_records(
        self, records: RecordRanges, schema: pa.Schema | None, infer: bool
    ) -> pa.RecordBatch | None:
        text, parallel = records.join_records(), not infer and b"\n" not in records.get_record(0)
        try:
            table = read_json(text, schema, infer, parallel)
            if table.num_rows != len(records) or (infer and is_too_deep(table.schema)):
                return None
            # The decimal type is never cached, because it would also accept strings such as "007".
            schema = _replace_lossy_types(table, pa.float64()) if infer else table.schema
            exact_schema = _replace_lossy_types(table, pa.decimal128(38))
            if exact_schema != schema and not _LONG_INTEGER.search(text):
                exact_schema = schema
            if exact_schema != schema and _LARGE_FLOAT.search(text):
                return None  # As a decimal, 4.4e16 would be formatted differently.
            if exact_schema != table.schema:
                table = read_json(text, exact_schema, False, parallel)
            flat_table = flatten_table(table.to_batches()[0])
        except (pa.ArrowException, UnicodeError, TooManyKeysError):
            return None
        names = flat_table.schema.names
        if len(names) > self._max_fields or len(set(names)) < len(names):
            self.schema = None
            return None
        self.schema, self._column_count = schema, len(names)
        self.drop_outdated_fields([flat_table])
        return flat_table


def _replace_lossy_types(table: pa.Table, large_number_type: pa.DataType) -> pa.Schema:
    """Return the schema of `table` with two types replaced, since Arrow's inference changes their values.

    Timestamps become strings. Floats so large that they may be rounded integers become `large_number_type`.
    """

    def replace_type(column: pa.Array) -> pa.DataType:
        arrow_type = column.type
        if pa.types.is_struct(arrow_type):
            return pa.struct({field.name: replace_type(column.field(field.name)) for field in arrow_type})
        if pa.types.is_list(arrow_type):
            return pa.list_(replace_type(column.values))
        if pa.types.is_float64(arrow_type) and len(column):
            # Arrow's builders leave zero under a null.
            values = np.frombuffer(column.buffers()[1], np.float64, len(column), 8 * column.offset)
            return large_number_type if np.abs(values).max() >= _MAX_EXACT_INTEGER else arrow_type
        return pa.string() if pa.types.is_timestamp(arrow_type) else arrow_type

    return pa.schema(zip(table.schema.names, map(replace_type, table.to_batches()[0].columns), strict=True))


def parse_record(text: str, max_fields: int) -> Row:
    """Return the leaves of the object in `text`, named as `flatten` names columns. Raises `DecodeError`."""
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise DecodeError("the value is empty")
    try:
        record = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = "more follows the first value" if error.msg == "Extra data" else error.msg.removesuffix(" at")
        raise DecodeError(f"not valid JSON: {cause} at character {error.pos + 1}") from None
    except RecursionError:
        raise DecodeError(_TOO_DEEP) from None
    if not isinstance(record, dict):
        raise DecodeError("not a JSON object")
    row: Row = {}
    for name, value in record.items():
        _flatten_value(row, name, value, 2, in_list=False)
    if len(row) > max_fields:
        raise DecodeError(f"has more fields than input.max_fields ({max_fields:,})")
    if "\\u" in text and _LONE_SURROGATE.search(json.dumps(row, ensure_ascii=False)):
        raise DecodeError("not valid JSON: an escape gives half of a character")
    return row


def serialize_avro(record: Any) -> bytes:
    """Return a `record` from fastavro as JSON."""
    return orjson.dumps(record, lambda value: decode_bytes(value) if isinstance(value, bytes) else str(value))


def tabulate_rows(rows: Sequence[Row], limit: CellLimit) -> pa.RecordBatch:
    """Return `rows` as a table. Raises `BatchTooWideError` if it would exceed `limit`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    limit.check_shape(len(rows), len(names))
    return build_table(names, [_build_column([row.get(name) for row in rows]) for name in names], len(rows))


def _flatten_value(row: Row, name: str, value: Any, depth: int, in_list: bool) -> None:
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        raise DecodeError(_TOO_DEEP)
    if isinstance(value, dict):
        for key, item in value.items():
            _flatten_value(row, f"{name}.{key}", item, depth + 1, in_list)
    elif isinstance(value, list):
        if not value:
            _ensure_list(row, name)
        for item in value:
            if in_list or not (isinstance(item, dict) and _flatten_entry(row, name, item, depth + 1)):
                _flatten_value(row, name, item, depth + 1, in_list=True)
    elif not in_list:
        row[name] = _format_scalar(value) if isinstance(value, bool) else value
    elif value is not None:
        _ensure_list(row, name).append(_format_scalar(value))


def _flatten_entry(row: Row, name: str, item: dict[str, Any], depth: int) -> bool:
    """If the list `item` has only a key and a value, add it to `row` as `flatten_table` would."""
    fields = {field.casefold(): value for field, value in item.items()}
    if (value := fields.pop(VALUE_FIELD, None)) is None:
        return False
    others = [(field, key) for field, key in fields.items() if key is not None]
    if len(others) != 1 or others[0][0] not in KEY_FIELDS or isinstance(others[0][1], dict | list):
        return False
    name = f"{name}.{_format_scalar(others[0][1])}"
    for field, member in value.items() if isinstance(value, dict) else [("", value)]:
        is_scalar = not field or (is_union_field(f".{field}") and not isinstance(member, dict | list))
        if member is not None:
            _flatten_value(row, name if is_scalar else f"{name}.{field}", member, depth + 1, in_list=False)
    return True


def _ensure_list(row: Row, name: str) -> list[str]:
    name = name.removesuffix(LIST_SUFFIX) + LIST_SUFFIX
    if not isinstance(items := row.get(name), list):
        items = row[name] = []
    return items


def _format_scalar(value: bool | float | str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return format_float(value) if isinstance(value, float) else value


def _build_column(cells: list[Any]) -> pa.Array:
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types == {float}:
        return pa.array(cells, pa.float64())
    if list in cell_types:
        lists = [cell if cell is None or isinstance(cell, list) else [_format_scalar(cell)] for cell in cells]
        return pa.array(lists, LIST_TYPE)
    return pa.array(
        [_format_scalar(cell) if isinstance(cell, float) else cell for cell in cells], pa.string()
    )
