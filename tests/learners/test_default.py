"""The default learner needs no tuning."""

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.sampling import generate_rare_events
from tests.engine.support import compute_log_loss, sample_bernoulli, train_engine
from tidemill_models.features.rows import SparseRows
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import LearnerBatch


@pytest.fixture
def random():
    return np.random.default_rng(0)


def compute_excess_loss(harness, labels, margins, rows):
    return compute_log_loss(labels[rows], harness.predictions[rows]) - compute_log_loss(
        labels[rows], expit(margins[rows])
    )


def test_adapts_to_concept_drift(random):
    x = random.normal(size=110_000)
    margins = np.where(np.arange(len(x)) < 100_000, 2, -2) * x
    labels = sample_bernoulli(random, margins)
    assert (
        compute_excess_loss(train_engine({"x": x, "label": labels}), labels, margins, slice(102_000, None))
        < 0.03
    )


def test_estimates_a_rare_base_rate_within_200_rows(random):
    harness = train_engine(
        {"x": random.normal(size=3000), "label": (np.arange(3000) % 1000 == 999).astype(int)}
    )
    assert harness.predictions[200:].mean() < 0.004


def test_fits_a_nonlinear_effect(random):
    x = random.lognormal(3, 1, 30_000)
    margins = 2 * np.cos(2 * np.log(x))
    labels = sample_bernoulli(random, margins)
    assert (
        compute_excess_loss(train_engine({"x": x, "label": labels}), labels, margins, slice(10_000, None))
        < 0.03
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e12, 0), (3600, 1.7e9)])
def test_loss_is_insensitive_to_feature_scale_and_shift(random, scale, shift):
    x = random.normal(size=10_000)
    labels = sample_bernoulli(random, 2 * x)
    assert (
        compute_excess_loss(
            train_engine({"x": x * scale + shift, "label": labels}), labels, 2 * x, slice(2000, None)
        )
        < 0.01
    )


def test_outliers_constants_and_ids_add_little_loss(random):
    x, rows = random.normal(size=20_000), np.arange(20_000)
    labels = sample_bernoulli(random, 2 * x)
    events = {
        "x": np.where(rows % 500 == 499, 1e9, x),
        "constant": np.ones(len(x)),
        "empty": [None] * len(x),
        "counter": rows,
        "id": [f"user-{row}" for row in rows],
        "label": labels,
    }
    assert compute_excess_loss(train_engine(events), labels, 2 * x, slice(5000, None)) < 0.02


def test_weights_count_as_repeated_rows(random):
    labels = random.integers(0, 2, 30_000)
    events = {"site": ["a"] * len(labels), "w": np.where(labels, 1000.0, 9000.0), "label": labels}
    assert train_engine(events, "data.weight=w").predictions[-10_000:].mean() == pytest.approx(0.1, abs=0.01)


def test_a_feature_cross_fits_an_interaction(random):
    left, right = random.choice(["a", "b"], (2, 4000))
    events = {"left": left, "right": right, "label": sample_bernoulli(random, np.where(left == right, 3, -3))}
    crossed = train_engine(events, 'features.crosses=[["left","right"]]')
    assert (
        crossed.engine.get_summary()["log_loss"]
        < 0.25
        < 0.68
        < train_engine(events).engine.get_summary()["log_loss"]
    )
    assert "left=a & right=b" in crossed.get_weights()


def test_text_list_and_timestamp_features_have_names(random):
    cheap, night, tagged = random.random((3, 6000)) < 0.4
    events = {
        "query": np.where(cheap, "show me very cheap shoes", "show me very good shoes"),
        "at": np.where(night, "2024-03-01T03:00:00Z", "2024-03-01T15:00:00Z"),
        "tags": [["new", "sale"] if is_tagged else ["new"] for is_tagged in tagged],
        "label": sample_bernoulli(random, 2.0 * cheap - 2 * night + 2 * tagged - 1),
    }
    weights = train_engine(events).get_weights()
    assert weights["query has cheap shoes"] > weights["query has good shoes"]
    assert weights["at: hour 3"] < weights["at: hour 15"]
    assert weights["tags[]=sale"] > 1


def test_is_calibrated_when_positives_are_rare():
    events = generate_rare_events(600_000)
    harness = train_engine(events.to_arrow().combine_chunks().to_batches()[0], "drift.enabled=false")
    assert harness.predictions[200_000:].mean() == pytest.approx(0.00102, rel=0.05)


def test_the_base_margin_of_a_long_stream_is_at_most_15_rows_old():
    labels, learner = (np.random.default_rng(0).random(70_015) < 0.2).astype(float), LinearLearner(bits=10)
    empty = np.zeros(len(labels), np.int64)
    rows = SparseRows(empty, empty, np.zeros(1, np.uint32), np.zeros(1, np.float32))
    learner.predict_and_learn(LearnerBatch.from_rows(rows, labels))
    positive_count = labels[:70_000].sum() + 0.5
    expected = np.log(positive_count / (70_001 - positive_count))
    assert learner.label_statistics["base_margin"][0] == pytest.approx(expected, rel=1e-9)
