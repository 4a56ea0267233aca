"""Warm-started fits along a decreasing sequence of penalties."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from tidemill_models.paths.design import compute_offsets
from tidemill_models.paths.features import InputMatrix, PathModels
from tidemill_models.paths.interactions import Factors, PairScreen, extract_main_effects
from tidemill_models.paths.losses import Response
from tidemill_models.paths.solver import Solver
from tidemill_models.paths.terms import Terms, build_additive_terms, build_linear_terms, choose_knots
from tidemill_models.types import F64, I64

LOOSE_TOLERANCE = 1e-7
"""glmnet's default. Deviances converge at it, but the last digits of correlated coefficients do not."""
WIDE_FEATURE_COUNT = 100_000
"""A problem with more features than this is treated as high-dimensional."""
_TIGHT_TOLERANCE = 1e-13
_MAX_TIGHT_ENTRIES, _MAX_TIGHT_COLUMNS = 1e8, 1e5
"""Each times the penalty count. Thousands of overlapping indicators need many sweeps to converge tightly."""
_MAX_DEVIANCE_EXPLAINED = 0.999


@dataclass(frozen=True)
class PathOptions:
    """The `path.*` settings of the same names, and two limits of the solver."""

    terms: Literal["linear", "groups", "additive", "interactions"] = "linear"
    alpha: float = 1.0
    lambdas: Sequence[float] | None = None
    count: int = 100
    smallest_ratio: float | None = None
    tolerance: float | None = None
    max_nonzeros: int = 200_000
    max_interactions: int = 20
    max_screening_cost: int = 400_000_000
    """The maximum of pairs times rows. Above it, only pairs with the strongest main effects are screened."""
    min_penalty_ratio: float = 0.7
    """Between two penalties in a smaller ratio than this, intermediate ones are fitted."""


class Problem(NamedTuple):
    """The data shared by all fits to one input matrix, whatever their row weights."""

    terms: Terms
    field_ids: I64
    factors: Factors | None
    options: PathOptions

    @staticmethod
    def from_inputs(
        inputs: InputMatrix, weights: F64, options: PathOptions, knots: dict[int, F64] | None = None
    ) -> "Problem":
        """Build the terms that `options.terms` names. `knots` defaults to the quantiles of `inputs`."""
        if options.terms == "additive":
            terms = build_additive_terms(inputs, weights, choose_knots(inputs) if knots is None else knots)
        else:
            terms = build_linear_terms(inputs, grouped=options.terms != "linear")
        factors = Factors.from_inputs(inputs, weights) if options.terms == "interactions" else None
        return Problem(terms, inputs.field_ids, factors, options)


