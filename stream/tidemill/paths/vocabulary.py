"""The named features of a path fit, and the design matrix of a table in those features."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tidemill.paths.one_hot import DIGEST_PREFIX, encode_column, read_numbers
from tidemill_models.features import tables
from tidemill_models.features.columns import NOT_VECTOR, TYPE_INFERENCE_COUNT
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.names import MISSING_SUFFIX
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.rows import Kind
from tidemill_models.features.sensitive_names import get_column_seed
from tidemill_models.paths.features import CURVE, MAIN_EFFECT
from tidemill_models.paths.path import WIDE_FEATURE_COUNT
from tidemill_models.types import F64, I64, Bools, State

RARE_COUNT = 3
"""With more than `WIDE_FEATURE_COUNT` features, those that occur in at most this many rows are dropped."""

_NESTED_TYPES = {Kind.LIST: tables.LIST_TYPE, Kind.SPARSE: tables.SPARSE_TYPE}
_NO_SUFFIXES = pa.array([], pa.string())
_Identity: TypeAlias = tuple[str, Any]
"""A column's key and its nested Arrow type, or None for scalars."""


class Column(NamedTuple):
    name: str
    kind: Kind
    fill_value: float
    """The value imputed for a missing number: the mean in the first table that had the column."""
    sensitive: bool
    suffixes: pa.Array
    vector_length: int = NOT_VECTOR

    @property
    def identity(self) -> _Identity:
        return tables.get_column_key(self.name), _NESTED_TYPES.get(self.kind)


