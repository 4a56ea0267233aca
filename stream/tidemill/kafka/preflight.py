"""`tidemill check`: verifies the topics, permissions and retention that a run needs. It writes no message."""

import contextlib
import uuid
from collections.abc import Iterator

from tidemill.errors import TidemillError
from tidemill.kafka.clients.protocol import EARLIEST, LATEST, AuthorizationError, Client
from tidemill.kafka.topics import JOURNAL_CONFIG, OUTPUT_CONFIG, TopicNames, create_topic, require_topic
from tidemill.kafka.union import split_topics
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration

OK, WARNING, PROBLEM = "ok", "warning", "problem"
CheckResults = Iterator[tuple[str, str]]

_RETAINED_SNAPSHOT_COUNT = 10
_HOUR_SECONDS = 3600


def run_checks(client: Client, topic: str, label_topic: str | None, settings: Settings) -> CheckResults:
    """Yield `(severity, message)` for each check of a new run on `topic` and `label_topic`."""
    topics = split_topics(topic)
    topic = topics[0]
    names = TopicNames(settings.kafka.output_prefix or topic, uuid.uuid4().hex)
    checks = [_check_input(client, name, settings) for name in (*topics, label_topic) if name]
    checks += [
        _check_output(client, name, topic) for name in names.list_outputs(has_labels=bool(label_topic))
    ]
    for check in (*checks, _check_journal(client, names, topic), _check_transactions(client, names, topic)):
        try:
            yield from check
        except AuthorizationError as error:
            yield PROBLEM, f"A permission is missing: {error.args[0]}."
        except TidemillError as error:
            yield PROBLEM, str(error)


def _check_input(client: Client, topic: str, settings: Settings) -> CheckResults:
    partitions = range(require_topic(client, topic, "READ").partition_count)
    start, end = (sum(client.list_offsets(topic, partitions, bound).values()) for bound in (EARLIEST, LATEST))
    yield OK, f"{topic} can be read. Partitions: {len(partitions)}. Offsets retained: {end - start:,}."
    try:
        yield from _check_retention(topic, client.get_topic_config(topic), settings)
    except AuthorizationError:
        yield WARNING, f"The retention of {topic} cannot be checked without DESCRIBE_CONFIGS on it."


def _check_retention(topic: str, config: dict[str, str], settings: Settings) -> CheckResults:
    """Recovery rereads every message after its snapshot."""
    interval, policy = settings.engine.snapshot_every, config["cleanup.policy"]
    interval_seconds = 0 if isinstance(interval, int) else parse_duration(interval)
    required_seconds = max(_HOUR_SECONDS, _RETAINED_SNAPSHOT_COUNT * interval_seconds)
    if "compact" in policy and int(config["min.compaction.lag.ms"]) < 1000 * required_seconds:
        hint = f"Set its min.compaction.lag.ms to at least {1000 * required_seconds:.0f}."
        yield WARNING, f"{topic} is compacted, which can remove records that a recovery needs. {hint}"
    retention_seconds = int(config["retention.ms"]) / 1000
    if "delete" not in policy or retention_seconds < 0:
        yield OK, f"{topic} has no retention time limit."
    elif retention_seconds < required_seconds:
        yield (
            WARNING,
            f"{topic} retains messages for only {retention_seconds:g} s. Longer downtime loses input.",
        )
    else:
        yield (
            OK,
            f"{topic} retains messages for {retention_seconds / _HOUR_SECONDS:g} h, which bounds downtime.",
        )
    if "delete" in policy and (retention_bytes := int(config["retention.bytes"])) >= 0:
        yield WARNING, f"{topic} retains only {retention_bytes:,} bytes per partition, regardless of age."


def _get_replica_count(client: Client, event_topic: str) -> int:
    """`_check_input` reports a topic that is missing or forbidden."""
    with contextlib.suppress(TidemillError):
        if topic := client.describe_topic(event_topic):
            return topic.replica_count
    return 1


def _check_output(client: Client, topic: str, event_topic: str) -> CheckResults:
    expected_count = _get_replica_count(client, event_topic)
    if client.describe_topic(topic):
        replica_count = require_topic(client, topic, "WRITE").replica_count
        yield OK, f"{topic} can be written."
        if replica_count < expected_count:
            yield (
                WARNING,
                f"{topic} has replication factor {replica_count}, but {event_topic} has {expected_count}.",
            )
    else:
        create_topic(client, topic, 1, OUTPUT_CONFIG, expected_count, validate_only=True)
        yield OK, f"{topic} can be created."


def _check_journal(client: Client, names: TopicNames, event_topic: str) -> CheckResults:
    replica_count = _get_replica_count(client, event_topic)
    create_topic(client, names.journal, 1, JOURNAL_CONFIG, replica_count, validate_only=True)
    yield OK, f"A journal, {TopicNames(names.prefix, 'RUN').journal}, can be created."
    if (run_ids := names.find_conflicting_runs(client)) and client.describe_topic(names.predictions):
        hint = "A new --out needs kafka.output_prefix or kafka.take_over."
        yield WARNING, f"Another run ({', '.join(run_ids)}) has written {names.predictions}. {hint}"


def _check_transactions(client: Client, names: TopicNames, topic: str) -> CheckResults:
    with contextlib.closing(client.create_producer(names.get_transactional_id(0))) as producer:
        producer.init_transactions()
        yield OK, "Transactional ids that start with tidemill- can be used."
        if client.describe_topic(topic):
            producer.begin_transaction()
            producer.send_offsets(names.group, {topic: {0: 0}})
            producer.abort_transaction()
            yield OK, "Consumer groups that start with tidemill- can be used."
