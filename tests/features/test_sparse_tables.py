"""Concatenation of tables with different columns."""

import numpy as np
import pyarrow as pa

from tidemill_models.features.sparse_tables import concatenate_and_pack, count_row_values, unpack_columns
from tidemill_models.features.tables import concatenate_tables
from tidemill_models.sampling.reservoir import Reservoir


def test_packed_columns_keep_their_values_and_types():
    narrow = pa.record_batch({"x": np.arange(1000), "\x00packed": ["text"] * 1000})
    values = {"integer": [2**60], "float": [0.1], "text": ['"é'], "tags[]": [["a", None]], "mixed": [7.0]}
    wide = pa.record_batch(values | {f"field{index}": [index] for index in range(600)})
    tables = [narrow, wide, pa.record_batch({"mixed": ["a"]})]
    packed, expected = concatenate_and_pack(tables), concatenate_tables(tables)
    assert packed.num_columns == 2
    assert count_row_values(packed).tolist() == [2] * 1000 + [605, 1]
    table, remainder = unpack_columns(packed)
    assert remainder is None
    assert table.select(expected.schema.names).equals(expected)


def test_a_sample_of_rows_with_unique_field_names_is_proportional_to_its_values():
    sample = Reservoir(10_000, max_cells=4000, local=False)
    for start in range(0, 3000, 50):
        rows, ones = np.arange(start, start + 50), np.ones(50)
        columns = {f"field{row}": pa.array(rows, mask=rows != row) for row in rows}
        sample.add_rows(pa.record_batch({"x": rows} | columns), rows, ones, ones, ones)
    table = sample.get_state()["table"]
    assert table.num_rows == 2000
    assert table.nbytes < 100 * table.num_rows
