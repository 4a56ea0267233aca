import json
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.sources.reading import read_files, to_text_rows
from tidemill.settings import Settings
from tidemill.sources import json_parsers, json_records
from tidemill.sources.cells import concatenate_records, pad_records
from tidemill.sources.json_flat import compile_flat_schema, parse_flat
from tidemill.sources.json_parsers import parse_record
from tidemill.sources.json_records import JsonDecoder

RECORDS = [{"id": number, "text": 'a "},{" ]\\', "user": {"tags": ["x"]}} for number in range(1, 6)]
EXPECTED = [{"id": str(number), "text": 'a "},{" ]\\', "user.tags[]": ["x"]} for number in range(1, 6)]


def decode_values(values, size=1000, **options):
    decoder, rows, reasons = JsonDecoder(Settings(), **options), [], {}
    values = [json.dumps(value).encode() if isinstance(value, dict) else value for value in values]
    for start in range(0, len(values), size):
        table, errors = decoder.decode(values[start : start + size])
        rows += to_text_rows(table)
        reasons |= {start + index: reason for index, reason in errors.items()}
    return rows, reasons


@pytest.fixture
def fallback_texts(monkeypatch):
    """The records that are passed to the Python fallback."""
    texts = []
    monkeypatch.setattr(
        json_records, "parse_record", lambda text, limit: texts.append(text) or parse_record(text, limit)
    )
    return texts


@pytest.mark.parametrize("size", [7, 2**22])
@pytest.mark.parametrize("name", ["events.json", "events"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, RECORDS)),
        "\ufeff" + " \r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2) + "\n",
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["lines", "padded lines", "array", "indented array", "indented objects"],
)
def test_every_layout_gives_the_same_rows(write_file, set_block_size, content, name, size):
    set_block_size(size)
    result = read_files(write_file(content, name))
    assert (result.rows, result.rejected) == (EXPECTED, [])


def test_invalid_array_items_are_rejected(write_file):
    result = read_files(write_file('[\n{"a":1},\n7,\n{"a":x},\n{"a":2},\n{"a":', "events.json"))
    assert result.get_column("a") == ["1", "2"]
    assert [(line, original) for line, _, original in result.rejected] == [
        (3, "7"),
        (4, '{"a":x}'),
        (6, '{"a":'),
    ]


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"{bad", "not valid JSON"),
        (b"{bad}", "not valid JSON"),
        (None, "null"),
        (b"", "empty"),
        (b"null", "not a JSON object"),
        (b"[1]", "not a JSON object"),
        (b"\xff\xfe", "not UTF-8"),
        (b'{"a":"\xff"}', "not UTF-8"),
        (b'{"a":"\\ud800"}', "half of a character"),
        (b'{"a":3}{"a":4}', "more follows"),
        (b'{"a":3}\n{"a":4}', "more follows"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "nested"),
    ],
)
def test_an_invalid_message_is_rejected_and_adjacent_messages_are_decoded(value, reason, size):
    rows, reasons = decode_values([{"a": 1}, {"a": 1}, value, b' {\n"a": 2\n}\n'], size)
    assert rows == [{"a": "1"}, {"a": "1"}, {"a": "2"}]
    assert list(reasons) == [2]
    assert reason in reasons[2]


def test_concatenated_and_split_objects_are_rejected_when_the_object_count_matches():
    rows, reasons = decode_values([b'{"a":1}{"a":2}', b'{"a":{}', b'{"b":1}}', b'{"a":', b"3}"])
    assert (rows, sorted(reasons)) == ([], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    "values",
    [
        [0.5, 2**53 + 1, 7],
        [7, 2**64 - 1, 10**30 + 1],
        ["2024-01-31", "2024-01-31T10:00:00+01:00", "2024-01-31 10:00"],
        [1, "one", 2.5, "true"],
    ],
)
def test_values_keep_their_original_text(values, size):
    rows, _ = decode_values([{"a": value, "b": {"c": [value]}} for value in values], size)
    assert rows == [{"a": str(value), "b.c[]": [str(value)]} for value in values]


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_scalar_list_and_object_values_of_a_field_get_separate_columns(size, fallback_texts):
    values = [{"tags": ["a", "b"]}, {"tags": 1}, {"tags": {"x": True}}, {"tags": "c"}, {}]
    rows, _ = decode_values(values, size, min_group_size=1)
    assert rows == [{"tags[]": ["a", "b"]}, {"tags": "1"}, {"tags.x": "true"}, {"tags": "c"}, {}]
    assert not fallback_texts


