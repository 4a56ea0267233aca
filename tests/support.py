"""Helpers that tests of every package share."""

import os
import time
from pathlib import Path

from tidemill.api.jobs import execute_replay
from tidemill.runtime.checkpoints import RunRequest


def list_paths(paths):
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def run_replay(files, output_directory, settings, labels=None, start_from=None, observers=(), **options):
    """Replay through the entry point of the CLI and the Python API, and return the summary."""
    request = RunRequest(Path(output_directory), settings, start_from)
    return execute_replay(request, list_paths(files), list_paths(labels or ()), observers, **options)


def wait_until(condition, timeout_seconds=60):
    """Return the first truthy result of `condition()`, or fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.05)
    return result
