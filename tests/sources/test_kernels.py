"""The text-scanning kernels, against Python's and Arrow's parsers and against guard pages."""

import json
import random

import numba
import numpy as np
import pyarrow as pa
import pytest

from tests.guard_pages import allocate_guarded
from tests.sources.reading import to_text_rows
from tidemill.api import scanning
from tidemill.settings import Settings
from tidemill.sources.cells import PADDING_BYTES, pad_records, split_cells
from tidemill.sources.json_flat import compile_flat_schema, parse_flat
from tidemill.sources.json_kernels import group_by_types
from tidemill.sources.json_parsers import read_json
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.ranges import split_lines
from tidemill_models.features.tables import flatten_table
from tidemill_models.intrinsics import FAILED

SCHEMA = pa.schema(
    {"a": pa.string(), "ab": pa.int64(), "a rather long näme": pa.float64(), "d": pa.bool_(), "e": pa.null()}
)
FLAT_SCHEMA = compile_flat_schema(SCHEMA)
MUTATIONS = [*(bytes([byte]) for byte in b'"\\,:{}[] \t\x00-+.0eE7x'), b"", b"null", b"true", b',"ab":1']


def to_ranges(lines):
    return split_lines(b"\n".join(lines), True)[0]


def generate_record(rng):
    fields = {
        "a": "".join(rng.choices("xé ,:{}0", k=rng.choice([0, 1, 8, 31, 32, 33, 100]))),
        "ab": rng.randint(-(10 ** rng.randint(0, 15)), 10**6),
        "a rather long näme": rng.choice([rng.random(), rng.gauss(0, 1) * 1e-30, 7, -0.0]),
        "d": rng.random() < 0.5,
        "e": None,
    }
    names = rng.sample(list(fields), rng.randint(1, 5)) if rng.random() < 0.5 else fields
    selected = {name: None if rng.random() < 0.1 else fields[name] for name in names}
    return json.dumps(selected, ensure_ascii=False, separators=rng.choice([(",", ":"), None])).encode()


def mutate_record(rng, line):
    index = rng.randrange(1, len(line) - 1)
    line = line[:index] + rng.choice(MUTATIONS) + line[index + rng.randint(0, 1) :]
    return line.decode(errors="ignore").encode()


@pytest.mark.parametrize("seed", range(20))
def test_split_cells_equals_str_split(seed):
    rng = random.Random(seed)
    width = rng.choice([1, 2, 5, 70])
    rows = [
        ["x" + "é0 "[rng.randrange(3)] * rng.choice([0, 1, 7, 31, 32, 90])]
        + [
            "y" * rng.choice([0, 0, 3, 31, 32, 33])
            for _ in range(width - 1 + rng.choice([0] * 9 + [-1, 1, 80]))
        ]
        for _ in range(rng.choice([1, 63, 64, 200]))
    ]
    columns, counts = split_cells(to_ranges([";".join(row).encode() for row in rows]), ";", width)
    for column in columns:
        column.validate(full=True)
    assert counts.tolist() == list(map(len, rows))
    actual = zip(*(column.to_pylist() for column in columns), strict=True)
    assert list(map(list, actual)) == [row for row in rows if len(row) == width]


def parse_lines(lines):
    return parse_flat(*pad_records(to_ranges(lines)), FLAT_SCHEMA)


def parse_with_arrow(lines):
    return read_json(b"\n".join(lines), SCHEMA, infer=False, parallel=False).to_batches()[0]


def widens_column(line):
    """Return whether `line` is accepted with a value that does not have its column's type."""
    table, parsed = parse_lines([line])
    return table.schema != SCHEMA or (parsed[0] and not isinstance(json.loads(line).get("a"), str | None))


@pytest.mark.parametrize("seed", range(5))
def test_flat_kernel_equals_arrow_on_valid_records(seed):
    rng = random.Random(seed)
    lines = [generate_record(rng) for _ in range(500)]
    table, parsed = parse_lines(lines)
    table.validate(full=True)
    assert parsed.all() and table == parse_with_arrow(lines)


@pytest.mark.parametrize("seed", range(10))
def test_flat_kernel_accepts_a_mutated_record_only_if_arrow_gives_the_same_row(seed):
    rng = random.Random(seed)
    lines = [line for _ in range(2000) if not widens_column(line := mutate_record(rng, generate_record(rng)))]
    table, parsed = parse_lines(lines)
    accepted = [lines[index] for index in np.flatnonzero(parsed)]
    assert 200 < len(accepted) < 1300
    assert table == parse_with_arrow(accepted)


def test_values_that_the_sample_misses_change_the_capacity_and_the_type():
    records = [
        {"a": "x" * 90 * (index % 4 > 0), "ab": -1 if index == 1001 else index} for index in range(1024)
    ]
    lines = [json.dumps(record).encode() for record in records]
    assert parse_lines(lines)[0] == parse_with_arrow(lines)


def generate_nested_record(rng):
    def select_fields(**fields):
        names = rng.sample(list(fields), rng.randint(1, len(fields)))
        return {name: None if rng.random() < 0.1 else fields[name] for name in names}

    inner = select_fields(a=rng.randrange(99), c=select_fields(a="}"))
    record = select_fields(a=select_fields(b=inner, a=rng.random()), b=select_fields(b="x"), c=True)
    return json.dumps(record, separators=rng.choice([(",", ":"), (" , ", ": ")])).encode()


