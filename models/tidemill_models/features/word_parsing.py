"""Parses a number of up to eight bytes from one little-endian word, with no branches, so loops vectorise."""

import math
from typing import Any

import numpy as np

from tidemill_models.intrinsics import select
from tidemill_models.jit import inline_kernel

_MINUS = ord("-")


@inline_kernel
def parse_word(word: Any, length: Any) -> Any:
    """Return the integer in the first `length` bytes of `word`, or -1 unless they are one to eight digits."""
    digits = (word ^ 0x3030303030303030) << (64 - 8 * length & 63)
    is_integer = ((digits + 0x7676767676767676 | digits) >> 7 & 0x0101010101010101 == 0) & (length <= 8)
    # Adjacent digits are combined into numbers of two, four and eight digits.
    digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF
    digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFF
    return np.int32(digits * 10_000 + (digits >> 32)) if is_integer & (length > 0) else np.int32(-1)


@inline_kernel
def parse_decimal_word(word: Any, length: Any) -> Any:
    """Like `parse_word`, with an optional minus sign and decimal point. Return NaN for other text."""
    is_negative = word & 0xFF == _MINUS
    text, size = select(is_negative, word >> 8, word), np.int64(length) - is_negative
    # A point becomes a zero byte, and a subtraction borrows from the lowest of those.
    marked = text ^ 0x2E2E2E2E2E2E2E2E
    points = (marked - 0x0101010101010101 & ~marked) >> 7 & 0x0101010101010101
    integer_mask = (points & -points) - 1
    integer_size = np.int64(_sum_bytes(integer_mask & 0x0101010101010101))
    has_point = integer_size < size
    mantissa = parse_word(text & integer_mask | text >> 8 & ~integer_mask, size - has_point)
    scale = select(has_point, size - integer_size - 1, np.int64(0))
    divisor = (
        select(scale & 1 != 0, 1e1, 1.0) * select(scale & 2 != 0, 1e2, 1.0) * select(scale & 4 != 0, 1e4, 1.0)
    )
    value = mantissa / select(is_negative, -divisor, divisor)  # Both are exact, so this rounds correctly.
    return select((mantissa >= 0) & (length <= 8), value, math.nan)


@inline_kernel
def _sum_bytes(word: Any) -> Any:
    word += word >> 32
    word += word >> 16
    return word + (word >> 8) & 0xFF
