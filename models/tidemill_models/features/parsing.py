"""Read Arrow columns in place, and parse their strings as missing markers, numbers or ISO 8601 times.

An Arrow cast fails the whole column for one invalid value; a stream needs a result for each value.
Throughout, `start` and `end` are the addresses of a half-open byte range.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features.hashing import CASE_SENSITIVE, hash_text
from tidemill_models.features.word_parsing import parse_word
from tidemill_models.intrinsics import (
    load_float64,
    load_int64,
    load_uint8,
    load_uint32,
    multiply_add,
    prefetch,
)
from tidemill_models.jit import in_place_kernel, inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, I64, Bools

ABSENT, INTEGERS, FLOATS, STRINGS, LISTS, MAPS = range(6)
BUFFERS = np.dtype(
    [
        ("storage", np.int64),
        ("validity", np.int64),  # 0 if nothing is null
        ("first_bit", np.int64),
        ("item_offsets", np.int64),  # for lists and maps
        ("offsets", np.int64),
        ("text", np.int64),
        ("numbers", np.int64),  # for a dictionary, the tokens of its strings, or 0
        ("keys", np.int64),  # for a dictionary, each row's int32 index into the strings, else 0
    ]
)
"""The storage type and buffer addresses of one column."""
NO_BUFFERS = (ABSENT, 0, 0, 0, 0, 0, 0, 0)

_STORAGE_BY_TYPE = {pa.int64().id: INTEGERS, pa.float64().id: FLOATS, pa.string().id: STRINGS}
_CACHE_LINE_BYTES, _MAX_PREFETCH_BYTES = 64, 2048
_SPACE, _PLUS, _MINUS, _POINT, _ZERO, _COLON, _E, _F, _I, _N, _T, _Z = b" +-.0:efintz"
LOWER_CASE_BIT = 0x20
_NA, _N_A, _NAN, _NULL, _INF, _MINUS_INF, _TRUE, _FALSE, _UTC = map(
    int.from_bytes, (b"na", b"n/a", b"nan", b"null", b"inf", b"-inf", b"true", b"false", b"utc")
)

MISSING_MARKERS = frozenset({"", "na", "n/a", "nan", "null", "inf", "-inf"})
PLACEHOLDERS = frozenset(
    {
        "\\n",
        "(null)",
        "<null>",
        "[null]",
        "none",
        "nil",
        "undefined",
        "missing",
        "<na>",
        "nat",
        "n.a.",
        "na_real_",
    }
    | {"#n/a", "#na", "#null!", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "?", "-", "--", "."}
    | {"-nan", "+inf", "infinity", "-infinity"}
)
"""Missing values where a number, a time or a label is expected. In other columns they are ordinary text."""
_PACKED_BYTES = 7
_MAX_PLACEHOLDER_BYTES = max(map(len, PLACEHOLDERS))
_PLACEHOLDER_CODES = np.array(
    [
        int.from_bytes([len(text), *(byte | LOWER_CASE_BIT for byte in text[:_PACKED_BYTES].encode())])
        for text in sorted(PLACEHOLDERS)
    ]
)

# Each power of ten as the sum of two floats, which makes products exact to about 100 bits.
_MAX_EXPONENT = 120
_EXACT_POWERS = [Fraction(10) ** exponent for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
_POWERS = np.array([(float(power), float(power - Fraction(float(power)))) for power in _EXACT_POWERS])


def get_buffers(column: pa.Array, keep_alive: list[pa.Array]) -> tuple[int, ...]:
    """Return a canonical `column`'s `BUFFERS` record, valid while the arrays added to `keep_alive` exist."""
    keep_alive.append(column)
    buffers, first = column.buffers(), column.offset
    validity = buffers[0].address if column.null_count else 0
    data = buffers[1].address if buffers[1] else 0
    storage = _STORAGE_BY_TYPE.get(column.type.id)
    if storage == STRINGS:
        return STRINGS, validity, first, 0, data + 4 * first, buffers[2].address if buffers[2] else 0, 0, 0
    if storage:
        return storage, validity, first, 0, 0, 0, data + 8 * first, 0
    if isinstance(column, pa.DictionaryArray):
        offsets, text = get_buffers(_fill_nulls(column.dictionary, ""), keep_alive)[4:6]
        return STRINGS, validity, first, 0, offsets, text, 0, data + 4 * first
    if pa.types.is_map(column.type):
        offsets, text = get_buffers(column.keys, keep_alive)[4:6]
        numbers = get_buffers(_fill_nulls(column.items, math.nan), keep_alive)[6]
        return MAPS, validity, first, data + 4 * first, offsets, text, numbers, 0
    offsets, text = get_buffers(_fill_nulls(column.values, ""), keep_alive)[4:6]
    return LISTS, validity, first, data + 4 * first, offsets, text, 0, 0


