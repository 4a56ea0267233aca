"""Normal operation and usage errors of a run, on a real broker."""

import dataclasses
import json
import re
import signal
import socket
import subprocess
import time
import urllib.request
from importlib.resources import files

import pandas as pd
import pyarrow.parquet as pq
import pytest
from confluent_kafka import ConsumerGroupTopicPartitions

from tests.broker import find_free_ports
from tests.kafka import topics
from tests.kafka.support import (
    CLI_COMMAND,
    LONG_TIMEOUT,
    build_set_options,
    generate_records,
    index_by_id,
    replay_records,
    run_cli,
)
from tests.sources.test_registry import build_frame, encode_avro_body, registry  # noqa: F401
from tests.support import run_replay, wait_until
from tidemill.errors import TidemillError, UsageError
from tidemill.kafka.file_producer import produce_files
from tidemill.sources.json_records import JsonDecoder
from tidemill.store.snapshots import SnapshotStore


def test_flights_through_a_topic_equal_a_replay(live, client, tmp_path):
    path = tmp_path / "flights.csv"
    pq.read_table(files("tidemill") / "replay_data" / "flights.parquet")[:5000].to_pandas().to_csv(
        path, index=False
    )
    produce_files([str(path)], live.broker.address, live.topic, live.build_settings())
    summary = live.run("data.label=label")
    expected = run_replay(path, tmp_path / "replay", live.build_settings("data.label=label"))
    predictions = live.read()
    assert index_by_id(predictions) == index_by_id(
        pd.read_parquet(tmp_path / "replay" / "predictions").to_dict("records")
    )
    assert list(predictions[0]) == ["id", "partition", "offset", "prediction", "model_version"]
    assert [record["offset"] for record in predictions] == list(range(5000))
    assert (summary["learned"], summary["log_loss"]) == (5000, expected["log_loss"])
    assert live.read("drift")[0]["kind"] == "report"


def test_invalid_records_are_rejected_with_their_offsets(live, client):
    first, last = generate_records(2)
    live.write([first, b"{bad", None, b"\xff\xfe", last])
    summary = live.run()
    assert (summary["events"], summary["learned"], summary["rejected"]) == (5, 2, 3)
    assert [record["offset"] for record in live.read()] == [0, 4]
    rejected = live.read("rejected")
    assert [(record["offset"], record["record"]) for record in rejected] == [
        (1, "{bad"),
        (2, ""),
        (3, r"\xff\xfe"),
    ]
    assert all(record["reason"] and record["topic"] == live.topic for record in rejected)


def test_aborted_input_is_not_learned_and_an_unlabelled_event_is_only_scored(live, client):
    topics.create_topic(live.broker, live.topic)
    producer = topics.create_producer(live.broker, **{"transactional.id": live.topic})
    producer.init_transactions(60)
    rows = [*generate_records(4), {"id": 4, "x": 1}]
    for row in rows:
        producer.begin_transaction()
        producer.produce(live.topic, json.dumps(row))
        producer.flush(60)
        (producer.abort_transaction if row["id"] in (1, 2) else producer.commit_transaction)(60)
    with live.run_in_background() as run:
        live.wait_for_predictions(3, run)
    assert (run.result()["learned"], sorted(index_by_id(live.read()))) == (2, [0, 3, 4])


def test_a_record_with_too_many_fields_for_one_table_does_not_stop_the_run(live, monkeypatch, tmp_path):
    rows = generate_records(200)
    rows[77] |= {f"field{index}": 1 for index in range(50)}
    expected = replay_records(tmp_path / "replay", rows)
    monkeypatch.setattr("tidemill.kafka.decoder.JsonDecoder", lambda settings: JsonDecoder(settings, 1000))
    live.write(rows)
    live.run()
    assert index_by_id(live.read()) == expected


def test_text_in_ids_and_kept_columns_stays_text(live):
    names = ['a"b', "back\\slash", "line\nbreak", "%s {} é", None]
    live.write(
        [row | {"id": name, "site": name} for row, name in zip(generate_records(5), names, strict=True)]
    )
    live.run("data.keep=site")
    messages = list(topics.read_messages(live.broker, f"{live.topic}.predictions"))
    assert [message.key() and message.key().decode() for message in messages] == names
    assert [(record["id"], record["site"]) for record in live.read()] == list(zip(names, names, strict=True))


def test_avro_with_the_id_from_the_key_and_the_time_from_the_timestamp(live, client, registry):  # noqa: F811
    now = int(time.time())
    values = [
        build_frame(1) + encode_avro_body(),
        build_frame(2) + b'{"x": 1, "y": 1}',
        build_frame(99) + b"?",
        b'{"x": 2, "y": 0}',
    ]
    live.write(values, key=["a", "b", "c", "d"], timestamp=[1000 * now + 500 * index for index in range(4)])
    assignments = ["kafka.id_from_key=true", "kafka.time_from_timestamp=true", "data.keep=time,user.age"]
    assert live.run(f"kafka.registry.url={registry.config['url']}", *assignments)["learned"] == 2
    actual = [(record["id"], float(record["time"]), record["user.age"]) for record in live.read()]
    assert actual == [("a", now, "30"), ("b", now + 0.5, None), ("d", now + 1.5, None)]
    assert [record["offset"] for record in live.read("rejected")] == [2]


