"""Protobuf values, decoded with the descriptors that Schema Registry holds. No generated class is needed."""

import io
from collections.abc import Sequence

import orjson
from confluent_kafka.schema_registry.common.protobuf import _init_pool, _str_to_proto
from confluent_kafka.schema_registry.common.serde import SchemaId
from google.protobuf import descriptor_pool, json_format, message_factory

from tidemill.sources.json_parsers import DecodeError

_ROOT_NAME = "tidemill-root.proto"


class ProtobufSchema:
    """`text` is a `FileDescriptorProto` in Base64. `references` has the name and the text of each import."""

    def __init__(self, text: str, references: Sequence[tuple[str, str]]) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        _init_pool(self._pool)  # The well-known types, which the registry does not list as references.
        try:
            for name, file_text in (*references, (_ROOT_NAME, text)):
                if not self._has_file(name):
                    self._pool.Add(file := _str_to_proto(name, file_text))
            self._file = file
        except Exception:
            raise DecodeError("its schema is not valid Protobuf") from None

    def convert_to_json(self, value: bytes) -> bytes | DecodeError:
        """Return `value`, which starts with its schema id and message indexes, as JSON or else an error."""
        try:
            identifier = SchemaId("PROTOBUF")
            body = identifier.from_bytes(io.BytesIO(value)).read()
            first_index, *nested_indexes = identifier.message_indexes or [0]
            definition = self._file.message_type[first_index]
            names = [self._file.package, definition.name]
            for index in nested_indexes:
                definition = definition.nested_type[index]
                names.append(definition.name)
            descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
            # A zero is absent from the wire, but it is a value: the label 0, for one.
            fields = json_format.MessageToDict(
                message_factory.GetMessageClass(descriptor).FromString(body),
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
                descriptor_pool=self._pool,
            )
        except Exception:
            # The frame, the indexes, the parser and the JSON mapping each have exceptions of their own.
            return DecodeError("not valid Protobuf for its schema")
        return orjson.dumps(fields)

    def _has_file(self, name: str) -> bool:
        try:
            self._pool.FindFileByName(name)
        except KeyError:
            return False
        return True