@pytest.mark.parametrize("size", [2, 200])
@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("5.5e-06", "0.0000055"),
        ("0.00000015", "1.5e-7"),
        ("12345678901.5", "1.23456789015e+10"),
        ("0.10000000000000001", "0.1"),
        ("2.5000000000000000001", "2.5"),
    ],
)
def test_a_float_has_one_spelling_alone_and_among_strings(number, expected, size):
    record = b'{"a": %s}' % number.encode()
    assert decode_values([record])[0] == [{"a": expected}]
    assert decode_values([{"a": "x"}, record] * size, size)[0] == [{"a": "x"}, {"a": expected}] * size


def test_the_flat_kernel_keeps_only_the_shortest_spelling_of_a_float():
    generator = np.random.default_rng(0)
    values = (generator.normal(size=3000) * 10.0 ** generator.integers(-3, 6, 3000)).tolist()
    texts = [text for value in values for text in (repr(value), f"{value:.16g}", f"{value:.17g}")]
    texts += [text[:-1] + str(generator.integers(1, 10)) for text in texts]
    texts = [text for text in texts if "e" not in text]
    records = pad_records(concatenate_records([b'{"a":%s}' % text.encode() for text in texts]))
    table, parsed = parse_flat(*records, compile_flat_schema(pa.schema({"a": pa.string()})))
    is_shortest = np.array([text == repr(float(text)) for text in texts])
    assert table["a"].to_pylist() == np.array(texts)[parsed].tolist()
    assert is_shortest[parsed].all()
    assert parsed[is_shortest].mean() > 0.99


def test_a_large_float_beside_a_long_integer_keeps_its_value():
    rows, _ = decode_values([{"a": 4.479856586443257e16, "b": 2**53 - 1}])
    assert rows == [{"a": "44798565864432568", "b": str(2**53 - 1)}]


def test_nan_is_missing_and_the_last_duplicate_key_is_used():
    assert decode_values([b'{"a":NaN,"b":1}', b'{"a":1,"a":2}']) == ([{"b": "1"}, {"a": "2"}], {})


def test_names_that_differ_in_case_share_a_column():
    assert decode_values([{"Label": 1}, {"label": "no"}])[0] == [{"Label": "1"}, {"Label": "no"}]


def test_only_malformed_records_of_an_irregular_stream_use_the_fallback(fallback_texts):
    values = [{"n": n if n < 1500 else f"n{n}", f"field{n % 7 + n // 500}": n / 2} for n in range(3000)]
    values[::100] = [b'{"n":1,,}', b'{"n":'] * 15
    rows, reasons = decode_values(values)
    assert (len(rows), len(reasons), len(fallback_texts)) == (2970, 30, 30)


@pytest.fixture
def arrow_calls(monkeypatch):
    sizes, parse = [], json_parsers.read_json

    def read_and_count(text, schema, infer, parallel):
        sizes.append(len(text))
        return parse(text, schema, infer, parallel)

    monkeypatch.setattr(json_parsers, "read_json", read_and_count)
    return sizes


IRREGULAR_STREAMS = {
    "invalid syntax": lambda n: b'{"f0":oops}' if n % 100 == 7 else {f"f{k}": n for k in range(30)},
    "wrong types": lambda n: {
        f"f{k}": "oops" if n % 100 == 7 and n // 100 % 30 == k else n for k in range(30)
    },
    "transient fields": lambda n: {f"f{(n * k) % 50}": n for k in range(9)} | {f"new{n // 3000}": "x"},
}


@pytest.mark.parametrize("stream_name", IRREGULAR_STREAMS)
def test_an_irregular_stream_is_parsed_in_few_arrow_calls(stream_name, fallback_texts, arrow_calls):
    values = [
        value if isinstance(value, bytes) else json.dumps(value).encode()
        for value in map(IRREGULAR_STREAMS[stream_name], range(8000))
    ]
    decoder = JsonDecoder(Settings())
    decoder.decode(values[:4000])
    del arrow_calls[:], fallback_texts[:]
    table, errors = decoder.decode(values[4000:])
    assert len(fallback_texts) == len(errors) == 4000 - table.num_rows
    assert len(errors) == (40 if stream_name == "invalid syntax" else 0)
    assert len(arrow_calls) <= 12


