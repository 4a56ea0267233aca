"""One-hot encoding of one column, using the encoder's tokens with exact names instead of hashes.

A feature's name is its column's name plus a suffix, as `inspect` formats it: `carrier=UA`.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tidemill_models.features.columns import ALWAYS_VECTOR, MAX_NUMBER, NOT_VECTOR
from tidemill_models.features.names import MISSING_SUFFIX, format_calendar_suffix
from tidemill_models.features.parsing import read_column
from tidemill_models.features.rows import Kind
from tidemill_models.features.tables import cast_to_string
from tidemill_models.features.tokenization import tokenize_strings, tokenize_times
from tidemill_models.types import F64, I64, Bools

DIGEST_PREFIX = "#"
"""Starts a suffix that is the digest of a sensitive value."""


class _Entries(NamedTuple):
    """Matrix entries in coordinate format. `codes` index `suffixes`."""

    rows: Any
    codes: Any
    suffixes: pa.Array
    values: Any = 1.0


def encode_column(
    column: pa.Array, kind: Kind, fill_value: float, sensitive: bool, vector_length: int = NOT_VECTOR
) -> tuple[Any, pa.Array]:
    """Return a CSC matrix of `column`'s features and their sorted suffixes. `fill_value` imputes numbers."""
    parts = (
        _encode_lists(column, vector_length)
        if kind == Kind.LIST
        else _encode_entries(column, kind, fill_value)
    )
    all_suffixes = pa.concat_arrays([part.suffixes for part in parts])
    all_suffixes = _digest_suffixes(all_suffixes) if sensitive else all_suffixes
    suffixes, part_ends = all_suffixes.unique().sort(), np.cumsum([len(part.suffixes) for part in parts])
    mappings = np.split(pc.index_in(all_suffixes, suffixes).to_numpy(), part_ends[:-1])
    rows = np.concatenate([part.rows for part in parts], dtype=np.int32)
    codes = np.concatenate([mapping[part.codes] for part, mapping in zip(parts, mappings, strict=True)])
    values = np.concatenate([np.broadcast_to(part.values, len(part.rows)) for part in parts])
    matrix = sparse.csc_array((values, (rows, codes)), shape=(len(column), len(suffixes)))
    matrix.eliminate_zeros()
    return matrix, suffixes


def read_numbers(column: pa.Array, *, with_placeholders: bool = False) -> tuple[F64, Bools]:
    """Return the numbers of `column`, clipped as in the encoder and NaN elsewhere, and its missing mask."""
    numbers, missing_mask = read_column(column, with_placeholders=with_placeholders)
    return np.clip(numbers, -MAX_NUMBER, MAX_NUMBER), missing_mask


def _encode_entries(column: pa.Array, kind: Kind, fill_value: float) -> list[_Entries]:
    if kind == Kind.SPARSE:
        return [_encode_maps(column)]
    numbers, missing_mask = read_numbers(column, with_placeholders=kind in (Kind.NUMBER, Kind.TIMESTAMP))
    if kind in (Kind.CATEGORY, Kind.TEXT):
        rows = np.flatnonzero(~missing_mask)
        parts = _encode_words(column, rows) if kind == Kind.TEXT else [_encode_categories(column, rows, rows)]
        return [_encode_constant(np.flatnonzero(missing_mask), MISSING_SUFFIX), *parts]
    if kind == Kind.TIMESTAMP:
        numbers = read_column(column, as_time=True)[0]
    nan_mask = np.isnan(numbers)
    mismatch_rows = np.flatnonzero(nan_mask & ~missing_mask)
    parts = [_encode_constant(np.flatnonzero(nan_mask), MISSING_SUFFIX)]
    parts.append(_encode_categories(column, mismatch_rows, mismatch_rows))
    if kind == Kind.TIMESTAMP:
        return [*parts, *_encode_calendar(numbers, np.flatnonzero(~nan_mask))]
    return [*parts, _encode_constant(np.arange(len(column)), "", np.where(nan_mask, fill_value, numbers))]


