"""The solver's design matrix, stored by column in indicator, dense or sparse form, whichever is smallest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.paths.summation import add_reassociated
from tidemill_models.types import F64, I64, U32

WORKING_ROW = np.dtype([("residual", np.float64), ("weight", np.float64)], align=True)
"""One row of a least-squares problem. Interleaving the fields costs a sparse entry one cache miss."""


class Design(NamedTuple):
    """An indicator column stores only `rows`, a dense column only `values`, and a sparse column both."""

    row_offsets: I64
    rows: U32
    value_offsets: I64
    values: F64
    centres: F64
    """The mean subtracted from each dense column to avoid cancellation in sums of squares; otherwise 0."""

    @staticmethod
    def from_csc(matrix: Any) -> "Design":
        """Convert a SciPy CSC `matrix` with sorted indices and no duplicates."""
        offsets = matrix.indptr.astype(np.int64)
        counts, row_count = np.diff(offsets), matrix.shape[0]
        has_values = np.diff(np.searchsorted(np.flatnonzero(matrix.data != 1), offsets)) > 0
        is_dense = has_values & (counts * 2 > row_count)
        row_offsets = compute_offsets(np.where(is_dense, 0, counts))
        value_offsets = compute_offsets(np.where(is_dense, row_count, np.where(has_values, counts, 0)))
        rows, values = np.empty(row_offsets[-1], np.uint32), np.zeros(value_offsets[-1])
        design = Design(row_offsets, rows, value_offsets, values, np.zeros(len(counts)))
        _fill_design(design, offsets, matrix.indices.astype(np.int32, copy=False), matrix.data)
        return design

    @staticmethod
    def concatenate(designs: Sequence["Design"]) -> "Design":
        """Stack the columns of `designs` horizontally."""
        row_offsets, rows, value_offsets, values, centres = zip(*designs, strict=True)
        return Design(
            concatenate_offsets(row_offsets),
            np.concatenate(rows),
            concatenate_offsets(value_offsets),
            np.concatenate(values),
            np.concatenate(centres),
        )

    def compute_mean_squares(self) -> F64:
        """Return the mean square of each column's stored values, which is 1 for an indicator."""
        counts, mean_squares = np.diff(self.value_offsets), np.ones(len(self.centres))
        columns = np.flatnonzero(counts)
        mean_squares[columns] = np.add.reduceat(self.values**2, self.value_offsets[columns]) / counts[columns]
        return mean_squares

    def compute_variances(self, weights: F64) -> F64:
        """Return each column's variance under row `weights` that sum to 1; exactly 0 if it is constant."""
        working_rows, variances = np.zeros(len(weights), WORKING_ROW), np.empty(len(self.centres))
        working_rows["weight"] = weights
        _fill_variances(self, working_rows, variances)
        return variances


def compute_offsets(counts: Any) -> I64:
    """Return the `len(counts) + 1` boundaries of consecutive ranges with lengths `counts`."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def concatenate_offsets(offset_arrays: Sequence[I64]) -> I64:
    return compute_offsets(np.concatenate([np.diff(offsets) for offsets in offset_arrays]))


@kernel
def _fill_design(design: Design, offsets: I64, rows: Any, values: F64) -> None:
    for column in range(len(offsets) - 1):
        start, count = offsets[column], offsets[column + 1] - offsets[column]
        row_start, value_start = design.row_offsets[column], design.value_offsets[column]
        value_count = design.value_offsets[column + 1] - value_start
        if design.row_offsets[column + 1] > row_start:
            for entry in range(count):
                design.rows[row_start + entry] = rows[start + entry]
            for entry in range(value_count):
                design.values[value_start + entry] = values[start + entry]
        elif value_count:
            total = 0.0
            for entry in range(start, start + count):
                design.values[value_start + rows[entry]] = values[entry]
                total += values[entry]
            design.centres[column] = total / value_count
            for entry in range(value_start, value_start + value_count):
                design.values[entry] -= total / value_count


@inline_kernel
def _get_range(offsets: I64, column: int) -> tuple[Any, Any]:
    """Return the start and length of `column`, unsigned, so that Numba omits its negative-index check."""
    return np.uint64(offsets[column]), np.uint64(offsets[column + 1] - offsets[column])


@noinline_kernel
def compute_column_sums(design: Design, column: int, working_rows: Any) -> tuple[float, float, float]:
    """Return the weighted sums of `x * residual`, `x` and `x**2` over the values `x` of `column`."""
    row_start, row_count = _get_range(design.row_offsets, column)
    value_start, value_count = _get_range(design.value_offsets, column)
    products = total = squares = 0.0
    if value_count == 0:
        for entry in range(row_count):
            row = working_rows[design.rows[row_start + entry]]
            products += row.weight * row.residual
            total += row.weight
        return products, total, total
    if row_count == 0:
        for entry in range(value_count):
            row, value = working_rows[entry], design.values[value_start + entry]
            products = add_reassociated(products, row.weight * value * row.residual)
            total = add_reassociated(total, row.weight * value)
            squares = add_reassociated(squares, row.weight * value * value)
        return products, total, squares
    for entry in range(row_count):
        row, value = working_rows[design.rows[row_start + entry]], design.values[value_start + entry]
        products += row.weight * value * row.residual
        total += row.weight * value
        squares += row.weight * value * value
    return products, total, squares


@noinline_kernel
def add_column(design: Design, column: int, multiplier: float, target: F64) -> None:
    """Add `multiplier` times `column` to `target`, shape (rows,), in place."""
    row_start, row_count = _get_range(design.row_offsets, column)
    value_start, value_count = _get_range(design.value_offsets, column)
    if value_count == 0:
        for entry in range(row_count):
            target[design.rows[row_start + entry]] += multiplier
    elif row_count == 0:
        for entry in range(value_count):
            target[entry] += multiplier * design.values[value_start + entry]
    else:
        for entry in range(row_count):
            target[design.rows[row_start + entry]] += multiplier * design.values[value_start + entry]


@kernel
def add_columns(design: Design, columns: I64, multipliers: F64, target: F64) -> None:
    """Add `design[:, columns] @ multipliers` to `target`, shape (rows,), in place."""
    for index in range(len(columns)):
        if multipliers[index] != 0:
            add_column(design, columns[index], multipliers[index], target)


@kernel
def _fill_variances(design: Design, working_rows: Any, variances: F64) -> None:
    for column in range(len(variances)):
        _, mean, squares = compute_column_sums(design, column, working_rows)
        variance = squares - mean * mean
        rounding_error = 1e-10 * squares + (1e-13 * design.centres[column]) ** 2
        variances[column] = variance if variance > rounding_error else 0.0
