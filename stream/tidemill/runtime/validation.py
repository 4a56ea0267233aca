"""Checks that a job's settings, inputs and run directory are compatible."""

from typing import Any, TypeVar

from tidemill.errors import RunInterruptedError, TidemillError, UsageError
from tidemill.positions import KafkaPosition, ReplayPosition, ShardedKafkaPosition, ShardedReplayPosition
from tidemill.protocols import Summary
from tidemill.runtime.checkpoints import CheckpointManager
from tidemill.settings import Settings

AnyPosition = TypeVar(
    "AnyPosition", ReplayPosition, ShardedReplayPosition, KafkaPosition, ShardedKafkaPosition
)

_JOB_NAMES = {
    ReplayPosition: "a replay",
    ShardedReplayPosition: "a replay with --workers",
    KafkaPosition: "`run`",
    ShardedKafkaPosition: "`run` with --workers",
}
_SHARDED_TYPES = {ReplayPosition: ShardedReplayPosition, KafkaPosition: ShardedKafkaPosition}
_MIN_ORPHAN_LABELS = 20


def validate_labels(
    settings: Settings, *, has_label_input: bool = False, remedy: str = "give the labels with --labels"
) -> None:
    """Check that labels are either a column or a separate input. `remedy` is for a window with no input."""
    if has_label_input:
        if settings.labels.window is None or settings.labels.default is None:
            raise UsageError(
                "--labels needs labels.window and labels.default, such as "
                "--set labels.window=1h --set labels.default=0."
            )
    elif settings.labels.window is not None:
        raise UsageError(f"labels.window is set, so {remedy}.")
    elif not settings.data.label and settings.model.class_ is None:  # An estimator may be unsupervised.
        raise UsageError("Name the column to predict with --label.")


def require_position(checkpoints: CheckpointManager[Any], expected: type[AnyPosition]) -> AnyPosition | None:
    """Return the stored position if the same kind of job wrote it, or None in a new run."""
    position, directory = checkpoints.position, checkpoints.directory
    if position is None or isinstance(position, expected):
        return position
    if type(position) is _SHARDED_TYPES.get(expected):
        raise UsageError(f"{directory} was made with --workers. Give --workers again; 1 is enough.")
    take_over = ", with kafka.take_over=true" if isinstance(position, KafkaPosition) else ""
    raise UsageError(
        f"{directory} was not made by {_JOB_NAMES[expected]}. To continue from its model, "
        f"give --from {directory} and a new --out{take_over if expected is ShardedKafkaPosition else ''}."
    )


def require_events(event_count: int) -> None:
    if not event_count:
        raise TidemillError("The input has no records, so there is nothing to learn from.")


def validate_replay_result(summary: Summary, *, is_finished: bool) -> Summary:
    """Return `summary`, unless the replay was interrupted or its labels cannot have been right."""
    if not is_finished:
        raise RunInterruptedError(
            f"Stopped after {summary['events']:,} events, all saved. Run the same command to continue."
        )
    if (positive := summary.get("positive")) and not positive["count"] and len(positive["others"]) > 1:
        raise TidemillError(
            f"data.positive is {positive['label']!r}, and no label is. The labels are "
            f"{', '.join(map(repr, positive['others']))}. Correct it, and replay into a new --out."
        )
    counts = summary.get("labels", {})
    if counts.get("labels_orphan", 0) >= _MIN_ORPHAN_LABELS and not counts["labels_matched"]:
        raise TidemillError(
            f"None of the {counts['labels_read']:,} labels belongs to an event. "
            "Check the ids and times in both inputs, and replay into a new --out."
        )
    return summary
