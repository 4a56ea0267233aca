"""The bag of little bootstraps and the consensus of parts."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

from tests.paths.commands import PathRun
from tests.paths.frames import generate_visits
from tests.paths.problems import fit_inputs, generate_response, map_through_pickle
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.intervals import (
    BootstrapOptions,
    choose_subset_size,
    combine_parts,
    run_little_bootstraps,
)
from tidemill_models.paths.losses import Response
from tidemill_models.paths.path import PathOptions
from tidemill_models.paths.resampling import divide_and_average

ROW_COUNT = 3000
TRUE_COEFFICIENTS = np.array([0.3, 0.5, -0.5, 0.2, 0, 0, 0, 0])
OPTIONS = PathOptions(lambdas=[0], min_penalty_ratio=0)


def generate_problem(rng, loss):
    matrix = rng.normal(size=(ROW_COUNT, 7)) + 0.5 * rng.normal(size=(ROW_COUNT, 1))
    signal = TRUE_COEFFICIENTS[0] + matrix @ TRUE_COEFFICIENTS[1:]
    return InputMatrix.from_matrix(matrix), generate_response(rng, signal, loss)


def compute_bootstrap(inputs, response, seed=0, mapper=map):
    path = fit_inputs(inputs, response, lambdas=[0], min_penalty_ratio=0)
    return run_little_bootstraps(inputs, response, path, 0, OPTIONS, BootstrapOptions(2, 15, seed), mapper)


def compute_consensus(inputs, response, seed=0, mapper=map):
    parts = (np.arange(ROW_COUNT) + seed) % 4
    averaged = divide_and_average(inputs, response, parts, OPTIONS)
    return combine_parts(inputs, response, parts, averaged, 0, ROW_COUNT, mapper)


@pytest.mark.parametrize(
    ("compute_intervals", "loss"), [(compute_bootstrap, "squared"), (compute_consensus, "logistic")]
)
def test_intervals_cover_the_true_coefficients(compute_intervals, loss):
    rng, covered = np.random.default_rng(0), []
    for seed in range(40):
        intervals = compute_intervals(*generate_problem(rng, loss), seed)
        covered.append((intervals.lower <= TRUE_COEFFICIENTS) & (intervals.upper >= TRUE_COEFFICIENTS))
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("compute_intervals", [compute_bootstrap, compute_consensus])
def test_tasks_give_the_same_intervals_after_pickling(compute_intervals):
    problem = generate_problem(np.random.default_rng(0), "logistic")
    np.testing.assert_array_equal(
        compute_intervals(*problem, mapper=map_through_pickle)[:4], compute_intervals(*problem)[:4]
    )


@pytest.mark.parametrize("max_cells", [100_000, 1000])
def test_a_linear_consensus_equals_least_squares_on_all_rows(tmp_path, max_cells):
    frame = generate_visits()[["x", "noise", "y"]].assign(noise=lambda frame: frame.noise + 1e5)
    assignments = "model.kind=linear", "path.lambdas=0", "path.parts=6", "path.combine=consensus"
    run = PathRun(tmp_path / "out", frame, *assignments, f"path.max_cells={max_cells}")
    actual, expected = run.read_table("coefficients"), smf.ols("y ~ noise + x", frame).fit()
    np.testing.assert_allclose(actual.coefficient, expected.params, rtol=1e-4)
    np.testing.assert_allclose(actual.standard_error, expected.bse, rtol=1e-4)
    np.testing.assert_allclose(run.predict(), expected.fittedvalues, atol=1e-5)
    assert run.details["chosen"]["aic"] == pytest.approx(expected.aic)


@pytest.mark.parametrize("assignments", [["path.bootstrap=8"], ["path.parts=4", "path.combine=consensus"]])
def test_logistic_standard_errors_are_close_to_those_of_statsmodels(tmp_path, assignments):
    frame = generate_visits(4000)
    run = PathRun(tmp_path / "out", frame, "path.lambdas=0", *assignments)
    actual = run.read_table("coefficients").set_index("feature").standard_error[["x", "noise"]]
    expected = smf.logit("y ~ x + noise + site + control", frame).fit(disp=0).bse[["x", "noise"]]
    np.testing.assert_allclose(actual, expected, rtol=0.15)
    assert "covers the unpenalised coefficient" in run.stdout


def test_a_bootstrap_beyond_the_memory_limit_uses_a_sample(tmp_path):
    assignments = "model.kind=linear", "path.bootstrap=1", "path.max_cells=3000", "path.lambdas=0.01"
    run = PathRun(tmp_path / "out", generate_visits(), *assignments)
    assert run.details["method"] == "sample"
    assert "shrunken" in run.details["notes"][-1]
    assert (run.read_table("coefficients").set_index("feature").standard_error["x"] > 0).all()


def test_subsets_grow_for_a_rare_class_or_feature():
    indices = np.arange(100_000)
    inputs = InputMatrix.from_matrix(np.column_stack([indices + 1, indices < 60]))
    balanced, rare = (
        Response("logistic", 1.0 * (indices < count), np.ones(100_000)) for count in (50_000, 240)
    )
    assert choose_subset_size(inputs, balanced, np.array([0])) == 3163
    assert choose_subset_size(inputs, rare, np.array([0])) == 25_000
    assert choose_subset_size(inputs, balanced, np.array([0, 1])) == 50_000
