"""Read access to the snapshots of a run directory. Readers take no lock."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from tidemill.commands import Rollback, SetLearning
from tidemill.errors import TidemillError, UsageError
from tidemill.store import archive
from tidemill.store.archive import CorruptSnapshotError, Header
from tidemill.store.command_queue import CommandQueue
from tidemill.store.directory import Directory
from tidemill.store.locations import is_url, open_directory
from tidemill_models.types import State

log = logging.getLogger(__name__)

SNAPSHOT_NAME = re.compile(r"(?P<writer>\d+)-\d+-v\d+\.zip")


class SnapshotStore:
    """The snapshots in `directory`. Their names sort by age."""

    def __init__(self, directory: Path | str | Directory) -> None:
        self.directory = directory if isinstance(directory, Directory) else open_directory(directory)
        self.commands = CommandQueue(self.directory)
        self._reported_names: set[str] = set()

    def list_names(self) -> list[str]:
        """Return the snapshots' file names, oldest first."""
        return list(filter(SNAPSHOT_NAME.fullmatch, self.directory.list_names("snapshots")))

    def read_header(self, name: str) -> Header:
        with self.directory.open(f"snapshots/{name}") as file:
            return archive.read_header(file, name)

    def read_state(self, name: str) -> State:
        with self.directory.open(f"snapshots/{name}") as file:
            return archive.read_state(file, name)

    @contextlib.contextmanager
    def open_state(self, name: str) -> Iterator[State]:
        """Yield a state whose weight tables stay in the file until `select_slots` reads part of them."""
        with self.directory.open(f"snapshots/{name}") as file:
            yield archive.read_state(file, name, defers_tables=True)

    def verify_checksums(self, name: str) -> None:
        with self.directory.open(f"snapshots/{name}") as file:
            archive.verify_checksums(file, name)

    def localize_pickles(self, header: Header) -> contextlib.AbstractContextManager[Path]:
        """Yield a local directory for loading the state of `header`. A reader needs no other spill file."""
        return self.directory.localize_files(
            f"pending/{name}" for name in header.spill_files if name.endswith(".pickle") and "/" not in name
        )

    def list_headers(self) -> list[Header]:
        """Return the readable headers, oldest first."""
        headers = []
        for name in self.list_names():
            with self._skip_corrupt(name):
                headers.append(self.read_header(name))
        return headers

    def list_candidates(self, version: int | None = None) -> list[Header]:
        """Return the snapshots of `version`, or else the promoted one and its fallbacks, best first."""
        headers = self.list_headers()[::-1]
        if not headers:
            if self.list_names():
                raise self.create_corruption_error()
            raise TidemillError(f"{self.directory} has no snapshots. Give the --out directory of a run.")
        if version is None:
            rollbacks = self.commands.list_rollbacks(after_id=headers[0].last_command_id)
            promoted_name = rollbacks[-1].snapshot if rollbacks else headers[0].promoted
            return sorted(headers, key=lambda header: header.name > promoted_name)
        if matching := [header for header in headers if header.version == version]:
            return matching
        versions = ", ".join(map(str, sorted({header.version for header in headers})))
        raise UsageError(
            f"{self.directory} has no snapshot of version {version}. It has versions {versions}."
        )

    def get_promoted(self) -> Header:
        """Return the header of the snapshot that `predict` and `serve` use. It is cheap enough to poll."""
        return self.list_candidates()[0]

    def get_hold_reason(self, header: Header) -> str | None:
        """Return why the newest snapshot was held back in favour of that of `header`, if it was."""
        return next(
            (last.hold_reason for last in self.list_headers()[-1:] if last.promoted == header.name), None
        )

    def find_rollback_source(self, header: Header, headers: Sequence[Header]) -> Header:
        """Return the one of `headers` whose weights `header` has by a rollback, or else `header`."""
        applied = [
            command for command in self.commands.list_rollbacks() if command.id <= header.last_command_id
        ]
        if not applied or applied[-1].version != header.version:
            return header
        source = next((other for other in headers if other.name == applied[-1].snapshot), None)
        return self.find_rollback_source(source, headers) if source else header

    def load_snapshot(self, version: int | None = None) -> tuple[Header, State]:
        """Load the promoted snapshot or the newest of `version`, skipping corrupt files."""
        while True:
            candidates = self.list_candidates(version)
            for header in candidates:
                with self._skip_corrupt(header.name):
                    return header, self.read_state(header.name)
            # A live run may have pruned them all since they were listed.
            if candidates[0].name in self.list_names():
                raise self.create_corruption_error()

    def request_learning(self, kind: Literal["pause", "resume"]) -> None:
        """Queue a pause or a resume. A stopped run applies it when it next starts."""
        with self._lock_next_command_id(None) as command_id:
            self.commands.add(SetLearning(id=command_id, kind=kind))

    def request_rollback(self, version: int) -> Rollback:
        """Queue and return a rollback to the newest snapshot of `version`."""
        with self._lock_next_command_id(version) as command_id:
            name = self.list_candidates(version)[0].name
            self.verify_checksums(name)
            self.commands.add(command := Rollback(id=command_id, version=version, snapshot=name))
        return command

    def create_corruption_error(self) -> TidemillError:
        return TidemillError(
            f"No usable snapshot is left in {self.directory}. Restore one from a backup, or start a new run."
        )

    @contextlib.contextmanager
    def _lock_next_command_id(self, version: int | None) -> Iterator[int]:
        self.list_candidates(version)  # Fail before creating a lock file in a directory with no run.
        with self.commands.lock():
            yield self.commands.get_next_id(self.list_headers()[-1].last_command_id)

    @contextlib.contextmanager
    def _skip_corrupt(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except CorruptSnapshotError as error:
            if name not in self._reported_names:
                self._reported_names.add(name)
                log.warning("%s Falling back to another.", error)


def is_run_directory(path: Path | str) -> bool:
    """Return whether `path` is a directory with at least one snapshot."""
    return (is_url(path) or Path(path).is_dir()) and bool(SnapshotStore(path).list_names())


def split_version(text: str) -> tuple[str, int | None]:
    """Split `DIR[@VERSION]` into the directory and the version."""
    match = re.fullmatch(r"(.+)@(\d+)", text)
    return (match[1], int(match[2])) if match else (text, None)
