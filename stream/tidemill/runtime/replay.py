"""The replay job: learning from files into a run directory."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tidemill.commands import Command
from tidemill.concurrency import Prefetcher, TokenBucket
from tidemill.engine.engine import Engine
from tidemill.positions import Position, ReplayPosition
from tidemill.protocols import Observer, Poll, SourceProgress, Summary
from tidemill.runtime import validation
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.runner import Runner
from tidemill.settings import Settings
from tidemill.sinks.files import FileSinks
from tidemill.sources.files import FileSource
from tidemill.steps import Output, Step

log = logging.getLogger(__name__)

_PIPELINE_DEPTH = 2
_PARQUET_PREFETCH_DEPTH = 3
"""Its reader yields no step while it loads a row group."""
_THROTTLED_STEPS_PER_SECOND = 10


class ReplaySource(Prefetcher[tuple[Step, Any]]):
    """Prefetches `steps`, each with its JSON position. `position` is the one before the first."""

    def __init__(
        self,
        steps: Iterable[tuple[Step, Any]],
        get_fraction: Callable[[], float | None],
        position: Any,
        get_depth: Callable[[], int] = lambda: 1,
    ) -> None:
        super().__init__(steps, get_depth)
        self._get_fraction, self._position = get_fraction, position

    def poll(self, timeout_seconds: float, commands: Sequence[Command]) -> Poll[Any] | None:
        item = (Step(commands=commands), self._position) if commands else self.get_item(timeout_seconds)
        if item is None:
            return None
        step, self._position = item
        return Poll([step], self._position, time.time())

    def get_progress(self) -> SourceProgress:
        return SourceProgress(self._get_fraction(), is_finished=self.is_exhausted)


class FileCommitter:
    """Writes to `sinks`, which truncate to the snapshot's position on resume and so need no journal."""

    def __init__(self, sinks: FileSinks) -> None:
        self._sinks = sinks
        self._source_position: Any = None
        self._latencies: list[float] = []

    def recover(self) -> Iterator[Step]:
        return iter(())

    def add(self, poll: Poll[Any], outputs: Sequence[Output]) -> None:
        for output in outputs:
            self._sinks.write(output)
        self._source_position = poll.cursor
        self._latencies.append(time.time() - poll.time)

    def flush(self) -> ReplayPosition:
        return ReplayPosition(source=self._source_position, sinks=self._sinks.commit())

    def is_snapshot_required(self) -> bool:
        return False

    def prune(self, oldest_position: Position | None) -> None:
        """Files have no recovery data."""

    def pop_latencies(self) -> list[float]:
        latencies, self._latencies = self._latencies, []
        return latencies


def replay_files(
    request: RunRequest,
    event_paths: Sequence[str],
    label_paths: Sequence[str],
    observers: Sequence[Observer],
    stop: threading.Event,
    events_per_second: float | None = None,
) -> Summary:
    """Predict and learn each event that the run has not seen, at no more than `events_per_second`."""
    with CheckpointManager(request, Engine) as checkpoints:
        position = validation.require_position(checkpoints, ReplayPosition) or ReplayPosition()
        engine, settings, directory = checkpoints.engine, checkpoints.settings, checkpoints.directory
        with checkpoints.discard_on_startup_failure():
            validation.validate_labels(settings, has_label_input=bool(label_paths))
            source = _build_source(event_paths, label_paths, settings, position.source, events_per_second)
            if engine.event_count:
                log.info("Resuming %s after %s events.", directory, f"{engine.event_count:,}")
            if engine.preprocessor.is_paused and not checkpoints.list_commands():
                log.warning("Learning is paused. To restart it: tidemill resume %s", directory)
            with FileSinks(directory, position.sinks, outcomes=bool(label_paths)) as sinks, source:
                runner = Runner(
                    checkpoints,
                    source,
                    FileCommitter(sinks),
                    observers,
                    pipeline_depth=_PIPELINE_DEPTH,
                    waits_for_snapshots=True,
                )
                is_finished = runner.run(stop)
                runner.notify_observers(is_final=True)
            if is_finished:
                validation.require_events(engine.event_count)
        return validation.validate_replay_result(engine.get_summary(), is_finished=is_finished)


def _build_source(
    event_paths: Sequence[str],
    label_paths: Sequence[str],
    settings: Settings,
    position: Any,
    rate: float | None,
) -> ReplaySource:
    if rate:
        batch_size = min(settings.engine.batch_size, max(1, int(rate / _THROTTLED_STEPS_PER_SECOND)))
        engine_settings = settings.engine.model_copy(update={"batch_size": batch_size})
        settings = settings.model_copy(update={"engine": engine_settings})
    if label_paths:
        from tidemill.sources.aligned import AlignedFileSource

        aligned = AlignedFileSource(event_paths, label_paths, settings, position)
        return ReplaySource(_throttle(aligned, rate), aligned.get_fraction, position)
    files = FileSource(event_paths, settings, position, keep_dictionaries=not settings.data.sensitive)
    steps = _throttle(((Step(events=batch), after) for batch, after in files), rate)
    return ReplaySource(
        steps,
        files.get_fraction,
        position,
        lambda: _PARQUET_PREFETCH_DEPTH if files.format == "parquet" else 1,
    )


def _throttle(
    steps: Iterable[tuple[Step, Any]], events_per_second: float | None
) -> Iterator[tuple[Step, Any]]:
    if not events_per_second:
        yield from steps
        return
    bucket = TokenBucket(events_per_second, capacity=0)
    for step, position in steps:
        bucket.acquire(step.events.record_count if step.events else 0)
        yield step, position
