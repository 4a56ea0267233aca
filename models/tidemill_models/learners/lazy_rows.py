"""Stand-ins for the contents of a weight table, so that a snapshot is written and read without a copy."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidemill_models.types import Bools

CHUNK_ROWS = 1 << 15

_is_borrowing = ContextVar("is_borrowing", default=False)


@dataclass(frozen=True)
class BorrowedRows:
    """The rows `indices` of `source`, which must not change while they are in use."""

    source: np.ndarray
    indices: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.source.shape[1:]

    def iter_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.indices), CHUNK_ROWS):
            yield self.source.take(self.indices[start : start + CHUNK_ROWS], axis=0)


@dataclass(frozen=True)
class StoredRows:
    """Rows that `iter_chunks` reads from a file, in at least one chunk."""

    iter_chunks: Callable[[], Iterator[np.ndarray]]

    def __getitem__(self, mask: Bools) -> np.ndarray:
        parts, start = [], 0
        for chunk in self.iter_chunks():
            parts.append(chunk.compress(mask[start : start + len(chunk)], axis=0))
            start += len(chunk)
        return np.concatenate(parts)


@contextlib.contextmanager
def borrow_tables() -> Iterator[None]:
    """Make `get_state` on this thread return the contents of weight tables as `BorrowedRows`."""
    token = _is_borrowing.set(True)
    try:
        yield
    finally:
        _is_borrowing.reset(token)


def select_rows(rows: np.ndarray | BorrowedRows, indices: np.ndarray) -> np.ndarray | BorrowedRows:
    """Return the rows `indices`. An array is overwritten, since replacing it would fragment the heap."""
    if isinstance(rows, BorrowedRows):
        return BorrowedRows(rows.source, rows.indices[indices])
    rows[: len(indices)] = rows.take(indices, axis=0)
    return rows[: len(indices)]


def take_or_borrow(source: np.ndarray, indices: np.ndarray) -> Any:
    """Return a copy of the rows `indices` of `source` or, within `borrow_tables`, a reference to them."""
    return BorrowedRows(source, indices) if _is_borrowing.get() else source.take(indices, axis=0)