def _encode_constant(rows: I64, suffix: str, values: Any = 1.0) -> _Entries:
    return _Entries(rows, np.zeros(len(rows), np.int32), pa.array([suffix]), values)


def _encode_strings(rows: I64, strings: pa.Array, prefix: str, values: Any = 1.0) -> _Entries:
    encoded = strings.dictionary_encode()
    suffixes = pc.binary_join_element_wise(prefix, pc.ascii_trim_whitespace(encoded.dictionary), "")
    return _Entries(rows, encoded.indices.to_numpy(), suffixes, values)


def _encode_categories(column: pa.Array, indices: I64, rows: I64) -> _Entries:
    entries = _encode_strings(rows, cast_to_string(column.take(indices)), "")
    tokens = tokenize_strings(entries.suffixes, as_words=False)[0]
    # Saved models name a multi-line value with its final `.0`.
    tokens = pc.if_else(pc.match_substring(entries.suffixes, "\n"), entries.suffixes, tokens)
    return entries._replace(suffixes=pc.binary_join_element_wise("=", tokens, ""))


def _encode_words(column: pa.Array, rows: I64) -> list[_Entries]:
    words, word_counts = tokenize_strings(cast_to_string(column.take(rows)), as_words=True)
    rows = np.repeat(rows, word_counts)
    firsts = np.flatnonzero(rows[1:] == rows[:-1])
    bigrams = pc.binary_join_element_wise(words.take(firsts), words.take(firsts + 1), " ")
    return [_encode_strings(rows, words, " has "), _encode_strings(rows[firsts], bigrams, " has ")]


def _encode_calendar(epoch_seconds: F64, rows: I64) -> list[_Entries]:
    hours, hour_indices = np.unique(epoch_seconds[rows] // 3600, return_inverse=True)
    parts = []
    for series in tokenize_times(hours * 3600):
        codes, indices = np.unique(series, return_inverse=True)
        suffixes = pa.array([format_calendar_suffix(code, width=2) for code in codes.tolist()], pa.string())
        parts.append(_Entries(rows, indices[hour_indices], suffixes))
    return parts


def _encode_lists(column: pa.Array, vector_length: int) -> list[_Entries]:
    """Items are categories, except that non-integer numbers are coordinates, as all are in a vector."""
    items, rows = column.flatten(), _get_item_rows(column)
    numbers, missing_mask = read_numbers(items)
    is_category = ~missing_mask & ~(numbers % 1 > 0)
    is_coordinate = ~np.isnan(numbers) & (~is_category | (vector_length not in (0, NOT_VECTOR)))
    positions = (np.arange(len(rows)) - np.searchsorted(rows, rows))[is_coordinate]
    suffixes = pa.array([f"[{index}]" for index in range(positions.max(initial=-1) + 1)], pa.string())
    coordinates = _Entries(rows[is_coordinate], positions, suffixes, numbers[is_coordinate])
    indices = np.flatnonzero(is_category & (vector_length != ALWAYS_VECTOR))
    return [coordinates, _encode_categories(items, indices, rows[indices])]


def _encode_maps(column: pa.Array) -> _Entries:
    lists = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    keys, values = lists.flatten().flatten()
    return _encode_strings(_get_item_rows(lists), keys, ":", np.nan_to_num(read_numbers(values)[0]))


def _get_item_rows(lists: pa.Array) -> I64:
    return np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())


def _digest_suffixes(suffixes: pa.Array) -> pa.Array:
    """Replace the suffixes that contain a sensitive value with digests, which keep them distinct."""
    digests = suffixes.to_pylist()
    for index, suffix in enumerate(digests):
        if suffix not in ("", MISSING_SUFFIX):
            digests[index] = DIGEST_PREFIX + hashlib.blake2b(suffix.encode(), digest_size=8).hexdigest()
    return pa.array(digests, pa.string())
