"""The journal topic, and the transactions that commit a step's output together with its manifest."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from tidemill.commands import Command, StoredModel
from tidemill.errors import TidemillError
from tidemill.kafka.clients.protocol import (
    EARLIEST,
    LATEST,
    TRANSACTION_TIMEOUT_SECONDS,
    AuthorizationError,
    Client,
    Producer,
    RetriableKafkaError,
)
from tidemill.kafka.topics import TopicNames, find_topic
from tidemill.kafka.union import group_by_topic
from tidemill.positions import KafkaPosition, TopicOffsets

log = logging.getLogger(__name__)

EVENTS, LABELS = "events", "labels"
"""The roles of the input topics."""
_REMEDY = "To keep its model, start a new --out with --from this directory and kafka.take_over=true."


class FencedError(TidemillError):
    """Another process now writes this run's output."""


class OffsetRange(StoredModel):
    """A step's records from one topic: those from the previous step's offsets up to `next_offsets`."""

    next_offsets: TopicOffsets
    record_count: int = 0
    checksum: int = 0
    drained: bool = False


class Manifest(StoredModel):
    """Everything that is needed to repeat a step."""

    kind: Literal["step"] = "step"
    step: int
    now: float
    ranges: dict[str, OffsetRange]
    commands: list[Command]

    def advance_position(self, position: KafkaPosition, offset: int) -> KafkaPosition:
        """Return `position` after this step, whose manifest is at `offset` in the journal."""
        topics = {role: offset_range.next_offsets for role, offset_range in self.ranges.items()}
        return position.model_copy(update={"topics": topics, "step": self.step, "journal_offset": offset})


class WriterMarker(StoredModel):
    """Names the process that writes the journal from this offset on."""

    kind: Literal["marker"] = "marker"
    process: str
    successor: str | None = None
    """The id of the run that took over the output topics, if any."""


_ENTRY: TypeAdapter[Manifest | WriterMarker] = TypeAdapter(
    Annotated[Manifest | WriterMarker, Field(discriminator="kind")]
)


class OutputMessages(NamedTuple):
    topic: str
    values: Sequence[bytes]
    keys: Sequence[bytes | None] | None = None


