"""The dashboard: its JSON data and its self-contained HTML page."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from string import Template

import orjson

from tidemill.errors import TidemillError
from tidemill.monitor.dashboard_data import DashboardData, get_run_data, get_snapshot_data
from tidemill.monitor.health import check_health
from tidemill.runtime.frozen import FrozenRun
from tidemill.store.directory import JSON_OPTIONS
from tidemill.store.locations import format_location, is_url, open_directory

_ASSETS = files("tidemill.monitor") / "assets"
_SCRIPTS: tuple[str, ...] = ("components", "quality", "decisions", "features", "incidents", "operations")
_SCRIPTS += ("path", "loadings", "dashboard")
_STYLES = ("dashboard", "incidents")


def render_page(data: DashboardData | None = None) -> str:
    """Return an HTML page that shows `data` offline or, if it is None, polls `view.json`."""
    from plotly.offline import get_plotlyjs

    script = "\n".join((_ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    scripts = {"plotly": get_plotlyjs(), "script": script}
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in scripts.values())
    return Template((_ASSETS / "dashboard.html").read_text(encoding="utf-8")).substitute(
        scripts,
        # The Content Security Policy allows only these two scripts, so a feature name cannot inject one.
        allowed_scripts=" ".join(f"'sha256-{digest.decode()}'" for digest in digests),
        style="\n".join((_ASSETS / f"{name}.css").read_text(encoding="utf-8") for name in _STYLES),
        data=serialize_data(data, data["update_time"] if data else 0).decode().replace("<", "\\u003c"),
    )


def serialize_data(data: DashboardData | None, now: float) -> bytes:
    """Return `data` and its health at Unix time `now` as JSON, or `null` if `data` is None."""
    return orjson.dumps(data and {**data, "health": check_health(data, now), "now": now}, option=JSON_OPTIONS)


def write_report(run: FrozenRun, target: Path | None = None) -> Path | str:
    """Write the dashboard of `run` as one HTML file, by default report.html, and return its path."""
    return write_page(get_snapshot_data(run) | get_run_data(run), target or run.directory / "report.html")


def write_page(data: DashboardData, target: Path) -> Path | str:
    html = render_page(data)
    if is_url(target):
        with open_directory(target.parent).write_atomically(target.name) as file:
            file.write(html.encode())
        return format_location(target)
    try:
        target.write_text(html, encoding="utf-8")
    except OSError as error:
        raise TidemillError(
            f"Cannot write {target}: {error.strerror}. Name another file with --to."
        ) from error
    return target
