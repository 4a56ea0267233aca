"""Best subset selection for squared loss, from the covariances of the label and the inputs.

The exact search is the dropping-column tree of Gatu and Kontoghiorghes (2006), with branch and bound.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tidemill_models.jit import kernel, noinline_kernel
from tidemill_models.paths.features import InputMatrix, PathModels, make_features
from tidemill_models.paths.losses import Response
from tidemill_models.paths.moments import Moments, PseudoRows
from tidemill_models.paths.path import Path
from tidemill_models.paths.resampling import Mapper, Validation
from tidemill_models.types import F64, I64

MAX_EXACT_INPUTS = 30
_MIN_RESIDUAL_VARIANCE = 1e-9
"""An input with less of its variance left unexplained by a subset is collinear with that subset."""
_JITTER = 1e-11
"""Added to the diagonal of the correlations, so that collinear inputs have a Cholesky factor."""


class _SubsetFits(NamedTuple):
    """The least-squares fit of each size from 0. `coefficients` has shape (sizes, inputs)."""

    intercepts: F64
    coefficients: F64

    def compute_deviances(self, rows: PseudoRows, weights: F64) -> F64:
        residuals = rows.labels[:, None] - self.intercepts - rows.matrix @ self.coefficients.T
        return np.asarray(np.average(residuals**2, axis=0, weights=weights))


def fit_subsets(
    inputs: InputMatrix, response: Response, folds: I64, max_size: int, mapper: Mapper = map
) -> tuple[Path, Validation | None]:
    """Fit each size up to `max_size` or the rank, and repeat the search in each fold of `folds`.

    The path's `penalties` are the sizes.
    """
    input_count, moments = inputs.matrix.shape[1], Moments(int(folds.max()) + 1)
    moments.expand_features(np.zeros(0, np.int64), np.zeros(input_count))
    moments.add_rows(inputs.matrix, response.labels, response.weights, folds)
    rows = moments.to_pseudo_rows()
    fits = _fit_sizes(rows, rows.weights, max_size)
    deviances, notes = fits.compute_deviances(rows, rows.weights), []
    if input_count > MAX_EXACT_INPUTS:
        notes.append(
            f"The subsets are heuristic, from forward selection with swaps: there are {input_count} "
            f"features, and the exact search takes at most {MAX_EXACT_INPUTS}."
        )
    features = make_features(np.arange(input_count))
    models = PathModels(features, fits.intercepts, sparse.csr_array(fits.coefficients))
    path = Path(np.arange(len(deviances), dtype=np.float64), models, deviances, float(deviances[0]), notes)
    if len(fold_ids := np.unique(rows.folds)) < 2:
        return path, None
    fold_deviances = np.array(list(mapper(partial(_validate_fold, rows, len(deviances) - 1), fold_ids)))
    fold_weights = np.bincount(rows.folds, rows.weights).astype(np.float64)[fold_ids]
    return path, Validation.from_folds(fold_deviances, fold_weights)


def _validate_fold(rows: PseudoRows, max_size: int, fold: int) -> F64:
    fits = _fit_sizes(rows, rows.weights * (rows.folds != fold), max_size)
    deviances = fits.compute_deviances(rows, rows.weights * (rows.folds == fold))
    # The null deviance comes first. The training rows of a fold may have a lower rank than `max_size`.
    return np.pad(deviances, (1, max_size + 1 - len(deviances)), mode="edge")


def _fit_sizes(rows: PseudoRows, weights: F64, max_size: int) -> _SubsetFits:
    table = np.column_stack([rows.matrix, rows.labels])
    means, covariance = np.average(table, 0, weights), np.cov(table.T, aweights=weights, ddof=0)
    stds = np.sqrt(covariance.diagonal())
    scales = np.where(stds > 1e-12 * np.abs(means), stds, np.inf)
    correlations = covariance / np.outer(scales, scales)
    subsets = search_subsets(correlations, max_size)
    coefficients = np.zeros((len(subsets), len(means) - 1))
    for row, subset in zip(coefficients, subsets, strict=True):
        solution = np.linalg.lstsq(correlations[np.ix_(subset, subset)], correlations[subset, -1])[0]
        row[subset] = solution * stds[-1] / scales[subset]
    return _SubsetFits(means[-1] - coefficients @ means[:-1], coefficients)


def search_subsets(correlations: F64, max_size: int) -> list[I64]:
    """Return the input indices of the best subset of each size. The label is last in `correlations`."""
    input_count, subsets = len(correlations) - 1, [np.zeros(0, np.int64)]
    is_exact = input_count <= MAX_EXACT_INPUTS
    while len(subsets) <= max_size:
        additions = _compute_residual_variances(correlations, subsets[-1])[0]
        if np.isinf(additions.min()):
            break
        subset = np.append(subsets[-1], additions.argmin())
        subsets.append(subset if is_exact else _swap_inputs(correlations, subset))
    if not is_exact:
        return subsets
    # The order of forward selection puts the largest subtrees under the tightest bounds.
    order = np.concatenate([subsets[-1], np.setdiff1d(np.arange(input_count), subsets[-1]), [input_count]])
    jittered = correlations[np.ix_(order, order)] + _JITTER * np.eye(len(order))
    min_eigenvalue = float(np.linalg.eigvalsh(jittered[:-1, :-1])[0])
    members = _branch_and_bound(np.linalg.cholesky(jittered).T.copy(), len(subsets) - 1, min_eigenvalue)
    return [order[members[size, :size]] for size in range(len(subsets))]


def _compute_residual_variances(correlations: F64, subset: I64) -> F64:
    """Return the label's residual variance with each input added, shape (1 + len(subset), inputs).

    Row 0 adds to all of `subset`, and row `1 + i` to all but `subset[i]`. A collinear input gives infinity.
    """
    inverse = np.linalg.inv(correlations[np.ix_(subset, subset)])
    slopes = inverse @ correlations[subset]
    removals = np.vstack([np.zeros(len(correlations)), slopes / np.sqrt(inverse.diagonal())[:, None]])
    variances = correlations.diagonal() - np.sum(correlations[subset] * slopes, axis=0) + removals**2
    covariances = correlations[-1] - correlations[-1, subset] @ slopes + removals * removals[:, -1:]
    gains = np.full_like(variances, -np.inf)
    np.divide(covariances**2, variances, out=gains, where=variances > _MIN_RESIDUAL_VARIANCE)
    gains[0, subset] = -np.inf
    return np.asarray((variances[:, -1:] - gains)[:, :-1])


def _swap_inputs(correlations: F64, subset: I64) -> I64:
    """Replace one input of `subset` at a time, in place, until no replacement improves the fit."""
    variance = np.inf
    while True:
        variances = _compute_residual_variances(correlations, subset)[1:]
        if not variances.min() < variance - 1e-12:
            return subset
        index, replacement = np.unravel_index(variances.argmin(), variances.shape)
        subset[index], variance = replacement, variances.min()


@noinline_kernel
def _bound_size(node: F64, size: int, first_free: int, best: F64, min_eigenvalue: float, work: F64) -> int:
    """Return the largest size at which a subset of `node` may improve on `best`, or `first_free` if none may.

    Dropping columns adds at least `min_eigenvalue` times their squared slopes to the residual variance.
    """
    slopes, sorted_squares = work[0], work[1]
    for row in range(size - 1, first_free - 1, -1):
        remainder = node[row, size]
        for column in range(row + 1, size):
            remainder -= node[row, column] * slopes[column]
        slopes[row], index = remainder / node[row, row], size - 1 - row
        while index > 0 and sorted_squares[index - 1] > slopes[row] ** 2:
            sorted_squares[index] = sorted_squares[index - 1]
            index -= 1
        sorted_squares[index] = slopes[row] ** 2
    variance = node[size, size] ** 2
    for subset_size in range(size - 1, first_free, -1):
        variance += min_eigenvalue * sorted_squares[size - 1 - subset_size]
        if variance < best[subset_size]:
            return subset_size
    return first_free


@kernel
def _branch_and_bound(factor: F64, max_size: int, min_eigenvalue: float) -> I64:
    """Return the best columns of each size `s` in `[s, :s]`. `factor` is upper triangular, label last.

    A node's leading columns are its candidate subsets, and each child drops one column at or after the
    index that the node itself dropped. No subset fits better than the node that contains it.
    """
    input_count = len(factor) - 1
    factors = np.zeros((input_count + 1, input_count + 1, input_count + 1))
    columns = np.zeros((input_count + 1, input_count + 1), np.int64)
    members, best = np.zeros_like(columns), np.zeros(input_count + 1)
    for index in range(input_count + 1):
        columns[0, index], best[index] = index, np.inf if index <= max_size else -np.inf
        for column in range(index, input_count + 1):
            factors[0, index, column] = factor[index, column]
    first_free, next_drop = np.zeros(input_count + 1, np.int64), np.zeros(input_count + 1, np.int64)
    depth, is_new_node, work = 0, True, np.zeros((2, input_count))
    while depth >= 0:
        node, size = factors[depth], input_count - depth
        if is_new_node:
            variance = 0.0
            for leading_count in range(size, first_free[depth], -1):
                variance += node[leading_count, size] ** 2
                if variance < best[leading_count]:
                    best[leading_count] = variance
                    for index in range(leading_count):
                        members[leading_count, index] = columns[depth, index]
            next_drop[depth] = _bound_size(node, size, first_free[depth], best, min_eigenvalue, work) - 1
            is_new_node = False
        drop = next_drop[depth]
        next_drop[depth] -= 1
        if drop < first_free[depth]:
            depth -= 1
        elif node[size, size] ** 2 < best[drop + 1]:
            depth, is_new_node = depth + 1, True
            child, first_free[depth] = factors[depth], drop
            for index in range(size):
                columns[depth, index] = columns[depth - 1, index + (index >= drop)]
            for column in range(drop, size):
                child[drop, column] = node[drop, column + 1]
            for row in range(drop, size):  # Givens rotations restore the triangle.
                radius = np.sqrt(child[row, row] ** 2 + node[row + 1, row + 1] ** 2)
                cosine, sine = child[row, row] / radius, node[row + 1, row + 1] / radius
                for column in range(row, size):
                    upper, lower = child[row, column], node[row + 1, column + 1]
                    child[row, column] = cosine * upper + sine * lower
                    child[row + 1, column] = cosine * lower - sine * upper
    return members
