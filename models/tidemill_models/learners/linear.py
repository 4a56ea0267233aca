"""Learners with hashed weights: logistic, linear, Poisson, hinge, factorization machines and softmax."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidemill_models.jit import specialize_kernel
from tidemill_models.learners import frozen_kernels, kernels
from tidemill_models.learners.frozen import FrozenState, create_frozen_state
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.learners.losses import HINGE, LABEL_STATISTICS, LOGISTIC, POISSON, SQUARED
from tidemill_models.learners.mixing import MIXER, create_mixer
from tidemill_models.learners.protocol import LearnerBatch, Predictions
from tidemill_models.learners.simd import LANE_COUNT
from tidemill_models.learners.table import (
    SLOT_SIZE,
    count_used_slots,
    create_table,
    get_table_state,
    is_dense_state,
    is_filling_pages,
    list_used_slots,
    use_huge_pages,
    view_slots,
)
from tidemill_models.learners.undo import create_undo_log, get_undo_state
from tidemill_models.learners.updates import PENALTY, compute_ftrl_weights
from tidemill_models.sampling.acceptance import Sampler
from tidemill_models.types import F64, U32, State, Task

_TASK_BY_LOSS: dict[int, Task] = {LOGISTIC: "binary", HINGE: "binary", SQUARED: "number", POISSON: "count"}
_FIRST_PAGE_CHECK_ROWS = 512
_PENALTY_SETTINGS = ["l1", "l2", "noise_multiple"]


@dataclass(frozen=True)
class Penalty:
    """An elastic-net penalty on glmnet's scale: the mean loss plus `l1` |w| plus `l2` w^2 / 2."""

    l1: float = 0.0
    l2: float = 0.0
    noise_multiple: float = 0.0
    """Also zero any weight whose gradient sum is within this many standard deviations of zero."""


