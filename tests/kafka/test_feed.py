"""`tidemill feed`, which sends files to a topic."""

import collections
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kafka import topics
from tests.kafka.support import LONG_TIMEOUT, build_set_options, generate_records, run_cli
from tests.runtime.support import create_settings
from tidemill.errors import UsageError
from tidemill.kafka.file_producer import produce_files
from tidemill.kafka.messages import serialize_rows, serialize_values


def produce_text(live, name, text, *assignments, **options):
    path = live.output_directory.with_name(name)
    path.write_text(text)
    produce_files(
        [str(path)],
        live.broker.address,
        live.topic,
        create_settings(LONG_TIMEOUT, *live.assignments, *assignments),
        **options,
    )
    return list(topics.read_messages(live.broker, live.topic))


def test_csv_numbers_are_sent_as_numbers_and_other_values_as_strings(live):
    text = 'n,zip,hex,note\n1.50,007,12e3,"say ""hi"""\n,010,ab,\nragged\n-2,020,77,é\n'
    first, second, ragged, last = (message.value() for message in produce_text(live, "a.csv", text))
    assert json.loads(first) == {"n": 1.5, "zip": "007", "hex": "12e3", "note": 'say "hi"'}
    assert (json.loads(second)["n"], ragged, json.loads(last)["hex"]) == (None, b"ragged", "77")


def test_json_is_sent_unchanged(live):
    lines = ['{"user": {"age": 3}, "tags": [1, 2]}', "{bad", '{"other": true}']
    assert [message.value().decode() for message in produce_text(live, "a.jsonl", "\n".join(lines))] == lines


def test_partitions_are_assigned_round_robin(live, client):
    messages = produce_text(live, "a.jsonl", '{"x": 1}\n' * 30, partition_count=3, rate=400)
    assert collections.Counter(message.partition() for message in messages) == {0: 10, 1: 10, 2: 10}
    with pytest.raises(UsageError, match="exists, with 3 partitions"):
        produce_text(live, "a.jsonl", "{}", partition_count=2)


def test_both_clients_send_an_id_to_the_same_partition(live):
    text = "\n".join(map(json.dumps, generate_records(60)))
    produce_text(live, "a.jsonl", text, "data.id=id", partition_count=4)
    messages = produce_text(live, "a.jsonl", text, "data.id=id", "kafka.client=kafka-python")
    key_partitions = {(message.key(), message.partition()) for message in messages}
    assert (len(messages), len(key_partitions), len({partition for _, partition in key_partitions})) == (
        120,
        60,
        4,
    )


def test_the_command_reports_its_record_counts(live):
    path = live.output_directory.with_name("a.csv")
    path.write_text("x,y\n1,0\n2\n3,1\n")
    result = run_cli(
        "feed",
        path,
        "--brokers",
        live.broker.address,
        "--topic",
        live.topic,
        *build_set_options(LONG_TIMEOUT),
    )
    assert result.stdout.startswith(f"Sent 3 records to {live.topic}, of which 1 could not be decoded")


VALUE_STRATEGIES = [
    st.text(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.booleans(),
    st.lists(st.text()),
]


@given(st.text(), st.one_of(*(st.lists(st.none() | strategy, min_size=1) for strategy in VALUE_STRATEGIES)))
def test_any_column_round_trips_through_json(name, values):
    parsed_records = [
        json.loads(text, parse_int=str if float in map(type, values) else int)
        for text in serialize_rows({name: serialize_values(pa.array(values))})
    ]
    for record, value in zip(parsed_records, values, strict=True):
        if isinstance(value, float):
            assert record[name] is None if value - value != 0 else float(record[name]) == value
        else:
            assert record == {name: value}
