"""Input batches of the Python API: dicts, data frames, Arrow tables, arrays and sparse matrices."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import orjson
import pyarrow as pa

from tidemill.api.errors import InvalidInput
from tidemill.api.records import MAX_RECORDS, serialize_event
from tidemill.settings.operations import InputSettings
from tidemill.sources.table_shape import deduplicate_names
from tidemill_models.features.columns import TYPE_INFERENCE_COUNT
from tidemill_models.features.tables import build_table, flatten_table, format_float, get_column_key
from tidemill_models.features.tokenization import format_indices
from tidemill_models.features.vectors import fold_vectors
from tidemill_models.types import I64

SPARSE_COLUMN = "features"
"""The name of the map column that holds a wide matrix, as for a libsvm file."""
MAX_DENSE_WIDTH = 256
"""A sparse matrix of up to this many columns is read as its dense form would be."""

_MAX_CHUNK_ROWS = 4096
_MAX_CHUNK_CELLS = 1 << 21
ARROW_NUMBER_TYPES = tuple(map(np.dtype, (np.float64, np.float32, np.int64, np.int32)))
_CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)

Chunk: TypeAlias = pa.RecordBatch | list[bytes]
"""A canonical table, or JSON records."""


@dataclass(frozen=True)
class EventBatch:
    """A batch in one of four forms: a list of dicts, an Arrow table, a 2-D array or a CSR matrix."""

    data: Any
    names: Sequence[str] | None = None
    """The column names, in order. If None, `data` is read as one sparse column."""

    @property
    def row_count(self) -> int:
        return len(self.data) if isinstance(self.data, list) else int(self.data.shape[0])

    @property
    def width(self) -> int | None:
        return None if isinstance(self.data, list) else int(self.data.shape[1])

    @property
    def is_positional(self) -> bool:
        return not isinstance(self.data, list | pa.Table)

    def has_any_column(self, known_names: Sequence[str]) -> bool:
        """Whether any column is in `known_names`. Nested names are compared up to their first dot."""
        name_lists = [SPARSE_COLUMN] if self.names is None else self.names, known_names
        left, right = ({get_column_key(name.partition(".")[0]) for name in names} for names in name_lists)
        return not left.isdisjoint(right)

    def require_any_column(self, known_names: Sequence[str]) -> None:
        """Raise if a table has none of `known_names`. Dicts are exempt, since an empty event is valid."""
        if self.width and known_names and not self.has_any_column(known_names):
            raise InvalidInput(f"X has none of the model's columns, such as {known_names[0]!r}.")

    def iter_chunks(
        self, limits: InputSettings, order: I64 | None = None, *, is_first: bool = False
    ) -> Iterator[Chunk]:
        """Return the rows in chunks, permuted by `order`. An invalid event raises before the first chunk."""
        data = self.data
        if isinstance(data, list):
            records = [serialize_event(event, limits.max_record_bytes) for event in data]
            records = records if order is None else [records[index] for index in order]
            return (records[start : start + MAX_RECORDS] for start in range(0, len(records), MAX_RECORDS))
        if order is not None and not self.is_positional:
            # Arrow's `take` does not support every type, but it supports the canonical ones.
            shuffled = pa.Table.from_batches(list(self.iter_chunks(limits))).take(order)
            return EventBatch(shuffled, shuffled.column_names).iter_chunks(limits, is_first=is_first)
        size = get_chunk_rows(len(self.names or "-"))
        # Numbers are cast to text during type inference, which is slow, so the first chunk ends with it.
        first_size = min(size, TYPE_INFERENCE_COUNT) if is_first else size
        bounds = [0, *range(first_size, self.row_count, size), self.row_count]
        return (
            self._convert_chunk(data[start:end] if order is None else data[order[start:end]], end - start)
            for start, end in pairwise(bounds)
            if end > start
        )

    def _convert_chunk(self, chunk: Any, row_count: int) -> pa.RecordBatch:
        if self.names is None:
            return _convert_sparse_matrix(chunk)
        if not self.names:
            return build_table([], [], row_count)
        if isinstance(chunk, pa.Table):
            return fold_vectors(
                flatten_table(chunk.combine_chunks().to_batches()[0].rename_columns(list(self.names)))
            )
        columns = np.ascontiguousarray((chunk.toarray() if hasattr(chunk, "indptr") else chunk).T)
        if columns.dtype not in ARROW_NUMBER_TYPES:
            return flatten_table(build_table(self.names, list(map(_convert_column, columns)), row_count))
        # Slicing one array is faster than converting each column.
        values = pa.array(
            columns.ravel().astype(np.float64 if columns.dtype.kind == "f" else np.int64, copy=False)
        )
        slices = [values.slice(index * row_count, row_count) for index in range(len(columns))]
        return pa.RecordBatch.from_arrays(slices, schema=_build_schema(tuple(self.names), values.type))


def get_chunk_rows(column_count: int) -> int:
    """Return the rows in a full chunk of a table."""
    return max(1, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_CELLS // max(column_count, 1)))


@functools.lru_cache(maxsize=8)
def _build_schema(names: tuple[str, ...], data_type: pa.DataType) -> pa.Schema:
    """Tables that share one schema object compare it without reading its fields."""
    return pa.schema([(name, data_type) for name in names])


def read_events(X: Any) -> EventBatch:
    """Detect the form of the batch `X`. An array's columns are named `0`, `1` and so on."""
    if hasattr(X, "tocsr"):
        matrix = _validate_array(X).tocsr()
        return EventBatch(matrix, _name_by_position(matrix) if matrix.shape[1] <= MAX_DENSE_WIDTH else None)
    if hasattr(X, "iloc") and X.ndim == 2:
        return _read_pandas(X)
    if hasattr(X, "__arrow_c_stream__") and len(getattr(X, "shape", "..")) == 2:
        return _read_arrow(pa.table(X))
    if isinstance(X, Mapping | str | bytes) or not (isinstance(X, Iterable) or hasattr(X, "__array__")):
        raise InvalidInput(
            f"X must be a table, an array or a list of dicts, not a {type(X).__name__}. "
            "For a single dict, use the methods that end in _one."
        )
    if not hasattr(X, "__array__"):
        X = list(X)
        if not X or any(isinstance(event, Mapping) for event in X):
            return EventBatch(X)
    try:
        array = np.asarray(X)
    except ValueError:
        raise InvalidInput("The rows of X have different lengths. Pass each as a dict.") from None
    if array.dtype.names:
        return _read_arrow(pa.table({name: array[name] for name in array.dtype.names}))
    if array.ndim == 1 and len(array) and isinstance(array[0], Mapping):
        return EventBatch(list(array))
    if isinstance(X, np.ma.MaskedArray):
        array = np.where(X.mask, np.array(None), array)
    return EventBatch(_validate_array(array), _name_by_position(array))


