"""The label hash table and its id hash."""

import numpy as np
import pyarrow as pa
import pytest

from tests.guard_pages import allocate_guarded
from tidemill.labels.table import LabelTable, hash_ids

ID_FRAGMENTS = ["", " ", "\t", "0", "7", ".", ".0", "é", "x" * 31]


@pytest.mark.parametrize("align", ["start", "end"])
def test_hash_ids_reads_only_inside_its_buffers(align):
    random = np.random.default_rng(0)
    for _ in range(500):
        lengths = random.integers(0, 5, random.integers(1, 4))
        ids = pa.array(["".join(random.choice(ID_FRAGMENTS, length)) for length in lengths], pa.string())
        buffers = [
            pa.py_buffer(allocate_guarded(buffer.to_pybytes(), align=align)) for buffer in ids.buffers()[1:]
        ]
        guarded_ids = pa.Array.from_buffers(pa.string(), len(ids), [None, *buffers])
        np.testing.assert_array_equal(hash_ids(guarded_ids), hash_ids(ids))


def test_id_hashes_equal_those_in_format_1_snapshots():
    expected = [-780787492076525413, 8857979822077535623, 8857979822077535623, 8164044807737063405]
    assert hash_ids(pa.array(["", "7", " 7.0 ", "é-clé"])).tolist() == expected


def test_growth_keeps_entries_statuses_and_earlier_views(tmp_path):
    table, keys = LabelTable(tmp_path), np.arange(400_000)
    table.add_labels(keys[:200_000], keys[:200_000] / 2, np.ones(200_000), 0)
    view = table.entries[: table.end]
    view["status"] = keys[:200_000] % 5
    table.pop_oldest(1000)
    table.add_labels(keys[200_000:], keys[200_000:] / 2, np.ones(200_000), keys[200_000:] % 5)
    entries = table.entries[table.start : table.end]
    np.testing.assert_array_equal(entries[["key", "time"]].tolist(), np.column_stack([keys, keys / 2])[1000:])
    np.testing.assert_array_equal(entries["status"], keys[1000:] % 5)
    np.testing.assert_array_equal(view["key"], keys[:200_000])
