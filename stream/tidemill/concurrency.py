"""Prefetching, background calls, timeouts, rate limiting and stop signals."""

import contextlib
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, Self, TypeVar

Item = TypeVar("Item")

POLL_TIMEOUT_SECONDS = 0.25


class Clock(Protocol):
    """The `time` module, or a simulated clock."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class Prefetcher(Generic[Item]):
    """Reads `items` on a background thread, up to `get_depth()` ahead, while its `with` block lasts."""

    def __init__(self, items: Iterable[Item], get_depth: Callable[[], int] = lambda: 1) -> None:
        self._get_depth = get_depth
        self._queue: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
        self._demand = threading.Semaphore(0)
        self._is_closed = False
        self._error: Exception | None = None
        # A daemon, because a read from standard input cannot be interrupted.
        self._thread = threading.Thread(target=self._read, args=(items,), name="tidemill-read", daemon=True)
        self.is_exhausted = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._demand.release()
        self._thread.join(timeout=2)

    def __iter__(self) -> Iterator[Item]:
        while not self.is_exhausted:
            if (item := self.get_item(POLL_TIMEOUT_SECONDS)) is not None:
                yield item

    def get_item(self, timeout_seconds: float) -> Item | None:
        """Return the next item, or None on timeout or at the end. A read error is raised in order."""
        try:
            item = self._queue.get(timeout=timeout_seconds)
        except queue.Empty:
            return None
        self._demand.release()
        self.is_exhausted = item is None
        if self.is_exhausted and self._error:
            raise self._error
        return item

    def _read(self, items: Iterable[Item]) -> None:
        count = 0
        try:
            for item in items:
                self._queue.put(item)
                count += 1
                while count >= self._get_depth() and not self._is_closed:
                    self._demand.acquire()
                    count -= 1
                if self._is_closed:
                    return
        except Exception as error:
            self._error = error
        self._queue.put(None)


class TokenBucket:
    """Gains `rate` tokens a second, up to `capacity`. Spending more than the balance leaves a debt."""

    def __init__(
        self, rate: float, capacity: float = math.inf, *, tokens: float = 0.0, clock: Clock = time
    ) -> None:
        self._rate, self._capacity, self._clock = rate, capacity, clock
        self._refilled_at = clock.monotonic()
        self.tokens = tokens

    def refill(self) -> None:
        """Add the tokens gained since the last refill. An initial balance above `capacity` is kept."""
        now = self._clock.monotonic()
        refilled = self.tokens + self._rate * (now - self._refilled_at)
        self.tokens, self._refilled_at = max(self.tokens, min(refilled, self._capacity)), now

    def acquire(self, token_count: float) -> None:
        """Sleep until any debt is repaid, then spend `token_count` tokens."""
        self.refill()
        if self.tokens < 0:
            time.sleep(-self.tokens / self._rate)
        self.tokens -= token_count


def call_with_timeout(timeout_seconds: float, function: Callable[[], Any]) -> Any:
    """Return `function()`, or raise `TimeoutError`. It runs on a daemon thread, which is then abandoned."""
    future: Future[Any] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="tidemill-call", daemon=True).start()
    return future.result(timeout_seconds)


_computations = ThreadPoolExecutor(thread_name_prefix="tidemill-compute")


def start_computation(function: Callable[[], Item]) -> Future[Item]:
    """Call `function`, which must not block, on another thread.

    The process waits for it to exit or to fork.
    """
    try:
        return _computations.submit(function)
    except RuntimeError:  # The main thread has ended, or another is forking.
        future: Future[Item] = Future()
        future.set_result(function())
        return future


def _replace_pool() -> None:
    global _computations
    _computations = ThreadPoolExecutor(thread_name_prefix="tidemill-compute")


if sys.platform != "win32":
    # A forked process has only the forking thread, so it would keep a half-finished computation's state.
    os.register_at_fork(
        before=lambda: _computations.shutdown(), after_in_parent=_replace_pool, after_in_child=_replace_pool
    )


@contextlib.contextmanager
def handle_stop_signals(event: threading.Event | None = None) -> Iterator[threading.Event]:
    """Yield `event` or a new one, which SIGINT or SIGTERM sets. A second signal gets the previous handler."""
    stop = event or threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        restore_handlers()
        stop.set()

    for number in signal_numbers:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore_handlers()


@contextlib.contextmanager
def run_in_background(
    name: str, target: Callable[[threading.Event], None], join_timeout_seconds: float | None = None
) -> Iterator[None]:
    """Run `target` on the daemon thread `name`. On exit, set the event that it was given and join it."""
    stop = threading.Event()
    thread = threading.Thread(target=target, args=[stop], name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(join_timeout_seconds)
