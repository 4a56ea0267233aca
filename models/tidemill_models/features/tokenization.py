"""The tokens of one value, with hashed output (`emit_*`) and exact output (`tokenize_*`).

Each `emit_*` function appends features to `output` at `cursor`, and returns the new cursor.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tidemill_models.features import digests, names, parsing
from tidemill_models.features.columns import (
    ALWAYS_VECTOR,
    MAX_NUMBER,
    NOT_VECTOR,
    compute_z_score,
    find_knots,
    update_moments,
)
from tidemill_models.features.hashing import CASE_INSENSITIVE, CASE_SENSITIVE, combine_hash, hash_text
from tidemill_models.intrinsics import (
    count_trailing_zeros,
    float_to_bits,
    get_address,
    get_pointer,
    load_uint8,
)
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F32, F64, I32, I64, U8, U32

NUMBER_WIDTH, CALENDAR_WIDTH = 3, 4
"""The feature counts of a number and of a timestamp."""
_MAX_SPARSE_VALUE = 1e6
_MAX_PREFETCHED_NAMES = 128
_LOGARITHMS = np.array([math.log(max(count, 1)) for count in range(1024)])
_FOUR_DIGITS = (np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10 + 48) @ (1 << 8 * np.arange(4))
"""The zero-padded digits of each number below 10,000, as a little-endian word."""
_MISSING_CODE, _COORDINATE_BASE = 1, 1000

NameContext: TypeAlias = tuple[int, int]
"""The row's stream position (-1 to record no names) and the column's index."""


class FeatureBuffer(NamedTuple):
    hashes: U32
    values: F32
    name_table: Any


@inline_kernel
def _is_word_byte(byte: int) -> bool:
    return byte >= 128 or 48 <= byte <= 57 or 97 <= byte | 32 <= 122


@inline_kernel
def _find_word_end(start: int, end: int) -> int:
    """Return the address of the first separator in [`start`, `end`), or `end`."""
    while start < end and _is_word_byte(load_uint8(start)):
        start += 1
    return start


@inline_kernel
def _get_calendar_codes(epoch_seconds: float) -> tuple[int, int, int, int]:
    """Return the codes of the hour, weekday, month and hour of the week, in UTC."""
    week_hour = (math.floor(epoch_seconds / 3600) + 3 * 24) % (7 * 24)  # 1970 began on a Thursday
    day = (math.floor(epoch_seconds / 86400) + 719468) % 146097
    year = (day - day // 1460 + day // 36524 - day // 146096) // 365
    month = ((5 * (day - year * 365 - year // 4 + year // 100) + 2) // 153 + 2) % 12 + 1
    hour_code, weekday_code = names.HOUR_BASE + week_hour % 24, names.WEEKDAY_BASE + week_hour // 24
    return hour_code, weekday_code, names.MONTH_BASE + month, names.WEEK_HOUR_BASE + week_hour


@inline_kernel
def emit_feature(
    output: FeatureBuffer, cursor: int, context: NameContext, feature_hash: int, value: float, name: Any
) -> int:
    """Append one feature. `name` is its (feature type, payload, text address)."""
    output.hashes[np.uint64(cursor)] = feature_hash  # An unsigned index skips the negative-index check.
    output.values[np.uint64(cursor)] = value
    if context[0] >= 0:
        names.record_name(output.name_table, feature_hash, context, name)
    return cursor + 1


@inline_kernel
def hash_missing(seed: int) -> int:
    return combine_hash(seed, _MISSING_CODE)


@inline_kernel
def hash_knot(seed: int, knot: float) -> int:
    return combine_hash(seed, float_to_bits(knot))


@inline_kernel
def emit_missing(output: FeatureBuffer, cursor: int, context: NameContext, seed: int) -> int:
    return emit_feature(output, cursor, context, hash_missing(seed), 1.0, (names.MISSING, 0, 0))


@inline_kernel
def emit_number(
    output: FeatureBuffer, cursor: int, context: NameContext, column: Any, number: float, additive: bool
) -> int:
    """Append the z-score of `number` and, if `additive`, the weights of its two linear-spline knots."""
    seed, z_score = column.seed, compute_z_score(column, number)
    cursor = emit_feature(output, cursor, context, seed, z_score, (names.LINEAR, 0, 0))
    if additive:
        inner, outer, fraction = find_knots(column, number)
        name = (names.KNOT, float_to_bits(inner), 0)
        cursor = emit_feature(output, cursor, context, hash_knot(seed, inner), 1 - fraction, name)
        name = (names.KNOT, float_to_bits(outer), 0)
        cursor = emit_feature(output, cursor, context, hash_knot(seed, outer), fraction, name)
    return cursor


@inline_kernel
def hash_category(seed: int, start: int, end: int) -> int:
    case_mask = CASE_INSENSITIVE if parsing.is_boolean(start, end) else CASE_SENSITIVE
    return hash_text(seed, start, parsing.strip_point_zero(start, end) - start, case_mask)


@inline_kernel
def emit_category(
    output: FeatureBuffer, cursor: int, context: NameContext, seed: int, start: int, end: int
) -> int:
    name = names.CATEGORY, parsing.strip_point_zero(start, end) - start, start
    return emit_feature(output, cursor, context, hash_category(seed, start, end), 1.0, name)


@noinline_kernel
def emit_calendar(output: FeatureBuffer, cursor: int, context: NameContext, seed: int, seconds: float) -> int:
    for code in _get_calendar_codes(seconds):
        name = (names.CALENDAR, code, 0)
        cursor = emit_feature(output, cursor, context, combine_hash(seed, code), 1.0, name)
    return cursor


@noinline_kernel
def emit_words(
    output: FeatureBuffer, cursor: int, context: NameContext, seed: int, start: int, end: int
) -> int:
    """Append the unigrams and bigrams of the text at addresses [`start`, `end`)."""
    previous, previous_start = 0, 0
    while start < end:
        stop = _find_word_end(start, end)
        if stop > start:
            unigram = hash_text(seed, start, stop - start, CASE_INSENSITIVE)
            cursor = emit_feature(output, cursor, context, unigram, 1.0, (names.WORDS, stop - start, start))
            if previous_start:
                name = (names.WORDS, stop - previous_start, previous_start)
                cursor = emit_feature(output, cursor, context, combine_hash(previous, unigram), 1.0, name)
            previous, previous_start = unigram, start
        start = stop + 1
    return cursor


@noinline_kernel
def emit_digest_fields(output: FeatureBuffer, cursor: int, start: int, first: int, last: int) -> int:
    """Append the hashes in fields [`first`, `last`) of the digest at address `start`. They have no names."""
    for index in range(first, last):
        cursor = emit_feature(output, cursor, (-1, 0), digests.read_field(start, index), 1.0, (0, 0, 0))
    return cursor


@inline_kernel
def is_coordinate(number: float) -> bool:
    """Whether a list item with the value `number` is a vector coordinate rather than a category."""
    return 0 < number % 1 < 1


@inline_kernel
def _log_scale_and_clip(value: float, additive: bool) -> float:
    """Return `value` clipped to ±1e6. If `additive`, first map magnitudes above 1 to `1 + log(abs(value))`.

    List and map values have no scaler, so a large one would dominate its row.
    """
    magnitude = min(abs(value), MAX_NUMBER)
    if additive and magnitude > 1:
        is_tabulated = magnitude < len(_LOGARITHMS) and int(magnitude) == magnitude
        magnitude = 1 + (_LOGARITHMS[int(magnitude)] if is_tabulated else math.log(magnitude))
    return math.copysign(min(magnitude, _MAX_SPARSE_VALUE), value)


@inline_kernel
def _get_vector_length(previous: int, buffers: Any, first: int, last: int) -> int:
    """Return a column's `vector_length` after the list of items [`first`, `last`)."""
    if previous < 0 or first == last:
        return previous
    if last - first < 2 or previous not in (0, last - first):
        return NOT_VECTOR
    for item in range(first, last):
        start, end = parsing.get_text_bounds(buffers, item)
        if math.isnan(parsing.parse_number(start, end)) and not parsing.is_missing_marker(start, end):
            return NOT_VECTOR
    return last - first


