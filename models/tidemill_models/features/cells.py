"""Encodes one cell of any kind, and infers the kind of its column."""

import math
from typing import Any

import numpy as np

from tidemill_models.features import columns as statistics
from tidemill_models.features import digests, parsing, tokenization
from tidemill_models.features.columns import SENSITIVE_ROUNDED
from tidemill_models.features.parsing import (
    LISTS,
    MAPS,
    STRINGS,
    is_missing_marker,
    parse_number,
    parse_time,
)
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, PRESENT_TOKEN, Kind
from tidemill_models.features.tokenization import FeatureBuffer, NameContext
from tidemill_models.intrinsics import (
    load_uint8,
)
from tidemill_models.jit import inline_kernel, noinline_kernel

_NUMBER, _CATEGORY, _TEXT, _TIMESTAMP = map(int, (Kind.NUMBER, Kind.CATEGORY, Kind.TEXT, Kind.TIMESTAMP))
_MIN_SPACES_IN_TEXT = 3


@noinline_kernel
def infer_kind(start: int, end: int) -> int:
    """Return the kind of the raw text at addresses [`start`, `end`)."""
    if not math.isnan(parse_number(start, end)):
        return _NUMBER
    if not math.isnan(parse_time(start, end)):
        return _TIMESTAMP
    space_count = 0
    for address in range(start, end):
        space_count += load_uint8(address) == 32
    return _TEXT if space_count >= _MIN_SPACES_IN_TEXT else _CATEGORY


@noinline_kernel
def _infer_from_text(column: Any, start: int, end: int, learning: bool) -> bool:
    """Count the text towards the kind of `column`.

    Return whether to read it as missing, which applies until the column has a value: to a placeholder, and
    to any text that is not learned. So a column of only nulls is scored like an unknown column.
    """
    if not learning or (not column.sensitive and parsing.is_placeholder(start, end)):
        return bool(column.inference_remaining == statistics.TYPE_INFERENCE_COUNT)
    if not is_missing_marker(start, end):
        text_hash = tokenization.hash_category(column.seed, start, end)
        statistics.update_type_counts(column, infer_kind(start, end), text_hash)
    return False


@noinline_kernel
def _encode_digest(
    output: FeatureBuffer, cursor: int, column: Any, start: int, end: int, learning: bool
) -> tuple[int, int, float]:
    """Like `encode_value`, for a digest. It appends nothing for a number, and returns `NUMBER_TOKEN`."""
    value_kind, first_word = digests.read_kind(start), digests.get_first_word_field(start)
    if column.inference_remaining and learning:
        statistics.update_type_counts(column, value_kind, digests.read_field(start, 0))
    number = digests.read_number(start)
    if column.kind == _NUMBER and math.isfinite(number):
        return cursor, NUMBER_TOKEN, number
    first, last, token = 0, 1, digests.read_field(start, 0)
    if column.kind == _TEXT:
        first, last, token = first_word, digests.count_fields(start, end), PRESENT_TOKEN
    elif column.kind == _TIMESTAMP and value_kind == _TIMESTAMP:
        first, last, token = 1, first_word, PRESENT_TOKEN
    elif column.kind != _CATEGORY:
        column.type_mismatches += learning
    return tokenization.emit_digest_fields(output, cursor, start, first, last), token, math.nan


@inline_kernel
def encode_value(
    output: FeatureBuffer, cursor: int, context: NameContext, column: Any, buffers: Any, row: int, mode: Any
) -> tuple[int, int, float]:
    """Append the features of the value in `row`. Return the new cursor, the value's token and its number."""
    (learning, additive), storage, kind = mode, buffers.storage, column.kind
    number, start, end, seed = math.nan, 0, 0, column.seed
    if not parsing.is_present(buffers, row):
        return cursor, MISSING_TOKEN, number
    if storage == STRINGS:
        start, end = parsing.get_text_bounds(buffers, row)
        if column.sensitive and digests.is_digest(start, end):
            cursor, token, number = _encode_digest(output, cursor, column, start, end, learning)
            if token != NUMBER_TOKEN:
                return cursor, token, number
        else:
            if column.inference_remaining and _infer_from_text(column, start, end, learning):
                return cursor, MISSING_TOKEN, number
            kind = column.kind
            if kind == _NUMBER:
                number = parse_number(start, end)
        if math.isnan(number) and is_missing_marker(start, end):
            return cursor, MISSING_TOKEN, number
    elif storage == MAPS:
        cursor = tokenization.emit_map(output, cursor, context, seed, buffers, row, additive)
        return cursor, PRESENT_TOKEN, number
    elif storage == LISTS:
        cursor = tokenization.emit_list(output, cursor, context, column, buffers, row, mode)
        return cursor, PRESENT_TOKEN, number
    else:
        number = parsing.load_number(buffers, row)
        if not math.isfinite(number):
            return cursor, MISSING_TOKEN, number

    if not math.isnan(number):
        number = statistics.clip_number(number)
        if column.sensitive == SENSITIVE_ROUNDED:
            number = digests.round_number(number)
        cursor = tokenization.emit_number(output, cursor, context, column, number, additive)
        if learning:
            statistics.update_moments(column, number)
        return cursor, NUMBER_TOKEN, number
    if kind != _CATEGORY:
        if kind == _TEXT:
            return tokenization.emit_words(output, cursor, context, seed, start, end), PRESENT_TOKEN, number
        time = parse_time(start, end) if kind == _TIMESTAMP else math.nan
        if not math.isnan(time):
            return tokenization.emit_calendar(output, cursor, context, seed, time), PRESENT_TOKEN, number
        if not column.sensitive and parsing.is_placeholder(start, end):
            return cursor, MISSING_TOKEN, number
        column.type_mismatches += learning
    cursor = tokenization.emit_category(output, cursor, context, seed, start, end)
    return cursor, output.hashes[np.uint64(cursor - 1)], number
