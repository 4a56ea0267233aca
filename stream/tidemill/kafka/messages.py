"""Serialises tables and outputs as JSON messages, one column at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tidemill.kafka.decoder import set_column
from tidemill.kafka.journal import EVENTS, OutputMessages
from tidemill.kafka.keys import restore_key
from tidemill.kafka.topics import TopicNames
from tidemill.kafka.union import locate_partition, split_topics
from tidemill.positions import KafkaPosition
from tidemill.steps import Output
from tidemill_models.features.tables import cast_to_string
from tidemill_models.types import I64, Bools

_NEEDS_ESCAPE = r'["\\\x00-\x1f]'


def serialize_values(column: pa.Array) -> pa.Array:
    """Return each value of `column` as JSON text, or null."""
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_finite(column), column, None).cast(pa.string())
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    if column.type == pa.string() and not pc.any(pc.match_substring_regex(column, _NEEDS_ESCAPE)).as_py():
        return pc.binary_join_element_wise('"', column, '"', "")
    return pa.array(map(orjson.dumps, column.to_pylist(maps_as_pydicts="lossy")), pa.string())


def serialize_rows(columns: Mapping[str, pa.Array]) -> list[bytes]:
    """Return a JSON object for each row of `columns`, whose values are JSON text."""
    parts: list[str | pa.Array] = []
    for name, column in columns.items():
        parts += [f"{',' if parts else '{'}{orjson.dumps(name).decode()}:", column]
    return to_bytes(pc.binary_join_element_wise(*parts, "}", "", options=pc.JoinOptions("replace", "null")))


def to_bytes(column: pa.Array) -> list[Any]:
    """Return each value of `column` as UTF-8 bytes, or None."""
    return list(cast_to_string(column).cast(pa.binary()).to_numpy(zero_copy_only=False).tolist())


def is_below(end_offsets: Mapping[int, int], partitions: I64, offsets: I64) -> Bools:
    """Return whether each message's offset is below `end_offsets[partition]`."""
    ends = np.array([end_offsets.get(partition, 0) for partition in range(partitions.max(initial=0) + 1)])
    mask: Bools = offsets < ends[partitions]
    return mask


def serialize_output(
    output: Output, names: TopicNames, position: KafkaPosition, *, id_from_key: bool
) -> Iterator[OutputMessages]:
    """Yield the messages of `output`, except for events that a replaced run has already published."""
    published, table = position.published, output.predictions
    if table is not None and published:
        table = table.filter(~is_below(published, table["partition"].to_numpy(), table["offset"].to_numpy()))
    event_topic = position.topics[EVENTS].topic
    if table is not None and len(members := split_topics(event_topic)) > 1:
        partitions, indices = np.divmod(table["partition"].to_numpy(), len(members))
        table = set_column(
            set_column(table, "partition", pa.array(partitions)), "topic", pa.array(members).take(indices)
        )
    for topic, rows in ((names.predictions, table), (names.outcomes, output.outcomes)):
        if rows is not None and rows.num_rows:
            columns = {name: serialize_values(rows[name]) for name in rows.schema.names if name != "row"}
            keys = to_bytes(rows["id"]) if "id" in columns else None
            keys = list(map(restore_key, keys)) if keys and id_from_key else keys
            yield OutputMessages(topic, serialize_rows(columns), keys)
    rejected = [
        record
        | dict(
            zip(("topic", "partition"), locate_partition(record["topic"], record["partition"]), strict=True)
        )
        for record in output.rejected
        if record["topic"] != event_topic or record["offset"] >= published.get(record["partition"], 0)
    ]
    for topic, records in ((names.rejected, rejected), (names.drift, [*output.incidents, *output.reports])):
        if records:
            yield OutputMessages(
                topic, [orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY) for item in records]
            )
