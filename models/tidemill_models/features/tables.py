"""Canonical tables: Arrow record batches restricted to the column types that the encoder reads."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

LIST_SUFFIX = "[]"
LIST_TYPE = pa.list_(pa.string())
SPARSE_TYPE = pa.map_(pa.string(), pa.float64())
DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
"""Not canonical, but the encoder reads it. `take_rows` and `coalesce_columns` decode it."""
KEY_FIELDS, VALUE_FIELD = ("key", "name"), "value"
"""A list item with only a key and a value, in any letter case, is an entry of a map."""
MIN_PLAIN_FLOAT, MAX_PLAIN_FLOAT = 1e-4, 1e10
"""Between these magnitudes, neither Arrow, Python nor `orjson` writes a float with an exponent."""
_MAX_PIVOT_CELLS = 2**24
_SCALAR_TYPES = frozenset({pa.string(), pa.int64(), pa.float64()})


class TooManyKeysError(ValueError):
    """A key/value list has too many distinct keys for one table. Fewer rows at a time may fit."""


def decode_bytes(value: bytes) -> str:
    """Return the text of a binary cell if it is UTF-8, and else its hexadecimal digits."""
    try:
        return value.decode()
    except UnicodeError:
        return value.hex()


def get_column_key(name: str) -> str:
    """Return the key that identifies column `name`: case-folded, without white space or list suffix."""
    return name.removesuffix(LIST_SUFFIX).strip().casefold()


def flatten_table(table: pa.RecordBatch, *, keep_dictionaries: bool = False) -> pa.RecordBatch:
    """Return the canonical form of `table`.

    Structs become dotted names. A list column `tags` becomes `tags[]`, a list of strings, which can coexist
    with a scalar `tags`. A list of keys and values is read as a struct. A map of numbers is kept, as sparse
    features. All else is int64, float64 or string.
    """
    kept_types = _SCALAR_TYPES | {DICTIONARY_TYPE} if keep_dictionaries else _SCALAR_TYPES
    if kept_types.issuperset(table.schema.types):
        return table
    leaves: list[tuple[str, pa.Array]] = []
    for name, column in zip(table.schema.names, table, strict=True):
        leaves += [(name, column)] if column.type in kept_types else _flatten_column(name, column)
    return build_table([name for name, _ in leaves], [column for _, column in leaves], table.num_rows)


def build_table(names: Sequence[str], columns: Sequence[pa.Array], row_count: int) -> pa.RecordBatch:
    """Return a table of `row_count` rows, even if `columns` is empty."""
    if not columns:
        return pa.RecordBatch.from_arrays([pa.nulls(row_count)], [""]).select([])
    return pa.RecordBatch.from_arrays(list(columns), list(names))


def take_rows(table: pa.RecordBatch, indices: Sequence[int] | np.ndarray) -> pa.RecordBatch:
    """Return the rows at `indices`, even if `table` has no columns."""
    return (
        decode_dictionaries(table.take(indices)) if table.num_columns else build_table([], [], len(indices))
    )


def decode_dictionaries(table: pa.RecordBatch) -> pa.RecordBatch:
    """Return `table` with its columns of `DICTIONARY_TYPE` as strings."""
    if DICTIONARY_TYPE not in table.schema.types:
        return table
    return pa.RecordBatch.from_arrays(list(map(_decode_dictionary, table.columns)), table.schema.names)


def _decode_dictionary(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def slice_rows(table: pa.RecordBatch, start: int, stop: int) -> pa.RecordBatch:
    """Return rows `start` to `stop`, skipping the per-column cost of a slice if that is all of `table`."""
    return table if stop - start == table.num_rows else table.slice(start, stop - start)


def concatenate_tables(tables: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate the rows of canonical `tables`. A column whose type differs among them becomes string."""
    if len(tables) == 1:
        return tables[0]
    if tables[0].num_columns and all(table.schema == tables[0].schema for table in tables):
        return pa.concat_batches(tables)
    by_name = [dict(zip(table.schema.names, table, strict=True)) for table in tables]
    names = list(dict.fromkeys(name for columns in by_name for name in columns))
    concatenated = []
    for name in names:
        types = {columns[name].type for columns in by_name if name in columns}
        common_type = types.pop() if len(types) == 1 else pa.string()
        chunks = [
            columns[name] if name in columns else pa.nulls(table.num_rows, common_type)
            for table, columns in zip(tables, by_name, strict=True)
        ]
        chunks = [chunk if chunk.type == common_type else cast_to_string(chunk) for chunk in chunks]
        concatenated.append(pa.concat_arrays(chunks))
    return build_table(names, concatenated, sum(table.num_rows for table in tables))


def cast_to_string(column: pa.Array) -> pa.Array:
    """Return `column` as strings, with both 7 and 7.0 formatted as `7`."""
    if column.type == pa.string():
        return column
    if pa.types.is_nested(column.type):
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    if not pa.types.is_floating(column.type):
        return column.cast(pa.string())
    import pyarrow.compute as pc

    # Arrow would format large integral floats with an exponent.
    integers = column.cast(pa.int64(), safe=False)
    is_integer = pc.equal(integers.cast(column.type, safe=False), column)
    if not is_integer.true_count:
        return column.cast(pa.string())
    return pc.if_else(is_integer, integers.cast(pa.string()), column.cast(pa.string()))


def format_float(number: float) -> str:
    """Return the text that `cast_to_string` gives `number`, which is its identity as a category."""
    if number.is_integer() and -(2**63) <= number < 2**63:
        return str(int(number))
    if MIN_PLAIN_FLOAT <= abs(number) < MAX_PLAIN_FLOAT:
        return repr(number)
    return str(pa.scalar(number).cast(pa.string()))


