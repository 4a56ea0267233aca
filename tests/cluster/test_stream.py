"""`run --workers` on a real broker and two real Ray cluster."""

import json
import math
import zlib

import pytest

from tests.cluster.nodes import ActionScheduler
from tests.cluster.support import compute_log_loss, generate_clicks, make_settings, process_table
from tests.kafka import topics
from tidemill.api.jobs import execute_stream
from tidemill.cluster.partitioning import find_partition_mismatch
from tidemill.engine.engine import Engine
from tidemill.errors import UsageError
from tidemill.runtime.checkpoints import RunRequest
from tidemill.runtime.frozen import FrozenRun

HOLDOUT = generate_clicks(10_000, seed=1)
JOIN_SETTINGS = ["data.time=time", "labels.window=2s", "labels.default=0"]


def run_workers(
    cluster,
    broker,
    topic,
    output_directory,
    *assignments,
    worker_count=2,
    label_topic=None,
    observers=(),
    idle_timeout_seconds=1,
):
    defaults = [f'cluster.address="{cluster.address}"', "data.id=id", "cluster.merge_every=500ms"]
    request = RunRequest(output_directory, make_settings(*defaults, *assignments))
    return execute_stream(
        request,
        broker.address,
        topic,
        label_topic,
        idle_timeout_seconds,
        observers,
        worker_count=worker_count,
    )


def produce_keyed(broker, topic, rows, partitioner="murmur2_random"):
    producer = topics.create_producer(broker, partitioner=partitioner)
    for row in rows:
        producer.produce(topic, json.dumps(row), key=str(row["id"]))
    assert producer.flush(60) == 0


def read_predicted_ids(broker, topic):
    return sorted(int(record["id"]) for record in topics.read_values(broker, f"{topic}.predictions"))


def test_output_is_exactly_once_after_worker_failures_and_rescaling(cluster, broker, topic, tmp_path, caplog):
    rows = generate_clicks(40_000).to_pylist()

    def produce_chunk(start, callback=lambda: None):
        topics.write_values(broker, topic, rows[start : start + 8000], partitions=4)
        callback()

    produce_chunk(0)
    run_workers(cluster, broker, topic, tmp_path, worker_count=1)
    produce_chunk(8000)
    scheduler = ActionScheduler(
        (16_000, lambda: produce_chunk(16_000, cluster.kill_actor)),
        (24_000, lambda: produce_chunk(24_000, cluster.kill_node)),
        (32_000, lambda: produce_chunk(32_000)),
    )
    summary = run_workers(
        cluster,
        broker,
        topic,
        tmp_path,
        "engine.batch_size=500",
        observers=[scheduler],
        idle_timeout_seconds=2,
    )
    assert not scheduler.actions and caplog.text.count("Recovering") >= 2
    assert read_predicted_ids(broker, topic) == list(range(len(rows)))
    assert [summary[key] for key in ("events", "learned", "model_version")] == [len(rows)] * 3
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    journal = next(
        name for name in topics.get_partition_counts(broker) if name.startswith(f"{topic}.journal")
    )
    assert any(entry.get("controls") for entry in topics.read_values(broker, journal))

    process_table(single_engine := Engine(make_settings("data.id=id")), generate_clicks(len(rows)))
    assert compute_log_loss(FrozenRun(tmp_path), HOLDOUT) < 1.02 * compute_log_loss(single_engine, HOLDOUT)
    # Replaying the journalled merges in a recovery reproduces the published predictions exactly.
    published = {
        int(record["id"]): record["prediction"]
        for record in topics.read_values(broker, f"{topic}.predictions")
        if record["model_version"]
    }
    evaluated = [row for row in rows if row["id"] in published]
    assert len(evaluated) == len(rows) - summary["warmup_count"]
    losses = [-math.log(abs(1 - row["label"] - published[row["id"]])) for row in evaluated]
    assert summary["log_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-9)


def test_labels_are_joined_in_copartitioned_topics(cluster, broker, topic, tmp_path):
    rows, label_topic = (
        [row | {"time": 1e9 + row["id"] / 1000} for row in generate_clicks(4000).to_pylist()],
        f"{topic}-labels",
    )
    positive_labels = [
        {"id": row["id"], "time": row["time"] + 1, "label": 1} for row in rows if row.pop("label")
    ]
    for name, records in ((topic, rows), (label_topic, positive_labels)):
        topics.create_topic(broker, name, 4)
        produce_keyed(broker, name, records)
    summary = run_workers(
        cluster, broker, topic, tmp_path, *JOIN_SETTINGS, label_topic=label_topic, idle_timeout_seconds=4
    )
    assert read_predicted_ids(broker, topic) == list(range(len(rows)))
    join_counts = summary["labels"]
    assert (join_counts["observed"], join_counts["defaulted"]) == (
        len(positive_labels),
        len(rows) - len(positive_labels),
    )
    assert summary["learned"] == len(rows)


@pytest.mark.parametrize(
    ("partition_count", "partitioner", "cause"),
    [(3, "murmur2_random", "4 and 3 partitions"), (4, "consistent", "in different partitions")],
)
def test_topics_that_are_not_copartitioned_raise(
    broker, topic, tmp_path, partition_count, partitioner, cause
):
    rows, label_topic = (
        [{"id": event_id, "time": 1e9, "label": 1} for event_id in range(200)],
        f"{topic}-labels",
    )
    topics.create_topic(broker, topic, 4)
    topics.create_topic(broker, label_topic, partition_count)
    produce_keyed(broker, topic, rows)
    produce_keyed(broker, label_topic, rows, partitioner)
    with pytest.raises(UsageError, match=cause):
        execute_stream(
            RunRequest(tmp_path, make_settings("data.id=id", *JOIN_SETTINGS)),
            broker.address,
            topic,
            label_topic,
            worker_count=2,
        )
    with pytest.raises(UsageError, match="need as many partitions"):
        execute_stream(RunRequest(tmp_path, make_settings()), broker.address, topic, worker_count=5)
    assert f"{topic}.predictions" not in topics.get_partition_counts(broker)


def test_disjoint_id_samples_are_checked_against_known_partitioners():
    def partition_by_crc32(ids):
        return {(str(event_id), zlib.crc32(str(event_id).encode()) % 4) for event_id in ids}

    assert (
        find_partition_mismatch(partition_by_crc32(range(100)), partition_by_crc32(range(100, 200)), 4)
        is None
    )
    assert find_partition_mismatch(
        partition_by_crc32(range(100)), {(str(event_id), event_id % 4) for event_id in range(100, 200)}, 4
    )
    assert find_partition_mismatch(partition_by_crc32(range(100)), set(), 4) is None