def _fill_nulls(items: pa.Array, fill_value: str | float) -> pa.Array:
    return items.fill_null(fill_value) if items.null_count else items


@inline_kernel
def read_bit(address: int, index: int) -> int:
    return int(load_uint8(address + (index >> 3)) >> (index & 7)) & 1


@inline_kernel
def is_present(buffers: Any, row: int) -> bool:
    if buffers.validity == 0:
        return bool(buffers.storage != ABSENT)
    return bool(read_bit(buffers.validity, buffers.first_bit + row))


@inline_kernel
def read_offsets(address: int, index: int) -> tuple[int, int]:
    """Return elements `index` and `index + 1` of the Arrow offsets buffer at `address`."""
    return load_uint32(address + 4 * index), load_uint32(address + 4 * index + 4)


@inline_kernel
def get_text_bounds(buffers: Any, index: int) -> tuple[int, int]:
    """Return the start and end addresses of string `index`, without surrounding white space."""
    start, end = read_offsets(
        buffers.offsets, load_uint32(buffers.keys + 4 * index) if buffers.keys else index
    )
    return _trim_text(buffers.text + start, buffers.text + end)


@inline_kernel
def load_number(buffers: Any, index: int) -> float:
    address = buffers.numbers + 8 * index
    return float(load_int64(address)) if buffers.storage == INTEGERS else float(load_float64(address))


@inline_kernel
def prefetch_range(start: int, end: int) -> None:
    while start < end:
        prefetch(start)
        start += _CACHE_LINE_BYTES


@inline_kernel
def prefetch_next_rows(buffers: Any, first: int, last: int) -> None:
    """Prefetch the data after row `last`, about as many bytes as rows [`first`, `last`) occupy."""
    if buffers.storage == STRINGS and not buffers.keys:
        start, end = load_uint32(buffers.offsets + 4 * first), load_uint32(buffers.offsets + 4 * last)
        prefetch_range(buffers.text + end, buffers.text + end + min(end - start, _MAX_PREFETCH_BYTES))
        prefetch_range(buffers.offsets + 4 * last, buffers.offsets + 4 * (2 * last - first + 1))
    elif buffers.storage in (INTEGERS, FLOATS):
        prefetch_range(buffers.numbers + 8 * last, buffers.numbers + 8 * (2 * last - first))


@inline_kernel
def _trim_text(start: int, end: int) -> tuple[int, int]:
    while start < end and load_uint8(start) <= _SPACE:
        start += 1
    while start < end and load_uint8(end - 1) <= _SPACE:
        end -= 1
    return start, end


@inline_kernel
def _pack_lower_case(start: int, end: int) -> int:
    packed = 0
    for address in range(start, end):
        packed = (packed << 8) | load_uint8(address) | LOWER_CASE_BIT
    return packed


@inline_kernel
def is_missing_marker(start: int, end: int) -> bool:
    """Whether the text is empty, `NA`, `N/A`, `NaN`, `null` or `inf`, in any letter case."""
    return end - start <= 4 and _pack_lower_case(start, end) in (0, _NA, _N_A, _NAN, _NULL, _INF, _MINUS_INF)


@noinline_kernel
def is_placeholder(start: int, end: int) -> bool:
    """Whether the text has the length and the first seven bytes of one of `PLACEHOLDERS`, in any case."""
    if end - start > _MAX_PLACEHOLDER_BYTES:
        return False
    prefix_length = min(end - start, _PACKED_BYTES)
    code, is_found = (
        (end - start) << 8 * prefix_length | _pack_lower_case(start, start + prefix_length),
        False,
    )
    for index in range(len(_PLACEHOLDER_CODES)):
        is_found |= _PLACEHOLDER_CODES[index] == code
    return is_found


@inline_kernel
def is_boolean(start: int, end: int) -> bool:
    if not 4 <= end - start <= 5 or load_uint8(end - 1) | LOWER_CASE_BIT != _E:
        return False
    return _pack_lower_case(start, end) in (_TRUE, _FALSE)


