"""The commands that read or control an existing run."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidemill.cli import options, terminal
from tidemill.errors import TidemillError, UsageError
from tidemill.runtime.process import freeze_gc, tune_process

_COMMAND_DELAY = "A live run does so in a moment, and a stopped one when it next starts."
# A request releases the GIL several times, and waits this long for it each time while a snapshot loads.
_SERVER_SWITCH_INTERVAL_SECONDS = 0.0001


def predict(
    directory: options.DirectoryArgument,
    files: options.FilesArgument,
    version: options.VersionOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
    trust_pickle: options.TrustPickleOption = False,
) -> None:
    """Score files with a run's model, learning nothing, and print CSV."""
    overrides = options.read_settings(config, assignments)

    from tidemill.cli.progress import report_compilation
    from tidemill.runtime.frozen import FrozenRun, predict_files
    from tidemill.sinks import csv_text

    with report_compilation():
        tables = predict_files(
            FrozenRun(directory, version, trust_pickle=trust_pickle).require_trained(), files, overrides
        )
        csv_text.write_header(sys.stdout.buffer, next(tables).schema.names)
        for table in tables:
            csv_text.write_rows(sys.stdout.buffer, table)
            sys.stdout.buffer.flush()


def serve(
    directory: options.DirectoryArgument,
    port: Annotated[int | None, Option(metavar="P", help="0 takes any free port. [default: 8456]")] = None,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Any but the default, 127.0.0.1, needs TIDEMILL_TOKEN.")
    ] = None,
    version: options.VersionOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
    trust_pickle: options.TrustPickleOption = False,
    brokers: Annotated[str | None, Option(metavar="HOST:PORT", help="The Kafka cluster of --topic.")] = None,
    topic: Annotated[
        str | None, Option(metavar="T", help="Publish each scored event here, and follow it for aggregates.")
    ] = None,
) -> None:
    """Score events over HTTP with a run's promoted model, and show its dashboard."""
    settings = options.read_settings(config, assignments, {"serve.port": port, "serve.host": host})

    from tidemill.store.locations import is_url

    if not (is_url(directory) or directory.is_dir()):
        raise TidemillError(f"There is no directory {directory}. Give the --out directory of a run.")

    if (brokers is None) != (topic is None):
        raise UsageError("serve takes both --brokers and --topic, or neither.")

    from tidemill.serving.app import serve_model
    from tidemill.serving.publisher import EventTopic
    from tidemill.serving.reloader import ModelReloader

    tune_process(_SERVER_SWITCH_INTERVAL_SECONDS)
    event_topic = EventTopic(brokers, topic, settings.kafka) if brokers and topic else None
    serve_model(
        ModelReloader(directory, version, trust_pickle=trust_pickle), settings.serve, freeze_gc, event_topic
    )


def inspect(
    directory: options.DirectoryArgument,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    version: options.VersionOption = None,
    feature_count: Annotated[
        int, Option("--top", min=0, metavar="N", help="How many features to list.")
    ] = 20,
) -> None:
    """Show a run's settings, versions, metrics and top features."""
    import orjson

    from tidemill.cli.progress import report_compilation
    from tidemill.runtime.frozen import inspect_run
    from tidemill.settings.stored import select_non_default
    from tidemill.store.directory import JSON_OPTIONS

    with report_compilation():
        run = inspect_run(directory, version, feature_count)
    if as_json:
        print(orjson.dumps(run, option=JSON_OPTIONS | orjson.OPT_INDENT_2).decode(), end="")
    else:
        terminal.print_inspection(run, select_non_default(run["settings"]))


def report(
    directory: options.DirectoryArgument,
    target: Annotated[Path | None, Option("--to", metavar="FILE", help="[default: DIR/report.html]")] = None,
    version: options.VersionOption = None,
) -> None:
    """Write a run's dashboard as one file that opens offline."""
    from tidemill.monitor.components_report import write_components_report
    from tidemill.monitor.dashboard import write_report
    from tidemill.runtime.components import read_components
    from tidemill.runtime.frozen import FrozenRun

    if summary := read_components(directory):
        print(write_components_report(directory, summary, target))
    else:
        print(write_report(FrozenRun(directory, version), target))


def rollback(
    directory: options.DirectoryArgument,
    version: Annotated[int, Argument(metavar="VERSION", help="One of those that `inspect` lists.")],
) -> None:
    """Restore the weights of an earlier version. No event is read again."""
    from tidemill.store.snapshots import SnapshotStore

    SnapshotStore(directory).request_rollback(version)
    print(f"Version {version} is promoted. The run will continue from its weights. {_COMMAND_DELAY}")


def pause(directory: options.DirectoryArgument) -> None:
    """Stop learning. Scoring continues."""
    from tidemill.store.snapshots import SnapshotStore

    SnapshotStore(directory).request_learning("pause")
    print(f"The run will stop learning. {_COMMAND_DELAY}")


def resume(directory: options.DirectoryArgument) -> None:
    """Restart learning after a pause."""
    from tidemill.store.snapshots import SnapshotStore

    SnapshotStore(directory).request_learning("resume")
    print(f"The run will learn again. {_COMMAND_DELAY}")


def set(
    directory: options.DirectoryArgument,
    assignments: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help="Such as data.ignore=price,site.")
    ],
) -> None:
    """Ignore a column, or change a run's crosses, aggregates, challengers or evaluation."""
    import orjson

    from tidemill.runtime.changes import request_changes

    changes = orjson.dumps(request_changes(directory, assignments)).decode()
    print(terminal.escape_controls(f"The run will apply {changes}. {_COMMAND_DELAY}"))


COMMANDS = (predict, serve, inspect, report, rollback, pause, resume, set)
