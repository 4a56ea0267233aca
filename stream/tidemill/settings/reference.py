"""The settings page of the docs. Write it with `python -m tidemill.settings.reference > docs/settings.md`."""

import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from tidemill.settings import Settings
from tidemill.settings.loading import iterate_fields

_INTRODUCTION = """\
# Settings

<!-- Written by `python -m tidemill.settings.reference`. Change the settings model, not this page. -->

Settings come from `--config FILE.toml`, then from [the environment](deployment.md#environment-variables)
as `TIDEMILL_SECTION__KEY`, then from every `--set section.key=value`, then from options such as `--label`.
A later source overrides an earlier one. A value after `--set` is TOML or a bare word, and a list of columns
may be written `a,b`. A duration has a unit: `500ms`, `30s`, `10m`, `1h`, `45d` or `2w`.

```toml
[data]
id = "event_id"
ignore = ["debug", "trace_id"]

[features]
crosses = [["site", "device"]]
```

    tidemill replay events.csv --label clicked --out runs/a --config tidemill.toml --set model.l2=1e-6

A resumed run keeps the settings that you do not give again. [The run directory](run-directory.md#resuming)
lists those that may change.
"""


def format_reference() -> str:
    """Return the Markdown of the settings page."""
    lines = [_INTRODUCTION]
    fields = [entry for entry in iterate_fields(names=["NAME"]) if not _is_inherited_key(entry[0])]
    sections = {
        name: list(group) for name, group in itertools.groupby(fields, lambda entry: entry[0].split(".")[0])
    }
    for name, field in Settings.model_fields.items():
        if name == "challengers":
            lines += [f"## {name}\n", "`challengers.NAME.*` takes the keys of `model` and `sampler`.\n"]
        elif name in sections:
            lines += [f"## {name}\n", f"{inspect.getdoc(field.annotation)}\n"]
        if name in sections:
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
            lines += [
                _format_row(key, section.model_fields[attribute])
                for key, section, attribute in sections[name]
            ]
            lines.append("")
    return "\n".join(lines)


def _is_inherited_key(key: str) -> bool:
    return key.startswith(("challengers.NAME.model.", "challengers.NAME.sampler."))


def _format_row(key: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    meaning = " ".join((field.description or "").split())
    if typing.get_origin(field.annotation) is typing.Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
    if bounds := ", ".join(_format_bounds(field.metadata)):
        meaning += f" {bounds.capitalize()}."
    cells = f"`{key}`", "" if default is None else f"`{json.dumps(default, default=str)}`", meaning
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _format_bounds(constraints: list[Any]) -> Iterator[str]:
    phrases = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below", "max_length": "at most"}
    for constraint in constraints:
        for attribute, phrase in phrases.items():
            if (bound := getattr(constraint, attribute, None)) is not None:
                yield f"{phrase} {bound:,}"


if __name__ == "__main__":
    print(format_reference(), end="")
