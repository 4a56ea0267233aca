"""The kernels' statistics against SciPy and their definitions."""

import numba
import numpy as np
import pytest
from scipy import stats

from tidemill_models.drift.counting import BIN_COUNT, FIRST_VALUE
from tidemill_models.drift.statistics import SCRATCH_SHAPE, compare_histograms, compare_residuals


def pad_bins(counts):
    """Pad `counts`, of shape `[column, bin, channel]`, with empty bins."""
    return np.pad(
        np.asarray(counts, float), [(0, 0), (FIRST_VALUE, BIN_COUNT - FIRST_VALUE - counts.shape[1]), (0, 0)]
    )


def pad_bins_and_outputs(counts):
    return pad_bins(np.pad(counts, [(0, 0), (0, 0), (0, 2)]))


@pytest.mark.parametrize("bins", [2, 3, 8, 11])
def test_score_is_bias_corrected_psi_and_p_value_is_chi_squared(bins):
    random = np.random.default_rng(bins)
    new, old = random.integers(60, 100, bins), random.integers(700, 1000, bins)
    comparison = compare_histograms(
        pad_bins_and_outputs(new[None, :, None]), pad_bins_and_outputs(old[None, :, None])
    )
    size = stats.hmean([new.sum(), old.sum()]) / 2
    after, before = new / new.sum(), old / old.sum()
    psi = np.sum((after - before) * np.log((after + 0.5 / size) / (before + 0.5 / size)))
    statistic = min(size * psi, stats.chi2_contingency([new, old], correction=False).statistic)
    assert comparison.score[0] == pytest.approx(max(psi - (bins - 1) / size, 0))
    assert comparison.p_value[0] == pytest.approx(stats.chi2.sf(statistic, bins - 1))


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_p_values_are_calibrated_under_the_null_hypothesis(groups):
    random = np.random.default_rng(groups)
    probabilities = random.dirichlet(np.full(8 * groups, 5))
    new, old = (random.multinomial(rows, probabilities, 4000).reshape(-1, 8, groups) for rows in (750, 5000))
    assert (
        0.025
        < np.mean(compare_histograms(pad_bins_and_outputs(new), pad_bins_and_outputs(old)).p_value < 0.05)
        < 0.07
    )


def test_new_margins_with_equal_odds_ratios_are_not_concept_drift():
    old = np.array([[[900, 100], [700, 300], [400, 600]]])
    new = old * np.array([[3], [1], [0.5]]) * np.array([1, 2])
    assert compare_histograms(pad_bins_and_outputs(new), pad_bins_and_outputs(old)).score[0] == 0
    assert compare_histograms(pad_bins_and_outputs(new[:, ::-1]), pad_bins_and_outputs(old)).score[0] > 0.5


@numba.njit
def call_compare_residuals(recent, reference):
    return compare_residuals(recent, reference, np.empty(SCRATCH_SHAPE))


def compute_residual_test(recent, reference):
    return call_compare_residuals(pad_bins(recent[None])[0], pad_bins(reference[None])[0])


def test_residual_comparison_equals_the_score_test_of_calibration():
    errors, variances = np.array([30.0, -5, -25]), np.array([50.0, 50, 50])
    recent = np.column_stack([[100] * 3, [100] * 3, errors, variances])
    reference = recent * [1, 1, 0, 1]
    result = compute_residual_test(recent, reference)
    statistic = np.sum(errors**2 / variances)
    assert result == pytest.approx((statistic / 600, stats.chi2.sf(statistic, 2)))
    assert compute_residual_test(recent, recent)[1] == 1
