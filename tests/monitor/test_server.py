"""The monitoring server: access control, probes and health status."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.monitor.support import SHORT_DRIFT_WINDOW, http_get
from tests.runtime.support import create_settings, generate_events
from tests.support import run_replay
from tidemill.commands import SetLearning
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError, UsageError
from tidemill.monitor import dashboard_data, server
from tidemill.monitor.dashboard import write_report
from tidemill.monitor.health import check_health
from tidemill.monitor.observer import THROUGHPUT_HISTORY_LENGTH, Monitor
from tidemill.monitor.prometheus import MAX_DRIFT_SCORES
from tidemill.monitor.server import PortUnavailableError, open_listener
from tidemill.protocols import RunStatus, SourceProgress
from tidemill.runtime.frozen import FrozenRun
from tidemill.settings.operations import MonitorSettings
from tidemill.sources.files import FileSource
from tidemill.steps import Step
from tidemill.store.run_state import STALL_SECONDS


class MonitoredEngine:
    """An engine with a monitor, and a fake clock that advances one second per `update_monitor`."""

    def __init__(self, run_directory):
        self.run_directory, self.now = run_directory, 0.0
        self.engine = Engine(create_settings(*SHORT_DRIFT_WINDOW))
        self.monitor = Monitor(MonitorSettings(port=0), run_directory, lambda: self.now)

    def process_events(self, frame):
        frame.to_csv(self.run_directory / "events.csv", index=False)
        for batch, _ in FileSource([str(self.run_directory / "events.csv")], self.engine.settings):
            self.engine.process_step(Step(events=batch))

    def update_monitor(self, lag=None):
        self.now += 1
        self.monitor.update(RunStatus(self.engine, SourceProgress(lag=lag)))
        return check_health(self.monitor.data, time.time())

    def get_path(self, path, **options):
        return http_get(self.monitor.url + path, **options)


@pytest.fixture
def monitored(tmp_path, monkeypatch):
    monkeypatch.delenv("TIDEMILL_TOKEN", raising=False)
    return MonitoredEngine(tmp_path)


def test_server_listens_on_loopback_and_rejects_other_host_headers(monitored):
    with monitored.monitor:
        assert monitored.monitor.url.startswith("http://127.0.0.1:")
        assert monitored.get_path("view.json", headers={"Host": "localhost:1"}).status_code == 200
        assert monitored.get_path("view.json", headers={"Host": "other.example"}).status_code == 400


def test_a_waiting_request_gets_the_final_data_as_soon_as_the_run_ends(monitored, monkeypatch):
    monkeypatch.setattr(server, "_POLL_SECONDS", 600)
    with ThreadPoolExecutor(1) as executor, monitored.monitor:
        monitored.update_monitor()
        assert monitored.get_path("view.json").json()["mode"] == "live"
        response = executor.submit(monitored.get_path, "view.json?wait")
        assert not wait([response], timeout=0.3).done
        monitored.monitor.update(RunStatus(monitored.engine, SourceProgress(), is_final=True))
        assert response.result().json()["mode"] == "finished"


def test_non_loopback_host_requires_a_token(monitored):
    with pytest.raises(UsageError, match="TIDEMILL_TOKEN"):
        open_listener("0.0.0.0", 0)


def test_token_is_required_except_for_probes(monitored, monkeypatch):
    monkeypatch.setenv("TIDEMILL_TOKEN", "sesame")
    with monitored.monitor:
        monitored.update_monitor()
        for path in ("", "view.json", "metrics"):
            for invalid_header in ("", "Bearer sesam", "Bearer", "Basic sesame"):
                assert monitored.get_path(path, headers={"Authorization": invalid_header}).status_code == 401
            assert monitored.get_path(path, auth=("anyone", "sesame")).status_code == 200
            response = monitored.get_path(path, headers={"Authorization": "Bearer sesame"})
            assert response.status_code == 200
            assert "sesame" not in response.text
        assert [monitored.get_path(path).status_code for path in ("healthz", "readyz")] == [200, 200]


def test_explicit_port_in_use_raises_without_fallback(tmp_path):
    with open_listener("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(PortUnavailableError, match=str(port)),
            Monitor(MonitorSettings(port=port), tmp_path),
        ):
            pass


def test_probes_report_startup_and_stalls(monitored):
    def get_status_codes():
        return [monitored.get_path(path).status_code for path in ("healthz", "readyz")]

    with monitored.monitor:
        assert get_status_codes() == [200, 503]
        monitored.update_monitor()
        assert get_status_codes() == [200, 200]
        monitored.monitor.data["update_time"] -= STALL_SECONDS + 1
        assert get_status_codes() == [503, 503]
        assert monitored.get_path("view.json").json()["health"]["status"] == "Unhealthy"


def test_status_reflects_model_quality(monitored):
    assert monitored.update_monitor()["status"] == "Warming up"
    monitored.process_events(generate_events(3000))
    assert monitored.update_monitor()["status"] == "Healthy"
    monitored.engine.process_step(Step(commands=[SetLearning(id=1, kind="pause")]))
    assert "paused" in monitored.update_monitor()["reason"]
    monitored.process_events(generate_events(6000, seed=1, flipped=True))
    health = monitored.update_monitor()
    assert health["status"] == "Unhealthy"
    assert "above the base rate" in health["reason"]


def test_random_labels_are_not_reported_as_healthy(monitored):
    monitored.process_events(generate_events(3000).assign(y=generate_events(3000, seed=1)["y"]))
    assert monitored.update_monitor()["status"] != "Healthy"


def test_rejections_and_lag_degrade_the_status_and_old_rejections_expire(monitored):
    monitored.update_monitor()
    monitored.process_events(
        generate_events(3000).assign(y=lambda frame: frame["y"].mask(frame.index % 10 == 9, 2))
    )
    assert "10% of records are rejected" in monitored.update_monitor()["reason"]
    assert "behind" in monitored.update_monitor(lag=10**7)["reason"]
    for _ in range(300):
        health = monitored.update_monitor(lag=0)
    assert health["status"] == "Healthy"


def test_lag_without_progress_is_not_healthy(monitored):
    monitored.process_events(generate_events(3000))
    for _ in range(100):
        health = monitored.update_monitor(lag=5000)
    assert "none is being read" in health["reason"]


def test_throughput_history_and_label_cardinality_are_bounded(monitored):
    frame = generate_events(12_000)
    monitored.process_events(frame.assign(**{f"{'long' * 30}{index}": frame["x"] for index in range(60)}))
    with monitored.monitor:
        monitored.update_monitor()
        lines = monitored.get_path("metrics").text.splitlines()
    scores = [line.rpartition(" ")[0] for line in lines if line.startswith("tidemill_drift_score{")]
    assert len(set(scores)) == len(scores) == MAX_DRIFT_SCORES
    assert max(map(len, scores)) < 140
    monitored.engine = Engine(create_settings())
    for _ in range(THROUGHPUT_HISTORY_LENGTH + 5):
        monitored.update_monitor()
    assert len(monitored.monitor.data["throughput_history"]) == THROUGHPUT_HISTORY_LENGTH


def test_monitoring_error_is_logged_once_and_does_not_stop_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dashboard_data, "get_overview", lambda run, directory: 1 / 0)
    generate_events(500).to_csv(tmp_path / "events.csv", index=False)
    assert (
        run_replay(tmp_path / "events.csv", tmp_path / "run", create_settings("monitor.port=0"))["learned"]
        == 500
    )
    assert caplog.text.count("could not be updated") == 1


def test_report_errors_name_the_invalid_path(tmp_path):
    with pytest.raises(TidemillError, match="nowhere"):
        write_report(FrozenRun(tmp_path / "nowhere"))
    generate_events(50).to_csv(tmp_path / "events.csv", index=False)
    run_replay(tmp_path / "events.csv", tmp_path / "run", create_settings())
    with pytest.raises(TidemillError, match="--to"):
        write_report(FrozenRun(tmp_path / "run"), tmp_path / "nowhere" / "report.html")
