"""The kernels that encode a batch of columns as sparse rows."""

from typing import Any, NamedTuple

import numpy as np

from tidemill_models.features import columns as statistics
from tidemill_models.features import names, parsing, regular, staging, tokenization
from tidemill_models.features.cells import encode_value
from tidemill_models.features.hashing import combine_hash
from tidemill_models.features.parsing import (
    ABSENT,
    LISTS,
    STRINGS,
)
from tidemill_models.features.regular import TILE
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, Kind
from tidemill_models.features.staging import (
    MAX_STAGED_COLUMNS,
    STAGED_COLUMN,
    TILE_ROWS,
    VECTOR_WIDTH,
)
from tidemill_models.features.tokenization import CALENDAR_WIDTH, NUMBER_WIDTH, FeatureBuffer
from tidemill_models.intrinsics import (
    count_set_bits,
    count_trailing_zeros,
    get_address,
    get_pointer,
)
from tidemill_models.jit import in_place_kernel, inline_kernel, noinline_kernel
from tidemill_models.types import F32, F64, I64, U32

MAX_CROSS_FEATURES = 32
"""The maximum number of features that a cross uses from each of its two columns."""

_NUMBER, _CATEGORY, _TEXT = map(int, (Kind.NUMBER, Kind.CATEGORY, Kind.TEXT))
_MIN_VECTOR_ROWS = 16


class EncodingPlan(NamedTuple):
    """The columns to encode, in order. The first four arrays have one entry for each."""

    buffers: Any
    column_indices: I64
    range_indices: I64
    """The index in `feature_ranges` that receives the column's feature range in each row, or -1."""
    number_indices: I64
    """The index in `numbers` that receives the column's numbers. It is arbitrary if there can be none."""
    crosses: I64
    """Pairs of indices into the arrays above."""
    additive: bool


class Tile(NamedTuple):
    """Rows [`first`, `last`) of a batch, few enough for their features to stay in the CPU cache."""

    first: int
    last: int
    batch_position: int
    named_mask: int
    """Bit i is set if the names of row `first` + i are recorded."""
    scratch: Any
    """A `TILE` record."""
    ends: I64


def create_scratch() -> tuple[Any, Any]:
    """Return `scratch_arrays` for `encode_rows`. Concurrent calls cannot share them."""
    return np.empty(1, TILE), np.empty(MAX_STAGED_COLUMNS, STAGED_COLUMN)


@inline_kernel
def _get_max_width(buffers: Any, column: Any, row: int, additive: bool) -> int:
    """Return an upper bound on the feature count of the value in `row`."""
    if buffers.storage >= LISTS:
        first, last = parsing.read_offsets(buffers.item_offsets, row)
        return (last - first) * (2 if column.vector_length >= 0 else 1)
    if buffers.storage == STRINGS and (column.inference_remaining or column.kind == _TEXT):
        start, end = parsing.get_text_bounds(buffers, row)
        return end - start + CALENDAR_WIDTH
    if column.kind == _NUMBER:
        return NUMBER_WIDTH if additive else 1
    return 1 if column.kind == _CATEGORY else CALENDAR_WIDTH


@inline_kernel
def _has_fixed_width(plan: EncodingPlan, columns: Any, index: int) -> bool:
    column = columns[plan.column_indices[index]]
    return bool(
        plan.buffers[index].storage < LISTS and not column.inference_remaining and column.kind != _TEXT
    )


@noinline_kernel
def _get_max_cross_width(plan: EncodingPlan, columns: Any, cross: int, row: int) -> int:
    product = 1
    for index in (plan.crosses[cross, 0], plan.crosses[cross, 1]):
        width = _get_max_width(plan.buffers[index], columns[plan.column_indices[index]], row, plan.additive)
        product *= min(width, MAX_CROSS_FEATURES)
    return product


