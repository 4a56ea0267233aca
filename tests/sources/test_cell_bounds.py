"""Fuzzes the cell and record boundary kernels next to guard pages, where an out-of-bounds load crashes."""

import random

import numpy as np
import pytest

from tests.guard_pages import allocate_guarded
from tidemill.sources import cells
from tidemill.sources.boundaries import find_csv_records, find_json_values
from tidemill.sources.ranges import RecordRanges, split_lines
from tidemill_models.intrinsics import VECTOR_BYTES

CSV_TOKENS = [b",", b",", b"\n", b"\r\n", b"\r", b'"', b'""', b" ", b"a", b"\0", b"b" * 31, b"c" * 33]
JSON_TOKENS = [bytes([byte]) for byte in b'{}[],:"\\\n 1']

pytestmark = pytest.mark.parametrize("align", ["start", "end"])


def allocate_read_only(content, align):
    buffer = allocate_guarded(bytes(content), align=align)
    buffer.flags.writeable = False
    return buffer


def generate_inputs(tokens):
    rng = random.Random(0)
    return [(rng, b"".join(rng.choices(tokens, k=rng.randint(1, 40)))) for _ in range(1000)]


def test_split_cells_reads_only_the_padded_buffer(monkeypatch, align):
    pad_records = cells.pad_records

    def pad_and_guard(records):
        buffer, starts, ends = pad_records(records)
        sentinel = next(offset for offset in range(ends.max(), len(buffer)) if buffer[offset] in b"\n\0")
        assert len(buffer) > sentinel + cells.PADDING_BYTES
        guarded = allocate_read_only(buffer[: ends.max() + 1 + cells.PADDING_BYTES], align)
        return cells.PaddedRecords(guarded, starts, ends)

    monkeypatch.setattr(cells, "pad_records", pad_and_guard)
    for rng, data in generate_inputs(CSV_TOKENS):
        lines, width = split_lines(data, True)[0], rng.randint(1, 4)
        records = lines.select(slice(rng.randint(1, len(lines))))
        rows = [records.get_record(index).decode().split(",") for index in range(len(records))]
        columns, counts = cells.split_cells(records, ",", width)
        assert counts.tolist() == list(map(len, rows))
        actual = zip(*(column.to_pylist() for column in columns), strict=True)
        assert list(map(list, actual)) == [row for row in rows if len(row) == width]


def test_columns_that_exceed_the_sampled_capacity_are_complete(align):
    for length in range(3 * VECTOR_BYTES):
        rows = [["x" * length * (index % 4 > 0), "y" * (index % 3)] for index in range(1024)]
        records = split_lines("\n".join(map(",".join, rows)).encode(), True)[0]
        columns, _ = cells.split_cells(records, ",", 2)
        assert [column.to_pylist() for column in columns] == list(map(list, zip(*rows, strict=True)))


def test_ranges_outside_the_data_raise(align):
    for start, end in [(-1, 2), (0, 4), (2, 1)]:
        records = RecordRanges(allocate_read_only(b"a,b", align), np.array([start]), np.array([end]))
        with pytest.raises(ValueError, match="starts <= ends"):
            cells.split_cells(records, ",", 2)


def test_csv_boundary_scan_reads_only_its_input(align):
    for rng, data in generate_inputs(CSV_TOKENS):
        is_last = rng.random() < 0.5
        lines = split_lines(data, is_last)[0]
        options = (ord(","), ord('"'), rng.choice([-1, ord(" ")])), rng.randint(1, 4), 200, is_last
        output = np.zeros(len(lines), np.int64)
        count = find_csv_records(allocate_read_only(data, align), lines.starts, lines.ends, *options, output)
        assert output.max(initial=0) <= count <= len(lines)


def test_json_boundary_scan_reads_only_its_input(align):
    for rng, data in generate_inputs(JSON_TOKENS):
        starts, ends = np.zeros((2, len(data)), np.int64)
        _, consumed = find_json_values(allocate_read_only(data, align), 0, rng.random() < 0.5, starts, ends)
        assert ends.max() <= consumed <= len(data)
