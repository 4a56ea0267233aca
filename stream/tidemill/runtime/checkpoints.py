"""Moves an engine's state to and from the snapshots of a run directory."""

import contextlib
import errno
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar, cast

import pyarrow as pa

from tidemill.commands import Merge, OperatorCommand, Rollback
from tidemill.engine.engine import Engine
from tidemill.engine.stored_scoring import predict_with_state
from tidemill.errors import TidemillError, UsageError
from tidemill.positions import PathPosition, Position, summarize_position
from tidemill.protocols import RunStatus, SourceProgress, Summary
from tidemill.runtime.promotion import PromotionGate
from tidemill.schema.sensitive import validate_sensitive_roles
from tidemill.schema.validation import STARTUP_CHECK_RECORD_COUNT
from tidemill.settings import Settings, stored
from tidemill.settings.base import parse_duration
from tidemill.settings.buckets import disable_early_learning, get_bucket_edges
from tidemill.settings.live import apply_changes
from tidemill.sinks.files import JsonLinesSink
from tidemill.store import archive
from tidemill.store.archive import Header
from tidemill.store.directory import RunDirectory
from tidemill.store.locations import open_directory
from tidemill.store.run_state import RunState, RunStateWriter
from tidemill.store.snapshots import SnapshotStore, split_version
from tidemill.store.writer import Draft, acquire_writer_lock, list_spill_files
from tidemill_models.learners.lazy_rows import borrow_tables
from tidemill_models.types import F64, State

if TYPE_CHECKING:
    from tidemill.store.replication import Replicator

log = logging.getLogger(__name__)

AnyEngine = TypeVar("AnyEngine", bound=Engine)

INCIDENT_FILE = "drift.jsonl"
MERGE_DIRECTORY = "merges"


class RunRequest(NamedTuple):
    """The arguments that every job with a run directory takes."""

    output_directory: Path
    settings: Settings
    start_from: str | None = None
    """`DIR[@VERSION]` of the run to warm-start from."""
    trust_pickle: bool = False


