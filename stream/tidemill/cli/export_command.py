"""The `export` command."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from tidemill.cli import options
from tidemill.cli.terminal import escape_controls
from tidemill.errors import UsageError

log = logging.getLogger(__name__)


def export(
    directory: options.DirectoryArgument,
    target: Annotated[Path, Option("--to", metavar="FILE", help="A .parquet or .csv file.")],
    name_files: Annotated[
        list[str] | None,
        Option("--names", metavar="FILE", help="Events from which to name rare features. May be repeated."),
    ] = None,
    version: options.VersionOption = None,
) -> None:
    """Write a run's intercept, coefficients, scalers and curve knots as a table."""
    if target.suffix.lower() not in (".parquet", ".csv"):
        raise UsageError(f"--to must end in .parquet or .csv, but is {target}.")

    from tidemill.cli.progress import report_compilation
    from tidemill.runtime.export import export_model, write_table
    from tidemill.runtime.frozen import FrozenRun

    with report_compilation():
        run = FrozenRun(directory, version).require_trained()
        table, unnamed_fraction, unnamed_count = export_model(run, name_files or ())
    write_table(table, target)
    print(escape_controls(f"Wrote {table.num_rows:,} rows of version {run.header.version} to {target}."))
    print(f"{100 * unnamed_fraction:.3g}% of the absolute weight has no name (count: {unnamed_count:,}).")
    if unnamed_count:
        cause = (
            "The columns in data.sensitive are never exported, and --names FILE names other rare features."
            if run.settings.data.sensitive
            else "--names FILE names those that occur in FILE."
        )
        log.warning("The table differs from `predict` for an event with an unnamed feature. %s", cause)
