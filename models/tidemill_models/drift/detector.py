"""The state machine that tests each column's recent windows against its reference when a window closes.

A column is `shifted` while the two differ, in `warning` while the difference is also novel, and `alarmed`
once it is large and appears in every recent window. A run of shifted windows is a drift episode. An
episode with an abrupt change is a step, which is novel every time unless it recurs on a period.
"""

import math
from typing import Any, NamedTuple

from tidemill_models.drift import episodes, periodicity
from tidemill_models.drift.counting import BIN_COUNT
from tidemill_models.drift.episodes import MIN_STEP_FRACTION, has_recurring_episodes
from tidemill_models.drift.histograms import (
    BASELINE_FACTOR,
    MIN_REFERENCE_WINDOWS,
    HistogramArrays,
    get_open_slot,
)
from tidemill_models.drift.options import DriftOptions
from tidemill_models.drift.statistics import compare_column, compare_residuals
from tidemill_models.jit import inline_kernel, noinline_kernel, short_kernel
from tidemill_models.types import F64

_MAX_BACKOFF_EXPONENT = 4
_MIN_WINDOW_SHIFT_FRACTION = 0.4
_EXIT_SIGNIFICANCE = 1e-3
_NONSTATIONARY_SCORE_RATIO = 3.0
_RESIDUAL_ALARM_WINDOWS = 2
_SINGLE_WINDOW_LIMIT = 1.15
_STEP_THRESHOLD_FACTOR, _STEP_BASELINE_FACTOR = 1.5, 12.0
_GROSS_STEP_FACTOR, _GROSS_LABEL_STEP_FACTOR = 20.0, 10.0


class WindowEnd(NamedTuple):
    position: int  # events scored so far or, for a signal that needs labels, labels released
    time: float  # event time in seconds, or NaN
    duration: float
    row: int


class _Shift(NamedTuple):
    """A shifted column. The first two `fractions` of its histograms are `after` and `before`."""

    column: int
    smoothing: float
    threshold: float
    adaptive_threshold: float  # higher than `threshold` for a column with a high baseline PSI
    is_significant: bool
    has_residual_shift: bool  # Residuals depend on the column until the model adapts to a new concept.


@inline_kernel
def _start_episode(status: Any, end: WindowEnd) -> None:
    elapsed = end.time - status.episode_time
    status.is_daily = status.episodes > 0 and periodicity.is_same_time_of_day(elapsed, end.duration)
    status.episode_time = 0.0 if math.isnan(end.time) else end.time


@inline_kernel
def _start_warning(status: Any, end: WindowEnd, window: int, changed_windows: float) -> None:
    """Record the onset. A change that affects only the newest window is dated to its middle."""
    status.onset, status.reference_was_reset = end.position, 0
    age = changed_windows if changed_windows > _SINGLE_WINDOW_LIMIT else 0.5
    status.onset_row, time = max(end.row - round(age * window), 0), end.time - age * end.duration
    status.onset_time = time if math.isfinite(time) else 0.0


@noinline_kernel
def _record_step(histograms: HistogramArrays, window: int, column: int, end: WindowEnd) -> None:
    status, steps = histograms.statuses[column], histograms.steps[column]
    if periodicity.is_newest_step(steps, end.row, window):
        return
    if status.shifted > 1 and not status.warning:  # The step interrupts a familiar episode.
        episodes.archive_range(status, histograms.seen_ranges[column])
    status.is_periodic = periodicity.continues_period(steps, end.row, end.time, window, end.duration)
    periodicity.add_step(steps, end.row, end.time)


@short_kernel
def raise_alarm(
    histograms: HistogramArrays, options: DriftOptions, column: int, score: float, end: WindowEnd
) -> None:
    """Start an alarm for a step within a window, or only an episode if the step is periodic.

    That state is held until every recent window follows the step, and can therefore confirm or end it.
    """
    status = histograms.statuses[column]
    if not status.shifted:
        _start_episode(status, end)
    _record_step(histograms, options.window, column, end)
    if score >= _STEP_THRESHOLD_FACTOR * options.threshold:
        status.step_score = max(status.step_score, score)
    status.score, status.shifted, status.held_windows = score, max(status.shifted, 1), options.persistence
    if not status.is_periodic:
        _start_warning(status, end, options.window, 1.0)
        status.warning = status.alarmed = 1


