"""Hierarchical pairwise interactions: one group per pair of fields, which also spans both main effects.

There are too many pairs to materialise. Each is scored directly from its two fields, and gets design columns
only when its score approaches the penalty. A cell is one combination of the two fields' levels.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tidemill_models.jit import kernel
from tidemill_models.paths.features import InputMatrix, PathModels, densify_column, find_unique, make_features
from tidemill_models.paths.terms import Terms
from tidemill_models.types import F64, I32, I64

_MAX_CELLS = 1_000_000
"""A pair with more cells than this is skipped."""
_MAX_PAIRS = 2_000_000
_ADMISSION_BATCH_SIZE = 30


class Factors(NamedTuple):
    """The fields that can interact. `codes` and `values` have shape (factors, rows)."""

    columns: list[I64]
    codes: I32
    values: F64
    """The z-score of a numeric factor, whose code is 0. It is 1 for a categorical factor."""
    means: F64
    stds: F64
    """The standard deviation of a numeric factor, and 0 for a categorical one."""

    @staticmethod
    def from_inputs(inputs: InputMatrix, weights: F64) -> "Factors":
        """Collect the non-constant numeric fields of `inputs`, and those that are one-hot in every row."""
        row_count, order = len(weights), np.argsort(inputs.field_ids, kind="stable")
        factors: list[tuple[Any, ...]] = []
        for columns in np.split(order, np.flatnonzero(np.diff(inputs.field_ids[order])) + 1):
            if len(columns) != 1:
                block = inputs.matrix[:, columns].tocsr()
                if np.all(np.diff(block.indptr) == 1) and np.all(block.data == 1):
                    factors.append((columns, block.indices, block.data, 0.0, 0.0))
            elif inputs.is_numeric[columns[0]]:
                values = densify_column(inputs.matrix, columns[0])
                mean = np.average(values, weights=weights)
                std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
                if std > 1e-12 * abs(mean):
                    factors.append((columns, np.zeros(row_count), (values - mean) / std, mean, std))
        indices, codes, z_scores, means, stds = ([factor[item] for factor in factors] for item in range(5))
        by_row = np.array(codes, np.int32).reshape(-1, row_count), np.array(z_scores).reshape(-1, row_count)
        return Factors(indices, *by_row, np.array(means), np.array(stds))


@kernel
def _compute_cell_norms(codes: I32, values: F64, sizes: I64, pairs: I64, vector: F64, squared: bool) -> F64:
    """Per pair with cell matrix `X`, return `sum((vector @ X)**2)`, or `sum(vector @ X**2)` if `squared`."""
    norms, cells = np.zeros(len(pairs)), np.zeros(_MAX_CELLS)
    for pair in range(len(pairs)):
        left, right = pairs[pair, 0], pairs[pair, 1]
        left_codes, right_codes, width = codes[left], codes[right], sizes[right]
        if squared:
            for row in range(len(vector)):
                norms[pair] += vector[row] * (values[left, row] * values[right, row]) ** 2
            continue
        if sizes[left] > 1 and width > 1:
            for row in range(len(vector)):
                cells[np.uint64(left_codes[row] * width + right_codes[row])] += vector[row]
        else:
            for row in range(len(vector)):
                product = vector[row] * values[left, row] * values[right, row]
                cells[np.uint64(left_codes[row] + right_codes[row])] += product
        for cell in range(sizes[left] * width):
            norms[pair] += cells[cell] ** 2
            cells[cell] = 0.0
    return norms


class PairScreen:
    """The candidate pairs of one fit. Pairs times rows is at most `max_cost`."""

    def __init__(self, factors: Factors, weights: F64, row_gradients: F64, max_cost: int) -> None:
        self._factors = factors
        self._sizes = np.array([len(columns) for columns in factors.columns], np.int64)
        main_squares = np.einsum("fr,fr,r->f", factors.values, factors.values, weights)
        main_variances = np.maximum(main_squares - self._compute_main_norms(weights), 1e-300)
        main_scores = self._compute_main_norms(row_gradients) / main_variances
        self._pairs = self._choose_pairs(main_scores, min(max_cost // len(weights), _MAX_PAIRS))
        self.skipped_count = len(self._sizes) * (len(self._sizes) - 1) // 2 - len(self._pairs)
        squares = _compute_cell_norms(factors.codes, factors.values, self._sizes, self._pairs, weights, True)
        self._variances = squares + self._sum_main_copies(main_squares) - self._compute_norms(weights)

    def compute_scores(self, row_gradients: F64) -> F64:
        """Return the score that the solver would give each pair, or 0 for a pair already admitted."""
        variances = np.where(self._variances > 1e-10, self._variances, np.inf)
        return np.sqrt(self._compute_norms(row_gradients) / variances)

    def admit_pairs(self, scores: F64, threshold: float) -> Terms | None:
        """Build the terms of the top pairs whose `scores` exceed `threshold`, if there are any."""
        candidates = np.flatnonzero(scores > threshold)
        admitted = candidates[np.argsort(-scores[candidates], kind="stable")[:_ADMISSION_BATCH_SIZE]]
        self._variances[admitted] = 0
        terms = [_build_pair_terms(self._factors, *pair) for pair in self._pairs[admitted]]
        return Terms.concatenate(terms) if terms else None

    def _choose_pairs(self, main_scores: F64, remaining_count: int) -> I64:
        """Return up to `remaining_count` pairs, shape (pairs, 2), preferring strong main effects."""
        ranked, pairs = np.argsort(-main_scores, kind="stable"), [np.zeros((0, 2), np.int64)]
        for rank, factor in enumerate(ranked):
            others = ranked[rank + 1 :]
            others = others[self._sizes[others] * self._sizes[factor] <= _MAX_CELLS][:remaining_count]
            pairs.append(np.column_stack([np.minimum(factor, others), np.maximum(factor, others)]))
            remaining_count -= len(others)
        return np.concatenate(pairs)

    def _compute_main_norms(self, vector: F64) -> F64:
        factors = zip(self._factors.codes, self._factors.values, strict=True)
        return np.array([np.sum(np.bincount(codes, values * vector) ** 2) for codes, values in factors])

    def _sum_main_copies(self, by_factor: F64) -> F64:
        """A group copies a main effect if the other factor is numeric; otherwise its cells span it."""
        (left, right), is_numeric = self._pairs.T, self._sizes == 1
        return np.asarray(by_factor[left] * is_numeric[right] + by_factor[right] * is_numeric[left])

    def _compute_norms(self, vector: F64) -> F64:
        factors = self._factors
        norms = _compute_cell_norms(factors.codes, factors.values, self._sizes, self._pairs, vector, False)
        return norms + self._sum_main_copies(self._compute_main_norms(vector))


def _build_pair_terms(factors: Factors, left: int, right: int) -> Terms:
    """Make one group of a pair's cells and copies of its main effects. A z-score is `slope * x + shift`."""
    pair = [left, right]
    slopes = [1 / (factors.stds[factor] or 1.0) for factor in pair]
    shifts = [-factors.means[factor] * slope for factor, slope in zip(pair, slopes, strict=True)]
    columns = [factors.columns[factor] for factor in pair]
    sizes = [len(indices) for indices in columns]
    cells, codes = np.unique(factors.codes[left] * sizes[1] + factors.codes[right], return_inverse=True)
    levels, cell_count = np.divmod(cells, sizes[1]), len(cells)

    products = make_features(columns[0][levels[0]], columns[1][levels[1]])
    features = np.concatenate([products, make_features(columns[0]), make_features(columns[1])])
    offsets, width = [cell_count, cell_count + sizes[0]], len(features)
    matrices = [_make_one_hot(codes, factors.values[left] * factors.values[right], cell_count)]
    transforms = [_make_one_hot(np.arange(cell_count), slopes[0] * slopes[1], width)]
    constants = [np.full(cell_count, shifts[0] * shifts[1])]
    for side, other in ((0, 1), (1, 0)):
        if sizes[other] == 1:
            transforms[0] += _make_one_hot(offsets[side] + levels[side], slopes[side] * shifts[other], width)
            matrices.append(_make_one_hot(factors.codes[pair[side]], factors.values[pair[side]], sizes[side]))
            transforms.append(_make_one_hot(offsets[side] + np.arange(sizes[side]), slopes[side], width))
            constants.append(np.full(sizes[side], shifts[side]))
    matrix, transform = sparse.hstack(matrices), sparse.vstack(transforms)
    return Terms.from_group(matrix, features, transform, np.concatenate(constants))