@inline_kernel
def strip_point_zero(start: int, end: int) -> int:
    """Return `end` less any final `.0`, which data frames add to the integers of a column with nulls."""
    has_suffix = end - start > 2 and load_uint8(end - 2) == _POINT and load_uint8(end - 1) == _ZERO
    return end - 2 if has_suffix else end


@inline_kernel
def may_be_special(prefix: Any, suffix: Any, length: Any) -> Any:
    """Whether a text may need trimming, or be a missing marker, a boolean or an integer with `.0`.

    `prefix` and `suffix` hold its first and its last two bytes, little-endian. A false result is certain.
    """
    first, initial = np.uint32(prefix & 0xFF), np.uint32(prefix & 0xFF | LOWER_CASE_BIT)
    is_padded = (first <= _SPACE) | ((length > 1) & (np.uint32(suffix >> 8 & 0xFF) <= _SPACE))
    is_marker = (length <= 4) & ((initial == _N) | (initial == _I) | (initial == _MINUS))
    is_truth_value = ((length == 4) & (initial == _T)) | ((length == 5) & (initial == _F))
    return is_padded | is_marker | is_truth_value | (np.uint32(suffix & 0xFFFF) == _POINT | _ZERO << 8)


@inline_kernel
def _parse_digits(address: int, end: int, value: int) -> tuple[int, int]:
    """Append digits to `value`, up to 18 in all. Return the value and the next address."""
    while end - address >= 8 and value < 10**10:
        digits = parse_word(load_int64(address), 8)
        if digits < 0:
            break
        value, address = value * 10**8 + digits, address + 8
    while address < end and value < 10**17:
        digit = load_uint8(address) - _ZERO
        if not 0 <= digit <= 9:
            break
        value = value * 10 + digit
        address += 1
    return value, address


@inline_kernel
def _skip_digits(address: int, end: int) -> int:
    while address < end and 0 <= load_uint8(address) - _ZERO <= 9:
        address += 1
    return address


@inline_kernel
def _parse_sign(address: int, end: int) -> tuple[int, int]:
    first = load_uint8(address) if address < end else _SPACE
    return (-1 if first == _MINUS else 1), (address + 1 if first in (_PLUS, _MINUS) else address)


@inline_kernel
def multiply_by_power(value: float, exponent: int) -> tuple[float, float]:
    """Return the rounded `value` * 10**`exponent` and its error, for an `exponent` within 120 of 0."""
    power, power_low = _POWERS[exponent + _MAX_EXPONENT, 0], _POWERS[exponent + _MAX_EXPONENT, 1]
    return value * power, multiply_add(value, power, -value * power) + value * power_low


@inline_kernel
def apply_exponent(mantissa: int, exponent: int) -> float:
    """Return the float nearest to `mantissa` * 10**`exponent`."""
    if abs(exponent) > _MAX_EXPONENT:
        return mantissa * math.pow(10.0, max(-400, min(exponent, 280)))
    rounded = float(mantissa)
    product, error = multiply_by_power(rounded, exponent)
    return float(product + (error + (mantissa - int(rounded)) * _POWERS[exponent + _MAX_EXPONENT, 0]))


@noinline_kernel
def _parse_decimal(start: int, end: int) -> float:
    sign, first = _parse_sign(start, end)
    mantissa, mantissa_end = _parse_digits(first, end, 0)
    address = _skip_digits(mantissa_end, end)
    exponent, digit_count = address - mantissa_end, address - first
    if address < end and load_uint8(address) == _POINT:
        first = address + 1
        mantissa, mantissa_end = _parse_digits(first, end, mantissa)
        address = _skip_digits(mantissa_end, end)
        exponent -= mantissa_end - first
        digit_count += address - first
    if address < end and load_uint8(address) | LOWER_CASE_BIT == _E:
        exponent_sign, first = _parse_sign(address + 1, end)
        explicit_exponent, address = _parse_digits(first, end, 0)
        if address == first:
            return math.nan
        exponent += exponent_sign * explicit_exponent
    return sign * apply_exponent(mantissa, exponent) if digit_count and address == end else math.nan


@inline_kernel
def parse_number(start: int, end: int) -> float:
    """Return the float nearest to a decimal of up to 18 significant digits, or NaN for any other text."""
    integer, address = _parse_digits(start, end, 0)
    return float(integer) if start < address == end else _parse_decimal(start, end)