@in_place_kernel
def reserve_rows(plan: EncodingPlan, columns: Any, starts: I64) -> int:
    """Fill the zeroed `starts` with row offsets that fit any row's features. Return the total capacity."""
    fixed_width = VECTOR_WIDTH - (NUMBER_WIDTH if plan.additive else 1)  # A number is copied as one vector.
    for index in range(len(plan.column_indices)):
        buffers, column = plan.buffers[index], columns[plan.column_indices[index]]
        if _has_fixed_width(plan, columns, index):
            fixed_width += _get_max_width(buffers, column, len(starts), plan.additive)
            continue
        for row in range(len(starts)):
            starts[row] += _get_max_width(buffers, column, row, plan.additive)
    for cross in range(len(plan.crosses)):
        left, right = plan.crosses[cross, 0], plan.crosses[cross, 1]
        if _has_fixed_width(plan, columns, left) and _has_fixed_width(plan, columns, right):
            fixed_width += _get_max_cross_width(plan, columns, cross, 0)
            continue
        for row in range(len(starts)):
            starts[row] += _get_max_cross_width(plan, columns, cross, row)
    total = 0
    for row in range(len(starts)):
        starts[row], total = total, total + starts[row] + fixed_width
    return total


@noinline_kernel
def _encode_cells(
    output: FeatureBuffer,
    tile: Tile,
    buffers: Any,
    column: Any,
    column_index: int,
    deferred_mask: int,
    mode: tuple[bool, bool],
    arrays: tuple[U32, F64],
) -> None:
    """Encode a column by cell: in all rows if `deferred_mask` is 0, else only in the rows of its bits.

    Those yield only their tokens and names. Their features stay after the row's end, to be overwritten.
    """
    (tokens, numbers), sensitive_mask, ends, learning = arrays, -column.sensitive, tile.ends, mode[0]
    count = tile.last - tile.first
    remaining = deferred_mask or regular.get_row_mask(count)
    if not deferred_mask:
        present_mask = regular.get_validity_mask(buffers, tile.first, count)
        if statistics.stays_sparse(
            column, tile.batch_position + tile.first * learning, count_set_bits(present_mask)
        ):
            remaining = present_mask
            for offset in range(count):
                tokens[np.uint64(tile.first + offset)] = MISSING_TOKEN
    while remaining:
        offset, remaining = count_trailing_zeros(remaining), remaining & (remaining - 1)
        row, context = (
            tile.first + offset,
            (tile.scratch.name_positions[offset] | sensitive_mask, column_index),
        )
        cursor, token, value = encode_value(output, ends[row], context, column, buffers, row, mode)
        if token == NUMBER_TOKEN:
            numbers[row] = value
        if buffers.storage < LISTS:
            position = tile.batch_position + row * learning
            if token != MISSING_TOKEN and learning:
                statistics.count_value(column, position)
            elif token == MISSING_TOKEN and statistics.has_missing_indicator(column, position):
                cursor = tokenization.emit_missing(output, cursor, context, column.seed)
        tokens[row] = tile.scratch.tokens[offset] = token
        if not deferred_mask:
            ends[row] = cursor


@inline_kernel
def _is_ordinary(tile: Tile, buffers: Any, column: Any, learning: bool) -> bool:
    """Whether `column` qualifies for vector passes in `tile`."""
    count = tile.last - tile.first
    if count < _MIN_VECTOR_ROWS or column.inference_remaining or column.sensitive:
        return False
    if not statistics.stays_dense(column, tile.batch_position + tile.last * learning):
        return False
    if regular.get_last_word(buffers, len(tile.ends)) < 0:
        return False
    if column.kind == _NUMBER and ABSENT < buffers.storage <= STRINGS:
        return not learning or statistics.count_epoch_vacancies(column) > count
    return bool(column.kind == _CATEGORY and buffers.storage == STRINGS)


@noinline_kernel
def _count_names(name_table: Any, scratch: Any, staged: Any, row_mask: int, kind: int) -> int:
    """Count the `staged` features in the rows of `row_mask`. Return the rows that have a name to record."""
    remaining, new_mask = row_mask * (kind == _CATEGORY), 0
    while remaining:
        row, remaining = count_trailing_zeros(remaining), remaining & (remaining - 1)
        names.prefetch_bucket(name_table, staged.hashes[row])
    while row_mask:
        row, row_mask = count_trailing_zeros(row_mask), row_mask & (row_mask - 1)
        first, count = row, 1
        if kind == _NUMBER:
            first, count = VECTOR_WIDTH * row, int(np.int64(staged.hashes[VECTOR_WIDTH * row + NUMBER_WIDTH]))
        for index in range(first, first + count):
            entry_index = names.count_occurrence(
                name_table, int(np.int64(staged.hashes[index])), scratch.name_positions[row]
            )
            new_mask |= np.int64(entry_index >= 0) << row
    return new_mask


