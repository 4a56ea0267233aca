"""Counts of the spellings of class labels, which reveal a wrong `data.positive` or a class read as null."""

from collections import Counter

import pyarrow as pa

from tidemill.schema.labels import LabelEncoder
from tidemill.steps import JsonObject
from tidemill_models.features.tables import cast_to_string

_MAX_SPELLINGS, _MAX_LENGTH, _MAX_LISTED = 100, 80, 10
_POSSIBLE_CLASSES = frozenset({"na", "n/a", "none", "nil", "missing", "undefined", "nat", "inf", "?", "."})


class LabelCounter:
    """Counts the first `_MAX_SPELLINGS` distinct labels."""

    def __init__(self, encoder: LabelEncoder) -> None:
        self._encoder = encoder
        self.counts: Counter[str] | None = Counter() if encoder.is_categorical else None
        """None if the labels are not names, or if a snapshot of format 1 left the earlier ones uncounted."""

    def add_labels(self, column: pa.Array) -> None:
        if self.counts is None:
            return
        values, counts = cast_to_string(column).drop_null().value_counts().flatten()
        for value, count in zip(values.to_pylist(), counts.to_pylist(), strict=True):
            text = value.strip()[:_MAX_LENGTH]
            if text in self.counts or len(self.counts) < _MAX_SPELLINGS:
                self.counts[text] += count

    def get_summary(self, positive: object) -> JsonObject:
        """Return `null_labels`, and `positive` if the setting `positive` is set."""
        counts = dict(sorted((self.counts or {}).items(), key=lambda item: (-item[1], item[0])))
        nulls = {text: count for text, count in counts.items() if self._encoder.is_null(text)}
        summary: JsonObject = {
            "null_labels": {
                text: count for text, count in nulls.items() if text.casefold() in _POSSIBLE_CLASSES
            }
        }
        if positive is not None and self._encoder.task == "binary" and 0 < len(counts) < _MAX_SPELLINGS:
            is_positive = self._encoder.encode(pa.array(list(counts))) == 1
            others = [
                text for text, flag in zip(counts, is_positive, strict=True) if not flag and text not in nulls
            ]
            summary["positive"] = {
                "label": str(positive),
                "count": sum(count for count, flag in zip(counts.values(), is_positive, strict=True) if flag),
                "others": {text: counts[text] for text in others[:_MAX_LISTED]},
            }
        return summary
