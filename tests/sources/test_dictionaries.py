"""Dictionary-encoded Parquet columns give the same results as plain ones."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.runtime.support import create_settings
from tests.support import run_replay
from tidemill.sources.files import FileSource
from tidemill.sources.ranges import split_lines
from tidemill_models.features.tables import DICTIONARY_TYPE
from tidemill_models.features.tokenization import format_indices

SPELLINGS = ["red", " red ", "", None, "NA", "TRUE", "true", "7.0", "7", "x" * 50, "é", "green", "blue"]


@pytest.mark.parametrize("assignments", [(), ("features.crosses=[['colour','city']]", "data.keep=city")])
def test_replay_of_dictionary_pages_equals_that_of_plain_pages(tmp_path, assignments):
    random, row_count = np.random.default_rng(0), 10_000
    columns = {
        "colour": [SPELLINGS[index] for index in random.integers(len(SPELLINGS), size=row_count)],
        "city": [f"city {index}" for index in random.zipf(1.5, row_count)],
        "amount": list(map(str, random.integers(100, size=row_count))),
        "letter": random.choice(["a", "b"], row_count),
        "y": random.choice(["yes", "no", "maybe"], row_count, p=[0.3, 0.69, 0.01]),
    }
    settings, results = create_settings("engine.batch_size=700", *assignments), []
    for use_dictionary in (True, False):
        path, directory = tmp_path / f"{use_dictionary}.parquet", tmp_path / str(use_dictionary)
        pq.write_table(pa.table(columns), path, use_dictionary=use_dictionary, row_group_size=4500)
        batch, _ = next(iter(FileSource([str(path)], settings, keep_dictionaries=True)))
        assert (batch.table["city"].type == DICTIONARY_TYPE) == use_dictionary
        summary = run_replay([path], directory, settings)
        results.append((summary, pq.read_table(directory / "predictions")))
    assert results[0] == results[1]


@pytest.mark.parametrize("line_length", [0, 1, 31, 63, 64, 200])
def test_line_ends_are_found_at_any_density(line_length):
    data = (b"x" * line_length + b"\n") * 131 + b"tail"
    lines, newlines = split_lines(data, True)
    assert newlines.tolist() == [offset for offset, byte in enumerate(data) if byte == 10]
    assert list(map(lines.get_record, range(len(lines)))) == data.split(b"\n")


@pytest.mark.parametrize("largest", [99_999_999, 100_000_000])
def test_matrix_indices_are_formatted_as_decimals(largest):
    indices = np.array([0, 1, 9, 10, 9999, 10_000, 10_001, 1_048_575, 10_000_000, largest])
    assert format_indices(indices).to_pylist() == list(map(str, indices.tolist()))
