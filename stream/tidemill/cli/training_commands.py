"""The commands that learn from files: `demo`, `replay`, `sample`, `path` and `components`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tidemill.cli import options, terminal
from tidemill.errors import UsageError

_DEMO_SECONDS_ON_TERMINAL, _DEMO_SECONDS = 45, 10
_InputsArgument = Annotated[
    list[str], Argument(metavar="FILE...", help="Files of events, or one run directory.")
]


def demo(
    scenario: Annotated[Literal["flights", "fraud"], Option(help="The events to learn.")] = "flights",
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="The run directory. [default: a new temporary one]")
    ] = None,
    seconds: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"Duration. [default: {_DEMO_SECONDS_ON_TERMINAL} on a terminal, else {_DEMO_SECONDS}]",
        ),
    ] = None,
    browser: Annotated[bool, Option(help="On a terminal with a display, open the dashboard.")] = True,
    stay: Annotated[bool, Option("--stay", help="Keep the dashboard up afterwards, until Ctrl-C.")] = False,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Learn a year of New York flights, or simulated card fraud, on a live dashboard."""
    settings, is_terminal = options.read_settings(config, assignments, {}), sys.stdout.isatty()

    from tidemill.cli.demo import replay_scenario

    seconds = seconds or (_DEMO_SECONDS_ON_TERMINAL if is_terminal else _DEMO_SECONDS)
    replay_scenario(
        scenario, settings, output_directory, seconds, open_browser=browser and is_terminal, keep_serving=stay
    )


def replay(
    files: options.FilesArgument,
    output_directory: options.OutOption,
    label: options.LabelOption = None,
    labels: Annotated[
        list[str] | None, Option(metavar="FILE", help="Delayed labels. May be repeated.")
    ] = None,
    worker_count: options.WorkersOption = None,
    start_from: options.FromOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
    trust_pickle: options.TrustPickleOption = False,
) -> None:
    """Predict, then learn, each event of some files."""
    settings = options.read_settings(config, assignments, {"data.label": label})

    from tidemill.api.jobs import execute_replay
    from tidemill.cli.progress import show_progress
    from tidemill.runtime.checkpoints import RunRequest

    request = RunRequest(output_directory, settings, start_from, trust_pickle)
    with show_progress() as progress:
        summary = execute_replay(request, files, labels or (), [progress], worker_count=worker_count)
    terminal.print_summary(summary, output_directory)


def sample(
    files: _InputsArgument,
    target: Annotated[Path, Option("--to", metavar="FILE.parquet", help="Where to write the sample.")],
    label: options.LabelOption = None,
    size: Annotated[int | None, Option(min=1, metavar="N", help="The maximum number of rows.")] = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Export the most informative events, with the offsets and weights that correct for the sampling."""
    if target.suffix != ".parquet" or target.is_dir() or not target.parent.is_dir():
        raise UsageError(
            f"--to takes a file that ends in .parquet, in a directory that exists, not {target}."
        )
    if target.resolve() in (Path(file).resolve() for file in files):
        raise UsageError(f"{target} is one of the inputs. Give --to another name.")
    settings = options.read_settings(config, assignments, {"data.label": label, "sample.size": size})

    import pyarrow.parquet

    from tidemill.cli.progress import show_progress
    from tidemill.runtime.batch import export_sample
    from tidemill.runtime.precompile import start_precompilation

    start_precompilation()
    with show_progress() as progress:
        table = export_sample(files, settings, [progress])
    pyarrow.parquet.write_table(table, target)
    print(terminal.escape_controls(f"Wrote {table.num_rows:,} rows to {target}"))


def path(
    files: _InputsArgument,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="A new directory for the path and its chosen model.")
    ],
    label: options.LabelOption = None,
    worker_count: options.WorkersOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Fit a lasso, ridge, elastic-net or best-subset path, and choose a model on it."""
    settings = options.read_settings(config, assignments, {"data.label": label})

    from tidemill.api.jobs import execute_path
    from tidemill.cli.progress import show_progress

    with show_progress() as progress:
        summary = execute_path(files, output_directory, settings, [progress], worker_count=worker_count)
    terminal.print_path(summary, output_directory)


def components(
    files: options.FilesArgument,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="A new directory for the loadings and the report.")
    ],
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Find sparse components: PCA for numbers and MCA for categories."""
    settings = options.read_settings(config, assignments)

    from tidemill.cli.components import print_components
    from tidemill.cli.progress import show_progress
    from tidemill.monitor.components_report import write_components_report
    from tidemill.runtime.components import find_components

    with show_progress() as progress:
        summary = find_components(files, output_directory, settings, [progress])
    write_components_report(output_directory, summary)
    print_components(summary, output_directory)


COMMANDS = (demo, replay, sample, path, components)
