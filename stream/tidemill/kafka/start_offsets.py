"""The start offsets of a new run, and its exclusive use of the output topics."""

import contextlib
import logging
from collections.abc import Mapping
from datetime import datetime

from tidemill.errors import UsageError
from tidemill.kafka.clients.protocol import EARLIEST, LATEST, Client
from tidemill.kafka.journal import EVENTS, Journal, WriterMarker
from tidemill.kafka.topics import (
    JOURNAL_CONFIG,
    OUTPUT_CONFIG,
    Shard,
    TopicNames,
    ensure_topic,
    require_topic,
)
from tidemill.kafka.union import select_offsets
from tidemill.positions import KafkaPosition, TopicOffsets
from tidemill.settings.operations import KafkaSettings

log = logging.getLogger(__name__)


def initialize_position(
    client: Client,
    topics: Mapping[str, str],
    names: TopicNames,
    settings: KafkaSettings,
    shard: Shard,
    parent: KafkaPosition | None,
) -> KafkaPosition:
    """Create the journal and return the start of `topics`, by role. `parent` is that of `--from`."""
    starts = {
        role: _find_start(client, topic, settings.start, shard, parent) for role, topic in topics.items()
    }
    _check_no_conflict(client, names, settings)
    replica_count = require_topic(client, topics[EVENTS]).replica_count
    ensure_topic(
        client, names.journal, shard.count, JOURNAL_CONFIG, "READ", "WRITE", replica_count=replica_count
    )
    _check_no_conflict(client, names, settings)  # Of two concurrent runs, at least one now sees the other.
    events = starts[EVENTS]
    published = _fence_conflicting_runs(client, names, events)
    if not settings.take_over:
        return KafkaPosition(prefix=names.prefix, topics=starts)
    # Events that the fenced run did not reach still need a prediction.
    offsets = {key: min(offset, published.get(key, offset)) for key, offset in events.offsets.items()}
    starts[EVENTS] = events.model_copy(update={"offsets": offsets})
    learned = _get_parent_offsets(parent, events.topic, events.id)
    return KafkaPosition(prefix=names.prefix, topics=starts, published=published, learned=learned)


def ensure_output_topics(
    client: Client, names: TopicNames, event_topic: str, *, has_labels: bool = False
) -> None:
    """Create the missing output topics. Those with a message per event are partitioned like `event_topic`."""
    events = require_topic(client, event_topic)
    for topic in names.list_outputs(has_labels=has_labels):
        count = events.partition_count if topic in (names.predictions, names.outcomes) else 1
        ensure_topic(client, topic, count, OUTPUT_CONFIG, "WRITE", replica_count=events.replica_count)


def _find_start(
    client: Client, name: str, start: str, shard: Shard, parent: KafkaPosition | None
) -> TopicOffsets:
    topic = require_topic(client, name, "READ")
    partitions, parent_offsets = shard.get_partitions(topic), _get_parent_offsets(parent, name, topic.id)
    offsets = client.list_offsets(name, partitions, EARLIEST if start == "earliest" else LATEST)
    if start not in ("earliest", "latest"):
        timestamp_ms = max(round(datetime.fromisoformat(start).timestamp() * 1000), 0)
        offsets_at_time = client.list_offsets(name, partitions, timestamp_ms)
        offsets |= {partition: offset for partition, offset in offsets_at_time.items() if offset >= 0}
    offsets = {key: max(offset, parent_offsets.get(key, 0)) for key, offset in offsets.items()}
    return TopicOffsets(topic=name, id=topic.id, offsets=offsets)


def _get_parent_offsets(parent: KafkaPosition | None, name: str, topic_id: str) -> dict[int, int]:
    positions = parent.topics.values() if parent else ()
    return {key: offset for item in positions for key, offset in select_offsets(item, name, topic_id).items()}


def _check_no_conflict(client: Client, names: TopicNames, settings: KafkaSettings) -> None:
    run_ids = names.find_conflicting_runs(client)
    if run_ids and not settings.take_over and client.describe_topic(names.predictions):
        raise UsageError(
            f"Another run ({', '.join(run_ids)}) writes {names.predictions}. Resume it with its own --out, "
            "run beside it with --set kafka.output_prefix=NAME, "
            "or replace it with --set kafka.take_over=true."
        )


def _fence_conflicting_runs(client: Client, names: TopicNames, events: TopicOffsets) -> dict[int, int]:
    """Stop the other runs permanently. Return the offsets below which they published predictions."""
    published: dict[int, int] = {}
    for run_id in names.find_conflicting_runs(client):
        log.info("Taking over %s from the run %s.", names.predictions, run_id)
        other_names, marker = (
            TopicNames(names.prefix, run_id),
            WriterMarker(process="", successor=names.run_id),
        )
        for shard_number in range(
            require_topic(client, other_names.journal, "READ", "WRITE").partition_count
        ):
            with contextlib.closing(Journal(client, other_names, shard_number, marker)) as journal:
                manifest = journal.find_last_manifest(journal.fence_writers())
            if manifest:
                ends = select_offsets(manifest.ranges[EVENTS].next_offsets, events.topic, events.id)
                published |= {key: max(offset, published.get(key, 0)) for key, offset in ends.items()}
    return published
