"""Kernels that find the boundaries of multi-line CSV and JSON records, which the parsers do not report."""

import numpy as np

from tidemill.sources.cells import SPARE_OFFSETS, find_delimiters
from tidemill.sources.ranges import CHUNK_BYTES
from tidemill_models.intrinsics import FAILED, get_address
from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import I64, U8

_SPACE, _COMMA, _QUOTE, _BACKSLASH, _LF, _CR = b' ,"\\\n\r'
_OPEN_BRACE, _CLOSE_BRACE, _OPEN_BRACKET, _CLOSE_BRACKET = b"{}[]"
_INCOMPLETE, _MALFORMED = -1, -2

Syntax = tuple[int, int, int]
"""The delimiter byte, the quote byte, and the padding byte allowed before a quote (-1 for none)."""


@inline_kernel
def _skip_quoted(data: U8, offset: int, end: int, quote: int) -> int:
    while offset < end:
        if data[offset] == quote:
            if offset + 1 == end or data[offset + 1] != quote:
                return offset + 1
            offset += 1
        offset += 1
    return _INCOMPLETE


@inline_kernel
def _find_last_line(
    data: U8, starts: I64, ends: I64, first_line: int, syntax: Syntax, width: int, max_bytes: int
) -> int:
    delimiter, quote, padding = syntax
    line, offset, field_count = first_line, starts[first_line], 1
    while True:
        while offset < ends[line] and data[offset] == padding:
            offset += 1
        if offset < ends[line] and data[offset] == quote:
            offset = _skip_quoted(data, offset + 1, ends[line], quote)
            while offset == _INCOMPLETE:
                line += 1
                if line == len(starts):
                    return _INCOMPLETE
                if ends[line] - starts[first_line] > max_bytes or field_count > width:
                    return _MALFORMED
                offset = _skip_quoted(data, starts[line], ends[line], quote)
            if line > first_line and offset < ends[line] and data[offset] not in (delimiter, _SPACE):
                return _MALFORMED
        while offset < ends[line] and data[offset] != delimiter:
            offset += 1
        if offset == ends[line]:
            return line if line == first_line or field_count == width or width > max_bytes else _MALFORMED
        offset, field_count = offset + 1, field_count + 1


@kernel
def find_csv_records(
    data: U8, starts: I64, ends: I64, syntax: Syntax, width: int, max_bytes: int, is_last: bool, output: I64
) -> int:
    """Set `output[line]` to the last line of the record that starts at `line`. Return the lines consumed.

    A quoted field may span lines only if the result is a well-formed record of `width` fields (any number,
    if `width` exceeds `max_bytes`). Otherwise `output[line]` is -1, so an unmatched quote rejects one line.
    """
    line, address, offsets = 0, get_address(data, 0), np.empty(SPARE_OFFSETS, np.int64)
    while line < len(starts):
        start, end, last_line = starts[line], ends[line], line
        # A regular line is a whole record, and that test is faster.
        if (
            end + CHUNK_BYTES > len(data)
            or find_delimiters(address, start, end, syntax[0], syntax[1], 0, offsets) == FAILED
        ):
            last_line = _find_last_line(data, starts, ends, line, syntax, width, max_bytes)
        if last_line == _INCOMPLETE and not is_last:
            break
        output[line] = max(last_line, -1)
        line = max(last_line, line) + 1
    return line


@inline_kernel
def _find_value_end(data: U8, offset: int) -> int:
    depth, in_string = 0, False
    while offset < len(data):
        byte = data[offset]
        if in_string:
            # JSON strings cannot contain a newline, so an unmatched quote affects only its own line.
            in_string = byte != _QUOTE and byte != _LF
            offset += byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = True
        elif depth == 0 and byte in (_COMMA, _CLOSE_BRACKET, _LF, _CR):
            return offset
        elif byte in (_OPEN_BRACE, _OPEN_BRACKET):
            depth += 1
        elif byte in (_CLOSE_BRACE, _CLOSE_BRACKET):
            depth -= 1
            if depth <= 0:
                return offset + 1
        offset += 1
    return _INCOMPLETE


@kernel
def find_json_values(data: U8, offset: int, is_last: bool, starts: I64, ends: I64) -> tuple[int, int]:
    """Store the ranges of array items or concatenated values. Return their count and the bytes consumed."""
    count = 0
    while offset < len(data) and count < len(starts):
        if data[offset] <= _SPACE or data[offset] in (_COMMA, _OPEN_BRACKET, _CLOSE_BRACKET):
            offset += 1
            continue
        end = _find_value_end(data, offset)
        if end == _INCOMPLETE and not is_last:
            break
        starts[count] = offset
        ends[count] = offset = len(data) if end == _INCOMPLETE else end
        count += 1
    return count, offset
