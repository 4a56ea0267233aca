"""What an incident stores about a change: its histograms, its estimated start and a description."""

import math
from typing import NamedTuple, TypedDict

import numpy as np

from tidemill_models.drift import reporting
from tidemill_models.drift.binning import TokenDescriber
from tidemill_models.drift.counting import FIRST_VALUE, MISSING, NUMERIC
from tidemill_models.drift.histograms import WindowedHistograms
from tidemill_models.drift.labels import LabelSignal
from tidemill_models.drift.signals import FeatureSignals, PredictionSignal, compute_moments
from tidemill_models.types import F64, Task

_MIN_MEAN_SHIFT_FRACTION = 0.4
_GROUP_NAMES = {"binary": "positive labels", "number": "the highest labels", "count": "the highest labels"}


class Histogram(TypedDict):
    name: str
    bins: list[str]
    before: list[float]
    after: list[float]


class Evidence(NamedTuple):
    start_row: int
    start_time: float | None
    description: str  # a clause with the numbers, such as "missing rose from 0% to 60%"
    histogram: Histogram | None  # None for a sensitive column


def describe_feature(features: FeatureSignals, name: str, describe_token: TokenDescriber) -> Evidence:
    column, blocks = features.indices[name], features.blocks
    reference, state = features.values.reference[column], features.binner.columns[column]
    segment = features.find_segment(column)
    start = blocks.get_first_row(segment.first_block), blocks.get_time(segment.first_block)
    if segment.is_truncated:
        start = min(start, _get_onset(features.values, column))
    fractions = reporting.compute_fractions(reference[:, 0], segment.counts[:, 0])
    description, histogram = _describe_bins(features, column, name, fractions, describe_token)
    if segment.means and state["mode"] == NUMERIC and not _is_mostly_missing_change(fractions):
        # The mean describes a shift in location, where the cumulative fractions differ in one direction.
        differences = np.cumsum(fractions[0] - fractions[1])[FIRST_VALUE:]
        direction = np.sign(segment.means[1] - segment.means[0])
        if (direction * differences).max() * _MIN_MEAN_SHIFT_FRACTION > (-direction * differences).max():
            description = _format_change("the mean", *segment.means)
    return _create_evidence(start, description, histogram)


def describe_concept(
    features: FeatureSignals, name: str, task: Task, describe_token: TokenDescriber
) -> Evidence:
    """Compare the distribution of column `name` among the rows of one label group."""
    column, concept = features.indices[name], features.concept
    before, after = concept.reference[column], concept.sum_newest_windows(column)
    groups = [reporting.compute_fractions(before[:, i], after[:, i]) for i in range(concept.group_count)]
    sizes = np.minimum(before.sum(axis=0), after.sum(axis=0))[: len(groups)]
    distances = np.sqrt(sizes) * [np.abs(fractions[1] - fractions[0]).sum() for fractions in groups]
    group = int(distances.argmax() if task == "classes" else np.flatnonzero(sizes).max(initial=0))
    rows = f"among {_GROUP_NAMES.get(task, f'labels of class index {group}')}"
    description, histogram = _describe_bins(
        features, column, f"{name}, {rows}", groups[group], describe_token
    )
    return _create_evidence(_get_onset(concept, column), description and f"{rows}, {description}", histogram)


def describe_label(label: LabelSignal, task: Task) -> Evidence:
    names = reporting.format_label_bins(label)
    start, means, fractions = _compare_output(label.histograms)
    if task == "classes":
        description = _describe_largest_change([f"class index {name}" for name in names], fractions)
    elif task == "binary":
        description = _format_change("the positive rate", *means, as_percent=True)
    else:
        description = _format_change("the mean", *means)
    return _create_evidence(start, description, _create_histogram("label", names, fractions))


def describe_prediction(prediction: PredictionSignal) -> Evidence:
    start, means, fractions = _compare_output(prediction.histograms)
    histogram = _create_histogram("prediction", prediction.binner.format_bins(0, lambda _: None), fractions)
    return _create_evidence(start, _format_change("the mean", *means), histogram)


