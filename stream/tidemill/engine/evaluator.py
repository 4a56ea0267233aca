"""Evaluates a stream of scores when their labels arrive."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.engine.events import LabelledEvents
from tidemill.settings import Settings
from tidemill.steps import JsonObject
from tidemill.store.spill import SpillQueue
from tidemill_models.evaluation.metrics import Metrics
from tidemill_models.evaluation.summary import Costs
from tidemill_models.learners.frozen import get_evaluation_weights
from tidemill_models.learners.protocol import create_cache, pad_classes
from tidemill_models.types import F32, F64, I64, Bools, State, Task


class Scores(NamedTuple):
    """Predictions, each with its model version and the learner's cache for the delayed update."""

    predictions: F64
    versions: I64
    caches: F32
    frozen_predictions: F64
    """From the weights at the start of each event's epoch, or NaN where it was not scored that way."""

    def slice_rows(self, rows: slice) -> "Scores":
        return Scores._make(values[rows] for values in self)

    @staticmethod
    def concatenate(parts: list["Scores"]) -> "Scores":
        return Scores._make(np.concatenate(pad_classes(arrays)) for arrays in zip(*parts, strict=True))

    def to_arrow(self) -> pa.RecordBatch:
        columns = [
            pa.array(values)
            if values.ndim == 1
            else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            for values in self
        ]
        return pa.RecordBatch.from_arrays(columns, ["predictions", "versions", "memos", "frozen"])

    @staticmethod
    def from_arrow(batch: pa.RecordBatch) -> "Scores":
        predictions, versions, caches, *frozen = (
            column.flatten().to_numpy().reshape(len(batch), -1)
            if column.type.num_fields
            else column.to_numpy()
            for column in batch
        )
        if frozen:
            return Scores(predictions, versions, caches, frozen[0])
        wide_caches = create_cache(len(batch))  # Format 1 has no frozen scores, and a narrower cache.
        wide_caches[:, : caches.shape[1]] = caches
        return Scores(predictions, versions, wide_caches, np.full_like(predictions, np.nan))


class PrequentialEvaluator:
    """The metrics of a stream of scores, and the queue `queue_name` of scores that wait for labels.

    Events that were scored before the first label was learned are the warm-up, and are in no metric.
    """

    def __init__(self, task: Task, settings: Settings, directory: Path | None, queue_name: str) -> None:
        evaluation = settings.evaluation
        costs = Costs(evaluation.false_positive_cost, evaluation.false_negative_cost, evaluation.alert_rate)
        self.metrics, self.frozen_metrics = (Metrics(task, evaluation.window, costs) for _ in range(2))
        self.holdout_metrics = Metrics(task, evaluation.window, costs) if settings.data.holdout else None
        self.pending_scores = SpillQueue(directory, queue_name) if settings.labels.window else None

    def record_scores(self, scores: Scores) -> None:
        """Count new `scores`, before their labels are evaluated."""
        scored_mask = ~_is_missing(scores.predictions)
        self.metrics.warmup_count += int(np.count_nonzero(scored_mask & (scores.versions == 0)))
        if self.pending_scores is not None:
            self.metrics.update_expected_loss(scores.predictions[scored_mask & (scores.versions > 0)])

    def evaluate(self, labelled: LabelledEvents, scores: Scores) -> None:
        examples, warmup_mask = labelled.events.examples, scores.versions == 0
        _update_metrics(self.metrics, labelled, scores.predictions, examples.weights, warmup_mask)
        if self.holdout_metrics and labelled.holdout_mask is not None:
            weights = examples.weights * labelled.holdout_mask
            _update_metrics(self.holdout_metrics, labelled, scores.predictions, weights, warmup_mask)
        frozen, weights = scores.frozen_predictions, examples.weights * get_evaluation_weights(examples.rows)
        _update_metrics(self.frozen_metrics, labelled, frozen, weights, _is_missing(frozen) & (weights > 0))

    def get_frozen_summary(self) -> JsonObject | None:
        """Return the metrics of frozen weights on the events after them, or None if there are none yet."""
        summary = self.frozen_metrics.get_summary()
        del summary["warmup_count"]
        return dict(summary) if summary["judged"] else None

    def get_metrics_state(self) -> State:
        return {
            "metrics": self.metrics.get_state(),
            "frozen_metrics": self.frozen_metrics.get_state(),
            "holdout_metrics": self.holdout_metrics and self.holdout_metrics.get_state(),
        }

    def set_metrics_state(self, state: State) -> None:
        self.metrics.set_state(state["metrics"])
        if "frozen_metrics" in state:  # Format 1 has none.
            self.frozen_metrics.set_state(state["frozen_metrics"])
        if self.holdout_metrics:
            self.holdout_metrics.set_state(state["holdout_metrics"])

    def restore_windows(self, state: State) -> None:
        """After a rollback, make the recent metrics those of the model in `state`."""
        for name in ("metrics", "frozen_metrics", "holdout_metrics"):
            if (metrics := getattr(self, name)) and state.get(name):
                metrics.restore_window(state[name])

    def get_pending_state(self) -> State:
        return {"waiting": None if self.pending_scores is None else self.pending_scores.get_state()}

    def set_pending_state(self, state: State) -> None:
        if self.pending_scores is not None and state["waiting"]:
            self.pending_scores.set_state(state["waiting"])


def _is_missing(predictions: F64) -> Bools:
    return np.isnan(predictions if predictions.ndim == 1 else predictions[:, 0])


def _update_metrics(
    metrics: Metrics, labelled: LabelledEvents, predictions: F64, weights: F64, warmup_mask: Bools
) -> None:
    """Add the rows in order. Those in `warmup_mask` only train the baseline."""
    if not warmup_mask.any():
        metrics.update(labelled.labels, predictions, weights, labelled.label_rows)
        return
    indices = np.flatnonzero(weights > 0)
    changes = indices[1:][warmup_mask[indices[1:]] != warmup_mask[indices[:-1]]]
    for start, stop in itertools.pairwise([*indices[:1], *changes, len(weights)]):
        rows = slice(start, stop)
        if warmup_mask[start]:
            metrics.train_baseline(labelled.labels[rows], weights[rows], labelled.label_rows[rows])
        else:
            metrics.update(labelled.labels[rows], predictions[rows], weights[rows], labelled.label_rows[rows])
