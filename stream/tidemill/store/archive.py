"""The snapshot file: an uncompressed zip of JSON, NumPy and Arrow members, each with its CRC-32."""

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.positions import Position, dump_position, parse_position
from tidemill.protocols import Summary
from tidemill.steps import JsonObject
from tidemill.store.migrations import FORMAT, migrate_header
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.learners.lazy_rows import CHUNK_ROWS, BorrowedRows, StoredRows
from tidemill_models.types import State

_KeyPath: TypeAlias = list[str | int]
_STORED_KEYS = {"event_count": "events", "last_command_id": "last_control", "unpromoted_count": "held"}
_POSITION_KEYS = ("position", "parent_position")


class CorruptSnapshotError(TidemillError):
    """A snapshot is truncated or fails its checksums."""


@dataclasses.dataclass(frozen=True)
class Header:
    """A snapshot's metadata, which is read without loading its arrays."""

    name: str
    version: int
    event_count: int
    time: float
    """In epoch seconds."""
    settings: JsonObject
    summary: Summary
    position: Position | None
    """None before the first step."""
    incident_bytes: int
    spill_files: list[str]
    last_command_id: int
    paused: bool
    origin: str | None
    """The run's `--from` argument."""
    parent_position: Position | None
    """The position in the snapshot that `origin` named."""
    promoted: str
    """The name of the snapshot to serve while this one is the newest."""
    unpromoted_count: int = 0
    """The consecutive snapshots, up to this one, that were not promoted."""
    hold_reason: str | None = None
    """Why this snapshot was not promoted, as a sentence."""
    incident: IncidentRecord | None = None
    """The promotion gate's record, which follows the first `incident_bytes` of drift.jsonl."""


def write_archive(file: IO[bytes], header: Header, state: State) -> None:
    with create_archive(file, state) as archive:
        write_header(archive, header)


@contextlib.contextmanager
def create_archive(file: IO[bytes], state: State) -> Iterator[zipfile.ZipFile]:
    """Write `state` to `file`, and yield the archive for `write_header`."""
    with zipfile.ZipFile(file, "w") as archive:
        _write_state(archive, state)
        del state
        yield archive


def write_header(archive: zipfile.ZipFile, header: Header) -> None:
    fields = {_STORED_KEYS.get(key, key): value for key, value in vars(header).items()}
    fields |= {key: dump_position(fields[key]) for key in _POSITION_KEYS}
    archive.writestr("header.json", json.dumps({"format": FORMAT, **fields}, default=_convert_scalar))


def _write_state(archive: zipfile.ZipFile, state: State) -> None:
    """Write each array or table in `state` as a member, and the rest as `state.json`."""
    members: list[tuple[_KeyPath, Any]] = []
    tree, index = _extract_members(state, [], members), {}
    for number, (key_path, value) in enumerate(members):
        name = f"{number}.{'npy' if isinstance(value, np.ndarray | BorrowedRows) else 'arrows'}"
        index[name] = {"path": key_path, "batch": isinstance(value, pa.RecordBatch)}
        with archive.open(name, "w", force_zip64=True) as member:
            _write_member(member, value)
    archive.writestr("state.json", json.dumps({"state": tree, "members": index}, default=_convert_scalar))


def read_header(file: IO[bytes], name: str) -> Header:
    """Read the header of the snapshot `name` from `file`."""
    with _open_archive(file, name) as archive:
        fields = json.loads(archive.read("header.json"))
        if (stored_format := fields.pop("format")) > FORMAT:
            raise TidemillError(
                f"The snapshot {name} has format {stored_format}, and this tidemill reads up to format "
                f"{FORMAT}. Upgrade tidemill."
            )
        fields = migrate_header(fields, stored_format)
        fields |= {key: fields.pop(stored_key) for key, stored_key in _STORED_KEYS.items()}
        fields |= {key: parse_position(fields[key]) for key in _POSITION_KEYS}
        fields["name"] = name
        return Header(**fields)


def read_state(file: IO[bytes], name: str, *, defers_tables: bool = False) -> State:
    """Read and verify the state of the snapshot `name` from `file`.

    With `defers_tables`, the contents of weight tables are `StoredRows`, which need `file` to stay open.
    """
    with _open_archive(file, name) as archive:
        contents = json.loads(archive.read("state.json"))
        state: State = contents["state"]
        for member, entry in contents["members"].items():
            parent = state
            for key in entry["path"][:-1]:
                parent = parent[key]
            if defers_tables and entry["path"][-1] == "contents":
                parent["contents"] = StoredRows(partial(_iter_row_chunks, file, name, member))
            else:
                parent[entry["path"][-1]] = _read_member(archive, member, is_batch=entry["batch"])
        return state


def verify_checksums(file: IO[bytes], name: str) -> None:
    """Check every member of the snapshot `name`, in constant memory."""
    with _open_archive(file, name) as archive:
        if member := archive.testzip():
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {member!r}")


@contextlib.contextmanager
def _open_archive(file: IO[bytes], name: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (TidemillError, MemoryError):
        raise
    except Exception as error:  # A corrupt byte can raise almost any error of the three parsers.
        raise CorruptSnapshotError(f"The snapshot {name} is corrupt ({error}).") from error


def _extract_members(value: Any, key_path: _KeyPath, members: list[tuple[_KeyPath, Any]]) -> Any:
    """Copy a state, replacing each array and table by None and appending it to `members`."""
    if isinstance(value, dict):
        return {key: _extract_members(item, [*key_path, str(key)], members) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_members(item, [*key_path, index], members) for index, item in enumerate(value)]
    if isinstance(value, np.ndarray | BorrowedRows | pa.Table | pa.RecordBatch):
        members.append((key_path, value))
        return None
    return value


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A snapshot cannot store a {type(value).__name__}.")


def _write_member(member: IO[bytes], value: Any) -> None:
    if isinstance(value, np.ndarray | BorrowedRows):
        # NumPy's own writer would copy an array in chunks of 16 MB.
        header = {"descr": np.lib.format.dtype_to_descr(value.dtype), "fortran_order": False}
        np.lib.format.write_array_header_1_0(member, header | {"shape": value.shape})
        chunks = value.iter_chunks() if isinstance(value, BorrowedRows) else [value]
        member.writelines(np.ravel(chunk).view(np.uint8).data for chunk in chunks)
    else:
        with pa.ipc.new_stream(member, value.schema) as writer:
            writer.write(value)


def _iter_row_chunks(file: IO[bytes], name: str, member_name: str) -> Iterator[np.ndarray]:
    with _open_archive(file, name) as archive, archive.open(member_name) as member:
        np.lib.format.read_magic(member)
        (row_count, width), _, dtype = np.lib.format.read_array_header_1_0(member)
        for _ in range(row_count // CHUNK_ROWS + 1):
            yield np.frombuffer(member.read(CHUNK_ROWS * width * dtype.itemsize), dtype).reshape(-1, width)


def _read_member(archive: zipfile.ZipFile, name: str, *, is_batch: bool) -> Any:
    if name.endswith(".npy"):
        with archive.open(name) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared only at the end of the member.
            return array
    reader = pa.ipc.open_stream(archive.read(name))
    return reader.read_next_batch() if is_batch else reader.read_all()
