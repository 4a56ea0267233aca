"""The entry points of `replay`, `run` and `path`, which the command line and the Python API share."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidemill.concurrency import handle_stop_signals
from tidemill.errors import UsageError
from tidemill.protocols import Observer, Summary
from tidemill.runtime.checkpoints import RunRequest
from tidemill.runtime.inheritance import inherit_label_topic
from tidemill.runtime.precompile import start_precompilation
from tidemill.settings import Settings
from tidemill.settings.buckets import disable_early_learning
from tidemill.settings.loading import AnyPath, SettingsArgument, combine_settings
from tidemill.sources.inference import infer_settings
from tidemill.sources.listing import list_files
from tidemill.store.locations import is_url, open_directory

if TYPE_CHECKING:
    from tidemill.monitor.observer import Monitor

MAX_WORKERS = 1024


def replay(
    files: AnyPath | Sequence[AnyPath],
    *,
    out: AnyPath,
    label: str | None = None,
    labels: AnyPath | Sequence[AnyPath] | None = None,
    settings: SettingsArgument = None,
    config: AnyPath | None = None,
    start_from: AnyPath | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Predict, then learn, each event of `files`, and return the run's summary.

    The arguments are the options of `tidemill replay`. A run that is already in `out` is resumed.
    """
    request = _build_request(out, label, settings, config, start_from)
    label_paths = [] if labels is None else _list_paths(labels)
    return dict(execute_replay(request, _list_paths(files), label_paths, worker_count=workers))


def run(
    brokers: str,
    topic: str | Sequence[str],
    *,
    out: AnyPath,
    label: str | None = None,
    labels: str | None = None,
    until_idle: float | None = None,
    settings: SettingsArgument = None,
    config: AnyPath | None = None,
    start_from: AnyPath | None = None,
    workers: int | None = None,
    stop: threading.Event | None = None,
    standby: bool = False,
) -> dict[str, Any]:
    """Predict, then learn, each event of one `topic` or a list, exactly once, and return the run's summary.

    The arguments are the options of `tidemill run`. It returns after `until_idle` seconds with no input, or
    when `stop` is set. With no `stop`, SIGINT and SIGTERM end it, if it runs on the main thread.
    A `standby` that is stopped before it takes over returns an empty dict.
    """
    request = _build_request(out, label, settings, config, start_from)
    summary = execute_stream(
        request, brokers, topic, labels, until_idle, worker_count=workers, stop=stop, is_standby=standby
    )
    return dict(summary or {})


def execute_replay(
    request: RunRequest,
    event_paths: Sequence[str],
    label_paths: Sequence[str] = (),
    observers: Sequence[Observer] = (),
    *,
    worker_count: int | None = None,
    events_per_second: float | None = None,
) -> Summary:
    """Replay files here, or on `worker_count` Ray actors. A signal raises `RunInterruptedError`."""
    list_files([*event_paths, *label_paths])  # A wrong path fails before the run directory is created.
    start_precompilation()
    if not label_paths:
        inherit_label_topic(request, None)  # Raises if --from has a join, since files are not inherited.
    if not open_directory(request.output_directory).exists(
        "summary.json"
    ):  # A resume has its special columns.
        request = request._replace(settings=infer_settings(event_paths, request.settings))
    with start_monitor(request.settings, request.output_directory, is_live=False) as monitors:
        observers = [*monitors, *observers]
        if worker_count is None:
            from tidemill.runtime.replay import replay_files

            with handle_stop_signals() as stop:
                return replay_files(request, event_paths, label_paths, observers, stop, events_per_second)
        _validate_workers(request, worker_count)
        if label_paths:
            raise UsageError(
                "--labels cannot be used with --workers in a replay: files are not partitioned by id, so a "
                "worker would miss its events' labels. Replay in one process, or use `run` on Kafka."
            )
        from tidemill.cluster.replay import replay_on_ray

        return replay_on_ray(request, event_paths, observers, worker_count)


