"""Reads the variable-length integers of Avro, Thrift and Parquet, from `address` to at most `end`."""

from tidemill_models.intrinsics import FAILED, load_uint8
from tidemill_models.jit import inline_kernel


@inline_kernel
def read_varint(address: int, end: int) -> tuple[int, int]:
    """Return the 64 bits of an unsigned integer, and the address after it or `FAILED`."""
    bits = 0
    for shift in range(0, 7 * min(end - address, 10), 7):
        byte, address = load_uint8(address), address + 1
        bits |= (byte & 127) << shift
        if byte < 128:
            return bits, address
    return 0, FAILED


@inline_kernel
def read_zigzag(address: int, end: int) -> tuple[int, int]:
    """Like `read_varint`, for a signed integer."""
    bits, address = read_varint(address, end)
    return (bits >> 1 & (1 << 63) - 1) ^ -(bits & 1), address
