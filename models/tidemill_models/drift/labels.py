"""The monitored distribution of the labels, and the sample of labelled rows for the concept test."""

import math
from typing import NamedTuple

import numpy as np

from tidemill_models.drift import binning
from tidemill_models.drift.counting import (
    BIN_COUNT,
    FIRST_VALUE,
    SAMPLE_SIZE,
    VALUE_BINS,
    SampledRows,
    add_row,
    widen_edge,
)
from tidemill_models.drift.histograms import HistogramArrays, WindowedHistograms, get_open_slot
from tidemill_models.drift.options import DriftOptions
from tidemill_models.jit import inline_kernel
from tidemill_models.randomness import draw_uniform
from tidemill_models.types import F64, I64, State, Task

LABEL_GROUP_COUNTS = {"binary": 2, "number": 3, "count": 3, "classes": 8}
"""The concept test pools labels into this many groups: by tercile, or by class index modulo the count."""
_LABEL_OVERSAMPLING = 1.5  # Relative to `sample_rate`, because a label is less informative than a value.
_MIN_MINORITY_COUNT = 12
_MAX_LABEL_WINDOWS = 50
SAMPLING_SEED = 0xD21F7


class LabelArrays(NamedTuple):
    """A `LabelSignal`, for kernels."""

    histograms: HistogramArrays
    sample: F64
    edges: F64
    group_of_bin: I64
    rates: F64
    scratch: F64


class LabelSignal:
    """The histogram of all labels, and a sample of labelled rows stratified by label group."""

    def __init__(self, options: DriftOptions, task: Task) -> None:
        self._options, self._group_count = options, LABEL_GROUP_COUNTS[task]
        self.is_numeric = task in ("number", "count")
        self.reset()

    def reset(self) -> None:
        self.histograms = WindowedHistograms(self._options, has_labels=True)
        self.sample, self.edges = np.full(SAMPLE_SIZE * self.is_numeric, np.nan), np.zeros(0)
        """Until there are edges, the first numeric labels and then NaN. It is empty otherwise."""
        self.group_of_bin = (np.arange(BIN_COUNT) - FIRST_VALUE) % self._group_count
        self.rates = np.full(self._group_count, min(self._options.sample_rate * _LABEL_OVERSAMPLING, 1.0))

    def get_arrays(self) -> LabelArrays:
        arrays = self.sample, self.edges, self.group_of_bin, self.rates, np.empty(VALUE_BINS)
        return LabelArrays(self.histograms.get_arrays(), *arrays)

    def fit_bins(self) -> None:
        """Fit the edges and the groups to the full sample."""
        self.edges = binning.compute_quantile_edges(self.sample)
        bin_indices = FIRST_VALUE + np.searchsorted(self.edges, self.sample)
        fractions = np.bincount(bin_indices, minlength=BIN_COUNT) / SAMPLE_SIZE
        midpoints = np.cumsum(fractions) - fractions / 2
        self.group_of_bin = np.minimum(midpoints * self._group_count, self._group_count - 1).astype(np.int64)
        self.sample = np.zeros(0)

    def is_out_of_range(self) -> bool:
        """Return whether most of the reference lies in the first or the last numeric bin."""
        counts = self.histograms.reference[0, FIRST_VALUE:, 0]
        return self.is_numeric and bool(max(counts[0], counts[len(self.edges)]) > counts.sum() / 2)

    def merge(self, other: "LabelSignal") -> None:
        if not self.is_numeric:
            self.histograms.merge(0, other.histograms, 0, np.eye(BIN_COUNT))
        elif len(self.edges) and len(other.edges):
            self.histograms.merge(0, other.histograms, 0, binning.map_intervals(self.edges, other.edges))

    def get_state(self) -> State:
        arrays = {name: getattr(self, name).copy() for name in ("edges", "group_of_bin", "rates")}
        arrays["sample"] = self.sample[~np.isnan(self.sample)]
        return {"panel": self.histograms.get_state(), "arrays": arrays}

    def set_state(self, state: State) -> None:
        self.histograms.set_state(state["panel"])
        for name, array in state["arrays"].items():
            setattr(self, name, array.copy())
        if self.is_numeric and not len(self.edges):
            self.sample = np.append(self.sample, np.full(SAMPLE_SIZE - len(self.sample), np.nan))


