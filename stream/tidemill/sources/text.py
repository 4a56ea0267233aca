"""The read loop of all text formats: read a block, find its records, decode them and yield batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources.position import FilePosition, PartialRecord, get_position
from tidemill.sources.ranges import Batcher, RecordRanges, split_lines
from tidemill.sources.stream import BLOCK_BYTES, ByteStream
from tidemill.sources.table_shape import MAX_ORIGINAL_BYTES, decode_in_slices
from tidemill.steps import Batch
from tidemill_models.types import I64

if TYPE_CHECKING:
    from tidemill.sources.normalization import LocaleNormalizer

DecodedRecords = tuple[pa.RecordBatch, dict[int, str]]
"""A row per valid record, and an error message for each other record, by index."""
_Decoder = Callable[[RecordRanges], DecodedRecords]
_Batches = Iterator[tuple[Batch, FilePosition]]

_MAX_OVERSIZE_FACTOR = 16
_HEAD_LINE_COUNT, _MIN_HEAD_BYTES = 1000, 2**20
_SEEK_MARGIN_BYTES = 64
"""A seek stops this far before a split, so that the incomplete first line always starts outside it."""


class AmbiguousValueError(Exception):
    """A record has two interpretations. The arguments are its index and the message."""


class TextFormat:
    """A text format. By default each non-blank line is a record."""

    preamble_size = 0
    """The number of bytes before the first record."""
    block_factor = 1.5
    """The size of a block, in units of `BLOCK_BYTES`."""
    normalizer: "LocaleNormalizer | None" = None

    def split(self, lines: RecordRanges, is_last: bool) -> tuple[RecordRanges, int | None]:
        """Return the complete records in `lines` and the bytes consumed, or None if all lines were."""
        return lines.drop_blanks(), None

    def decode(self, records: RecordRanges) -> DecodedRecords:
        raise NotImplementedError


def read_head_lines(
    stream: ByteStream, max_record_bytes: int, min_line_count: int = _HEAD_LINE_COUNT
) -> tuple[RecordRanges, bool]:
    """Peek at the lines used for format inference. Also return whether their data is the entire input."""
    size = max(_MIN_HEAD_BYTES, 2 * max_record_bytes)
    data = stream.peek(size, min_line_count)
    is_complete = stream.is_eof and len(data) < size
    return split_lines(data, is_complete)[0].select(slice(_HEAD_LINE_COUNT)), is_complete


@dataclass(frozen=True)
class _Block:
    """Records whose data starts at byte `offset`, `line_count` lines after byte `seek_offset`."""

    records: RecordRanges
    offset: int
    seek_offset: int
    line_count: int
    newlines: I64
    is_last: bool

    @property
    def is_unterminated(self) -> bool:
        return self.is_last and bool(self.records.ends[-1] == len(self.records.data))

    def select(self, start: int, stop: int | None = None) -> "_Block":
        return replace(self, records=self.records.select(slice(start, stop)))

    def count_lines_before(self, data_offset: int) -> int:
        return self.line_count + int(np.searchsorted(self.newlines, data_offset))


class TextReader:
    """Reads `stream` from its start, or from `position`, to which the caller advances it before iterating."""

    def __init__(
        self,
        stream: ByteStream,
        text_format: TextFormat,
        settings: Settings,
        batcher: Batcher,
        position: FilePosition | None,
        is_line_delimited: bool,
    ) -> None:
        self._stream, self._format, self._batcher = stream, text_format, batcher
        self.normalizer, self._max_bytes = text_format.normalizer, settings.input.max_record_bytes
        self._can_seek = stream.is_seekable and is_line_delimited
        self._line_count = position["line"] if position else 0
        self._partial = position["fragment"] if position else None
        self._blocks = self._read_blocks()
        self._pending_block: _Block | None = None
        self._counted_bytes = self._counted_lines = 0
        if position is None:
            self._line_count = len(split_lines(stream.peek(text_format.preamble_size), True)[1])
            stream.advance_to(text_format.preamble_size)

    def estimate_bytes_read(self, file_size: int) -> float:
        return self._stream.raw_offset

    def __iter__(self) -> _Batches:
        for block in self._blocks:
            if self._partial:
                yield from self._resume_partial_record(block.select(0, 1), self._partial)
                block, self._partial = block.select(1), None
            if len(block.records):
                yield from self._decode_block(block, self._format.decode)

    def read_split(self, start: int, stop: float) -> Iterator[Batch]:
        """Yield the records that start in bytes `[start, stop)`, which must follow any earlier split.

        Seek to `start` if every line is a record. Otherwise skip the earlier records without decoding them.
        """
        if self._can_seek and start > self._stream.offset + self._stream.buffered_size + _SEEK_MARGIN_BYTES:
            self._stream.seek(start - _SEEK_MARGIN_BYTES)
            self._blocks, self._pending_block = self._read_blocks(self._stream.offset), None
            self._line_count = self._batcher.record_count = 0
        while block := self._pending_block or next(self._blocks, None):
            first, last = np.searchsorted(block.offset + block.records.starts, [start, stop]).tolist()
            if first < last:
                for batch, _ in self._decode_block(block.select(first, last), self._format.decode):
                    yield batch
            self._pending_block = block if last < len(block.records) else None
            if self._pending_block:
                return

    def _read_blocks(self, seek_offset: int = 0) -> Iterator[_Block]:
        size = block_size = int(BLOCK_BYTES * self._format.block_factor)
        stream, is_first = self._stream, True
        while stream.buffered_size or not stream.is_eof:
            # The bytes buffered by format detection go first, because a pipe may be slow to deliver more.
            if stream.buffered_size < size and not is_first:
                stream.fill_buffer(size - stream.buffered_size)
            is_first, is_last = False, stream.is_eof and stream.buffered_size <= size
            data = stream.peek_buffered(size)
            lines, newlines = split_lines(data, is_last)
            records, consumed = self._format.split(lines, is_last) if data else (lines, 0)
            if consumed is None:
                consumed = len(data) if is_last else int(newlines.max(initial=-1)) + 1
            count = len(records) if is_last or stream.is_pipe else self._batcher.align_count(len(records))
            if count < len(records):
                records, consumed = records.select(slice(count)), int(records.starts[count])
            block = _Block(records, stream.offset, seek_offset, self._line_count, newlines, is_last)
            if len(records):
                yield block
            stream.advance_to(block.offset + consumed)
            self._line_count = block.count_lines_before(consumed)
            size = block_size if consumed else len(data) + block_size
            if size > 2 * block_size + _MAX_OVERSIZE_FACTOR * self._max_bytes:
                raise TidemillError(
                    f"The record at line {self._get_line_number(block, 0)} of {stream.name} has no end in "
                    f"{size >> 20} MB. Check the file's line terminators, or raise input.max_record_bytes."
                )

    def _resume_partial_record(self, block: _Block, partial: PartialRecord) -> _Batches:
        """Handle the record that was unterminated at the saved position, if it has grown since."""
        if block.records.get_record(0)[partial["length"] :].strip():
            errors = {0: "this line grew after its first part was read as a whole record"}
            decode = (lambda _: (pa.record_batch({}), errors)) if partial["was_read"] else self._format.decode
            yield from self._decode_block(block, decode)

    def _decode_block(self, block: _Block, decode: _Decoder) -> _Batches:
        def decode_slice(indices: slice) -> tuple[_Block, DecodedRecords]:
            part = block.select(indices.start, indices.stop)
            try:
                return part, decode(part.records)
            except AmbiguousValueError as error:
                index, message = error.args
                line_number = self._get_line_number(part, part.records.starts[index])
                raise TidemillError(f"Line {line_number} of {self._stream.name}: {message}") from None

        for part, (table, errors) in decode_in_slices(decode_slice, len(block.records)):
            yield from self._iter_batches(part, table, errors)

    def _iter_batches(self, block: _Block, table: pa.RecordBatch, errors: dict[int, str]) -> _Batches:
        count = len(block.records)
        if count - 1 in errors and block.is_unterminated:
            errors[count - 1] += "; the last line has no line end, so it may be cut off"
        error_indices = np.array(sorted(errors), np.int64)
        for start, stop in self._batcher.iter_ranges(count):
            chunk = block.select(start, stop)
            first, last = np.searchsorted(error_indices, [start, stop]).tolist()
            batch_errors = {index - start: errors[index] for index in error_indices[first:last].tolist()}
            rows = table.slice(start - first, stop - start - len(batch_errors))
            yield (
                self._build_batch(chunk, rows, batch_errors),
                self._advance_past(chunk, stop - 1 not in errors),
            )

    def _build_batch(self, block: _Block, table: pa.RecordBatch, errors: dict[int, str]) -> Batch:
        path, records = self._stream.path, block.records
        return Batch(
            table,
            lambda index: records.get_record(index)[:MAX_ORIGINAL_BYTES].decode(errors="backslashreplace"),
            lambda index: {"file": path, "line": self._get_line_number(block, records.starts[index])},
            errors,
        )

    def _advance_past(self, block: _Block, is_last_record_valid: bool) -> FilePosition:
        offset, partial = int(block.records.ends[-1]), None
        if block.is_unterminated:
            offset, record = int(block.records.starts[-1]), block.records.get_record(-1)
            partial = PartialRecord(
                length=len(record), checksum=crc32c(record), was_read=is_last_record_valid
            )
        self._stream.advance_to(block.offset + offset)
        return get_position(self._stream, block.count_lines_before(offset), partial)

    def _get_line_number(self, block: _Block, data_offset: int) -> int:
        """Return a 1-based line number. Lines skipped by a seek are counted only here, on demand."""
        if self._counted_bytes > block.seek_offset:
            self._counted_bytes = self._counted_lines = 0
        while size := min(BLOCK_BYTES, block.seek_offset - self._counted_bytes):
            with Path(self._stream.path).open("rb") as file:
                file.seek(self._counted_bytes)
                # The extra byte shows whether a final CR is the first byte of a CRLF.
                newlines = split_lines(file.read(size + 1), False)[1]
            self._counted_lines += int(np.count_nonzero(newlines < size))
            self._counted_bytes += size
        return self._counted_lines + block.count_lines_before(data_offset) + 1