def _make_one_hot(columns: Any, values: Any, width: int) -> Any:
    entries = np.zeros(len(columns)) + values, columns, np.arange(len(columns) + 1)
    return sparse.csr_array(entries, shape=(len(columns), width))


def extract_main_effects(models: PathModels, field_ids: I64) -> PathModels:
    """Move the row and column means of each pair's table of cell coefficients into the main effects.

    Predictions for observed cells are unchanged, and an unobserved cell gets its two main effects.
    """
    features, coefficients = models.features, models.coefficients
    is_categorical, width = np.bincount(field_ids)[field_ids] > 1, len(features)
    products = np.flatnonzero(features["second"] >= 0)
    for side, other in (("first", "second"), ("second", "first")):
        cells = products[is_categorical[features[other][products]]]
        levels, inverse = find_unique(make_features(features[side][cells], field_ids[features[other][cells]]))
        membership = sparse.csr_array((np.ones(len(cells)), (inverse, cells)), shape=(len(levels), width))
        main_effects = _make_one_hot(np.searchsorted(features, make_features(levels["first"])), 1.0, width)
        means = (coefficients @ membership.T) @ sparse.diags_array(1 / np.bincount(inverse))
        coefficients = coefficients + means @ (main_effects - membership)
    return PathModels(features, models.intercepts, coefficients.sorted_indices())
