import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from tidemill_models.evaluation.paired import PairedLossTest
from tidemill_models.learners.calibration import Calibration, to_probabilities
from tidemill_models.learners.protocol import compute_row_losses

ZERO_MIN_GAINS = np.zeros(2)


def find_promotions(differences, min_gains=ZERO_MIN_GAINS):
    ones = np.ones(len(differences))
    return PairedLossTest(2, binary=False).update(ones, ones, np.array([ones, 1 + differences]), min_gains)


@pytest.mark.parametrize("run_length", [1, 200])
def test_an_equal_model_is_rarely_promoted_even_with_autocorrelated_losses(run_length):
    random = np.random.default_rng(0)
    noise_series = (random.normal(0, 0.1, 40_000 // run_length).repeat(run_length) for _ in range(60))
    assert sum(bool(find_promotions(noise)) for noise in noise_series) <= 2


def test_a_significant_gain_below_min_gain_is_not_promoted():
    assert find_promotions(np.full(10_000, -0.004), np.full(2, 0.005)) == []
    assert [
        promotion.champion_index for promotion in find_promotions(np.full(10_000, -0.006), np.full(2, 0.005))
    ] == [1]


def test_a_promotion_is_reversed_within_the_recent_window():
    differences = np.repeat([-0.1, 0.1], [300_000, 50_000])
    assert [promotion.champion_index for promotion in find_promotions(differences)] == [1, 0]


def test_lower_predictions_are_not_promoted_while_positives_are_absent():
    labels, ones = np.zeros(20_000), np.ones(20_000)
    losses = np.array(
        [compute_row_losses("binary", labels, probability * ones) for probability in (1e-4, 1e-6)]
    )
    assert PairedLossTest(2, binary=True).update(labels, ones, losses, ZERO_MIN_GAINS) == []


@given(st.lists(st.integers(0, 7000), max_size=5))
def test_promotions_are_independent_of_batch_size_and_restores(split_indices):
    random = np.random.default_rng(0)
    labels, weights = np.zeros(7000), random.random(7000)
    losses = random.random((2, 7000)) * [[1], [0.8]]
    losses[1, random.random(7000) < 0.2] = np.nan
    reference, resumed, actual = PairedLossTest(2, binary=False), PairedLossTest(2, binary=False), []
    expected = reference.update(labels, weights, losses, ZERO_MIN_GAINS)
    for rows in np.split(np.arange(7000), sorted(split_indices)):
        state, resumed = resumed.get_state(), PairedLossTest(2, binary=False)
        resumed.set_state(state)
        promotions = resumed.update(labels[rows], weights[rows], losses[:, rows], ZERO_MIN_GAINS)
        actual += [promotion._replace(row_index=rows[promotion.row_index]) for promotion in promotions]
    assert len(expected) == 1
    assert (actual, resumed.get_differences()) == (expected, reference.get_differences())


@pytest.mark.parametrize("offset", [0.0, -5.0])
def test_online_calibration_approaches_the_loss_of_a_batch_fit(offset):
    random = np.random.default_rng(0)
    features = np.column_stack([np.ones(200_000), random.normal(size=(200_000, 2))])
    labels = (random.random(200_000) < to_probabilities(offset + features @ [0.3, 0.8, 0])).astype(float)
    margins = Calibration(3).predict_and_learn(np.full(200_000, offset), features, labels, np.ones(200_000))
    expected = LogisticRegression(C=1e6).fit(features[:, 1:], labels).predict_proba(features[:, 1:])[:, 1]
    online_loss, batch_loss = (
        compute_row_losses("binary", labels, predictions).mean()
        for predictions in (to_probabilities(margins), expected)
    )
    assert online_loss == pytest.approx(batch_loss, rel=0.005)
