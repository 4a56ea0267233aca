"""The kernel that ends a window of `WindowedHistograms`, tests it, and starts the next."""

from typing import Any

from tidemill_models.drift.counting import BIN_COUNT, MISSING, get_cells
from tidemill_models.drift.detector import WindowEnd, compare_tables, test_column
from tidemill_models.drift.episodes import MAX_STEP_ENDS
from tidemill_models.drift.histograms import MIN_REFERENCE_WINDOWS, HistogramArrays, get_open_slot
from tidemill_models.drift.options import DriftOptions
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import F64

_MAX_REFERENCE_WINDOWS = 50
_BASELINE_WINDOWS = 16
_BASELINE_SIGNIFICANCE, _SUSPECT_SIGNIFICANCE = 1e-3, 1e-4
_MIN_BASELINE_RATIO = 0.1
_STEP_END_FRACTION, _MIN_STEP_END_PSI = 0.05, 0.05


@inline_kernel
def _sum_windows(tables: F64, slot: int, totals: F64, recent: F64) -> None:
    """Derive one column's missing counts in `slot` from `totals`, and sum its windows into `recent`."""
    for channel in range(len(totals)):
        remainder = totals[channel]
        for row in range(MISSING + 1, BIN_COUNT):
            remainder -= tables[slot, row, channel]
        tables[slot, MISSING, channel] = remainder
    sums = get_cells(recent)
    for cell in range(recent.size):
        sums[cell] = 0
    for window in range(len(tables) - 1):
        _add_cells(tables[window], recent)


@inline_kernel
def _add_cells(table: F64, totals: F64) -> None:
    cells, sums = get_cells(table), get_cells(totals)
    for cell in range(table.size):
        sums[cell] += cells[cell]


@inline_kernel
def _may_skip_test(statuses: Any, window_count: int, persistence: int) -> bool:
    """Whether to leave the ended window to the next test, as is done alternately on a stationary stream.

    An alarm needs a shift in each of at least three recent windows, so that test is early enough.
    """
    may_skip = window_count % 2 == 0 and window_count >= _MAX_REFERENCE_WINDOWS and persistence >= 3
    for column in range(len(statuses)):
        status = statuses[column]
        if status.shifted or status.episodes or status.old_episodes or status.p_value < _SUSPECT_SIGNIFICANCE:
            return False
    return may_skip


@inline_kernel
def _may_be_overdispersed(status: Any, threshold: float) -> bool:
    """Sessions, for example, make consecutive windows differ by more than independent rows would."""
    has_baseline = status.baseline_psi > threshold * _MIN_BASELINE_RATIO
    is_new = status.reference_windows < MIN_REFERENCE_WINDOWS
    return bool(is_new or has_baseline or status.p_value < _BASELINE_SIGNIFICANCE)


@inline_kernel
def _update_baseline(status: Any, psi: float, smoothing_windows: int) -> None:
    """Add the `psi` between the two newest windows."""
    # Use the minimum of two consecutive scores, because a single shift inflates only one.
    min_psi = psi if psi < status.last_window_psi else status.last_window_psi
    # The two ends of a step are not overdispersion. An episode with more ends is not a step.
    is_step_end = min_psi > _STEP_END_FRACTION * status.step_score > 0 and min_psi > _MIN_STEP_END_PSI
    status.step_ends += is_step_end
    if not (is_step_end and status.step_ends <= MAX_STEP_ENDS):
        status.baseline_psi += (min_psi - status.baseline_psi) / smoothing_windows
    status.last_window_psi = psi


@inline_kernel
def _evict_window(status: Any, window: F64, reference: F64) -> None:
    has_capacity = status.reference_windows < _MAX_REFERENCE_WINDOWS
    if status.overlap_windows + status.warning + status.is_periodic == 0 and has_capacity:
        status.reference_windows += 1
        _add_cells(window, reference)
    status.overlap_windows -= status.overlap_windows > 0
    cells = get_cells(window)
    for cell in range(window.size):
        cells[cell] = 0


@noinline_kernel
def close_window(histograms: HistogramArrays, options: DriftOptions, end: WindowEnd) -> bool:
    """Test every column of `histograms` and start the next window. Return whether any alarm changed."""
    statuses, persistence, newest_slot = histograms.statuses, options.persistence, get_open_slot(histograms)
    histograms.window_counts[0] = window_count = histograms.window_counts[0] + 1
    is_due, has_changed = not _may_skip_test(statuses, window_count, persistence), False
    smoothing_windows = max(min(window_count - persistence - 1, _BASELINE_WINDOWS), 1)
    for column in range(len(statuses)):
        status, tables, was_alarmed = (
            statuses[column],
            histograms.tables[column],
            statuses[column].alarmed > 0,
        )
        _sum_windows(tables, newest_slot, histograms.totals, histograms.recent[column])
        if is_due:
            test_column(histograms, options, column, end)
        has_changed |= was_alarmed != (status.alarmed > 0)
        if window_count >= persistence:
            psi = 0.0
            if _may_be_overdispersed(status, options.threshold):
                psi = compare_tables(
                    histograms, tables[newest_slot], tables[(newest_slot - 1) % persistence]
                )[0]
            _update_baseline(status, psi, smoothing_windows)
            _evict_window(status, tables[get_open_slot(histograms)], tables[-1])
    for channel in range(len(histograms.totals)):
        histograms.totals[channel] = 0
    return has_changed
