"""Merges a step's new events with those whose labels have become final, in the order of learning."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.engine.events import EncodedEvents, LabelledEvents, ReleasedRows
from tidemill.store.spill import SpillQueue
from tidemill_models.features.rows import NO_ROWS, SparseRows
from tidemill_models.learners.protocol import LearnerBatch, create_cache
from tidemill_models.types import F32, I64, State

_CHUNK_ROWS = 1 << 16
_NO_INDICES = np.zeros(0, np.int64)
_NOTHING_RELEASED = ReleasedRows(NO_ROWS, np.zeros(0), np.zeros(0), _NO_INDICES, _NO_INDICES)


class Interleaving(NamedTuple):
    """The rows of `batch`. Its cache has the dequeued events and then the new ones, oldest first."""

    batch: LearnerBatch
    new_rows: I64
    """The row of each new event."""
    train_rows: I64
    """The rows that have labels."""
    train_indices: I64
    """The index of each of those among the released events."""
    released_count: int


def interleave_inline(labelled: LabelledEvents) -> Interleaving:
    """Each event is learned in the row that scores it."""
    examples, labels = labelled.events.examples, labelled.training_labels
    batch = LearnerBatch.from_rows(labelled.events.rows, labels, examples.weights)._replace(
        positions=examples.rows
    )
    train_rows = np.flatnonzero(~np.isnan(labels))
    return Interleaving(batch, batch.cache_indices, train_rows, train_rows, len(labels))


def interleave_released(
    new_events: EncodedEvents | None, released: ReleasedRows | None, dequeued: F32
) -> Interleaving:
    """Each released event is learned just before the new event that ended its timer.

    `dequeued` are the caches of those that earlier steps scored. The others are scored in this step too.
    """
    released = released or _NOTHING_RELEASED
    parts, weights, positions = (
        [released.rows] * bool(len(released.labels)),
        released.weights,
        released.positions,
    )
    if new_events:
        parts.append(new_events.rows)
        weights = np.concatenate([weights, new_events.examples.weights])
        positions = np.concatenate([positions, new_events.examples.rows])
    # Released rows are indexed before new ones. An event that is released in the step that scores it has both
    # indices, and the queue's order maps them to one cache row.
    released_count, new_count = len(released.labels), len(weights) - len(released.labels)
    cache_indices = np.concatenate([np.arange(released_count), len(dequeued) + np.arange(new_count)])
    labels = np.concatenate([released.labels, np.full(new_count, np.nan)])
    train_indices = np.flatnonzero(~np.isnan(released.labels))
    order = np.insert(
        released_count + np.arange(new_count), released.insert_indices[train_indices], train_indices
    )
    rows, cache = (
        SparseRows.concatenate(parts or [NO_ROWS]),
        np.concatenate([dequeued, create_cache(new_count)]),
    )
    batch = LearnerBatch(
        rows.take(order), labels[order], weights[order], positions[order], cache_indices[order], cache
    )
    new_mask = order >= released_count
    return Interleaving(
        batch, np.flatnonzero(new_mask), np.flatnonzero(~new_mask), train_indices, released_count
    )


class CacheQueue:
    """The `width` values that were saved when each pending event was scored, oldest first."""

    def __init__(self, directory: Path | None, width: int) -> None:
        self._queue, self._width = SpillQueue(directory, "caches"), width

    def __len__(self) -> int:
        return len(self._queue)

    def pop(self, count: int) -> F32:
        """Remove and return the oldest `count` caches, or all if there are fewer."""
        parts = [batch.column(0).flatten().to_numpy() for batch in self._queue.pop(count)]
        return np.concatenate([np.empty(0, np.float32), *parts]).reshape(-1, self._width)

    def open_cache(self, rows: Interleaving) -> F32:
        """Return a cache with the layout of that of `rows`, in which the new events have NaN."""
        new_caches = np.full((len(rows.new_rows), self._width), np.nan, np.float32)
        return np.concatenate([self.pop(rows.released_count), new_caches])

    def push_pending(self, cache: F32, rows: Interleaving) -> None:
        """Add the part of `cache` whose events were not released."""
        self._push_values(cache[rows.released_count :].ravel().copy())

    def push_missing(self, count: int) -> None:
        """Add NaN for `count` events."""
        for start in range(0, count, _CHUNK_ROWS):
            self._push_values(np.full(min(count - start, _CHUNK_ROWS) * self._width, np.nan, np.float32))

    def _push_values(self, values: F32) -> None:
        self._queue.push(pa.record_batch([pa.FixedSizeListArray.from_arrays(values, self._width)], ["cache"]))

    def get_state(self) -> State:
        return self._queue.get_state()

    def set_state(self, state: State) -> None:
        self._queue.set_state(state)
