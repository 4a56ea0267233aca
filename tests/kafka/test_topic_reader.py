"""The size of the batches that a `TopicReader` returns."""

import contextlib

import pytest

from tests.kafka import topics
from tidemill.kafka import topic_reader
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.topics import Shard
from tidemill.positions import TopicOffsets
from tidemill.settings import Settings


@pytest.mark.parametrize(
    ("values", "expected_counts"),
    [
        ([b"x" * 999] * 30, [10, 10, 10]),
        ([None] * 300, [20, 100, 100]),
        ([None] * 20 + [b"x" * 999] * 100, [20, 10, 10]),
    ],
    ids=["large", "small", "growing"],
)
def test_batches_are_limited_by_bytes_and_by_count(broker, topic, monkeypatch, values, expected_counts):
    monkeypatch.setattr(topic_reader, "_FIRST_BATCH_COUNT", 20)
    monkeypatch.setattr(topic_reader, "_MAX_BATCH_BYTES", 9500)
    topics.write_values(broker, topic, values)
    with contextlib.closing(connect(broker.address, Settings().kafka)) as client:
        start, counts = TopicOffsets(topic=topic, id=client.describe_topic(topic).id, offsets={}), []
        with contextlib.closing(topic_reader.TopicReader(client, start, Shard(), 100, None)) as reader:
            for _ in expected_counts:
                reader.fetch_messages(topics.TIMEOUT_SECONDS)
                counts.append(reader.consume_batch().offset_range.record_count)
    assert counts == expected_counts
