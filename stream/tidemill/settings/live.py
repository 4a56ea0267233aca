"""The settings that `tidemill set` changes on a run that has learned."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tidemill.errors import UsageError
from tidemill.settings import Settings, stored
from tidemill.settings.base import flatten_keys
from tidemill.settings.loading import load_settings

_LIVE_KEYS = (
    "data.ignore",
    "features.crosses",
    "aggregates.keys",
    "evaluation.alert_rate",
    "evaluation.false_*_cost",
)
_CHALLENGERS = "challengers."

Changes = Mapping[str, Any]


def apply_changes(settings: Settings, history: Iterable[Changes]) -> Settings:
    """Return `settings` after each of the `ChangeSettings.changes` in `history`."""
    for key, value in (item for changes in history for item in changes.items()):
        section, name = key.split(".", 1)
        change = stored.parse_settings({section: {name: value}}) if value is not None else None
        if key.startswith(_CHALLENGERS):
            challengers = {other: spec for other, spec in settings.challengers.items() if other != name}
            settings = settings.model_copy(
                update={section: challengers | (change.challengers if change else {})}
            )
        else:
            settings = stored.merge_settings(
                settings, change or stored.parse_settings({section: {name: None}})
            )
    return settings


def parse_changes(settings: Settings, assignments: Sequence[str]) -> dict[str, Any]:
    """Return the changes that `assignments` make to `settings`. Raise `UsageError` if a run cannot take
    one."""
    changes: dict[str, Any] = {
        text.removesuffix("=off"): None for text in assignments if text.endswith("=off")
    }
    for key in changes:
        if key != "evaluation.alert_rate" and key not in (
            _CHALLENGERS + name for name in settings.challengers
        ):
            raise UsageError(f"Only evaluation.alert_rate and a challenger of the run can be off, not {key}.")
    given = load_settings(None, [text for text in assignments if not text.endswith("=off")])
    given_keys = {text.partition("=")[0].strip().partition(".")[0] for text in assignments}
    values = given.model_dump(mode="json", exclude_unset=True, include=given_keys - {"challengers"})
    for key, value in flatten_keys(values).items():
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _LIVE_KEYS):
            raise UsageError(
                f"{key} cannot change on a live run. These can: {', '.join(_LIVE_KEYS)}, challengers."
            )
        changes[key] = value
    for name, challenger in given.challengers.items():
        if name in settings.challengers:
            raise UsageError(
                f"The run has a challenger {name}. Remove it with challengers.{name}=off, and use a new name."
            )
        changes[_CHALLENGERS + name] = challenger.model_dump(mode="json")
    old_keys = settings.aggregates.keys
    if apply_changes(settings, [changes]).aggregates.keys[: len(old_keys)] != old_keys:
        raise UsageError(
            f"aggregates.keys can only grow: list {old_keys} first. To stop using a key, ignore it."
        )
    return changes
