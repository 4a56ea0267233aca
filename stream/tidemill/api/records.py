"""Serialisation of dicts to JSON records, and encoding of records to learner rows without a table."""

import bisect
import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

from tidemill.api import scanning
from tidemill.api.errors import InvalidInput
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.eviction import MAX_COLUMNS
from tidemill_models.features.parsing import NO_BUFFERS
from tidemill_models.features.rows import SparseRows
from tidemill_models.features.tables import decode_bytes, get_column_key
from tidemill_models.jit import specialize_kernel
from tidemill_models.learners.protocol import LearnerBatch, create_cache

MAX_RECORDS = 256
"""The maximum number of records in one call to `RecordEncoder.encode`."""

_ORJSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_OPEN_BRACE = ord("{")
_NAME_TABLE_SLOTS = 1 << 16
_MAX_UNRESOLVED_NAMES = 1024


def serialize_event(event: Any, max_bytes: int) -> bytes:
    """Copy the dict `event` to at most `max_bytes` of JSON, with the features that a table of it has."""
    try:
        record = orjson.dumps(event, _convert_value, _ORJSON_OPTIONS)
    except TypeError:
        record = _serialize_fallback(event)
    if record[0] != _OPEN_BRACE:
        raise InvalidInput(f"An event must be a dict of named values, and this is a {type(event).__name__}.")
    if len(record) > max_bytes:
        raise InvalidInput(f"An event is longer than input.max_record_bytes ({max_bytes:,}).")
    return record


def _convert_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value // datetime.timedelta(milliseconds=1)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return decode_bytes(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, tuple):
        return list(value)
    return dict(value.items()) if hasattr(value, "items") else str(value)