@noinline_kernel
def emit_map(
    output: FeatureBuffer,
    cursor: int,
    context: NameContext,
    seed: int,
    buffers: Any,
    row: int,
    additive: bool,
) -> int:
    """Append the finite, non-zero values of the map in `row`."""
    first, last = parsing.read_offsets(buffers.item_offsets, row)
    if context[0] >= 0:  # Hashing twice costs less than the cache misses.
        for item in range(first, min(last, first + _MAX_PREFETCHED_NAMES)):
            start, end = parsing.get_text_bounds(buffers, item)
            names.prefetch_bucket(output.name_table, hash_text(seed, start, end - start, CASE_SENSITIVE))
    numbers = get_pointer(buffers.numbers, np.float64)
    for item in range(first, last):
        (start, end), value = parsing.get_text_bounds(buffers, item), numbers[item]
        if digests.is_digest(start, end):
            feature_hash = digests.read_field(start, 0)
        else:
            feature_hash = hash_text(seed, start, end - start, CASE_SENSITIVE)
        if value != 1:  # Most values are 1, which needs no transform.
            if value == 0 or not math.isfinite(value):
                continue
            value = _log_scale_and_clip(value, additive)
        cursor = emit_feature(
            output, cursor, context, feature_hash, value, (names.MAP_ITEM, end - start, start)
        )
    return cursor


