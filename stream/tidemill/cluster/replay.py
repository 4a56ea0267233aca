"""`replay --workers`: synchronous rounds of reading, each followed by a merge.

Rounds are delimited by input position, never by the clock, so they are repeatable. To recover, every shard
returns to the last checkpoint and repeats the later rounds. A checkpoint has three stages:

1. Each shard makes its state and its output durable, in its own directory.
2. The output moves into the run directory.
3. The merged snapshot, which names the shards' snapshots, is published. That commits the first two.
"""

import itertools
import logging
import re
import threading
import time
from collections.abc import Iterator, Sequence

import orjson

from tidemill.cluster.actors import ActorPool, connect_to_ray
from tidemill.cluster.aggregation import MergedEngine, validate_mergeable
from tidemill.cluster.coordinator import Coordinator, Round, ShardReport, ShardSpec
from tidemill.cluster.replay_worker import REJECTED_FILE, STAGING_DIRECTORY, ReplayWorker
from tidemill.cluster.splits import SplitEnumerator, resolve_input_paths
from tidemill.concurrency import handle_stop_signals
from tidemill.positions import ShardedReplayPosition
from tidemill.protocols import Observer, SourceProgress, Summary
from tidemill.runtime import validation
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.sinks.files import JsonLinesSink
from tidemill_models.drift.incidents import IncidentDeduplicator
from tidemill_models.types import State

log = logging.getLogger(__name__)

_PART_NAME = re.compile(r"part-(\d+)-.*\.parquet")
_COPY_BYTES = 1 << 22
_NOTIFY_INTERVAL_SECONDS = 2.0


def replay_on_ray(
    request: RunRequest, paths: Sequence[str], observers: Sequence[Observer], worker_count: int
) -> Summary:
    """Replay `paths` with `worker_count` actors, and return the merged summary."""
    paths = resolve_input_paths(paths)
    validate_mergeable(request.settings)
    with CheckpointManager(request, MergedEngine) as checkpoints:
        with checkpoints.discard_on_startup_failure():
            validate_mergeable(checkpoints.settings)
            validation.validate_labels(
                checkpoints.settings, remedy="replay without --workers, and with --labels"
            )
            stop = threading.Event()
            coordinator = ReplayCoordinator(checkpoints, observers, stop, paths, worker_count)
            # Ray installs its own signal handlers when it starts.
            with connect_to_ray(checkpoints.settings, worker_count), handle_stop_signals(stop):
                is_finished = coordinator.run()
        summary = checkpoints.get_summary(checkpoints.position)
        return validation.validate_replay_result(summary, is_finished=is_finished)


