"""Early learning: a model of the hazard in each delay bucket, which learns when an event reaches its end.

A hazard is the probability of a label in the bucket, given none before. It is trained on mature labels only,
so none is biased, and p = 1 - prod(1 - h). The last bucket ends with the window.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidemill.engine.blend import BlendStage, merge_explanations
from tidemill.engine.events import PreprocessedStep
from tidemill.engine.interleaving import CacheQueue, Interleaving, interleave_released
from tidemill.engine.predictor import HashedPredictor, PredictorWrapper
from tidemill.engine.preprocessor import Preprocessor
from tidemill.protocols import Predictor
from tidemill.settings import Settings
from tidemill.steps import JsonObject
from tidemill_models.features.eviction import MAX_COLUMNS
from tidemill_models.learners.blending import to_margins
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import CACHE_WIDTH, LearnerBatch, Predictions
from tidemill_models.types import F64, I64, State

_MIN_ROWS = 20
"""A bucket contributes once it has learned this many rows and a label. Until then its hazard is 0."""


class HazardStage(BlendStage):
    """Replaces the model's predictions until its first window closes, and is then blended with them."""

    name = "hazards"

    def __init__(self, settings: Settings, preprocessor: Preprocessor, directory: Path | None) -> None:
        super().__init__(directory, is_binary=True, initial_weight=1.0)
        self._preprocessor, self._edges = preprocessor, preprocessor.bucket_edges
        self._default_label = preprocessor.get_default_label()
        self._horizons = {
            name: int(np.searchsorted(self._edges, seconds))
            for name, seconds in settings.labels.horizon_seconds.items()
        }
        self.learners = [LinearLearner(bits=settings.features.bits) for _ in range(len(self._edges) + 1)]
        self._queues += [CacheQueue(directory, CACHE_WIDTH) for _ in self.learners]
        self._counts = np.zeros((len(self.learners), 2), np.int64)  # each bucket's rows and labels
        # For the current step's new events: each bucket's live and frozen hazards, and its earlier rows.
        self._hazards, self._row_counts = np.zeros((2, 0, 0)), np.zeros((0, 0), np.int64)

    def start_step(self, step: PreprocessedStep, rows: Interleaving) -> list[Callable[[], object]]:
        shape = len(self.learners), len(rows.new_rows)
        self._hazards, self._row_counts = np.zeros((2, *shape)), np.zeros(shape, np.int64)
        return [partial(self._process_bucket, index, step, rows) for index in range(len(self.learners))]

    def process_step(
        self, step: PreprocessedStep, rows: Interleaving, result: Predictions, versions: I64
    ) -> None:
        cumulative, early_versions = 1 - np.cumprod(1 - self._hazards, axis=1), self._row_counts.max(axis=0)
        totals = np.where(early_versions > 0, self._to_label_one(cumulative[:, -1]), np.nan)
        margins, is_untrained = to_margins(totals), versions == 0
        self._blend_live(rows, result, *np.where(is_untrained, np.nan, margins))
        mask = is_untrained & (early_versions > 0)
        assert result.frozen_predictions is not None
        targets = rows.new_rows[mask]
        result.margins[targets], result.predictions[targets] = margins[0, mask], totals[0, mask]
        result.frozen_predictions[targets] = totals[1, mask]
        result.extra_columns |= self._get_horizon_columns(cumulative[0], result.predictions[rows.new_rows])
        np.maximum(versions, early_versions, out=versions)
        self.version = int(self._counts[self._get_active_mask(), 0].max(initial=0))

    def wrap_predictor(self, predictor: Predictor) -> Predictor:
        return HazardPredictor(predictor, self)

    def predict_frozen(self, table: pa.RecordBatch, result: Predictions) -> Predictions:
        """Return the stored model's `result` for `table`, with the hazards and the horizons."""
        shared, hazards = self._preprocessor, np.zeros((len(self.learners), table.num_rows))
        batch = LearnerBatch.for_serving(
            shared.encoder.encode_frozen(shared.columns.select_features(table)).rows
        )
        for index in np.flatnonzero(self._get_active_mask()):
            hazards[index] = self._to_label_one(
                self.learners[index].predict_and_learn(batch.with_empty_cache()).predictions
            )
        cumulative = 1 - np.cumprod(1 - hazards, axis=0)
        totals = self._to_label_one(cumulative[-1])
        if self.version and self._counts[-1, 0]:
            result = self.blend_frozen(result, to_margins(totals))
        elif self.version:
            result = replace(result, margins=to_margins(totals), predictions=totals)
        return replace(
            result,
            extra_columns=result.extra_columns | self._get_horizon_columns(cumulative, result.predictions),
        )

    def list_explainers(self, predictor: Predictor) -> list[tuple[float, Predictor]]:
        """Return `predictor` and each hazard, with its approximate share of the margin."""
        shared, weight = (
            self._preprocessor,
            (self.frozen_weight if self._counts[-1, 0] else 1.0) * bool(self.version),
        )
        rates = self._get_active_mask() * self._counts[:, 1] / np.maximum(self._counts[:, 0], 1)
        hazards = [HashedPredictor(shared.columns, shared.encoder, learner) for learner in self.learners]
        shares = (weight * rates / max(rates.sum(), 1e-300)).tolist()
        return [(1 - weight, predictor), *zip(shares, hazards, strict=True)]

    def get_label_run(self) -> LabelRun | None:
        """A bucket with few labels has long runs without one, so only a run of labels counts."""
        runs = (learner.get_label_run() for learner in self.learners)
        return next((run for run in runs if run and run.label != self._default_label), None)

    def get_summary(self) -> JsonObject:
        counts = {"learned": self._counts[:, 0].tolist(), "labels": self._counts[:, 1].tolist()}
        return super().get_summary() | {"edges_seconds": self._edges} | counts

    def get_state(self) -> State:
        learners = [learner.get_state() for learner in self.learners]
        return super().get_state() | {"learners": learners, "counts": self._counts.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._counts = np.array(state["counts"])
        for learner, learner_state in zip(self.learners, state["learners"], strict=True):
            learner.set_state(learner_state)

    def _get_active_mask(self) -> np.ndarray:
        return np.asarray((self._counts >= (_MIN_ROWS, 1)).all(axis=1))

    def _to_label_one(self, probabilities: F64) -> F64:
        """Convert between the probability of the label 1 and that of the label that is not the default."""
        return 1 - probabilities if self._default_label else probabilities

    def _censor_labels(self, step: PreprocessedStep, rows: Interleaving, queue: CacheQueue) -> Interleaving:
        """Return the model's `rows` for the last bucket, which omits the events labelled earlier."""
        labels = rows.batch.labels.copy()
        if step.labelled and step.labelled.early_mask is not None:
            labels[rows.train_rows[step.labelled.early_mask[rows.train_indices]]] = np.nan
        return rows._replace(
            batch=rows.batch._replace(labels=labels, prediction_cache=queue.open_cache(rows))
        )

    def _process_bucket(self, index: int, step: PreprocessedStep, rows: Interleaving) -> None:
        """Like `_run_bucket`, given the model's `rows`. Buckets share no state, so they may run at once."""
        queue = self._queues[index - len(self.learners)]
        if index < len(self._edges):
            released = step.early[index] if step.early else None
            rows = interleave_released(
                step.new_events, released, queue.pop(len(released.labels) if released else 0)
            )
        else:
            rows = self._censor_labels(step, rows, queue)
        self._row_counts[index] = self._run_bucket(index, rows, self._hazards[:, index])
        queue.push_pending(rows.batch.prediction_cache, rows)

    def _run_bucket(self, index: int, rows: Interleaving, hazards: F64) -> I64:
        """Fill the new events' live and frozen `hazards`. Return the rows learned before each, if active."""
        result = self.learners[index].predict_and_learn(rows.batch._replace(skips_rescoring=True))
        assert result.frozen_predictions is not None
        learned_mask = result.acceptances > 0
        masks = learned_mask, learned_mask & (rows.batch.labels != self._default_label)
        row_counts, label_counts = (
            count + np.cumsum(mask)[rows.new_rows]
            for count, mask in zip(self._counts[index], masks, strict=True)
        )
        self._counts[index] += list(map(np.count_nonzero, masks))
        is_active = (row_counts >= _MIN_ROWS) & (label_counts > 0)
        for target, predictions in zip(hazards, (result.predictions, result.frozen_predictions), strict=True):
            target[:] = np.where(is_active, self._to_label_one(predictions[rows.new_rows]), 0.0)
        return np.asarray(row_counts * is_active)

    def _get_horizon_columns(self, cumulative: F64, predictions: F64) -> dict[str, F64]:
        limits = self._to_label_one(predictions)
        return {
            name: np.minimum(cumulative[index], limits) if index < len(self._edges) else limits.copy()
            for name, index in self._horizons.items()
        }


@dataclass(frozen=True)
class HazardPredictor(PredictorWrapper):
    stage: HazardStage

    def predict(self, table: pa.RecordBatch) -> Predictions:
        return self.stage.predict_frozen(table, self.predictor.predict(table))

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        explainers = [pair for pair in self.stage.list_explainers(self.predictor) if pair[0]]
        by_row = zip(
            *(explainer.get_contributions(table, MAX_COLUMNS) for _, explainer in explainers), strict=True
        )
        weights = [weight for weight, _ in explainers]
        return [
            merge_explanations(list(zip(weights, row, strict=True)), "column", "contribution", count)
            for row in by_row
        ]

    def get_top_features(self, count: int) -> list[JsonObject]:
        return self._get_main_explainer().get_top_features(count)

    def get_curves(self, count: int) -> list[JsonObject]:
        return self._get_main_explainer().get_curves(count)

    def count_nonzeros(self) -> int:
        return self._get_main_explainer().count_nonzeros()

    def _get_main_explainer(self) -> Predictor:
        """The model of the whole window once it has learned. Until then, the bucket with most labels."""
        if self.predictor.count_nonzeros():
            return self.predictor
        return max(self.stage.list_explainers(self.predictor), key=lambda pair: pair[0])[1]
