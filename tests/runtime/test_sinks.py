import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tidemill.sinks import csv_text
from tidemill.sinks.files import JsonLinesSink
from tidemill.sinks.parquet import ParquetSink
from tidemill.store.directory import RunDirectory


def create_batch(start, stop, **columns):
    return pa.record_batch(
        {"row": np.arange(start, stop), "prediction": np.arange(start, stop) / 7, **columns}
    )


@pytest.mark.parametrize("seed", range(8))
def test_parquet_sink_rolls_back_to_any_commit(tmp_path, seed):
    rng, run_directory = np.random.default_rng(seed), RunDirectory(tmp_path)
    sink, row_count, commits = ParquetSink(run_directory, "out", 0, row_group_size=20), 0, [0]
    for action in rng.choice(["write", "commit", "rollback"], 80, p=[0.6, 0.3, 0.1]):
        if action == "write":
            sink.write(create_batch(row_count, row_count := row_count + int(rng.integers(0, 15))))
            continue
        if action == "commit":
            commits.append(sink.commit())
        else:
            sink.abort()
            del commits[rng.integers(1, len(commits) + 1) :]
            sink, row_count = ParquetSink(run_directory, "out", commits[-1], row_group_size=20), commits[-1]
        assert list(pd.read_parquet(tmp_path / "out").get("row", [])) == list(range(row_count))
    sink.abort()
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} <= {tmp_path / "out"}


def test_single_rows_and_frequent_commits_produce_one_file_with_one_row_group(tmp_path):
    sink = ParquetSink(RunDirectory(tmp_path), "out", 0)
    for row in range(700):
        sink.write(create_batch(row, row + 1))
        if row % 70 == 69:
            sink = ParquetSink(RunDirectory(tmp_path), "out", sink.commit())
    (part,) = (tmp_path / "out").iterdir()
    assert pq.read_metadata(part).num_row_groups == 1
    assert pq.read_table(part)["row"].to_pylist() == list(range(700))


def test_parts_share_one_schema_when_columns_are_added_or_change_type(tmp_path):
    sink = ParquetSink(RunDirectory(tmp_path), "out", 0, row_group_size=2)
    sink.write(create_batch(0, 2, code=[7, 8], price=[1, 2]))
    sink.commit()
    sink.write(create_batch(2, 3, code=[9], price=pa.nulls(1)))
    sink.write(create_batch(3, 4, code=["x"], price=[0.5], tags=[["a"]]))
    sink.write(create_batch(4, 5))
    sink.commit()
    ParquetSink(RunDirectory(tmp_path), "out", 5, row_group_size=2).write(create_batch(5, 6, tags=[["b"]]))
    assert pq.read_table(tmp_path / "out").drop_columns(["row", "prediction"]).to_pydict() == {
        "code": ["7", "8", "9", "x", None],
        "price": [1, 2, None, 0.5, None],
        "tags": [None, None, None, ["a"], None],
    }


def test_json_lines_are_truncated_and_a_rotated_file_is_not_padded(tmp_path):
    sink = JsonLinesSink(RunDirectory(tmp_path), "log", 0)
    sink.write([{"a": float("nan")}])
    size = sink.commit()
    sink.write([{"b": 2}])
    JsonLinesSink(RunDirectory(tmp_path), "log", size)
    assert (tmp_path / "log").read_text() == '{"a":null}\n'
    (tmp_path / "log").unlink()
    assert JsonLinesSink(RunDirectory(tmp_path), "log", size).commit() == 0


def test_csv_formulas_are_escaped():
    texts = ["=1+1", "@SUM(A1)", "-2+3", " +x", "-2.5", 'a,"b"\nc', "a=b"]
    file = io.BytesIO()
    csv_text.write_header(file, ["=name", "number"])
    csv_text.write_rows(file, pa.record_batch({"=name": texts, "number": [-1] * 7}))
    names, numbers = zip(*csv.reader(io.StringIO(file.getvalue().decode())), strict=True)
    assert names == ("'=name", "'=1+1", "'@SUM(A1)", "'-2+3", "' +x", *texts[4:])
    assert set(numbers) == {"number", "-1"}
