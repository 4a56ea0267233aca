"""`tidemill demo`: a throttled replay of flights or transactions with late labels, on a live dashboard."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
import webbrowser
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow import parquet

from tidemill.api.jobs import execute_replay, start_monitor
from tidemill.cli.progress import show_progress
from tidemill.cli.terminal import escape_controls, print_summary
from tidemill.cli.transactions import simulate_transactions
from tidemill.concurrency import handle_stop_signals
from tidemill.errors import RunInterruptedError
from tidemill.monitor.dashboard import write_report
from tidemill.runtime.checkpoints import RunRequest
from tidemill.runtime.frozen import FrozenRun
from tidemill.settings import Settings
from tidemill.settings.loading import combine_settings
from tidemill.settings.operations import MonitorSettings
from tidemill.settings.stored import merge_settings
from tidemill.store.locations import is_url

log = logging.getLogger(__name__)

_COMMON_SETTINGS: dict[str, Any] = {
    "data.label": "label",
    "data.id": "id",
    "data.time": "time",
    "labels.default": 0,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "flights": {
        "labels.window": "12h",
        "aggregates.keys": ["origin", "carrier", "dest", []],
        "aggregates.half_lives": "2h,1d,7d",
    },
    "fraud": {
        "labels.window": "7d",
        "aggregates.keys": "card,merchant",
        "aggregates.values": "amount",
        "evaluation.alert_rate": 0.01,
    },
}


class _Inputs(NamedTuple):
    events: str
    labels: str
    description: str


def _get_inputs(scenario: str, directory: Path) -> _Inputs:
    """Return the shipped flights, or write the transactions beside the run's `directory`."""
    if scenario == "flights":
        paths = (
            str(files("tidemill") / "replay_data" / f"{name}.parquet")
            for name in ("flights", "flight_labels")
        )
        return _Inputs(next(paths), next(paths), "flights from New York in 2013 arrive over 15 minutes late")
    # Input files are read from disk.
    target = Path(
        tempfile.mkdtemp(prefix="tidemill-") if is_url(directory) else f"{directory.resolve()}-input"
    )
    events, labels = (target / f"{name}.parquet" for name in ("transactions", "chargebacks"))
    if not labels.exists():
        events.parent.mkdir(parents=True, exist_ok=True)
        for table, path in zip(simulate_transactions(), (events, labels), strict=True):
            parquet.write_table(table, path)
    return _Inputs(str(events), str(labels), "simulated card transactions are charged back")


def replay_scenario(
    scenario: str,
    settings: Settings,
    directory: Path | None,
    seconds: float,
    *,
    open_browser: bool,
    keep_serving: bool,
) -> None:
    """Replay the events of `scenario` into `directory`, or a temporary one, taking about `seconds`."""
    directory = directory or Path(tempfile.mkdtemp(prefix="tidemill-")) / scenario
    path, labels, description = _get_inputs(scenario, directory)
    row_count = parquet.read_metadata(path).num_rows
    log.info("Predicting which of %s %s.", f"{row_count:,}", description)
    settings = merge_settings(combine_settings(None, _COMMON_SETTINGS | _SETTINGS[scenario], {}), settings)
    # The dashboard starts before the replay and may outlast it, so the replay serves none of its own.
    request = RunRequest(directory, settings.model_copy(update={"monitor": MonitorSettings(port="off")}))
    with start_monitor(settings, directory, is_live=True) as monitors:
        # With no display, Python would start a text browser, which cannot draw the charts.
        has_display = sys.platform != "linux" or any(
            map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
        )
        if open_browser and monitors and has_display:  # Some browsers block until they are closed.
            threading.Thread(target=webbrowser.open, args=(monitors[0].url,), daemon=True).start()
        with contextlib.suppress(RunInterruptedError), show_progress() as progress:
            execute_replay(
                request, [path], [labels], [*monitors, progress], events_per_second=row_count / seconds
            )
        run = FrozenRun(directory)
        print_summary(run.get_summary(), directory)
        print(escape_controls(f"The dashboard is kept as {write_report(run)}"), flush=True)
        if keep_serving and monitors:
            with handle_stop_signals() as stop:
                log.info("The dashboard stays at %s until Ctrl-C.", monitors[0].url)
                stop.wait()
