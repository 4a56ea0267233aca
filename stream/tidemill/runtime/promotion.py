"""The promotion gate: whether a new snapshot replaces the one that is served.

A new snapshot has no later events of its own yet. So it is represented by the same model as it was frozen at
the start of each recent epoch, and that is compared with the served snapshot on the same labelled events,
which neither had learned.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.engine.recent import RecentEvents, compute_losses
from tidemill.errors import TidemillError
from tidemill.store.archive import Header
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.features.tables import take_rows
from tidemill_models.learners.frozen import EPOCH_ROWS
from tidemill_models.types import F64, Task

log = logging.getLogger(__name__)

_BLOCK_ROWS = 50
"""Losses are averaged in blocks, so that correlated neighbours do not understate the standard error."""
_MIN_BLOCKS, _MAX_ROWS = 5, 4000
_STANDARD_ERRORS, _MIN_RELATIVE_DIFFERENCE = 3.0, 0.01


class Comparison(NamedTuple):
    """Mean losses on the same `row_count` events."""

    candidate_loss: float
    served_loss: float
    standard_error: float
    row_count: int
    served_version: int

    @property
    def is_regression(self) -> bool:
        margin = max(_STANDARD_ERRORS * self.standard_error, _MIN_RELATIVE_DIFFERENCE * self.served_loss)
        return self.candidate_loss - self.served_loss > margin

    def describe(self) -> str:
        return (
            f"on {self.row_count:,} recent events its frozen loss is {self.candidate_loss:.4g}, and that of "
            f"version {self.served_version} is {self.served_loss:.4g}"
        )


@dataclasses.dataclass(frozen=True)
class PromotionGate:
    """Decides on one snapshot.

    Args:
        task: The model's task.
        recent_events: The latest labelled events, as one chunk for each shard.
        predict_tables: Returns the predictions of the snapshot with the given name for each table.
        max_unpromoted: `snapshots.max_held`.
    """

    task: Task
    recent_events: Sequence[RecentEvents]
    predict_tables: Callable[[str, Sequence[pa.RecordBatch]], list[F64]]
    max_unpromoted: int | None

    def decide(self, header: Header, earlier: Sequence[Header], *, is_rolled_back: bool) -> Header:
        """Return `header`, naming the served snapshot if it is held back. `earlier` is oldest first."""
        previous = earlier[-1] if earlier else None
        served = next((other for other in earlier if previous and other.name == previous.promoted), None)
        if previous is None or served is None:
            return header
        if is_rolled_back:
            reason, cause = None, "it was rolled back to"
        elif header.summary.get("changes") != served.summary.get("changes"):
            reason, cause = None, "its settings have changed"
        elif self.max_unpromoted is not None and previous.unpromoted_count >= self.max_unpromoted:
            reason, cause = None, f"snapshots.max_held is {self.max_unpromoted}"
        else:
            reason, cause = self._find_objection(header, served, earlier)
        if reason is None:
            message = f"Version {header.version} is promoted: {cause}."
            return _add_incident(header, "closed", message) if previous.hold_reason else header
        reason = (
            f"Version {header.version} is held back and version {served.version} stays promoted: {reason}."
        )
        log.warning("%s", reason)
        changes = {"promoted": served.name, "unpromoted_count": previous.unpromoted_count + 1}
        header = dataclasses.replace(header, **changes, hold_reason=reason)  # type: ignore[arg-type]
        return header if previous.hold_reason else _add_incident(header, "open", reason)

    def _find_objection(
        self, header: Header, served: Header, earlier: Sequence[Header]
    ) -> tuple[str | None, str]:
        """Return the reason to hold `header` back, or else None and the evidence for it."""
        run = header.summary.get("label_run")
        if run and (served.version or not run["has_fallback"]):
            return (
                f"it has learned {run['length']:,} consecutive labels of class {run['label']}, which the "
                "long-run rate cannot explain. Check the labels, and shuffle input that is sorted by label"
            ), ""
        # With frequent snapshots the served one has too few later events, so an earlier one stands in for it.
        promoted = [other for other in earlier if other.promoted == other.name and other.name < served.name]
        for reference in (served, *reversed(promoted)):
            is_comparable = reference.version and reference.summary.get("changes") == served.summary.get(
                "changes"
            )
            if is_comparable and (comparison := self._compare(reference)):
                return comparison.describe() if comparison.is_regression else None, comparison.describe()
        if earlier[-1].hold_reason and not earlier[-1].summary.get("label_run"):
            return "too few labelled events have arrived to compare it with that version", ""
        return None, "the run of one class has ended"

    def _compare(self, reference: Header) -> Comparison | None:
        chunks = [chunk for events in self.recent_events if (chunk := self._select_later(events, reference))]
        row_count = sum(len(chunk.labels) for chunk in chunks) // _BLOCK_ROWS * _BLOCK_ROWS
        if row_count < _MIN_BLOCKS * _BLOCK_ROWS:
            return None
        try:
            predictions = self.predict_tables(reference.name, [chunk.table for chunk in chunks])
        except TidemillError as error:
            log.warning("Cannot score version %d for the promotion gate: %s", reference.version, error)
            return None
        pairs = zip(chunks, predictions, strict=True)
        served = np.concatenate([compute_losses(self.task, chunk.labels, values) for chunk, values in pairs])
        weights = np.concatenate([chunk.weights for chunk in chunks])[-row_count:]
        candidate_blocks, served_blocks = (
            (losses[-row_count:] * weights / weights.mean()).reshape(-1, _BLOCK_ROWS).mean(axis=1)
            for losses in (np.concatenate([chunk.losses for chunk in chunks]), served)
        )
        standard_error = float(np.std(candidate_blocks - served_blocks, ddof=1)) / math.sqrt(
            len(served_blocks)
        )
        return Comparison(
            candidate_blocks.mean(), served_blocks.mean(), standard_error, row_count, reference.version
        )

    def _select_later(self, events: RecentEvents, reference: Header) -> RecentEvents | None:
        """Return the evaluated events whose epoch began after `reference` was taken."""
        later_mask = (events.label_rows >= reference.event_count) & ~np.isnan(events.labels)
        later = np.flatnonzero(later_mask)[EPOCH_ROWS:]
        indices = later[~np.isnan(events.losses[later]) & (events.weights[later] > 0)]
        indices = indices[-(_MAX_ROWS // len(self.recent_events) + 1) :]
        if not len(indices):
            return None
        return RecentEvents._make(
            [take_rows(events.table, indices), *(array[indices] for array in events[1:])]
        )


def _add_incident(header: Header, state: str, message: str) -> Header:
    incident: IncidentRecord = {
        "row": header.event_count,
        "state": state,
        "kind": "promotion",
        "feature": None,
        "features": [],
        "effect": None,
        "message": message,
    }
    return dataclasses.replace(header, incident=incident)
