"""Commands to the engine, as the run directory and the Kafka journal store them."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

_STORED_KEYS = {
    "checkpoint_count": "checkpoints",
    "commands": "controls",
    "gap_count": "gaps",
    "journal_offset": "journal",
    "lost_count": "lost",
    "next_offsets": "place",
    "ranges": "shares",
    "record_count": "count",
    "rejected_bytes": "rejected",
    "row_limits": "rows",
    "shard_count": "count",
    "topics": "places",
}


class StoredModel(BaseModel):
    """An immutable value that is stored as JSON, under the keys of format 1."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
    )


class SetLearning(StoredModel):
    """Pause or resume learning. The `id` of an operator's command counts up from 1."""

    id: int
    kind: Literal["pause", "resume"]


class Rollback(StoredModel):
    """Restore the weights of the snapshot named `snapshot`. Several snapshots can share a `version`."""

    id: int
    kind: Literal["rollback"] = "rollback"
    version: int
    snapshot: str


class ChangeSettings(StoredModel):
    """Give the settings under the dotted keys of `changes` new values. None removes a challenger."""

    id: int
    kind: Literal["set"] = "set"
    changes: dict[str, Any]


class Merge(StoredModel):
    """Apply the merged update that the shard has stored as `merges/{file}`."""

    kind: Literal["merge"] = "merge"
    file: str


class ShedLoad(StoredModel):
    """Limit slow challengers by the clock. The journal stores the result as a `Skip`."""

    kind: Literal["shed"] = "shed"


class Skip(StoredModel):
    """Process at most `row_limits[name]` rows in each named challenger, until the next such command."""

    kind: Literal["skip"] = "skip"
    row_limits: dict[str, int]


OperatorCommand: TypeAlias = SetLearning | Rollback | ChangeSettings
Command: TypeAlias = Annotated[OperatorCommand | Merge | ShedLoad | Skip, Field(discriminator="kind")]
