"""Converts hashed sparse rows to the fixed-width dense input of an external estimator."""

import logging
from typing import NamedTuple

import numpy as np

from tidemill_models.features.encoder import Encoder
from tidemill_models.features.rows import SparseRows
from tidemill_models.types import F32, F64, I64, U32, Bools, State

log = logging.getLogger(__name__)

WARMUP_ROW_COUNT = 100
_WARMUP_MIN_OCCURRENCES = 3
_MIN_OCCURRENCES = 10
_EPOCH_ROW_COUNT = 1000
_MAX_CANDIDATES = 100_000


class DenseRows(NamedTuple):
    """`values` of shape (rows, width), and the number of columns in use before and after each row."""

    values: F64
    widths_before: I64
    widths_after: I64


class _Entries(NamedTuple):
    rows: I64
    hashes: U32
    values: F32
    is_numeric: Bools


class DenseVectorizer:
    """Permanently assigns one of `width` columns to each numeric feature and each frequent other feature.

    A tree can split on a category only if it also sees the zeros, so rows must be dense, and so narrow.
    """

    def __init__(self, width: int, encoder: Encoder) -> None:
        self.width, self._encoder = width, encoder
        self.feature_hashes: list[int] = []
        self._occurrence_counts: dict[int, int] = {}
        self._trained_row_count = self._epoch = 0

    def transform(self, rows: SparseRows, train_mask: Bools) -> DenseRows:
        """Densify `rows`. Only the rows in `train_mask` count towards assigning new columns."""
        entries, initial_width = self._extract_entries(rows), len(self.feature_hashes)
        can_assign = initial_width < self.width and train_mask.any()
        assignment_rows = self._assign_columns(entries, train_mask) if can_assign else []
        self._trained_row_count += int(np.count_nonzero(train_mask))
        row_indices, hashes = np.arange(len(train_mask)), np.array(self.feature_hashes, np.uint32)
        order, is_assigned = np.argsort(hashes), np.isin(entries.hashes, hashes)
        columns = order[np.searchsorted(hashes, entries.hashes[is_assigned], sorter=order)]
        values = np.zeros((len(train_mask), self.width))
        np.add.at(values, (entries.rows[is_assigned], columns), entries.values[is_assigned].astype(float))
        before, after = (initial_width + np.searchsorted(assignment_rows, row_indices + i) for i in (0, 1))
        values[np.arange(self.width) >= after[:, None]] = 0
        return DenseRows(values, before, after)

    def get_state(self) -> State:
        return {
            "keys": list(self.feature_hashes),
            "counts": np.array(list(self._occurrence_counts.items()), np.int64).reshape(-1, 2),
            "lessons": self._trained_row_count,
            "epoch": self._epoch,
        }

    def set_state(self, state: State) -> None:
        self.feature_hashes, self._occurrence_counts = list(state["keys"]), dict(state["counts"].tolist())
        self._trained_row_count, self._epoch = state["lessons"], state["epoch"]

    def _extract_entries(self, rows: SparseRows) -> _Entries:
        """Drop the two spline knots that the encoder emits after each number: only linear models use them."""
        starts, ends, hashes, values = rows.compact()
        row_indices = np.repeat(np.arange(len(starts)), ends - starts)
        is_numeric = np.isin(hashes, self._encoder.columns["seed"].astype(np.uint32))
        mask = np.ones(len(hashes), bool)
        if self._encoder.options.additive:
            mask[1:] &= ~is_numeric[:-1]
            mask[2:] &= ~is_numeric[:-2]
        return _Entries(row_indices[mask], hashes[mask], values[mask], is_numeric[mask])

    def _assign_columns(self, entries: _Entries, train_mask: Bools) -> list[int]:
        """Assign columns to the features that qualify, and return the row index of each assignment."""
        is_candidate = train_mask[entries.rows] & ~np.isin(entries.hashes, self.feature_hashes)
        rows = entries.rows[is_candidate]
        positions = (self._trained_row_count + np.cumsum(train_mask) - 1)[rows]
        # A row with more numbers than columns must not take them all, unless those numbers recur.
        fits_row = np.bincount(entries.rows, entries.is_numeric)[rows] <= self.width
        arrays = rows, positions, entries.hashes[is_candidate], entries.is_numeric[is_candidate] & fits_row
        assignment_rows: dict[int, int] = {}
        for row, position, feature_hash, is_numeric in zip(*map(np.ndarray.tolist, arrays), strict=True):
            if feature_hash in assignment_rows:
                continue
            if position // _EPOCH_ROW_COUNT != self._epoch:
                self._epoch, self._occurrence_counts = position // _EPOCH_ROW_COUNT, {}
            count = self._occurrence_counts.pop(feature_hash, 0) + 1
            required_count = _WARMUP_MIN_OCCURRENCES if position < WARMUP_ROW_COUNT else _MIN_OCCURRENCES
            has_reserve = position < WARMUP_ROW_COUNT or 2 * len(self.feature_hashes) < self.width
            if (is_numeric and has_reserve) or count == required_count:
                assignment_rows[feature_hash] = row
                self.feature_hashes.append(feature_hash)
                if len(self.feature_hashes) == self.width:
                    log.warning("All %d of model.inputs are in use. New features are ignored.", self.width)
                    self._occurrence_counts = {}
                    break
            elif len(self._occurrence_counts) < _MAX_CANDIDATES:
                self._occurrence_counts[feature_hash] = count
        return list(assignment_rows.values())
