"""Formats the results of commands as plain text."""

import json
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tidemill.monitor.findings import list_findings

# Control characters other than the newline, bidirectional overrides and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_REASONS, _MAX_INSPECT_NAMES, _MAX_PATH_NAMES = 3, 200, 60
_METRIC_NAMES = ("log_loss", "auc", "average_precision", "rmse", "deviance", "accuracy")
_CHALLENGER_HEADERS = {
    "learned": "learned",
    "loss": "loss",
    "difference": "less the champion's",
    "difference_standard_error": "standard error",
    "failure": "failure",
}
_PATH_METHODS = {"exact": "exact", "one-pass": "exact, in one pass", "sample": "on a sample"}
_PATH_MODELS = {"minimum": "minimum", "one_standard_error": "one s.e.", "chosen": "chosen"}
_PATH_HEADERS = {
    "lambda": "lambda",
    "size": "size",
    "nonzeros": "non-zeros",
    "deviance_explained": "explained",
    "cv_deviance": "CV deviance",
    "cv_standard_error": "s.e.",
    "cv_deviance_explained": "CV explained",
    "aic": "AIC",
    "bic": "BIC",
}


def escape_controls(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_value(value: Any) -> str:
    """Return `value` as one line of text."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 10_000 else f"{value:,.0f}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else escape_controls(str(value)).replace("\n", "\\n")


def print_table(rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Print `rows` in aligned columns, never wrapped or truncated."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(format_value, row))
    if table.rows:
        console = Console(width=1_000_000, markup=False, emoji=False, highlight=False)
        console.print(*([f"\n{title}"] if title else []), table)


def print_summary(summary: Mapping[str, Any], output_directory: Path | None = None) -> None:
    """Print the counts and the main metrics of a run."""
    print(f"{summary['events']:,} events: {summary['learned']:,} learned, {summary['rejected']:,} rejected")
    if (early_count := max(summary.get("hazards", {}).get("learned", [0]))) > summary["learned"]:
        print(f"  {early_count - summary['learned']:,} more learned early, with their windows still open")
    for reason, count in Counter(summary.get("rejected_by_reason", {})).most_common(_MAX_REASONS):
        print(f"  {count:,} rejected: {format_value(reason)}")
    if output_directory:
        _print_kinds(summary.get("column_kinds", {}), _MAX_PATH_NAMES)
    _print_metrics(summary)
    if challengers := summary.get("challengers"):
        print(f"The champion is {format_value(summary.get('champion'))}.")
        rows = [[name, *map(metrics.get, _CHALLENGER_HEADERS)] for name, metrics in challengers.items()]
        print_table([["challenger", *_CHALLENGER_HEADERS.values()], *rows])
    for finding in list_findings(summary):
        print(escape_controls(finding))
    if output_directory:
        _print_hold_reason(output_directory)
        _print_rejected_file(summary, output_directory)
        from tidemill.store.locations import format_location

        location = format_location(output_directory)
        print(escape_controls(f"Saved in {location}. Next: tidemill inspect {location}"))


def _print_metrics(summary: Mapping[str, Any]) -> None:
    if not (names := [name for name in _METRIC_NAMES if summary.get(name) is not None]):
        return
    columns = {
        "model": summary,
        "base rate": summary.get("base_rate") or {},
        "recent": summary.get("recent") or {},
    }
    if frozen := summary.get("frozen"):
        columns["frozen"] = frozen
    if served := summary.get("served"):
        columns["served"] = served
    rows = [[name.replace("_", " "), *(column.get(name) for column in columns.values())] for name in names]
    print_table([["", *columns], *rows])
    if alerts := summary.get("alerts"):
        rate, threshold, precision, recall = (
            alerts[key] for key in ("rate", "threshold", "precision", "recall")
        )
        quality = f"precision {precision:.1%}, recall {recall:.1%}"
        print(f"Alerts on the top {rate:.2%}, from {threshold:.3g}: {quality}.")
    if frozen:
        print(
            "frozen: with the weights fixed for 1,000 labelled events at a time, as in `serve` and `predict`."
        )
    if warmup_count := summary.get("warmup_count"):
        print(f"The metrics leave out the warm-up: {warmup_count:,} scored before any label was learned.")


def _print_hold_reason(output_directory: Path) -> None:
    from tidemill.store.snapshots import SnapshotStore

    for newest in SnapshotStore(output_directory).list_headers()[-1:]:
        if newest.hold_reason:
            print(escape_controls(newest.hold_reason))


def print_inspection(run: Mapping[str, Any], changed_settings: Mapping[str, Any]) -> None:
    """Print the result of `inspect_run`, with the settings that differ from their defaults."""
    from tidemill.store.run_state import RunState

    kind = format_value(run["model_kind"])
    print(f"Version {run['model_version']}, with {run['nonzeros']:,} non-zero weights ({kind})")
    print_summary(run["metrics"])
    for message in (run["hold_reason"], run["run_state"] and RunState(**run["run_state"]).describe()):
        if message:
            print(escape_controls(message))
    if run["paused"]:
        print("Learning is paused.")
    for command in run["waiting_requests"]:
        print(f"Waiting for the run: {command['kind']} {command.get('version', '')}".rstrip())
    settings = [(key, json.dumps(value, ensure_ascii=False)) for key, value in changed_settings.items()]
    print_table(settings, "Settings (the rest have their defaults)")
    rows = [("version", "events", "time", "recent loss", "")]
    for item in run["versions"]:  # A version has no thousands separators, so that `rollback` accepts it.
        status = "promoted" if item["promoted"] else "held back" * item["held"]
        rows.append((str(item["version"]), item["events"], item["time"], item["recent_loss"], status))
    print_table(rows, "Versions")
    if kinds := run["columns"]:
        print("\nColumns")
    _print_kinds(kinds, _MAX_INSPECT_NAMES)
    if features := run["features"]:
        keys = [key for key in ("feature", "class", "weight", "importance") if key in features[0]]
        print_table([keys, *([feature.get(key) for key in keys] for feature in features)], "Top features")
    if run["survivors"] is not None:
        print(f"\nKept by the lasso: {len(run['survivors']):,}")
        _print_names("", run["survivors"], _MAX_INSPECT_NAMES)


def print_path(summary: Mapping[str, Any], output_directory: Path) -> None:
    """Print the models, features and terms of a fitted path."""
    fit = summary["path"]
    print(f"{summary['events']:,} events: {summary['learned']:,} fitted, {summary['rejected']:,} rejected")
    unit = "sizes" if fit["terms"] == "subsets" else "penalties"
    size = f"{fit['features']:,} features, {fit['penalties']:,} {unit}"
    print(f"{size}, {fit['loss']} loss, {_PATH_METHODS[fit['method']]}")
    for note in fit["notes"]:
        print(escape_controls(note))
    keys = [key for key in _PATH_HEADERS if key in fit["chosen"]]
    rows = [[title, *(fit[name][key] for key in keys)] for name, title in _PATH_MODELS.items() if name in fit]
    print_table([["", *map(_PATH_HEADERS.get, keys)], *rows], "Models")
    if holdout := fit.get("holdout"):
        deviance, explained = format_value(holdout["deviance"]), format_value(holdout["deviance_explained"])
        print(f"On {holdout['rows']:,} held-out rows: deviance {deviance}, explained {explained}")
    if features := fit["heaviest"]:
        print_table([list(features[0]), *(list(feature.values()) for feature in features)], "Top features")
    if fit["terms"] != "linear":
        print("\nColumns")
        for status, names in fit["columns"].items():
            _print_names(f"{status} ({len(names):,}): ", names, _MAX_PATH_NAMES)
    if fit["terms"] == "interactions":
        _print_interactions(fit["interactions"])
    print()
    _print_rejected_file(summary, output_directory)
    files = "path.csv, penalties.csv, coefficients.csv"
    from tidemill.store.locations import format_location

    location = format_location(output_directory)
    print(escape_controls(f"Saved in {location}: {files}. Next: tidemill report {location}"))


def _print_interactions(interactions: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        [" & ".join(item["pair"]), item["lambda"], "yes" * item["selected"], "yes" * item["clear"]]
        for item in interactions
    ]
    print_table([["pair", "enters at", "chosen", "clear"], *rows] if rows else [["none"]], "Interactions")
    if pairs := [item["pair"] for item in interactions if item["clear"]]:
        assignment = f"features.crosses={json.dumps(pairs, ensure_ascii=False)}"
        print(escape_controls(f"\nTo learn the clear ones online: --set {shlex.quote(assignment)}"))


def _print_rejected_file(summary: Mapping[str, Any], output_directory: Path) -> None:
    if summary["rejected"] and (path := output_directory / "rejected.jsonl").exists():
        print(escape_controls(f"The rejected records and the reasons are in {path}"))


def _print_kinds(kinds: Mapping[str, str], max_count: int) -> None:
    for kind in sorted(set(kinds.values())):
        _print_names(f"{kind}: ", [name for name in kinds if kinds[name] == kind], max_count)


def _print_names(prefix: str, names: Sequence[str], max_count: int) -> None:
    text = prefix + ", ".join(map(format_value, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more, which `inspect --json` lists"
    print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False))
