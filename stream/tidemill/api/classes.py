"""The mapping between a classifier's labels and the learner's class codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill.api.errors import InvalidInput
from tidemill.schema.labels import LabelEncoder

MISSING_LABEL_MESSAGE = "A label in y is missing, NaN or infinite. Remove those rows."


class NotBinaryError(InvalidInput):
    """A label that is neither class of a binary model."""


def validate_label(label: Any) -> Any:
    """Return `label` as a built-in Python value, or raise `InvalidInput` if it cannot be a class."""
    label = label.item() if isinstance(label, np.generic) else label
    if label is None or type(label).__name__ == "NAType":
        raise InvalidInput(MISSING_LABEL_MESSAGE)
    if isinstance(label, float) and not label.is_integer():
        message = "Unknown label type: continuous. For numbers, use tidemill.Regressor."
        raise InvalidInput(message if math.isfinite(label) else MISSING_LABEL_MESSAGE)
    return label


def factorize_labels(labels: Any) -> tuple[list[Any], Any]:
    """Return the unique values of the array `labels` by first occurrence, and each row's index among them."""
    if labels.dtype.kind in "biu" and int(labels.max()) - int(labels.min()) <= 1:  # Needs no sort.
        indices = (labels != labels[0]).astype(np.intp)
        return labels[[0, indices.argmax()][: 1 + indices.any()]].tolist(), indices
    if labels.dtype.kind == "O":
        index_by_label: dict[Any, int] = {}
        indices = np.array(
            [index_by_label.setdefault(label, len(index_by_label)) for label in labels.tolist()]
        )
        return list(map(validate_label, index_by_label)), indices
    values, first_rows, indices = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    return list(map(validate_label, values[order].tolist())), np.argsort(order)[indices]


def _parse_binary_labels(labels: Sequence[Any]) -> Any:
    """Return a list with 0 or 1 for each label that a run accepts as binary, and other values elsewhere."""
    return LabelEncoder("binary").encode(pa.array(list(map(str, labels)))).tolist()


def are_boolean_labels(labels: Sequence[Any]) -> bool:
    """Whether `labels` are 0/1, -1/1, true/false or yes/no. If both 0 and -1 occur, they are not."""
    return set(_parse_binary_labels(labels)) <= {0, 1} and not {0, -1} <= set(labels)


def sort_labels(labels: Sequence[Any]) -> list[Any]:
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)


class Classes:
    """Up to `max_classes` classes or, if it is None, a negative and a `positive` one.

    Saved pickles contain this class's module, name and attribute names.
    """

    def __init__(self, max_classes: int | None, positive: Any = None) -> None:
        self.is_binary = max_classes is None
        self.codes: dict[Any, float] = {}
        """The class code of each label seen so far."""
        self.names: list[Any] = [False, True if positive is None else positive] if self.is_binary else []
        """The label of each class code."""
        self.declared: list[Any] = []
        """The `classes` argument of `partial_fit`, which may include unseen labels."""
        self._limit, self._positive = max_classes, positive

    @property
    def has_named_positive(self) -> bool:
        """Whether the positive class is identified by name, and not by a convention such as 0/1."""
        return self._positive is not None

    def encode_labels(self, labels: Sequence[Any]) -> list[float]:
        """Return the class codes of `labels`, adding new classes. If one label is invalid, none is added."""
        codes, names = dict(self.codes), list(self.names)
        for label in labels:
            if label not in codes:
                codes[label] = self._add_label(label, codes, names)
        self.codes, self.names = codes, names
        return [codes[label] for label in labels]

    def get_sorted_classes(self) -> tuple[list[Any], list[int]]:
        """Return the labels in scikit-learn's order, and their class codes (-1 for an unseen one)."""
        codes = dict.fromkeys(self.declared, -1) | {name: code for code, name in enumerate(self.names)}
        if self.is_binary and len(seen_codes := set(self.codes.values())) == 1:
            label = self.names[int(seen_codes.pop())]
            if isinstance(label, int | float) and self._positive is None:
                codes = {type(label)(name): code for name, code in codes.items()}
            else:
                codes = {label: codes[label]}
        labels = sort_labels(list(codes))
        return labels, [codes[label] for label in labels]

    def _add_label(self, label: Any, codes: dict[Any, float], names: list[Any]) -> float:
        if self._limit is not None:
            if len(names) == self._limit:
                raise InvalidInput(f"There are more than {self._limit} classes. Raise model.max_classes.")
            names.append(label)
            return len(names) - 1.0
        if self._positive is None:
            code, is_valid = float(_parse_binary_labels([label])[0]), are_boolean_labels([*codes, label])
        else:
            code = float(label == self._positive or str(label) == str(self._positive))
            is_valid = code == 1 or 0 not in codes.values()
        if not is_valid:
            raise NotBinaryError(
                "Only binary classification is supported. This model takes labels of 0/1, -1/1, true/false "
                'or yes/no, or any two if `positive` names one of them. For more, pass kind="softmax".'
            )
        if code not in codes.values():
            names[int(code)] = label
        return code
