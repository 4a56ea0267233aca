"""The kernel for quoted CSV, checked against a regular expression, Python's `csv` module and Arrow."""

import csv
import random
import re

import numpy as np
import pytest

from tests.guard_pages import allocate_guarded
from tidemill.sources.boundaries import find_csv_records
from tidemill.sources.cells import split_cells
from tidemill.sources.csv_dialect import Dialect
from tidemill.sources.ranges import split_lines
from tidemill_models.intrinsics import FAILED

DIALECT = Dialect(",", '"', skip_initial_space=False, escape="")
NAMES = ["a", "b", "c"]
CELL_PATTERN = r'(?:"(?:[^"]|"")*"|[^",]*)'
REGULAR_RECORD = re.compile(rf"{CELL_PATTERN}(?:,{CELL_PATTERN})*")


def to_ranges(lines):
    return split_lines("\n".join(lines).encode(), True)[0]


def generate_cell(rng):
    """Its length puts quotes on both sides of the kernel's 64-byte chunks."""
    length = rng.choice([0, 1, 2, rng.randrange(70), rng.randrange(140)])
    if rng.random() < 0.4:
        return "".join(rng.choices("xé ", k=length))
    return '"' + "".join(rng.choices(["x", "é", ",", '""', " "], k=length)) + '"'


def generate_line(rng, mutation_rate=0.0):
    line = ",".join(generate_cell(rng) for _ in range(rng.choice([3, 3, 3, 2, 4])))
    if rng.random() < mutation_rate:
        index = rng.randint(0, len(line))
        line = line[:index] + rng.choice(['"', ",", " ", ""]) + line[index + rng.randint(0, 1) :]
    return line or "x"


@pytest.mark.parametrize("seed", range(5))
def test_the_kernel_accepts_exactly_the_regular_records_and_reads_them_as_python_does(seed):
    rng = random.Random(seed)
    lines = [generate_line(rng, mutation_rate=0.5) for _ in range(2000)]
    columns, counts = split_cells(to_ranges(lines), ",", len(NAMES), '"')
    rows = [next(csv.reader([line])) if REGULAR_RECORD.fullmatch(line) else None for line in lines]
    assert None in rows
    assert counts.tolist() == [FAILED if row is None else len(row) for row in rows]
    actual = zip(*(column.to_pylist() for column in columns), strict=True)
    assert list(map(list, actual)) == [row for row in rows if row and len(row) == len(NAMES)]


@pytest.mark.parametrize("seed", range(5))
def test_a_block_is_parsed_as_arrow_parses_it(seed):
    rng = random.Random(seed)
    for _ in range(40):
        lines = to_ranges([generate_line(rng, mutation_rate=0.05) for _ in range(10)])
        records, is_unclosed, _ = DIALECT.group_lines(lines, len(NAMES), 2**20, True)
        records = records.select(~is_unclosed)
        assert DIALECT.parse_records(records, NAMES) == DIALECT.parse_with_arrow(records, NAMES)


@pytest.mark.parametrize("terminator", ["\n", "\r\n"])
def test_a_line_break_in_a_quoted_cell_is_read_as_a_line_feed(terminator):
    lines = split_lines(terminator.join(['1,"two', 'lines",3', '4,"5",6']).encode(), True)[0]
    records = DIALECT.group_lines(lines, len(NAMES), 2**20, True)[0]
    assert DIALECT.parse_records(records, NAMES)[0][1].to_pylist() == ["two\nlines", "5"]


@pytest.mark.parametrize("align", ["start", "end"])
def test_the_search_for_records_loads_nothing_outside_the_text(align):
    for length in range(1, 70):
        lines = to_ranges(['"a","b"', "x" * length])
        buffer, last_lines = allocate_guarded(lines.data, align=align), np.full(2, -2)
        buffer.flags.writeable = False
        syntax = ord(","), ord('"'), -1
        find_csv_records(buffer, lines.starts, lines.ends, syntax, 2, 2**20, True, last_lines)
        assert last_lines.tolist() == [0, 1]
