"""Sparse principal components of a covariance matrix, with whole columns selected together.

Each component alternates a regression of the features on its score with a group soft threshold (Bernard,
Guinot and Saporta 2012). Its score is then regressed out, so no variance is counted twice.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import eigsh

from tidemill_models.types import F64, I64, Bools

_MAX_ITERATIONS = 1000
_TOLERANCE = 1e-9
_MAX_DENSE_FEATURES = 100
"""Above this, Lanczos iteration finds the leading eigenvector."""


class Components(NamedTuple):
    """`loadings` and `coordinates` have shape (components, features)."""

    loadings: F64
    """Each row has unit norm, and its entry of largest magnitude is positive."""
    coordinates: F64
    """The correlation of a number with the score, or the mean standardised score of a level's rows."""
    variances: F64
    """The variance of each score that the earlier scores do not explain."""


class ScaledCovariance(NamedTuple):
    """The covariances of scaled features. `group_ids` has each feature's group, numbered from 0."""

    matrix: F64
    group_ids: I64
    units: F64
    """Per feature, the covariance with a standardised score that is a correlation of 1."""
    coordinate_units: F64

    @staticmethod
    def from_moments(
        means: F64, covariance: F64, is_level: Bools, group_ids: I64, *, standardise: bool
    ) -> "ScaledCovariance":
        """Scale a level by the root of its frequency, as MCA does. Every feature must have variance."""
        stds = np.sqrt(covariance.diagonal())
        scales = np.where(is_level, np.sqrt(np.abs(means)), stds if standardise else 1)
        units, group_ids = np.where(is_level, 1, stds / scales), np.unique(group_ids, return_inverse=True)[1]
        matrix = covariance / np.outer(scales, scales)
        return ScaledCovariance(matrix, group_ids, units, np.where(is_level, scales, units))


def fit_components(covariance: ScaledCovariance, count: int, penalty: float) -> Components:
    """Return up to `count` components. A group whose correlation with a score is under `penalty` is zero."""
    residual = covariance.matrix.copy()
    rows: list[tuple[F64, F64, float]] = []
    while len(rows) < count and residual.trace() > 1e-12 * covariance.matrix.trace():
        loadings = _compute_leading_eigenvector(residual, tolerance=penalty / 100)
        for _ in range(_MAX_ITERATIONS):
            previous = loadings
            loadings = _threshold_groups(covariance, _regress_on_score(residual, loadings), penalty)
            if np.abs(loadings - previous).max() < _TOLERANCE:
                break
        loadings = loadings * np.sign(loadings[np.abs(loadings).argmax()]) + 0.0
        coordinates = _regress_on_score(covariance.matrix, loadings) / covariance.coordinate_units
        rows.append((loadings, coordinates, loadings @ residual @ loadings))
        slopes = _regress_on_score(residual, loadings)
        residual -= np.outer(slopes, slopes)
    return Components(*map(np.array, zip(*rows, strict=True)))


def _compute_leading_eigenvector(matrix: F64, tolerance: float) -> F64:
    """A `tolerance` of 0 is machine precision, which the start of a penalised fit does not need."""
    if len(matrix) <= _MAX_DENSE_FEATURES:
        return np.asarray(np.linalg.eigh(matrix)[1][:, -1])
    start = np.random.default_rng(0).normal(size=len(matrix))
    return np.asarray(eigsh(matrix, 1, which="LA", v0=start, tol=tolerance)[1][:, 0])


def _regress_on_score(matrix: F64, loadings: F64) -> F64:
    """Return each feature's covariance with the standardised score that has `loadings`."""
    active = np.flatnonzero(loadings)
    products = loadings @ matrix if 2 * len(active) > len(matrix) else loadings[active] @ matrix[active]
    return np.asarray(products / np.sqrt(products @ loadings))


def _threshold_groups(covariance: ScaledCovariance, slopes: F64, penalty: float) -> F64:
    """Return unit loadings. If `penalty` would zero every group, the most correlated one is kept."""
    correlations = np.sqrt(np.bincount(covariance.group_ids, (slopes / covariance.units) ** 2))
    factors = np.maximum(1 - penalty / np.maximum(correlations, 1e-300), 0)
    if not factors.any():
        factors[correlations.argmax()] = 1
    loadings = slopes * factors[covariance.group_ids]
    return np.asarray(loadings / np.linalg.norm(loadings))
