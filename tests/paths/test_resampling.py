"""Cross-validation, sufficient statistics, and averaging over parts."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.paths.problems import (
    fit_inputs,
    generate_mixed_problem,
    generate_response,
    map_through_pickle,
)
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.losses import Response
from tidemill_models.paths.moments import Moments
from tidemill_models.paths.path import PathOptions, Problem
from tidemill_models.paths.resampling import Validation, cross_validate, divide_and_average

PENALTIES = np.array([0.5, 0.1, 0.01])


def run_cross_validation(matrix, response, folds):
    problem = Problem.from_inputs(
        InputMatrix.from_matrix(matrix), response.weights, PathOptions(tolerance=1e-14)
    )
    return cross_validate(problem, response, folds, PENALTIES)


def fit_reference_lasso(matrix, labels, penalty):
    return make_pipeline(StandardScaler(), Lasso(penalty, tol=1e-12)).fit(matrix, labels)


def test_cross_validation_matches_refitting_each_fold():
    matrix, response = generate_mixed_problem(0, "squared")
    labels, folds, errors = response.labels, np.arange(400) % 5, np.zeros((5, 3))
    for fold, index in np.ndindex(errors.shape):
        model = fit_reference_lasso(matrix[folds != fold], labels[folds != fold], PENALTIES[index])
        errors[fold, index] = np.mean((model.predict(matrix[folds == fold]) - labels[folds == fold]) ** 2)
    validation = run_cross_validation(matrix, response._replace(weights=np.ones(400)), folds)
    np.testing.assert_allclose(validation.deviances, errors.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(validation.standard_errors, errors.std(axis=0, ddof=1) / 5**0.5, rtol=1e-4)


def test_minimum_and_one_standard_error_rules():
    validation = Validation(np.array([9, 5.4, 5.1, 5.0, 5.2]), np.array([9, 9, 0, 0.2, 0]), 10.0)
    assert (validation.minimum_index, validation.one_standard_error_index) == (3, 2)


def test_pseudo_rows_give_the_same_path_and_cross_validation():
    matrix, response = generate_mixed_problem(1, "squared", row_count=3000)
    matrix[:, 3] += 1e9
    matrix[:1000, 5] = 0.25
    folds, moments, initial_columns = np.arange(3000) % 4, Moments(4), np.delete(np.arange(11), 5)
    moments.expand_features(np.arange(0), np.zeros(10))
    moments.add_rows(
        sparse.csc_array(matrix[:1000, initial_columns]), *response.take_rows(slice(1000))[1:3], folds[:1000]
    )
    moments.expand_features(initial_columns, np.full(11, 0.25))
    moments.add_rows(
        sparse.csc_array(matrix[1000:]), *response.take_rows(slice(1000, None))[1:3], folds[1000:]
    )
    pseudo_rows = moments.to_pseudo_rows()
    pseudo_response = Response("squared", pseudo_rows.labels, pseudo_rows.weights)
    assert len(pseudo_rows.labels) == 4 * 2 * 12

    full_path, pseudo_path = (
        fit_inputs(InputMatrix.from_matrix(matrix), response),
        fit_inputs(InputMatrix.from_matrix(pseudo_rows.matrix), pseudo_response),
    )
    np.testing.assert_allclose(pseudo_path.penalties, full_path.penalties)
    np.testing.assert_allclose(
        pseudo_path.models.coefficients.toarray(),
        full_path.models.coefficients.toarray(),
        rtol=1e-4,
        atol=1e-5,
    )
    expected = run_cross_validation(matrix, response, folds).deviances
    np.testing.assert_allclose(
        run_cross_validation(pseudo_rows.matrix, pseudo_response, pseudo_rows.folds).deviances,
        expected,
        rtol=1e-5,
    )


def test_averaging_matches_separate_fits_after_pickling():
    matrix, response = generate_mixed_problem(2, "squared")
    labels, parts = response.labels, np.arange(400) % 4
    options, unweighted = PathOptions(lambdas=[0.1]), response._replace(weights=np.ones(400))
    averaged = divide_and_average(
        InputMatrix.from_matrix(matrix), unweighted, parts, options, map_through_pickle
    )
    models = [fit_reference_lasso(matrix[parts == part], labels[parts == part], 0.1) for part in range(4)]
    slopes = np.array([model[1].coef_ / model[0].scale_ for model in models])
    intervals = averaged.compute_intervals(0)
    np.testing.assert_allclose(intervals.estimates[1:], slopes.mean(axis=0), rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(
        intervals.standard_errors[1:], slopes.std(axis=0, ddof=1) / 2, rtol=1e-3, atol=1e-6
    )
    np.testing.assert_array_equal(intervals.selection_frequencies[1:], np.mean(slopes != 0, axis=0))
    predictions = np.array([model.predict(matrix) for model in models])
    held_out_predictions = (predictions.sum(axis=0) - predictions[parts, np.arange(400)]) / 3
    assert averaged.validation.deviances[0] == pytest.approx(
        np.mean((held_out_predictions - labels) ** 2), rel=1e-5
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_intervals_cover_the_true_coefficients_when_there_is_no_shrinkage(loss):
    rng, true_coefficients, covered = np.random.default_rng(3), np.array([0, 0.5, -0.5, 0.2, 0, 0, 0, 0]), []
    for _ in range(50):
        matrix = rng.normal(size=(2500, 7))
        inputs, response = (
            InputMatrix.from_matrix(matrix),
            generate_response(rng, matrix @ true_coefficients[1:], loss),
        )
        options = PathOptions(lambdas=[0], tolerance=1e-9)
        intervals = divide_and_average(inputs, response, np.arange(2500) % 5, options).compute_intervals(0)
        covered.append((intervals.lower <= true_coefficients) & (true_coefficients <= intervals.upper))
    assert 0.92 <= np.mean(covered) <= 0.98


def test_under_a_penalty_intervals_cover_the_shrunken_value():
    rng, covered = np.random.default_rng(4), []
    for _ in range(50):
        matrix = rng.normal(size=(5000, 4))
        response = generate_response(rng, matrix.sum(axis=1), "squared")
        averaged = divide_and_average(
            InputMatrix.from_matrix(matrix), response, np.arange(5000) % 5, PathOptions(lambdas=[0.3])
        )
        intervals = averaged.compute_intervals(0)
        covered.append((intervals.lower[1:] <= 0.7) & (intervals.upper[1:] >= 0.7))
        assert intervals.upper[1:].max() < 1
    assert 0.9 <= np.mean(covered) <= 0.99
