"""The coordinator's loop, and the shards' directories. Each is an ordinary run directory under `shards/`."""

import contextlib
import logging
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tidemill.cluster.actors import ActorPool, WorkerLostError
from tidemill.cluster.aggregation import MergedEngine, ModelDelta, ShardEngine, ShardStatistics
from tidemill.commands import OperatorCommand
from tidemill.errors import TidemillError
from tidemill.protocols import Observer, SourceProgress
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.process import configure_logging
from tidemill.settings import Settings
from tidemill.settings.operations import SnapshotSettings
from tidemill.store.directory import LOCK_FILE, RunDirectory
from tidemill.store.snapshots import SnapshotStore
from tidemill.store.writer import IDENTITY_FILE
from tidemill_models.types import State

log = logging.getLogger(__name__)

MAX_RESTARTS = 5
_SHARD_DIRECTORY = "shards"
_LOCK_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class ShardSpec:
    """Identifies a shard. A generation is the set of shards that started from one merged snapshot."""

    root_directory: str
    run_id: str
    settings: Settings
    generation: int
    index: int
    shard_count: int

    @property
    def relative_path(self) -> str:
        return f"{_SHARD_DIRECTORY}/{self.generation}-{self.index}"

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(f"{self.root_directory}/{self.relative_path}")

    @contextlib.contextmanager
    def lock_directory(self) -> Iterator[RunDirectory]:
        """In a new actor, lock the shard's directory once the previous actor has released it."""
        configure_logging()
        root, directory = RunDirectory(self.root_directory), self.directory
        if not root.exists(IDENTITY_FILE) or root.read_json(IDENTITY_FILE)["id"] != self.run_id:
            raise TidemillError(
                f"Worker {self.index} cannot see the run in {root}. "
                "With a cluster, --out must be on storage that every node has at that path."
            )
        directory.create_directory()
        try:
            lock = directory.lock(LOCK_FILE, timeout_seconds=_LOCK_TIMEOUT_SECONDS)
        except TimeoutError:
            raise TidemillError(
                f"An earlier worker still holds {directory}. Stop it, and run again."
            ) from None
        with lock:
            yield directory

    def open_checkpoints(self) -> CheckpointManager[ShardEngine]:
        return CheckpointManager(RunRequest(self.directory.path, self.settings), ShardEngine)

    def initialize_engine(self, engine: ShardEngine, merged_snapshot: str) -> None:
        state = SnapshotStore(self.root_directory).read_state(merged_snapshot)
        engine.initialize_shard(state, with_statistics=self.index == 0)


class ShardReport(NamedTuple):
    statistics: ShardStatistics
    record_count: int
    """The records read: in this round of a replay, or in all on Kafka."""
    delta: ModelDelta | None = None
    delta_seconds: float = 0.0
    lag: int | None = None
    latencies: Sequence[float] = ()


class Round(NamedTuple):
    """The input of one merge. Every report has a delta."""

    reports: Sequence[ShardReport]
    commands: Sequence[OperatorCommand]
    is_last: bool


class Coordinator(ABC):
    """Merges the shards' models round by round, and restarts lost workers.

    A subclass decides when a round ends, and in which order its merge becomes durable.
    """

    def __init__(
        self,
        checkpoints: CheckpointManager[MergedEngine],
        observers: Sequence[Observer],
        stop: threading.Event,
    ) -> None:
        self._checkpoints, self._observers, self._stop = checkpoints, observers, stop
        self._failure_count, self._failure_event_count = 0, -1

    @abstractmethod
    def _iterate_rounds(self, pool: ActorPool) -> Iterator[Round]:
        """Start the shards that are not running, then yield each round as it ends."""

    @abstractmethod
    def _commit_round(self, pool: ActorPool, merged_round: Round, update: State) -> None:
        """Send `update` to the shards, and checkpoint if that is due."""

    @abstractmethod
    def _recover(self, pool: ActorPool, lost_index: int) -> int:
        """Replace the actor `lost_index`, and return the count of events that need no reprocessing."""

    def _run_shards(self, worker_class: type, shard_count: int, cpus: float = 1) -> bool:
        """Run the shards to their last round. Return False if stopped before they were scheduled."""
        with ActorPool(worker_class, shard_count, self._checkpoints.settings, cpus=cpus) as pool:
            while True:
                try:
                    if not pool.wait_until_scheduled(self._stop.is_set):
                        return False
                    for ended_round in self._iterate_rounds(pool):
                        self._aggregate(ended_round.reports)
                        deltas = [report.delta for report in ended_round.reports if report.delta]
                        update = self._checkpoints.engine.merge_deltas(deltas, ended_round.commands)
                        self._commit_round(pool, ended_round, update)
                    return True
                except WorkerLostError as error:
                    self._record_failure(error, self._recover(pool, error.index))

    def _aggregate(self, reports: Iterable[ShardReport]) -> None:
        self._checkpoints.engine.aggregate_statistics([report.statistics for report in reports])

    def _record_failure(self, error: WorkerLostError, event_count: int) -> None:
        """Count consecutive failures at the same `event_count`, and raise after `MAX_RESTARTS`."""
        self._failure_count = self._failure_count + 1 if event_count == self._failure_event_count else 1
        self._failure_event_count = event_count
        if self._failure_count > MAX_RESTARTS:
            raise TidemillError(
                f"{error}, and workers have now died {self._failure_count} times with no progress. "
                "Check that the nodes have enough memory. The same command resumes the run."
            ) from None
        log.warning("%s. Recovering.", error)

    def _notify_observers(
        self, progress: SourceProgress, latencies: Sequence[float] = (), *, is_final: bool = False
    ) -> None:
        status = self._checkpoints.publish_status(progress, latencies, is_final)
        for observer in self._observers:
            observer.update(status)

    def _list_shards(self, generation: int, shard_count: int) -> list[ShardSpec]:
        checkpoints = self._checkpoints
        # Only merged snapshots are served, so a shard retains no more than recovery needs.
        retention = SnapshotSettings(keep=3, keep_days=0, max_held=0)
        settings = checkpoints.settings.model_copy(update={"snapshots": retention})
        shared = str(Path(checkpoints.directory.path).resolve()), checkpoints.run_id, settings, generation
        return [ShardSpec(*shared, index, shard_count) for index in range(shard_count)]

    def _remove_generations(self, *, keep: int | None) -> None:
        root = self._checkpoints.directory
        for name in root.list_names(_SHARD_DIRECTORY):
            if name.partition("-")[0] != str(keep):
                shutil.rmtree(root.path / _SHARD_DIRECTORY / name, ignore_errors=True)
