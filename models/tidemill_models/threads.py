"""Runs independent calls on several threads. It helps where they spend their time in kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

MAX_THREADS = 4


def call_in_threads(calls: Sequence[Callable[[], _Result]], thread_count: int) -> list[_Result]:
    """Run `calls` on up to `thread_count` threads, and return their results. No call outlasts this one."""
    if min(thread_count, len(calls)) <= 1:
        return [call() for call in calls]
    with ThreadPoolExecutor(min(thread_count, MAX_THREADS), "tidemill-parallel") as executor:
        return list(executor.map(lambda call: call(), calls))
