"""Applies `input.null_values` and `data.dates` to the values of any input, one cell at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tidemill.schema.dates import parse_date_candidates
from tidemill_models.features.parsing import read_column
from tidemill_models.features.tables import build_table, coalesce_columns, get_column_key
from tidemill_models.types import F64


def parse_null_numbers(null_values: Sequence[str] | None) -> F64:
    """Return those of `null_values` that are numbers, such as -999."""
    return read_column(pa.array(null_values, pa.string()))[0] if null_values else np.empty(0)


class ValueNormalizer:
    """Idempotent. `date_orders` and `null_values` are the two settings."""

    def __init__(self, date_orders: Mapping[str, str], null_values: Sequence[str] | None) -> None:
        self._date_orders = {get_column_key(name): order for name, order in date_orders.items()}
        self._null_values, self._null_numbers = null_values, parse_null_numbers(null_values)
        self.is_identity = not date_orders and null_values is None

    def normalize_table(self, table: pa.RecordBatch) -> pa.RecordBatch:
        if self.is_identity:
            return table
        names = table.schema.names
        return build_table(names, list(map(self.normalize_column, names, table)), table.num_rows)

    def normalize_column(self, name: str, column: pa.Array) -> pa.Array:
        if self.is_identity or column.type.num_fields:
            return column
        if self._null_values is not None:
            column = self._replace_nulls(coalesce_columns([column]))
        order = self._date_orders.get(get_column_key(name))
        return _convert_dates(coalesce_columns([column]), order) if order else column

    def _replace_nulls(self, column: pa.Array) -> pa.Array:
        """A default marker that is not listed is put in quotes, so that the encoder reads it as a value."""
        import pyarrow.compute as pc

        numbers, is_marker = read_column(column, with_placeholders=True)
        is_null = np.isin(numbers, self._null_numbers)
        if column.type == pa.string():
            texts = pc.ascii_trim_whitespace(column)
            is_null |= np.asarray(pc.is_in(texts, pa.array(["", *(self._null_values or ())])))
            column = pc.if_else(is_marker, pc.binary_join_element_wise('"', texts, '"', ""), column)
        return pc.if_else(is_null, pa.scalar(None, column.type), column)


def _convert_dates(column: pa.Array, order: str) -> pa.Array:
    times, missing_mask = read_column(column, as_time=True)
    if column.type != pa.string() or not (np.isnan(times) & ~missing_mask).any():
        return column
    encoded = column.dictionary_encode()
    dates = [parse_date_candidates(cell).get(order, cell) for cell in encoded.dictionary.to_pylist()]
    return pa.array(dates, pa.string()).take(encoded.indices)
