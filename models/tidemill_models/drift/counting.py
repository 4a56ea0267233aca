"""The layout of a histogram's bins, and the kernel that counts values in them.

A count table is `[column, slot, bin, channel]`. The channels are one count per label group, then the sum and
the sum of squares of a model output (a prediction or a residual). Missing values are not counted but derived
from the window totals, so an absent column costs nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.features.parsing import prefetch_range
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, PRESENT_TOKEN, ColumnValues
from tidemill_models.intrinsics import (
    add_four_floats,
    add_three_floats,
    float_to_bits,
    get_address,
    get_pointer,
    select,
)
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.randomness import mix_bits
from tidemill_models.types import F64, I32, I64, U8, U32

VALUE_BINS, HASH_BUCKETS = 12, 8
MISSING, UNBINNED, PRESENT, FIRST_VALUE = range(4)
FIRST_RARE = FIRST_VALUE + VALUE_BINS
_FIRST_UNSEEN = FIRST_RARE + HASH_BUCKETS
UNEXPECTED_NUMBER = _FIRST_UNSEEN + HASH_BUCKETS
RARE = slice(FIRST_RARE, _FIRST_UNSEEN)
UNSEEN = slice(_FIRST_UNSEEN, UNEXPECTED_NUMBER)
BIN_COUNT = UNEXPECTED_NUMBER + 1

SAMPLING, NUMERIC, CATEGORICAL, ORDINAL = range(4)
"""Binning modes: not fitted yet, by quantile, by value, and unbinned (a counter or a timestamp)."""

SAMPLE_SIZE = 256
SEEN_BITS = 4096
_QUANTIZATION_SHIFT = 49  # Keeps three mantissa bits: eight values per power of two.
_EDGE_TOLERANCE = 1e-6  # Relative. It covers rounding to float32, or to seven significant digits.
_MAX_TOLERANCE_FRACTION = 1 / 64  # of the range of the edges
_MAX_PREFETCH_STRIDE, _PREFETCH_ROWS = 32, 512


class BinArrays(NamedTuple):
    """A `Binner`, for kernels."""

    states: Any
    cuts: F64
    seen: U8
    samples: F64
    examples: U32


class SampledRows(NamedTuple):
    indices: I64
    """In the batch, in ascending order."""
    groups: I64
    outputs: F64


class BlockCounts(NamedTuple):
    counts: I32
    value_sums: F64
    slots: I64
    """The ring slot of each sampled row. If it is empty, no block is counted."""


class CountingScratch(NamedTuple):
    tokens: U32
    seen_bytes: U32
    values: F64
    bins: I32
    increments: F64


def create_scratch(row_count: int, channel_count: int) -> CountingScratch:
    """Return space for counting up to `row_count` rows with up to `channel_count` channels."""
    (tokens, seen_bytes), bins = np.empty((2, row_count), np.uint32), np.empty(row_count, np.int32)
    return CountingScratch(tokens, seen_bytes, np.empty(row_count), bins, np.empty(row_count * channel_count))


@inline_kernel
def get_cells(table: F64) -> Any:
    """Return a pointer to the contiguous `table`. A loop over flat cells vectorises."""
    return get_pointer(get_address(table, 0), np.float64)


@inline_kernel
def add_row(channels: F64, group: int, output: float) -> None:
    """Add one row, with label group `group` and model output `output`, to the `channels` of a bin."""
    channels[np.uint64(group)] += 1
    channels[np.uint64(len(channels) - 2)] += output
    channels[np.uint64(len(channels) - 1)] += output * output


@inline_kernel
def widen_edge(edges: F64, edge_count: int, index: int) -> float:
    """Return `edges[index]`, moved so that a rounded copy of the value at the edge stays in its bin."""
    edge, span = edges[index], edges[edge_count - 1] - edges[0]
    tolerance, ulp_limit = abs(edge) * _EDGE_TOLERANCE, abs(edge) * 1e-15
    if span > ulp_limit and tolerance > span * _MAX_TOLERANCE_FRACTION:
        tolerance = span * _MAX_TOLERANCE_FRACTION
    is_exclusive = index == 0 or (index + 1 < edge_count and edges[index + 1] - edge <= ulp_limit)
    return float(edge - tolerance if is_exclusive else edge + tolerance)


@inline_kernel
def _gather_values(all_tokens: U32, numbers: F64, rows: I64, state: Any, tokens: U32, values: F64) -> None:
    """Copy `rows` to `tokens` and `values`. A sensitive number becomes a hash of its quantised value."""
    for index in range(len(rows)):  # An unsigned index skips the negative-index check.
        tokens[index] = all_tokens[np.uint64(rows[index])]
    if state.mode != CATEGORICAL or state.is_sensitive:  # Loading a value costs more than counting it.
        for index in range(len(rows)):
            values[index] = numbers[np.uint64(rows[index])]
    if state.is_sensitive:
        for index in range(len(rows)):
            if tokens[index] == NUMBER_TOKEN:
                value_hash = mix_bits(np.uint64(float_to_bits(values[index]) >> _QUANTIZATION_SHIFT))
                tokens[index], values[index] = np.int64(value_hash >> np.uint64(32)) | 4, 0.0


@inline_kernel
def _update_bin_sample(state: Any, sample: F64, tokens: U32, values: F64, count: int) -> None:
    """Fill the `sample` that bins are fitted to, and track a numeric column until it first decreases."""
    for index in range(count):
        if state.sample_count == SAMPLE_SIZE and (state.decrease_count or state.mode > NUMERIC):
            return
        is_number = tokens[index] == NUMBER_TOKEN
        if is_number and not state.decrease_count:
            state.increase_count += values[index] > state.previous_value
            state.decrease_count += values[index] < state.previous_value
            state.previous_value = values[index]
        if tokens[index] != MISSING_TOKEN and state.sample_count < SAMPLE_SIZE:
            sample[0, state.sample_count] = tokens[index]
            sample[1, state.sample_count] = values[index] if is_number else 0.0
            state.sample_count += 1


@inline_kernel
def _get_edge(cuts: F64, cut_count: int, index: int) -> float:
    return widen_edge(cuts, cut_count, index) if index < cut_count else math.inf


@inline_kernel
def _get_token(cuts: F64, cut_count: int, index: int) -> Any:
    return np.uint32(cuts[index] if index < cut_count else MISSING_TOKEN)


@inline_kernel
def _compute_ranks(state: Any, cuts: F64, tokens: U32, values: F64, ranks: I32) -> None:
    """Count the edges below each number, or find each category's 1-based index. These loops vectorise."""
    for index in range(len(ranks)):
        ranks[index] = 0
    count = state.cut_count
    for first in range(0, count, 3):  # Several cuts in a pass save loads and stores of `ranks`.
        if state.mode == NUMERIC:
            edges = (
                _get_edge(cuts, count, first),
                _get_edge(cuts, count, first + 1),
                _get_edge(cuts, count, first + 2),
            )
            for index in range(len(ranks)):
                value = values[index]
                ranks[index] += np.int64(value > edges[0]) + (value > edges[1]) + (value > edges[2])
        else:
            known = (
                _get_token(cuts, count, first),
                _get_token(cuts, count, first + 1),
                _get_token(cuts, count, first + 2),
            )
            for index in range(len(ranks)):
                rank = np.int32(0)
                for step in range(3):
                    rank = select(tokens[index] == known[step], np.int32(first + step + 1), rank)
                ranks[index] |= rank