class _HashedLearner:
    """A table of 2**`bits` weights in four lanes, and the live and frozen mixtures of the lanes."""

    def __init__(
        self, bits: int, head_count: int, class_count: int, penalty: Penalty | None, huge_pages: bool
    ) -> None:
        self.bits, self.has_huge_pages = bits, huge_pages
        self._row_count, self._page_check_row_count = 0, _FIRST_PAGE_CHECK_ROWS
        self.table = create_table(bits, huge_pages=huge_pages)
        self.intercepts = np.zeros(head_count * SLOT_SIZE, np.float32)
        self.mixer = create_mixer()
        self.frozen = create_frozen_state(head_count, class_count)
        self._undo_log = create_undo_log(2 << bits)  # The second half is for a factor table.
        self.penalty: Any = None
        if penalty:
            self.penalty = np.zeros(1, PENALTY)
            self.penalty[_PENALTY_SETTINGS] = penalty.l1, penalty.l2, penalty.noise_multiple

    def _update_page_size(self, batch: LearnerBatch) -> None:
        """Each time the row count doubles, check whether to move the table to huge pages."""
        self._row_count += 0 if batch.is_frozen else len(batch.labels)
        if self._row_count >= self._page_check_row_count and not self.has_huge_pages:
            self._page_check_row_count = 2 * self._row_count
            if is_filling_pages(self.table, batch.rows):
                use_huge_pages(self.table)
                self.has_huge_pages = True

    def read_slots(self, feature_hashes: U32) -> F64:
        """Return the slot of each of `feature_hashes`, with shape (features, `SLOT_SIZE`)."""
        slots = feature_hashes & ((1 << self.bits) - 1)
        return np.asarray(view_slots(self.table).take(slots, axis=0), np.float64)

    @property
    def _has_frozen_mixture(self) -> bool:
        """False until a row is learned. A format-1 state has none, and is scored by the live mixture."""
        return bool(self.frozen.mixtures["row_count"][0])

    @property
    def is_held(self) -> bool:
        """Whether frozen scoring uses the weights from before an anomalous run."""
        mixture = self.frozen.mixtures[0]
        return bool(mixture["is_epoch_open"] and self.frozen.runs["hold_until"][0] > mixture["epoch_start"])

    def get_label_run(self) -> LabelRun | None:
        run = self.frozen.runs[0]
        if run["hold_until"] < max(self.frozen.mixtures["row_count"][0], 1):
            return None
        has_fallback = self.is_held and bool(run["prior_class_count"] > 1)
        return LabelRun(int(run["anomalous_label"]), int(run["anomalous_length"]), has_fallback)

    def read_frozen_slots(self, feature_hashes: U32) -> F64:
        """Like `read_slots`, with the contents that frozen scoring uses."""
        if not self.is_held:
            return self.read_slots(feature_hashes)
        numbers = np.abs(self._undo_log.entry_numbers[feature_hashes & ((1 << self.bits) - 1)])
        logged = view_slots(self._undo_log.contents)[numbers]
        return np.where(numbers[:, None] > 0, logged, self.read_slots(feature_hashes))

    def _get_mixed_weights(self, feature_hashes: U32) -> F64:
        """Return the weights that frozen scoring uses, before calibration."""
        lane_weights = (self.frozen.mixtures if self._has_frozen_mixture else self.mixer)["lane_weights"][0]
        table, penalty = self.table, self.penalty
        if self.is_held:
            count = len(feature_hashes)
            table, penalty = create_table(count.bit_length()), self.frozen.penalties
            view_slots(table)[:count] = self.read_frozen_slots(feature_hashes)
            feature_hashes = np.arange(count, dtype=np.uint32)
        if self.penalty is not None:
            return compute_ftrl_weights(table, penalty, lane_weights, feature_hashes)
        lanes = view_slots(table).take(feature_hashes & (len(table) // SLOT_SIZE - 1), axis=0)
        return np.asarray(lanes[:, :LANE_COUNT].astype(np.float64) @ lane_weights)

    def get_precisions(self, feature_hashes: U32) -> F64:
        values = self.read_slots(feature_hashes)[:, LANE_COUNT]  # curvatures or variances
        if self.penalty is not None:
            return values
        return np.divide(1, values, out=np.zeros(len(values)), where=values > 0)

    def count_nonzero_weights(self) -> int:
        if self.penalty is None:
            return count_used_slots(self.table)
        return int(np.count_nonzero(self._get_mixed_weights(list_used_slots(self.table))))

    def get_dense_state(self) -> State:
        """Return the part of the state that is not in a hash table."""
        penalty = None if self.penalty is None else self.penalty.copy()
        return {"intercepts": self.intercepts.copy(), "mixer": self.mixer.copy(), "penalty": penalty}

    def get_state(self) -> State:
        frozen = {"frozen": self.get_frozen_state(), "undo_log": get_undo_state(self._undo_log)}
        return {"table": get_table_state(self.table), **self.get_dense_state(), **frozen}

    def get_frozen_state(self) -> State:
        return {name: array.copy() for name, array in self.frozen._asdict().items()}

    def set_state(self, state: State) -> None:
        self.has_huge_pages |= is_dense_state(state["table"], self.bits)
        self.table = create_table(self.bits, state["table"], huge_pages=self.has_huge_pages)
        # `astype` matches structured fields by position, so the stored field names may differ.
        self.intercepts, self.mixer = state["intercepts"].copy(), state["mixer"].astype(MIXER)
        self._undo_log = create_undo_log(2 << self.bits, state.get("undo_log"))
        if "frozen" in state:
            self.frozen = FrozenState(**{name: array.copy() for name, array in state["frozen"].items()})
        else:  # Format 1.
            self.frozen = create_frozen_state(len(self.intercepts) // SLOT_SIZE, len(self.frozen.classes))
        if self.penalty is not None:
            penalty = state["penalty"].astype(PENALTY)
            penalty[_PENALTY_SETTINGS] = self.penalty[_PENALTY_SETTINGS]
            self.penalty = penalty


class LinearLearner(_HashedLearner):
    """A generalised linear model, or a factorization machine if `factors` (their number) is positive."""

    def __init__(
        self,
        loss: int = LOGISTIC,
        *,
        bits: int = 22,
        penalty: Penalty | None = None,
        factors: int = 0,
        sampler: Sampler | None = None,
        huge_pages: bool = False,
    ) -> None:
        self.task = _TASK_BY_LOSS[loss]
        super().__init__(bits, 1, 2 * (self.task == "binary"), penalty, huge_pages)
        self.label_statistics: Any = np.zeros(1, LABEL_STATISTICS)
        self.label_statistics["loss"] = loss
        self.factor_table = create_table(bits) if factors else None
        self._factor_sums = np.zeros(-(-factors // LANE_COUNT) * LANE_COUNT, np.float32) if factors else None
        self._sampler = sampler.to_record() if sampler else None

    def predict_and_learn(self, batch: LearnerBatch, pilots: F64 | None = None) -> Predictions:
        """If given, `pilots` are another model's probabilities to sample by, with shape (rows,)."""
        self._update_page_size(batch)
        function, arguments, result = self._prepare_call(batch, pilots)
        function(*arguments)
        return result

    def bind_batch(self, batch: LearnerBatch) -> tuple[Callable[[], object], Predictions]:
        """Return a fast equivalent of `predict_and_learn(batch)`, and the result that each call overwrites.

        It reads the current contents of `batch`, which must not be frozen, and is valid until `set_state`.
        """
        function, arguments, result = self._prepare_call(batch, None)
        return functools.partial(specialize_kernel(function, *arguments), *arguments), result

    def _prepare_call(
        self, batch: LearnerBatch, pilots: F64 | None
    ) -> tuple[Callable[..., None], tuple[Any, ...], Predictions]:
        outputs = np.full((4, len(batch.labels)), np.nan)
        margins, predictions, acceptances, frozen_predictions = outputs
        frozen, factors = (self.frozen, self._undo_log), (self.factor_table, self._factor_sums)
        weights = self.table, self.intercepts, self.label_statistics
        if batch.is_frozen and self._has_frozen_mixture:
            inputs = *frozen, *weights, self.penalty, *factors, batch.rows, self.is_held
            result = Predictions(margins, predictions, np.zeros(len(margins)))
            return frozen_kernels.predict_linear, (*inputs, margins, predictions), result
        model = *weights, self.mixer, self.penalty, *factors, self._sampler, pilots, *frozen
        result = Predictions(margins, predictions, acceptances, {}, frozen_predictions)
        return (
            kernels.run_linear,
            (*model, batch, margins, predictions, acceptances, frozen_predictions),
            result,
        )

    def get_coefficients(self, feature_hashes: U32) -> F64:
        slopes = (
            self.frozen.mixtures["slope"] if self._has_frozen_mixture else self.mixer["calibration_slope"]
        )
        return self._get_mixed_weights(feature_hashes) * float(slopes[0])

    def get_dense_state(self) -> State:
        return super().get_dense_state() | {"target": self.label_statistics.copy()}

    def get_state(self) -> State:
        factors = None if self.factor_table is None else get_table_state(self.factor_table)
        return super().get_state() | {"factors": factors}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.label_statistics = state["target"].astype(LABEL_STATISTICS)
        if self.factor_table is not None:
            self.factor_table = create_table(self.bits, state["factors"])


class SoftmaxLearner(_HashedLearner):
    """Multinomial logistic regression. Labels are class indices, and a new class may appear at any time."""

    task: Task = "classes"

    def __init__(
        self,
        *,
        max_classes: int = 64,
        bits: int = 22,
        penalty: Penalty | None = None,
        huge_pages: bool = False,
    ) -> None:
        super().__init__(bits, max_classes, max_classes, penalty, huge_pages)
        self._totals = np.zeros(3)  # the row count, the weight sum and the class count

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        class_count = int(np.fmax.reduce(batch.labels + 1, initial=max(int(self._totals[2]), 1)))
        if class_count * SLOT_SIZE > len(self.intercepts):
            max_classes = len(self.intercepts) // SLOT_SIZE
            raise ValueError(f"Class index {class_count - 1} must be less than max_classes={max_classes}.")
        probabilities, acceptances = np.zeros((len(batch.labels), class_count)), np.zeros(len(batch.labels))
        frozen, weights = (self.frozen, self._undo_log), (self.table, self.intercepts, self._totals)
        frozen_probabilities = None
        if batch.is_frozen and self._has_frozen_mixture:
            arguments = *frozen, *weights, self.penalty, batch.rows, self.is_held
            frozen_kernels.predict_softmax(*arguments, probabilities)
        else:
            frozen_probabilities = np.full_like(probabilities, np.nan)
            outputs = probabilities, acceptances, frozen_probabilities
            self._update_page_size(batch)
            kernels.run_softmax(*weights, self.mixer, self.penalty, *frozen, batch, *outputs)
        margins = np.log(np.maximum(probabilities.max(axis=1), 1e-7))
        return Predictions(margins, probabilities, acceptances, {}, frozen_probabilities)

    def get_coefficients(self, feature_hashes: U32) -> F64:
        heads = np.arange(max(int(self._totals[2]), 1), dtype=np.uint32)
        return self._get_mixed_weights((feature_hashes[:, None] + heads).ravel()).reshape(-1, len(heads))

    def get_state(self) -> State:
        return super().get_state() | {"tallies": self._totals.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._totals = state["tallies"].copy()
