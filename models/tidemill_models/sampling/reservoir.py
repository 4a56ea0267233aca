"""A local case-control or uniform sample of an unbounded stream, in fixed memory."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill_models.features.sparse_tables import concatenate_and_pack, count_row_values, unpack_columns
from tidemill_models.features.tables import build_table, concatenate_tables, slice_rows, take_rows
from tidemill_models.jit import kernel
from tidemill_models.randomness import draw_uniform
from tidemill_models.sampling.acceptance import compute_absolute_error
from tidemill_models.types import F64, I64, State

_FLOAT_FIELDS = ("priority", "label", "row_weight", "pilot", "positive_error", "negative_error")
ROW_METADATA = np.dtype([*((name, np.float64) for name in _FLOAT_FIELDS), ("row", np.int64)])
"""The pilot changes over time, so each row stores the pilot's error under each of the two labels."""
_MAX_CHUNK_COUNT, _MAX_CHUNK_ROWS = 256, 16_384
_MIN_COMPACTED_ROWS, _COMPACTION_FACTOR = 4096, 8
"""Each addition compacts at least this many rows, and this multiple of its own."""
_CHUNK_OVERHEAD_ROWS = 1024
"""The fixed time to compact a chunk, as a number of rows."""


@kernel
def _draw_priorities(seed: int, rows: I64, labels: F64, pilots: F64, is_local: bool, counts: F64) -> F64:
    """Return shape (3, rows): the priorities U/a, and the errors a as a positive and as a negative."""
    result = np.ones((3, len(rows)))
    for index in range(len(rows)):
        if np.isnan(labels[index]):
            result[0, index] = np.inf
            continue
        if is_local:
            base_rate = (counts[1] + 0.5) / (counts[0] + 1)
            result[1, index] = compute_absolute_error(pilots[index], 1.0, base_rate)
            result[2, index] = compute_absolute_error(pilots[index], 0.0, base_rate)
            counts[0], counts[1] = counts[0] + 1, counts[1] + labels[index]
        result[0, index] = draw_uniform(seed, rows[index]) / result[1 if labels[index] else 2, index]
    return result


class _Chunk(NamedTuple):
    table: pa.RecordBatch
    metadata: np.ndarray
    costs: I64
    """Shape (rows, 2): the cost against `size`, and against `max_cells`."""


