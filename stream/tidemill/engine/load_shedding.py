"""Row limits for slow challengers on a live source, measured by the clock or read from the journal."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidemill.commands import Command, ShedLoad, Skip
from tidemill.concurrency import Clock, TokenBucket

_BURST_SECONDS = 0.25
_SLICE_SECONDS = 0.02
_FIRST_SLICE_ROWS, _MAX_SLICE_ROWS = 8, 256


class SheddingOptions(NamedTuple):
    clock: Clock = time
    initial_seconds: float = 2.0
    """A challenger's budget at start-up, when libraries load and kernels compile."""


class TimeBudget(TokenBucket):
    """Seconds of processing, gained as a `fraction` of the elapsed time."""

    def __init__(self, fraction: float, options: SheddingOptions) -> None:
        super().__init__(fraction, _BURST_SECONDS, tokens=options.initial_seconds, clock=options.clock)
        self._slice_rows = _FIRST_SLICE_ROWS

    def iterate_slices(self, row_count: int, count_ready_rows: Callable[[int], int]) -> Iterator[slice]:
        """Yield short slices of `row_count` rows, charging the time between yields, within the budget."""
        start = 0
        while self.tokens > 0 and (size := count_ready_rows(min(self._slice_rows, row_count - start))):
            started_at = self._clock.monotonic()
            yield slice(start, start + size)
            elapsed_seconds, start = self._clock.monotonic() - started_at, start + size
            self.tokens -= elapsed_seconds
            self._slice_rows = min(
                int(size * _SLICE_SECONDS / max(elapsed_seconds, 1e-9)) + 1, _MAX_SLICE_ROWS
            )


class LoadShedder:
    """Applies `ShedLoad` and `Skip` to the challengers in `time_fractions`.

    Either command covers its own step, and the steps with events that follow it until the next one.
    """

    def __init__(self, time_fractions: Mapping[str, float], options: SheddingOptions) -> None:
        self._budgets = {name: TimeBudget(fraction, options) for name, fraction in time_fractions.items()}
        self._row_limits: dict[str, int] | None = {}
        """The rows left under a `Skip`, or None under a `ShedLoad`."""
        self._exhausted_names: set[str] = set()
        self._is_step_covered = False
        self.processed_row_counts: dict[str, int] = {}
        """Under a `ShedLoad`, the rows that each challenger has processed in this step."""

    def begin_step(self, commands: Sequence[Command], *, has_events: bool) -> None:
        command = next((command for command in commands if isinstance(command, ShedLoad | Skip)), None)
        if isinstance(command, Skip):
            self._row_limits = dict(command.row_limits)
        elif command:
            self._row_limits, self._exhausted_names = None, set()
            for budget in self._budgets.values():
                budget.refill()
        self._is_step_covered = command is not None or has_events
        self.processed_row_counts = dict.fromkeys(self._budgets if self._row_limits is None else (), 0)

    def iterate_slices(
        self, name: str, count_ready_rows: Callable[[int], int], row_count: int
    ) -> Iterator[slice]:
        """Yield the slices of a step's `row_count` rows that the challenger `name` processes."""
        limits, counts = self._row_limits, self.processed_row_counts
        if not self._is_step_covered or (limits is not None and name not in limits):
            yield slice(0, row_count)
        elif limits is not None:
            size = min(limits[name], row_count)
            limits[name] -= size
            yield slice(0, size)
        elif name not in self._exhausted_names:
            for rows in self._budgets[name].iterate_slices(row_count, count_ready_rows):
                counts[name] = rows.stop  # Before processing, so that recovery reaches a row that fails.
                yield rows
            if counts[name] < row_count:
                self._exhausted_names.add(name)
