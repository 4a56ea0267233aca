"""Reads input topics from known offsets, aligning their partitions and the label topic by event time."""

from bisect import bisect_left
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from tidemill.errors import TidemillError
from tidemill.kafka.clients.protocol import (
    EARLIEST,
    LATEST,
    UNKNOWN_TOPIC_ID,
    Client,
    RetriableKafkaError,
    is_same_topic,
)
from tidemill.kafka.decoder import Messages
from tidemill.kafka.journal import EVENTS, LABELS, OffsetRange
from tidemill.kafka.topics import Shard, require_topic
from tidemill.kafka.union import locate_partition, split_topics
from tidemill.positions import TopicOffsets
from tidemill.schema.watermark import LONG_JUMP_CONFIRMATION_COUNT, Watermark
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration
from tidemill_models.types import F64, I64

MAX_BUFFERED_MESSAGES = 100_000
"""An approximate limit for a topic. A partition that exceeds its even fraction of it is not fetched."""
_REPLAY_POLL_SIZE, _REPLAY_POLL_TIMEOUT_SECONDS = 8192, 0.02
_LABEL_POLL_TIMEOUT_SECONDS = 0.002
_MAX_LOOKAHEAD_COUNT = 1000
"""How many messages to read past a time, so that fewer future timestamps cannot stop the reading."""
_LABEL_LEAD_WINDOWS = 0.25
"""A margin: unlike the join's watermarks, the aligner's reset at recovery and count rejected records."""
_MAX_BATCH_BYTES, _FIRST_BATCH_COUNT, _SAMPLED_MESSAGES = 6 << 20, 4096, 32


class TopicBatch(NamedTuple):
    """A step's messages from one topic."""

    offset_range: OffsetRange
    messages: Messages
    times: F64  # empty unless the reader has `read_times`


@dataclass
class _PartitionState:
    consumed_offset: int  # after the messages that steps have consumed
    fetched_offset: int  # after the buffered messages too
    end_offset: int = 0  # as last reported by the broker
    buffer: list[Any] = field(default_factory=list)
    times: F64 = field(default_factory=lambda: np.empty(0))  # of a prefix of `buffer`
    is_assigned: bool = False


