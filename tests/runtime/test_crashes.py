"""A replay that crashes at any point and resumes has the same outputs as an uninterrupted one."""

import functools
import os
import random
import signal
import subprocess
import sys

import pytest

import tidemill.sinks.files
from tests.runtime.support import (
    assert_deep_equal,
    corrupt_file,
    create_settings,
    generate_events,
    read_outputs,
    write_events,
)
from tests.support import run_replay, wait_until
from tidemill.sinks.files import FileSinks
from tidemill.sinks.parquet import ParquetSink
from tidemill.store.directory import RunDirectory
from tidemill.store.snapshots import SnapshotStore

SCHEDULE_COUNT = int(os.environ.get("TIDEMILL_CRASH_SCHEDULES", 10))
LATE_LABEL_SETTINGS = ["data.id=id", "data.time=time", "labels.window=40s", "labels.default=0"]
HISTORY_SETTINGS = ["aggregates.keys=site", "aggregates.keep=true", "model.kind=boosted", "model.trees=4"]


class SimulatedCrash(BaseException):
    pass


class CrashInjector:
    """Crashes after `remaining_operations` file operations. A restart drops part of the unsynced appends."""

    def __init__(self, monkeypatch):
        self.remaining_operations = float("inf")
        self._synced_sizes = {}
        monkeypatch.setattr(os, "fsync", lambda _: None)
        monkeypatch.setattr(
            tidemill.sinks.files, "ParquetSink", functools.partial(ParquetSink, row_group_size=100)
        )
        for method in ("move", "append", "truncate", "remove", "sync"):
            monkeypatch.setattr(
                RunDirectory, method, self._wrap_method(method, getattr(RunDirectory, method))
            )

    def _wrap_method(self, method, original):
        def call_or_crash(directory, name, *arguments):
            self.remaining_operations -= 1
            if self.remaining_operations < 0:
                raise SimulatedCrash
            path = directory.path / name
            if method == "append":
                self._synced_sizes.setdefault(path, path.stat().st_size if path.exists() else 0)
            elif method in ("sync", "truncate"):
                self._synced_sizes.pop(path, None)
            original(directory, name, *arguments)

        return call_or_crash

    def restart(self, rng):
        for path, batch_size in self._synced_sizes.items():
            os.truncate(path, rng.randint(batch_size, path.stat().st_size))
        self._synced_sizes, self.remaining_operations = {}, float("inf")


@pytest.fixture(params=["inline labels", "late labels", "aggregates and trees"])
def replay_job(request, tmp_path):
    table = generate_events(400).assign(id=range(400), time=range(1_700_000_000, 1_700_000_400))
    if request.param == "inline labels":
        table.assign(y=table.y.astype(str).where(table.id % 23 > 0, "maybe")).to_csv(
            tmp_path / "e.csv", index=False
        )
        return lambda output_directory, *assignments: run_replay(
            tmp_path / "e.csv", output_directory, create_settings(*assignments)
        )
    settings = LATE_LABEL_SETTINGS + HISTORY_SETTINGS * (request.param == "aggregates and trees")
    table.drop(columns="y").to_csv(tmp_path / "e.csv", index=False)
    table.assign(time=table.time + 9).query("y == 1")[["id", "time", "y"]].to_csv(
        tmp_path / "l.csv", index=False
    )
    return lambda output_directory, *assignments: run_replay(
        tmp_path / "e.csv",
        output_directory,
        create_settings(*settings, *assignments),
        tmp_path / "l.csv",
    )


def run_with_crashes(injector, replay_job, output_directory, seed):
    """Run `replay_job` to completion through up to three crashes, and return the crash count."""
    rng = random.Random(seed)
    crash_count = 0
    while True:
        injector.remaining_operations = rng.randrange(70) if crash_count < 3 else float("inf")
        snapshot_interval, batch_size = rng.choice([60, 90, 150]), rng.choice([31, 64, 500])
        try:
            replay_job(
                output_directory,
                f"engine.snapshot_every={snapshot_interval}",
                f"engine.batch_size={batch_size}",
                "snapshots.keep=2",
            )
        except SimulatedCrash:
            crash_count += 1
            injector.restart(rng)
            names = SnapshotStore(output_directory).list_names()
            if len(names) > 2 and rng.random() < 0.5:
                corrupt_file(output_directory / "snapshots" / names[-1])
        else:
            injector.remaining_operations = float("inf")
            return crash_count


def test_seeded_crashes_do_not_change_outputs(replay_job, tmp_path, monkeypatch):
    replay_job(tmp_path / "uninterrupted")
    expected, injector, crash_count = read_outputs(tmp_path / "uninterrupted"), CrashInjector(monkeypatch), 0
    expected_learner_state = SnapshotStore(tmp_path / "uninterrupted").load_snapshot()[1]["champion"][
        "learner"
    ]
    for seed in range(SCHEDULE_COUNT):
        crash_count += run_with_crashes(injector, replay_job, output_directory := tmp_path / str(seed), seed)
        assert read_outputs(output_directory) == expected, f"seed {seed}"
        assert_deep_equal(
            SnapshotStore(output_directory).load_snapshot()[1]["champion"]["learner"], expected_learner_state
        )
    assert crash_count > SCHEDULE_COUNT


def test_simulation_detects_a_snapshot_committed_before_its_outputs(replay_job, tmp_path, monkeypatch):
    replay_job(tmp_path / "uninterrupted")
    injector = CrashInjector(monkeypatch)
    commit = FileSinks.commit

    def commit_only_at_end(sinks):
        row_counts = {name: sink._row_count for name, sink in sinks._table_sinks.items()}
        return (
            commit(sinks)
            if row_counts["predictions"] > 380
            else row_counts | {"rejected": sinks._rejected_sink.commit()}
        )

    monkeypatch.setattr(FileSinks, "commit", commit_only_at_end)

    def has_different_outputs(seed):
        run_with_crashes(injector, replay_job, tmp_path / str(seed), seed)
        return read_outputs(tmp_path / str(seed)) != read_outputs(tmp_path / "uninterrupted")

    assert any(map(has_different_outputs, range(20)))


def test_sigkill_and_sigterm_do_not_change_outputs(tmp_path):
    event_path, output_directory = write_events(tmp_path / "events.csv", 60_000), tmp_path / "out"
    run_replay(event_path, tmp_path / "uninterrupted", create_settings())
    command = [
        sys.executable,
        "-m",
        "tidemill",
        "replay",
        event_path,
        "--label",
        "y",
        "--out",
        output_directory,
    ]
    command += ["--set=features.bits=10", "--set=engine.batch_size=10", "--set=engine.snapshot_every=700"]

    def get_saved_event_count():
        return max(
            (header.event_count for header in SnapshotStore(output_directory).list_headers()), default=0
        )

    def has_advanced_or_exited(process, initial_count):
        return get_saved_event_count() >= initial_count + 1000 or process.poll() is not None

    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(
                functools.partial(has_advanced_or_exited, process, get_saved_event_count()),
                timeout_seconds=180,
            )
            process.send_signal(signal_number)
            stderr = process.communicate()[1]
        if signal_number == signal.SIGTERM:
            assert f"Stopped after {get_saved_event_count():,} events" in stderr
        assert process.returncode == (1 if signal_number == signal.SIGTERM else -signal_number)
    run_replay(
        event_path, output_directory, create_settings("engine.batch_size=8192", "engine.snapshot_every=1h")
    )
    assert read_outputs(output_directory) == read_outputs(tmp_path / "uninterrupted")
