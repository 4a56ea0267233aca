"""Encodes a tile of one ordinary column in branch-free passes, which LLVM vectorises.

A column is ordinary if its kind is fixed as number or category, and most of its values are present. Each pass
fills arrays of a `TILE` or `STAGED_COLUMN` record. A pass that reads no input covers all `TILE_ROWS`, since
a constant length is faster. A cell that needs trimming or may have a special spelling, and one with
a new feature name to record, also goes to the per-cell encoder, which gives the same features.
"""

import math
from typing import Any

import numpy as np

from tidemill_models.features import columns as statistics
from tidemill_models.features import hashing, parsing
from tidemill_models.features.parsing import ABSENT, BUFFERS, INTEGERS, STRINGS
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN
from tidemill_models.features.staging import TILE_ROWS, VECTOR_WIDTH
from tidemill_models.features.tokenization import NUMBER_WIDTH, hash_category, hash_knot, hash_missing
from tidemill_models.features.word_parsing import parse_decimal_word, parse_word
from tidemill_models.intrinsics import get_address, get_pointer, load_int64, load_uint8, load_uint32, select
from tidemill_models.jit import inline_kernel, noinline_kernel, short_kernel
from tidemill_models.types import U32

WORD_BYTES, _MAX_TEXT_BYTES, _MAX_SCALAR_CELLS = 8, 40, 8

TILE = np.dtype(
    [
        ("name_positions", np.int64, TILE_ROWS),  # a row's stream position if its names are recorded, else -1
        ("words", np.int64, TILE_ROWS),  # eight bytes of each text
        ("numbers", np.float64, TILE_ROWS),
        ("deviations", np.float64, TILE_ROWS),
        ("offsets", np.int32, TILE_ROWS),
        ("lengths", np.int32, TILE_ROWS),
        ("load_offsets", np.uint32, TILE_ROWS),
        ("suffixes", np.uint32, TILE_ROWS),  # a text's last two bytes
        ("tokens", np.uint32, TILE_ROWS),
        ("is_present", np.int32, TILE_ROWS),
        ("is_irregular", np.int32, TILE_ROWS),
    ]
)


@inline_kernel
def get_row_mask(count: int) -> int:
    """Return an int64 whose first `count` bits are set."""
    return (1 << count) - 1 if count < TILE_ROWS else -1


@inline_kernel
def get_validity_mask(buffers: Any, first: int, count: int) -> int:
    """Return a mask whose bit i is set if row `first` + i is not null, for `count` rows."""
    bits, first_bit = -1 if buffers.storage != ABSENT else 0, buffers.first_bit + first
    if buffers.validity:
        bits = 0
        for byte in range(first_bit >> 3, (first_bit + count + 7) >> 3):
            value, shift = load_uint8(buffers.validity + byte), 8 * byte - first_bit
            bits |= value << shift if shift >= 0 else value >> -shift
    return bits & get_row_mask(count)


@inline_kernel
def _load_validity(tile: Any, buffers: Any, first: int, count: int) -> None:
    """Fill `is_present`, with 0 after the first `count` rows."""
    bits = get_validity_mask(buffers, first, count)
    for start in range(0, TILE_ROWS, 32):
        for row in range(32):
            tile.is_present[start + row] = np.uint32(np.uint32(bits >> start) >> np.uint32(row)) & 1


@inline_kernel
def _load_lengths(tile: Any, buffers: Any, first: int, count: int, last_word: int) -> None:
    """Fill `offsets` and `lengths`. A text is irregular if it is long, or ends after offset `last_word`."""
    offsets = get_pointer(buffers.offsets + 4 * first, np.int32)
    for row in range(count):
        start, end = offsets[row], offsets[row + 1]
        tile.offsets[row], tile.lengths[row] = start, end - start
        tile.is_irregular[row] = (end > np.int32(last_word)) | (np.int32(end - start) > _MAX_TEXT_BYTES)


@inline_kernel
def _load_words(tile: Any, text: int, count: int, byte_index: int, last_word: int) -> None:
    for row in range(TILE_ROWS):
        tile.load_offsets[row] = min(np.int32(tile.offsets[row] + byte_index), np.int32(last_word))
    for row in range(count):
        tile.words[row] = load_int64(text + tile.load_offsets[row])


