"""The terms that the solver selects from: groups of design columns, each a linear combination of features.

With additive terms a numeric column has a linear term and a curve, so it is fitted as zero, linear or curved.
A curve is a linear spline on quantiles. Roughness is measured per knot interval, not along the column's own
axis, so a heavy tail needs no transform.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from tidemill_models.paths.design import Design, compute_offsets, concatenate_offsets
from tidemill_models.paths.features import (
    CURVE,
    InputMatrix,
    PathModels,
    build_spline_basis,
    densify_column,
    find_unique,
    make_features,
    reindex_columns,
)
from tidemill_models.types import F64, I64

_MAX_KNOTS = 12
_ROUGHNESS_PRIOR_ROWS = 3.0
"""The strength of the roughness ridge penalty, as an equivalent number of rows."""
_ROUGHNESS_EXPONENT = 0.15
"""A basis function's scale in its group decreases as its roughness to this power."""
_LINEAR_COMPONENT_SCALE = 0.3
"""The scale of a curve's linear component. It is small so that a linear effect goes to the linear term."""


class Terms(NamedTuple):
    design: Design
    group_offsets: I64
    """Group `g` is the non-empty range of design columns `group_offsets[g]:group_offsets[g + 1]`."""
    ridge_penalties: F64
    """A ridge penalty for each design column, constant along the path."""
    features: Any
    transform: Any
    """CSR shape (design columns, features): design column `i` is `transform[i] @ features + constants[i]`."""
    constants: F64

    @staticmethod
    def from_group(matrix: Any, features: Any, transform: Any, constants: F64) -> "Terms":
        """Make one group from all the columns of a dense or sparse `matrix`."""
        design, width = Design.from_csc(sparse.csc_array(matrix)), matrix.shape[1]
        transform = sparse.csr_array(transform)
        return Terms(design, compute_offsets([width]), np.zeros(width), features, transform, constants)

    @staticmethod
    def concatenate(parts: Sequence["Terms"]) -> "Terms":
        return Terms(
            Design.concatenate([part.design for part in parts]),
            concatenate_offsets([part.group_offsets for part in parts]),
            np.concatenate([part.ridge_penalties for part in parts]),
            np.concatenate([part.features for part in parts]),
            sparse.block_diag([part.transform for part in parts], format="csr"),
            np.concatenate([part.constants for part in parts]),
        )

    @property
    def group_count(self) -> int:
        return len(self.group_offsets) - 1

    def sum_by_group(self, values: F64) -> F64:
        return values if len(values) == self.group_count else np.add.reduceat(values, self.group_offsets[:-1])

    def repeat_by_column(self, group_values: Any) -> Any:
        return np.repeat(group_values, np.diff(self.group_offsets))

    def to_models(self, intercepts: F64, coefficients: Any) -> PathModels:
        """Express `coefficients`, CSR shape (penalties, design columns), in terms of the features."""
        features, indices = find_unique(self.features)
        transform = reindex_columns(self.transform, indices, len(features))
        shifts = coefficients @ (self.constants - self.design.centres)
        return PathModels(features, intercepts + shifts, (coefficients @ transform).sorted_indices())


def build_linear_terms(inputs: InputMatrix, *, grouped: bool) -> Terms:
    """Use the columns of `inputs` unchanged, with one group per field if `grouped`, or else per column."""
    width = len(inputs.field_ids)
    columns = np.argsort(inputs.field_ids, kind="stable") if grouped else np.arange(width)
    sizes = np.unique(inputs.field_ids, return_counts=True)[1] if grouped else np.ones(width, np.int64)
    matrix = inputs.matrix if np.array_equal(columns, np.arange(width)) else inputs.matrix[:, columns]
    design, zeros, identity = Design.from_csc(matrix), np.zeros(width), sparse.eye_array(width, format="csr")
    return Terms(design, compute_offsets(sizes), zeros, make_features(columns), identity, zeros)


def build_additive_terms(inputs: InputMatrix, weights: F64, knots: dict[int, F64]) -> Terms:
    """Make one group per field of `inputs`, and one for the curve of each column in `knots`."""
    curves = (_build_curve(inputs, column, knots[column], weights / weights.sum()) for column in knots)
    return Terms.concatenate([build_linear_terms(inputs, grouped=True), *filter(None, curves)])


def choose_knots(inputs: InputMatrix) -> dict[int, F64]:
    """Map each numeric column of `inputs` that has more than two knots to its knots."""
    columns = np.flatnonzero(inputs.is_numeric).tolist()
    candidates = {column: _compute_quantiles(densify_column(inputs.matrix, column)) for column in columns}
    return {column: knots for column, knots in candidates.items() if len(knots) > 2}


def _compute_quantiles(values: F64) -> F64:
    """Counts are capped, so that a very frequent value, often 0, takes only one knot."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= _MAX_KNOTS:
        return levels
    mass = np.cumsum(np.minimum(counts, max(1, (len(values) - counts.max()) // _MAX_KNOTS)))
    return np.unique(levels[np.searchsorted(mass, np.linspace(0, mass[-1], _MAX_KNOTS))])


def _build_curve(inputs: InputMatrix, column: int, knots: F64, weights: F64) -> Terms | None:
    values = densify_column(inputs.matrix, column)
    if np.ptp(values) == 0:
        return None
    basis = build_spline_basis(values, knots)
    means = weights @ basis
    covariance = (basis.T @ (basis * weights[:, None])).toarray() - np.outer(means, means)
    knot_values = _orthogonalise_basis(knots, covariance)
    knot_values -= means @ knot_values
    features = make_features(column, CURVE, knots)
    terms = Terms.from_group(basis @ knot_values, features, knot_values.T, np.zeros(knot_values.shape[1]))
    terms.ridge_penalties[1:] = _ROUGHNESS_PRIOR_ROWS / len(values)
    return terms


def _orthogonalise_basis(knots: F64, covariance: F64) -> F64:
    """Return uncorrelated functions, shape (knots, knots - 1): the linear one, then by rising roughness."""
    linear = (knots - knots[0]) / (knots[-1] - knots[0])
    linear /= np.sqrt(linear @ covariance @ linear)
    nonlinear = linalg.null_space(np.array([np.ones(len(knots)), covariance @ linear]))
    slopes = np.diff(nonlinear, axis=0)
    curvatures = np.diff(slopes, axis=0)
    roughness = curvatures.T @ curvatures + 0.1 * slopes.T @ slopes
    variances, eigenvectors = linalg.eigh(nonlinear.T @ covariance @ nonlinear, roughness)
    variances, eigenvectors = np.maximum(variances[::-1], 1e-300), eigenvectors[:, ::-1]
    scales = (variances / variances[0]) ** _ROUGHNESS_EXPONENT / np.sqrt(variances)
    return np.column_stack([_LINEAR_COMPONENT_SCALE * linear, nonlinear @ eigenvectors * scales])
