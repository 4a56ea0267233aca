"""The conformance suite for learners. Every native `model.kind` is included automatically."""

import typing

import numpy as np
import pytest

from tests.engine.support import EngineHarness, flatten_columns, generate_clicks, train_engine
from tests.runtime.support import assert_deep_equal
from tidemill.settings.learning import ModelSettings

KINDS = [
    kind
    for kind in typing.get_args(ModelSettings.model_fields["kind"].annotation)
    if kind not in ("river", "sklearn", "path")
]
VARIANTS = [
    *(f"model.kind={kind}" for kind in KINDS),
    "model.l1=0.001",
    "model.l1=auto",
    "model.error_bars=bootstrap model.replicas=3",
    "sampler.kind=local sampler.warm_up=200",
    "sampler.kind=local sampler.warm_up=200 sampler.pilot=frozen",
    "sampler.kind=case-control sampler.warm_up=200",
]


@pytest.fixture(params=VARIANTS)
def model(request):
    return ["features.bits=14", *request.param.split()]


def get_probabilities(harness):
    """Return the predictions of `harness` as probabilities of the label 1."""
    predictions = harness.predictions
    if predictions.dtype == float:
        return predictions
    return np.where(
        predictions == "1", harness.get_column("probability"), 1 - harness.get_column("probability")
    )


def compute_squared_error(harness, labels, rows):
    return np.mean((get_probabilities(harness)[rows] - labels[rows]) ** 2)


def test_squared_error_is_below_the_label_variance(model):
    events = generate_clicks(8000)
    error = compute_squared_error(train_engine(events, *model), events["label"], slice(4000, None))
    assert error < 0.8 * events["label"].var()


def test_results_are_independent_of_batch_size(model):
    events = flatten_columns(generate_clicks(1200))
    reference = train_engine(events, *model)
    rebatched = (
        EngineHarness(*model)
        .process_events(events[:40], 1)
        .process_events(events[40:400], 7)
        .process_events(events[400:], 301)
    )
    np.testing.assert_array_equal(get_probabilities(rebatched), get_probabilities(reference))
    np.testing.assert_array_equal(
        rebatched.get_column("model_version"), reference.get_column("model_version")
    )
    assert rebatched.engine.get_summary() == reference.engine.get_summary()


@pytest.mark.parametrize("setting", ["model.l1=auto", "model.error_bars=bootstrap"])
def test_members_that_run_in_parallel_give_the_results_of_small_batches(setting):
    events = flatten_columns(generate_clicks(5000))
    small, large = (EngineHarness(setting).process_events(events, size) for size in (500, 5000))
    for name in ["prediction", *["lower", "upper"] * ("bootstrap" in setting)]:
        np.testing.assert_array_equal(small.get_column(name), large.get_column(name))


@pytest.mark.parametrize("split_row", [10, 700])
def test_a_restored_state_resumes_with_identical_results(model, split_row):
    events = flatten_columns(generate_clicks(2 * split_row))
    reference, resumed = EngineHarness(*model).process_events(events), EngineHarness(*model)
    resumed.engine.set_state(EngineHarness(*model).process_events(events[:split_row]).engine.get_state())
    np.testing.assert_array_equal(
        get_probabilities(resumed.process_events(events[split_row:])),
        get_probabilities(reference)[split_row:],
    )
    assert resumed.engine.get_summary() == reference.engine.get_summary()
    assert_deep_equal(resumed.engine.sample.export_table(), reference.engine.sample.export_table())


def test_a_prediction_is_independent_of_its_own_label(model):
    events = generate_clicks(600)
    flipped = events | {"label": np.append(events["label"][:-1], 1 - events["label"][-1])}
    np.testing.assert_array_equal(
        get_probabilities(train_engine(flipped, *model)), get_probabilities(train_engine(events, *model))
    )


def test_shuffled_labels_do_no_better_than_the_base_rate(model):
    events = generate_clicks(6000)
    labels = np.random.default_rng(1).permutation(events["label"])
    error = compute_squared_error(train_engine(events | {"label": labels}, *model), labels, slice(2000, None))
    assert 0.998 < error / labels[2000:].var() < 1.1


def test_predicting_does_not_change_the_state(model):
    harness = train_engine(generate_clicks(500), *model)
    before = harness.engine.get_state()
    harness.predict(generate_clicks(50, seed=1))
    assert_deep_equal(harness.engine.get_state(), before)


@pytest.mark.parametrize("outlier", [2e19, 1e10, np.nan, np.inf, -1e308])
def test_first_row_outlier_increases_squared_error_by_under_4_percent(model, outlier):
    events, cross_setting = generate_clicks(3000), 'features.crosses=[["price","price"]]'
    prices = events["price"].to_numpy(zero_copy_only=False)
    harnesses = [
        train_engine(events | {"price": np.append(first_price, prices[1:])}, *model, cross_setting)
        for first_price in (outlier, prices[0])
    ]
    assert np.isfinite(get_probabilities(harnesses[0])).all()
    outlier_error, clean_error = (
        compute_squared_error(harness, events["label"], slice(1000, None)) for harness in harnesses
    )
    assert outlier_error < 1.04 * clean_error
