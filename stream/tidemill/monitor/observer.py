"""Serves the dashboard and the Prometheus metrics of a running job."""

import collections
import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from prometheus_client import CollectorRegistry, Histogram
from starlette.applications import Starlette

from tidemill.monitor import dashboard_data
from tidemill.monitor.dashboard_data import DashboardData
from tidemill.monitor.server import (
    PortUnavailableError,
    create_monitor_routes,
    get_url,
    open_listener,
    serve_in_background,
)
from tidemill.protocols import RunReader, RunStatus
from tidemill.settings.operations import DEFAULT_MONITOR_PORT, MonitorSettings
from tidemill.steps import JsonObject
from tidemill.store.run_state import RunState

log = logging.getLogger(__name__)

THROUGHPUT_HISTORY_LENGTH = 900
_PAGE_POLL_SECONDS = 5
"""An upper bound on the polling interval of an open page."""
_MAX_TIME_FRACTION = 0.003
"""Events wait while data is computed. At 1%, that would determine the 99th percentile of their latency."""
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class _CachedSection:
    """Part of the data, recomputed at most every `ttl_seconds` and within a fraction of the engine's time."""

    def __init__(self, compute: Callable[[RunReader], DashboardData], ttl_seconds: float) -> None:
        self._compute, self._ttl_seconds = compute, ttl_seconds
        self.expires_at = -math.inf
        self.data: DashboardData = {}

    def refresh(self, run: RunReader, now: float) -> None:
        started_at = time.thread_time()
        # The first call includes imports and compilation, so it does not predict later ones.
        is_first, self.data = not self.data, self._compute(run)
        cpu_seconds = 0 if is_first else time.thread_time() - started_at
        self.expires_at = now + max(self._ttl_seconds, cpu_seconds / _MAX_TIME_FRACTION)


class Monitor:
    """An observer that runs an HTTP server while its `with` block lasts. The server reads only `data`."""

    def __init__(
        self, settings: MonitorSettings, directory: Path, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.data: DashboardData | None = None
        self.url = ""
        self._settings, self._directory, self._clock = settings, directory, clock
        self._sections = [
            _CachedSection(dashboard_data.get_charts, 1),
            _CachedSection(dashboard_data.get_feature_effects, 5),
            _CachedSection(dashboard_data.count_nonzeros, 5),
        ]
        self._throughput_history: collections.deque[JsonObject] = collections.deque(
            maxlen=THROUGHPUT_HISTORY_LENGTH
        )
        self._published_at = self._requested_at = -math.inf
        self._final_data_requested = threading.Event()
        self._has_failed = False
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "tidemill_latency_seconds",
            "Time from reading a step's events to writing its output.",
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        listener = self._open_listener()
        self.url = get_url(listener)
        app = Starlette(routes=create_monitor_routes(lambda: self.data, self._registry, self._record_request))
        self._exit_stack.enter_context(serve_in_background(app, listener))
        log.info("Dashboard: %s", self.url)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            # An open page would report a closed connection as a failure, so it gets the final data first.
            is_page_open = self._clock() < self._requested_at + _PAGE_POLL_SECONDS
            if self.data and self.data["mode"] == "finished" and is_page_open:
                self._final_data_requested.wait(_PAGE_POLL_SECONDS)

    def update(self, status: RunStatus) -> None:
        for latency in status.latencies:
            self._latency.observe(latency)
        now = self._clock()
        if now < self._published_at + 1 and not status.is_final:
            return
        try:
            self.data = self._compute_data(status, now)
        except Exception:
            # A monitoring error must not stop the run. The data goes stale, which in time fails /healthz.
            if not self._has_failed:
                log.exception("The dashboard and /metrics could not be updated.")
            self._has_failed = True
        self._published_at = now

    def _record_request(self, data: DashboardData | None) -> None:
        self._requested_at = self._clock()
        if data and data["mode"] == "finished":
            self._final_data_requested.set()

    def _open_listener(self) -> socket.socket:
        host, port = self._settings.host, self._settings.port
        if isinstance(port, int):
            return open_listener(host, port)
        try:
            return open_listener(host, DEFAULT_MONITOR_PORT)
        except PortUnavailableError:
            listener = open_listener(host, 0)
            log.warning("Port %d is taken, so the dashboard and /metrics use another.", DEFAULT_MONITOR_PORT)
            return listener

    def _compute_data(self, status: RunStatus, now: float) -> DashboardData:
        data = dashboard_data.get_overview(status.run, self._directory)
        # Events wait meanwhile, so an update refreshes at most one section, except the first and the last.
        oldest = min(self._sections, key=lambda section: section.expires_at)
        for section in self._sections:
            if status.is_final or not section.data or (section is oldest and now >= section.expires_at):
                section.refresh(status.run, now)
            data |= section.data
        data |= {
            "mode": "finished" if status.is_final else "live",
            "update_time": time.time(),
            "last_snapshot": status.last_snapshot_time,
            "run_state": RunState.from_progress(status.progress, is_final=status.is_final)._asdict(),
            "hold_reason": status.hold_reason,
            "lag": status.progress.lag,
        }
        if self.data and not status.is_final:
            self._throughput_history.append(_compute_throughput(self.data, data, now - self._published_at))
        return data | {"throughput_history": list(self._throughput_history)}


def _compute_throughput(before: DashboardData, after: DashboardData, seconds: float) -> JsonObject:
    """Counts can decrease, when a run returns to its last snapshot."""
    counts = {
        name: max(after["summary"][name] - before["summary"][name], 0) for name in ("events", "rejected")
    }
    return {"time": after["update_time"], "seconds": seconds, "lag": after["lag"], **counts}
