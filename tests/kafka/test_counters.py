"""Prometheus counters across a recovery, which returns the engine to its last snapshot."""

from tests.runtime.support import create_settings, write_events
from tests.support import run_replay
from tidemill.monitor.dashboard_data import get_run_data, get_snapshot_data
from tidemill.monitor.prometheus import RunCollector
from tidemill.runtime.frozen import FrozenRun


def test_a_counter_never_decreases_within_a_process(tmp_path):
    run_replay(
        write_events(tmp_path / "events.csv", 300),
        tmp_path / "run",
        create_settings("engine.snapshot_every=100"),
    )
    runs = (FrozenRun(tmp_path / "run", version) for version in (200, 100, 300))
    collector = RunCollector((get_snapshot_data(run) | get_run_data(run) for run in runs).__next__)
    scrapes = [{family.name: family.samples[0].value for family in collector.collect()} for _ in range(3)]
    assert [scrape["tidemill_events"] for scrape in scrapes] == [200, 200, 300]
    assert [scrape["tidemill_model_version"] for scrape in scrapes] == [200, 100, 300]
