"""Crashes, zombie writers, conflicting runs and data loss, on a real broker."""

import dataclasses
import shutil
import threading

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.kafka import topics
from tests.kafka.crash_injection import kill_repeatedly
from tests.kafka.support import generate_records, index_by_id, replay_records
from tests.support import wait_until
from tidemill.concurrency import call_with_timeout
from tidemill.errors import TidemillError, UsageError
from tidemill.kafka.clients import confluent
from tidemill.kafka.journal import Journal
from tidemill.store.snapshots import SnapshotStore


def test_kill_9_leaves_each_id_predicted_and_learned_once(live, client):
    event_count = 30_000 if client == "confluent" else 9000
    report = kill_repeatedly(live, event_count, kill_count=3)
    assert report["predictions"] == report["distinct ids"] == report["learned"] == event_count
    assert report["equal to a replay in that order"]


def test_runs_recover_from_a_broker_restart(live, tmp_path):
    other = dataclasses.replace(
        live.derive_run("other", "kafka.client=kafka-python"), topic=f"{live.topic}-other"
    )
    rows = generate_records(600)
    for live_run in (live, other):
        live_run.write(rows[:300])
    with live.run_in_background() as run, other.run_in_background() as other_run:
        live.wait_for_predictions(300, run)
        other.wait_for_predictions(300, other_run)
        live.broker.restart()
        for live_run, future in ((live, run), (other, other_run)):
            live_run.write(rows[300:])
            live_run.wait_for_predictions(600, future)
    assert run.result()["learned"] == other_run.result()["learned"] == 600
    assert index_by_id(live.read()) == index_by_id(other.read()) == replay_records(tmp_path / "replay", rows)


def test_a_call_that_exceeds_its_timeout_is_abandoned_and_retried(live, monkeypatch):
    blocked, released = threading.Event(), threading.Event()

    class BlockOnceProducer(confluent.Producer):
        def send_offsets_to_transaction(self, *arguments):
            if not blocked.is_set():
                blocked.set()
                released.wait(120)
            return super().send_offsets_to_transaction(*arguments)

    monkeypatch.setattr(confluent, "Producer", BlockOnceProducer)
    monkeypatch.setattr(confluent, "call_with_timeout", lambda _, function: call_with_timeout(1, function))
    live.write(generate_records(100))
    with live.run_in_background() as run:
        wait_until(lambda: len(live.read()) >= 100, 60)
        released.set()
    assert blocked.is_set() and run.result()["learned"] == len(index_by_id(live.read())) == 100


@pytest.mark.parametrize("scenario", ["copied directory", "lost lock"])
def test_a_stalled_process_is_fenced_by_its_successor(live, client, scenario, monkeypatch, tmp_path):
    rows, commit = generate_records(200), Journal.commit
    stalled, resumed = threading.Event(), threading.Event()

    def commit_with_one_stall(journal, entries, outputs, group_offsets):
        if outputs and not stalled.is_set():
            producer = journal._producer
            commit_transaction = producer.commit_transaction

            def stall_then_commit():
                producer.flush()
                stalled.set()
                resumed.wait(300)
                commit_transaction()

            producer.commit_transaction = stall_then_commit
        return commit(journal, entries, outputs, group_offsets)

    live.write(rows[:100])
    live.run()
    successor = live
    if scenario == "copied directory":
        successor = live.derive_run("copy")
        shutil.copytree(live.output_directory, successor.output_directory)
    live.write(rows[100:])
    monkeypatch.setattr(Journal, "commit", commit_with_one_stall)
    with live.run_in_background("engine.snapshot_every=1") as zombie:
        try:
            assert stalled.wait(180)
            (successor.output_directory / ".lock").unlink(missing_ok=True)
            assert successor.run()["learned"] == 200
            snapshot_names = SnapshotStore(live.output_directory).list_names()
        finally:
            resumed.set()
        with pytest.raises(TidemillError, match="taken over"):
            zombie.result(180)
    assert SnapshotStore(live.output_directory).list_names() == snapshot_names
    assert index_by_id(live.read()) == replay_records(tmp_path / "replay", rows)


def test_partitions_can_be_added_to_a_live_run(live, client):
    live.write(generate_records(90))
    with live.run_in_background() as run:
        live.wait_for_predictions(90, run)
        topics.call_admin(live.broker, "create_partitions", [NewPartitions(live.topic, 3)])
        wait_until(lambda: topics.get_partition_counts(live.broker)[live.topic] == 3, topics.TIMEOUT_SECONDS)
        live.write(generate_records(90, 90), partitions=3)
        live.wait_for_predictions(180, run)
    assert run.result()["learned"] == 180
    assert sorted(index_by_id(live.read())) == list(range(180))


def test_deleted_offsets_stop_the_run_and_are_named_in_the_error(live, client):
    live.write(generate_records(50))
    live.run()
    live.write(generate_records(50, 50))
    topics.call_admin(live.broker, "delete_records", [TopicPartition(live.topic, 0, 80)])
    with pytest.raises(TidemillError, match=f"offsets 50 to 79 of {live.topic} partition 0 have aged out"):
        live.run()
    summary = live.run("kafka.on_gap=skip")
    assert (summary["learned"], summary["gaps"], summary["lost"]) == (70, 1, 30)
    assert live.run()["lost"] == 30
    assert sorted(index_by_id(live.read())) == [*range(50), *range(80, 100)]


def test_a_recreated_topic_is_a_gap(live):
    live.write(generate_records(20))
    live.run()
    topics.call_admin(live.broker, "delete_topics", [live.topic])
    wait_until(lambda: live.topic not in topics.get_partition_counts(live.broker), topics.TIMEOUT_SECONDS)
    live.write(generate_records(30, 20))
    with pytest.raises(TidemillError, match="was deleted and recreated"):
        live.run()
    assert live.run("kafka.on_gap=skip")["learned"] == len(index_by_id(live.read())) == 50


def test_a_new_run_rejects_the_output_topics_of_another_run_and_does_not_fence_it(live, client):
    live.write(generate_records(10))
    with live.run_in_background() as run:
        live.wait_for_predictions(10, run)
        with pytest.raises(UsageError, match=f"Another run .* writes {live.topic}.predictions"):
            live.derive_run("trial").run()
        assert live.derive_run("trial").run(f"kafka.output_prefix={live.topic}.trial")["learned"] == 10
        live.write(generate_records(10, 10))
        live.wait_for_predictions(20, run)
    assert run.result()["learned"] == len(live.read()) == 20
    assert len(live.read("trial.predictions")) == 10


def test_a_stale_copy_of_the_run_directory_is_rejected(live):
    for first_id in range(0, 40, 10):
        live.write(generate_records(10, first_id))
        live.run("snapshots.keep=2", "snapshots.keep_days=0")
        if not first_id:
            shutil.copytree(live.output_directory, live.derive_run("backup").output_directory)
    with pytest.raises(TidemillError, match="The snapshot is stale"):
        live.derive_run("backup").run()
    assert len(live.read()) == 40
