"""Special columns, invalid records and commands."""

import json

import numpy as np
import pyarrow as pa
import pytest

from tests.engine.support import EngineHarness, flatten_columns, generate_clicks, train_engine
from tidemill.commands import Rollback, SetLearning
from tidemill.errors import TidemillError, UsageError
from tidemill.schema.columns import ColumnSelector
from tidemill.schema.labels import LabelEncoder
from tidemill.schema.validation import RecordValidator
from tidemill.settings import Settings


@pytest.mark.parametrize(
    "label_values",
    [(-1, 1), (False, True), ("0", "1"), (0.0, 1.0), ("No", "YES"), (" false ", "True")],
    ids=str,
)
def test_all_binary_label_formats_give_equal_predictions(label_values):
    events = generate_clicks(300)
    relabelled = events | {"label": [label_values[label] for label in events["label"]]}
    np.testing.assert_array_equal(train_engine(relabelled).predictions, train_engine(events).predictions)


def test_data_positive_selects_the_positive_label():
    events = generate_clicks(300)
    relabelled = events | {"label": np.where(events["label"], "Fraud", "fine")}
    np.testing.assert_array_equal(
        train_engine(relabelled, "data.positive=fraud").predictions, train_engine(events).predictions
    )


def test_invalid_labels_are_rejected_and_null_is_not_a_negative():
    harness = train_engine({"x": [1, 2, 3, 4, 5], "label": ["1", "2", "maybe", None, "0"]})
    assert [record["row"] for record in harness.rejected] == [1, 2]
    assert harness.get_column("row").tolist() == [0, 3, 4]
    assert harness.engine.get_summary().items() >= {"events": 5, "learned": 2, "rejected": 2}.items()


def test_invalid_weights_are_rejected():
    harness = train_engine(
        {"x": [1, 2, 3, 4], "w": [1, -1, np.nan, 2], "label": [1, 0, 1, 0]}, "data.weight=w"
    )
    assert [(record["row"], "weight" in record["reason"]) for record in harness.rejected] == [
        (1, True),
        (2, True),
    ]


def test_a_run_over_the_rejection_threshold_raises_with_the_reason():
    with pytest.raises(TidemillError, match=r"2,000 of 2,000 events were rejected.*data\.positive"):
        train_engine({"x": np.arange(2000), "label": ["fraud", "fine"] * 1000})


def test_merge_adds_the_counts_and_columns_of_another_validator():
    settings = Settings()
    validator = RecordValidator(settings, ColumnSelector(settings.data), LabelEncoder("binary"))
    validator.set_state({"read": 5, "reasons": {"a": 1}, "columns": ["y"], "live": True})
    validator.merge({"read": 7, "reasons": {"a": 2, "b": 1}, "columns": ["x", "y"], "live": False})
    assert validator.get_state() == {
        "read": 12,
        "reasons": {"a": 3, "b": 1},
        "columns": ["x", "y"],
        "live": True,
        "label_counts": None,
    }


def test_a_misspelt_column_gets_a_suggestion():
    with pytest.raises(UsageError, match=r"'prise'.*price"):
        train_engine(generate_clicks(1500), 'data.ignore=["prise"]')


def test_fields_may_be_added_removed_reordered_and_change_type():
    events = generate_clicks(3000)
    harness = train_engine(events)
    harness.process_events(
        {"label": [1, 0], "new": ["a", "b"], "price": ["expensive", "3.5"]}
    ).process_events({"label": [1]}).process_events({"x": [None]})
    assert np.isfinite(harness.predictions).all()
    assert len(harness.predictions) == 3004
    assert harness.engine.get_summary()["misfits"] == {"price": 1}
    np.testing.assert_array_equal(harness.predict(dict(reversed(events.items()))), harness.predict(events))


def test_reports_are_valid_json_with_constant_and_null_columns():
    harness = train_engine(
        generate_clicks(30_000) | {"constant": np.zeros(30_000), "empty": pa.nulls(30_000)}
    )
    predictor = harness.engine.get_predictor()
    json.dumps(
        [harness.engine.get_summary(), predictor.get_top_features(50), predictor.get_curves(5)],
        allow_nan=False,
    )
    assert harness.engine.get_summary()["auc"] > 0.75


