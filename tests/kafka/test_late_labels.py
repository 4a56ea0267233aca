"""The label join over topics."""

import dataclasses
import random
import shutil

import pandas as pd
import pytest

from tests.kafka import topics
from tests.kafka.support import generate_records, index_by_id, replay_records
from tests.support import wait_until
from tidemill.errors import UsageError
from tidemill.kafka.clients.confluent import ConfluentConsumer
from tidemill.store.snapshots import SnapshotStore

WINDOW_SETTINGS = ("labels.window=60s", "labels.default=0")


@pytest.fixture
def join_run(live):
    return dataclasses.replace(live.derive_run("run", *WINDOW_SETTINGS), label_topic=f"{live.topic}-clicks")


def generate_events_and_clicks(count):
    """Return events without their labels, and a click for each positive, up to 50 s later."""
    rows, rng = generate_records(count), random.Random(0)
    clicks = [
        {"id": row["id"], "time": row["time"] + rng.randint(0, 50), "y": 1} for row in rows if row.pop("y")
    ]
    return rows, sorted(clicks, key=lambda click: click["time"])


@pytest.mark.parametrize("partition_count", [1, 3])
def test_a_backlog_agrees_with_a_replay(join_run, client, partition_count, tmp_path):
    rows, clicks = generate_events_and_clicks(3000)
    join_run.write(rows, partition_count)
    topics.write_values(join_run.broker, join_run.label_topic, clicks, partition_count)
    summary = join_run.run("engine.batch_size=100", "labels.max_labels=500")
    expected = replay_records(tmp_path / "replay", rows, *WINDOW_SETTINGS, labels=clicks)
    actual = index_by_id(join_run.read())
    released_count = len(rows) - summary["labels"]["pending"]
    assert summary["labels"]["observed"] == sum(click["id"] < released_count for click in clicks) > 1000
    if partition_count == 1:
        assert actual == expected
    else:  # The merge may swap adjacent events from different partitions.
        assert actual.keys() == expected.keys()
        assert max(abs(actual[id][0] - expected[id][0]) for id in range(500, 3000)) < 0.05


def test_aggregates_hazards_and_trees_agree_with_a_replay(join_run, tmp_path):
    rows, clicks = generate_events_and_clicks(1500)
    join_run.write(rows)
    topics.write_values(join_run.broker, join_run.label_topic, clicks)
    settings = ("aggregates.keys=site", "aggregates.half_lives=1m", "model.kind=boosted", "model.trees=5")
    assert join_run.run("engine.batch_size=100", *settings)["aggregates"]["keys"] == 3
    expected = replay_records(tmp_path / "replay", rows, *WINDOW_SETTINGS, *settings, labels=clicks)
    assert index_by_id(join_run.read()) == expected


def test_pending_events_survive_a_restart_and_each_has_one_outcome(join_run, tmp_path):
    rows, clicks = generate_events_and_clicks(600)
    topics.write_values(join_run.broker, join_run.label_topic, clicks)
    for chunk in (rows[:250], rows[250:]):
        join_run.write(chunk)
        assert join_run.run()["labels"]["pending"] == 60
    assert index_by_id(join_run.read()) == replay_records(
        tmp_path / "replay", rows, *WINDOW_SETTINGS, labels=clicks
    )
    expected = pd.read_parquet(tmp_path / "replay" / "run" / "outcomes").drop(columns="row")
    actual = pd.DataFrame(join_run.read("outcomes"))
    assert len(actual) == 540
    pd.testing.assert_frame_equal(
        actual.assign(time=pd.to_datetime(actual.time)), expected, check_dtype=False
    )


@pytest.mark.parametrize("clicked", [False, True])
def test_the_window_of_a_single_event_closes_on_an_idle_topic(join_run, clicked):
    topics.write_values(join_run.broker, join_run.label_topic, [{"id": 0, "time": 101, "y": 1}] * clicked)
    join_run.write([{"id": 0, "time": 100, "x": 1}])

    def has_learned():
        headers = (
            SnapshotStore(join_run.output_directory).list_headers()
            if (join_run.output_directory / "summary.json").exists()
            else []
        )
        return run.done() or (headers and headers[-1].summary["learned"])

    with join_run.run_in_background("labels.window=2s", "engine.snapshot_every=100ms") as run:
        wait_until(has_learned, topics.TIMEOUT_SECONDS)
    report = run.result()["labels"]
    assert (run.result()["learned"], report["observed"], report["defaulted"]) == (1, clicked, not clicked)


