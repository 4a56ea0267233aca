"""Whether the abrupt changes (steps) of a column recur on a daily or weekly period.

A column's `steps` are `[newest first, row or time]`. Unused entries have a row of 0.
"""

import math

from tidemill_models.jit import inline_kernel
from tidemill_models.types import F64

STEP_HISTORY_SIZE = 32
_HOUR, _DAY = 3600.0, 86400.0
_PERIODS = (_DAY, 7 * _DAY)
_TOLERANCE_WINDOWS, _SAME_STEP_WINDOWS = 1.5, 2.5
_ROW_PERIOD_TOLERANCE = 0.05
_ROW, _TIME = range(2)


@inline_kernel
def _get_time_tolerance(seconds: float) -> float:
    """Return at least an hour, also if `seconds` is NaN."""
    return seconds if seconds > _HOUR else _HOUR


@inline_kernel
def is_same_time_of_day(elapsed: float, window_seconds: float) -> bool:
    """Return whether `elapsed` seconds are a whole number of days, at the resolution of the windows."""
    phase_error = abs((elapsed + _DAY / 2) % _DAY - _DAY / 2)
    return elapsed > _DAY / 2 and phase_error <= _get_time_tolerance(2 * window_seconds) < _DAY / 4


@inline_kernel
def is_newest_step(steps: F64, row: int, window_rows: int) -> bool:
    """Return whether a step at `row` is the newest of `steps`, detected again."""
    return bool(steps[0, _ROW] > 0 and abs(row - steps[0, _ROW]) <= _SAME_STEP_WINDOWS * window_rows)


@inline_kernel
def _has_step_at(steps: F64, time: float, tolerance: float) -> bool:
    has_step = False
    for index in range(len(steps)):
        has_step |= steps[index, _ROW] > 0 and abs(time - steps[index, _TIME]) <= tolerance
    return has_step


@inline_kernel
def continues_period(steps: F64, row: int, time: float, window_rows: int, window_seconds: float) -> bool:
    """Return whether a step at `row` and `time` follows the earlier `steps` by a period."""
    if math.isfinite(time):
        # Two matches are required, because one is a frequent coincidence among irregular steps.
        tolerance = _get_time_tolerance(_TOLERANCE_WINDOWS * window_seconds)
        for period in _PERIODS:
            has_match = tolerance < period / 4 and _has_step_at(steps, time - period, tolerance)
            if has_match and _has_step_at(steps, time - 2 * period, tolerance):
                return True
        return False
    # Without event times the period is estimated from the newest lag, which requires one more match.
    lag = row - steps[0, _ROW]
    errors = abs(steps[0, _ROW] - steps[1, _ROW] - lag), abs(steps[1, _ROW] - steps[2, _ROW] - lag)
    tolerance = max(_TOLERANCE_WINDOWS * window_rows, _ROW_PERIOD_TOLERANCE * lag)
    return bool(steps[2, _ROW] > 0 and max(errors[0], errors[1]) <= tolerance)


@inline_kernel
def add_step(steps: F64, row: int, time: float) -> None:
    for index in range(len(steps) - 1, 0, -1):
        steps[index, _ROW], steps[index, _TIME] = steps[index - 1, _ROW], steps[index - 1, _TIME]
    steps[0, _ROW], steps[0, _TIME] = row, time if math.isfinite(time) else 0.0
