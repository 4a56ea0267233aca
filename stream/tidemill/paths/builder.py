"""Builds a dataset in one pass and bounded memory, from all rows, their sufficient statistics or a sample."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from tidemill.errors import TidemillError, UsageError
from tidemill.paths.dataset import (
    NO_ROWS_MESSAGE,
    Dataset,
    LabelledRows,
    compute_ranges,
    count_cells,
    draw_fold_uniforms,
    get_fold_count,
    get_loss,
)
from tidemill.paths.sample import CellSample, Pilot
from tidemill.paths.vocabulary import Vocabulary
from tidemill.schema.encoding import get_encoder_options
from tidemill.settings import Settings
from tidemill_models.paths.losses import Response
from tidemill_models.paths.moments import MAX_FEATURES, Moments
from tidemill_models.types import F64

_MIN_SAMPLE_ROWS = 10


class TrainingData(NamedTuple):
    dataset: Dataset
    method: Literal["exact", "one-pass", "sample"]
    row_count: int
    """The number of input rows that `dataset` contains or summarises."""
    notes: list[str]


class SufficientStatistics:
    """Accumulates the moments of at most `max_features`, in chunks of at least `chunk_cells` values."""

    def __init__(
        self, settings: Settings, chunk_cells: int = 1_000_000, max_features: int = MAX_FEATURES
    ) -> None:
        self._settings, self._chunk_cells, self._max_features = settings, chunk_cells, max_features
        self._weight_sum = self._squared_weight_sum = 0.0
        self._vocabulary, self._moments = Vocabulary([]), Moments(get_fold_count(settings))
        self._buffer: list[LabelledRows] = []
        self._buffered_cells = 0
        self._ranges = np.empty((0, 2))
        self.unsupported_reason = None
        self.oversized_vocabulary: Vocabulary | None = None
        """The vocabulary that exceeded `max_features`, if one has."""
        if settings.path.terms in ("additive", "interactions") or settings.features.crosses:
            self.unsupported_reason = "curves and interactions have no sufficient statistics"
        elif settings.path.bootstrap:
            self.unsupported_reason = "path.bootstrap resamples rows"

    def add_rows(self, rows: LabelledRows) -> None:
        if self.unsupported_reason is None:
            self._buffer.append(rows)
            self._buffered_cells += rows.table.num_rows * (rows.table.num_columns + 1)
            if self._buffered_cells >= self._chunk_cells:
                self._flush_buffer()

    def build_dataset(self) -> Dataset | None:
        """Return pseudo-rows with the moments of all added rows, or None if `unsupported_reason` is set."""
        self._flush_buffer()
        if self.unsupported_reason:
            return None
        matrix, labels, weights, folds = self._moments.to_pseudo_rows()
        vocabulary = self._vocabulary.impute_means(matrix, weights)
        response = Response("squared", labels, weights)
        row_count = self._weight_sum**2 / self._squared_weight_sum
        return Dataset(vocabulary, sparse.csc_array(matrix), response, folds, self._ranges, row_count)

    def compute_moments(self) -> tuple[Vocabulary, F64, F64] | None:
        """Return the features, means and covariances of a single fold, or None as `build_dataset` does."""
        self._flush_buffer()
        if self.unsupported_reason:
            return None
        means, covariance = self._moments.get_moments(0)
        # Imputation is linear in the features. Only the first row has weight, so it supplies the means.
        weights = np.eye(1, len(means) + 1)[0]
        for _ in range(2):
            rows = np.vstack([means, covariance.T])
            vocabulary, covariance = self._vocabulary.impute_means(rows, weights), rows[1:]
        return vocabulary, rows[0], covariance

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        rows, self._buffer, self._buffered_cells = LabelledRows.concatenate(self._buffer), [], 0
        options = get_encoder_options(self._settings)
        vocabulary, matrix = self._vocabulary.build_extension(rows.table, rows.weights, options)
        if len(vocabulary) + vocabulary.rare_count > self._max_features:
            self.unsupported_reason = f"there are more than {self._max_features:,} features"
            self.oversized_vocabulary = vocabulary
            return
        if len(vocabulary) > len(self._vocabulary):
            # Earlier rows lacked a new column. A known column's new feature was 0, even `is missing`.
            is_new_column = vocabulary.column_indices >= len(self._vocabulary.columns)
            fill_values = vocabulary.get_empty_row() * is_new_column
            self._moments.expand_features(self._vocabulary.get_indices_in(vocabulary), fill_values)
        # An extension keeps the index of each known column.
        ranges = compute_ranges(vocabulary, matrix)
        known = ranges[: len(self._ranges)]
        known[:, 0] = np.minimum(known[:, 0], self._ranges[:, 0])
        known[:, 1] = np.maximum(known[:, 1], self._ranges[:, 1])
        self._vocabulary, self._ranges = vocabulary, ranges
        folds = draw_fold_uniforms(rows.positions, self._settings) * get_fold_count(self._settings)
        self._moments.add_rows(matrix, rows.labels, rows.weights, folds.astype(np.int64))
        self._weight_sum += float(rows.weights.sum())
        self._squared_weight_sum += float(np.sum(rows.weights**2))


class DatasetBuilder:
    """Buffers rows up to `path.max_cells`, then switches to sufficient statistics or a weighted sample."""

    def __init__(self, settings: Settings) -> None:
        self._settings, is_binary = settings, get_loss(settings) != "squared"
        self._text_keys = get_encoder_options(settings).text
        self._buffer: list[LabelledRows] = []
        self._row_count = self._cell_count = 0
        self._sample = CellSample(settings, settings.path.max_cells, local=is_binary)
        self._pilot: Pilot | None = None
        self._statistics = None if is_binary else SufficientStatistics(settings)

    def add_rows(self, rows: LabelledRows) -> None:
        if len(rows.labels) == 0:
            return
        self._row_count += len(rows.labels)
        self._buffer.append(rows)
        if not self._has_overflowed:
            self._cell_count += int(count_cells(rows.table, self._text_keys).sum())
        if self._has_overflowed:
            self._buffer.reverse()
            while self._buffer:
                self._summarise_rows(self._buffer.pop())

    def build_training_data(self) -> TrainingData:
        """Build the dataset and release the buffers, to free memory for the fit. Call it once."""
        if not self._row_count:
            raise TidemillError(NO_ROWS_MESSAGE)
        if not self._has_overflowed:
            rows, self._buffer = LabelledRows.concatenate(self._buffer), []
            return TrainingData(self._encode_rows(rows), "exact", self._row_count, [])
        if self._statistics and (dataset := self._statistics.build_dataset()):
            return TrainingData(dataset, "one-pass", self._row_count, [])
        self._pilot = None
        rows = self._sample.get_rows()
        del self._sample
        if len(rows.labels) < min(_MIN_SAMPLE_ROWS, self._row_count):
            raise UsageError(
                f"Only {len(rows.labels)} of the {self._row_count:,} rows fit in path.max_cells="
                f"{self._settings.path.max_cells}. Raise it, or remove columns with data.ignore."
            )
        kind = "uniform" if self._statistics else "local case-control"
        reason = f", and {self._statistics.unsupported_reason}" if self._statistics else ""
        note = (
            f"Fitted on a weighted {kind} sample of {len(rows.labels):,} of the {self._row_count:,} rows: "
            f"they exceed path.max_cells{reason}."
        )
        return TrainingData(self._encode_rows(rows), "sample", len(rows.labels), [note])

    @property
    def _has_overflowed(self) -> bool:
        return self._cell_count > self._settings.path.max_cells

    def _summarise_rows(self, rows: LabelledRows) -> None:
        if self._statistics:
            self._statistics.add_rows(rows)
            # The sample is the fallback if later rows take the feature count over MAX_FEATURES.
            self._sample.update(rows)
        else:
            self._pilot = self._pilot or Pilot(self._settings)
            self._sample.update(*self._pilot.predict_and_learn(rows))

    def _encode_rows(self, rows: LabelledRows) -> Dataset:
        return Dataset.from_table(
            rows.table, rows.labels, rows.weights, self._settings, sampled=self._has_overflowed
        )
