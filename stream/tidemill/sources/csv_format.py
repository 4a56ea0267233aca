"""CSV and TSV: header detection, and the decoding of records into string columns."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.schema.columns import INDEX_NAME, get_configured_keys
from tidemill.settings import Settings
from tidemill.sources.csv_dialect import sniff_dialect
from tidemill.sources.normalization import MISSING_VALUES, LocaleNormalizer
from tidemill.sources.parallel import map_record_slices
from tidemill.sources.ranges import RecordRanges
from tidemill.sources.stream import ByteStream
from tidemill.sources.table_shape import check_width, deduplicate_names
from tidemill.sources.text import DecodedRecords, TextFormat, read_head_lines
from tidemill.steps import get_valid_indices
from tidemill_models.features.tables import build_table, concatenate_tables, get_column_key

_HEADER_SEARCH_ROWS, _MIN_ROWS_BELOW_UNITS = 100, 3
_LITERAL = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZ+-]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)

_CellRows = list[list[str]]


class CsvFormat(TextFormat):
    """One CSV file, whose dialect, header and locale rules are inferred from the first lines of `stream`."""

    normalizer: LocaleNormalizer

    def __init__(self, stream: ByteStream, settings: Settings) -> None:
        self._max_bytes, source = settings.input.max_record_bytes, stream.name
        lines, is_complete = read_head_lines(stream, self._max_bytes)
        dialect = self._dialect = sniff_dialect(lines, settings.input)
        self._blank_bytes = (dialect.delimiter + dialect.quote).encode()
        records = dialect.group_lines(lines, None, self._max_bytes, True)[0].drop_blanks(self._blank_bytes)
        if not len(lines) and not is_complete:
            raise TidemillError(f"{source} has no complete line in {len(lines.data):,} bytes. Is it CSV?")
        rows = [dialect.parse_row(records.get_record(index)) for index in range(len(records))]
        index = _get_header_index(source, lines, records, rows, settings)
        self._heading_errors: dict[bytes, str] = {}
        if index is None:
            self._names = _get_default_names(source, rows, settings) if rows else ["column1"]
        else:
            self.preamble_size = int(records.ends[index])
            self._heading_errors[records.get_record(index)] = "repeats the header"
            for message in records.select(slice(index, index + 1)).find_errors(self._max_bytes).values():
                raise TidemillError(f"The header of {source} is {message}.")
            header, rows = rows[index], rows[index + 1 :]
            is_quoted = bool(rows) and records.get_record(index + 1)[:1] == dialect.quote.encode()
            self._names = _get_header_names(header, rows, is_quoted)
            if self._names[0] == INDEX_NAME and "column1" in get_configured_keys(settings):
                self._names[0] = "column1"
            if rows and _is_units_row(rows[0], rows[1:]):
                self._heading_errors[records.get_record(index + 1)], rows = "is a row of units", rows[1:]
        check_width(source, len(self._names), settings.input.max_fields)
        self._is_total_a_value = any(row and _TOTAL.fullmatch(row[0]) for row in rows[:-1])
        valid_rows = [row for row in rows if len(row) == len(self._names)]
        samples = zip(*valid_rows, strict=True) if valid_rows else [()] * len(self._names)
        self.normalizer = LocaleNormalizer(
            dict(zip(self._names, samples, strict=True)), dialect.delimiter, stream, settings
        )

    def split(self, lines: RecordRanges, is_last: bool) -> tuple[RecordRanges, int | None]:
        records, is_unclosed, count = self._dialect.group_lines(
            lines, len(self._names), self._max_bytes, is_last
        )
        self._unclosed_starts = records.starts[is_unclosed]
        records = records.drop_blanks(self._blank_bytes)
        last_row = self._dialect.parse_row(records.get_record(-1)) if is_last and len(records) else []
        is_total = last_row and not self._is_total_a_value and _TOTAL.fullmatch(last_row[0])
        self._total_start = int(records.starts[-1]) if is_total else None
        return records, int(lines.starts[count]) if count < len(lines) else None

    def decode(self, records: RecordRanges) -> DecodedRecords:
        errors = self._find_errors(records) | records.find_errors(self._max_bytes)
        valid_indices = get_valid_indices(len(records), errors)
        if not len(valid_indices):
            return build_table([], [], 0), errors
        valid, tables = records.select(valid_indices) if errors else records, []
        malformed_rows: dict[int, int] = {}
        for rows, (columns, counts) in map_record_slices(
            lambda rows: self._dialect.parse_records(valid.select(rows), self._names), len(valid)
        ):
            tables.append(pa.RecordBatch.from_arrays(columns, self._names))
            malformed_rows |= {rows.start + index: count for index, count in counts.items()}
        table = concatenate_tables(tables)
        if (row_count := table.num_rows + len(malformed_rows)) != len(valid_indices):
            raise RuntimeError(f"The CSV parser returned {row_count} rows for {len(valid_indices)} records.")
        for row_index, count in malformed_rows.items():
            errors[int(valid_indices[row_index])] = f"expected {len(self._names)} fields but found {count}"
        for index in errors if self._dialect.quote and not self._dialect.escape else ():
            if b"\\" + self._dialect.quote.encode() in records.get_record(index):
                errors[index] += "; if a backslash escapes a quote, set input.escape=backslash"
        if not table.num_rows:
            return build_table([], [], 0), errors
        may_have_commas = not self._dialect.is_plain(records) or (
            self._dialect.delimiter != "," and records.has_text(",")
        )
        return self.normalizer.normalize_records((table, errors), may_have_commas or not records.is_ascii)

    def _find_errors(self, records: RecordRanges) -> dict[int, str]:
        unclosed = np.flatnonzero(np.isin(records.starts, self._unclosed_starts)).tolist()
        errors = dict.fromkeys(
            unclosed, "a quote is not closed; if quotes are plain text, set input.quote=none"
        )
        if records.starts[-1] == self._total_start:
            errors[len(records) - 1] = "is a row of totals"
        for heading, message in self._heading_errors.items():
            candidates = np.flatnonzero(records.lengths == len(heading))
            for index in candidates[records.select(candidates).get_first_bytes() == heading[0]].tolist():
                if records.get_record(index) == heading:
                    errors[index] = message
        return errors


def _get_header_index(
    source: str, lines: RecordRanges, records: RecordRanges, rows: _CellRows, settings: Settings
) -> int | None:
    line = settings.input.header_line
    if line == 0 or not rows:
        return None
    if line is None:
        return _detect_header(rows[:_HEADER_SEARCH_ROWS], settings)
    if line > len(lines) or lines.starts[line - 1] not in records.starts:
        raise TidemillError(f"input.header_line is {line}, but no row of {source} starts on that line.")
    return int(np.searchsorted(records.starts, lines.starts[line - 1]))


def _detect_header(rows: _CellRows, settings: Settings) -> int | None:
    """Return the index of the header, skipping any title rows, or None if the file has no header."""
    width, data = _get_modal_width(rows), settings.data
    configured = [data.label, data.id, data.time, data.weight, *(settings.input.columns or ())]
    expected = {get_column_key(name) for name in configured if name and not _LITERAL.fullmatch(name)}
    used_width = sum(any(column) for column in zip(*(row for row in rows if len(row) == width), strict=True))
    candidates = [index for index, row in enumerate(rows) if 2 * sum(map(bool, row)) > used_width]
    matches = {index: len(expected.intersection(map(get_column_key, rows[index]))) for index in candidates}
    if any(matches.values()):
        best = max(
            matches, key=lambda index: (len(rows[index]) == width and matches[index] > 0, matches[index])
        )
        if not any(_is_data_row(row, rows[best + 1 :]) for row in rows[:best] if len(row) == width):
            return best
    if settings.input.columns:
        return None
    first = next((index for index in candidates if len(rows[index]) == width), 0)
    if not _is_data_row(rows[first], rows[first + 1 :]):
        return first
    # The header may have one field more or fewer than the data rows.
    return (
        first - 1 if first - 1 in candidates and not any(map(_LITERAL.fullmatch, rows[first - 1])) else None
    )


def _get_modal_width(rows: _CellRows) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (width > 1 and counts[width] > 1, counts[width], width))


def _is_data_row(row: list[str], later_rows: _CellRows) -> bool:
    """Whether `row` has numbers or dates, and has one in every column where `later_rows` do."""
    is_column_numbers = len(row) > 2 and row == [str(number) for number in range(len(row))]
    if is_column_numbers or not any(map(_LITERAL.fullmatch, row)):
        return False
    pairs = _pair_with_columns(row, later_rows)
    return not any(not _LITERAL.fullmatch(cell) and _is_literal_column(column) for cell, column in pairs)


def _is_units_row(row: list[str], later_rows: _CellRows) -> bool:
    """Whether `row` has text above a column of numbers, and no number, date or value that recurs below."""
    if len(row) < 2 or any(map(_LITERAL.fullmatch, row)):
        return False
    pairs = _pair_with_columns(row, later_rows)
    return not any(cell in column for cell, column in pairs) and any(
        len(column) >= _MIN_ROWS_BELOW_UNITS and _is_literal_column(column) for _, column in pairs
    )


def _pair_with_columns(row: list[str], later_rows: _CellRows) -> list[tuple[str, Sequence[str]]]:
    """Return each cell of `row` that is not missing, with those below it in the rows of the same width."""
    columns = zip(*(other for other in later_rows if len(other) == len(row)), strict=True)
    return [pair for pair in zip(row, columns, strict=False) if pair[0].casefold() not in MISSING_VALUES]


def _is_literal_column(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if cell.casefold() not in MISSING_VALUES]
    return bool(values) and all(map(_LITERAL.fullmatch, values))


def _get_header_names(header: list[str], rows: _CellRows, is_quoted: bool) -> list[str]:
    """Return unique names.

    Allow an extra final delimiter, and quoted row names with no header, as R writes.
    """
    width = _get_modal_width(rows) if rows else len(header)
    if width < len(header) and not any(header[width:]):
        header = header[:width]
    elif width > len(header) and not any(any(row[len(header) :]) for row in rows if len(row) == width):
        header = header + [""] * (width - len(header))
    elif width == len(header) + 1 and is_quoted and len({row[0] for row in rows if row}) == len(rows):
        header = ["", *header]
    return deduplicate_names(header)


def _get_default_names(source: str, rows: _CellRows, settings: Settings) -> list[str]:
    width, label = _get_modal_width(rows), settings.data.label
    if not settings.input.columns and label and not re.fullmatch(r"column\d+", get_column_key(label)):
        raise TidemillError(
            f"{source} seems to have no header, so no column is named {label!r}. Use the names column1 to "
            f"column{width}, name the columns with input.columns, or set input.header_line."
        )
    return deduplicate_names(settings.input.columns or [""] * width)
