"""The admission and eviction policy of a full column table. It depends only on the rows and their order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features.parsing import read_column
from tidemill_models.types import I64

MAX_COLUMNS = 20_000
"""While the table is full, the values of any further columns are counted and dropped."""
EVICTION_INTERVAL = 256
"""A full table evicts before each row whose stream position is a multiple of this."""

_EVICTED_FRACTION = 0.25
_MAX_EVICTED_FREQUENCY = 0.25


def select_evicted_columns(columns: Any, identities: Sequence[str], position: int) -> I64:
    """Return the indices of the columns with values in the lowest fraction of the rows since their first."""
    frequencies = columns["present_count"] / np.maximum(position - columns["first_row"], 1)
    keys = list(zip(frequencies.tolist(), identities, strict=True))
    candidates = sorted(np.flatnonzero(frequencies <= _MAX_EVICTED_FREQUENCY).tolist(), key=keys.__getitem__)
    return np.array(candidates[: int(len(columns) * _EVICTED_FRACTION)], np.int64)


def find_value_rows(column: pa.Array) -> I64:
    """Return the indices of the rows of `column` that the encoder does not read as missing."""
    if column.null_count == len(column):
        return np.zeros(0, np.int64)
    is_missing = np.asarray(column.is_null()) if column.type.num_fields else read_column(column)[1]
    return np.flatnonzero(~is_missing)


def count_list_values(record: Any, column: pa.Array, position: int) -> None:
    """Count the non-null rows of a list or map `column` in its `COLUMN` record, as kernels do for scalars."""
    if value_count := len(column) - column.null_count:
        if not record["present_count"]:
            record["first_row"] = position + find_value_rows(column)[0]
        record["present_count"] += value_count
        record["mostly_missing"] = 1  # A list has no missing indicator.
