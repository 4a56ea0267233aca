"""The topics of a run: their names, their creation and the permissions that they require."""

import hashlib
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidemill.errors import TidemillError, suggest_name
from tidemill.kafka.clients.protocol import (
    MAX_MESSAGE_BYTES,
    AuthorizationError,
    Client,
    RetriableKafkaError,
    TopicMetadata,
)

OUTPUT_CONFIG = {"max.message.bytes": str(MAX_MESSAGE_BYTES)}
# Unlimited retention: only the run knows which entries it still needs, so it deletes them itself.
JOURNAL_CONFIG = OUTPUT_CONFIG | {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "segment.bytes": str(64 << 20),
}
_METADATA_RETRY_SECONDS = 0.05
_OPTIONAL_CONFIG_KEY = "segment.bytes"
"""It only frees disk space sooner, and some managed services forbid setting it."""


@dataclass(frozen=True)
class Shard:
    """One process of a run. Each has its own run directory, transactional id and journal partition."""

    number: int = 0
    count: int = 1
    run_id: str | None = None  # shared by all shards; defaults to that of the run directory
    reads_all_partitions: bool = False  # for a coordinator, which finds the start of all `count` shards

    def get_partitions(self, topic: TopicMetadata) -> Sequence[int]:
        """Return the partitions of `topic` that are assigned to this shard."""
        partitions = topic.partitions or range(topic.partition_count)
        return partitions if self.reads_all_partitions else partitions[self.number :: self.count]


@dataclass(frozen=True)
class TopicNames:
    """The names of a run's topics, consumer group and transactional ids."""

    prefix: str
    run_id: str

    @property
    def predictions(self) -> str:
        return f"{self.prefix}.predictions"

    @property
    def rejected(self) -> str:
        return f"{self.prefix}.rejected"

    @property
    def drift(self) -> str:
        return f"{self.prefix}.drift"

    @property
    def outcomes(self) -> str:
        return f"{self.prefix}.outcomes"

    @property
    def journal(self) -> str:
        return f"{self.prefix}.journal.{self.run_id}"

    @property
    def group(self) -> str:
        return f"tidemill-{self.run_id}"

    def list_outputs(self, *, has_labels: bool) -> list[str]:
        """Return the output topics. Only a run that `has_labels` in a topic of their own has outcomes."""
        return [self.predictions, self.rejected, self.drift, *([self.outcomes] if has_labels else [])]

    def get_transactional_id(self, shard_number: int) -> str:
        return f"{self.group}-{shard_number}"

    def find_conflicting_runs(self, client: Client) -> list[str]:
        """Return the ids of the other runs that have a journal under this prefix."""
        journal_prefix = TopicNames(self.prefix, "").journal
        run_ids = {
            name.removeprefix(journal_prefix)
            for name in client.list_topics()
            if name.startswith(journal_prefix)
        }
        return [run_id for run_id in sorted(run_ids - {self.run_id}) if "." not in run_id]


def get_standby_group(topic: str, location: str) -> str:
    """Return the consumer group of the standbys for a run directory, which may have no run id yet."""
    return f"tidemill-standby-{hashlib.sha256(f'{topic} {location}'.encode()).hexdigest()[:32]}"


def find_topic(client: Client, name: str, attempt_count: int = 40) -> TopicMetadata | None:
    """Describe the topic `name`, retrying while it is missing: a new topic reaches each broker late."""
    for _ in range(attempt_count):
        if topic := client.describe_topic(name):
            return topic
        time.sleep(_METADATA_RETRY_SECONDS)
    return None


def require_topic(client: Client, name: str, *operations: str) -> TopicMetadata:
    """Describe the topic `name`. Raise unless it exists and allows all `operations`."""
    if (topic := find_topic(client, name)) is None:
        raise TidemillError(f"Kafka has no topic {name!r}.{suggest_name(name, client.list_topics())}")
    missing = [operation for operation in operations if operation not in topic.allowed_operations]
    if missing and topic.allowed_operations:
        raise AuthorizationError(f"{' and '.join(missing)} on the topic {name}")
    return topic


def create_topic(
    client: Client,
    name: str,
    partition_count: int,
    config: Mapping[str, str],
    replica_count: int,
    *,
    validate_only: bool = False,
) -> None:
    """Create the topic `name` with `replica_count` replicas, or with the broker's default if that is 1."""
    required_config = {key: value for key, value in config.items() if key != _OPTIONAL_CONFIG_KEY}
    configs = [config] if required_config == config else [config, required_config]
    # Before Kafka 2.4, a request cannot leave the replication factor to the broker.
    replica_counts = [replica_count] if replica_count > 1 else [-1, 1]
    errors = []
    for count, entries in itertools.product(replica_counts, configs):
        try:
            return client.create_topic(
                name, partition_count, entries, validate_only=validate_only, replica_count=count
            )
        except (RetriableKafkaError, AuthorizationError):
            raise
        except TidemillError as error:
            errors.append(error)
    raise errors[0]


def ensure_topic(
    client: Client,
    name: str,
    partition_count: int,
    config: Mapping[str, str],
    *operations: str,
    replica_count: int = 1,
) -> TopicMetadata:
    """Like `require_topic`, but first create a missing topic with `partition_count` and `config`."""
    if client.describe_topic(name) is None:
        create_topic(client, name, partition_count, config, replica_count)
        if find_topic(client, name, attempt_count=100) is None:
            raise RetriableKafkaError(f"The new topic {name} has not reached the brokers after 5 s.")
    return require_topic(client, name, *operations)
