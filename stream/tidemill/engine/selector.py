"""The models of a run, and the choice of the champion, whose predictions are the run's output."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator

import numpy as np

from tidemill.engine.evaluator import PrequentialEvaluator, Scores
from tidemill.engine.events import LabelledEvents, PreprocessedStep
from tidemill.engine.load_shedding import LoadShedder, SheddingOptions
from tidemill.engine.model import (
    ModelContext,
    PrequentialModel,
    StepPredictions,
)
from tidemill.engine.recent import compute_losses
from tidemill.errors import TidemillError
from tidemill.settings.learning import MAIN, ChallengerSettings
from tidemill.steps import JsonObject
from tidemill_models.evaluation.paired import Difference, PairedLossTest
from tidemill_models.types import F64, State

log = logging.getLogger(__name__)

_MAX_PROMOTION_RECORDS = 100
_MAX_FAILURE_LENGTH = 500


class ModelSelector:
    """Runs the main model and any challengers on the same events.

    What a model learns never depends on which one serves. So each processes a whole step by itself, and the
    served predictions are assembled afterwards, switching models at the exact row of a promotion.
    """

    def __init__(
        self, models: dict[str, PrequentialModel], context: ModelContext, shedding: SheddingOptions
    ) -> None:
        challengers = context.settings.challengers
        # The paired test indexes models by position, so the order must not depend on that of the settings.
        self.models = {name: models[name] for name in (MAIN, *sorted(challengers))}
        self.main, self._names, self._has_challengers = models[MAIN], list(self.models), bool(challengers)
        self._settings = {MAIN: ChallengerSettings(model=context.settings.model, promote=True)} | challengers
        task = self.main.learner.task
        self.evaluator = (
            PrequentialEvaluator(task, context.settings, context.directory, "served")
            if challengers
            else self.main.evaluator
        )
        """Evaluates the served predictions."""
        self._paired_test = PairedLossTest(len(models), binary=task == "binary")
        # Compiled learners cost about as much as the main model, so they are never limited.
        self._time_fractions = {
            name: challenger.time_share
            for name, challenger in challengers.items()
            if challenger.model.is_adapter or challenger.model.kind == "path"
        }
        self.load_shedder = LoadShedder(self._time_fractions, shedding)
        self._failures: dict[str, str] = {}
        self._promotions: list[JsonObject] = []

    @property
    def champion_name(self) -> str:
        return self._names[self._paired_test.champion_index]

    @property
    def champion(self) -> PrequentialModel:
        return self.models[self.champion_name]

    @property
    def challenger_names(self) -> list[str]:
        """The main model is among them while another is the champion."""
        return self._names[self.champion_name == MAIN :]

    def predict_and_learn(self, step: PreprocessedStep) -> StepPredictions:
        """Run every model on a `step` that has new or labelled events, and return what is served."""
        if not self._has_challengers:
            return self.main.predict_and_learn(step)
        results, min_gains = {}, np.full(len(self.models), np.inf)
        for name, model in self._get_active_models().items():
            skipped_count, limiter = model.skipped_count, None
            if name in self._time_fractions and name != self.champion_name:
                limiter = functools.partial(self.load_shedder.iterate_slices, name, model.count_ready_rows)
            with self._isolate_failure(name, step):
                results[name] = model.predict_and_learn(step.variants.get(name, step), limiter)
                if self._settings[name].promote and model.skipped_count == skipped_count:
                    min_gains[self._names.index(name)] = self._settings[name].min_gain
        champion_starts = [(self.champion_name, 0)]
        if step.labelled:
            champion_starts += self._compare_losses(step.labelled, results, min_gains)
        return self._assemble_served(step, results, champion_starts)

    def get_summary(self) -> JsonObject:
        """Return the keys that challengers add to the run's summary."""
        if not self._has_challengers:
            return {}
        differences = dict(zip(self._names, self._paired_test.get_differences(), strict=True))
        challengers = {
            name: {
                **self.models[name].evaluator.metrics.get_summary(),
                "kind": self._settings[name].model.class_ or self._settings[name].model.kind,
                "learned": self.models[name].learned_count,
                "skipped": self.models[name].skipped_count,
                **_format_difference(differences[name]),
                "failure": self._failures.get(name),
            }
            for name in self.challenger_names
        }
        return {"champion": self.champion_name, "challengers": challengers, "promotions": [*self._promotions]}

    def check_loaded(self) -> None:
        for model in self._get_active_models().values():
            model.check_loaded()

    def get_state(self) -> State:
        """Return the main model's state, nested beside the others' if there are challengers."""
        if not self._has_challengers:
            return self.main.get_state()
        states = {}
        for name, model in self._get_active_models().items():
            with self._isolate_failure(name):
                states[name] = model.get_state()
        return {
            **self.evaluator.get_metrics_state(),
            **self.evaluator.get_pending_state(),
            "models": states | {name: self.models[name].get_statistics() for name in self._failures},
            "board": self._paired_test.get_state(),
            "failures": dict(self._failures),
            "promotions": list(self._promotions),
        }

    def set_state(self, state: State, sample_state: State) -> None:
        """`state` may have other challengers, after `tidemill set`. A new one starts untrained."""
        states = _get_model_states(state)
        if self._has_challengers:
            self.evaluator.set_metrics_state(state)
            if "models" in state:
                self.evaluator.set_pending_state(state)
            self._failures = {
                name: cause for name, cause in state.get("failures", {}).items() if name in self.models
            }
            self._promotions = list(state.get("promotions", ()))
            if states.keys() == self.models.keys():
                self._paired_test.set_state(state["board"])
            else:
                self._reinstate_champion(state)
        for name in states.keys() & self.models.keys():
            self.models[name].set_statistics(states[name])
        self._load_models(state, sample_state, with_pending=True)
        for name in self.models.keys() - states.keys():
            self.models[name].skip_pending(self.main)
        if self._has_challengers and "models" not in state and self.main.evaluator.pending_scores:
            assert self.evaluator.pending_scores is not None
            for batch in self.main.evaluator.pending_scores.iter_batches():
                self.evaluator.pending_scores.push(batch)

    def warm_start(self, state: State, sample_state: State) -> None:
        """Take another run's weights. A failed challenger restarts, unless it would lack pending scores."""
        if self._has_challengers:
            self.evaluator.set_pending_state(state)
            if self.evaluator.pending_scores:
                self._failures = dict(state["failures"])
            self._paired_test.reset_champion(state["board"]["leader"])
        self._load_models(state, sample_state, with_pending=True)

    def restore_weights(self, state: State, sample_state: State) -> None:
        """Roll every model back, since they share the scalers, and reinstate that snapshot's champion."""
        if self._has_challengers:
            self.evaluator.restore_windows(state)
            self._reinstate_champion(state)
        self._load_models(state, sample_state, with_pending=False)

    def _reinstate_champion(self, state: State) -> None:
        """Make the champion of `state` serve, or the main model if that one has failed or was removed."""
        names = [MAIN, *sorted(_get_model_states(state).keys() - {MAIN})]
        name = names[state["board"]["leader"]] if "board" in state else MAIN
        self._paired_test.reset_champion(self._names.index(name) if name in self._get_active_models() else 0)

    def _load_models(self, state: State, sample_state: State, *, with_pending: bool) -> None:
        states, failures = _get_model_states(state), state.get("failures", ())
        for name, model in self._get_active_models().items():
            if name in states and name not in failures:
                if with_pending:
                    model.set_pending_state(states[name])
                else:
                    model.evaluator.restore_windows(states[name])
                with self._isolate_failure(name):
                    model.restore_weights(states[name], sample_state)

    def _get_active_models(self) -> dict[str, PrequentialModel]:
        return {name: model for name, model in self.models.items() if name not in self._failures}

    @contextlib.contextmanager
    def _isolate_failure(self, name: str, step: PreprocessedStep | None = None) -> Iterator[None]:
        """Disable a challenger that raises. The main model is the fallback, so its errors stop the run."""
        try:
            yield
        except Exception as error:
            if name == MAIN:
                raise
            cause = str(error) if isinstance(error, TidemillError) else f"{type(error).__name__}: {error}"
            self._failures[name] = cause[:_MAX_FAILURE_LENGTH]
            log.warning(
                "The challenger %s has stopped, and the run continues. %s", name, self._failures[name]
            )
            if name == self.champion_name:
                events = step and step.new_events
                self._record_promotion(name, MAIN, int(events.examples.rows[0]) if events else None, None)
                self._paired_test.reset_champion(0)

    def _compare_losses(
        self, labelled: LabelledEvents, results: dict[str, StepPredictions], min_gains: F64
    ) -> list[tuple[str, int]]:
        """Return each new champion's name, with the index of the first new event that it serves."""
        weights, task = labelled.events.examples.weights, self.main.learner.task
        indices = np.flatnonzero(~np.isnan(labelled.labels) & (weights > 0))
        labels, losses = labelled.labels[indices], np.full((len(self.models), len(indices)), np.nan)
        for name, result in results.items():
            losses[self._names.index(name)] = compute_losses(
                task, labels, result.labelled_scores.predictions[indices]
            )
        starts, replaced, insert_indices = [], self.champion_name, labelled.insert_indices
        for last, winner, difference in self._paired_test.update(labels, weights[indices], losses, min_gains):
            index, name = indices[last], self._names[winner]
            row = int(labelled.label_rows[index]) + (insert_indices is None)
            self._record_promotion(replaced, name, row, difference)
            starts.append((name, int(index + 1 if insert_indices is None else insert_indices[index])))
            replaced = name
        return starts

    def _record_promotion(
        self, replaced: str, name: str, row: int | None, difference: Difference | None
    ) -> None:
        record = {"row": row, "champion": name, "replaced": replaced, **_format_difference(difference)}
        self._promotions = [*self._promotions, record][-_MAX_PROMOTION_RECORDS:]
        log.info("%s replaces %s as the champion.", name, replaced)

    def _assemble_served(
        self, step: PreprocessedStep, results: dict[str, StepPredictions], starts: list[tuple[str, int]]
    ) -> StepPredictions:
        ranges = itertools.pairwise([*(start for _, start in starts), None])
        parts = [(results[name], slice(*bounds)) for (name, _), bounds in zip(starts, ranges, strict=True)]
        labelled_scores = scores = Scores.concatenate(
            [part.new_scores.slice_rows(rows) for part, rows in parts]
        )
        self.evaluator.record_scores(scores)
        if (pending_scores := self.evaluator.pending_scores) is not None:
            pending_scores.push(scores.to_arrow())
            released = pending_scores.pop(len(step.labelled.labels) if step.labelled else 0)
            labelled_scores = Scores.concatenate(
                [*map(Scores.from_arrow, released), scores.slice_rows(slice(0))]
            )
        if step.labelled:
            self.evaluator.evaluate(step.labelled, labelled_scores)
        margins = np.concatenate([part.margins[rows] for part, rows in parts])
        return StepPredictions(
            scores,
            margins,
            results[MAIN].extra_columns,
            labelled_scores,
            results[self.champion_name].gate_predictions,
        )


def _get_model_states(state: State) -> dict[str, State]:
    return dict(state.get("models", {MAIN: state}))


def _format_difference(difference: Difference | None) -> dict[str, float | None]:
    return dict(zip(("difference", "difference_standard_error"), difference or (None, None), strict=True))