@pytest.mark.parametrize(
    "outlier",
    [
        *(b'{"a":{"b":1}', b'{"c":1,2}', b'{"c":1,"c":2}', b'{"d":[1,"x"]}', b'{"d":[1,]}', b'{"d":[1}}'),
        *(
            b'{"a":{"b":"x"}}',
            b'{"a":[]}',
            b'{"c":NaN}',
            rb'{"c":"\x"}',
            rb'{"c":"\ud83d"}',
            rb'{"c":"\u12g4"}',
        ),
    ],
)
def test_only_the_record_rejected_by_arrow_uses_the_python_fallback(outlier, fallback_texts):
    decode_values([outlier if n % 100 == 7 else {"a": {"b": n}, "e": "😀\n"} for n in range(1000)])
    assert fallback_texts == [outlier.decode()] * 10


@pytest.mark.parametrize("template", ['{"a":%s}', '{"a":{"b":%s}}', '{"a":[%s]}'])
@pytest.mark.parametrize("values", [["1.5", '"NA"', "true"], ["7", str(2**64 - 1)], ["0.5", str(2**53 + 1)]])
def test_frequent_mixed_types_do_not_use_the_fallback(template, values, fallback_texts):
    rows, _ = decode_values([(template % value).encode() for value in values * 600], 600)
    expected = [[value.strip('"')] if "[" in template else value.strip('"') for value in values * 600]
    assert ([cell for row in rows for cell in row.values()], fallback_texts) == (expected, [])


def test_wide_records_are_parsed_in_few_arrow_calls(fallback_texts, arrow_calls):
    record = json.dumps(dict.fromkeys(map("column{}".format, range(2000)), 1.5)).encode()
    table, _ = JsonDecoder(Settings()).decode([record] * 120)
    assert (table.shape, fallback_texts, len(arrow_calls) <= 8) == ((120, 2000), [], True)


@pytest.mark.parametrize("extra", [{}, {"user": {"age": 1}}])
def test_fields_that_no_longer_occur_leave_the_cached_schema(extra):
    decoder = JsonDecoder(Settings())
    for names in ("abc", "xy", "xy", "xy"):
        table, _ = decoder.decode([json.dumps(dict.fromkeys(names, 1) | extra).encode()] * 2000)
    assert table.schema.names == ["user.age"] * bool(extra) + ["x", "y"]


def test_fields_that_are_always_null_stay_in_the_cached_schema(arrow_calls):
    decoder, values = JsonDecoder(Settings()), [b'{"a":1,"b":null,"c":null}'] * 2000
    decoder.decode(values)
    arrow_calls.clear()
    assert [len(decoder.decode(values)[0]) for _ in range(3)] == [2000] * 3
    assert not arrow_calls


def test_a_record_with_too_many_fields_never_reaches_arrow(arrow_calls):
    _, reasons = decode_values([dict.fromkeys(map(str, range(10_001)), 1)])
    assert ("input.max_fields" in reasons[0], arrow_calls) == (True, [])


def test_dates_are_normalized(write_file):
    path = write_file(
        '{"At":"31/01/2024 10:00","day":"31/01/2024"}\n{"At":"01/02/2024 11:00"}\n{}\n', "a.jsonl"
    )
    assert read_files(path, data={"time": "at"}).rows == [
        {"At": "2024-01-31T10:00", "day": "2024-01-31"},
        {"At": "2024-02-01T11:00"},
        {},
    ]


def test_a_comment_above_an_array_is_rejected(write_file):
    result = read_files(write_file("// exported\n" + json.dumps(RECORDS, indent=1), "a.json"))
    assert (result.rows, len(result.rejected)) == (EXPECTED, 1)


def generate_value(rng, depth):
    type_index = rng.randrange(6 if depth else 4)
    if type_index == 4:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if type_index == 5:
        return {name: generate_value(rng, depth - 1) for name in rng.sample("abc", rng.randrange(3))}
    return rng.choice([None, True, 7, -2.5, 3.0, 2**60 + 1, "x", '"a": 1}', "2024-01-31", "é"])


@pytest.mark.parametrize("seed", range(25))
def test_arrow_and_python_agree_on_random_and_mutated_messages(seed):
    rng = random.Random(seed)
    values = []
    for _ in range(80):
        record = {name: generate_value(rng, seed % 4) for name in rng.sample("abcd", rng.randrange(4))}
        text = bytearray(json.dumps(record).encode())
        if rng.random() < 0.15:
            text[rng.randrange(len(text))] = rng.choice(b'{}[]",:\\ \n\x00\xff')
        values.append(bytes(text))
    # More than 4 bytes of leading whitespace force the Python fallback.
    expected_rows, expected_reasons = decode_values([b" " * 9 + value for value in values])
    for size in (1, 3, 80):
        rows, reasons = decode_values(values, size, min_group_size=1)
        assert (rows, reasons.keys()) == (expected_rows, expected_reasons.keys())
