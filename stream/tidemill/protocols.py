"""The interfaces between the runner, its sources and committers, and whatever reads a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, Required, TypedDict, TypeVar

import pyarrow as pa

from tidemill.commands import Command
from tidemill.positions import Position
from tidemill.settings import Settings
from tidemill.steps import JsonObject, Output, Step
from tidemill_models.learners.protocol import Predictions

Cursor = TypeVar("Cursor")


class SourceProgress(NamedTuple):
    fraction: float | None = None
    """The fraction of a finite input that has been read."""
    lag: int | None = None
    """The consumer lag of a live source, in offsets."""
    is_finished: bool = False


@dataclass(frozen=True)
class Poll(Generic[Cursor]):
    """Steps that are committed together or not at all."""

    steps: Iterable[Step]
    cursor: Cursor
    """What the committer needs in order to resume after these steps."""
    time: float
    """When they were read, in epoch seconds."""


class Source(Protocol[Cursor]):
    """An ordered input. Only the runner's thread calls it."""

    def poll(self, timeout_seconds: float, commands: Sequence[Command]) -> Poll[Cursor] | None:
        """Return the next steps, which carry `commands`, or None if there are no records or commands."""

    def get_progress(self) -> SourceProgress: ...


class Committer(Protocol[Cursor]):
    """Makes output durable. A snapshot may hold a step only after `flush` has covered it."""

    def recover(self) -> Iterator[Step]:
        """Yield the steps that were committed after the loaded snapshot. Their output is not added again."""

    def add(self, poll: Poll[Cursor], outputs: Sequence[Output]) -> None:
        """Write the `outputs` of the steps of `poll`."""

    def flush(self) -> Position:
        """Commit everything that was added, and return the position to resume from."""

    def is_snapshot_required(self) -> bool:
        """Return whether recovery needs a snapshot now, whatever the schedule."""

    def prune(self, oldest_position: Position | None) -> None:
        """Delete recovery data from before the oldest retained snapshot."""

    def pop_latencies(self) -> list[float]:
        """Return the seconds from reading to writing, for each poll written since the last call."""


class Summary(TypedDict, total=False):
    """The content of summary.json. The task's metrics, such as `log_loss`, are further keys."""

    events: Required[int]
    learned: Required[int]
    rejected: Required[int]
    model_version: Required[int]
    paused: Required[bool]
    sampling_rate: float | None
    loss_name: str
    base_rate: JsonObject
    recent: JsonObject
    warmup_count: int
    events_since_label: int
    frozen: JsonObject
    label_run: JsonObject
    holdout: JsonObject
    drift: JsonObject
    labels: JsonObject
    classes: list[str]
    champion: str
    challengers: dict[str, JsonObject]
    promotions: list[JsonObject]
    rejected_by_reason: dict[str, int]
    duplicates: int
    column_kinds: dict[str, str]
    positive: JsonObject
    served: JsonObject
    changes: list[JsonObject]
    path: JsonObject


class Predictor(Protocol):
    """A model that scores and explains flattened tables without learning."""

    def predict(self, table: pa.RecordBatch) -> Predictions: ...

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        """Return, for each row, the `count` columns with the largest effect on its margin."""

    def get_top_features(self, count: int) -> list[JsonObject]: ...

    def get_curves(self, count: int) -> list[JsonObject]:
        """Return the partial effects of the `count` most important numeric columns."""

    def count_nonzeros(self) -> int: ...


class RunReader(Protocol):
    """Read access to a running or stored model. Each method computes its result when it is called."""

    @property
    def settings(self) -> Settings: ...

    @property
    def event_count(self) -> int: ...

    def get_summary(self) -> Summary: ...

    def get_join_usage(self) -> JsonObject:
        """Return the label join's memory and disk usage, which is empty without late labels."""

    def get_charts(self, feature_count: int) -> JsonObject:
        """Return the metric histories, and the histograms of the `feature_count` most drifted features."""

    def get_predictor(self) -> Predictor: ...


class RunStatus(NamedTuple):
    run: RunReader
    """Valid only during the call that receives it."""
    progress: SourceProgress = SourceProgress()
    latencies: Sequence[float] = ()
    """Seconds from reading to writing, for each poll since the last update."""
    last_snapshot_time: float | None = None
    """In epoch seconds."""
    is_final: bool = False
    hold_reason: str | None = None
    """Why the newest snapshot was not promoted, if it was not."""


class Observer(Protocol):
    def update(self, status: RunStatus) -> None:
        """Receive `status` on the engine's thread, between steps: a few times a second, and at the end."""
