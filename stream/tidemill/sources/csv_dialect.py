"""A CSV file's delimiter, quote and escape characters: their detection, and the parsing of records."""

import csv
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tidemill.settings.operations import InputSettings
from tidemill.sources.cells import split_cells
from tidemill.sources.ranges import RecordRanges
from tidemill_models.intrinsics import FAILED
from tidemill_models.types import Bools

_DELIMITERS = ",\t;|"
_CONTROL_DELIMITERS, _RARE_DELIMITERS = "\x01\x1f", ("::", "^", "~", "¦", "þ", " ")
_UNIT_SEPARATOR = "\x1f"
"""Replaces a delimiter of several bytes, which the parsers do not take."""
_QUOTES = {"double": '"', "single": "'", "none": ""}
_ESCAPES = {"backslash": "\\", "none": ""}
_SNIFF_LINE_COUNT, _SNIFF_CHARACTER_COUNT = 40, 2**16
_NO_PADDING, _CONTINUATION_LINE = -1, -2

_Parsed = tuple[list[pa.Array], dict[int, int]]
"""The columns of the well-formed records, and the field count of each malformed record, by index."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    skip_initial_space: bool
    escape: str

    @property
    def _separator(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT_SEPARATOR

    def has_quotes(self, records: RecordRanges) -> bool:
        return bool(self.quote) and records.has_text(self.quote)

    def is_plain(self, records: RecordRanges) -> bool:
        """Whether every occurrence of one byte in the data of `records` separates two cells."""
        return not (self._needs_translation(records) or self.has_quotes(records))

    def group_lines(
        self, lines: RecordRanges, width: int | None, max_bytes: int, is_last: bool
    ) -> tuple[RecordRanges, Bools, int]:
        """Return the records in `lines`, a mask of those with an unclosed quote, and the lines consumed."""
        if not self.has_quotes(lines):
            return lines, np.zeros(len(lines), np.bool_), len(lines)
        from tidemill.sources.boundaries import find_csv_records

        # The scan needs only offsets, so it reads a copy with no escapes and with one-byte delimiters.
        data, delimiter = lines.data, self.delimiter.encode()
        data = re.sub(re.escape(self.escape).encode() + rb"[^\r\n]", b"__", data) if self.escape else data
        data = (
            data.replace(delimiter, _UNIT_SEPARATOR.encode().ljust(len(delimiter))) if delimiter[1:] else data
        )
        padding = ord(" ") if self.skip_initial_space or delimiter[1:] else _NO_PADDING
        buffer, syntax = np.frombuffer(data, np.uint8), (ord(self._separator), ord(self.quote), padding)
        last_lines, width = np.full(len(lines), _CONTINUATION_LINE), width or max_bytes + 1
        line_count = find_csv_records(
            buffer, lines.starts, lines.ends, syntax, width, max_bytes, is_last, last_lines
        )
        first_lines = np.flatnonzero(last_lines != _CONTINUATION_LINE)
        last_lines = last_lines[first_lines]
        starts, ends = lines.starts[first_lines], lines.ends[np.maximum(first_lines, last_lines)]
        return replace(lines, starts=starts, ends=ends), last_lines < 0, line_count

    def parse_row(self, record: bytes) -> list[str]:
        """Return the stripped fields of one record, or an empty list if it is malformed."""
        reader = csv.reader(
            [self._translate_text(record).decode(errors="replace")],
            delimiter=self._separator,
            escapechar=self.escape or None,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.skip_initial_space,
        )
        try:
            return list(map(str.strip, next(reader)))
        except csv.Error:
            return []

    def parse_records(self, records: RecordRanges, names: list[str]) -> _Parsed:
        if not self._needs_translation(records):
            quote = self.quote if self.has_quotes(records) else ""
            columns, counts = split_cells(records, self.delimiter, len(names), quote)
            if FAILED not in counts:
                malformed = np.flatnonzero(counts != len(names))
                return columns, dict(zip(malformed.tolist(), counts[malformed].tolist(), strict=True))
        return self.parse_with_arrow(records, names)

    def parse_with_arrow(self, records: RecordRanges, names: list[str]) -> _Parsed:
        text, malformed_rows = self._translate_text(records.join_records()), {}
        if records.has_text("\r"):
            text = bytes(text).replace(b"\r\n", b"\n")  # Newlines in values must not depend on the platform.
        if self.skip_initial_space:  # Arrow treats a quote that follows a space as content.
            delimiter, quote = re.escape(self._separator), self.quote
            quoted_field = rf"(?<![^{delimiter}\r\n]) *+({quote}(?:[^{quote}]++|{quote}{quote})*+{quote})"
            text = b"".join(re.split(quoted_field.encode(), text))

        def skip_row(row: pyarrow.csv.InvalidRow) -> str:
            malformed_rows[row.number - 1] = row.actual_columns
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                quote_char=self.quote or False,
                escape_char=self.escape or False,
                newlines_in_values=False,
                invalid_row_handler=skip_row,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, default_column_type=pa.string()),
        )
        columns = [column.combine_chunks() for column in table]
        if self._separator != self.delimiter:
            import pyarrow.compute as pc

            columns = [pc.replace_substring(column, _UNIT_SEPARATOR, self.delimiter) for column in columns]
        return columns, malformed_rows

    def _needs_translation(self, records: RecordRanges) -> bool:
        return self._separator != self.delimiter or bool(self.escape and records.has_text(self.escape))

    def _translate_text(self, text: Any) -> Any:
        """Shorten the delimiters, and double each escape character that escapes nothing."""
        if self._separator != self.delimiter:
            text = bytes(text).replace(self.delimiter.encode(), _UNIT_SEPARATOR.encode())
        if self.escape:
            escape, special = re.escape(self.escape), re.escape(self.escape + self.quote + self._separator)
            text = re.sub(
                f"({escape}[{special}])|{escape}".encode(), lambda match: match[1] or 2 * match[0], text
            )
        return text


def sniff_dialect(lines: RecordRanges, settings: InputSettings) -> Dialect:
    head = lines.drop_blanks().select(slice(_SNIFF_LINE_COUNT))
    sample = bytes(head.join_records()).decode(errors="replace")[:_SNIFF_CHARACTER_COUNT]
    delimiter, quote = settings.delimiter or _sniff_delimiter(sample), _QUOTES[settings.quote]
    unquoted = "".join(sample.split(quote)[::2]) if quote and delimiter != " " else ""
    escape = (
        _ESCAPES.get(settings.escape, settings.escape)
        if settings.escape
        else _sniff_escape(lines.data, delimiter, quote)
    )
    return Dialect(delimiter, quote, 2 * unquoted.count(delimiter + " ") > unquoted.count(delimiter), escape)


def _sniff_escape(data: bytes, delimiter: str, quote: str) -> str:
    """Look for a backslash and a quote that can be neither the end of a field nor half of a doubled quote."""
    end = rf"\s*(?:{re.escape(delimiter)}|[\r\n]|\Z)"
    pattern = rf"\\(?<!\\\\){quote}(?:{quote}(?={end})|(?!{quote}|{end}))"
    return "\\" if quote and b"\\" in data and re.search(pattern.encode(), data) else ""


def _sniff_delimiter(sample: str) -> str:
    if declared := re.match(r'"?sep=([\t -~])"?\s', sample):
        return declared[1]
    lines = sample.splitlines()
    for delimiter in _CONTROL_DELIMITERS:
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in _DELIMITERS}
    most_common = max(counts, key=counts.__getitem__)
    if 2 * counts[most_common] < len(lines):
        unquoted = ["".join(line.split('"')[::2]) for line in lines]
        for delimiter in _RARE_DELIMITERS:
            first_count, *other_counts = (line.count(delimiter) for line in unquoted)
            if first_count and set(other_counts) in ({first_count}, {first_count + 1}):
                return delimiter
    # A delimiter occurs on nearly every line. CleverCSV is slow to import, so it runs only if several do.
    candidates = [delimiter for delimiter, count in counts.items() if 2 * count >= counts[most_common] > 0]
    if len(candidates) < 2:
        return most_common
    import clevercsv

    try:
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
    except clevercsv.Error:
        return most_common
    return str(dialect.delimiter) if dialect and dialect.delimiter in candidates else most_common
