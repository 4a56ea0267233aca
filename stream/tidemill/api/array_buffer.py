"""Joins the small arrays of consecutive `partial_fit` calls, since each table has a fixed cost to learn."""

from collections.abc import Sequence

import numpy as np

from tidemill.api.inputs import ARROW_NUMBER_TYPES, EventBatch, get_chunk_rows
from tidemill_models.types import F64


def is_small_array(events: EventBatch) -> bool:
    """Whether `events` are a named array of numbers that fills at most half of a chunk."""
    data = events.data
    is_numeric = isinstance(data, np.ndarray) and data.dtype in ARROW_NUMBER_TYPES
    return is_numeric and bool(events.names) and 2 * len(data) <= get_chunk_rows(data.shape[1])


class ArrayBuffer:
    """Holds copies of the rows of arrays like `events`, with their labels and weights, up to one chunk."""

    def __init__(self, events: EventBatch) -> None:
        width = events.data.shape[1]
        self._names: Sequence[str] | None = events.names
        self._rows = np.empty((get_chunk_rows(width), width), events.data.dtype, order="F")
        self._labels, self._weights = np.empty((2, len(self._rows)))
        self._row_count = 0

    def add_rows(self, events: EventBatch, labels: F64, weights: F64) -> bool:
        """Add `events` if they fit and have the same type. Return whether they were added."""
        rows = slice(self._row_count, self._row_count + len(labels))
        if rows.stop > len(self._rows) or events.data.dtype != self._rows.dtype:
            return False
        self._rows[rows], self._labels[rows], self._weights[rows] = events.data, labels, weights
        self._row_count = rows.stop
        return True

    def get_contents(self) -> tuple[EventBatch, F64, F64]:
        rows = slice(self._row_count)
        return EventBatch(self._rows[rows], self._names), self._labels[rows], self._weights[rows]
