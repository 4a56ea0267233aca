"""Converts Avro's binary encoding to JSON, by interpreting a program that is compiled from the schema.

It gives the values that fastavro would. It fails for a malformed record and for some rare values, and the
caller then gives that record to fastavro.
"""

import math
from typing import NamedTuple

import numpy as np

from tidemill.sources import json_writing
from tidemill.sources.json_kernels import NULL_WORD
from tidemill.sources.json_writing import MAX_ESCAPE_BYTES, MAX_SCALAR_BYTES, write_byte
from tidemill.sources.table_shape import MAX_DEPTH
from tidemill.sources.varints import read_zigzag
from tidemill_models.intrinsics import FAILED, VECTOR_BYTES, copy_vector, get_address, get_pointer, load_uint8
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import I64, U8

# Each instruction is an operation and two arguments. Those from `SWITCH` on begin by reading an integer.
TEXT = 0
"""Write the constant at (offset, length)."""
JUMP = 1
"""Go to the instruction (index)."""
NEXT_ITEM = 2
"""Continue if the array or map with the counter (slot) has another item, and else go to (index)."""
FLOAT = 3
"""Convert a float of (byte count)."""
BYTE_SWITCH = 4
"""Read a boolean, and skip an instruction if it is true."""
SWITCH = 5
"""Skip as many instructions as the integer, which must be less than (count). Each is a `JUMP`."""
LONG, DATE = 6, 7
TIMESTAMP = 8
"""Convert a time in units of (microseconds)."""
STRING, UUID = 9, 10
DECIMAL = 11
"""Convert a decimal whose unscaled magnitude is less than (limit), and which has (scale)."""

_OUTPUT_BYTES = 1 << 22
_COMMA, _HYPHEN, _NEWLINE, _ZERO, _NINE, _A, _F = b",-\n09af"
_UUID_BYTES, _UUID_HYPHENS = 36, 1 << 8 | 1 << 13 | 1 << 18 | 1 << 23
_COUNTER_COUNT = 2 * MAX_DEPTH + 1


class Program(NamedTuple):
    instructions: I64
    """Shape (instructions, 3)."""
    constants: U8
    """Padded by `VECTOR_BYTES`."""


@inline_kernel
def _read_block_header(address: int, end: int) -> tuple[int, int]:
    """Return the item count of the next block of an array or a map, and the address of its items."""
    count, address = read_zigzag(address, end)
    if count < 0:  # The block's size follows.
        address = read_zigzag(address, end)[1]
    return abs(count), address


@noinline_kernel
def _is_canonical_uuid(start: int, end: int) -> bool:
    is_canonical = end - start == _UUID_BYTES
    for offset in range(_UUID_BYTES * is_canonical):
        byte = load_uint8(start + offset)
        is_digit = _ZERO <= byte <= _NINE or _A <= byte <= _F
        is_canonical &= byte == _HYPHEN if _UUID_HYPHENS >> offset & 1 else is_digit
    return is_canonical


@inline_kernel
def _convert_bytes(instruction: I64, start: int, end: int, cursor: int) -> int:
    if instruction[0] != DECIMAL:
        is_valid = instruction[0] == STRING or _is_canonical_uuid(start, end)
        return json_writing.write_string(cursor, start, end) if is_valid else FAILED
    unscaled = -(load_uint8(start) >> 7) if start < end else 0
    for address in range(start, end):
        if not -1 << 55 <= unscaled < 1 << 55:
            return FAILED
        unscaled = unscaled << 8 | load_uint8(address)
    if not -instruction[1] < unscaled < instruction[1]:
        return FAILED
    return json_writing.write_decimal(cursor, unscaled, instruction[2])


@inline_kernel
def _convert_float(address: int, byte_count: int, cursor: int) -> int:
    value = get_pointer(address, np.float64)[0] if byte_count == 8 else get_pointer(address, np.float32)[0]
    if math.isfinite(value):
        return json_writing.write_float(cursor, value)
    get_pointer(cursor, np.uint32)[0] = NULL_WORD
    return cursor + 4


