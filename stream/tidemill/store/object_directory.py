"""Every S3 request that the store makes."""

import contextlib
import errno
import functools
import io
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs

from tidemill.store.directory import Directory, ObjectStorageError, RunDirectory

HEARTBEAT_FILE = ".heartbeat"
"""Exists while a writer holds the lease on the directory, and is rewritten to renew it."""
_MAX_HEARTBEAT_AGE_SECONDS = 30
_READ_BUFFER_BYTES = 8 << 20
_CONNECT_TIMEOUT_SECONDS, _REQUEST_TIMEOUT_SECONDS = 3, 10


class ObjectDirectory(Directory):
    """The objects under `key`, which is `BUCKET/PREFIX`."""

    def __init__(self, key: str) -> None:
        self._key = key
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._filesystem = _connect(
            endpoint, os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        )

    def __str__(self) -> str:
        return f"s3://{self._key}"

    def get_canonical_name(self) -> str:
        return str(self)

    def exists(self, name: str) -> bool:
        return bool(self._get_info(name).type != fs.FileType.NotFound)

    def get_modification_time(self, name: str) -> float:
        if (modified_at := self._get_info(name).mtime) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self}/{name}")
        return float(modified_at.timestamp())

    def list_names(self, subdirectory: str = "") -> list[str]:
        return sorted(info.base_name for info in self._list_infos(subdirectory, recursive=False))

    def list_sizes(self) -> dict[str, int]:
        """Return the size in bytes of every file, at any depth, by name."""
        infos = self._list_infos("", recursive=True)
        return {info.path.removeprefix(f"{self._key}/"): info.size for info in infos if info.is_file}

    def open(self, name: str) -> BinaryIO:
        with self.translate_errors():
            file = self._filesystem.open_input_file(self._get_key(name))
        return io.BufferedReader(_ObjectReader(self, name, file), _READ_BUFFER_BYTES)

    @contextlib.contextmanager
    def write_atomically(self, name: str) -> Iterator[BinaryIO]:
        """The file is buffered in memory. For a large one, use `upload_file`."""
        yield (buffer := io.BytesIO())
        with self.translate_errors(), self._filesystem.open_output_stream(self._get_key(name), None) as file:
            file.write(buffer.getvalue())

    def upload_file(self, path: Path, name: str) -> None:
        with self.translate_errors():
            fs.copy_files(str(path), self._get_key(name), fs.LocalFileSystem(), self._filesystem)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.translate_errors():
            self._filesystem.delete_file(self._get_key(name))

    def lock(self, name: str, timeout_seconds: float) -> contextlib.AbstractContextManager[Any]:
        """Exclude nothing: pyarrow has no conditional write. The writer holds a `Lease` instead."""
        return contextlib.nullcontext()

    def is_locked(self, name: str) -> bool:
        try:
            return time.time() - self.get_modification_time(HEARTBEAT_FILE) < _MAX_HEARTBEAT_AGE_SECONDS
        except (FileNotFoundError, ObjectStorageError) as error:
            return isinstance(error, ObjectStorageError)

    @contextlib.contextmanager
    def localize_files(self, names: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tidemill-") as path:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    RunDirectory(path).copy_from(self, name)
            yield Path(path)

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise pyarrow's errors as `ObjectStorageError`, so that none is mistaken for a corrupt file."""
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, pa.ArrowInvalid) as error:
            raise ObjectStorageError(
                f"Cannot access {self} ({str(error).rstrip('. ')}). Check that the bucket exists, and the "
                "credentials, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None

    def _get_key(self, name: str) -> str:
        return f"{self._key}/{name}".rstrip("/")

    def _get_info(self, name: str) -> Any:
        with self.translate_errors():
            return self._filesystem.get_file_info(self._get_key(name))

    def _list_infos(self, subdirectory: str, *, recursive: bool) -> Any:
        selector = fs.FileSelector(self._get_key(subdirectory), allow_not_found=True, recursive=recursive)
        with self.translate_errors():
            return self._filesystem.get_file_info(selector)


class _ObjectReader(io.RawIOBase):
    """Reads ranges of the object `name`, with the exceptions of `directory`."""

    def __init__(self, directory: ObjectDirectory, name: str, file: pa.NativeFile) -> None:
        self._directory, self._name, self._file = directory, name, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        try:
            with self._directory.translate_errors():
                return int(self._file.readinto(buffer))
        except ObjectStorageError:
            self._directory.get_modification_time(self._name)  # Raises if the object was deleted meanwhile.
            raise

    def readall(self) -> bytes:
        """Use one request, where the base class would use one for every 8 KB."""
        buffer = bytearray(self._file.size() - self._file.tell())
        return bytes(buffer[: self.readinto(buffer)])


@functools.cache
def _connect(endpoint: str | None, region: str | None) -> Any:
    """Credentials come from the AWS SDK's default chain."""
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        request_timeout=_REQUEST_TIMEOUT_SECONDS,
        allow_delayed_open=True,  # A small file then takes one request instead of a multipart upload.
    )
