"""The single writer of a run directory's snapshots: commit order and retention."""

import contextlib
import logging
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tidemill.errors import TidemillError, UsageError
from tidemill.settings.operations import SnapshotSettings
from tidemill.store import archive
from tidemill.store.archive import CorruptSnapshotError, Header
from tidemill.store.directory import LOCK_FILE, TEMP_DIRECTORY, Directory, RunDirectory
from tidemill.store.snapshots import SNAPSHOT_NAME, SnapshotStore
from tidemill_models.types import State

log = logging.getLogger(__name__)

IDENTITY_FILE = "run.json"

_DAY_SECONDS = 86400


class DirectoryLockedError(TidemillError):
    """A live process writes the directory `args[0]`."""

    def __str__(self) -> str:
        return f"Another run is writing to {self.args[0]}. Stop it, or choose another --out."


class OwnershipLostError(TidemillError):
    """This process no longer holds the directory `args[0]`."""

    def __str__(self) -> str:
        return f"A newer process has taken over {self.args[0]}, so this one stops."


def require_run_directory(directory: Directory) -> None:
    """Raise unless `directory` is missing, is empty or holds a run."""
    remedy = "Give --out a new or empty directory."
    try:
        names = [name for name in directory.list_names() if not name.startswith(".") and name != "lost+found"]
    except NotADirectoryError:
        raise UsageError(f"{directory} is not a directory. {remedy}") from None
    if names and IDENTITY_FILE not in names:
        raise UsageError(f"{directory} holds {names[0]!r} and is not a run directory. {remedy}")


@contextlib.contextmanager
def acquire_writer_lock(directory: RunDirectory) -> Iterator["SnapshotWriter"]:
    """Lock `directory`, which must be empty or hold a run, and yield its writer."""
    require_run_directory(directory)
    directory.create_directory()
    try:
        # A killed process can hold its lock briefly after the signal.
        lock = directory.lock(LOCK_FILE, timeout_seconds=1)
    except TimeoutError:
        raise DirectoryLockedError(str(directory)) from None
    with lock:
        yield SnapshotWriter(directory)


class Draft(NamedTuple):
    """A snapshot that has its state, and no header yet."""

    members: zipfile.ZipFile
    spill_names: list[str]
    """The spill files that existed when the state was written."""
    transaction: contextlib.ExitStack
    """Its exit makes the file durable and visible, or removes it after an error."""


