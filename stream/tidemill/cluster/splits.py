"""Divides a replay's input into rounds and each round into splits per worker, and reads those splits.

A round is a contiguous range of the input, so no model trains on an event later than one that it predicts.
Between rounds, the position is one offset per file, independent of the worker count.
"""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import pyarrow as pa
import pyarrow.parquet

from tidemill.errors import TidemillError, UsageError
from tidemill.settings import Settings
from tidemill.sources.files import create_reader
from tidemill.sources.formats import COLUMNAR_FORMATS, detect_format
from tidemill.sources.lakehouse import PartitionColumns, refuse_rewritten_table
from tidemill.sources.listing import list_files
from tidemill.sources.position import (
    compute_fingerprint,
    create_changed_error,
    matches_fingerprint,
    resolve_path,
)
from tidemill.sources.ranges import Batcher, split_lines
from tidemill.sources.stream import BLOCK_BYTES, HEAD_BYTES, ByteStream, is_pipe
from tidemill.steps import Batch

logger = logging.getLogger(__name__)

_MIN_EVENTS_PER_WORKER = 1000
_MIN_ROUND_FRACTION = 0.01
_ROUND_GROWTH = 0.4
"""A round's size relative to the input before it, so merges are frequent while the model changes fast."""
_MAX_ESTIMATED_RECORD_BYTES = 4096


class FileProgress(TypedDict):
    """The stored progress in one input. Its units are rows for Parquet and decompressed bytes for text."""

    path: str
    size: int
    fingerprint: list[int]
    length: int
    exact: bool  # False if `length` is an estimate, as for a large compressed file.
    growable: bool
    events_a_unit: float  # The estimated number of events per unit.
    done: int  # The number of units assigned to workers.


class FileSplit(NamedTuple):
    """The records of a file that start in units `[start, stop)`."""

    path: str
    start: int
    stop: float


def resolve_input_paths(files: Sequence[str]) -> list[str]:
    """Expand `files` into canonical file paths. Raise `UsageError` if any is a pipe."""
    paths = list_files(files, log_skipped=True)
    if any(map(is_pipe, paths)):
        raise UsageError("Workers read the input themselves, so it cannot be a pipe. Save it to a file.")
    return list(map(resolve_path, paths))


class SplitEnumerator:
    """Assigns splits of `paths` to workers, including the files and data added since `state` was saved."""

    def __init__(self, paths: Sequence[str], settings: Settings, state: Sequence[FileProgress] = ()) -> None:
        self._max_events_per_worker = settings.cluster.merge_events
        refuse_rewritten_table([file["path"] for file in state if file["done"]], paths)
        self._unmatched = copy.deepcopy(list(state))
        matches = [
            self._pop_match(path, [file for file in self._unmatched if file["path"] == path])
            for path in paths
        ]
        renamed = [file for file in self._unmatched if not _is_same_file(file["path"], file)]
        matches = [
            match or self._pop_match(path, renamed) for path, match in zip(paths, matches, strict=True)
        ]
        self._files = [self._resume_file(*pair, settings) for pair in zip(paths, matches, strict=True)]

    def get_state(self) -> list[FileProgress]:
        return copy.deepcopy(self._unmatched + self._files)

    def get_progress(self) -> tuple[float, float]:
        """Return the estimated numbers of assigned events and of all events."""
        assigned = sum(file["done"] * file["events_a_unit"] for file in self._files)
        return assigned, sum(file["length"] * file["events_a_unit"] for file in self._files)

    @property
    def is_done(self) -> bool:
        return all(file["done"] == file["length"] for file in self._files)

    def assign_round(self, worker_count: int) -> list[list[FileSplit]]:
        """Assign the next round, and return the splits of each of `worker_count` workers."""
        assigned, total = self.get_progress()
        remaining, max_size = total - assigned, self._max_events_per_worker * worker_count
        size = max(
            _MIN_EVENTS_PER_WORKER * worker_count, _ROUND_GROWTH * assigned, _MIN_ROUND_FRACTION * total
        )
        size = min(size, max_size)
        event_counts = [size / worker_count] * worker_count
        if remaining < min(1.5 * size, max_size):  # Avoid a very small final round.
            event_counts = [remaining / worker_count] * (worker_count - 1) + [math.inf]
        return list(map(self._assign_splits, event_counts))

    def _assign_splits(self, event_count: float) -> list[FileSplit]:
        splits = []
        for file in self._files:
            start, remaining = file["done"], file["length"] - file["done"]
            if remaining and event_count > 0:
                unit_count = math.ceil(min(remaining, event_count / file["events_a_unit"]))
                file["done"] += unit_count
                event_count = (
                    event_count - unit_count * file["events_a_unit"] if unit_count == remaining else 0
                )
                is_unbounded = unit_count == remaining and not file["exact"]
                splits.append(FileSplit(file["path"], start, math.inf if is_unbounded else file["done"]))
        return splits

    def _pop_match(self, path: str, candidates: list[FileProgress]) -> FileProgress | None:
        match = next((file for file in candidates if _is_same_file(path, file)), None)
        if match:
            candidates.remove(match)
            self._unmatched.remove(match)
        return match

    def _resume_file(self, path: str, match: FileProgress | None, settings: Settings) -> FileProgress:
        if match and Path(path).stat().st_size == match["size"]:
            return match | {"path": path}
        if match:
            return _measure_file(path, settings) | {"done": match["done"]}
        if any(file["path"] == path and file["done"] for file in self._unmatched):
            raise create_changed_error(path, "replaced, edited or truncated since this run read it")
        self._unmatched = [file for file in self._unmatched if file["path"] != path]
        return _measure_file(path, settings)