def _serialize_fallback(event: Any) -> bytes:
    """Serialise what `orjson` rejects: integers over 64 bits, and keys such as n-gram tuples."""

    def stringify_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(name): stringify_value(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [stringify_value(item) for item in value]
        return str(value) if type(value) is int else value

    try:
        return orjson.dumps(stringify_value(event), _convert_value)
    except (TypeError, RecursionError):
        raise InvalidInput("An event is nested too deep, or has text that is not valid Unicode.") from None


class RecordEncoder:
    """Encodes flat JSON records to the rows that `Encoder.encode` gives for a table of them.

    Before `encode`, store the label and weight of each record to learn in `labels` and `weights`.
    """

    def __init__(self, encoder: Encoder, is_feature: Callable[[str], bool], max_fields: int) -> None:
        self.labels, self.weights = np.empty(MAX_RECORDS), np.ones(MAX_RECORDS)
        self._encoder, self._is_feature, self._max_fields = encoder, is_feature, max_fields
        self._unresolved = np.empty((_MAX_UNRESOLVED_NAMES, 3), np.int64)
        self._row_metadata = np.zeros((3, MAX_RECORDS), np.int64)
        self._prediction_cache, self._position = create_cache(MAX_RECORDS), -1
        self._keys, self._values = np.zeros(0, np.uint32), np.zeros(0, np.float32)
        self._scratch = scanning.RowScratch.create(0, 0)
        self._encode_records: Callable[..., Any] = self._specialize_and_encode
        self._reset_columns()
        self._resize_buffers(1 << 12)

    def encode(self, records: list[bytes], learn_count: int) -> LearnerBatch:
        """Encode `records` up to the first that is not flat. The first `learn_count` are to be learned.

        It also stops at a record to learn that may fill the column table, since only tables evict columns.
        The returned rows are valid until the next call.
        """
        encoder, text, offset, row = self._encoder, b"".join(records) + scanning.PADDING, 0, 0
        if learn_count and len(encoder.column_names) == MAX_COLUMNS:
            return self._build_batch(0)
        if encoder.layout_version != self._layout_version:
            self._reset_columns()
        if encoder.position != self._position:
            self._activate_all_columns()
        while True:
            status, offset, row = self._encode_records(
                text, offset, row, learn_count, encoder.position, *self._arguments
            )
            if status == scanning.BUFFER_FULL:
                self._resize_buffers(2 * len(self._keys))
            elif status == scanning.UNRESOLVED_NAMES and (row >= learn_count or self._has_free_columns()):
                self._resolve_names(text, register=row < learn_count)
            else:
                break
        self._position = encoder.position = encoder.position + min(row, learn_count)
        return self._batches.get(row) or self._build_batch(row)

    def _has_free_columns(self) -> bool:
        return len(self._encoder.column_names) + int(self._counts[scanning.UNRESOLVED_COUNT]) < MAX_COLUMNS

    def _reset_columns(self) -> None:
        """Discard everything that depends on the encoder's column indices."""
        self._name_table = np.zeros((_NAME_TABLE_SLOTS, 2), np.int64)
        self._fields = np.zeros((0, scanning.FIELD_WIDTH), np.int32)
        self._active, self._counts = np.zeros(0, np.int64), np.zeros(3, np.int64)
        self._crossed_columns = np.zeros((0, 2), np.int64)
        self._sorted_keys: list[str] = []
        self._layout_version, self._position = self._encoder.layout_version, -1

    def _build_batch(self, row_count: int) -> LearnerBatch:
        starts, ends, positions = self._row_metadata[:, :row_count]
        rows = SparseRows(starts, ends, self._keys, self._values)
        batch = LearnerBatch.from_rows(rows, self.labels[:row_count], self.weights[:row_count])
        self._batches[row_count] = batch._replace(
            positions=positions, prediction_cache=self._prediction_cache[:row_count], skips_rescoring=True
        )
        return self._batches[row_count]

    def _resize_buffers(self, capacity: int) -> None:
        self._keys, self._values = np.resize(self._keys, capacity), np.resize(self._values, capacity)
        self._batches: dict[int, LearnerBatch] = {}
        self._bind_arguments()

    def _bind_arguments(self) -> None:
        encoder, shape = self._encoder, (len(self._fields), len(self._crossed_columns))
        if shape != (len(self._scratch.layout), len(self._scratch.crosses)):
            self._scratch = scanning.RowScratch.create(*shape)
        self._arguments: Any = (
            *(encoder.columns, encoder.feature_names, encoder.options.additive, self._max_fields),
            *(self._name_table, self._unresolved, self._fields, self._active, self._counts),
            *(self._crossed_columns, self._row_metadata, self._keys, self._values),
            *(self.labels, self._prediction_cache, self._scratch),
        )

    def _specialize_and_encode(self, *arguments: Any) -> Any:
        """The first call replaces this method by the kernel for its argument types, which never change."""
        self._encode_records = specialize_kernel(scanning.encode_records, *arguments)
        return self._encode_records(*arguments)

    def _resolve_names(self, text: bytes, *, register: bool) -> None:
        """Store in the name table the column of each name that the kernel could not resolve."""
        unknown_slots = []
        for slot, start, end in self._unresolved[: self._counts[scanning.UNRESOLVED_COUNT]].tolist():
            name, index = text[start:end].decode(), None
            if self._is_feature(name):
                index = self._encoder.get_column_index(name, register=register)
                if index is None:
                    unknown_slots.append(slot)
            self._name_table[slot, 1] = scanning.IGNORED if index is None else index
        self._name_table[unknown_slots, 1] = scanning.get_unknown_marker(len(self._encoder.column_names))
        self._add_columns()

    def _activate_all_columns(self) -> None:
        """After the encoder has learned a table, any column may have a missing-value feature."""
        self._add_columns()
        count = len(self._sorted_keys)
        self._active[self._fields[:count, scanning.RANK]] = np.arange(count)
        self._fields[:count, scanning.IS_ACTIVE], self._counts[scanning.ACTIVE_COUNT] = 1, count

    def _add_columns(self) -> None:
        """Rank the encoder's new columns by name, which is the order of a row's features."""
        names, known_count = self._encoder.column_names, len(self._sorted_keys)
        if len(names) > len(self._fields):
            self._fields = np.pad(self._fields, ((0, len(names)), (0, 0)))
            self._active = np.pad(self._active, (0, len(names)))
        crossed_keys = {key for pair in self._encoder.options.crosses for key in pair}
        if new_keys := list(map(get_column_key, names[known_count:])):
            order = sorted(range(len(new_keys)), key=new_keys.__getitem__)
            insert_ranks = np.array([bisect.bisect(self._sorted_keys, new_keys[index]) for index in order])
            ranks = self._fields[: len(names), scanning.RANK]
            ranks[:known_count] += np.searchsorted(insert_ranks, ranks[:known_count], "right")
            ranks[known_count:][order] = insert_ranks + np.arange(len(order))
            for index in order:
                bisect.insort(self._sorted_keys, new_keys[index])
            self._fields[known_count : len(names), scanning.IS_CROSSED] = [
                key in crossed_keys for key in new_keys
            ]
        if self._fields[known_count:, scanning.IS_CROSSED].any():
            crossed_indices = np.flatnonzero(self._fields[:, scanning.IS_CROSSED]).tolist()
            plan = self._encoder.build_plan(dict.fromkeys(crossed_indices, NO_BUFFERS))
            self._crossed_columns = plan.column_indices[plan.crosses]
            self._activate_all_columns()
        self._bind_arguments()
