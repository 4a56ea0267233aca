"""JSON kernels: token scanning, and the grouping of records by value type.

Padding contract: the `skip_*` kernels load whole vectors and have no end argument. They never advance past
a control byte, so the text must be followed by one, and that by `PADDING_BYTES` readable bytes.
"""

import numpy as np

from tidemill.sources.cells import PADDING_BYTES
from tidemill.sources.table_shape import MAX_DEPTH
from tidemill_models.features.hashing import FNV_OFFSET_BASIS, hash_fnv1a
from tidemill_models.features.parsing import apply_exponent, multiply_by_power, parse_number
from tidemill_models.features.tables import MAX_PLAIN_FLOAT, MIN_PLAIN_FLOAT
from tidemill_models.intrinsics import (
    FAILED,
    VECTOR_BYTES,
    count_trailing_zeros,
    get_address,
    load_uint8,
    load_uint32,
    match_bytes_below,
    match_bytes_equal,
)
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import I64, U8

_MAX_GROUPS = 63
_PATH_SLOTS = 2**14
MAX_EXACT_DIGITS, _MAX_FLOAT_DIGITS = 15, 17

_NULL, _STRING, _INTEGER, _FLOAT, _BOOLEAN, _OBJECT, _ARRAY, _TYPE_COUNT = range(8)
_TAG, _TYPE, _PARENT = range(3)
_SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _A, _E, _U = b' "\\,:-+.0aeu'
_OPEN_BRACE, _OPEN_BRACKET = b"{["
_WHITESPACE, _SHORT_ESCAPES = tuple(b" \t\r\n"), tuple(b'"\\/bfnrt')
NULL_WORD, _TRUE_WORD, _FALS_WORD = (int.from_bytes(word, "little") for word in (b"null", b"true", b"fals"))


def check_padding(buffer: U8, starts: I64, ends: I64) -> None:
    last_end = int(ends.max(initial=0))
    if np.any((starts < 0) | (starts >= ends)):
        raise ValueError("Each record needs 0 <= starts[i] < ends[i].")
    if buffer[last_end:-PADDING_BYTES].min(initial=_SPACE) >= _SPACE:
        raise ValueError(
            f"buffer ({len(buffer)} bytes) needs a control byte at or after offset {last_end}, "
            f"followed by {PADDING_BYTES} bytes of padding."
        )


@inline_kernel
def _skip_whitespace(address: int, end: int) -> int:
    """Line ends are control bytes, so this is the one scan that needs `end`."""
    while address < end and load_uint8(address) <= _SPACE and load_uint8(address) in _WHITESPACE:
        address += 1
    return address


@inline_kernel
def _skip_digits(address: int) -> int:
    count = count_trailing_zeros(~match_bytes_below(address, _ZERO + 10) | match_bytes_below(address, _ZERO))
    return address + count if 0 < count < VECTOR_BYTES else FAILED


@inline_kernel
def skip_integer(address: int, max_digits: int) -> int:
    first = address + (load_uint8(address) == _MINUS)
    end = _skip_digits(first)
    return FAILED if end > first + (1 if load_uint8(first) == _ZERO else max_digits) else end


@inline_kernel
def skip_number(address: int, max_integer_digits: int, max_exponent_digits: int) -> int:
    """Return the address after the JSON number at `address`, or `FAILED` if it is malformed or too long."""
    address = skip_integer(address, max_integer_digits)
    if address != FAILED and load_uint8(address) == _POINT:
        address = _skip_digits(address + 1)
    if address != FAILED and load_uint8(address) | _SPACE == _E:
        first = address + 1 + (load_uint8(address + 1) == _MINUS or load_uint8(address + 1) == _PLUS)
        address = _skip_digits(first)
        return address if address <= first + max_exponent_digits else FAILED
    return address


@noinline_kernel
def is_canonical_number(start: int, end: int) -> bool:
    """Return whether Arrow would format a JSON number the same way, which matters if it is a category."""
    for address in range(start, end):
        if load_uint8(address) == _POINT or (load_uint8(address) == _E and address + 1 < end):
            return MIN_PLAIN_FLOAT <= abs(parse_number(start, end)) < MAX_PLAIN_FLOAT
    return True


