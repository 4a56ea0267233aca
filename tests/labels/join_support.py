"""Synthetic streams, and a driver that runs the label join without an engine."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.labels.join import LabelJoin
from tidemill.settings.learning import LabelSettings
from tidemill.steps import Examples, Step

DATA = Path(__file__).parents[2] / "replay_data"
START = 1.7e9


class Records(NamedTuple):
    ids: np.ndarray
    times: np.ndarray
    values: np.ndarray

    def __getitem__(self, selection):
        return Records(self.ids[selection], self.times[selection], self.values[selection])

    @property
    def record_count(self):
        return len(self.ids)

    def sort_by_time(self):
        return self[np.argsort(self.times, kind="stable")]

    def to_examples(self, first_row=0):
        rows = first_row + np.arange(self.record_count)
        ids = pa.array(self.ids).cast(pa.string())
        return Examples(
            pa.record_batch({"x": rows}), rows, ids, self.times, self.values, np.ones(self.record_count)
        )


def make_records(*triples):
    """Build records from (id, seconds after START, label)."""
    ids, times, values = np.array(triples, float).reshape(-1, 3).T
    return Records(ids.astype(int), START + times, values.copy())


def generate_traffic(times, rate=0.2, delays=(0, 20), seed=0):
    """Return events, whose values are their true labels, and a label for each positive one."""
    random = np.random.default_rng(seed)
    true_labels = (random.random(len(times)) < rate).astype(float)
    events = Records(np.arange(len(times)), START + np.asarray(times, float), true_labels)
    labels = events._replace(times=events.times + random.uniform(*delays, len(times)))
    return events, labels[true_labels == 1].sort_by_time()


class JoinDriver:
    """Collects (row, label, observed, release row) of each released event."""

    def __init__(self, directory=None, default=0.0, window="60s", **settings):
        self._arguments = LabelSettings(window=window, **settings), directory, default
        self.join = LabelJoin(*self._arguments)
        self.rows, self.incidents, self._released = 0, [], [np.empty((0, 4))]

    def step(self, events=None, labels=None, **step):
        step.setdefault("labels_drained", True)
        released = self.join.process_step(
            events and events.to_examples(self.rows), labels and labels.to_examples(), Step(**step)
        ).released
        if released:
            examples = released.examples
            assert [x for table in released.tables for x in table["x"].to_pylist()] == examples.rows.tolist()
            columns = [
                examples.rows,
                examples.labels,
                released.observed_mask,
                self.rows + released.next_event_indices,
            ]
            self._released.append(np.column_stack(columns))
        self.rows += events.record_count if events else 0
        self.incidents += self.join.drain_incidents()
        return self

    def step_idle(self, now, **step):
        return self.step(now=now, events_drained=True, **step)

    def replay(self, events, labels, size=8192):
        self.step(labels=labels)
        for start in range(0, events.record_count, size):
            self.step(events[start : start + size])
        return self

    def restart(self, *, warm_start=False):
        state, self.join = self.join.get_state(), LabelJoin(*self._arguments)
        (self.join.warm_start if warm_start else self.join.set_state)(state)
        return self

    @property
    def released(self):
        return np.concatenate(self._released)

    @property
    def labels(self):
        return self.released[:, 1]

    def get_counts(self, *names):
        return tuple(self.join.get_report()[name] for name in names)

    def count_mislabelled(self, events):
        """Count the events that were released with an incorrect label."""
        return int(np.sum(np.abs(self.labels - events.values[: len(self.labels)]) > 0))