class PathSolver:
    """Drives a `Solver` along the penalties and screens interactions. `response.weights` must sum to 1."""

    def __init__(self, problem: Problem, response: Response) -> None:
        self._terms, self._options = problem.terms, problem.options
        self.solver = solver = Solver(problem.terms, response, problem.options.alpha)
        self.screen = None
        if problem.factors is not None:
            gradients, max_cost = solver.compute_row_gradients(), problem.options.max_screening_cost
            self.screen = PairScreen(problem.factors, response.weights, gradients, max_cost)
            pair_penalty = solver.compute_max_penalty(self.screen.compute_scores(gradients))
            solver.penalty = max(solver.penalty, pair_penalty)

    def choose_penalties(self) -> F64:
        """Return `options.lambdas` descending, or a log-spaced grid down from the null model's penalty."""
        if self._options.lambdas is not None:
            return np.unique(np.array(self._options.lambdas, np.float64))[::-1]
        if self.solver.penalty == 0:
            return np.zeros(1)
        ratio = self._options.smallest_ratio or self._choose_smallest_ratio(len(self.solver.margins))
        return self.solver.penalty * np.geomspace(1, ratio, self._options.count)

    def choose_tolerance(self, penalty_count: int) -> float:
        """Return `options.tolerance`, or by default the tight tolerance if the problem is small."""
        design = self._terms.design
        has_few_entries = (len(design.rows) + len(design.values)) * penalty_count <= _MAX_TIGHT_ENTRIES
        is_small = has_few_entries and len(design.centres) * penalty_count <= _MAX_TIGHT_COLUMNS
        return self._options.tolerance or (_TIGHT_TOLERANCE if is_small else LOOSE_TOLERANCE)

    def iterate_fits(self, penalties: F64, tolerance: float) -> Iterator[Solver]:
        """Yield the solver after it has converged at each of the descending `penalties`."""
        floor, ratio = self.solver.penalty * 1e-4, self._options.min_penalty_ratio
        for penalty in penalties.tolist():
            # Intermediate penalties keep the working set small, which is faster than one large decrease.
            while self.solver.penalty * ratio > max(penalty, floor):
                self._fit_penalty(self.solver.penalty * ratio, max(tolerance, LOOSE_TOLERANCE))
            self._fit_penalty(penalty, tolerance)
            yield self.solver

    def get_stop_reason(self, deviance: float) -> str | None:
        """Return why the path should end at the current fit, whose deviance is `deviance`, or None."""
        solver, options = self.solver, self._options
        is_saturated = deviance < (1 - _MAX_DEVIANCE_EXPLAINED) * solver.null_deviance
        if solver.response.loss != "squared" and is_saturated:
            return "the model already separates the labels"
        if options.alpha > 0 and len(solver.get_solution()[0]) >= options.max_nonzeros:
            return "the model has reached path.max_nonzeros"
        pair_norms = solver.compute_group_norms()[self._terms.group_count :]
        if np.count_nonzero(pair_norms) >= options.max_interactions:
            return "the model has reached path.max_interactions"
        return None

    def _choose_smallest_ratio(self, row_count: int) -> float:
        if min(row_count, WIDE_FEATURE_COUNT) < len(self._terms.ridge_penalties) or self.screen is not None:
            return 1e-2
        if self._options.terms == "additive" and self.solver.response.loss == "logistic":
            # Far below the noise level, curves only separate the labels, and those fits are the slowest.
            return float(0.25 / np.sqrt(row_count))
        return 1e-4

    def _fit_penalty(self, penalty: float, tolerance: float) -> None:
        solver = self.solver
        if self._options.terms == "additive":
            solver.update_penalty_factors()
        solver.solve(penalty, tolerance)
        while self.screen is not None:
            scores, l1 = self.screen.compute_scores(solver.compute_row_gradients()), penalty * solver.alpha
            # Also admitting pairs just below the threshold usually saves a second scoring pass.
            if terms := self.screen.admit_pairs(scores, 0.9 * l1):
                solver.add_terms(terms)
                solver.solve(penalty, tolerance)
            if not np.any(scores > l1):
                return


class Path(NamedTuple):
    """The models at each penalty. `deviances` and `null_deviance` are means over the training rows."""

    penalties: F64
    models: PathModels
    deviances: F64
    null_deviance: float
    notes: list[str]
    sweep_count: int = 0
    """The number of coordinate descent passes over the working sets."""


def fit_path(problem: Problem, response: Response, on_fit: Callable[[int, int], None] | None = None) -> Path:
    """Fit `problem` to `response`. The default penalty grid ends early at saturation or at a size limit.

    `on_fit` receives the number of penalties fitted so far, and their total.
    """
    path_solver = PathSolver(problem, response.normalise_weights())
    penalties = path_solver.choose_penalties()
    intercepts, solutions, deviances, notes = [], [], [], []
    for solver in path_solver.iterate_fits(penalties, path_solver.choose_tolerance(len(penalties))):
        intercepts.append(solver.intercept)
        solutions.append(solver.get_solution())
        deviances.append(solver.response.compute_deviance(solver.margins))
        if on_fit:
            on_fit(len(deviances), len(penalties))
        can_stop = problem.options.lambdas is None and len(deviances) < len(penalties)
        if can_stop and (reason := path_solver.get_stop_reason(deviances[-1])):
            notes.append(f"The path ends after {len(deviances)} of {len(penalties)} penalties: {reason}.")
            break
    solver, terms = path_solver.solver, path_solver.solver.terms
    models = terms.to_models(np.array(intercepts), _stack_sparse_rows(solutions, len(terms.ridge_penalties)))
    if path_solver.screen is not None:
        models = extract_main_effects(models, problem.field_ids)
        if count := path_solver.screen.skipped_count:
            notes.append(f"{count:,} pairs were not tried: too many combinations, or too many pairs.")
    if not solver.converged:
        notes.append("Some fits stopped before they converged. The inputs may separate the labels perfectly.")
    penalties = penalties[: len(deviances)]
    return Path(penalties, models, np.array(deviances), solver.null_deviance, notes, solver.sweep_count)


def _stack_sparse_rows(rows: Sequence[tuple[I64, F64]], column_count: int) -> Any:
    """Build a CSR matrix from the (column indices, values) of each of `rows`."""
    columns, values = zip(*rows, strict=True)
    offsets = compute_offsets(list(map(len, values))).astype(np.int32)
    entries = np.concatenate(values), np.concatenate(columns, dtype=np.int32), offsets
    return sparse.csr_array(entries, (len(rows), column_count))
