"""Checks that the event and label topics are co-partitioned by id."""

import contextlib
import time
import zlib
from collections.abc import Mapping

import numpy as np

from tidemill.errors import UsageError
from tidemill.kafka.clients.protocol import EARLIEST, LATEST, Client
from tidemill.kafka.decoder import MessageDecoder, Messages
from tidemill.kafka.journal import EVENTS, LABELS
from tidemill.kafka.topics import require_topic
from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill_models.features.tables import cast_to_string

IdSample = set[tuple[str, int]]
"""Pairs of an id and a partition that contains it."""

_SAMPLE_SIZE = 4000
_READ_TIMEOUT_SECONDS = 10.0
_MIN_ID_COUNT = 20


def check_copartitioned(client: Client, topics: Mapping[str, str], settings: Settings) -> None:
    """Raise if the oldest and newest messages of `topics` (by role) show different partitioning."""
    count, label_count = (
        require_topic(client, topics[role], "READ").partition_count for role in (EVENTS, LABELS)
    )
    cause: str | None = f"they have {count} and {label_count} partitions"
    if count == label_count:
        events, labels = (_sample_ids(client, topics[role], count, settings) for role in (EVENTS, LABELS))
        cause = find_partition_mismatch(events, labels, count)
    if cause:
        raise UsageError(
            f"{topics[EVENTS]} and {topics[LABELS]} are not co-partitioned by id: {cause}. A worker would "
            "miss its events' labels and learn the default. Give both topics the same number of partitions "
            "and key both by the id with the same partitioner, or run without --workers."
        )


def find_partition_mismatch(events: IdSample, labels: IdSample, partition_count: int) -> str | None:
    """Describe any evidence against co-partitioning. Ids may be sensitive, so none is quoted."""
    shared_ids = {key for key, _ in events} & {key for key, _ in labels}
    if split_ids := {key for key, _ in events ^ labels} & shared_ids:
        return f"{len(split_ids)} of the {len(shared_ids)} ids sampled from both are in different partitions"
    if len(shared_ids) >= _MIN_ID_COUNT or min(len(events), len(labels)) < _MIN_ID_COUNT:
        return None
    from kafka.partitioner.default import murmur2

    # The default partitioner of the Java client and kafka-python, and that of librdkafka.
    for hash_key in (lambda key: murmur2(key) & 0x7FFFFFFF, zlib.crc32):
        if all(hash_key(key.encode()) % partition_count == partition for key, partition in events | labels):
            return None
    return "the samples share too few ids, and their partitions match neither murmur2 nor CRC-32 of the id"


def _sample_ids(client: Client, topic: str, partition_count: int, settings: Settings) -> IdSample:
    size, partitions = max(_SAMPLE_SIZE // partition_count, _MIN_ID_COUNT), range(partition_count)
    starts, ends = (client.list_offsets(topic, partitions, bound) for bound in (EARLIEST, LATEST))
    oldest = {key: range(starts[key], min(starts[key] + size, ends[key])) for key in partitions}
    newest = {key: range(max(ends[key] - size, oldest[key].stop), ends[key]) for key in partitions}
    decoder, selector, sample = (
        MessageDecoder(settings, client.accessors, topic),
        ColumnSelector(settings.data),
        IdSample(),
    )
    for ranges in (oldest, newest):
        for partition, messages in _read_ranges(client, topic, ranges).items():
            unused = np.zeros(len(messages), np.int64)
            for batch in decoder.decode_batches(Messages(topic, messages, unused, unused)):
                ids = cast_to_string(selector.get_column(batch.table, settings.data.id)).to_pylist()
                sample |= {(key, partition) for key in ids if key}
    return sample


def _read_ranges(client: Client, topic: str, ranges: dict[int, range]) -> dict[int, list[object]]:
    buffers: dict[int, list[object]] = {partition: [] for partition, offsets in ranges.items() if offsets}
    if not buffers:
        return buffers
    deadline, unfinished = time.monotonic() + _READ_TIMEOUT_SECONDS, set(buffers)
    with contextlib.closing(client.create_consumer(topic)) as consumer:
        consumer.assign_partitions({partition: ranges[partition].start for partition in buffers})
        while unfinished and time.monotonic() < deadline:
            for partition, messages, next_offset in consumer.poll(_SAMPLE_SIZE, 0.05):
                if partition in unfinished:
                    buffers[partition] += messages[: len(ranges[partition]) - len(buffers[partition])]
                    end_offset = client.accessors.offset(messages[-1]) + 1 if messages else 0
                    if max(end_offset, next_offset or 0) >= ranges[partition].stop:
                        unfinished.remove(partition)
                        consumer.unassign_partition(partition)
    return buffers
