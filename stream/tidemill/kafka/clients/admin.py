"""The admin client of an adapter, which is replaced after a transient failure."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tidemill.kafka.clients.protocol import RetriableKafkaError

Admin = TypeVar("Admin")


class AdminConnection(Generic[Admin]):
    """An admin client keeps addressing a dead broker until its metadata expires, which takes five minutes."""

    def __init__(self, connect: Callable[[], Admin], disconnect: Callable[[Admin], None]) -> None:
        self._connect, self._disconnect, self._lock = connect, disconnect, threading.Lock()
        self._admin: Admin | None = connect()

    @contextlib.contextmanager
    def borrow_client(self) -> Iterator[Admin]:
        """Yield the admin client, and discard it if the block raises `RetriableKafkaError`."""
        with self._lock:
            if self._admin is None:
                self._admin = self._connect()
            admin = self._admin
        try:
            yield admin
        except RetriableKafkaError:
            if admin is self._admin:
                self.close()
            raise

    def close(self) -> None:
        with self._lock:
            admin, self._admin = self._admin, None
        if admin is not None:
            self._disconnect(admin)
