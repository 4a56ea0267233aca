"""Label encoding: label values of any type as the floats that learners take."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tidemill.errors import UsageError
from tidemill.schema.values import parse_null_numbers
from tidemill.steps import SKIP
from tidemill_models.features.parsing import MISSING_MARKERS, PLACEHOLDERS, read_column
from tidemill_models.features.tables import cast_to_string
from tidemill_models.types import F64, State, Task

INVALID_LABEL = math.inf
_MAX_MAGNITUDE = 1e15
_SIGNS = ("-", "--")
_BOOLEAN_LABELS = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0}


def _normalize_label(value: object) -> str:
    return str(value).strip().removesuffix(".0")


class LabelEncoder:
    """Encodes labels for `task`. `positive` names the positive label of a binary task."""

    def __init__(
        self,
        task: Task,
        positive: object = None,
        max_classes: int = 64,
        null_values: Sequence[str] | None = None,
    ) -> None:
        self.task = task
        self.classes: list[str] = []
        self._positive = None if positive is None else _normalize_label(positive).casefold()
        self._max_classes = max_classes
        self._class_indices: dict[str, int] = {}
        self._null_values, self._null_numbers = null_values, parse_null_numbers(null_values)
        self.is_categorical = task == "classes" or (task == "binary" and positive is not None)
        self._literals = {self._positive, *_SIGNS} if self.is_categorical else set()
        """Labels that are classes although they look like null markers."""

    @property
    def error_message(self) -> str:
        """The rejection reason for `INVALID_LABEL`."""
        return {
            "binary": "the label is not 0/1, -1/1, true/false or yes/no; "
            "for other labels set data.positive or model.kind",
            "number": f"the label is not a number between -{_MAX_MAGNITUDE:g} and {_MAX_MAGNITUDE:g}",
            "count": f"the label is not a count between 0 and {_MAX_MAGNITUDE:g}",
            "classes": f"the label is a class past the limit of {self._max_classes}; see model.max_classes",
        }[self.task]

    def encode(self, column: pa.Array, *, is_late: bool = False) -> F64:
        """Encode `column`: NaN if missing, `INVALID_LABEL` if invalid, `SKIP` for a late withdrawal."""
        numbers, missing = read_column(column)
        labels = self._encode_numbers(numbers)
        labels[missing | np.isin(numbers, self._null_numbers) if self._null_values else missing] = np.nan
        if (self.is_categorical or self._null_values is not None) and column.type == pa.string():
            missing = np.asarray(column.is_null())
        text_indices = np.flatnonzero(~missing & (self.is_categorical | np.isnan(numbers)))
        if len(text_indices):
            distinct = cast_to_string(column.take(text_indices)).dictionary_encode()
            encoded = np.array([self._encode_text(text, is_late) for text in distinct.dictionary.to_pylist()])
            labels[text_indices] = encoded[distinct.indices.to_numpy()]
        return labels

    def encode_setting(self, key: str, value: object) -> float:
        """Encode the label `value` of setting `key`. Raises `UsageError` if it is missing or invalid."""
        if self.is_categorical and (folded := _normalize_label(value).casefold()):
            self._literals.add(folded)
        label = float(self.encode(pa.array([str(value)]), is_late=True)[0])
        if label == INVALID_LABEL or math.isnan(label):
            raise UsageError(f"{key} is {value!r}, but {self.error_message}.")
        return label

    def is_null(self, text: str) -> bool:
        """Whether the label `text` means that the event has none."""
        name = _normalize_label(text)
        if self._null_values is not None:
            return not name or name in self._null_values
        is_marker = (folded := name.casefold()) in PLACEHOLDERS or folded in MISSING_MARKERS
        return is_marker and folded not in self._literals and folded not in self._class_indices

    def decode(self, labels: F64) -> pa.Array:
        """Decode `labels` for output: null where not finite, and class names in place of class indices."""
        unknown = ~np.isfinite(labels)
        if self.task != "classes":
            return pa.array(labels, mask=unknown)
        unknown |= labels >= len(self.classes)
        class_indices = pa.array(np.where(unknown, 0, labels).astype(int), mask=unknown)
        return pa.array(self.classes, pa.string()).take(class_indices)

    def get_state(self) -> State:
        return {"classes": list(self.classes)}

    def set_state(self, state: State) -> None:
        self.classes = list(state["classes"])
        self._class_indices = {name.casefold(): index for index, name in enumerate(self.classes)}

    def _encode_numbers(self, numbers: F64) -> F64:
        if self.task == "binary":
            return np.where((numbers == 0) | (np.abs(numbers) == 1), numbers > 0, INVALID_LABEL)
        minimum = 0 if self.task == "count" else -_MAX_MAGNITUDE
        return np.where((minimum <= numbers) & (numbers <= _MAX_MAGNITUDE), numbers, INVALID_LABEL)

    def _encode_text(self, text: str, is_late: bool) -> float:
        if self.is_null(text):
            return math.nan
        name = _normalize_label(text)
        folded = name.casefold()
        if is_late and folded == "skip" and folded != self._positive:
            return SKIP
        if self.task == "classes":
            if folded not in self._class_indices and len(self.classes) < self._max_classes:
                self._class_indices[folded] = len(self.classes)
                self.classes.append(name)
            return self._class_indices.get(folded, INVALID_LABEL)
        if self.task != "binary":
            return INVALID_LABEL
        if self._positive is None:
            return _BOOLEAN_LABELS.get(folded, INVALID_LABEL)
        return float(folded == self._positive)
