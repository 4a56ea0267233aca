"""The source and sink positions that a snapshot stores: one type for each kind of job."""

from typing import Any, TypeAlias

from tidemill.commands import StoredModel


class ReplayPosition(StoredModel):
    """The position of a replay in one process."""

    source: Any = None
    """The source's own JSON position."""
    sinks: dict[str, int] = {}
    """The committed size of each output."""


class ShardedReplayPosition(StoredModel):
    """The position of a replay with workers, between two rounds."""

    inputs: list[Any] = []
    """The progress in each file."""
    generation: int = 0
    snapshots: list[str] = []
    """The name of each shard's snapshot."""
    checkpoint_count: int = 0
    incidents: Any = None
    """The incident deduplicator's state."""
    rejected_bytes: int = 0
    merge_count: int = 0


class ReplayShardPosition(StoredModel):
    """Marks the snapshot of a replay's shard, whose position is in the merged snapshot."""


class PathPosition(StoredModel):
    """The inputs of a fitted path: each one's real path, with its stat signature or its snapshot's name."""

    inputs: list[list[Any]]


class TopicOffsets(StoredModel):
    """The next offset of each partition of a topic."""

    topic: str
    id: str
    offsets: dict[int, int]


class KafkaPosition(StoredModel):
    """The position of a live run after a committed step."""

    prefix: str
    topics: dict[str, TopicOffsets]
    """By role: `events`, and `labels` if there are late labels."""
    step: int = 0
    journal_offset: int = 0
    """The offset of that step's manifest."""
    published: dict[int, int] = {}
    """By partition, the offset below which the run that this one replaced has published predictions."""
    learned: dict[int, int] = {}
    """By partition, the offset below which the run in `--from` has learned."""
    gap_count: int = 0
    lost_count: int = 0


class ShardedKafkaPosition(StoredModel):
    """The position of a live run with workers. It is exact only when the shards have stopped."""

    combined: KafkaPosition
    generation: int
    shard_count: int
    starts: list[KafkaPosition] = []
    """Each shard's initial position, until the shards have snapshots of their own."""
    incident_bytes: list[int]
    """How much of each shard's drift.jsonl has been read."""
    incidents: Any = None
    """The incident deduplicator's state."""
    merge_count: int = 0


Position: TypeAlias = (
    ReplayPosition
    | ShardedReplayPosition
    | ReplayShardPosition
    | PathPosition
    | KafkaPosition
    | ShardedKafkaPosition
)


def get_kafka_position(position: Position | None) -> KafkaPosition | None:
    """Return the topic offsets of a live run, with or without workers, and None for any other job."""
    if isinstance(position, ShardedKafkaPosition):
        return position.combined
    return position if isinstance(position, KafkaPosition) else None


def summarize_position(position: Position | None) -> dict[str, int]:
    """Return the counts that `position` adds to summary.json."""
    match position:
        case KafkaPosition():
            return {"gaps": position.gap_count, "lost": position.lost_count}
        case ShardedKafkaPosition():
            counts = {"workers": position.shard_count, "merges": position.merge_count}
            return summarize_position(position.combined) | counts
        case ShardedReplayPosition():
            return {"workers": len(position.snapshots), "merges": position.merge_count}
    return {}


def dump_position(position: Position | None) -> Any:
    """Return the JSON form of `position`, which `parse_position` reads."""
    if position is None:
        return None
    fields = position.model_dump(exclude={"combined", "starts", "merge_count"})
    summary = {"summary": summarize_position(position)}
    match position:
        case KafkaPosition():
            return {"kafka": fields} | summary
        case ShardedKafkaPosition():
            shards = fields | {"starts": list(map(dump_position, position.starts))}
            return dump_position(position.combined) | summary | {"shards": shards}
        case ShardedReplayPosition():
            return {"rounds": fields} | summary
        case ReplayShardPosition():
            return {"shard": True}
        case PathPosition():
            return {"path": position.inputs}
    return fields


def parse_position(stored: Any) -> Position | None:
    """Return the position whose JSON form is `stored`."""
    match stored:
        case None:
            return None
        case {"kafka": combined, "shards": shards, "summary": {"merges": merge_count}}:
            starts = [start["kafka"] for start in shards.get("starts", ())]
            return ShardedKafkaPosition(
                **shards | {"starts": starts}, combined=combined, merge_count=merge_count
            )
        case {"kafka": fields}:
            return KafkaPosition(**fields)
        case {"rounds": fields, "summary": {"merges": merge_count}}:
            return ShardedReplayPosition(**fields, merge_count=merge_count)
        case {"shard": True}:
            return ReplayShardPosition()
        case {"path": inputs}:
            return PathPosition(inputs=inputs)
    return ReplayPosition(**stored)