@inline_kernel
def _stage_column(
    output: FeatureBuffer,
    tile: Tile,
    buffers: Any,
    column: Any,
    column_index: int,
    staged: Any,
    mode: tuple[bool, bool],
    arrays: tuple[U32, F64],
) -> bool:
    """Encode an ordinary column into `staged`. Return False if a number column has another value."""
    (first, last, _, named_mask, scratch, ends), (tokens, numbers), (learning, additive) = tile, arrays, mode
    count, last_word = last - first, regular.get_last_word(buffers, len(ends))
    if column.kind == _NUMBER:
        if not regular.stage_numbers(scratch, column, buffers, first, count, last_word, additive, staged):
            return False
        for row in range(count):
            numbers[np.uint64(first + row)] = scratch.numbers[row]
        if learning:
            statistics.update_tile_moments(column, scratch.numbers, scratch.is_present, scratch.deviations)
    elif buffers.keys:
        regular.load_categories(scratch, tokens, first, count)
    else:
        regular.hash_categories(scratch, column.seed, buffers, first, count, last_word)
    deferred_mask = regular.get_irregular_mask(scratch)
    if column.kind == _CATEGORY:
        regular.stage_categories(scratch, column.seed, staged)
    if named_mask:
        deferred_mask |= _count_names(
            output.name_table, scratch, staged, named_mask & ~deferred_mask, column.kind
        )
    if deferred_mask:
        _encode_cells(output, tile, buffers, column, column_index, deferred_mask, (False, additive), arrays)
        if column.kind == _CATEGORY:
            regular.stage_categories(scratch, column.seed, staged)
    present_count = np.int32(0)
    for row in range(count):
        tokens[np.uint64(first + row)] = scratch.tokens[row]
        present_count = np.int32(present_count + (scratch.tokens[row] != MISSING_TOKEN))
    column.present_count += present_count * learning
    return True


@inline_kernel
def _append_staged(output: FeatureBuffer, tile: Tile, staged: Any, count: int, kind: int) -> None:
    addresses = get_address(output.hashes, 0), get_address(output.values, 0)
    rows = get_pointer(get_address(tile.ends, tile.first), np.int64), tile.last - tile.first
    if count and kind == _CATEGORY:
        staging.append_categories(staged, count, *addresses, *rows)
    elif count:
        staging.append_numbers(staged, count, *addresses, *rows)


@inline_kernel
def _prefetch_slice(array: Any, first: int, count: int) -> None:
    parsing.prefetch_range(get_address(array, first), get_address(array, first + count))


@inline_kernel
def _emit_product(
    output: FeatureBuffer, cursor: int, context: tuple[int, int], first: int, second: int
) -> int:
    """Append the cross of the features at the indices `first` and `second`."""
    left, right = np.uint64(first), np.uint64(second)
    left_hash, right_hash = np.int64(output.hashes[left]), np.int64(output.hashes[right])
    feature_hash = combine_hash(int(left_hash), int(right_hash))
    value, name = (
        float(output.values[left]) * float(output.values[right]),
        (names.CROSS, int(left_hash << 32 | right_hash), 0),
    )
    return tokenization.emit_feature(output, cursor, context, feature_hash, value, name)


@noinline_kernel
def _emit_cross(
    output: FeatureBuffer, tile: Tile, plan: EncodingPlan, columns: Any, ranges: I64, cross: int
) -> None:
    left, right = plan.crosses[cross, 0], plan.crosses[cross, 1]
    is_sensitive = (
        columns[plan.column_indices[left]].sensitive or columns[plan.column_indices[right]].sensitive
    )
    column_index, left_ranges, right_ranges = (
        plan.column_indices[left],
        ranges[plan.range_indices[left]],
        ranges[plan.range_indices[right]],
    )
    for offset in range(np.uint64(tile.last - tile.first)):
        row = np.uint64(tile.first) + offset
        cursor, context = (
            tile.ends[row],
            (-1 if is_sensitive else tile.scratch.name_positions[offset], column_index),
        )
        left_start, left_end, right_start, right_end = (
            left_ranges[row, 0],
            left_ranges[row, 1],
            right_ranges[row, 0],
            right_ranges[row, 1],
        )
        if left_end - left_start == 1 == right_end - right_start:  # The loops would cost more than this.
            tile.ends[row] = _emit_product(output, cursor, context, left_start, right_start)
            continue
        for first in range(left_start, min(left_end, left_start + MAX_CROSS_FEATURES)):
            for second in range(right_start, min(right_end, right_start + MAX_CROSS_FEATURES)):
                cursor = _emit_product(output, cursor, context, first, second)
        tile.ends[row] = cursor


