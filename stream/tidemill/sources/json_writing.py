"""Kernels that write JSON values at the address `cursor`, and return the address after them or `FAILED`.

None checks its bounds. A value other than a string takes at most `MAX_SCALAR_BYTES`.
"""

import math

import numpy as np

from tidemill_models.features.parsing import count_days_before, multiply_by_power
from tidemill_models.intrinsics import FAILED, get_pointer, load_uint8
from tidemill_models.jit import inline_kernel, noinline_kernel

MAX_SCALAR_BYTES, MAX_ESCAPE_BYTES = 32, 6
MICROSECONDS_PER_DAY = 86_400_000_000

_QUOTE, _BACKSLASH, _SPACE, _MINUS, _POINT, _COLON, _ZERO, _A, _E, _T, _U = b'"\\ -.:0aeTu'
_MIN_FLOAT, _MAX_FLOAT, _FLOAT_DIGITS = 1e-99, 1e15, 18


@inline_kernel
def write_byte(cursor: int, byte: int) -> int:
    get_pointer(cursor, np.uint8)[0] = byte
    return cursor + 1


@noinline_kernel
def _write_digits(cursor: int, value: int, min_width: int) -> int:
    """Write the non-negative `value`, padded with zeros to `min_width`."""
    remainder, width, limit = np.uint64(value), 1, np.uint64(10)
    while limit <= remainder or width < min_width:
        width, limit = width + 1, limit * np.uint64(10)
    for offset in range(width - 1, -1, -1):
        write_byte(cursor + offset, _ZERO + int(np.int64(remainder % np.uint64(10))))
        remainder //= np.uint64(10)
    return cursor + width


@inline_kernel
def write_integer(cursor: int, value: int) -> int:
    return _write_digits(write_byte(cursor, _MINUS) if value < 0 else cursor, abs(value), 1)


@noinline_kernel
def write_decimal(cursor: int, unscaled: int, scale: int) -> int:
    """Write `unscaled` / 10**`scale` with `scale` decimal places."""
    cursor = write_byte(cursor, _MINUS) if unscaled < 0 else cursor
    whole, fraction = divmod(abs(unscaled), 10**scale)
    cursor = _write_digits(cursor, whole, 1)
    return _write_digits(write_byte(cursor, _POINT), fraction, scale) if scale else cursor


@noinline_kernel
def write_float(cursor: int, value: float) -> int:
    """Write enough digits to parse as exactly `value`. Fail unless it is 0 or of an ordinary magnitude."""
    magnitude, exponent, digits = abs(value), 0, 0
    if magnitude != 0:
        if not _MIN_FLOAT <= magnitude < _MAX_FLOAT:
            return FAILED
        exponent = _FLOAT_DIGITS - 1 - math.floor(math.log10(magnitude))
        product, error = multiply_by_power(magnitude, exponent)
        digits = int(product) + int(error)
    cursor = write_byte(cursor, _MINUS) if math.copysign(1.0, value) < 0 else cursor
    first = write_byte(write_byte(cursor, _ZERO), _POINT)
    cursor = _write_digits(first, digits, 1)
    return write_integer(write_byte(cursor, _E), cursor - first - exponent)


@noinline_kernel
def write_string(cursor: int, start: int, end: int) -> int:
    """Write the text at addresses [`start`, `end`), in quotes. A byte takes at most `MAX_ESCAPE_BYTES`."""
    cursor = write_byte(cursor, _QUOTE)
    for address in range(start, end):
        byte = load_uint8(address)
        if byte < _SPACE or byte in (_QUOTE, _BACKSLASH):
            cursor = _write_digits(write_byte(write_byte(cursor, _BACKSLASH), _U), byte >> 4, 3)
            byte = (byte & 15) + (_ZERO if byte & 15 < 10 else _A - 10)
        cursor = write_byte(cursor, byte)
    return write_byte(cursor, _QUOTE)


@noinline_kernel
def write_date(cursor: int, days: int) -> int:
    """Write the ISO 8601 date `days` after 1970-01-01, with no quotes. Fail outside the years 1 to 9999."""
    if not count_days_before(1, 1) <= days < count_days_before(10_000, 1):
        return FAILED
    year, month = 1971 + days * 400 // 146_097, 12
    while count_days_before(year, 1) > days:
        year -= 1
    while count_days_before(year, month) > days:
        month -= 1
    cursor = _write_digits(write_byte(_write_digits(cursor, year, 4), _MINUS), month, 2)
    return _write_digits(write_byte(cursor, _MINUS), days - count_days_before(year, month) + 1, 2)


@noinline_kernel
def write_timestamp(cursor: int, ticks: int, tick_microseconds: int) -> int:
    """Like `write_date`, with the time of day. It has six decimal places, unless they are all 0."""
    days, ticks = divmod(ticks, MICROSECONDS_PER_DAY // tick_microseconds)
    seconds, microseconds = divmod(ticks * tick_microseconds, 1_000_000)
    cursor = write_date(cursor, days)
    if cursor == FAILED:
        return FAILED
    cursor = _write_digits(write_byte(cursor, _T), seconds // 3600, 2)
    cursor = _write_digits(write_byte(cursor, _COLON), seconds // 60 % 60, 2)
    cursor = _write_digits(write_byte(cursor, _COLON), seconds % 60, 2)
    return _write_digits(write_byte(cursor, _POINT), microseconds, 6) if microseconds else cursor
