"""The frozen scoring function of a linear learner, as plain arrays.

For a row with n features of values x, the intercept included at x = 1, each head's margin is

    offset + sum over lanes of (weights . x) / sqrt(1 + variances . x^2 + prior * unseen / sqrt(n))

where unseen = prior_fractions . x^2. Lane weights and calibration are multiplied into `weights`.
"""

import math
from typing import NamedTuple

import numpy as np

from tidemill_models.learners import losses, margins, updates
from tidemill_models.learners.ensembles import Ensemble
from tidemill_models.learners.linear import LinearLearner, SoftmaxLearner
from tidemill_models.learners.packing import PackedEnsemble
from tidemill_models.learners.protocol import Learner
from tidemill_models.learners.simd import LANE_COUNT
from tidemill_models.learners.table import SLOT_SIZE, list_used_slots
from tidemill_models.types import F64, U32, Bools

_PROBIT_FACTOR = math.pi / 8
_LINKS = {"binary": "logit", "number": "identity", "count": "log", "classes": "softmax"}


class NotLinearError(ValueError):
    """The learner's predictions have no such form. The message gives the cause."""


class Terms(NamedTuple):
    weights: F64
    """Shape (features, heads, lanes). A model with no variances has all its weight in lane 0."""
    variances: F64
    """Shape (features, lanes), averaged over the heads."""
    prior_fractions: F64
    """Shape (features,): the fraction of heads that have not learned the feature."""


class LinearForm:
    """Reads the member of `learner` that makes frozen predictions."""

    def __init__(self, learner: Learner) -> None:
        self._packing = learner if isinstance(learner, PackedEnsemble) else None
        while isinstance(learner, Ensemble):
            learner = learner.active_member
        if not isinstance(learner, LinearLearner | SoftmaxLearner):
            raise NotLinearError("it is not a linear model")
        if isinstance(learner, LinearLearner) and learner.factor_table is not None:
            raise NotLinearError("model.kind=fm has a factorized term for every pair of features")
        self.learner, self.link, mixture = learner, _LINKS[learner.task], learner.frozen.mixtures[0]
        if not mixture["row_count"]:
            raise NotLinearError("it has learned no event, or none since it was saved by tidemill 0.1")
        if learner.is_held and learner.penalty is not None:
            counts = np.append(learner.penalty["row_count"], learner.frozen.penalties["row_count"])
            if np.ptp(counts // updates.HALVING_INTERVAL_ROWS):
                raise NotLinearError("its weights were rescaled during a run of one class that has not ended")
        self.head_count, self.offset, self._base_margin = 1, 0.0, 0.0
        self._lane_weights, loss = mixture["lane_weights"].astype(np.float64), losses.LOGISTIC
        if isinstance(learner, SoftmaxLearner):
            class_count = learner.get_coefficients(np.zeros(1, np.uint32)).shape[1]
            self.head_count = int(mixture["class_count"]) if learner.is_held else class_count
        else:
            records = learner.frozen.statistics if learner.is_held else learner.label_statistics
            statistics = records.view(np.recarray)[0]
            origin, self._base_margin = margins.get_offsets.py_func(statistics)  # type: ignore[attr-defined]
            self.offset = float(origin + self._base_margin * (1 - mixture["slope"]) + mixture["intercept"])
            self._lane_weights, loss = self._lane_weights * mixture["slope"], statistics["loss"]
        self._variance_factor = _PROBIT_FACTOR * bool(loss == losses.LOGISTIC and learner.penalty is None)
        self.prior = updates._PRIOR_VARIANCES * math.sqrt(updates._REFERENCE_WIDTH) * self._variance_factor

    def get_intercept(self) -> Terms:
        """Return the intercept as one feature. It excludes `offset`."""
        intercepts = self.learner.frozen.intercepts if self.learner.is_held else self.learner.intercepts
        slots = intercepts.reshape(1, -1, SLOT_SIZE)[:, : self.head_count].astype(np.float64)
        weights, variances = (slots[..., :LANE_COUNT] + self._base_margin), slots[..., LANE_COUNT:]
        weights *= self._lane_weights
        variances = np.where(variances == 0, updates._INTERCEPT_PRIOR_VARIANCE, variances).mean(axis=1)
        if not self._variance_factor:
            weights = _put_in_first_lane(weights.sum(axis=2))
        return Terms(weights, variances * self._variance_factor, np.zeros(1))

    def get_terms(self, feature_hashes: U32) -> Terms:
        count = len(feature_hashes)
        if self._packing:
            feature_hashes = self._packing.pack_hashes(feature_hashes)
        if not self._variance_factor:
            weights = self.learner.get_coefficients(feature_hashes)
            weights = weights[:, None] if weights.ndim == 1 else weights[:, : self.head_count]
            return Terms(_put_in_first_lane(weights), np.zeros((count, LANE_COUNT)), np.zeros(count))
        slots = self.learner.read_frozen_slots(self.list_slots(feature_hashes).ravel())
        weights, variances = np.split(slots.reshape(count, self.head_count, SLOT_SIZE), 2, axis=2)
        prior_fractions = (variances[..., 0] == 0).mean(axis=1)
        return Terms(
            weights * self._lane_weights, variances.mean(axis=1) * self._variance_factor, prior_fractions
        )

    def list_slots(self, feature_hashes: U32) -> U32:
        """Return the slot of each feature in each head, with shape (features, heads)."""
        slots = feature_hashes[:, None] + np.arange(self.head_count)
        return np.asarray(slots % (1 << self.learner.bits), np.uint32)

    def is_used(self, feature_hashes: U32) -> Bools:
        """Return whether each feature scores differently from one that was never learned."""
        weights, variances, _ = self.get_terms(feature_hashes)
        return np.asarray(weights.any(axis=(1, 2)) | variances.any(axis=1))

    def measure_unnamed(self, named_hashes: U32) -> tuple[float, int]:
        """Return the fraction of the absolute weight, and the non-zero weights, outside `named_hashes`."""
        slots = list_used_slots(self.learner.table)
        if self._packing:
            slots = np.sort(self._packing.unpack_slots(slots))
        weights = np.abs(self.get_terms(slots).weights[:, 0].sum(axis=1))
        unnamed = weights[~np.isin(slots, self.list_slots(named_hashes))]
        return float(unnamed.sum() / (weights.sum() or 1)), int(np.count_nonzero(unnamed))


def _put_in_first_lane(weights: F64) -> F64:
    return np.pad(weights[..., None], ((0, 0), (0, 0), (0, LANE_COUNT - 1)))
