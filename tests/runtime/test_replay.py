import errno
import functools
import itertools
import json
import os
import threading

import pandas as pd
import pytest

from tests.runtime.support import corrupt_file, create_settings, generate_events, read_outputs, write_events
from tests.support import run_replay, wait_until
from tidemill.concurrency import Prefetcher
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError, UsageError
from tidemill.positions import KafkaPosition
from tidemill.runtime import replay
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.frozen import FrozenRun
from tidemill.runtime.runner import Runner
from tidemill.settings import Settings
from tidemill.store import archive
from tidemill.store.snapshots import SnapshotStore


@pytest.fixture
def event_path(tmp_path):
    return write_events(tmp_path / "events.csv", 2000)


@pytest.fixture
def second_path(tmp_path):
    return write_events(tmp_path / "more.csv", 500, seed=1)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_predictions(output_directory):
    return pd.read_parquet(output_directory / "predictions")


def test_replay_writes_a_prediction_for_each_event(event_path, output_directory):
    summary = run_replay(event_path, output_directory, create_settings())
    assert list(read_predictions(output_directory)) == ["row", "prediction", "model_version"]
    assert list(read_predictions(output_directory).row) == list(range(2000))
    assert summary == json.loads((output_directory / "summary.json").read_text())
    assert summary["log_loss"] < 0.8 * summary["base_rate"]["log_loss"]
    assert [header.event_count for header in SnapshotStore(output_directory).list_headers()] == [0, 2000]


def test_snapshot_interval_is_exact_and_does_not_change_outputs(tmp_path, output_directory):
    event_path = write_events(tmp_path / "events.csv", 20)
    run_replay(
        event_path,
        output_directory,
        create_settings("engine.snapshot_every=3", "engine.batch_size=7", "snapshots.keep=99"),
    )
    run_replay(event_path, tmp_path / "single_snapshot", create_settings())
    assert [header.event_count for header in SnapshotStore(output_directory).list_headers()] == [
        0,
        3,
        6,
        9,
        12,
        15,
        18,
        20,
    ]
    assert read_outputs(output_directory) == read_outputs(tmp_path / "single_snapshot")


def test_resuming_after_an_append_equals_an_uninterrupted_replay(tmp_path, output_directory):
    event_path = tmp_path / "events.csv"
    for row_count in (10, 20):
        generate_events(20).head(row_count).to_csv(event_path, index=False)
        run_replay(event_path, output_directory, create_settings())
    run_replay(event_path, tmp_path / "uninterrupted", create_settings())
    assert read_outputs(output_directory) == read_outputs(tmp_path / "uninterrupted")
    assert (
        FrozenRun(output_directory).engine.sample.export_table()
        == FrozenRun(tmp_path / "uninterrupted").engine.sample.export_table()
    )


def test_resuming_with_no_new_events_changes_nothing(event_path, output_directory):
    run_replay(event_path, output_directory, create_settings())
    expected = read_outputs(output_directory), SnapshotStore(output_directory).list_names()
    run_replay(event_path, output_directory, create_settings())
    assert (read_outputs(output_directory), SnapshotStore(output_directory).list_names()) == expected


def test_resumed_run_keeps_the_settings_that_are_not_given(
    event_path, second_path, tmp_path, output_directory
):
    settings = create_settings("model.l2=0.01", "data.keep=site")
    run_replay(event_path, output_directory, settings)
    run_replay([event_path, second_path], output_directory, Settings())
    run_replay([event_path, second_path], tmp_path / "uninterrupted", settings)
    assert read_outputs(output_directory) == read_outputs(tmp_path / "uninterrupted")


def test_conflicting_setting_is_rejected_by_name(event_path, output_directory):
    run_replay(event_path, output_directory, create_settings())
    expected = read_outputs(output_directory)
    with pytest.raises(UsageError, match=r"features\.bits was 10 and is now 12"):
        run_replay(event_path, output_directory, create_settings("features.bits=12"))
    assert read_outputs(output_directory) == expected


