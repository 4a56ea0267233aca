"""Decoding of JSON objects, one per line or message, to a table.

Each record goes to the fastest parser that reads it exactly: the flat kernel, Arrow, or the Python fallback.
Arrow fails a whole block for one malformed record or type conflict, and Python is ten times slower. So after
a failure the records are grouped by value type, and only those outside the large groups use the fallback.
"""

import codecs
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill.sources.cells import concatenate_records, pad_records
from tidemill.sources.connect import unwrap_envelope
from tidemill.sources.json_flat import FlatSchema, compile_flat_schema, parse_flat
from tidemill.sources.json_kernels import group_by_types
from tidemill.sources.json_parsers import ArrowParser, DecodeError, parse_record, tabulate_rows
from tidemill.sources.normalization import LocaleNormalizer, sample_strings
from tidemill.sources.parallel import map_record_slices
from tidemill.sources.ranges import RecordRanges, build_byte_mask
from tidemill.sources.stream import ByteStream
from tidemill.sources.table_shape import (
    CellLimit,
    coalesce_duplicate_columns,
    decode_in_slices,
    separate_duplicate_values,
)
from tidemill.sources.text import DecodedRecords, TextFormat, read_head_lines
from tidemill.steps import get_valid_indices
from tidemill_models.features.tables import (
    build_table,
    concatenate_tables,
    flatten_table,
    take_rows,
)
from tidemill_models.features.vectors import fold_vectors
from tidemill_models.intrinsics import FAILED
from tidemill_models.types import I64

_MAX_FILE_CELLS = 2**22
_DATE_SAMPLE_SIZE, _MIN_PIPE_LINES = 100, 20
_CHUNK_RECORDS = 256
_CHUNK_BYTES = 2**17
_WHITESPACE = build_byte_mask(b" \t\r\n")
_OPEN_BRACE, _CLOSE_BRACE = b"{}"
_KEY = re.compile(rb'"([^"]*)"\s*:')
_MIN_OUTLIER_LENGTH_RATIO = 16

_Chunk = tuple[I64, pa.RecordBatch]
"""The indices of some records, and their rows."""


