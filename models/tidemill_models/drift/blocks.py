"""Histograms of short blocks of rows, and the test that finds an abrupt change before a window closes.

The test has one degree of freedom, so it needs fewer rows than a comparison of whole histograms. It is
applied to the missing fraction, to the mean bin index of a numeric column, and to the fraction in each bin.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.drift.counting import BIN_COUNT, FIRST_VALUE, MISSING, NUMERIC, PRESENT, RARE, UNBINNED
from tidemill_models.drift.histograms import BASELINE_FACTOR, MIN_REFERENCE_WINDOWS, HistogramArrays
from tidemill_models.drift.options import DriftOptions
from tidemill_models.drift.statistics import compare_histograms
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import F64, I32, I64, Bools, State

BLOCKS_PER_WINDOW = 8
_MISSING_SPAN, _VALUE_SPAN = 3, 13
"""The blocks that are tested. A shift of values must outlast a window, so that a spike is ignored."""
_END_BLOCKS, _MIN_END_FRACTION = 3, 0.4
_GAP_BLOCKS, _HISTORY_BLOCKS, _MIN_HISTORY_BLOCKS = 3, 24, 12
_RETAINED_BLOCKS = _VALUE_SPAN + _GAP_BLOCKS + _HISTORY_BLOCKS
_RING_SIZE = _RETAINED_BLOCKS + BLOCKS_PER_WINDOW
_MIN_MISSING_CHANGE = 0.2
_DISPERSION_TOLERANCE = 0.6  # twice the standard error of a dispersion that is estimated from the history
_COINCIDENCE_FACTOR = 1000.0
_FIRST_RARE, _RARE_END = RARE.start, RARE.stop
_RANK = -1  # Identifies the mean bin index. Any other statistic is identified by its bin.
_NEXT_BLOCK, _COLUMN_COUNT = range(2)
"""The counters: the first untested block, and the columns at the window's start, whatever the batches."""
_ARRAY_NAMES = ("counts", "value_sums", "totals", "times")
MAX_SEGMENT_WINDOWS = _RETAINED_BLOCKS // BLOCKS_PER_WINDOW - 1
"""The age up to which the start of a change, and one window before it, are retained."""


class Segment(NamedTuple):
    """The consecutive blocks of one column that differ most from its reference."""

    first_block: int
    is_truncated: bool  # whether the change may have started before the oldest retained block
    counts: F64  # `[bin, channel]`, like a window's table, with counts only
    means: tuple[float, float] | None  # of a numeric column, before and within the segment


class BlockArrays(NamedTuple):
    """A `BlockHistograms`, for kernels."""

    counts: I32
    value_sums: F64
    totals: I64
    times: F64
    counters: I64
    work: F64
    """Scratch space for three histograms."""
    sums: I32
    """Scratch space for one."""