class Reservoir:
    """Keeps the rows with the smallest U/a whose total cost is at most `size`. U is uniform on (0, 1).

    a is the pilot's error if `local`, else 1. A row is included with probability min(1, `threshold` * a).
    `cost_function` gives each row's cost, by default 1. `max_cells` also limits the non-null cells, and makes
    memory proportional to them.
    `low_memory` evicts earlier. Evicted rows leave memory a few chunks at a time, so each addition is quick.
    """

    def __init__(
        self,
        size: int,
        *,
        max_cells: int | None = None,
        local: bool = True,
        seed: int = 0,
        cost_function: Callable[[pa.RecordBatch], I64] | None = None,
        low_memory: bool = False,
    ) -> None:
        self.size, self.local, self.threshold = size, local, np.inf
        self._max_cells, self._seed = max_cells, seed
        self._limits = np.array([size, max_cells or np.inf])
        self._cost_function = cost_function
        self._max_load_factor, self._group_size = (1.2, 64) if low_memory else (1.5, 16)
        self._counts = np.zeros(2)  # labelled rows, and positives
        self._chunks: list[_Chunk] = []
        self._total_costs, self._ungrouped_count = np.zeros(2, np.int64), 0
        self._stale_count = 0
        """The leading chunks that may still have evicted rows."""

    def add_rows(self, table: pa.RecordBatch, positions: I64, labels: F64, weights: F64, pilots: F64) -> None:
        """Sample from `table`, given the probabilities `pilots`. Rows with NaN `labels` are skipped."""
        self.add_selected_rows(functools.partial(take_rows, table), positions, labels, weights, pilots)

    def add_selected_rows(
        self,
        select_rows: Callable[[I64], pa.RecordBatch],
        positions: I64,
        labels: F64,
        weights: F64,
        pilots: F64,
    ) -> None:
        """Like `add_rows`, where `select_rows` builds a table of only the rows at the given indices."""
        if not self.size:
            return
        priorities, *errors = _draw_priorities(
            self._seed, positions, labels, pilots, self.local, self._counts
        )
        selected_indices = np.flatnonzero(priorities < self.threshold)
        if len(selected_indices):
            metadata = np.empty(len(selected_indices), ROW_METADATA)
            columns = priorities, labels, weights, pilots, *errors, positions
            for name, values in zip((*_FLOAT_FIELDS, "row"), columns, strict=True):
                metadata[name] = values[selected_indices]
            self._add_chunk(select_rows(selected_indices), metadata)

    def get_contents(self) -> tuple[pa.RecordBatch, np.ndarray]:
        """Return the sampled rows in stream order, as `unpack_columns` does, and their `ROW_METADATA`."""
        table, metadata = self._get_packed_contents()
        return unpack_columns(table)[0], metadata

    def get_corrections(self) -> tuple[F64, F64]:
        """Return each sampled row's offset and weight. Either one removes the sampling bias."""
        metadata = self._get_packed_contents()[1]
        if_positive = np.minimum(1, self.threshold * metadata["positive_error"])
        if_negative = np.minimum(1, self.threshold * metadata["negative_error"])
        weights = metadata["row_weight"] / np.where(metadata["label"], if_positive, if_negative)
        return np.log(if_positive / if_negative), weights

    def merge(self, state: State) -> None:
        """Add the sample in `state`, which was drawn from another part of the stream."""
        self.threshold = min(self.threshold, state["threshold"] or np.inf)
        self._counts += state["counts"]
        table, metadata = state["table"], state["facts"].astype(ROW_METADATA)
        if len(metadata):
            columns = [column.combine_chunks() for column in table]
            self._add_chunk(build_table(table.column_names, columns, len(metadata)), metadata)

    def get_state(self) -> State:
        table, metadata = self._get_packed_contents()
        return {
            "size": self.size,
            "threshold": float(self.threshold) if np.isfinite(self.threshold) else None,
            "counts": self._counts.copy(),
            "table": pa.Table.from_batches([table]),
            "facts": metadata,
        }

    def set_state(self, state: State) -> None:
        self.threshold, self._counts, self._chunks = np.inf, np.zeros(2), []
        self._total_costs, self._ungrouped_count, self._stale_count = np.zeros(2, np.int64), 0, 0
        self.merge(state)

    def _get_packed_contents(self) -> tuple[pa.RecordBatch, np.ndarray]:
        self._evict_rows()
        self._compact_chunks(math.inf)
        self._join_chunks(0, len(self._chunks))
        return self._chunks[0][:2] if self._chunks else (build_table([], [], 0), np.zeros(0, ROW_METADATA))

    def _add_chunk(self, table: pa.RecordBatch, metadata: np.ndarray) -> None:
        costs = np.ones((len(metadata), 2), np.int64)
        if self._cost_function:
            costs[:, 0] = self._cost_function(table)
        if self._max_cells:
            costs[:, 1] = count_row_values(table)
        self._chunks.append(_Chunk(table, metadata, costs))
        self._total_costs += costs.sum(axis=0)
        self._ungrouped_count += 1
        is_fragmented = len(self._chunks) > _MAX_CHUNK_COUNT and not self._stale_count
        if (self._total_costs > self._max_load_factor * self._limits).any() or is_fragmented:
            self._evict_rows()
        elif self._ungrouped_count >= self._group_size:
            self._group_new_chunks()
        self._compact_chunks(max(_MIN_COMPACTED_ROWS, _COMPACTION_FACTOR * len(metadata)))

    def _join_chunks(self, start: int, stop: int) -> None:
        if stop - start > 1:
            tables, metadata, costs = zip(*self._chunks[start:stop], strict=True)
            table = concatenate_and_pack(tables) if self._max_cells else concatenate_tables(tables)
            self._chunks[start:stop] = [_Chunk(table, np.concatenate(metadata), np.concatenate(costs))]

    def _group_new_chunks(self) -> None:
        """Each chunk has a fixed cost in memory and time, so small ones are concatenated."""
        start, self._ungrouped_count = len(self._chunks) - self._ungrouped_count, 0
        if sum(len(chunk.costs) for chunk in self._chunks[start:]) <= _MAX_CHUNK_ROWS:
            self._join_chunks(start, len(self._chunks))

    def _evict_rows(self) -> None:
        """Lower `threshold` until the total costs of the rows below it are within the limits."""
        self._group_new_chunks()
        for limit_index in np.flatnonzero(self._total_costs > self._limits).tolist():
            self.threshold = min(self.threshold, self._find_cutoff(limit_index))
        self._total_costs, self._stale_count = np.zeros(2, np.int64), len(self._chunks)
        for _, metadata, costs in self._chunks:
            self._total_costs += (metadata["priority"] < self.threshold) @ costs

    def _compact_chunks(self, row_count: float) -> None:
        """Drop the evicted rows from about `row_count` rows of stale chunks, and merge small results."""
        chunks = self._chunks
        while self._stale_count and row_count > 0:
            index = self._stale_count - 1
            table, metadata, costs = chunks[index]
            start = 0 if len(costs) <= max(row_count, _MAX_CHUNK_ROWS) else len(costs) - _MAX_CHUNK_ROWS
            indices = start + np.flatnonzero(metadata["priority"][start:] < self.threshold)
            row_count -= len(costs) - start + _CHUNK_OVERHEAD_ROWS
            if len(indices) < len(costs):
                chunks[index] = _Chunk(take_rows(table, indices), metadata[indices], costs[indices])
            if start:
                chunks.insert(index, _Chunk(slice_rows(table, 0, start), metadata[:start], costs[:start]))
                continue
            self._stale_count, has_successor = index, index + 1 < len(chunks) - self._ungrouped_count
            if not len(indices):
                del chunks[index]
            elif has_successor and len(indices) + len(chunks[index + 1].costs) <= _MIN_COMPACTED_ROWS:
                self._join_chunks(index, index + 2)

    def _find_cutoff(self, limit_index: int) -> float:
        priorities = np.concatenate([chunk.metadata["priority"] for chunk in self._chunks])
        costs = np.concatenate([chunk.costs[:, limit_index] for chunk in self._chunks])
        limit = int(self._limits[limit_index])
        if costs.min() == costs.max():  # Equal costs need no sort.
            row_count = limit // int(costs[0])
            return float(np.partition(priorities, row_count)[row_count])
        order = np.argsort(priorities)
        return float(priorities[order[np.searchsorted(np.cumsum(costs[order]), limit, "right")]])
