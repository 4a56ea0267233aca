"""Spark ML vectors: objects with a `type`, `values` and, if the type is 0, `indices`."""

import numpy as np
import pyarrow as pa

from tidemill_models.features.parsing import read_column
from tidemill_models.features.tables import LIST_TYPE, build_table
from tidemill_models.features.tokenization import format_indices
from tidemill_models.types import I64

_SPARSE, _DENSE = 0, 1
_FIELDS = _TYPE, _SIZE, _INDICES, _VALUES = ".type", ".size", ".indices[]", ".values[]"


def fold_vectors(table: pa.RecordBatch) -> pa.RecordBatch:
    """Replace each vector in the canonical `table` by a map from its 0-based indices to its values."""
    names = table.schema.names
    stems = [name.removesuffix(_VALUES) for name in names if name.endswith(_VALUES)]
    if not (stems := [stem for stem in stems if stem + _TYPE in names]):
        return table
    columns = dict(zip(names, table, strict=True))
    for stem in stems:
        values, indices = (
            columns.get(stem + key, pa.nulls(len(table), LIST_TYPE)) for key in (_VALUES, _INDICES)
        )
        types, lengths = read_column(columns[stem + _TYPE])[0], _get_lengths(values)
        is_sparse = (types == _SPARSE) & (_get_lengths(indices) == lengths)
        mask = (is_sparse | (types == _DENSE)) & np.asarray(values.is_valid())
        if stem in columns or not mask.any():
            continue
        offsets = np.append(0, np.cumsum(lengths * mask))
        item_rows = np.repeat(np.arange(len(table)), lengths * mask)
        keys = np.arange(offsets[-1]) - offsets[item_rows]
        sparse_keys = read_column(indices.filter(is_sparse & mask).flatten())[0]
        keys[is_sparse[item_rows]] = np.clip(np.nan_to_num(sparse_keys), 0, 2**31)
        numbers = read_column(values.filter(mask).flatten())[0]
        for name in columns.keys() & {stem + field for field in _FIELDS}:
            columns[name] = columns[name].take(pa.array(np.arange(len(table)), mask=mask))
            if mask.all():
                del columns[name]
        columns[stem] = pa.MapArray.from_arrays(
            offsets.astype(np.int32), format_indices(keys), pa.array(numbers), mask=pa.array(~mask)
        )
    return build_table(list(columns), list(columns.values()), len(table))


def _get_lengths(lists: pa.Array) -> I64:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)
