"""The actor for one shard of a replay. It processes the splits that it is assigned, on one thread."""

import contextlib
import pickle
import tempfile
import time
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tidemill.cluster.aggregation import ShardStatistics
from tidemill.cluster.coordinator import ShardReport, ShardSpec
from tidemill.cluster.splits import FileSplit, SplitReader
from tidemill.positions import ReplayShardPosition
from tidemill.runtime.process import tune_process
from tidemill.sinks.files import JsonLinesSink
from tidemill.sinks.parquet import ParquetSink
from tidemill.steps import Batch, Output, Step
from tidemill.store.archive import CorruptSnapshotError
from tidemill.store.directory import RunDirectory
from tidemill.store.snapshots import SnapshotStore
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.types import State

STAGING_DIRECTORY, REJECTED_FILE = "staged", "rejected.jsonl"
_REPORT_INTERVAL_SECONDS = 1.0


class ReplayWorker:
    """A round is `begin_round`, `advance_round` until it returns a delta, `apply_update`, `write_round`."""

    def __init__(self) -> None:
        tune_process()
        self._exit_stack = contextlib.ExitStack()
        self._sinks: tuple[ParquetSink, JsonLinesSink] | None = None

    def start_shard(self, merged_snapshot: str, shard: ShardSpec) -> None:
        self._exit_stack.close()
        with shard.lock_directory() as directory:
            _remove_uncommitted(directory, "")
            directory.remove("summary.json")
        self._open_shard(shard, merged_snapshot)

    def resume_shard(self, shard_and_snapshot: tuple[ShardSpec, str]) -> bool:
        """Return to the shard's own snapshot, or return False if that is missing or corrupt."""
        shard, snapshot = shard_and_snapshot
        with shard.lock_directory() as directory:
            try:
                SnapshotStore(directory).verify_checksums(snapshot)
            except (CorruptSnapshotError, FileNotFoundError):
                return False
            _remove_uncommitted(directory, snapshot)
        self._open_shard(shard, None)
        return True

    def begin_round(self, splits: Sequence[FileSplit]) -> None:
        self._batches: Iterator[Batch] = (
            batch for split in splits for batch in self._reader.read_split(split)
        )
        self._first_row = self._engine.event_count
        # Output is spooled, because its rows are numbered only after earlier shards have counted theirs.
        self._spool, self._spooled_count = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def advance_round(self) -> ShardReport:
        """Process batches for about a second. The report has a delta if the round is complete."""
        engine, delta, delta_seconds = self._engine, None, 0.0
        deadline = time.monotonic() + _REPORT_INTERVAL_SECONDS
        for batch in self._batches:
            pickle.dump(engine.process_step(Step(events=batch)), self._spool, pickle.HIGHEST_PROTOCOL)
            self._spooled_count += 1
            if time.monotonic() > deadline:
                break
        else:
            started_at, delta = time.monotonic(), engine.get_delta()
            delta_seconds = time.monotonic() - started_at
        return ShardReport(
            engine.get_shard_statistics(), engine.event_count - self._first_row, delta, delta_seconds
        )

    def apply_update(self, update: State) -> None:
        self._engine.apply_update(update)
        self._engine.tracker.record_update(update["weights"])

    def write_round(self, first_row: int) -> list[IncidentRecord]:
        """Write the round's output with rows numbered from `first_row`, and return its incidents."""
        directory, offset, incidents = self._checkpoints.directory, first_row - self._first_row, []
        predictions, rejected = self._sinks = self._sinks or (
            ParquetSink(directory, STAGING_DIRECTORY, 0),
            JsonLinesSink(directory, REJECTED_FILE, 0),
        )
        with self._spool:
            self._spool.seek(0)
            for _ in range(self._spooled_count):
                output: Output = pickle.load(self._spool)
                if (table := output.predictions) is not None:
                    predictions.write(table.set_column(0, "row", pa.array(np.add(table["row"], offset))))
                rejected.write([record | {"row": record["row"] + offset} for record in output.rejected])
                incidents += [record | {"row": record["row"] + offset} for record in output.incidents]
        return incidents

    def save_checkpoint(self) -> tuple[str, ShardStatistics]:
        """Make the state and the staged output durable. Return the snapshot's name and the statistics."""
        for sink in self._sinks or ():
            sink.commit()
        self._sinks = None
        self._checkpoints.save_snapshot(ReplayShardPosition())
        statistics = self._engine.get_shard_statistics(with_sample=True)
        self._checkpoints.wait()
        return self._checkpoints.store.list_names()[-1], statistics

    def _open_shard(self, shard: ShardSpec, merged_snapshot: str | None) -> None:
        self._checkpoints = self._exit_stack.enter_context(shard.open_checkpoints())
        self._engine, self._reader = self._checkpoints.engine, SplitReader(shard.settings)
        if merged_snapshot:
            shard.initialize_engine(self._engine, merged_snapshot)
        self._engine.start_tracking(is_synchronized=True)


def _remove_uncommitted(directory: RunDirectory, last_snapshot: str) -> None:
    for name in SnapshotStore(directory).list_names():
        if name > last_snapshot:
            directory.remove(f"snapshots/{name}")
    directory.remove_files(STAGING_DIRECTORY)
