"""JSON-ready drift scores with their reference ("before") and recent ("after") histograms."""

from typing import Any

import numpy as np

from tidemill_models.drift import binning, counting
from tidemill_models.drift.counting import BIN_COUNT, FIRST_VALUE, MISSING, PRESENT, UNBINNED, UNSEEN
from tidemill_models.drift.histograms import MIN_REFERENCE_WINDOWS, WindowedHistograms
from tidemill_models.drift.labels import LabelSignal
from tidemill_models.drift.signals import FeatureSignals, PredictionSignal
from tidemill_models.types import F64

_KINDS = {counting.NUMERIC: "number", counting.CATEGORICAL: "category"}
_MIN_EXAMPLE_INCREASE = 0.05


def report_features(
    features: FeatureSignals, describe_token: binning.TokenDescriber, limit: int
) -> list[Any]:
    """Return the reports of the first `limit` columns: alarmed ones first, then by decreasing score."""
    statuses, binner, impacts = features.values.statuses, features.binner, features.compute_impacts()
    has_no_alarm, scores = (statuses["alarmed"] == 0).tolist(), statuses["score"].tolist()
    ranked = sorted((has_no_alarm[index], -scores[index], name) for name, index in features.indices.items())
    reports = []
    for _, _, name in ranked[:limit]:
        column = features.indices[name]
        before, after = _compute_column_fractions(features.values, column)
        state, bin_names = binner.columns[column], binner.format_bins(column, describe_token)
        for bucket in range(BIN_COUNT)[UNSEEN]:
            if after[bucket] - before[bucket] > _MIN_EXAMPLE_INCREASE and not state["is_sensitive"]:
                example = describe_token(int(binner.examples[column, bucket]))
                bin_names[bucket] = f"unseen, such as {example}" if example else "unseen"
        details = {
            "impact": float(impacts[column]),
            "concept_score": float(features.concept.statuses["score"][column]),
            "missing": {"before": float(before[MISSING]), "after": float(after[MISSING])},
            "unseen": {"before": float(before[UNSEEN].sum()), "after": float(after[UNSEEN].sum())},
        }
        kind = _KINDS.get(int(state["mode"]), "presence")
        reports.append(_report_column(name, kind, features.values, column, bin_names) | details)
    return reports


def report_prediction(signal: PredictionSignal) -> dict[str, Any] | None:
    """Return the report of `signal`, or None before its first window closes."""
    names, histograms = signal.binner.format_bins(0, lambda _: None), signal.histograms
    return _report_column("prediction", "number", histograms, 0, names) if histograms.recent.any() else None


def report_label(signal: LabelSignal) -> dict[str, Any] | None:
    """Return the report of `signal`, or None before its first window closes."""
    if not signal.histograms.recent.any():
        return None
    names = format_label_bins(signal)
    return _report_column("label", "number" if signal.is_numeric else "category", signal.histograms, 0, names)


def format_label_bins(signal: LabelSignal) -> list[str]:
    values = binning.format_intervals(signal.edges) if signal.is_numeric else map(str, range(BIN_COUNT))
    return [*[""] * FIRST_VALUE, *values, *[""] * BIN_COUNT][:BIN_COUNT]


def merge_bins(bin_names: list[str], fractions: F64) -> tuple[list[str], F64]:
    """Return the distinct names of the non-empty bins, and the sums of their `[before or after, bin]`."""
    sums: dict[str, list[float]] = {}
    for name, (before, after) in zip(bin_names, fractions.T.tolist(), strict=True):
        if before or after:
            pair = sums.get(name, [0.0, 0.0])
            sums[name] = [pair[0] + before, pair[1] + after]
    return list(sums), np.reshape(list(sums.values()), (-1, 2)).T


def _compute_column_fractions(histograms: WindowedHistograms, column: int) -> F64:
    return compute_fractions(histograms.reference[column, :, 0], histograms.recent[column, :, 0])


def compute_fractions(before: F64, after: F64) -> F64:
    """Return `[before or after, bin]` fractions, with unbinned counts distributed proportionally."""
    counts = np.array([before, after])
    binned = counts[:, PRESENT:].sum(axis=1)
    present = binned + counts[:, UNBINNED]
    presence_only = bool((counts[:, UNBINNED] > binned).any())
    counts[:, PRESENT:] *= 0 if presence_only else (present / np.maximum(binned, 1))[:, None]
    counts[:, UNBINNED] = present * presence_only
    counts /= np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return counts


def _report_column(
    name: str, kind: str, histograms: WindowedHistograms, column: int, bin_names: list[str]
) -> dict[str, Any]:
    status = histograms.statuses[column]
    bins, (before, after) = merge_bins(bin_names, _compute_column_fractions(histograms, column))
    return {
        "name": name,
        "kind": kind,
        "score": float(status["score"]),
        "p_value": float(status["p_value"]),
        "state": _format_status(status),
        "bins": bins,
        "before": before.tolist(),
        "after": after.tolist(),
    }


def _format_status(status: Any) -> str:
    if status["alarmed"]:
        return "drifting"
    if status["shifted"]:
        return "moved" if status["warning"] else "familiar"
    is_ready = status["reference_windows"] >= MIN_REFERENCE_WINDOWS or status["episodes"]
    return "steady" if is_ready else "warming"