@inline_kernel
def _find_bins(mode: int, seen: U8, tokens: U32, has_categories: bool, seen_bytes: U32, bins: I32) -> None:
    """Replace the ranks in `bins` by bin indices."""
    if mode in (SAMPLING, ORDINAL):
        for index in range(len(bins)):
            bins[index] = UNBINNED * (tokens[index] != MISSING_TOKEN)
        return
    for index in range(len(bins) * has_categories):
        seen_bytes[index] = seen[np.uint64(tokens[index] & SEEN_BITS - 1) >> np.uint64(3)]
    for index in range(len(bins)):
        token, rank = tokens[index], bins[index]
        was_seen = np.uint32(seen_bytes[index] >> np.uint32(token & 7)) & 1
        bucket = np.int32(_FIRST_UNSEEN - was_seen * HASH_BUCKETS + (token >> 16 & HASH_BUCKETS - 1))
        category_bin = select((mode == CATEGORICAL) & (rank > 0), np.int32(FIRST_VALUE - 1 + rank), bucket)
        number_bin = select(mode == NUMERIC, np.int32(FIRST_VALUE + rank), np.int32(UNEXPECTED_NUMBER))
        other_bin = select(token == NUMBER_TOKEN, number_bin, np.int32(PRESENT * (token == PRESENT_TOKEN)))
        bins[index] = select(token > PRESENT_TOKEN, category_bin, other_bin)


