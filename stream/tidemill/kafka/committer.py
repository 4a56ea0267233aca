"""The commit order that gives exactly-once output:

1. The engine processes a step, in memory only.
2. One transaction commits the step's output and its manifest.
3. Only then may a snapshot hold the step.
4. The journal is truncated only below the oldest retained snapshot.

So Kafka may be ahead of the snapshots, and memory ahead of Kafka, but never the reverse.
A failed transaction is repeated from memory if the journal shows that nothing else was committed.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tidemill.commands import Skip
from tidemill.concurrency import Clock
from tidemill.kafka.clients.protocol import RetriableKafkaError
from tidemill.kafka.journal import Journal, Manifest, OutputMessages
from tidemill.kafka.messages import serialize_output
from tidemill.kafka.source import KafkaCursor, KafkaSource
from tidemill.kafka.topics import TopicNames
from tidemill.positions import KafkaPosition, Position, TopicOffsets
from tidemill.protocols import Poll
from tidemill.steps import Output, Step

log = logging.getLogger(__name__)

# The engine may queue steps up to these limits. A transaction has a fixed cost, so with a backlog it does.
_MAX_TRANSACTION_RECORDS, _MAX_TRANSACTION_STEPS, _MAX_TRANSACTION_SECONDS = 32_768, 256, 0.25
_GROUP_OFFSETS_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 0.1
MAX_RECOVERY_STEPS = 10_000


class _QueuedStep(NamedTuple):
    manifest: Manifest
    position: KafkaPosition
    """After the step, with no journal offset yet."""
    outputs: Sequence[Output]
    added_at: float


class KafkaCommitter:
    """Commits on a background thread, one transaction at a time, starting from a snapshot's `position`.

    A transaction has all the steps that are queued when it starts, so a slow one delays only the next.
    A failed transaction is retried for `retry_seconds`, which spares the run a recovery from its snapshot.
    """

    def __init__(
        self,
        journal: Journal,
        source: KafkaSource,
        names: TopicNames,
        position: KafkaPosition,
        clock: Clock = time,
        *,
        id_from_key: bool = False,
        retry_seconds: float = 0.0,
    ) -> None:
        self._retry_seconds = retry_seconds
        self._serialize = partial(serialize_output, names=names, id_from_key=id_from_key)
        self._journal, self._source, self._clock = journal, source, clock
        self.committed_position = self.processed_position = position
        self._flushed_step = self._group_offsets_step = position.step
        self._group_offsets_at = -_GROUP_OFFSETS_INTERVAL_SECONDS
        self._has_skipped_gap = self.has_committed = False
        self._queue: deque[_QueuedStep] = deque()
        self._latencies: list[float] = []
        self._executor = ThreadPoolExecutor(1, "tidemill-commit")
        self._in_flight: Future[None] | None = None

    def recover(self) -> Iterator[Step]:
        position = self.committed_position
        for manifest, offset in self._journal.read_manifests(position):
            yield from self._source.replay_manifest(manifest)
            position = manifest.advance_position(position, offset)
        self.committed_position = self.processed_position = self._source.finish_recovery(position)
        self._has_skipped_gap, self._group_offsets_step = self.committed_position != position, position.step

    def add(self, poll: Poll[KafkaCursor], outputs: Sequence[Output]) -> None:
        now, cursor = self._clock.monotonic(), poll.cursor
        if outputs:
            row_counts: Counter[str] = Counter()
            for output in outputs:
                row_counts.update(output.processed_row_counts)
            commands = [*cursor.commands, *([Skip(row_limits=row_counts)] if row_counts else [])]
            step = self.processed_position.step + 1
            manifest = Manifest(step=step, now=poll.time, ranges=cursor.ranges, commands=commands)
            self.processed_position = manifest.advance_position(self.processed_position, -1)
            self._queue.append(_QueuedStep(manifest, self.processed_position, outputs, now))
        if not outputs or _is_full(self._queue.copy(), now):
            self._wait()
        elif cursor.has_backlog:
            return
        self._start_commit()

    def flush(self) -> KafkaPosition:
        self._start_commit(force_group_offsets=True)
        self._wait()
        self._flushed_step, self._has_skipped_gap = self.committed_position.step, False
        return self.committed_position

    def is_snapshot_required(self) -> bool:
        return (
            self._has_skipped_gap or self.processed_position.step - self._flushed_step >= MAX_RECOVERY_STEPS
        )

    def prune(self, oldest_position: Position | None) -> None:
        if isinstance(oldest_position, KafkaPosition):
            self._in_flight = self._executor.submit(
                self._journal.delete_records, oldest_position.journal_offset
            )

    def pop_latencies(self) -> list[float]:
        latencies, self._latencies = self._latencies, []
        return latencies

    def close(self) -> None:
        self._executor.shutdown()
        self._journal.close()

    def _start_commit(self, force_group_offsets: bool = False) -> None:
        self._in_flight = self._executor.submit(self._commit_queue, self._in_flight, force_group_offsets)

    def _wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def _commit_queue(self, previous: Future[None] | None, force_group_offsets: bool) -> None:
        """Group offsets serve only lag dashboards, so they are sent less often than steps."""
        if previous:
            previous.result()  # Nothing is committed after a failed transaction.
        steps = [self._queue.popleft() for _ in range(len(self._queue))]
        now, group_offsets = self._clock.monotonic(), {}
        position = steps[-1].position if steps else self.committed_position
        is_due = force_group_offsets or now - self._group_offsets_at >= _GROUP_OFFSETS_INTERVAL_SECONDS
        if is_due and self._group_offsets_step < position.step:
            self._group_offsets_step, self._group_offsets_at = position.step, now
            group_offsets = position.topics
        if steps or group_offsets:
            outputs = [output for step in steps for output in step.outputs]
            self._commit([step.manifest for step in steps], outputs, group_offsets)

    def _commit(
        self, manifests: list[Manifest], outputs: list[Output], group_offsets: dict[str, TopicOffsets]
    ) -> None:
        position = self.committed_position
        messages = [part for output in outputs for part in self._serialize(output, position=position)]
        try:
            offset = self._journal.commit(manifests, messages, group_offsets)
        except RetriableKafkaError as error:
            log.warning("%s Retrying the transaction.", error)
            offset = self._retry_commit(manifests, messages)
        if manifests:
            self.committed_position = manifests[-1].advance_position(position, offset)
            self.has_committed = True
            now = self._clock.time()
            self._latencies.extend(now - manifest.now for manifest in manifests)

    def _retry_commit(self, manifests: list[Manifest], messages: list[OutputMessages]) -> int:
        """Fence the failed producer, which settles its transaction, and commit again if that was aborted."""
        deadline = time.monotonic() + self._retry_seconds
        while True:
            try:
                committed = list(self._journal.read_manifests(self.committed_position))
                if not committed:
                    return self._journal.commit(manifests, messages, {})
                break
            except RetriableKafkaError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_INTERVAL_SECONDS)
        if [manifest for manifest, _ in committed] != manifests:
            raise RetriableKafkaError("The journal has steps that another process committed.")
        return committed[-1][1]


def _is_full(steps: Sequence[_QueuedStep], now: float) -> bool:
    record_count = sum(item.record_count for step in steps for item in step.manifest.ranges.values())
    has_expired = any(now - step.added_at >= _MAX_TRANSACTION_SECONDS for step in steps)
    return has_expired or record_count >= _MAX_TRANSACTION_RECORDS or len(steps) >= _MAX_TRANSACTION_STEPS
