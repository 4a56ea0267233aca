"""The events that wait for a timer: their rows, their metadata and the timers themselves."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.labels import matching
from tidemill.labels.windows import ExpiredWindows, WindowTimers
from tidemill.settings.base import parse_duration
from tidemill.settings.learning import LabelSettings
from tidemill.steps import Examples
from tidemill.store.spill import MEGABYTE, SpillQueue
from tidemill_models.features.sparse_tables import concatenate_similar_tables
from tidemill_models.features.tables import build_table, concatenate_tables
from tidemill_models.types import I64, U8, Bools, State


class JoinedEvents(NamedTuple):
    """Events whose timers expired, oldest first. Those that must not be learned have the label NaN."""

    examples: Examples
    observed_mask: Bools  # whether a label record matched, as opposed to the default
    early_mask: Bools  # whether an earlier delay bucket has learned that record
    next_event_indices: I64  # the index of the step's new event before which each is learned
    tables: list[pa.RecordBatch]  # the rows, in parts of similar columns; `examples.table` has no columns


class PendingEvents:
    """A FIFO queue. Its timers run for `duration` seconds, by default `labels.window`."""

    def __init__(
        self, settings: LabelSettings, directory: Path | None, duration: float | None = None
    ) -> None:
        self._tables = SpillQueue(directory, "events", settings.memory_mb * MEGABYTE)
        self._metadata = SpillQueue(directory, "tickets")
        self.timers = WindowTimers(
            parse_duration(str(settings.window)), settings.max_pending, directory, duration
        )

    def __len__(self) -> int:
        return len(self._metadata)

    @property
    def spilled_bytes(self) -> int:
        return self._tables.spilled_bytes + self._metadata.spilled_bytes

    def push(self, events: Examples, repeated_mask: Bools) -> None:
        """Add `events`, which have ids and times. Their timers are opened separately."""
        self._tables.push(events.table)
        columns = [events.rows, events.ids, events.times, events.weights, repeated_mask.view(np.uint8)]
        self._metadata.push(pa.record_batch(columns, ["row", "id", "time", "weight", "repeated"]))

    def pop(self, expired: ExpiredWindows) -> tuple[JoinedEvents, U8]:
        """Return the `expired` events with no labels yet, and their outcomes: `DEFAULTED` if valid."""
        count = len(expired.tick_indices)
        metadata = concatenate_tables(self._metadata.pop(count))
        rows, times, weights = (metadata[name].to_numpy().copy() for name in ("row", "time", "weight"))
        outcomes = np.full(count, matching.DEFAULTED, np.uint8)
        outcomes[expired.start_times != times] = matching.INVALID_TIME
        outcomes[expired.overflow_mask] = matching.OVERFLOW
        outcomes[metadata["repeated"].to_numpy().view(np.bool_)] = matching.REPEATED
        examples = Examples(
            build_table([], [], count), rows, metadata["id"], times, np.full(count, np.nan), weights
        )
        masks = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        tables = concatenate_similar_tables(self._tables.pop(count))
        return JoinedEvents(examples, *masks, expired.tick_indices, tables), outcomes

    def get_state(self) -> State:
        parts = {"tables": self._tables, "tickets": self._metadata}
        return {key: queue.get_state() for key, queue in parts.items()} | {
            "schedule": self.timers.get_state()
        }

    def set_state(self, state: State) -> None:
        self._tables.set_state(state["tables"])
        self._metadata.set_state(state["tickets"])
        self.timers.set_state(state["schedule"])
