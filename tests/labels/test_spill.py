import numpy as np
import pyarrow as pa
import pytest

from tidemill.errors import TidemillError
from tidemill.store.spill import SpillQueue
from tidemill_models.features.tables import build_table


def make_range_batch(start, count):
    return pa.record_batch({"n": np.arange(start, start + count)})


def to_rows(batches):
    return [
        row for batch in batches for row in (batch.to_pylist() if batch.num_columns else [{}] * len(batch))
    ]


def list_spill_files(directory):
    return sorted(directory.glob("pending/*"))


@pytest.mark.parametrize("seed", range(5))
def test_queue_matches_a_list_with_mixed_schemas(seed, tmp_path):
    random = np.random.default_rng(seed)
    queue, expected_rows = SpillQueue(tmp_path, "test", 4000), []
    for step in range(300):
        count = int(random.integers(0, 20))
        candidates = [
            make_range_batch(step, count),
            pa.record_batch({"text": [str(step)] * count}),
            build_table([], [], count),
        ]
        batch = candidates[random.choice(3, p=[0.7, 0.2, 0.1])]
        queue.push(batch)
        expected_rows += to_rows([batch])
        count = int(random.integers(0, 18))
        assert to_rows(queue.pop(count)) == expected_rows[:count]
        del expected_rows[:count]
        if random.random() < 0.1:
            state, queue = queue.get_state(), SpillQueue(tmp_path, "test", 4000)
            queue.set_state(state)
        assert len(queue) == len(expected_rows)
    assert to_rows(queue.iter_batches()) == expected_rows
    assert list_spill_files(tmp_path)


def test_state_stays_valid_after_pops_and_rewrites_no_file(tmp_path):
    queue = SpillQueue(tmp_path, "test", 100_000)
    for start in range(0, 100_000, 10_000):
        queue.push(make_range_batch(start, 10_000))
    state, written = queue.get_state(), list_spill_files(tmp_path)
    assert queue.get_state()["spill_files"] == state["spill_files"]
    queue.pop(100_000)
    queue.set_state(state)
    assert list_spill_files(tmp_path) == written
    assert pa.concat_batches(queue.pop(100_000)) == make_range_batch(0, 100_000)


def test_disk_use_is_bounded_between_snapshots(tmp_path):
    queue = SpillQueue(tmp_path, "test", 10_000)
    queue.push(make_range_batch(0, 10_000))
    for _ in range(100):
        queue.push(make_range_batch(0, 2000))
        queue.pop(2000)
    assert len(list_spill_files(tmp_path)) == 4


def test_a_batch_that_is_popped_before_the_next_push_is_not_spilled(tmp_path):
    queue = SpillQueue(tmp_path, "test", 10_000)
    for start in range(0, 50_000, 10_000):
        queue.push(make_range_batch(start, 10_000))
        assert not list_spill_files(tmp_path)
        queue.pop(9990)
    assert len(queue) == 50


def test_single_rows_and_frequent_snapshots_make_few_files(tmp_path):
    queue = SpillQueue(tmp_path, "test")
    for row in range(2000):
        queue.push(make_range_batch(row, 1))
        if row % 50 == 0:
            queue.get_state()
    assert len(list_spill_files(tmp_path)) <= 4


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"cut")])
def test_error_names_a_corrupt_file(corrupt_file, tmp_path):
    queue = SpillQueue(tmp_path, "test", 10)
    queue.push(make_range_batch(0, 100))
    queue.push(make_range_batch(100, 1))
    corrupt_file(path := list_spill_files(tmp_path)[0])
    with pytest.raises(TidemillError, match=path.name):
        queue.pop(1)
