"""Decoding on several threads must give the same run as on one."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import run_replay
from tidemill.settings.loading import load_settings
from tidemill.sources import parallel

ROW_COUNT = 9000


def write_events(directory, name):
    """Every 997th record of a text file is malformed. A JSON field changes its type in the last third."""
    random = np.random.default_rng(0)
    counts, path = random.integers(50, size=ROW_COUNT).tolist(), directory / name
    events = [
        {"y": count % 2, "count": count, "code": f"c{count % 7}", "mixed": count if row < 7000 else "x"}
        for row, count in enumerate(counts)
    ]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([event | {"mixed": None} for event in events]), path)
        return path
    quote = '"' * name.startswith("quoted")
    lines = [
        json.dumps(event)
        if path.suffix == ".jsonl"
        else ",".join(f"{quote}{v}{quote}" for v in event.values())
        for event in events
    ]
    lines[500::997] = ["1,2"] * len(lines[500::997])
    path.write_text("\n".join([",".join(events[0])] * (path.suffix == ".csv") + lines) + "\n")
    return path


def set_core_count(monkeypatch, count):
    monkeypatch.setattr(pa, "cpu_count", lambda: count)


@pytest.mark.parametrize("name", ["plain.csv", "quoted.csv", "events.jsonl", "events.parquet"])
def test_run_is_independent_of_the_core_count(tmp_path, monkeypatch, name):
    path, results = write_events(tmp_path, name), []
    for core_count in (1, 8):
        set_core_count(monkeypatch, core_count)
        directory = tmp_path / f"run-{core_count}"
        summary = run_replay(path, directory, load_settings(None, ["data.label=y", "features.bits=12"]))
        rejected = [file.read_text() for file in directory.glob("rejected*")]
        results.append((summary, pq.read_table(directory / "predictions").to_pydict(), rejected))
    assert results[0] == results[1]
    assert results[0][0]["rejected"] == (0 if path.suffix == ".parquet" else 9)


@pytest.mark.parametrize(
    ("core_count", "record_count", "slice_count"), [(2, 9000, 1), (3, 9000, 2), (64, 9000, 4), (64, 2047, 1)]
)
def test_slices_cover_the_records_in_order(monkeypatch, core_count, record_count, slice_count):
    set_core_count(monkeypatch, core_count)
    records = list(range(record_count))
    parts = parallel.map_record_slices(records.__getitem__, record_count)
    assert len(parts) == slice_count
    assert [record for _, part in parts for record in part] == records
