"""Sufficient statistics for squared loss, and a small set of pseudo-rows that reproduces them.

Squared loss depends on the rows only through their total weight, means and centred cross-products. These are
accumulated per fold and converted back to weighted rows, on which paths, cross-validation and
divide-and-average run unchanged and are exact.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tidemill_models.types import F64, I64

MAX_FEATURES = 500
_BLOCK_ROWS = 4096


class PseudoRows(NamedTuple):
    matrix: F64
    labels: F64
    weights: F64
    folds: I64


class Moments:
    """The weight, mean vector and scatter matrix of each fold. Column 0 is the label."""

    def __init__(self, fold_count: int) -> None:
        self._weights = np.zeros(fold_count)
        self._means = np.zeros((fold_count, 1))
        self._scatters = np.zeros((fold_count, 1, 1))

    def expand_features(self, new_indices: I64, fill_values: F64) -> None:
        """Move feature `i` to `new_indices[i]`. A new feature `j` was `fill_values[j]` in earlier rows."""
        indices, size = np.append(0, new_indices + 1), len(fill_values) + 1
        means = np.tile(np.append(0, fill_values), (len(self._weights), 1))
        scatters = np.zeros((len(self._weights), size, size))
        means[:, indices], scatters[:, indices[:, None], indices] = self._means, self._scatters
        self._means, self._scatters = means, scatters

    def add_rows(self, matrix: Any, labels: F64, weights: F64, folds: I64) -> None:
        """Accumulate sparse `matrix`, shape (rows, features). The other arrays have shape (rows,)."""
        matrix = matrix.tocsr()
        for fold in range(len(self._weights)):
            fold_rows = np.flatnonzero((folds == fold) & (weights > 0))
            for start in range(0, len(fold_rows), _BLOCK_ROWS):
                rows = fold_rows[start : start + _BLOCK_ROWS]
                block = sparse.hstack([sparse.csr_array(labels[rows, None]), matrix[rows]], format="csr")
                self._add_block(fold, block, weights[rows])

    def get_moments(self, fold: int) -> tuple[F64, F64]:
        """Return the means and the covariance matrix of the features in `fold`."""
        return self._means[fold, 1:], self._scatters[fold, 1:, 1:] / self._weights[fold]

    def to_pseudo_rows(self) -> PseudoRows:
        """Return, for each fold and principal axis, two rows symmetric about the fold's mean."""
        folds, size, rows = np.flatnonzero(self._weights), self._means.shape[1], []
        for fold in folds:
            covariance = self._scatters[fold] / self._weights[fold]
            stds = np.sqrt(covariance.diagonal())
            # Decompose the correlations, so that a large-scale column does not cost the others precision.
            scales = np.where(stds > 0, stds, 1)
            variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
            offsets = (axes * np.sqrt(np.maximum(variances, 0) * size)).T * stds
            rows += [self._means[fold] + offsets, self._means[fold] - offsets]
        table, weights = np.vstack(rows), np.repeat(self._weights[folds] / (2 * size), 2 * size)
        return PseudoRows(table[:, 1:], table[:, 0].copy(), weights, np.repeat(folds, 2 * size))

    def _add_block(self, fold: int, block: Any, weights: F64) -> None:
        old_weight, added_weight = self._weights[fold], weights.sum()
        mean, scatter = _compute_scatter(block, weights)
        total, delta = old_weight + added_weight, mean - self._means[fold]
        scatter += np.outer(delta * (old_weight * added_weight / total), delta)
        self._scatters[fold] += scatter
        self._means[fold] += delta * (added_weight / total)
        self._weights[fold] = total


def _compute_scatter(block: Any, weights: F64) -> tuple[F64, F64]:
    """Return the weighted column means and centred cross-products of sparse `block`."""
    if np.ptp(weights) == 0 and np.all(block.data == 1):
        # The cross-products of indicators are counts, which single precision holds exactly.
        indicators = block.astype(np.float32).toarray()
        scatter = (indicators.T @ indicators).astype(np.float64)
        mean = scatter.diagonal() / len(weights)
        scatter -= np.outer(scatter.diagonal(), mean)
        scatter *= weights[0]
        return mean, scatter
    centred = block.toarray()
    centred -= (mean := np.average(centred, axis=0, weights=weights))
    centred *= np.sqrt(weights)[:, None]
    return mean, centred.T @ centred
