"""Interleaves a replay's events and labels, so that each label is read before its window can close."""

from collections.abc import Iterator, Sequence

import numpy as np

from tidemill.errors import TidemillError, UsageError, suggest_name
from tidemill.schema.columns import ColumnSelector
from tidemill.schema.watermark import CONFIRMATION_COUNT, Watermark
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration
from tidemill.settings.learning import EngineSettings
from tidemill.sources.files import FileSource
from tidemill.sources.listing import list_files
from tidemill.sources.position import FileSourcePosition
from tidemill.sources.stream import is_pipe
from tidemill.steps import Batch, Step
from tidemill_models.features.tables import get_column_key
from tidemill_models.types import F64, State

MAX_LOOKAHEAD_LABELS = 1_000_000
"""How far to read ahead for an out-of-order label, and after the last event."""


class AlignedFileSource:
    """Yields steps of labels or of events, each with its resume position. Labels may be in any order."""

    def __init__(
        self, events: Sequence[str], labels: Sequence[str], settings: Settings, position: State | None = None
    ) -> None:
        if settings.data.id is None or settings.data.time is None:
            raise UsageError(
                "--labels needs the columns that join a label to its event, such as "
                "--set data.id=id --set data.time=time."
            )
        if any(map(is_pipe, list_files(labels))):
            raise UsageError("--labels is read twice, so it cannot be a pipe. Save the labels to a file.")
        self._position = position or {"events": None, "labels": None, "clock": None}
        self._events = FileSource(events, settings, self._position["events"])
        self._labels = FileSource(labels, settings, self._position["labels"])
        self._index = LabelTimeIndex(labels, settings, self._position["labels"])
        self._columns = ColumnSelector(settings.data)
        self._window_seconds = parse_duration(str(settings.labels.window))
        self._label_count = 0
        self.get_fraction = self._events.get_fraction

    def __iter__(self) -> Iterator[tuple[Step, State]]:
        watermark, labels = Watermark(self._window_seconds, self._position["clock"]), iter(self._labels)
        for batch, position in self._events:
            times = _read_valid_times(batch, self._columns)
            now = watermark.advance(times).times.max(initial=-np.inf)  # It may rewind within the batch.
            now = times.min() if now == -np.inf and len(times) else now
            yield from self._read_labels(labels, self._index.count_required(now + self._window_seconds))
            self._position = self._position | {"events": position, "clock": watermark.get_state()}
            # Every label that these events can match has been read.
            yield Step(events=batch, labels_drained=True), self._position
        yield from self._read_labels(labels, self._label_count + self._index.lookahead_count)

    def _read_labels(
        self, labels: Iterator[tuple[Batch, FileSourcePosition]], target_count: int
    ) -> Iterator[tuple[Step, State]]:
        while self._label_count < target_count and (item := next(labels, None)):
            batch, position = item
            self._label_count += batch.record_count
            self._position = self._position | {"labels": position}
            yield Step(labels=batch), self._position


class LabelTimeIndex:
    """The earliest times in each batch of labels after `position`, from a first pass over `paths`."""

    def __init__(self, paths: Sequence[str], settings: Settings, position: FileSourcePosition | None) -> None:
        self.lookahead_count = min(MAX_LOOKAHEAD_LABELS, settings.labels.max_labels // 4)
        counts, quantiles, names = [0], [], set[str]()
        # The default batch size, so that the index does not depend on `engine.batch_size`.
        for batch, _ in FileSource(paths, settings.model_copy(update={"engine": EngineSettings()}), position):
            times = np.sort(_read_valid_times(batch, ColumnSelector(settings.data)))
            times = times if len(times) else np.array([np.inf])
            counts.append(batch.record_count)
            quantiles.append(
                (times[0], times[min(CONFIRMATION_COUNT, len(times)) - 1], times[len(times) // 2])
            )
            names.update(batch.table.schema.names)
        for required in map(str, (settings.data.id, settings.data.time)):
            if names and position is None and get_column_key(required) not in map(get_column_key, names):
                raise UsageError(
                    f"The labels have no column {required!r}. They need the id and the time under the same "
                    f"names as in the events.{suggest_name(required, names)}"
                )
        minima, trimmed_minima, medians = np.reshape(quantiles, (-1, 3)).T
        self._ends = np.cumsum(counts)
        # The earliest time from each batch on: of all labels, and ignoring a few outliers.
        self._suffix_minima = [np.minimum.accumulate(times[::-1])[::-1] for times in (minima, trimmed_minima)]
        buffered_counts = self._ends[np.searchsorted(self._suffix_minima[1], medians)] - self._ends[1:]
        if np.max(buffered_counts, where=np.isfinite(medians), initial=0) > settings.labels.max_labels // 2:
            raise TidemillError(
                "The labels are so far out of time order that too many would have to be buffered at once. "
                f"Sort them by {settings.data.time!r}, or raise labels.max_labels."
            )

    def count_required(self, time: float) -> int:
        """Return how many records to read in order to have the labels up to `time`, in epoch seconds."""
        strict, trimmed = (self._ends[np.searchsorted(times, time, "right")] for times in self._suffix_minima)
        return int(min(strict, trimmed + self.lookahead_count))


def _read_valid_times(batch: Batch, columns: ColumnSelector) -> F64:
    """The engine rejects the records whose time cannot be parsed."""
    times = columns.get_times(batch.table)
    return np.compress(np.isfinite(times), times)