class SnapshotWriter:
    """Owns the commit order: spill files, the snapshot, the summary, then pruning."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self.store = directory, SnapshotStore(directory)
        has_identity = directory.exists(IDENTITY_FILE)
        self.run_id, last_epoch = self._read_identity() if has_identity else (uuid.uuid4().hex, 0)
        matches = filter(None, map(SNAPSHOT_NAME.fullmatch, self.store.list_names()))
        # Names start with the epoch, so a fenced writer cannot replace or outrank a newer one's files.
        self._epoch = max([last_epoch, *(int(match["writer"]) for match in matches)]) + 1
        self._snapshot_count = 0
        directory.remove_files(TEMP_DIRECTORY)
        directory.write_json(IDENTITY_FILE, {"id": self.run_id, "writer": self._epoch})

    def load_newest(self) -> tuple[Header, State] | None:
        """Load the newest valid snapshot, or return None in a new run. Newer ones move to `damaged/`."""
        names = self.store.list_names()
        for index in reversed(range(len(names))):
            try:
                snapshot = self._load_verified(names[index])
            except CorruptSnapshotError as error:
                log.warning("%s", error)
                continue
            for name in names[index + 1 :]:
                self._directory.move(f"snapshots/{name}", f"damaged/{name}")
                log.warning(
                    "Moved it to %s/damaged/%s. Falling back to %s.", self._directory, name, names[index]
                )
            return snapshot
        if names or self._directory.exists("summary.json"):
            raise self.store.create_corruption_error()
        return None

    def allocate_name(self, version: int) -> str:
        self._snapshot_count += 1
        return f"{self._epoch:06d}-{self._snapshot_count:09d}-v{version}.zip"

    def write_draft(self, name: str, state: State) -> Draft:
        """Write `state` to the file that `commit` will publish as `name`. It keeps no reference to it."""
        self.check_ownership()
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._directory.write_atomically(f"snapshots/{name}"))
            members = stack.enter_context(archive.create_archive(file, state))
            return Draft(members, self._directory.list_names("pending"), stack.pop_all())

    def commit(
        self, draft: Draft, settings: SnapshotSettings, build_header: Callable[[list[Header]], Header]
    ) -> Header:
        """Publish `draft`, with the header that `build_header` returns given the earlier ones."""
        with draft.transaction:
            header = build_header(earlier := self.store.list_headers())
            archive.write_header(draft.members, header)
            if unsynced_names := set(header.spill_files).difference(
                *(other.spill_files for other in earlier)
            ):
                for name in unsynced_names:
                    self._directory.sync(f"pending/{name}")
                self._directory.sync("pending")
            self.check_ownership()
        self.write_summary(header)
        self.remove_spill_files(draft.spill_names, self._prune([*earlier, header], settings))
        return header

    def write_summary(self, header: Header) -> None:
        self._directory.write_json("summary.json", header.summary)

    def remove_spill_files(self, names: list[str], retained: list[Header]) -> None:
        """Remove the files in `names` that no `retained` snapshot references."""
        for name in set(names).difference(*(header.spill_files for header in retained)):
            self._directory.remove(f"pending/{name}")

    def discard_snapshots(self) -> None:
        """Reset the directory to that of a run which has not started."""
        self.check_ownership()
        self._directory.remove("summary.json")
        for name in self.store.list_names():
            self._directory.remove(f"snapshots/{name}")

    def check_ownership(self) -> None:
        """Raise if the lock was lost: its file can be deleted, and a network file system can expire it."""
        if self._read_identity() != (self.run_id, self._epoch):
            raise OwnershipLostError(str(self._directory))

    def _load_verified(self, name: str) -> tuple[Header, State]:
        header = self.store.read_header(name)
        if missing := set(header.spill_files).difference(self._directory.list_names("pending")):
            raise CorruptSnapshotError(f"The snapshot {name} needs pending/{min(missing)}, which is missing.")
        return header, self.store.read_state(name)

    def _prune(self, headers: list[Header], settings: SnapshotSettings) -> list[Header]:
        retained, commands = select_retained(headers, settings), self.store.commands
        with commands.lock():
            # Recovery from any retained snapshot repeats the later rollbacks, and needs their snapshots.
            commands.remove_through(min(item.last_command_id for item in headers if item.name in retained))
            retained |= {rollback.snapshot for rollback in commands.list_rollbacks()}
            for name in self.store.list_names():
                if name not in retained and name < headers[-1].name:
                    self._directory.remove(f"snapshots/{name}")
        return [header for header in headers if header.name in retained]

    def _read_identity(self) -> tuple[str, int]:
        try:
            identity = self._directory.read_json(IDENTITY_FILE)
            return identity["id"], identity["writer"]
        except (ValueError, LookupError, TypeError):
            raise TidemillError(
                f"{self._directory}/{IDENTITY_FILE} is corrupt or belongs to another program. "
                "Restore it, or choose another --out."
            ) from None


def select_retained(headers: Sequence[Header], settings: SnapshotSettings) -> set[str]:
    """Return the names to keep of `headers` (oldest first): the latest, each day's first, the promoted."""
    newest = headers[-1]
    first_of_day = {
        header.time // _DAY_SECONDS: header.name
        for header in reversed(headers)
        if header.event_count and newest.time - header.time < settings.keep_days * _DAY_SECONDS
    }
    return {header.name for header in headers[-settings.keep :]} | {*first_of_day.values(), newest.promoted}


def list_spill_files(state: Any) -> list[str]:
    """Return the names under every `spill_files` key of a nested `state`."""
    if isinstance(state, dict):
        names = state.get("spill_files")
        return [*(names if isinstance(names, list) else ()), *list_spill_files(list(state.values()))]
    if isinstance(state, list):
        return [name for item in state if isinstance(item, dict | list) for name in list_spill_files(item)]
    return []