class Vocabulary:
    """Features are numbered column by column. `rare_count` is the number that were dropped as rare."""

    def __init__(self, columns: list[Column], rare_count: int = 0) -> None:
        self.columns, self.rare_count = columns, rare_count
        self.column_indices: I64 = np.repeat(
            np.arange(len(columns)), [len(column.suffixes) for column in columns]
        )
        self.suffixes = pa.concat_arrays([_NO_SUFFIXES, *(column.suffixes for column in columns)])

    def __len__(self) -> int:
        return len(self.column_indices)

    @staticmethod
    def from_table(table: pa.RecordBatch, weights: F64, options: EncoderOptions) -> tuple["Vocabulary", Any]:
        """Return the vocabulary of a canonical `table` with row `weights`, and its CSC design matrix."""
        return Vocabulary([]).build_extension(table, weights, options)

    def build_extension(
        self, table: pa.RecordBatch, weights: F64, options: EncoderOptions
    ) -> tuple["Vocabulary", Any]:
        """Like `from_table`, but known columns keep their index, kind, fill value and order of features."""
        arrays, known = _group_by_identity(table), {column.identity for column in self.columns}
        added = sorted(arrays.keys() - known, key=lambda identity: (identity[0], str(identity[1])))
        new_columns = filter(None, (_infer_column(*arrays[key], weights, options) for key in added))
        encoded = list(_encode_columns([*self.columns, *new_columns], table))
        row_counts = [np.diff(matrix.indptr) for _, matrix, _ in encoded]
        feature_count = sum(map(np.count_nonzero, row_counts))
        threshold = RARE_COUNT if feature_count > WIDE_FEATURE_COUNT else 0
        columns, parts = [], []
        for counts in row_counts:
            column, matrix, suffixes = encoded.pop(0)
            # A column that is new in this table was missing from every earlier row.
            is_late = bool(self.columns) and column.identity not in known
            selected = suffixes.filter(
                (counts > threshold) | (_match_suffix(suffixes, MISSING_SUFFIX) & is_late)
            )
            columns.append(column._replace(suffixes=pa.concat_arrays([column.suffixes, selected]).unique()))
            parts.append(_select_suffixes(matrix, suffixes, columns[-1].suffixes))
        rare_count = feature_count - sum(int(np.count_nonzero(counts > threshold)) for counts in row_counts)
        return Vocabulary(columns, rare_count), _stack_columns(parts, table.num_rows)

    def build_matrix(self, table: pa.RecordBatch) -> Any:
        """Return the CSC design matrix of a canonical `table`. Unknown columns and values are ignored."""
        encoded = _encode_columns(self.columns, table)
        parts = [_select_suffixes(matrix, suffixes, column.suffixes) for column, matrix, suffixes in encoded]
        return _stack_columns(parts, table.num_rows)

    def select_features(self, features: I64) -> "Vocabulary":
        """Return the vocabulary of the ascending feature indices `features`."""
        indices, starts = np.unique(self.column_indices[features], return_index=True)
        groups = zip(indices, np.split(features, starts[1:]), strict=False)
        return Vocabulary([self.columns[i]._replace(suffixes=self.suffixes.take(part)) for i, part in groups])

    def get_indices_in(self, extension: "Vocabulary") -> I64:
        """Return each feature's index in an `extension` of this vocabulary."""
        shifts = np.searchsorted(extension.column_indices, self.column_indices) - np.searchsorted(
            self.column_indices, self.column_indices
        )
        return np.arange(len(self)) + shifts

    def impute_means(self, matrix: F64, weights: F64) -> "Vocabulary":
        """Re-impute missing numbers with their weighted means, in the dense `matrix` and in the result."""
        means, columns = np.average(matrix, axis=0, weights=weights), list(self.columns)
        indicators = {
            self.column_indices[i]: i for i in np.flatnonzero(_match_suffix(self.suffixes, MISSING_SUFFIX))
        }
        for feature in np.flatnonzero(self.get_numeric_mask()):
            index = self.column_indices[feature]
            indicator, fill_value = indicators.get(index), columns[index].fill_value
            shift = (means[feature] - fill_value) / (1 - (0 if indicator is None else means[indicator]))
            if indicator is not None:
                matrix[:, feature] += shift * matrix[:, indicator]
            columns[index] = columns[index]._replace(fill_value=float(fill_value + shift))
        return Vocabulary(columns)

    def get_empty_row(self) -> F64:
        """Return the dense features of an event with no columns."""
        return np.asarray(self.build_matrix(tables.build_table([], [], 1)).toarray()[0])

    def get_numeric_mask(self) -> Bools:
        """Return the mask of the features that are the values of numeric columns."""
        return _match_suffix(self.suffixes, "")

    def get_sensitive_mask(self) -> Bools:
        """Return the mask of the features of sensitive columns."""
        return self.expand_mask([column.sensitive for column in self.columns])

    def get_column_names(self, features: Any) -> list[str]:
        return [self.columns[index].name for index in self.column_indices[features].tolist()]

    def expand_mask(self, column_mask: list[bool]) -> Bools:
        """Expand `column_mask`, which has a flag for each column, to a flag for each feature."""
        return np.array(column_mask, np.bool_)[self.column_indices]

    def get_feature_names(self, features: Any) -> list[str]:
        """Return the readable name of each `FEATURE` record in `features`."""
        firsts = self._format_names(features["first"])
        seconds = self._format_names(np.maximum(features["second"], 0))
        return [
            first
            if second == MAIN_EFFECT
            else f"{first}~{knot:.12g}"
            if second == CURVE
            else f"{first} & {other}"
            for first, other, (_, second, knot) in zip(firsts, seconds, features.tolist(), strict=True)
        ]

    def describe_widest_columns(self) -> str:
        """Return the column count and the columns with the most features, for an error about a limit."""
        widest = sorted(self.columns, key=lambda column: -len(column.suffixes))[:3]
        counts = ", ".join(f"{column.name!r} has {len(column.suffixes):,}" for column in widest)
        return (
            f"Of the {len(self.columns):,} columns, {counts}. "
            "Remove columns with data.ignore, or list those to keep in data.features."
        )

    def get_state(self) -> State:
        columns = [
            [name, int(kind), *fields, len(suffixes), length]
            for name, kind, *fields, suffixes, length in self.columns
        ]
        return {"columns": columns, "suffixes": pa.table({"suffix": self.suffixes})}

    @staticmethod
    def from_state(state: State) -> "Vocabulary":
        suffixes, columns = state["suffixes"]["suffix"].combine_chunks(), []
        for name, kind, fill_value, sensitive, count, *length in state["columns"]:
            columns.append(Column(name, Kind(kind), fill_value, sensitive, suffixes[:count], *length))
            suffixes = suffixes[count:]
        return Vocabulary(columns)

    def _format_names(self, features: I64) -> Iterator[str]:
        for feature, suffix in zip(features.tolist(), self.suffixes.take(features).to_pylist(), strict=True):
            redacted = f"=(hidden {feature})" if suffix.startswith(DIGEST_PREFIX) else suffix
            yield self.columns[self.column_indices[feature]].name + redacted