def coalesce_columns(columns: Sequence[pa.Array]) -> pa.Array:
    """Return each row's first non-null value among `columns`."""
    columns = list(map(_decode_dictionary, columns))
    if len({column.type for column in columns}) > 1:
        columns = [cast_to_string(column) for column in columns]
    return functools.reduce(pa.Array.fill_null, columns)


def _flatten_column(name: str, column: pa.Array, in_list: bool = False) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(column.type, pa.BaseExtensionType):
        yield from _flatten_column(name, column.storage, in_list)
    elif pa.types.is_dictionary(column.type):
        for leaf_name, values in _flatten_column(name, column.dictionary, in_list):
            yield leaf_name, values.take(column.indices)
    elif pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", child, in_list)
    elif pa.types.is_map(column.type):
        yield _flatten_map(name, column)
    elif pa.types.is_nested(column.type):
        yield from _flatten_list(name.removesuffix(LIST_SUFFIX), column, in_list)
    else:
        yield name, _cast_scalars(column)


def _flatten_list(name: str, column: pa.Array, in_list: bool) -> Iterator[tuple[str, pa.Array]]:
    if column.type == LIST_TYPE:
        yield name + LIST_SUFFIX, column
        return
    items, offsets = column.flatten(), np.append(0, np.cumsum(column.value_lengths().fill_null(0).to_numpy()))
    if not in_list and (entries := _find_entries(items)):
        mask, keys, values = entries
        rows = np.repeat(np.arange(len(column)), np.diff(offsets))[mask]
        yield from _pivot_entries(
            name, len(column), rows, keys.take(np.flatnonzero(mask)), values.filter(mask)
        )
        items, offsets = items.filter(~mask), np.append(0, np.cumsum(~mask))[offsets]
        if not len(items):
            return
    for leaf_name, leaves in _flatten_column(name, items, in_list=True):
        bounds = offsets
        if pa.types.is_list(leaves.type):
            bounds, leaves = leaves.offsets.to_numpy()[offsets], leaves.values
        lists = pa.ListArray.from_arrays(
            bounds.astype(np.int32), cast_to_string(leaves), mask=column.is_null()
        )
        yield leaf_name.removesuffix(LIST_SUFFIX) + LIST_SUFFIX, lists


def _find_entries(items: pa.Array) -> tuple[np.ndarray, pa.Array, pa.Array] | None:
    """Return a mask of the `items` that have only a key and a value, and their keys and values."""
    if not pa.types.is_struct(items.type):
        return None
    fields = {field.name.casefold(): child for field, child in zip(items.type, items.flatten(), strict=True)}
    key_columns = [fields[name] for name in KEY_FIELDS if name in fields and not fields[name].type.num_fields]
    if not key_columns or VALUE_FIELD not in fields:
        return None
    keys, values = coalesce_columns(list(map(cast_to_string, key_columns))), fields[VALUE_FIELD]
    value_counts = sum(np.asarray(child.is_valid(), np.int64) for child in fields.values())
    return np.asarray(keys.is_valid()) & np.asarray(values.is_valid()) & (value_counts == 2), keys, values


def _pivot_entries(
    name: str, row_count: int, rows: np.ndarray, keys: pa.Array, values: pa.Array
) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column for each key. A value such as `{"string_value": "a", "int_value": null}` is a union."""
    encoded, leaves = keys.dictionary_encode(), list(_flatten_column("", values))
    if row_count * len(encoded.dictionary) > _MAX_PIVOT_CELLS and row_count > 1:
        raise TooManyKeysError(f"A list has {len(encoded.dictionary):,} distinct keys in {row_count:,} rows.")
    if union := [leaf for suffix, leaf in leaves if is_union_field(suffix)]:
        leaves = [("", coalesce_columns(union)), *(leaf for leaf in leaves if not is_union_field(leaf[0]))]
    indices = np.full((len(encoded.dictionary), row_count), -1, np.int32)
    indices[encoded.indices.to_numpy(), rows] = np.arange(len(rows))
    for key, key_indices in zip(encoded.dictionary.to_pylist(), indices, strict=True):
        for suffix, leaf in leaves:
            if (column := leaf.take(pa.array(key_indices, mask=key_indices < 0))).null_count < row_count:
                yield f"{name}.{key}{suffix}", column


def is_union_field(suffix: str) -> bool:
    """Whether `suffix`, a dot and a field name, is a member of a value such as `.string_value`."""
    return suffix.count(".") == 1 and suffix.casefold().endswith(VALUE_FIELD)


def _flatten_map(name: str, column: pa.Array) -> tuple[str, pa.Array]:
    if pa.types.is_integer(column.type.item_type) or pa.types.is_floating(column.type.item_type):
        return name, column.cast(SPARSE_TYPE, safe=False)
    pairs = [None if row is None else [f"{key}={item}" for key, item in row] for row in column.to_pylist()]
    return name + LIST_SUFFIX, pa.array(pairs, LIST_TYPE)


def _cast_scalars(column: pa.Array) -> pa.Array:
    data_type = column.type
    if data_type in _SCALAR_TYPES:
        return column
    if pa.types.is_floating(data_type):
        return column.cast(pa.float64())
    if pa.types.is_integer(data_type) and data_type != pa.uint64():
        return column.cast(pa.int64())
    if pa.types.is_duration(data_type):
        return column.cast(pa.duration("ms"), safe=False).cast(pa.int64())
    if pa.types.is_timestamp(data_type):
        column = column.cast(pa.timestamp(data_type.unit))
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array(
            [None if value is None else decode_bytes(value) for value in column.to_pylist()], pa.string()
        )
