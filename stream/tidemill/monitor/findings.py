"""Faults of the input that a run's summary shows, worded once for the terminal and the dashboard."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

_RARE_FRACTION, _MAX_LISTED, _DECORATION = 0.001, 5, ".;,'\""
_MIN_LABEL_GAP = 1000
_MEAN_GAP_MULTIPLIER = 25
"""Labels that arrive at random have a gap of this many times their mean gap with probability e^-25."""


def get_label_gap(summary: Mapping[str, Any]) -> int:
    """Return the events since the last inline label if the label rate cannot explain them, and else 0."""
    gap: int = summary.get("events_since_label", 0)
    mean_gap = (summary["events"] - gap) / max(summary.get("judged", 0), summary["learned"], 1)
    return gap if gap >= max(_MIN_LABEL_GAP, _MEAN_GAP_MULTIPLIER * mean_gap) else 0


def describe_label_gap(gap: int) -> str:
    return f"The last {gap:,} events had no valid label, so they were neither learned nor evaluated."


def describe_label_run(run: Mapping[str, Any]) -> str:
    return (
        f"The last {run['length']:,} labels are all of class {run['label']}, "
        "which the long-run rate cannot explain."
    )


def describe_duplicates(count: int) -> str:
    return f"{count:,} events repeat an earlier data.id. If they are copies, the metrics are too good."


def list_findings(summary: Mapping[str, Any]) -> list[str]:
    """Return one sentence for each fault."""
    findings = []
    if gap := get_label_gap(summary):
        findings.append(describe_label_gap(gap))
    if run := summary.get("label_run"):
        findings.append(describe_label_run(run))
    if duplicate_count := summary.get("duplicates"):
        findings.append(describe_duplicates(duplicate_count))
    if future_count := summary.get("labels", {}).get("unlearned_untimely"):
        findings.append(
            f"{future_count:,} events had a time too far from the stream's, and were not learned."
        )
    return findings + list(_describe_values(summary))


def _describe_values(summary: Mapping[str, Any]) -> Iterator[str]:
    if mismatches := summary.get("misfits"):
        yield (
            "Some values do not have their column's type, and were learned as categories: "
            f"{_list_counts(mismatches)}. "
            "See input.null_values and data.categorical."
        )
    if dropped_count := summary.get("dropped_cells"):
        yield f"{dropped_count:,} values were dropped, because the model has the maximum number of columns."
    if null_labels := summary.get("null_labels"):
        yield (
            f"These labels were read as missing: {_list_counts(null_labels)}. "
            "If one is a class, list the real null markers, if any, in input.null_values."
        )
    if positive := summary.get("positive"):
        label, count, others = positive["label"], positive["count"], positive["others"]
        is_misspelt = label.casefold().strip(_DECORATION) in (
            text.casefold().strip(_DECORATION) for text in others
        )
        if is_misspelt or count < _RARE_FRACTION * sum(others.values()):
            yield f"data.positive, {label!r}, matches {count:,} labels. Others: {_list_counts(others)}."


def _list_counts(counts: Mapping[str, int]) -> str:
    listed = ", ".join(f"{name!r} ({count:,})" for name, count in Counter(counts).most_common(_MAX_LISTED))
    return listed + ", ..." * (len(counts) > _MAX_LISTED)