@pytest.mark.parametrize("align", ["start", "end"])
def test_flat_kernel_accepts_nested_records_only_as_arrow_reads_them(align):
    rng = random.Random(0)
    lines = [generate_nested_record(rng) for _ in range(500)]
    schema = read_json(b"\n".join(lines), None, infer=True, parallel=False).schema
    flat_schema, accepted_count = compile_flat_schema(schema), 0
    for index, line in enumerate([*lines, *(mutate_record(rng, line) for line in lines * 8)]):
        buffer = allocate_guarded(line + b"\n" + b"}" * PADDING_BYTES, align=align)
        buffer.flags.writeable = False
        table, parsed = parse_flat(buffer, np.array([0]), np.array([len(line)]), flat_schema)
        assert parsed[0] or index >= len(lines)
        if parsed[0]:
            expected = flatten_table(read_json(line, None, infer=True, parallel=False).to_batches()[0])
            assert to_text_rows(flatten_table(table)) == to_text_rows(expected), line
            accepted_count += 1
    assert len(lines) + 100 < accepted_count < 4 * len(lines)


def test_a_column_of_mixed_types_becomes_strings_of_canonical_numbers():
    values = [b"7.0", b"1.50", b"1e3", b"-2.5", b'"NA"', b"true", b"null"]
    table, parsed = parse_lines(['{"a rather long näme":'.encode() + value + b"}" for value in values])
    assert table.column(2).to_pylist() == ["7", "-2.5", "NA", "true", None]
    assert np.flatnonzero(~parsed).tolist() == [1, 2]


def test_a_stream_decodes_equally_with_and_without_the_flat_kernel():
    rng = random.Random(0)
    batches = [
        [
            mutate_record(rng, line) if rng.random() < fraction else line
            for line in (generate_record(rng) for _ in range(400))
        ]
        for fraction in (0, 0, 0.01, 0, 0.1, 0)
    ]

    def decode_batches(min_flat_count):
        decoder = JsonDecoder(Settings(), min_flat_count=min_flat_count)
        return [(to_text_rows(table), errors) for table, errors in map(decoder.decode, batches)]

    assert decode_batches(200) == decode_batches(10**9)


def generate_truncated_records(seed):
    """Yield every prefix of some records, some of them mutated, so that the text ends inside each token."""
    rng = random.Random(seed)
    nested = rb'{"a":"\ud83d\ude00\n", "b": [1e-5,null,-0.5,{"c":[false]}],"ab":12345678901234567890}'
    for line in [nested, *(generate_record(rng).replace(b": ", b":").replace(b", ", b",") for _ in range(6))]:
        for text in (line, mutate_record(rng, line)):
            yield from (text[:length] for length in range(1, len(text) + 1))


@pytest.mark.parametrize("align", ["start", "end"])
@pytest.mark.parametrize("seed", range(2))
def test_kernels_load_nothing_outside_the_padding(seed, align):
    for text in generate_truncated_records(seed):
        # The padding continues the token, so only the control byte can end a scan.
        buffer = allocate_guarded(text + b"\n" + text[-1:] * PADDING_BYTES, align=align)
        buffer.flags.writeable = False
        bounds = np.array([0]), np.array([len(text)])
        parse_flat(buffer, *bounds, FLAT_SCHEMA)[0].validate(full=True)
        if group_by_types(buffer, *bounds)[0] != FAILED:
            json.loads(text)


@numba.njit
def scan_buffer(buffer, columns, scanner):
    address = np.int64(buffer.ctypes.data)
    status, end = scanning.scan_record(address, address, True, 100, columns, scanner)
    return status, end - address


@pytest.mark.parametrize("align", ["start", "end"])
@pytest.mark.parametrize("seed", range(2))
def test_api_scanner_loads_nothing_outside_the_padding(seed, align):
    name_table, unresolved = np.zeros((1024, 2), np.int64), np.zeros((100, 3), np.int64)
    fields, columns = np.zeros((1, scanning.FIELD_WIDTH), np.int32), np.zeros(1, [("kind", np.int64)])
    scanner = name_table, unresolved, fields, np.zeros(1, np.int64), np.zeros(3, np.int64)
    for text in generate_truncated_records(seed):
        status, end = scan_buffer(allocate_guarded(text + scanning.PADDING, align=align), columns, scanner)
        assert status == scanning.NOT_FLAT or end <= len(text)
        name_table[:, 1] = np.where(name_table[:, 0] & 2, 0, scanning.IGNORED)  # Resolves the names seen.


@pytest.mark.parametrize("padding", [b"", b"\n" + bytes(PADDING_BYTES - 1), b" " * 100])
def test_a_buffer_without_padding_is_an_error(padding):
    arguments = np.frombuffer(b"{}" + padding, np.uint8), np.array([0]), np.array([2])
    with pytest.raises(ValueError, match="padding"):
        parse_flat(*arguments, FLAT_SCHEMA)
    with pytest.raises(ValueError, match="padding"):
        group_by_types(*arguments)
