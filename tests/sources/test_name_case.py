"""Fields of one JSON record whose names differ only in letter case, such as `T` and `t`."""

import json

import numpy as np
import pandas as pd
import pytest

import tidemill
from tests.runtime.support import create_settings, read_outputs
from tests.sources.reading import to_text_rows
from tests.support import run_replay
from tidemill.sources.json_records import JsonDecoder


def generate_trades(row_count=600):
    """Only `t` predicts the label."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(row_count, 2)).round(3), columns=["T", "t"])
    return frame.assign(y=(3 * frame["t"] > random.logistic(size=row_count)).astype(int))


def decode_rows(records, *assignments):
    """Decode `records` to rows with lower-case names."""
    table, _ = JsonDecoder(create_settings(*assignments)).decode([json.dumps(r).encode() for r in records])
    return [{name.lower(): value for name, value in row.items()} for row in to_text_rows(table)]


@pytest.mark.parametrize("batch_size", [7, 1000])
def test_json_gives_the_predictions_of_csv(tmp_path, batch_size):
    generate_trades().to_csv(tmp_path / "events.csv", index=False)
    generate_trades().to_json(tmp_path / "events.jsonl", orient="records", lines=True)
    for suffix in ("csv", "jsonl"):
        settings = create_settings(f"engine.batch_size={batch_size}")
        assert run_replay(tmp_path / f"events.{suffix}", tmp_path / suffix, settings)["auc"] > 0.85
    assert read_outputs(tmp_path / "jsonl")["predictions"] == read_outputs(tmp_path / "csv")["predictions"]


def test_dicts_give_the_predictions_of_a_frame():
    X = generate_trades(200)
    y, records = X.pop("y"), X.to_dict("records")
    model = tidemill.Classifier(bits=10)
    for record, label in zip(records, y, strict=True):
        model.learn_one(record, label)
    expected = tidemill.Classifier(bits=10).partial_fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(records), expected)


def test_each_row_is_independent_of_its_batch():
    records = [{"ab": 3, "AB": 1, "Ab": 2}, {"ab": 4}, {"Ab": 5, "ab": "x"}, {"L": ["a"], "l": ["b"]}]
    expected = [
        {"ab": "1", "ab_2": "2", "ab_3": "3"},
        {"ab": "4"},
        {"ab": "5", "ab_2": "x"},
        {"l[]": ["a"], "l_2[]": ["b"]},
    ]
    assert decode_rows(records) == [decode_rows([record])[0] for record in records] == expected


@pytest.mark.parametrize("setting", ["data.label", "data.id", "data.ignore", "data.sensitive"])
def test_second_value_of_a_special_field_is_not_a_feature(setting):
    assert decode_rows([{"Key": 1, "key": 1}], f"{setting}=key") == [{"key": "1"}]
