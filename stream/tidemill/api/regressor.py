"""The estimator for numbers and counts. Saved pickles contain this module's name."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tidemill.api.classes import MISSING_LABEL_MESSAGE
from tidemill.api.errors import InvalidInput
from tidemill.api.estimator import Estimator, RegressorMixin, RiverRegressor
from tidemill.api.inputs import read_events
from tidemill.api.records import serialize_event
from tidemill.api.trainer import Trainer
from tidemill.errors import UsageError
from tidemill.schema.labels import LabelEncoder
from tidemill.settings import Settings
from tidemill_models.types import F64

_KINDS = ("linear", "poisson", "fm")
_MAX_FAST_LABEL = 1e12
"""`learn_one` skips the validation of numeric labels up to this magnitude, which are always valid."""


class Regressor(RegressorMixin, Estimator, RiverRegressor):  # type: ignore[misc]
    """An online regressor for raw events, for use alone, in River or in scikit-learn.

    `kind` is `linear` (the default), `poisson` or `fm`. Each other argument is the setting of that name, and
    `settings` takes any further ones.

    >>> model = Regressor()
    >>> for day in range(300):
    ...     model.learn_one({"shop": "ab"[day % 2]}, 10 + 5 * (day % 2))
    >>> round(model.predict_one({"shop": "b"}))
    15
    """

    def learn_one(self, x: Mapping[Any, Any], y: float, w: float = 1.0) -> None:
        """Train on event `x` with label `y` and weight `w`. `x` is copied, so the caller may modify it."""
        if not (self._trainer and isinstance(y, (float, int)) and self._min_label <= y <= _MAX_FAST_LABEL):
            y = self._encode_labels(np.array([y]))[0]
        trainer: Any = self._trainer
        trainer.learn_record(serialize_event(x, trainer.max_record_bytes), y, w)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Continue training on the rows of `X`, in order."""
        self._learn_batch(read_events(X), y, sample_weight)
        return self

    def progressive(self, X: Any, y: Any, sample_weight: Any = None) -> F64:
        """Like `partial_fit`, but return each row's prediction from just before training on it."""
        return self._predict_and_learn(X, y, sample_weight)

    def predict(self, X: Any) -> F64:
        """Return the prediction for each row of `X`."""
        return self._predict_batch(X).predictions

    def predict_one(self, x: Mapping[Any, Any]) -> float:
        """Return the prediction for event `x`, or 0 before any training."""
        trainer = self._trainer
        return float(trainer.predict_record(serialize_event(x, trainer.max_record_bytes))) if trainer else 0.0

    def predict_many(self, X: Any) -> Any:
        """River's form of `predict`: return a series of the same library as the data frame `X`."""
        predictions = self._predict_batch(X, is_live=True).predictions if self._trainer else np.zeros(len(X))
        return self._build_series(X, predictions)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.kind == "poisson"
        return tags

    def _encode_labels(self, labels: Any) -> F64:
        trainer = self._trainer or Trainer(self._get_regression_settings())
        label_encoder = LabelEncoder(trainer.learner.task)
        is_numeric = labels.dtype.kind in "fiub"
        numbers = label_encoder.encode(
            pa.array(labels.astype(np.float64) if is_numeric else list(map(str, labels)))
        )
        if not np.isfinite(numbers).all():
            is_missing = np.isnan(numbers).any()
            raise InvalidInput(
                MISSING_LABEL_MESSAGE if is_missing else f"Invalid y: {label_encoder.error_message}."
            )
        self._trainer = trainer
        return numbers

    def _get_regression_settings(self) -> Settings:
        model = self._get_settings().model
        kind = model.kind if "kind" in model.model_fields_set else _KINDS[0]
        if kind not in _KINDS:
            raise UsageError(f"A Regressor's kind is one of {', '.join(_KINDS)}, not {kind!r}.")
        self._min_label = 0.0 if kind == "poisson" else -_MAX_FAST_LABEL
        return self._get_settings({"model.kind": kind, "model.target": "number" if kind == "fm" else None})
