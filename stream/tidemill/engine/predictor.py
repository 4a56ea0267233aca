"""The implementations of `Predictor` for hashed linear models and fitted paths, and the base of wrappers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from tidemill.protocols import Predictor
from tidemill.schema.columns import ColumnSelector
from tidemill.steps import JsonObject
from tidemill_models.features.encoder import Encoder
from tidemill_models.learners import explaining
from tidemill_models.learners.protocol import Learner, LearnerBatch, Predictions

if TYPE_CHECKING:
    from tidemill.paths.fitted import FittedModel


@dataclass(frozen=True)
class HashedPredictor:
    """Scores with `learner` on hashed features. `classes` names the outputs of a softmax model."""

    columns: ColumnSelector
    encoder: Encoder
    learner: Learner
    classes: Sequence[str] = ()

    def predict(self, table: pa.RecordBatch) -> Predictions:
        rows = self.encoder.encode_frozen(self.columns.select_features(table)).rows
        return self.learner.predict_and_learn(LearnerBatch.for_serving(rows))

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        encoded = self.encoder.encode(self.columns.select_features(table), learn=False, trace=True)
        predictions = self.learner.predict_and_learn(LearnerBatch.for_serving(encoded.rows)).predictions
        return explaining.get_contributions(self.encoder, self.learner, encoded, predictions, count)

    def get_top_features(self, count: int) -> list[JsonObject]:
        return [
            feature | {"class": self.classes[feature["class"]]}
            if self.classes and "class" in feature
            else feature
            for feature in explaining.get_top_features(self.encoder, self.learner, count)
        ]

    def get_curves(self, count: int) -> list[JsonObject]:
        return explaining.get_curves(self.encoder, self.learner, count)

    def count_nonzeros(self) -> int:
        return self.learner.count_nonzero_weights()


@dataclass(frozen=True)
class PredictorWrapper:
    """Delegates to `predictor` whatever a subclass does not override."""

    predictor: Predictor

    def predict(self, table: pa.RecordBatch) -> Predictions:
        return self.predictor.predict(table)

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        return self.predictor.get_contributions(table, count)

    def get_top_features(self, count: int) -> list[JsonObject]:
        return self.predictor.get_top_features(count)

    def get_curves(self, count: int) -> list[JsonObject]:
        return self.predictor.get_curves(count)

    def count_nonzeros(self) -> int:
        return self.predictor.count_nonzeros()


@dataclass(frozen=True)
class AlertingPredictor(PredictorWrapper):
    """Adds the column `alert`."""

    threshold: float

    def predict(self, table: pa.RecordBatch) -> Predictions:
        result = self.predictor.predict(table)
        result.extra_columns["alert"] = result.predictions >= self.threshold
        return result


@dataclass(frozen=True)
class PathPredictor:
    """Scores with one `model` of a regularisation path."""

    columns: ColumnSelector
    model: "FittedModel"

    def predict(self, table: pa.RecordBatch) -> Predictions:
        return self.model.predict(self.columns.select_features(table))

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        return self.model.compute_contributions(self.columns.select_features(table), count)

    def get_top_features(self, count: int) -> list[JsonObject]:
        return self.model.get_top_features(count)

    def get_curves(self, count: int) -> list[JsonObject]:
        return self.model.get_curves(count)

    def count_nonzeros(self) -> int:
        return self.model.count_nonzeros()
