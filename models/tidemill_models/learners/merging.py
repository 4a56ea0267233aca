"""Merges learners that started from the same state and trained on different rows.

This is iterative parameter mixing (McDonald, Hall and Mann, 2010), per slot. A weight becomes the
precision-weighted mean over the shards that changed it, so a feature seen by one shard keeps that shard's
weight. FTRL sums are instead averaged over all shards, as the penalties are, which keeps them on glmnet's
scale. Updates are stored in journals, so their keys are fixed, and a stored `Patch` is read as a list.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.features.pooling import Rescaling
from tidemill_models.jit import kernel
from tidemill_models.learners.ensembles import PenaltySelector, find_members
from tidemill_models.learners.frozen import FrozenState
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.packing import PackedEnsemble
from tidemill_models.learners.protocol import Learner
from tidemill_models.learners.simd import LANE_COUNT
from tidemill_models.learners.table import SLOT_SIZE, create_table, list_used_slots, view_slots
from tidemill_models.learners.updates import compute_ftrl_weights
from tidemill_models.types import F32, F64, I32, U32, U64, State


class Patch(NamedTuple):
    """Slot indices in increasing order, and their contents with shape (slots, `SLOT_SIZE`)."""

    slots: U32
    contents: F32


@kernel
def _copy_changed_slots(words: U64, synced_words: U64, slots: U32, copied_words: U64) -> int:
    """Copy the slots that differ from `synced_words`, update `synced_words`, and return their number."""
    count = 0
    for slot in range(len(words)):
        differences = np.uint64(0)
        for word in range(SLOT_SIZE // 2):
            differences |= words[slot, word] ^ synced_words[slot, word]
        if differences:
            slots[count] = slot
            for word in range(SLOT_SIZE // 2):
                copied_words[count, word] = synced_words[slot, word] = words[slot, word]
            count += 1
    return count


@kernel
def _add_patch(sums: F32, counts: F32, ranks: I32, patch: Patch, weight: float, is_ftrl: bool) -> None:
    """Add one shard's slots to `sums`: unchanged if `is_ftrl`, else as (weight * precision, precision)."""
    slots, contents = patch
    for index in range(len(slots)):
        rank = ranks[slots[index]]
        counts[rank] += weight
        for lane in range(LANE_COUNT):
            first, second = contents[index, lane], contents[index, LANE_COUNT + lane]
            if not is_ftrl:
                second = 1 / max(second, 1e-20) if second > 0 else 0
                first *= second
            sums[rank, lane] += weight * first
            sums[rank, LANE_COUNT + lane] += weight * second


@kernel
def _average_slots(table: F32, slots: U32, sums: F32, counts: F32, is_ftrl: bool) -> None:
    """Write the means to `table` and `sums`. If `is_ftrl`, shards with no change contribute the old value."""
    for rank in range(len(slots)):
        slot = slots[rank]
        for lane in range(LANE_COUNT):
            upper = LANE_COUNT + lane
            first, second = sums[rank, lane], sums[rank, upper]
            if is_ftrl:
                unchanged_fraction = max(1 - counts[rank], 0)
                table[slot, lane] = first + unchanged_fraction * table[slot, lane]
                table[slot, upper] = second + unchanged_fraction * table[slot, upper]
            elif second > 0:
                table[slot, lane], table[slot, upper] = first / second, counts[rank] / second
            sums[rank, lane], sums[rank, upper] = table[slot, lane], table[slot, upper]


@kernel
def _write_slots(table: F32, slots: U32, contents: F32) -> None:
    for index in range(len(slots)):
        for column in range(SLOT_SIZE):
            table[slots[index], column] = contents[index, column]


class DeltaTracker:
    """Finds the slots that a shard has changed, by keeping a copy of its tables at the last synchronisation.

    Unless `learner` `is_synced` with the merged model, the first delta holds every non-zero slot.
    """

    def __init__(self, learner: Learner, *, is_synced: bool) -> None:
        self._learner, self._members = learner, _unpack_members(learner)
        self._last_synced = [
            [view_slots(create_table(member.bits)) for _ in _get_tables(member)] for member in self._members
        ]
        if is_synced:
            self.get_delta(np.zeros(0, np.uint32))

    def get_delta(self, numeric_hashes: U32) -> State:
        """Return the changes since the last merge. `numeric_hashes` are the z-scores' feature hashes."""
        members = []
        for member, synced_tables in zip(self._members, self._last_synced, strict=True):
            patches = [_diff_table(*pair) for pair in zip(_get_tables(member), synced_tables, strict=True)]
            slopes = {"keys": numeric_hashes, "lanes": _get_weights_by_lane(member, numeric_hashes)}
            frozen = member.get_frozen_state()
            members.append(
                member.get_dense_state() | {"patches": patches, "slopes": slopes, "frozen": frozen}
            )
        return _build_message(self._learner, members)

    def record_update(self, update: State) -> None:
        """Record an `update` that has been applied to the learner, or is about to be."""
        for member, synced_tables in zip(update["members"], self._last_synced, strict=True):
            for patch, table in zip(member["patches"], synced_tables, strict=True):
                _write_slots(table, *patch)

    def get_baseline(self, update: State) -> list[list[F32]]:
        """Return the contents, as of the last delta, of the slots that `update` sets."""
        return [
            [table[slots] for (slots, _), table in zip(member["patches"], synced_tables, strict=True)]
            for member, synced_tables in zip(update["members"], self._last_synced, strict=True)
        ]


