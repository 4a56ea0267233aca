"""Several topics read as one, so that recovery, the label join and a take-over need no second code path.

The union's name and id are its members', joined by commas, which no topic name contains. With N members,
its partition `p * N + i` is partition `p` of member `i`, and stays so when a member gains partitions.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tidemill.kafka.clients.protocol import (
    Client,
    Consumer,
    FetchResult,
    Offsets,
    TopicMetadata,
    is_same_topic,
)
from tidemill.positions import TopicOffsets

Value = TypeVar("Value")


def join_topics(topics: Iterable[str]) -> str:
    """Return the name of the union of `topics`. That of a single topic is the topic's own."""
    return ",".join(dict.fromkeys(topics))


def split_topics(union: str) -> list[str]:
    return union.split(",")


def locate_partition(union: str, partition: int) -> tuple[str, int]:
    """Return the topic and the partition that `partition` of `union` stands for."""
    members = split_topics(union)
    return members[partition % len(members)], partition // len(members)


def group_by_topic(union: str, values: Mapping[int, Value]) -> dict[str, dict[int, Value]]:
    """Return `values`, which are keyed by partition of `union`, by topic and by that topic's partition."""
    groups: dict[str, dict[int, Value]] = {}
    for key, value in values.items():
        topic, partition = locate_partition(union, key)
        groups.setdefault(topic, {})[partition] = value
    return groups


def select_offsets(source: TopicOffsets, union: str, union_id: str) -> dict[int, int]:
    """Return the offsets of `source` that are in a member of `union`, by partition of `union`."""
    source_ids, target_ids = (
        dict(zip(split_topics(name), split_topics(ids), strict=True))
        for name, ids in ((source.topic, source.id), (union, union_id))
    )
    return {
        _get_union_partition(union, topic, partition): offset
        for topic, offsets in group_by_topic(source.topic, source.offsets).items()
        if topic in target_ids and is_same_topic(source_ids[topic], target_ids[topic])
        for partition, offset in offsets.items()
    }


def _get_union_partition(union: str, topic: str, partition: int) -> int:
    members = split_topics(union)
    return partition * len(members) + members.index(topic)


class UnionClient:
    """A `Client` whose methods for reading also accept the name of a union."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def describe_topic(self, union: str) -> TopicMetadata | None:
        topics = split_topics(union)
        members = list(filter(None, map(self._client.describe_topic, topics)))
        if len(members) < len(topics):
            return None
        partitions = sorted(
            _get_union_partition(union, topic, partition)
            for topic, member in zip(topics, members, strict=True)
            for partition in range(member.partition_count)
        )
        return TopicMetadata(
            ",".join(member.id for member in members),
            len(partitions),
            frozenset.intersection(*(member.allowed_operations for member in members)),
            max(member.replica_count for member in members),
            partitions,
        )

    def list_offsets(self, union: str, partitions: Sequence[int], timestamp_ms: int) -> dict[int, int]:
        return {
            _get_union_partition(union, topic, partition): offset
            for topic, group in group_by_topic(union, dict.fromkeys(partitions)).items()
            for partition, offset in self._client.list_offsets(topic, list(group), timestamp_ms).items()
        }

    def create_consumer(self, union: str) -> Consumer:
        return _UnionConsumer(self._client, union)


class _UnionConsumer:
    def __init__(self, client: Client, union: str) -> None:
        self._union = union
        with contextlib.ExitStack() as stack:
            self._consumers = {
                topic: stack.enter_context(contextlib.closing(client.create_consumer(topic)))
                for topic in split_topics(union)
            }
            self._stack = stack.pop_all()

    def assign_partitions(self, offsets: Offsets) -> None:
        for topic, group in group_by_topic(self._union, offsets).items():
            self._consumers[topic].assign_partitions(group)

    def unassign_partition(self, partition: int) -> None:
        topic, partition = locate_partition(self._union, partition)
        self._consumers[topic].unassign_partition(partition)

    def poll(self, max_messages: int, timeout_seconds: float) -> list[FetchResult]:
        """Each topic gets an equal part of both limits, so that a backlog in one does not starve another."""
        count = len(self._consumers)
        return [
            result._replace(partition=_get_union_partition(self._union, topic, result.partition))
            for topic, consumer in self._consumers.items()
            for result in consumer.poll(max(max_messages // count, 1), timeout_seconds / count)
        ]

    def close(self) -> None:
        self._stack.close()
