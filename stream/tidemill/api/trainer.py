"""The encoder and learner of an estimator. Saved pickles call `Trainer(settings, state)` in this module."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill.api.array_buffer import ArrayBuffer, is_small_array
from tidemill.api.errors import InvalidInput
from tidemill.api.inputs import Chunk, EventBatch
from tidemill.api.records import MAX_RECORDS
from tidemill.api.scorer import Scorer
from tidemill.concurrency import start_computation
from tidemill.engine.factory import build_learner
from tidemill.engine.model import concatenate_results
from tidemill.engine.predictor import HashedPredictor
from tidemill.schema.columns import ColumnSelector
from tidemill.schema.encoding import build_encoder
from tidemill.schema.validation import MAX_WEIGHT
from tidemill.settings import Settings
from tidemill_models.features.columns import TYPE_INFERENCE_COUNT
from tidemill_models.features.eviction import MAX_COLUMNS
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import LearnerBatch, Predictions
from tidemill_models.types import F64, U32, State

MATRIX_ONLY_MESSAGE = "This model was trained on a wide sparse matrix, so it takes only matrices and arrays."
_INVALID_WEIGHT_MESSAGE = f"A weight must be a number between 0 and {MAX_WEIGHT:g}."
_MIN_BACKGROUND_ROWS = 500
_UNBOUND = None, object, None


class Trainer(Scorer):
    """Trains the same model as a replay of the same events.

    Single records and small arrays are buffered, until the buffer is full or the model is read. A table is
    learned on another thread, while the next is encoded.
    """

    predictor: HashedPredictor

    def __init__(self, settings: Settings, state: State | None = None) -> None:
        encoder = build_encoder(settings)
        if state:
            encoder.set_state(state["encoder"])
        learner = build_learner(
            settings.model, settings.sampler, settings.features.bits, settings.engine.seed
        )
        if state:
            learner.set_state(state["learner"])
        self.encoder, self.learner = encoder, learner
        columns = ColumnSelector(settings.data, null_values=settings.input.null_values)
        super().__init__(settings, HashedPredictor(columns, encoder, learner))
        self._pending_records: list[bytes] = []
        self._bound_call: tuple[LearnerBatch | None, Callable[[], object], Predictions | None] = _UNBOUND
        self._training: Future[None] | None = None
        self._array_buffer: ArrayBuffer | None = None
        self._has_warned = False
        self.is_streaming = False
        """Whether one of River's methods trained it last, so that River's methods use the live mixture."""
        self.accepts_records = not state or state["takes_records"]
        # Writing to a memoryview is several times faster than writing to the array.
        self._labels: Any = memoryview(self._record_encoder.labels)  # type: ignore[arg-type]
        self._weights: Any = memoryview(self._record_encoder.weights)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        with self.flush_and_lock():
            state = {"encoder": self.encoder.get_state(), "learner": self.learner.get_state()}
        return Trainer, (self.settings, state | {"takes_records": self.accepts_records})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trainer":
        copied = Trainer(*self.__reduce__()[1])
        copied.is_streaming = self.is_streaming
        return copied

    @contextlib.contextmanager
    def flush_and_lock(self) -> Iterator[None]:
        """Hold the lock, after training on any pending table or records."""
        with self.lock:
            self._finish_tables()
            if self._pending_records:
                self._flush_records(len(self._pending_records))
            yield

    def learn_record(self, record: bytes, label: float, weight: float) -> None:
        """Buffer one JSON `record` for training, with its encoded `label` and its `weight`."""
        if not self.accepts_records:
            raise InvalidInput(MATRIX_ONLY_MESSAGE)
        if not 0 <= weight <= MAX_WEIGHT:
            raise InvalidInput(_INVALID_WEIGHT_MESSAGE)
        with self.lock:
            count = len(self._pending_records)
            self._labels[count], self._weights[count] = label, weight
            self._pending_records.append(record)
            self.is_streaming = True
            if count == MAX_RECORDS - 1:
                self._flush_records(MAX_RECORDS)

    def predict_record(self, record: bytes) -> Any:
        """Train on the pending records, then return a float (or a list by class) for `record`."""
        if not self.accepts_records:
            raise InvalidInput(MATRIX_ONLY_MESSAGE)
        with self.lock:
            if not self.is_streaming:
                self._finish_tables()
                result = self.predict_chunks([[record]])
            else:
                self._pending_records.append(record)
                result = self._flush_records(len(self._pending_records) - 1) or self.predict_live([[record]])
            predictions = result.predictions
            return predictions.item(-1) if predictions.ndim == 1 else predictions[-1].tolist()

    def predict_live(self, chunks: Iterable[Chunk]) -> Predictions:
        """Like `predict_chunks`, but with the live mixture if `is_streaming`."""
        if not self.is_streaming:
            return self.predict_chunks(chunks)
        tables = (
            self.predictor.columns.select_features(table)
            for chunk in chunks
            for table in self.iter_tables(chunk)
        )
        batches = (LearnerBatch.from_rows(self.encoder.encode(table, learn=False).rows) for table in tables)
        results = [self.learner.predict_and_learn(batch) for batch in batches]
        return concatenate_results(results) if results else self.predict_chunks([])

    def learn_records(self, chunks: Iterable[list[bytes]], labels: F64, weights: F64) -> None:
        """Train on `chunks` of `MAX_RECORDS` JSON records. `labels` and `weights` span all the chunks."""
        with self.flush_and_lock():
            self.is_streaming = False
            for index, records in enumerate(chunks):
                rows = slice(index * MAX_RECORDS, (index + 1) * MAX_RECORDS)
                self._record_encoder.labels[: len(records)] = labels[rows]
                self._record_encoder.weights[: len(records)] = weights[rows]
                self._pending_records = records
                self._flush_records(len(records))

    def learn_tables(
        self, tables: Iterable[pa.RecordBatch], labels: F64, weights: F64, outputs: list[F64] | None = None
    ) -> None:
        """Start training on `tables`. `labels` and `weights` span all tables, and must not be modified.

        Once `flush_and_lock` has returned, `outputs` has the prequential predictions, in parts.
        """
        with self.lock:
            if self._pending_records:
                self._flush_records(len(self._pending_records))
            self.is_streaming = False
            self._flush_arrays()
            self._start_training(tables, labels, weights, outputs)

    def buffer_array(self, events: EventBatch, labels: F64, weights: F64) -> bool:
        """Buffer `events` for training if they are a small array, and return whether they were."""
        with self.lock:
            # Until the columns' kinds are known, a longer table is slower to encode.
            if (
                self._pending_records
                or self.encoder.position < TYPE_INFERENCE_COUNT
                or not is_small_array(events)
            ):
                return False
            if not (self._array_buffer and self._array_buffer.add_rows(events, labels, weights)):
                self._flush_arrays()
                self._array_buffer = ArrayBuffer(events)
                self._array_buffer.add_rows(events, labels, weights)
            self.is_streaming = False
            return True

    def hash_matrix_columns(self, width: int) -> U32:
        """Return the feature hash of each column of a wide sparse matrix."""
        from scipy import sparse

        tables = EventBatch(sparse.identity(width, format="csr")).iter_chunks(self.settings.input)
        parts = [self.encoder.encode(table, learn=False).rows for table in tables]
        return np.concatenate([rows.feature_hashes[rows.starts] for rows in parts])

    def _encode_tables(
        self, tables: Iterable[pa.RecordBatch], labels: F64, weights: F64
    ) -> Iterator[LearnerBatch]:
        position, start = self.encoder.position, 0
        for table in tables:
            for rows in self.encoder.iter_learned_rows(self.predictor.columns.select_features(table)):
                end = start + len(rows.starts)
                yield LearnerBatch.from_rows(rows, labels[start:end], weights[start:end], position + start)
                start = end
        self._warn_of_dropped_columns()

    def _start_training(
        self, tables: Iterable[pa.RecordBatch], labels: F64, weights: F64, outputs: list[F64] | None = None
    ) -> None:
        for batch in self._encode_tables(tables, labels, weights):
            self._wait_for_training()
            if len(batch.labels) < _MIN_BACKGROUND_ROWS:
                self._learn_batch(batch, outputs)
            else:
                self._training = start_computation(partial(self._learn_batch, batch, outputs))

    def _learn_batch(self, batch: LearnerBatch, outputs: list[F64] | None) -> None:
        result = self.learner.predict_and_learn(batch)
        if outputs is not None:
            outputs.append(result.predictions)

    def _flush_arrays(self) -> None:
        if self._array_buffer:
            (events, labels, weights), self._array_buffer = self._array_buffer.get_contents(), None
            self._start_training(events.iter_chunks(self.settings.input), labels, weights)

    def _finish_tables(self) -> None:
        self._flush_arrays()
        self._wait_for_training()

    def _wait_for_training(self) -> None:
        if self._training:
            error, self._training = self._training.exception(), None
            if error:
                raise error

    def _flush_records(self, learn_count: int) -> Predictions | None:
        """Train on `learn_count` pending records and predict the rest. Return None if any is not flat."""
        self._finish_tables()
        records, self._pending_records = self._pending_records, []
        batch = self._record_encoder.encode(records, learn_count)
        bound_batch, run_learner, result = self._bound_call
        if batch is bound_batch:
            run_learner()
        else:
            result = self._run_unbound(batch)
        if (flat_count := len(batch.labels)) == len(records):
            return result
        self._learn_as_table(records, flat_count, learn_count)
        return None

    def _run_unbound(self, batch: LearnerBatch) -> Predictions:
        """Run the learner on `batch`, and bind it if it is the one that alternating single calls reuse."""
        if len(batch.labels) != 2 or type(self.learner) is not LinearLearner:
            return self.learner.predict_and_learn(batch)
        _, run_learner, result = self._bound_call = batch, *self.learner.bind_batch(batch)
        run_learner()
        return result

    def _learn_as_table(self, records: list[bytes], start: int, end: int) -> None:
        if start >= end:
            return
        try:
            tables = list(self.iter_tables(records[start:end]))
        except InvalidInput as error:
            # The call that buffered the invalid record has returned, so bisect to skip only that record.
            if end - start == 1:
                warnings.warn(f"{error} It was not learned.", stacklevel=2)
            else:
                self._learn_as_table(records, start, (start + end) // 2)
                self._learn_as_table(records, (start + end) // 2, end)
            return
        labels, weights = self._record_encoder.labels[start:end], self._record_encoder.weights[start:end]
        for batch in self._encode_tables(tables, labels, weights):
            self.learner.predict_and_learn(batch)

    def _warn_of_dropped_columns(self) -> None:
        if self.encoder.dropped_cell_count and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The model is limited to {MAX_COLUMNS:,} columns, and drops the rarest. Pass raw categories "
                "and text, with no one-hot or bag-of-words step, or pass a sparse matrix.",
                stacklevel=2,
            )


def read_weights(sample_weight: Any, row_count: int) -> F64:
    """Validate `sample_weight` (None, a scalar or an array) and return it with shape (`row_count`,)."""
    if sample_weight is None:
        return np.ones(row_count)
    try:
        weights = np.asarray(sample_weight).astype(np.float64)
    except (TypeError, ValueError):
        raise InvalidInput(_INVALID_WEIGHT_MESSAGE) from None
    if weights.shape not in ((), (row_count,)):
        raise InvalidInput(f"Expected {row_count:,} weights, but sample_weight has shape {weights.shape}.")
    if not ((weights >= 0) & (weights <= MAX_WEIGHT)).all():
        raise InvalidInput(_INVALID_WEIGHT_MESSAGE)
    return np.full(row_count, weights)
