"""Best subsets, against exhaustive search."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from tests.paths.commands import PathRun
from tests.paths.problems import encode_one_hot, generate_correlated_problem
from tidemill.errors import UsageError
from tidemill_models.paths import subsets
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.losses import Response

SUBSETS = "model.kind=linear", "path.terms=subsets"


def fit_least_squares(matrix, labels, weights):
    """Return the weighted mean squared error and the coefficients, intercept first."""
    design = np.column_stack([np.ones(len(labels)), matrix])
    solution = np.linalg.lstsq(design * np.sqrt(weights)[:, None], labels * np.sqrt(weights))[0]
    return np.average((labels - design @ solution) ** 2, weights=weights), solution


def search_exhaustively(matrix, labels, weights, size):
    """Return the error, the coefficients and the columns of the best subset."""
    candidates = map(list, combinations(range(matrix.shape[1]), size))
    fits = ((*fit_least_squares(matrix[:, columns], labels, weights), columns) for columns in candidates)
    return min(fits, key=lambda fit: fit[0])


def fit_subsets(matrix, response, folds=None, max_size=100):
    folds = np.zeros(len(response.labels), np.int64) if folds is None else folds
    return subsets.fit_subsets(InputMatrix.from_matrix(matrix), response, folds, max_size)


@pytest.mark.parametrize("seed", range(8))
def test_subsets_equal_exhaustive_search_on_correlated_inputs(seed):
    matrix, response = generate_correlated_problem(seed, 40, 10)
    path = fit_subsets(matrix, response)[0]
    for size in range(11):
        error, solution, columns = search_exhaustively(matrix, response.labels, response.weights, size)
        features, coefficients = path.models.get_model(size)
        assert features["first"].tolist() == columns
        np.testing.assert_allclose([path.models.intercepts[size], *coefficients], solution, rtol=1e-6)
        assert path.deviances[size] == pytest.approx(error)


def test_small_subsets_of_thirty_inputs_are_exact():
    matrix, response = generate_correlated_problem(0, 60, 30)
    path = fit_subsets(matrix, response)[0]
    assert path.notes == []
    for size in (1, 2, 28, 29):
        expected = search_exhaustively(matrix, response.labels, response.weights, size)[0]
        assert path.deviances[size] == pytest.approx(expected)
    np.testing.assert_allclose(fit_subsets(matrix, response, max_size=6)[0].deviances, path.deviances[:7])


def test_collinear_and_constant_inputs_end_the_path_at_the_rank():
    rng = np.random.default_rng(0)
    levels = encode_one_hot(rng.integers(0, 3, (80, 3)), 3).matrix.toarray()
    matrix = np.column_stack([levels, np.full(80, 0.1)])
    response = Response("squared", levels @ rng.normal(size=9) + rng.normal(size=80), np.ones(80))
    expected = [search_exhaustively(matrix, *response[1:3], size)[0] for size in range(7)]
    np.testing.assert_allclose(fit_subsets(matrix, response)[0].deviances, expected)


def test_no_swap_improves_a_heuristic_subset():
    matrix, response = generate_correlated_problem(1, 80, 35)
    path = fit_subsets(matrix, response, max_size=6)[0]
    assert "heuristic" in path.notes[0]
    selected = set(path.models.get_model(6)[0]["first"].tolist())
    swaps = [selected - {old} | {new} for old in selected for new in range(35)]
    errors = [fit_least_squares(matrix[:, list(swap)], *response[1:3])[0] for swap in swaps]
    assert len(selected) == 6
    assert path.deviances[6] == pytest.approx(min(errors))


def test_each_fold_repeats_the_search():
    (matrix, response), folds = generate_correlated_problem(2, 60, 6), np.arange(60) % 3
    errors = np.zeros((7, 60))
    for size, fold in np.ndindex(7, 3):
        _, solution, columns = search_exhaustively(
            matrix, response.labels, response.weights * (folds != fold), size
        )
        errors[size, folds == fold] = (response.labels - solution[0] - matrix[:, columns] @ solution[1:])[
            folds == fold
        ]
    expected = np.average(errors**2, axis=1, weights=response.weights)
    np.testing.assert_allclose(fit_subsets(matrix, response, folds)[1].deviances, expected)


@pytest.mark.parametrize(("method", "max_cells"), [("exact", 100_000), ("one-pass", 1000)])
def test_the_command_writes_sizes_and_chooses_one_by_cross_validation(tmp_path, method, max_cells):
    inputs, labels = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    run = PathRun(tmp_path / "out", inputs.assign(y=labels), *SUBSETS, f"path.max_cells={max_cells}")
    _, solution, columns = search_exhaustively(inputs.to_numpy(), labels.to_numpy(), np.ones(len(labels)), 5)
    model = run.read_table("path").query("size == 5")
    assert list(model) == ["size", "feature", "coefficient"]
    assert dict(zip(model.feature, model.coefficient, strict=True)) == pytest.approx(
        dict(zip(["(intercept)", *inputs.columns[columns]], solution, strict=True))
    )
    sizes = run.read_table("penalties").set_index("size")
    assert (run.details["method"], run.details["chosen"]["size"]) == (method, sizes.cv_deviance.idxmin())
    explained = 1 - np.mean((run.predict() - labels) ** 2) / labels.var(ddof=0)
    assert explained == pytest.approx(run.details["chosen"]["deviance_explained"])
    assert "11 sizes" in run.stdout


def test_too_many_levels_are_refused_by_column_name(tmp_path):
    frame = pd.DataFrame({"user": [f"u{index}" for index in range(600)], "y": np.arange(600.0)})
    with pytest.raises(UsageError, match=r"at most 500 features.*'user' has 600"):
        PathRun(tmp_path / "out", frame, *SUBSETS)
