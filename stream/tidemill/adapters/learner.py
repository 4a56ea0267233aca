"""An external estimator as a `Learner`, with sampling and its bias correction."""

import numpy as np

from tidemill.adapters.minibatch import MiniBatchEstimator
from tidemill.schema.random_streams import RandomStream
from tidemill.settings.learning import ModelSettings, SamplerSettings
from tidemill_models.learners.calibration import Calibration, to_log_odds, to_probabilities
from tidemill_models.learners.ensembles import Ensemble
from tidemill_models.learners.protocol import Learner, LearnerBatch, Predictions
from tidemill_models.randomness import draw_uniforms
from tidemill_models.sampling.acceptance import Sampler, compute_acceptances
from tidemill_models.types import F64, Bools, State

_BASE_MARGIN, _CONSTANT, _LOG_ODDS_RESIDUAL, _EXPECTED_MARGIN = range(4)
"""The columns of the prediction cache: the log-odds without the estimator, then the calibration features."""
_MAX_RESIDUALS = {"none": 10.0, "case-control": 5.0, "local": 4.0}
"""Limits by sampler kind. A sample is balanced, so extreme log-odds there come only from small leaves."""
_PILOT_FRACTION = 0.05
"""The pilot's weight in multiclass probabilities, so that no known class has probability 0."""


