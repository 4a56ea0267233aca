"""Finds the fields of a request that the model does not know, and the model's fields that it lacks."""

import functools
from typing import NamedTuple

from tidemill.engine.preprocessor import Preprocessor
from tidemill.settings.base import flatten_keys
from tidemill.steps import JsonObject
from tidemill_models.features.tables import get_column_key

_MIN_PRESENT_FRACTION = 0.9
_CACHE_SIZE = 64


class FieldErrors(NamedTuple):
    unknown_count: int
    missing_names: list[str]


class FieldChecker:
    """A field is expected if it had a value in at least 90% of the events since its first."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        encoder, self._columns = preprocessor.encoder, preprocessor.columns
        names = encoder.column_names
        keys, row_counts = list(map(get_column_key, names)), encoder.position - encoder.columns["first_row"]
        is_dense = encoder.columns["present_count"] >= (_MIN_PRESENT_FRACTION * row_counts).clip(1)
        self._known_keys = {prefix for key in keys for prefix in _list_prefixes(key)}
        self._expected = {
            key: name
            for key, name, flag in zip(keys, names, is_dense, strict=True)
            if flag
            and not self._columns.is_generated(name)
            and self._columns.is_feature(name)
            and not self._columns.is_sensitive(name)
        }
        self._is_nested = len(self._known_keys) > len(set(keys))
        self._check_names = functools.lru_cache(_CACHE_SIZE)(self._compare_names)

    def check_event(self, event: JsonObject) -> FieldErrors:
        return self._check_names(tuple(flatten_keys(event) if self._is_nested else event))

    def _compare_names(self, names: tuple[str, ...]) -> FieldErrors:
        keys, columns = set(map(get_column_key, names)), self._columns
        unknown = [
            key
            for key in keys - self._known_keys
            if columns.is_feature(key) and not columns.is_sensitive(key)
        ]
        missing = [name for key, name in self._expected.items() if keys.isdisjoint(_list_prefixes(key))]
        return FieldErrors(len(unknown) if self._known_keys else 0, missing)


def _list_prefixes(key: str) -> list[str]:
    """Return `a` and `a.b` for `a.b`."""
    parts = key.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
