"""Learners that run several members on the same rows: penalty selection, intervals and a frozen pilot."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa

from tidemill_models.jit import kernel
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import (
    Learner,
    LearnerBatch,
    Predictions,
    compute_row_losses,
    pad_classes,
)
from tidemill_models.randomness import draw_uniforms
from tidemill_models.threads import call_in_threads
from tidemill_models.types import F64, U32, State, Task

_Member = TypeVar("_Member")

_MIN_PARALLEL_ROWS = 2048
_MAX_WINDOW_ROWS = 200_000
_WINDOW_FRACTION = 0.25
_WEIGHT_SUM, _SQUARED_WEIGHT_SUM, _SELECTED_INDEX, _ROW_COUNT = range(4)
"""The entries of a `PenaltySelector`'s totals."""
_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])


class Ensemble:
    """Delegates the read-only methods of `Learner` to `active_member`."""

    def __init__(self, members: Sequence[Learner]) -> None:
        self.members = list(members)

    @property
    def active_member(self) -> Learner:
        return self.members[0]

    @property
    def task(self) -> Task:
        return self.active_member.task

    def get_coefficients(self, feature_hashes: U32) -> F64:
        return self.active_member.get_coefficients(feature_hashes)

    def get_precisions(self, feature_hashes: U32) -> F64:
        return self.active_member.get_precisions(feature_hashes)

    def count_nonzero_weights(self) -> int:
        return self.active_member.count_nonzero_weights()

    def get_label_run(self) -> LabelRun | None:
        return self.active_member.get_label_run()

    def get_state(self) -> State:
        return {"members": [member.get_state() for member in self.members]}

    def set_state(self, state: State) -> None:
        for member, member_state in zip(self.members, state["members"], strict=True):
            member.set_state(member_state)


def _run_members(
    members: Sequence[Learner], build_batch: Callable[[int], LearnerBatch], row_count: int
) -> list[Predictions]:
    """Return the result of each of `members` on `build_batch(its index)`. Large batches use several cores."""

    def run_member(index: int) -> Predictions:
        return members[index].predict_and_learn(build_batch(index))

    calls = [partial(run_member, index) for index in range(len(members))]
    return call_in_threads(calls, pa.cpu_count() if row_count >= _MIN_PARALLEL_ROWS else 1)


def find_members(learner: Learner, member_type: type[_Member]) -> Iterator[_Member]:
    """Yield the instances of `member_type` among `learner` and its nested members, in pre-order."""
    if isinstance(learner, member_type):
        yield learner
    for member in getattr(learner, "members", ()):
        yield from find_members(member, member_type)


@kernel
def _get_decay(start_row: int, stop_row: int) -> float:
    """Return the decay over a row range. Early rows decay fastest: a larger penalty converges more slowly."""
    decay = 1.0
    for row in range(start_row, stop_row):
        decay *= 1 - 1 / min(1 + (row + 1.0) * _WINDOW_FRACTION, _MAX_WINDOW_ROWS)
    return decay


@kernel
def _select_candidate(sums: F64, totals: F64) -> None:
    best = 0
    for index in range(len(sums)):
        if sums[index, 0] < sums[best, 0]:
            best = index
    variance = max(sums[best, 1] / totals[_WEIGHT_SUM] - (sums[best, 0] / totals[_WEIGHT_SUM]) ** 2, 0.0)
    for index in range(best, len(sums)):
        if sums[index, 0] <= sums[best, 0] + math.sqrt(variance * totals[_SQUARED_WEIGHT_SUM]):
            totals[_SELECTED_INDEX] = index


@kernel
def _update_selection(losses: F64, weights: F64, sums: F64, totals: F64, selected_indices: F64) -> None:
    """Write the candidate selected before each row. `sums` are each one's weighted losses and squares."""
    for row in range(len(weights)):
        selected_indices[row], weight = totals[_SELECTED_INDEX], weights[row]
        if weight == 0:
            continue
        decay = _get_decay(int(totals[_ROW_COUNT]), int(totals[_ROW_COUNT]) + 1)
        totals[_ROW_COUNT] += 1
        totals[_WEIGHT_SUM] = totals[_WEIGHT_SUM] * decay + weight
        totals[_SQUARED_WEIGHT_SUM] = totals[_SQUARED_WEIGHT_SUM] * decay * decay + weight * weight
        for index in range(len(sums)):
            sums[index, 0] = sums[index, 0] * decay + weight * losses[index, row]
            sums[index, 1] = sums[index, 1] * decay + weight * losses[index, row] ** 2
        _select_candidate(sums, totals)


