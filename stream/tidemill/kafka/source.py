"""Steps from the input topics: new ones as records arrive, and journalled ones during recovery."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.commands import Command, ShedLoad
from tidemill.concurrency import Clock
from tidemill.errors import TidemillError
from tidemill.kafka.clients.protocol import Client, is_same_topic
from tidemill.kafka.decoder import MessageDecoder, set_column
from tidemill.kafka.journal import EVENTS, LABELS, Manifest, OffsetRange
from tidemill.kafka.messages import is_below
from tidemill.kafka.topic_reader import TopicBatch, TopicReader, WatermarkAligner
from tidemill.kafka.topics import Shard
from tidemill.positions import KafkaPosition
from tidemill.protocols import Poll, SourceProgress
from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration
from tidemill.steps import Batch, Step

log = logging.getLogger(__name__)

_METADATA_REFRESH_SECONDS = 1.0


class DataLossError(TidemillError):
    """Kafka no longer has input that the run needs."""


class KafkaCursor(NamedTuple):
    ranges: dict[str, OffsetRange]
    commands: Sequence[Command]
    has_backlog: bool


class FetchResult(NamedTuple):
    """The records of one step, by role, which are being decoded."""

    now: float
    ranges: dict[str, OffsetRange]
    batches: dict[str, Future[Iterable[Batch]]]
    lag: int
    has_backlog: bool
    """Whether the topics probably have another full step."""


class KafkaSource:
    """Reads the `shard`'s partitions from `position` on. It finishes after `idle_timeout_seconds`, if set.

    `has_pending_events` says whether label windows are open, which need steps even on an idle topic.
    """

    def __init__(
        self,
        client: Client,
        settings: Settings,
        position: KafkaPosition,
        shard: Shard,
        has_pending_events: Callable[[], bool],
        idle_timeout_seconds: float | None = None,
        clock: Clock = time,
    ) -> None:
        self._settings, self._clock, self._has_pending_events = settings, clock, has_pending_events
        self._idle_timeout_seconds = math.inf if idle_timeout_seconds is None else idle_timeout_seconds
        self._decoders = {
            role: MessageDecoder(settings, client.accessors, offsets.topic)
            for role, offsets in position.topics.items()
        }
        self._offsets, self._learned_offsets = position.topics, position.learned
        self._refreshed_at = self._fetched_at = self._active_at = clock.monotonic()
        self._stepped_at, self._progress = -math.inf, SourceProgress()
        self._has_gap, self._lost_count = False, 0
        self._prefetched: Future[FetchResult] | None = None
        self.is_idle = False
        # Only the label join depends on how partitions interleave.
        is_timed = LABELS in position.topics and settings.data.time
        with contextlib.ExitStack() as stack:
            self._readers = {}
            for role, offsets in position.topics.items():
                read_times = self._decoders[role].decode_times if is_timed else None
                reader = TopicReader(client, offsets, shard, settings.engine.batch_size, read_times)
                self._readers[role] = stack.enter_context(contextlib.closing(reader))
            if gaps := [gap for reader in self._readers.values() for gap in reader.gaps]:
                self._handle_gap("; ".join(gaps))
            self._aligner = WatermarkAligner(self._readers, settings) if LABELS in self._readers else None
            self._decode_executor = stack.enter_context(ThreadPoolExecutor(1, "tidemill-decode"))
            self._fetch_executor = ThreadPoolExecutor(1, "tidemill-read")
            stack.callback(self._fetch_executor.shutdown, cancel_futures=True)
            self.close = stack.pop_all().close

    def poll(self, timeout_seconds: float, commands: Sequence[Command]) -> Poll[KafkaCursor]:
        """Wait up to `kafka.commit_every`, not `timeout_seconds`. If nothing changed there are no steps."""
        fetched = self._prefetched.result() if self._prefetched else self._fetch()
        # Prefetching speeds up a backlog, but would only delay new events.
        self._prefetched = self._fetch_executor.submit(self._fetch) if fetched.has_backlog else None
        now, ranges = self._clock.monotonic(), fetched.ranges
        self.is_idle = all(item.drained and not item.record_count for item in ranges.values())
        if not self.is_idle:
            self._active_at = now
        is_finished = self.is_idle and now - self._active_at >= self._idle_timeout_seconds
        self._progress = SourceProgress(lag=fetched.lag, is_finished=is_finished)
        offsets = {role: item.next_offsets for role, item in ranges.items()}
        steps: Iterable[Step] = ()
        if offsets != self._offsets or commands or self._is_timer_due(now):
            self._offsets, self._stepped_at = offsets, now
            steps = self._iterate_steps(fetched, ranges, [*commands, ShedLoad()])
        return Poll(steps, KafkaCursor(ranges, commands, fetched.has_backlog), fetched.now)

    def get_progress(self) -> SourceProgress:
        return self._progress

    def replay_manifest(self, manifest: Manifest) -> Iterator[Step]:
        """Read the records of `manifest` again, and return its steps."""
        batches = {
            role: self._readers[role].replay_batch(item.next_offsets)
            for role, item in manifest.ranges.items()
        }
        for role, expected in manifest.ranges.items():
            actual, end = batches[role].offset_range, expected.next_offsets
            if (actual.record_count, actual.checksum) != (expected.record_count, expected.checksum):
                self._lost_count += max(expected.record_count - actual.record_count, 0)
                if not self._has_gap:
                    self._handle_gap(
                        f"the {expected.record_count} records of {end.topic} before offsets {end.offsets} "
                        f"were compacted or changed ({actual.record_count} are left)"
                    )
        return self._iterate_steps(self._decode(manifest.now, batches), manifest.ranges, manifest.commands)

    def finish_recovery(self, position: KafkaPosition) -> KafkaPosition:
        """Return the recovered `position`, advanced past any lost input and with that loss counted."""
        if self._has_gap:
            topics = {role: reader.offsets for role, reader in self._readers.items()}
            lost_count = self._lost_count
            for role, after in topics.items():
                before = (
                    position.topics[role].offsets if is_same_topic(position.topics[role].id, after.id) else {}
                )
                lost_count += sum(max(end - before.get(index, 0), 0) for index, end in after.offsets.items())
            changes = {"gap_count": position.gap_count + 1, "lost_count": position.lost_count + lost_count}
            if not is_same_topic(topics[EVENTS].id, position.topics[EVENTS].id):
                position = position.model_copy(update={"published": {}, "learned": {}})
            position = position.model_copy(update={"topics": topics, **changes})
        self._offsets, self._learned_offsets = position.topics, position.learned
        self._active_at = self._clock.monotonic()
        return position

    def _is_timer_due(self, now: float) -> bool:
        window = self._settings.labels.window
        is_due = window is not None and now - self._stepped_at >= min(parse_duration(window) / 20, 5.0)
        return is_due and self._has_pending_events()

    def _fetch(self) -> FetchResult:
        """Fetch the next records. One thread at a time may call this."""
        clock, now = self._clock, round(self._clock.time(), 3)
        if clock.monotonic() - self._refreshed_at >= _METADATA_REFRESH_SECONDS:
            for reader in self._readers.values():
                reader.refresh_metadata()
            self._refreshed_at = clock.monotonic()
        if self._aligner:
            return self._decode(now, self._aligner.consume_batches())
        # Events have been accumulating since the previous fetch.
        deadline = self._fetched_at + parse_duration(self._settings.kafka.commit_every)
        self._readers[EVENTS].fetch_messages(max(deadline - clock.monotonic(), 0.001))
        self._fetched_at = clock.monotonic()
        return self._decode(now, {EVENTS: self._readers[EVENTS].consume_batch()})

    def _decode(self, now: float, batches: Mapping[str, TopicBatch]) -> FetchResult:
        ranges, lag = {role: batch.offset_range for role, batch in batches.items()}, self._readers[EVENTS].lag
        futures = {
            role: self._decode_executor.submit(self._decoders[role].decode_batches, batch.messages)
            for role, batch in batches.items()
        }
        full_count = self._readers[EVENTS].max_batch_count
        has_backlog = max(lag, *(item.record_count for item in ranges.values())) >= full_count
        return FetchResult(now, ranges, futures, lag, has_backlog)

    def _iterate_steps(
        self, fetched: FetchResult, ranges: Mapping[str, OffsetRange], commands: Sequence[Command]
    ) -> Iterator[Step]:
        """Yield one step, or several if the records are too wide for one table."""
        labels = None
        for batch in fetched.batches[LABELS].result() if self._aligner else ():
            if labels:
                yield Step(labels=labels, now=fetched.now)
            labels = batch
        drained = [ranges[role].drained if role in ranges else True for role in (EVENTS, LABELS)]
        batches: Iterable[Batch | None] = fetched.batches[EVENTS].result() or [None]
        for events in batches:
            yield Step(events and self._drop_learned_labels(events), labels, commands, fetched.now, *drained)
            labels, commands = None, ()

    def _drop_learned_labels(self, batch: Batch) -> Batch:
        """After a take-over, some events need a prediction although the model has already learned them."""
        data = self._settings.data
        if not self._learned_offsets or not data.label:
            return batch
        mask = is_below(
            self._learned_offsets, batch.source_columns["partition"], batch.source_columns["offset"]
        )[batch.record_indices]
        if not mask.any():
            return batch
        labels = (
            ColumnSelector(data)
            .get_column(batch.table, data.label)
            .take(pa.array(np.arange(len(mask)), mask=mask))
        )
        return dataclasses.replace(batch, table=set_column(batch.table, data.label, labels))

    def _handle_gap(self, description: str) -> None:
        if self._settings.kafka.on_gap != "skip":
            raise DataLossError(
                f"Kafka no longer has input that this run needs: {description}. "
                "To continue without it and count the loss, add --set kafka.on_gap=skip."
            )
        log.warning("Skipping a gap: %s.", description)
        self._has_gap = True
