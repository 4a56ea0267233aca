"""The commands that use Kafka: `run`, `feed` and `check`."""

import contextlib
from typing import Annotated

from typer import Argument, Option

from tidemill.cli import options, terminal
from tidemill.errors import TidemillError, UsageError

_BrokersOption = Annotated[str, Option(metavar="HOST:PORT", help="One broker, or several joined by commas.")]
_TopicOption = Annotated[
    list[str], Option("--topic", metavar="T", help="The topic of events. May be repeated.")
]
_LabelsOption = Annotated[str | None, Option(metavar="TOPIC", help="A topic of delayed labels.")]


def run(
    brokers: _BrokersOption,
    topics: _TopicOption,
    output_directory: options.OutOption,
    label: options.LabelOption = None,
    labels: _LabelsOption = None,
    until_idle: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Stop after catching up and waiting this long.")
    ] = None,
    is_standby: Annotated[
        bool, Option("--standby", help="Wait, and take over when the active process dies.")
    ] = False,
    worker_count: options.WorkersOption = None,
    start_from: options.FromOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
    trust_pickle: options.TrustPickleOption = False,
) -> None:
    """Predict, then learn, each event of a Kafka topic, exactly once."""
    settings = options.read_settings(config, assignments, {"data.label": label})

    from tidemill.api.jobs import execute_stream
    from tidemill.cli.progress import show_progress
    from tidemill.runtime.checkpoints import RunRequest

    request = RunRequest(output_directory, settings, start_from, trust_pickle)
    with show_progress() as progress:
        summary = execute_stream(
            request,
            brokers,
            topics,
            labels,
            until_idle,
            [progress],
            worker_count=worker_count,
            is_standby=is_standby,
        )
    if summary:
        terminal.print_summary(summary, output_directory)


def feed(
    file: Annotated[str, Argument(metavar="FILE", help="A file of events or labels. - is standard input.")],
    brokers: _BrokersOption,
    topic: Annotated[str, Option(metavar="T", help="The topic, which is created if necessary.")],
    partitions: Annotated[
        int | None, Option(min=1, metavar="N", help="For a new topic. [default: 1]")
    ] = None,
    rate: Annotated[float | None, Option(metavar="EVENTS_PER_S", help="[default: unlimited]")] = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Send the records of a file to a Kafka topic, as JSON."""
    from tidemill.kafka.file_producer import produce_files

    if rate is not None and not rate > 0:
        raise UsageError(f"--rate must be more than 0, not {rate}.")
    counts = produce_files(
        [file], brokers, topic, options.read_settings(config, assignments), partitions, rate
    )
    note = f", of which {counts.unreadable_count:,} could not be decoded and were sent unchanged"
    print(f"Sent {counts.record_count:,} records to {topic}{note if counts.unreadable_count else ''}.")


def check(
    brokers: _BrokersOption,
    topics: _TopicOption,
    labels: _LabelsOption = None,
    config: options.ConfigOption = None,
    assignments: options.SetOption = None,
) -> None:
    """Check the topics, permissions and retention that a run needs."""
    from tidemill.kafka.clients.factory import connect
    from tidemill.kafka.preflight import PROBLEM, run_checks
    from tidemill.kafka.union import join_topics

    settings, problem_count = options.read_settings(config, assignments), 0
    with contextlib.closing(connect(brokers, settings.kafka)) as client:
        for severity, message in run_checks(client, join_topics(topics), labels, settings):
            print(f"{severity:8}{message}")
            problem_count += severity == PROBLEM
    if problem_count:
        raise TidemillError("A run would fail. Fix the lines marked as problems.")


COMMANDS = (run, feed, check)
