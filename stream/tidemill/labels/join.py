"""Buffers each event until its window closes, and then releases it with its label."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict, cast

import numpy as np
import pyarrow as pa

from tidemill.errors import UsageError
from tidemill.labels import matching
from tidemill.labels.buckets import DelayBucket
from tidemill.labels.deduplication import WarmStartDeduplicator
from tidemill.labels.matching import JOIN_OUTCOMES, LabelCounts, Matcher, OutcomeCounts, ReleasedEvents
from tidemill.labels.pending import JoinedEvents, PendingEvents
from tidemill.labels.table import hash_ids
from tidemill.labels.time_jumps import TimeJumpFilter
from tidemill.labels.windows import ExpiredWindows, OutageDetector, Ticks
from tidemill.schema.watermark import (
    LONG_JUMP_CONFIRMATION_COUNT,
    Watermark,
    WatermarkSeries,
    get_min_tolerance,
)
from tidemill.settings.base import parse_duration
from tidemill.settings.learning import LabelSettings
from tidemill.steps import SKIP, Examples, Step
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.types import F64, I64, Bools, State

log = logging.getLogger(__name__)

_OUTAGE_MESSAGES = {
    "open": "Events flow but labels have stopped. Windows are held open, and scoring goes on.",
    "closed": "Labels flow again.",
}
_MISMATCH_MESSAGES = {
    "open": "Labels flow but match no event, so events are scored and not learned. "
    "Check that both have the same ids and clock, and that labels.window is long enough.",
    "closed": "Labels match events again.",
}


class JoinListener(Protocol):
    """Receives the records that a join accepts."""

    def add_labels(self, ids: pa.Array, times: F64, values: F64) -> None: ...

    def prepare_events(self, events: Examples, watermarks: F64, repeated_mask: Bools) -> Examples:
        """Return `events` as they are to be scored and buffered, given the watermark after each."""


class JoinResult(NamedTuple):
    new_events: Examples | None
    released: JoinedEvents | None
    """The events whose windows closed."""
    early: Sequence[JoinedEvents | None] = ()
    """For each delay bucket, the events that reached its end."""


class JoinReport(OutcomeCounts, LabelCounts):
    """The `labels` section of the summary. It does not depend on batch sizes or restarts."""

    pending: int
    labels_read: int
    labels_repeated: int
    outages: int
    outage: bool
    holding: bool


class JoinUsage(TypedDict):
    """Current resource usage, which varies with batch sizes and snapshots."""

    spilled_bytes: int
    labels_held: int


@dataclasses.dataclass
class _Progress:
    """Stored under `_PROGRESS_KEYS`, in field order."""

    outcome_counts: list[int] = dataclasses.field(default_factory=lambda: [0] * len(JOIN_OUTCOMES))
    labels_read: int = 0
    labels_repeated: int = 0
    min_label_time: float | None = None  # the parent run read the earlier labels
    outages: int = 0
    is_mismatched: bool = False
    next_row: int = 0
    started_at: float | None = None  # this and the next are wall-clock times, None in a replay
    last_event_at: float | None = None


_PROGRESS_KEYS = ["verdicts", "labels_read", "labels_repeated", "labels_from", "outages", "unmatching"]
_PROGRESS_KEYS += ["next_row", "started", "last_event"]


class LabelJoin:
    """Releases every event at its time plus the window, whatever its label, which keeps the model calibrated.

    While the labels are read ahead of the events, the result depends only on the records of the two streams:
    not on batch sizes, interleaving or restarts.
    """

    def __init__(
        self,
        settings: LabelSettings,
        run_directory: Path | None,
        default_label: float,
        bucket_edges: Sequence[float] = (),
        listener: JoinListener | None = None,
    ) -> None:
        if settings.window is None:
            raise UsageError("Late labels require labels.window, such as --set labels.window=1h.")
        self._window = window = parse_duration(settings.window)
        self._default_label = np.nan if default_label == SKIP else default_label
        self._pending, self._listener = PendingEvents(settings, run_directory), listener
        self._buckets = [
            DelayBucket(settings, run_directory, number, edge, default_label)
            for number, edge in enumerate(bucket_edges, 1)
        ]
        self._queues = [self._pending, *(bucket.pending for bucket in self._buckets)]
        self._matcher = Matcher(settings, window, run_directory)
        self._detector = OutageDetector(window, settings.max_labels, is_enabled=settings.outage == "hold")
        self._deduplicator = WarmStartDeduplicator(window)  # owns the event watermark
        self._label_watermark, self._progress = Watermark(window), _Progress()
        self._jump_filter = TimeJumpFilter(window)
        self._incidents: list[IncidentRecord] = []
        self._components_by_state_key: dict[str, Any] = {
            "matcher": self._matcher,
            "feed": self._detector,
            "overlap": self._deduplicator,
        }

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def process_step(self, events: Examples | None, labels: Examples | None, step: Step) -> JoinResult:
        """Add a step's `events` and `labels`, and release those that are due. `events.labels` is ignored."""
        progress = self._progress
        if progress.started_at is None:
            progress.started_at = progress.last_event_at = step.now
        if labels is not None and len(labels.rows):
            self._add_labels(labels, step)
        if events is not None and len(events.rows):
            events, ticks, expired = self._add_events(events, step)
        elif step.now is not None:
            times = np.array([self._deduplicator.watermark.current_time])
            ticks = Ticks(times, np.array([progress.next_row]), np.zeros(1, np.bool_))
            idle_ticks = ticks._replace(times=times + self._get_idle_seconds(step))
            read_until = self._get_read_until(step, times[0], 0)
            watermarks = self._compute_close_watermarks(idle_ticks, step, read_until)
            expired = [queue.timers.pop_expired(watermarks, 0) for queue in self._queues]
        else:
            return JoinResult(None, None)
        self._detector.prune_processed_times(self._deduplicator.watermark.get_open_bounds()[0])
        early = [
            bucket.release_events(due, ticks, self._matcher, self._detector.gaps)
            if len(due.tick_indices)
            else None
            for bucket, due in zip(self._buckets, expired[1:], strict=True)
        ]
        released = self._release_events(expired[0], ticks) if len(expired[0].tick_indices) else None
        return JoinResult(events, released, early)

    def drain_incidents(self) -> list[IncidentRecord]:
        """Return the incident records since the last call, in row order."""
        incidents, self._incidents = self._incidents, []
        return sorted(incidents, key=lambda incident: incident["row"])

    def get_report(self) -> JoinReport:
        progress = self._progress
        return {
            "pending": self.pending_count,
            **cast(OutcomeCounts, dict(zip(JOIN_OUTCOMES, progress.outcome_counts, strict=True))),
            "labels_read": progress.labels_read,
            **self._matcher.get_counts(),
            "labels_repeated": progress.labels_repeated,
            "outages": progress.outages,
            "outage": self._detector.is_outage or progress.is_mismatched,
            "holding": self._detector.is_holding,
        }

    def get_usage(self) -> JoinUsage:
        spilled_bytes = sum(queue.spilled_bytes for queue in self._queues)
        return {"spilled_bytes": spilled_bytes, "labels_held": len(self._matcher.table)}

    def get_state(self) -> State:
        return {key: component.get_state() for key, component in self._components_by_state_key.items()} | {
            **self._pending.get_state(),
            "buckets": [bucket.get_state() for bucket in self._buckets],
            "label_clock": self._label_watermark.get_state(),
            "jump_filter": self._jump_filter.get_state(),
            "progress": dict(zip(_PROGRESS_KEYS, dataclasses.astuple(self._progress), strict=True)),
        }

    def set_state(self, state: State) -> None:
        for key, component in self._components_by_state_key.items():
            component.set_state(state[key])
        self._pending.set_state(state)
        for index, bucket in enumerate(self._buckets):
            bucket.set_state(state["buckets"][index])
        self._label_watermark = Watermark(self._window, state["label_clock"])
        self._jump_filter = TimeJumpFilter(self._window, state.get("jump_filter"))
        self._progress = _Progress(*(state["progress"][key] for key in _PROGRESS_KEYS))

    def warm_start(self, state: State) -> None:
        """Inherit the pending events of a parent run's `state`. Its records are not learned again."""
        self.set_state(state)
        self._matcher.reset_counts()
        self._detector.reset_incidents()
        self._deduplicator.warm_start(state["overlap"])
        last_label_time = self._detector.last_label_time
        self._progress = _Progress(min_label_time=last_label_time if last_label_time > -np.inf else None)
        self._label_watermark = Watermark(self._window)

    @property
    def _max_watermark(self) -> float:
        return max(self._deduplicator.watermark.max_time, self._label_watermark.max_time)

    def _add_labels(self, labels: Examples, step: Step) -> None:
        (ids, times), values = _get_ids_and_times(labels, step), labels.labels
        self._label_watermark.advance(times)
        self._progress.labels_read += len(times)
        if self._progress.min_label_time is not None:
            is_new = times >= self._progress.min_label_time
            self._progress.labels_repeated += int(np.count_nonzero(~is_new))
            ids, times, values = ids.filter(is_new), times[is_new], values[is_new]
        watermark = max(self._deduplicator.watermark.current_time, self._label_watermark.current_time)
        self._matcher.add_labels(ids, times, values, watermark)
        self._detector.add_label_times(times)
        if self._listener:
            self._listener.add_labels(ids, times, values)

    def _add_events(self, events: Examples, step: Step) -> tuple[Examples, Ticks, list[ExpiredWindows]]:
        """Buffer `events`. Return them as prepared, their ticks, and each queue's expired timers."""
        previous = self._deduplicator.watermark.current_time
        ids, times = _get_ids_and_times(events, step)
        repeated_mask, (watermarks, tolerances) = self._deduplicator.add_events(ids, times)
        self._progress.next_row, self._progress.last_event_at = int(events.rows[-1]) + 1, step.now
        ticks, chunks = Ticks(watermarks, np.array(events.rows), ~repeated_mask), []
        filtered = np.empty(len(times))
        rewind_indices = np.flatnonzero(watermarks[1:] < watermarks[:-1]) + 1
        for start, end in itertools.pairwise([0, *rewind_indices.tolist(), len(times)]):
            if watermarks[start] < previous:
                self._rewind(previous, watermarks[start], tolerances[start], ticks.rows[start])
            chunk = slice(start, end)
            for queue in self._queues:
                queue.timers.open_windows(times[chunk], WatermarkSeries(watermarks[chunk], tolerances[chunk]))
            read_until = self._get_read_until(step, watermarks[end - 1], len(times) - start)
            label_times = self._detector.get_queued_times()
            filtered[chunk] = self._jump_filter.filter_watermarks(previous, watermarks[chunk], label_times)
            is_event = ticks.is_event[chunk] & (filtered[chunk] == watermarks[chunk])
            limits = self._compute_close_watermarks(
                Ticks(filtered[chunk], ticks.rows[chunk], is_event), step, read_until
            )
            expired = [queue.timers.pop_expired(limits, end - start) for queue in self._queues]
            chunks.append([due._replace(tick_indices=due.tick_indices + start) for due in expired])
            previous = watermarks[end - 1]
        if self._listener:
            events = self._listener.prepare_events(events, filtered, repeated_mask)
        for queue in self._queues:
            queue.push(dataclasses.replace(events, times=times), repeated_mask)
        by_queue = (zip(*parts, strict=True) for parts in zip(*chunks, strict=True))
        return events, ticks, [ExpiredWindows(*map(np.concatenate, fields)) for fields in by_queue]

    def _rewind(self, previous: float, watermark: float, tolerance: float, row: int) -> None:
        for queue in self._queues:
            queue.timers.rewind(watermark, tolerance)
        self._detector.rewind(watermark)
        message = "At event %s: Recent events were %s s ahead of the stream's time, and are not learned."
        log.warning(message, f"{row:,}", f"{previous - watermark:,.0f}")

    def _get_read_until(self, step: Step, watermark: float, record_age: int) -> float:
        """Return the time up to which the labels are complete, for ticks `record_age` events ago or later."""
        # Unread labels may have the same time as the last label read.
        label_time = math.nextafter(self._label_watermark.current_time, -np.inf)
        record_count = LONG_JUMP_CONFIRMATION_COUNT + record_age
        if step.now is not None and self._deduplicator.watermark.has_jumped_within(record_count):
            # If the jump is false, a drained topic has yet to receive the labels of the skipped range.
            if watermark > step.now + get_min_tolerance(self._window):
                return min(label_time, step.now)
            if watermark < step.now - self._window:
                return label_time
        return np.inf if step.labels_drained else label_time

    def _compute_close_watermarks(self, ticks: Ticks, step: Step, read_until: float) -> F64:
        """Return the event time up to which windows may close at each tick."""
        detector, progress, was_outage = self._detector, self._progress, self._detector.is_outage
        watermarks, outage_mask = detector.advance(ticks, read_until)
        self._record_incidents(_OUTAGE_MESSAGES, was_outage, outage_mask, ticks.rows)
        if step.labels_drained and not detector.is_holding and self._get_idle_seconds(step) >= self._window:
            watermarks[:] = np.inf  # every event has waited a full window of wall-clock time
        elif not progress.labels_read and _get_seconds_since(progress.started_at, step) < self._window:
            watermarks[:] = -np.inf  # an empty label topic may be about to receive its backlog
        return watermarks

    def _release_events(self, expired: ExpiredWindows, ticks: Ticks) -> JoinedEvents:
        (joined, outcomes), progress = self._pending.pop(expired), self._progress
        examples, observed_mask, release_rows = (
            joined.examples,
            joined.observed_mask,
            ticks.rows[expired.tick_indices],
        )
        assert examples.ids is not None and examples.times is not None
        keys, watermarks, labels = hash_ids(examples.ids), ticks.times[expired.tick_indices], examples.labels
        events = ReleasedEvents(
            keys, examples.times, release_rows, watermarks, outcomes, labels, observed_mask, joined.early_mask
        )
        self._matcher.match_events(events, self._detector)
        # Only a match or an `UNMATCHED` outcome changes the mismatch state.
        if len(indices := np.flatnonzero(observed_mask | (outcomes == matching.UNMATCHED))):
            mismatch_mask = ~observed_mask[indices]
            self._record_incidents(
                _MISMATCH_MESSAGES, progress.is_mismatched, mismatch_mask, release_rows[indices]
            )
            progress.is_mismatched = bool(mismatch_mask[-1])
        self._matcher.expire_labels(self._max_watermark)
        defaults = np.where(outcomes == matching.DEFAULTED, self._default_label, np.nan)
        labels[:] = np.where(outcomes == matching.OBSERVED, labels, defaults)
        outcome_counts = np.bincount(outcomes, minlength=len(JOIN_OUTCOMES)) + progress.outcome_counts
        progress.outcome_counts = outcome_counts.tolist()
        return joined

    def _record_incidents(
        self, messages: dict[str, str], was_open: bool, open_mask: Bools, rows: I64
    ) -> None:
        """Open or close an incident at each of `rows` where `open_mask` changes."""
        for index in np.flatnonzero(np.diff(open_mask, prepend=was_open)).tolist():
            is_open, row = bool(open_mask[index]), int(rows[index])
            state = "open" if is_open else "closed"
            message = messages[state]
            incident = IncidentRecord(
                row=row, state=state, kind="labels", feature=None, features=[], effect=None, message=message
            )
            self._incidents.append(incident)
            self._progress.outages += is_open
            log.log(logging.WARNING if is_open else logging.INFO, "At event %s: %s", f"{row:,}", message)

    def _get_idle_seconds(self, step: Step) -> float:
        """Return the wall-clock time since the last event. Event time advances by it until the next event."""
        is_idle = step.now is not None and step.events_drained
        return _get_seconds_since(self._progress.last_event_at, step) if is_idle else 0.0


def _get_seconds_since(wall_time: float | None, step: Step) -> float:
    """Return infinity in a replay, which never waits."""
    return np.inf if wall_time is None or step.now is None else max(0.0, step.now - wall_time)


def _get_ids_and_times(examples: Examples, step: Step) -> tuple[pa.Array, F64]:
    if examples.ids is None or (examples.times is None and step.now is None):
        raise UsageError("Late labels require each record's id and time. Set data.id and data.time.")
    return examples.ids, np.full(len(examples.rows), step.now) if examples.times is None else examples.times
