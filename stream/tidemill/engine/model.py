"""One model in a run: it predicts each event, learns it, and is evaluated on those predictions."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tidemill.engine.blend import BlendStage
from tidemill.engine.evaluator import PrequentialEvaluator, Scores
from tidemill.engine.events import PreprocessedStep, ReleasedRows
from tidemill.engine.interleaving import Interleaving, interleave_inline, interleave_released
from tidemill.engine.predictor import HashedPredictor
from tidemill.engine.preprocessor import Preprocessor
from tidemill.protocols import Predictor
from tidemill.settings import Settings
from tidemill.store.spill import SpillQueue
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.learners.protocol import (
    Learner,
    LearnerBatch,
    Predictions,
    create_cache,
    pad_classes,
)
from tidemill_models.threads import call_in_threads
from tidemill_models.types import F64, I64, State

_MIN_PARALLEL_ROWS = 4096
_COLD_START_BOUNDS = 0.15, 0.85

RowLimiter: TypeAlias = Callable[[int], Iterable[slice]]
"""Maps a step's row count to the consecutive slices to process, starting at row 0."""


class ModelContext(NamedTuple):
    """What every model of a run shares."""

    settings: Settings
    preprocessor: Preprocessor
    directory: Path | None
    trust_pickle: bool
    uses_huge_pages: bool = True

    def for_challenger(self, name: str) -> "ModelContext":
        """Return this context with the features of the challenger `name`, if it has its own."""
        if (features := self.preprocessor.variants.get(name)) is None:
            return self
        preprocessor = copy.copy(self.preprocessor)
        preprocessor.columns, preprocessor.encoder = features.columns, features.encoder
        return self._replace(settings=features.settings, preprocessor=preprocessor)


class StepPredictions(NamedTuple):
    new_scores: Scores
    margins: F64
    extra_columns: dict[str, np.ndarray]
    labelled_scores: Scores
    """The scores that the step's labelled events received on arrival."""
    gate_predictions: F64
    """For the labelled events, the predictions that represent the model to the promotion gate, or NaN."""


