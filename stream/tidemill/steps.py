"""The values that flow from sources through the engine to sinks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tidemill.commands import Command
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.features.tables import slice_rows
from tidemill_models.types import F64, I64

JsonObject: TypeAlias = dict[str, Any]

SKIP = -np.inf
"""The encoded label that withdraws an event."""


@dataclass(frozen=True)
class Batch:
    """Consecutive decoded records of one input.

    `table` has a row for each decodable record, flattened to dotted column names. All other fields are
    indexed by record, decodable or not.
    """

    table: pa.RecordBatch
    get_raw_record: Callable[[int], str]
    """Returns a record's raw text."""
    get_location: Callable[[int], JsonObject]
    """Returns a record's `file` and `line`, or its `topic`, `partition` and `offset`."""
    decode_errors: Mapping[int, str] = field(default_factory=dict)
    """The decoding error of each record that is not in the table. No message quotes a value."""
    source_columns: Mapping[str, I64] = field(default_factory=dict)
    """Columns to copy to the predictions, such as `partition` and `offset`."""

    @property
    def record_count(self) -> int:
        return int(self.table.num_rows) + len(self.decode_errors)

    @property
    def record_indices(self) -> I64:
        """The record index of each row of the table."""
        return get_valid_indices(self.record_count, self.decode_errors)


@dataclass(frozen=True)
class Step:
    """One unit of input. The same steps always give the same outputs and the same state."""

    events: Batch | None = None
    labels: Batch | None = None
    commands: Sequence[Command] = ()
    """Applied before the records."""
    now: float | None = None
    """Processing time in epoch seconds on a live source, and None in a replay."""
    events_drained: bool = False
    labels_drained: bool = False
    """Whether that input had no further record when the step was read."""


@dataclass(frozen=True)
class Examples:
    """Valid records, with their special columns parsed. Arrays have one entry for each row of `table`."""

    table: pa.RecordBatch
    rows: I64
    """Indices among all the records that the run has read from this input."""
    ids: pa.Array | None
    """Strings, so that 7 and "7" are one id."""
    times: F64 | None
    """Event times in epoch seconds."""
    labels: F64
    """NaN for none, and `SKIP` for a withdrawal. For softmax, the class index."""
    weights: F64

    def slice_rows(self, start: int, stop: int) -> "Examples":
        rows = slice(start, stop)
        ids, times = (None if values is None else values[rows] for values in (self.ids, self.times))
        table = slice_rows(self.table, start, stop)
        return Examples(table, self.rows[rows], ids, times, self.labels[rows], self.weights[rows])


@dataclass
class Output:
    """The result of one step."""

    predictions: pa.RecordBatch | None = None
    """`row`, `id` if set, the batch's source columns, `prediction`, `model_version`, then any others."""
    outcomes: pa.RecordBatch | None = None
    """With late labels, the predictions whose windows closed."""
    rejected: list[JsonObject] = field(default_factory=list)
    incidents: list[IncidentRecord] = field(default_factory=list)
    reports: list[JsonObject] = field(default_factory=list)
    """Periodic summaries, on a live source."""
    processed_row_counts: dict[str, int] = field(default_factory=dict)
    """After a `ShedLoad` command, the rows that each rate-limited challenger processed."""


def get_valid_indices(record_count: int, errors: Mapping[int, str]) -> I64:
    """Return the indices below `record_count` that are not keys of `errors`."""
    indices = np.arange(record_count)
    return np.delete(indices, list(errors)) if errors else indices
