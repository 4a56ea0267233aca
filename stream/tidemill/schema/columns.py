"""Column selection: which columns of a table are special, sensitive or features."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from tidemill.schema.aggregate_names import list_aggregate_inputs
from tidemill.schema.timestamps import parse_timestamps
from tidemill.schema.values import ValueNormalizer
from tidemill.settings import Settings
from tidemill.settings.learning import DataSettings
from tidemill_models.features.options import is_listed_column
from tidemill_models.features.sensitive_names import SensitiveNames
from tidemill_models.features.tables import coalesce_columns, get_column_key
from tidemill_models.types import F64

SERVED_VERSION = "served_model_version"
"""The field that `serve` adds to each event that it publishes, beside `data.served_prediction`."""
INDEX_NAME = "Unnamed: 0"
"""The name of a first column with a blank header, which holds a data frame's index or row names."""
_INDEX_KEY = re.compile(r"unnamed: 0(\.\d+|_\d+)?|__index_level_\d+__|\.\.\.1|row[._]?names")


def get_column_keys(names: Iterable[str | None]) -> frozenset[str]:
    """Return the normalised key of each of `names`, skipping None."""
    return frozenset(get_column_key(name) for name in names if name is not None)


def get_configured_keys(settings: Settings) -> frozenset[str]:
    """Return the keys of the columns to which `settings` give a role, a kind or a cross."""
    data, crossed = settings.data, [name for pair in settings.features.crosses for name in pair]
    listed = [*data.ignore, *(data.features or ()), *data.categorical, *data.numeric, *data.text]
    listed += [name for _, name in list_aggregate_inputs(settings)]
    return get_column_keys([data.label, data.id, data.time, data.weight, *listed, *crossed])


def build_sensitive_names(settings: Settings) -> SensitiveNames:
    return SensitiveNames(get_column_keys(settings.data.sensitive), get_configured_keys(settings))


class _ColumnIndices(NamedTuple):
    schema: pa.Schema
    by_key: dict[str, list[int]]
    features: list[int]
    non_sensitive: list[int]


class ColumnSelector:
    """Applies the `data` settings to tables whose schema may change from one batch to the next."""

    def __init__(
        self,
        data: DataSettings,
        generated_names: Iterable[str] = (),
        null_values: Sequence[str] | None = None,
    ) -> None:
        """The columns `generated_names` are features even if `data.features` does not list them."""
        self._generated_names = frozenset(generated_names)
        self._data, self.normalizer = data, ValueNormalizer(data.dates, null_values)
        self._special_keys = get_column_keys(
            [data.label, data.id, data.time, data.weight, data.served_prediction, SERVED_VERSION]
        )
        self._ignored_keys = get_column_keys(data.ignore)
        self._sensitive_keys = get_column_keys(data.sensitive)
        self.is_sensitive = SensitiveNames(self._sensitive_keys).is_sensitive
        self._feature_keys = (
            None if data.features is None else get_column_keys([*data.features, *generated_names])
        )
        self._cached_indices = _ColumnIndices(pa.schema([]), {}, [], [])
        self._last_selection: tuple[pa.RecordBatch | None, pa.RecordBatch | None] = None, None

    def is_feature(self, name: str) -> bool:
        return self._is_candidate(name) and not self.is_unlisted(name)

    def is_generated(self, name: str) -> bool:
        return name in self._generated_names

    def is_unlisted(self, name: str) -> bool:
        """Return whether column `name` is excluded only because `data.features` does not list it."""
        keys = self._feature_keys
        return (
            keys is not None and self._is_candidate(name) and not is_listed_column(get_column_key(name), keys)
        )

    def has_column(self, table: pa.RecordBatch, name: str) -> bool:
        return get_column_key(name) in self._get_indices(table.schema).by_key

    def get_column(self, table: pa.RecordBatch, name: str | None) -> pa.Array:
        """Return column `name`, ignoring letter case and padding. It is all null if `table` lacks it."""
        indices = self._get_indices(table.schema).by_key.get(get_column_key(name)) if name else None
        if not indices:
            return pa.nulls(len(table), pa.string())
        return coalesce_columns([table.column(index) for index in indices])

    def get_values(self, table: pa.RecordBatch, name: str | None) -> pa.Array:
        """Like `get_column`, with `input.null_values` and `data.dates` applied."""
        return self.normalizer.normalize_column(name or "", self.get_column(table, name))

    def get_times(self, table: pa.RecordBatch) -> F64:
        """Return `data.time` in epoch seconds, or NaN."""
        return parse_timestamps(self.get_values(table, self._data.time), self._data.time_format)

    def select_features(self, table: pa.RecordBatch) -> pa.RecordBatch:
        """Return the feature columns of `table`."""
        selected = self._last_selection
        if selected[0] is not table:  # The stages of a blended model each select from the same table.
            indices = self._get_indices(table.schema).features
            features = table if len(indices) == table.num_columns else table.select(indices)
            selected = self._last_selection = table, self.normalizer.normalize_table(features)
        return selected[1]

    def drop_sensitive_columns(self, table: pa.RecordBatch) -> pa.RecordBatch:
        """Return `table` without the columns in `data.sensitive`."""
        return table.select(self._get_indices(table.schema).non_sensitive) if self._sensitive_keys else table

    def _is_candidate(self, name: str) -> bool:
        key = get_column_key(name)
        if _INDEX_KEY.fullmatch(key) and key not in (self._feature_keys or ()):
            return False
        return key not in self._special_keys and not is_listed_column(key, self._ignored_keys)

    def _get_indices(self, schema: pa.Schema) -> _ColumnIndices:
        indices = self._cached_indices
        if not indices.schema.equals(schema):
            names, by_key = schema.names, defaultdict(list)
            for index, name in enumerate(names):
                by_key[get_column_key(name)].append(index)
            features = [index for index, name in enumerate(names) if self.is_feature(name)]
            non_sensitive = [index for index, name in enumerate(names) if not self.is_sensitive(name)]
            indices = self._cached_indices = _ColumnIndices(schema, dict(by_key), features, non_sensitive)
        return indices
