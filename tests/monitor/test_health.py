"""Each health state, as Chromium, Prometheus and the terminal show it."""

import os
import signal
import time

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.monitor.support import (
    assert_no_markup_or_undefined_text,
    assert_state,
    http_get,
    parse_samples,
    serve_run,
)
from tests.runtime.support import create_settings, generate_events, write_events
from tests.support import run_replay
from tidemill.cli.terminal import print_inspection, print_summary
from tidemill.errors import RunInterruptedError, UsageError
from tidemill.monitor.dashboard import write_report
from tidemill.monitor.findings import get_label_gap
from tidemill.monitor.observer import Monitor
from tidemill.runtime.frozen import FrozenRun, inspect_run
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.operations import MonitorSettings
from tidemill.store.directory import LOCK_FILE, RunDirectory
from tidemill.store.run_state import STALL_SECONDS, STATE_FILE, read_run_state
from tidemill.store.snapshots import SnapshotStore


@pytest.fixture
def learn(tmp_path):
    """A function that resumes the run in `tmp_path/run` with one more file, and returns the summary."""
    paths = []

    def replay_next_file(frame, *assignments, **options):
        paths.append(tmp_path / f"{len(paths)}.parquet")
        frame.to_parquet(paths[-1], index=False)
        return run_replay(paths, tmp_path / "run", create_settings(*assignments), **options)

    return replay_next_file


def generate_stream(name):
    clean, later = generate_events(20_000), generate_events(5000, seed=1)
    return {
        "clean": clean,
        "short": clean[:100],
        "before the drift reference": clean[:3000],
        "random labels": clean.assign(y=generate_events(20_000, seed=2)["y"]),
        "repeated ids": clean.assign(id=clean.index % 19_000),
        "mostly rejected": clean.assign(y=clean["y"].where(clean.index % 5 == 0, 2)),
        "labels stop": pd.concat([clean, later.assign(y=None).astype({"y": float})]),
        "one class": pd.concat([clean, later[:300].assign(y=1)]),
    }[name]


@pytest.mark.parametrize(
    ("stream", "assignments", "state", "status", "reason"),
    [
        ("clean", [], "healthy", "Healthy", "below the base rate"),
        ("clean", ["drift.enabled=false"], "not_checked", "Drift not checked", "drift.enabled is false"),
        ("before the drift reference", [], "not_checked", "Drift not checked", "reference windows"),
        ("short", [], "warming_up", "Warming up", "evaluation needs 200"),
        ("random labels", [], "degraded", "Degraded", "not significantly below"),
        ("repeated ids", ["data.id=id"], "degraded", "Degraded", "1,000 events repeat an earlier data.id"),
        ("mostly rejected", [], "unhealthy", "Unhealthy", "80% of records are rejected"),
        ("labels stop", [], "no_labels", "No labels", "The last 5,000 events had no valid label"),
        ("one class", [], "one_class", "One class", "labels are all of class 1"),
    ],
)
def test_page_and_metrics_agree_on_the_state(
    page, learn, tmp_path, capsys, stream, assignments, state, status, reason
):
    with Monitor(MonitorSettings(port=0), tmp_path) as monitor:
        summary = learn(generate_stream(stream), *assignments, observers=[monitor])
        assert_state(page, monitor.url, state, status, reason)
        assert_no_markup_or_undefined_text(page)
        if state == "not_checked":
            expect(page.locator(".check.waiting", has_text="Drift")).to_contain_text("not checked")
            assert "0 open" not in page.locator("#checks").inner_text()
        page.goto("about:blank")
    if stream in ("labels stop", "one class", "repeated ids"):
        print_summary(summary)
        assert reason in capsys.readouterr().out


def test_label_gap_allows_for_sparse_labels_and_closes_with_the_next_label(learn):
    frame = generate_events(60_000)
    sparse = frame.assign(y=frame["y"].where(frame.index % 2000 == 0))
    summary = learn(sparse, "engine.batch_size=777")
    assert (summary["events_since_label"], get_label_gap(summary)) == (1999, 0)
    assert get_label_gap(learn(sparse.assign(y=float("nan")), "engine.batch_size=777")) == 61_999
    assert "events_since_label" not in learn(frame[:1], "engine.batch_size=777")