class JsonDecoder:
    """Decodes records that each hold one JSON object, to tables within a `CellLimit` of `max_cells`.

    Decoding raises `BatchTooWideError` otherwise, which `decode_in_slices` handles.
    The flat kernel needs `min_flat_count` records, and a group needs `min_group_size` to be given to Arrow.
    """

    def __init__(
        self, settings: Settings, max_cells: int = 2**25, min_flat_count: int = 200, min_group_size: int = 16
    ) -> None:
        self._max_fields, self._max_record_bytes = settings.input.max_fields, settings.input.max_record_bytes
        self._max_cells, self._min_flat_count, self._min_group_size = (
            max_cells,
            min_flat_count,
            min_group_size,
        )
        self._parser = ArrowParser(self._max_fields, max_cells)
        self._flat_schema: FlatSchema | None = None
        self._compiled: tuple[pa.Schema | None, FlatSchema | None] = None, None
        self._has_envelopes = False
        self._columns = ColumnSelector(settings.data)

    def decode(self, values: Sequence[bytes | None]) -> DecodedRecords:
        """Return a flattened row for each valid value, and the error for each other value by index."""
        try:
            records, nulls = concatenate_records(values), []  # type: ignore[arg-type]
        except TypeError:  # Searching for None first would read every value once more.
            records = concatenate_records([value or b"" for value in values])
            nulls = [index for index, value in enumerate(values) if value is None]
        table, errors = self.decode_records(records)
        return table, errors | dict.fromkeys(nulls, "the value is null")

    def decode_records(self, records: RecordRanges) -> DecodedRecords:
        """Like `decode`, for `records` that share one buffer."""
        if not self._has_envelopes:
            table, errors = self._decode_objects(records)
            names = table.schema.names
            self._has_envelopes = "schema.type" in names and any(name.startswith("payload") for name in names)
            if not self._has_envelopes:
                return table, errors
        texts, envelope_errors = [], records.find_errors(self._max_record_bytes)
        for index in range(len(records)):
            try:
                texts.append(b"" if index in envelope_errors else unwrap_envelope(records.get_record(index)))
            except DecodeError as error:
                texts.append(b"")
                envelope_errors[index] = str(error)
        table, errors = self._decode_objects(concatenate_records(texts))
        return table, errors | envelope_errors

    def _decode_objects(self, records: RecordRanges) -> DecodedRecords:
        errors = records.find_errors(self._max_record_bytes)
        limit = CellLimit(self._max_cells, records.byte_count)
        _check_longest_record(records, limit)
        records, valid_indices = _trim_whitespace(records), get_valid_indices(len(records), errors)
        has_braces = (records.get_first_bytes() == _OPEN_BRACE) & (records.get_last_bytes() == _CLOSE_BRACE)
        has_braces = (has_braces & (records.lengths > 1))[valid_indices]
        fallback_indices, chunks, names, rows = valid_indices[~has_braces].tolist(), [], set(), {}
        for indices, table in self._parse_in_bulk(records, valid_indices[has_braces], fallback_indices):
            names.update(table.schema.names)
            limit.check_shape(len(records), len(names))
            chunks.append((indices, table))
        for index in fallback_indices:
            try:
                rows[index] = parse_record(records.get_record(index).decode(), self._max_fields)
            except DecodeError as error:
                errors[index] = str(error)
        chunks.append((np.array(list(rows), np.int64), tabulate_rows(list(rows.values()), limit)))
        table = separate_duplicate_values(_merge_chunks(chunks, limit), self._is_separable)
        return fold_vectors(coalesce_duplicate_columns(table)), errors

    def _is_separable(self, name: str) -> bool:
        """A second value of the label, or of an ignored or sensitive field, must not become a feature."""
        return self._columns.is_feature(name) and not self._columns.is_sensitive(name)

    def _parse_in_bulk(
        self, records: RecordRanges, indices: I64, fallback_indices: list[int]
    ) -> Iterator[_Chunk]:
        """Parse `indices` with the flat kernel or Arrow; add the rest to `fallback_indices`."""
        if len(indices) >= self._min_flat_count and (schema := self._get_flat_schema(records)):
            indices = yield from self._parse_flat_records(records, indices, schema)
        indices = yield from self._parse_with_arrow(self._parser, records, indices, fallback_indices, True)
        if len(indices) < self._min_group_size:
            fallback_indices.extend(indices.tolist())
            return
        groups = group_by_types(*pad_records(records.select(indices)))
        sizes = np.bincount(groups[groups != FAILED])
        large_groups = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= self._min_group_size)]
        fallback_indices.extend(indices[~np.isin(groups, large_groups)].tolist())
        for rank, group in enumerate(large_groups):
            # Only the largest group may replace the cached schema.
            parser = ArrowParser(self._max_fields, self._max_cells) if rank else self._parser
            yield from self._parse_with_arrow(
                parser, records, indices[groups == group], fallback_indices, False
            )

    def _parse_flat_records(
        self, records: RecordRanges, indices: I64, schema: FlatSchema
    ) -> Generator[_Chunk, None, I64]:
        """Parse `indices` with the flat kernel, and return those that it cannot parse."""
        candidates = records.select(indices)
        parts = map_record_slices(
            lambda rows: parse_flat(*pad_records(candidates.select(rows)), schema), len(indices)
        )
        for rows, (table, parsed) in parts:
            if len(table):
                yield indices[rows][parsed], flatten_table(table)
        parsed = np.concatenate([mask for _, (_, mask) in parts])
        self._parser.drop_outdated_fields([table for _, (table, _) in parts])
        self._flat_schema = schema if parsed.any() else None
        return indices[~parsed]

    def _get_flat_schema(self, records: RecordRanges) -> FlatSchema | None:
        """Return the latest flat schema, so that a few records with arrays do not disable the flat kernel."""
        if (cached := self._parser.schema) is not self._compiled[0]:
            self._compiled = cached, None if cached is None else compile_flat_schema(cached)
        schema = self._compiled[1] or self._flat_schema
        limit = CellLimit(self._max_cells, records.byte_count)
        return schema if schema and not limit.is_exceeded(len(records), len(schema.names)) else None

    def _parse_with_arrow(
        self,
        parser: ArrowParser,
        records: RecordRanges,
        indices: I64,
        fallback_indices: list[int],
        fail_fast: bool,
    ) -> Generator[_Chunk, None, I64]:
        """Parse all `indices` with the cached schema, or infer one from a chunk and double the chunk count.

        If inference fails, `fail_fast` returns the unparsed indices; otherwise that chunk uses the fallback.
        """
        if len(indices) and (table := parser.parse_with_schema(records.select(indices))) is not None:
            yield indices, table
            return indices[:0]
        # Arrow would build every column of a record that has too many fields.
        long_indices = indices[records.lengths[indices] > self._max_fields].tolist()
        if wide := [
            index for index in long_indices if records.get_record(index).count(b'":') > self._max_fields
        ]:
            fallback_indices.extend(wide)
            indices = np.setdiff1d(indices, wide)
        bounds, start, stride = _find_chunk_bounds(records.lengths[indices]), 0, 1
        while bounds[start] < len(indices):
            stop = min(start + stride, len(bounds) - 1)
            chunk = indices[bounds[start] : bounds[stop]]
            parse = parser.parse_with_inference if stride == 1 else parser.parse_with_schema
            if (table := parse(records.select(chunk))) is not None:
                yield chunk, table
                start, stride = stop, 2 * stride
            elif stride > 1:
                stride = 1
            elif fail_fast:
                break
            else:
                fallback_indices.extend(chunk.tolist())
                start = stop
        return indices[bounds[start] :]


