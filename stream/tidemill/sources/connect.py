"""Kafka Connect's JSON envelope, `{"schema": ..., "payload": ...}`, with its logical types and Debezium's."""

import base64
import decimal
from typing import Any

import numpy as np
import orjson

from tidemill.sources.json_parsers import DecodeError

_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium."
_TIME_UNITS = {
    f"{_CONNECT}Date": "D",
    f"{_CONNECT}Timestamp": "ms",
    f"{_DEBEZIUM}time.Date": "D",
    f"{_DEBEZIUM}time.Timestamp": "ms",
    f"{_DEBEZIUM}time.MicroTimestamp": "us",
    f"{_DEBEZIUM}time.NanoTimestamp": "ns",
}
_MAX_DECIMAL_BYTES = 512


def unwrap_envelope(record: bytes) -> bytes:
    """Return an envelope with only its decoded `payload`, or any other `record` as it is."""
    try:
        envelope = orjson.loads(record)
    except orjson.JSONDecodeError:
        return record
    if not isinstance(envelope, dict) or envelope.keys() != {"schema", "payload"}:
        return record
    if not isinstance(schema := envelope["schema"], dict) or schema.get("type") != "struct":
        return record
    if envelope["payload"] is None:
        raise DecodeError("its Kafka Connect payload is null")
    try:
        return orjson.dumps({"payload": _convert_value(envelope["payload"], schema)})
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise DecodeError("its Kafka Connect payload does not match its schema") from None


def _convert_value(value: Any, schema: dict[str, Any]) -> Any:
    name, kind = schema.get("name"), schema.get("type")
    if value is None:
        return None
    if name == f"{_CONNECT}Decimal" and isinstance(value, str):  # With decimal.format=NUMERIC it is a number.
        return _decode_decimal(value, schema["parameters"]["scale"])
    if name == f"{_DEBEZIUM}data.VariableScaleDecimal":
        return _decode_decimal(value["value"], value["scale"])
    if name in _TIME_UNITS:
        return str(np.array(value, np.int64).astype(f"datetime64[{_TIME_UNITS[name]}]"))
    if kind == "struct":
        fields = {field["field"]: field for field in schema["fields"]}
        return {key: _convert_value(item, fields.get(key, {})) for key, item in value.items()}
    if kind == "array":
        return [_convert_value(item, schema["items"]) for item in value]
    if kind == "map":  # A map whose keys are not strings is a list of pairs.
        return {str(key): _convert_value(item, schema["values"]) for key, item in dict(value).items()}
    return value


def _decode_decimal(text: str, scale: str | int) -> str:
    """`text` is the base64 of the unscaled value, in big-endian two's complement."""
    if len(text) > _MAX_DECIMAL_BYTES:
        raise ValueError(f"A decimal is longer than {_MAX_DECIMAL_BYTES} bytes.")
    unscaled = int.from_bytes(base64.b64decode(text, validate=True), signed=True)
    return str(decimal.Decimal(f"{unscaled}e{-int(scale)}"))
