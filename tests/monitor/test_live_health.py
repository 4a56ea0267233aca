"""The dashboard of a run on a real broker, and of `serve` on that run's directory."""

import contextlib
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.kafka import topics
from tests.kafka.support import LiveRun, generate_records
from tests.monitor.support import (
    SHORT_DRIFT_WINDOW,
    TIMEOUT_SECONDS,
    assert_charts_have_data,
    assert_state,
    build_command,
    run_in_background,
    serve_run,
)
from tests.support import wait_until
from tidemill.api.jobs import execute_stream
from tidemill.errors import TidemillError
from tidemill.monitor.observer import Monitor
from tidemill.runtime.checkpoints import RunRequest
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.operations import MonitorSettings
from tidemill.store.snapshots import SnapshotStore


@pytest.fixture
def live(broker, topic, tmp_path):
    return LiveRun(broker, topic, tmp_path / "run", SHORT_DRIFT_WINDOW)


@contextlib.contextmanager
def run_with_monitor(live, *assignments):
    """Yield the monitor of a background run. Its fake clock makes it publish every update."""
    stop, request = threading.Event(), RunRequest(live.output_directory, live.build_settings(*assignments))
    monitor = Monitor(MonitorSettings(port=0), live.output_directory, itertools.count(step=10).__next__)
    with monitor, ThreadPoolExecutor(1) as executor:
        inputs = live.broker.address, live.topic, live.label_topic
        future = executor.submit(execute_stream, request, *inputs, observers=[monitor], stop=stop)
        try:
            yield monitor
        finally:
            stop.set()
            future.result()


def test_lag_panel_shows_the_backlog_draining(page, live):
    live.write(generate_records(3000))
    with run_with_monitor(live, "engine.batch_size=10") as monitor:
        page.goto(monitor.url)
        expect(page.locator("#version")).to_contain_text("version 3,000")
        expect(page.locator(".check", has_text="Events/s")).to_contain_text("lag 0")
        assert_charts_have_data(page, "lag", "throughput")
        lags = page.locator("#lag .js-plotly-plot").evaluate(
            "(chart) => chart.data[0].y.filter(Number.isFinite)"
        )
        page.goto("about:blank")
    assert lags == sorted(lags, reverse=True)
    assert 3000 >= lags[0] > lags[-1] == 0


def test_banner_shows_a_label_outage_until_the_labels_arrive(page, live):
    live = dataclasses.replace(live, label_topic=f"{live.topic}-labels")
    records = generate_records(4000)
    labels = [{"id": record["id"], "time": record["time"], "y": record.pop("y")} for record in records]
    live.write(records)
    topics.write_values(live.broker, live.label_topic, labels[:2000], 1)
    with run_with_monitor(live, "labels.window=10s", "labels.default=0") as monitor:
        assert_state(page, monitor.url, "no_labels", "No labels", "Events arrive, but labels have stopped.")
        expect(page.locator(".check.critical", has_text="Pending")).to_contain_text("label outage")
        expect(page.locator("#join")).to_contain_text("windows are held open")
        topics.write_values(live.broker, live.label_topic, labels[2000:], 1)
        expect(page.locator("#status.critical")).to_have_count(0)
        page.goto("about:blank")


def test_serve_notices_that_the_run_was_killed(page, live, tmp_path):
    live.write(generate_records(3000))
    command = build_command(
        *live.build_arguments("--set=engine.snapshot_every=1000", "--set=features.bits=10")
    )
    store = SnapshotStore(live.output_directory)
    with run_in_background(command, tmp_path / "run.log") as process:
        wait_until(lambda: any(header.version == 3000 for header in store.list_headers()), TIMEOUT_SECONDS)
        with serve_run(ModelReloader(live.output_directory)) as url:
            assert_state(page, url, "healthy", "Healthy", "below the base rate")
            process.kill()
            assert_state(page, url, "not_running", "Not running", "No process is running this run")
            expect(page.locator("#mode")).to_have_text("Not running")
            page.goto("about:blank")


def test_serve_notices_that_the_run_was_taken_over(page, live):
    live.write(generate_records(100))
    with live.run_in_background() as replaced:
        live.wait_for_predictions(100, replaced)
        live.derive_run("successor", "kafka.take_over=true").run()
        live.write(generate_records(100, 100))
        with pytest.raises(TidemillError, match="taken over"):
            replaced.result(TIMEOUT_SECONDS)
    with serve_run(ModelReloader(live.output_directory)) as url:
        assert_state(page, url, "not_running", "Not running", "has taken over")
        page.goto("about:blank")
