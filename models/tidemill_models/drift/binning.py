"""Per-column histogram bins, fitted to the first sampled values."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tidemill_models.drift.counting import (
    BIN_COUNT,
    CATEGORICAL,
    FIRST_RARE,
    FIRST_VALUE,
    HASH_BUCKETS,
    NUMERIC,
    ORDINAL,
    SAMPLE_SIZE,
    SAMPLING,
    SEEN_BITS,
    UNBINNED,
    UNEXPECTED_NUMBER,
    UNSEEN,
    VALUE_BINS,
    BinArrays,
)
from tidemill_models.features.rows import NUMBER_TOKEN, PRESENT_TOKEN
from tidemill_models.jit import inline_kernel
from tidemill_models.types import F64, I64, State

TokenDescriber: TypeAlias = Callable[[int], str | None]

_QUANTILE_BINS = 8
_EPOCH_SECONDS_RANGE = (1.1e9, 2.5e9)
_MIN_COUNTER_INCREASES = 3  # The first number counts as an increase.
_ARRAY_NAMES = ("columns", "cuts", "seen", "samples", "examples")
_COLUMN_STATE = np.dtype(
    [
        ("mode", np.int64),
        ("is_sensitive", np.int64),
        ("cut_count", np.int64),
        ("sample_count", np.int64),
        ("increase_count", np.int64),  # between consecutive sampled numbers, until the first decrease
        ("decrease_count", np.int64),
        ("previous_value", np.float64),
    ]
)


def compute_quantile_edges(values: F64) -> F64:
    """Return right-closed bin edges for `values`. Each tail and each frequent value gets its own bin."""
    quantiles = np.sort(values)[np.arange(_QUANTILE_BINS + 1) * (len(values) - 1) // _QUANTILE_BINS]
    is_tied = np.append(quantiles[:-1] == quantiles[1:], False)
    is_tied[0] = True
    return np.unique(np.where(is_tied, np.nextafter(quantiles, -np.inf), quantiles))


def _format_edges(edges: F64) -> tuple[list[str], list[bool]]:
    """Return the text of each of `edges`, and whether it is an exclusive bound."""
    # An edge one ULP below a value is an exclusive bound at that value.
    next_values = np.nextafter(edges, np.inf)
    pairs = zip(edges.tolist(), next_values.tolist(), strict=True)
    is_open = [len(repr(value)) < len(repr(edge)) for edge, value in pairs]
    values = np.where(is_open, next_values, edges).tolist()
    for digits in range(4, 18):
        if len({f"{value:.{digits}g}" for value in values}) == len(set(values)):
            break
    return [repr(float(f"{value:.{digits}g}")).removesuffix(".0") for value in values], is_open


def format_intervals(edges: F64) -> list[str]:
    """Return the names of the `len(edges) + 1` bins that `edges` delimit."""
    texts, is_open = _format_edges(edges)
    inner = [low if low == high else f"{low} to {high}" for low, high in pairwise(texts)]
    return [f"{'<' if is_open[0] else '≤'} {texts[0]}", *inner, f"> {texts[-1]}"]


def map_intervals(edges: F64, source_edges: F64) -> F64:
    """Return the fraction of each source bin that lies in each bin of `edges`, as `[bin, source bin]`.

    Values are assumed to be uniform within a bin, and to lie on the edge of the two unbounded bins.
    """
    lows, highs = np.append(source_edges[0], source_edges), np.append(source_edges, source_edges[-1])
    bounds = np.concatenate([[-np.inf], edges, [np.inf]])[:, None]
    with np.errstate(all="ignore"):
        cumulative = np.clip((bounds - lows) / (highs - lows), 0, 1)
    cumulative[:, 0], cumulative[:, -1] = bounds[:, 0] >= source_edges[0], bounds[:, 0] > source_edges[-1]
    bin_map = np.eye(BIN_COUNT)
    bin_map[:, FIRST_VALUE:FIRST_RARE] = 0
    bin_map[FIRST_VALUE:, FIRST_VALUE:][: len(edges) + 1, : len(lows)] = np.diff(cumulative, axis=0)
    return bin_map


class Binner:
    """The bins of each column. Methods take a `column` index into the first axis of the arrays."""

    def __init__(self) -> None:
        self.columns: Any = np.zeros(1, _COLUMN_STATE)
        self.columns["previous_value"] = -np.inf
        self.cuts = np.zeros((1, VALUE_BINS))  # numeric bin edges, or the most frequent category tokens
        self.seen = np.zeros((1, SEEN_BITS // 8), np.uint8)  # a bitset of the tokens in the sample
        self.samples = np.zeros((1, 2, SAMPLE_SIZE))
        self.examples = np.zeros((1, BIN_COUNT), np.uint32)  # the last token counted in each bin

    def add_columns(self, is_sensitive: list[bool]) -> None:
        """Append one copy of column 0 for each entry of `is_sensitive`."""
        for name in _ARRAY_NAMES:
            array = getattr(self, name)
            setattr(self, name, np.concatenate([array, np.repeat(array[:1], len(is_sensitive), axis=0)]))
        self.columns["is_sensitive"][-len(is_sensitive) :] = is_sensitive

    def select_columns(self, columns: I64) -> None:
        for name in _ARRAY_NAMES:
            setattr(self, name, getattr(self, name)[columns])

    def get_arrays(self) -> BinArrays:
        return BinArrays(self.columns, self.cuts, self.seen, self.samples, self.examples)

    def fit_column(self, column: int) -> bool:
        """Fit the bins of a `column` that `is_ready_to_fit`.

        Return whether it was binned and is a counter.
        """
        state = self.columns[column]
        if state["mode"] == SAMPLING:
            self._fit_sample(column)
            return False
        state["mode"], state["cut_count"] = ORDINAL, 0
        return True

    def reset_column(self, column: int) -> None:
        state = self.columns[column]
        state["mode"], state["sample_count"], state["cut_count"] = SAMPLING, 0, 0
        self.seen[column] = 0

    def get_cuts(self, column: int) -> F64:
        return self.cuts[column, : self.columns["cut_count"][column]]

    def compute_overflow_fraction(self, column: int, counts: F64) -> float:
        """Return the largest fraction of `counts` in one overflow bin, where a further shift is invisible."""
        mode, last = self.columns["mode"][column], FIRST_VALUE + self.columns["cut_count"][column]
        overflow = counts[[FIRST_VALUE, last]].max() if mode == NUMERIC else counts[UNEXPECTED_NUMBER]
        return float(max(overflow, counts[UNSEEN].max()) / max(counts[FIRST_VALUE:].sum(), 1))

    def format_bins(self, column: int, describe_token: TokenDescriber) -> list[str]:
        """Return the display name of each of the `BIN_COUNT` bins."""
        state, cuts = self.columns[column], self.get_cuts(column)
        names = ["missing", "any value", "text or time", *[""] * VALUE_BINS]
        names += ["rare"] * HASH_BUCKETS + ["unseen"] * HASH_BUCKETS + ["a number"]
        if state["mode"] == NUMERIC:
            values = format_intervals(cuts)
        else:
            texts = [None if state["is_sensitive"] else describe_token(int(token)) for token in cuts]
            values = [text or f"group {number}" for number, text in enumerate(texts, 1)]
        names[FIRST_VALUE : FIRST_VALUE + len(values)] = values
        return names

    def format_upper_tail(self, column: int, edge: int) -> str:
        """Return the display name of all bins above the edge with index `edge`."""
        texts, is_open = _format_edges(self.get_cuts(column))
        return f"at or above {texts[edge]}" if is_open[edge] else f"above {texts[edge]}"

    def map_bins(self, column: int, source: "Binner", source_column: int) -> F64:
        """Return the fraction of each bin of `source_column` that belongs in each bin of `column`."""
        modes = {int(self.columns["mode"][column]), int(source.columns["mode"][source_column])}
        if modes == {NUMERIC}:
            return map_intervals(self.get_cuts(column), source.get_cuts(source_column))
        targets = np.arange(BIN_COUNT)
        if modes == {CATEGORICAL}:
            token_bins = {int(token): index for index, token in enumerate(self.get_cuts(column), FIRST_VALUE)}
            for index, token in enumerate(map(int, source.get_cuts(source_column)), FIRST_VALUE):
                targets[index] = token_bins.get(token, FIRST_RARE + (token >> 16) % HASH_BUCKETS)
        else:
            targets[UNBINNED:] = UNBINNED
        return np.eye(BIN_COUNT)[:, targets]

    def get_state(self) -> State:
        state = {name: getattr(self, name).copy() for name in _ARRAY_NAMES}
        return state | {"samples": self.samples[self.columns["mode"] == SAMPLING]}

    def set_state(self, state: State) -> None:
        for name in _ARRAY_NAMES:  # `astype` copies, and matches structured fields by position.
            setattr(self, name, state[name].astype(getattr(self, name).dtype))
        self.samples = np.zeros((len(self.columns), 2, SAMPLE_SIZE))
        self.samples[self.columns["mode"] == SAMPLING] = state["samples"]

    def _fit_sample(self, column: int) -> None:
        tokens = self.samples[column, 0].astype(np.int64)
        numbers = self.samples[column, 1, tokens == NUMBER_TOKEN]
        categories, counts = np.unique(tokens[tokens > PRESENT_TOKEN], return_counts=True)
        low, high = _EPOCH_SECONDS_RANGE
        if 2 * len(numbers) < SAMPLE_SIZE:
            most_frequent = np.argsort(-counts, kind="stable")[:VALUE_BINS]
            mode, cuts = CATEGORICAL, categories[most_frequent[counts[most_frequent] > 1]]
        elif any(low * unit < numbers.min() and numbers.max() < high * unit for unit in (1, 1e3, 1e6, 1e9)):
            mode, cuts = ORDINAL, numbers[:0]
        else:
            mode, cuts = NUMERIC, compute_quantile_edges(numbers)
        self.columns["mode"][column], self.columns["cut_count"][column] = mode, len(cuts)
        self.cuts[column, : len(cuts)] = cuts
        is_seen = np.bincount(categories % SEEN_BITS, minlength=SEEN_BITS) > 0
        self.seen[column], self.samples[column] = np.packbits(is_seen, bitorder="little"), 0


@inline_kernel
def is_ready_to_fit(state: Any) -> bool:
    """Return whether the column with `state` has a full sample, or has numeric bins and is a counter."""
    if state.mode == SAMPLING:
        return bool(state.sample_count == SAMPLE_SIZE)
    is_counter = state.decrease_count == 0 and state.increase_count >= _MIN_COUNTER_INCREASES
    return bool(state.mode == NUMERIC and is_counter)
