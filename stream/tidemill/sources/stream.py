"""The decompressed bytes of one input, with a running checksum of the consumed prefix."""

import codecs
import json
import lzma
import select
import sys
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from crc32c import crc32c
from isal import igzip, isal_zlib

from tidemill.errors import TidemillError

STANDARD_INPUT = "-"
HEAD_BYTES = 2**18
BLOCK_BYTES = 2**22
_DECOMPRESSION_CHUNK_BYTES = 2**18
_PIPE_TIMEOUT_SECONDS = 0.05
_ARROW_CODECS = {b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    pa.ArrowException,
    lzma.LZMAError,
    zlib.error,
    isal_zlib.error,
    zipfile.BadZipFile,
)


def is_pipe(path: str) -> bool:
    return path == STANDARD_INPUT or not Path(path).is_file()


class ByteStream(ExitStack):
    """A buffered forward reader of a file or pipe. Offsets count UTF-8 bytes after decompression."""

    def __init__(self, path: str, encoding: str | None) -> None:
        super().__init__()
        self.path = path
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.is_pipe = is_pipe(path)
        self.offset = self.checksum = self.head_checksum = 0
        self.is_eof = False
        self.raw_offset = 0
        """The approximate offset in the file on disk that corresponds to `offset`."""
        self._encoding = encoding
        self._buffer, self._cursor, self._undecoded = b"", 0, b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._deferred_error: TidemillError | None = None

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            try:
                is_stdin = self.path == STANDARD_INPUT
                file = open(sys.stdin.fileno() if is_stdin else self.path, "rb", closefd=not is_stdin)
                self._raw = self.enter_context(file)
                self._decompressed = self._open_decompressor()
            except _READ_ERRORS as error:
                raise TidemillError(f"Cannot read {self.name}: {error}.") from None
            self._detect_encoding()
            cleanup.pop_all()
        return self

    @property
    def is_seekable(self) -> bool:
        """Whether offsets are those of a file on disk: no pipe, compression or transcoding."""
        return self._decompressed is self._raw and self._decoder is None and not self.is_pipe

    @property
    def buffered_size(self) -> int:
        return len(self._buffer) - self._cursor

    def peek(self, size: int, line_count: int | None = None) -> bytes:
        """Return the next `size` bytes without consuming them, or fewer at the end of the input.

        With `line_count`, stop waiting for a slow pipe once that many lines are buffered.
        """
        while self.buffered_size < size and not self.is_eof:
            if line_count and self.peek_buffered(size).count(b"\n") >= line_count:
                break
            self.fill_buffer(size - self.buffered_size)
        return self.peek_buffered(size)

    def peek_buffered(self, size: int) -> bytes:
        """Return up to `size` bytes that are already buffered, without consuming them."""
        return self._buffer[self._cursor : self._cursor + size]

    def fill_buffer(self, size: int) -> None:
        """Buffer about `size` more bytes, or what a pipe has ready. The next call raises any read error."""
        if self._deferred_error:
            raise self._deferred_error
        if self.buffered_size < size and self.is_seekable:  # Reading these again saves a copy of the block.
            size += self.buffered_size
            self.seek(self.offset, self.checksum, self.head_checksum)
        chunks = [self.peek_buffered(self.buffered_size)]
        try:
            while size > 0 and not self.is_eof and (len(chunks) == 1 or self._is_ready()):
                chunks.append(self._read_chunk(size))
                size -= len(chunks[-1])
        except UnicodeError:
            message = f"{self.name} is not {self._encoding} text. Set input.encoding."
            self._deferred_error = TidemillError(message)
        except _READ_ERRORS as error:
            message = f"{self.name} is truncated or corrupt ({error}). Fetch it again and rerun to resume."
            self._deferred_error = TidemillError(message)
        self._buffer, self._cursor = b"".join(filter(None, chunks)), 0

    def advance_to(self, offset: int) -> None:
        """Consume and checksum the bytes before `offset`, stopping at the end of the input."""
        while self.offset < offset:
            if not self.buffered_size:
                if self.is_eof:
                    return
                self.fill_buffer(min(BLOCK_BYTES, offset - self.offset))
            consumed = memoryview(self._buffer)[self._cursor : self._cursor + offset - self.offset]
            if self.offset < HEAD_BYTES:
                self.head_checksum = crc32c(consumed[: HEAD_BYTES - self.offset], self.head_checksum)
            self.checksum = crc32c(consumed, self.checksum)
            self.offset += len(consumed)
            self._cursor += len(consumed)
        if self.offset and not self.is_pipe:
            self.raw_offset = self._raw.tell() * self.offset // (self.offset + self.buffered_size)

    def seek(self, offset: int, checksum: int = 0, head_checksum: int = 0) -> None:
        """Move a seekable stream to `offset`, taking the checksums of the skipped prefix as given."""
        self._raw.seek(offset)
        self.offset, self.checksum, self.head_checksum = offset, checksum, head_checksum
        self._buffer, self._cursor, self.is_eof = b"", 0, False

    def _open_decompressor(self) -> Any:
        magic = self._raw.peek(10)
        for prefix, codec in _ARROW_CODECS.items():
            if magic.startswith(prefix):
                return self.enter_context(pa.CompressedInputStream(self._raw, codec))
        if magic.startswith(b"\x1f\x8b"):  # It is more than twice as fast as Arrow's zlib.
            return self.enter_context(igzip.open(self._raw))
        if magic.startswith(b"\xfd7zXZ"):
            return self.enter_context(lzma.open(self._raw))
        if not magic.startswith(b"PK\x03\x04"):
            return self._raw
        archive = self.enter_context(zipfile.ZipFile(self._raw))
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise TidemillError(
                f"{self.name} is a workbook or contains {len(names)} files. Save it as CSV, or extract it."
            )
        try:
            return self.enter_context(archive.open(names[0]))
        except RuntimeError as error:
            raise TidemillError(f"Cannot read {self.name}: {error}. Extract it first.") from None

    def _detect_encoding(self) -> None:
        magic = self.peek(4)
        self._encoding = self._encoding or json.detect_encoding(magic)
        if not self._encoding.startswith("utf-8") and magic != b"PAR1":
            self._decoder = codecs.getincrementaldecoder(self._encoding)()
            self._undecoded, self._buffer, self.is_eof = self._buffer, b"", False

    def _read_chunk(self, size: int) -> bytes:
        if self._decompressed is self._raw:
            data: bytes = self._raw.read1(min(size, HEAD_BYTES) if self.is_pipe else size)
        else:
            # A read that reaches corrupt data returns nothing, so small reads lose few records.
            data = self._decompressed.read(min(size, _DECOMPRESSION_CHUNK_BYTES))
        is_eof = not data
        if self._decoder:
            data = self._decoder.decode(self._undecoded + data, is_eof).encode()
            self._undecoded = b""
        self.is_eof = is_eof
        return data

    def _is_ready(self) -> bool:
        return not self.is_pipe or bool(select.select([self._raw], [], [], _PIPE_TIMEOUT_SECONDS)[0])