class PrequentialModel:
    """Runs `learner` on preprocessed steps, and counts and evaluates what it does."""

    def __init__(
        self, learner: Learner, context: ModelContext, queue_name: str, stages: Sequence[BlendStage] = ()
    ) -> None:
        self.stages = stages
        """Each in turn blends a further model into the predictions."""
        self.learner, self._preprocessor = learner, context.preprocessor
        self.evaluator = PrequentialEvaluator(learner.task, context.settings, context.directory, queue_name)
        self.version = 0
        """The rows that these weights have learned."""
        self.learned_count = 0
        """The rows learned in this run."""
        self.eligible_count = 0
        """The rows that it would have learned with no sampler."""
        self.skipped_count = 0
        """The rows that load shedding kept from it."""
        self._class_counts: I64 = np.zeros(2, np.int64)
        """With late binary labels, the negatives and positives learned."""

    @property
    def served_version(self) -> int:
        """`version`, or the rows that a stage has learned before their windows closed if that is more."""
        return max([self.version, *(stage.version for stage in self.stages)])

    def predict_and_learn(self, step: PreprocessedStep, limiter: RowLimiter | None = None) -> StepPredictions:
        """Process a `step` that has new or labelled events. Rows that `limiter` omits are predicted NaN."""
        labelled, pending_scores = step.labelled, self.evaluator.pending_scores
        if pending_scores is not None:
            result = self._interleave_labels(step, limiter, pending_scores)
        else:
            assert labelled is not None
            rows = interleave_inline(labelled)
            output, versions = self._run_learners(rows, step, limiter)
            # A learner with no frozen predictions is represented by its prequential ones.
            frozen = output.frozen_predictions
            gate_predictions = (output.predictions if frozen is None else frozen).copy()
            scores = self._blend_scores(step, rows, output, versions)
            result = StepPredictions(scores, output.margins, output.extra_columns, scores, gate_predictions)
        self.evaluator.record_scores(result.new_scores)
        if labelled:
            self.evaluator.evaluate(labelled, result.labelled_scores)
        return result

    def get_served_predictor(self) -> Predictor:
        """Return the result of `get_predictor`, blended with the stages."""
        predictor = self.get_predictor()
        for stage in self.stages:
            predictor = stage.wrap_predictor(predictor)
        return predictor

    def get_label_run(self) -> LabelRun | None:
        runs = self.learner.get_label_run(), *(stage.get_label_run() for stage in self.stages)
        return next(filter(None, runs), None)

    def get_predictor(self) -> Predictor:
        shared = self._preprocessor
        return HashedPredictor(shared.columns, shared.encoder, self.learner, shared.label_encoder.classes)

    def count_ready_rows(self, row_count: int) -> int:
        """Return how many of `row_count` rows it can process without blocking."""
        return row_count

    def check_loaded(self) -> None:
        """Raise if part of the state is a pickle that the user has not allowed to load."""

    def get_statistics(self) -> State:
        """Return the counts and metrics, which are kept after a challenger fails."""
        counts = {
            "learned": self.learned_count,
            "offered": self.eligible_count,
            "skipped": self.skipped_count,
        }
        return self.evaluator.get_metrics_state() | counts

    def set_statistics(self, state: State) -> None:
        self.evaluator.set_metrics_state(state)
        self.learned_count, self.eligible_count = state["learned"], state["offered"]
        self.skipped_count = state["skipped"]

    def get_state(self) -> State:
        weights = {
            "learner": self.learner.get_state(),
            "version": self.version,
            "class_counts": self._class_counts.copy(),
            "stages": {stage.name: stage.get_state() for stage in self.stages},
            "pending_stages": {stage.name: stage.get_pending_state() for stage in self.stages},
        }
        return weights | self.get_statistics() | self.evaluator.get_pending_state()

    def set_pending_state(self, state: State) -> None:
        """Load what was saved for the pending events. Without a label join there are none."""
        self.evaluator.set_pending_state(state)
        for stage in self.stages if self.evaluator.pending_scores is not None else ():
            stage.set_pending_state(state["pending_stages"][stage.name])

    def skip_pending(self, main: "PrequentialModel") -> None:
        """Start beside `main`, with no scores for the events that are pending. It will still learn them."""
        if (queue := self.evaluator.pending_scores) is None or main.evaluator.pending_scores is None:
            return
        for batch in main.evaluator.pending_scores.iter_batches():
            missing = np.full_like(Scores.from_arrow(batch).predictions, np.nan)
            queue.push(
                Scores(missing, np.zeros(len(batch), np.int64), create_cache(len(batch)), missing).to_arrow()
            )
        for stage in self.stages:
            stage.skip_pending(len(queue), main.stages)

    def restore_weights(self, state: State, sample_state: State) -> None:
        """Load the learner of `state`. `sample_state` is the bounded sample of the same snapshot."""
        self.learner.set_state(state["learner"])
        self.version = state["version"]
        for stage in self.stages:
            stage.set_state(state["stages"][stage.name])
        # Format 1 has no counts, and its models are taken to have seen both classes.
        self._class_counts = state.get("class_counts", np.full(2, self.version))

    def _process_slice(self, batch: LearnerBatch, rows: slice, step: PreprocessedStep) -> Predictions:
        features, labels, weights, positions, cache_indices, caches, *_ = batch
        return self.learner.predict_and_learn(
            LearnerBatch(
                features.take(rows), labels[rows], weights[rows], positions[rows], cache_indices[rows], caches
            )
        )

    def _run_learners(
        self, rows: Interleaving, step: PreprocessedStep, limiter: RowLimiter | None
    ) -> tuple[Predictions, I64]:
        """Run the stages' independent calls and `_process_batch`, whose result it returns."""
        calls: list[Callable[[], Any]] = [partial(self._process_batch, rows, step, limiter)]
        calls += [call for stage in self.stages for call in stage.start_step(step, rows)]
        # A `limiter` charges elapsed time, which other threads would lengthen.
        is_parallel = len(rows.batch.labels) >= _MIN_PARALLEL_ROWS and limiter is None
        # With a thread for each core, an odd number of equal calls would leave one core idle at the end.
        output, versions = call_in_threads(calls, 2 * pa.cpu_count() - 1 if is_parallel else 1)[0]
        return output, versions

    def _process_batch(
        self, rows: Interleaving, step: PreprocessedStep, limiter: RowLimiter | None
    ) -> tuple[Predictions, I64]:
        """Return the learner's output for all `rows`, and its version at each new event."""
        batch, row_count = rows.batch, len(rows.batch.labels)
        if limiter is None:
            result = self._process_slice(batch, slice(0, row_count), step)
        else:
            parts = [self._process_slice(batch, part, step) for part in limiter(row_count)]
            skipped = row_count - sum(len(part.margins) for part in parts)
            missing = np.full((skipped, 1) if self.learner.task == "classes" else skipped, np.nan)
            parts.append(Predictions(np.full(skipped, np.nan), missing, np.zeros(skipped)))
            result = concatenate_results(parts)
            self.skipped_count += skipped
        learned_mask = result.acceptances > 0
        versions = (self.version + np.cumsum(learned_mask) - learned_mask)[rows.new_rows]
        self.version += (learned_count := int(np.count_nonzero(learned_mask)))
        self.learned_count += learned_count
        self.eligible_count += int(np.count_nonzero(~np.isnan(batch.labels) & (batch.weights > 0)))
        return result, versions

    def _blend_scores(
        self, step: PreprocessedStep, rows: Interleaving, output: Predictions, versions: I64
    ) -> Scores:
        """Apply the stages to `output`, and return the new events' scores. Extra columns cover only those."""
        output.extra_columns = {name: values[rows.new_rows] for name, values in output.extra_columns.items()}
        for stage in self.stages:
            stage.process_step(step, rows, output, versions)
        predictions, frozen, cache = (
            output.predictions[rows.new_rows],
            output.frozen_predictions,
            rows.batch.prediction_cache,
        )
        frozen = np.full_like(predictions, np.nan) if frozen is None else frozen[rows.new_rows]
        return Scores(predictions, versions, cache[len(cache) - len(versions) :], frozen)

    def _interleave_labels(
        self, step: PreprocessedStep, limiter: RowLimiter | None, pending_scores: SpillQueue
    ) -> StepPredictions:
        """Learn each released event just before the new event that closed its window."""
        released = step.labelled and ReleasedRows.from_labelled(step.labelled)
        pending_count, released_count = len(pending_scores), len(released.labels) if released else 0
        dequeued = [Scores.from_arrow(batch) for batch in pending_scores.pop(released_count)]
        caches = np.concatenate([create_cache(0), *(part.caches for part in dequeued)])
        rows = interleave_released(step.new_events, released, caches)
        output, versions = self._run_learners(rows, step, limiter)
        if self.learner.task == "binary":
            new_indices = np.arange(len(versions))
            released_before = np.searchsorted(
                released.insert_indices if released else (), new_indices, "right"
            )
            self._guard_cold_start(rows, pending_count + new_indices - released_before, output.predictions)
        # The gate needs predictions from when each label is learned: those from its arrival are a window old.
        gate_predictions = np.full((released_count, *output.predictions.shape[1:]), np.nan)
        if output.frozen_predictions is not None:
            gate_predictions[rows.train_indices] = output.frozen_predictions[rows.train_rows]
        scores, immediate_count = (
            self._blend_scores(step, rows, output, versions),
            released_count - len(caches),
        )
        pending_scores.push(scores.slice_rows(slice(immediate_count, None)).to_arrow())
        labelled_scores = Scores.concatenate([*dequeued, scores.slice_rows(slice(immediate_count))])
        margins = output.margins[rows.new_rows]
        return StepPredictions(scores, margins, output.extra_columns, labelled_scores, gate_predictions)

    def _guard_cold_start(self, rows: Interleaving, pending_counts: I64, predictions: F64) -> None:
        """Clip `predictions` while only one class has been learned and more labels are pending than learned.

        No feedback could correct a confident error before that many more events were served.
        """
        labels, new_rows = rows.batch.labels, rows.new_rows
        if not self._class_counts.all():
            counts = self._class_counts + np.cumsum(labels[:, None] == (0, 1), axis=0)
            mask = ~counts[new_rows].all(axis=1) & (pending_counts > counts[new_rows].sum(axis=1))
            predictions[new_rows[mask]] = np.clip(predictions[new_rows[mask]], *_COLD_START_BOUNDS)
        self._class_counts = self._class_counts + np.array(
            [np.count_nonzero(labels == label) for label in (0, 1)]
        )


def concatenate_results(parts: list[Predictions]) -> Predictions:
    """Join the predictions of consecutive rows, with the extra columns that every part has."""
    extra_names = [
        name for name in parts[0].extra_columns if all(name in part.extra_columns for part in parts)
    ]
    return Predictions(
        np.concatenate([part.margins for part in parts]),
        np.concatenate(pad_classes([part.predictions for part in parts])),
        np.concatenate([part.acceptances for part in parts]),
        {name: np.concatenate([part.extra_columns[name] for part in parts]) for name in extra_names},
    )
