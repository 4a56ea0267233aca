"""Avro, Protobuf and JSON Schema values, framed for Confluent's Schema Registry.

Each value is converted to JSON, so that an event has the same features in any serialisation format.
"""

import io
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from tidemill.errors import TidemillError, UsageError
from tidemill.settings import Settings
from tidemill.sources.json_parsers import DecodeError
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.text import DecodedRecords

try:
    from cachetools import LRUCache
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
    from confluent_kafka.schema_registry.common.serde import SchemaId
    from confluent_kafka.schema_registry.error import SchemaRegistryError
    from confluent_kafka.serialization import SerializationError

    from tidemill.kafka import avro
except ImportError:
    raise UsageError("Schema Registry needs the avro extra: pip install '.[avro]'.") from None

Headers = Sequence[tuple[str, bytes | None]] | None
_Converter = Callable[[Sequence[bytes]], Sequence[bytes | DecodeError]]
"""Takes the bodies of values with one frame, and returns the JSON of each or the reason why it is invalid."""

_ID_HEADER = "__value_schema_id"
_FRAME_BYTES = {b"\x00": 5, b"\x01": 17}
"""The length of the frame for each magic byte, which a 4-byte id or a 16-byte GUID follows."""
_SCHEMA_NOT_FOUND = 40403
_SCHEMA_CACHE_SIZE = 1000
_AVRO_TYPES = (None, "AVRO")


class RegistryUnavailableError(TidemillError):
    """A schema request failed. No value was rejected, so the call can be retried."""


class RegistryDecoder:
    """Decodes registered and plain JSON values, in any mixture. `subject` is that of the topic."""

    def __init__(
        self, settings: Settings, client_config: Mapping[str, Any], subject: str | None = None
    ) -> None:
        self._subject = subject
        try:
            self._client = SchemaRegistryClient(dict(client_config))
        except (TypeError, ValueError) as error:
            raise UsageError(f"Invalid Schema Registry settings in kafka.registry: {error}.") from None
        self._json_decoder = JsonDecoder(settings)
        self._max_record_bytes = settings.input.max_record_bytes
        self._schemas: LRUCache[bytes, _Converter] = LRUCache(_SCHEMA_CACHE_SIZE)

    def decode(
        self, values: Sequence[bytes | None], headers: Sequence[Headers] | None = None
    ) -> DecodedRecords:
        """Like `JsonDecoder.decode`. `headers` has the Kafka headers of each value."""
        texts, indices_by_frame = list(values), defaultdict[bytes, list[int]](list)
        for index, value in enumerate(values):
            if value is not None and len(value) <= self._max_record_bytes:
                frame = dict(headers[index] or ()).get(_ID_HEADER) if headers and headers[index] else None
                if not frame:
                    length = _FRAME_BYTES.get(value[:1], 0)
                    frame, texts[index] = value[:length], value[length:]
                if frame:
                    indices_by_frame[frame].append(index)
        errors: dict[int, str] = {}
        for frame, indices in indices_by_frame.items():
            results = self._convert_bodies(frame, [texts[index] or b"" for index in indices])
            for index, result in zip(indices, results, strict=True):
                if isinstance(result, DecodeError):
                    texts[index], errors[index] = None, str(result)
                else:
                    texts[index] = result
        table, json_errors = self._json_decoder.decode(texts)
        return table, json_errors | errors

    def _convert_bodies(self, frame: bytes, bodies: Sequence[bytes]) -> Sequence[bytes | DecodeError]:
        if frame not in self._schemas:
            try:
                self._schemas[frame] = self._load_schema(frame)
            except DecodeError as error:  # It is not cached, since a missing schema may yet be registered.
                return [error] * len(bodies)
        return self._schemas[frame](bodies)

    def _load_schema(self, frame: bytes) -> _Converter:
        identifier = SchemaId("AVRO")
        try:
            identifier.from_bytes(io.BytesIO(frame))
        except (SerializationError, struct.error, ValueError):
            raise DecodeError("its schema id is cut off or malformed") from None
        schema, references = self._fetch_schema(identifier)
        if schema.schema_type == "JSON":
            return list
        if schema.schema_type in _AVRO_TYPES:
            return avro.AvroSchema(schema.schema_str or "", references).convert_bodies
        if schema.schema_type != "PROTOBUF":
            raise DecodeError(f"its schema has the unknown type {schema.schema_type}")
        try:
            from tidemill.kafka.protobuf import ProtobufSchema
        except ImportError:
            raise UsageError(
                "The topic has Protobuf values, which need: pip install '.[protobuf]'."
            ) from None
        # The cache ignores the format, and now holds this schema as text.
        self._client.clear_caches()  # type: ignore[no-untyped-call]
        schema, references = self._fetch_schema(identifier, "serialized")
        descriptors = ProtobufSchema(schema.schema_str or "", references)
        return lambda bodies: [descriptors.convert_to_json(frame + body) for body in bodies]

    def _fetch_schema(
        self, identifier: SchemaId, fmt: str | None = None
    ) -> tuple[Schema, list[tuple[str, str]]]:
        """Return the schema with `identifier`, and the name and the text of each one that it references."""
        try:
            if identifier.id is None:
                schema = self._fetch_by_guid(str(identifier.guid), fmt)
            else:
                schema = self._fetch_by_id(identifier.id, fmt)
            if schema is not None:
                return schema, self._fetch_references(
                    schema, fmt
                ) if fmt or schema.schema_type in _AVRO_TYPES else []
            cause = None
        except SchemaRegistryError as error:
            cause = None if error.error_code == _SCHEMA_NOT_FOUND else f"HTTP status {error.http_status_code}"
        except Exception as error:
            # The client propagates the exceptions of its HTTP library, whose text may hold a password.
            cause = type(error).__name__
        if cause is None:
            raise DecodeError("the registry does not have its schema")
        raise RegistryUnavailableError(
            f"Cannot get a schema from the registry ({cause}). Check kafka.registry's URL and credentials."
        )

    def _fetch_by_id(self, schema_id: int, fmt: str | None) -> Schema:
        """The subject selects the registry's context. A producer may have named its subject otherwise."""
        if self._subject:
            try:
                return self._client.get_schema(schema_id, self._subject, fmt)
            except SchemaRegistryError as error:
                if error.http_status_code not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                    raise
        return self._client.get_schema(schema_id, None, fmt)

    def _fetch_by_guid(self, guid: str, fmt: str | None) -> Schema | None:
        """Return None if the registry predates GUIDs, so that no producer can have written this one."""
        try:
            return self._client.get_schema_by_guid(guid, fmt)
        except SchemaRegistryError as error:
            if error.http_status_code != HTTPStatus.NOT_FOUND or error.error_code == _SCHEMA_NOT_FOUND:
                raise
        self._client.get_schema_types()  # Raises if the status came from a wrong URL instead.
        return None

    def _fetch_references(self, schema: Schema, fmt: str | None) -> list[tuple[str, str]]:
        references = []
        for reference in schema.references or ():
            registered = self._client.get_version(
                str(reference.subject), reference.version or "latest", True, fmt
            )
            references += self._fetch_references(registered.schema, fmt)
            references.append((str(reference.name), registered.schema.schema_str or ""))
        return references
