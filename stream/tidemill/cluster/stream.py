"""`run --workers`: shards that own some partitions each, and keep reading while their models are merged.

Each shard is exactly-once by itself, through its own journal partition. The merged snapshot is derived from
the shards, and recovery needs it only to start new shards when their number changes.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence

import orjson

from tidemill.cluster.actors import ActorPool, connect_to_ray
from tidemill.cluster.aggregation import MergedEngine, validate_mergeable
from tidemill.cluster.coordinator import Coordinator, Round, ShardReport
from tidemill.cluster.partitioning import check_copartitioned
from tidemill.cluster.stream_worker import DeltaKind, ShardAssignment, StreamWorker
from tidemill.concurrency import handle_stop_signals
from tidemill.errors import UsageError
from tidemill.kafka.clients.protocol import LATEST, Client, RetriableKafkaError
from tidemill.kafka.start_offsets import ensure_output_topics, initialize_position
from tidemill.kafka.topics import Shard, require_topic
from tidemill.positions import KafkaPosition, ShardedKafkaPosition, get_kafka_position
from tidemill.protocols import Observer, SourceProgress, Summary
from tidemill.runtime.checkpoints import INCIDENT_FILE, CheckpointManager, RunRequest
from tidemill.runtime.stream import KafkaInput, connect_to_input
from tidemill.runtime.validation import require_position
from tidemill.settings.base import parse_duration
from tidemill.store.snapshots import SnapshotStore
from tidemill_models.drift.incidents import IncidentDeduplicator
from tidemill_models.types import State

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
_MERGE_GROWTH_FACTOR = 1.5
"""Shards are also merged whenever the event count has grown by this factor."""
_INITIAL_MERGES = 5
_PARTITION_CHECK_SECONDS = 300.0


def run_on_ray(
    request: RunRequest, kafka_input: KafkaInput, observers: Sequence[Observer], worker_count: int
) -> Summary:
    """Learn from Kafka with `worker_count` actors, until a signal or the idle timeout."""
    validate_mergeable(request.settings)
    with connect_to_input(kafka_input, request.settings) as client:
        partition_count = min(
            require_topic(client, topic).partition_count for topic in kafka_input.topics.values()
        )
        if worker_count > partition_count:
            raise UsageError(
                f"{worker_count} workers need as many partitions, but the input has {partition_count}. "
                "Lower --workers, or add partitions."
            )
        with CheckpointManager(request, MergedEngine) as checkpoints:
            try:
                _validate_run(client, checkpoints, kafka_input, worker_count)
            except UsageError:
                if checkpoints.position is None:
                    checkpoints.discard_snapshots()
                raise
            with connect_to_ray(checkpoints.settings, worker_count), handle_stop_signals() as stop:
                KafkaCoordinator(checkpoints, observers, stop, client, kafka_input).run(worker_count)
            return checkpoints.get_summary(checkpoints.position)


def _validate_run(
    client: Client, checkpoints: CheckpointManager[MergedEngine], kafka_input: KafkaInput, worker_count: int
) -> None:
    validate_mergeable(checkpoints.settings)
    position = require_position(checkpoints, ShardedKafkaPosition)
    kafka_input.validate(checkpoints.settings, get_kafka_position(position))
    if position is None and checkpoints.engine.pending_count:
        raise UsageError(
            "The run in --from has events that wait for their labels, and these cannot be divided between "
            "workers. Go live from it without --workers, or start the workers without --from."
        )
    if kafka_input.label_topic and worker_count > 1:
        check_copartitioned(client, kafka_input.topics, checkpoints.settings)


class KafkaCoordinator(Coordinator):
    """Merges shards asynchronously. A lost worker recovers from its own journal while the others continue."""

    def __init__(
        self,
        checkpoints: CheckpointManager[MergedEngine],
        observers: Sequence[Observer],
        stop: threading.Event,
        client: Client,
        kafka_input: KafkaInput,
    ) -> None:
        super().__init__(checkpoints, observers, stop)
        self._client, self._input = client, kafka_input
        saved = require_position(checkpoints, ShardedKafkaPosition)
        self._deduplicator = IncidentDeduplicator(saved.incidents if saved else None)
        self._merge_count = saved.merge_count if saved else 0
        self._needs_full_models = True
        """Whether some delta was never merged, so that only full models show the shards' changes."""

    @property
    def _position(self) -> ShardedKafkaPosition:
        assert isinstance(self._checkpoints.position, ShardedKafkaPosition)
        return self._checkpoints.position

    def run(self, worker_count: int) -> None:
        shard_count = self._position.shard_count if self._checkpoints.position else 0
        if shard_count not in (0, worker_count) and self._input.label_topic:
            log.info(
                "Events wait for their labels in %d shards, which share %d CPUs.", shard_count, worker_count
            )
        elif shard_count != worker_count:
            if shard_count and not self._run_generation(cpus=0, recover_only=True):
                return
            self._start_generation(worker_count)
        cpus = min(1, math.floor(100 * worker_count / self._position.shard_count) / 100)
        self._run_generation(cpus, recover_only=False)
        self._notify_observers(SourceProgress(lag=0, is_finished=not self._stop.is_set()), is_final=True)
        if not self._stop.is_set():
            self._checkpoints.engine.preprocessor.validate_input()

    def _run_generation(self, cpus: float, *, recover_only: bool) -> bool:
        self._shards = self._list_shards(self._position.generation, self._position.shard_count)
        self._unstarted_indices, self._recover_only = set(range(len(self._shards))), recover_only
        return self._run_shards(StreamWorker, len(self._shards), cpus)

    def _start_generation(self, shard_count: int) -> None:
        """Any earlier shards have stopped at their last commit, and the merged snapshot holds them all."""
        client, checkpoints, settings = self._client, self._checkpoints, self._checkpoints.settings
        names, combined = (
            self._input.get_names(settings, checkpoints.run_id),
            get_kafka_position(checkpoints.position),
        )
        generation = self._position.generation + 1 if combined else 1
        if combined is None:
            parent = get_kafka_position(checkpoints.parent_position)
            shard = Shard(
                count=require_topic(client, self._input.topic).partition_count, reads_all_partitions=True
            )
            combined = initialize_position(client, self._input.topics, names, settings.kafka, shard, parent)
            ensure_output_topics(client, names, self._input.topic)
        if (partition_count := require_topic(client, names.journal).partition_count) < shard_count:
            raise UsageError(
                f"The journal {names.journal} has {partition_count} partitions. Give it {shard_count}, "
                "one for each worker."
            )
        # Each shard's journal starts after everything that earlier generations wrote to that partition.
        journal_ends = sorted(client.list_offsets(names.journal, range(shard_count), LATEST).items())
        starts = [_split_position(combined, index, shard_count, end) for index, end in journal_ends]
        self._deduplicator.clear_shard_ids()
        self._save_position(combined, generation, [0] * shard_count, starts)
        self._remove_generations(keep=None)

    def _recover(self, pool: ActorPool, lost_index: int) -> int:
        pool.replace_actor(lost_index)
        self._unstarted_indices.add(lost_index)
        return self._checkpoints.engine.event_count

    def _iterate_rounds(self, pool: ActorPool) -> Iterator[Round]:
        calls, starts, merged_snapshot = {}, self._position.starts, self._checkpoints.store.list_names()[-1]
        for index in sorted(self._unstarted_indices):
            start = (merged_snapshot, starts[index]) if starts else None
            assignment = ShardAssignment(self._shards[index], self._input, start, self._recover_only)
            calls[index] = pool.call_actor(index, "start_shard", assignment)
        self._unstarted_indices.clear()
        for index, call in calls.items():
            pool.get_result(index, call)
        if not self._recover_only:
            yield from self._poll_shards(pool)
        yield Round(pool.call_all("finish_shard"), (), is_last=True)

    def _poll_shards(self, pool: ActorPool) -> Iterator[Round]:
        """Yield a round whenever a merge is due, until a signal or the idle timeout."""
        checkpoints, engine, idle_timeout = (
            self._checkpoints,
            self._checkpoints.engine,
            self._input.idle_timeout_seconds,
        )
        interval_seconds = parse_duration(checkpoints.settings.cluster.merge_every)
        active_at = merged_at = checked_at = time.monotonic()
        record_count, merged_event_count, checked_label_count, is_due = -1, 0, 0, True
        while not self._stop.is_set():
            reports, now = self._collect_reports(pool, "incremental" if is_due else None), time.monotonic()
            if reports is None:
                active_at = now
                continue
            if is_due:
                yield Round(reports, checkpoints.list_commands(), is_last=False)
                merged_at, merged_event_count = now, engine.event_count
            else:
                self._aggregate(reports)
            progress = SourceProgress(lag=sum(report.lag or 0 for report in reports))
            self._notify_observers(progress, [seconds for report in reports for seconds in report.latencies])
            record_count, previous_count = sum(report.record_count for report in reports), record_count
            if record_count != previous_count or any(report.lag != 0 for report in reports):
                active_at = now
            elif idle_timeout is not None and now - active_at >= idle_timeout:
                return
            # Topics that were empty at the start are checked as soon as they have records.
            label_count = engine.preprocessor.label_validator.record_count
            if label_count > 4 * checked_label_count or now - checked_at >= _PARTITION_CHECK_SECONDS:
                checked_at, checked_label_count = now, label_count
                if self._input.label_topic and len(self._shards) > 1:
                    # The shards retry during an outage, and the check is repeated.
                    with contextlib.suppress(RetriableKafkaError):
                        check_copartitioned(self._client, self._input.topics, checkpoints.settings)
            self._stop.wait(min(_POLL_INTERVAL_SECONDS, interval_seconds))
            is_due = (
                time.monotonic() - merged_at >= interval_seconds
                or engine.event_count > merged_event_count * _MERGE_GROWTH_FACTOR
                or bool(checkpoints.list_commands())
            )

    def _collect_reports(self, pool: ActorPool, kind: DeltaKind | None) -> list[ShardReport] | None:
        """Return None if a shard is recovering. The deltas are all incremental or all full."""
        if kind and self._needs_full_models:
            kind = "full"
        self._needs_full_models |= kind is not None
        # Samples and names are expensive to copy. Snapshots need them, as does a new run's dashboard.
        needs_sample = self._merge_count < _INITIAL_MERGES or self._checkpoints.is_snapshot_due(time.time())
        reports = pool.call_all("get_report", kind, kind is not None and needs_sample)
        if not all(reports):
            return None
        if kind == "incremental" and any(report.delta.is_full for report in reports):
            return self._collect_reports(pool, kind)
        return reports

    def _commit_round(self, pool: ActorPool, merged_round: Round, update: State) -> None:
        checkpoints, (reports, commands, is_last) = self._checkpoints, merged_round
        deltas = [report.delta for report in reports if report.delta]
        has_changed = bool(commands) or any(delta.trained_row_count or delta.is_full for delta in deltas)
        self._merge_count += has_changed
        has_new_events = checkpoints.engine.event_count != checkpoints.saved_event_count
        is_due = checkpoints.is_snapshot_due(time.time()) and has_new_events
        # A command is durable before any shard applies it.
        if is_last or commands or (is_due and reports[0].statistics.encoder_state) or self._position.starts:
            self._save_checkpoint()
        if has_changed and not is_last:
            pool.call_all("apply_update", update)
        self._needs_full_models = False

    def _save_checkpoint(self) -> None:
        incidents, sizes, positions = [], [], []
        for shard, offset in zip(self._shards, self._position.incident_bytes, strict=True):
            header = SnapshotStore(shard.directory).list_headers()[-1]
            assert isinstance(header.position, KafkaPosition)
            positions.append(header.position)
            sizes.append(max(offset, header.incident_bytes))
            with shard.directory.open(INCIDENT_FILE) as file:
                file.seek(offset)
                incidents += [
                    (shard.index, orjson.loads(line)) for line in file.read(sizes[-1] - offset).splitlines()
                ]
        minute = int(time.time() // 60)  # A shard reports an incident with its next snapshot.
        self._checkpoints.incident_sink.write(self._deduplicator.deduplicate(incidents, minute))
        self._save_position(_combine_positions(positions), self._position.generation, sizes, [])

    def _save_position(
        self, combined: KafkaPosition, generation: int, incident_bytes: list[int], starts: list[KafkaPosition]
    ) -> None:
        position = ShardedKafkaPosition(
            combined=combined,
            generation=generation,
            shard_count=len(incident_bytes),
            starts=starts,
            incident_bytes=incident_bytes,
            incidents=self._deduplicator.get_state(),
            merge_count=self._merge_count,
        )
        self._checkpoints.save_snapshot(position)
        self._checkpoints.wait()


def _split_position(
    position: KafkaPosition, index: int, shard_count: int, journal_offset: int
) -> KafkaPosition:
    topics = {}
    for role, topic in position.topics.items():
        offsets = {
            partition: end for partition, end in topic.offsets.items() if partition % shard_count == index
        }
        topics[role] = topic.model_copy(update={"offsets": offsets})
    counts = {} if index == 0 else {"gap_count": 0, "lost_count": 0}
    return position.model_copy(
        update={"topics": topics, "step": 0, "journal_offset": journal_offset, **counts}
    )


def _combine_positions(positions: Sequence[KafkaPosition]) -> KafkaPosition:
    topics = {}
    for role, topic in positions[0].topics.items():
        offsets = dict(pair for position in positions for pair in position.topics[role].offsets.items())
        topics[role] = topic.model_copy(update={"offsets": offsets})
    counts = {
        name: sum(getattr(position, name) for position in positions) for name in ("gap_count", "lost_count")
    }
    return positions[0].model_copy(update={"topics": topics, "step": 0, "journal_offset": 0, **counts})
