"""Scores rows with frozen weights: each segment of an epoch during training, and any rows when serving."""

import math
from typing import Any

import numpy as np

from tidemill_models.features.parsing import prefetch_range
from tidemill_models.features.rows import SparseRows
from tidemill_models.intrinsics import get_address, prefetch
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.learners import frozen, losses, margins, undo, updates
from tidemill_models.learners.frozen import EPOCH_ROWS, FrozenState
from tidemill_models.learners.losses import HINGE, LOGISTIC
from tidemill_models.learners.protocol import CACHE_WIDTH, FROZEN_LANES, LearnerBatch
from tidemill_models.learners.simd import LANE_COUNT, Lanes, load, store
from tidemill_models.learners.table import SLOT_SIZE, get_prefetch_end
from tidemill_models.learners.undo import UndoLog
from tidemill_models.types import F32, F64

_MAX_ROW_WEIGHT = 20.0


@inline_kernel
def _get_halving_scale(state: FrozenState, penalties: Any) -> float:
    """Return the factor by which the FTRL sums have been divided since the epoch began."""
    if penalties is None:
        return 1.0
    interval = updates.HALVING_INTERVAL_ROWS
    return float(2.0 ** (penalties[0].row_count // interval - state.penalties[0].row_count // interval))


@inline_kernel
def _rewind_row(
    state: FrozenState, log: UndoLog, table: F32, penalties: Any, rows: SparseRows, row: int, width: int
) -> None:
    """Give the slots of `row` their contents from the start of the epoch, until they are swapped back."""
    scale = _get_halving_scale(state, penalties)
    if scale != 1:  # Halving changes every slot without logging it.
        undo.record_row(log, table, 0, rows, row, width, scale)
    if log.keys[0]:
        undo.swap_row(log, table, 0, rows, row, width, 1)


@noinline_kernel
def _compute_epoch_lanes(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    penalties: Any,
    factor_table: Any,
    factor_sums: Any,
    rows: SparseRows,
    row: int,
    next_row: int,
    is_rewound: bool,
    scratch: F32,
) -> None:
    """Write to `scratch` the lanes of `row` under the weights from the start of the epoch.

    `table` has those weights already if it `is_rewound`.
    """
    if not is_rewound:
        _rewind_row(state, log, table, penalties, rows, row, 1)
    if factor_table is not None:
        undo.swap_row(
            log, factor_table, len(table) // SLOT_SIZE, rows, row, len(factor_sums) // LANE_COUNT, 1
        )
    model = table, state.intercepts, state.statistics[0]
    if penalties is None:
        lanes = margins.compute_lanes(*model, None, factor_table, factor_sums, rows, row, next_row)[0]
    else:
        lanes = margins.compute_lanes(
            *model, state.penalties, factor_table, factor_sums, rows, row, next_row
        )[0]
    store(scratch, 0, lanes)
    if log.keys[0] and not is_rewound:
        undo.swap_row(log, table, 0, rows, row, 1, -1)
    if factor_table is not None:
        undo.swap_row(
            log, factor_table, len(table) // SLOT_SIZE, rows, row, len(factor_sums) // LANE_COUNT, -1
        )


@inline_kernel
def _calibrate_lanes(mixture: Any, statistics: Any, lanes: Lanes) -> float:
    origin, base_margin = margins.get_offsets(statistics)
    deviation = frozen.mix_frozen_lanes(mixture, lanes) - base_margin
    return float(origin + base_margin + mixture.slope * deviation + mixture.intercept)


@inline_kernel
def _get_row_weight(batch: LearnerBatch, row: int, row_count: float, weight_sum: float) -> float:
    """Return the weight of `row` relative to the mean weight so far."""
    return min(batch.weights[row] * row_count / weight_sum, _MAX_ROW_WEIGHT) if weight_sum > 0 else 0.0


@inline_kernel
def _find_evaluated_row(batch: LearnerBatch, row: int, stop: int) -> int:
    while row < stop and not frozen.get_evaluation_weight(batch.positions[row]):
        row += 1
    return row


@inline_kernel
def prefetch_inputs(batch: LearnerBatch, row: int) -> None:
    """Prefetch the features and the cache of `row`. The hardware misses rows that are not adjacent."""
    rows = batch.rows
    start, end = rows.starts[row], get_prefetch_end(rows, row)
    prefetch_range(get_address(rows.feature_hashes, start), get_address(rows.feature_hashes, end))
    prefetch_range(get_address(rows.values, start), get_address(rows.values, end))
    prefetch(get_address(batch.prediction_cache, batch.cache_indices[row] * CACHE_WIDTH + FROZEN_LANES))


@inline_kernel
def _count_evaluated_features(batch: LearnerBatch, start: int, stop: int) -> int:
    count = 0
    for row in range(start, stop):
        if frozen.get_evaluation_weight(batch.positions[row]):
            count += batch.rows.ends[row] - batch.rows.starts[row]
    return count


@noinline_kernel
def score_linear_segment(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    intercepts: F32,
    label_statistics: Any,
    penalties: Any,
    factor_table: Any,
    factor_sums: Any,
    batch: LearnerBatch,
    start: int,
    predictions: F64,
) -> int:
    """Fill `predictions` for the segment that begins at row `start`, and return the row after it."""
    mixture, statistics, rows, cache = (
        state.mixtures[0],
        state.statistics[0],
        batch.rows,
        batch.prediction_cache,
    )
    if not mixture.is_epoch_open:
        frozen.open_epoch(state, intercepts, penalties)
        state.statistics[0] = label_statistics[0]
    stop, is_epoch_end = frozen.plan_segment(state, batch, start)
    origin, base_margin = margins.get_offsets(statistics)
    # Calibration would undo a penalty's shrinkage, but a hinge margin needs it to become a probability.
    is_calibrated = statistics.loss == HINGE or (statistics.loss == LOGISTIC and penalties is None)
    # Swapping the whole log once is faster than swapping for each row, if the rows have more features.
    is_rewound = False
    if log.keys[0] and factor_table is None and _get_halving_scale(state, penalties) == 1:
        is_rewound = bool(log.keys[0] < _count_evaluated_features(batch, start, stop))
    if is_rewound:
        undo.swap_all(log, table)
    next_row = _find_evaluated_row(batch, start, stop)
    prefetched_row = _find_evaluated_row(batch, next_row + 1, stop)
    farthest_row = _find_evaluated_row(batch, prefetched_row + 1, stop)
    while next_row < stop:
        row, next_row, prefetched_row = next_row, prefetched_row, farthest_row
        farthest_row = _find_evaluated_row(batch, prefetched_row + 1, stop)
        if farthest_row < stop:
            prefetch_inputs(batch, farthest_row)
        if log.keys[0] and not is_rewound:
            undo.prefetch_entries(log, table, rows, next_row)
        weight, index = frozen.get_evaluation_weight(batch.positions[row]), batch.cache_indices[row]
        is_new = math.isnan(cache[index, FROZEN_LANES])
        if is_new or not batch.skips_rescoring:
            _compute_epoch_lanes(
                state,
                log,
                table,
                penalties,
                factor_table,
                factor_sums,
                rows,
                row,
                prefetched_row,
                is_rewound,
                mixture.scratch,
            )
            lanes = load(mixture.scratch, 0)
            if mixture.epoch_start >= EPOCH_ROWS:
                predictions[row] = losses.apply_inverse_link(
                    statistics.loss, _calibrate_lanes(mixture, statistics, lanes)
                )
            if is_new:
                store(cache, index * CACHE_WIDTH + FROZEN_LANES, lanes)
        if frozen.is_labelled(batch, row):
            # A late label evaluates the lanes from when its event was scored.
            lanes, label = load(cache, index * CACHE_WIDTH + FROZEN_LANES), batch.labels[row] - origin
            weight *= _get_row_weight(batch, row, statistics.row_count, statistics.weight_sum)
            frozen.add_lane_losses(mixture, losses.compute_lane_losses(statistics, lanes, label), weight)
            if is_calibrated:
                deviation = frozen.mix_frozen_lanes(mixture, lanes) - base_margin
                frozen.add_calibration_row(mixture, base_margin, deviation, label, weight)
    if is_rewound:
        undo.swap_all(log, table)
    if is_epoch_end:
        frozen.close_epoch(state, log)
        return stop
    for row in range(start, stop):
        if frozen.is_labelled(batch, row):
            undo.prefetch_entries(log, table, rows, row + 2)
            updates.prefetch_row(table, rows, row + 2)
            undo.record_row(log, table, 0, rows, row, 1, _get_halving_scale(state, penalties))
            if factor_table is not None:
                width = len(factor_sums) // LANE_COUNT
                undo.record_row(log, factor_table, len(table) // SLOT_SIZE, rows, row, width, 1.0)
    return stop


@kernel
def predict_linear(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    intercepts: F32,
    label_statistics: Any,
    penalties: Any,
    factor_table: Any,
    factor_sums: Any,
    rows: SparseRows,
    is_held: bool,
    row_margins: F64,
    predictions: F64,
) -> None:
    """Fill the last two arrays by the frozen mixture, with the epoch's weights if `is_held`."""
    statistics = state.statistics[0] if is_held else label_statistics[0]
    scratch = np.empty(LANE_COUNT, np.float32)
    for row in range(len(predictions)):
        if is_held:
            _compute_epoch_lanes(
                state, log, table, penalties, factor_table, factor_sums, rows, row, row + 1, False, scratch
            )
            lanes = load(scratch, 0)
        else:
            lanes = margins.compute_lanes(
                table, intercepts, statistics, penalties, factor_table, factor_sums, rows, row, row + 1
            )[0]
        row_margins[row] = _calibrate_lanes(state.mixtures[0], statistics, lanes)
        predictions[row] = losses.apply_inverse_link(statistics.loss, row_margins[row])


@noinline_kernel
def _compute_epoch_class_lanes(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    penalties: Any,
    rows: SparseRows,
    row: int,
    lanes: F32,
    variances: F32,
) -> None:
    count = state.mixtures[0].class_count
    _rewind_row(state, log, table, penalties, rows, row, count)
    if penalties is None:
        margins.compute_class_lanes(
            table, state.intercepts, None, rows, row, (count, count), lanes, variances
        )
    else:
        margins.compute_class_lanes(
            table, state.intercepts, state.penalties, rows, row, (count, count), lanes, variances
        )
    if log.keys[0]:
        undo.swap_row(log, table, 0, rows, row, count, -1)


@noinline_kernel
def score_softmax_segment(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    intercepts: F32,
    totals: F64,
    penalties: Any,
    batch: LearnerBatch,
    start: int,
    buffers: tuple[F32, F32],
    probabilities: F64,
) -> int:
    """Like `score_linear_segment`. `buffers` hold the lanes and the variances of one row."""
    mixture, statistics, class_count = state.mixtures[0], state.statistics[0], int(totals[2])
    if not mixture.is_epoch_open:
        frozen.open_epoch(state, intercepts, penalties)
        statistics.row_count, statistics.weight_sum, mixture.class_count = totals[0], totals[1], class_count
    stop, is_epoch_end = frozen.plan_segment(state, batch, start)
    for row in range(start, stop):
        weight = frozen.get_evaluation_weight(batch.positions[row])
        if weight:
            _compute_epoch_class_lanes(state, log, table, penalties, batch.rows, row, buffers[0], buffers[1])
            if mixture.epoch_start >= EPOCH_ROWS:
                margins.mix_classes(buffers[0], mixture.lane_weights, mixture.class_count, probabilities, row)
        if not frozen.is_labelled(batch, row):
            continue
        label = int(batch.labels[row])
        if weight and label < mixture.class_count:
            margins.apply_softmax(buffers[0], mixture.class_count)
            weight *= _get_row_weight(batch, row, statistics.row_count, statistics.weight_sum)
            frozen.add_lane_losses(
                mixture, margins.compute_class_losses(buffers[0], label, buffers[1]), weight
            )
        class_count = max(class_count, label + 1)
        if not is_epoch_end:
            undo.record_row(log, table, 0, batch.rows, row, class_count, _get_halving_scale(state, penalties))
    if is_epoch_end:
        frozen.close_epoch(state, log)
    return stop


@kernel
def predict_softmax(
    state: FrozenState,
    log: UndoLog,
    table: F32,
    intercepts: F32,
    totals: F64,
    penalties: Any,
    rows: SparseRows,
    is_held: bool,
    probabilities: F64,
) -> None:
    """Like `predict_linear`, for `probabilities` of shape (rows, classes)."""
    lanes, variances = np.empty(len(intercepts), np.float32), np.empty(len(intercepts), np.float32)
    count = state.mixtures[0].class_count if is_held else int(totals[2])
    for row in range(len(probabilities)):
        if is_held:
            _compute_epoch_class_lanes(state, log, table, penalties, rows, row, lanes, variances)
        else:
            margins.compute_class_lanes(
                table, intercepts, penalties, rows, row, (count, count), lanes, variances
            )
        margins.mix_classes(lanes, state.mixtures[0].lane_weights, count, probabilities, row)
