"""The kernel that counts a step's rows, window by window, and closes each window that they complete.

It returns a request whenever its caller has something to do, and the next call resumes after that request.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.drift import blocks, labels
from tidemill_models.drift.binning import is_ready_to_fit
from tidemill_models.drift.blocks import BlockArrays
from tidemill_models.drift.counting import (
    BinArrays,
    BlockCounts,
    CountingScratch,
    SampledRows,
    add_row,
    count_values,
    create_scratch,
)
from tidemill_models.drift.detector import WindowEnd
from tidemill_models.drift.histograms import HistogramArrays, get_open_slot
from tidemill_models.drift.labels import SAMPLING_SEED, LabelArrays
from tidemill_models.drift.options import DriftOptions
from tidemill_models.drift.windows import close_window
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, ColumnValues
from tidemill_models.jit import in_place_kernel, inline_kernel, noinline_kernel
from tidemill_models.randomness import draw_uniform
from tidemill_models.types import F64, I64, Bools

NO_REQUEST, REGISTER_COLUMNS, RAISE_ALARMS, FIT_BINS, FINISH_WINDOW = range(5)
UNKNOWN_COLUMN = -1
"""The histogram index of a column that may have to be registered."""

_PREDICTION_WARMUP_WINDOWS = 3  # Earlier predictions reflect the untrained model rather than the data.
_GENERATION_WINDOWS = 500
_GENERATION_SECONDS = 8 * 86400.0
_OVERFLOW_CHECK_SECONDS = 5 * 3600  # Not a divisor of a day, so that checks do not alias with a daily cycle.
_NO_WINDOW = np.iinfo(np.int64).max

PROGRESS = np.dtype(
    [
        ("window_index", np.int64),  # the open window's first row divided by the window size
        ("window_count", np.int64),
        ("scored_count", np.int64),
        ("released_count", np.int64),
        ("time", np.float64),  # each time is NaN if it is unknown
        ("window_start_time", np.float64),
        ("overflow_check_time", np.float64),
        ("generation_window", np.int64),
        ("generation_time", np.float64),
        ("window_start_count", np.int64),  # `scored_count` at the start of the open window
    ]
)
"""The position in the stream."""

CURSOR = np.dtype(
    [
        ("request", np.int64),
        ("event_start", np.int64),  # the range of the step's events that are counted next
        ("event_stop", np.int64),
        ("label_start", np.int64),
        ("is_label_ready", np.bool_),  # for its bins to be fitted
        ("is_prediction_ready", np.bool_),
        # The results of the last closed window.
        ("has_alarm_change", np.bool_),  # in a histogram other than that of the predictions
        ("has_prediction_change", np.bool_),
        ("is_generation_over", np.bool_),
        ("is_overflow_check_due", np.bool_),
        ("overflow_seconds", np.float64),  # since the previous check
    ],
    align=True,
)
"""The position in a step."""


class MonitorArrays(NamedTuple):
    values: HistogramArrays
    concept: HistogramArrays
    bins: BinArrays
    blocks: BlockArrays
    prediction: HistogramArrays
    prediction_bins: BinArrays
    label: LabelArrays
    progress: Any
    options: DriftOptions


class Events(NamedTuple):
    """Scored events. The column indices of `cells` are those of the histograms."""

    cells: ColumnValues
    rows: I64
    margins: F64
    times: F64
    """Empty if there are none."""
    is_log_odds: bool


class Labels(NamedTuple):
    """Like `Events`. `rows` are those at which the labels were released."""

    cells: ColumnValues
    rows: I64
    labels: F64
    residuals: F64


class Scratch(NamedTuple):
    sample: SampledRows
    block_slots: I64
    predictions: ColumnValues
    counting: CountingScratch

    @staticmethod
    def create(row_count: int, channel_count: int) -> "Scratch":
        """Return space for a step of up to `row_count` events and as many labels."""
        (indices, groups, slots), column = np.empty((3, row_count + 1), np.int64), np.zeros(1, np.int64)
        shape = 1, row_count
        predictions = ColumnValues(column, np.full(shape, NUMBER_TOKEN, np.uint32), np.empty(shape), column)
        sample = SampledRows(indices, groups, np.empty(row_count))
        return Scratch(sample, slots, predictions, create_scratch(row_count, channel_count))


@inline_kernel
def _get_window(rows: I64, index: int, window_rows: int) -> int:
    return int(rows[index] // window_rows) if index < len(rows) else _NO_WINDOW


@noinline_kernel
def _find_row(rows: I64, start: int, row: int) -> int:
    """Return the first index from `start` at which the ascending `rows` reach `row`."""
    stop = len(rows)
    while start < stop:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if rows[middle] < row else (start, middle)
    return start


@inline_kernel
def _slice_sample(sample: SampledRows, count: int) -> SampledRows:
    return SampledRows(sample.indices[:count], sample.groups[:count], sample.outputs[:count])


@inline_kernel
def _sample_events(events: Events, start: int, stop: int, rate: float, out: SampledRows, totals: F64) -> int:
    """Sample at `rate` into `out`, with the predictions as outputs, and add them to `totals`.

    Return the count.
    """
    (indices, groups, predictions), count = out, np.uint64(0)
    for index in range(np.uint64(start), np.uint64(stop)):
        indices[count] = index
        count += np.uint64(draw_uniform(SAMPLING_SEED, events.rows[index]) < rate)
    for index in range(count):
        margin = events.margins[indices[index]]
        prediction = 1 / (1 + math.exp(-margin)) if events.is_log_odds else margin
        groups[index], predictions[index] = 0, prediction if abs(prediction) < 1e100 else 0.0
        add_row(totals, 0, predictions[index])
    return int(np.int64(count))


@noinline_kernel
def _count_events(monitor: MonitorArrays, events: Events, start: int, stop: int, scratch: Scratch) -> None:
    values, prediction, options, progress = (
        monitor.values,
        monitor.prediction,
        monitor.options,
        monitor.progress[0],
    )
    count = _sample_events(events, start, stop, options.sample_rate, scratch.sample, values.totals)
    sample, slots = _slice_sample(scratch.sample, count), scratch.block_slots[:count]
    blocks.assign_slots(events.rows, events.times, sample.indices, options.window, monitor.blocks, slots)
    counts = BlockCounts(monitor.blocks.counts, monitor.blocks.value_sums, slots)
    count_values(
        values.tables, get_open_slot(values), monitor.bins, events.cells, sample, counts, scratch.counting
    )
    if progress.window_count >= _PREDICTION_WARMUP_WINDOWS:
        for index in range(count):
            sample.indices[index], scratch.predictions.numbers[0, index] = index, sample.outputs[index]
        counts = BlockCounts(counts.counts, counts.value_sums, slots[:0])
        slot, bins = get_open_slot(prediction), monitor.prediction_bins
        count_values(prediction.tables, slot, bins, scratch.predictions, sample, counts, scratch.counting)
    progress.scored_count += stop - start
    if len(events.times):
        progress.time = events.times[stop - 1] if math.isfinite(events.times[stop - 1]) else math.nan


@noinline_kernel
def _count_labels(monitor: MonitorArrays, batch: Labels, start: int, stop: int, scratch: Scratch) -> None:
    concept, progress = monitor.concept, monitor.progress[0]
    values, residuals = batch.labels[start:stop], batch.residuals[start:stop]
    count = labels.sample_labels(
        monitor.label, progress.released_count, values, residuals, scratch.sample, concept.totals
    )
    sample = _slice_sample(scratch.sample, count)
    for index in range(count):
        sample.indices[index] += start
    counts = BlockCounts(monitor.blocks.counts, monitor.blocks.value_sums, scratch.block_slots[:0])
    count_values(
        concept.tables, get_open_slot(concept), monitor.bins, batch.cells, sample, counts, scratch.counting
    )
    progress.released_count += stop - start


@inline_kernel
def _has_unknown_value(cells: ColumnValues, start: int, stop: int) -> bool:
    for source, column in enumerate(cells.column_indices):
        for row in range(start, stop if column == UNKNOWN_COLUMN else start):
            if cells.tokens[source, row] != MISSING_TOKEN:
                return True
    return False


@inline_kernel
def _select_ready_columns(states: Any, is_selected: Bools) -> bool:
    has_any = False
    for column in range(len(states)):
        is_selected[column] = is_ready_to_fit(states[column])
        has_any |= is_selected[column]
    return has_any


@inline_kernel
def _schedule_overflow_check(progress: Any, cursor: Any) -> None:
    elapsed = progress.time - progress.overflow_check_time
    if math.isnan(elapsed) or abs(elapsed) >= _OVERFLOW_CHECK_SECONDS:
        progress.overflow_check_time, cursor.is_overflow_check_due = progress.time, not math.isnan(elapsed)
        # Clipped, so that one outlier timestamp does not count as a long interval.
        cursor.overflow_seconds = min(max(elapsed, 0.0), _GENERATION_SECONDS)


@inline_kernel
def _schedule_rotation(progress: Any, cursor: Any) -> None:
    """A generation ends after `_GENERATION_SECONDS` or, without times, when the stream has doubled."""
    if math.isnan(progress.generation_time):
        progress.generation_time = progress.time
    age = abs(progress.time - progress.generation_time)
    has_doubled = progress.window_count >= 2 * progress.generation_window
    has_expired = has_doubled if math.isnan(age) else age >= _GENERATION_SECONDS
    if has_expired and progress.window_count >= progress.generation_window + _GENERATION_WINDOWS:
        progress.generation_window, progress.generation_time = progress.window_count, progress.time
        cursor.is_generation_over = True


@noinline_kernel
def _close_windows(monitor: MonitorArrays, cursor: Any) -> bool:
    """Close the open window of each histogram that has enough rows. Return whether `cursor` has a result."""
    progress, options = monitor.progress[0], monitor.options
    row, duration = (progress.window_index + 1) * options.window, progress.time - progress.window_start_time
    progress.window_start_time, progress.window_start_count = progress.time, progress.scored_count
    cursor.has_alarm_change = cursor.has_prediction_change = False
    cursor.is_generation_over = cursor.is_overflow_check_due = False
    if labels.end_label_window(monitor.label, options):
        end = WindowEnd(progress.released_count, progress.time, duration, row)
        cursor.has_alarm_change |= close_window(monitor.label.histograms, options, end)
        cursor.has_alarm_change |= close_window(monitor.concept, options, end)
    if monitor.values.totals[0]:
        end = WindowEnd(progress.scored_count, progress.time, duration, row)
        for channel in range(len(monitor.values.totals)):
            monitor.prediction.totals[channel] = monitor.values.totals[channel]
        cursor.has_alarm_change |= close_window(monitor.values, options, end)
        if progress.window_count >= _PREDICTION_WARMUP_WINDOWS:
            cursor.has_prediction_change = close_window(monitor.prediction, options, end)
        progress.window_count += 1
        _schedule_overflow_check(progress, cursor)
        _schedule_rotation(progress, cursor)
    has_change = cursor.has_alarm_change or cursor.has_prediction_change
    return bool(has_change or cursor.is_generation_over or cursor.is_overflow_check_due)


@in_place_kernel
def observe_rows(
    monitor: MonitorArrays,
    events: Events,
    batch: Labels,
    cursors: Any,
    finishes_each_window: bool,
    is_selected: Bools,
    scratch: Scratch,
) -> int:
    """Continue after the request of the `CURSOR` record. Return the next request, or `NO_REQUEST` at the end.

    `is_selected` marks the columns to fit, or those with an abrupt change in the last tested block.
    `FINISH_WINDOW` follows a window that has a result, and any other if it `finishes_each_window`.
    """
    progress, options, cursor = monitor.progress[0], monitor.options, cursors[0]
    served = cursor.request
    while True:
        window = min(
            _get_window(events.rows, cursor.event_start, options.window),
            _get_window(batch.rows, cursor.label_start, options.window),
        )
        end_row = (progress.window_index + 1) * options.window
        if window == progress.window_index:
            start, stop = cursor.event_start, _find_row(events.rows, cursor.event_start, end_row)
            cursor.event_stop = stop
            if start < stop:
                if served != REGISTER_COLUMNS and _has_unknown_value(events.cells, start, stop):
                    return REGISTER_COLUMNS
                _count_events(monitor, events, start, stop, scratch)
            start, stop = cursor.label_start, _find_row(batch.rows, cursor.label_start, end_row)
            if start < stop:
                _count_labels(monitor, batch, start, stop, scratch)
            cursor.event_start, cursor.label_start, served = cursor.event_stop, stop, NO_REQUEST
            continue
        if served != FINISH_WINDOW:
            if window == _NO_WINDOW:
                end_row = events.rows[-1] if len(events.rows) else 0
            if blocks.find_changes(
                monitor.blocks, monitor.values, monitor.bins.states, options, end_row, is_selected
            ):
                return RAISE_ALARMS
            if window == _NO_WINDOW:
                return NO_REQUEST
            if served != FIT_BINS:
                cursor.is_label_ready = labels.has_full_sample(monitor.label)
                cursor.is_prediction_ready = is_ready_to_fit(monitor.prediction_bins.states[0])
                has_ready_column = _select_ready_columns(monitor.bins.states, is_selected)
                if has_ready_column or cursor.is_label_ready or cursor.is_prediction_ready:
                    return FIT_BINS
            if _close_windows(monitor, cursor) or finishes_each_window:
                return FINISH_WINDOW
        progress.window_index, served = window, NO_REQUEST
        blocks.start_window(monitor.blocks, window)
