"""The base of the readers of binary formats, whose positions count rows."""

import abc
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import orjson
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources.position import FilePosition, get_position
from tidemill.sources.ranges import Batcher
from tidemill.sources.stream import BLOCK_BYTES, ByteStream
from tidemill.sources.table_shape import (
    MAX_DEPTH,
    check_width,
    coalesce_duplicate_columns,
    deduplicate_names,
    is_too_deep,
)
from tidemill.steps import Batch
from tidemill_models.features.tables import TooManyKeysError, flatten_table
from tidemill_models.features.vectors import fold_vectors


class ColumnarReader(abc.ABC):
    """A subclass advances `stream` past the bytes that it has decoded, so that positions checksum them."""

    normalizer = None

    def __init__(
        self,
        stream: ByteStream,
        settings: Settings,
        batcher: Batcher,
        position: FilePosition | None,
        keep_dictionaries: bool,
    ) -> None:
        self._keep_dictionaries = keep_dictionaries
        self._stream, self._settings, self._batcher = stream, settings, batcher
        self._row_index, self._row_count = position["line"] if position else 0, 0
        self._source = stream.path if stream.is_seekable else _spool_to_disk(stream)

    def estimate_bytes_read(self, file_size: int) -> float:
        return self._row_index / max(self._row_index, self._row_count, 1) * file_size

    def __iter__(self) -> Iterator[tuple[Batch, FilePosition]]:
        try:
            for first_row, chunk in self._read_chunks():
                if first_row + chunk.num_rows <= self._row_index:
                    continue
                for table in self._normalize_columns(chunk.slice(self._row_index - first_row)):
                    for start, stop in self._batcher.iter_ranges(table.num_rows):
                        batch = self._build_batch(table.slice(start, stop - start), self._row_index)
                        self._row_index += stop - start
                        yield batch, get_position(self._stream, self._row_index)
        except (pa.ArrowException, OSError) as error:
            raise TidemillError(f"{self._stream.name} is truncated or corrupt: {error}") from None

    def read_split(self, start: int, stop: float) -> Iterator[Batch]:
        """Yield rows `[start, stop)` of an uncompressed file."""
        self._stream.seek(Path(self._stream.path).stat().st_size)  # Splits need no checksum.
        self._row_index, self._batcher.record_count = start, 0
        for batch, _ in self:
            if self._row_index >= stop:
                yield replace(
                    batch, table=batch.table.slice(0, batch.record_count - self._row_index + int(stop))
                )
                return
            yield batch

    @abc.abstractmethod
    def _read_chunks(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield tables and the indices of their first rows. Those before `_row_index` may be omitted."""

    def _check_schema(self, schema: pa.Schema, width: int) -> None:
        check_width(self._stream.name, width, self._settings.input.max_fields)
        if is_too_deep(schema):
            raise TidemillError(f"{self._stream.name} has a column nested more than {MAX_DEPTH} deep.")

    def _normalize_columns(self, table: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        names = deduplicate_names(table.schema.names)
        table = table if names == table.schema.names else table.rename_columns(names)
        try:
            flat_table = flatten_table(table, keep_dictionaries=self._keep_dictionaries)
        except TooManyKeysError:
            for half in (table.slice(0, table.num_rows // 2), table.slice(table.num_rows // 2)):
                yield from self._normalize_columns(half)
        else:
            yield fold_vectors(coalesce_duplicate_columns(flat_table))

    def _build_batch(self, table: pa.RecordBatch, first_row: int) -> Batch:
        path = self._stream.path
        return Batch(
            table,
            lambda index: orjson.dumps(table.slice(index, 1).to_pylist()[0]).decode(),
            lambda index: {"file": path, "line": first_row + index + 1},
        )


def _spool_to_disk(stream: ByteStream) -> IO[bytes]:
    """Copy a pipe or compressed file to a temporary file, because the metadata may be in its footer."""
    file = stream.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while data := stream.peek(BLOCK_BYTES):
        file.write(data)
        stream.advance_to(stream.offset + len(data))
    return file
