"""Records as byte ranges of one block, with no Python object per record, and their division into batches."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import not_

import numpy as np

from tidemill.settings.learning import EngineSettings
from tidemill_models.intrinsics import (
    VECTOR_BYTES,
    count_trailing_zeros,
    get_address,
    match_bytes_below,
    match_bytes_equal,
)
from tidemill_models.jit import in_place_kernel, inline_kernel
from tidemill_models.learners.frozen import EPOCH_ROWS
from tidemill_models.types import I64, U8, Bools

_LF, _CR, _QUOTE, _NON_ASCII = b'\n\r"\x80'
_BLANK_PROBE_BYTES = 16
_MIN_ALIGNED_EPOCHS = 4
CHUNK_BYTES = 2 * VECTOR_BYTES


def build_byte_mask(members: bytes) -> Bools:
    """Return a lookup table of shape (256,) that is true at each byte of `members`."""
    return np.bincount(list(members), minlength=256) > 0


_IS_NEWLINE = build_byte_mask(b"\r\n")


@dataclass(frozen=True)
class RecordRanges:
    """Record i is `data[starts[i]:ends[i]]`, excluding its line terminator."""

    data: bytes
    starts: I64
    ends: I64
    absent_bytes: bytes = b""
    """Bytes that `data` is known to lack. 0x80 stands for all that are not ASCII."""

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def buffer(self) -> U8:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def is_ascii(self) -> bool:
        return _NON_ASCII in self.absent_bytes or self.data.isascii()

    def has_text(self, text: str) -> bool:
        """Whether `data` contains the non-empty `text`."""
        return text.encode()[0] not in self.absent_bytes and text.encode() in self.data

    @cached_property
    def lengths(self) -> I64:
        return self.ends - self.starts

    @property
    def byte_count(self) -> int:
        return int(self.lengths.sum())

    def get_record(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def select(self, indices: I64 | Bools | slice) -> "RecordRanges":
        return RecordRanges(self.data, self.starts[indices], self.ends[indices], self.absent_bytes)

    def get_first_bytes(self) -> U8:
        return self.buffer.take(self.starts, mode="clip")

    def get_last_bytes(self) -> U8:
        return self.buffer.take(self.ends - 1, mode="clip")

    def join_records(self) -> bytes | memoryview:
        """Return the records separated by line terminators, with no copy if they are adjacent lines."""
        if not len(self):
            return b""
        gap_starts, gap_ends = self.ends[:-1], self.starts[1:]
        is_newline = _IS_NEWLINE[self.buffer[gap_starts]] & _IS_NEWLINE[self.buffer[gap_ends - 1]]
        breaks = np.flatnonzero(~is_newline | (gap_ends - gap_starts > 2) | (gap_ends == gap_starts))
        starts, ends = self.starts[np.append(0, breaks + 1)], self.ends[np.append(breaks, -1)]
        view = memoryview(self.data)
        chunks = [view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return chunks[0] if len(chunks) == 1 else b"\n".join(chunks)

    def drop_blanks(self, blank_bytes: bytes = b"") -> "RecordRanges":
        """Drop the records that contain only whitespace and `blank_bytes`."""
        blank_bytes += b" \t\x1a"
        is_blank_byte, is_blank = build_byte_mask(blank_bytes), self.lengths == 0
        candidates = np.flatnonzero(~is_blank & is_blank_byte.take(self.get_last_bytes()))
        for depth in range(_BLANK_PROBE_BYTES):
            if len(candidates):
                offsets = np.minimum(self.starts[candidates] + depth, self.ends[candidates] - 1)
                candidates = candidates[is_blank_byte[self.buffer[offsets]]]
        for index in candidates.tolist():
            is_blank[index] = not self.get_record(index).strip(blank_bytes)
        return self.select(~is_blank) if is_blank.any() else self

    def find_errors(self, max_bytes: int) -> dict[int, str]:
        """Return an error message, by index, for each record that is invalid UTF-8 or over `max_bytes`."""
        errors = dict.fromkeys(self._find_invalid_utf8(), "not UTF-8 text; for a file, set input.encoding")
        oversized = np.flatnonzero(self.lengths > max_bytes).tolist()
        return errors | dict.fromkeys(oversized, f"longer than input.max_record_bytes ({max_bytes:,})")

    def _find_invalid_utf8(self) -> list[int]:
        if not len(self) or self.is_ascii:
            return []
        text = self.data[self.starts[0] : self.ends[-1]]
        # The round trip replaces each invalid byte with one question mark.
        replaced = text.decode(errors="surrogateescape").encode(errors="replace")
        if replaced == text:
            return []
        is_invalid = np.frombuffer(replaced, np.uint8) != np.frombuffer(text, np.uint8)
        offsets = self.starts[0] + np.flatnonzero(is_invalid)
        return np.flatnonzero(offsets.searchsorted(self.starts) < offsets.searchsorted(self.ends)).tolist()


@inline_kernel
def match_chunk(address: int, byte: int) -> int:
    """Return a mask whose bit i is set if the byte at `address` + i is `byte`, for `CHUNK_BYTES` bytes."""
    return int(
        match_bytes_equal(address, byte) | match_bytes_equal(address + VECTOR_BYTES, byte) << VECTOR_BYTES
    )


@in_place_kernel
def _scan_for_byte(buffer: U8, byte: int, offsets: I64) -> tuple[int, tuple[int, int, int]]:
    """Fill `offsets` with the first occurrences of `byte`, and return the number of all.

    Also return a number for each of CR, the double quote and the non-ASCII bytes, which is 0 if it is absent.
    """
    address, count, vector_end = get_address(buffer, 0), 0, len(buffer) - len(buffer) % CHUNK_BYTES
    returns = quotes = non_ascii = 0
    for chunk in range(0, vector_end, CHUNK_BYTES):
        mask = match_chunk(address + chunk, byte)
        for shift in (0, VECTOR_BYTES):
            returns |= match_bytes_equal(address + chunk + shift, _CR)
            quotes |= match_bytes_equal(address + chunk + shift, _QUOTE)
            non_ascii |= match_bytes_below(address + chunk + shift, _NON_ASCII) ^ (1 << VECTOR_BYTES) - 1
        while mask:
            offsets[np.uint64(min(count, len(offsets) - 1))] = chunk + count_trailing_zeros(mask)
            count, mask = count + 1, mask & (mask - 1)
    for offset in range(vector_end, len(buffer)):
        offsets[min(count, len(offsets) - 1)], value = offset, buffer[offset]
        count += value == byte
        returns, quotes, non_ascii = (
            returns | (value == _CR),
            quotes | (value == _QUOTE),
            non_ascii | (value >= _NON_ASCII),
        )
    return count, (returns, quotes, non_ascii)


def find_byte(buffer: U8, byte: int) -> tuple[I64, bytes]:
    """Return the offsets of `byte` and the `absent_bytes`, in one pass unless `byte` is very frequent."""
    offsets = np.empty(len(buffer) // 32 + 1, np.int64)
    count, matches = _scan_for_byte(buffer, byte, offsets)
    if count >= len(offsets):
        _scan_for_byte(buffer, byte, offsets := np.empty(count + 1, np.int64))
    return offsets[:count].copy(), bytes(compress((_CR, _QUOTE, _NON_ASCII), map(not_, matches)))


def split_lines(data: bytes, is_last: bool) -> tuple[RecordRanges, I64]:
    """Return the complete lines of `data` and the offsets of their terminators (LF, CRLF or CR)."""
    buffer = np.frombuffer(data, np.uint8)
    newlines, absent_bytes = find_byte(buffer, _LF)
    ends = newlines
    if _CR not in absent_bytes:
        # A CR that ends the block may be the first byte of a CRLF.
        returns = find_byte(buffer[: len(data) if is_last else -1], _CR)[0]
        newlines = np.sort(np.append(newlines, returns[buffer.take(returns + 1, mode="clip") != _LF]))
        ends = newlines - ((buffer[newlines] == _LF) & (buffer.take(newlines - 1, mode="clip") == _CR))
    starts = np.append(0, newlines + 1)
    if is_last and starts[-1] < len(data):
        ends = np.append(ends, len(data))
    starts = starts[: len(ends)]
    # Concatenated files have a byte-order mark at the start of each part.
    for index in () if _NON_ASCII in absent_bytes else np.flatnonzero(buffer[starts] == BOM_UTF8[0]).tolist():
        while data.startswith(BOM_UTF8, starts[index]):
            starts[index] += len(BOM_UTF8)
    return RecordRanges(data, starts, ends, absent_bytes), newlines


class Batcher:
    """Divides records into evenly sized batches, ending one wherever a count-based snapshot is due."""

    def __init__(self, settings: EngineSettings, record_count: int = 0) -> None:
        self.record_count = record_count
        self._batch_size = settings.batch_size
        self._period = settings.snapshot_every if isinstance(settings.snapshot_every, int) else None

    def align_count(self, record_count: int) -> int:
        """Return how many of the next `record_count` records to decode now, if the rest can be read again.

        A batch that ends with an epoch of the learner needs no undo log.
        """
        excess = (self.record_count + record_count) % EPOCH_ROWS
        return record_count - excess if record_count >= _MIN_ALIGNED_EPOCHS * EPOCH_ROWS else record_count

    def iter_ranges(self, record_count: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop index of each batch in the next `record_count` records."""
        start = 0
        while remaining := record_count - start:
            if self._period:
                remaining = min(remaining, self._period - self.record_count % self._period)
            batch_count = -(-remaining // self._batch_size)
            size = -(-remaining // batch_count)
            size = self.align_count(size) if batch_count > 1 else size
            self.record_count += size
            yield start, start + size
            start += size
