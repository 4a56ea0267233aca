"""The settings that a snapshot stores, and the changes that are compatible with its state."""

import fnmatch
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.settings.base import Section, flatten_keys
from tidemill.settings.operations import InputSettings

AnySection = TypeVar("AnySection", bound=Section)

# These describe a process and its connections rather than a run, and contain every secret.
_UNSTORED_SECTIONS = {"kafka", "log", "monitor", "serve", "cluster"}
_MODEL_SECTIONS = (
    *("data", "labels", "features", "aggregates", "model", "sampler", "sample"),
    *("challengers", "evaluation", "drift"),
)

MUTABLE_ON_RESUME = (
    *(f"challengers.*.{key}" for key in ("min_gain", "promote", "time_share")),
    *(
        f"{prefix}sampler.{key}"
        for prefix in ("", "challengers.*.")
        for key in ("c", "negatives_per_positive")
    ),
    *(
        "data.keep",
        "data.keep_types.*",
        "data.served_prediction",
        "data.dates.*",
        "engine.batch_size",
        "engine.snapshot_every",
    ),
    *("aggregates.keep", "evaluation.alert_rate", "evaluation.false_*_cost"),
    *("labels.max_*", "labels.memory_mb", "labels.outage"),
    *("input.*", "components.*", "kafka.*", "path.*", "snapshots.*"),
)
MUTABLE_ON_WARM_START = (
    *MUTABLE_ON_RESUME,
    *(f"data.{key}" for key in ("holdout", "id", "label", "positive", "time", "time_format", "weight")),
    *("aggregates.max_keys", "engine.seed", "evaluation.*", "labels.*", "sample.*"),
)


def dump_settings(settings: Settings) -> dict[str, Any]:
    """Return the JSON form of `settings` for a snapshot, with no secrets."""
    kafka = {"output_prefix": settings.kafka.output_prefix}
    return settings.model_dump(mode="json", exclude=_UNSTORED_SECTIONS) | {"kafka": kafka}


def parse_settings(stored: dict[str, Any]) -> Settings:
    """Validate a snapshot's settings. Class names in them are marked as `StoredClassName`."""
    try:
        return Settings.model_validate(stored, context="snapshot")
    except ValidationError as error:
        keys = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
        raise TidemillError(
            f"The snapshot has settings unknown to this tidemill ({keys}). Upgrade it."
        ) from None


def select_model_settings(settings: Settings) -> Settings:
    """Return the sections that `--from` inherits: none about sources, sinks or snapshots."""
    sections = {section: getattr(settings, section) for section in _MODEL_SECTIONS}
    return Settings(input=InputSettings(null_values=settings.input.null_values), **sections)


def merge_settings(base: AnySection, overrides: AnySection) -> AnySection:
    """Return `base` with every value that is set explicitly in `overrides`."""
    values = {name: getattr(overrides, name) for name in overrides.model_fields_set}
    for name, value in values.items():
        if isinstance(value, Section):
            values[name] = merge_settings(getattr(base, name), value)
    return base.model_copy(update=values)


def find_conflicts(before: Settings, after: Settings, mutable_keys: Sequence[str]) -> list[str]:
    """Describe each changed setting that matches no glob pattern in `mutable_keys`."""
    old, new = flatten_keys(dump_settings(before)), flatten_keys(dump_settings(after))
    return [
        f"{key} was {json.dumps(old.get(key))} and is now {json.dumps(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key) and not any(fnmatch.fnmatchcase(key, glob) for glob in mutable_keys)
    ]


def select_non_default(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `model.kind` and every non-default value of a snapshot's settings, under dotted keys."""
    unchanged = Settings.model_validate({"challengers": {name: {} for name in stored["challengers"]}})
    defaults = flatten_keys(dump_settings(unchanged)) | {"model.kind": None}
    return {key: value for key, value in flatten_keys(stored).items() if value != defaults.get(key)}