def test_replaced_input_is_rejected_and_the_run_is_kept(tmp_path, output_directory):
    run_replay(event_path := write_events(tmp_path / "events.csv", 50), output_directory, create_settings())
    expected = read_outputs(output_directory)
    with pytest.raises(TidemillError, match=r"events\.csv"):
        run_replay(write_events(event_path, 80, seed=5), output_directory, create_settings())
    assert read_outputs(output_directory) == expected


def test_falling_back_to_an_older_snapshot_duplicates_no_output(event_path, output_directory, caplog):
    run_replay(event_path, output_directory, create_settings("engine.snapshot_every=450"))
    expected = read_outputs(output_directory)
    for name in SnapshotStore(output_directory).list_names()[-2:]:
        corrupt_file(output_directory / "snapshots" / name)
    run_replay(event_path, output_directory, create_settings())
    assert read_outputs(output_directory) == expected
    assert "Falling back" in caplog.text


@pytest.mark.parametrize("wrong_assignment", ["data.label=yy", "data.id=absent"])
@pytest.mark.parametrize("snapshot_interval", ["1h", 100])
def test_failed_first_attempt_does_not_block_the_corrected_one(
    event_path, output_directory, wrong_assignment, snapshot_interval
):
    with pytest.raises(TidemillError):
        run_replay(
            event_path,
            output_directory,
            create_settings(wrong_assignment, f"engine.snapshot_every={snapshot_interval}"),
        )
    assert run_replay(event_path, output_directory, create_settings())["learned"] == 2000
    assert len(read_predictions(output_directory)) == 2000


def test_missing_input_creates_no_run_directory(tmp_path, output_directory):
    with pytest.raises(TidemillError, match=r"absent\.csv"):
        run_replay(tmp_path / "absent.csv", output_directory, create_settings())
    assert not output_directory.exists()


@pytest.mark.parametrize("function_name", ["_write_state", "write_header"])
def test_full_disk_stops_the_run_and_it_resumes(
    event_path, tmp_path, output_directory, monkeypatch, function_name
):
    write_part, snapshot_numbers = getattr(archive, function_name), itertools.count()

    def write_until_full(*arguments):
        write_part(*arguments)
        if 300 * next(snapshot_numbers) > 1200:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(TidemillError, match="no space"):
        patch.setattr(archive, function_name, write_until_full)
        run_replay(event_path, output_directory, create_settings("engine.snapshot_every=300"))
    assert SnapshotStore(output_directory).get_promoted().event_count == 1200
    assert not any((output_directory / ".drafts").iterdir())
    run_replay(event_path, output_directory, create_settings())
    run_replay(event_path, tmp_path / "uninterrupted", create_settings())
    assert read_outputs(output_directory) == read_outputs(tmp_path / "uninterrupted")


def test_secrets_are_written_to_no_file(event_path, output_directory):
    run_replay(
        event_path,
        output_directory,
        create_settings("kafka.options.sasl.password=hunter2", "kafka.registry.url=http://a:hunter2@b"),
    )
    assert not [
        path for path in output_directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]


def test_from_warm_starts_a_new_run(event_path, second_path, tmp_path, output_directory):
    run_replay([event_path, second_path], tmp_path / "old", create_settings("engine.snapshot_every=1000"))
    summary = run_replay(second_path, output_directory, Settings(), start_from=f"{tmp_path / 'old'}@2000")
    assert summary["events"] == 500
    assert list(read_predictions(output_directory).prediction) == list(
        read_predictions(tmp_path / "old").prediction[2000:]
    )
    assert (
        run_replay(second_path, output_directory, Settings(), start_from=f"{tmp_path / 'old'}@2000")
        == summary
    )
    with pytest.raises(UsageError, match="did not start from"):
        run_replay(second_path, output_directory, Settings(), start_from=str(tmp_path / "old"))
    with pytest.raises(UsageError, match=r"model\.kind"):
        run_replay(
            second_path,
            tmp_path / "other",
            create_settings("model.kind=linear"),
            start_from=str(tmp_path / "old"),
        )


