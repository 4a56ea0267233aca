from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy.special import logit

from benchmarks.sampling import compute_variance_ratios, estimate_oatmeal_coefficients
from tests.engine.support import compute_log_loss, sample_bernoulli, train_engine
from tidemill.adapters.learner import Adapter
from tidemill.settings.learning import ModelSettings, SamplerSettings
from tidemill_models.features.rows import SparseRows
from tidemill_models.features.tables import take_rows
from tidemill_models.learners.protocol import LearnerBatch, Predictions
from tidemill_models.sampling import reservoir
from tidemill_models.sampling.reservoir import Reservoir

SAMPLERS = [
    "sampler.kind=case-control",
    "sampler.kind=case-control sampler.negatives_per_positive=5",
    "sampler.kind=local",
    "sampler.kind=local sampler.c=0.5",
    "sampler.kind=local sampler.c=4",
    "sampler.kind=local sampler.pilot=frozen",
]


@pytest.fixture(scope="module")
def events():
    random = np.random.default_rng(0)
    x = random.normal(size=300_000)
    return {"x": x, "label": sample_bernoulli(random, -5 + 2 * x)}


def test_estimates_match_the_oatmeal_example_of_fithian_and_hastie():
    coefficients = list(estimate_oatmeal_coefficients().values())
    assert coefficients == pytest.approx([1.388, -0.825, 1.388, 2.950, 1.388], abs=1e-3)


def test_a_local_sample_has_twice_the_full_variance_and_less_than_other_samples():
    [ratios] = compute_variance_ratios(30_000, 30, column_count=16, c_values=[1])
    assert ratios["local"] == pytest.approx(2, rel=0.25)
    assert ratios["local"] < ratios["case-control"] < ratios["uniform"]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_finds_the_true_log_odds(sampler, events):
    harness = train_engine(events, "features.numeric=linear", *sampler.split())
    assert harness.engine.get_summary()["learned"] < 0.2 * len(events["x"])
    assert logit(harness.predict({"x": [0.0]})[0]) == pytest.approx(-5, abs=0.3)
    assert harness.get_weights()["x"] == pytest.approx(2, abs=0.15)
    assert harness.predictions[100_000:].mean() == pytest.approx(events["label"][100_000:].mean(), rel=0.05)


def test_subsampling_negatives_does_not_bias_predictions_or_loss():
    labels = (np.random.default_rng(0).random(200_000) < 0.01).astype(int)
    harness = train_engine(
        {"label": labels}, "sampler.kind=case-control", "sampler.negatives_per_positive=10"
    )
    summary = harness.engine.get_summary()
    assert summary["learned"] == pytest.approx(0.115 * len(labels), rel=0.1)
    assert harness.predictions[50_000:].mean() == pytest.approx(0.01, rel=0.1)
    assert summary["log_loss"] == pytest.approx(compute_log_loss(labels[1:], harness.predictions[1:]))


def test_the_reservoir_recovers_the_coefficients_with_offsets_or_weights(events):
    sample = train_engine(events, "sample.size=4000").engine.sample.export_table().to_pandas()
    assert len(sample) == 4000
    assert sample["weight"].sum() == pytest.approx(len(events["x"]), rel=0.3)
    design, family = sm.add_constant(sample["x"]), sm.families.Binomial()
    for correction in ({"offset": sample["offset"]}, {"var_weights": sample["weight"]}):
        fit = sm.GLM(sample["label"], design, family, **correction).fit()
        assert fit.params.tolist() == pytest.approx([-5, 2], abs=0.2)


def test_an_adapter_floors_the_error_at_5_percent_of_the_minority_rate():
    row_count = 100_000
    labels, pilots = (np.arange(row_count) % 10 == 0).astype(float), np.full(row_count, 1e-6)
    pilot = SimpleNamespace(
        predict_and_learn=lambda batch: Predictions(logit(pilots), pilots, np.ones(row_count))
    )
    estimator = SimpleNamespace(predict_and_learn=lambda *arguments: np.zeros((row_count, 1)))
    adapter = Adapter(estimator, pilot, ModelSettings(), SamplerSettings(kind="local", c=2), seed=0)
    offsets = np.zeros(row_count, np.int64)
    rows = SparseRows(offsets, offsets, np.zeros(0, np.uint32), np.zeros(0, np.float32))
    acceptances = adapter.predict_and_learn(LearnerBatch.from_rows(rows, labels)).acceptances[labels == 0]
    assert acceptances[acceptances > 0] == pytest.approx(2 * 0.05 * 0.1, rel=0.02)
    assert np.mean(acceptances > 0) == pytest.approx(2 * 0.05 * 0.1, rel=0.1)


@pytest.mark.parametrize("batch_size", [3, 5000])
@pytest.mark.parametrize("low_memory", [False, True])
def test_a_constant_row_cost_selects_the_same_rows_as_a_row_limit(batch_size, low_memory):
    table, ones = pa.record_batch({"x": np.arange(5000)}), np.ones(5000)
    by_rows = Reservoir(100, local=False)
    by_rows.add_rows(table, np.arange(5000), ones, ones, ones)
    by_cost = Reservoir(
        702, local=False, cost_function=lambda table: np.full(len(table), 7), low_memory=low_memory
    )
    for start in range(0, 5000, batch_size):
        rows = slice(start, start + batch_size)
        by_cost.add_rows(table[rows], np.arange(5000)[rows], ones[rows], ones[rows], ones[rows])
    assert len(by_cost.get_contents()[0]) == 100
    assert by_cost.get_contents()[0].equals(by_rows.get_contents()[0])
    assert by_cost.threshold == by_rows.threshold


@pytest.mark.parametrize("batch_size", [200, 30_000])
def test_a_large_reservoir_evicts_gradually_and_keeps_the_same_rows(batch_size, monkeypatch):
    count, size, copied_counts = 300_000, 40_000, []
    table, ones, positions = pa.record_batch({"x": np.arange(count)}), np.ones(count), np.arange(count)
    at_once, gradual = Reservoir(size, local=False), Reservoir(size, local=False)
    at_once.add_rows(table, positions, ones, ones, ones)
    expected = at_once.get_contents()[0]
    monkeypatch.setattr(
        reservoir, "take_rows", lambda table, rows: copied_counts.append(len(rows)) or take_rows(table, rows)
    )
    for start in range(0, count, batch_size):
        rows = slice(start, start + batch_size)
        copied_counts.clear()
        gradual.add_rows(table[rows], positions[rows], ones[rows], ones[rows], ones[rows])
        assert sum(copied_counts) <= max(size // 2, 9 * batch_size)
        assert sum(len(chunk.table) for chunk in gradual._chunks) <= 1.6 * size + batch_size
        if start == 60_000:  # A snapshot leaves one large chunk.
            gradual.get_state()
    assert gradual.get_contents()[0].equals(expected) and gradual.threshold == at_once.threshold