def test_windows_stay_open_while_the_label_topic_is_slow_to_read(join_run, monkeypatch, tmp_path):
    rows, clicks = generate_events_and_clicks(400)
    join_run.write(rows)
    topics.write_values(join_run.broker, join_run.label_topic, clicks)
    poll, rng = ConfluentConsumer.poll, random.Random(0)

    def poll_labels_slowly(consumer, max_messages, timeout_seconds):
        if consumer._topic != join_run.label_topic:
            return poll(consumer, max_messages, timeout_seconds)
        return poll(consumer, 5, timeout_seconds) if rng.random() < 0.1 else []

    monkeypatch.setattr(ConfluentConsumer, "poll", poll_labels_slowly)
    join_run.run()
    assert index_by_id(join_run.read()) == replay_records(
        tmp_path / "replay", rows, *WINDOW_SETTINGS, labels=clicks
    )


def test_a_warm_start_inherits_the_pending_events(join_run, tmp_path):
    rows, clicks = generate_events_and_clicks(600)
    early_clicks = [click for click in clicks if click["time"] < rows[300]["time"]]
    replay_records(tmp_path / "backtest", rows[:300], *WINDOW_SETTINGS, labels=early_clicks)
    join_run.write(rows[200:])
    topics.write_values(join_run.broker, join_run.label_topic, clicks)
    summary = join_run.run(start_from=str(tmp_path / "backtest" / "run"))
    assert (
        summary["hazards"]["learned"][0]
        == summary["model_version"]
        > 600 - summary["labels"]["pending"]
        == 540
    )
    learned_clicks = (
        summary["labels"]["observed"]
        + SnapshotStore(tmp_path / "backtest" / "run").list_headers()[-1].summary["labels"]["observed"]
    )
    assert learned_clicks == sum(click["id"] < 540 for click in clicks)


def test_a_take_over_without_labels_inherits_the_join(live, join_run, tmp_path):
    rows, clicks = generate_events_and_clicks(600)
    # Events are an hour apart, so that idle wall-clock time on a loaded machine closes no window.
    for record in (*rows, *clicks):
        record["time"] = 10**9 + 3600 * (record["time"] - 10**9)

    def write_range(start, end):
        live.write(rows[start:end])
        arrived = [click for click in clicks if start <= (click["time"] - 10**9) / 3600 < end]
        topics.write_values(join_run.broker, join_run.label_topic, arrived)

    write_range(0, 300)
    join_run.run("labels.window=60h")
    successor = live.derive_run("successor", "kafka.take_over=true")
    write_range(300, 450)
    successor.run(start_from=str(join_run.output_directory))
    shutil.rmtree(join_run.output_directory)
    write_range(450, 600)
    summary = successor.run(start_from=str(join_run.output_directory))
    assert (summary["learned"], summary["labels"]["pending"]) == (300, 60)
    expected = replay_records(tmp_path / "replay", rows, *WINDOW_SETTINGS, "labels.window=60h", labels=clicks)
    assert index_by_id(live.read()) == expected


def test_a_take_over_with_no_label_topic_to_inherit_changes_nothing(live, join_run, tmp_path):
    rows, clicks = generate_events_and_clicks(200)
    replay_records(tmp_path / "backtest", rows[:100], *WINDOW_SETTINGS, labels=clicks)
    topics.write_values(join_run.broker, join_run.label_topic, clicks)
    join_run.write(rows[:100])
    join_run.run()
    successor = live.derive_run("successor", "kafka.take_over=true")
    with pytest.raises(UsageError, match=r"60 pending events\). Give the label topic with --labels"):
        successor.run(start_from=str(tmp_path / "backtest" / "run"))
    assert not successor.output_directory.exists()
    join_run.write(rows[100:])
    assert join_run.run()["learned"] == 140, "the first run was not fenced"


@pytest.mark.parametrize(("partition_count", "start"), [(1, 0), (1, 588), (3, 588)])
def test_future_timestamps_in_both_topics_do_not_stall_learning(join_run, partition_count, start):
    rows, clicks = generate_events_and_clicks(3000)
    # Four consecutive records of one partition, which end a batch if there is one partition.
    selection = slice(start + 8, start + 8 + 4 * partition_count, partition_count) if start else slice(4)
    for record in (*rows[selection], *clicks[selection]):
        record["time"] += 86400
    join_run.write(rows, partition_count)
    topics.write_values(join_run.broker, join_run.label_topic, clicks, partition_count)
    summary = join_run.run("engine.batch_size=100", "labels.max_labels=500")
    assert (summary["learned"], summary["labels"]["unlearned_untimely"]) == (3000 - 60 - 4, 4)
    future_ids = {record["id"] for record in (*rows[selection], *clicks[selection])}
    observed_ids = {click["id"] for click in clicks if click["id"] < 3000 - 60} - future_ids
    assert summary["labels"]["observed"] == len(observed_ids)