@noinline_kernel
def emit_list(
    output: FeatureBuffer,
    cursor: int,
    context: NameContext,
    column: Any,
    buffers: Any,
    row: int,
    mode: tuple[bool, bool],
) -> int:
    """Append the categories of the list in `row`. Its non-integer numbers are vector coordinates.

    While all lists are numeric and of one length, an integer may be a count or an id, so it is both, and
    the coordinates are standardised by the moments of them all.
    """
    (learning, additive), seed = mode, column.seed
    first, last = parsing.read_offsets(buffers.item_offsets, row)
    vector_length = _get_vector_length(column.vector_length, buffers, first, last)
    if learning:
        column.vector_length = vector_length
    for item in range(first, last):
        start, end = parsing.get_text_bounds(buffers, item)
        if parsing.is_missing_marker(start, end):
            continue
        value, name = parsing.parse_number(start, end), (names.COORDINATE, item - first, 0)
        if digests.is_digest(start, end):
            value = digests.read_number(start)
            if math.isnan(value):
                cursor = emit_digest_fields(output, cursor, start, 0, 1)
                continue
        elif not is_coordinate(value) and vector_length != ALWAYS_VECTOR:
            cursor = emit_category(output, cursor, context, seed, start, end)
            if vector_length == NOT_VECTOR:
                continue
        feature_hash = combine_hash(seed, _COORDINATE_BASE + item - first)
        if vector_length not in (0, NOT_VECTOR) and math.isfinite(value):
            value = _log_scale_and_clip(value, additive)
            cursor = emit_feature(output, cursor, context, feature_hash, compute_z_score(column, value), name)
            if learning:
                update_moments(column, value)
        elif value != 0 and math.isfinite(value):
            value = _log_scale_and_clip(value, additive)
            cursor = emit_feature(output, cursor, context, feature_hash, value, name)
    return cursor


@kernel
def tokenize_times(epoch_seconds: F64) -> I64:
    """Return the hour, weekday and month codes of each of `epoch_seconds`, with shape (3, rows)."""
    codes = np.empty((3, len(epoch_seconds)), np.int64)
    for row in range(len(epoch_seconds)):
        codes[0, row], codes[1, row], codes[2, row], _ = _get_calendar_codes(epoch_seconds[row])
    return codes


@inline_kernel
def _copy_token(text: U8, offsets: I32, count: int, start: int, end: int, lower_case: bool) -> int:
    for index in range(end - start):
        byte = load_uint8(start + index)
        text[offsets[count] + index] = byte | parsing.LOWER_CASE_BIT if lower_case and byte < 128 else byte
    offsets[count + 1] = offsets[count] + end - start
    return count + 1


@kernel
def _tokenize_strings(layout: Any, as_words: bool, text: U8, offsets: I32, token_counts: I64) -> None:
    buffers, count = layout[0], 0
    for row in range(len(token_counts)):
        start, end = parsing.read_offsets(buffers.offsets, row)
        start, end, first = buffers.text + start, buffers.text + end, count
        if as_words:
            while start < end:
                stop = _find_word_end(start, end)
                if stop > start:
                    count = _copy_token(text, offsets, count, start, stop, True)
                start = stop + 1
        else:
            end = parsing.strip_point_zero(start, end)
            count = _copy_token(text, offsets, count, start, end, parsing.is_boolean(start, end))
        token_counts[row] = count - first


def tokenize_strings(column: pa.StringArray, *, as_words: bool) -> tuple[pa.Array, I64]:
    """Return the tokens of `column` (no nulls) and each row's token count: its words, or one category."""
    size, token_counts = column.nbytes, np.empty(len(column), np.int64)
    text, offsets = np.empty(size, np.uint8), np.zeros(size // 2 * as_words + len(column) + 1, np.int32)
    layout = np.array([parsing.get_buffers(column, [])], parsing.BUFFERS)
    _tokenize_strings(layout, as_words, text, offsets, token_counts)
    tokens = pa.StringArray.from_buffers(token_counts.sum(), pa.py_buffer(offsets), pa.py_buffer(text))
    return tokens, token_counts


@kernel
def _write_digits(indices: I64, text: U8, offsets: I32) -> None:
    offsets[0] = end = 0
    for item in range(len(indices)):
        value = np.uint64(indices[item])
        if value < len(_FOUR_DIGITS) ** 2:
            high, low = value // np.uint64(10_000), value % np.uint64(10_000)
            word = _FOUR_DIGITS[high] | _FOUR_DIGITS[low] << 32
            zero_count = count_trailing_zeros(word ^ 0x3030303030303030 | 1 << 56) >> 3
            get_pointer(get_address(text, end), np.int64)[0] = word >> 8 * zero_count
            end += 8 - zero_count
        else:
            offsets[0] = -1
        offsets[item + 1] = end


def format_indices(indices: np.ndarray) -> pa.Array:
    """Return the non-negative `indices` as decimal strings, three times as fast as Arrow's cast."""
    text, offsets = np.empty(8 * len(indices) + 8, np.uint8), np.empty(len(indices) + 1, np.int32)
    _write_digits(indices.astype(np.int64), text, offsets)
    if offsets[0]:  # An index has over eight digits.
        return pa.array(indices).cast(pa.string())
    return pa.StringArray.from_buffers(len(indices), pa.py_buffer(offsets), pa.py_buffer(text))
