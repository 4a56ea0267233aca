"""Packs the used slots of an ensemble's tables together, so that memory follows the number of features.

A hash table with a few features per page is wholly resident. The members of an ensemble see the same
features, so one index from slots to consecutive numbers serves all of their tables. Features that share a
slot still share a number, so no result changes, and states hold the original slots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tidemill_models.features.rows import SparseRows
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import kernel
from tidemill_models.learners.ensembles import Ensemble, find_members
from tidemill_models.learners.lazy_rows import select_rows
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import Learner, LearnerBatch, Predictions
from tidemill_models.learners.table import map_tables
from tidemill_models.types import F64, U32, State

_PREFETCH_FEATURES = np.uint64(128)


@kernel
def _number_features(rows: SparseRows, numbers: U32, count: int, allocates: bool, packed: U32) -> int:
    """Fill `packed` for the features of `rows`, and return the new `count` of numbers in use.

    `numbers` holds each slot's number plus 1, or 0. Unless it `allocates`, a new slot reads an unused number.
    """
    for row in range(len(rows.starts)):
        for index in range(np.uint64(rows.starts[row]), np.uint64(rows.ends[row])):
            later = rows.feature_hashes[min(index + _PREFETCH_FEATURES, np.uint64(len(packed) - 1))]
            prefetch(get_address(numbers, later & len(numbers) - 1))
            slot = np.uint64(rows.feature_hashes[index] & len(numbers) - 1)
            if allocates and numbers[slot] == 0:
                numbers[slot] = count = count + 1
            packed[index] = numbers[slot] - 1 if numbers[slot] else count
    return count


class PackedEnsemble(Ensemble):
    """Wraps a `learner` made of `LinearLearner`s with 2**`bits` slots and no factors."""

    def __init__(self, learner: Learner, bits: int) -> None:
        super().__init__([learner])
        self._numbers: U32 | None = np.zeros(1 << bits, np.uint32)
        self._count = 0

    def pack_hashes(self, feature_hashes: U32, *, allocates: bool = False) -> U32:
        """Return the hashes under which the members hold `feature_hashes`."""
        rows = SparseRows(
            np.zeros(1, np.int64),
            np.array([len(feature_hashes)]),
            np.array(feature_hashes, np.uint32),
            np.zeros(0, np.float32),
        )
        return self._pack_rows(rows, allocates).feature_hashes

    def unpack_slots(self, slots: U32) -> U32:
        """Return the original slot of each of the members' used `slots`."""
        return slots if self._numbers is None else self._list_original_slots()[slots]

    def unpack(self) -> None:
        """Give the members their original slots from now on, as merging them with other shards requires."""
        if self._numbers is not None:
            state, self._numbers = self.get_state(), None
            for member in find_members(self, LinearLearner):
                member.has_huge_pages = False
            self.set_state(state)

    def predict_and_learn(self, batch: LearnerBatch) -> Predictions:
        rows = self._pack_rows(batch.rows, not batch.is_frozen)
        return self.active_member.predict_and_learn(batch._replace(rows=rows))

    def get_coefficients(self, feature_hashes: U32) -> F64:
        return super().get_coefficients(self.pack_hashes(feature_hashes))

    def get_precisions(self, feature_hashes: U32) -> F64:
        return super().get_precisions(self.pack_hashes(feature_hashes))

    def get_state(self) -> State:
        state = self.active_member.get_state()
        return state if self._numbers is None else map_tables(state, self._build_unpacker(self._numbers))

    def set_state(self, state: State) -> None:
        def pack_table(table: State, key: str) -> State:
            return table | {key: self.pack_hashes(table[key], allocates=True).astype(table[key].dtype)}

        if self._numbers is not None:
            self._numbers, self._count = np.zeros(len(self._numbers), np.uint32), 0
        self.active_member.set_state(map_tables(state, pack_table))

    def _pack_rows(self, rows: SparseRows, allocates: bool) -> SparseRows:
        if self._numbers is None:
            return rows
        packed = np.zeros(len(rows.feature_hashes), np.uint32)
        count = _number_features(rows, self._numbers, self._count, allocates, packed)
        self._count = count if allocates else self._count
        return rows._replace(feature_hashes=packed)

    def _list_original_slots(self) -> U32:
        assert self._numbers is not None
        slots, originals = np.flatnonzero(self._numbers), np.empty(self._count, np.uint32)
        originals[self._numbers[slots] - 1] = slots
        return originals

    def _build_unpacker(self, numbers: U32) -> Callable[[State, str], State]:
        """Return a function that rewrites a table in place, so that only one is copied at a time."""
        originals, ordered_numbers = self._list_original_slots(), numbers[numbers > 0] - 1

        def unpack_table(table: State, key: str) -> State:
            if key == "slots":  # They are stored in increasing order.
                indices = np.full(self._count, -1, np.int32)
                indices[table[key]] = np.arange(len(table[key]))
                order: Any = (ordered := indices[ordered_numbers])[ordered >= 0]
            else:  # Frozen scoring may have logged the unused number.
                order = np.flatnonzero(table[key] < self._count)
            contents = select_rows(table["contents"], order)
            return {key: originals[table[key][order]].astype(table[key].dtype), "contents": contents}

        return unpack_table
