import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge

from tests.paths.problems import (
    compute_margins,
    compute_moments,
    compute_row_gradients,
    encode_one_hot,
    fit_inputs,
    generate_mixed_problem,
    generate_response,
)
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.losses import Response

LOSSES = ["squared", "logistic"]


def fit_reference(matrix, response, penalty, alpha):
    """Return scikit-learn's fit to standardised columns, on the original scale, with the intercept first."""
    means, variances = compute_moments(matrix, response.weights)
    standardised, total = (matrix - means) / np.sqrt(variances), response.weights.sum()
    if response.loss == "logistic":
        model = LogisticRegression(
            C=1 / (penalty * total), l1_ratio=alpha, solver="saga", tol=1e-10, max_iter=20_000, random_state=0
        )
    else:
        l1 = penalty * alpha
        l2 = penalty * (1 - alpha) / np.sqrt(compute_moments(response.labels, response.weights)[1])
        model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12) if alpha else Ridge(l2 * total)
    model.fit(standardised, response.labels, sample_weight=response.weights)
    slopes = model.coef_.ravel() / np.sqrt(variances)
    return np.append(model.intercept_ - slopes @ means, slopes)


def stack_coefficients(path):
    return np.column_stack([path.models.intercepts, path.models.coefficients.toarray()])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("alpha", [1.0, 0.4, 0.0])
def test_weighted_paths_match_scikit_learn(loss, alpha):
    matrix, response = generate_mixed_problem(1, loss)
    path = fit_inputs(InputMatrix.from_matrix(matrix), response, alpha=alpha, lambdas=[0.003, 0.1, 0.02])
    assert path.penalties.tolist() == [0.1, 0.02, 0.003]
    for penalty, actual in zip(path.penalties, stack_coefficients(path), strict=True):
        expected = np.append(fit_reference(matrix[:, :-1], response, penalty, alpha), 0)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
        assert np.array_equal(actual == 0, expected == 0)


def test_no_penalty_gives_maximum_likelihood():
    matrix, response = generate_mixed_problem(2, "logistic")
    design = sm.add_constant(matrix[:, :-1])
    expected = (
        sm.GLM(response.labels, design, sm.families.Binomial(), var_weights=response.weights).fit().params
    )
    actual = stack_coefficients(fit_inputs(InputMatrix.from_matrix(matrix), response, lambdas=[0]))[0, :-1]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_default_path_starts_at_the_smallest_penalty_of_the_null_model(loss):
    matrix, response = generate_mixed_problem(3, loss)
    path = fit_inputs(InputMatrix.from_matrix(matrix), response)
    assert len(path.penalties) == 100
    assert path.penalties[-1] / path.penalties[0] == pytest.approx(1e-4)
    assert path.models.coefficients[[0]].nnz == 0
    assert (
        fit_inputs(
            InputMatrix.from_matrix(matrix), response, lambdas=[path.penalties[0] * 0.999]
        ).models.coefficients.nnz
        == 1
    )
    assert np.all(np.diff(path.deviances) < 1e-9)
    assert response.normalise_weights().compute_deviance(
        compute_margins(path, InputMatrix.from_matrix(matrix).matrix, 60)
    ) == pytest.approx(path.deviances[60])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("seed", range(3))
def test_group_solutions_satisfy_their_kkt_conditions(loss, seed):
    rng = np.random.default_rng(seed)
    factors = encode_one_hot(rng.integers(0, 4, (300, 5)), 4)
    overlapping = rng.normal(size=(300, 6)) + 2 * rng.normal(size=(300, 1))
    matrix = np.column_stack([factors.matrix.toarray(), overlapping])
    fields, alpha = np.append(factors.field_ids, [6, 5, 6, 5, 6, 5]), [1, 1, 0.5][seed]
    response = generate_response(
        rng, matrix[:, 0] - matrix[:, 5] + matrix[:, 20] - matrix[:, 22], loss, weighted=True
    )
    path = fit_inputs(
        InputMatrix.from_matrix(matrix, fields),
        response,
        terms="groups",
        alpha=alpha,
        count=12,
        smallest_ratio=1e-3,
    )
    variances = compute_moments(matrix, response.weights)[1]
    ridge_scale = path.null_deviance**-0.5 if loss == "squared" else 1
    activity_seen = set()
    for penalty, model in zip(path.penalties, stack_coefficients(path), strict=True):
        gradients = compute_row_gradients(response, model[0] + matrix @ model[1:])
        assert abs(gradients.sum()) < 1e-6
        for field in range(7):
            scale = np.sqrt(variances[fields == field].sum())
            group_coefficients, gradient = (
                model[1:][fields == field] * scale,
                gradients @ matrix[:, fields == field] / scale,
            )
            activity_seen.add(group_coefficients.any())
            if group_coefficients.any():
                expected = (
                    penalty
                    * group_coefficients
                    * (alpha / np.linalg.norm(group_coefficients) + (1 - alpha) * ridge_scale)
                )
                np.testing.assert_allclose(gradient, expected, atol=5e-6)
            else:
                assert np.linalg.norm(gradient) <= penalty * alpha + 1e-6
    assert activity_seen == {False, True}


def test_a_weight_counts_as_repeated_rows():
    matrix, response = generate_mixed_problem(4, "logistic")
    counts = np.random.default_rng(4).integers(0, 4, len(matrix))
    rows = np.repeat(np.arange(len(matrix)), counts)
    weighted = fit_inputs(InputMatrix.from_matrix(matrix), response._replace(weights=counts * 1.0), count=10)
    repeated = fit_inputs(
        InputMatrix.from_matrix(matrix[rows]),
        Response("logistic", response.labels[rows], np.ones(len(rows))),
        count=10,
    )
    np.testing.assert_allclose(
        stack_coefficients(weighted), stack_coefficients(repeated), rtol=1e-3, atol=1e-5
    )


def test_an_epoch_time_offset_does_not_change_the_slopes():
    matrix, response = generate_mixed_problem(5, "squared")
    original = fit_inputs(InputMatrix.from_matrix(matrix), response, count=10)
    matrix[:, 1] += 1.7e9
    shifted = fit_inputs(InputMatrix.from_matrix(matrix), response, count=10)
    np.testing.assert_allclose(
        stack_coefficients(shifted)[:, 1:], stack_coefficients(original)[:, 1:], rtol=1e-4, atol=1e-6
    )


def test_separable_labels_end_the_path_with_finite_models():
    matrix = np.random.default_rng(6).normal(size=(100, 3))
    matrix[:, 0] += np.sign(matrix[:, 0])
    path = fit_inputs(
        InputMatrix.from_matrix(matrix), Response("logistic", (matrix[:, 0] > 0) * 1.0, np.ones(100))
    )
    assert "separates" in path.notes[0]
    assert np.isfinite(stack_coefficients(path)).all()


def test_more_features_than_rows_stop_at_max_nonzeros():
    rng = np.random.default_rng(7)
    matrix = rng.normal(size=(60, 500))
    path = fit_inputs(
        InputMatrix.from_matrix(matrix), generate_response(rng, 3 * matrix[:, 9], "squared"), max_nonzeros=10
    )
    assert path.models.get_model(1)[0]["first"].tolist() == [9]
    assert path.models.coefficients[[-2]].nnz < 10 <= path.models.coefficients[[-1]].nnz
    assert "max_nonzeros" in path.notes[0]
