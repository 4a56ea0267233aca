"""The options of an encoder."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tidemill_models.features.rows import Kind


def is_listed_column(key: str, listed_keys: Collection[str]) -> bool:
    """Whether the column `key` is in `listed_keys`, or is nested in a column that is."""
    return any(key == listed or key.startswith(f"{listed}.") for listed in listed_keys)


@dataclass(frozen=True)
class EncoderOptions:
    """Columns are identified by `get_column_key`."""

    additive: bool = True
    categorical: Collection[str] = ()
    text: Collection[str] = ()
    sensitive: Collection[str] = ()
    crosses: Sequence[tuple[str, str]] = ()
    configured: Collection[str] = ()
    """The columns that any setting names."""
    numeric: Collection[str] = ()

    def get_kind(self, key: str) -> Kind | None:
        """Return the kind that the options give column `key`, or None if it is inferred."""
        listed = {Kind.CATEGORY: self.categorical, Kind.TEXT: self.text, Kind.NUMBER: self.numeric}
        return next((kind for kind, keys in listed.items() if is_listed_column(key, keys)), None)
