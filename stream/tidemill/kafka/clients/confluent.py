"""The adapter for confluent-kafka."""

import base64
import contextlib
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, count, groupby, islice, repeat
from typing import Any

import confluent_kafka
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from tidemill.concurrency import call_with_timeout
from tidemill.errors import TidemillError, UsageError
from tidemill.kafka.clients.admin import AdminConnection
from tidemill.kafka.clients.protocol import (
    EARLIEST,
    LATEST,
    MAX_MESSAGE_BYTES,
    SESSION_TIMEOUT_SECONDS,
    TRANSACTION_TIMEOUT_SECONDS,
    AuthorizationError,
    ClientConfig,
    FetchResult,
    Keys,
    MessageAccessors,
    Offsets,
    RetriableKafkaError,
    TopicMetadata,
)

_COMMON_DEFAULTS = {"client.id": "tidemill", "retry.backoff.ms": 10, "reconnect.backoff.max.ms": 1000}
_CONSUMER_DEFAULTS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    "max.partition.fetch.bytes": 4 << 20,
    "fetch.max.bytes": 8 << 20,
    "queued.max.messages.kbytes": 8 << 10,
}
_PRODUCER_DEFAULTS = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",
    "message.max.bytes": MAX_MESSAGE_BYTES,
    # No queue limit is needed, because every step is flushed before the next is sent.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
}
_SEND_CHUNK_SIZE, _POLL_CHUNK_SIZE = 256, 2048
"""The client holds the GIL throughout a chunk, and meanwhile the engine cannot start its next kernel."""
_PERMANENT_ERRORS = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.INVALID_CONFIG,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
)


def _get_timestamp(message: Message) -> int:
    return message.timestamp()[1]


class ConfluentClient:
    accessors = MessageAccessors(Message.offset, Message.key, Message.value, Message.headers, _get_timestamp)  # type: ignore[arg-type]

    def __init__(self, config: ClientConfig) -> None:
        self._config, self.timeout, self._last_error = config, config.timeout_seconds, "no response"
        # An AdminClient has no close method: it disconnects when its last reference is dropped.
        self._connection = AdminConnection(self._connect_admin, disconnect=lambda _: None)

    def list_topics(self) -> list[str]:
        with self._connection.borrow_client() as admin, self.translate_errors():
            return list(admin.list_topics(timeout=self.timeout).topics)

    def describe_topic(self, topic: str) -> TopicMetadata | None:
        with (
            self._connection.borrow_client() as admin,
            self.translate_errors(topic, ignored_code=KafkaError.UNKNOWN_TOPIC_OR_PART),
        ):
            admin.poll(0)  # Drains the client's queue of errors and logs.
            request = partial(admin.describe_topics, include_authorized_operations=True)
            result = request(confluent_kafka.TopicCollection([topic]), request_timeout=self.timeout)[
                topic
            ].result()
            topic_id = uuid.UUID(bytes=base64.b64decode(f"{result.topic_id}=="))
            operations = frozenset(operation.name for operation in result.authorized_operations or ())
            replica_count = min((len(partition.replicas) for partition in result.partitions), default=1)
            return TopicMetadata(str(topic_id), len(result.partitions), operations, replica_count)
        return None

    def get_topic_config(self, topic: str) -> dict[str, str]:
        resource = ConfigResource(ResourceType.TOPIC, topic)
        with self._connection.borrow_client() as admin, self.translate_errors(topic):
            future = admin.describe_configs([resource], request_timeout=self.timeout)[resource]
            return {name: entry.value for name, entry in future.result().items()}

    def create_topic(
        self,
        topic: str,
        partition_count: int,
        config: Mapping[str, str],
        validate_only: bool = False,
        replica_count: int = -1,
    ) -> None:
        topics = [NewTopic(topic, partition_count, replica_count, config=dict(config))]
        with (
            self._connection.borrow_client() as admin,
            self.translate_errors(topic, ignored_code=KafkaError.TOPIC_ALREADY_EXISTS),
        ):
            futures = admin.create_topics(topics, validate_only=validate_only, request_timeout=self.timeout)
            futures[topic].result()

    def list_offsets(self, topic: str, partitions: Sequence[int], timestamp_ms: int) -> dict[int, int]:
        if not partitions:
            return {}
        specs: Any = OffsetSpec
        spec = {EARLIEST: specs.earliest(), LATEST: specs.latest()}.get(timestamp_ms)
        spec = spec or specs.for_timestamp(timestamp_ms)
        with self._connection.borrow_client() as admin, self.translate_errors(topic):
            futures = admin.list_offsets(
                {TopicPartition(topic, partition): spec for partition in partitions},
                isolation_level=confluent_kafka.IsolationLevel.READ_COMMITTED,
                request_timeout=self.timeout,
            )
            return {key.partition: future.result().offset for key, future in futures.items()}

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        topic_partitions = [TopicPartition(topic, partition, before_offset)]
        with self._connection.borrow_client() as admin, self.translate_errors(topic):
            for future in admin.delete_records(topic_partitions, request_timeout=self.timeout).values():
                future.result()

    def create_consumer(self, topic: str) -> "ConfluentConsumer":
        return ConfluentConsumer(self, topic)

    def create_producer(self, transactional_id: str | None) -> "ConfluentProducer":
        return ConfluentProducer(self, transactional_id)

    def join_group(self, group: str, topic: str) -> "ConfluentGroupMember":
        return ConfluentGroupMember(self, group, topic)

    def close(self) -> None:
        self._connection.close()

    def build_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return librdkafka's options: `defaults`, overridden by `kafka.options`."""
        connection = {"bootstrap.servers": self._config.brokers, "allow.auto.create.topics": False}
        # librdkafka's log would repeat each error many times a second.
        logging = {"error_cb": self._record_error, "log_level": 7 if "debug" in self._config.options else 0}
        return {**connection, **_COMMON_DEFAULTS, **logging, **defaults, **self._config.options}

    @contextlib.contextmanager
    def translate_errors(self, resource: str = "", ignored_code: int | None = None) -> Iterator[None]:
        """Raise a `KafkaException` as a `TidemillError` that names `resource`, except `ignored_code`."""
        try:
            yield
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() == ignored_code:
                return
            cause = self._config.redact(f"{resource}: {error.str()}" if resource else error.str()).rstrip(".")
            if error.name().endswith("AUTHORIZATION_FAILED"):
                raise AuthorizationError(cause) from None
            if error.code() in (KafkaError._INVALID_ARG, KafkaError._NOT_IMPLEMENTED):
                raise UsageError(f"confluent-kafka rejected an option in kafka.options: {cause}.") from None
            error_type = TidemillError if error.code() in _PERMANENT_ERRORS else RetriableKafkaError
            raise error_type(f"Kafka failed: {cause}.") from None

    def _connect_admin(self) -> AdminClient:
        with self.translate_errors():
            admin = AdminClient(self.build_options({}))
        try:
            admin.list_topics(timeout=self.timeout)
        except KafkaException:
            admin.poll(0)
            raise self._config.build_connection_error(self._last_error) from None
        return admin

    def _record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()


