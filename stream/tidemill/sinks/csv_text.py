"""CSV output with spreadsheet formulas escaped."""

import csv
import io
from collections.abc import Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.csv

from tidemill_models.features.tables import cast_to_string

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"


def write_header(file: BinaryIO, names: Sequence[str]) -> None:
    line = io.StringIO()  # Arrow would quote every name.
    csv.writer(line).writerow(_escape_formulas(pa.array(names, pa.string())).to_pylist())
    file.write(line.getvalue().removesuffix("\r\n").encode() + b"\n")


def write_rows(file: BinaryIO, table: pa.RecordBatch) -> None:
    columns = [_escape_formulas(column) for column in table.columns]
    options = pyarrow.csv.WriteOptions(include_header=False, batch_size=8192)
    pyarrow.csv.write_csv(pa.record_batch(columns, table.schema.names), file, options)


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    if column.type != pa.string() and not pa.types.is_nested(column.type):
        return column
    import pyarrow.compute as pc

    strings = cast_to_string(column)
    is_formula = pc.match_substring_regex(strings, _FORMULA)
    if not is_formula.true_count:
        return strings
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(strings, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", strings, ""), strings)
