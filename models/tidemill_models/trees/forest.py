"""Scores trees of at most 16 leaves without following their branches.

Each input has a table with a row for each of its bins, and in that row a bit mask for each tree: the leaves
that the bin does not rule out. The intersection of an event's rows leaves one bit in each tree. This is a
variant of QuickScorer (Lucchese and others, 2015).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, ColumnValues
from tidemill_models.intrinsics import count_trailing_zeros
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64, I64, U32, Bools, State

MAX_LEAVES = 16
MISSING_BIN, FIRST_BIN = range(2)
"""From `FIRST_BIN`, an input has a bin for each cut, and a last bin for all other values."""
_TILE_ROWS = 64
_ARRAY_NAMES = ("is_category", "cuts", "cut_offsets", "masks", "leaf_values", "leaf_weights", "gains")


@dataclass(frozen=True)
class Forest:
    """Input i reads the column `names[i]`, and has the sorted `cuts[cut_offsets[i]:cut_offsets[i + 1]]`."""

    names: list[str]
    is_category: Bools
    cuts: F64
    """Thresholds, or category tokens."""
    cut_offsets: I64
    masks: Any
    """uint16, of shape (bins, trees). The bins of input i start at `cut_offsets[i] + 2 * i`."""
    leaf_values: F64
    leaf_weights: F64
    """Both have shape (trees, `MAX_LEAVES`)."""
    gains: F64
    """Each input's total reduction of the loss. The inputs are in decreasing order of it."""

    def predict(self, names: Sequence[str], values: ColumnValues, rows: slice = slice(None)) -> F64:
        """Return the margin of each of `rows` of `values`, whose columns are indices into `names`."""
        bins = self._find_bins(names, values, rows)
        margins = np.empty(bins.shape[1])
        _sum_leaves(bins, self.masks, self.leaf_values, margins)
        return margins

    def get_contributions(self, names: Sequence[str], values: ColumnValues) -> F64:
        """Return the change in expected margin as each input in turn becomes known: shape (rows, inputs)."""
        bins = self._find_bins(names, values, slice(None))
        contributions = np.empty(bins.shape[::-1])
        _condition_on_inputs(bins, self.masks, self.leaf_values, self.leaf_weights, contributions)
        return contributions

    def get_state(self) -> State:
        return {"names": list(self.names)} | {name: getattr(self, name) for name in _ARRAY_NAMES}

    @staticmethod
    def from_state(state: State) -> "Forest":
        return Forest(list(state["names"]), *(np.array(state[name]) for name in _ARRAY_NAMES))

    @cached_property
    def _keys(self) -> list[str]:
        return [name.casefold() for name in self.names]

    def _find_bins(self, names: Sequence[str], values: ColumnValues, rows: slice) -> U32:
        sources = {
            names[index].casefold(): source for source, index in enumerate(values.column_indices.tolist())
        }
        start, stop, _ = rows.indices(values.tokens.shape[1])
        bins = np.empty((len(self.names), stop - start), np.uint32)
        indices = np.array([sources.get(key, -1) for key in self._keys], np.int64)
        _assign_bins(*values[1:], indices, start, self.is_category, self.cuts, self.cut_offsets, bins)
        return bins


@inline_kernel
def _count_cuts_below(cuts: F64, first: int, count: int, value: float) -> int:
    """A binary search whose branches do not depend on `value`. `count` is positive."""
    index = first
    while count > 1:
        half = count >> 1
        index += half * (cuts[np.uint64(index + half - 1)] < value)
        count -= half
    return int(index - first + (cuts[np.uint64(index)] < value))


@kernel
def _assign_bins(
    tokens: U32,
    numbers: F64,
    number_indices: I64,
    sources: I64,
    start: int,
    is_category: Bools,
    cuts: F64,
    offsets: I64,
    bins: U32,
) -> None:
    for index in range(len(sources)):
        source, first, count = sources[index], offsets[index], offsets[index + 1] - offsets[index]
        base = first + 2 * index
        for row in range(np.uint64(bins.shape[1])):
            token = tokens[source, np.uint64(start) + row] if source >= 0 else MISSING_TOKEN
            if source < 0:
                bins[index, row] = base + MISSING_BIN
            elif is_category[index]:
                rank = min(_count_cuts_below(cuts, first, count, float(token)), count - 1)
                rank += (count - rank) * (cuts[np.uint64(first + rank)] != token)
                bins[index, row] = base + (FIRST_BIN + rank) * (token != MISSING_TOKEN)
            else:
                rank = _count_cuts_below(
                    cuts, first, count, numbers[number_indices[source], np.uint64(start) + row]
                )
                bins[index, row] = base + (FIRST_BIN + rank) * (token == NUMBER_TOKEN)


@kernel
def _sum_leaves(bins: U32, masks: Any, leaf_values: F64, margins: F64) -> None:
    tree_count = masks.shape[1]
    leaves = np.empty((_TILE_ROWS, tree_count), np.uint16)
    for first in range(0, len(margins), _TILE_ROWS):
        row_count = min(_TILE_ROWS, len(margins) - first)
        leaves.fill(0xFFFF)
        for index in range(0, len(bins), 4):  # Four inputs in a pass save loads and stores of `leaves`.
            last = len(bins) - 1
            for offset in range(row_count):
                row, target = np.uint64(first + offset), leaves[offset]
                one, two = masks[bins[index, row]], masks[bins[min(index + 1, last), row]]
                three, four = masks[bins[min(index + 2, last), row]], masks[bins[min(index + 3, last), row]]
                for tree in range(np.uint64(tree_count)):
                    target[tree] &= one[tree] & two[tree] & three[tree] & four[tree]
        for offset in range(row_count):
            margins[first + offset] = 0.0
        for tree in range(np.uint64(tree_count)):
            values = leaf_values[tree]
            for offset in range(np.uint64(row_count)):
                margins[np.uint64(first) + offset] += values[
                    np.uint64(count_trailing_zeros(np.int64(leaves[offset, tree])))
                ]


@inline_kernel
def _average_leaves(values: F64, weights: F64, mask: int) -> float:
    total = weight = 0.0
    for leaf in range(MAX_LEAVES):
        total += (mask >> leaf & 1) * weights[leaf] * values[leaf]
        weight += (mask >> leaf & 1) * weights[leaf]
    return total / weight


@kernel
def _condition_on_inputs(
    bins: U32, masks: Any, leaf_values: F64, leaf_weights: F64, contributions: F64
) -> None:
    contributions.fill(0.0)
    for row in range(len(contributions)):
        for tree in range(len(leaf_values)):
            mask = 0xFFFF
            mean = _average_leaves(leaf_values[tree], leaf_weights[tree], mask)
            for index in range(len(bins)):
                if mask & masks[bins[index, row], tree] != mask:
                    mask &= masks[bins[index, row], tree]
                    previous, mean = mean, _average_leaves(leaf_values[tree], leaf_weights[tree], mask)
                    contributions[row, index] += mean - previous
