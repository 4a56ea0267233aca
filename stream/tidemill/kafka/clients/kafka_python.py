"""The adapter for kafka-python."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource, OffsetSpec, OffsetTimestamp

from tidemill.concurrency import call_with_timeout
from tidemill.errors import TidemillError, UsageError, suggest_name
from tidemill.kafka.clients.admin import AdminConnection
from tidemill.kafka.clients.protocol import (
    MAX_MESSAGE_BYTES,
    SESSION_TIMEOUT_SECONDS,
    TRANSACTION_TIMEOUT_SECONDS,
    UNKNOWN_TOPIC_ID,
    AuthorizationError,
    ClientConfig,
    FetchResult,
    Keys,
    MessageAccessors,
    Offsets,
    RetriableKafkaError,
    TopicMetadata,
)

_COMMON_DEFAULTS = {"client_id": "tidemill", "retry_backoff_ms": 10, "reconnect_backoff_max_ms": 1000}
_CONSUMER_DEFAULTS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
    "allow_auto_create_topics": False,
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 16 << 20,
    "metrics_enabled": False,
}
_PRODUCER_DEFAULTS = {
    "enable_idempotence": True,
    "allow_auto_create_topics": False,
    "max_request_size": MAX_MESSAGE_BYTES,
    "batch_size": 256 << 10,
    "linger_ms": 20,
    "transaction_timeout_ms": TRANSACTION_TIMEOUT_SECONDS * 1000,
    "metrics_enabled": False,
}
_PERMANENT_ERRORS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidRecordError,
    errors.InvalidTopicError,
    errors.PolicyViolationError,
    errors.InvalidReplicationFactorError,
    errors.InvalidTransactionTimeoutError,
    errors.InvalidConfigurationError,
    errors.IncompatibleBrokerVersion,
    errors.UnsupportedVersionError,
    errors.UnsupportedCodecError,
)


class _ConnectionLogHandler(logging.Handler):
    """Captures the cause of a failed connection, which kafka-python logs but does not raise."""

    cause = ""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        # A timeout or a disconnection is less informative than any earlier cause.
        is_generic = any(keyword in text for keyword in ("TimedOut", "Timeout", "disconnected"))
        if text.startswith("Bootstrap connection") and not (self.cause and is_generic):
            self.cause = text.partition("failed: ")[2].rpartition(" (backoff")[0]


class KafkaPythonClient:
    accessors = MessageAccessors(*map(attrgetter, ("offset", "key", "value", "headers", "timestamp")))

    def __init__(self, config: ClientConfig) -> None:
        self._config, self.timeout = config, config.timeout_seconds
        known = KafkaAdminClient.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
        for key in config.options:
            if key not in known:
                raise UsageError(f"kafka-python has no option {key!r}.{suggest_name(key, known)}")
        connect = partial(
            self.open_connection, KafkaAdminClient, {"request_timeout_ms": int(self.timeout * 1000)}
        )
        self._connection = AdminConnection(connect, self.close_connection)

    def list_topics(self) -> list[str]:
        return list(self._call_admin("", lambda admin: admin.list_topics()))

    def describe_topic(self, topic: str) -> TopicMetadata | None:
        (result,) = self._call_admin(topic, lambda admin: admin.describe_topics([topic]))
        if (error_type := errors.for_code(result["error_code"])) is errors.UnknownTopicOrPartitionError:
            return None
        with self.translate_errors(topic):
            if result["error_code"]:
                raise error_type()
        operations = frozenset(result.get("authorized_operations") or ())
        topic_id, partitions = result.get("topic_id") or UNKNOWN_TOPIC_ID, result["partitions"]
        replica_count = min((len(partition["replica_nodes"]) for partition in partitions), default=1)
        return TopicMetadata(topic_id, len(partitions), operations, replica_count)

    def get_topic_config(self, topic: str) -> dict[str, str]:
        resources = [ConfigResource("TOPIC", topic)]
        result = self._call_admin(topic, lambda admin: admin.describe_configs(resources, config_filter="all"))
        if not result["topic"][topic]:  # kafka-python discards the error.
            raise AuthorizationError(f"DESCRIBE_CONFIGS on the topic {topic}")
        return {name: entry["value"] for name, entry in result["topic"][topic].items()}

    def create_topic(
        self,
        topic: str,
        partition_count: int,
        config: Mapping[str, str],
        validate_only: bool = False,
        replica_count: int = -1,
    ) -> None:
        topics = {
            topic: {"num_partitions": partition_count, "replication_factor": replica_count, "configs": config}
        }

        def create_unless_exists(admin: Any) -> None:
            with contextlib.suppress(errors.TopicAlreadyExistsError):
                admin.create_topics(topics, validate_only=validate_only)

        self._call_admin(topic, create_unless_exists)

    def list_offsets(self, topic: str, partitions: Sequence[int], timestamp_ms: int) -> dict[int, int]:
        spec = OffsetSpec(timestamp_ms) if timestamp_ms < 0 else OffsetTimestamp(timestamp_ms)
        specs = {TopicPartition(topic, partition): spec for partition in partitions}
        results = self._call_admin(topic, lambda admin: admin.list_partition_offsets(specs, "read_committed"))
        return {topic_partition.partition: result.offset for topic_partition, result in results.items()}

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        offsets = {TopicPartition(topic, partition): before_offset}
        self._call_admin(topic, lambda admin: admin.delete_records(offsets))

    def create_consumer(self, topic: str) -> "KafkaPythonConsumer":
        return KafkaPythonConsumer(self, topic)

    def create_producer(self, transactional_id: str | None) -> "KafkaPythonProducer":
        return KafkaPythonProducer(self, transactional_id)

    def join_group(self, group: str, topic: str) -> "KafkaPythonGroupMember":
        return KafkaPythonGroupMember(self, group, topic)

    def close(self) -> None:
        self._connection.close()

    def close_connection(self, connection: Any, **options: Any) -> None:
        """Close a kafka-python client, or abandon it if that blocks."""
        with contextlib.suppress(TidemillError):
            self.run_request("", partial(connection.close, **options))

    def open_connection(self, client_type: Any, defaults: Mapping[str, Any]) -> Any:
        """Construct `client_type` from `defaults` and the entries of `kafka.options` that it supports."""
        config, handler = self._config, _ConnectionLogHandler()
        options = {key: value for key, value in config.options.items() if key in client_type.DEFAULT_CONFIG}
        bootstrap = {
            "bootstrap_servers": config.brokers.split(","),
            "bootstrap_timeout_ms": self.timeout * 1000,
        }
        logging.getLogger("kafka").addHandler(handler)
        try:
            return client_type(**{**bootstrap, **_COMMON_DEFAULTS, **defaults, **options})
        except (errors.KafkaConfigurationError, ValueError, TypeError) as error:
            raise UsageError(f"kafka-python rejected kafka.options: {config.redact(error)}.") from None
        except (errors.KafkaError, OSError) as error:
            cause = handler.cause or str(error)
            # kafka-python discards the authentication error if it arrives together with the disconnection.
            if "disconnected" in cause and "sasl_mechanism" in options:
                cause = "the broker closed the connection, as it does when authentication fails"
            raise config.build_connection_error(cause) from None
        finally:
            logging.getLogger("kafka").removeHandler(handler)

    def run_request(self, resource: str, request: Callable[[], Any], timeout: float | None = None) -> Any:
        """Return `request()` within `timeout` seconds. kafka-python can block forever if a broker stops."""
        with self.translate_errors(resource):
            return call_with_timeout(timeout or self.timeout, request)

    @contextlib.contextmanager
    def translate_errors(self, resource: str = "") -> Iterator[None]:
        """Raise a client or socket error as a `TidemillError` that names `resource`."""
        try:
            yield
        except (errors.KafkaError, OSError) as error:
            cause = self._config.redact(error).rstrip(".") or "timed out"
            cause = f"{resource}: {cause}" if resource else cause
            # A transaction error wraps its cause.
            if isinstance(error, errors.AuthorizationError) or "AuthorizationFailed" in cause:
                raise AuthorizationError(cause) from None
            error_type = TidemillError if isinstance(error, _PERMANENT_ERRORS) else RetriableKafkaError
            raise error_type(f"Kafka failed: {cause}.") from None

    def _call_admin(self, resource: str, request: Callable[[Any], Any]) -> Any:
        with self._connection.borrow_client() as admin:
            return self.run_request(resource, partial(request, admin))


class KafkaPythonConsumer:
    def __init__(self, client: KafkaPythonClient, topic: str) -> None:
        self._client, self._topic = client, topic
        self._consumer = client.open_connection(KafkaConsumer, _CONSUMER_DEFAULTS)

    def assign_partitions(self, offsets: Offsets) -> None:
        added = {TopicPartition(self._topic, partition): offset for partition, offset in offsets.items()}
        with self._client.translate_errors(self._topic):
            if not added.keys() <= self._consumer.assignment():
                self._consumer.assign(list({*self._consumer.assignment(), *added}))
            for topic_partition, offset in added.items():
                self._consumer.seek(topic_partition, offset)
                self._consumer.resume(topic_partition)

    def poll(self, max_messages: int, timeout_seconds: float) -> list[FetchResult]:
        with self._client.translate_errors(self._topic):
            # With a zero timeout, kafka-python never sends a fetch request.
            records = self._consumer.poll(max(timeout_seconds * 1000, 2), max_messages)
            positions = {
                key: self._consumer.position(key, timeout_ms=0) for key in self._consumer.assignment()
            }
        results = [FetchResult(key.partition, messages) for key, messages in records.items()]
        return results + [FetchResult(key.partition, [], offset) for key, offset in positions.items()]

    def unassign_partition(self, partition: int) -> None:
        self._consumer.pause(TopicPartition(self._topic, partition))

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)


class KafkaPythonGroupMember:
    def __init__(self, client: KafkaPythonClient, group: str, topic: str) -> None:
        self._client, self._group = client, group
        options = {
            "group_id": group,
            "session_timeout_ms": SESSION_TIMEOUT_SECONDS * 1000,
            "heartbeat_interval_ms": 1000,
            "auto_offset_reset": "latest",
        }
        self._consumer = client.open_connection(KafkaConsumer, _CONSUMER_DEFAULTS | options)
        self._consumer.subscribe([topic])
        try:
            # A group leader that lacks the topic's metadata assigns nothing, and may never rebalance.
            if not client.run_request(topic, partial(self._consumer.partitions_for_topic, topic)):
                raise RetriableKafkaError(f"Kafka returned no partitions for the topic {topic}.")
        except TidemillError:
            self.close()
            raise

    def poll_assignment(self, timeout_seconds: float) -> set[int]:
        with self._client.translate_errors(f"group {self._group}"):
            self._consumer.poll(timeout_seconds * 1000)
            assignment = self._consumer.assignment()
            self._consumer.pause(*assignment)
        return {item.partition for item in assignment}

    def close(self) -> None:
        self._client.close_connection(self._consumer, autocommit=False, timeout_ms=1000)


class KafkaPythonProducer:
    def __init__(self, client: KafkaPythonClient, transactional_id: str | None) -> None:
        self._client, self._timeout = client, max(client.timeout, TRANSACTION_TIMEOUT_SECONDS)
        options = {"transactional_id": transactional_id, "max_block_ms": self._timeout * 1000}
        self._producer = client.open_connection(KafkaProducer, _PRODUCER_DEFAULTS | options)
        self._futures: list[Any] = []

    def init_transactions(self) -> None:
        self._client.run_request("", self._producer.init_transactions, self._timeout)

    def begin_transaction(self) -> None:
        with self._client.translate_errors():
            self._producer.begin_transaction()

    def send(self, topic: str, values: Sequence[bytes], keys: Keys = None, partition: int = -1) -> None:
        with self._client.translate_errors(topic):
            send = partial(self._producer.send, topic, partition=None if partition < 0 else partition)
            self._futures += map(send, values, keys or repeat(None))

    def send_tracked(self, topic: str, partition: int, value: bytes) -> Callable[[], int]:
        self.send(topic, [value], partition=partition)
        future = self._futures[-1]
        return lambda: int(future.get().offset)

    def send_offsets(self, group: str, offsets: Mapping[str, Offsets]) -> None:
        positions = {
            TopicPartition(topic, partition): OffsetAndMetadata(offset, "", -1)
            for topic in offsets
            for partition, offset in offsets[topic].items()
        }
        request = partial(self._producer.send_offsets_to_transaction, positions, group)
        self._client.run_request(f"group {group}", request, self._timeout)

    def commit_transaction(self) -> None:
        self.flush()  # After a failed send, commit_transaction can return without committing.
        self._client.run_request("", self._producer.commit_transaction, self._timeout)

    def abort_transaction(self) -> None:
        self._client.run_request("", self._producer.abort_transaction, self._timeout)

    def flush(self) -> None:
        futures, self._futures = self._futures, []
        with self._client.translate_errors():
            self._producer.flush(self._timeout)
            for future in futures:
                if not future.succeeded():
                    future.get(self._timeout)

    def close(self) -> None:
        self._client.close_connection(self._producer, timeout=0)
