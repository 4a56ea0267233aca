"""Normal intervals for one model of a path: the bag of little bootstraps, and the consensus of parts."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from tidemill_models.paths.features import InputMatrix, InputScales, evaluate_features
from tidemill_models.paths.losses import Response
from tidemill_models.paths.path import Path, PathOptions, Problem, fit_path
from tidemill_models.paths.resampling import AveragedPath, CoefficientIntervals, Mapper
from tidemill_models.types import F64, I64

_NORMAL_QUANTILE = float(special.ndtri(0.975))
_SUBSET_EXPONENT = 0.7
_MIN_ROWS_PER_PARAMETER = 30
_BLOCK_ROWS = 4096


class BootstrapOptions(NamedTuple):
    subset_count: int
    resample_count: int
    """Per subset."""
    seed: int = 0
    subset_size: int | None = None
    """By default that of `choose_subset_size`. The row count gives the ordinary bootstrap."""


def choose_subset_size(inputs: InputMatrix, response: Response, columns: I64) -> int:
    """Return `rows ** 0.7`, or enough for the rarer class and for the rarest of the active `columns`."""
    row_count = class_count = len(response.labels)
    if response.loss != "squared":
        class_count = min(int(np.count_nonzero(response.labels == label)) for label in (0, 1))
    rarest_count = np.diff(inputs.matrix.indptr)[columns].min(initial=row_count)
    fraction = _MIN_ROWS_PER_PARAMETER * max((len(columns) + 1) / class_count, 1 / rarest_count)
    return min(row_count, math.ceil(max(row_count**_SUBSET_EXPONENT, fraction * row_count)))


def run_little_bootstraps(
    inputs: InputMatrix,
    response: Response,
    path: Path,
    index: int,
    options: PathOptions,
    bootstrap: BootstrapOptions,
    mapper: Mapper = map,
) -> CoefficientIntervals:
    """Return intervals for model `index` of a `path` with linear or grouped terms (Kleiner et al. 2014).

    Each subset is refitted at that penalty under multinomial weights that sum to the full row count.
    """
    coefficients = path.models.coefficients[[index]]
    size = bootstrap.subset_size or choose_subset_size(inputs, response, coefficients.indices)
    # The solver's error must be small against a standard error, whose square is of the order of 1 / rows.
    tolerance = options.tolerance or max(1e-4 / len(response.labels), 1e-13)
    options = replace(options, lambdas=[path.penalties[index]], tolerance=tolerance, min_penalty_ratio=0.1)
    function = partial(_bootstrap_subset, inputs, response, options, bootstrap._replace(subset_size=size))
    variances = np.mean(list(mapper(function, range(bootstrap.subset_count))), axis=0)
    return _build_intervals(np.append(path.models.intercepts[index], coefficients.toarray()), variances)


def _bootstrap_subset(
    inputs: InputMatrix, response: Response, options: PathOptions, bootstrap: BootstrapOptions, index: int
) -> F64:
    """Return the variance of each coefficient over the resamples of subset `index`, intercept first."""
    random, row_count = np.random.default_rng([bootstrap.seed, index]), len(response.labels)
    rows = np.sort(random.choice(row_count, bootstrap.subset_size, replace=False))
    subset = response.take_rows(rows)
    subset = subset._replace(weights=subset.weights * (row_count / len(rows)))
    problem, estimates = Problem.from_inputs(inputs.take_rows(rows), subset.weights, options), []
    for _ in range(bootstrap.resample_count):
        counts = random.multinomial(row_count, np.full(len(rows), 1 / len(rows)))
        weights = subset.weights * counts * (len(rows) / row_count)
        models = fit_path(problem, subset._replace(weights=weights)).models
        estimates.append(np.append(models.intercepts, models.coefficients.toarray()))
    return np.asarray(np.var(estimates, axis=0, ddof=1))


def combine_parts(
    inputs: InputMatrix,
    response: Response,
    parts: I64,
    averaged: AveragedPath,
    index: int,
    row_count: float,
    mapper: Mapper = map,
) -> CoefficientIntervals:
    """Weight the parts' estimates at penalty `index` by their precision matrices (Scott et al. 2016).

    The features are those that any part selected. `row_count` is the effective size of all the parts.
    """
    mean = averaged.compute_intervals(index)
    active = np.flatnonzero(mean.estimates[1:])
    matrix = evaluate_features(inputs.matrix, averaged.path.models.features)[:, active]
    centres, scales = InputScales.from_matrix(matrix, response.weights, np.ones(len(active), np.bool_))
    # Maps coefficients of standardised features, whose precisions are well conditioned, to the input's scale.
    transform = np.diag(np.append(1, 1 / np.where(scales > 0, scales, 1)))
    transform[0, 1:] = -centres * transform.diagonal()[1:]
    estimates = [
        np.append(model.intercepts[index], model.coefficients[[index]].toarray()[0, active])
        for model in averaged.part_models
    ]
    response, matrix = response.normalise_weights(), matrix.tocsr()
    part_rows = (np.flatnonzero(parts == part) for part in np.unique(parts[response.weights > 0]))
    items = (
        (matrix[rows], response.take_rows(rows), estimate)
        for rows, estimate in zip(part_rows, estimates, strict=True)
    )
    indices = np.append(0, active + 1)
    precision, shift = np.zeros_like(transform), np.zeros(len(indices))
    for part, estimate in zip(mapper(partial(_compute_precision, transform), items), estimates, strict=True):
        precision += part
        shift += part @ np.linalg.solve(transform, estimate - mean.estimates[indices])
    # All the levels of a category are collinear with the intercept. That direction keeps the plain mean.
    inverse = transform @ np.linalg.pinv(precision, 1e-10, hermitian=True)
    consensus, variances = mean.estimates.copy(), np.zeros(len(mean.estimates))
    consensus[indices] += inverse @ shift
    dispersion = 1.0
    if response.loss == "squared":
        deviance = response.compute_deviance(consensus[0] + matrix @ consensus[active + 1])
        dispersion = deviance * row_count / max(row_count - len(indices), 1)
    variances[indices] = np.sum(inverse * transform, axis=1) * dispersion / row_count
    return _build_intervals(consensus, variances)._replace(selection_frequencies=mean.selection_frequencies)


def _compute_precision(transform: F64, part: tuple[Any, Response, F64]) -> F64:
    """Return the Hessian of half a part's deviance at its estimate, in the coordinates of `transform`."""
    (matrix, response, estimate), precision = part, np.zeros_like(transform)
    weights = response.weights
    if response.loss == "logistic":
        probabilities = special.expit(estimate[0] + matrix @ estimate[1:])
        weights = weights * probabilities * (1 - probabilities)
    for start in range(0, len(weights), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = sparse.hstack([np.ones((len(weights[rows]), 1)), matrix[rows]]) @ transform
        precision += block.T @ (block * weights[rows, None])
    return precision


def _build_intervals(estimates: F64, variances: F64) -> CoefficientIntervals:
    errors = np.sqrt(np.maximum(variances, 0))
    half_widths = _NORMAL_QUANTILE * errors
    return CoefficientIntervals(estimates, errors, estimates - half_widths, estimates + half_widths, None)
