"""Fuzz the kernels that read Arrow buffers by address. An out-of-bounds load is a segmentation fault."""

import random

import numpy as np
import pyarrow as pa
import pytest

from tests.guard_pages import allocate_guarded
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.parsing import hash_strings, read_column
from tidemill_models.features.tables import LIST_TYPE, SPARSE_TYPE
from tidemill_models.features.tokenization import tokenize_strings

TEMPLATES = [
    *("2024-02-29T23:59:60.125+05:30", "2024-01-31 08:00 UTC", "-12345678901234567890.5e-300", "7.0", "+.e"),
    *("false", "TRUE", "-inf", "n/a", " \t ", "é a b c d e f g", "x" * 50),
]
ALIGNMENTS = pytest.mark.parametrize("align", ["start", "end"])


def generate_string(generator):
    """Return a template, usually truncated, so that each parser's state meets the end of a buffer."""
    text = generator.choice(TEMPLATES)
    text = text[generator.choice([0, 0, 0, 1, 4]) : generator.randint(0, len(text) + 3)]
    return text + generator.choice(["", "", "", *"0-+.:eTZ \0"])


def generate_column(generator, data_type, row_count):
    def generate_value(value_type):
        if generator.random() < 0.1:
            return None
        length = generator.choice([0, 1, 2, 40])
        if value_type == LIST_TYPE:
            return [generate_value(pa.string()) for _ in range(length)]
        if value_type == SPARSE_TYPE:
            return [(generate_string(generator), generate_value(pa.float64())) for _ in range(length)]
        return generate_string(generator) if value_type == pa.string() else generator.randint(-999, 999)

    offset = generator.choice([0, 0, 3, 8])
    return pa.array([generate_value(data_type) for _ in range(offset + row_count)], data_type), offset


def copy_guarded(array, align):
    """Copy the unsliced `array` to buffers of the minimum size whose `align` side touches a guard page."""
    is_string, is_nested = array.type == pa.string(), array.type.num_fields > 0
    sizes = [(len(array) + 7) // 8, 4 * (len(array) + 1) if is_string or is_nested else 8 * len(array)]
    sizes += [np.frombuffer(array.buffers()[1], np.int32)[len(array)]] if is_string else []
    children = [array.values] if is_nested and not pa.types.is_struct(array.type) else []
    if pa.types.is_struct(array.type):
        sizes, children = sizes[:1], [array.field(0), array.field(1)]
    buffers = [
        None if buffer is None else pa.py_buffer(allocate_guarded(buffer.to_pybytes()[:size], align=align))
        for buffer, size in zip(array.buffers(), sizes, strict=False)
    ]
    children = [copy_guarded(child, align) for child in children]
    return pa.Array.from_buffers(array.type, len(array), buffers, children=children or None)


def get_features(rows):
    bounds = zip(rows.starts, rows.ends, strict=True)
    return [
        (rows.feature_hashes[start:end].tolist(), rows.values[start:end].tolist()) for start, end in bounds
    ]


@ALIGNMENTS
def test_string_kernels_read_only_their_buffers(align):
    generator = random.Random(0)
    for _ in range(2000):
        column = pa.array([generate_string(generator) for _ in range(generator.randint(0, 2))], pa.string())
        guarded = copy_guarded(column, align)
        np.testing.assert_array_equal(hash_strings(guarded), hash_strings(column))
        for flag in (False, True):
            np.testing.assert_equal(read_column(guarded, as_time=flag), read_column(column, as_time=flag))
            tokens = tokenize_strings(guarded, as_words=flag)[0]
            tokens.validate(full=True)
            assert tokens == tokenize_strings(column, as_words=flag)[0]


@ALIGNMENTS
def test_the_encoder_reads_only_its_buffers_and_writes_only_reserved_slots(align):
    generator = random.Random(1)
    types = dict.fromkeys(["inferred", "category", "text", "number", "time"], pa.string())
    types |= {"integer": pa.int64(), "float": pa.float64(), "list[]": LIST_TYPE, "map": SPARSE_TYPE}
    crosses = [("text", "list"), ("inferred", "map"), ("time", "float")]
    options = EncoderOptions(categorical=["category"], text=["text"], crosses=crosses)
    encoder, reference = Encoder(options), Encoder(options)
    # Freeze these kinds, so that numbers are read in place and invalid strings reach each parser.
    frozen = {
        "number": ["1"] * 1000,
        "time": ["2024-01-01"] * 1000,
        "integer": range(1000),
        "float": range(1000),
    }
    for instance in (encoder, reference):
        instance.encode(pa.record_batch(frozen))
    for _ in range(150):
        row_count = generator.choice([0, 1, 1, 1, 2, 2, 8, 8, 128, 129])
        columns, guarded = {}, {}
        for name in generator.sample(list(types), 6):
            column, offset = generate_column(generator, types[name], row_count)
            columns[name], guarded[name] = column[offset:], copy_guarded(column, align)[offset:]
            np.testing.assert_equal(read_column(guarded[name]), read_column(columns[name]))
        rows = encoder.encode(pa.record_batch(guarded), trace=True).rows
        assert (rows.ends <= np.append(rows.starts[1:], len(rows.feature_hashes))).all()
        assert get_features(rows) == get_features(reference.encode(pa.record_batch(columns)).rows)
