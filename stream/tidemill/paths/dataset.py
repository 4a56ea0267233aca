"""Labelled table rows, and their encoding as the matrix, response and folds of a fit."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tidemill.errors import TidemillError, UsageError
from tidemill.paths.vocabulary import RARE_COUNT, Vocabulary
from tidemill.schema.encoding import get_encoder_options
from tidemill.settings import Settings
from tidemill_models.features.options import is_listed_column
from tidemill_models.features.rows import Kind
from tidemill_models.features.tables import concatenate_tables, get_column_key, take_rows
from tidemill_models.paths.features import InputMatrix, densify_column, evaluate_features, make_features
from tidemill_models.paths.losses import Loss, Response
from tidemill_models.randomness import draw_uniforms
from tidemill_models.types import F64, I64, Bools

NO_ROWS_MESSAGE = "There is no labelled row to fit."
_LOSSES: dict[str, Loss] = {"logistic": "logistic", "linear": "squared", "svm": "hinge"}
_FOLD_SEED_MASK = 0x666F6C64
"""XORed into the seed, so that a row's fold is independent of whether it was sampled."""
_MIN_CELLS_PER_ROW = 10
"""The solver's per-row arrays take about as much memory as this many values."""
_BYTES_PER_CELL = 64
_BYTES_PER_TEXT_FEATURE = 3


class LabelledRows(NamedTuple):
    """A canonical table of input columns, with each row's stream position, label and weight."""

    table: pa.RecordBatch
    positions: I64
    labels: F64
    weights: F64

    @staticmethod
    def concatenate(chunks: Sequence["LabelledRows"]) -> "LabelledRows":
        tables, *arrays = zip(*chunks, strict=True)
        return LabelledRows(concatenate_tables(tables), *map(np.concatenate, arrays))

    def filter_rows(self, row_mask: Bools) -> "LabelledRows":
        if row_mask.all():
            return self
        rows = np.flatnonzero(row_mask)
        table = take_rows(self.table, rows)
        return LabelledRows(table, self.positions[rows], self.labels[rows], self.weights[rows])


def count_cells(table: pa.RecordBatch, text_keys: Collection[str]) -> I64:
    """Return each row's cost against `path.max_cells`. Lists and strings count by their length."""
    counts = np.full(table.num_rows, table.num_columns)
    for name, column in zip(table.schema.names, table, strict=True):
        if column.type.num_fields:
            counts += np.diff(column.offsets.to_numpy())
        elif column.type == pa.string():
            unit = (
                _BYTES_PER_TEXT_FEATURE
                if is_listed_column(get_column_key(name), text_keys)
                else _BYTES_PER_CELL
            )
            counts += pc.binary_length(column).fill_null(0).to_numpy() // unit
    return np.maximum(counts, _MIN_CELLS_PER_ROW)


def get_loss(settings: Settings) -> Loss:
    """Return the loss of `model.kind`, or raise `UsageError` if `settings.path` cannot fit it."""
    kind, path = settings.model.kind, settings.path
    if kind not in _LOSSES:
        raise UsageError(f"A path needs model.kind=logistic, linear or svm, not {kind}.")
    if path.terms == "subsets" and kind != "linear":
        raise UsageError(f"path.terms=subsets needs squared loss: set model.kind=linear, not {kind}.")
    if kind == "svm" and (path.choose in ("aic", "bic") or path.combine == "consensus"):
        raise UsageError(
            "model.kind=svm has no likelihood, which path.choose=aic or bic and path.combine=consensus need."
        )
    return _LOSSES[kind]


def get_fold_count(settings: Settings) -> int:
    return settings.path.parts or max(settings.path.folds, 1)


def draw_fold_uniforms(positions: I64, settings: Settings) -> F64:
    return draw_uniforms(settings.engine.seed ^ _FOLD_SEED_MASK, positions)


def compute_ranges(vocabulary: Vocabulary, matrix: Any) -> F64:
    """Return the minimum and maximum in `matrix` of each numeric column, with shape (columns, 2).

    The range of any other column, and of a sensitive one, is NaN.
    """
    ranges = np.full((len(vocabulary.columns), 2), np.nan)
    for index in np.flatnonzero(vocabulary.get_numeric_mask() & ~vocabulary.get_sensitive_mask()).tolist():
        values = densify_column(matrix, index)
        ranges[vocabulary.column_indices[index]] = values.min(), values.max()
    return ranges


