"""Small seeded problems, and helpers to fit them."""

import pickle

import numpy as np
from scipy import sparse, special

from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.losses import Response
from tidemill_models.paths.path import PathOptions, Problem, fit_path


def generate_mixed_matrix(rng, row_count):
    """Correlated dense columns on different scales, sparse ones, indicators and a constant."""
    dense = (rng.normal(size=(row_count, 4)) + rng.normal(size=(row_count, 1))) * [1, 30, 0.01, 2] + [
        0,
        500,
        0,
        -3,
    ]
    sparse_columns = rng.exponential(size=(row_count, 3)) * (rng.random((row_count, 3)) < 0.3)
    return np.column_stack([dense, sparse_columns, rng.random((row_count, 3)) < 0.2, np.full(row_count, 0.1)])


def generate_response(rng, signal, loss, weighted=False):
    row_count = len(signal)
    labels = (
        signal + rng.normal(size=row_count)
        if loss == "squared"
        else rng.random(row_count) < special.expit(signal)
    )
    return Response(
        loss, labels.astype(float), rng.uniform(0.2, 3, row_count) if weighted else np.ones(row_count)
    )


def generate_mixed_problem(seed, loss, row_count=400):
    rng = np.random.default_rng(seed)
    matrix = generate_mixed_matrix(rng, row_count)
    signal = matrix[:, 0] - (matrix[:, 1] - 500) / 40 + matrix[:, 4] - 1.5 * matrix[:, 7]
    return matrix, generate_response(rng, signal, loss, weighted=True)


def encode_one_hot(codes, level_count):
    """Encode `codes`, shape (samples, factors), with one field per factor."""
    row_count, count = codes.shape
    columns = (codes + level_count * np.arange(count)).ravel()
    matrix = sparse.csr_array((np.ones(codes.size), columns, count * np.arange(row_count + 1)))
    return InputMatrix.from_matrix(matrix, np.repeat(np.arange(count), level_count))


def fit_inputs(inputs, response, **options):
    return fit_path(Problem.from_inputs(inputs, response.weights, PathOptions(**options)), response)


def compute_margins(path, matrix, index):
    return path.models.compute_margins(matrix, index)


def compute_moments(matrix, weights):
    means = np.average(matrix, axis=0, weights=weights)
    return means, np.average((matrix - means) ** 2, axis=0, weights=weights)


def compute_row_gradients(response, margins):
    predictions = margins if response.loss == "squared" else special.expit(margins)
    return response.weights * (response.labels - predictions) / response.weights.sum()


def generate_correlated_problem(seed, row_count, column_count):
    """Weighted squared loss on inputs that share three factors, where forward selection is not optimal."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, column_count))
    matrix = factors + 0.4 * rng.normal(size=(row_count, column_count))
    return matrix, generate_response(rng, matrix @ rng.normal(size=column_count), "squared", weighted=True)


def map_through_pickle(function, items):
    return [pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(item))) for item in items]
