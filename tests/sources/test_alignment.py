"""Batches end on the learner's epochs, and the records after that are read with the next block."""

import gzip
import itertools
import json

import pytest

from tests.sources.reading import read_files
from tidemill.settings.learning import EngineSettings
from tidemill.sources.ranges import Batcher
from tidemill_models.learners.frozen import EPOCH_ROWS

ROW_COUNT = 22_345
IDS = [str(number) for number in range(ROW_COUNT)]
CSV_TEXT = "id,text\r\n" + "".join(f'{number},"a\r\nb"\r\n\r\n' for number in IDS)
FILES = {
    "a.csv": (CSV_TEXT.encode(), 2, 3),
    "a.csv.gz": (gzip.compress(CSV_TEXT.encode()), 2, 3),
    "a.jsonl": ("".join(json.dumps({"id": number, "text": "a"}) + "\n" for number in IDS).encode(), 1, 1),
    "a.json": (json.dumps([{"id": number} for number in IDS], indent=0).encode(), 2, 3),
}
"""The content, the line of the first record, and the lines from one record to the next."""


@pytest.mark.parametrize("name", FILES)
def test_text_batches_end_on_epochs_and_resume_from_there(name, write_file, set_block_size):
    content, first_line, line_step = FILES[name]
    path = write_file(content, name)
    set_block_size(63_001)
    result = read_files(path)
    ends = list(itertools.accumulate(result.counts))
    assert len(ends) > 2
    assert not any(end % EPOCH_ROWS for end in ends[:-1])
    assert result.get_column("id") == IDS
    assert result.lines == list(range(first_line, first_line + line_step * ROW_COUNT, line_step))
    resumed = read_files(path, result.positions[1])
    assert (resumed.get_column("id"), resumed.lines) == (IDS[ends[1] :], result.lines[ends[1] :])


@pytest.mark.parametrize("batch_size", [7000, 9000, 20_000])
def test_a_divided_block_keeps_every_record_within_the_batch_size(batch_size):
    ranges = list(Batcher(EngineSettings(batch_size=batch_size), 123).iter_ranges(20_345))
    bounds = [123, *(123 + stop for _, stop in ranges)]
    assert [123 + start for start, _ in ranges] == bounds[:-1]
    assert bounds[-1] == 20_468
    assert all(0 < stop - start <= batch_size for start, stop in ranges)
    assert not any(bound % EPOCH_ROWS for bound in bounds[1:-1])