@noinline_kernel
def is_shortest_decimal(start: int, end: int) -> bool:
    """Return whether a decimal with no exponent has the digits of its float's shortest, nearest spelling."""
    mantissa = exponent = 0
    for address in range(start + (load_uint8(start) == _MINUS), end):
        if load_uint8(address) == _POINT:
            exponent = address + 1 - end
        elif mantissa >= 10 ** (_MAX_FLOAT_DIGITS - 1):
            return False
        else:
            mantissa = 10 * mantissa + load_uint8(address) - _ZERO
    if mantissa < 10**MAX_EXACT_DIGITS:
        return True
    value = apply_exponent(mantissa, exponent)
    for shorter in (mantissa // 10, mantissa // 10 + 1):
        if apply_exponent(shorter, exponent + 1) == value:
            return False
    product, error = multiply_by_power(value, -exponent)
    return abs(mantissa - int(product) - (product - int(product)) - error) < 0.499  # A tie is left to Arrow.


@inline_kernel
def skip_literal(address: int) -> int:
    """Return the address after the `null`, `true` or `false` at `address`, or `FAILED`."""
    word = load_uint32(address)
    if word == _FALS_WORD and load_uint8(address + 4) == _E:
        return address + 5
    return address + 4 if word in (NULL_WORD, _TRUE_WORD) else FAILED


@inline_kernel
def _match_special_bytes(address: int) -> int:
    return int(
        match_bytes_equal(address, _QUOTE)
        | match_bytes_equal(address, _BACKSLASH)
        | match_bytes_below(address, _SPACE)
    )


@inline_kernel
def skip_unescaped(address: int) -> int:
    """Return the address of the first quote, backslash or control byte at or after `address`."""
    while not _match_special_bytes(address):
        address += VECTOR_BYTES
    return int(address + count_trailing_zeros(_match_special_bytes(address)))


@noinline_kernel
def _parse_code_unit(address: int) -> int:
    """Return the UTF-16 code unit of the `\\uXXXX` escape at `address`, or `FAILED`."""
    if load_uint8(address) != _BACKSLASH or load_uint8(address + 1) != _U:
        return FAILED
    code_unit = 0
    for offset in range(2, 6):
        digit, letter = load_uint8(address + offset) - _ZERO, (load_uint8(address + offset) | _SPACE) - _A
        if not (0 <= digit < 10 or 0 <= letter < 6):
            return FAILED
        code_unit = 16 * code_unit + (digit if digit < 10 else 10 + letter)
    return code_unit


@noinline_kernel
def _skip_string(address: int) -> int:
    """Return the address after the string that opens at `address`, or `FAILED`. Surrogates must be paired."""
    address = skip_unescaped(address + 1)
    while load_uint8(address) == _BACKSLASH:
        length = 2
        if load_uint8(address + 1) not in _SHORT_ESCAPES:
            code_unit, length = _parse_code_unit(address), 6
            if 0xD800 <= code_unit < 0xDC00 <= _parse_code_unit(address + 6) < 0xE000:
                length = 12
            elif code_unit == FAILED or 0xD800 <= code_unit < 0xE000:
                return FAILED
        address = skip_unescaped(address + length)
    return address + 1 if load_uint8(address) == _QUOTE else FAILED


@inline_kernel
def _skip_token(address: int) -> tuple[int, int]:
    """Return the type of the value at `address`, and the address after it or after its opening bracket.

    `_INTEGER` is an integer that a float may not hold exactly, and `_FLOAT` is any other number.
    """
    first = load_uint8(address)
    if first == _QUOTE:
        return _STRING, _skip_string(address)
    if first in (_OPEN_BRACE, _OPEN_BRACKET):
        return _OBJECT if first == _OPEN_BRACE else _ARRAY, address + 1
    end = skip_number(address, MAX_EXACT_DIGITS, 2)
    if end != FAILED:
        return _FLOAT, end
    end = skip_literal(address)
    if end != FAILED:
        return _NULL if load_uint32(address) == NULL_WORD else _BOOLEAN, end
    return _INTEGER, skip_integer(address, VECTOR_BYTES)


@noinline_kernel
def _scan_types(start: int, end: int, paths: I64, stack: I64, slots: I64) -> int:
    """List in `slots` the hash slot of each path in a record that is not null, and return their count.

    `paths[slot]` holds a tag of the path and record, the value type and the parent's address. `stack[depth]`
    holds the path hash and address of an open container. Returns `FAILED` if Arrow would reject the record.
    """
    address, path, parent, depth, count = start, FNV_OFFSET_BASIS, start, 0, 0
    while True:
        value_type, token_end = _skip_token(address)
        slot = (path ^ (path >> 32)) & (len(paths) - 1)
        if paths[slot, _TAG] != path ^ start:
            paths[slot, _TAG], paths[slot, _TYPE] = path ^ start, _NULL
        elif paths[slot, _PARENT] == parent and load_uint8(parent) == _OPEN_BRACE:
            return FAILED  # A duplicate key.
        paths[slot, _PARENT] = parent
        if value_type != _NULL and value_type != paths[slot, _TYPE]:
            if paths[slot, _TYPE] != _NULL or count == len(slots):
                return FAILED  # An array of mixed types.
            paths[slot, _TYPE], slots[count], count = value_type, slot, count + 1
        needs_comma = value_type < _OBJECT
        if token_end == FAILED or (depth == len(stack) and not needs_comma):
            return FAILED
        if not needs_comma:
            stack[depth, 0], stack[depth, 1], depth = path, address, depth + 1
        address = _skip_whitespace(token_end, end)
        # In ASCII, each closing bracket is 2 above its opening bracket.
        while depth and address < end and load_uint8(address) == load_uint8(stack[depth - 1, 1]) + 2:
            address, depth, needs_comma = _skip_whitespace(address + 1, end), depth - 1, True
        if not depth or address >= end:
            return count if not depth and address == end else FAILED
        if needs_comma and load_uint8(address) != _COMMA:
            return FAILED
        address, parent = _skip_whitespace(address + needs_comma, end), stack[depth - 1, 1]
        path = hash_fnv1a(stack[depth - 1, 0], parent, parent + 1)
        if load_uint8(parent) == _OPEN_BRACE:
            key_end = _skip_string(address) if load_uint8(address) == _QUOTE else FAILED
            colon = FAILED if key_end == FAILED else _skip_whitespace(key_end, end)
            if colon == FAILED or load_uint8(colon) != _COLON:
                return FAILED
            path, address = hash_fnv1a(path, address, key_end), _skip_whitespace(colon + 1, end)


@kernel
def _assign_groups(buffer: U8, starts: I64, ends: I64, groups: I64) -> None:
    """First-fit assignment. A hash collision can only cause a needless group, or one that Arrow rejects."""
    paths, slots = np.zeros((_PATH_SLOTS, 3), np.int64), np.empty(_PATH_SLOTS, np.int64)
    stack, base = np.empty((MAX_DEPTH, 2), np.int64), get_address(buffer, 0)
    # Bit masks of the groups that contain each path: with any type, and with each type.
    by_path, by_type = np.zeros(_PATH_SLOTS, np.int64), np.zeros((_PATH_SLOTS, _TYPE_COUNT), np.int64)
    for record in range(len(starts)):
        count, conflicts = _scan_types(base + starts[record], base + ends[record], paths, stack, slots), 0
        for index in range(count):
            conflicts |= by_path[slots[index]] & ~by_type[slots[index], paths[slots[index], _TYPE]]
        group = count_trailing_zeros(~conflicts)
        if count != FAILED and group < _MAX_GROUPS:
            groups[record] = group
            for index in range(count):
                by_path[slots[index]] |= 1 << group
                by_type[slots[index], paths[slots[index], _TYPE]] |= 1 << group


def group_by_types(buffer: U8, starts: I64, ends: I64) -> I64:
    """Return a group number for each record, such that every field has one type within a group.

    The number is `FAILED` for a record that is malformed or fits no group. Record i is
    `buffer[starts[i]:ends[i]]`, and `buffer` meets the padding contract.
    """
    check_padding(buffer, starts, ends)
    groups = np.full(len(starts), FAILED)
    _assign_groups(buffer, starts, ends, groups)
    return groups
