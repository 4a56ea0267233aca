"""Avro schemas and values, read as leniently as the Avro specification allows."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import fastavro
import numpy as np
import orjson
from confluent_kafka.schema_registry.common.avro import parse_schema_with_repo
from fastavro.read import LOGICAL_READERS

from tidemill.sources.avro_compiler import compile_schema
from tidemill.sources.avro_kernels import convert_records
from tidemill.sources.json_parsers import DecodeError, serialize_avro

_LENIENT_PREFIX = "tidemill-"
_MAX_CALL_RECORDS = 8192
_TIME_TYPES = {
    "date": "int",
    "time-millis": "int",
    "time-micros": "long",
    "timestamp-millis": "long",
    "timestamp-micros": "long",
    "local-timestamp-millis": "long",
    "local-timestamp-micros": "long",
}


def _read_time_or_none(read_time: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read_time(*arguments)
    except (OverflowError, ValueError):  # Python's years end at 9999.
        return None


# fastavro's table is global. These entries have names of their own, so its other users are unaffected.
LOGICAL_READERS.update(
    {
        f"{base}-{_LENIENT_PREFIX}{name}": partial(_read_time_or_none, LOGICAL_READERS[f"{base}-{name}"])
        for name, base in _TIME_TYPES.items()
    }
)


def _parse_schema(text: str, references: Sequence[tuple[str, str]]) -> Any:
    try:
        named_types: dict[str, Any] = {}
        for name, reference_text in references:
            definition = _normalize_schema(orjson.loads(reference_text))
            for member in definition if isinstance(definition, list) else [definition]:
                if isinstance(member, dict) and "name" in member:
                    named_types[".".join(filter(None, (member.get("namespace"), member["name"])))] = member
            if isinstance(definition, dict):
                named_types[name] = definition
        return parse_schema_with_repo(
            orjson.dumps(_normalize_schema(orjson.loads(text))).decode(), named_types
        )
    except Exception:
        raise DecodeError("its schema is not valid Avro") from None


class AvroSchema:
    """The schema `text`. `references` has the name and the text of each schema that it depends on."""

    def __init__(self, text: str, references: Sequence[tuple[str, str]]) -> None:
        self._schema = _parse_schema(text, references)
        self._program = compile_schema(self._schema, _LENIENT_PREFIX)

    def convert_bodies(self, bodies: Sequence[bytes]) -> list[bytes | DecodeError]:
        """Return each value that `bodies` encode as JSON, or the reason why it is invalid."""
        data, bounds = b"".join(bodies), np.cumsum([0, *map(len, bodies)])
        results: list[bytes | DecodeError] = []
        while (index := len(results)) < len(bodies):
            ends = bounds[index + 1 : index + 1 + _MAX_CALL_RECORDS]
            texts, _ = convert_records(self._program, data, int(bounds[index]), ends, is_exact=True)
            results += texts or [self._convert_with_fastavro(bodies[index])]
        return results

    def _convert_with_fastavro(self, body: bytes) -> bytes | DecodeError:
        stream = io.BytesIO(body)
        try:
            text = serialize_avro(fastavro.schemaless_reader(stream, self._schema))
        except Exception:  # fastavro has no exception type for corrupt input, and may raise any.
            return DecodeError("not valid Avro for its schema")
        return DecodeError("more bytes follow the Avro record") if stream.tell() < len(body) else text


def _normalize_schema(schema: Any) -> Any:
    """Drop the defaults, which decoding with the writer's schema never uses, and invalid decimal types."""
    if isinstance(schema, list):
        return list(map(_normalize_schema, schema))
    if not isinstance(schema, dict):
        return schema
    result = {
        key: _normalize_schema(value) if key in ("type", "fields", "items", "values") else value
        for key, value in schema.items()
        if key != "default"
    }
    logical_type = str(result.get("logicalType"))
    if logical_type in _TIME_TYPES:
        result["logicalType"] = _LENIENT_PREFIX + logical_type
    elif logical_type == "decimal" and not _is_valid_decimal(result):
        del result["logicalType"]
    return result


def _is_valid_decimal(schema: dict[str, Any]) -> bool:
    try:
        fastavro.parse_schema(schema)
        return bool(schema["precision"] > 0)
    except Exception:
        return False