class Journal:
    """The `partition` of a run's journal that one shard writes, under the identity `marker`."""

    def __init__(self, client: Client, names: TopicNames, partition: int, marker: WriterMarker) -> None:
        self._client, self._names, self._partition, self._marker = client, names, partition, marker
        self._producer: Producer | None = None
        self._has_written = False
        self._can_delete = True

    def read_manifests(self, position: KafkaPosition) -> Iterator[tuple[Manifest, int]]:
        """Become the only writer, then yield each manifest after `position`, with its offset."""
        self._check_before_fencing(position)
        step, marker_offset, topic = position.step, self.fence_writers(), self._names.journal
        if marker_offset < position.journal_offset:
            raise TidemillError(
                f"The journal {topic} has lost its latest entries: it ends at offset {marker_offset}, "
                f"and the snapshot is at {position.journal_offset}. {_REMEDY}"
            )
        for entry, offset in self._read_entries(position.journal_offset, marker_offset + 1):
            if isinstance(entry, WriterMarker):
                self._check_not_replaced(entry)
            elif entry.step > position.step:
                step += 1
                if entry.step != step:
                    raise TidemillError(f"The journal {topic} lacks step {step}. {_REMEDY}")
                yield entry, offset

    def fence_writers(self) -> int:
        """Fence any earlier writer and commit a marker. Nothing more can commit below the returned offset."""
        self.close()
        self._producer = self._client.create_producer(self._names.get_transactional_id(self._partition))
        self._producer.init_transactions()
        offset = self.commit([self._marker], [], {})
        self._has_written = True
        return offset

    def commit(
        self,
        entries: Sequence[Manifest | WriterMarker],
        outputs: Sequence[OutputMessages],
        group_offsets: Mapping[str, TopicOffsets],
    ) -> int:
        """Commit all three in one transaction. Return the last entry's offset, or -1 if there is none."""
        producer, topic = self._producer, self._names.journal
        assert producer is not None
        producer.begin_transaction()
        # The journal is written first, so its partition joins the transaction with the first output's.
        offsets = [
            producer.send_tracked(topic, self._partition, _ENTRY.dump_json(entry)) for entry in entries
        ]
        for messages in outputs:
            producer.send(*messages)
        if by_topic := {
            topic: group
            for item in group_offsets.values()
            for topic, group in group_by_topic(item.topic, item.offsets).items()
        }:
            producer.send_offsets(self._names.group, by_topic)
        producer.commit_transaction()
        return offsets[-1]() if offsets else -1

    def find_last_manifest(self, end_offset: int) -> Manifest | None:
        first_offset, lookback = self._get_offset(EARLIEST), 256
        while True:
            entries = self._read_entries(max(first_offset, end_offset - lookback), end_offset)
            manifests = [entry for entry, _ in entries if isinstance(entry, Manifest)]
            if manifests or end_offset - lookback <= first_offset:
                return manifests[-1] if manifests else None
            lookback *= 16

    def delete_records(self, end_offset: int) -> None:
        """Delete the entries below `end_offset`, if the broker permits it."""
        try:
            if self._can_delete and end_offset:
                self._client.delete_records(self._names.journal, self._partition, end_offset)
        except RetriableKafkaError:
            pass  # The next snapshot deletes these entries too.
        except TidemillError as error:
            self._can_delete = False
            cause = "the DELETE permission" if isinstance(error, AuthorizationError) else "DeleteRecords"
            log.warning("Without %s, the journal %s will keep growing.", cause, self._names.journal)

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.close()

    def _check_before_fencing(self, position: KafkaPosition) -> None:
        """A process that cannot recover must not fence the one that is running."""
        topic, required_offset = self._names.journal, position.journal_offset
        if find_topic(self._client, topic) is None:
            raise TidemillError(f"The journal {topic} does not exist on this cluster. {_REMEDY}")
        first_offset, end_offset = self._get_offset(EARLIEST), self._get_offset(LATEST)
        if self._has_written and required_offset <= end_offset:
            # Kafka reports a timed-out transaction as a fence. Only the journal distinguishes them.
            entries = self._read_entries(max(first_offset, required_offset), end_offset)
            markers = [entry for entry, _ in entries if isinstance(entry, WriterMarker)]
            for marker in markers:
                self._check_not_replaced(marker)
            if first_offset > required_offset or (markers and markers[-1] != self._marker):
                raise FencedError(
                    "Another process has taken over this run, so this one stops. Nothing is lost."
                )
        if first_offset > required_offset:
            raise TidemillError(
                f"The journal {topic} starts at offset {first_offset}, but the snapshot requires offset "
                f"{required_offset}. The snapshot is stale or the topic was truncated. {_REMEDY}"
            )

    def _check_not_replaced(self, marker: WriterMarker) -> None:
        if marker.successor:
            raise FencedError(
                f"The run {marker.successor} has taken over {self._names.predictions}, so this run ends. "
                f"{_REMEDY}"
            )

    def _get_offset(self, timestamp: int) -> int:
        return self._client.list_offsets(self._names.journal, [self._partition], timestamp)[self._partition]

    def _read_entries(self, start: int, end: int) -> Iterator[tuple[Manifest | WriterMarker, int]]:
        accessors, topic = self._client.accessors, self._names.journal
        with contextlib.closing(self._client.create_consumer(topic)) as consumer:
            consumer.assign_partitions({self._partition: start})
            last_message_at = time.monotonic()
            while start < end:
                if time.monotonic() - last_message_at > 2 * TRANSACTION_TIMEOUT_SECONDS:
                    raise RetriableKafkaError(f"The journal {topic} cannot be read past offset {start}.")
                for _, messages, end_offset in consumer.poll(1000, 0.02):
                    for message in messages:
                        if (offset := accessors.offset(message)) < end:
                            yield _ENTRY.validate_json(accessors.value(message) or b""), offset
                        start, last_message_at = offset + 1, time.monotonic()
                    start = max(start, end_offset or 0)