class CheckpointManager(Generic[AnyEngine]):
    """Locks a run directory, then loads its newest valid snapshot or starts a run with one at step 0.

    `build_engine` takes the arguments of `Engine`. Settings that `request` does not set keep their stored
    values, so read them from the attribute `settings`.
    """

    directory: RunDirectory
    """The run directory or, if that is in object storage, its local working copy."""
    engine: AnyEngine
    position: Position | None
    """That of the newest snapshot."""
    last_snapshot_time: float
    """When the newest durable snapshot was taken, in epoch seconds."""

    def __init__(self, request: RunRequest, build_engine: Callable[..., AnyEngine]) -> None:
        self.location, self.settings = open_directory(request.output_directory), request.settings
        self._replicator: Replicator | None = None
        self.parent_position: Position | None = None
        """The position in the snapshot that the run was warm-started from."""
        self._start_from, self._trust_pickle = request.start_from, request.trust_pickle
        self._build_engine = build_engine
        self.hold_reason: str | None = None
        """Why the newest durable snapshot was not promoted, if it was not."""
        self._in_flight: Future[Header] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._translate_disk_full())
            self.directory = self._open_local_directory(stack)
            self._writer = stack.enter_context(acquire_writer_lock(self.directory))
            self.run_id, self.store = self._writer.run_id, self._writer.store
            self._state_writer = RunStateWriter(self.directory, self._writer.check_ownership)
            self._executor = stack.enter_context(ThreadPoolExecutor(1, "tidemill-snapshot"))
            self._load()
            self.flush()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if isinstance(error, Exception):
                self._state_writer.record_error(error)
            if error is None:
                self.flush()
            elif isinstance(error, OSError):
                raise error

    def is_snapshot_due(self, now: float, event_count: int | None = None) -> bool:
        """Return whether to snapshot at the epoch time `now`. A failed background write raises here."""
        if self._replicator:
            self._replicator.raise_failure()
        if self._in_flight and self._in_flight.done():
            self.wait()
        if self.engine.last_command_id != self._saved_command_id:
            return True
        interval = self.settings.engine.snapshot_every
        if isinstance(interval, int):
            event_count = self.engine.event_count if event_count is None else event_count
            return event_count // interval > self.saved_event_count // interval
        return abs(now - self._saved_at) >= parse_duration(interval)

    def get_summary(self, position: Position | None) -> Summary:
        """Return the engine's summary, with the counts of `position`."""
        return cast(Summary, {**self.engine.get_summary(), **summarize_position(position)})

    def save_snapshot(self, position: Position | None) -> None:
        self.wait()
        pa.default_memory_pool().release_unused()  # The state then replaces the drained pipeline's buffers.
        with borrow_tables():
            state = self.engine.get_state()
        self.write_snapshot(position, state, self.get_summary(position))

    def write_snapshot(self, position: Position | None, state: State, summary: Summary) -> None:
        """Return once `state` is written. It is then gated and made durable in the background."""
        self.settings = self.engine.settings  # `tidemill set` changes them.
        name = self._writer.allocate_name(summary["model_version"])
        header = Header(
            name=name,
            version=summary["model_version"],
            event_count=summary["events"],
            time=time.time(),
            settings=stored.dump_settings(self.settings),
            summary=summary,
            position=position,
            incident_bytes=self.incident_sink.commit(),
            spill_files=list_spill_files(state),
            last_command_id=self.engine.last_command_id,
            paused=summary["paused"],
            origin=self._start_from,
            parent_position=self.parent_position,
            promoted=name,
        )
        self._record_header(header)
        settings, recent_events = self.settings, self.engine.get_recent_events()
        gate = PromotionGate(
            settings.model.task, recent_events, self._predict_with_snapshot, settings.snapshots.max_held
        )
        draft = self._writer.write_draft(name, state)
        self._in_flight = self._executor.submit(self._commit, draft, header, gate)

    def publish_status(
        self, progress: SourceProgress, latencies: Sequence[float], is_final: bool
    ) -> RunStatus:
        """Store the run's state for other processes, and return its status for the observers."""
        self._state_writer.record_state(RunState.from_progress(progress, is_final=is_final))
        uploaded = self._replicator.durable_headers if self._replicator else []
        snapshot_time = uploaded[-1].time if uploaded else self.last_snapshot_time
        return RunStatus(self.engine, progress, latencies, snapshot_time, is_final, self.hold_reason)

    def get_oldest_position(self) -> Position | None:
        """Return the position of the oldest snapshot that a process on another machine could resume from."""
        headers = self._replicator.durable_headers if self._replicator else self.store.list_headers()
        return headers[0].position if headers else None

    def flush(self) -> None:
        """Return when the last snapshot is durable, in object storage too."""
        self.wait()
        if self._replicator:
            self._replicator.flush()

    def wait(self) -> None:
        """Return when the last snapshot is durable on the local disk."""
        if self._in_flight:
            header, self._in_flight = self._in_flight.result(), None
            self._record_decision(header)

    def reload(self) -> None:
        """Replace the engine by that of the newest valid snapshot."""
        self.wait()
        self._writer.check_ownership()
        del self.engine
        self._load()

    def discard_snapshots(self) -> None:
        self.wait()
        self._writer.discard_snapshots()

    @contextlib.contextmanager
    def discard_on_startup_failure(self) -> Iterator[None]:
        """Discard a new run that fails before its input is validated, so that a corrected one can start."""
        is_new_run = self.engine.event_count == 0
        try:
            yield
        except TidemillError:
            if is_new_run and self.saved_event_count < STARTUP_CHECK_RECORD_COUNT:
                self.discard_snapshots()
            raise

    def list_commands(self) -> list[OperatorCommand]:
        """Return the operator commands that the engine has not applied, in order."""
        return self.store.commands.list_commands(after_id=self.engine.last_command_id)

    def _open_local_directory(self, stack: contextlib.ExitStack) -> RunDirectory:
        if isinstance(self.location, RunDirectory):
            return self.location
        from tidemill.store.object_directory import ObjectDirectory
        from tidemill.store.replication import replicate_directory

        assert isinstance(self.location, ObjectDirectory)
        self._replicator = stack.enter_context(replicate_directory(self.location))
        return self._replicator.working_copy

    def _load(self) -> None:
        snapshot = self._writer.load_newest()
        self._writer.remove_spill_files(self.directory.list_names("pending"), self.store.list_headers())
        if snapshot:
            self._resume(*snapshot)
        else:
            self._start(None, incident_bytes=0)

    def _resume(self, header: Header, state: State) -> None:
        saved = stored.parse_settings(header.settings)
        # A change by `tidemill set` outlasts a restart with the original command line.
        history = [change["settings"] for change in state.get("changes", ())]
        self.settings = apply_changes(stored.merge_settings(saved, self.settings), history)
        conflicts = stored.find_conflicts(saved, self.settings, stored.MUTABLE_ON_RESUME)
        if self._start_from not in (None, header.origin):
            conflicts.append(f"it did not start from {self._start_from}")
        if conflicts and header.event_count:
            raise UsageError(
                f"Cannot resume the run in {self.directory}: {'; '.join(conflicts)}. "
                "Keep the stored value, or choose a new --out."
            )
        self._start_from, self.parent_position = self._start_from or header.origin, header.parent_position
        if conflicts:  # No event has been read, so there is no state to conflict with.
            self._start(header.position, header.incident_bytes)
            return
        validate_sensitive_roles(self.settings.data, saved.data)
        self.incident_sink = JsonLinesSink(self.directory, INCIDENT_FILE, header.incident_bytes)
        self._create_engine().set_state(state)
        self._writer.write_summary(header)
        self._record_header(header)
        self._record_decision(header)
        self.last_snapshot_time = header.time

    def _start(self, position: Position | None, incident_bytes: int) -> None:
        if self._start_from is None:
            validate_sensitive_roles(self.settings.data)
            self._create_engine()
        else:
            self._warm_start(*split_version(self._start_from))
        self.incident_sink = JsonLinesSink(self.directory, INCIDENT_FILE, incident_bytes)
        self.save_snapshot(position)
        self.wait()

    def _warm_start(self, directory: str, version: int | None) -> None:
        parent = SnapshotStore(directory)
        header, state = parent.load_snapshot(version)
        if isinstance(header.position, PathPosition):
            raise TidemillError("A model from `tidemill path` is frozen, so no run can continue to train it.")
        saved = stored.parse_settings(header.settings)
        self.settings = stored.merge_settings(stored.select_model_settings(saved), self.settings)
        if conflicts := stored.find_conflicts(saved, self.settings, stored.MUTABLE_ON_WARM_START):
            raise UsageError(
                f"Cannot start from {self._start_from}: {'; '.join(conflicts)}. "
                "Keep the stored value, or replay the events with the new settings."
            )
        validate_sensitive_roles(self.settings.data)
        keys, labels = ("window", "default"), self.settings.labels
        has_same_join = all(str(getattr(saved.labels, key)) == str(getattr(labels, key)) for key in keys)
        if (edges := get_bucket_edges(self.settings)) and not (
            has_same_join and edges == get_bucket_edges(saved)
        ):
            log.info(
                "The run in --from has no hazards for these labels.* settings, so early learning is off."
            )
            self.settings = disable_early_learning(self.settings, "with --from a run that had other ones")
        for name in header.spill_files:
            self.directory.copy_from(parent.directory, f"pending/{name}")
        self._create_engine().warm_start(state)
        self.parent_position = header.position

    def _create_engine(self) -> AnyEngine:
        self.engine = self._build_engine(
            self.settings, self.directory.path, load_state=self._load_state, trust_pickle=self._trust_pickle
        )
        return self.engine

    def _load_state(self, command: Rollback | Merge) -> State:
        if isinstance(command, Rollback):
            return self.store.read_state(command.snapshot)
        with self.directory.open(f"{MERGE_DIRECTORY}/{command.file}") as file:
            return archive.read_state(file, command.file)

    def _predict_with_snapshot(self, name: str, tables: Sequence[pa.RecordBatch]) -> list[F64]:
        pa.default_memory_pool().release_unused()
        with self.store.open_state(name) as state:
            predictions = predict_with_state(
                self.settings, self.directory.path, state, tables, self._trust_pickle
            )
        pa.default_memory_pool().release_unused()  # No other thread could reuse this thread's heap.
        return predictions

    def _commit(self, draft: Draft, header: Header, gate: PromotionGate) -> Header:
        def apply_gate(earlier: list[Header]) -> Header:
            rollbacks = self.store.commands.list_rollbacks(earlier[-1].last_command_id) if earlier else []
            return gate.decide(header, earlier, is_rolled_back=bool(rollbacks))

        header = self._writer.commit(draft, self.settings.snapshots, apply_gate)
        self.last_snapshot_time = header.time
        return header

    def _record_decision(self, header: Header) -> None:
        """The gate's incident is not in the snapshot's `incident_bytes`, so a resume writes it again."""
        self.hold_reason = header.hold_reason
        self.incident_sink.write([header.incident] if header.incident else [])

    def _record_header(self, header: Header) -> None:
        self.position, self.saved_event_count = header.position, header.event_count
        self._saved_at, self._saved_command_id = time.time(), header.last_command_id

    def _get_disk_location(self) -> str:
        return str(self.location) if isinstance(self.location, RunDirectory) else tempfile.gettempdir()

    @contextlib.contextmanager
    def _translate_disk_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise TidemillError(
                f"There is no space to write in {self._get_disk_location()} ({error.strerror}). "
                "Free some and run the same command again: it resumes from the last snapshot."
            ) from error