@inline_kernel
def _record_range_bounds(tile: Tile, ranges: I64, range_index: int, side: int) -> None:
    if range_index >= 0:
        bounds = get_pointer(get_address(ranges[range_index], 2 * tile.first + side), np.int64)
        ends = get_pointer(get_address(tile.ends, tile.first), np.int64)
        for row in range(tile.last - tile.first):
            bounds[2 * row] = ends[row]


@in_place_kernel
def encode_rows(
    plan: EncodingPlan,
    columns: Any,
    name_table: Any,
    position: int,
    learning: bool,
    ends: I64,
    hashes: U32,
    values: F32,
    tokens: U32,
    numbers: F64,
    feature_ranges: I64,
    scratch_arrays: tuple[Any, Any],
) -> None:
    """Append each row's features to `hashes` and `values` at `ends`, and advance `ends`.

    `position` is the stream position of row 0. `tokens` and `numbers` are those of `ColumnValues`. Rows
    are encoded in cache-sized tiles, one column at a time, which keeps branches predictable.
    """
    output = FeatureBuffer(hashes, values, name_table)
    scratch_array, staged = scratch_arrays
    mode = learning, plan.additive
    for index in range(len(plan.column_indices)):
        if plan.buffers[index].keys:
            regular.look_up_categories(scratch_array[0], plan.buffers[index], tokens[index])
    for first in range(0, len(ends), TILE_ROWS):
        last, scratch, named_mask = min(first + TILE_ROWS, len(ends)), scratch_array[0], 0
        for row in range(first, last):
            is_named = learning and len(name_table) > 0 and names.is_named_row(position + row)
            named_mask |= (1 if is_named else 0) << row - first
            scratch.name_positions[row - first] = position + row if is_named else -1
        tile, is_vectorized = (
            Tile(first, last, position, named_mask, scratch, ends),
            last - first >= _MIN_VECTOR_ROWS,
        )
        next_start = ends[min(last, len(ends) - 1)]
        stride = min((next_start - ends[first]) // max(len(plan.column_indices), 1), TILE_ROWS * NUMBER_WIDTH)
        staged_count = staged_kind = 0
        for index in range(len(plan.column_indices)):
            column_index, buffers = plan.column_indices[index], plan.buffers[index]
            column, storage = columns[column_index], buffers.storage
            arrays, range_index = (
                (tokens[index], numbers[plan.number_indices[index]]),
                plan.range_indices[index],
            )
            if is_vectorized:
                # The hardware prefetcher cannot track so many short streams, so prefetch the next tile.
                has_numbers = column.kind == _NUMBER or storage < STRINGS
                parsing.prefetch_next_rows(buffers, first, last)
                _prefetch_slice(arrays[0], last, TILE_ROWS)
                _prefetch_slice(arrays[1], last, TILE_ROWS * has_numbers)
                if range_index >= 0:
                    _prefetch_slice(feature_ranges[range_index], 2 * last, 2 * TILE_ROWS)
                _prefetch_slice(hashes, next_start + index * stride, stride)
                _prefetch_slice(values, next_start + index * stride, stride)
            is_ordinary = _is_ordinary(tile, buffers, column, learning)
            if column.kind != staged_kind or staged_count == MAX_STAGED_COLUMNS or range_index >= 0:
                _append_staged(output, tile, staged, staged_count, staged_kind)
                staged_count, staged_kind = 0, column.kind
            _record_range_bounds(tile, feature_ranges, range_index, 0)
            is_staged = is_ordinary and _stage_column(
                output, tile, buffers, column, column_index, staged[staged_count], mode, arrays
            )
            staged_count += is_staged
            if not is_staged or range_index >= 0 or index == len(plan.column_indices) - 1:
                _append_staged(output, tile, staged, staged_count, staged_kind)
                staged_count = 0
            if not is_staged:
                _encode_cells(output, tile, buffers, column, column_index, 0, mode, arrays)
            _record_range_bounds(tile, feature_ranges, range_index, 1)
        for cross in range(len(plan.crosses)):
            _emit_cross(output, tile, plan, columns, feature_ranges, cross)