def _encode_columns(columns: list[Column], table: pa.RecordBatch) -> Iterator[tuple[Column, Any, pa.Array]]:
    arrays = _group_by_identity(table)
    by_seed = {}  # A sensitive object's key is redacted in a vocabulary, and raw in a table to score.
    if any(column.sensitive for column in columns):
        by_seed = {(get_column_seed(key), nested_type): (key, nested_type) for key, nested_type in arrays}
    for column in columns:
        identity = column.identity
        if column.sensitive and identity not in arrays:
            identity = by_seed.get((get_column_seed(identity[0]), identity[1]), identity)
        values = (
            arrays[identity][1] if identity in arrays else pa.nulls(len(table), identity[1] or pa.string())
        )
        yield (
            column,
            *encode_column(values, column.kind, column.fill_value, column.sensitive, column.vector_length),
        )


def _group_by_identity(table: pa.RecordBatch) -> dict[_Identity, tuple[str, pa.Array]]:
    arrays: dict[_Identity, tuple[str, pa.Array]] = {}
    for name, values in zip(table.schema.names, table, strict=True):
        identity = tables.get_column_key(name), values.type if values.type.num_fields else None
        if identity in arrays:  # Several names have this key: each row takes the first non-null value.
            name, previous = arrays[identity]
            pair = (previous, values) if identity[1] else map(tables.cast_to_string, (previous, values))
            values = pc.coalesce(*pair)
        arrays[identity] = name, values
    return arrays


def _infer_column(name: str, values: pa.Array, weights: F64, options: EncoderOptions) -> Column | None:
    """Infer the kind from the first `values`, as a replay does. Return None if all are missing."""
    present = np.arange(len(values)) if values.type.num_fields else np.flatnonzero(~read_numbers(values)[1])
    if len(present) == 0:
        return None
    encoder = Encoder(options)
    for start in range(0, len(present), TYPE_INFERENCE_COUNT):
        encoder.encode(pa.record_batch({name: values.take(present[start : start + TYPE_INFERENCE_COUNT])}))
        if not encoder.columns["inference_remaining"][0]:
            break
    kind, sensitive, fill_value = Kind(encoder.columns["kind"][0]), bool(encoder.columns["sensitive"][0]), 0.0
    if kind == Kind.NUMBER:
        numbers = read_numbers(values)[0]
        valid_mask = ~np.isnan(numbers)
        fill_value = (
            float(np.average(numbers[valid_mask], weights=weights[valid_mask])) if valid_mask.any() else 0.0
        )
    return Column(
        name.strip().removesuffix(tables.LIST_SUFFIX),
        kind,
        fill_value,
        sensitive,
        _NO_SUFFIXES,
        int(encoder.columns["vector_length"][0]),
    )


def _match_suffix(suffixes: pa.Array, suffix: str) -> Bools:
    return np.asarray(pc.equal(suffixes, suffix), np.bool_)


def _select_suffixes(matrix: Any, suffixes: pa.Array, requested: pa.Array) -> Any:
    """Return the columns of `matrix` for the `requested` suffixes. One that is not in `suffixes` is zero."""
    matrix.resize((matrix.shape[0], len(suffixes) + 1))
    return matrix[:, pc.index_in(requested, suffixes).fill_null(len(suffixes)).to_numpy()]


def _stack_columns(parts: list[Any], row_count: int) -> Any:
    return sparse.hstack(parts, format="csc") if parts else sparse.csc_array((row_count, 0))
