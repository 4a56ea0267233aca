"""A directory of Parquet part files that reads as one table and can be truncated to any row."""

import contextlib
import logging
import re
from collections.abc import Generator

import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.store.directory import RunDirectory
from tidemill_models.features.tables import cast_to_string

logger = logging.getLogger(__name__)

_PART_NAME = re.compile(r"part-(\d+)\.parquet")
_MAX_ROW_GROUP_BYTES = 16 << 20
_MAX_BUFFERED_TABLES = 256


class ParquetSink:
    """Appends rows to the subdirectory `name`, after truncating it to the `row_count` of an earlier `commit`.

    Each part is named after its first row index and appears atomically at a `commit`. A part with fewer than
    `row_group_size` rows is rewritten with the following rows, so frequent commits create few files.
    """

    def __init__(
        self, run_directory: RunDirectory, name: str, row_count: int, row_group_size: int = 65_536
    ) -> None:
        self._run_directory, self._name, self._row_group_size = run_directory, name, row_group_size
        self._row_count = self._committed_count = self._part_start = row_count
        self._schema = pa.schema([])
        self._buffer: list[pa.Table] = []
        self._buffered_rows = self._buffered_bytes = 0
        self._transaction: Generator[pq.ParquetWriter] | None = None
        run_directory.create_directory(name)
        self._truncate_parts()

    def write(self, batch: pa.RecordBatch | None) -> None:
        if batch is None or not batch.num_rows:
            return
        table = pa.Table.from_batches([batch])
        if table.schema != self._schema:
            self._widen_schema(table.schema)
            table = _cast_table(table, self._schema)
        self._row_count += table.num_rows
        self._append_to_buffer(table)
        if self._buffered_rows >= self._row_group_size or self._buffered_bytes >= _MAX_ROW_GROUP_BYTES:
            self._write_buffer()
            self._clear_buffer()

    def commit(self) -> int:
        """Make the rows durable and visible, and return the total row count."""
        if self._row_count > self._committed_count:
            has_full_row_group = self._transaction is not None
            next(self._write_buffer(), None)
            self._transaction, self._committed_count = None, self._row_count
            if has_full_row_group:
                self._clear_buffer()
                self._part_start = self._row_count
        return self._row_count

    def abort(self) -> None:
        """Discard the uncommitted part file."""
        if self._transaction:
            with contextlib.suppress(OSError):
                self._transaction.close()

    def _append_to_buffer(self, table: pa.Table) -> None:
        self._buffer.append(table)
        self._buffered_rows += table.num_rows
        self._buffered_bytes += table.nbytes
        if len(self._buffer) >= _MAX_BUFFERED_TABLES:
            self._buffer = [pa.concat_tables(self._buffer).combine_chunks()]

    def _write_buffer(self) -> Generator[pq.ParquetWriter]:
        """Write the buffer in the open transaction, starting one if necessary, and return the transaction."""
        if self._transaction is None:
            transaction = self._write_part(self._part_start)
            self._writer, self._transaction = next(transaction), transaction
        if self._buffer:
            self._writer.write_table(pa.concat_tables(self._buffer))
        return self._transaction

    def _clear_buffer(self) -> None:
        self._buffer, self._buffered_rows, self._buffered_bytes = [], 0, 0

    def _truncate_parts(self) -> None:
        for start in reversed(self._list_part_starts()):
            if start >= self._row_count:
                self._run_directory.remove(self._get_part_name(start))
        missing_count = self._row_count
        for start, part in self._open_parts():
            self._schema = _unify_schemas(self._schema, part.schema_arrow)
            missing_count -= min(part.metadata.num_rows, self._row_count - start)
        if missing_count > 0:
            logger.warning(
                "%s/%s is missing %d committed rows.", self._run_directory, self._name, missing_count
            )
        self._rewrite_parts()
        for start, part in self._open_parts(slice(-1, None)):
            if self._row_count - start == part.metadata.num_rows < self._row_group_size:
                self._part_start = start
                self._append_to_buffer(part.read())

    def _widen_schema(self, schema: pa.Schema) -> None:
        """Add new columns and wider types to every part, because readers use the schema of the first."""
        unified = _unify_schemas(self._schema, schema)
        if unified != self._schema:
            self.commit()
            self._schema = unified
            self._buffer = [_cast_table(table, unified) for table in self._buffer]
            self._rewrite_parts()

    def _rewrite_parts(self) -> None:
        """Rewrite each part that has a different schema or extends past the last row."""
        for start, part in self._open_parts():
            remaining = self._row_count - start
            if part.schema_arrow != self._schema or part.metadata.num_rows > remaining:
                with contextlib.contextmanager(self._write_part)(start) as writer:
                    for batch in part.iter_batches(self._row_group_size):
                        if remaining > 0:
                            writer.write_table(_cast_table(pa.table(batch.slice(0, remaining)), self._schema))
                        remaining -= batch.num_rows

    def _write_part(self, start: int) -> Generator[pq.ParquetWriter]:
        """Yield the writer of a transaction. Resuming the generator commits it, and closing it aborts it."""
        # Dictionaries, statistics and compression cost more on floats than the rest of the write.
        integers = [field.name for field in self._schema if pa.types.is_integer(field.type)]
        strings = [field.name for field in self._schema if field.type == pa.string()]
        with (
            self._run_directory.write_atomically(self._get_part_name(start)) as file,
            pq.ParquetWriter(
                file,
                self._schema,
                use_dictionary=False,
                write_statistics=integers,
                column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
                compression=dict.fromkeys(self._schema.names, "none") | dict.fromkeys(strings, "snappy"),
                use_compliant_nested_type=False,
            ) as writer,
        ):
            yield writer

    def _open_parts(self, selection: slice = slice(None)) -> Generator[tuple[int, pq.ParquetFile]]:
        for start in self._list_part_starts()[selection]:
            with self._run_directory.open(self._get_part_name(start)) as file:
                yield start, pq.ParquetFile(file)

    def _list_part_starts(self) -> list[int]:
        matches = map(_PART_NAME.fullmatch, self._run_directory.list_names(self._name))
        return [int(match[1]) for match in matches if match]

    def _get_part_name(self, start: int) -> str:
        return f"{self._name}/part-{start:015d}.parquet"


def _unify_schemas(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    types = dict(zip(first.names, first.types, strict=True))
    for field in second:
        candidates = {types.get(field.name, field.type), field.type} - {pa.null()} or {pa.null()}
        if len(candidates) > 1:
            candidates = {pa.float64() if candidates == {pa.int64(), pa.float64()} else pa.string()}
        types[field.name] = candidates.pop()
    return pa.schema(types)


def _cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, whose types are at least as wide, filling missing columns with nulls."""
    columns = []
    for field in schema:
        if field.name not in table.schema.names:
            columns.append(pa.nulls(table.num_rows, field.type))
        elif field.type == pa.string():
            columns.append(cast_to_string(table[field.name].combine_chunks()))
        else:
            columns.append(table[field.name].cast(field.type, safe=False))
    return pa.Table.from_arrays(columns, schema=schema)