class Adapter(Ensemble):
    """`pilot` trains on every row, and `estimator` on the sampled ones, whose log-odds are log(a1/a0) high.

    Subtracting that offset adds the pilot's log-odds back, for `local` with c up to 1. It is valid for any
    acceptance probabilities, and needs no row weights, which few estimators support.
    """

    def __init__(
        self,
        estimator: MiniBatchEstimator,
        pilot: Learner,
        model: ModelSettings,
        sampler: SamplerSettings,
        seed: int,
    ) -> None:
        super().__init__([pilot])
        self.estimator, self._target, self._sampler = estimator, model.resolved_target, sampler
        self._seed = RandomStream.SAMPLER.derive_seed(seed)
        self._calibration = Calibration(3) if model.calibrate else None
        self._row_count = self._positive_count = 0

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        train_mask = ~np.isnan(batch.labels) & (batch.weights > 0)
        # The estimator predicts each event once, even if its label arrives later.
        predict_mask = np.zeros(len(train_mask), bool)
        predict_mask[np.unique(batch.cache_indices, return_index=True)[1]] = True
        predict_mask &= np.isnan(batch.prediction_cache[batch.cache_indices, _BASE_MARGIN])
        if self._target == "binary":
            return self._process_binary(batch, predict_mask, train_mask)
        outputs = self.estimator.predict_and_learn(
            batch.rows, predict_mask, train_mask, batch.labels, batch.weights
        )
        batch.prediction_cache[batch.cache_indices, _BASE_MARGIN] = 0
        acceptances = train_mask.astype(float)
        if self._target == "none":
            components = np.nan_to_num(outputs).T.copy()
            columns = {f"component_{number}": values for number, values in enumerate(components, 1)}
            return Predictions(components[0], components[0], acceptances, columns if len(columns) > 1 else {})
        pilot_result = self.active_member.predict_and_learn(batch.with_empty_cache())
        if self._target == "classes":
            blended = self._blend_class_probabilities(outputs, pilot_result.predictions)
            return Predictions(np.log(np.maximum(blended.max(axis=1), 1e-7)), blended, acceptances)
        predictions = np.where(np.isnan(outputs[:, 0]), pilot_result.margins, outputs[:, 0])
        return Predictions(predictions, predictions, acceptances)

    def get_acceptances(self, pilots: F64, base_rates: F64 | None = None) -> tuple[F64, F64]:
        """Return each row's acceptance probability as a positive and as a negative, given `pilots`.

        `base_rates` default to the rate of positives so far.
        """
        settings, ones = self._sampler, np.ones(len(pilots))
        if settings.kind == "none":
            return ones, ones
        if base_rates is None:
            base_rates = np.full(len(pilots), (self._positive_count + 0.5) / (self._row_count + 1))
        rate = settings.c if settings.kind == "local" else settings.negatives_per_positive
        sampler = Sampler(settings.kind, rate).to_record()
        if_positive = compute_acceptances(sampler, pilots, ones, base_rates)[0]
        return if_positive, compute_acceptances(sampler, pilots, np.zeros(len(pilots)), base_rates)[0]

    def count_nonzero_weights(self) -> int:
        return len(self.estimator.vectorizer.feature_hashes)

    def get_state(self) -> State:
        return super().get_state() | {
            "pupil": self.estimator.get_state(),
            "calibration": self._calibration and self._calibration.get_state(),
            "seen": self._row_count,
            "positives": self._positive_count,
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.estimator.set_state(state["pupil"])
        self._row_count, self._positive_count = state["seen"], state["positives"]
        if self._calibration:
            self._calibration.set_state(state["calibration"])

    def _process_binary(self, batch: LearnerBatch, predict_mask: Bools, train_mask: Bools) -> Predictions:
        sampler, positive_mask = self._sampler, train_mask & (batch.labels == 1)
        row_counts = self._row_count + np.cumsum(train_mask) - train_mask
        positive_counts = self._positive_count + np.cumsum(positive_mask) - positive_mask
        base_rates = (positive_counts + 0.5) / (row_counts + 1)
        self._row_count += int(train_mask.sum())
        self._positive_count += int(positive_mask.sum())
        # The estimator skips the warm-up rows, whose class balance differs from that of the sampled rows.
        warmed_up_mask = (row_counts >= sampler.warm_up) | (sampler.kind == "none")
        frozen_mask = warmed_up_mask & (sampler.kind == "local" and sampler.pilot == "frozen")
        pilot_batch = batch.with_empty_cache()._replace(labels=np.where(frozen_mask, np.nan, batch.labels))
        pilot_margins = to_log_odds(self.active_member.predict_and_learn(pilot_batch).predictions)
        if_positive, if_negative = self.get_acceptances(to_probabilities(pilot_margins), base_rates)
        acceptances = np.where(positive_mask, if_positive, if_negative)
        sampled_mask = (
            train_mask & warmed_up_mask & (draw_uniforms(self._seed, batch.positions) < acceptances)
        )
        outputs = self.estimator.predict_and_learn(
            batch.rows, predict_mask, sampled_mask, batch.labels, batch.weights
        )[:, 0]

        base_margins = pilot_margins if sampler.kind == "local" else to_log_odds(base_rates)
        expected_margins = base_margins + np.log(if_positive / if_negative)
        limit = _MAX_RESIDUALS[sampler.kind] if self._calibration else np.inf
        residuals = np.clip(outputs - expected_margins, -limit, limit)
        entries = np.column_stack([base_margins, np.ones(len(outputs)), residuals, expected_margins])
        entries[:, _EXPECTED_MARGIN] *= sampler.kind == "local"
        untrained_mask = np.isnan(outputs)
        entries[untrained_mask], entries[untrained_mask, _BASE_MARGIN] = 0, pilot_margins[untrained_mask]
        batch.prediction_cache[batch.cache_indices[predict_mask], : entries.shape[1]] = entries[predict_mask]
        margins = self._calibrate_margins(batch)
        return Predictions(margins, to_probabilities(margins), acceptances * sampled_mask)

    def _blend_class_probabilities(self, outputs: F64, pilots: F64) -> F64:
        """Restrict `outputs` to the classes seen so far, which are those in `pilots`, and blend the two."""
        class_count = pilots.shape[1]
        # The rounding of a sum depends on its length, so pad to a fixed width.
        pilots = np.pad(pilots, ((0, 0), (0, outputs.shape[1] - class_count)))
        masked = np.nan_to_num(outputs) * (pilots > 0)
        totals = masked.sum(axis=1, keepdims=True)
        normalised = np.divide(masked, totals, out=pilots.copy(), where=totals > 0)
        blended: F64 = normalised + (pilots - normalised) * _PILOT_FRACTION * bool(self._calibration)
        return blended[:, :class_count].copy()

    def _calibrate_margins(self, batch: LearnerBatch) -> F64:
        """A late label is compared with the estimator's output that was cached at prediction time."""
        cached = batch.prediction_cache[batch.cache_indices].astype(float)
        if self._calibration is None:
            return np.asarray(cached[:, _BASE_MARGIN] + cached[:, _LOG_ODDS_RESIDUAL])
        features = np.ascontiguousarray(cached[:, _CONSTANT : _EXPECTED_MARGIN + 1])
        return self._calibration.predict_and_learn(
            cached[:, _BASE_MARGIN], features, batch.labels, batch.weights
        )
