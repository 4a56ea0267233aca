"""Replaces the values of a sensitive column with digests."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features import digests, parsing, tokenization
from tidemill_models.features.cells import infer_kind
from tidemill_models.features.columns import MAX_NUMBER
from tidemill_models.features.hashing import CASE_SENSITIVE, hash_text
from tidemill_models.features.names import NAME
from tidemill_models.features.rows import Kind
from tidemill_models.features.tables import cast_to_string
from tidemill_models.features.tokenization import FeatureBuffer
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64, I64, U8

_NUMBER, _CATEGORY, _TIMESTAMP = map(int, (Kind.NUMBER, Kind.CATEGORY, Kind.TIMESTAMP))
_SCALARS, _SCALARS_WITH_WORDS, _LIST_ITEMS, _MAP_KEYS = range(4)
_FIXED_FIELD_COUNT = 1 + digests.CALENDAR_FIELD_COUNT
_UNNAMED = (-1, 0)


def redact_column(column: pa.Array, seed: int, *, with_words: bool) -> pa.Array:
    """Return the digests of a canonical `column` whose hash seed is `seed`.

    The hashes of single words are easier to guess than that of a whole value, so pass `with_words` only if
    the column may be encoded as text.
    """
    if not column.type.num_fields:
        return _digest_strings(cast_to_string(column), seed, _SCALARS_WITH_WORDS if with_words else _SCALARS)
    column = pa.concat_arrays([column])  # Drops the items outside a slice.
    if pa.types.is_map(column.type):
        keys = _digest_strings(column.keys, seed, _MAP_KEYS)
        values = _round_numbers(np.array(column.items.fill_null(math.nan)))
        return pa.MapArray.from_arrays(column.offsets, keys, values, column.type, mask=column.is_null())
    items = _digest_strings(column.values, seed, _LIST_ITEMS)
    return pa.ListArray.from_arrays(column.offsets, items, column.type, mask=column.is_null())


def _digest_strings(strings: pa.Array, seed: int, mode: int) -> pa.Array:
    """Return a digest for each of `strings`, or null for a missing value."""
    # A text has at most as many words and word pairs as bytes.
    word_count = strings.nbytes * (mode == _SCALARS_WITH_WORDS)
    field_count = len(strings) * _FIXED_FIELD_COUNT + word_count
    text = np.empty(len(strings) * digests.HEADER_BYTES + field_count * digests.FIELD_BYTES, np.uint8)
    offsets, size = np.zeros(len(strings) + 1, np.int64), _FIXED_FIELD_COUNT + word_count
    scratch = FeatureBuffer(np.empty(size, np.uint32), np.empty(size, np.float32), np.zeros(0, NAME))
    layout = np.array([parsing.get_buffers(strings, [])], parsing.BUFFERS)
    _write_digests(layout, seed, mode, scratch, text, offsets)
    validity = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = list(map(pa.py_buffer, (validity, offsets, text[: offsets[-1]].copy())))
    return pa.Array.from_buffers(pa.large_string(), len(strings), buffers).cast(pa.string())


@inline_kernel
def _write_digest(
    text: U8, cursor: int, scratch: FeatureBuffer, seed: int, mode: int, start: int, end: int
) -> int:
    """Write the digest of the value at addresses [`start`, `end`), and return the new cursor."""
    number, kind = parsing.parse_number(start, end), infer_kind(start, end)
    if mode == _LIST_ITEMS:
        kind = _NUMBER if tokenization.is_coordinate(number) else _CATEGORY
    count = tokenization.emit_category(scratch, 0, _UNNAMED, seed, start, end)
    if kind == _TIMESTAMP:
        count = tokenization.emit_calendar(scratch, count, _UNNAMED, seed, parsing.parse_time(start, end))
    if mode == _SCALARS_WITH_WORDS:
        count = tokenization.emit_words(scratch, count, _UNNAMED, seed, start, end)
    cursor = digests.write_field(text, digests.write_header(text, cursor, kind), scratch.hashes[0])
    if kind == _NUMBER:
        cursor = digests.write_number(text, cursor, max(-MAX_NUMBER, min(number, MAX_NUMBER)))
    for index in range(1, count):
        cursor = digests.write_field(text, cursor, scratch.hashes[index])
    return cursor


@kernel
def _write_digests(layout: Any, seed: int, mode: int, scratch: FeatureBuffer, text: U8, offsets: I64) -> None:
    buffers, cursor = layout[0], 0
    for row in range(len(offsets) - 1):
        start, end = parsing.get_text_bounds(buffers, row)
        if mode == _MAP_KEYS:
            cursor = digests.write_header(text, cursor, _CATEGORY)
            cursor = digests.write_field(text, cursor, hash_text(seed, start, end - start, CASE_SENSITIVE))
        elif parsing.is_present(buffers, row) and not parsing.is_missing_marker(start, end):
            cursor = _write_digest(text, cursor, scratch, seed, mode, start, end)
        offsets[row + 1] = cursor


@kernel
def _round_numbers(numbers: F64) -> F64:
    for index in range(len(numbers)):
        if abs(numbers[index]) <= MAX_NUMBER:
            numbers[index] = digests.round_number(numbers[index])
    return numbers
