"""Ray: connecting to it, a pool of actors, and a parallel map."""

import collections
import contextlib
import copy
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self
from unittest import mock

import ray

from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration

log = logging.getLogger(__name__)

NO_ACCELERATORS: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}
"""If Ray detects a TPU, it queries the cloud's metadata service."""

_AUTH_TOKEN = secrets.token_hex(32)  # Ray reads it once per process.
_DELTA_BYTES_PER_SLOT = 36
_MIN_OBJECT_STORE_BYTES = 100 << 20
_SCHEDULING_WARNING_SECONDS = 20.0


@contextlib.contextmanager
def connect_to_ray(settings: Settings, worker_count: int) -> Iterator[None]:
    """Join `cluster.address` or start a private instance, unless this program has already joined Ray."""
    if ray.is_initialized():
        yield
        return
    address = settings.cluster.address
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        if address is None:
            stack.enter_context(isolate_ray_node())
            # Every worker's delta and two updates. Only the part in use is resident.
            required_bytes = (worker_count + 2) * _DELTA_BYTES_PER_SLOT << settings.features.bits
            memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            options = NO_ACCELERATORS | {
                "address": "local",
                "num_cpus": worker_count,
                "include_dashboard": False,
                "object_store_memory": max(
                    _MIN_OBJECT_STORE_BYTES, min(required_bytes, memory_bytes // 8, 1 << 30)
                ),
            }
        stack.callback(ray.shutdown)
        try:
            ray.init(logging_level=logging.ERROR, **options)
        except Exception as error:  # A node that fails to start raises nothing more specific.
            action = f"join Ray at {address}" if address else "start Ray on this machine"
            raise TidemillError(f"Cannot {action}: {error}") from None
        yield


@contextlib.contextmanager
def isolate_ray_node() -> Iterator[None]:
    """Make a Ray node that starts in this block listen on loopback, require a token and send no telemetry.

    This needs Ray's private API, so Ray's version is capped and a test checks the attributes.
    """
    from ray._private import node, ray_constants

    environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without a token, any user of this machine could run code in the workers.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
    }
    parent = os.environ.get("RAY_TMPDIR", "/tmp")  # The paths of Ray's sockets must be short.
    with (
        tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as directory,
        mock.patch.dict(os.environ, environment, RAY_TMPDIR=directory),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, the API server queries cloud metadata addresses.
        # Ray has no option to disable it, and actors do not need it.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


class WorkerLostError(TidemillError):
    """The actor with `index` died, or its node did."""

    def __init__(self, index: int, cause: Exception) -> None:
        reason = str(cause).strip().splitlines()[-1].strip().partition(". ")[0]
        super().__init__(f"Worker {index} was lost ({reason})")
        self.index = index


class ActorPool:
    """`count` actors of `actor_class`, with `cpus` CPUs each. They end with the block or this process."""

    def __init__(self, actor_class: type, count: int, settings: Settings, *, cpus: float = 1) -> None:
        self._class: Any = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(actor_class)
        self._scheduling_timeout = settings.cluster.patience
        self._actors: list[Any] = [self._class.remote() for _ in range(count)]
        self.indices = range(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def replace_actor(self, index: int) -> None:
        ray.kill(self._actors[index])
        self._actors[index] = self._class.remote()

    def wait_until_scheduled(self, is_cancelled: Callable[[], bool]) -> bool:
        """Return whether every actor got a process before `is_cancelled` returned True."""
        calls = {index: self.call_actor(index, "__ray_ready__") for index in self.indices}
        started_at, has_warned = time.monotonic(), False
        while calls and not is_cancelled():
            for index, _ in self.wait_for_any(calls, 0.5):
                del calls[index]
            elapsed_seconds = time.monotonic() - started_at
            if calls and elapsed_seconds > parse_duration(self._scheduling_timeout):
                raise TidemillError(
                    f"Ray found no free CPU for {len(calls)} of the workers in {self._scheduling_timeout}. "
                    "Add nodes, lower --workers or raise cluster.patience. The same command resumes the run."
                )
            if calls and elapsed_seconds > _SCHEDULING_WARNING_SECONDS and not has_warned:
                has_warned = True
                log.warning("Waiting for Ray to schedule %d of %d workers.", len(calls), len(self.indices))
        return not calls

    def call_actor(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._actors[index], method).remote(*arguments)

    def wait_for_any(self, calls: dict[int, Any], timeout_seconds: float) -> list[tuple[int, Any]]:
        """Return the actor index and the result of the first of `calls` to finish in time, if any does."""
        finished, _ = ray.wait(list(calls.values()), timeout=timeout_seconds)
        return [(index, self.get_result(index, call)) for index, call in calls.items() if call in finished]

    def get_result(self, index: int, call: Any) -> Any:
        try:
            return _get_unwrapped(call)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise WorkerLostError(index, error) from None

    def call_all(self, method: str, *shared: Any, per_actor: Sequence[Any] | None = None) -> list[Any]:
        """Call `method` on every actor with the `shared` arguments, then its own entry of `per_actor`."""
        references = [ray.put(argument) for argument in shared]
        calls = [
            self.call_actor(index, method, *references, *([] if per_actor is None else [per_actor[index]]))
            for index in self.indices
        ]
        return [self.get_result(index, call) for index, call in enumerate(calls)]


def parallel_map(function: Callable[[Any], Any], items: Iterable[Any], worker_count: int) -> Iterator[Any]:
    """Like `map`, with at most `worker_count` Ray tasks in flight."""
    task, reference = ray.remote(num_cpus=1)(_call_on_copies), ray.put(function)
    in_flight: collections.deque[Any] = collections.deque()
    for item in items:
        in_flight.append(task.remote(reference, item))
        if len(in_flight) >= worker_count:
            yield copy.deepcopy(_get_unwrapped(in_flight.popleft()))
    while in_flight:
        yield copy.deepcopy(_get_unwrapped(in_flight.popleft()))


def _call_on_copies(function: Callable[[Any], Any], item: Any) -> Any:
    """Ray's arrays are read-only, for which Numba would compile every kernel again."""
    return copy.deepcopy(function)(copy.deepcopy(item))


def _get_unwrapped(call: Any) -> Any:
    """Return the result of `call`, raising a worker's expected error as itself."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TidemillError | OSError):
            raise error.cause from None
        raise
