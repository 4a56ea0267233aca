"""The `Learner` protocol, with its input and output types."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from tidemill_models.features.rows import SparseRows
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.types import F32, F64, I64, U32, State, Task

CACHE_WIDTH = 12
"""The number of floats that a learner saves per event at prediction time, for the delayed update."""
FROZEN_LANES = 8
"""The first cache column of the lane margins under frozen weights."""


class LearnerBatch(NamedTuple):
    """Rows in processing order. Each is predicted, and then trained on unless its label is NaN."""

    rows: SparseRows
    labels: F64
    weights: F64
    positions: I64
    """Each event's stream position, which seeds its random numbers."""
    cache_indices: I64
    """Each row's index in the cache. The prediction and the delayed update of an event share one index."""
    prediction_cache: F32
    """The prediction cache, of shape (events, `CACHE_WIDTH`). NaN until the event is first predicted."""
    is_frozen: bool = False
    """Whether to score as a stored model does, by the frozen mixture. Such a batch has no labels."""
    skips_rescoring: bool = False
    """Whether a row that was predicted before needs no frozen prediction."""

    @staticmethod
    def from_rows(
        rows: SparseRows, labels: F64 | None = None, weights: F64 | None = None, first_position: int = 0
    ) -> "LearnerBatch":
        """Return a batch of new `rows`. `labels` default to NaN, and `weights` to 1."""
        row_count = len(rows.starts)
        labels = np.full(row_count, np.nan) if labels is None else labels
        weights = np.ones(row_count) if weights is None else weights
        indices = np.arange(row_count)
        return LearnerBatch(rows, labels, weights, first_position + indices, indices, create_cache(row_count))

    @staticmethod
    def for_serving(rows: SparseRows) -> "LearnerBatch":
        """Return a batch that scores `rows` by the frozen mixture, and changes nothing."""
        return LearnerBatch.from_rows(rows)._replace(is_frozen=True)

    def with_empty_cache(self) -> "LearnerBatch":
        """Return the same rows with a separate prediction cache, for another learner."""
        row_count = len(self.labels)
        return self._replace(cache_indices=np.arange(row_count), prediction_cache=create_cache(row_count))


def create_cache(event_count: int) -> F32:
    """Return an all-NaN prediction cache of shape (`event_count`, `CACHE_WIDTH`)."""
    return np.full((event_count, CACHE_WIDTH), np.nan, np.float32)


@dataclass
class Predictions:
    """One entry per row of a `LearnerBatch`, computed before training on that row."""

    margins: F64
    """Log-odds, a log-mean or the predicted number. For multiclass, the top class's log-probability."""
    predictions: F64
    """Shape (rows,), or (rows, classes) for multiclass probabilities."""
    acceptances: F64
    """The sampler's acceptance probability for a row that was trained on, otherwise 0."""
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Additional output columns, by name."""
    frozen_predictions: F64 | None = None
    """Like `predictions`, from the weights at the start of each row's epoch. NaN where not evaluated."""


class Learner(Protocol):
    """A model that trains one row at a time, so that its results are independent of batch boundaries."""

    @property
    def task(self) -> Task: ...

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        """Predict each row of `batch` in order, and train on it if it has a label."""

    def get_coefficients(self, feature_hashes: U32) -> F64:
        """Return the margin per unit of each feature's value: shape (features,) or (features, classes)."""

    def get_precisions(self, feature_hashes: U32) -> F64:
        """Return the information accumulated about each feature's weight, comparable between features."""

    def count_nonzero_weights(self) -> int:
        """Return the number of non-zero weights."""

    def get_label_run(self) -> LabelRun | None:
        """Return the anomalous run of one class that currently affects the weights, if any."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


def pad_classes(predictions: Sequence[F64]) -> list[F64]:
    """Pad the two-dimensional arrays in `predictions` with zero columns to a common class count."""
    width = max(part.shape[1] if part.ndim == 2 else 0 for part in predictions)
    return [
        np.pad(part, ((0, 0), (0, width - part.shape[1]))) if part.ndim == 2 else part for part in predictions
    ]


def compute_row_losses(task: Task, labels: F64, predictions: F64) -> F64:
    """Return each row's log loss, squared error or Poisson deviance, according to `task`."""
    if task == "number":
        return (labels - predictions) ** 2
    if task == "count":
        log_ratios = np.log(np.maximum(labels, 1e-300) / predictions)
        return np.asarray(2 * (labels * log_ratios - labels + predictions))
    if task == "classes":
        likelihoods = np.take_along_axis(predictions, labels.astype(np.int64)[:, None], axis=1)[:, 0]
    else:
        likelihoods = np.where(labels == 1, predictions, 1 - predictions)
    return -np.log(np.maximum(likelihoods, 1e-7))
