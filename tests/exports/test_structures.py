"""Vectors, key/value lists, Kafka Connect envelopes, and the equivalence of all formats and interfaces."""

import base64
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tidemill
from tidemill.settings import Settings
from tidemill.sources.json_parsers import parse_record
from tidemill.sources.json_records import JsonDecoder
from tidemill_models.features.tables import flatten_table

SEEDED = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}


def replay_records(replayer, records, suffix):
    content = pa.Table.from_pylist(records) if suffix == "parquet" else "\n".join(map(json.dumps, records))
    return replayer.replay_content(f"records.{suffix}", content)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_lists_of_counts_are_vectors(replayer, suffix):
    counts = np.random.default_rng(0).poisson(4, (1500, 4))
    labels = (counts[:, 0] - counts[:, 1] > np.random.default_rng(1).logistic(size=len(counts))) * 1
    records = [{"counts": row, "y": y} for row, y in zip(counts.tolist(), labels.tolist(), strict=True)]
    reference = replayer.replay_content(
        "flat.csv", pd.DataFrame(counts, columns=list("abcd")).assign(y=labels)
    )
    assert replay_records(replayer, records, suffix)["auc"] > reference["auc"] - 0.03


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_spark_vectors_equal_libsvm_features(replayer, suffix):
    random, records, lines = np.random.default_rng(0), [], []
    for is_dense in random.random(300) < 0.3:
        indices = list(range(6)) if is_dense else sorted(random.choice(6, 3, replace=False).tolist())
        values, label = random.normal(size=len(indices)).round(2).tolist(), int(random.integers(2))
        vector = {
            "type": int(is_dense),
            "size": None if is_dense else 6,
            "indices": None if is_dense else indices,
        }
        records.append({"features": vector | {"values": values}, "y": label})
        lines.append(" ".join([str(label), *map("{}:{}".format, indices, values)]))
    expected = replayer.replay_content("reference.libsvm", "\n".join(lines))["table"]["prediction"]
    np.testing.assert_allclose(
        replay_records(replayer, records, suffix)["table"]["prediction"], expected, atol=1e-7
    )


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_key_value_lists_are_objects(replayer, orders, suffix):
    records = [
        {
            "params": [
                {"key": "shop", "value": {"string_value": shop}},
                {"key": "amount", "value": {"double_value": amount}},
            ],
            "y": y,
        }
        for amount, shop, y in orders.itertuples(index=False)
    ]
    expected = orders.rename(columns={"amount": "params.amount", "shop": "params.shop"})
    replayer.assert_same_as(replay_records(replayer, records, suffix), expected)


@settings(max_examples=100, **SEEDED)
@given(
    st.lists(
        st.lists(
            st.fixed_dictionaries(
                {field: st.sampled_from([None, None, "a", "b"]) for field in ("key", "name", "value", "unit")}
            )
        ),
        min_size=1,
    )
)
def test_both_json_parsers_pivot_entries_alike(lists):
    def drop_empty(row):
        row = {
            name: [item for item in value if item] if isinstance(value, list) else value
            for name, value in row.items()
        }
        return {name: value for name, value in row.items() if value}

    item_type = pa.struct(dict.fromkeys(("key", "name", "value", "unit"), pa.string()))
    table = flatten_table(
        pa.record_batch({"id": ["x"] * len(lists), "p": pa.array(lists, pa.list_(item_type))})
    )
    expected = [drop_empty(parse_record(json.dumps({"id": "x", "p": items}), 100)) for items in lists]
    assert list(map(drop_empty, table.to_pylist())) == expected


def build_envelope(cents, **payload):
    connect = "org.apache.kafka.connect.data."
    fields = [
        {"field": "amount", "type": "bytes", "name": f"{connect}Decimal", "parameters": {"scale": "2"}},
        {"field": "day", "type": "int32", "name": f"{connect}Date"},
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    ]
    amount = base64.b64encode(cents.to_bytes(4, signed=True)).decode()
    return {"schema": {"type": "struct", "fields": fields}, "payload": {"amount": amount} | payload}


def test_connect_envelopes_are_decoded_in_files_and_messages(replayer, orders):
    records = [
        build_envelope(round(amount * 100), shop=shop, y=y)
        for amount, shop, y in orders.itertuples(index=False)
    ]
    summary = replayer.replay_content("connect.jsonl", "\n".join(map(json.dumps, records)), label="payload.y")
    replayer.assert_same_as(summary, orders)
    values = [
        build_envelope(-1250, day=19783, at=1_709_287_200_000_001),
        build_envelope(0, amount="?"),
        {"other": 1},
    ]
    table, errors = JsonDecoder(Settings()).decode([json.dumps(value).encode() for value in values])
    assert table.to_pylist()[0] == {
        "payload.amount": "-12.50",
        "payload.day": "2024-03-01",
        "payload.at": "2024-03-01T10:00:00.000001",
        "other": None,
    }
    assert errors == {1: "its Kafka Connect payload does not match its schema"}


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["amount", "day", "at", "type", "values", "indices", "key", "value"]), inner
        )
    ),
    max_leaves=8,
)


@settings(max_examples=300, **SEEDED)
@given(JSON_VALUES)
def test_any_payload_is_decoded_or_rejected(payload):
    table, errors = JsonDecoder(Settings()).decode(
        [json.dumps(build_envelope(0) | {"payload": payload}).encode()]
    )
    assert table.num_rows + len(errors) == 1


def test_categoricals_equal_their_strings(orders):
    def predict(events):
        return tidemill.Classifier().fit(events, orders.y).predict_proba(events)

    bins = pd.DataFrame({"shop": orders.shop, "band": pd.cut(orders.amount, 4)})
    expected, frame = predict(bins.astype(str)), pl.from_pandas(bins.astype(str))
    typed = frame.cast({"shop": pl.Enum(["north", "south"]), "band": pl.Categorical})
    for events in (bins, bins.to_dict("records"), typed):
        np.testing.assert_allclose(predict(events), expected, atol=1e-7)


COLUMN_VALUES = [
    st.integers(-(10**12), 10**12),
    st.floats(-1e6, 1e6).map(lambda value: round(value, 4)),
    st.booleans(),
    st.sampled_from(["north", "São Paulo", 'a "b", c', "None", "007", "two\nlines"]),
    st.sampled_from(["the quick brown fox", "a lazy dog sleeps here"]),
    st.datetimes(pd.Timestamp("2001").to_pydatetime(), pd.Timestamp("2030").to_pydatetime()),
]


@settings(max_examples=15, **SEEDED)
@given(data=st.data())
def test_a_random_table_gives_the_same_predictions_in_every_form(replayer, data):
    strategies = data.draw(st.lists(st.sampled_from(COLUMN_VALUES), min_size=1, max_size=5))
    fields = {f"c{index}": st.none() | strategy for index, strategy in enumerate(strategies)}
    records = data.draw(
        st.lists(st.fixed_dictionaries(fields | {"y": st.integers(0, 1)}), min_size=20, max_size=40)
    )
    table = pa.Table.from_pylist(records)
    contents = {
        "csv": pl.from_arrow(table).write_csv(),
        "jsonl": "\n".join(json.dumps(record, default=str) for record in records),
        "parquet": table,
    }
    live = [
        replayer.replay_content(f"t.{suffix}", content)["table"]["prediction"]
        for suffix, content in contents.items()
    ]
    model = tidemill.load(replayer.output_directory)
    frozen = list(map(model.predict, (table, table.to_pandas(), pl.from_arrow(table), records)))
    for results in (live, frozen):
        np.testing.assert_allclose(results, [results[0]] * len(results), atol=1e-7)