@inline_kernel
def _add_rows(counts: F64, increments: F64, bins: I32, channel_count: int) -> None:
    """Add each row's `increments` to its bin. The usual channel counts take one vector operation."""
    for index in range(len(bins)):
        first_count, first_increment = np.int64(bins[index]) * channel_count, index * channel_count
        source, target = get_address(increments, first_increment), get_address(counts, first_count)
        if channel_count == 3:
            add_three_floats(source, target)
        elif channel_count == 4:
            add_four_floats(source, target)
        else:
            for channel in range(channel_count):
                get_cells(counts)[first_count + channel] += get_cells(increments)[first_increment + channel]


@inline_kernel
def _prefetch_rows(array: Any, rows: I64) -> None:
    """Prefetch the range of `array` that the ascending `rows` span, if they are dense."""
    if rows[-1] - rows[0] < _MAX_PREFETCH_STRIDE * len(rows):
        prefetch_range(
            get_address(array, rows[0]), get_address(array, min(rows[-1], rows[0] + _PREFETCH_ROWS))
        )


@inline_kernel
def _sum_values(sums: F64, slots: I64, tokens: U32, values: F64) -> None:
    """Add each finite number of `values` to `sums[slot]`, in row order."""
    slot, total = slots[0], sums[slots[0]]
    for index in range(len(slots)):
        if slots[index] != slot:
            sums[slot] = total
            slot, total = slots[index], sums[slots[index]]
        total += values[index] if (tokens[index] == NUMBER_TOKEN) & (abs(values[index]) < 1e100) else 0.0
    sums[slot] = total


@noinline_kernel
def count_values(
    table: F64,
    slot: int,
    binner: BinArrays,
    cells: ColumnValues,
    sample: SampledRows,
    blocks: BlockCounts,
    scratch: CountingScratch,
) -> None:
    """Count the `sample` of `cells` in `table[cells.column_indices, slot]`, skipping negative indices.

    Only a table with one label group updates the bin samples.
    """
    (columns, batch_tokens, batch_numbers, number_indices), (rows, groups, outputs) = cells, sample
    (states, cuts, seen, samples, examples), (block_counts, value_sums, block_slots) = binner, blocks
    row_count, channel_count = len(rows), table.shape[3]
    tokens, seen_bytes, values, _, increments = scratch
    bins = scratch.bins[:row_count]
    for index in range(row_count * channel_count):
        increments[index] = 0
    for index in range(row_count):
        add_row(
            increments[index * channel_count : (index + 1) * channel_count], groups[index], outputs[index]
        )
    for source in range(len(columns) if row_count else 0):
        column = columns[source]
        if column < 0:
            continue
        state, max_token = states[column], np.uint32(0)
        _gather_values(
            batch_tokens[source], batch_numbers[number_indices[source]], rows, state, tokens, values
        )
        _prefetch_rows(batch_tokens[min(source + 1, len(columns) - 1)], rows)  # Another thread wrote them.
        if channel_count == 3:
            _update_bin_sample(state, samples[column], tokens, values, row_count)
        for index in range(row_count):
            max_token = max(max_token, tokens[index])
        _compute_ranks(state, cuts[column], tokens, values, bins)
        _find_bins(state.mode, seen[column], tokens, bool(max_token > PRESENT_TOKEN), seen_bytes, bins)
        _add_rows(table[column, slot], increments, bins, channel_count)
        if len(block_slots):
            counts, column_examples = block_counts[column], examples[column]
            for index in range(row_count):
                counts[np.uint64(block_slots[index]), np.uint32(bins[index])] += 1
            if state.mode == NUMERIC:
                _sum_values(value_sums[column], block_slots, tokens, values)
            for index in range(row_count if max_token > PRESENT_TOKEN else 0):
                if tokens[index] > PRESENT_TOKEN:
                    column_examples[np.uint32(bins[index])] = tokens[index]
