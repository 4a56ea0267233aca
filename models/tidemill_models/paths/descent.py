"""Block coordinate descent on a penalised weighted least-squares problem.

Coefficients refer to standardised columns. The unpenalised intercept is not a coordinate: it is always the
weighted mean of the residuals, so columns are centred implicitly and stay sparse.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.paths.design import Design, add_column, compute_column_sums
from tidemill_models.types import F64, I64

COORDINATE = np.dtype(
    [
        ("inverse_scale", np.float64),  # 0 for a constant column, whose coefficient stays 0
        ("ridge", np.float64),
        ("gradient", np.float64),  # this field and the next two are set by `_compute_gradient`
        ("curvature", np.float64),
        ("mean", np.float64),
        ("step", np.float64),
    ],
    align=True,
)

TOTALS = np.dtype([("weight", np.float64), ("intercept", np.float64)], align=True)


class Quadratic(NamedTuple):
    """The objective, half the weighted sum of squared residuals, and the state of the descent on it."""

    working_rows: Any
    residuals: F64
    """A view of `working_rows["residual"]`."""
    totals: Any
    group_offsets: I64
    coordinates: Any
    coefficients: F64
    scores: F64
    """The norm of each group's gradient. A group stays at zero while this is below its L1 penalty."""
    penalty_factors: F64
    """Each group's multiplier of the L1 penalty."""
    dampings: F64
    """Each group's observed curvature as a multiple of its diagonal approximation."""


@noinline_kernel
def _compute_gradient(design: Design, state: Quadratic, group: int) -> None:
    totals, squared_norm = state.totals[0], 0.0
    start, stop = state.group_offsets[group], state.group_offsets[group + 1]
    for column in range(start, stop):
        coordinate = state.coordinates[column]
        products, total, squares = compute_column_sums(design, column, state.working_rows)
        coordinate.mean = mean = total / totals.weight
        coordinate.gradient = (products - totals.intercept * total) * coordinate.inverse_scale
        # The uncentred diagonal is an upper bound on the curvature of a one-hot group.
        coordinate.curvature = (squares - mean * total * (stop - start == 1)) * coordinate.inverse_scale**2
        squared_norm += coordinate.gradient**2
    state.scores[group] = math.sqrt(squared_norm)


@inline_kernel
def _apply_step(design: Design, state: Quadratic, column: int, step: float) -> None:
    if step != 0:
        coordinate = state.coordinates[column]
        state.coefficients[column] += step
        add_column(design, column, -step * coordinate.inverse_scale, state.residuals)
        state.totals[0].intercept -= step * coordinate.inverse_scale * coordinate.mean


@inline_kernel
def _compute_ridge_solution(state: Quadratic, column: int, damping: float, l2: float) -> tuple[float, float]:
    """Return the numerator and denominator of the optimal coefficient of `column` with no L1 penalty."""
    coordinate = state.coordinates[column]
    curvature = damping * coordinate.curvature
    numerator = curvature * state.coefficients[column] + coordinate.gradient
    return numerator, max(curvature + coordinate.ridge + l2, 1e-300)


@noinline_kernel
def _solve_group_norm(state: Quadratic, group: int, l1: float, l2: float) -> float:
    """Return the norm of the optimal coefficients of `group`, by Newton's method from 0."""
    norm = 0.0
    for _ in range(100):
        squares = slope = 0.0
        for column in range(state.group_offsets[group], state.group_offsets[group + 1]):
            numerator, denominator = _compute_ridge_solution(state, column, state.dampings[group], l2)
            square = (numerator / (denominator * norm + l1)) ** 2
            squares += square
            slope += square * denominator / (denominator * norm + l1)
        # The tolerance stops rounding error from activating a duplicate of an active column.
        if squares <= 1 + 1e-12:
            break
        norm += squares * (math.sqrt(squares) - 1) / slope
    return norm


@noinline_kernel
def _step_group(
    design: Design, state: Quadratic, group: int, l1: float, l2: float, tolerance: float
) -> float:
    """Step to the minimum of a diagonal approximation for `group`, and return the squared step norm."""
    start, stop = state.group_offsets[group], state.group_offsets[group + 1]
    while True:
        _compute_gradient(design, state, group)
        damping, model_curvature, true_curvature = state.dampings[group], 0.0, 0.0
        norm = _solve_group_norm(state, group, l1, l2) if l1 > 0 else 1.0
        for column in range(start, stop):
            coordinate = state.coordinates[column]
            numerator, denominator = _compute_ridge_solution(state, column, damping, l2)
            coordinate.step = numerator * norm / (denominator * norm + l1) - state.coefficients[column]
            model_curvature += damping * coordinate.curvature * coordinate.step**2
            true_curvature += coordinate.step * coordinate.gradient
            _apply_step(design, state, column, coordinate.step)
        if stop - start == 1 or not model_curvature > tolerance:
            return model_curvature
        _compute_gradient(design, state, group)
        for column in range(start, stop):
            true_curvature -= state.coordinates[column].step * state.coordinates[column].gradient
        # The step decreases the objective if the true curvature along it is under twice the model's.
        if not true_curvature > 1.5 * model_curvature:
            return model_curvature
        state.dampings[group] *= true_curvature / model_curvature
        for column in range(start, stop):
            _apply_step(design, state, column, -state.coordinates[column].step)


@kernel
def run_sweep(design: Design, state: Quadratic, groups: I64, l1: float, l2: float, tolerance: float) -> float:
    """Update each of `groups` once, and return the largest squared step norm."""
    max_step = 0.0
    for group in groups:
        group_l1 = l1 * state.penalty_factors[group]
        max_step = max(max_step, _step_group(design, state, group, group_l1, l2, tolerance))
    return max_step


@kernel
def update_scores(design: Design, state: Quadratic, groups: I64) -> None:
    """Recompute `state.scores[groups]`."""
    for group in groups:
        _compute_gradient(design, state, group)


@kernel
def apply_steps(design: Design, state: Quadratic, columns: I64, steps: F64) -> None:
    """Add `steps` to the coefficients of `columns`, which must have been swept under the current weights."""
    for index in range(len(columns)):
        _apply_step(design, state, columns[index], steps[index])