def test_special_and_ignored_columns_are_not_features():
    events = generate_clicks(500)
    leaky_events = events | {"id": events["label"], "leak": events["label"], "time": 1e9 + events["label"]}
    harness = train_engine(
        leaky_events, "data.id=id", "data.time=time", 'data.ignore=["leak"]', 'data.keep=["site"]'
    )
    np.testing.assert_array_equal(harness.predictions, train_engine(events).predictions)
    assert harness.get_column("site").tolist() == events["site"].tolist()


def test_only_the_listed_features_are_learned_and_the_rest_are_reported():
    harness = train_engine(generate_clicks(500), 'data.features=["site","query","at"]')
    assert {record["column"] for record in harness.engine.get_predictor().get_top_features(1000)} == {
        "site",
        "query",
        "at",
    }
    assert harness.engine.get_summary()["unused_columns"] == ["price", "tags[]", "user"]


def test_sensitive_values_are_learned_but_absent_from_outputs():
    events = generate_clicks(3000)
    events["label"][5] = 7
    harness = train_engine(events, 'data.sensitive=["site"]', 'features.crosses=[["site","user"]]')
    np.testing.assert_array_equal(
        harness.predictions, train_engine(events, 'features.crosses=[["site","user"]]').predictions
    )
    outputs = [
        harness.engine.get_summary(),
        harness.get_weights(),
        harness.rejected,
        harness.engine.sample.export_table().to_pylist(),
    ]
    assert not any(site in str(outputs) for site in ("north", "south", "west"))


def test_holdout_ids_are_evaluated_and_never_learned():
    labels = np.arange(500) % 2
    events = {"id": np.tile(np.arange(500), 20), "label": np.tile(labels, 20)}
    harness = train_engine(
        events | {"name": [f"n{id}" for id in events["id"]]}, "data.id=id", "data.holdout=0.2"
    )
    summary = harness.engine.get_summary()
    assert summary["learned"] % 20 == 0
    assert 7400 < summary["learned"] < 8600
    assert summary["log_loss"] < 0.5 < summary["holdout"]["log_loss"]


def test_a_paused_model_scores_and_does_not_learn():
    harness, later_events = train_engine(generate_clicks(2000)), generate_clicks(500, seed=1)
    expected = harness.predict(later_events)
    harness.apply_command(SetLearning(id=1, kind="pause"))
    live_predictions = harness.process_events(later_events).predictions[2000:]
    np.testing.assert_array_equal(harness.process_events(later_events).predictions[2500:], live_predictions)
    np.testing.assert_array_equal(harness.predict(later_events), expected)
    harness.apply_command(SetLearning(id=2, kind="resume"))
    assert harness.process_events(later_events).engine.version == 2500


def test_a_rollback_restores_the_weights_and_keeps_the_position():
    events, probe = flatten_columns(generate_clicks(6000)), generate_clicks(100, seed=1)
    states = {}
    harness = EngineHarness(
        "features.bits=14", load_state=lambda command: states[command.snapshot]
    ).process_events(events[:3000])
    states["saved"], expected = harness.engine.get_state(), harness.predict(probe)
    harness.process_events(events[3000:]).apply_command(Rollback(id=1, version=3000, snapshot="saved"))
    np.testing.assert_array_equal(harness.predict(probe), expected)
    assert (harness.engine.version, harness.engine.event_count) == (3000, 6000)


def test_contributions_are_attributed_to_columns():
    harness = train_engine(generate_clicks(10_000))
    [contributions] = harness.engine.get_predictor().get_contributions(
        flatten_columns({"price": [200.0], "site": ["west"]}), 8
    )
    by_column = {entry["column"]: entry["contribution"] for entry in contributions}
    assert contributions[0]["column"] == "price"
    assert contributions[0]["contribution"] < 0 < by_column["site"]
