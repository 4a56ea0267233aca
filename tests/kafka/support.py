"""Runs on a real broker: in this process, on a thread, or through the command line."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from tests.broker import Broker
from tests.kafka import topics
from tests.runtime.support import create_settings, generate_events
from tests.support import run_replay, wait_until
from tidemill.api.jobs import execute_stream
from tidemill.runtime.checkpoints import RunRequest

CLI_COMMAND = [sys.executable, "-m", "tidemill"]
LONG_TIMEOUT = "kafka.timeout=60s"


def generate_records(count, first_id=0):
    """Return `count` events with consecutive ids, and times one second apart."""
    ids = range(first_id, first_id + count)
    return generate_events(count, first_id).assign(id=ids, time=[10**9 + id for id in ids]).to_dict("records")


def build_set_options(*assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def run_cli(*arguments, **environment):
    command = [*CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)


def replay_records(directory, rows, *assignments, labels=None):
    """Replay `rows` and `labels` from files into `directory/run`, and return the predictions by id."""
    directory.mkdir()
    for name, records in (("events", rows), ("labels", labels or [])):
        (directory / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    run_settings = create_settings("data.id=id", "data.time=time", *assignments)
    label_path = labels and directory / "labels.jsonl"
    run_replay(directory / "events.jsonl", directory / "run", run_settings, labels=label_path)
    return index_by_id(pd.read_parquet(directory / "run" / "predictions").to_dict("records"))


def index_by_id(predictions):
    indexed = {int(record["id"]): (record["prediction"], record["model_version"]) for record in predictions}
    assert len(indexed) == len(predictions), f"{len(predictions)} predictions have {len(indexed)} ids."
    return indexed


@dataclasses.dataclass(frozen=True)
class LiveRun:
    """An input topic, and the output directory of a run on it."""

    broker: Broker
    topic: str
    output_directory: Path
    assignments: tuple[str, ...] = ()
    label_topic: str | None = None

    def build_settings(self, *assignments):
        defaults = ("data.id=id", "data.time=time", "monitor.port=off", LONG_TIMEOUT)
        return create_settings(*defaults, *self.assignments, *assignments)

    def derive_run(self, directory_name, *assignments):
        """Return a run on the same topics, in a sibling directory and with further `assignments`."""
        return dataclasses.replace(
            self,
            output_directory=self.output_directory.with_name(directory_name),
            assignments=self.assignments + assignments,
        )

    def write(self, values, partitions=1, **options):
        topics.write_values(self.broker, self.topic, values, partitions, **options)

    def read(self, suffix="predictions"):
        return topics.read_values(self.broker, f"{self.topic}.{suffix}")

    def wait_for_predictions(self, count, future):
        """Wait until there are `count` predictions or the run of `future` has ended. Raise if it failed."""
        wait_until(
            lambda: (future.done() and future.result()) or len(self.read()) >= count, topics.TIMEOUT_SECONDS
        )

    def run(self, *assignments, idle_timeout_seconds=0, start_from=None, stop=None):
        request = RunRequest(self.output_directory, self.build_settings(*assignments), start_from)
        return execute_stream(
            request, self.broker.address, self.topic, self.label_topic, idle_timeout_seconds, stop=stop
        )

    @contextlib.contextmanager
    def run_in_background(self, *assignments):
        """Yield the future of a run that stops at the end of the block."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as executor:
            try:
                yield executor.submit(self.run, *assignments, idle_timeout_seconds=None, stop=stop)
            finally:
                stop.set()

    def build_arguments(self, *extra_arguments):
        """Return the arguments of `tidemill run`."""
        locations = [
            "--brokers",
            self.broker.address,
            "--topic",
            self.topic,
            "--out",
            str(self.output_directory),
        ]
        options = build_set_options("data.id=id", "data.time=time", "monitor.port=off", *self.assignments)
        return ["run", *locations, "--label", "y", *options, *extra_arguments]

    def summary(self):
        return json.loads((self.output_directory / "summary.json").read_text())
