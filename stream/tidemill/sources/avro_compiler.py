"""Compiles an Avro schema to the `Program` that converts its records to JSON."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson

from tidemill.sources import avro_kernels as operations
from tidemill.sources.avro_kernels import Program
from tidemill.sources.table_shape import MAX_DEPTH
from tidemill_models.intrinsics import VECTOR_BYTES

_MAX_INSTRUCTIONS, _MAX_CONSTANT_BYTES = 1 << 18, 1 << 24
"""A named type is compiled at each use, so a small schema can expand exponentially."""
_MAX_PRECISION, _MAX_SCALE = 18, 6
"""Python writes a decimal with more decimal places in exponent notation."""
_PRIMITIVES = {
    "int": (operations.LONG, 0),
    "long": (operations.LONG, 0),
    "float": (operations.FLOAT, 4),
    "double": (operations.FLOAT, 8),
    "string": (operations.STRING, 0),
}
_TIMES = {
    ("int", "date"): (operations.DATE, 0, b""),
    ("long", "timestamp-millis"): (operations.TIMESTAMP, 1000, b"+00:00"),
    ("long", "timestamp-micros"): (operations.TIMESTAMP, 1, b"+00:00"),
    ("long", "local-timestamp-millis"): (operations.TIMESTAMP, 1000, b""),
    ("long", "local-timestamp-micros"): (operations.TIMESTAMP, 1, b""),
}


class _UnsupportedSchemaError(Exception):
    """The schema is recursive or too large, or has binary values or a rare logical type."""


def compile_schema(schema: Any, time_prefix: str = "") -> Program | None:
    """Compile a `schema` that fastavro has parsed, or return None if only fastavro supports it.

    `time_prefix` precedes the names of its logical types for dates and times.
    """
    compiler = _Compiler(schema.get("__named_schemas", {}) if isinstance(schema, dict) else {}, time_prefix)
    try:
        compiler.add_value(schema, 0)
    except _UnsupportedSchemaError:
        return None
    constants = np.frombuffer(bytes(compiler.constants + bytes(VECTOR_BYTES)), np.uint8)
    return Program(np.array(compiler.instructions, np.int64), constants)


class _Compiler:
    def __init__(self, named_types: dict[str, Any], time_prefix: str) -> None:
        self._named_types, self._time_prefix = dict(named_types), time_prefix
        self.instructions: list[list[int]] = []
        self.constants = bytearray()

    def add_value(self, schema: Any, depth: int) -> None:
        """Add the instructions for a value of `schema`.

        `depth` counts the enclosing unions and containers.
        """
        if depth > 2 * MAX_DEPTH:
            raise _UnsupportedSchemaError
        if isinstance(schema, list):
            self._add_branches(
                operations.SWITCH, [partial(self.add_value, item, depth + 1) for item in schema]
            )
            return
        schema = self._named_types.get(schema, {"type": schema}) if isinstance(schema, str) else schema
        if not isinstance(kind := schema["type"], str):
            raise _UnsupportedSchemaError
        if kind in ("record", "enum"):
            self._named_types[schema["name"]] = schema
        if "logicalType" in schema:
            self._add_logical_value(schema)
        elif kind in _PRIMITIVES:
            self._add_instruction(*_PRIMITIVES[kind])
        elif kind == "null":
            self._add_text(b"null")
        elif kind == "boolean":
            self._add_branches(operations.BYTE_SWITCH, self._list_text_branches([False, True]))
        elif kind == "enum":
            self._add_branches(operations.SWITCH, self._list_text_branches(schema["symbols"]))
        elif kind == "record":
            self._add_fields(schema["fields"], depth)
        elif kind in ("array", "map"):
            self._add_items(schema, depth)
        else:
            raise _UnsupportedSchemaError

    def _add_instruction(self, operation: int, first: int = 0, second: int = 0) -> list[int]:
        if len(self.instructions) == _MAX_INSTRUCTIONS or len(self.constants) > _MAX_CONSTANT_BYTES:
            raise _UnsupportedSchemaError
        self.instructions.append([operation, first, second])
        return self.instructions[-1]

    def _add_text(self, text: bytes) -> None:
        self._add_instruction(operations.TEXT, len(self.constants), len(text))
        self.constants += text

    def _list_text_branches(self, values: Sequence[Any]) -> list[Callable[[], None]]:
        return [partial(self._add_text, orjson.dumps(value)) for value in values]

    def _add_branches(self, operation: int, branches: Sequence[Callable[[], None]]) -> None:
        self._add_instruction(operation, len(branches) if operation == operations.SWITCH else 1)
        entries, exits = [self._add_instruction(operations.JUMP) for _ in branches], []
        for entry, add_branch in zip(entries, branches, strict=True):
            entry[1] = len(self.instructions)
            add_branch()
            if entry is not entries[-1]:
                exits.append(self._add_instruction(operations.JUMP))
        for jump in exits:
            jump[1] = len(self.instructions)

    def _add_fields(self, fields: Sequence[dict[str, Any]], depth: int) -> None:
        for index, field in enumerate(fields):
            self._add_text((b"," if index else b"{") + orjson.dumps(field["name"]) + b":")
            self.add_value(field["type"], depth + 1)
        self._add_text(b"}" if fields else b"{}")

    def _add_items(self, schema: dict[str, Any], depth: int) -> None:
        is_map = schema["type"] == "map"
        self._add_text(b"{" if is_map else b"[")
        start, next_item = len(self.instructions), self._add_instruction(operations.NEXT_ITEM, depth)
        if is_map:
            self._add_instruction(operations.STRING)
            self._add_text(b":")
        self.add_value(schema["values" if is_map else "items"], depth + 1)
        self._add_text(b",")
        self._add_instruction(operations.JUMP, start)
        next_item[2] = len(self.instructions)
        self._add_text(b"}" if is_map else b"]")

    def _add_logical_value(self, schema: dict[str, Any]) -> None:
        key = schema["type"], str(schema["logicalType"]).removeprefix(self._time_prefix)
        precision, scale = schema.get("precision"), schema.get("scale", 0)
        if key == ("string", "uuid"):
            self._add_instruction(operations.UUID)
            return
        if key in _TIMES:
            *instruction, suffix = _TIMES[key]
        elif (
            key == ("bytes", "decimal")
            and type(precision) is type(scale) is int
            and precision > 0
            and 0 <= scale <= _MAX_SCALE
        ):
            instruction, suffix = [operations.DECIMAL, 10 ** min(precision, _MAX_PRECISION), scale], b""
        else:
            raise _UnsupportedSchemaError
        self._add_text(b'"')
        self._add_instruction(*instruction)
        self._add_text(suffix + b'"')
