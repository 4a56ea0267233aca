"""Column name deduplication, and the size limits that all input formats share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.schema.columns import INDEX_NAME
from tidemill_models.features.sparse_tables import SMALL_TABLE_CELLS
from tidemill_models.features.tables import LIST_SUFFIX, build_table, coalesce_columns, get_column_key

MAX_DEPTH = 32
MAX_ORIGINAL_BYTES = 2**16
"""`Batch.original` truncates a record to this length."""

_Result = TypeVar("_Result")


class BatchTooWideError(TidemillError):
    """One table of the records would exceed the cell limit, because of record `outlier_index` if set."""

    def __init__(self, message: str, outlier_index: int | None = None) -> None:
        super().__init__(message)
        self.outlier_index = outlier_index


class CellLimit(NamedTuple):
    """A table has at most `max_cells` cells and, unless it is small, one for each byte of its records."""

    max_cells: int
    byte_count: int

    def is_exceeded(self, row_count: int, width: int) -> bool:
        limit = min(self.max_cells, max(SMALL_TABLE_CELLS, self.byte_count))
        return row_count > 1 and row_count * width > limit

    def check_shape(self, row_count: int, width: int, outlier_index: int | None = None) -> None:
        if self.is_exceeded(row_count, width):
            message = f"{row_count:,} records with {width:,} different fields do not fit in one table."
            raise BatchTooWideError(message, outlier_index)


def decode_in_slices(decode: Callable[[slice], _Result], stop: int, start: int = 0) -> Iterator[_Result]:
    """Lazily `decode` records `start` to `stop`: at once, or in slices if it raises `BatchTooWideError`."""
    try:
        result = decode(slice(start, stop))
    except BatchTooWideError as error:
        index = error.outlier_index
        splits = [(start + stop) // 2] if index is None else [start + index, start + index + 1]
    else:
        yield result
        return
    for first, last in pairwise(sorted({start, *splits, stop})):
        yield from decode_in_slices(decode, last, first)


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` trimmed. A blank third name becomes `column3`, and a second `price` `price_2`."""
    if len(names) > 1 and not names[0].strip() and names[1].strip():
        names = [INDEX_NAME, *names[1:]]
    unique_names = [name.strip() or f"column{number}" for number, name in enumerate(names, 1)]
    used_keys = set(map(get_column_key, unique_names))
    suffixes: Counter[str] = Counter()
    for index, name in enumerate(unique_names):
        key = get_column_key(name)
        suffixes[key] += 1
        if suffixes[key] > 1:
            while get_column_key(f"{name}_{suffixes[key]}") in used_keys:
                suffixes[key] += 1
            unique_names[index] = f"{name}_{suffixes[key]}"
            used_keys.add(get_column_key(unique_names[index]))
    return unique_names


def check_width(source: str, width: int, max_fields: int) -> None:
    """Raise if the input named `source` has more than `max_fields` columns."""
    if width > max_fields:
        raise TidemillError(f"{source} has {width:,} columns, and input.max_fields allows {max_fields:,}.")


def is_too_deep(fields: Iterable[pa.Field]) -> bool:
    """Return whether `fields` nest more than `MAX_DEPTH` levels, counting the record as the first."""
    for _ in range(MAX_DEPTH):
        nested_types = [field.type for field in fields if pa.types.is_nested(field.type)]
        if not nested_types:
            return False
        fields = [parent.field(index) for parent in nested_types for index in range(parent.num_fields)]
    return True


def separate_duplicate_values(table: pa.RecordBatch, is_separable: Callable[[str], bool]) -> pa.RecordBatch:
    """Where one row has values under names that differ only in case or padding, move the second to `NAME_2`.

    The names are in code point order, so `t` follows `T`. Names that fail `is_separable` are unchanged.
    """
    groups = _group_by_key(table.schema.names)
    if len(groups) == table.num_columns:
        return table
    names, columns = table.schema.names, table.columns
    for group in groups:
        if len(group) == 1 or not is_separable(names[group[0]]):
            continue
        ranks, rows = np.zeros(table.num_rows, np.int64), np.arange(table.num_rows)
        for index in group:
            column, stem = columns[index], names[index].removesuffix(LIST_SUFFIX)
            is_valid = np.asarray(column.is_valid())
            ranks += is_valid
            for rank in np.unique(ranks[is_valid & (ranks > 1)]):
                names.append(f"{stem.strip()}_{rank}{names[index].removeprefix(stem)}")
                columns.append(column.take(pa.array(rows, mask=ranks != rank)))
    return build_table(names, columns, table.num_rows)


def coalesce_duplicate_columns(table: pa.RecordBatch) -> pa.RecordBatch:
    """Merge the columns of `table` whose names differ only in case or padding, as producers' names may."""
    names = table.schema.names
    groups = _group_by_key(names)
    if len(groups) == len(names):
        return table
    columns = [coalesce_columns([table.column(index) for index in group]) for group in groups]
    return build_table([names[group[0]] for group in groups], columns, table.num_rows)


def _group_by_key(names: Sequence[str]) -> list[list[int]]:
    """Group the indices of `names` that identify one column. Each group is sorted by name."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for index, name in enumerate(names):
        groups.setdefault((get_column_key(name), name.endswith(LIST_SUFFIX)), []).append(index)
    return [sorted(group, key=names.__getitem__) if len(group) > 1 else group for group in groups.values()]
