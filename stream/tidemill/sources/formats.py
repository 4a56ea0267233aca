"""File format detection."""

import codecs
import contextlib
import json
import re
from pathlib import Path

from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.settings.operations import Format
from tidemill.sources.stream import HEAD_BYTES, ByteStream

SUFFIX_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".libsvm", ".svm", ".svmlight"], "libsvm"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".avro": "avro",
    ".orc": "orc",
    ".vw": "vw",
}
_MAGIC_NUMBERS: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"Obj\x01": "avro",
}
COLUMNAR_FORMATS = frozenset({"parquet", "arrow", "avro", "orc"})
_WORKBOOK_MAGIC, _ORC_MAGIC = b"\xd0\xcf\x11\xe0", re.compile(rb"ORC[^ -~\t\r\n]|ORC\n[\0-\10]")
_SAMPLE_LINE_COUNT = 20
_LINE_PATTERNS: dict[Format, re.Pattern[bytes]] = {
    "json": re.compile(rb"\s*\{.*"),
    "vw": re.compile(rb"([\w-]+ +(?=[\d']))?([-+.\deE]+ +){0,3}('?[^\s|,;]* *)\|[^\s|]* +\S.*"),
    "libsvm": re.compile(rb"([-+.,\deE]+\s+)?(qid:\d+\s+)?(\d+:[-+.\deE]+(\s+|$))+(#.*)?"),
}
_JSON_DOCUMENT = re.compile(rb'\s*(\[\s*[{\]]|\{[ \t]*[\r\n]\s*")')
_ADJACENT_OBJECTS = re.compile(rb"\}[ \t,]*\{")
_VW_TAG = re.compile(rb"[^|]*('[^\s|]+\s*|[^\s|'])\|")


def detect_format(stream: ByteStream, settings: Settings) -> Format:
    """Detect the format by magic number, `input.format`, suffix or first lines, in that order."""
    magic = stream.peek(6)
    for prefix in filter(magic.startswith, _MAGIC_NUMBERS):
        return _MAGIC_NUMBERS[prefix]
    if _ORC_MAGIC.match(magic):
        return "orc"
    if magic.startswith(_WORKBOOK_MAGIC):
        raise TidemillError(f"{stream.name} is a workbook. Save it as Parquet, CSV or JSON lines.")
    by_suffix = (SUFFIX_FORMATS.get(suffix.lower()) for suffix in reversed(Path(stream.path).suffixes))
    if file_format := settings.input.format or next(filter(None, by_suffix), None):
        return file_format
    lines = _sample_lines(stream)
    if is_json_document(stream) or (lines and lines[0].startswith(b'{"')):
        return "json"
    for candidate, pattern in _LINE_PATTERNS.items():
        if 2 * sum(bool(pattern.fullmatch(line)) for line in lines) > len(lines):
            return "csv" if candidate == "vw" and _is_pipe_delimited(lines) else candidate
    return "csv"


def is_json_document(stream: ByteStream) -> bool:
    """Whether `stream` holds an array, multi-line or concatenated objects, rather than one per line."""
    lines = _sample_lines(stream)
    with contextlib.suppress(ValueError, RecursionError):
        text = lines[0].decode(errors="replace") if lines and _ADJACENT_OBJECTS.search(lines[0]) else ""
        if text[json.JSONDecoder().raw_decode(text)[1] :].lstrip(" \t,").startswith("{"):
            return True
    return not (len(lines) > 1 and lines[0].endswith(b"]")) and bool(_JSON_DOCUMENT.match(b"\n".join(lines)))


def has_vw_tags(stream: ByteStream) -> bool:
    return any(map(_VW_TAG.match, _sample_lines(stream)))


def _sample_lines(stream: ByteStream) -> list[bytes]:
    """Peek at the first lines, excluding blank lines and comments."""
    text = stream.peek(HEAD_BYTES, _SAMPLE_LINE_COUNT).removeprefix(codecs.BOM_UTF8)
    lines = map(bytes.strip, text.splitlines()[:_SAMPLE_LINE_COUNT])
    return [line for line in lines if line and not line.startswith((b"#", b"//", b"```"))]


def _is_pipe_delimited(lines: list[bytes]) -> bool:
    """Whether the first line is a header such as `price | label`."""
    first_cells = [line.partition(b"|")[0].strip() for line in lines]
    is_name = first_cells[0][:1].isalpha() and first_cells[0] not in first_cells[1:]
    return is_name and len({line.count(b"|") for line in lines}) == 1 and b":" not in lines[0]
