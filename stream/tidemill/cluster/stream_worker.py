"""The actor for one shard of a live run: a `StreamJob` on a thread, which merges between steps."""

import itertools
import queue
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Literal, NamedTuple

from tidemill.cluster.aggregation import ShardEngine
from tidemill.cluster.coordinator import ShardReport, ShardSpec
from tidemill.commands import Merge
from tidemill.errors import TidemillError
from tidemill.kafka.topics import Shard
from tidemill.positions import KafkaPosition
from tidemill.protocols import RunStatus
from tidemill.runtime.checkpoints import MERGE_DIRECTORY
from tidemill.runtime.process import tune_process
from tidemill.runtime.stream import KafkaInput, StreamJob, connect_to_input
from tidemill.store import archive
from tidemill.store.snapshots import SnapshotStore
from tidemill_models.types import State

DeltaKind = Literal["incremental", "full"]

_MAX_CLOCK_SKEW_SECONDS = 60
_REPORT_TIMEOUT_SECONDS = 5.0
_MAX_LATENCIES = 10_000


class ShardAssignment(NamedTuple):
    shard: ShardSpec
    kafka_input: KafkaInput
    start: tuple[str, KafkaPosition] | None
    """For a new shard, the name of the merged snapshot and the position to start from."""
    recover_only: bool
    """Whether to stop as soon as the journal has been replayed."""


class StreamWorker:
    """An update is stored in the shard's directory, and journalled as a `Merge` that names its file."""

    def start_shard(self, assignment: ShardAssignment) -> None:
        self._assignment, self._directory = assignment, assignment.shard.directory
        self._initialize_directory(assignment)
        tune_process()
        self._request_queue: queue.SimpleQueue[tuple[DeltaKind | None, bool, Future[ShardReport]]] = (
            queue.SimpleQueue()
        )
        self._merge_queue: queue.SimpleQueue[tuple[object, Merge]] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._recovered_engine: ShardEngine | None = None
        self._lag: int | None = None
        self._latencies: list[float] = []
        self._job = ThreadPoolExecutor(1, "tidemill-shard").submit(self._run_job)

    def get_report(self, kind: DeltaKind | None, with_sample: bool) -> ShardReport | None:
        """Return a report with a delta of `kind`, or None while the shard is recovering."""
        report: Future[ShardReport] = Future()
        self._request_queue.put((kind, with_sample, report))
        futures: list[Future[Any]] = [report, self._job]
        wait(futures, _REPORT_TIMEOUT_SECONDS, FIRST_COMPLETED)
        if self._job.done():
            self._job.result()
        return None if report.cancel() else report.result()

    def apply_update(self, update: State) -> None:
        tracker, version = self._last_delta
        since = {"weights": tracker.get_baseline(update["weights"]), "version": version}
        name, oldest = f"{time.time_ns()}.zip", SnapshotStore(self._directory).list_headers()[0]
        with self._directory.write_atomically(f"{MERGE_DIRECTORY}/{name}") as file:
            archive.write_archive(file, oldest, update | {"since": since})
        tracker.record_update(update["weights"])
        self._merge_queue.put((tracker, Merge(file=name)))
        # A merge is applied before the next delta, so it is obsolete once the next predates every snapshot.
        for obsolete, successor in itertools.pairwise(self._directory.list_names(MERGE_DIRECTORY)):
            if int(successor.removesuffix(".zip")) / 1e9 < oldest.time - _MAX_CLOCK_SKEW_SECONDS:
                self._directory.remove(f"{MERGE_DIRECTORY}/{obsolete}")

    def finish_shard(self) -> ShardReport:
        """Wait for the job's last snapshot, and return a report that covers only committed steps."""
        if not self._assignment.recover_only:
            self._stop.set()
        self._job.result()
        if self._assignment.recover_only and self._checkpoints.engine is not self._recovered_engine:
            # It has reloaded a snapshot, which its journal may be ahead of.
            raise TidemillError(
                "Kafka failed while the workers were being changed. Run the same command again."
            )
        return self._build_report("full", with_sample=True)

    def update(self, status: RunStatus) -> None:
        self._lag = status.progress.lag
        self._latencies = [*self._latencies, *status.latencies][-_MAX_LATENCIES:]

    def _initialize_directory(self, assignment: ShardAssignment) -> None:
        shard = assignment.shard
        with shard.lock_directory() as directory:
            if any(header.position for header in SnapshotStore(directory).list_headers()):
                return
        if assignment.start is None:
            raise TidemillError(
                f"{directory} has lost its snapshots. Restore it, or continue from the merged model with "
                f"a new --out, --from {shard.root_directory} and kafka.take_over=true."
            )
        with shard.open_checkpoints() as checkpoints:
            shard.initialize_engine(checkpoints.engine, assignment.start[0])
            checkpoints.save_snapshot(assignment.start[1])
        for name in SnapshotStore(directory).list_names()[:-1]:  # Falling back to these would restart it.
            directory.remove(f"snapshots/{name}")

    def _run_job(self) -> None:
        spec, kafka_input = (
            self._assignment.shard,
            self._assignment.kafka_input._replace(idle_timeout_seconds=None),
        )
        shard = Shard(spec.index, spec.shard_count, spec.run_id)
        with (
            connect_to_input(kafka_input, spec.settings) as client,
            spec.open_checkpoints() as self._checkpoints,
        ):
            arguments = client, self._checkpoints, kafka_input, [self]
            StreamJob(*arguments, shard=shard, poll_shard_commands=self._poll_commands).run(self._stop)

    def _poll_commands(self) -> list[Merge]:
        """Serve one queued merge or report request. It runs between steps, on the engine's thread."""
        engine = self._checkpoints.engine
        if engine is not self._recovered_engine:
            self._recovered_engine, self._lag = engine, None
            engine.start_tracking(is_synchronized=False)
        if self._assignment.recover_only:
            self._stop.set()
        if not self._merge_queue.empty():
            tracker, merge = self._merge_queue.get()
            return [merge] if tracker is engine.tracker else []  # A recovery invalidates the earlier delta.
        if not self._request_queue.empty():
            kind, with_sample, report = self._request_queue.get()
            if report.set_running_or_notify_cancel():
                try:
                    report.set_result(self._build_report(kind, with_sample))
                except Exception as error:
                    report.set_exception(error)
        return []

    def _build_report(self, kind: DeltaKind | None, with_sample: bool) -> ShardReport:
        engine, latencies, self._latencies = self._checkpoints.engine, self._latencies, []
        if kind == "full":
            engine.start_tracking(is_synchronized=False)
        statistics, delta = engine.get_shard_statistics(with_sample=with_sample), None
        if kind:
            self._last_delta, delta = (engine.tracker, engine.version), engine.get_delta()
        record_count = engine.event_count + engine.preprocessor.label_validator.record_count
        return ShardReport(statistics, record_count, delta, lag=self._lag, latencies=latencies)
