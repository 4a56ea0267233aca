"""The base class and value types of the settings sections."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Section(BaseModel):
    """A table of the settings file. Field names are public, and their docstrings form the reference page."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        defer_build=True,
    )

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """An estimator's pickle lacks the settings that were added after it was saved."""
        fields = type(self).model_fields
        defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


def parse_duration(duration: str) -> float:
    """Return the seconds in a `duration` such as `30s`, `1h` or `45d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|[smhdw])", duration.strip())
    if not match or float(match[1]) == 0:
        raise ValueError("expected a positive duration with a unit, such as 500ms, 30s, 10m, 1h or 45d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def flatten_keys(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested dicts in `tree` under dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return leaves


def flatten_table_keys(value: Any) -> Any:
    """TOML and `--set` read a key such as `sasl.username` as a nested table."""
    return flatten_keys(value) if isinstance(value, dict) else value


def _validate_duration(value: Any) -> str:
    parse_duration(str(value))
    return str(value)


def split_names(value: Any) -> Any:
    """Return the items of a comma-separated string, or any other `value` unchanged."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


DateOrder = Literal["day-first", "month-first"]
Duration = Annotated[str, BeforeValidator(_validate_duration)]
ColumnNames = Annotated[list[str], BeforeValidator(split_names)]
"""A list of columns. `a,b` is equivalent to `["a", "b"]`."""
