"""The label input of a run whose `--from` run joined late labels."""

from tidemill.errors import UsageError
from tidemill.positions import get_kafka_position
from tidemill.runtime.checkpoints import RunRequest
from tidemill.settings import stored
from tidemill.store.snapshots import SnapshotStore, split_version


def inherit_label_topic(request: RunRequest, event_topic: str | None) -> str | None:
    """Return the label topic for a `request` without `--labels`, or None if it inherits no join.

    Raise if the join has no label topic for `event_topic`, which is None in a replay. Nothing is written.
    """
    if request.start_from is None:
        return None
    # A resumed run does not need its parent, which may have been deleted.
    headers = [header for header in SnapshotStore(request.output_directory).list_headers() if header.position]
    directory, version = split_version(request.start_from)
    header = headers[-1] if headers else SnapshotStore(directory).list_candidates(version)[0]
    saved = stored.parse_settings(header.settings).labels
    if saved.window is None or stored.merge_settings(saved, request.settings.labels).window is None:
        return None
    if position := get_kafka_position(header.position):
        from tidemill.kafka.journal import EVENTS, LABELS

        if position.topics[EVENTS].topic == event_topic:
            return position.topics[LABELS].topic
    pending_count = header.summary["labels"]["pending"]
    raise UsageError(
        f"The run in --from {request.start_from} joins late labels (labels.window={saved.window}, "
        f"{pending_count:,} pending events). Give the label {'topic' if event_topic else 'files'} with "
        "--labels, or drop the join and its pending events with --set labels.window=off."
    )
