"""Synthetic impressions with delayed clicks, and a helper that replays them from files."""

import json

import numpy as np
import pandas as pd

from tests.labels.join_support import START
from tests.support import run_replay
from tidemill.settings.loading import load_settings

WINDOW = 60


def generate_impressions(seconds, seed=0, sites=None, delays=(0, 50)):
    """Return events at `seconds` after START, their clicks, and each event's true click probability."""
    random, count = np.random.default_rng(seed), len(seconds)
    sites = random.choice(["north", "south", "west"], count) if sites is None else sites
    events = pd.DataFrame(
        {
            "id": np.arange(count),
            "time": START + seconds,
            "x": random.normal(size=count).round(3),
            "site": sites,
        }
    )
    probabilities = 1 / (1 + np.exp(2 - events.x - events.site.isin(["west", "new"])))
    clicks = events[["id", "time"]].assign(time=events.time + random.uniform(*delays, count), y=1)
    return events, clicks[random.random(count) < probabilities].sort_values("time"), probabilities.to_numpy()


class ReplayRun:
    """A run directory. Each call of `replay` adds one more file of events and of labels."""

    def __init__(self, directory, *assignments, start_from=None):
        self.directory, self._start_from, self._files = directory, start_from, ([], [])
        defaults = ["data.label=y", "data.id=id", "data.time=time", "features.bits=12", "labels.default=0"]
        self._settings = load_settings(None, [*defaults, f"labels.window={WINDOW}s", *assignments])

    def replay(self, events, labels):
        for name, frame, files in zip(("events", "labels"), (events, labels), self._files, strict=True):
            if frame is not None:
                files.append(self.directory.with_name(f"{self.directory.name}-{name}-{len(files)}.csv"))
                frame.to_csv(files[-1], index=False)
        run_replay(self._files[0], self.directory, self._settings, self._files[1], self._start_from)
        return self

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    def read_table(self, name):
        return pd.read_parquet(self.directory / name)

    def read_jsonl(self, name):
        return [json.loads(record) for record in (self.directory / f"{name}.jsonl").read_text().splitlines()]

    def get_counts(self, *names):
        return tuple(self.summary["labels"][name] for name in names)