class ReplayCoordinator(Coordinator):
    """Divides `paths` among `worker_count` shards, which wait for each merge."""

    def __init__(
        self,
        checkpoints: CheckpointManager[MergedEngine],
        observers: Sequence[Observer],
        stop: threading.Event,
        paths: Sequence[str],
        worker_count: int,
    ) -> None:
        super().__init__(checkpoints, observers, stop)
        self._paths, self._worker_count, self._merge_seconds = paths, worker_count, 0.0
        self._load_position()

    def run(self) -> bool:
        """Return whether the input ended."""
        checkpoints = self._checkpoints
        if checkpoints.engine.event_count:
            log.info(
                "Resuming %s after %s events.", checkpoints.directory, f"{checkpoints.engine.event_count:,}"
            )
        if not self._splits.is_done or checkpoints.list_commands():
            started_at = time.monotonic()
            self._run_shards(ReplayWorker, self._worker_count)
            percentage = 100 * self._merge_seconds / (time.monotonic() - started_at)
            log.info("Merging took %.2f s, %.1f%% of the time.", self._merge_seconds, percentage)
        if self._splits.is_done:
            validation.require_events(checkpoints.engine.event_count)
        self._notify_observers(self._get_progress()._replace(is_finished=self._splits.is_done), is_final=True)
        return self._splits.is_done

    def _load_position(self) -> None:
        checkpoints, directory = self._checkpoints, self._checkpoints.directory
        saved = validation.require_position(checkpoints, ShardedReplayPosition) or ShardedReplayPosition()
        self._splits, self._deduplicator = (
            SplitEnumerator(self._paths, checkpoints.settings, saved.inputs),
            IncidentDeduplicator(saved.incidents),
        )
        self._loaded_position, self._generation = saved, saved.generation
        self._checkpoint_count, self._merge_count = saved.checkpoint_count, saved.merge_count
        self._rejected_sink = JsonLinesSink(directory, REJECTED_FILE, saved.rejected_bytes)
        directory.create_directory("predictions")
        for name in directory.list_names("predictions"):
            if (match := _PART_NAME.fullmatch(name)) and int(match[1]) >= saved.checkpoint_count:
                directory.remove(f"predictions/{name}")

    def _recover(self, pool: ActorPool, lost_index: int) -> int:
        for index in pool.indices:
            pool.replace_actor(index)
        self._checkpoints.reload()
        self._load_position()
        return self._checkpoints.saved_event_count

    def _iterate_rounds(self, pool: ActorPool) -> Iterator[Round]:
        self._start_shards(pool)
        is_last = False
        while not is_last:
            self._round_first_row = self._checkpoints.engine.event_count
            reports = self._read_round(pool)
            self._merge_started_at = time.monotonic() - max(report.delta_seconds for report in reports)
            is_last = self._splits.is_done or self._stop.is_set()
            yield Round(reports, self._checkpoints.list_commands(), is_last)

    def _start_shards(self, pool: ActorPool) -> None:
        """Resume the shards from their own snapshots, or else start a generation from the merged one."""
        self._shards = self._list_shards(self._generation, self._worker_count)
        if len(snapshots := self._loaded_position.snapshots) == self._worker_count:
            if all(pool.call_all("resume_shard", per_actor=list(zip(self._shards, snapshots, strict=True)))):
                return
            log.warning("A worker's snapshot is missing or corrupt, so all start from the merged one.")
        self._generation += 1
        self._deduplicator.clear_shard_ids()
        self._shards = self._list_shards(self._generation, self._worker_count)
        pool.call_all("start_shard", self._checkpoints.store.list_names()[-1], per_actor=self._shards)

    def _read_round(self, pool: ActorPool) -> list[ShardReport]:
        reports, base_count = dict[int, ShardReport](), self._splits.get_progress()[0]
        pool.call_all("begin_round", per_actor=self._splits.assign_round(self._worker_count))
        calls = {index: pool.call_actor(index, "advance_round") for index in pool.indices}
        notified_at = time.monotonic()
        while calls:
            for index, report in pool.wait_for_any(calls, _NOTIFY_INTERVAL_SECONDS):
                reports[index] = report
                del calls[index]
                if report.delta is None:
                    calls[index] = pool.call_actor(index, "advance_round")
            is_due = time.monotonic() - notified_at >= _NOTIFY_INTERVAL_SECONDS
            if calls and len(reports) == self._worker_count and is_due:
                self._aggregate(reports[index] for index in pool.indices)
                round_count = sum(report.record_count for report in reports.values())
                self._notify_observers(self._get_progress(base_count + round_count))
                notified_at = time.monotonic()
        return [reports[index] for index in pool.indices]

    def _commit_round(self, pool: ActorPool, merged_round: Round, update: State) -> None:
        checkpoints = self._checkpoints
        pool.call_all("apply_update", update)
        self._merge_seconds += time.monotonic() - self._merge_started_at
        self._merge_count += 1
        counts = (report.record_count for report in merged_round.reports)
        first_rows = list(itertools.accumulate(counts, initial=self._round_first_row))
        by_shard = enumerate(pool.call_all("write_round", per_actor=first_rows))
        incidents = ((index, incident) for index, records in by_shard for incident in records)
        checkpoints.incident_sink.write(self._deduplicator.deduplicate(incidents, self._merge_count))
        self._notify_observers(self._get_progress())
        if self._splits.is_done:
            checkpoints.engine.preprocessor.validate_input()
        if merged_round.is_last or checkpoints.is_snapshot_due(time.time()):
            self._save_checkpoint(pool)

    def _save_checkpoint(self, pool: ActorPool) -> None:
        checkpoints = self._checkpoints
        snapshots, statistics = zip(*pool.call_all("save_checkpoint"), strict=True)
        checkpoints.wait()
        checkpoints.engine.aggregate_statistics(statistics)
        for shard in self._shards:
            self._collect_output(shard)
        self._checkpoint_count += 1
        position = ShardedReplayPosition(
            inputs=self._splits.get_state(),
            generation=self._generation,
            snapshots=list(snapshots),
            checkpoint_count=self._checkpoint_count,
            incidents=self._deduplicator.get_state(),
            rejected_bytes=self._rejected_sink.commit(),
            merge_count=self._merge_count,
        )
        checkpoints.save_snapshot(position)
        if self._checkpoint_count == self._loaded_position.checkpoint_count + 1:
            checkpoints.wait()
            self._remove_generations(keep=self._generation)

    def _collect_output(self, shard: ShardSpec) -> None:
        for index, name in enumerate(shard.directory.list_names(STAGING_DIRECTORY)):
            target = f"predictions/part-{self._checkpoint_count:06d}-{shard.index:04d}-{index:03d}.parquet"
            self._checkpoints.directory.move(f"{shard.relative_path}/{STAGING_DIRECTORY}/{name}", target)
        with shard.directory.open(REJECTED_FILE) as file:
            while lines := file.readlines(_COPY_BYTES):
                self._rejected_sink.write([orjson.loads(line) for line in lines])

    def _get_progress(self, estimated_event_count: float | None = None) -> SourceProgress:
        assigned_count, total_count = self._splits.get_progress()
        event_count = assigned_count if estimated_event_count is None else estimated_event_count
        return SourceProgress(min(event_count / max(total_count, 1), 1.0))
