"""The arguments and options that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tidemill.cli.logs import set_log_format

if TYPE_CHECKING:
    from tidemill.settings import Settings

ConfigOption = Annotated[Path | None, Option("--config", metavar="FILE.toml", help="A settings file.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="One setting, such as model.l1=0.001. May be repeated."),
]
LabelOption = Annotated[str | None, Option("--label", metavar="COLUMN", help="The column to predict.")]
OutOption = Annotated[
    Path, Option("--out", metavar="DIR", help="The run directory. A run that is already there is resumed.")
]
FromOption = Annotated[
    str | None, Option("--from", metavar="DIR[@VERSION]", help="Start from the model of another run.")
]
WorkersOption = Annotated[int | None, Option("--workers", min=1, metavar="N", help="Use N workers on Ray.")]
TrustPickleOption = Annotated[
    bool,
    Option("--trust-pickle", help="Load the run's River or scikit-learn models, which can run any code."),
]
VersionOption = Annotated[
    int | None, Option("--version", metavar="N", help="A kept version, instead of the promoted one.")
]
DirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="A run directory.")]
FilesArgument = Annotated[
    list[str], Argument(metavar="FILE...", help="Files of events, read in order. - is standard input.")
]


def read_settings(
    config: Path | None, assignments: list[str] | None, overrides: Mapping[str, Any] | None = None
) -> "Settings":
    """Validate the settings. Call it before importing a job, so that a mistake is reported at once."""
    from tidemill.settings.loading import load_settings

    settings = load_settings(config, assignments, overrides)
    set_log_format(settings.log.format)
    return settings