@inline_kernel
def compare_tables(histograms: HistogramArrays, new: F64, old: F64) -> tuple[float, float, float]:
    """Like `compare_column`, into the last two `fractions` of `histograms`."""
    return compare_column(new, old, histograms.fractions[2], histograms.fractions[3], histograms.sums)


@inline_kernel
def _find_step(histograms: HistogramArrays, options: DriftOptions, shift: _Shift, end: WindowEnd) -> float:
    """Record a step if the column left its reference between the oldest and the newest recent window.

    Return the estimated number of recent windows that follow the change.
    """
    status, tables, slot = (
        histograms.statuses[shift.column],
        histograms.tables[shift.column],
        get_open_slot(histograms),
    )
    newest = tables[(slot - 1) % options.persistence]
    jump, distance = (
        compare_tables(histograms, newest, tables[slot])[0],
        compare_tables(histograms, newest, tables[-1])[0],
    )
    minimum = max(_STEP_THRESHOLD_FACTOR * shift.threshold, _STEP_BASELINE_FACTOR * status.baseline_psi)
    # The steepest part of a fast cycle resembles a small step.
    is_step = jump >= MIN_STEP_FRACTION * distance and not status.is_cyclic
    is_gross = (
        jump >= (_GROSS_LABEL_STEP_FACTOR if histograms.has_labels else _GROSS_STEP_FACTOR) * shift.threshold
    )
    if minimum <= jump <= 2 * distance and (is_step or is_gross):
        _record_step(histograms, options.window, shift.column, end)
        # In a cyclic column, `distance` also includes the cycle's own shift.
        status.step_score = max(status.step_score, jump, distance * is_gross)
    status.peak_score = max(status.peak_score, status.score)
    # A score is quadratic in the fraction of rows that changed.
    return min(math.sqrt(status.score / max(distance, 1e-9)), 1.0) * options.persistence


@noinline_kernel
def _project_shift(fractions: F64, first: int, pseudocount: float) -> float:
    """Project the difference between `fractions[first]` and the next on the log-ratios of the first two."""
    total = 0.0
    for row in range(BIN_COUNT):
        for group in range(fractions.shape[2]):
            ratio = (fractions[0, row, group] + pseudocount) / (fractions[1, row, group] + pseudocount)
            total += math.log(ratio) * (fractions[first, row, group] - fractions[first + 1, row, group])
    return total


@inline_kernel
def _is_persistent(histograms: HistogramArrays, shift: _Shift) -> bool:
    """Return whether each recent window has `_MIN_WINDOW_SHIFT_FRACTION` of the pooled windows' shift."""
    tables, fractions = histograms.tables[shift.column], histograms.fractions
    minimum = _MIN_WINDOW_SHIFT_FRACTION * _project_shift(fractions, 0, shift.smoothing)
    for slot in range(len(tables) - 1):
        has_rows = compare_tables(histograms, tables[slot], tables[-1])[2] > 0
        if not (has_rows and _project_shift(fractions, 2, shift.smoothing) >= minimum):
            return False
    return True


@inline_kernel
def _update_reference(
    histograms: HistogramArrays, options: DriftOptions, shift: _Shift, is_recurring: bool
) -> None:
    """Make a lasting shift the reference. The delay doubles per episode, so a ramp opens few incidents."""
    status = histograms.statuses[shift.column]
    resets_without_alarm = is_recurring or shift.adaptive_threshold > shift.threshold
    elapsed = status.alarmed if status.alarmed else status.shifted * resets_without_alarm
    exponent = min(episodes.get_episode_count(status), _MAX_BACKOFF_EXPONENT)
    if elapsed > options.reference_reset_windows << exponent and not status.held_windows:
        # An episode in which the column was non-stationary counts as two.
        is_nonstationary = status.max_score > _NONSTATIONARY_SCORE_RATIO * status.min_score
        status.episodes += is_nonstationary or status.last_window_psi > shift.threshold
        episodes.end_episode(histograms, options, shift.column, True)