@inline_kernel
def has_full_sample(label: LabelArrays) -> bool:
    return len(label.sample) > 0 and not math.isnan(label.sample[-1])


@inline_kernel
def end_label_window(label: LabelArrays, options: DriftOptions) -> bool:
    """Return whether the open window has enough labels to be tested. If not, it stays open.

    If so, fill its totals, and share the sampling rate among the groups.
    """
    (histograms, _, _, group_of_bin, rates, scratch), window = label, options.window
    tables, slot, totals = histograms.tables, get_open_slot(histograms), histograms.totals
    counts, rate = scratch[: len(rates)], options.sample_rate * _LABEL_OVERSAMPLING
    reference_total = reference_max = 0.0
    for group in range(len(rates)):
        counts[group] = 0
    for row in range(BIN_COUNT):
        counts[group_of_bin[row]] += tables[0, slot, row, 0]
        reference_total += tables[0, -1, row, 0]
        reference_max = max(reference_max, tables[0, -1, row, 0])
    total, max_count, group_count = 0.0, 0.0, 0
    for count in counts:
        total, max_count, group_count = total + count, max(max_count, count), group_count + int(count > 0)
    # Estimated from the reference, so that the window's length does not depend on its sampling noise.
    minority = total * (1 - reference_max / reference_total) if reference_total else total - max_count
    has_minority = max(minority, (total - max_count) / 4) >= _MIN_MINORITY_COUNT
    if 2 * total < window or not (has_minority or total >= _MAX_LABEL_WINDOWS * window):
        return False
    for channel in range(len(totals)):
        totals[channel] = 0
        for row in range(BIN_COUNT):
            totals[channel] += tables[0, slot, row, channel]
    for group in range(len(rates)):
        rates[group] = min(rate * total / group_count / max(counts[group], 1), 1.0)
    return True


@inline_kernel
def _extend_sample(sample: F64, labels: F64) -> None:
    count = 0
    for label in labels:
        while count < len(sample) and not math.isnan(sample[count]):
            count += 1
        if count < len(sample) and math.isfinite(label):
            sample[count] = label


@inline_kernel
def sample_labels(
    signal: LabelArrays, position: int, labels: F64, errors: F64, out: SampledRows, totals: F64
) -> int:
    """Count every label, sample each label group at its own rate into `out`, and return the sample size.

    `labels` start at `position`. Without edges, a label is its own bin. A row's output is its error divided
    by its sampling rate, and is added to `totals`.
    """
    (histograms, sample, edges, group_of_bin, rates, widened_edges), (rows, groups, outputs) = signal, out
    if len(sample):
        _extend_sample(sample, labels)
        return 0
    histogram, count = histograms.tables[0, get_open_slot(histograms)], 0
    for edge in range(len(edges)):
        widened_edges[edge] = widen_edge(edges, len(edges), edge)
    for index in range(len(labels)):
        label = labels[index]
        if not abs(label) < 1e100:
            continue
        bin_index = FIRST_VALUE
        if len(edges) == 0:
            bin_index += min(max(int(label), 0), BIN_COUNT - FIRST_VALUE - 1)
        for edge in range(len(edges)):
            bin_index += label > widened_edges[edge]
        add_row(histogram[bin_index], 0, label)
        rows[count], groups[count] = index, group_of_bin[bin_index]
        count += draw_uniform(SAMPLING_SEED, position + index) < rates[group_of_bin[bin_index]]
    for index in range(count):
        error = errors[rows[index]]
        outputs[index] = error / rates[groups[index]] if abs(error) < 1e100 else 0.0
        add_row(totals, groups[index], outputs[index])
    return count
