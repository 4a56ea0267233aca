"""Searches stored data for the planted sensitive values."""

import io
import struct
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from tests.compatibility.sensitive_scenario import PLANTED_TEXT, SALARIES, SENSITIVE

SENSITIVE_SETTING = f"data.sensitive={','.join(SENSITIVE)}"
WINDOW_SETTINGS = ("data.id=id", "data.time=time", "labels.window=5000s", "labels.default=0")

_TEXT_PATTERNS = [str(value).encode() for value in (*PLANTED_TEXT, *SALARIES)]
_BINARY_PATTERNS = [struct.pack(layout, salary) for salary in SALARIES for layout in ("<q", "<d")]


def expand_content(data):
    """Yield `data`, and the decompressed content of any zip, Parquet or Arrow data in it."""
    yield data
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from expand_content(archive.read(name))
    elif data.startswith(b"PAR1"):
        yield str(pq.read_table(io.BytesIO(data)).to_pydict()).encode()
    elif data.startswith(b"ARROW1"):
        yield str(pa.ipc.open_file(data).read_all().to_pydict()).encode()
    elif data.startswith(b"\xff\xff\xff\xff"):
        reader = pa.BufferReader(data)
        while reader.tell() < len(data):
            yield str(pa.ipc.open_stream(reader).read_all().to_pydict()).encode()


def find_planted_values(data):
    contents = list(expand_content(data.encode() if isinstance(data, str) else data))
    lower_case, original = b"".join(contents).lower(), b"".join(contents)
    found = [pattern for pattern in _TEXT_PATTERNS if pattern in lower_case]
    return found + [pattern for pattern in _BINARY_PATTERNS if pattern in original]


def find_leaking_files(directory):
    """Return the planted values in each file under `directory` that has any."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert paths
    return {path.name: found for path in paths if (found := find_planted_values(path.read_bytes()))}