def test_metrics_show_the_lag_and_sigterm_saves_everything(live):
    live.write(generate_records(300), partitions=2)
    (port,) = find_free_ports(1)

    def scrape_final_metrics():
        assert process.poll() is None
        try:
            text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        except OSError:
            return None
        samples = dict(re.findall(r"^(\w+) (\S+)$", text, re.MULTILINE))
        return (
            samples.get("tidemill_events_total") == "300.0"
            and float(samples["tidemill_latency_seconds_count"])
            and samples
        )

    arguments = live.build_arguments(*build_set_options(f"monitor.port={port}", LONG_TIMEOUT))
    with subprocess.Popen([*CLI_COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert wait_until(scrape_final_metrics, topics.TIMEOUT_SECONDS)["tidemill_lag_events"] == "0.0"
        finally:
            process.send_signal(signal.SIGTERM)
        assert "300 events: 300 learned" in process.stdout.read()
    assert (process.returncode, live.summary()["events"]) == (0, 300)
    group = ConsumerGroupTopicPartitions(
        f"tidemill-{json.loads((live.output_directory / 'run.json').read_text())['id']}"
    )
    (offsets,) = topics.call_admin(live.broker, "list_consumer_group_offsets", [group])
    assert [partition.offset for partition in offsets.topic_partitions] == [150, 150]


def test_pause_resume_and_rollback_act_on_a_live_run_and_are_replayed_in_recovery(live, tmp_path):
    store = SnapshotStore(live.output_directory)

    def apply_command(command_id, kind):
        if kind == "rollback":
            store.request_rollback(100)
        else:
            store.request_learning(kind)
        wait_until(lambda: store.list_headers()[-1].last_command_id == command_id, topics.TIMEOUT_SECONDS)

    live.write(generate_records(100))
    with live.run_in_background("snapshots.keep=20") as run:
        for command_id, kind in enumerate(["pause", "resume", "rollback"], 1):
            live.wait_for_predictions(100 * command_id, run)
            apply_command(command_id, kind)
            live.write(generate_records(100, 100 * command_id))
        live.wait_for_predictions(400, run)
    versions = [record["model_version"] for record in live.read()]
    assert versions == [*range(100), *[100] * 100, *range(100, 200), *range(100, 200)]
    expected = store.list_headers()[-1].summary
    for header in store.list_headers():
        if header.version > 100 or header.event_count > 200:  # Recovery must replay these steps.
            (live.output_directory / "snapshots" / header.name).unlink()
    assert store.list_headers()[-1].last_command_id == 2
    assert live.run() == expected
    assert len(live.read()) == 400


def test_resuming_equals_an_uninterrupted_run_and_truncates_the_journal(live, client, tmp_path):
    rows = generate_records(400)
    for first_id in range(0, 400, 100):
        live.write(rows[first_id : first_id + 100])
        live.run("snapshots.keep=2", "snapshots.keep_days=0")
    assert index_by_id(live.read()) == replay_records(tmp_path / "replay", rows)
    (journal,) = (
        name for name in topics.get_partition_counts(live.broker) if name.startswith(f"{live.topic}.journal")
    )
    steps = [entry["step"] for entry in topics.read_values(live.broker, journal) if "step" in entry]
    assert 1 < steps[0] <= SnapshotStore(live.output_directory).list_headers()[0].position.step


def test_an_unreachable_broker_gives_one_message(client, tmp_path):
    with socket.socket() as closed_port:  # Bound, so that no other process can listen on it.
        closed_port.bind(("127.0.0.1", 0))
        arguments = [
            "--brokers",
            f"127.0.0.1:{closed_port.getsockname()[1]}",
            "--topic",
            "t",
            "--out",
            tmp_path / "run",
        ]
        result = run_cli(
            "run",
            *arguments,
            *build_set_options(f"kafka.client={client}", "kafka.timeout=1s", "monitor.port=off"),
        )
    assert result.returncode == 1
    assert re.fullmatch(r"Error: Cannot connect to Kafka at 127\.0\.0\.1:.*\n", result.stderr)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_topic_is_not_created(live, client):
    live.write(generate_records(1))
    misspelt = dataclasses.replace(live, topic=f"{live.topic}x")
    with pytest.raises(TidemillError, match=f"no topic .* Did you mean '{live.topic}'"):
        misspelt.run()
    assert misspelt.topic not in topics.get_partition_counts(live.broker)
    assert not live.output_directory.exists()


def test_a_misspelt_column_can_be_corrected(live):
    live.write(generate_records(1200))
    with pytest.raises(UsageError, match="Did you mean 'time'"):
        live.run("data.time=tiem")
    assert live.run()["learned"] == len(index_by_id(live.read())) == 1200


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("kafka.options.transactional_id=x", "each run derives its own"),
        ("kafka.options.isolation.level=read_uncommitted", "cannot set isolation.level"),
        ("kafka.options.no.such=1", r"no\.such"),
        ("kafka.options.sasl.password=${TIDEMILL_UNSET}", "environment variable TIDEMILL_UNSET"),
    ],
)
def test_invalid_settings_are_named_in_the_error(live, client, assignment, message):
    live.write(generate_records(1))
    with pytest.raises(UsageError, match=message):
        live.run(assignment)
