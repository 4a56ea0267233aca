"""The encoded events that the preprocessor passes to the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tidemill.commands import Command
from tidemill.steps import Examples, JsonObject
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.features.rows import NO_ROWS, ColumnValues, SparseRows
from tidemill_models.types import F64, I64, Bools


class EncodedEvents(NamedTuple):
    examples: Examples
    rows: SparseRows
    column_names: list[str]
    column_values: ColumnValues


class LabelledEvents(NamedTuple):
    """Events whose labels are final. Arrays have one entry for each event."""

    events: EncodedEvents
    labels: F64
    """NaN for none."""
    training_labels: F64
    """Also NaN where an event is held out or learning is paused."""
    holdout_mask: Bools | None
    label_rows: I64
    """The stream row at which each label became final."""
    insert_indices: I64 | None = None
    """With late labels, the index of the new event before which each is learned."""
    observed_mask: Bools | None = None
    """With late labels, false where the label is `labels.default`."""
    early_mask: Bools | None = None
    """With late labels, whether a delay bucket has already learned the label."""


class ReleasedRows(NamedTuple):
    """What a learner needs of the events that leave a queue. Arrays have one entry for each event."""

    rows: SparseRows
    labels: F64
    """NaN where an event is not to be learned."""
    weights: F64
    positions: I64
    insert_indices: I64
    """The index of the new event before which each is learned."""

    @staticmethod
    def from_labelled(labelled: LabelledEvents) -> "ReleasedRows":
        (examples, rows, *_), indices = labelled.events, labelled.insert_indices
        assert indices is not None
        return ReleasedRows(rows, labelled.training_labels, examples.weights, examples.rows, indices)

    def split(self, event_count: int) -> tuple["ReleasedRows | None", "ReleasedRows | None"]:
        """Return those that are due by the end of the first `event_count` new events, and the later ones."""
        count = int(np.searchsorted(self.insert_indices, event_count, "right"))

        def select_rows(rows: slice, shift: int) -> "ReleasedRows | None":
            arrays = (
                self.labels[rows],
                self.weights[rows],
                self.positions[rows],
                self.insert_indices[rows] - shift,
            )
            return ReleasedRows(self.rows.take(rows), *arrays) if len(arrays[0]) else None

        return select_rows(slice(count), 0), select_rows(slice(count, None), event_count)


@dataclass
class PreprocessedStep:
    """Without late labels, the labelled events are the new events."""

    now: float | None
    has_events: bool
    """Whether the `Step` had a batch of events. The step itself is not kept, as it holds their raw text."""
    commands: Sequence[Command] = ()
    new_events: EncodedEvents | None = None
    labelled: LabelledEvents | None = None
    early: Sequence[ReleasedRows | None] = ()
    """For each delay bucket, the events that reached its end."""
    source_columns: Mapping[str, I64] = field(default_factory=dict)
    rejected: list[JsonObject] = field(default_factory=list)
    incidents: list[IncidentRecord] = field(default_factory=list)
    continuations: list["PreprocessedStep"] = field(default_factory=list)
    """The step's further events, if they could not all be encoded at once. Each is applied as a step."""
    variants: dict[str, "PreprocessedStep"] = field(default_factory=dict)
    """The same events for each challenger that has features of its own."""

    def release_features(self) -> None:
        """Free the hashed features, which are most of a step's memory and which only the models read."""
        self.early, self.variants = (), {}
        if self.new_events:
            self.new_events = self.new_events._replace(rows=NO_ROWS)
        if self.labelled:
            self.labelled = self.labelled._replace(events=self.labelled.events._replace(rows=NO_ROWS))

    @property
    def has_rows(self) -> bool:
        return bool(self.new_events or self.labelled or any(self.early))
