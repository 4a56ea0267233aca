"""The compiled Avro converter, against fastavro and against guard pages."""

import datetime
import decimal
import io
import itertools
import json
import random
import struct
import uuid

import fastavro
import numpy as np
import pytest

from tests.guard_pages import allocate_guarded
from tests.sources.reading import read_files
from tidemill.sources import avro_kernels, containers
from tidemill.sources.avro_compiler import compile_schema
from tidemill.sources.avro_kernels import convert_records
from tidemill.sources.json_parsers import serialize_avro

TIME_TYPES = [f"{prefix}timestamp-{unit}" for prefix in ("", "local-") for unit in ("millis", "micros")]
MIN_SECONDS, MAX_SECONDS = -62_135_596_800, 253_402_300_799


def generate_float(rng):
    random_bits = struct.unpack("<d", rng.randbytes(8))[0]
    near_power = float(np.nextafter(10.0 ** rng.randint(-99, 14), rng.choice([0, np.inf])))
    ordinary = rng.gauss(0, 1) * 10.0 ** rng.randint(-30, 14)
    return rng.choices(
        [ordinary, near_power, 7.0, 0.1, -0.0, np.nan, -np.inf, random_bits], [30, *[3] * 6, 1]
    )[0]


def generate_scalar_type(rng, names):
    """Return a schema, and a function that generates its values."""
    time_type, scale = rng.choice(TIME_TYPES), rng.randint(0, 6)
    ticks = 1000 if time_type.endswith("millis") else 10**6
    return rng.choice(
        [
            ("null", lambda: None),
            ("boolean", lambda: rng.random() < 0.5),
            ("int", lambda: rng.randint(-(2**31), 2**31 - 1) >> rng.randint(0, 31)),
            ("long", lambda: rng.choice([-(2**63), 2**63 - 1, rng.getrandbits(63) >> rng.randint(0, 63)])),
            ("float", lambda: rng.gauss(0, 100)),
            ("double", lambda: generate_float(rng)),
            ("string", lambda: "".join(rng.choices('aé,"\\\n\0\x1f😀', k=rng.choice([0, 1, 5, 70])))),
            ({"type": "enum", "name": next(names), "symbols": ["A", "B"]}, lambda: rng.choice("AB")),
            ({"type": "string", "logicalType": "uuid"}, lambda: uuid.UUID(int=rng.getrandbits(128))),
            (
                {"type": "int", "logicalType": "date"},
                lambda: datetime.date.fromordinal(rng.randint(1, 3_652_059)),
            ),
            (
                {"type": "long", "logicalType": time_type},
                lambda: rng.randint(MIN_SECONDS, MAX_SECONDS) * ticks + rng.choice([0, rng.randrange(ticks)]),
            ),
            (
                {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": scale},
                lambda: decimal.Decimal(rng.randint(-(2**59), 2**59) >> rng.randint(0, 59)).scaleb(-scale),
            ),
        ]
    )


def generate_record_type(rng, names, depth=0):
    fields = {next(names): generate_type(rng, names, depth + 1) for _ in range(rng.randint(0, 6))}
    members = [{"name": name, "type": schema} for name, (schema, _) in fields.items()]
    return (
        {"type": "record", "name": next(names), "namespace": "a.b", "fields": members},
        lambda: {name: generate_value() for name, (_, generate_value) in fields.items()},
    )


def generate_type(rng, names, depth):
    kind = rng.choice(["scalar"] * 3 * depth + ["record", "array", "map", "union", "union"])
    if kind in ("scalar", "record"):
        return (
            generate_scalar_type(rng, names) if kind == "scalar" else generate_record_type(rng, names, depth)
        )
    schema, generate_value = generate_type(rng, names, depth + 1)
    if kind == "array":
        return {"type": kind, "items": schema}, lambda: [generate_value() for _ in range(rng.randint(0, 3))]
    if kind == "map":
        return {"type": kind, "values": schema}, lambda: {
            key: generate_value() for key in 'k",'[: rng.randint(0, 3)]
        }
    if schema == "null" or isinstance(schema, list):
        return schema, generate_value
    return rng.sample(["null", schema], 2), lambda: generate_value() if rng.random() < 0.8 else None


def generate_bodies(seed):
    rng = random.Random(seed)
    schema, generate_value = generate_record_type(rng, map("n{}".format, itertools.count()))
    schema, bodies = fastavro.parse_schema(schema), []
    for _ in range(20):
        fastavro.schemaless_writer(stream := io.BytesIO(), schema, generate_value())
        bodies.append(stream.getvalue())
    return rng, schema, bodies


def convert_body(program, body):
    texts, _ = convert_records(program, body, 0, np.array([len(body)]), is_exact=True)
    return texts[0] if texts else None


def normalize_json(text):
    """Unlike equality, the result distinguishes 7 from 7.0, and 0.0 from -0.0."""
    return repr(json.loads(text))


def assert_equals_fastavro(text, body, schema):
    expected = serialize_avro(fastavro.schemaless_reader(stream := io.BytesIO(body), schema))
    assert (normalize_json(text), stream.tell()) == (normalize_json(expected), len(body))


def test_random_records_have_the_values_that_fastavro_reads():
    converted_count = 0
    for seed in range(300):
        _, schema, bodies = generate_bodies(seed)
        program = compile_schema(schema)
        for body in bodies:
            if (text := convert_body(program, body)) is not None:
                assert_equals_fastavro(text, body, schema)
                converted_count += 1
    assert converted_count > 0.95 * 300 * 20


@pytest.mark.parametrize("align", ["start", "end"])
def test_a_mutated_record_fails_or_equals_fastavro_within_the_bounds_of_its_buffers(align):
    outcomes = []
    for seed in range(150):
        rng, schema, bodies = generate_bodies(seed)
        program = compile_schema(schema)
        for body in filter(None, bodies):
            index = rng.randrange(len(body))
            body = (
                body[:index] + rng.randbytes(rng.randint(0, 2)) + body[index + rng.choice([0, 1, 1, 999]) :]
                or b"\0"
            )
            data, output = (
                allocate_guarded(content, align=align)
                for content in (body, bytes(rng.choice([90, 300, 9000])))
            )
            data.flags.writeable = False
            size = avro_kernels._convert_records(program, data, 0, np.array([len(body)]), True, output)[1]
            text = output[:size].tobytes()
            if size and text.decode(errors="ignore").encode() == text:  # The JSON decoder checks UTF-8.
                assert_equals_fastavro(text, body, schema)
            outcomes.append(size > 0)
    assert 0.05 < np.mean(outcomes) < 0.6


def test_blocks_with_a_byte_size_are_read_and_an_endless_array_fails():
    program = compile_schema({"type": "array", "items": "int"})
    assert convert_body(program, bytes([3, 4, 2, 4, 2, 6, 0])) == b"[1,2,3]"
    assert convert_body(compile_schema({"type": "array", "items": "null"}), b"\xfe" * 8 + b"\x01\0") is None


def test_recursive_binary_and_exponential_schemas_are_left_to_fastavro():
    def define_record(name, *types):
        return {
            "type": "record",
            "name": name,
            "fields": [{"name": f"f{i}", "type": t} for i, t in enumerate(types)],
        }

    doubling = define_record("r0", "int")
    for level in range(1, 30):
        doubling = define_record(f"r{level}", doubling, f"r{level - 1}")
    for schema in (define_record("r", ["null", "r"]), define_record("r", "bytes"), doubling):
        assert compile_schema(fastavro.parse_schema(schema)) is None
    assert (
        compile_schema(fastavro.parse_schema(define_record("r", define_record("s", "int"), "s"))) is not None
    )


def test_a_file_gives_the_rows_that_fastavro_alone_gives(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "events.avro"
    types = {
        "x": "double",
        "mixed": ["string", "double", "long"],
        "items": {"type": "array", "items": "double"},
    }
    schema = {
        "type": "record",
        "name": "r",
        "fields": [{"name": name, "type": t} for name, t in types.items()],
    }
    records = [
        {"x": generate_float(rng), "mixed": rng.choice(["a", 0.1, 7.0, 3]), "items": [0.1] * (index % 3)}
        for index in range(10_000)
    ]
    with path.open("wb") as file:
        fastavro.writer(file, schema, records, "deflate")
    rows = read_files([path])
    monkeypatch.setattr(containers, "compile_schema", lambda _: None)
    assert rows == read_files([path])