def merge_deltas(
    learner: Learner, deltas: Sequence[State], row_counts: Sequence[int], rescalings: Sequence[Rescaling]
) -> State:
    """Merge one delta per shard into `learner`, the last merged model, and return the shards' update.

    Each delta is weighted by its training `row_counts`. The slots of a delta with no rows are reverted.
    """
    fractions = np.array(row_counts, float) / max(sum(row_counts), 1)
    members = [
        _merge_member(member, [delta["members"][index] for delta in deltas], fractions, rescalings)
        for index, member in enumerate(_unpack_members(learner))
    ]
    if fractions.any():
        for index, selector in enumerate(find_members(learner, PenaltySelector)):
            selector.merge_selection_states([delta["ladders"][index] for delta in deltas], fractions)
    return _build_message(learner, members)


def build_full_update(learner: Learner, update: State) -> State:
    """Return an update that sets every non-zero slot of `learner`, and every slot that `update` sets."""
    members = []
    for member, member_update in zip(_unpack_members(learner), update["members"], strict=True):
        patches = []
        for table, (slots, _) in zip(_get_tables(member), member_update["patches"], strict=True):
            all_slots = np.union1d(list_used_slots(table), slots)
            patches.append(Patch(all_slots, table[all_slots]))
        members.append(member.get_dense_state() | {"patches": patches})
    return _build_message(learner, members)


def apply_update(learner: Learner, update: State, baseline: list[list[F32]] | None = None) -> None:
    """Apply `update` to `learner`, keeping any training since `baseline` (see `DeltaTracker`)."""
    members = _unpack_members(learner)
    for index, (member, merged) in enumerate(zip(members, update["members"], strict=True)):
        for table_index, (table, patch) in enumerate(
            zip(_get_tables(member), merged["patches"], strict=True)
        ):
            slots, contents = patch
            if baseline:
                is_ftrl = member.penalty is not None and table_index == 0
                contents = _rebase_delta(table[slots], baseline[index][table_index], contents, is_ftrl)
            _write_slots(table, slots, contents)
        member.intercepts[:], member.mixer[:] = merged["intercepts"], merged["mixer"]
        member.label_statistics[:] = merged["target"]
        if member.penalty is not None:
            member.penalty[:] = merged["penalty"]
    for selector, state in zip(find_members(learner, PenaltySelector), update["ladders"], strict=True):
        selector.set_selection_state(state)


def _rebase_delta(current: F32, baseline: F32, merged: F32, is_ftrl: bool) -> F32:
    rebased: F32 = merged + (current - baseline)
    upper = np.s_[:, LANE_COUNT:]  # FTRL curvatures, or Kalman variances
    if is_ftrl:
        rebased[upper] = np.maximum(rebased[upper], 0)
    else:
        use_merged = (merged[upper] > 0) | (current[upper] == baseline[upper])
        rebased[upper] = np.where(use_merged, merged[upper], current[upper])
    return rebased


def _merge_member(
    member: LinearLearner, deltas: Sequence[State], fractions: F64, rescalings: Sequence[Rescaling]
) -> State:
    patches = []
    for index, table in enumerate(_get_tables(member)):
        shard_patches = [delta["patches"][index] for delta in deltas]
        is_ftrl = member.penalty is not None and index == 0
        patches.append(_merge_table(table, shard_patches, fractions, () if index else rescalings, is_ftrl))
    if fractions.any():
        _merge_dense_state(member, deltas, fractions, rescalings)
    return member.get_dense_state() | {"patches": patches}


def _merge_table(
    table: F32, patches: Sequence[Patch], fractions: F64, rescalings: Sequence[Rescaling], is_ftrl: bool
) -> Patch:
    changed_mask = np.zeros(len(table), np.bool_)
    for patch in patches:
        changed_mask[patch.slots] = True
    slots, ranks = np.flatnonzero(changed_mask).astype(np.uint32), np.empty(len(table), np.int32)
    ranks[slots] = np.arange(len(slots), dtype=np.int32)
    sums, counts = np.zeros((len(slots), SLOT_SIZE), np.float32), np.zeros(len(slots), np.float32)
    for index in np.flatnonzero(fractions).tolist():
        patch = patches[index]
        if rescalings:
            patch = _rescale_patch(patch, rescalings[index], len(table), is_ftrl)
        _add_patch(sums, counts, ranks, patch, fractions[index] if is_ftrl else 1.0, is_ftrl)
    _average_slots(table, slots, sums, counts, is_ftrl)
    return Patch(slots, sums)


