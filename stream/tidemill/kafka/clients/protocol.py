"""The Kafka client interface that both adapters implement, and its errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tidemill.errors import TidemillError

Offsets = Mapping[int, int]
"""The next offset to read, by partition."""
Keys = Sequence[bytes | None] | None

EARLIEST, LATEST = -2, -1
"""Timestamps with a special meaning in Kafka's protocol. `LATEST` stops before any open transaction."""
MAX_MESSAGE_BYTES = 8 << 20
"""For output. JSON escaping can make a quoted input message six times as long."""
TRANSACTION_TIMEOUT_SECONDS = 15
"""How long the open transaction of a crashed producer can block the consumers of its topics."""
SESSION_TIMEOUT_SECONDS = 10
"""How long a consumer group keeps a member that has stopped sending heartbeats."""
UNKNOWN_TOPIC_ID = "00000000-0000-0000-0000-000000000000"
"""Stands for the id of every topic on a broker that reports none: before version 10 of the Metadata API."""


class RetriableKafkaError(TidemillError):
    """A possibly transient failure. A transaction in progress may or may not have been committed."""


class AuthorizationError(TidemillError):
    """The permission named by `args[0]` is missing."""

    def __str__(self) -> str:
        return f"Kafka denied a permission: {self.args[0]}. `tidemill check` lists what a run needs."


@dataclass(frozen=True)
class ClientConfig:
    brokers: str
    timeout_seconds: float
    options: Mapping[str, Any] = field(repr=False)
    secrets: Sequence[str] = field(repr=False)

    def redact(self, message: object) -> str:
        """Return `message`, which may quote an option, with each secret masked."""
        text = str(message)
        for secret in sorted(filter(None, self.secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def build_connection_error(self, cause: object) -> RetriableKafkaError:
        return RetriableKafkaError(
            f"Cannot connect to Kafka at {self.brokers} ({self.redact(cause)}). Check the address, that the "
            "broker is running, and any TLS and SASL settings in kafka.options."
        )


class MessageAccessors(NamedTuple):
    """Getters for a client's native messages, to pass to `map` without a Python call per message."""

    offset: Callable[[Any], int]
    key: Callable[[Any], bytes | None]
    value: Callable[[Any], bytes | None]
    headers: Callable[[Any], Any]
    timestamp_ms: Callable[[Any], int]


class FetchResult(NamedTuple):
    """The next committed messages of a partition."""

    partition: int
    messages: list[Any]
    next_offset: int | None = None  # set at least at the partition's end, where transactions skip offsets


class TopicMetadata(NamedTuple):
    id: str  # changes when the topic is deleted and recreated
    partition_count: int
    allowed_operations: frozenset[str]  # `READ`, `WRITE`, ...; empty if the broker does not report them
    replica_count: int = 1
    partitions: Sequence[int] | None = None  # set for a union of topics, whose numbers can have gaps


def is_same_topic(first_id: str, second_id: str) -> bool:
    """Return False only if the two ids prove that a topic, or a member of a union, was recreated."""
    pairs = zip(first_id.split(","), second_id.split(","), strict=True)
    return all(first == second or UNKNOWN_TOPIC_ID in (first, second) for first, second in pairs)


class Consumer(Protocol):
    """Reads committed messages from manually assigned partitions of one topic."""

    def assign_partitions(self, offsets: Offsets) -> None: ...
    def unassign_partition(self, partition: int) -> None: ...
    def close(self) -> None: ...

    def poll(self, max_messages: int, timeout_seconds: float) -> list[FetchResult]:
        """Raises `RetriableKafkaError` if the next offset was deleted."""


class Producer(Protocol):
    """Only `send`, `flush` and `close` work without a transactional id. Partition -1 means "by key"."""

    def begin_transaction(self) -> None: ...
    def send(self, topic: str, values: Sequence[bytes], keys: Keys = None, partition: int = -1) -> None: ...
    def send_offsets(self, group: str, offsets: Mapping[str, Offsets]) -> None: ...
    def abort_transaction(self) -> None: ...
    def close(self) -> None: ...

    def init_transactions(self) -> None:
        """Abort the transaction of any earlier producer with this id, and stop that producer permanently."""

    def send_tracked(self, topic: str, partition: int, value: bytes) -> Callable[[], int]:
        """Send one message. After the commit, the returned function returns its offset."""

    def commit_transaction(self) -> None:
        """Raise unless everything since `begin` was committed."""

    def flush(self) -> None:
        """Raise unless every message sent was acknowledged."""


class GroupMember(Protocol):
    """A member of a consumer group, which consumes nothing and commits no offsets."""

    def close(self) -> None: ...

    def poll_assignment(self, timeout_seconds: float) -> set[int]:
        """Take part in rebalances for `timeout_seconds`, then return this member's partitions."""


class Client(Protocol):
    """A connection to a cluster."""

    accessors: MessageAccessors

    def list_topics(self) -> list[str]: ...
    def describe_topic(self, topic: str) -> TopicMetadata | None: ...
    def get_topic_config(self, topic: str) -> dict[str, str]: ...
    def delete_records(self, topic: str, partition: int, before_offset: int) -> None: ...
    def create_consumer(self, topic: str) -> Consumer: ...
    def create_producer(self, transactional_id: str | None) -> Producer: ...
    def join_group(self, group: str, topic: str) -> GroupMember: ...
    def close(self) -> None: ...

    def create_topic(
        self,
        topic: str,
        partition_count: int,
        config: Mapping[str, str],
        validate_only: bool = False,
        replica_count: int = -1,
    ) -> None:
        """Create `topic` unless it exists. With `validate_only`, only raise the errors of creating it.

        A `replica_count` of -1 selects the broker's default.
        """

    def list_offsets(self, topic: str, partitions: Sequence[int], timestamp_ms: int) -> dict[int, int]:
        """Return the offsets at `EARLIEST`, `LATEST` or an epoch time, with -1 if no message is that late."""
