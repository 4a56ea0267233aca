"""The ranges of the fractions that a column's drift episodes have shown, and the end of an episode.

`after` and `before` are the column's recent and reference fractions, `[bin, label group]`.
"""

import math
from typing import Any

from tidemill_models.drift.counting import BIN_COUNT, MISSING, UNSEEN, get_cells
from tidemill_models.drift.histograms import (
    CURRENT_EPISODE,
    HIGH,
    LOW,
    NEW_GENERATION,
    NEW_STEPS,
    OLD_GENERATION,
    OLD_STEPS,
    HistogramArrays,
)
from tidemill_models.drift.options import DriftOptions
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import F32, F64

MIN_STEP_FRACTION, MAX_STEP_ENDS = 0.6, 2
"""An episode is a step if one abrupt change has this fraction of its peak score, and it has few such ends."""
_MIN_RECURRING_EPISODES = 2
_RAMP_FACTOR = 3.0
_FIRST_UNSEEN, _UNSEEN_END = UNSEEN.start, UNSEEN.stop


@inline_kernel
def get_episode_count(status: Any) -> int:
    return int(status.episodes + status.old_episodes)


@inline_kernel
def has_recurring_episodes(status: Any) -> bool:
    return get_episode_count(status) >= _MIN_RECURRING_EPISODES


@noinline_kernel
def compute_novelty(status: Any, ranges: F32, after: F64, before: F64, smoothing: float) -> float:
    """Return the PSI of `after` from the nearest distribution within the past `ranges`."""
    novelty, pseudocount = 0.0, max(smoothing, 1e-300)
    for row in range(BIN_COUNT):
        for group in range(after.shape[1]):
            low = high = before[row, group]
            for age in range(NEW_GENERATION, (OLD_STEPS if status.is_periodic else OLD_GENERATION) + 1):
                low, high = min(low, ranges[age, LOW, row, group]), max(high, ranges[age, HIGH, row, group])
            if row == MISSING:
                high = max(high, status.max_missing * status.is_daily)
            value = after[row, group]
            nearest = min(max(value, low), high)
            if value != nearest:
                novelty += (value - nearest) * math.log((value + pseudocount) / (nearest + pseudocount))
    return novelty


@inline_kernel
def _extend_cell(ranges: F32, age: int, row: int, group: int, low: float, high: float) -> None:
    ranges[age, LOW, row, group] = min(ranges[age, LOW, row, group], low)
    ranges[age, HIGH, row, group] = max(ranges[age, HIGH, row, group], high)


@noinline_kernel
def extend_range(ranges: F32, after: F64, before: F64) -> None:
    """Extend the current episode's range to include `after` and `before`."""
    for row in range(BIN_COUNT):
        for group in range(after.shape[1]):
            new, old = after[row, group], before[row, group]
            _extend_cell(ranges, CURRENT_EPISODE, row, group, min(new, old), max(new, old))


@noinline_kernel
def archive_range(status: Any, ranges: F32) -> bool:
    """Move the current episode's range to the past ones. Return whether it was that of a step."""
    is_step = status.step_score > MIN_STEP_FRACTION * status.peak_score and status.step_ends <= MAX_STEP_ENDS
    lows, highs = ranges[CURRENT_EPISODE, LOW], ranges[CURRENT_EPISODE, HIGH]
    if highs.shape[1] == 1:
        if not is_step:
            # Keep the second largest missing fraction, so that one outage of a cyclic column stays novel.
            missing, largest = float(highs[MISSING, 0]), status.max_missing
            highs[MISSING, 0], status.max_missing = min(missing, largest), max(missing, largest)
        max_unseen = 0.0
        for row in range(_FIRST_UNSEEN, _UNSEEN_END):
            max_unseen = max(max_unseen, highs[row, 0])
        if max_unseen > 0.5:  # A value such as a date dominates, and its successor hashes to another bucket.
            for row in range(_FIRST_UNSEEN, _UNSEEN_END):
                highs[row, 0] = max_unseen
    age = NEW_STEPS if is_step else NEW_GENERATION
    for row in range(BIN_COUNT):
        for group in range(highs.shape[1]):
            _extend_cell(ranges, age, row, group, float(lows[row, group]), float(highs[row, group]))
            lows[row, group], highs[row, group] = 1, 0
    status.is_periodic = status.step_score = status.step_ends = status.peak_score = 0
    return bool(is_step)


@noinline_kernel
def end_episode(
    histograms: HistogramArrays, options: DriftOptions, column: int, resets_reference: bool
) -> None:
    """Archive the current range. If it `resets_reference`, the recent windows become the reference."""
    status = histograms.statuses[column]
    is_ramp = status.peak_score > _RAMP_FACTOR * max(status.step_score, options.threshold)
    is_step = archive_range(status, histograms.seen_ranges[column])
    status.episodes += 1
    status.reference_was_reset = resets_reference
    status.shifted = status.warning = status.alarmed = status.residual_shifted = status.held_windows = 0
    status.is_cyclic |= not is_step and (is_ramp or has_recurring_episodes(status))
    if resets_reference:
        recent, reference = histograms.recent[column], histograms.tables[column, -1]
        for cell in range(recent.size):
            get_cells(reference)[cell] = get_cells(recent)[cell]
        status.reference_windows = status.overlap_windows = options.persistence
