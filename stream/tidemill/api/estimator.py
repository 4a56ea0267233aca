"""The base class of the classifier and the regressor. Saved pickles contain this module's name."""

import abc
import fnmatch
import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tidemill.api.errors import InvalidInput
from tidemill.api.inputs import EventBatch, read_events
from tidemill.api.trainer import MATRIX_ONLY_MESSAGE, Trainer, read_weights
from tidemill.errors import UsageError
from tidemill.settings import Settings
from tidemill.settings.base import flatten_keys
from tidemill.settings.loading import AnyPath, SettingsArgument, combine_settings
from tidemill_models.learners.coefficients import LinearForm, NotLinearError
from tidemill_models.learners.explaining import linearize_columns
from tidemill_models.learners.protocol import Predictions, pad_classes
from tidemill_models.types import F64


def _import_class(module: str, name: str, fallback_base: type = object) -> Any:
    """Return class `name` of `module`, or an empty substitute if its library is not installed."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return type(name, (fallback_base,), {})
    return getattr(importlib.import_module(module), name)


# Both libraries recognise an estimator by its base class, so duck typing is not enough.
RiverClassifier = _import_class("river.base", "Classifier")
RiverRegressor = _import_class("river.base", "Regressor")
BaseEstimator = _import_class("sklearn.base", "BaseEstimator")
ClassifierMixin = _import_class("sklearn.base", "ClassifierMixin")
RegressorMixin = _import_class("sklearn.base", "RegressorMixin")
NotFittedError = _import_class("sklearn.exceptions", "NotFittedError", ValueError)
DataConversionWarning = _import_class("sklearn.exceptions", "DataConversionWarning", UserWarning)

_COLUMN_LISTS = ("categorical", "text", "ignore")
_SETTING_BY_ARGUMENT = {
    **{name: f"model.{name}" for name in ("kind", "l1", "l2")},
    **{name: f"features.{name}" for name in ("bits", "numeric", "crosses")},
    **{name: f"data.{name}" for name in (*_COLUMN_LISTS, "positive")},
    "sampler": "sampler.kind",
    "seed": "engine.seed",
}
_SUPPORTED_SETTINGS = (
    *_SETTING_BY_ARGUMENT.values(),
    *("model.*", "sampler.*", "features.*", "input.max_*"),
    *("data.label", "data.id", "data.time", "data.features", "data.sensitive"),
)
_RENAMED_ATTRIBUTES = {"_opening": "_warmup_buffer", "_least": "_min_label"}
"""Maps the attribute names in older pickles to the current ones."""
_NO_ROWS_MESSAGE = "X has no rows."


@dataclass(frozen=True)
class _Shape:
    """The first batch's columns, to which a later array's columns are matched by position."""

    names: Sequence[str] | None
    width: int
    is_positional: bool


class Estimator(BaseEstimator):  # type: ignore[misc, valid-type]
    """An argument left as None takes its value from `settings`, or else the default of its setting."""

    _trainer: Trainer | None = None
    _shape: _Shape | None = None

    def __init__(
        self,
        kind: str | None = None,
        *,
        l1: float | Sequence[float] | str | None = None,
        l2: float | None = None,
        bits: int | None = None,
        numeric: str | None = None,
        crosses: Sequence[tuple[str, str]] | None = None,
        categorical: Sequence[str | int] | None = None,
        text: Sequence[str | int] | None = None,
        ignore: Sequence[str | int] | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        settings: SettingsArgument = None,
    ) -> None:
        self.kind, self.l1, self.l2 = kind, l1, l2
        self.bits, self.numeric, self.crosses = bits, numeric, crosses
        self.categorical, self.text, self.ignore = categorical, text, ignore
        self.seed, self.shuffle, self.settings = seed, shuffle, settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()})

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """River's name for `partial_fit`, with row weights `w`."""
        self._learn_batch(read_events(X), y, w)
        if self._trainer:
            self._trainer.is_streaming = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Reset the model and train on each row of `X` once, in a seeded random order if `shuffle` is set."""
        events = read_events(X)
        if not events.row_count:
            raise InvalidInput(_NO_ROWS_MESSAGE)
        if events.width == 0:
            shape = events.row_count, 0
            raise InvalidInput(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
        if not read_weights(sample_weight, events.row_count).any():
            raise InvalidInput("Every weight in sample_weight is zero.")
        self._reset()
        self._learn_batch(events, y, sample_weight, shuffle=self.shuffle)
        with self._get_trainer().flush_and_lock():
            return self

    def predict_interval(self, X: Any) -> F64:
        """Return each prediction's 95% interval, with shape (rows, 2). Requires `model.error_bars`."""
        extras = self._predict_batch(X).extra_columns
        if "lower" not in extras:
            raise UsageError('Intervals need settings={"model.error_bars": "bootstrap"}, or "divide".')
        return np.column_stack([extras["lower"], extras["upper"]])

    def heaviest(self, count: int = 20) -> list[dict[str, Any]]:
        """Return the names and weights of the `count` most important features with non-zero weights."""
        trainer = self._get_trainer()
        with trainer.flush_and_lock():
            return trainer.predictor.get_top_features(count)

    @property
    def coef_(self) -> F64:
        """The margin's slope per unit of each input column, in scikit-learn's shape. 0 if not numeric."""
        return np.asarray(self._arrange_heads(self._linearize()[0]))

    @property
    def intercept_(self) -> Any:
        """The margin where every numeric column is 0, without the effects of other columns."""
        return self._arrange_heads(self._linearize()[1])

    def save(self, directory: AnyPath) -> None:
        """Write a new run directory, for `tidemill.load`, `predict`, `serve`, `export` and `--from`."""
        from tidemill.api.saving import save_trainer

        save_trainer(self._get_trainer(), Path(directory), *self._describe_labels())

    def __sklearn_is_fitted__(self) -> bool:
        return self._trainer is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @abc.abstractmethod
    def _encode_labels(self, labels: Any) -> F64:
        """Return the learner's value for each of `labels`. The first call creates the trainer."""

    def _describe_labels(self) -> tuple[Settings, list[str]]:
        """Return the settings and the softmax classes with which a run encodes labels as this does."""
        return self._get_trainer().settings, []

    def _arrange_heads(self, values: F64) -> Any:
        """Return `values`, whose first axis is the learner's heads, in scikit-learn's shape."""
        return values[0]

    def _linearize(self) -> tuple[F64, F64]:
        """Return the slopes, with shape (heads, input columns), and the intercepts."""
        if (trainer := self._trainer) is None:
            raise AttributeError(f"This {type(self).__name__} has no coefficients because it is not fitted.")
        with trainer.flush_and_lock():
            try:
                form = LinearForm(trainer.learner)
            except NotLinearError as error:
                raise AttributeError(f"This {type(self).__name__} has no coefficients: {error}.") from None
            encoder, shape = trainer.encoder, self._shape
            slopes, intercepts = linearize_columns(encoder, form)
            if shape and shape.names is None:
                terms = form.get_terms(trainer.hash_matrix_columns(shape.width))
                return terms.weights.sum(axis=2).T, intercepts
            names = shape.names if shape and shape.names else sorted(encoder.column_names)
            indices = [encoder.get_column_index(name, register=False) for name in names]
        return np.pad(slopes, ((0, 0), (0, 1)))[:, [-1 if i is None else i for i in indices]], intercepts

    def _reset(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") or name in ("_trainer", "_shape")]:
            delattr(self, name)

    def _get_settings(self, overrides: Mapping[str, Any] | None = None) -> Settings:
        """Return the constructor's arguments as settings, with `overrides` inferred from the labels."""
        arguments = {}
        for name, key in _SETTING_BY_ARGUMENT.items():
            value: Any = getattr(self, name, None)
            value = value.tolist() if hasattr(value, "tolist") else value
            is_column_list = name in _COLUMN_LISTS and isinstance(value, list | tuple | set | range)
            arguments[key] = list(map(str, value)) if is_column_list else value
        settings = combine_settings(
            None, self.settings, arguments | dict(overrides or {}), use_environment=False
        )
        for key in flatten_keys(settings.model_dump(exclude_defaults=True)):
            if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _SUPPORTED_SETTINGS):
                raise UsageError(f"The setting {key} applies only to a run, not to an estimator.")
        return settings

    def _get_trainer(self) -> Trainer:
        if self._trainer is None:
            name = type(self).__name__
            raise NotFittedError(f"This {name} is not fitted. Call fit, partial_fit or learn_one first.")
        return self._trainer

    def _learn_batch(self, events: EventBatch, y: Any, sample_weight: Any, *, shuffle: bool = False) -> None:
        if batch := self._prepare_batch(events, y, sample_weight, shuffle):
            trainer, (events, chunks, labels, weights) = self._get_trainer(), batch
            if shuffle or not trainer.buffer_array(events, labels, weights):
                learn_chunks = trainer.learn_records if events.width is None else trainer.learn_tables
                learn_chunks(chunks, labels, weights)

    def _predict_and_learn(self, X: Any, y: Any, sample_weight: Any) -> F64:
        batch = self._prepare_batch(read_events(X), y, sample_weight, shuffle=False)
        if batch is None:
            raise InvalidInput(_NO_ROWS_MESSAGE)
        trainer, (_, chunks, labels, weights) = self._get_trainer(), batch
        tables = [table for chunk in chunks for table in trainer.iter_tables(chunk)]
        predictions: list[F64] = []
        trainer.learn_tables(tables, labels, weights, predictions)
        with trainer.flush_and_lock():
            return np.concatenate(pad_classes(predictions))

    def _prepare_batch(
        self, events: EventBatch, y: Any, sample_weight: Any, shuffle: bool
    ) -> tuple[EventBatch, Any, F64, F64] | None:
        """Return the aligned `events` with their chunks, labels and weights, or None if there are no rows."""
        events, order = self._align_columns(events) if events.row_count else events, None
        labels, weights = _read_labels(y, events.row_count), read_weights(sample_weight, events.row_count)
        if not events.row_count:
            return None
        if shuffle:
            order = np.random.default_rng(self._get_settings().engine.seed).permutation(events.row_count)
            labels, weights = labels[order], weights[order]
        labels, trainer = self._encode_labels(labels), self._get_trainer()
        if self._shape is None and events.width is not None:
            self._shape = _Shape(events.names, events.width, events.is_positional)
            self.n_features_in_, trainer.accepts_records = events.width, events.names is not None
            if not events.is_positional:
                self.feature_names_in_ = np.array(events.names, object)
        chunks = events.iter_chunks(trainer.settings.input, order, is_first=not trainer.encoder.position)
        return events, chunks, labels, weights

    def _predict_batch(self, X: Any, *, is_live: bool = False) -> Predictions:
        trainer, events = self._get_trainer(), self._align_columns(read_events(X))
        with trainer.flush_and_lock():
            events.require_any_column(trainer.encoder.column_names)
            predict = trainer.predict_live if is_live else trainer.predict_chunks
            return predict(events.iter_chunks(trainer.settings.input))

    def _align_columns(self, events: EventBatch) -> EventBatch:
        """Named columns match by name. An array's columns take the names of the first batch's."""
        shape, name = self._shape, type(self).__name__
        if shape is None:
            return events
        if shape.names is None and not events.is_positional:
            raise InvalidInput(MATRIX_ONLY_MESSAGE)
        if events.is_positional and events.width != shape.width:
            raise InvalidInput(
                f"X has {events.width} features, but {name} is expecting {shape.width} features as input."
            )
        matches_array = shape.is_positional and events.width == shape.width
        if events.is_positional or (matches_array and not events.has_any_column(shape.names or ())):
            return replace(events, names=shape.names)
        return events

    def _build_series(self, X: Any, values: Any) -> Any:
        from river.utils import dataframe

        return dataframe.to_native_series(values, name=None, like=dataframe.into_frame(X))


def _read_labels(y: Any, row_count: int) -> Any:
    """Return `y` as an array of shape (`row_count`,). scikit-learn's checks match on these messages."""
    if y is None:
        raise InvalidInput("Learning requires y to be passed, but the target y is None.")
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. It was flattened."
        warnings.warn(message, DataConversionWarning, stacklevel=5)
        labels = labels[:, 0]
    if labels.shape != (row_count,):
        raise InvalidInput(f"y should be a 1d array of {row_count:,} labels, but has shape {labels.shape}.")
    if labels.dtype.kind == "c":
        raise InvalidInput("Complex data not supported.")
    return labels