class ConfluentConsumer:
    def __init__(self, client: ConfluentClient, topic: str) -> None:
        self._client, self._topic = client, topic
        # librdkafka requires a group id, but never joins the group when partitions are assigned manually.
        with client.translate_errors():
            self._consumer = Consumer(
                client.build_options(_CONSUMER_DEFAULTS | {"group.id": "tidemill-reader"})
            )
            self._consumer.list_topics(topic, client.timeout)  # Avoids waiting for the next metadata refresh.

    def assign_partitions(self, offsets: Offsets) -> None:
        with self._client.translate_errors(self._topic):
            self._consumer.incremental_assign(
                [TopicPartition(self._topic, *pair) for pair in offsets.items()]
            )

    def poll(self, max_messages: int, timeout_seconds: float) -> list[FetchResult]:
        with self._client.translate_errors(self._topic):
            results: list[FetchResult] = []
            deadline = time.monotonic() + timeout_seconds
            while size := min(max_messages, _POLL_CHUNK_SIZE):
                chunk = self._consumer.consume(size, max(deadline - time.monotonic(), 0))
                groups: Iterable[tuple[Any, Iterable[Message]]] = groupby(chunk, Message.partition)
                for partition, group in groups:  # The chunk is still in the CPU cache.
                    results += _split_at_errors(partition, list(group))
                max_messages = max_messages - size if len(chunk) == size else 0
            return [result for result in results if result.messages or result.next_offset]

    def unassign_partition(self, partition: int) -> None:
        with self._client.translate_errors(self._topic):
            self._consumer.incremental_unassign([TopicPartition(self._topic, partition)])

    def close(self) -> None:
        self._consumer.close()


class ConfluentGroupMember:
    def __init__(self, client: ConfluentClient, group: str, topic: str) -> None:
        self._client, self._group = client, group
        options = {
            "group.id": group,
            "session.timeout.ms": SESSION_TIMEOUT_SECONDS * 1000,
            "heartbeat.interval.ms": 1000,
            "enable.auto.commit": False,
        }
        with client.translate_errors():
            self._consumer = Consumer(client.build_options(options))
            self._consumer.subscribe([topic])

    def poll_assignment(self, timeout_seconds: float) -> set[int]:
        with self._client.translate_errors(f"group {self._group}"):
            if (message := self._consumer.poll(timeout_seconds)) is not None and message.error():
                raise KafkaException(message.error())
            assignment = self._consumer.assignment()
            self._consumer.pause(assignment)
        return {item.partition for item in assignment}

    def close(self) -> None:
        self._consumer.close()


