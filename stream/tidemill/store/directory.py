"""The interface of a run directory, and every file-system call that the store and the sinks make."""

import abc
import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from tidemill.errors import TidemillError

TEMP_DIRECTORY = ".drafts"
LOCK_FILE = ".lock"
JSON_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


class ObjectStorageError(TidemillError):
    """A request to S3 failed, possibly only for now."""


class Directory(abc.ABC):
    """The files of one run, on disk or in S3. Each `name` is a relative path with `/` separators."""

    @abc.abstractmethod
    def get_canonical_name(self) -> str:
        """Return the absolute path or the URL."""

    @abc.abstractmethod
    def exists(self, name: str) -> bool: ...

    @abc.abstractmethod
    def get_modification_time(self, name: str) -> float: ...

    @abc.abstractmethod
    def list_names(self, subdirectory: str = "") -> list[str]:
        """Return the sorted entry names of `subdirectory`, or none if it does not exist."""

    @abc.abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abc.abstractmethod
    def write_atomically(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Yield a file that becomes `name`, complete and durable, only if the block succeeds."""

    @abc.abstractmethod
    def remove(self, name: str) -> None: ...

    @abc.abstractmethod
    def lock(self, name: str, timeout_seconds: float) -> contextlib.AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def is_locked(self, name: str) -> bool:
        """Return whether a process may hold the lock `name`. This needs only read access."""

    @abc.abstractmethod
    def localize_files(self, names: Iterable[str]) -> contextlib.AbstractContextManager[Path]:
        """Yield a local directory that has at least those of `names` which exist."""

    def read_json(self, name: str) -> Any:
        with self.open(name) as file:
            return orjson.loads(file.read())

    def write_json(self, name: str, value: Any) -> None:
        with self.write_atomically(name) as file:
            file.write(orjson.dumps(value, option=JSON_OPTIONS | orjson.OPT_INDENT_2))


class RunDirectory(Directory):
    """A directory on disk, which is what a run writes. Messages call it `display_name`, if that is set."""

    def __init__(self, path: Path | str, display_name: str | None = None) -> None:
        self.path, self._display_name = Path(path), display_name

    def __str__(self) -> str:
        return self._display_name or str(self.path)

    def get_canonical_name(self) -> str:
        return str(self.path.resolve())

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def get_size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def get_modification_time(self, name: str) -> float:
        return (self.path / name).stat().st_mtime

    def touch(self, name: str) -> None:
        os.utime(self.path / name)

    def list_names(self, subdirectory: str = "") -> list[str]:
        try:
            return sorted(entry.name for entry in (self.path / subdirectory).iterdir())
        except FileNotFoundError:
            return []

    def create_directory(self, subdirectory: str = "") -> None:
        path = self.path / subdirectory
        if not path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            _fsync(path.parent)

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def localize_files(self, names: Iterable[str]) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.path)

    @contextlib.contextmanager
    def write_atomically(self, name: str) -> Iterator[BinaryIO]:
        self.create_directory(TEMP_DIRECTORY)
        temp_name = f"{TEMP_DIRECTORY}/{uuid.uuid4().hex}"
        try:
            with (self.path / temp_name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            self.move(temp_name, name)
        finally:
            self.remove(temp_name)

    def copy_from(self, source: Directory, name: str) -> None:
        with source.open(name) as original, self.write_atomically(name) as copy:
            shutil.copyfileobj(original, copy)

    def move(self, name: str, target: str) -> None:
        self.create_directory(target.rpartition("/")[0])
        (self.path / name).replace(self.path / target)
        _fsync((self.path / target).parent)

    def append(self, name: str, data: bytes) -> None:
        with (self.path / name).open("ab") as file:
            file.write(data)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def sync(self, name: str) -> None:
        """Make a file's content, or a subdirectory's entries, durable."""
        _fsync(self.path / name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_files(self, subdirectory: str) -> None:
        for name in self.list_names(subdirectory):
            self.remove(f"{subdirectory}/{name}")

    def lock(self, name: str, timeout_seconds: float) -> contextlib.AbstractContextManager[Any]:
        """Acquire a lock that is released if this process dies, or raise `TimeoutError`."""
        import filelock  # Readers take no lock, so they skip this import.

        return filelock.FileLock(self.path / name, thread_local=False).acquire(timeout=timeout_seconds)

    def is_locked(self, name: str) -> bool:
        try:
            with self.open(name) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
