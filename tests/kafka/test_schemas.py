"""Lenient Avro, registry contexts and Protobuf, on a mock registry."""

import base64
import io
import json

import fastavro
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from tests.sources.reading import to_text_rows
from tests.sources.test_registry import RESPONSES, USER, build_frame, registry  # noqa: F401
from tidemill.kafka.registry import RegistryDecoder, RegistryUnavailableError
from tidemill.settings import Settings

USER_PROTO = """name: "user.proto" package: "shop" syntax: "proto3"
message_type { name: "User" field { name: "age" number: 1 type: TYPE_INT32 } }"""
EVENT_PROTO = """name: "event.proto" package: "shop" syntax: "proto3"
dependency: ["user.proto", "google/protobuf/timestamp.proto"]
message_type {
  name: "View"
  field { name: "page_id" number: 1 type: TYPE_INT64 }
  field { name: "y" number: 2 type: TYPE_INT32 }
  field { name: "user" number: 3 type_name: ".shop.User" }
  field { name: "at" number: 4 type_name: ".google.protobuf.Timestamp" }
}
message_type {
  name: "Outer"
  nested_type { name: "Click" field { name: "site" number: 1 type: TYPE_STRING } }
}"""


@pytest.fixture
def register(monkeypatch):
    def add_response(path, schema, **fields):
        text = schema if isinstance(schema, str) else json.dumps(schema)
        monkeypatch.setitem(
            RESPONSES, path, {"schema": text, "id": 10, "subject": "s", "version": 1} | fields
        )

    return add_response


@pytest.fixture
def decode(registry):  # noqa: F811
    def decode_values(*values, headers=None):
        table, errors = RegistryDecoder(Settings(), registry.config, "clicks-value").decode(values, headers)
        return to_text_rows(table), errors

    return decode_values


def build_record(**types):
    return {
        "type": "record",
        "name": "Row",
        "fields": [{"name": name, "type": kind} for name, kind in types.items()],
    }


def encode_avro(schema, record):
    fastavro.schemaless_writer(output := io.BytesIO(), schema, record)
    return build_frame(10) + output.getvalue()


def test_invalid_annotations_are_ignored_and_an_impossible_time_is_missing(register, decode):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 5}
    schema = build_record(
        x=["null", "int"], price=decimal, at={"type": "long", "logicalType": "timestamp-millis"}
    )
    schema["fields"][0]["default"] = "none"
    register("/schemas/ids/10", schema)
    plain = build_record(x=["null", "int"], price="bytes", at="long")
    rows, errors = decode(*(encode_avro(plain, {"x": 1, "price": b"a", "at": at}) for at in (0, 2**62)))
    assert errors == {}
    assert [(row["x"], row.get("at")) for row in rows] == [("1", "1970-01-01T00:00:00+00:00"), ("1", None)]


def test_a_referenced_union_is_resolved(register, decode):
    register(
        "/schemas/ids/10",
        build_record(user="shop.User"),
        references=[{"name": "types", "subject": "types", "version": 1}],
    )
    register("/subjects/types/versions/1", ["null", USER])
    assert decode(encode_avro(build_record(user=USER), {"user": {"age": 3}})) == ([{"user.age": "3"}], {})


def test_the_subject_selects_the_context(register, decode):
    register("/schemas/ids/10", build_record(other="int"))
    register("/schemas/ids/10?subject=clicks-value", build_record(x="int"))
    assert decode(encode_avro(build_record(x="int"), {"x": 3})) == ([{"x": "3"}], {})


def test_a_guid_is_rejected_by_an_older_registry_but_not_by_a_wrong_url(registry, decode, monkeypatch):  # noqa: F811
    registry.not_found_code, junk = 404, b"\x01" + b"junk" * 5
    with pytest.raises(RegistryUnavailableError):
        decode(junk)
    monkeypatch.setitem(RESPONSES, "/schemas/types", ["AVRO"])
    assert decode(junk) == ([], {0: "the registry does not have its schema"})


def test_protobuf_is_decoded_with_imports_nested_types_and_zeros(register, decode):
    files = [
        text_format.Parse(text, descriptor_pb2.FileDescriptorProto()) for text in (USER_PROTO, EVENT_PROTO)
    ]
    user_text, event_text = (base64.b64encode(file.SerializeToString()).decode() for file in files)
    references = [{"name": "user.proto", "subject": "user", "version": 1}]
    register("/schemas/ids/10", 'syntax = "proto3";', schemaType="PROTOBUF", references=references)
    register(
        "/schemas/ids/10?subject=clicks-value&format=serialized",
        event_text,
        schemaType="PROTOBUF",
        references=references,
    )
    register("/subjects/user/versions/1", user_text, schemaType="PROTOBUF")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for file in files:
        pool.Add(file)

    def encode_message(name, **fields):
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))(**fields).SerializeToString()

    view = encode_message("shop.View", page_id=2**60 + 1, y=0, user={"age": 30}, at={"seconds": 60})
    click, frame = encode_message("shop.Outer.Click", site="news"), build_frame(10)
    # The message indexes are zigzag varints: a count, then [1, 0]. A single 0 abbreviates [0].
    values = [frame + b"\0" + view, frame + b"\4\2\0" + click, click, frame + b"\0\xff", frame + b"\2\x7e"]
    rows, errors = decode(
        *values, headers=[None, None, [("__value_schema_id", frame + b"\4\2\0")], None, None]
    )
    assert [{name: value for name, value in row.items() if value is not None} for row in rows] == [
        {"page_id": str(2**60 + 1), "y": "0", "user.age": "30", "at": "1970-01-01T00:01:00Z"},
        {"site": "news"},
        {"site": "news"},
    ]
    assert errors == dict.fromkeys([3, 4], "not valid Protobuf for its schema")
