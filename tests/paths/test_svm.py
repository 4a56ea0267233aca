"""The smoothed-hinge path, against a general optimiser and liblinear."""

import numpy as np
import pytest
from scipy import optimize
from sklearn.metrics import log_loss
from sklearn.svm import SVC

from tests.paths.commands import PathRun
from tests.paths.frames import generate_visits
from tests.paths.problems import compute_moments, fit_inputs, generate_mixed_problem
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.losses import Response


def minimise_objective(standardised, response, penalty, alpha):
    """Return the intercept and slopes from L-BFGS-B, with each slope split into two non-negative parts."""
    signs, weights = 2 * response.labels - 1, response.weights / response.weights.sum()

    def evaluate_objective(parameters):
        slopes = np.subtract(*np.split(parameters[1:], 2))
        margins = signs * (parameters[0] + standardised @ slopes)
        losses = np.select([margins >= 1, margins > 0.5], [0, (1 - margins) ** 2], 0.75 - margins)
        gradients = weights * signs * np.select([margins >= 1, margins > 0.5], [0, 2 * (margins - 1)], -1)
        value = weights @ losses + penalty * (
            alpha * parameters[1:].sum() + (1 - alpha) * slopes @ slopes / 2
        )
        smooth = gradients @ standardised + penalty * (1 - alpha) * slopes
        return value, np.concatenate([[gradients.sum()], penalty * alpha + smooth, penalty * alpha - smooth])

    bounds = [(None, None)] + [(0, None)] * (2 * standardised.shape[1])
    options = {"ftol": 0, "gtol": 1e-11}
    start = np.zeros(len(bounds))
    result = optimize.minimize(evaluate_objective, start, jac=True, bounds=bounds, options=options).x
    return result[0], np.subtract(*np.split(result[1:], 2))


@pytest.mark.parametrize("alpha", [1, 0.5, 0])
def test_the_path_equals_a_general_optimiser(alpha):
    matrix, response = generate_mixed_problem(0, "logistic")
    matrix, response = matrix[:, :-1], response._replace(loss="hinge")
    means, variances = compute_moments(matrix, response.weights)
    standardised = (matrix - means) / np.sqrt(variances)
    path = fit_inputs(InputMatrix.from_matrix(matrix), response, alpha=alpha, count=12)
    assert path.notes == []
    for index, penalty in list(enumerate(path.penalties))[1:]:
        intercept, slopes = minimise_objective(standardised, response, penalty, alpha)
        actual = path.models.compute_margins(InputMatrix.from_matrix(matrix).matrix, index)
        np.testing.assert_allclose(actual, intercept + standardised @ slopes, atol=1e-4)


def test_a_ridge_fit_is_close_to_the_exact_hinge():
    matrix, response = generate_mixed_problem(1, "logistic", 1000)
    matrix = (matrix[:, :-1] - matrix[:, :-1].mean(axis=0)) / matrix[:, :-1].std(axis=0)
    response = Response("hinge", response.labels, np.ones(1000))
    path = fit_inputs(InputMatrix.from_matrix(matrix), response, alpha=0, lambdas=[0.01])
    expected = SVC(kernel="linear", C=0.1).fit(matrix, response.labels).coef_[0]
    assert np.corrcoef(path.models.coefficients.toarray()[0], expected)[0, 1] > 0.995


def test_predictions_are_calibrated_probabilities(tmp_path):
    frame = generate_visits(2000)
    run, logistic = PathRun(tmp_path / "svm", frame, "model.kind=svm"), PathRun(tmp_path / "logistic", frame)
    assert log_loss(frame.y, run.predict()) == pytest.approx(log_loss(frame.y, logistic.predict()), rel=0.01)
    assert run.summary["hinge_loss"] == run.details["chosen"]["cv_deviance"] / 2
    assert "aic" not in run.read_table("penalties")


@pytest.mark.parametrize("terms", ["linear", "groups", "additive", "interactions"])
def test_separable_balanced_labels_are_classified(tmp_path, terms):
    frame = generate_visits(200).assign(y=lambda frame: (frame.x > frame.x.median()).astype(int))
    run = PathRun(tmp_path / "out", frame, "model.kind=svm", f"path.terms={terms}", "path.folds=0")
    assert np.mean((run.predict() > 0.5) == frame.y) > 0.97
    assert not [note for note in run.details["notes"] if "converged" in note]
