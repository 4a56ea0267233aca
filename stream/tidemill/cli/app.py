"""The `tidemill` command."""

import logging
import sys
from typing import Annotated

import typer

from tidemill.cli import export_command, kafka_commands, logs, model_commands, training_commands
from tidemill.errors import TidemillError
from tidemill.runtime.process import configure_logging, tune_process

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Rich's help and tracebacks are slow to import, and the latter can print secrets among the locals.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (*training_commands.COMMANDS, *kafka_commands.COMMANDS, *model_commands.COMMANDS):
    app.command()(command)
app.command()(export_command.export)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"tidemill {version('tidemill')}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def parse_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Online learning on Kafka topics and logs."""


def main() -> None:
    tune_process()
    configure_logging()
    logs.set_log_format()
    logging.getLogger("tidemill").setLevel(logging.INFO)
    try:
        app(prog_name="tidemill")
    except (TidemillError, OSError) as error:
        logs.report_error(error)
        sys.exit(error.exit_status if isinstance(error, TidemillError) else 1)
    except Exception:
        if not logs.is_json_log():
            raise
        logs.log.exception("Unexpected error.")
        sys.exit(1)
