"""The loss functions and their local quadratic approximations (iteratively reweighted least squares)."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tidemill_models.jit import kernel
from tidemill_models.paths.summation import add_reassociated
from tidemill_models.types import F64

Loss: TypeAlias = Literal["squared", "logistic", "hinge"]

HINGE_WIDTH = 0.5
"""The hinge loss is quadratic where a signed margin is under 1 by less than this, and linear below that."""
_MIN_HINGE_CURVATURE = 1e-5
"""Replaces the hinge's zero curvature outside its quadratic range, so that a Newton step is finite."""
_MIN_VARIANCE = 1e-9


def compute_dot(left: F64, right: F64) -> float:
    """Return `left @ right` without BLAS, whose threads would compete with the cross-validation threads."""
    return float(np.einsum("i,i", left, right))


class Response(NamedTuple):
    """Labels and weights, each of shape (rows,). A row of weight 0 is scored but does not affect the fit."""

    loss: Loss
    labels: F64
    weights: F64
    unsampled_weight: float = 0.0
    """In a sample, the expected weight of the dropped rows that contain a given rare feature."""

    def normalise_weights(self, row_mask: Any = True) -> "Response":
        """Zero the weights outside `row_mask` and rescale the rest to sum to 1."""
        weights = self.weights * row_mask
        total = weights.sum()
        return Response(self.loss, self.labels, weights / total, self.unsampled_weight / total)

    def take_rows(self, row_indices: Any) -> "Response":
        return self._replace(labels=self.labels[row_indices], weights=self.weights[row_indices])

    def compute_null_margin(self) -> float:
        """Return the margin of the intercept-only model."""
        mean = compute_dot(self.weights, self.labels) / float(self.weights.sum())
        if self.loss == "squared":
            return mean
        if self.loss == "hinge":
            return float(np.sign(mean - 0.5)) * (1 - HINGE_WIDTH * min(mean, 1 - mean) / max(mean, 1 - mean))
        mean = min(max(mean, _MIN_VARIANCE), 1 - _MIN_VARIANCE)
        return float(np.log(mean / (1 - mean)))

    def compute_deviance(self, margins: F64 | float) -> float:
        """Return the weighted sum of squared errors, or of twice the log or hinge losses, at `margins`."""
        if self.loss == "squared":
            return compute_dot(self.weights, (self.labels - margins) ** 2)
        if self.loss == "hinge":
            violations, slopes = self._compute_hinge_slopes(margins)
            return compute_dot(self.weights, slopes * (2 * violations - HINGE_WIDTH * slopes))
        losses = np.log1p(np.exp(-np.abs(margins))) + np.maximum(margins, 0) - self.labels * margins
        return 2 * compute_dot(self.weights, losses)

    def linearise_loss(self, margins: F64, working_rows: Any, residuals: F64) -> tuple[float, float]:
        """Fill `working_rows` and `residuals` at `margins`; return the total weight and mean residual."""
        if self.loss == "hinge":
            slopes = self._compute_hinge_slopes(margins)[1]
            curvatures = np.where((slopes > 0) & (slopes < 1), 1 / HINGE_WIDTH, _MIN_HINGE_CURVATURE)
            residuals[:] = working_rows["residual"] = (2 * self.labels - 1) * slopes / curvatures
            working_rows["weight"] = weights = self.weights * curvatures
            return float(weights.sum()), compute_dot(weights, residuals) / float(weights.sum())
        is_logistic = self.loss == "logistic"
        if is_logistic:
            np.exp(np.clip(-margins, -700, 700), out=residuals)
        return _fill_working_rows(is_logistic, self.labels, self.weights, margins, working_rows, residuals)

    def _compute_hinge_slopes(self, margins: F64 | float) -> tuple[F64, F64]:
        """Return how far each signed margin is under 1, and the loss's derivative with respect to that."""
        violations = 1 - (2 * self.labels - 1) * margins
        return violations, np.clip(violations / HINGE_WIDTH, 0, 1)


@kernel
def _fill_working_rows(
    is_logistic: bool, labels: F64, weights: F64, margins: F64, working_rows: Any, residuals: F64
) -> tuple[float, float]:
    """If `is_logistic`, `residuals` holds `exp(-margins)` on entry, because NumPy vectorises `exp`."""
    total = moment = 0.0
    for row in range(len(labels)):
        mean = 1 / (1 + residuals[row]) if is_logistic else margins[row]
        variance = max(mean * (1 - mean), _MIN_VARIANCE) if is_logistic else 1.0
        residuals[row] = working_rows[row].residual = (labels[row] - mean) / variance
        working_rows[row].weight = weights[row] * variance
        total = add_reassociated(total, weights[row] * variance)
        moment = add_reassociated(moment, weights[row] * (labels[row] - mean))
    return total, moment / total


@kernel
def compute_margin_steps(working_rows: Any, intercept: float, residuals: F64) -> tuple[float, int]:
    """Overwrite the `residuals` from `linearise_loss` with each margin's change since that call.

    Return an approximate bound on the quadratic approximation's error, and the number of changes above 1.
    """
    error_bound, large_step_count = 0.0, 0
    for row in range(len(residuals)):
        step = residuals[row] - working_rows[row].residual + intercept
        residuals[row] = step
        error_bound = add_reassociated(error_bound, working_rows[row].weight * (step * step) ** 2 / 4)
        large_step_count += abs(step) > 1
    return error_bound, large_step_count