@noinline_kernel
def hash_categories(tile: Any, seed: int, buffers: Any, first: int, count: int, last_word: int) -> None:
    """Fill `tokens` and `is_irregular`, for `count` strings from row `first`."""
    _load_validity(tile, buffers, first, count)
    _load_lengths(tile, buffers, first, count, last_word)
    text, length_bits = buffers.text, np.int32(0)
    for row in range(TILE_ROWS):
        length = tile.lengths[row] = np.int32(tile.lengths[row] * tile.is_present[row])
        tile.tokens[row], length_bits = seed, np.int32(length_bits | max(np.int32(length - 1), np.int32(0)))
        suffix_offset = max(np.int32(tile.offsets[row] + length - 2), np.int32(0))
        tile.load_offsets[row] = min(suffix_offset, np.int32(last_word))
    for row in range(count):
        tile.suffixes[row] = load_uint32(text + tile.load_offsets[row])
    for byte_index in range(0, min(int(length_bits) + 1, _MAX_TEXT_BYTES), WORD_BYTES):
        _load_words(tile, text, count, byte_index, last_word)
        blocks = get_pointer(get_address(tile.words, 0), np.uint32)
        for row in range(TILE_ROWS):
            remaining = np.int32(tile.lengths[row] - byte_index)
            state = hashing.absorb_bytes(tile.tokens[row], blocks[2 * row], remaining)
            tile.tokens[row] = hashing.absorb_bytes(state, blocks[2 * row + 1], np.int32(remaining - 4))
        if byte_index == 0:
            for row in range(TILE_ROWS):
                is_special = parsing.may_be_special(blocks[2 * row], tile.suffixes[row], tile.lengths[row])
                tile.is_irregular[row] |= is_special
    for row in range(TILE_ROWS):
        is_present, token = (
            tile.lengths[row] != 0,
            hashing.finish_text_hash(tile.tokens[row], tile.lengths[row]),
        )
        tile.tokens[row] = select(is_present, token, np.uint32(MISSING_TOKEN))
        tile.is_irregular[row] &= np.int32(is_present)


@noinline_kernel
def look_up_categories(tile: Any, buffers: Any, tokens: U32) -> None:
    """Fill `tokens` for all rows of a dictionary column, whose strings `hash_dictionary` has hashed.

    Going through the whole column keeps its dictionary in the CPU cache, unlike one tile of each column.
    """
    entries = get_pointer(buffers.numbers, np.uint32)
    for first in range(0, len(tokens), TILE_ROWS):
        count, keys = min(TILE_ROWS, len(tokens) - first), get_pointer(buffers.keys + 4 * first, np.uint32)
        targets = get_pointer(get_address(tokens, first), np.uint32)
        if not buffers.validity:
            for row in range(count):
                targets[row] = entries[keys[row]]
            continue
        _load_validity(tile, buffers, first, count)
        for row in range(count):  # The key of a null is arbitrary, and `MISSING_TOKEN` is 0.
            targets[row] = entries[keys[row] & -tile.is_present[row]] & -tile.is_present[row]


@inline_kernel
def load_categories(tile: Any, tokens: U32, first: int, count: int) -> None:
    """Like `hash_categories`, given the column's `tokens`."""
    for row in range(TILE_ROWS):
        tile.tokens[row], tile.is_irregular[row] = MISSING_TOKEN, 0
    for row in range(count):
        tile.tokens[row] = tokens[np.uint64(first + row)]


@inline_kernel
def stage_categories(tile: Any, seed: int, staged: Any) -> None:
    """Fill the `staged` hashes from `tokens`."""
    missing_hash = np.uint32(hash_missing(seed))
    for row in range(TILE_ROWS):
        staged.hashes[row] = select(tile.tokens[row] == MISSING_TOKEN, missing_hash, tile.tokens[row])


@short_kernel
def hash_dictionary(offsets: int, text: int, seed: int, tokens: U32) -> int:
    """Fill `tokens` for the strings at the addresses `offsets` and `text`, and return its address."""
    tile, layout = np.zeros(1, TILE), np.zeros(1, BUFFERS)
    layout[0].storage, layout[0].offsets, layout[0].text = STRINGS, offsets, text
    last_word = get_last_word(layout[0], len(tokens))
    for first in range(0, len(tokens), TILE_ROWS):
        scratch, buffers = tile[0], layout[0]  # In the loop, since a record does not keep its array alive.
        count = min(TILE_ROWS, len(tokens) - first)
        if last_word >= 0:
            hash_categories(scratch, seed, buffers, first, count, last_word)
        for row in range(count):
            token = scratch.tokens[row]
            if last_word < 0 or scratch.is_irregular[row]:
                start, end = parsing.get_text_bounds(buffers, first + row)
                token = (
                    MISSING_TOKEN
                    if parsing.is_missing_marker(start, end)
                    else hash_category(seed, start, end)
                )
            tokens[np.uint64(first + row)] = token
    return int(get_address(tokens, 0))


