"""`tidemill feed`: produces the records of files as JSON messages."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tidemill.concurrency import Prefetcher, TokenBucket
from tidemill.errors import UsageError, suggest_name
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.messages import serialize_rows, serialize_values, to_bytes
from tidemill.kafka.topics import ensure_topic
from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill.sources.files import FileSource
from tidemill.sources.table_shape import MAX_ORIGINAL_BYTES
from tidemill.steps import Batch
from tidemill_models.features.tables import LIST_SUFFIX, get_column_key

# Excludes exponents, leading zeros and more digits than a float holds, which all suggest an identifier.
_NUMBER_OR_BLANK = r"^((0|-?[1-9]\d{0,14})|-?(0|[1-9]\d{0,14})\.\d{1,20}|)$"
_RATE_LIMITED_SENDS_PER_SECOND = 200
_MAX_UNACKNOWLEDGED_BYTES = 16 << 20


class ProduceResult(NamedTuple):
    record_count: int
    unreadable_count: int


def produce_files(
    files: Sequence[str],
    brokers: str,
    topic: str,
    settings: Settings,
    partition_count: int | None = None,
    rate: float | None = None,
) -> ProduceResult:
    """Send `files` to `topic` in order, at `rate` records a second, keyed by `data.id` or round-robin."""
    source = FileSource(files, settings)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(contextlib.closing(connect(brokers, settings.kafka)))
        count = ensure_topic(client, topic, partition_count or 1, {}, "WRITE").partition_count
        if partition_count not in (None, count):
            raise UsageError(f"The topic {topic} exists, with {count} partitions. Omit --partitions.")
        producer = stack.enter_context(contextlib.closing(client.create_producer(None)))
        limiter, sent_count, unreadable_count, unacknowledged_bytes = None, 0, 0, 0
        serialized = ((batch, _serialize_values(batch, source.format == "json")) for batch, _ in source)
        for batch, values in stack.enter_context(Prefetcher(serialized)):
            keys = _serialize_keys(batch, settings)
            chunk_size = max(1, int(rate / _RATE_LIMITED_SENDS_PER_SECOND)) if rate else len(values)
            for start in range(0, len(values), chunk_size):
                chunk = values[start : start + chunk_size]
                if rate:
                    limiter = limiter or TokenBucket(rate)  # Created late, or start-up would allow a burst.
                    limiter.acquire(len(chunk))
                if keys:
                    producer.send(topic, chunk, keys[start : start + chunk_size])
                else:
                    for index in range(count):
                        producer.send(topic, chunk[index::count], partition=(sent_count + index) % count)
                sent_count += len(chunk)
            unreadable_count += len(batch.decode_errors)
            unacknowledged_bytes += sum(map(len, values))
            if unacknowledged_bytes >= _MAX_UNACKNOWLEDGED_BYTES:
                producer.flush()
                unacknowledged_bytes = 0
        producer.flush()
    return ProduceResult(sent_count, unreadable_count)


def _serialize_values(batch: Batch, is_json: bool) -> list[bytes]:
    """JSON records are sent verbatim. So are unreadable records, for the run to reject."""
    if is_json:
        originals = [batch.get_raw_record(index).encode() for index in range(batch.record_count)]
        if max(map(len, originals)) < MAX_ORIGINAL_BYTES:
            return originals
    table, names = batch.table, batch.table.schema.names
    keys = (
        name if name.removesuffix(LIST_SUFFIX) in names else name.removesuffix(LIST_SUFFIX) for name in names
    )
    columns = dict(zip(keys, map(_serialize_column, table), strict=True)) if table.num_rows else {}
    values = serialize_rows(columns) if columns else [b"{}"] * table.num_rows
    for index in sorted(batch.decode_errors):
        values.insert(index, batch.get_raw_record(index).encode())
    return values


def _serialize_column(column: pa.Array) -> pa.Array:
    """CSV has no types, so a string column that contains only numbers is sent as JSON numbers."""
    if column.type != pa.string() or not pc.all(pc.match_substring_regex(column, _NUMBER_OR_BLANK)).as_py():
        return serialize_values(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _serialize_keys(batch: Batch, settings: Settings) -> list[bytes | None] | None:
    name, names = settings.data.id, batch.table.schema.names
    if name is None or not batch.table.num_rows:
        return None
    if get_column_key(name) not in map(get_column_key, names):
        raise UsageError(f"data.id names the column {name!r}, which is missing.{suggest_name(name, names)}")
    keys = to_bytes(ColumnSelector(settings.data).get_column(batch.table, name))
    for index in sorted(batch.decode_errors):
        keys.insert(index, None)
    return keys