class BlockHistograms:
    """A ring buffer of `counts[column, slot, bin]`. Block b starts at row `ceil(b * window / 8)`."""

    def __init__(self, window: int, column_count: int = 1) -> None:
        self._window = window
        self.counts = np.zeros((column_count, _RING_SIZE, BIN_COUNT), np.int32)
        self.value_sums = np.zeros((column_count, _RING_SIZE))
        self.totals = np.zeros(_RING_SIZE, np.int64)
        self.times = np.full(_RING_SIZE, np.nan)  # the event time of each block's first sampled row
        self._counters = np.array([0, column_count], np.int64)
        self._scratch = np.empty((3, BIN_COUNT)), np.empty(BIN_COUNT, np.int32)

    @property
    def next_block(self) -> int:
        return int(self._counters[_NEXT_BLOCK])

    def skip_to_window(self, window_index: int) -> None:
        self._counters[_NEXT_BLOCK] = max(self.next_block, window_index * BLOCKS_PER_WINDOW)

    def get_arrays(self) -> BlockArrays:
        return BlockArrays(
            self.counts, self.value_sums, self.totals, self.times, self._counters, *self._scratch
        )

    def add_columns(self, count: int) -> None:
        self.counts = np.pad(self.counts, ((0, count), (0, 0), (0, 0)))
        self.value_sums = np.pad(self.value_sums, ((0, count), (0, 0)))

    def select_columns(self, columns: I64) -> None:
        self.counts, self.value_sums = self.counts[columns], self.value_sums[columns]

    def clear_bins(self, column: int) -> None:
        """Move the counts of `column` to its bin for unbinned values, before its bins are refitted."""
        counts = self.counts[column]
        counts[:, UNBINNED] = counts[:, UNBINNED:].sum(axis=1)
        counts[:, PRESENT:] = self.value_sums[column] = 0

    def get_first_row(self, block: int) -> int:
        return -(-block * self._window // BLOCKS_PER_WINDOW)

    def get_time(self, block: int) -> float:
        return float(self.times[block % _RING_SIZE])

    def find_segment(self, column: int, reference: F64, *, is_numeric: bool) -> Segment:
        """Return the maximum-likelihood segment of the tested blocks in which `column` left `reference`."""
        blocks = np.arange(max(self.next_block - _RETAINED_BLOCKS, 0), self.next_block)
        slots = blocks % _RING_SIZE
        tables = np.zeros((len(slots), *reference.shape))
        tables[..., 0] = self.counts[column, slots]
        tables[:, MISSING, 0] = self.totals[slots] - tables[:, MISSING + 1 :, 0].sum(axis=1)
        start, end = max(len(slots) - 3 * BLOCKS_PER_WINDOW, 0), len(slots)
        newest = tables[-_MISSING_SPAN:, :, 0].sum(axis=0)
        missing_change = newest[MISSING] / max(newest.sum(), 1) - reference[MISSING, 0] / max(
            reference[:, 0].sum(), 1
        )
        if abs(missing_change) >= _MIN_MISSING_CHANGE:
            start = max(end - _MISSING_SPAN, 0)
        for _ in range(3):  # Alternate between estimating the new distribution and the segment.
            _, _, smoothing, after, before = compare_histograms(
                tables[start:end].sum(0)[None], reference[None]
            )
            pseudocount = max(smoothing[0], 1e-300)
            log_ratios = np.log((after[0, :, 0] + pseudocount) / (before[0, :, 0] + pseudocount))
            cumulative = np.append(0, np.cumsum(tables[..., 0] @ log_ratios))
            gains = cumulative - np.minimum.accumulate(cumulative)
            if gains.max() <= 0:
                break
            end = int(gains.argmax())
            start = int(cumulative[:end].argmin())
        sizes, sums = tables[:, FIRST_VALUE:, 0].sum(axis=1), self.value_sums[column, slots]
        parts, means = (slice(start), slice(start, end)), None
        if is_numeric and start >= BLOCKS_PER_WINDOW and all(sizes[part].any() for part in parts):
            old_mean, new_mean = (float(sums[part].sum() / sizes[part].sum()) for part in parts)
            means = old_mean, new_mean
        return Segment(int(blocks[start]), start == 0, tables[start:end].sum(axis=0), means)

    def get_state(self) -> State:
        state = {"next_block": self.next_block, "column_count": int(self._counters[_COLUMN_COUNT])}
        return state | {name: getattr(self, name).copy() for name in _ARRAY_NAMES}

    def set_state(self, state: State) -> None:
        self._counters[:] = state["next_block"], state["column_count"]
        for name in _ARRAY_NAMES:
            setattr(self, name, state[name].copy())


@inline_kernel
def start_window(blocks: BlockArrays, window_index: int) -> None:
    """Clear the slots of window `window_index`, and of any window that was skipped."""
    first_block, next_block = window_index * BLOCKS_PER_WINDOW, blocks.counters[_NEXT_BLOCK]
    oldest = max(next_block - next_block % BLOCKS_PER_WINDOW, first_block - _RETAINED_BLOCKS)
    for block in range(min(oldest, first_block), first_block + BLOCKS_PER_WINDOW):
        slot = block % _RING_SIZE
        blocks.totals[slot], blocks.times[slot] = 0, math.nan
        for column in range(len(blocks.counts)):
            blocks.value_sums[column, slot] = 0
            for index in range(BIN_COUNT):
                blocks.counts[column, slot, index] = 0
    blocks.counters[_NEXT_BLOCK], blocks.counters[_COLUMN_COUNT] = first_block, len(blocks.counts)


@inline_kernel
def assign_slots(
    rows: I64, all_times: F64, indices: I64, window: int, blocks: BlockArrays, slots: I64
) -> None:
    """Write the ring slot of each of `rows[indices]` to `slots`, and update the blocks' totals and times."""
    totals, times, slot, end_row = blocks.totals, blocks.times, 0, -1
    for position in range(len(indices)):
        if rows[indices[position]] >= end_row:
            block = rows[indices[position]] * BLOCKS_PER_WINDOW // window
            slot, end_row = block % _RING_SIZE, -(-(block + 1) * window // BLOCKS_PER_WINDOW)
        if totals[slot] == 0 and len(all_times):
            times[slot] = all_times[indices[position]]
        totals[slot] += 1
        slots[position] = slot


@noinline_kernel
def _compute_moments(counts: F64, statistic: int) -> tuple[float, float, float]:
    """Return the sample size, mean and variance of `statistic` in the histogram `counts`."""
    size = total = squares = 0.0
    first = MISSING if statistic == MISSING else FIRST_VALUE if statistic == _RANK else PRESENT
    for index in range(first, BIN_COUNT):
        value = float(index) if statistic == _RANK else 1.0 if index == statistic else 0.0
        size += counts[index]
        total += counts[index] * value
        squares += counts[index] * value * value
    return size, total / size, squares / size - (total / size) ** 2


@noinline_kernel
def _sum_blocks(counts: Any, totals: I64, last_block: int, block_count: int, sums: F64) -> None:
    """Write the histogram of the `block_count` blocks that end with `last_block` to `sums`."""
    for index in range(BIN_COUNT):
        sums[index] = 0
    total = 0.0
    for block in range(last_block - block_count + 1, last_block + 1):
        slot = block % _RING_SIZE
        total += totals[slot]
        for index in range(BIN_COUNT):
            sums[index] += counts[slot, index]
    for index in range(MISSING + 1, BIN_COUNT):
        total -= sums[index]
    sums[MISSING] = total


@noinline_kernel
def _compute_dispersion(
    counts: Any, totals: I64, last_block: int, statistic: int, work: F64, variance: float
) -> float:
    """Return the variance of `statistic` around the reference in the blocks to `last_block`, as a ratio.

    It is 1 for independent rows, higher for sessions or a gradual change, and infinite without enough blocks.
    """
    old_mean, chi_squared, block_count = _compute_moments(work[0], statistic)[1], 0.0, 0
    for block in range(last_block - _HISTORY_BLOCKS + 1, last_block + 1):
        _sum_blocks(counts, totals, block, 1, work[1])
        size, mean, _ = _compute_moments(work[1], statistic)
        if size > 0:
            chi_squared += size * (mean - old_mean) ** 2
            block_count += 1
    return chi_squared / block_count / (variance + 1e-12) if block_count >= _MIN_HISTORY_BLOCKS else math.inf


@noinline_kernel
def _test_statistic(counts: Any, totals: I64, block: int, statistic: int, work: F64, limits: Any) -> bool:
    """Return whether `statistic` changed abruptly from the reference, `work[0]`, in the blocks to `block`."""
    span = _MISSING_SPAN if statistic == MISSING else _VALUE_SPAN
    end_size = 1 if statistic == MISSING else _END_BLOCKS
    (threshold, significance, min_first_fraction), sums = limits, work[1]
    old_size, old_mean, old_variance = _compute_moments(work[0], statistic)
    _sum_blocks(counts, totals, block, span, sums)
    size, mean, variance = _compute_moments(sums, statistic)
    shift, variance = mean - old_mean, (variance + old_variance) / 2
    if not shift * shift > threshold * variance:
        return False
    variance = max(variance, shift * shift / 4)  # Both variances are 0 if a constant is replaced by another.
    _sum_blocks(counts, totals, block, end_size, sums)
    last_ratio = (_compute_moments(sums, statistic)[1] - old_mean) / shift
    if not last_ratio >= _MIN_END_FRACTION:
        return False
    # The first two parts of the span must show the shift too, or it started later and may be a spike.
    for part in range(1, 3):
        _sum_blocks(counts, totals, block - span + part * end_size, end_size, sums)
        ratio = (_compute_moments(sums, statistic)[1] - old_mean) / shift
        if not ratio >= min_first_fraction * max(last_ratio - 0.5, 1.0):
            return False
    history_end = block - span - _GAP_BLOCKS
    dispersion = _compute_dispersion(counts, totals, history_end, statistic, work, variance)
    if statistic > MISSING:  # One bin can be constant, such as a tail, while the column varies.
        rank_variance = _compute_moments(work[0], _RANK)[2]
        dispersion = max(
            dispersion, _compute_dispersion(counts, totals, history_end, _RANK, work, rank_variance)
        )
    dispersion -= _DISPERSION_TOLERANCE
    # The dispersion is squared, because overdispersed blocks are also correlated with each other.
    error_variance = variance * (1 / size + 1 / old_size) * (dispersion * dispersion if dispersion > 1 else 1)
    return bool(math.erfc(abs(shift) / math.sqrt(2 * error_variance + 1e-300)) < significance)


@inline_kernel
def _find_candidate_bin(sums: I32, size: int, fractions: F64, threshold: float) -> int:
    """Return the bin whose fraction in `sums` has changed most beyond `threshold`, or else `MISSING`."""
    best, max_excess, scale = MISSING, 0.0, 1 / size
    for index in range(FIRST_VALUE, BIN_COUNT):
        new, old = sums[index] * scale, fractions[index]
        excess = 2 * (new - old) ** 2 - threshold * (new * (1 - new) + old * (1 - old))
        # Which new ids count as rare depends on hash collisions.
        if excess > max_excess and not _FIRST_RARE <= index < _RARE_END:
            best, max_excess = index, excess
    return best


@inline_kernel
def _slide_sums(sums: I32, counts: Any, block: int) -> tuple[int, int, int]:
    """Move the span of `sums` to end with `block`.

    Return its present values, and the span's size and rank sum.
    """
    slot, oldest = block % _RING_SIZE, (block - _VALUE_SPAN) % _RING_SIZE
    present = size = rank_sum = 0
    for index in range(MISSING + 1, BIN_COUNT):
        sums[index] += counts[slot, index] - counts[oldest, index]
        present += counts[slot, index]
    for index in range(FIRST_VALUE, BIN_COUNT):
        size += sums[index]
        rank_sum += sums[index] * index
    return present, size, rank_sum


@inline_kernel
def _start_column(blocks: BlockArrays, counts: Any, reference: F64, first_block: int) -> None:
    """Load the `reference` into `work[0]`, and the sums of the span before `first_block`."""
    for index in range(BIN_COUNT):
        blocks.work[0, index], blocks.sums[index] = reference[index, 0], 0
    for block in range(first_block - _VALUE_SPAN, first_block):
        for index in range(BIN_COUNT):
            blocks.sums[index] += counts[block % _RING_SIZE, index]


@noinline_kernel
def _test_blocks(
    blocks: BlockArrays,
    histograms: HistogramArrays,
    modes: Any,
    block_range: Any,
    limits: Any,
    is_changed: Bools,
) -> int:
    """Return the first block of `block_range` that has a change, or the range's end. Set `is_changed`."""
    all_counts, totals, work, sums = blocks.counts, blocks.totals, blocks.work, blocks.sums
    windows, statuses, (first_block, end_block) = histograms.tables, histograms.statuses, block_range
    fractions, change_block = work[2], end_block
    for column in range(1, len(all_counts)):
        status, counts = statuses[column], all_counts[column]
        if status.alarmed or status.held_windows or status.reference_windows < MIN_REFERENCE_WINDOWS:
            continue
        _start_column(blocks, counts, windows[column, -1], first_block)
        old_missing = _compute_moments(work[0], MISSING)[1]
        old_size, old_rank, old_variance = _compute_moments(work[0], _RANK)
        # As for windows, overdispersion raises the threshold, unless the column has never been missing.
        threshold = max(limits[0], BASELINE_FACTOR * status.baseline_psi)
        value_limits = threshold, limits[1], limits[2]
        tests_missing = status.baseline_psi < limits[0] or old_missing == 0
        tests_values = old_size > work[0, UNBINNED] and not (status.is_cyclic or status.is_periodic)
        for index in range(BIN_COUNT):
            fractions[index] = work[0, index] / old_size
        for block in range(first_block, min(change_block + 1, end_block)):
            # Cheap conditions on running sums select the few statistics that get the full test.
            (present, size, rank_sum), has_changed = _slide_sums(sums, counts, block), False
            if (
                tests_missing
                and abs(1 - present / totals[block % _RING_SIZE] - old_missing) >= _MIN_MISSING_CHANGE / 2
            ):
                _sum_blocks(counts, totals, block, _MISSING_SPAN, work[1])
                if abs(_compute_moments(work[1], MISSING)[1] - old_missing) >= _MIN_MISSING_CHANGE:
                    has_changed = _test_statistic(counts, totals, block, MISSING, work, limits)
            if tests_values and size > 0:
                shift, best = (
                    rank_sum / size - old_rank,
                    _find_candidate_bin(sums, size, fractions, threshold),
                )
                if modes[column].mode == NUMERIC and 2 * shift * shift > threshold * old_variance:
                    has_changed |= _test_statistic(counts, totals, block, _RANK, work, value_limits)
                if best != MISSING:
                    has_changed |= _test_statistic(counts, totals, block, best, work, value_limits)
            if has_changed:
                for earlier in range(column if block < change_block else 0):
                    is_changed[earlier] = False
                change_block, is_changed[column] = block, True
                break
    return int(change_block)


@inline_kernel
def find_changes(
    blocks: BlockArrays,
    histograms: HistogramArrays,
    modes: Any,
    options: DriftOptions,
    row_count: int,
    is_changed: Bools,
) -> bool:
    """Test the blocks that end by `row_count`. Stop after one with a change, and mark its columns."""
    first_block, end_block = blocks.counters[_NEXT_BLOCK], row_count * BLOCKS_PER_WINDOW // options.window
    if end_block <= first_block:
        return False
    significance = options.significance / blocks.counters[_COLUMN_COUNT]
    limits = options.threshold, significance, _MIN_END_FRACTION
    block = _test_blocks(blocks, histograms, modes, (first_block, end_block), limits, is_changed)
    blocks.counters[_NEXT_BLOCK] = min(block + 1, end_block)
    if block < end_block:  # Given one change, weaker evidence suffices for the columns that changed with it.
        limits = options.threshold, significance * _COINCIDENCE_FACTOR, -math.inf
        _test_blocks(blocks, histograms, modes, (block, block + 1), limits, is_changed)
    return bool(block < end_block)
