"""The latest labelled events, on which the promotion gate compares the model with a stored snapshot."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill_models.features.sparse_tables import concatenate_and_pack, unpack_columns
from tidemill_models.features.tables import decode_dictionaries
from tidemill_models.learners.protocol import compute_row_losses, pad_classes
from tidemill_models.types import F64, I64, Task

_MAX_ROWS, _MAX_CELLS, _MAX_CHUNKS = 16_384, 1 << 21, 64


class RecentEvents(NamedTuple):
    """Labelled events in the order in which they were learned. Arrays have one entry for each row."""

    table: pa.RecordBatch
    labels: F64
    weights: F64
    losses: F64
    """The model's loss with frozen weights that predate the label, or NaN if the row was not evaluated."""
    label_rows: I64
    """The stream row at which each label became final."""


class _Chunk(NamedTuple):
    table: pa.RecordBatch
    labels: F64
    weights: F64
    predictions: F64
    label_rows: I64


class RecentEventBuffer:
    """Keeps about the last 16,384 rows or two million cells. It is not part of a snapshot."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._chunks: list[_Chunk] = []

    def add_events(
        self, table: pa.RecordBatch, labels: F64, weights: F64, predictions: F64, rows: I64
    ) -> None:
        """Add a step's events. `predictions` are NaN where a row is not to be compared."""
        self._chunks.append(_Chunk(table, labels, weights, predictions, rows))
        if len(self._chunks) > _MAX_CHUNKS:  # Each chunk has a fixed cost per column.
            self._chunks = [self._concatenate_chunks()]
        while sum(len(chunk.labels) / _get_capacity(chunk.table) for chunk in self._chunks[1:]) >= 1:
            del self._chunks[0]

    def clear(self) -> None:
        self._chunks = []

    def get_events(self) -> list[RecentEvents]:
        """Return the buffer as one chunk, or as none if it is empty."""
        if not self._chunks:
            return []
        table, labels, weights, predictions, rows = self._concatenate_chunks()
        losses = compute_losses(self._task, labels, predictions)
        return [RecentEvents(unpack_columns(table)[0], labels, weights, losses, rows)]

    def _concatenate_chunks(self) -> _Chunk:
        tables, *arrays = zip(*self._chunks, strict=True)
        table = concatenate_and_pack(list(map(decode_dictionaries, tables)))
        start = max(table.num_rows - _get_capacity(table), 0)
        columns: list[Any] = [np.concatenate(pad_classes(parts))[start:] for parts in arrays]
        return _Chunk(table.slice(start), *columns)


def compute_losses(task: Task, labels: F64, predictions: F64) -> F64:
    """Return each row's loss, or NaN where its label or its prediction is NaN."""
    losses = np.full(len(labels), np.nan)
    mask = ~np.isnan(labels + (predictions if predictions.ndim == 1 else predictions[:, 0]))
    labels, predictions = labels[mask], predictions[mask]
    if predictions.ndim == 2:  # A class may be newer than the prediction.
        predictions = np.pad(predictions, ((0, 0), (0, int(labels.max(initial=0)) + 1)))
    losses[mask] = compute_row_losses(task, labels, predictions)
    return losses


def _get_capacity(table: pa.RecordBatch) -> int:
    return max(min(_MAX_ROWS, _MAX_CELLS // max(table.num_columns, 1)), 1)
