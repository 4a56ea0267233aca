"""`tidemill set`: queues a change of settings for the writer of a run directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidemill.commands import ChangeSettings
from tidemill.engine.engine import Engine
from tidemill.engine.features import list_feature_variants
from tidemill.errors import UsageError, suggest_name
from tidemill.positions import KafkaPosition, ReplayPosition
from tidemill.schema.aggregate_names import list_aggregate_inputs, list_aggregate_names, list_derived_names
from tidemill.schema.columns import get_column_keys
from tidemill.settings import Settings, live, stored
from tidemill.store.snapshots import SnapshotStore
from tidemill_models.features.options import is_listed_column
from tidemill_models.features.tables import get_column_key


def request_changes(directory: Path | str, assignments: Sequence[str]) -> dict[str, Any]:
    """Validate and queue the `section.key=value` `assignments`, and return the changes."""
    store = SnapshotStore(directory)
    store.list_candidates(None)  # Fail before creating a lock file in a directory with no run.
    with store.commands.lock():
        header = store.list_headers()[-1]
        if not isinstance(header.position, ReplayPosition | KafkaPosition):
            raise UsageError(
                "Settings can change on a replay or a run that has started and has no --workers."
            )
        queued = store.commands.list_commands(after_id=header.last_command_id)
        history = [command.changes for command in queued if isinstance(command, ChangeSettings)]
        before = live.apply_changes(stored.parse_settings(header.settings), history)
        changes = live.parse_changes(before, assignments)
        after = live.apply_changes(before, [changes])
        _check_names(before, after, store.read_state(header.name)["intake"]["events"]["columns"])
        ignored_keys = get_column_keys(after.data.ignore) - get_column_keys(before.data.ignore)
        derived_names = list_derived_names(after, ignored_keys)
        if derived_names:
            changes["data.ignore"] = list(dict.fromkeys([*after.data.ignore, *derived_names]))
        for name, spec in after.challengers.items() if ignored_keys else ():
            if spec.ignore is not None and name in before.challengers:
                ignored = [*spec.ignore, *sorted(ignored_keys), *derived_names]
                changes[f"challengers.{name}"] = spec.model_dump(mode="json") | {"ignore": ignored}
        # This raises for a model that cannot run, which would otherwise stop the run.
        new_challengers = {
            name: spec for name, spec in after.challengers.items() if name not in before.challengers
        }
        Engine(after.model_copy(update={"challengers": new_challengers}))
        store.commands.add(
            ChangeSettings(id=store.commands.get_next_id(header.last_command_id), changes=changes)
        )
    return changes


def _check_names(before: Settings, after: Settings, columns: Sequence[str]) -> None:
    """Raise if `after` names a column that the run has not seen."""
    known_keys = get_column_keys([*columns, *list_aggregate_names(after)])
    for name in sorted(_list_names(after) - _list_names(before)):
        key = get_column_key(name)
        if not any(is_listed_column(known, [key]) for known in known_keys):
            raise UsageError(f"The run's last snapshot has no column {name!r}.{suggest_name(name, columns)}")


def _list_names(settings: Settings) -> set[str]:
    variants = [settings, *list_feature_variants(settings).values()]
    crossed = [name for variant in variants for pair in variant.features.crosses for name in pair]
    return {
        *(name for variant in variants for name in variant.data.ignore),
        *crossed,
        *(name for _, name in list_aggregate_inputs(settings)),
    }
