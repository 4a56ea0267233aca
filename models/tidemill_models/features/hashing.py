"""Hash functions. Saved models depend on every bit of their output.

Text is hashed with MurmurHash3 (x86, 32 bits), seeded by its column. Hashes that derive from other hashes or
from numbers use the SplitMix64 finaliser.
"""

from typing import Any

import numpy as np

from tidemill_models.features.rows import PRESENT_TOKEN
from tidemill_models.intrinsics import load_uint8, load_uint32, select
from tidemill_models.jit import in_place_kernel, inline_kernel
from tidemill_models.randomness import mix_bits
from tidemill_models.types import U8

CASE_SENSITIVE, CASE_INSENSITIVE = 0, 0x20202020
"""Values of `case_mask`. The second sets the ASCII lower-case bit of each byte."""
FNV_OFFSET_BASIS = 0xCBF29CE484222325 - (1 << 64)
"""The standard initial state of 64-bit FNV-1a, as an int64."""
_FNV_PRIME = 0x100000001B3


@inline_kernel
def hash_fnv1a(state: int, start: int, end: int) -> int:
    """Return the 64-bit FNV-1a hash, as an int64, of addresses [`start`, `end`) from the initial `state`."""
    for address in range(start, end):
        state = (state ^ load_uint8(address)) * _FNV_PRIME
    return state


@inline_kernel
def _rotate_left(value: Any, count: int) -> Any:
    return np.uint32(np.uint32(value << count) | np.uint32(value) >> (32 - count))


@inline_kernel
def _absorb_block(state: Any, block: Any, is_full: bool) -> Any:
    """Add four bytes to the `state`, or else a zero-padded tail. Casts to uint32 keep vectors narrow."""
    state = np.uint32(state ^ np.uint32(_rotate_left(np.uint32(block * 0xCC9E2D51), 15) * 0x1B873593))
    return np.uint32(_rotate_left(state, 13) * 5 + 0xE6546B64) if is_full else state


@inline_kernel
def absorb_bytes(state: Any, block: Any, byte_count: Any) -> Any:
    """Add the first `byte_count` bytes of the little-endian `block` to the `state`, at most four."""
    shift = np.uint32(min(max(np.int32(byte_count), np.int32(0)), np.int32(3)) * 8)
    mask = select(byte_count >= 4, np.uint32(0xFFFFFFFF), np.uint32((np.uint32(1) << shift) - 1))
    return _absorb_block(state, np.uint32(block & mask), byte_count >= 4)


@inline_kernel
def finish_text_hash(state: Any, length: Any) -> Any:
    """Return the hash of `length` absorbed bytes, raised above the reserved token values."""
    state = np.uint32(state ^ length)
    state = np.uint32(np.uint32(state ^ (state >> 16)) * 0x85EBCA6B)
    state = np.uint32(np.uint32(state ^ (state >> 13)) * 0xC2B2AE35)
    return max(np.uint32(state ^ (state >> 16)), np.uint32(PRESENT_TOKEN + 1))


@inline_kernel
def hash_text(seed: int, address: int, length: int, case_mask: int) -> int:
    """Return the MurmurHash3 of `length` bytes at `address`, raised above the reserved token values."""
    state, end = np.uint32(seed), address + length
    while address + 4 <= end:
        state = _absorb_block(state, np.uint32(load_uint32(address) | case_mask), True)
        address += 4
    tail = 0
    if length >= 4:  # One load replaces a loop whose length is unpredictable.
        tail, end = (load_uint32(end - 4) | case_mask) >> 8 * (4 - (end - address)), address
    while end > address:
        end -= 1
        tail = (tail << 8) | load_uint8(end) | (case_mask & 0xFF)
    return np.int64(finish_text_hash(_absorb_block(state, np.uint32(tail), False), length))  # type: ignore[return-value]


@inline_kernel
def combine_hash(parent: int, value: int) -> int:
    """Return a 32-bit hash of the hash `parent` and an int64 `value`, as for a knot, a bigram or a cross."""
    return int(np.int64(mix_bits(np.uint64(parent * 0x2545F4914F6CDD1D + value)) >> np.uint64(32)))


@in_place_kernel
def hash_bytes(text: U8) -> int:
    """Return `hash_text` of the array `text`, with seed 0."""
    return hash_text(0, np.int64(text.ctypes.data), len(text), CASE_SENSITIVE)  # type: ignore[arg-type]