def execute_stream(
    request: RunRequest,
    brokers: str,
    topic: str | Sequence[str],
    label_topic: str | None = None,
    idle_timeout_seconds: float | None = None,
    observers: Sequence[Observer] = (),
    *,
    worker_count: int | None = None,
    stop: threading.Event | None = None,
    is_standby: bool = False,
) -> Summary | None:
    """Learn from Kafka here, or on `worker_count` Ray actors. A standby that never took over returns None."""
    from tidemill.kafka.union import join_topics, split_topics
    from tidemill.runtime.stream import KafkaInput, run_stream

    start_precompilation()
    topic = join_topics(split_topics(topic) if isinstance(topic, str) else topic)
    label_topic = label_topic or inherit_label_topic(request, topic)
    kafka_input = KafkaInput(brokers, topic, label_topic, idle_timeout_seconds)
    with start_monitor(request.settings, request.output_directory, is_live=True) as monitors:
        observers = [*monitors, *observers]
        if worker_count is None:
            with contextlib.nullcontext(stop) if stop else handle_stop_signals() as stop_event:
                return run_stream(request, kafka_input, observers, stop_event, is_standby=is_standby)
        if stop is not None:
            raise UsageError("stop does not work with workers. End such a run with until_idle or a signal.")
        if is_standby or len(split_topics(topic)) > 1:
            raise UsageError("--workers cannot be used with --standby or with more than one --topic.")
        _validate_workers(request, worker_count)
        from tidemill.cluster.stream import run_on_ray

        request = request._replace(settings=disable_early_learning(request.settings, "with --workers"))
        return run_on_ray(request, kafka_input, observers, worker_count)


def execute_path(
    paths: Sequence[str],
    output_directory: Path,
    settings: Settings,
    observers: Sequence[Observer] = (),
    *,
    worker_count: int | None = None,
) -> Summary:
    """Fit a path, with its folds or parts on threads or as `worker_count` Ray tasks at a time."""
    from tidemill.runtime.batch import fit_path

    if worker_count is None:
        return fit_path(paths, output_directory, settings, observers)
    _validate_worker_count(worker_count)
    from tidemill.cluster.actors import connect_to_ray, parallel_map

    with connect_to_ray(settings, worker_count):
        mapper = functools.partial(parallel_map, worker_count=worker_count)
        return fit_path(paths, output_directory, settings, observers, mapper)


@contextlib.contextmanager
def start_monitor(settings: Settings, directory: Path, *, is_live: bool) -> Iterator[list["Monitor"]]:
    """Yield the monitor that `monitor.port` asks for, if any. `auto` starts one only if `is_live`."""
    if settings.monitor.port == "off" or (settings.monitor.port == "auto" and not is_live):
        yield []
        return
    from tidemill.monitor.observer import Monitor

    with Monitor(settings.monitor, directory) as monitor:
        yield [monitor]


def _validate_workers(request: RunRequest, worker_count: int) -> None:
    if is_url(request.output_directory):
        raise UsageError(
            "--workers needs --out on a file system that the workers share, not in object storage."
        )
    _validate_worker_count(worker_count)


def _validate_worker_count(worker_count: int) -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--workers needs Ray. In tidemill's source directory, run: pip install '.[ray]'")
    if not 1 <= worker_count <= MAX_WORKERS:
        raise UsageError(f"--workers must be between 1 and {MAX_WORKERS}, not {worker_count}.")


def _build_request(
    out: AnyPath,
    label: str | None,
    settings: SettingsArgument,
    config: AnyPath | None,
    parent: AnyPath | None,
) -> RunRequest:
    combined = combine_settings(config, settings, {"data.label": label})
    return RunRequest(Path(out), combined, None if parent is None else os.fspath(parent))


def _list_paths(files: AnyPath | Sequence[AnyPath]) -> list[str]:
    paths: Sequence[Any] = files if isinstance(files, list | tuple) else [files]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(
            "replay takes a path or a list of paths. "
            "Save a table as Parquet first, or give it to tidemill.Classifier or tidemill.Regressor."
        )
    return [os.fspath(path) for path in paths]
