"""A run's model, frozen."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill.api.errors import InvalidInput
from tidemill.api.inputs import SPARSE_COLUMN, Chunk, EventBatch, read_events
from tidemill.api.saving import open_snapshot_files, read_snapshot_files
from tidemill.api.scorer import Scorer
from tidemill.engine.outputs import get_prediction_columns
from tidemill.errors import UsageError
from tidemill.runtime.frozen import FrozenRun
from tidemill.settings import Settings
from tidemill.settings.loading import AnyPath
from tidemill.store.snapshots import split_version
from tidemill_models.types import F64


def load(run_directory: AnyPath, version: int | None = None) -> "Model":
    """Load a run directory's promoted model, or a kept version: `load("run", 5000)` or `load("run@5000")`."""
    directory = os.fspath(run_directory)
    run = FrozenRun(*(split_version(directory) if version is None else (directory, version)))
    return Model(run.require_trained(), read_snapshot_files(run))


def _restore_model(files: dict[str, bytes]) -> "Model":
    """Saved pickles contain this function's module and name."""
    return Model(open_snapshot_files(files), files)


class Model:
    """Predicts what `tidemill predict` does, and never changes. Threads may share it.

    `X` is a list of dicts, a pandas or Polars frame or an Arrow table, or a sparse matrix if the run learned
    from a libsvm file.
    """

    def __init__(self, run: FrozenRun, files: dict[str, bytes] | None = None) -> None:
        """`files` are those of the snapshot, kept for pickling because a live run may delete them."""
        self._run, self._scorer, self._files = run, Scorer(run.settings, run.get_predictor()), files

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_model, (self._files or read_snapshot_files(self._run),)

    def __repr__(self) -> str:
        return f"<tidemill.Model: {self.settings.model.kind}, version {self.version}>"

    @property
    def version(self) -> int:
        """The number of rows that the model had learned."""
        return self._run.header.version

    @property
    def settings(self) -> Settings:
        return self._run.settings

    @property
    def classes(self) -> list[str]:
        """For softmax, the class of each column of `predict_proba`."""
        return list(self._run.preprocessor.label_encoder.classes)

    def summary(self) -> dict[str, Any]:
        """Return the run's counts and metrics when this version was saved."""
        return dict(self._run.get_summary())

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each event's probability of the positive label, its number, or its most probable class."""
        return self.predict_columns(X)["prediction"]

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """Return the prediction for the single event `x`."""
        return self.predict([x]).tolist()[0]

    def predict_columns(self, X: Any) -> dict[str, NDArray[Any]]:
        """Return `prediction`, with `probability` for softmax, and `lower` and `upper` for error bars."""
        result = self._scorer.predict_chunks(self._split_chunks(X))
        columns = (
            get_prediction_columns(self._run.preprocessor.label_encoder, result.predictions)
            | result.extra_columns
        )
        return {name: np.asarray(column) for name, column in columns.items()}

    def predict_proba(self, X: Any) -> F64:
        """Return probabilities of shape (events, 2), or (events, classes) for softmax."""
        if (task := self.settings.model.task) not in ("binary", "classes"):
            raise UsageError("This model predicts a number, so it has no probabilities. Use predict.")
        predictions = self._scorer.predict_chunks(self._split_chunks(X)).predictions
        if task == "binary":
            return np.column_stack([1 - predictions, predictions])
        class_count = len(self.classes)
        return np.pad(predictions, ((0, 0), (0, class_count)))[:, :class_count]

    def contributions(self, X: Any, count: int = 5) -> list[list[dict[str, Any]]]:
        """Return, for each event, the `count` columns that add the most to its margin, with the amounts."""
        scorer, contributions = self._scorer, []
        for chunk in self._split_chunks(X):
            with scorer.lock:
                for table in scorer.iter_tables(chunk):
                    contributions += scorer.predictor.get_contributions(table, count)
        return contributions

    def heaviest(self, count: int = 20) -> list[dict[str, Any]]:
        """Return the `count` most important features, as `tidemill inspect` lists them."""
        return self._scorer.predictor.get_top_features(count)

    def _split_chunks(self, X: Any) -> Iterable[Chunk]:
        events, encoder = read_events(X), self._run.preprocessor.encoder
        if events.is_positional:
            if encoder.get_column_index(SPARSE_COLUMN, sparse=True, register=False) is None:
                raise InvalidInput("A run matches its columns by name. Give a data frame, a table or dicts.")
            events = EventBatch(events.data)
        events.require_any_column(encoder.column_names)
        return events.iter_chunks(self.settings.input)
