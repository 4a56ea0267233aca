"""The readers of Arrow IPC, ORC and Avro files."""

import abc
import contextlib
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError, UsageError
from tidemill.sources.avro_compiler import compile_schema
from tidemill.sources.avro_kernels import Program, convert_records
from tidemill.sources.columnar import ColumnarReader
from tidemill.sources.json_parsers import serialize_avro
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.table_shape import decode_in_slices

_CHUNK_ROWS = 8192


class _SequentialReader(ColumnarReader):
    """Checksums the whole file, and then decodes it from its first row."""

    def _read_chunks(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        self._stream.advance_to(sys.maxsize)
        source, first_row = self._source, 0
        with Path(source).open("rb") if isinstance(source, str) else contextlib.nullcontext(source) as file:
            file.seek(0)
            for table in self._read_tables(file):
                self._check_schema(table.schema, table.num_columns)
                for start in range(0, table.num_rows, _CHUNK_ROWS):
                    yield first_row + start, table.slice(start, _CHUNK_ROWS)
                first_row += table.num_rows

    @abc.abstractmethod
    def _read_tables(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]: ...


class ArrowReader(_SequentialReader):
    def _read_tables(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if has_footer else pa.ipc.open_stream(file)
        for table in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
            table.validate(full=True)  # The reader trusts a file's offsets, and the kernels follow them.
            yield table


class OrcReader(_SequentialReader):
    def _read_tables(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        import pyarrow.orc

        reader = pyarrow.orc.ORCFile(file)
        self._row_count = reader.nrows
        return map(reader.read_stripe, range(reader.nstripes))


class AvroReader(_SequentialReader):
    """Converts records to JSON, so that they have the same features as Avro values on Kafka."""

    def _read_tables(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        decoder, records = JsonDecoder(self._settings), self._read_records(file)
        while chunk := list(islice(records, _CHUNK_ROWS)):
            for table, errors in decode_in_slices(lambda part: decoder.decode(chunk[part]), len(chunk)):
                for reason in errors.values():
                    raise TidemillError(f"Cannot read a record of {self._stream.name}: {reason}.")
                yield table

    def _read_records(self, file: IO[bytes]) -> Iterator[bytes]:
        try:
            import fastavro
        except ImportError:
            raise UsageError("Avro files need the avro extra: pip install '.[avro]'.") from None
        try:
            blocks = fastavro.block_reader(file)
            program = compile_schema(blocks.writer_schema)
            for block in blocks:
                yield from _convert_block(block, program)
        except Exception as error:  # fastavro has no exception type for corrupt input.
            raise TidemillError(f"{self._stream.name} is not valid Avro: {error}") from None


def _convert_block(block: Any, program: Program | None) -> Iterator[bytes]:
    """Yield the JSON of each record in a `block` from fastavro."""
    stream, remaining_count, records = block.bytes_, block.num_records, iter(block)
    data = stream.getvalue()
    ends = np.full(_CHUNK_ROWS, len(data))
    while remaining_count > 0:
        texts, offset = convert_records(program, data, stream.tell(), ends[:remaining_count], is_exact=False)
        stream.seek(offset)
        texts = texts or [serialize_avro(next(records))]
        remaining_count -= len(texts)
        yield from texts


READERS: dict[str, type[ColumnarReader]] = {"arrow": ArrowReader, "orc": OrcReader, "avro": AvroReader}
