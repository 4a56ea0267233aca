"""The encoder's output types, which learners and monitors consume."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tidemill_models.types import F32, F64, I64, U32

MISSING_TOKEN, NUMBER_TOKEN, PRESENT_TOKEN = range(3)
"""`PRESENT_TOKEN` marks a timestamp, text, list or map. Any larger token is a category's feature hash."""


class Kind(IntEnum):
    """A column's type, which determines its features."""

    NUMBER = 0
    CATEGORY = 1
    TEXT = 2
    TIMESTAMP = 3
    LIST = 4
    SPARSE = 5


class SparseRows(NamedTuple):
    """Row i is the slice `starts[i]:ends[i]` of `feature_hashes` and `values`. Rows need not be contiguous.

    A learner's slot is the low bits of the 32-bit feature hash.
    """

    starts: I64
    ends: I64
    feature_hashes: U32
    values: F32

    def take(self, indices: I64 | slice) -> "SparseRows":
        """Return the rows at `indices`, sharing the feature arrays."""
        return SparseRows(self.starts[indices], self.ends[indices], self.feature_hashes, self.values)

    def list_indices(self) -> I64:
        """Return the index of each feature of each row."""
        lengths = self.ends - self.starts
        return np.arange(lengths.sum()) + np.repeat(self.ends - np.cumsum(lengths), lengths)

    def compact(self) -> "SparseRows":
        """Return a copy with no unused capacity between the rows."""
        lengths, indices = self.ends - self.starts, self.list_indices()
        ends = np.cumsum(lengths)
        return SparseRows(ends - lengths, ends, self.feature_hashes[indices], self.values[indices])

    @staticmethod
    def concatenate(parts: Sequence["SparseRows"]) -> "SparseRows":
        """Return the rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        if all(part.feature_hashes is parts[0].feature_hashes for part in parts):
            starts, ends, *_ = zip(*parts, strict=True)
            return parts[0]._replace(starts=np.concatenate(starts), ends=np.concatenate(ends))
        offsets = np.cumsum([0, *(len(part.feature_hashes) for part in parts[:-1])])
        return SparseRows(
            np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=True)]),
            np.concatenate([part.ends + offset for part, offset in zip(parts, offsets, strict=True)]),
            np.concatenate([part.feature_hashes for part in parts]),
            np.concatenate([part.values for part in parts]),
        )


NO_ROWS = SparseRows(
    np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.uint32), np.zeros(0, np.float32)
)


class FeatureArena:
    """Feature arrays for several `SparseRows`, which are then concatenated without copying their features."""

    def __init__(self, capacity: int = 0) -> None:
        self._hashes, self._values = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
        self.requested_size = 0

    def allocate_rows(self, starts: I64, size: int) -> SparseRows:
        """Return empty rows at `starts` within `size` features. They have their own arrays if it is full."""
        offset, self.requested_size = self.requested_size, self.requested_size + size
        if self.requested_size > len(self._hashes):
            return SparseRows(starts, starts.copy(), np.empty(size, np.uint32), np.empty(size, np.float32))
        return SparseRows(starts + offset, starts + offset, self._hashes, self._values)


class ColumnValues(NamedTuple):
    """A batch's values in a format-independent form. `tokens` has shape (columns, rows).

    `column_indices` index `Encoder.column_names`; an unlisted column is missing in every row. Indices follow
    arrival order, which can depend on the format and the batch size; names do not.
    """

    column_indices: I64
    tokens: U32
    numbers: F64
    """Column i has `numbers[number_indices[i]]`, which is defined only where its token is `NUMBER_TOKEN`."""
    number_indices: I64
