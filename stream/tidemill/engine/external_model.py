"""A River or scikit-learn estimator as a model of a run."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tidemill.adapters.learner import Adapter
from tidemill.adapters.minibatch import MiniBatchEstimator
from tidemill.adapters.pickles import PickleStore
from tidemill.engine.factory import build_pilot
from tidemill.engine.model import ModelContext, PrequentialModel
from tidemill.engine.predictor import HashedPredictor
from tidemill.errors import TidemillError, UsageError
from tidemill.protocols import Predictor
from tidemill.schema.random_streams import RandomStream
from tidemill.settings.learning import ModelSettings, SamplerSettings
from tidemill.steps import JsonObject
from tidemill_models.features import names as name_table
from tidemill_models.learners.protocol import LearnerBatch
from tidemill_models.randomness import draw_uniforms
from tidemill_models.sampling.reservoir import Reservoir
from tidemill_models.types import State

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExternalPredictor(HashedPredictor):
    estimator: MiniBatchEstimator
    includes_pilot: bool
    """Whether the pilot's margin is part of the prediction."""

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        raise UsageError("A River or scikit-learn model has no contributions.")

    def get_top_features(self, count: int) -> list[JsonObject]:
        """Return a tree's importances, or else the pilot's weights if the prediction includes them."""
        encoder, features = self.encoder, []
        for key, importance in self.estimator.get_importances():
            if (entry := name_table.find_entry(encoder.feature_names, key)) is not None:
                name = name_table.format_feature_name(entry, encoder.feature_names, encoder.column_names)
                column = encoder.column_names[entry["column"]]
                features.append(
                    {"feature": name, "column": column, "weight": importance, "importance": importance}
                )
        return features[:count] or (super().get_top_features(count) if self.includes_pilot else [])

    def get_curves(self, count: int) -> list[JsonObject]:
        return []


class ExternalModel(PrequentialModel):
    """An estimator whose pickle no longer loads is retrained on the snapshot's sample."""

    learner: Adapter

    def __init__(
        self, model: ModelSettings, sampler: SamplerSettings, context: ModelContext, queue_name: str
    ) -> None:
        settings = context.settings
        if model.resolved_target == "none" and (settings.data.label or settings.labels.window):
            raise UsageError(
                f"{model.class_} learns with no labels. Omit --label, and put the column in data.ignore."
            )
        self._class_name, self._sampler, self._seed = model.class_, sampler, settings.engine.seed
        pickles = PickleStore(context.directory, trust_pickle=context.trust_pickle)
        self.estimator = MiniBatchEstimator(model, settings, context.preprocessor.encoder, pickles)
        learner = Adapter(self.estimator, build_pilot(model.task, settings), model, sampler, self._seed)
        super().__init__(learner, context, queue_name)

    def get_predictor(self) -> Predictor:
        shared = self._preprocessor
        return ExternalPredictor(
            *(shared.columns, shared.encoder, self.learner, shared.label_encoder.classes),
            estimator=self.estimator,
            includes_pilot=self._sampler.kind == "local",
        )

    def check_loaded(self) -> None:
        self.estimator.require_estimator()

    def restore_weights(self, state: State, sample_state: State) -> None:
        super().restore_weights(state, sample_state)
        if (error := self.estimator.load_error) and self.estimator.reset():
            log.warning(
                "The saved %s cannot be used (%s: %s), so it was rebuilt from %s rows of the stored sample.",
                *(self._class_name, type(error).__name__, error, f"{self._retrain(sample_state):,}"),
            )

    def _retrain(self, sample_state: State) -> int:
        """Train on the stored sample, resampled to the sampler's class balance. Return the row count."""
        sample, shared = Reservoir(sample_state["size"]), self._preprocessor
        sample.set_state(sample_state)
        table, metadata = sample.get_contents()
        if not len(metadata):
            raise TidemillError(
                f"The saved {self._class_name} cannot be used, and there is no stored sample to rebuild it "
                "from. Install the library version that saved it, or start a new run."
            )
        rows = shared.encoder.encode(shared.columns.select_features(table), learn=False).rows
        labels, weights = metadata["label"], metadata["row_weight"]
        frequencies = np.divide(
            sample.get_corrections()[1], weights, out=np.zeros(len(labels)), where=weights > 0
        )
        if self.learner.task == "binary":
            pilot_predictions = self.learner.active_member.predict_and_learn(
                LearnerBatch.from_rows(rows)
            ).predictions
            frequencies *= np.where(labels == 1, *self.learner.get_acceptances(pilot_predictions))
        seed, total = RandomStream.REBUILD.derive_seed(self._seed), frequencies.sum()
        count = min(len(labels), int(total))
        indices = np.searchsorted(np.cumsum(frequencies), (np.arange(count) + 0.5) * total / max(count, 1))
        indices = indices[np.argsort(draw_uniforms(seed, np.arange(count)))]
        mask = np.ones(count, bool)
        self.estimator.predict_and_learn(rows.take(indices), ~mask, mask, labels[indices], weights[indices])
        return count
