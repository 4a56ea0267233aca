"""The binary and multiclass estimator. Saved pickles contain this module's name."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tidemill.api.classes import (
    Classes,
    NotBinaryError,
    are_boolean_labels,
    factorize_labels,
    sort_labels,
    validate_label,
)
from tidemill.api.estimator import ClassifierMixin, Estimator, RiverClassifier
from tidemill.api.inputs import read_events
from tidemill.api.records import serialize_event
from tidemill.api.trainer import Trainer
from tidemill.errors import UsageError
from tidemill.settings import Settings
from tidemill.settings.loading import SettingsArgument
from tidemill_models.types import F64

_KINDS = ("logistic", "softmax", "svm", "fm")
_WARMUP_ROW_COUNT = 1000
_MIN_PROBABILITY = 1e-300


class Classifier(ClassifierMixin, Estimator, RiverClassifier):  # type: ignore[misc]
    """An online classifier for raw events, for use alone, in River or in scikit-learn.

    `kind` is `logistic`, `softmax`, `svm` or `fm`. The default is `logistic` for labels such as 0/1 or
    true/false, and `softmax` for others. Each other argument is the setting of that name, and `settings`
    takes any further ones.

    >>> model = Classifier()
    >>> for visit in range(300):
    ...     model.learn_one({"page": "ab"[visit % 2], "seconds": visit % 7}, visit % 2 == 1)
    >>> model.predict_one({"page": "b", "seconds": 3})
    True
    """

    _classes: Classes = Classes(0)
    _warmup_buffer: list[tuple[bytes, Any, float]] | None = None
    """The first `learn_one` events, which are replayed into a softmax model if a third class appears."""

    def __init__(
        self,
        kind: str | None = None,
        *,
        l1: float | Sequence[float] | str | None = None,
        l2: float | None = None,
        sampler: str | None = None,
        positive: str | int | float | bool | None = None,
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
        super().__init__(kind, l1=l1, l2=l2, bits=bits, numeric=numeric, seed=seed, settings=settings)
        self.crosses, self.categorical, self.text, self.ignore = crosses, categorical, text, ignore
        self.sampler, self.positive, self.shuffle = sampler, positive, shuffle

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes, in the order of the columns of `predict_proba`."""
        if self._trainer is None:
            raise AttributeError("This Classifier has no classes_ because it is not fitted.")
        labels = self._classes.get_sorted_classes()[0]
        return np.array(labels, object if len({isinstance(label, str) for label in labels}) > 1 else None)

    def learn_one(self, x: Mapping[Any, Any], y: Any, w: float = 1.0) -> None:
        """Train on event `x` with label `y` and weight `w`. `x` is copied, so the caller may modify it."""
        code = self._classes.codes.get(y)
        if code is None:
            code = self._encode_classes([validate_label(y)])[0]
        trainer: Any = self._trainer
        record = serialize_event(x, trainer.max_record_bytes)
        trainer.learn_record(record, code, w)
        if self._warmup_buffer is not None:
            self._warmup_buffer.append((record, y, w))
            if len(self._warmup_buffer) > _WARMUP_ROW_COUNT:
                self._warmup_buffer = None

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Continue training on the rows of `X`, in order. Pass `classes` if the first `y` may lack some."""
        events = read_events(X)
        if classes is not None:
            declared = list(dict.fromkeys(map(validate_label, classes)))
            if self._trainer is None:
                self._create_trainer(declared)
            if self._classes.is_binary:
                self._classes.encode_labels(declared)
            else:
                self._classes.declared = declared
        self._learn_batch(events, y, sample_weight)
        return self

    def progressive(self, X: Any, y: Any, sample_weight: Any = None) -> F64:
        """Like `partial_fit`, but return each row's class probabilities from just before training on it."""
        return self._order_by_class(self._predict_and_learn(X, y, sample_weight))

    def predict_proba(self, X: Any) -> F64:
        """Return the probabilities for `X`, with shape (rows, `len(classes_)`)."""
        return self._order_by_class(self._predict_batch(X).predictions)

    def predict_log_proba(self, X: Any) -> F64:
        return np.log(np.maximum(self.predict_proba(X), _MIN_PROBABILITY))

    def decision_function(self, X: Any) -> F64:
        """Return the log-odds of the second of two classes or, with more, each class's log-probability."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class for each row of `X`."""
        indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[indices])

    def predict_proba_one(self, x: Mapping[Any, Any]) -> dict[Any, float]:
        """Return each class's probability for event `x`."""
        trainer, labels = self._trainer, self._classes.names
        if trainer is None:
            return {} if self._multiclass or self.positive is not None else {False: 0.5, True: 0.5}
        prediction = trainer.predict_record(serialize_event(x, trainer.max_record_bytes))
        if self._classes.is_binary:
            return {labels[0]: 1 - prediction, labels[1]: prediction}
        return dict.fromkeys(labels, 0.0) | dict(zip(labels, prediction, strict=False))

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """Return the most probable class for event `x`, or None before any training."""
        probabilities = self.predict_proba_one(x) if self._trainer else {}
        return max(probabilities, key=probabilities.__getitem__, default=None)

    def predict_many(self, X: Any) -> Any:
        """River's form of `predict`: return a series of the same library as the data frame `X`."""
        if not self._trainer:
            return self._build_series(X, [None] * len(X))
        return self._build_series(X, self.classes_[self._predict_live(X).argmax(axis=1)])

    def predict_proba_many(self, X: Any) -> Any:
        """River's form of `predict_proba`: return a data frame with a column for each class."""
        from river.utils import dataframe

        if self._trainer:
            columns = dict(zip(self.classes_.tolist(), self._predict_live(X).T, strict=True))
        else:
            columns = {label: np.full(len(X), prior) for label, prior in self.predict_proba_one({}).items()}
        return dataframe.to_native_frame(columns, like=dataframe.into_frame(X))

    def _predict_live(self, X: Any) -> F64:
        return self._order_by_class(self._predict_batch(X, is_live=True).predictions)

    def heaviest(self, count: int = 20) -> list[dict[str, Any]]:
        features, labels = super().heaviest(count), self._classes.names
        return [
            entry | {"class": labels[entry["class"]]} if "class" in entry else entry for entry in features
        ]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        infers_kind = self.kind is None and self.sampler is None and self.positive is None
        tags.classifier_tags.multi_class = infers_kind or self.kind == "softmax"
        return tags

    @property
    def _multiclass(self) -> bool:
        return not self._classes.is_binary if self._trainer else self._get_settings().model.kind == "softmax"

    def _order_by_class(self, predictions: F64) -> F64:
        codes = self._classes.get_sorted_classes()[1]
        if len(codes) == 1:
            return np.ones((len(predictions), 1))
        if predictions.ndim == 1:
            return np.column_stack([1 - predictions, predictions])[:, codes]
        # Pad with zero columns for untrained classes, and one more for unseen classes (code -1).
        untrained_count = max(len(self._classes.names) - predictions.shape[1], 0)
        return np.pad(predictions, ((0, 0), (0, untrained_count + 1)))[:, codes]

    def _arrange_heads(self, values: F64) -> F64:
        codes, zeros = self._classes.get_sorted_classes()[1], np.zeros_like(values[:1])
        if self._classes.is_binary:
            return -values if codes == [1, 0] else values
        # The last row is for the classes that have not been learned.
        rows = np.concatenate([values, zeros])[np.minimum(codes, len(values))]
        return rows[1:] - rows[:1] if len(rows) == 2 else rows

    def _describe_labels(self) -> tuple[Settings, list[str]]:
        settings, names = self._get_trainer().settings, self._classes.names
        if not self._classes.is_binary:
            classes = [str(name).strip().removesuffix(".0") for name in names]
            if len({name.casefold() for name in classes}) < len(classes):
                raise UsageError("A run ignores the case and padding of labels, so two classes would merge.")
            return settings, classes
        if settings.data.positive is not None or not self._classes.has_named_positive:
            return settings, []
        data = settings.data.model_copy(update={"positive": str(names[1])})
        return settings.model_copy(update={"data": data}), []

    def _reset(self) -> None:
        super()._reset()
        self._classes, self._warmup_buffer = Classifier._classes, None

    def _encode_labels(self, labels: Any) -> F64:
        unique_labels, indices = factorize_labels(labels)
        codes: F64 = np.array(self._encode_classes(unique_labels))[indices]
        self._warmup_buffer = None
        return codes

    def _encode_classes(self, labels: list[Any]) -> list[float]:
        if self._trainer is None:
            self._create_trainer(labels)
        try:
            return self._classes.encode_labels(labels)
        except NotBinaryError:
            if (events := self._warmup_buffer) is None:
                raise
        self._create_trainer([*self._classes.codes, *labels])
        for record, label, weight in events:
            code = self._classes.encode_labels([validate_label(label)])[0]
            self._get_trainer().learn_record(record, code, weight)
        return self._classes.encode_labels(labels)

    def _create_trainer(self, labels: list[Any]) -> None:
        """Select the model kind from the settings and the first `labels`."""
        settings = self._get_settings()
        model, positive, is_boolean = settings.model, settings.data.positive, are_boolean_labels(labels)
        needs_binary = settings.sampler.kind != "none" or model.error_bars != "none" or positive is not None
        infers_kind = "kind" not in model.model_fields_set and not needs_binary
        kind = "softmax" if infers_kind and not is_boolean else model.kind
        if kind not in _KINDS or model.target == "number":
            raise UsageError(
                f"A Classifier's kind is one of {', '.join(_KINDS)}, with class labels; got kind={kind!r} "
                f"and model.target={model.target!r}. For numbers, use a Regressor."
            )
        if kind == "softmax":
            classes = Classes(model.max_classes)
        else:
            infers_positive = positive is None and not is_boolean and len(labels) == 2
            classes = Classes(None, sort_labels(labels)[1] if infers_positive else positive)
            classes.encode_labels(labels)
        self._trainer = Trainer(self._get_settings({"model.kind": kind}))
        self._classes, self._warmup_buffer = classes, [] if infers_kind and is_boolean else None