class SplitReader:
    """Reads a worker's splits. The last file stays open, so a later split of it needs no rescan."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stream: ByteStream | None = None
        self._previous_stop = 0.0

    def read_split(self, split: FileSplit) -> Iterator[Batch]:
        if self._stream is None or self._stream.path != split.path or split.start < self._previous_stop:
            self.close()
            if not Path(split.path).is_file():
                raise TidemillError(
                    f"A worker cannot find {split.path}. Every node needs it at the same path."
                )
            settings = self._settings
            stream = ByteStream(split.path, settings.input.encoding).__enter__()
            file_format = detect_format(stream, settings)
            self._reader = create_reader(stream, file_format, settings, Batcher(settings.engine), None)
            self._stream = stream
        self._previous_stop = split.stop
        yield from map(PartitionColumns(split.path).add_to, self._reader.read_split(split.start, split.stop))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None


def _is_same_file(path: str, file: FileProgress) -> bool:
    return matches_fingerprint(path, file["size"], file["fingerprint"], allow_append=file["growable"])


def _measure_file(path: str, settings: Settings) -> FileProgress:
    size = Path(path).stat().st_size
    with ByteStream(path, settings.input.encoding) as stream:
        head = stream.peek(HEAD_BYTES if stream.is_seekable else BLOCK_BYTES)
        is_exact, allow_append, events_per_unit = True, False, 1.0
        if head and (file_format := detect_format(stream, settings)) in COLUMNAR_FORMATS:
            if file_format != "parquet":
                raise UsageError(
                    f"Workers cannot split {path}, whose format is {file_format}. Convert it to Parquet."
                )
            length = _count_parquet_rows(stream)
        else:
            line_count = len(split_lines(head, True)[0])
            events_per_unit = max(line_count / max(len(head), 1), 1 / _MAX_ESTIMATED_RECORD_BYTES)
            allow_append, length = stream.is_seekable, size if stream.is_seekable else len(head)
            if not stream.is_seekable and len(head) == BLOCK_BYTES:
                stream.advance_to(BLOCK_BYTES)
                is_exact, length = False, size * BLOCK_BYTES // max(stream.raw_offset, 1)
    if not length:
        logger.warning("There are no records in %s.", path)
    return {
        "path": path,
        "size": size,
        "fingerprint": list(compute_fingerprint(path, size)),
        "length": length,
        "exact": is_exact,
        "growable": allow_append,
        "events_a_unit": events_per_unit,
        "done": 0,
    }


def _count_parquet_rows(stream: ByteStream) -> int:
    if not stream.is_seekable:
        raise UsageError(f"Workers cannot split the Parquet file inside {stream.name}. Extract it first.")
    try:
        return int(pyarrow.parquet.read_metadata(stream.path).num_rows)
    except (pa.ArrowException, OSError) as error:
        raise TidemillError(f"{stream.name} is truncated or corrupt: {error}") from None
