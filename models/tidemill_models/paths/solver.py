"""A proximal Newton solver for one penalised fit, warm-started from the previous penalty.

It minimises half the mean deviance plus each group's `penalty * (alpha * norm + (1 - alpha) * norm² / 2)`.
The norm is that of the group's coefficients once its columns are scaled to a total variance of 1, which for
a single column is glmnet's standardisation.
"""

import numpy as np

from tidemill_models.paths.descent import COORDINATE, TOTALS, Quadratic, apply_steps, run_sweep, update_scores
from tidemill_models.paths.design import WORKING_ROW, add_columns
from tidemill_models.paths.losses import Response, compute_dot, compute_margin_steps
from tidemill_models.paths.terms import Terms
from tidemill_models.types import F64, I64, Bools

_MAX_SWEEPS = 5000
_MAX_NEWTON_STEPS = 100
_MAX_STEP_HALVINGS = 30
_ANDERSON_DEPTH = 5
_HALF_PENALTY_EFFECT = 4.0
"""`update_penalty_factors` halves the penalty of a group whose effect is this multiple of the penalty."""
_MIN_GRID_ALPHA = 1e-3
"""No finite penalty zeroes a ridge fit, so its path starts at the maximum penalty for this `alpha`."""


class Solver:
    """Starts at the intercept-only model. `response.weights` must sum to 1; `alpha` is the L1 ratio."""

    def __init__(self, terms: Terms, response: Response, alpha: float) -> None:
        self.terms, self.response, self.alpha = terms, response, alpha
        self.intercept = response.compute_null_margin()
        self.margins = np.full(len(response.labels), self.intercept)
        self.null_deviance = response.compute_deviance(self.intercept)
        self.sweep_count = 0
        self.converged = True
        # glmnet also standardises a numeric response, which affects only the ridge penalty.
        self._ridge_scale = (self.null_deviance or 1.0) ** -0.5 if response.loss == "squared" else 1.0
        self._margin_steps = np.empty_like(self.margins)
        rows, empty = np.zeros(len(self.margins), WORKING_ROW), [np.zeros(0)] * 4
        totals, coordinates = np.zeros(1, TOTALS), np.zeros(0, COORDINATE)
        self._state = Quadratic(rows, rows["residual"], totals, terms.group_offsets, coordinates, *empty)
        self._linearise_loss()
        self._add_coordinates(terms)
        self.penalty = self.compute_max_penalty(self._state.scores)
        self._l1 = self._l2 = 0.0
        self._previous_fit: tuple[float, F64, float, F64] | None = None

    def compute_max_penalty(self, scores: F64) -> float:
        """Return the smallest penalty that keeps all groups with gradient norms `scores` at zero."""
        return float(scores.max(initial=0)) / max(self.alpha, _MIN_GRID_ALPHA)

    def add_terms(self, terms: Terms) -> None:
        """Append the groups of `terms`, with zero coefficients."""
        self.terms = Terms.concatenate([self.terms, terms])
        self._add_coordinates(terms)

    def get_solution(self) -> tuple[I64, F64]:
        """Return the active design columns and their unstandardised coefficients."""
        columns = np.flatnonzero(self._state.coefficients)
        return columns, (self._state.coefficients * self._state.coordinates["inverse_scale"])[columns]

    def compute_group_norms(self, coefficients: F64 | None = None) -> F64:
        """Return each group's norm of standardised `coefficients`, by default the current ones."""
        coefficients = self._state.coefficients if coefficients is None else coefficients
        return np.sqrt(self.terms.sum_by_group(coefficients**2))

    def compute_row_gradients(self) -> F64:
        """Return each row's weight times its residual, shape (rows,)."""
        state = self._state
        return np.asarray(state.working_rows["weight"] * (state.residuals - state.totals["intercept"]))

    def update_penalty_factors(self) -> None:
        """Reduce each group's penalty according to its current effect size, as the adaptive lasso does.

        True effects are then barely shrunk, and leave no residual signal for null groups to fit.
        """
        if self._l1 > 0:
            effects = self.compute_group_norms() * self._state.totals["weight"] / self._l1
            self._state.penalty_factors[:] = 1 / (1 + effects / _HALF_PENALTY_EFFECT)

    def solve(self, penalty: float, tolerance: float) -> None:
        """Fit at `penalty` until no step improves the objective by `tolerance` times the null deviance."""
        state = self._state
        self._l1, self._l2 = penalty * self.alpha, penalty * (1 - self.alpha) * self._ridge_scale
        # The sequential strong rule: a score rarely changes faster than the penalty.
        strong_set = state.scores > self.alpha * (2 * penalty - self.penalty)
        working_set = (self.compute_group_norms() > 0) | strong_set
        if penalty != self.penalty:
            self._extrapolate_fit(penalty)
        while True:
            self._run_newton(working_set, tolerance * self.null_deviance)
            update_scores(self.terms.design, state, np.flatnonzero(~working_set))
            kkt_violations = ~working_set & (state.scores > self._l1)
            if not kkt_violations.any():
                return
            working_set |= kkt_violations

    def _add_coordinates(self, terms: Terms) -> None:
        state, variances = self._state, terms.design.compute_variances(self.response.weights)
        if unsampled_weight := self.response.unsampled_weight:
            # A rare feature with no sampled negatives would have too small a variance, and so penalty.
            variances += (variances > 0) * unsampled_weight * terms.design.compute_mean_squares()
        scales = terms.repeat_by_column(np.sqrt(terms.sum_by_group(variances)))
        coordinates = np.zeros(len(variances), COORDINATE)
        np.divide(1, scales, out=coordinates["inverse_scale"], where=variances > 0)
        coordinates["ridge"] = terms.ridge_penalties * coordinates["inverse_scale"] ** 2
        self._state = state._replace(
            group_offsets=self.terms.group_offsets,
            coordinates=np.concatenate([state.coordinates, coordinates]),
            coefficients=np.pad(state.coefficients, (0, len(variances))),
            scores=np.pad(state.scores, (0, terms.group_count)),
            penalty_factors=np.pad(state.penalty_factors, (0, terms.group_count), constant_values=1),
            dampings=np.ones(self.terms.group_count),
        )
        update_scores(self.terms.design, self._state, np.arange(len(state.scores), self.terms.group_count))

    def _extrapolate_fit(self, penalty: float) -> None:
        """Extrapolate the last two fits linearly to `penalty`. A lasso path is nearly piecewise linear."""
        coefficients, previous_fit = self._state.coefficients, self._previous_fit
        self._previous_fit = self.penalty, coefficients.copy(), self.intercept, self.margins.copy()
        last_penalty, self.penalty = self.penalty, penalty
        if previous_fit is None:
            return
        old_penalty, old_coefficients, old_intercept, old_margins = previous_fit
        ratio = float(np.clip((penalty - last_penalty) / (last_penalty - old_penalty), 0, 1))
        old_coefficients = np.pad(old_coefficients, (0, len(coefficients) - len(old_coefficients)))
        estimate = coefficients + ratio * (coefficients - old_coefficients)
        self.intercept += ratio * (self.intercept - old_intercept)
        self.margins += ratio * (self.margins - old_margins)
        crosses_zero = self.terms.repeat_by_column(self.terms.sum_by_group(estimate * coefficients) <= 0)
        columns = np.flatnonzero(crosses_zero & (estimate != 0))
        multipliers = -estimate[columns] * self._state.coordinates["inverse_scale"][columns]
        add_columns(self.terms.design, columns, multipliers, self.margins)
        coefficients[:] = np.where(crosses_zero, 0, estimate)

    def _linearise_loss(self) -> None:
        state = self._state
        state.totals[0] = self.response.linearise_loss(self.margins, state.working_rows, self._margin_steps)

    def _run_newton(self, working_set: Bools, tolerance: float) -> None:
        state, is_exact = self._state, self.response.loss == "squared"
        for _ in range(_MAX_NEWTON_STEPS):
            start = state.coefficients.copy()
            np.maximum(state.dampings * 0.8, 1, out=state.dampings)
            self._linearise_loss()
            self._run_descent(working_set, tolerance)
            shift = float(state.totals[0]["intercept"])
            error_bound, large_steps = compute_margin_steps(state.working_rows, shift, self._margin_steps)
            needs_search = large_steps > 0 and not is_exact
            if self.response.loss == "hinge":
                # Its curvature is discontinuous, so only the length of a step bounds that step's error.
                error_bound = compute_dot(state.working_rows["weight"], self._margin_steps**2)
                needs_search = error_bound > tolerance
            step_size = self._search_step_size(start) if needs_search else 1.0
            if step_size < 1:
                state.coefficients[:] = start + step_size * (state.coefficients - start)
                self._margin_steps *= step_size
            self.margins += self._margin_steps
            self.intercept += step_size * shift
            if is_exact or (error_bound <= tolerance and step_size == 1):
                return
        self.converged = False

    def _search_step_size(self, start: F64) -> float:
        """Backtrack along the Newton step from coefficients `start` until the objective does not increase."""
        step = self._state.coefficients - start
        objective = self.response.compute_deviance(self.margins) / 2 + self._compute_penalty(start)
        for halving_count in range(_MAX_STEP_HALVINGS):
            step_size = 0.5**halving_count
            deviance = self.response.compute_deviance(self.margins + step_size * self._margin_steps)
            if deviance / 2 + self._compute_penalty(start + step_size * step) <= objective * (1 + 1e-13):
                break
        return step_size

    def _run_descent(self, working_set: Bools, tolerance: float) -> None:
        state, groups = self._state, np.flatnonzero(working_set)
        columns, history = np.flatnonzero(self.terms.repeat_by_column(working_set)), []
        for _ in range(_MAX_SWEEPS):
            self.sweep_count += 1
            if run_sweep(self.terms.design, state, groups, self._l1, self._l2, tolerance) <= tolerance:
                return
            history.append(state.coefficients[columns])
            if len(history) > _ANDERSON_DEPTH:
                self._try_anderson_step(columns, np.array(history))
                history = []
        self.converged = False

    def _try_anderson_step(self, columns: I64, history: F64) -> None:
        """Extrapolate `history`, shape (sweeps, columns), unless that increases the objective."""
        differences = np.diff(history, axis=0)
        gram = np.einsum("ik,jk", differences, differences)
        gram += np.eye(len(gram)) * (1e-12 * gram.trace() + 1e-300)
        mixture = np.linalg.solve(gram / gram.trace(), np.ones(len(gram)))
        steps = np.einsum("i,ik", mixture / mixture.sum(), history[1:] - history[-1])
        steps[history[-1] == 0] = 0
        objective = self._compute_quadratic_objective()
        apply_steps(self.terms.design, self._state, columns, steps)
        if self._compute_quadratic_objective() > objective:
            apply_steps(self.terms.design, self._state, columns, -steps)

    def _compute_quadratic_objective(self) -> float:
        state = self._state
        loss = compute_dot(state.working_rows["weight"], (state.residuals - state.totals["intercept"]) ** 2)
        return loss / 2 + self._compute_penalty(state.coefficients)

    def _compute_penalty(self, coefficients: F64) -> float:
        ridge = compute_dot(self._state.coordinates["ridge"] + self._l2, coefficients**2)
        lasso = compute_dot(self._state.penalty_factors, self.compute_group_norms(coefficients))
        return self._l1 * lasso + ridge / 2
