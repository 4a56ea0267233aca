"""The input matrix of a fit, the features derived from it, and models expressed in those features."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tidemill_models.jit import kernel
from tidemill_models.paths.design import Design
from tidemill_models.types import F64, I32, I64, Bools

FEATURE = np.dtype([("first", np.int64), ("second", np.int64), ("knot", np.float64)])
"""Input column `first`: as a main effect, times column `second`, or as the spline basis at `knot`."""

MAIN_EFFECT, CURVE = -1, -2
"""The values of `second` that are not column indices."""

_CscArrays = tuple[F64, I32, I64]


class InputMatrix(NamedTuple):
    """A SciPy CSC matrix of shape (rows, columns), with metadata for each column."""

    matrix: Any
    field_ids: I64
    """The group lasso selects columns with the same field ID together."""
    is_numeric: Bools
    """The columns that may get a curve or a numeric interaction. Each is the only column of its field."""

    @staticmethod
    def from_matrix(matrix: Any, field_ids: Any = None) -> "InputMatrix":
        """Convert a dense or sparse `matrix`. Without `field_ids`, each column is a numeric field."""
        matrix = sparse.csc_array(matrix, dtype=np.float64)
        matrix.sum_duplicates()
        field_ids = np.arange(matrix.shape[1]) if field_ids is None else np.asarray(field_ids, np.int64)
        return InputMatrix(matrix, field_ids, np.bincount(field_ids)[field_ids] == 1)

    def take_rows(self, row_indices: I64) -> "InputMatrix":
        return self._replace(matrix=self.matrix[row_indices].sorted_indices())


class PathModels(NamedTuple):
    """One model per penalty, on the scale of the inputs."""

    features: Any
    intercepts: F64
    coefficients: Any
    """A CSR matrix of shape (penalties, features)."""

    def get_model(self, index: int) -> tuple[Any, F64]:
        """Return the active features and coefficients of model `index`, with all knots of an active curve."""
        coefficients = self.coefficients[[index]].toarray()[0]
        first, is_curve = self.features["first"], self.features["second"] == CURVE
        is_active = (coefficients != 0) | (is_curve & np.isin(first, first[is_curve & (coefficients != 0)]))
        return self.features[is_active], coefficients[is_active]

    def compute_margins(self, matrix: Any, index: int) -> F64:
        """Return the margin of model `index` for each row of CSC `matrix`."""
        features, coefficients = self.get_model(index)
        return np.asarray(self.intercepts[index] + evaluate_features(matrix, features) @ coefficients)


class InputScales(NamedTuple):
    """The root mean square of each input column about its centre, to compare coefficients across units."""

    centres: F64
    """The mean of a numeric column, and 0 (absent) for any other."""
    scales: F64

    @staticmethod
    def from_matrix(matrix: Any, weights: F64, is_numeric: Bools) -> "InputScales":
        weights = weights / weights.sum()
        means, variances = weights @ matrix, Design.from_csc(matrix).compute_variances(weights)
        mean_squares = np.where(is_numeric, variances, variances + means**2)
        return InputScales(np.where(is_numeric, means, 0), np.sqrt(mean_squares))

    def get_feature_scales(self, features: Any) -> F64:
        """Return the scale of each of `features`: a product for an interaction, 1 for a curve's knot."""
        first, second = features["first"], features["second"]
        second_scales = np.where(second >= 0, self.scales[np.maximum(second, 0)], 1)
        return np.where(second == CURVE, 1, self.scales[first] * second_scales)

    def centre_main_effects(self, models: PathModels) -> PathModels:
        """Evaluate each main effect with the columns it interacts with at their centres. For display only."""
        features = models.features
        products = np.flatnonzero(features["second"] >= 0)
        if len(products) == 0:
            return models
        first, second = features["first"][products], features["second"][products]
        merged, indices = find_unique(np.concatenate([features, make_features(first), make_features(second)]))
        multipliers = np.concatenate([np.ones(len(features)), self.centres[second], self.centres[first]])
        sources = np.concatenate([np.arange(len(features)), products, products])
        transform = sparse.csr_array((multipliers, (sources, indices)), (len(features), len(merged)))
        return PathModels(merged, models.intercepts, (models.coefficients @ transform).sorted_indices())


def densify_column(csc_matrix: Any, index: int) -> F64:
    entries = slice(csc_matrix.indptr[index], csc_matrix.indptr[index + 1])
    values = np.zeros(csc_matrix.shape[0])
    values[csc_matrix.indices[entries]] = csc_matrix.data[entries]
    return values