class JsonLines(TextFormat):
    """A file with one object per line."""

    block_factor = 2  # The keys are half of the text.
    normalizer: LocaleNormalizer

    def __init__(self, stream: ByteStream, settings: Settings) -> None:
        self._decoder, sampler = (
            JsonDecoder(settings, _MAX_FILE_CELLS),
            JsonDecoder(settings, _MAX_FILE_CELLS),
        )
        records = self.split(*read_head_lines(stream, settings.input.max_record_bytes, _MIN_PIPE_LINES))[0]
        decoded = decode_in_slices(
            lambda part: sampler.decode_records(records.select(part)), min(len(records), _DATE_SAMPLE_SIZE)
        )
        self.normalizer = LocaleNormalizer(
            sample_strings(table for table, _ in decoded), None, stream, settings
        )

    def decode(self, records: RecordRanges) -> DecodedRecords:
        return self.normalizer.normalize_records(
            self._decoder.decode_records(records), has_special_bytes=False
        )


class JsonDocument(JsonLines):
    """A file that is an array of objects, or whose objects span or share lines."""

    def split(self, lines: RecordRanges, is_last: bool) -> tuple[RecordRanges, int | None]:
        from tidemill.sources.boundaries import find_json_values

        starts, ends = np.empty((2, len(lines.data)), np.int64)
        offset = len(lines.data) - len(lines.data.removeprefix(codecs.BOM_UTF8))
        count, consumed_bytes = find_json_values(lines.buffer, offset, is_last, starts, ends)
        return replace(lines, starts=starts[:count].copy(), ends=ends[:count].copy()), consumed_bytes


def _check_longest_record(records: RecordRanges, limit: CellLimit) -> None:
    """Raise before any parsing if one unusually long record has too many keys for a table of `records`."""
    lengths = records.lengths
    if lengths.max(initial=0) * len(records) > _MIN_OUTLIER_LENGTH_RATIO * limit.byte_count:
        record = records.get_record(index := int(lengths.argmax()))
        if limit.is_exceeded(len(records), record.count(b":")):
            limit.check_shape(len(records), len(set(_KEY.findall(record))), index)


def _merge_chunks(chunks: Sequence[_Chunk], limit: CellLimit) -> pa.RecordBatch:
    """Concatenate `chunks`, with the rows in record order."""
    tables = [table for indices, table in chunks if len(indices)]
    if not tables:
        return build_table([], [], 0)
    indices = np.concatenate([indices for indices, _ in chunks])
    limit.check_shape(len(indices), len({name for table in tables for name in table.schema.names}))
    table = concatenate_tables(tables)
    return table if np.all(np.diff(indices) > 0) else take_rows(table, np.argsort(indices))


def _trim_whitespace(records: RecordRanges) -> RecordRanges:
    """Trim up to 4 whitespace bytes at each end. A record with more uses the fallback."""
    for _ in range(4):
        starts = records.starts + (_WHITESPACE[records.get_first_bytes()] & (records.lengths > 0))
        ends = records.ends - (_WHITESPACE[records.get_last_bytes()] & (records.ends > starts))
        if np.array_equal(ends - starts, records.lengths):
            break
        records = replace(records, starts=starts, ends=ends)
    return records


def _find_chunk_bounds(lengths: I64) -> list[int]:
    """Split records into chunks whose tables are of bounded size even if every field is different."""
    weights = np.maximum(lengths, _CHUNK_BYTES // _CHUNK_RECORDS)
    splits = np.flatnonzero(np.diff(np.cumsum(weights) // _CHUNK_BYTES) | (lengths[:-1] > _CHUNK_BYTES)) + 1
    return [0, *splits.tolist(), len(lengths)]
