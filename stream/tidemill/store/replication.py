"""Replicates a writer's local working copy to its run directory in object storage.

The run reads and writes only the working copy, so an outage does not block it. Each pass keeps the commit
order: outputs, spill files, snapshots, the summary, then deletions. So every prefix of a pass can be resumed.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidemill.commands import Rollback
from tidemill.concurrency import run_in_background
from tidemill.errors import TidemillError
from tidemill.store.archive import Header
from tidemill.store.command_queue import COMMAND_DIRECTORY, CommandQueue
from tidemill.store.directory import LOCK_FILE, ObjectStorageError, RunDirectory
from tidemill.store.lease import Lease
from tidemill.store.object_directory import ObjectDirectory
from tidemill.store.run_state import STATE_FILE
from tidemill.store.snapshots import SnapshotStore
from tidemill.store.writer import IDENTITY_FILE, require_run_directory

log = logging.getLogger(__name__)

FLUSH_TIMEOUT_SECONDS = 20.0
_PASS_INTERVAL_SECONDS = 1.0
_DOWNLOAD_THREAD_COUNT = 8
_SUMMARY_FILE, _STAGING_DIRECTORY = "summary.json", ".staging"
_OUTPUT_DIRECTORIES = ("predictions", "outcomes")
_MIRRORED_DIRECTORIES = ("snapshots", "pending", *_OUTPUT_DIRECTORIES)
"""In the order of deletion. An object in one of these is deleted once the working copy lacks it."""


@contextlib.contextmanager
def replicate_directory(remote: ObjectDirectory) -> Iterator["Replicator"]:
    """Acquire the lease on `remote`, download it, and replicate the working copy until the block ends."""
    require_run_directory(remote)
    with Lease(remote) as lease, _create_working_copy(remote) as local:
        replicator = Replicator(remote, local, lease)
        replicator.download_files()
        with replicator.replicate_in_background():
            yield replicator


@contextlib.contextmanager
def _create_working_copy(remote: ObjectDirectory) -> Iterator[RunDirectory]:
    prefix = f"tidemill-{hashlib.sha256(str(remote).encode()).hexdigest()[:16]}-"
    for path in Path(tempfile.gettempdir()).glob(f"{prefix}*"):  # Left by killed processes.
        if not RunDirectory(path).is_locked(LOCK_FILE):
            shutil.rmtree(path, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix) as name:
        yield RunDirectory(name, display_name=str(remote))


class Replicator:
    """Uploads the changes of `working_copy` to `remote`, and downloads the operator's commands."""

    def __init__(self, remote: ObjectDirectory, working_copy: RunDirectory, lease: Lease) -> None:
        self.working_copy, self._remote, self._lease = working_copy, remote, lease
        self._store, self._remote_commands = SnapshotStore(working_copy), CommandQueue(remote)
        self.durable_headers: list[Header] = []
        """The snapshots that the last complete pass left in object storage, oldest first."""
        self._snapshot_names: list[str] = []
        self._signatures: dict[str, tuple[int, int]] = {}
        self._last_command_id = 0
        self._pass_lock = threading.Lock()
        self._failure: Exception | None = None
        self._is_unavailable = False

    def download_files(self) -> None:
        with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as executor:
            list(executor.map(self._download_file, filter(_is_restored, self._remote.list_sizes())))
        self._snapshot_names, self.durable_headers = self._store.list_names(), self._store.list_headers()
        self._download_commands()

    @contextlib.contextmanager
    def replicate_in_background(self) -> Iterator[None]:
        try:
            with run_in_background("tidemill-replicate", self._replicate_until):
                yield
        finally:
            # A run that succeeds has flushed. After a failure, this must not hide the run's own error.
            with contextlib.suppress(TidemillError, OSError):
                self._run_pass(is_complete=True)

    def flush(self) -> None:
        """Return when the working copy is durable, or raise after `FLUSH_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
        while True:
            try:
                return self._run_pass(is_complete=True)
            except ObjectStorageError as error:
                if time.monotonic() > deadline:
                    raise ObjectStorageError(
                        f"{error} The same command resumes from the last uploaded snapshot."
                    ) from None
            time.sleep(_PASS_INTERVAL_SECONDS)

    def raise_failure(self) -> None:
        """Raise the error that ended replication, such as the loss of the lease. An outage is not one."""
        if self._failure:
            raise self._failure

    def _replicate_until(self, stop: threading.Event) -> None:
        while not stop.wait(_PASS_INTERVAL_SECONDS):
            try:
                self._run_pass(is_complete=False)
            except ObjectStorageError as error:
                if not self._is_unavailable:
                    log.warning("%s The run continues, and its snapshots will be uploaded later.", error)
                self._is_unavailable = True
            except Exception as error:
                self._failure = error
                return
            else:
                if self._is_unavailable:
                    log.info("%s is up to date again.", self._remote)
                self._is_unavailable = False

    def _run_pass(self, *, is_complete: bool) -> None:
        """Unless `is_complete`, outputs are uploaded only together with a new snapshot."""
        with self._pass_lock:
            self._lease.check_ownership()
            self._download_commands()
            if not self.working_copy.exists(IDENTITY_FILE):
                return
            if is_complete or self._store.list_names() != self._snapshot_names:
                self._publish_snapshots()
            self._upload_changed(self.working_copy, [STATE_FILE])

    def _publish_snapshots(self) -> None:
        local, remote_sizes = self.working_copy, self._remote.list_sizes()
        # Whatever a stale writer has deleted or overwritten is uploaded again.
        self._signatures = {
            name: item for name, item in self._signatures.items() if remote_sizes.get(name) == item[0]
        }
        with self._stage_snapshots() as (staging, snapshot_names):
            headers = SnapshotStore(staging).list_headers()
            outputs = [
                name for name in local.list_names() if _is_output(name) and (local.path / name).is_file()
            ]
            for subdirectory in (*_OUTPUT_DIRECTORIES, "damaged"):
                outputs += _list_files(local, subdirectory)
            staged = [
                *_list_files(staging, "pending"),
                *_list_files(staging, "snapshots"),
                *([_SUMMARY_FILE] if headers else []),
            ]
            self._upload_changed(local, [IDENTITY_FILE, *outputs])
            self._upload_changed(staging, staged)
        # The listing precedes this check, so it has no file of a successor.
        self._lease.check_ownership()
        obsolete_names = sorted(remote_sizes.keys() - {*outputs, *staged})
        for parent in (_SUMMARY_FILE, *_MIRRORED_DIRECTORIES):
            for name in obsolete_names:
                if name.partition("/")[0] == parent:
                    self._remote.remove(name)
        self._remote_commands.remove_through(min((header.last_command_id for header in headers), default=0))
        self._snapshot_names, self.durable_headers = snapshot_names, headers

    @contextlib.contextmanager
    def _stage_snapshots(self) -> Iterator[tuple[RunDirectory, list[str]]]:
        """Yield hard links to the snapshots and their spill files, which the run may prune at any time."""
        local = self.working_copy
        staging = RunDirectory(local.path / _STAGING_DIRECTORY)
        try:
            with self._store.commands.lock():  # Pruning takes this lock too.
                _link_files(local, staging, [_SUMMARY_FILE])  # First, so it is never ahead of the snapshots.
                _link_files(local, staging, _list_files(local, "snapshots"))
                store = SnapshotStore(staging)
                _link_files(
                    local,
                    staging,
                    {f"pending/{name}" for header in store.list_headers() for name in header.spill_files},
                )
            yield staging, store.list_names()
        finally:
            shutil.rmtree(staging.path, ignore_errors=True)

    def _upload_changed(self, source: RunDirectory, names: Iterable[str]) -> None:
        for name in names:
            try:
                if (signature := _get_signature(source, name)) != self._signatures.get(name):
                    self._lease.check_ownership()
                    self._remote.upload_file(source.path / name, name)
                    self._signatures[name] = signature
            except FileNotFoundError:
                if source.exists(name):
                    raise

    def _download_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # The previous writer may have been pruning.
            self.working_copy.copy_from(self._remote, name)
            self._signatures[name] = _get_signature(self.working_copy, name)

    def _download_commands(self) -> None:
        commands = self._store.commands
        for command in self._remote_commands.list_commands(after_id=self._last_command_id):
            with commands.lock():
                is_valid = not isinstance(command, Rollback) or command.snapshot in self._store.list_names()
                if is_valid:
                    commands.add(command)
                    self._last_command_id = command.id
            if not is_valid:
                log.warning("Ignoring a rollback to a snapshot that has since been pruned: %s", command)
                self._remote_commands.remove(command.id)


def _is_output(name: str) -> bool:
    return not name.startswith(".") and name not in (IDENTITY_FILE, STATE_FILE, _SUMMARY_FILE)


def _is_restored(name: str) -> bool:
    """No part may start with a dot, which also keeps a key with `..` from leaving the working copy."""
    parts = name.split("/")
    return parts[0] not in (COMMAND_DIRECTORY, "damaged", "report.html") and all(
        part and not part.startswith(".") for part in parts
    )


def _list_files(directory: RunDirectory, subdirectory: str) -> list[str]:
    return [f"{subdirectory}/{name}" for name in directory.list_names(subdirectory)]


def _link_files(source: RunDirectory, target: RunDirectory, names: Iterable[str]) -> None:
    for name in names:
        target.create_directory(name.rpartition("/")[0])
        with contextlib.suppress(FileNotFoundError):
            os.link(source.path / name, target.path / name)


def _get_signature(directory: RunDirectory, name: str) -> tuple[int, int]:
    status = (directory.path / name).stat()
    return status.st_size, status.st_mtime_ns
