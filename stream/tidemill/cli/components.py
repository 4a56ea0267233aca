"""Formats the result of `tidemill components` as plain text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidemill.cli.terminal import escape_controls, print_table

_MAX_LISTED_COLUMNS = 6


def print_components(summary: Mapping[str, Any], output_directory: Path) -> None:
    """Print each component's share of the variance, and its columns by descending loading."""
    result = summary["components"]
    print(f"{summary['events']:,} events: {summary['learned']:,} fitted, {summary['rejected']:,} rejected")
    columns = f"{result['columns']:,} of {result['column_count']:,} columns"
    print(f"{result['method']} at penalty {result['penalty']:g}: {columns}", *result["notes"], sep="\n")
    rows: list[tuple[Any, ...]] = [("", "explained", "columns", "largest loadings")]
    for number, component in enumerate(result["components"], 1):
        names, explained = component["columns"], f"{component['variance_explained']:.1%}"
        rows.append((number, explained, len(names), ", ".join(names[:_MAX_LISTED_COLUMNS])))
    print_table(rows, "Components")
    print("\n" + escape_controls(f"Saved in {output_directory}: loadings.csv, penalties.csv, report.html."))
