"""Decoding of Kafka messages to batches of records."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.errors import UsageError
from tidemill.kafka.clients.factory import expand_variables
from tidemill.kafka.clients.protocol import MessageAccessors, RetriableKafkaError
from tidemill.kafka.keys import convert_key_to_id
from tidemill.kafka.union import split_topics
from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.table_shape import MAX_ORIGINAL_BYTES, decode_in_slices
from tidemill.sources.text import DecodedRecords
from tidemill.steps import Batch
from tidemill_models.features.tables import build_table, get_column_key
from tidemill_models.types import F64, I64

_DecodeFunction = Callable[[list[Any], Sequence[bytes | None]], DecodedRecords]


class Messages(NamedTuple):
    """A client's messages from one topic, in the order in which the engine is to see them."""

    topic: str
    items: list[Any]
    partitions: I64
    offsets: I64


class MessageDecoder:
    """Thread-safe and deterministic: the same messages give the same records, live or during recovery."""

    def __init__(self, settings: Settings, accessors: MessageAccessors, topic: str) -> None:
        self._topic = topic
        self._settings, self._accessors, self._data = settings, accessors, settings.data
        for flag, column in (("id_from_key", "id"), ("time_from_timestamp", "time")):
            if getattr(settings.kafka, flag) and not getattr(settings.data, column):
                raise UsageError(f"kafka.{flag} needs data.{column}, the name of the column that it fills.")
        self._thread_local = threading.local()
        self._get_decode_function()  # Invalid registry settings fail here, before any message is read.

    def decode_batches(self, messages: Messages) -> Iterable[Batch]:
        """Decode `messages` to one batch, or to several if they have too many fields for one table.

        Batches after the first are decoded lazily, since together they may not fit in memory.
        """
        topic, items, partitions, offsets = messages
        if not items:
            return []
        batches = decode_in_slices(
            lambda part: self._decode_batch(Messages(topic, items[part], partitions[part], offsets[part])),
            len(items),
        )
        return chain([next(batches)], batches)

    def decode_times(self, items: list[Any]) -> F64:
        """Return the event time of each message in `items`, in epoch seconds, or NaN."""
        if self._settings.kafka.time_from_timestamp:
            return self._get_timestamps(items)
        return np.concatenate(list(decode_in_slices(lambda part: self._parse_times(items[part]), len(items))))

    def _parse_times(self, items: list[Any]) -> F64:
        table, errors = self._get_decode_function()(items, list(map(self._accessors.value, items)))
        times = np.full(len(items), np.nan)
        times[np.delete(np.arange(len(items)), list(errors))] = ColumnSelector(self._data).get_times(table)
        return times

    def _decode_batch(self, messages: Messages) -> Batch:
        topic, items, partitions, offsets = messages
        values = list(map(self._accessors.value, items))
        table, errors = self._get_decode_function()(items, values)
        if errors:
            items = [item for index, item in enumerate(items) if index not in errors]
        if self._settings.kafka.id_from_key:
            keys = list(map(convert_key_to_id, map(self._accessors.key, items)))
            table = set_column(table, str(self._data.id), pa.array(keys, pa.string()))
        if self._settings.kafka.time_from_timestamp:
            timestamps = self._get_timestamps(items)
            table = set_column(table, str(self._data.time), pa.array(timestamps, mask=np.isnan(timestamps)))
        origin = {"partition": partitions, "offset": offsets}
        return Batch(
            table,
            get_raw_record=lambda index: (values[index] or b"")[:MAX_ORIGINAL_BYTES].decode(
                errors="backslashreplace"
            ),
            get_location=lambda index: {"topic": topic} | {key: int(origin[key][index]) for key in origin},
            decode_errors=errors,
            source_columns=origin,
        )

    def _get_timestamps(self, items: list[Any]) -> F64:
        milliseconds = np.fromiter(map(self._accessors.timestamp_ms, items), np.int64, len(items))
        return np.where(milliseconds < 0, np.nan, milliseconds / 1000)

    def _get_decode_function(self) -> _DecodeFunction:
        """Decoders cache schemas, so each thread has its own."""
        if not hasattr(self._thread_local, "decode"):
            self._thread_local.decode = (
                _build_registry_decoder(self._settings, self._accessors, self._topic)
                if self._settings.kafka.registry
                else _build_json_decoder(self._settings)
            )
        decode: _DecodeFunction = self._thread_local.decode
        return decode


def set_column(table: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    """Return `table` with `column` appended as `name`, replacing any column with the same key."""
    keys = map(get_column_key, table.schema.names)
    retained = table.select([index for index, key in enumerate(keys) if key != get_column_key(name)])
    return build_table([*retained.schema.names, name], [*retained.columns, column], table.num_rows)


def _build_json_decoder(settings: Settings) -> _DecodeFunction:
    decoder = JsonDecoder(settings)
    return lambda _, values: decoder.decode(values)


def _build_registry_decoder(settings: Settings, accessors: MessageAccessors, topic: str) -> _DecodeFunction:
    from tidemill.kafka.registry import RegistryDecoder, RegistryUnavailableError

    decoder = RegistryDecoder(
        settings,
        expand_variables("kafka.registry", settings.kafka.registry),
        f"{split_topics(topic)[0]}-value",
    )

    def decode(items: list[Any], values: Sequence[bytes | None]) -> DecodedRecords:
        try:
            return decoder.decode(values, list(map(accessors.headers, items)))
        except RegistryUnavailableError as error:
            raise RetriableKafkaError(str(error)) from None

    return decode
