"""Frozen scoring and its metrics, checked against models that really are frozen."""

import numpy as np
import pyarrow as pa
import pytest

from tests.engine.support import EngineHarness, compute_log_loss, sample_bernoulli, train_engine
from tidemill_models.learners.frozen import EPOCH_ROWS

KINDS = [
    ["model.kind=logistic"],
    ["model.kind=logistic", "model.l1=0.001"],
    ["model.kind=logistic", "model.l1=auto"],
    ["model.kind=linear"],
    ["model.kind=softmax"],
    ["model.kind=fm"],
]


def generate_clustered_events(row_count, seed=0):
    """Return a table whose log-odds have a hidden offset that changes every 25 rows."""
    random = np.random.default_rng(seed)
    x, offsets = random.normal(size=row_count), np.repeat(random.normal(0, 3, row_count // 25), 25)
    site = random.choice(["north", "south", "west"], row_count)
    labels = sample_bernoulli(random, 1.5 * x + offsets)
    return pa.RecordBatch.from_pydict({"x": x, "site": site, "label": labels})


def test_frozen_loss_is_below_the_base_rate_and_matches_an_outside_measurement():
    events, harness, predictions = generate_clustered_events(30_000), EngineHarness("features.bits=14"), []
    for start in range(0, len(events), EPOCH_ROWS):
        block = events.slice(start, EPOCH_ROWS)
        predictions.append(harness.predict(block.drop_columns("label")))
        harness.process_events(block)
    measured = compute_log_loss(events["label"].to_numpy()[EPOCH_ROWS:], np.concatenate(predictions[1:]))
    summary = harness.engine.get_summary()
    assert summary["frozen"]["log_loss"] == pytest.approx(measured, rel=0.01)
    assert summary["log_loss"] < 0.85 * measured < 0.85 * summary["frozen"]["base_rate"]["log_loss"]
    assert "label_run" not in summary


@pytest.mark.parametrize("assignments", KINDS, ids=" ".join)
def test_frozen_results_are_independent_of_batch_size_and_restores(assignments):
    events = generate_clustered_events(4500)
    expected = train_engine(events, *assignments)
    first = train_engine(events.slice(0, 2345), *assignments, batch_size=37)
    resumed = EngineHarness("features.bits=18", *assignments)
    resumed.engine.set_state(first.engine.get_state())
    resumed.process_events(events.slice(2345), batch_size=700)
    assert resumed.engine.get_summary()["frozen"] == expected.engine.get_summary()["frozen"]
    np.testing.assert_array_equal(resumed.predict(events), expected.predict(events))


def test_sampled_frozen_loss_of_a_long_stream_matches_the_true_model():
    random = np.random.default_rng(0)
    x = random.normal(size=1_500_000)
    labels = sample_bernoulli(random, 2 * x - 1)
    frozen = train_engine({"x": x, "label": labels}, batch_size=100_000).engine.get_summary()["frozen"]
    assert frozen["log_loss"] == pytest.approx(
        compute_log_loss(labels, 1 / (1 + np.exp(1 - 2 * x))), rel=0.01
    )


def test_a_large_label_offset_does_not_swamp_the_rmse():
    random = np.random.default_rng(0)
    x = random.normal(size=5000)
    summary = train_engine(
        {"x": x, "label": 4000 + x + random.normal(0, 0.1, 5000)}, "model.kind=linear"
    ).engine.get_summary()
    assert summary["warmup_count"] == 1
    assert summary["rmse"] < 0.13 and summary["base_rate"]["rmse"] == pytest.approx(1, abs=0.05)


def test_a_new_class_costs_the_model_the_same_as_the_baseline():
    columns = {"x": np.zeros(50), "label": [f"class_{index}" for index in range(50)]}
    summary = train_engine(columns, "model.kind=softmax").engine.get_summary()
    assert summary["log_loss"] == summary["base_rate"]["log_loss"]
