"""Shared helpers of the monitoring tests."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.runtime.support import generate_events
from tests.support import wait_until
from tidemill.monitor.server import get_url, open_listener, serve_in_background
from tidemill.serving.app import build_app
from tidemill.settings.operations import ServeSettings

DOCKER = Path(__file__).parents[2] / "docker"
TIMEOUT_SECONDS = 240
SHORT_DRIFT_WINDOW = ("drift.window=250", "drift.watched=1")
"""Ends the drift monitor's warm-up within 3,000 events."""

SCRIPT = "<script>alert(1)</script>"
MARKUP = '<b>&amp;"%{x}$data\\'
IMAGE = "<img src=x onerror=alert(2)>"

# For each chart of a panel, the number of points in its longest trace that Plotly has drawn.
COUNT_POINTS_SCRIPT = """(charts) => charts.map((chart) => chart.querySelector('.trace, .hm')
    ? Math.max(...chart.data.map(({y, z}) => (y ?? z.flat()).filter(Number.isFinite).length)) : 0)"""


def find_executable(name):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail it in CI."""
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Put {name} on the PATH to run this test.")


def http_get(url, **options):
    return httpx.get(url, trust_env=False, timeout=TIMEOUT_SECONDS, **options)


def build_command(*arguments):
    return [sys.executable, "-m", "tidemill", *map(str, arguments)]


@contextlib.contextmanager
def run_in_background(command, log, **options):
    """Run `command` with its output in the file `log`, which is printed for a failed test."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def wait_for_dashboard_url(process, log):
    def search_log():
        has_ended = process.poll() is not None
        match = re.search(r"Dashboard: (\S+)\n", log.read_text())
        assert match or not has_ended
        return match

    return wait_until(search_log, TIMEOUT_SECONDS)[1]


def generate_markup_events(count, shift_row=None):
    """Return `count` events with markup in names and values. Column `SCRIPT` shifts at `shift_row`."""
    frame = generate_events(count).rename(columns={"x": SCRIPT}).replace({"west": IMAGE})
    frame[MARKUP] = (frame["y"] + np.random.default_rng(1).normal(size=count)).round(3)
    if shift_row:
        frame.loc[shift_row:, SCRIPT] += 2
    return frame


def assert_charts_have_data(page, *panels):
    for panel in panels:
        charts = page.locator(f"#{panel} .js-plotly-plot")
        expect(charts.first).to_be_visible()
        assert min(charts.evaluate_all(COUNT_POINTS_SCRIPT)) >= 2, panel


def assert_no_markup_or_undefined_text(page):
    assert page.locator("main :is(script, img, b), header :is(script, img, b)").count() == 0
    text = page.locator("main").inner_text()
    assert [word for word in ("undefined", "NaN", "null", "[object") if word in text] == []


def parse_samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@contextlib.contextmanager
def serve_run(reloader):
    reloader.reload_model()
    listener = open_listener("127.0.0.1", 0)
    with serve_in_background(build_app(reloader, ServeSettings()), listener):
        yield get_url(listener)


def assert_state(page, url, state, status, reason):
    """Open `url` in `page`, and wait for its banner. Then check that /metrics has the same `state`."""
    page.goto(url)
    expect(page.locator("#status strong")).to_have_text(status)
    expect(page.locator("#status")).to_contain_text(reason)
    samples = parse_samples(http_get(f"{url}metrics").text)
    assert [key[1] for key, value in samples.items() if key[0] == "tidemill_health_state" and value] == [
        state
    ]
    assert samples["tidemill_health_condition", state] == 1
