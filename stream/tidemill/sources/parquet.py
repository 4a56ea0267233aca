"""The Parquet reader, which decodes one row group at a time."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.sources.columnar import ColumnarReader
from tidemill.sources.parallel import count_decode_threads
from tidemill.sources.parquet_columns import DictionaryColumn, DictionaryDecoder, load_column
from tidemill.sources.stream import BLOCK_BYTES
from tidemill_models.features.tables import build_table

_MAX_CHUNK_CELLS, _MIN_CHUNK_ROWS = 2**20, 24_000
_MIN_DICTIONARY_ROWS = 4096
"""For shorter chunks, a `DictionaryColumn` costs more in calls than it saves."""
_MAX_DICTIONARY_BYTES = 2**26
"""For all the `DictionaryColumn`s of a row group."""
_READ_AHEAD_BYTES = 2**24


class ParquetReader(ColumnarReader):
    """Advances `stream` past each row group that it starts."""

    def _read_chunks(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        source, group_start = self._source, 0
        with (
            pa.OSFile(source) if isinstance(source, str) else nullcontext(pa.PythonFile(source, "r")) as file
        ):
            metadata = pq.read_metadata(file)
            self._check_schema(schema := metadata.schema.to_arrow_schema(), metadata.num_columns)
            self._row_count = metadata.num_rows
            # With no buffer size, Arrow loads every column of a row group entirely, however large the group.
            size = min(2**16, _READ_AHEAD_BYTES // max(1, metadata.num_columns))
            parquet_file = pq.ParquetFile(
                file, metadata=metadata, pre_buffer=False, buffer_size=size, page_checksum_verification=True
            )
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                if group_start + group.num_rows > self._row_index and group.num_columns:
                    last_column = group.column(group.num_columns - 1)
                    column_offset = last_column.dictionary_page_offset or last_column.data_page_offset
                    self._stream.advance_to(column_offset + last_column.total_compressed_size)
                    chunk_start = group_start
                    for table in _read_group(file, parquet_file, schema, index, self._get_chunk_rows(group)):
                        yield chunk_start, table
                        chunk_start += table.num_rows
                group_start += group.num_rows

    def _get_chunk_rows(self, group: pq.RowGroupMetaData) -> int:
        limit_by_bytes = 2 * BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size)
        requested = min(max(self._settings.engine.batch_size, _MIN_CHUNK_ROWS), group.num_rows)
        return int(max(1, min(requested, limit_by_bytes, _MAX_CHUNK_CELLS // group.num_columns)))


def _load_dictionary_columns(
    file: pa.NativeFile, parquet_file: pq.ParquetFile, schema: pa.Schema, group: pq.RowGroupMetaData
) -> dict[int, DictionaryColumn]:
    """Return those that qualify, by column index."""
    columns, max_bytes = {}, _MAX_DICTIONARY_BYTES
    for index, (name, *nested_names) in enumerate(parquet_file.reader.column_paths):
        chunk, is_optional = group.column(index), parquet_file.schema.column(index).max_definition_level > 0
        if nested_names or schema.get_field_index(name) < 0 or chunk.num_values != group.num_rows:
            continue  # A repeated name has no field index.
        if column := load_column(file, chunk, schema.field(name).type, is_optional, max_bytes):
            columns[index], max_bytes = column, max_bytes - column.byte_count
    return columns


def _check_row_count(tables: Iterable[pa.RecordBatch], expected_count: int) -> Iterator[pa.RecordBatch]:
    """Yield `tables`. Arrow reports no error for a page whose corrupt header has another row count."""
    row_count = 0
    for table in tables:
        if (row_count := row_count + table.num_rows) > expected_count:
            break
        yield table
    if row_count != expected_count:
        raise pa.ArrowInvalid(
            f"a row group does not have the {expected_count:,} rows that its metadata gives"
        )


def _read_group(
    file: pa.NativeFile, parquet_file: pq.ParquetFile, schema: pa.Schema, group_index: int, chunk_rows: int
) -> Iterator[pa.RecordBatch]:
    """Yield a row group in chunks. Arrow decodes each column that is not a `DictionaryColumn`."""
    group = parquet_file.metadata.row_group(group_index)
    columns = (
        _load_dictionary_columns(file, parquet_file, schema, group)
        if chunk_rows >= _MIN_DICTIONARY_ROWS
        else {}
    )
    if arrow_indices := [index for index in range(group.num_columns) if index not in columns]:
        use_threads = count_decode_threads() > 1
        tables = parquet_file.reader.iter_batches(chunk_rows, [group_index], arrow_indices, use_threads)
    else:
        starts = range(0, group.num_rows, chunk_rows)
        tables = (build_table([], [], min(chunk_rows, group.num_rows - start)) for start in starts)
    tables = _check_row_count(tables, group.num_rows)
    if not columns:
        yield from tables
        return
    decoder, names = DictionaryDecoder(list(columns.values())), {column.name for column in columns.values()}
    for table in tables:
        decoded, others = iter(decoder.read_rows(table.num_rows)), iter(table.columns)
        yield pa.RecordBatch.from_arrays(
            [next(decoded if name in names else others) for name in schema.names], schema.names
        )
