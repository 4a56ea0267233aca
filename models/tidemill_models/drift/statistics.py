"""Two-sample tests on count tables of shape `[column, bin, channel]`."""

import math
from typing import NamedTuple

import numpy as np

from tidemill_models.drift.counting import BIN_COUNT, MISSING, PRESENT, UNBINNED
from tidemill_models.jit import noinline_kernel, short_kernel
from tidemill_models.types import F64

_RAKING_STEPS = 6
_BIN_AXIS, _GROUP_AXIS = range(2)
SCRATCH_SHAPE = 3, 2, BIN_COUNT


class Comparison(NamedTuple):
    """Test results. The first axis of every field is the column."""

    score: F64  # the population stability index (PSI), minus its expectation under no change
    p_value: F64
    smoothing: F64  # a pseudocount of half a row, as a fraction; 0 where there is nothing to compare
    after: F64  # recent and reference fractions with equal margins, `[column, bin, label group]`
    before: F64


def compare_histograms(recent: F64, reference: F64) -> Comparison:
    """Test `recent` against `reference`. With several label groups, test only the bin-label association."""
    column_count, _, channel_count = recent.shape
    fractions = np.zeros((2, column_count, BIN_COUNT, channel_count - 2))
    results = np.zeros((3, column_count))
    tables = np.ascontiguousarray(recent), np.ascontiguousarray(reference)
    _compare_histograms(*tables, fractions, np.empty(SCRATCH_SHAPE), results)
    return Comparison(*results, *fractions)


@noinline_kernel
def _compute_p_value(statistic: float, degrees: int) -> float:
    """Return the chi-squared survival function. This avoids importing `scipy.special` in every run."""
    if degrees < 1 or statistic <= 0:
        return 1.0
    half = statistic / 2
    order, tail, term = 0.0, 0.0, math.exp(-half)
    if degrees % 2:
        order, tail = 0.5, math.erfc(math.sqrt(half))
        term *= 2 * math.sqrt(half / math.pi)
    while order < degrees / 2:
        tail += term
        order += 1
        term *= half / order
    return tail if tail < 1 else 1.0


@noinline_kernel
def _sum_margins(table: F64, group_count: int, sums: F64) -> float:
    """Write the bin and group margins of the first `group_count` channels to `sums`. Return their total."""
    total = 0.0
    for row in range(BIN_COUNT):
        sums[_BIN_AXIS, row] = sums[_GROUP_AXIS, row] = 0
    for group in range(group_count):
        group_total = 0.0
        for row in range(len(table)):
            sums[_BIN_AXIS, row] += table[row, group]
            group_total += table[row, group]
        sums[_GROUP_AXIS, group] = group_total
        total += group_total
    return total


@noinline_kernel
def _distribute_unbinned(table: F64, sums: F64, presence_only: bool, counts: F64) -> None:
    """Distribute unbinned counts proportionally over the bins or, if `presence_only`, pool all the bins."""
    for group in range(counts.shape[1]):
        present = sums[_GROUP_AXIS, group] - table[MISSING, group]
        binned = present - table[UNBINNED, group]
        scale = present / binned if binned > 1e-6 and not presence_only else 0.0
        counts[MISSING, group], counts[UNBINNED, group] = table[MISSING, group], present * presence_only
        for row in range(PRESENT, len(table)):
            counts[row, group] = table[row, group] * scale


@noinline_kernel
def _rake_table(table: F64, axis: int, targets: F64, size: float) -> None:
    """Scale the margin `axis` of `table` to `targets / size`, which preserves every odds ratio."""
    row_count, group_count = table.shape
    if axis == _BIN_AXIS:
        for row in range(row_count):
            total = 0.0
            for group in range(group_count):
                total += table[row, group]
            if total > 0:
                factor = targets[axis, row] / (size * total)
                for group in range(group_count):
                    table[row, group] *= factor
    else:
        for group in range(group_count):
            total = 0.0
            for row in range(row_count):
                total += table[row, group]
            if total > 0:
                factor = targets[axis, group] / (size * total)
                for row in range(row_count):
                    table[row, group] *= factor


@noinline_kernel
def _pool_margins(sums: F64, axis: np.int64, use_union: bool) -> tuple[float, int]:
    """Write the target margin of both tables to `sums[2]`. Return its total and its non-empty entry count."""
    size, used_count = 0.0, 0
    for index in range(sums.shape[2]):
        new, old = sums[0, axis, index], sums[1, axis, index]
        # The effective sample size n, where 1/n = 1/new + 1/old.
        sums[2, axis, index] = new * old / (new + old) if new * old > 0 else 0.0
        size += sums[2, axis, index]
        used_count += (new + old if use_union else new * old) > 0
    return size, used_count