@inline_kernel
def _parse_field(start: int, end: int, width: int) -> int:
    """Return the integer of exactly `width` digits at `start`, or -1."""
    value, address = _parse_digits(start, min(end, start + width), 0)
    return value if address == start + width else -1


@inline_kernel
def count_days_before(year: int, month: int) -> int:
    """Return the days from 1970 to the first of `month`. Years start in March, so leap days come last."""
    year, month = (year - 1, month + 9) if month < 3 else (year, month - 3)
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468


@noinline_kernel
def parse_time(start: int, end: int) -> float:
    """Return the epoch seconds of `2024-01-31` with an optional time and zone (default UTC), or NaN."""
    if end - start < 10 or load_uint8(start + 4) != _MINUS or load_uint8(start + 7) != _MINUS:
        return math.nan
    year = _parse_field(start, end, 4)
    month, day = _parse_field(start + 5, end, 2), _parse_field(start + 8, end, 2)
    days = count_days_before(year, month) + day - 1
    if year < 0 or not 1 <= month <= 12 or day < 1 or days >= count_days_before(year, month + 1):
        return math.nan
    seconds, address = days * 86400.0, start + 10
    for unit, limit in ((3600, 24), (60, 59), (1, 60)):
        separator = load_uint8(address) | LOWER_CASE_BIT if address < end else 0
        if not (separator in (_T, _SPACE) if unit == 3600 else separator == _COLON):
            break
        count = _parse_field(address + 1, end, 2)
        if not 0 <= count <= limit:
            return math.nan
        seconds += count * unit
        address += 3
    if address == start + 19 and address < end and load_uint8(address) == _POINT:
        fraction_start, address = address, _skip_digits(address + 1, end)
        seconds += _parse_decimal(fraction_start, address)
    address, end = _trim_text(address, end)
    if address == end or (address + 1 == end and load_uint8(address) | LOWER_CASE_BIT == _Z):
        return seconds
    if end - address == 3 and _pack_lower_case(address, end) == _UTC:
        return seconds
    sign, first = _parse_sign(address, end)
    hours = _parse_field(first, end, 2)
    minutes = _parse_field(end - 2, end, 2) if end - first in (4, 5) else 0
    if first == address or end - first not in (2, 4, 5) or hours < 0 or minutes < 0:
        return math.nan
    return seconds - sign * (hours * 3600 + minutes * 60)


@in_place_kernel
def _read_column(
    layout: Any, as_time: bool, with_placeholders: bool, values: F64, missing_mask: Bools
) -> None:
    buffers = layout[0]
    for row in range(len(values)):
        value, is_missing = math.nan, not is_present(buffers, row)
        if not is_missing and buffers.storage == STRINGS:
            start, end = get_text_bounds(buffers, row)
            value = parse_time(start, end) if as_time else parse_number(start, end)
            is_missing = math.isnan(value) and (
                is_missing_marker(start, end) or (with_placeholders and is_placeholder(start, end))
            )
        elif not is_missing and buffers.storage < STRINGS and not as_time:
            value = load_number(buffers, row)
            is_missing = not math.isfinite(value)
        values[row], missing_mask[row] = math.nan if is_missing else value, is_missing


def read_column(
    column: pa.Array, *, as_time: bool = False, with_placeholders: bool = False
) -> tuple[F64, Bools]:
    """Return the numbers of `column` (epoch seconds if `as_time`), NaN elsewhere, and its missing mask."""
    keep_alive: list[pa.Array] = []
    values, missing_mask = np.empty(len(column)), np.empty(len(column), np.bool_)
    _read_column(
        np.array([get_buffers(column, keep_alive)], BUFFERS), as_time, with_placeholders, values, missing_mask
    )
    return values, missing_mask


@kernel
def _hash_strings(layout: Any, hashes: I64) -> None:
    for row in range(len(hashes)):
        start, end = get_text_bounds(layout[0], row)
        hashes[row] = hash_text(0, start, end - start, CASE_SENSITIVE)


def hash_strings(column: pa.Array) -> I64:
    """Return the 32-bit hash of each value of the string `column`."""
    if column.type != pa.string():  # Other types have no offsets buffer for the kernel to read.
        raise TypeError(f"column must have type string, not {column.type}.")
    hashes = np.empty(len(column), np.int64)
    _hash_strings(np.array([get_buffers(column, [])], BUFFERS), hashes)
    return hashes
