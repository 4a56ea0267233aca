"""The exclusive right to write a run directory in object storage, which has no locks."""

import contextlib
import threading
import time
import uuid
from typing import Any, Self

from tidemill.store.directory import LOCK_FILE, ObjectStorageError
from tidemill.store.object_directory import HEARTBEAT_FILE, ObjectDirectory
from tidemill.store.writer import DirectoryLockedError, OwnershipLostError

LEASE_SECONDS = 10.0
_RENEWALS_PER_LEASE = 5
_POLL_SECONDS = 0.5


class Lease:
    """Held while its `with` block lasts. It expires when its heartbeat is unchanged for `LEASE_SECONDS`.

    The lock file names the holder and is written only on acquisition, so a late renewal cannot reclaim it.
    No clocks are compared.
    """

    def __init__(self, directory: ObjectDirectory) -> None:
        self._directory, self._token, self._stop = directory, uuid.uuid4().hex, threading.Event()
        self._thread = threading.Thread(target=self._renew_periodically, name="tidemill-lease", daemon=True)

    def __enter__(self) -> Self:
        self._wait_for_expiry()
        self._write_heartbeat()
        self._directory.write_json(LOCK_FILE, self._token)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        with contextlib.suppress(ObjectStorageError, OwnershipLostError):
            self.check_ownership()
            self._directory.remove(HEARTBEAT_FILE)

    def check_ownership(self) -> None:
        """Raise if another process has acquired the lease."""
        if self._read_file(LOCK_FILE) != self._token:
            raise OwnershipLostError(str(self._directory))

    def _wait_for_expiry(self) -> None:
        heartbeat = self._read_file(HEARTBEAT_FILE)
        # Polls are counted, so that time spent in a blocked request is not taken for the holder's silence.
        for _ in range(round(LEASE_SECONDS / _POLL_SECONDS) if heartbeat else 0):
            time.sleep(_POLL_SECONDS)
            if (current := self._read_file(HEARTBEAT_FILE)) is None:
                return
            if current != heartbeat:
                raise DirectoryLockedError(str(self._directory))

    def _renew_periodically(self) -> None:
        with contextlib.suppress(OwnershipLostError):
            while not self._stop.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                with contextlib.suppress(ObjectStorageError):
                    self.check_ownership()
                    self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        self._directory.write_json(HEARTBEAT_FILE, uuid.uuid4().hex)

    def _read_file(self, name: str) -> Any:
        try:
            return self._directory.read_json(name)
        except FileNotFoundError:
            return None