class PenaltySelector(Ensemble):
    """Selects the last member whose prequential loss is within one standard error of the lowest.

    `members` are in increasing order of penalty.
    """

    def __init__(self, members: Sequence[Learner]) -> None:
        super().__init__(members)
        self._sums, self._totals = np.zeros((len(members), 2)), np.zeros(4)

    @property
    def active_member(self) -> Learner:
        return self.members[int(self._totals[_SELECTED_INDEX])]

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        results = _run_members(self.members, lambda _: batch.with_empty_cache(), len(batch.labels))
        labelled_mask = ~np.isnan(batch.labels)
        labels, selected_indices = np.where(labelled_mask, batch.labels, 0), np.empty(len(labelled_mask))
        losses = np.array([compute_row_losses(self.task, labels, result.predictions) for result in results])
        _update_selection(losses, batch.weights * labelled_mask, self._sums, self._totals, selected_indices)
        selection = selected_indices.astype(np.int64), np.arange(len(selected_indices))
        frozen = [result.frozen_predictions for result in results if result.frozen_predictions is not None]
        return Predictions(
            np.array([result.margins for result in results])[selection],
            np.array(pad_classes([result.predictions for result in results]))[selection],
            np.array([result.acceptances for result in results])[selection],
            frozen_predictions=np.array(pad_classes(frozen))[selection] if frozen else None,
        )

    def get_selection_state(self) -> State:
        """Return the loss statistics and the selected index, without the members' states."""
        return {"sums": self._sums.copy(), "totals": self._totals.copy()}

    def set_selection_state(self, state: State) -> None:
        self._sums, self._totals = state["sums"].copy(), state["totals"].copy()

    def merge_selection_states(self, states: Sequence[State], fractions: F64) -> None:
        """Average by `fractions` the `states` of shards that started from this one, and select again."""
        previous = self._totals
        self._sums = np.tensordot(fractions, [state["sums"] for state in states], 1)
        self._totals = totals = np.tensordot(fractions, [state["totals"] for state in states], 1)
        totals[_SELECTED_INDEX], totals[_ROW_COUNT] = previous[_SELECTED_INDEX], totals[_ROW_COUNT].round()
        # Averaging reduces the variance of the part that the shards added.
        decay = _get_decay(int(previous[_ROW_COUNT]), int(totals[_ROW_COUNT]))
        added_squares = max(totals[_SQUARED_WEIGHT_SUM] - previous[_SQUARED_WEIGHT_SUM] * decay**2, 0)
        totals[_SQUARED_WEIGHT_SUM] -= added_squares * (1 - fractions @ fractions)
        _select_candidate(self._sums, totals)

    def get_state(self) -> State:
        return super().get_state() | self.get_selection_state()

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.set_selection_state(state)


class ConfidenceIntervalEnsemble(Ensemble):
    """Adds a 95% interval around the first member's prediction, from the variance of the other members.

    With `bootstrap`, each replica weights every row by a Poisson count. With `divide`, each trains on a
    disjoint subset of the rows. The interval covers estimation variance, not bias common to the members.
    """

    def __init__(self, members: Sequence[Learner], method: Literal["bootstrap", "divide"], seed: int) -> None:
        from scipy.special import stdtrit

        super().__init__(members)
        self._method, self._seed, self._replica_count = method, seed, len(members) - 1
        self._t_quantile = float(stdtrit(self._replica_count - 1, 0.975))

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        def build_batch(index: int) -> LearnerBatch:
            if not index:
                return batch
            return batch.with_empty_cache()._replace(
                weights=batch.weights * self._draw_counts(batch, index - 1)
            )

        result, *replicas = _run_members(self.members, build_batch, len(batch.labels))
        margins = [replica.margins for replica in replicas]
        # Summed one member at a time, since NumPy's summation order depends on the batch size.
        mean = sum(margins) / self._replica_count
        variance = sum((margin - mean) ** 2 for margin in margins) / (self._replica_count - 1)
        if self._method == "divide":
            variance /= self._replica_count
        # The first member's deviation from the replicas is an error that their variance does not include.
        half_width = self._t_quantile * np.sqrt(variance + (result.margins - mean) ** 2)
        result.extra_columns["lower"] = self._apply_inverse_link(result.margins - half_width)
        result.extra_columns["upper"] = self._apply_inverse_link(result.margins + half_width)
        return result

    def _draw_counts(self, batch: LearnerBatch, replica: int) -> F64:
        if self._method == "divide":
            subsets = np.floor(draw_uniforms(self._seed, batch.positions) * self._replica_count)
            return np.where(subsets == replica, 1.0, 0.0)
        return np.searchsorted(_POISSON_CDF, draw_uniforms(self._seed + replica, batch.positions)).astype(
            float
        )

    def _apply_inverse_link(self, margins: F64) -> F64:
        if self.task == "number":
            return margins
        odds = np.exp(np.clip(margins, -30, 30))
        return odds if self.task == "count" else odds / (1 + odds)


class FrozenPilot(Ensemble):
    """Samples the rows of `model` by a `pilot` that trains only on the first `warm_up` labelled rows."""

    def __init__(self, model: LinearLearner, pilot: LinearLearner, warm_up: int) -> None:
        super().__init__([model, pilot])
        self._model, self._pilot, self._warm_up = model, pilot, warm_up

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        train_mask = ~np.isnan(batch.labels) & (batch.weights > 0)
        row_counts = self._pilot.label_statistics["row_count"][0] + np.cumsum(train_mask)
        labels = np.where(row_counts <= self._warm_up, batch.labels, np.nan)
        pilots = self._pilot.predict_and_learn(batch.with_empty_cache()._replace(labels=labels)).predictions
        return self._model.predict_and_learn(batch, pilots)
