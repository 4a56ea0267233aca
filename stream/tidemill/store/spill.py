"""A FIFO queue of table rows that spills to disk above a memory limit."""

import itertools
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import crc32c
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill_models.features.tables import concatenate_tables
from tidemill_models.types import State

MEGABYTE = 1 << 20
_COLUMN_OVERHEAD_BYTES = 256
"""Arrow's approximate overhead per array, which dominates the size of a one-row batch."""
_SMALL_BATCH_ROWS = 1024
_MAX_INLINE_BYTES = MEGABYTE // 4
"""A tail up to this size is stored in the state, so that frequent snapshots do not each create a file."""


class _SpillFile(NamedTuple):
    name: str
    row_count: int
    byte_count: int
    checksum: int


class SpillQueue:
    """The oldest rows are in immutable files. The tail, up to `memory_bytes` and one batch, is in memory.

    Batches may differ in schema. Without `run_directory`, nothing spills. Once a state lists a file, only the
    snapshot store deletes it.
    """

    def __init__(self, run_directory: Path | None, name: str, memory_bytes: int = 4 * MEGABYTE) -> None:
        self._directory = run_directory / "pending" if run_directory else None
        self._name, self._memory_bytes = name, memory_bytes
        self.set_state({"files": [], "taken": 0, "tail": []})

    def __len__(self) -> int:
        return self._row_count

    @property
    def spilled_bytes(self) -> int:
        return sum(file.byte_count for file in list(self._files))

    def push(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if self._tail_bytes > self._memory_bytes:  # A pop usually follows a push, and may make room.
            self._spill_tail()
        byte_count = batch.nbytes + _COLUMN_OVERHEAD_BYTES * (batch.num_columns + 1)
        self._tail.append((batch, byte_count))
        self._tail_bytes += byte_count
        self._row_count += batch.num_rows

    def pop(self, row_count: int) -> list[pa.RecordBatch]:
        """Remove and return the oldest `row_count` rows, or all rows if there are fewer."""
        row_count, batches = min(row_count, self._row_count), []
        self._row_count -= row_count
        while row_count:
            batches.append(self._pop_file(row_count) if self._files else self._pop_tail(row_count))
            row_count -= batches[-1].num_rows
        return batches

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield every row, oldest first, without removing any."""
        for index, file in enumerate(self._files):
            yield from self._read_file(file, 0 if index else self._head_offset)
        yield from (batch for batch, _ in self._tail)

    def get_state(self) -> State:
        if self._tail_bytes > _MAX_INLINE_BYTES:
            self._spill_tail()
        self._unlisted_names.clear()
        return {
            "spill_files": [file.name for file in self._files],
            "files": [list(file) for file in self._files],
            "taken": self._head_offset,
            "tail": list(self._coalesce_tail()),
        }

    def set_state(self, state: State) -> None:
        """Opens no file, so a reader can load a state whose files were deleted."""
        self._files = deque(_SpillFile(*file) for file in state["files"])
        self._unlisted_names: set[str] = set()
        self._head_offset: int = state["taken"]  # rows popped from the first file
        self._head: deque[pa.RecordBatch] = deque()  # the rest of that file, once it is open
        self._tail = deque((batch, batch.nbytes) for batch in state["tail"])
        self._tail_bytes: int = sum(byte_count for _, byte_count in self._tail)
        spilled_row_count = sum(file.row_count for file in self._files) - self._head_offset
        self._row_count: int = spilled_row_count + sum(map(len, state["tail"]))

    def _pop_tail(self, row_count: int) -> pa.RecordBatch:
        batch, byte_count = self._tail.popleft()
        remaining_bytes = byte_count * max(0, batch.num_rows - row_count) // batch.num_rows
        if row_count < batch.num_rows:
            self._tail.appendleft((batch.slice(row_count), remaining_bytes))
        self._tail_bytes -= byte_count - remaining_bytes
        return batch.slice(0, min(row_count, batch.num_rows))

    def _pop_file(self, row_count: int) -> pa.RecordBatch:
        file = self._files[0]
        if not self._head:
            self._head.extend(self._read_file(file, self._head_offset))
        batch = self._head.popleft()
        if row_count < batch.num_rows:
            self._head.appendleft(batch.slice(row_count))
            batch = batch.slice(0, row_count)
        self._head_offset += batch.num_rows
        if self._head_offset == file.row_count:
            self._files.popleft()
            self._head_offset = 0
            if file.name in self._unlisted_names:
                self._unlisted_names.remove(file.name)
                self._get_path(file.name).unlink()
        return batch

    def _coalesce_tail(self) -> Iterator[pa.RecordBatch]:
        """Yield the tail, concatenating consecutive small batches of the same schema."""
        batches = (batch for batch, _ in self._tail)
        groups = itertools.groupby(batches, lambda batch: (len(batch) < _SMALL_BATCH_ROWS, batch.schema))
        for (is_small, _), group in groups:
            yield from [concatenate_tables(list(group))] if is_small else group

    def _spill_tail(self) -> None:
        """Write one file, with one Arrow stream for each group of consecutive batches of the same schema."""
        if self._directory is None:
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        # A random name, because a run that falls back to an older snapshot must not overwrite a newer one's.
        path = self._get_path(f"{self._name}-{uuid.uuid4().hex}.arrow")
        with pa.OSFile(str(path), "wb") as sink:
            for schema, group in itertools.groupby(self._coalesce_tail(), lambda batch: batch.schema):
                with pa.ipc.new_stream(sink, schema) as writer:
                    for batch in group:
                        writer.write_batch(batch)
        content, row_count = _map_file(path), sum(len(batch) for batch, _ in self._tail)
        self._files.append(_SpillFile(path.name, row_count, content.size, crc32c.crc32c(content)))
        self._unlisted_names.add(path.name)
        self._tail.clear()
        self._tail_bytes = 0

    def _read_file(self, file: _SpillFile, row_offset: int) -> Iterator[pa.RecordBatch]:
        path = self._get_path(file.name)
        if not path.exists() or crc32c.crc32c(content := _map_file(path)) != file.checksum:
            raise TidemillError(f"Spill file {path} is missing or corrupt. Restore it, or start a new run.")
        source = pa.BufferReader(content)
        while source.tell() < file.byte_count:
            for batch in pa.ipc.open_stream(source):
                if row_offset < batch.num_rows:
                    yield batch.slice(row_offset)
                row_offset = max(0, row_offset - batch.num_rows)

    def _get_path(self, name: str) -> Path:
        if self._directory is None:
            raise TidemillError(f"Cannot read spill file {name}: this engine has no run directory.")
        return self._directory / name


def _map_file(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
