"""Whether the run of a directory is running, and otherwise how it ended."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from tidemill.errors import RunInterruptedError, TidemillError
from tidemill.protocols import SourceProgress
from tidemill.store.directory import LOCK_FILE, Directory, ObjectStorageError, RunDirectory

STATE_FILE = "status.json"
STALL_SECONDS = 120
"""A running engine that has sent no heartbeat for this long is stalled."""
_HEARTBEAT_INTERVAL_SECONDS = 10


class RunState(NamedTuple):
    """`killed` and `stalled` are never stored: a reader derives them from `running`."""

    phase: Literal["running", "finished", "stopped", "failed", "killed", "stalled"]
    fraction: float | None = None
    """The fraction of a finite input that had been read."""
    error: str | None = None

    @classmethod
    def from_progress(cls, progress: SourceProgress, *, is_final: bool) -> "RunState":
        if not is_final:
            return cls("running", progress.fraction)
        return cls("finished" if progress.is_finished else "stopped", progress.fraction)

    def describe(self) -> str:
        """Return why the run has ended before its input, or "" if it has not."""
        percentage = "" if self.fraction is None else f" at {math.floor(100 * self.fraction)}% of its input"
        return {
            "stopped": f"The run was stopped{percentage}. The same command resumes it.",
            "failed": f"The run ended with an error: {self.error}",
            "killed": "No process is running this run, so the model no longer learns.",
            "stalled": f"The engine has sent no heartbeat for over {STALL_SECONDS} seconds.",
        }.get(self.phase, "")


class RunStateWriter:
    """Stores each change of phase. The file's modification time is the heartbeat.

    `check_ownership` raises if a newer process has taken over `directory`, whose state must then be kept.
    """

    def __init__(self, directory: RunDirectory, check_ownership: Callable[[], None]) -> None:
        self._directory, self._check_ownership = directory, check_ownership
        self._state: RunState | None = None
        self._heartbeat_at = -math.inf

    def record_state(self, state: RunState) -> None:
        now, is_new_phase = time.monotonic(), self._state is None or state.phase != self._state.phase
        if not is_new_phase and now < self._heartbeat_at + _HEARTBEAT_INTERVAL_SECONDS:
            return
        self._heartbeat_at = now
        # The state is only reported, so a failed write must not stop the run or hide the error that did.
        with contextlib.suppress(OSError, TidemillError):
            self._check_ownership()
            if is_new_phase or not self._directory.exists(STATE_FILE):
                self._directory.write_json(STATE_FILE, state._asdict())
                self._state = state
            else:
                self._directory.touch(STATE_FILE)

    def record_error(self, error: Exception) -> None:
        """Store a failure. A command that fails before it starts the run leaves the state unchanged."""
        if self._state and not isinstance(error, RunInterruptedError):
            # The text of an unexpected error may quote a record.
            message = str(error) if isinstance(error, TidemillError) else f"{type(error).__name__}."
            self.record_state(RunState("failed", error=message))


def read_run_state(directory: Directory) -> RunState | None:
    """Return the state of the run in `directory`, or None if it has stored none."""
    is_locked = directory.is_locked(LOCK_FILE)  # First, since a run stores its end before it unlocks.
    try:
        state = RunState(**directory.read_json(STATE_FILE))
        heartbeat_age = time.time() - directory.get_modification_time(STATE_FILE)
    except (OSError, ObjectStorageError, ValueError, TypeError):
        return RunState("running") if is_locked else None
    if state.phase != "running":
        return state
    return RunState("killed" if not is_locked else "stalled" if heartbeat_age > STALL_SECONDS else "running")