def test_replay_stopped_by_sigterm_is_stopped_until_it_is_resumed(page, tmp_path):
    class SignalSender:
        def update(self, status):
            if status.run.event_count >= 1000 and not status.is_final:
                os.kill(os.getpid(), signal.SIGTERM)

    events, run_directory = write_events(tmp_path / "events.csv", 20_000), tmp_path / "run"
    with Monitor(MonitorSettings(port=0), tmp_path) as monitor:
        with pytest.raises(RunInterruptedError):
            observers = [monitor, SignalSender()]
            run_replay(events, run_directory, create_settings(), observers=observers, events_per_second=2000)
        assert_state(page, monitor.url, "stopped", "Stopped", "% of its input")
        expect(page.locator("#mode")).to_contain_text("Stopped · ")
        page.goto(write_report(FrozenRun(run_directory)).as_uri())
    expect(page.locator("#status strong")).to_have_text("Stopped")
    expect(page.locator("#mode")).to_contain_text("Stopped · ")

    run_replay(events, run_directory, create_settings())
    with pytest.raises(UsageError):  # A command that never starts the run does not change its state.
        run_replay(events, run_directory, create_settings("features.bits=11"))
    page.goto(write_report(FrozenRun(run_directory)).as_uri())
    expect(page.locator("#status strong")).to_have_text("Healthy")
    expect(page.locator("#mode")).to_have_text("Finished")


def test_missing_heartbeat_is_a_stall(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_json(STATE_FILE, {"phase": "running"})
    with directory.lock(LOCK_FILE, 1):
        assert read_run_state(directory).phase == "running"
        os.utime(tmp_path / STATE_FILE, (0, time.time() - STALL_SECONDS - 1))
        assert read_run_state(directory).phase == "stalled"
    assert read_run_state(directory).phase == "killed"


def test_held_back_snapshot_is_named_by_serve_the_report_and_the_terminal(
    page, learn, tmp_path, caplog, capsys
):
    learn(generate_events(20_000))
    run_directory, reloader = tmp_path / "run", ModelReloader(tmp_path / "run")
    with serve_run(reloader) as url:
        assert_state(page, url, "healthy", "Healthy", "No drift incident")
        summary = learn(generate_events(300, seed=1).assign(y=1))
        caplog.clear()
        reloader.reload_model()
        reason = "Version 20300 is held back and version 20000 stays promoted: it has learned"
        assert caplog.text.count(reason) == 1
        assert_state(page, url, "held_back", "Held back", reason)
        page.goto(write_report(FrozenRun(run_directory)).as_uri())
    expect(page.locator("#status")).to_contain_text(f"Held back{reason}")
    print_summary(summary, run_directory)
    print_inspection(inspect_run(run_directory), {})
    assert capsys.readouterr().out.count(reason) == 2


def test_terminal_and_metrics_have_frozen_metrics_and_the_warmup(learn, tmp_path, capsys):
    with Monitor(MonitorSettings(port=0), tmp_path) as monitor:
        summary = learn(generate_events(5000), observers=[monitor])
        samples = parse_samples(http_get(f"{monitor.url}metrics").text)
    assert samples["tidemill_loss", "frozen_overall"] == summary["frozen"]["loss"]
    assert samples["tidemill_warmup_events",] == 1
    print_summary(summary)
    _, headings, losses, *rest = capsys.readouterr().out.splitlines()
    assert (headings.split()[-1], losses.split()[-1]) == ("frozen", f"{summary['frozen']['loss']:.4g}")
    assert "leave out the warm-up: 1 scored" in rest[-1]


def test_metrics_after_a_rollback_are_those_of_the_restored_model(learn, tmp_path):
    run_directory, clean = tmp_path / "run", learn(generate_events(10_500))
    degraded = learn(generate_events(6000, seed=1).assign(y=generate_events(6000, seed=2)["y"]))
    assert degraded["recent"]["loss"] > 1.1 * clean["recent"]["loss"]
    SnapshotStore(run_directory).request_rollback(10_500)
    restored = run_replay(sorted(tmp_path.glob("*.parquet")), run_directory, create_settings())
    assert restored["recent"] == clean["recent"]
    assert (restored["judged"], restored["loss"]) == (degraded["judged"], pytest.approx(degraded["loss"]))
    inspection = inspect_run(run_directory)
    assert inspection["metrics"] == clean
    assert inspection["versions"][-1]["recent_loss"] == clean["recent"]["loss"]
