"""The text format of a digest, which replaces a sensitive value and encodes to the same features.

A digest is a marker byte, a letter for the value's `Kind`, and 32-bit fields of 8 letters each:

1. the value's hash as a category;
2. for a number, the high word of its rounded float, and for a timestamp, its calendar hashes;
3. optionally, the hashes of its words and word pairs.

Pending events are stored in this format.
"""

from tidemill_models.features.rows import Kind
from tidemill_models.intrinsics import bits_to_float, float_to_bits, load_uint8
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import U8

HEADER_BYTES, FIELD_BYTES = 2, 8
CALENDAR_FIELD_COUNT = 4

_MARKER, _FIRST_LETTER = 0x7F, ord("a")
_NUMBER, _TIMESTAMP = int(Kind.NUMBER), int(Kind.TIMESTAMP)
_DROPPED_BITS = 40
"""Of the 52 bits of a mantissa. The other 12 are about four decimal digits."""


@inline_kernel
def round_number(number: float) -> float:
    """Return the finite `number` at the precision of a digest. Integers up to 8,192 are unchanged."""
    return float(bits_to_float((float_to_bits(number) + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)))


@inline_kernel
def write_header(text: U8, cursor: int, kind: int) -> int:
    """Start the digest of a value of `kind` at `cursor`, and return the new cursor."""
    text[cursor], text[cursor + 1] = _MARKER, _FIRST_LETTER + kind
    return cursor + HEADER_BYTES


@inline_kernel
def write_field(text: U8, cursor: int, field: int) -> int:
    """Write the low 32 bits of `field` at `cursor`, and return the new cursor."""
    for index in range(FIELD_BYTES):
        text[cursor + index] = _FIRST_LETTER + ((field >> 4 * index) & 15)
    return cursor + FIELD_BYTES


@inline_kernel
def write_number(text: U8, cursor: int, number: float) -> int:
    return write_field(text, cursor, float_to_bits(round_number(number)) >> 32)


@inline_kernel
def read_kind(start: int) -> int:
    return int(load_uint8(start + 1)) - _FIRST_LETTER


@noinline_kernel
def read_field(start: int, field_index: int) -> int:
    """Return field `field_index` of the digest at address `start`."""
    field, address = 0, start + HEADER_BYTES + field_index * FIELD_BYTES
    for index in range(FIELD_BYTES):
        field |= ((load_uint8(address + index) - _FIRST_LETTER) & 15) << 4 * index
    return field


@inline_kernel
def read_number(start: int) -> float:
    """Return the number in the digest at address `start`, or NaN if its value was not a number."""
    return float(bits_to_float(read_field(start, 1) << 32 if read_kind(start) == _NUMBER else -1))


@inline_kernel
def get_first_word_field(start: int) -> int:
    kind = read_kind(start)
    return 1 + (1 if kind == _NUMBER else CALENDAR_FIELD_COUNT if kind == _TIMESTAMP else 0)


@inline_kernel
def count_fields(start: int, end: int) -> int:
    return (end - start - HEADER_BYTES) // FIELD_BYTES


@inline_kernel
def is_digest(start: int, end: int) -> bool:
    """Whether the text at addresses [`start`, `end`) is a digest with every field that its kind requires."""
    if end - start < HEADER_BYTES + FIELD_BYTES or load_uint8(start) != _MARKER:
        return False
    return 0 <= read_kind(start) <= _TIMESTAMP and count_fields(start, end) >= get_first_word_field(start)
