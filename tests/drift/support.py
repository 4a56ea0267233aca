"""Synthetic event streams, and helpers that feed them to a `DriftMonitor`."""

import zlib
from dataclasses import dataclass

import numpy as np

from tidemill_models.drift.monitor import DriftMonitor, LabelledBatch, ScoredBatch
from tidemill_models.drift.options import DriftOptions
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, ColumnValues

TOKEN_TEXTS = {}


def intern_token(text):
    token = zlib.crc32(text.encode()) | 4
    TOKEN_TEXTS[token] = text
    return token


def sigmoid(margins):
    return 1 / (1 + np.exp(-margins))


def sample_bernoulli(random, margins):
    return (random.random(len(margins)) < sigmoid(margins)).astype(float)


def encode_column(column):
    """Floats are numbers, with NaN for missing. Integer k is the category `vk`, and -1 is missing."""
    if isinstance(column, tuple):
        return column
    if column.dtype.kind == "f":
        return np.where(np.isnan(column), MISSING_TOKEN, NUMBER_TOKEN), column
    codes, indices = np.unique(column, return_inverse=True)
    tokens = np.array([MISSING_TOKEN if code < 0 else intern_token(f"v{code}") for code in codes.tolist()])
    return tokens[indices], np.full(len(column), np.nan)


@dataclass
class Stream:
    columns: dict
    margins: np.ndarray | None = None
    labels: np.ndarray | None = None
    predictions: np.ndarray | None = None
    times: np.ndarray | None = None

    def __post_init__(self):
        self.names = list(self.columns)
        tokens, numbers = zip(*map(encode_column, self.columns.values()), strict=True)
        self.tokens, self.numbers = np.array(tokens, np.uint32), np.array(numbers)
        self.length = self.tokens.shape[1]
        self.margins = np.zeros(self.length) if self.margins is None else self.margins
        self.labels = np.full(self.length, np.nan) if self.labels is None else self.labels
        self.predictions = sigmoid(self.margins) if self.predictions is None else self.predictions

    def get_cells(self, start, end, random=None):
        """If `random` is given, shuffle the columns and omit those that have no value."""
        indices = np.arange(len(self.names))
        if random:
            indices = random.permutation(indices[self.tokens[:, start:end].any(axis=1)])
        return ColumnValues(
            indices, self.tokens[indices, start:end].copy(), self.numbers[:, start:end].copy(), indices
        )

    def feed(self, monitor, *, batch_size=8192, start=0, end=None, delay=0, random=None):
        """Return the incident records of rows `start` to `end`. Labels are released `delay` rows late."""
        records, end = [], end or self.length
        for first in range(start, end, batch_size):
            last = min(first + batch_size, end)
            times = None if self.times is None else self.times[first:last]
            cells, rows = self.get_cells(first, last, random), np.arange(first, last)
            scored = ScoredBatch(self.names, cells, self.margins[first:last], rows, times)
            delayed = slice(max(first - delay, 0), max(last - delay, 0))
            cells = self.get_cells(delayed.start, delayed.stop, random) if delay else cells
            rows = np.arange(delayed.start, delayed.stop) + delay
            labelled = LabelledBatch(self.names, cells, self.labels[delayed], self.predictions[delayed], rows)
            records += monitor.observe_step(scored, labelled if len(rows) else None)
        return records

    def detect_incidents(self, task="binary", **feed_options):
        return self.feed(create_monitor(task), **feed_options)


def create_monitor(task="binary", sensitive_columns=(), **options):
    return DriftMonitor(DriftOptions(**options), task, sensitive_columns.__contains__, TOKEN_TEXTS.get)


def filter_opened(records):
    return [record for record in records if record["state"] == "open"]


def generate_noise(random, length, count=4):
    return {f"x{index}": random.normal(size=length) for index in range(count)}


def assert_one_incident(records, kind, features, change, max_delay=10_000):
    assert [(record["kind"], record["features"]) for record in filter_opened(records)] == [(kind, features)]
    assert change < records[0]["row"] <= change + max_delay