@inline_kernel
def _convert_record(
    program: Program, counters: I64, address: int, end: int, cursor: int, limit: int
) -> tuple[int, int]:
    """Convert the record at `address`, within the bounds `end` and `limit`. Return both new addresses."""
    index = 0
    while index < len(program.instructions):
        instruction, value = program.instructions[np.uint64(index)], 0
        operation, first, second, index = instruction[0], instruction[1], instruction[2], index + 1
        if operation >= SWITCH:
            value, address = read_zigzag(address, end)
        if address == FAILED or cursor == FAILED or cursor > limit:
            return FAILED, FAILED
        if operation == TEXT:
            if cursor + second > limit:
                return FAILED, FAILED
            for offset in range(0, second, VECTOR_BYTES):
                copy_vector(get_address(program.constants, first + offset), cursor + offset)
            cursor += second
        elif operation == SWITCH:
            if not 0 <= value < first:
                return FAILED, FAILED
            index = program.instructions[np.uint64(index + value), 1]
        elif operation == JUMP:
            index = first
        elif operation >= STRING:
            if not 0 <= value <= min(end - address, (limit - cursor) // MAX_ESCAPE_BYTES):
                return FAILED, FAILED
            cursor, address = _convert_bytes(instruction, address, address + value, cursor), address + value
        elif operation == LONG:
            cursor = json_writing.write_integer(cursor, value)
        elif operation == DATE:
            cursor = json_writing.write_date(cursor, value)
        elif operation == TIMESTAMP:
            cursor = json_writing.write_timestamp(cursor, value, first)
        elif operation == NEXT_ITEM:
            if counters[first] == 0:
                counters[first], address = _read_block_header(address, end)
            if address == FAILED:
                return FAILED, FAILED
            if counters[first]:
                counters[first] -= 1
            else:  # Each item ends with a comma.
                index, cursor = second, cursor - (load_uint8(cursor - 1) == _COMMA)
        elif address + first > end:
            return FAILED, FAILED
        elif operation == FLOAT:
            cursor, address = _convert_float(address, first, cursor), address + first
        else:
            index, address = index + (load_uint8(address) != 0), address + 1
    return address, cursor


@kernel
def _convert_records(
    program: Program, data: U8, offset: int, ends: I64, is_exact: bool, output: U8
) -> tuple[int, int]:
    """Write a line for each record until one fails. Return the offsets reached in `data` and in `output`."""
    source, target, size = get_address(data, 0), get_address(output, 0), 0
    counters, limit = np.zeros(_COUNTER_COUNT, np.int64), target + len(output) - 2 * MAX_SCALAR_BYTES
    for end in ends:
        address, cursor = _convert_record(
            program, counters, source + offset, source + end, target + size, limit
        )
        if FAILED in (address, cursor) or (is_exact and address != source + end):
            break
        offset, size = address - source, write_byte(cursor, _NEWLINE) - target
    return offset, size


def convert_records(
    program: Program | None, data: bytes, offset: int, ends: I64, *, is_exact: bool
) -> tuple[list[bytes], int]:
    """Return the JSON of consecutive records from `offset`, and the offset after them.

    Record i ends at `ends[i]` if `is_exact`, and otherwise no later. Conversion may stop before any record.
    """
    if program is None:
        return [], offset
    if not 0 <= offset <= len(data) or ends.max(initial=0) > len(data):
        raise ValueError(f"offset ({offset}) and ends must be within the {len(data)} bytes of data.")
    output = np.empty(_OUTPUT_BYTES, np.uint8)
    offset, size = _convert_records(program, np.frombuffer(data, np.uint8), offset, ends, is_exact, output)
    return output[:size].tobytes().split(b"\n")[:-1], offset
