"""Hashing and parsing, against other implementations."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numba
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

from tidemill_models.features.parsing import hash_strings, read_column
from tidemill_models.features.word_parsing import parse_decimal_word


def parse_number(text):
    return read_column(pa.array([text]))[0][0]


@given(st.text(st.characters(min_codepoint=33, exclude_categories=["Cs"]), min_size=1))
def test_text_is_hashed_with_murmur3(text):
    assert hash_strings(pa.array([text]))[0] == max(murmurhash3_32(text, positive=True), 3)


@given(st.floats(1e-100, 1e100), st.sampled_from(["{!r}", "-{!r}", " +{:.6e} ", "{:.17G}"]))
def test_number_parsing_matches_python(number, template):
    text = template.format(number)
    assert parse_number(text) == float(text)


@given(st.text("0123456789.eE+- x", max_size=9))
def test_text_is_numeric_only_if_python_parses_it(text):
    try:
        expected = float(text)
    except ValueError:
        assert np.isnan(parse_number(text))
    else:
        assert not np.isnan(parse_number(text))
        assert not 1e-100 < abs(expected) < 1e100 or parse_number(text) == expected


@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.none() | st.integers(-720, 840).map(lambda minutes: timezone(timedelta(minutes=minutes))),
    st.sampled_from("T "),
)
def test_time_parsing_matches_python(timestamp, zone, separator):
    parsed = read_column(pa.array([timestamp.replace(tzinfo=zone).isoformat(separator)]), as_time=True)[0][0]
    assert parsed == pytest.approx(timestamp.replace(tzinfo=zone or UTC).timestamp(), rel=0, abs=1e-5)


@pytest.mark.parametrize("text", ["2023-02-29", "2024-13-01", "2024-01-01T25:00", "2024-01-01 soon"])
def test_invalid_times_parse_as_nan(text):
    assert np.isnan(read_column(pa.array([text]), as_time=True)[0][0])


def test_missing_markers():
    _, missing_mask = read_column(pa.array(["", "  ", "NA", "n/a", "NaN", "NULL", None, "0", "nap"]))
    assert missing_mask.tolist() == [True] * 7 + [False] * 2


def test_hashing_rejects_a_column_that_has_no_offsets():
    with pytest.raises(TypeError, match="int64"):
        hash_strings(pa.array([1, 2]))


def test_a_slice_is_read_from_its_offset():
    for column in (pa.array([1, None, 3, None, 5]), pa.array(["1", None, "3", None, "5"])):
        np.testing.assert_array_equal(read_column(column.slice(1))[0], [np.nan, 3, np.nan, 5])


@numba.njit
def parse_words(words, lengths):
    return [parse_decimal_word(words[index], lengths[index]) for index in range(len(words))]


def test_a_decimal_word_is_parsed_as_python_does_whatever_follows_it():
    random = np.random.default_rng(0)
    texts = random.choice(np.frombuffer(b"0123456789" * 3 + b"...--/:,e\xae\xff\0", np.uint8), (50_000, 8))
    lengths = random.integers(10, size=len(texts), dtype=np.int32)
    expected = [
        float(text)
        if length <= 8 and re.fullmatch(rb"-?(\d+\.?\d*|\.\d+)", text := row[:length].tobytes())
        else np.nan
        for row, length in zip(texts, lengths, strict=True)
    ]
    assert np.isfinite(expected).sum() > 10_000
    np.testing.assert_array_equal(parse_words(texts.view(np.int64).ravel(), lengths), expected)