@noinline_kernel
def _update_alarm(histograms: HistogramArrays, options: DriftOptions, shift: _Shift, end: WindowEnd) -> None:
    status, ranges = histograms.statuses[shift.column], histograms.seen_ranges[shift.column]
    after, before, score = histograms.fractions[0], histograms.fractions[1], status.score
    if not status.shifted:
        _start_episode(status, end)
    changed_windows, is_held = _find_step(histograms, options, shift, end), status.held_windows > 0
    status.held_windows -= is_held
    is_recurring, novelty = has_recurring_episodes(status) or status.is_daily + status.is_periodic > 0, score
    if is_recurring:
        novelty = min(score, episodes.compute_novelty(status, ranges, after, before, shift.smoothing))
    if shift.smoothing > 0:
        episodes.extend_range(ranges, after, before)

    status.shifted += 1
    status.residual_shifted = (status.residual_shifted + 1) * (shift.has_residual_shift and not is_recurring)
    is_novel = novelty >= shift.adaptive_threshold / (4 if status.warning else 2)
    is_warning = status.residual_shifted > 0 or is_novel or (is_held and status.alarmed > 0)
    if status.warning and not is_warning and status.step_score > 0:
        episodes.archive_range(status, ranges)  # A step can end within an episode, if the column is cyclic.
    status.warning = (status.warning + 1) * is_warning
    if status.warning == 1:
        _start_warning(status, end, options.window, changed_windows)
    is_alarmed = status.alarmed > 0 or status.residual_shifted >= _RESIDUAL_ALARM_WINDOWS
    if not is_alarmed and shift.is_significant and novelty >= shift.adaptive_threshold:
        is_alarmed = _is_persistent(histograms, shift)
    status.alarmed = (1 if is_held else status.alarmed + 1) * (is_alarmed and is_warning)
    status.min_score = score if status.alarmed <= 1 else min(score, status.min_score)
    status.max_score = score if status.alarmed <= 1 else max(score, status.max_score)
    _update_reference(histograms, options, shift, is_recurring)


@noinline_kernel
def _compute_impurity(fractions: F64) -> float:
    """Return the Gini impurity of the labels, which are the groups, or the bins if there is one group."""
    impurity = 1.0
    for group in range(fractions.shape[1]):
        total = squares = 0.0
        for row in range(BIN_COUNT):
            total, squares = total + fractions[row, group], squares + fractions[row, group] ** 2
        impurity -= squares if fractions.shape[1] == 1 else total * total
    return impurity


@inline_kernel
def test_column(histograms: HistogramArrays, options: DriftOptions, column: int, end: WindowEnd) -> None:
    """Compare the `recent` table of `column` with its reference, and update its status."""
    status, recent, reference = (
        histograms.statuses[column],
        histograms.recent[column],
        histograms.tables[column, -1],
    )
    after, before, residual_p_value = histograms.fractions[0], histograms.fractions[1], 1.0
    status.score, status.p_value, smoothing = compare_column(
        recent, reference, after, before, histograms.sums
    )
    status.residual_score = 0.0
    if after.shape[1] > 1 and not has_recurring_episodes(status):
        status.residual_score, residual_p_value = compare_residuals(recent, reference, histograms.sums)
    if status.reference_windows < MIN_REFERENCE_WINDOWS and not status.episodes:
        return
    threshold, significance = options.threshold, options.significance / len(histograms.statuses)  # Bonferroni
    has_evidence = min(status.p_value, residual_p_value) < max(significance, _EXIT_SIGNIFICANCE)
    if histograms.has_labels and (has_evidence or status.held_windows):  # Otherwise no threshold applies.
        threshold *= max(_compute_impurity(before), _compute_impurity(after))
    # A short reference adds sampling error of its own.
    small_sample_factor = 1 + MIN_REFERENCE_WINDOWS / max(status.reference_windows, 1)
    adaptive = max(threshold, BASELINE_FACTOR * small_sample_factor * status.baseline_psi)

    # Hysteresis: each state's exit threshold is below its entry threshold, so that it does not flap.
    has_residual_shift = residual_p_value < significance and status.residual_score >= adaptive
    if status.residual_shifted:
        has_residual_shift = residual_p_value < _EXIT_SIGNIFICANCE
    is_significant = status.p_value < significance
    enters = is_significant and status.score >= threshold / 2
    remains = status.shifted > 0 and status.p_value < _EXIT_SIGNIFICANCE and status.score >= threshold / 4
    if has_residual_shift or enters or remains or status.held_windows:
        shift = _Shift(column, smoothing, threshold, adaptive, is_significant, has_residual_shift)
        _update_alarm(histograms, options, shift, end)
    elif status.shifted:
        episodes.end_episode(histograms, options, column, False)