@noinline_kernel
def compare_column(
    recent: F64, reference: F64, after: F64, before: F64, sums: F64
) -> tuple[float, float, float]:
    """Return one column's score, p-value and smoothing.

    Fill `after` and `before`, using `sums` as scratch.
    """
    tables, fractions, group_count = (recent, reference), (after, before), after.shape[1]
    presence_only, new_count, old_count = False, 0.0, 0.0
    for side in range(2):
        total = _sum_margins(tables[side], group_count, sums[side])
        presence_only |= 2 * sums[side, _BIN_AXIS, UNBINNED] > total - sums[side, _BIN_AXIS, MISSING]
    inverse_size = 0.0  # Distributing the unbinned counts does not make them a larger sample.
    for side in range(2):
        unbinned_count = 0.0 if presence_only else sums[side, _BIN_AXIS, UNBINNED]
        _distribute_unbinned(tables[side], sums[side], bool(presence_only), fractions[side])
        new_count, old_count = old_count, _sum_margins(fractions[side], group_count, sums[side])
        inverse_size += 1 / (old_count - unbinned_count)
    bins_size, used_bins = _pool_margins(sums, np.int64(_BIN_AXIS), group_count == 1)
    groups_size, used_groups = _pool_margins(sums, np.int64(_GROUP_AXIS), group_count == 1)
    size = groups_size if group_count == 1 or groups_size < bins_size else bins_size
    degrees = (used_bins - 1) * (1 if group_count == 1 else used_groups - 1)
    if size <= 0 or degrees < 1:
        return 0.0, 1.0, 0.0
    row_count = BIN_COUNT  # Trailing empty bins are skipped. A numeric column uses less than half.
    while sums[0, _BIN_AXIS, row_count - 1] + sums[1, _BIN_AXIS, row_count - 1] == 0:
        row_count -= 1
    for side in range(2):
        for step in range(1, 2 if group_count == 1 else _RAKING_STEPS + 1):
            target_size = groups_size if step % 2 == _GROUP_AXIS else bins_size
            _rake_table(fractions[side][:row_count], step % 2, sums[2], target_size)
    psi, pearson, smoothing, weight = 0.0, 0.0, 0.5 / size, new_count / (new_count + old_count)
    for group in range(group_count):
        for row in range(row_count):
            new, old = after[row, group], before[row, group]
            if new != old:
                psi += (new - old) * math.log((new + smoothing) / (old + smoothing))
                pearson += (new - old) * (new - old) / (weight * new + (1 - weight) * old)
    # With small counts, Pearson's statistic overstates an increase and PSI overstates a decrease.
    effective_size = size * (1 / new_count + 1 / old_count) / inverse_size
    p_value = _compute_p_value(effective_size * (psi if psi < pearson else pearson), degrees)
    return psi - degrees / size if psi > degrees / size else 0.0, p_value, smoothing


@short_kernel
def _compare_histograms(recent: F64, reference: F64, fractions: F64, sums: F64, results: F64) -> None:
    for column in range(len(recent)):
        results[0, column], results[1, column], results[2, column] = compare_column(
            recent[column], reference[column], fractions[0, column], fractions[1, column], sums
        )


@noinline_kernel
def compare_residuals(recent: F64, reference: F64, sums: F64) -> tuple[float, float]:
    """Return the increase in the residuals' dependence on the bin (chi-squared per row) and its p-value.

    A model that is still converging, or that underfits a column, has no weaker dependence in `reference`.
    """
    group_count = recent.shape[1] - 2
    sum_channel, square_channel = group_count, group_count + 1
    count = _sum_margins(recent, group_count, sums[0])
    _sum_margins(reference, group_count, sums[1])
    error = variance = old_error = old_variance = 0.0
    for row in range(len(recent)):
        error, variance = error + recent[row, sum_channel], variance + recent[row, square_channel]
        old_error += reference[row, sum_channel]
        old_variance += reference[row, square_channel]
    if variance <= 0 or old_variance <= 0:
        return 0.0, 1.0
    after, before, used_bins = 0.0, 0.0, 0
    for row in range(len(recent)):
        size, old_size = sums[0, _BIN_AXIS, row], sums[1, _BIN_AXIS, row]
        if size > 0 and old_size >= size / 2:
            # A bin that sampled no row of a rare label would underestimate its own variance.
            bin_variance = max(recent[row, square_channel], variance * size / count)
            new = recent[row, sum_channel] - error / variance * recent[row, square_channel]
            old = reference[row, sum_channel] - old_error / old_variance * reference[row, square_channel]
            old *= size / old_size
            after, before = after + new * new / bin_variance, before + old * old / bin_variance
            used_bins += 1
    if not after > before:
        return 0.0, 1.0
    excess = math.sqrt(after) - math.sqrt(before)
    return excess * excess / count, _compute_p_value(excess * excess, used_bins - 1)
