"""A packed ensemble must behave exactly as the same ensemble with hash tables indexed by slot."""

import numpy as np
import pytest

from tests.runtime.support import assert_deep_equal
from tidemill_models.features.rows import SparseRows
from tidemill_models.learners.coefficients import LinearForm
from tidemill_models.learners.ensembles import ConfidenceIntervalEnsemble, PenaltySelector
from tidemill_models.learners.linear import LinearLearner, Penalty
from tidemill_models.learners.packing import PackedEnsemble
from tidemill_models.learners.protocol import LearnerBatch

ROW_WIDTH = 5


def build_ensemble(kind, bits):
    if kind == "penalties":
        return PenaltySelector([LinearLearner(bits=bits, penalty=Penalty(l1)) for l1 in (1e-5, 1e-3)])
    return ConfidenceIntervalEnsemble([LinearLearner(bits=bits) for _ in range(4)], "bootstrap", 3)


def generate_batch(seed, row_count=700):
    random = np.random.default_rng(seed)
    ranks = (5000 ** random.random(row_count * ROW_WIDTH)).astype(np.uint32)
    starts, values = np.arange(row_count) * ROW_WIDTH, random.random(len(ranks), np.float32)
    rows = SparseRows(starts, starts + ROW_WIDTH, ranks * np.uint32(2654435761), values)
    labels = np.where(random.random(row_count) < 0.1, np.nan, ranks[starts] % 2)
    return LearnerBatch.from_rows(rows, labels, first_position=seed * row_count)


def assert_same_step(packed, flat, seed):
    expected, actual = (learner.predict_and_learn(generate_batch(seed)) for learner in (flat, packed))
    assert_deep_equal(vars(actual), vars(expected))
    unseen = generate_batch(seed + 100).rows
    expected, actual = (
        learner.predict_and_learn(LearnerBatch.for_serving(unseen)) for learner in (flat, packed)
    )
    assert_deep_equal(vars(actual), vars(expected))
    hashes = unseen.feature_hashes
    assert_deep_equal(packed.get_coefficients(hashes), flat.get_coefficients(hashes))
    assert_deep_equal(packed.get_precisions(hashes), flat.get_precisions(hashes))
    assert_deep_equal(list(LinearForm(packed).get_terms(hashes)), list(LinearForm(flat).get_terms(hashes)))
    assert LinearForm(packed).measure_unnamed(hashes) == LinearForm(flat).measure_unnamed(hashes)
    assert packed.count_nonzero_weights() == flat.count_nonzero_weights()
    assert_deep_equal(packed.get_state(), flat.get_state())


@pytest.mark.parametrize("bits", [6, 16])  # With 6 bits every slot is used.
@pytest.mark.parametrize("kind", ["penalties", "bootstrap"])
def test_results_and_states_equal_those_of_unpacked_tables(kind, bits):
    flat, packed = build_ensemble(kind, bits), PackedEnsemble(build_ensemble(kind, bits), bits)
    for seed in range(3):
        assert_same_step(packed, flat, seed)
    packed = PackedEnsemble(build_ensemble(kind, bits), bits)
    packed.set_state(flat.get_state())
    assert_same_step(packed, flat, 3)
    packed.unpack()
    assert_same_step(packed, flat, 4)
    assert_deep_equal(packed.active_member.members[0].table, flat.members[0].table)


def test_used_slots_are_at_the_start_of_each_table():
    packed, batch = PackedEnsemble(build_ensemble("bootstrap", 20), 20), generate_batch(0)
    packed.predict_and_learn(batch)
    feature_count = len(np.unique(batch.rows.feature_hashes))
    for member in packed.active_member.members:
        assert 0 < np.flatnonzero(member.table).max() < 8 * feature_count