@inline_kernel
def _parse_numbers(tile: Any, buffers: Any, first: int, count: int, last_word: int) -> bool:
    """Fill `numbers` from strings, with NaN for a missing one. Return False if one is not a number."""
    _load_lengths(tile, buffers, first, count, last_word)
    _load_words(tile, buffers.text, count, 0, last_word)
    irregular_count = np.int32(0)
    for row in range(TILE_ROWS):
        length = tile.lengths[row]
        integer = parse_word(tile.words[row], length)
        tile.numbers[row] = select(length == 0, math.nan, float(integer))
        tile.is_irregular[row] = (
            (tile.is_irregular[row] | (integer < 0)) & tile.is_present[row] & (length != 0)
        )
        irregular_count = np.int32(irregular_count + tile.is_irregular[row])
    if irregular_count > _MAX_SCALAR_CELLS:
        for row in range(TILE_ROWS):
            number = parse_decimal_word(tile.words[row], tile.lengths[row])
            is_parsed = (
                (tile.is_irregular[row] != 0)
                & (number == number)
                & (tile.offsets[row] <= np.int32(last_word))
            )
            tile.numbers[row] = select(is_parsed, number, tile.numbers[row])
            tile.is_irregular[row] &= not is_parsed
    for row in range(count if irregular_count else 0):
        if tile.is_irregular[row]:
            start, end = parsing.get_text_bounds(buffers, first + row)
            number = parsing.parse_number(start, end)
            if math.isnan(number) and not (
                parsing.is_missing_marker(start, end) or parsing.is_placeholder(start, end)
            ):
                return False
            tile.numbers[row] = number if math.isnan(number) else statistics.clip_number(number)
    return True


@inline_kernel
def _stage_features(tile: Any, seed: int, scale: statistics.Scale, additive: bool, staged: Any) -> None:
    missing_hash, width = np.uint32(hash_missing(seed)), np.uint32(NUMBER_WIDTH if additive else 1)
    for row in range(TILE_ROWS):
        is_present, number, entry = tile.is_present[row] != 0, tile.numbers[row], VECTOR_WIDTH * row
        z_score = np.float32(statistics.compute_z_score(scale, number))
        staged.hashes[entry] = select(is_present, np.uint32(seed), missing_hash)
        staged.hashes[entry + 3] = select(is_present, width, np.uint32(1))
        staged.values[entry] = select(is_present, z_score, np.float32(1))
        if additive:
            inner, outer, fraction = statistics.find_knots(scale, number)
            staged.hashes[entry + 1], staged.hashes[entry + 2] = (
                hash_knot(seed, inner),
                hash_knot(seed, outer),
            )
            staged.values[entry + 1], staged.values[entry + 2] = 1 - fraction, fraction
            staged.values[entry + 3] = 0


@noinline_kernel
def stage_numbers(
    tile: Any, column: Any, buffers: Any, first: int, count: int, last_word: int, additive: bool, staged: Any
) -> bool:
    """Fill `numbers`, `is_present`, `tokens` and `staged`. Return False if a string is not a number."""
    _load_validity(tile, buffers, first, count)
    address = buffers.numbers + 8 * first
    if buffers.storage == STRINGS:
        if not _parse_numbers(tile, buffers, first, count, last_word):
            return False
    elif buffers.storage == INTEGERS:
        for row in range(count):
            tile.numbers[row] = get_pointer(address, np.int64)[row]
    else:
        for row in range(count):
            tile.numbers[row] = get_pointer(address, np.float64)[row]
    seed, scale = column.seed, statistics.get_scale(column)
    for row in range(TILE_ROWS):
        is_present = (tile.is_present[row] != 0) & (abs(tile.numbers[row]) < math.inf)
        tile.numbers[row] = select(is_present, statistics.clip_number(tile.numbers[row]), 0.0)
        tile.is_present[row], tile.tokens[row], tile.is_irregular[row] = (
            is_present,
            is_present * NUMBER_TOKEN,
            0,
        )
    if additive:  # With a constant argument, the loop for linear features omits the knots.
        _stage_features(tile, seed, scale, True, staged)
    else:
        _stage_features(tile, seed, scale, False, staged)
    return True


@inline_kernel
def get_irregular_mask(tile: Any) -> int:
    """Return a mask whose bit i is `is_irregular[i]`."""
    has_any, mask = np.int32(0), 0
    for row in range(TILE_ROWS):
        has_any = np.int32(has_any | tile.is_irregular[row])
    for row in range(TILE_ROWS * has_any):
        mask |= tile.is_irregular[row] << row
    return mask


@inline_kernel
def get_last_word(buffers: Any, row_count: int) -> int:
    """Return the last offset from which 8 bytes of the text of `row_count` strings can be loaded."""
    has_own_text = buffers.storage == STRINGS and not buffers.keys
    return int(load_uint32(buffers.offsets + 4 * row_count)) - WORD_BYTES if has_own_text else 0
