"""The count of events whose `data.id` occurred before."""

import numpy as np
import pyarrow as pa
import pytest

from tests.cluster.support import LocalShards, make_settings
from tests.engine.support import EngineHarness, generate_clicks, train_engine
from tests.runtime.support import assert_deep_equal
from tidemill.engine.duplicates import DuplicateCounter


def count_duplicates(ids, batch_size, *, with_restarts=False):
    counter, ids = DuplicateCounter(), pa.array(ids).cast(pa.string())
    for start in range(0, len(ids), batch_size):
        counter.add_ids(ids.slice(start, batch_size), start + batch_size)
        if with_restarts:
            state, counter = counter.get_state(), DuplicateCounter()
            counter.set_state(state)
    return counter


def test_repeated_ids_are_counted_across_a_resume_and_reported_once(caplog):
    events = generate_clicks(3000) | {"id": np.arange(3000) % 2000}
    harness = train_engine(events, "data.id=id", batch_size=500)
    assert harness.engine.get_summary()["duplicates"] == 1000
    assert caplog.text.count("repeat an earlier data.id") == 1
    resumed = EngineHarness("features.bits=18", "data.id=id")
    resumed.engine.set_state(harness.engine.get_state())
    assert resumed.process_events(events).engine.get_summary()["duplicates"] == 4000


def test_rare_duplicates_are_counted_without_a_warning_and_missing_ids_are_not_counted(caplog):
    ids = [*map(str, range(1000)), "7", " 7", "7.0", *[None, "", "NA"] * 100]
    assert count_duplicates(ids, 100).duplicate_count == 3
    assert not caplog.text


def test_no_counter_exists_without_an_id():
    engine = train_engine(generate_clicks(10)).engine
    assert engine.preprocessor.duplicate_counter is None
    assert "duplicates" not in engine.get_summary()


def test_distant_repeats_are_estimated_in_fixed_memory_for_any_batch_size():
    assert count_duplicates(np.arange(500_000), 8192).duplicate_count == 0
    ids = np.arange(600_000) % 500_000
    counter = count_duplicates(ids, len(ids))
    assert counter.duplicate_count == pytest.approx(100_000, rel=0.05)
    assert len(counter.get_state()["sample"]) <= 32_768
    assert_deep_equal(count_duplicates(ids, 7001, with_restarts=True).get_state(), counter.get_state())


def test_counts_of_shards_are_summed():
    table = pa.table({"id": np.arange(400) // 2, "label": np.arange(400) % 2})
    merged = LocalShards(2, make_settings("data.id=id")).train_rounds(table, rows_per_shard=100)
    assert merged.get_summary()["duplicates"] == 200
