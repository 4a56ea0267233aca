"""Which columns are sensitive, and the names that replace the keys of a sensitive object."""

import re
from collections.abc import Collection

import numpy as np

from tidemill_models.features.hashing import hash_bytes
from tidemill_models.features.tables import LIST_SUFFIX, get_column_key

_REDACTED_KEY = re.compile(r"\.\(hidden ([0-9a-f]{8})\)\Z")
_DUPLICATE_SUFFIX = r"(?:_[2-9])?"
"""A CSV or Parquet file's second `email` is named `email_2`."""


def get_column_seed(key: str) -> int:
    """Return the seed of the feature hashes of column `key`. Redacting a name does not change it."""
    if match := _REDACTED_KEY.search(key):
        return int(match[1], 16)
    return hash_bytes(np.frombuffer(key.encode(errors="replace"), np.uint8))


class SensitiveNames:
    """Matches `sensitive_keys` at any depth. `configured_keys`, which settings name, are never redacted."""

    def __init__(self, sensitive_keys: Collection[str], configured_keys: Collection[str] = ()) -> None:
        alternatives = "|".join(map(re.escape, sorted(sensitive_keys, key=len)))
        pattern = rf"(?:\A|\.)\s*(?:{alternatives}){_DUPLICATE_SUFFIX}\s*(?=\.|\Z)"
        self._pattern = re.compile(pattern) if sensitive_keys else None
        self._configured_keys = {*sensitive_keys, *configured_keys}

    def is_sensitive(self, name: str) -> bool:
        """Whether column `name` is a sensitive field, or is nested in one."""
        return bool(self._pattern and self._pattern.search(get_column_key(name)))

    def redact_name(self, name: str) -> str:
        """Replace the part of `name` below a sensitive object with the column's seed. This is idempotent."""
        if self._pattern is None or not (match := self._pattern.search(key := get_column_key(name))):
            return name
        parents = (len(parent) for parent in self._configured_keys if f"{key}.".startswith(f"{parent}."))
        length = max([match.end(), *parents])
        if length == len(key) or _REDACTED_KEY.search(key):
            return name
        return f"{key[:length]}.(hidden {get_column_seed(key):08x})" + LIST_SUFFIX * name.endswith(
            LIST_SUFFIX
        )
