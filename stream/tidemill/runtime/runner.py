"""The run loop, for files and for Kafka."""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Generic

from tidemill.commands import Command
from tidemill.concurrency import POLL_TIMEOUT_SECONDS, Clock
from tidemill.engine.engine import LearnedPart
from tidemill.protocols import Committer, Cursor, Observer, Poll, Source
from tidemill.runtime.checkpoints import CheckpointManager
from tidemill.steps import Output, Step

_BUSY_POLL_TIMEOUT_SECONDS = 0.002
_BUSY_INTERVAL_FACTOR = 4
"""Observers need a drained pipeline, and draining leaves cores idle, so a busy one is drained less often."""


class Runner(Generic[Cursor]):
    """Feeds a `source` to the engine of `checkpoints`, and its outputs to a `committer`.

    Args:
        observers: Updated between steps, at the control interval.
        pipeline_depth: How many polls other threads may process ahead. With 0, one thread does all.
        waits_for_snapshots: Whether to pause while a snapshot is gated. The gate then reuses the pipeline's
            memory, instead of adding to it.
        poll_shard_commands: Called between steps, for commands other than the operator's.
        control_interval_seconds: How often to read operator commands and update the observers. It is
            multiplied by `_BUSY_INTERVAL_FACTOR` while the pipeline is busy.
    """

    def __init__(
        self,
        checkpoints: CheckpointManager[Any],
        source: Source[Cursor],
        committer: Committer[Cursor],
        observers: Sequence[Observer] = (),
        *,
        clock: Clock = time,
        pipeline_depth: int = 0,
        waits_for_snapshots: bool = False,
        poll_shard_commands: Callable[[], Sequence[Command]] = tuple,
        control_interval_seconds: float = POLL_TIMEOUT_SECONDS,
    ) -> None:
        self._checkpoints, self._source, self._committer = checkpoints, source, committer
        self._observers, self._clock, self._pipeline_depth = observers, clock, pipeline_depth
        self._poll_shard_commands, self._waits_for_snapshots = poll_shard_commands, waits_for_snapshots
        self._control_interval_seconds = control_interval_seconds
        self._pipeline: collections.deque[tuple[Poll[Cursor], list[Future[list[LearnedPart]]]]] = (
            collections.deque()
        )
        self._submitted_event_count = 0
        self._has_unsaved_steps = False
        self._notified_at = -math.inf

    def run(self, stop: threading.Event) -> bool:
        """Recover, process until the source finishes or `stop` is set, and snapshot.

        Return whether the source finished.
        """
        checkpoints, source = self._checkpoints, self._source
        self._recover()
        with (
            ThreadPoolExecutor(1, "tidemill-preprocess") as preprocessing,
            ThreadPoolExecutor(1, "tidemill-learn") as learning,
        ):
            while not (stop.is_set() or source.get_progress().is_finished):
                commands = self._poll_commands()
                try:
                    poll = source.poll(self._get_poll_timeout(), commands)
                except Exception:
                    self._save_snapshot()  # The engine is consistent, and its input may be gone on restart.
                    checkpoints.wait()
                    raise
                self._process(
                    poll, None if commands or not self._pipeline_depth else (preprocessing, learning)
                )
                is_due = checkpoints.is_snapshot_due(self._clock.time(), self._submitted_event_count)
                if is_due or self._committer.is_snapshot_required():
                    self._save_snapshot()
                    if self._waits_for_snapshots:
                        checkpoints.wait()
            self._drain()
        if is_finished := source.get_progress().is_finished:
            checkpoints.engine.preprocessor.validate_input()
        self._save_snapshot()
        checkpoints.wait()
        return is_finished

    def notify_observers(self, *, is_final: bool = False) -> None:
        status = self._checkpoints.publish_status(
            self._source.get_progress(), self._committer.pop_latencies(), is_final
        )
        for observer in self._observers:
            observer.update(status)
        self._notified_at = self._clock.monotonic()

    def _recover(self) -> None:
        for step in self._committer.recover():
            self._process_step(step)
            if self._is_control_due():
                self.notify_observers()
        if self._committer.is_snapshot_required():
            self._save_snapshot()
            self._checkpoints.wait()
        self._submitted_event_count, self._notified_at = self._checkpoints.engine.event_count, -math.inf

    def _is_control_due(self) -> bool:
        factor = _BUSY_INTERVAL_FACTOR if len(self._pipeline) > 1 else 1
        return self._clock.monotonic() - self._notified_at >= factor * self._control_interval_seconds

    def _poll_commands(self) -> list[Command]:
        commands: list[Command] = []
        if self._is_control_due():
            self._drain()
            self.notify_observers()
            commands += self._checkpoints.list_commands()
        return [*commands, *self._poll_shard_commands()]

    def _process(self, poll: Poll[Cursor] | None, executors: tuple[Executor, Executor] | None) -> None:
        """Process `poll` at once, or preprocess and learn it on `executors` and monitor an earlier one."""
        if poll and executors:
            steps, engine = list(poll.steps), self._checkpoints.engine
            self._submitted_event_count += sum(step.events.record_count for step in steps if step.events)
            if len(self._pipeline) > 1:  # Features are most of a step's memory, so only two polls have them.
                executors[0].submit(wait, self._pipeline[-2][1])
            preprocessed = [executors[0].submit(engine.preprocess, step) for step in steps]
            learned = [
                executors[1].submit(lambda f: engine.learn(f.result()), future) for future in preprocessed
            ]
            self._pipeline.append((dataclasses.replace(poll, steps=()), learned))
        elif poll:
            self._drain()
            self._committer.add(poll, [self._process_step(step) for step in poll.steps])
            self._submitted_event_count = self._checkpoints.engine.event_count
        if len(self._pipeline) > self._pipeline_depth or (not poll and self._is_oldest_learned()):
            self._finish_oldest()

    def _is_oldest_learned(self) -> bool:
        return bool(self._pipeline) and all(future.done() for future in self._pipeline[0][1])

    def _get_poll_timeout(self) -> float:
        """Waiting for the oldest poll instead of for the source would keep the pipeline from filling."""
        if not self._pipeline:
            return POLL_TIMEOUT_SECONDS
        return 0 if self._is_oldest_learned() else _BUSY_POLL_TIMEOUT_SECONDS

    def _process_step(self, step: Step) -> Output:
        """Callers hold no reference to the engine, or a traceback would keep it alive during a reload."""
        return self._record_output(self._checkpoints.engine.process_step(step))

    def _finish_oldest(self) -> None:
        (poll, futures), engine = self._pipeline.popleft(), self._checkpoints.engine
        self._committer.add(
            poll, [self._record_output(engine.monitor(future.result())) for future in futures]
        )

    def _drain(self) -> None:
        while self._pipeline:
            self._finish_oldest()

    def _record_output(self, output: Output) -> Output:
        self._checkpoints.incident_sink.write(output.incidents)
        self._has_unsaved_steps = True
        return output

    def _save_snapshot(self) -> None:
        self._drain()
        if self._has_unsaved_steps or self._committer.is_snapshot_required():
            position = self._committer.flush()
            self._checkpoints.wait()
            oldest_position = self._checkpoints.get_oldest_position()
            self._checkpoints.save_snapshot(position)
            self._committer.prune(oldest_position)
            self._has_unsaved_steps = False
