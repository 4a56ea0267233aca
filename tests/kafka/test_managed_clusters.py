"""Brokers that lack a feature or forbid a setting, compressed input, and binary keys."""

import json
import uuid

from confluent_kafka import KafkaError, KafkaException

from tests.kafka import topics
from tests.kafka.support import generate_records, index_by_id
from tidemill.kafka.clients import confluent


def test_upgrading_from_brokers_with_no_topic_ids_or_permissions_repeats_nothing(live):
    """With `api_version`, kafka-python sends the requests of that release: here version 7 of Metadata."""
    live, rows = (
        live.derive_run("run", "kafka.client=kafka-python", "kafka.on_gap=skip"),
        generate_records(60),
    )
    old_protocol = ("kafka.options.api_version=2.2.0",)
    for index, assignments in enumerate([old_protocol, (), old_protocol]):
        live.write(rows[20 * index : 20 * index + 20])
        summary = live.run(*assignments)
    assert (summary["events"], summary["gaps"]) == (60, 0)
    assert sorted(index_by_id(live.read())) == list(range(60))


def test_a_run_needs_neither_delete_records_nor_a_segment_size(live, monkeypatch, caplog):
    class RestrictedAdminClient(confluent.AdminClient):
        def create_topics(self, new_topics, **options):
            if "segment.bytes" in new_topics[0].config:
                raise KafkaException(KafkaError(KafkaError.POLICY_VIOLATION))
            return super().create_topics(new_topics, **options)

        def delete_records(self, *_, **__):
            raise KafkaException(KafkaError(KafkaError._UNSUPPORTED_FEATURE))

    monkeypatch.setattr(confluent, "AdminClient", RestrictedAdminClient)
    live.write(generate_records(200))
    assignments = (
        "engine.batch_size=20",
        "engine.snapshot_every=20",
        "snapshots.keep=2",
        "snapshots.max_held=0",
    )
    assert live.run(*assignments)["events"] == len(live.read()) == 200
    assert caplog.text.count("Without DeleteRecords") == 1


def test_every_codec_is_read_and_binary_keys_are_preserved(live, client):
    keys = [uuid.UUID(int=2**128 - 1).bytes, b"\xff", rb"\xff", b"base64:/w==", b"\0\0\0\7", "é".encode()]
    topics.create_topic(live.broker, live.topic)
    for codec, key in zip(["gzip", "lz4", "snappy", "zstd", "none", "none"], keys, strict=True):
        producer = topics.create_producer(live.broker, **{"compression.type": codec})
        producer.produce(live.topic, json.dumps({"time": 1, "text": "a" * 1000, "y": 1}), key)
        assert producer.flush(60) == 0
    live.run("kafka.id_from_key=true")
    messages = list(topics.read_messages(live.broker, f"{live.topic}.predictions"))
    assert [message.key() for message in messages] == keys
    assert len({json.loads(message.value())["id"] for message in messages}) == len(keys)