class TopicReader:
    """Starts at `start`, or at the nearest retained offsets, in which case `gaps` describes the data loss.

    A batch has at most `batch_size` messages and about `_MAX_BATCH_BYTES`.
    With `read_times`, which returns the event times of messages, partitions are merged by time, so that
    reading one ahead of another does not close windows early.
    """

    def __init__(
        self,
        client: Client,
        start: TopicOffsets,
        shard: Shard,
        batch_size: int,
        read_times: Callable[[list[Any]], F64] | None,
    ) -> None:
        self._client, self._shard, self._read_times, self.topic = client, shard, read_times, start.topic
        metadata = require_topic(client, self.topic, "READ")
        self._topic_id = start.id if metadata.id == UNKNOWN_TOPIC_ID else metadata.id
        partitions, self._partitions = shard.get_partitions(metadata), {}
        is_recreated = not is_same_topic(metadata.id, start.id)
        if is_recreated and len(split_topics(self.topic)) > 1:  # Skipping would rewind the other topics too.
            raise TidemillError(
                f"One of the topics {self.topic} was deleted and recreated. To continue, start a new --out "
                "with --from this directory and kafka.take_over=true."
            )
        earliest, latest = (
            client.list_offsets(self.topic, partitions, bound) for bound in (EARLIEST, LATEST)
        )
        self.gaps = [f"the topic {self.topic} was deleted and recreated"] if is_recreated else []
        for partition in partitions:
            requested = earliest[partition] if is_recreated else start.offsets.get(partition, 0)
            offset = min(max(requested, earliest[partition]), latest[partition])
            name = "{} partition {}".format(*locate_partition(self.topic, partition))
            if requested < offset:
                self.gaps.append(
                    f"offsets {requested} to {offset - 1} of {name} have aged out or been deleted"
                )
            elif requested > offset:
                self.gaps.append(f"{name} ends at offset {offset}, but had been read up to {requested}")
            self._partitions[partition] = _PartitionState(offset, offset, latest[partition])
        self._consumer = client.create_consumer(self.topic)
        self._batch_size, self.max_batch_count = batch_size, min(batch_size, _FIRST_BATCH_COUNT)
        """The messages in a full batch, at the mean size of those last buffered."""

    @property
    def offsets(self) -> TopicOffsets:
        offsets = {partition: state.consumed_offset for partition, state in self._partitions.items()}
        return TopicOffsets(topic=self.topic, id=self._topic_id, offsets=offsets)

    @property
    def lag(self) -> int:
        return sum(
            max(max(state.end_offset, state.fetched_offset) - state.consumed_offset, 0)
            for state in self._partitions.values()
        )

    def refresh_metadata(self) -> None:
        """Discover new partitions. Raise if the topic was deleted, which recovery then handles."""
        metadata = self._client.describe_topic(self.topic)
        if metadata is None or not is_same_topic(metadata.id, self._topic_id):
            raise RetriableKafkaError(f"The topic {self.topic} was deleted.")
        for partition in self._shard.get_partitions(metadata):
            self._partitions.setdefault(partition, _PartitionState(0, 0))
        self.refresh_end_offsets()

    def refresh_end_offsets(self) -> None:
        for partition, offset in self._client.list_offsets(
            self.topic, list(self._partitions), LATEST
        ).items():
            self._partitions[partition].end_offset = offset

    def fetch_messages(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` until a full batch can be consumed."""
        is_starved = self._is_merging and self._is_starved(self._get_lagging())
        buffered_count = 0 if is_starved else sum(len(state.buffer) for state in self._partitions.values())
        if buffered_count < self.max_batch_count:
            self._poll(self.max_batch_count - buffered_count, timeout_seconds)
        self._update_max_batch_count()

    def consume_batch(self, *, has_messages: bool = True) -> TopicBatch:
        """Consume up to a full batch of buffered messages.

        If `has_messages` is false, advance only past offsets with no message, such as transaction markers.
        """
        lagging, targets, max_count = self._get_lagging(), {}, self.max_batch_count * has_messages
        counts = {partition: len(state.buffer) for partition, state in self._partitions.items()}
        if self._is_merging and (lagging or sum(counts.values()) > max_count):
            counts = self._count_mergeable(lagging, max_count)
        for partition, state in self._partitions.items():
            count, get_offset = min(counts.get(partition, 0), max_count), self._client.accessors.offset
            targets[partition] = (
                get_offset(state.buffer[count]) if count < len(state.buffer) else state.fetched_offset
            )
            max_count -= count
        return self._consume_until(targets)

    def build_empty_batch(self) -> TopicBatch:
        """Return a batch at the current offsets that is never marked as drained."""
        return self._consume_until({})._replace(offset_range=OffsetRange(next_offsets=self.offsets))

    def replay_batch(self, end: TopicOffsets) -> TopicBatch:
        """Consume every retained message before `end`, the offsets of a journalled step."""
        if not is_same_topic(end.id, self._topic_id):
            return self.build_empty_batch()
        states = self._partitions
        if any(key not in states or offset > states[key].end_offset for key, offset in end.offsets.items()):
            self.refresh_metadata()  # The previous process kept reading until it was fenced.
        targets = {key: min(offset, states[key].end_offset) for key, offset in end.offsets.items()}
        while required := {key for key, offset in targets.items() if states[key].fetched_offset < offset}:
            if not self._poll(_REPLAY_POLL_SIZE, _REPLAY_POLL_TIMEOUT_SECONDS, required):
                self.refresh_metadata()
        return self._consume_until(targets)

    def close(self) -> None:
        self._consumer.close()

    @property
    def _is_merging(self) -> bool:
        return self._read_times is not None and len(self._partitions) > 1

    @property
    def _capacity(self) -> float:
        return MAX_BUFFERED_MESSAGES / max(len(self._partitions), 1)

    @property
    def _lookahead_count(self) -> int:
        return min(_MAX_LOOKAHEAD_COUNT, int(self._capacity / 4))

    def _update_max_batch_count(self) -> None:
        buffers = [state.buffer for state in self._partitions.values()]
        stride = sum(map(len, buffers)) // _SAMPLED_MESSAGES + 1
        if sample := [self._client.accessors.value(item) for buffer in buffers for item in buffer[::stride]]:
            mean_bytes = fmean(len(value or b"") + 1 for value in sample)
            self.max_batch_count = min(self._batch_size, int(_MAX_BATCH_BYTES / mean_bytes) + 1)

    def _is_starved(self, lagging: Mapping[int, _PartitionState]) -> bool:
        """Return whether the merge needs more messages from one of the `lagging` partitions."""
        return any(len(state.buffer) <= self._lookahead_count for state in lagging.values())

    def _get_lagging(self) -> dict[int, _PartitionState]:
        """Return the partitions that have unfetched messages."""
        return {
            key: state for key, state in self._partitions.items() if state.fetched_offset < state.end_offset
        }

    def _poll(self, max_messages: int, timeout_seconds: float, required: Container[int] = ()) -> bool:
        """Fetch the partitions that are `required` or have buffer capacity. Return whether messages came."""
        capacity, added_offsets = self._capacity, {}
        for partition, state in self._partitions.items():
            buffered_count = 0 if partition in required else len(state.buffer)
            if state.is_assigned and buffered_count > capacity:
                self._consumer.unassign_partition(partition)
                state.is_assigned = False
            elif not state.is_assigned and buffered_count <= capacity / 2:
                added_offsets[partition], state.is_assigned = state.fetched_offset, True
        if added_offsets:
            self._consumer.assign_partitions(added_offsets)
        results = self._consumer.poll(max_messages, timeout_seconds)
        for partition, messages, next_offset in results:
            state = self._partitions[partition]
            if messages:
                state.buffer += messages
                state.fetched_offset = self._client.accessors.offset(messages[-1]) + 1
            state.fetched_offset = max(state.fetched_offset, next_offset or 0)
        return any(result.messages for result in results)

    def _get_times(self, state: _PartitionState) -> F64:
        if self._read_times and (unparsed := state.buffer[len(state.times) :]):
            state.times = np.concatenate([state.times, self._read_times(unparsed)])
        return state.times

    def _count_mergeable(self, lagging: Mapping[int, _PartitionState], max_count: int) -> dict[int, int]:
        """Count, by partition, the earliest messages that no unfetched one of `lagging` can precede."""
        if self._is_starved(lagging):
            return {}
        times = {key: _make_monotonic(self._get_times(state)) for key, state in self._partitions.items()}
        watermark = min((times[key][-1 - self._lookahead_count] for key in lagging), default=np.inf)
        chunks = [chunk[: np.searchsorted(chunk, watermark, "right")][:max_count] for chunk in times.values()]
        partitions = np.repeat(list(times), [len(chunk) for chunk in chunks])
        order = np.argsort(np.concatenate(chunks), kind="stable")[:max_count]
        return dict(enumerate(np.bincount(partitions[order]).tolist()))

    def _consume_until(self, targets: Mapping[int, int]) -> TopicBatch:
        """The order depends only on the messages, so that recovery reproduces it."""
        accessors, chunks, chunk_times, checksum = self._client.accessors, {}, [], 0
        for partition, offset in sorted(targets.items()):
            state = self._partitions[partition]
            state.consumed_offset = max(state.consumed_offset, offset)
            if count := bisect_left(state.buffer, offset, key=accessors.offset):
                chunks[partition] = state.buffer[:count]
                chunk_times.append(self._get_times(state)[:count])
                state.buffer, state.times = state.buffer[count:], state.times[count:]
                # One message suffices: compaction changes the count, and a rewritten log differs at its end.
                checksum = crc32c(accessors.value(chunks[partition][-1]) or b"", checksum)
        messages = list(chain.from_iterable(chunks.values()))
        partitions = np.fromiter(chunks, np.int64).repeat(np.fromiter(map(len, chunks.values()), np.int64))
        offsets = np.concatenate([np.empty(0, np.int64), *map(self._get_offsets, chunks.values())])
        times = np.concatenate([np.empty(0), *chunk_times])
        if self._read_times and len(chunks) > 1:
            order = np.argsort(np.concatenate([*map(_make_monotonic, chunk_times)]), kind="stable")
            messages = list(map(messages.__getitem__, order.tolist()))
            partitions, offsets, times = partitions[order], offsets[order], times[order]
        offset_range = OffsetRange(
            next_offsets=self.offsets, record_count=len(messages), checksum=checksum, drained=not self.lag
        )
        return TopicBatch(offset_range, Messages(self.topic, messages, partitions, offsets), times)

    def _get_offsets(self, messages: list[Any]) -> I64:
        get_offset = self._client.accessors.offset
        start, end = get_offset(messages[0]), get_offset(messages[-1]) + 1
        if end - start == len(messages):
            return np.arange(start, end)
        return np.fromiter(map(get_offset, messages), np.int64, len(messages))


def _make_monotonic(times: F64) -> F64:
    """Return order-preserving merge keys: the sorted `times`, so that an outlier shifts them by one index."""
    keys, valid_mask = np.full(len(times), -np.inf), np.isfinite(times)
    keys[valid_mask] = np.sort(times[valid_mask], kind="stable")
    return np.maximum.accumulate(keys)


class WatermarkAligner:
    """Defers each batch of events until the label topic has been read past its times, or to its end."""

    def __init__(self, readers: Mapping[str, TopicReader], settings: Settings) -> None:
        self._events, self._labels = readers[EVENTS], readers[LABELS]
        self._timeout = parse_duration(settings.kafka.commit_every)
        self._window = parse_duration(str(settings.labels.window))
        self._watermark = Watermark(self._window)
        # The event time to read labels to, and the same if the recent time jumps are real.
        self._target_time = self._provisional_target_time = -np.inf
        self._provisional_count, self._max_provisional_count = 0, settings.labels.max_labels // 4 + 1
        self._recent_label_times = np.full(
            min(2 * _MAX_LOOKAHEAD_COUNT, self._max_provisional_count), -np.inf
        )
        # An empty batch at the offsets before the deferred events, and those events.
        self._deferred: tuple[TopicBatch, TopicBatch] | None = None

    def consume_batches(self) -> dict[str, TopicBatch]:
        """Return the next step's batch for each role."""
        events, labels = self._events, self._labels
        if self._deferred is None:
            events.refresh_end_offsets()  # The drained flag closes windows, so it must be current.
            empty_batch = events.build_empty_batch()
            events.fetch_messages(self._timeout if events.lag or labels.lag < labels.max_batch_count else 0)
            self._deferred = empty_batch, events.consume_batch()
            self._update_target_times(self._deferred[1].times)
            labels.refresh_end_offsets()
        if self._needs_labels():
            labels.fetch_messages(_LABEL_POLL_TIMEOUT_SECONDS)
        label_batch = labels.consume_batch(has_messages=self._needs_labels())
        times = label_batch.times[np.isfinite(label_batch.times)]
        is_provisional = self._has_read_past(self._target_time)
        self._provisional_count = self._provisional_count + len(times) if is_provisional else 0
        self._recent_label_times = np.concatenate([self._recent_label_times, times])[len(times) :]
        event_batch = self._deferred[0]
        if not self._needs_labels():
            event_batch, self._deferred = self._deferred[1], None
        return {EVENTS: event_batch, LABELS: label_batch}

    def _needs_labels(self) -> bool:
        """A label backlog is read no faster than the event backlog, or it would overflow the join."""
        can_read_ahead = self._provisional_count < self._max_provisional_count
        target_time = self._provisional_target_time if can_read_ahead else self._target_time
        return self._labels.lag > 0 and not (self._has_read_past(target_time) and self._events.lag)

    def _has_read_past(self, time: float) -> bool:
        """Return whether most of the recently read labels are later than `time`."""
        return bool(2 * np.count_nonzero(self._recent_label_times > time) > len(self._recent_label_times))

    def _update_target_times(self, times: F64) -> None:
        watermark, lead = self._watermark, _LABEL_LEAD_WINDOWS * self._window
        watermarks = watermark.advance(times[np.isfinite(times)]).times
        target_time = watermarks.max(initial=watermark.current_time) + lead
        if target_time < self._provisional_target_time:  # The watermark was rewound.
            self._provisional_count = 0
        self._provisional_target_time = target_time
        self._target_time = watermark.get_time_before_jumps(LONG_JUMP_CONFIRMATION_COUNT) + lead