class Dataset(NamedTuple):
    """A CSC `matrix` of shape (rows, len(vocabulary)), with each row's response and fold."""

    vocabulary: Vocabulary
    matrix: Any
    response: Response
    folds: I64
    ranges: F64
    """`compute_ranges` of the input rows, which pseudo-rows in `matrix` would not reproduce."""
    effective_row_count: float | None = None
    """For pseudo-rows, the effective sample size of the input rows."""

    @staticmethod
    def from_table(
        table: pa.RecordBatch, labels: F64, weights: F64, settings: Settings, *, sampled: bool = False
    ) -> "Dataset":
        """Encode every column of canonical `table`. If `sampled`, `weights` include inverse probabilities."""
        if (row_count := len(labels)) == 0:
            raise TidemillError(NO_ROWS_MESSAGE)
        unsampled_weight = float(np.average(weights, weights=weights) - weights.min()) if sampled else 0.0
        response = Response(get_loss(settings), labels, weights, unsampled_weight)
        # Folds have equal sizes, and are stratified by label for 0/1 labels.
        strata = labels if response.loss != "squared" else np.zeros(row_count)
        ranks, indices = np.empty(row_count, np.int64), np.arange(row_count)
        ranks[np.lexsort((draw_fold_uniforms(indices, settings), strata))] = indices
        vocabulary, matrix = Vocabulary.from_table(table, weights, get_encoder_options(settings))
        folds = ranks % get_fold_count(settings)
        return Dataset(vocabulary, matrix, response, folds, compute_ranges(vocabulary, matrix))

    def validate(self, settings: Settings) -> None:
        """Raise `TidemillError` if the rows cannot be fitted under `settings`."""
        labels = self.response.labels[self.response.weights > 0]
        if len(labels) == 0:
            raise TidemillError(NO_ROWS_MESSAGE)
        if np.ptp(labels) == 0:
            raise TidemillError("Every row has the same label, so there is nothing to fit.")
        if len(self.vocabulary) == 0 and (rare_count := self.vocabulary.rare_count):
            raise TidemillError(
                f"All {rare_count:,} features are in {RARE_COUNT} rows or fewer, so none is left to learn "
                "from. Remove identifier columns with data.ignore, or raise path.max_cells."
            )
        if len(self.vocabulary) == 0:
            raise TidemillError("No column is left to learn from. See data.features and data.ignore.")
        if settings.path.parts and len(labels) < 2 * settings.path.parts:
            raise UsageError(f"{len(labels)} rows are too few for path.parts={settings.path.parts}.")

    def build_inputs(self, settings: Settings) -> tuple[InputMatrix, Any]:
        """Return the solver's input, including `features.crosses`, and each column's `FEATURE` record."""
        vocabulary, terms, crosses = self.vocabulary, settings.path.terms, settings.features.crosses
        is_numeric = vocabulary.get_numeric_mask() & ~vocabulary.get_sensitive_mask()
        matrices, features = [self.matrix], [make_features(np.arange(len(vocabulary)))]
        fields = [self._group_by_column() if terms == "groups" else self._group_categories()]
        for left, right in [] if terms == "interactions" else crosses:
            features.append(self._cross_columns(left, right, settings.path.max_cells // len(crosses)))
            matrices.append(evaluate_features(self.matrix, features[-1]))
            fields.append(np.full(len(features[-1]), -len(fields)))
        matrix = sparse.hstack(matrices, format="csc") if len(matrices) > 1 else self.matrix
        field_ids = np.unique(np.concatenate(fields), return_inverse=True)[1]
        is_numeric = np.pad(is_numeric, (0, len(field_ids) - len(is_numeric)))
        return InputMatrix(matrix, field_ids, is_numeric), np.concatenate(features)

    def _group_by_column(self) -> I64:
        """Assign one field ID per column. A sparse column gets one per namespace, or else per name."""
        vocabulary = self.vocabulary
        namespaces = pc.replace_substring_regex(vocabulary.suffixes, r"\^.*", "^").dictionary_encode().indices
        is_sparse = vocabulary.expand_mask([column.kind == Kind.SPARSE for column in vocabulary.columns])
        return np.asarray(vocabulary.column_indices * len(vocabulary) + namespaces.to_numpy() * is_sparse)

    def _group_categories(self) -> I64:
        """Assign one field ID per categorical column, and one to every other feature."""
        vocabulary = self.vocabulary
        is_category = vocabulary.expand_mask([column.kind == Kind.CATEGORY for column in vocabulary.columns])
        column_starts = np.searchsorted(vocabulary.column_indices, vocabulary.column_indices)
        return np.where(is_category, column_starts, np.arange(len(vocabulary)))

    def _cross_columns(self, left: str, right: str, max_cells: int) -> Any:
        """Return the products of the features of columns `left` and `right` that occur in some row."""
        keys, names = [get_column_key(column.name) for column in self.vocabulary.columns], (left, right)
        masks = (self.vocabulary.expand_mask([key == get_column_key(name) for key in keys]) for name in names)
        indices = [np.flatnonzero(mask) for mask in masks]
        left_nonzero, right_nonzero = (self.matrix[:, columns].astype(np.bool_) for columns in indices)
        if left_nonzero.sum(axis=1) @ right_nonzero.sum(axis=1) > max_cells:
            raise UsageError(
                f"The cross of {left} and {right} has over {max_cells:,} values. "
                "Remove it from features.crosses, or raise path.max_cells."
            )
        first, second = (left_nonzero.T @ right_nonzero).tocsr().sorted_indices().nonzero()
        return make_features(indices[0][first], indices[1][second])
