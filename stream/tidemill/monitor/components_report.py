"""The report of `tidemill components`."""

from pathlib import Path

from tidemill.monitor.dashboard import write_page
from tidemill.steps import JsonObject
from tidemill.store.directory import RunDirectory


def write_components_report(directory: Path, summary: JsonObject, target: Path | None = None) -> Path | str:
    """Write the page of `summary`, by default as report.html in `directory`, and return its path."""
    saved_at = RunDirectory(directory).get_modification_time("summary.json")
    data = {
        "name": directory.resolve().name,
        "model": summary["components"]["method"],
        "version": summary["learned"],
        "mode": "snapshot",
        "update_time": saved_at,
        "last_snapshot": saved_at,
        "summary": {key: summary[key] for key in ("events", "learned", "rejected")},
        "components": summary["components"],
    }
    return write_page(data, target or directory / "report.html")
