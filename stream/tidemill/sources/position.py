"""Resume positions, and file identity: whether an input is still the file that a position refers to.

A sequential reader checksums every byte that it consumes. A coordinator assigns splits without reading them,
so it stores a sampled fingerprint instead. All TypedDict keys here are stored in snapshots.
"""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from crc32c import crc32c

from tidemill.errors import TidemillError
from tidemill.sources.stream import HEAD_BYTES, STANDARD_INPUT, ByteStream, is_pipe

# Timestamps are too coarse to prove that a small file was not written twice.
_ALWAYS_VERIFIED_BYTES = 2**20
_SAMPLE_COUNT, _SAMPLE_BYTES = 64, 2**14
_TRUNCATED = "truncated or replaced: it ends before the offset that this run had reached"
_MODIFIED = "replaced or edited: the bytes that this run has read have a different checksum"


InputKey = tuple[str, int]
"""An input's canonical path, and the number of its earlier occurrences in the input list."""


class PartialRecord(TypedDict):
    """A final record with no line terminator, which may have been partly written."""

    length: int
    checksum: int
    was_read: bool


class FilePosition(TypedDict):
    """The offset just after a record, or just before it if it is partial."""

    offset: int
    checksum: int
    head_checksum: int
    line: int  # The number of line terminators, or Parquet rows, before the offset.
    fragment: PartialRecord | None


class FileCheckpoint(TypedDict):
    """The position reached in one input."""

    path: str
    repeat: int  # The number of earlier occurrences of `path` in the input list.
    stamp: list[int] | None  # From `get_stat_signature`.
    place: FilePosition
    finished: bool


class FileSourcePosition(TypedDict):
    """The resume position of a `FileSource`: the total record count and a checkpoint per input."""

    records: int
    files: list[FileCheckpoint]


def get_position(stream: ByteStream, line_count: int, partial: PartialRecord | None = None) -> FilePosition:
    """Return the current position of `stream`, which has consumed `line_count` lines or Parquet rows."""
    return {
        "offset": stream.offset,
        "checksum": stream.checksum,
        "head_checksum": stream.head_checksum,
        "line": line_count,
        "fragment": partial,
    }


def resolve_path(path: str) -> str:
    """Return the canonical path under which an input's position is stored. All pipes share one."""
    return STANDARD_INPUT if is_pipe(path) else str(Path(path).resolve())


def get_stat_signature(path: str) -> list[int] | None:
    """Return the size, mtime and ctime of `path`, which change on every write, or None for a pipe."""
    if is_pipe(path):
        return None
    status = Path(path).stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_unmodified(checkpoint: FileCheckpoint, stat_signature: list[int] | None) -> bool:
    """Whether `stat_signature` alone shows that the file is unchanged since `checkpoint`."""
    is_large = checkpoint["place"]["offset"] > _ALWAYS_VERIFIED_BYTES
    return is_large and stat_signature is not None and stat_signature == checkpoint["stamp"]


def has_same_prefix(stream: ByteStream, position: FilePosition) -> bool:
    """Whether the unconsumed `stream` starts with the same bytes as the input of `position`."""
    if position["offset"] == 0 and (partial := position["fragment"]):
        return bool(crc32c(stream.peek(partial["length"])) == partial["checksum"])
    return bool(crc32c(stream.peek(min(position["offset"], HEAD_BYTES))) == position["head_checksum"])


def list_input_keys(paths: Sequence[str]) -> list[InputKey]:
    counts: Counter[str] = Counter()
    keys = []
    for path in map(resolve_path, paths):
        keys.append((path, counts[path]))
        counts[path] += 1
    return keys


def follow_moves(
    checkpoints: Sequence[FileCheckpoint], inputs: Sequence[InputKey], encoding: str | None
) -> dict[InputKey, FileCheckpoint]:
    """Return `checkpoints` by key, with those of renamed or compressed files moved to their `inputs`.

    A checkpoint whose path now has another known file gets a negative `repeat`, in case its file returns.
    """

    def find_match(path: str, keys: Iterable[InputKey]) -> InputKey | None:
        if is_pipe(path):
            return None
        with ByteStream(path, encoding) as stream:
            return next((key for key in keys if has_same_prefix(stream, stored[key]["place"])), None)

    stored = {(entry["path"], entry["repeat"]): entry for entry in checkpoints}
    displaced = [
        key
        for key, entry in stored.items()
        if key[0] != STANDARD_INPUT
        and (key[1] < 0 or (get_stat_signature(key[0]) != entry["stamp"] and not find_match(key[0], [key])))
    ]
    moved = {}
    for key in [key for key in inputs if key not in stored or key in displaced]:
        if displaced and (origin := find_match(key[0], displaced)):
            displaced.remove(origin)
            moved[key] = stored.pop(origin)
    for key in moved.keys() & stored.keys():
        moved[key[0], min(0, *(repeat for path, repeat in stored if path == key[0])) - 1] = stored[key]
    return stored | {key: entry | {"path": key[0], "repeat": key[1]} for key, entry in moved.items()}


def verify_prefix(stream: ByteStream, position: FilePosition) -> None:
    """Raise `TidemillError` if the first bytes of the unconsumed `stream` do not match `position`."""
    required_size = min(position["offset"], HEAD_BYTES)
    if len(stream.peek(required_size)) < required_size:
        raise create_changed_error(stream.name, _TRUNCATED)
    if not has_same_prefix(stream, position):
        raise create_changed_error(stream.name, _MODIFIED)


def seek_and_verify(stream: ByteStream, checkpoint: FileCheckpoint, stat_signature: list[int] | None) -> None:
    """Advance `stream` to `checkpoint`. Raise `TidemillError` if any earlier byte has changed."""
    position, partial = checkpoint["place"], checkpoint["place"]["fragment"]
    if stream.is_seekable and is_unmodified(checkpoint, stat_signature):
        stream.seek(position["offset"], position["checksum"], position["head_checksum"])
        return
    stream.advance_to(position["offset"])
    partial_size = partial["length"] if partial else 0
    tail = stream.peek(partial_size)
    if stream.offset + len(tail) < position["offset"] + partial_size:
        raise create_changed_error(stream.name, _TRUNCATED)
    if stream.checksum != position["checksum"] or (partial and crc32c(tail) != partial["checksum"]):
        raise create_changed_error(stream.name, _MODIFIED)


def compute_fingerprint(path: str, size: int) -> Iterator[int]:
    """Yield the checksum of the first 16 KiB, then of 1 MiB sampled evenly from the first `size` bytes."""
    checksum = 0
    with Path(path).open("rb") as file:
        for index in range(_SAMPLE_COUNT):
            file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLE_COUNT - 1))
            checksum = crc32c(file.read(min(_SAMPLE_BYTES, size)), checksum)
            if index in (0, _SAMPLE_COUNT - 1):
                yield checksum


def matches_fingerprint(path: str, size: int, fingerprint: list[int], allow_append: bool) -> bool:
    """Whether `path` is the file that had `size` and `fingerprint`, or (if `allow_append`) extends it."""
    current_size = Path(path).stat().st_size if Path(path).is_file() else -1
    is_valid_size = current_size == size or (current_size > size > 0 and allow_append)
    return is_valid_size and all(map(operator.eq, compute_fingerprint(path, size), fingerprint))


def create_changed_error(name: str, cause: str) -> TidemillError:
    return TidemillError(
        f"{name} was {cause}. Restore it, give the new data a new file name, or start a new run with --out."
    )