def _compare_output(histograms: WindowedHistograms) -> tuple[tuple[int, float], list[float], F64]:
    """Return the onset, and the means and bin fractions before and after it."""
    before, after = tables = histograms.reference[0], histograms.sum_newest_windows(0)
    fractions = reporting.compute_fractions(before[:, 0], after[:, 0])
    return _get_onset(histograms, 0), [compute_moments(table)[0] for table in tables], fractions


def _get_onset(histograms: WindowedHistograms, column: int) -> tuple[int, float]:
    status = histograms.statuses[column]
    return int(status["onset_row"]), float(status["onset_time"]) or math.nan


def _create_evidence(start: tuple[int, float], description: str, histogram: Histogram | None) -> Evidence:
    return Evidence(start[0], start[1] if math.isfinite(start[1]) else None, description, histogram)


def _create_histogram(name: str, bin_names: list[str], fractions: F64) -> Histogram:
    bins, (before, after) = reporting.merge_bins(bin_names, fractions)
    return Histogram(name=name, bins=bins, before=before.round(4).tolist(), after=after.round(4).tolist())


def _is_mostly_missing_change(fractions: F64) -> bool:
    """Return whether the missing fraction accounts for most of the total variation distance."""
    changes = np.abs(fractions[1] - fractions[0])
    return bool(4 * changes[MISSING] >= changes.sum())


def _describe_bins(
    features: FeatureSignals, column: int, title: str, fractions: F64, describe_token: TokenDescriber
) -> tuple[str, Histogram | None]:
    """Return a description and a histogram. Of a sensitive column, only the missing fraction is described."""
    state, names = features.binner.columns[column], features.binner.format_bins(column, describe_token)
    histogram = None if state["is_sensitive"] else _create_histogram(title, names, fractions)
    if _is_mostly_missing_change(fractions):
        return _format_change("missing", *fractions[:, MISSING], as_percent=True), histogram
    if histogram is None:
        return "", None
    if state["mode"] == NUMERIC:
        edge_count = int(state["cut_count"])
        above = np.cumsum(fractions[:, FIRST_VALUE + edge_count : FIRST_VALUE : -1], axis=1)[:, ::-1]
        changes = np.abs(above[1] - above[0])
        if changes.max() >= np.abs(fractions[1] - fractions[0]).max():
            edge = int(changes.argmax())
            subject = f"the share {features.binner.format_upper_tail(column, edge)}"
            return _format_change(subject, *above[:, edge], as_percent=True), histogram
    return _describe_largest_change(names, fractions), histogram


def _describe_largest_change(bin_names: list[str], fractions: F64) -> str:
    names, (before, after) = reporting.merge_bins(bin_names, fractions)
    changes = fractions[1] - fractions[0]
    if 2 * np.abs(after - before).max() < changes.max():  # The change is between hashed bins of one name.
        subject = f"the share of some {bin_names[changes.argmax()]} values"
        return _format_change(subject, *fractions[:, changes.argmax()], as_percent=True)
    # The Hellinger distance prefers a bin that appears or vanishes to the large bin that compensates for it.
    index = int(np.abs(np.sqrt(after) - np.sqrt(before)).argmax())
    return _format_change(f"the share of “{names[index]}”", before[index], after[index], as_percent=True)


def _format_change(subject: str, before: float, after: float, *, as_percent: bool = False) -> str:
    """Return a clause such as "missing rose from 0% to 60%", with two digits of the difference."""
    scale, unit = (100, "%") if as_percent else (1, "")
    magnitude = math.floor(math.log10(scale * abs(after - before) or 1))
    decimals = max(1 - magnitude, 0)
    old, new = (f"{round(scale * value, decimals) + 0.0:,.{decimals}f}{unit}" for value in (before, after))
    return f"{subject} {'rose' if after > before else 'fell'} from {old} to {new}"
