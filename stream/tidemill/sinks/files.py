"""The JSON Lines sink, and the set of sinks that a replay writes."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import orjson

from tidemill.sinks.parquet import ParquetSink
from tidemill.steps import Output
from tidemill.store.directory import JSON_OPTIONS, RunDirectory


class JsonLinesSink:
    """Appends records to the file `name`, after truncating it to the `size` that a `commit` returned."""

    def __init__(self, run_directory: RunDirectory, name: str, size: int) -> None:
        self._run_directory, self._name, self._is_dirty = run_directory, name, False
        run_directory.append(name, b"")
        if run_directory.get_size(name) > size:
            run_directory.truncate(name, size)

    def write(self, records: Sequence[Mapping[str, Any]]) -> None:
        if records:
            data = b"".join(orjson.dumps(record, option=JSON_OPTIONS) for record in records)
            self._run_directory.append(self._name, data)
            self._is_dirty = True

    def commit(self) -> int:
        """Make the records durable and return the file size in bytes."""
        self._run_directory.append(self._name, b"")  # Log rotation may have moved the file.
        if self._is_dirty:
            self._run_directory.sync(self._name)
            self._is_dirty = False
        return self._run_directory.get_size(self._name)


class FileSinks:
    """A replay's sinks, truncated to the `position` that a `commit` returned. An empty one is the start."""

    def __init__(self, run_directory: RunDirectory, position: Mapping[str, int], *, outcomes: bool) -> None:
        self._rejected_sink = JsonLinesSink(run_directory, "rejected.jsonl", position.get("rejected", 0))
        names = (
            ["predictions", "outcomes"] if outcomes or run_directory.exists("outcomes") else ["predictions"]
        )
        self._table_sinks = {name: ParquetSink(run_directory, name, position.get(name, 0)) for name in names}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sink in self._table_sinks.values():
            sink.abort()

    def write(self, output: Output) -> None:
        self._rejected_sink.write(output.rejected)
        for name, sink in self._table_sinks.items():
            sink.write(getattr(output, name))

    def commit(self) -> dict[str, int]:
        """Make all output durable. This must precede the snapshot that stores the returned position."""
        position = {"rejected": self._rejected_sink.commit()}
        return position | {name: sink.commit() for name, sink in self._table_sinks.items()}
