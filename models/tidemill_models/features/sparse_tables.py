"""Concatenation of tables with different columns, in memory proportional to their non-null cells.

A table allocates every cell, so one row with 7,000 fields would make all other rows as wide.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features.tables import LIST_TYPE, build_table, coalesce_columns, concatenate_tables
from tidemill_models.types import I64

SMALL_TABLE_CELLS = 1 << 19
"""A table of up to this many cells may have any fraction of nulls."""

_MAX_CELLS_PER_VALUE = 16
_MAX_SMALL_UNPACKED_CELLS = 1 << 22
_PACKED_NAME = "\x00packed"
"""The column that holds a JSON object of each row's packed values. No canonical column is binary."""
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), list: LIST_TYPE}


def count_row_values(table: pa.RecordBatch) -> I64:
    """Return the number of non-null cells in each row of `table`, including packed values."""
    table, packed = _split_packed_column(table)
    counts = np.full(table.num_rows, table.num_columns)
    for column in table.columns:
        if column.null_count:
            bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
            counts += bits[column.offset : column.offset + len(column)]
            counts -= 1
    for row, values in _iter_packed_rows(packed):
        counts[row] += len(values)
    return counts


def concatenate_similar_tables(tables: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Concatenate consecutive `tables`, starting a new result wherever it would be mostly null."""
    if all(table.schema == tables[0].schema for table in tables[1:]):
        return [concatenate_tables(tables)]
    groups: list[list[pa.RecordBatch]] = [[]]
    names, row_count, cell_count = set[str](), 0, 0
    for table in tables:
        names.update(table.schema.names)
        row_count, cell_count = row_count + len(table), cell_count + len(table) * table.num_columns
        if row_count * len(names) > max(SMALL_TABLE_CELLS, 2 * cell_count):
            groups.append([])
            names, row_count, cell_count = set(table.schema.names), len(table), len(table) * table.num_columns
        groups[-1].append(table)
    return list(map(concatenate_tables, groups))


def concatenate_and_pack(tables: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate `tables`. If the result would be mostly null, its rare columns are packed into one.

    The result supports row selection and this function. `unpack_columns` makes it canonical again.
    """
    counts: Counter[str] = Counter()
    rare_names = set()
    for table in tables:
        for name, column in zip(table.schema.names, table.columns, strict=True):
            counts[name] += len(column) - column.null_count
            if name == _PACKED_NAME and column.type != pa.binary():
                rare_names.add(name)
    row_count = sum(map(len, tables))
    if row_count * len(counts) > max(SMALL_TABLE_CELLS, _MAX_CELLS_PER_VALUE * counts.total()):
        rare_names |= {name for name, count in counts.items() if count * _MAX_CELLS_PER_VALUE < row_count}
    return concatenate_tables(
        [_pack_columns(table, rare_names) for table in tables] if rare_names else tables
    )


def unpack_columns(table: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.Array | None]:
    """Return the canonical form of a result of `concatenate_and_pack`.

    If that would be large and mostly null, it lacks the rarest columns. The second result then has their
    values, as a JSON object for each row.
    """
    table, packed = _split_packed_column(table)
    if packed is None:
        return table, None
    columns, row_count = dict(zip(table.schema.names, table.columns, strict=True)), table.num_rows
    cells: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for row, values in _iter_packed_rows(packed):
        for name, value in values.items():
            cells[name][row] = value
    counts = Counter({name: row_count - column.null_count for name, column in columns.items()})
    counts.update({name: len(values) for name, values in cells.items()})
    max_width = max(_MAX_SMALL_UNPACKED_CELLS, _MAX_CELLS_PER_VALUE * counts.total()) // max(row_count, 1)
    cutoff = sorted(counts.values(), reverse=True)[max_width] if len(counts) > max_width else 0
    for name in sorted(name for name in cells if counts[name] > cutoff):
        arrays = _build_typed_arrays(cells.pop(name), row_count)
        columns[name] = coalesce_columns([columns[name], *arrays] if name in columns else arrays)
    table = build_table(list(columns), list(columns.values()), row_count)
    if not cutoff:
        return table, None
    remainder: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for name, column_cells in cells.items():
        for row, value in column_cells.items():
            remainder[row][name] = value
    table = _move_values(table, {name for name in columns if counts[name] <= cutoff}, remainder)
    return table, _serialize_rows(remainder, row_count).cast(pa.string())


def _split_packed_column(table: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.Array | None]:
    index = table.schema.get_field_index(_PACKED_NAME)
    if index < 0 or table.schema.field(index).type != pa.binary():
        return table, None
    return table.select([other for other in range(table.num_columns) if other != index]), table.column(index)


def _iter_values(column: pa.Array) -> Iterator[tuple[int, Any]]:
    """Yield the row index and the value of each non-null cell."""
    if not column.null_count:
        yield from enumerate(column.to_pylist())
    elif column.null_count < len(column):
        rows = np.flatnonzero(np.asarray(column.is_valid()))
        yield from zip(rows.tolist(), column.take(rows).to_pylist(), strict=True)


def _iter_packed_rows(packed: pa.Array | None) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((row, json.loads(text)) for row, text in (() if packed is None else _iter_values(packed)))


def _move_values(table: pa.RecordBatch, names: set[str], rows: dict[int, dict[str, Any]]) -> pa.RecordBatch:
    """Add the values of the columns `names` to `rows`, and return the other columns. Map columns stay."""
    retained_indices = []
    for index, field in enumerate(table.schema):
        if field.name in names and not pa.types.is_map(field.type):
            for row, value in _iter_values(table.column(index)):
                rows.setdefault(row, {})[field.name] = value
        else:
            retained_indices.append(index)
    return table.select(retained_indices)


def _serialize_rows(rows: dict[int, dict[str, Any]], row_count: int) -> pa.Array:
    texts = [json.dumps(rows[row], sort_keys=True) if row in rows else None for row in range(row_count)]
    return pa.array(texts, pa.binary())


def _pack_columns(table: pa.RecordBatch, names: set[str]) -> pa.RecordBatch:
    dense, packed = _split_packed_column(table)
    if names.isdisjoint(dense.schema.names):
        return table
    rows = dict(_iter_packed_rows(packed))
    dense = _move_values(dense, names, rows)
    columns = [*dense.columns, _serialize_rows(rows, table.num_rows)]
    return build_table([*dense.schema.names, _PACKED_NAME], columns, table.num_rows)


def _build_typed_arrays(cells: dict[int, Any], row_count: int) -> list[pa.Array]:
    """Return one column for each type of value in `cells`, which is keyed by row index."""
    arrays = []
    for value_type, arrow_type in _ARROW_TYPES.items():
        if typed := {row: value for row, value in cells.items() if type(value) is value_type}:
            indices = np.full(row_count, len(typed))
            indices[list(typed)] = np.arange(len(typed))
            arrays.append(pa.array([*typed.values(), None], arrow_type).take(indices))
    return arrays