def _validate_array(array: Any) -> Any:
    # scikit-learn's checks match on these phrases.
    if array.ndim != 2:
        raise InvalidInput(
            f"Expected a 2-D array, but X has {array.ndim} dimensions. "
            "Reshape your data so that it has a row for each event."
        )
    if array.dtype.kind == "c":
        raise InvalidInput("Complex data not supported.")
    return array


def _name_by_position(array: Any) -> list[str]:
    return list(map(str, range(array.shape[1])))


def _read_arrow(table: pa.Table) -> EventBatch:
    return EventBatch(table, deduplicate_names(table.column_names))


def _read_pandas(frame: Any) -> EventBatch:
    if not len(frame.columns):
        return EventBatch(pa.Table.from_batches([build_table([], [], len(frame))]), [])
    columns = [_convert_column(series) for _, series in frame.items()]
    return _read_arrow(pa.table(columns, list(map(str, frame.columns))))


def _convert_column(values: Any) -> pa.Array:
    """Convert a NumPy or pandas column. Mixed types become strings, which the encoder parses one by one."""
    if hasattr(values, "sparse"):
        values = values.sparse.to_dense()
    if str(getattr(values.dtype, "categories", values).dtype).startswith(("interval", "period")):
        values = values.astype(object).map(str, na_action="ignore")
    try:
        # `from_pandas` would scan floats for NaN, which the encoder treats as missing anyway.
        return pa.array(values, from_pandas=values.dtype.kind != "f")
    except _CONVERSION_ERRORS:
        return pa.array([_format_value(value) for value in values], pa.string())


def _format_value(value: Any) -> str | None:
    json_value = orjson.loads(serialize_event({"": value}, 1 << 30))[""]
    if isinstance(json_value, list | dict):
        raise InvalidInput("A column of X mixes lists or dicts with scalars. Pass X as a list of dicts.")
    if isinstance(json_value, float) and type(value) is not int:
        return format_float(json_value)
    return None if json_value is None else str(value if type(value) is int else json_value)


def _convert_sparse_matrix(chunk: Any) -> pa.RecordBatch:
    import scipy.sparse

    matrix = scipy.sparse.csr_array(chunk, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    keys = format_indices(matrix.indices)
    column = pa.MapArray.from_arrays(matrix.indptr.astype(np.int32), keys, pa.array(matrix.data))
    return pa.RecordBatch.from_arrays([column], [SPARSE_COLUMN])
