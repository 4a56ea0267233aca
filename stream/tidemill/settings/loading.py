"""Settings from a TOML file, the environment, `--set` assignments and command-line options."""

import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tidemill.errors import UsageError, suggest_name
from tidemill.settings import Settings
from tidemill.settings.base import Section, flatten_keys
from tidemill.settings.environment import read_environment

AnyPath: TypeAlias = str | os.PathLike[str]
SettingsArgument: TypeAlias = Mapping[str, Any] | Settings | None
"""`{"model.l1": 0.01}` and `{"model": {"l1": 0.01}}` are equivalent."""

# The keys inside these tables belong to other libraries, and may have dots of their own.
_PASS_THROUGH_TABLE = "options"
# In the environment these are verbatim, since TOML would read a password such as 0x10 as a number.
_CREDENTIAL_KEY = re.compile(r"kafka\.(options|registry)\..*(password|secret|username|user\.info|token)")


def load_settings(
    config: Path | None = None,
    assignments: Sequence[str] | None = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    use_environment: bool = True,
) -> Settings:
    """Merge `config`, the environment, `key=value` `assignments` and dotted `overrides`. Later ones win.

    An override of None is ignored. Invalid settings raise `UsageError`.
    """
    tree = _read_file(config) if config else {}
    raw_values: dict[tuple[str, ...], str] = {}
    for key, text in read_environment().items() if use_environment else ():
        _assign(tree, key, text if _CREDENTIAL_KEY.fullmatch(key) else _parse_value(text))
        raw_values[_split_key(key)] = text
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError("--set takes section.key=value, such as --set model.l1=0.001.")
        _assign(tree, key, _parse_value(text))
        raw_values[_split_key(key)] = text
    for key, value in (overrides or {}).items():
        if value is not None:
            _assign(tree, key, value)
            raw_values.pop(_split_key(key), None)
    return _validate(tree, raw_values)


def combine_settings(
    config: AnyPath | None,
    settings: SettingsArgument,
    arguments: Mapping[str, Any],
    *,
    use_environment: bool = True,
) -> Settings:
    """Merge a Python caller's `config`, the environment, `settings` and non-None `arguments`, in order."""
    if isinstance(settings, Settings):
        settings = settings.model_dump(exclude_unset=True)
    if not isinstance(settings, Mapping | None):
        raise UsageError('settings takes a dict, such as {"model.l1": 0.001}.')
    overrides = flatten_keys(settings or {}) | {
        key: value for key, value in arguments.items() if value is not None
    }
    return load_settings(
        None if config is None else Path(config), (), overrides, use_environment=use_environment
    )


def _read_file(config: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {config}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{config} is not valid TOML: {error}.") from None


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _split_key(key: str) -> tuple[str, ...]:
    parts = key.strip().split(".")
    if len(parts) > 2 and parts[1].endswith(_PASS_THROUGH_TABLE):
        return (*parts[:2], ".".join(parts[2:]).strip("\"'"))
    return tuple(parts)


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *tables, name = _split_key(key)
    for table in tables:
        tree = tree.setdefault(table, {})
        if not isinstance(tree, dict):
            raise UsageError(f"Cannot set {key}: {table} is a value, not a table.")
    tree[name] = value


def _validate(tree: dict[str, Any], raw_values: dict[tuple[str, ...], str]) -> Settings:
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        errors = error.errors(include_input=False)
    # A bare word such as 2024 reads as a TOML number, though it may be the name of a column.
    for detail in errors:
        path = tuple(map(str, detail["loc"]))
        if detail["type"] in {"string_type", "list_type"} and path in raw_values:
            _assign(tree, ".".join(path), raw_values.pop(path))
            return _validate(tree, raw_values)
    raise UsageError(_format_errors(errors, tree))


def _format_errors(errors: list[ErrorDetails], tree: dict[str, Any]) -> str:
    """Describe each invalid setting. No message quotes a value, which could be a secret."""
    known_keys = [key for key, _, _ in iterate_fields(names=list(_get_table(tree, "challengers")))]
    reasons_by_message: dict[str, list[str]] = {}
    for detail in errors:
        location = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            key = ".".join([location, *list(_get_table(tree, location))[:1]])
            reasons_by_message[f"There is no setting {key}.{_suggest_key(key, known_keys)}"] = []
        else:
            # The location of an error in a union continues past the key, with the names of types.
            key = next((key for key in known_keys if f"{location}.".startswith(f"{key}.")), location)
            reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
            reasons_by_message.setdefault(f"Wrong value for {key or 'the settings'}: ", []).append(reason)
    return "\n".join(
        start + ("; or ".join(dict.fromkeys(reasons)) + "." if reasons else "")
        for start, reasons in reasons_by_message.items()
    )


def _get_table(tree: dict[str, Any], key: str) -> dict[str, Any]:
    table = tree.get(key)
    return table if isinstance(table, dict) else {}


def _suggest_key(key: str, known_keys: list[str]) -> str:
    same_suffix_keys = [other for other in known_keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return (
        suggest_name(same_suffix_keys[0], same_suffix_keys)
        if len(same_suffix_keys) == 1
        else suggest_name(key, known_keys)
    )


def iterate_fields(
    section: type[Section] = Settings, prefix: str = "", names: Sequence[str] = ()
) -> Iterator[tuple[str, type[Section], str]]:
    """Yield each setting's dotted key, section and attribute. Tables of sections repeat for `names`."""
    for attribute, field in section.model_fields.items():
        key = prefix + (field.alias or attribute)
        if _is_section(field.annotation):
            yield from iterate_fields(field.annotation, f"{key}.", names)
        elif typing.get_origin(field.annotation) is dict and _is_section(
            entry := typing.get_args(field.annotation)[1]
        ):
            for name in names:
                yield from iterate_fields(entry, f"{key}.{name}.", names)
        else:
            yield key, section, attribute


def _is_section(annotation: Any) -> typing.TypeGuard[type[Section]]:
    return isinstance(annotation, type) and issubclass(annotation, Section)
