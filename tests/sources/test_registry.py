import datetime
import io
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.sources.reading import to_text_rows
from tidemill.kafka.registry import RegistryDecoder, RegistryUnavailableError
from tidemill.settings import Settings

GUID = uuid.UUID(int=7)
USER = {"type": "record", "name": "User", "namespace": "shop", "fields": [{"name": "age", "type": "int"}]}
EVENT = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "id", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "tags", "type": ["null", {"type": "array", "items": "string"}]},
        {"name": "user", "type": USER},
    ],
}
EVENT_WITH_REFERENCE = EVENT | {"fields": [*EVENT["fields"][:3], {"name": "user", "type": "shop.User"}]}
RESPONSES = {
    "/schemas/ids/1": {"schema": json.dumps(EVENT)},
    f"/schemas/guids/{GUID}": {"schema": json.dumps(EVENT)},
    "/schemas/ids/2": {"schema": '{"type": "object"}', "schemaType": "JSON"},
    "/schemas/ids/3": {
        "schema": json.dumps(EVENT_WITH_REFERENCE),
        "references": [{"name": "shop.User", "subject": "user", "version": 1}],
    },
    "/subjects/user/versions/1": {"schema": json.dumps(USER), "id": 4, "subject": "user", "version": 1},
    "/schemas/ids/5": {"schema": 'syntax = "proto3";', "schemaType": "PROTOBUF"},
    "/subjects/clicks-value/versions": {"id": 1},
}
TIMESTAMP = datetime.datetime(2024, 1, 31, 10, tzinfo=datetime.UTC)
RECORD = {"id": 2**60 + 1, "at": TIMESTAMP, "tags": ["a"], "user": {"age": 30}}
ROW = {"id": str(2**60 + 1), "at": "2024-01-31T10:00:00+00:00", "tags[]": ["a"], "user.age": "30"}


class MockRegistryHandler(BaseHTTPRequestHandler):
    """A mock of the Schema Registry routes that a consumer and a producer use."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_count += 1
        response = RESPONSES.get(self.path) or RESPONSES.get(self.path.partition("?")[0])
        status = self.server.error_status or (200 if response else 404)
        if status != 200:
            response = {"error_code": self.server.error_status or self.server.not_found_code, "message": "No"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with HTTPServer(("127.0.0.1", 0), MockRegistryHandler) as server:
        server.error_status, server.request_count = None, 0
        server.not_found_code = 40403
        server.config = {"url": f"http://127.0.0.1:{server.server_port}", "max.retries": 0}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def build_frame(schema_id):
    return b"\x00" + schema_id.to_bytes(4)


def encode_avro_body():
    output = io.BytesIO()
    fastavro.schemaless_writer(output, EVENT, RECORD)
    return output.getvalue()


def test_every_framing_gives_the_same_row(registry):
    body, text = encode_avro_body(), json.dumps(RECORD, default=datetime.datetime.isoformat).encode()
    guid = b"\x01" + GUID.bytes
    values = [
        build_frame(1) + body,
        guid + body,
        build_frame(3) + body,
        build_frame(2) + text,
        text,
        body,
        body,
    ]
    headers = [None] * 4 + [
        [("trace", b"1")],
        [("__value_schema_id", guid)],
        [("__value_schema_id", build_frame(1))],
    ]
    table, errors = RegistryDecoder(Settings(), registry.config).decode(values, headers)
    assert (to_text_rows(table), errors) == ([ROW] * 7, {})


def test_confluent_serializer_output_is_decoded(registry):
    config = {"subject.name.strategy": lambda context, _: "clicks-value"}
    serializer = AvroSerializer(SchemaRegistryClient(registry.config), json.dumps(EVENT), conf=config)
    value = serializer(RECORD, SerializationContext("clicks", MessageField.VALUE))
    assert to_text_rows(RegistryDecoder(Settings(), registry.config).decode([value])[0]) == [ROW]


def test_invalid_values_are_rejected_and_adjacent_values_are_decoded(registry):
    valid = build_frame(1) + encode_avro_body()
    expected_errors = {
        valid + b"\x00": "more bytes",
        valid[:-2]: "not valid Avro",
        b"\x00\x00": "cut off",
        build_frame(9) + b"x": "does not have",
        build_frame(5) + b"x": "not valid Protobuf",
        build_frame(2) + b"{bad": "not valid JSON",
        None: "null",
        b"": "empty",
    }
    values = [value for invalid_value in expected_errors for value in (invalid_value, valid)]
    table, errors = RegistryDecoder(Settings(), registry.config).decode(values)
    assert to_text_rows(table) == [ROW] * len(expected_errors)
    assert all(reason in errors[2 * index] for index, reason in enumerate(expected_errors.values()))


@pytest.mark.parametrize("status", [401, 404, 500, 503])
def test_an_outage_rejects_nothing(registry, status):
    decoder, values = RegistryDecoder(Settings(), registry.config), [build_frame(1) + encode_avro_body()]
    registry.error_status = status
    with pytest.raises(RegistryUnavailableError, match=str(status)):
        decoder.decode(values)
    registry.error_status = None
    assert to_text_rows(decoder.decode(values)[0]) == [ROW]
    registry.error_status = status
    assert to_text_rows(decoder.decode(values)[0]) == [ROW]


def test_a_registry_that_has_stopped_rejects_nothing(registry):
    decoder = RegistryDecoder(Settings(), registry.config)
    registry.shutdown()
    registry.server_close()
    with pytest.raises(RegistryUnavailableError):
        decoder.decode([build_frame(1) + encode_avro_body()])


def test_each_schema_is_requested_once(registry):
    RegistryDecoder(Settings(), registry.config).decode(
        [build_frame(1) + encode_avro_body(), build_frame(9) + b"x"] * 50
    )
    assert registry.request_count == 2