def make_features(first: Any, second: Any = MAIN_EFFECT, knot: Any = 0.0) -> Any:
    """Broadcast `first`, `second` and `knot` into a 1-D array of `FEATURE` records."""
    features = np.zeros(np.broadcast(first, second, knot).size, FEATURE)
    features["first"], features["second"], features["knot"] = first, second, knot
    return features


def find_unique(features: Any) -> tuple[Any, I64]:
    """Return the sorted unique `features` and the inverse indices, like `np.unique`."""
    order = np.lexsort((features["knot"], features["second"], features["first"]))
    sorted_features = features[order]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = sorted_features[1:] != sorted_features[:-1]
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return sorted_features[is_first], inverse


def reindex_columns(matrix: Any, new_indices: I64, column_count: int) -> Any:
    """Return a copy of CSR `matrix` with column `i` at `new_indices[i]`. Colliding columns are summed."""
    entries = matrix.data.copy(), new_indices.astype(np.int32)[matrix.indices], matrix.indptr.copy()
    reindexed = sparse.csr_array(entries, shape=(matrix.shape[0], column_count))
    reindexed.sum_duplicates()
    return reindexed


def evaluate_features(matrix: Any, features: Any) -> Any:
    """Map CSC `matrix` to CSC shape (rows, features). A curve needs all its knots, adjacent and ascending."""
    first, second = features["first"], features["second"]
    main_effects, products = np.flatnonzero(second == MAIN_EFFECT), np.flatnonzero(second >= 0)
    indices, blocks = [main_effects], [matrix[:, first[main_effects]]]
    if len(products):
        indices.append(products)
        blocks.append(_multiply_columns(matrix, first[products], second[products]))
    for column in np.unique(first[second == CURVE]):
        indices.append(np.flatnonzero((second == CURVE) & (first == column)))
        blocks.append(build_spline_basis(densify_column(matrix, column), features["knot"][indices[-1]]))
    if len(blocks) == 1:
        return blocks[0]
    return sparse.hstack(blocks, format="csc")[:, np.argsort(np.concatenate(indices))]


def build_spline_basis(values: F64, knots: F64) -> Any:
    """Return the linear spline basis, CSC shape (values, knots). It is constant beyond the outer knots."""
    position = np.interp(values, knots, np.arange(len(knots)))
    left = np.minimum(position.astype(np.int64), len(knots) - 2)
    weights = np.column_stack([left + 1 - position, position - left]).ravel()
    columns = np.column_stack([left, left + 1]).ravel()
    offsets = 2 * np.arange(len(values) + 1)
    return sparse.csr_array((weights, columns, offsets), shape=(len(values), len(knots))).tocsc()


def _multiply_columns(matrix: Any, left: I64, right: I64) -> Any:
    """Return `matrix[:, left] * matrix[:, right]`. SciPy would first copy each column once per pair."""
    source = matrix.data, matrix.indices.astype(np.int32, copy=False), matrix.indptr.astype(np.int64)
    offsets, row_count = np.zeros(len(left) + 1, np.int64), matrix.shape[0]
    _fill_products(source, row_count, left, right, (np.empty(0), np.empty(0, np.int32), offsets))
    output = np.empty(offsets[-1]), np.empty(offsets[-1], np.int32), offsets
    _fill_products(source, row_count, left, right, output)
    return sparse.csc_array(output, shape=(row_count, len(left)))


@kernel
def _fill_products(source: _CscArrays, row_count: int, left: I64, right: I64, output: _CscArrays) -> None:
    """If the values and rows of `output` are empty, fill only its offsets."""
    values, rows, offsets = source
    output_values, output_rows, output_offsets = output
    dense_left, count = np.zeros(row_count), 0
    for pair in range(len(left)):
        if pair == 0 or left[pair] != left[pair - 1]:
            for entry in range(offsets[left[pair - 1]], offsets[left[pair - 1] + 1]):
                dense_left[rows[entry]] = 0.0
            for entry in range(offsets[left[pair]], offsets[left[pair] + 1]):
                dense_left[rows[entry]] = values[entry]
        for entry in range(offsets[right[pair]], offsets[right[pair] + 1]):
            row = rows[entry]
            if dense_left[row] != 0:
                if len(output_rows):
                    output_rows[count], output_values[count] = row, dense_left[row] * values[entry]
                count += 1
        output_offsets[pair + 1] = count