def test_stopped_run_applies_queued_pause_and_rollback_on_resume(event_path, second_path, output_directory):
    run_replay(event_path, output_directory, create_settings("engine.snapshot_every=1000"))
    top_features = FrozenRun(output_directory, 1000).get_predictor().get_top_features(5)
    SnapshotStore(output_directory).request_rollback(1000)
    SnapshotStore(output_directory).request_learning("pause")
    assert FrozenRun(output_directory).get_predictor().get_top_features(5) == top_features
    summary = run_replay([event_path, second_path], output_directory, create_settings())
    assert (summary["events"], len(read_predictions(output_directory))) == (2500, 2500)
    assert set(read_predictions(output_directory).model_version[2000:]) == {1000}
    assert FrozenRun(output_directory).get_predictor().get_top_features(5) == top_features


def test_running_replay_applies_queued_commands(event_path, output_directory, monkeypatch):
    class CommandScheduler:
        def __init__(self):
            self.scheduled_commands = [(300, "pause"), (900, "resume")]

        def update(self, status):
            if self.scheduled_commands and status.run.event_count >= self.scheduled_commands[0][0]:
                SnapshotStore(output_directory).request_learning(self.scheduled_commands.pop(0)[1])

    monkeypatch.setattr(replay, "Runner", functools.partial(Runner, control_interval_seconds=0))
    summary = run_replay(
        event_path, output_directory, create_settings("engine.batch_size=100"), observers=[CommandScheduler()]
    )
    assert 1300 <= summary["learned"] <= 1500
    assert len(read_predictions(output_directory)) == 2000


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetcher_reads_ahead_by_its_depth(depth):
    read_items = []
    with Prefetcher((read_items.append(item) or item for item in range(1, 10)), lambda: depth) as prefetcher:
        for item in range(1, 4):
            assert prefetcher.get_item(60) == item
            wait_until(lambda count=item + depth: len(read_items) >= count)
            assert len(read_items) == item + depth


def test_a_slow_source_is_polled_while_the_oldest_step_is_learned(event_path, output_directory, monkeypatch):
    poll, learn, results, is_filled = replay.ReplaySource.poll, Engine.learn, [], threading.Event()

    def poll_alternately(source, *arguments):
        results.append(None if len(results) % 2 else poll(source, *arguments))
        if len(list(filter(None, results))) == 3:
            is_filled.set()
        return results[-1]

    def learn_once_filled(engine, step):
        assert is_filled.wait(30)
        return learn(engine, step)

    monkeypatch.setattr(replay.ReplaySource, "poll", poll_alternately)
    monkeypatch.setattr(Engine, "learn", learn_once_filled)
    monkeypatch.setattr(replay, "Runner", functools.partial(Runner, control_interval_seconds=3600))
    assert (
        run_replay(event_path, output_directory, create_settings("engine.batch_size=100"))["events"] == 2000
    )


def test_late_labels_require_a_window_and_a_default(event_path, output_directory):
    with pytest.raises(UsageError, match=r"labels\.window and labels\.default"):
        run_replay(event_path, output_directory, create_settings(), labels=event_path)


def test_labels_that_match_no_event_fail_the_run(tmp_path, output_directory):
    table = generate_events(100).assign(id=range(100), time=range(1_700_000_000, 1_700_000_100))
    table.drop(columns="y").to_csv(event_path := tmp_path / "events.csv", index=False)
    table.assign(time=1_000.5)[["id", "time", "y"]].to_csv(label_path := tmp_path / "labels.csv", index=False)
    with pytest.raises(TidemillError, match="None of the 100 labels"):
        run_replay(
            event_path,
            output_directory,
            create_settings("data.id=id", "data.time=time", "labels.window=9s", "labels.default=0"),
            label_path,
        )


def test_run_directory_of_a_kafka_run_is_rejected(event_path, output_directory):
    position = KafkaPosition(prefix="events", topics={})
    with CheckpointManager(RunRequest(output_directory, create_settings()), Engine) as checkpoints:
        checkpoints.save_snapshot(position)
    with pytest.raises(UsageError, match="--from"):
        run_replay(event_path, output_directory, create_settings())
    assert SnapshotStore(output_directory).get_promoted().position == position