def _rescale_patch(patch: Patch, rescaling: Rescaling, slot_count: int, is_ftrl: bool) -> Patch:
    """Return `patch` with the weights of the z-score features converted to the pooled scale."""
    numeric_slots, contents = rescaling.feature_hashes & np.uint32(slot_count - 1), patch.contents.copy()
    indices = np.minimum(np.searchsorted(patch.slots, numeric_slots), len(contents) - 1)
    if len(contents):
        found_mask = patch.slots[indices] == numeric_slots
        indices, factors = indices[found_mask], np.minimum(rescaling.factors[found_mask, None], 1e6)
        contents[indices, :LANE_COUNT] *= factors
        contents[indices, LANE_COUNT:] *= 1 if is_ftrl else factors**2
    return Patch(patch.slots, contents)


def _merge_dense_state(
    member: LinearLearner, deltas: Sequence[State], fractions: F64, rescalings: Sequence[Rescaling]
) -> None:
    def average_fields(record: Any, key: str, fields: Sequence[str]) -> None:
        for field in fields:
            record[field] = np.tensordot(fractions, [delta[key][field] for delta in deltas], 1)

    statistics, penalty = member.label_statistics, member.penalty
    average_fields(member.mixer, "mixer", member.mixer.dtype.names)
    average_fields(statistics, "target", [name for name in statistics.dtype.names if name != "loss"])
    statistics["row_count"] = np.ceil(statistics["row_count"])
    _merge_frozen_states(member.frozen, [delta["frozen"] for delta in deltas], fractions)
    intercepts = np.array([delta["intercepts"] for delta in deltas], float)
    for intercept, delta, rescaling in zip(intercepts, deltas, rescalings, strict=True):
        slopes = delta["slopes"]
        _, slope_indices, shift_indices = np.intersect1d(
            slopes["keys"], rescaling.feature_hashes, return_indices=True
        )
        intercept[:LANE_COUNT] += rescaling.shifts[shift_indices] @ slopes["lanes"][slope_indices]
    # `base_margin` is averaged by the same fractions, so each intercept stays relative to it.
    member.intercepts[:] = fractions @ intercepts
    if penalty is not None:
        previous_squares = penalty["squared_steps"].copy()
        average_fields(penalty, "penalty", ("weight_sum", "squared_steps", "curvatures", "exact_weight_sum"))
        # Averaging reduces the variance of the sums, so the `noise_multiple` threshold must shrink too.
        added_squares = np.maximum(penalty["squared_steps"] - previous_squares, 0)
        penalty["squared_steps"] -= added_squares * (1 - fractions @ fractions)
        penalty["row_count"] = max(delta["penalty"]["row_count"][0] for delta in deltas)


def _merge_frozen_states(merged: FrozenState, states: Sequence[State], fractions: F64) -> None:
    """Average the shards' frozen mixtures, and keep the longest hold. Shards keep their own epochs."""
    mixture = merged.mixtures
    for field in ("lane_weights", "regrets", "slope", "intercept", "information"):
        mixture[field] = np.tensordot(fractions, [state["mixtures"][field] for state in states], 1)
    longest = max(
        states, key=lambda state: state["runs"]["hold_until"][0] - state["mixtures"]["row_count"][0]
    )
    is_held = longest["runs"]["hold_until"][0] >= longest["mixtures"]["row_count"][0]
    source = longest if is_held else states[int(np.argmax(fractions))]
    merged.runs[:], merged.classes[:] = source["runs"], source["classes"]
    mixture["row_count"] = mixture["epoch_start"] = source["mixtures"]["row_count"]
    # The merged model has no undo log, and so no weights from before a run.
    mixture["is_epoch_open"] = 0


def _diff_table(table: F32, synced_table: F32) -> Patch:
    # Only the pages that are written become resident.
    slots, contents = np.empty(len(table), np.uint32), np.empty_like(table)
    words, synced_words, copied_words = (array.view(np.uint64) for array in (table, synced_table, contents))
    count = _copy_changed_slots(words, synced_words, slots, copied_words)
    return Patch(slots[:count], contents[:count])


def _get_weights_by_lane(member: LinearLearner, feature_hashes: U32) -> F64:
    if member.penalty is None:
        return member.read_slots(feature_hashes)[:, :LANE_COUNT]
    one_hots = np.eye(LANE_COUNT, dtype=np.float32)
    weights = [compute_ftrl_weights(member.table, member.penalty, lane, feature_hashes) for lane in one_hots]
    return np.stack(weights, 1)


def _get_tables(member: LinearLearner) -> list[F32]:
    return [view_slots(table) for table in (member.table, member.factor_table) if table is not None]


def _unpack_members(learner: Learner) -> list[LinearLearner]:
    """Unpack the tables of `learner`, so that they are indexed by slot, and return its linear members."""
    for ensemble in find_members(learner, PackedEnsemble):
        ensemble.unpack()
    return list(find_members(learner, LinearLearner))


def _build_message(learner: Learner, members: list[State]) -> State:
    selectors = find_members(learner, PenaltySelector)
    return {"members": members, "ladders": [selector.get_selection_state() for selector in selectors]}
