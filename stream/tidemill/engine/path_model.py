"""A challenger that refits a regularisation path to its bounded sample at a fixed row interval."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from tidemill.engine.events import PreprocessedStep
from tidemill.engine.factory import build_pilot
from tidemill.engine.model import ModelContext, PrequentialModel
from tidemill.engine.predictor import PathPredictor
from tidemill.engine.sample import RunSample
from tidemill.errors import UsageError
from tidemill.paths.fitted import FittedModel
from tidemill.paths.fitting import fit_table
from tidemill.protocols import Predictor
from tidemill.settings.learning import ChallengerSettings, ModelSettings
from tidemill_models.features.tables import decode_dictionaries, take_rows
from tidemill_models.learners.protocol import LearnerBatch, Predictions
from tidemill_models.types import F64, State


class PeriodicPathModel(PrequentialModel):
    """Its learner is the pilot, which draws the sample and predicts until the first fit.

    It has a sample of its own, because the run's advances by whole steps and a fit must see an exact row.
    A fit runs on another thread, and is awaited only when the next row is processed.
    """

    def __init__(self, spec: ChallengerSettings, context: ModelContext, queue_name: str) -> None:
        settings, task = context.settings, context.settings.model.task
        if (
            task not in ("binary", "number")
            or not settings.sample.size
            or spec.sampler.kind == "case-control"
        ):
            raise UsageError(
                "A path needs 0/1 or numeric labels, a sample.size above 0, and its own sampler."
            )
        super().__init__(build_pilot(task, settings), context, queue_name)
        model = ModelSettings(kind="logistic" if task == "binary" else "linear")
        self._settings, self._columns = (
            settings.model_copy(update={"model": model}),
            context.preprocessor.columns,
        )
        self._sample = RunSample(settings, context.preprocessor)
        self._refit_interval = self._rows_until_fit = spec.refit_every
        self._model: FittedModel | None = None
        self._fit_future: Future[FittedModel | None] | None = None

    def get_predictor(self) -> Predictor:
        if self._model is None:
            return super().get_predictor()
        return PathPredictor(self._columns, self._model)

    def count_ready_rows(self, row_count: int) -> int:
        if self._rows_until_fit or not row_count:
            return min(row_count, self._rows_until_fit)
        return min(row_count, self._refit_interval) if self._start_fit().done() else 0

    def get_state(self) -> State:
        return super().get_state() | {
            "learner": {"members": [self.learner.get_state()]},
            "sample": self._sample.get_state(),
            "model": self._model and self._model.get_state(),
            "rows_to_fit": self._rows_until_fit,
        }

    def restore_weights(self, state: State, sample_state: State) -> None:
        super().restore_weights(state | {"learner": state["learner"]["members"][0]}, sample_state)
        self._sample.set_state(state["sample"])
        self._model = state["model"] and FittedModel.from_state(state["model"], self.learner.task)
        self._rows_until_fit, self._fit_future = state["rows_to_fit"], None

    def _process_slice(self, batch: LearnerBatch, rows: slice, step: PreprocessedStep) -> Predictions:
        result, labelled = super()._process_slice(batch, rows, step), step.labelled
        result.frozen_predictions = None  # Those are the pilot's. A fitted path is already frozen.
        pilot_predictions, train_mask = result.predictions.copy(), ~np.isnan(batch.labels[: rows.stop])
        train_indices = np.flatnonzero(train_mask)
        predict_indices = (
            np.flatnonzero(~train_mask) if self._settings.labels.window else np.arange(rows.stop)
        )
        table_indices = np.flatnonzero(~np.isnan(labelled.training_labels if labelled else ()))
        start, trained_count = rows.start, int(np.searchsorted(train_indices, rows.start))
        while start < rows.stop:
            if not self._rows_until_fit:
                self._model = self._start_fit().result() or self._model
                self._rows_until_fit, self._fit_future = self._refit_interval, None
            chunk = slice(trained_count, trained_count + self._rows_until_fit)
            indices = train_indices[chunk]
            stop = indices[-1] + 1 if len(indices) == self._rows_until_fit else rows.stop
            first, last = np.searchsorted(predict_indices, [start, stop])
            if self._model and step.new_events and last > first:
                fitted = self.get_predictor().predict(
                    decode_dictionaries(step.new_events.examples.table.slice(first, last - first))
                )
                targets = predict_indices[first:last] - rows.start
                result.margins[targets], result.predictions[targets] = fitted.margins, fitted.predictions
            if labelled and len(indices):
                table = take_rows(labelled.events.examples.table, table_indices[chunk][: len(indices)])
                metadata = batch.positions[indices], batch.labels[indices], batch.weights[indices]
                pilots = pilot_predictions[indices - rows.start]
                self._sample.add_rows(self._columns.drop_sensitive_columns(table), *metadata, pilots)
            start, trained_count = stop, trained_count + len(indices)
            self._rows_until_fit -= len(indices)
        return result

    def _start_fit(self) -> Future[FittedModel | None]:
        if self._fit_future is None:
            table, metadata = self._sample.get_contents()
            data = (
                self._columns.select_features(table),
                metadata["label"].copy(),
                self._sample.get_corrections()[1],
            )
            executor = ThreadPoolExecutor(1, "tidemill-refit")
            self._fit_future = executor.submit(self._fit, *data, bool(np.isfinite(self._sample.threshold)))
            executor.shutdown(wait=False)
        return self._fit_future

    def _fit(self, table: pa.RecordBatch, labels: F64, weights: F64, is_sampled: bool) -> FittedModel | None:
        if len(np.unique(labels[weights > 0])) < 2:
            return None
        return fit_table(table, labels, weights, self._settings, mapper=map, sampled=is_sampled).model