def _split_at_errors(partition: int, messages: list[Message]) -> Iterator[FetchResult]:
    """librdkafka delivers errors and end-of-partition events as messages."""
    errors, start = list(map(Message.error, messages)), 0
    for index in compress(count(), errors):
        error: Any = errors[index]
        is_at_end = error.code() == KafkaError._PARTITION_EOF
        if not is_at_end and error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise KafkaException(error)
        yield FetchResult(partition, messages[start:index], messages[index].offset() if is_at_end else None)
        start = index + 1
    yield FetchResult(partition, messages[start:] if start else messages)


class ConfluentProducer:
    def __init__(self, client: ConfluentClient, transactional_id: str | None) -> None:
        self._client, self._timeout = client, max(client.timeout, TRANSACTION_TIMEOUT_SECONDS)
        self._delivery_errors: deque[KafkaError] = deque(maxlen=1)
        self._known_topics: set[str] = set()
        self._group_metadata: dict[str, Any] = {}
        options: dict[str, Any] = dict(_PRODUCER_DEFAULTS)
        if transactional_id:  # A failed message fails its transaction, so no delivery report is needed.
            options["transactional.id"] = transactional_id
            options["transaction.timeout.ms"] = TRANSACTION_TIMEOUT_SECONDS * 1000
        else:
            options["delivery.report.only.error"] = True
            options["on_delivery"] = lambda error, _: self._delivery_errors.append(error)
        with client.translate_errors():
            self._producer = Producer(client.build_options(options))

    def init_transactions(self) -> None:
        with self._client.translate_errors():
            self._producer.init_transactions(self._timeout)

    def begin_transaction(self) -> None:
        with self._client.translate_errors():
            self._producer.begin_transaction()

    def send(self, topic: str, values: Sequence[bytes], keys: Keys = None, partition: int = -1) -> None:
        with self._client.translate_errors(topic):
            self._fetch_metadata(topic)
            calls = map(
                self._producer.produce, repeat(topic), values, keys or repeat(None), repeat(partition)
            )
            for _ in range(0, len(values), _SEND_CHUNK_SIZE):
                deque(islice(calls, _SEND_CHUNK_SIZE), maxlen=0)

    def send_tracked(self, topic: str, partition: int, value: bytes) -> Callable[[], int]:
        offsets: list[Any] = []
        with self._client.translate_errors(topic):
            self._fetch_metadata(topic)
            self._producer.produce(
                topic, value, None, partition, lambda _, sent: offsets.append(sent.offset())
            )
        return offsets.pop

    def send_offsets(self, group: str, offsets: Mapping[str, Offsets]) -> None:
        positions = [TopicPartition(topic, *pair) for topic in offsets for pair in offsets[topic].items()]
        with self._client.translate_errors(f"group {group}"):
            if group not in self._group_metadata:
                self._group_metadata[group] = self._fetch_group_metadata(group, positions)
            # If a broker restarts during this call, it can exceed its own timeout by ten minutes.
            send = partial(self._producer.send_offsets_to_transaction, positions, self._group_metadata[group])
            try:
                call_with_timeout(TRANSACTION_TIMEOUT_SECONDS, lambda: send(self._timeout))
            except TimeoutError:
                raise RetriableKafkaError(f"Kafka failed: group {group}: timed out.") from None

    def commit_transaction(self) -> None:
        with self._client.translate_errors():
            self._producer.commit_transaction(self._timeout)

    def abort_transaction(self) -> None:
        with self._client.translate_errors():
            self._producer.abort_transaction(self._timeout)

    def flush(self) -> None:
        with self._client.translate_errors():
            queued_count = self._producer.flush(self._timeout)
            if self._delivery_errors:
                raise KafkaException(self._delivery_errors[0])
        if queued_count:
            raise RetriableKafkaError(
                f"Kafka did not acknowledge {queued_count:,} messages in {self._timeout:g} s."
            )

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            self._producer.purge()
        del self._producer

    def _fetch_group_metadata(self, group: str, positions: list[TopicPartition]) -> Any:
        """A new cluster has no group coordinator at first. A consumer retries, whereas a producer hangs."""
        options = self._client.build_options(_CONSUMER_DEFAULTS | {"group.id": group})
        with contextlib.closing(Consumer(options)) as consumer:
            for _ in range(math.ceil(self._client.timeout)):
                with contextlib.suppress(KafkaException):
                    consumer.committed(positions, 1)
                    break
                if consumer.poll(0) is not None:  # An error, which the producer will also get and raise.
                    break
            return consumer.consumer_group_metadata()

    def _fetch_metadata(self, topic: str) -> None:
        """Otherwise librdkafka finds a new topic's leaders only at its next refresh, up to a second later."""
        if topic not in self._known_topics:
            self._producer.list_topics(topic, self._client.timeout)
            self._known_topics.add(topic)
