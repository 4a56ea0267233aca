"""Trains an external estimator on mini-batches of a fixed size, and stores it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tidemill.adapters.estimators import Estimator, build_estimator, wrap_estimator
from tidemill.adapters.pickles import Pickle, PickleStore, UntrustedPickleError
from tidemill.adapters.vectorizer import WARMUP_ROW_COUNT, DenseRows, DenseVectorizer
from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.settings.learning import ModelSettings
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.rows import SparseRows
from tidemill_models.types import F64, I64, Bools, State

_CHUNK_CELLS = 1 << 19
_LABEL, _WEIGHT, _WIDTH, _INPUTS = range(4)
"""The column indices of a row of the training buffer."""


class WarmupBuffer(NamedTuple):
    """The first rows, buffered until the inputs are chosen: a tree's root splits on those it sees first."""

    rows: SparseRows
    labels: F64
    weights: F64


class MiniBatchEstimator:
    """Buffers training rows into mini-batches, so that results do not depend on the engine's batch size."""

    def __init__(
        self, model: ModelSettings, settings: Settings, encoder: Encoder, pickles: PickleStore
    ) -> None:
        self._model, self._encoder, self._pickles = model, encoder, pickles
        self._seed, self._is_weighted = settings.engine.seed, settings.data.weight is not None
        self._batch_size = 1 if model.kind == "river" else model.batch_rows
        self._estimator: Estimator | None = None
        """None while the user has not allowed its pickle or its class to load."""
        self._unloaded_pickle: Pickle | None = None
        self._importances: list[tuple[int, float]] = []
        self.load_error: Exception | None = None
        """Why the last `set_state` could not use its pickle, other than a lack of trust."""
        self.reset()

    def require_estimator(self) -> Estimator:
        if self._estimator is None:
            raise UntrustedPickleError
        return self._estimator

    def reset(self) -> bool:
        """Start again with an untrained estimator. Return False if its class is not trusted."""
        self.vectorizer = DenseVectorizer(self._model.inputs, self._encoder)
        self._training_buffer: list[F64] = []
        self._is_trained = False
        empty = SparseRows(*(np.zeros(0, dtype) for dtype in (np.int64, np.int64, np.uint32, np.float32)))  # type: ignore[arg-type]
        self._warmup: WarmupBuffer | None = WarmupBuffer(empty, np.zeros(0), np.zeros(0))
        with contextlib.suppress(UntrustedPickleError):
            self._estimator, self._unloaded_pickle = self._create_estimator(), None
        return self._estimator is not None

    def predict_and_learn(
        self, rows: SparseRows, predict_mask: Bools, train_mask: Bools, labels: F64, weights: F64
    ) -> F64:
        """Predict the rows in `predict_mask` and train on those in `train_mask`, in row order.

        The result has shape (rows, outputs), and is NaN before the first training batch.
        """
        predictions = np.full((len(labels), self.require_estimator().output_width), np.nan)
        indices = np.flatnonzero(predict_mask | train_mask)
        chunk_size = max(1, _CHUNK_CELLS // self.vectorizer.width)
        with self._wrap_errors():
            if self._warmup:
                indices = indices[
                    indices >= self._fill_warmup(self._warmup, rows, train_mask, labels, weights)
                ]
            for start in range(0, len(indices), chunk_size):
                chunk = indices[start : start + chunk_size]
                dense = self.vectorizer.transform(rows.take(chunk), train_mask[chunk])
                predictions[chunk] = self._process_rows(
                    dense, predict_mask[chunk], train_mask[chunk], labels[chunk], weights[chunk]
                )
        return predictions

    def get_importances(self) -> list[tuple[int, float]]:
        """Return (feature hash, importance) pairs, largest first. Reading stored ones needs no trust."""
        if self._estimator:
            ranked = sorted(
                self._estimator.compute_importances().items(), key=lambda pair: (-pair[1], pair[0])
            )
            self._importances = [
                (self.vectorizer.feature_hashes[index], float(value)) for index, value in ranked
            ]
        return self._importances

    def get_state(self) -> State:
        pickled, warmup = self._unloaded_pickle, self._warmup
        if pickled is None and self._is_trained:
            with self._wrap_errors():
                pickled = self._pickles.dump_objects(self.require_estimator().objects)
        return {
            "inputs": self.vectorizer.get_state(),
            "opening": warmup and [*warmup.rows, warmup.labels, warmup.weights],
            "lessons": np.array(self._training_buffer),
            "importances": self.get_importances(),
            "pickle": pickled and self._pickles.write_pickle(pickled),
        }

    def set_state(self, state: State) -> None:
        self.vectorizer.set_state(state["inputs"])
        warmup = state["opening"]
        self._warmup = warmup and WarmupBuffer(SparseRows(*warmup[:-2]), *warmup[-2:])
        self._training_buffer, self._importances = list(state["lessons"]), state["importances"]
        pickled = self._unloaded_pickle = state["pickle"] and self._pickles.read_pickle(state["pickle"])
        self._estimator, self._is_trained, self.load_error = None, bool(pickled), None
        try:
            self._estimator = self._load_pickle(pickled) if pickled else self._create_estimator()
            self._unloaded_pickle = None
        except UntrustedPickleError:
            pass
        except Exception as error:  # Another library version can fail in any way.
            self.load_error = error

    def _create_estimator(self) -> Estimator:
        return build_estimator(
            self._model, self._seed, weighted=self._is_weighted, is_trusted=self._pickles.is_trusted
        )

    def _load_pickle(self, pickled: Pickle) -> Estimator:
        # A newer library may load an old object and miss an attribute only later, so a copy is tried first.
        copy, width = (
            wrap_estimator(self._model, self._pickles.load_objects(pickled)),
            len(self.vectorizer.feature_hashes),
        )
        batch = np.zeros((self._batch_size, _INPUTS + self.vectorizer.width))
        batch[:, _WEIGHT], batch[:, _WIDTH] = 1, width
        copy.predict(batch[:, _INPUTS:], np.full(self._batch_size, width))
        self._train(copy, batch)
        return wrap_estimator(self._model, self._pickles.load_objects(pickled))

    def _fill_warmup(
        self, warmup: WarmupBuffer, rows: SparseRows, train_mask: Bools, labels: F64, weights: F64
    ) -> int:
        """Buffer training rows, train on them once the buffer is full, and return the next row index."""
        added = np.flatnonzero(train_mask)[: WARMUP_ROW_COUNT - len(warmup.labels)]
        self._warmup = warmup = WarmupBuffer(
            SparseRows.concatenate([warmup.rows, rows.take(added).compact()]),
            np.append(warmup.labels, labels[added]),
            np.append(warmup.weights, weights[added]),
        )
        if len(warmup.labels) < WARMUP_ROW_COUNT:
            return len(train_mask)
        self._warmup, mask = None, np.ones(WARMUP_ROW_COUNT, bool)
        self.vectorizer.transform(warmup.rows, mask)
        self._process_rows(
            self.vectorizer.transform(warmup.rows, ~mask), ~mask, mask, warmup.labels, warmup.weights
        )
        return int(added[-1]) + 1

    def _process_rows(
        self, dense: DenseRows, predict_mask: Bools, train_mask: Bools, labels: F64, weights: F64
    ) -> F64:
        estimator, start = self.require_estimator(), 0
        predictions = np.full((len(labels), estimator.output_width), np.nan)
        # An input that a row introduces must not affect its prediction, since sampling depends on the label.
        inputs = dense.values * (np.arange(self.vectorizer.width) < dense.widths_before[:, None])
        for row in np.flatnonzero(train_mask).tolist():
            header = labels[row], weights[row], dense.widths_after[row]
            self._training_buffer.append(np.concatenate([header, dense.values[row]]))
            if len(self._training_buffer) == self._batch_size:
                indices, start = start + np.flatnonzero(predict_mask[start : row + 1]), row + 1
                predictions[indices] = self._predict(inputs[indices], dense.widths_before[indices])
                self._train(estimator, np.array(self._training_buffer))
                self._training_buffer, self._is_trained = [], True
        indices = start + np.flatnonzero(predict_mask[start:])
        predictions[indices] = self._predict(inputs[indices], dense.widths_before[indices])
        return predictions

    def _predict(self, inputs: F64, widths: I64) -> F64 | float:
        if not (self._is_trained and len(inputs)):
            return np.nan
        predictions = self.require_estimator().predict(inputs, widths)
        if not np.isfinite(predictions).all():
            raise ArithmeticError("a prediction is not a finite number")
        return predictions

    def _train(self, estimator: Estimator, batch: F64) -> None:
        weights = batch[:, _WEIGHT] if self._is_weighted else None
        estimator.train(batch[:, _INPUTS:], batch[:, _WIDTH].astype(np.int64), batch[:, _LABEL], weights)

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except TidemillError:
            raise
        except Exception as error:
            raise TidemillError(
                f"{self._model.class_} failed with {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check model.params, or choose another model.class."
            ) from error
