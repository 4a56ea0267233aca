"""A real Prometheus, with the shipped configuration, scrapes a live run on a real broker."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.broker import find_free_ports
from tests.monitor.support import (
    DOCKER,
    MARKUP,
    SCRIPT,
    TIMEOUT_SECONDS,
    build_command,
    find_executable,
    generate_markup_events,
    http_get,
    parse_samples,
    run_in_background,
    wait_for_dashboard_url,
)
from tests.support import wait_until
from tidemill.kafka.file_producer import produce_files
from tidemill.settings import Settings

TOKEN = "a-token-for-the-tests"
EVENT_COUNT, PENDING_COUNT = 30_000, 500
ALERTS = DOCKER / "prometheus" / "alerts.yml"
GRAFANA = json.loads((DOCKER / "grafana" / "dashboards" / "tidemill.json").read_text())


def run_promtool(*arguments, **options):
    result = subprocess.run(
        [find_executable("promtool"), *arguments], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def live(broker, tmp_path_factory):
    """A run with late labels and a bad record, whose drift incident is still open."""
    directory, topic = tmp_path_factory.mktemp("live"), "monitored"
    frame = generate_markup_events(EVENT_COUNT, shift_row=EVENT_COUNT - 8000)
    frame["id"], frame["time"] = frame.index, time.time() - 60 + frame.index / 1000
    frame.loc[EVENT_COUNT - PENDING_COUNT :, "time"] += 3600
    frame.drop(columns="y").to_json(directory / "events.jsonl", orient="records", lines=True)
    frame[["id", "time", "y"]][:-PENDING_COUNT].to_csv(directory / "labels.csv", index=False)
    with (directory / "events.jsonl").open("a") as file:
        file.write("{bad\n")

    def send(file, target_topic):
        produce_files([str(directory / file)], broker.address, target_topic, Settings(), None, None)

    send("events.jsonl", topic)
    send("labels.csv", f"{topic}-labels")
    settings = ["data.id=id", "data.time=time", "labels.window=1s", "labels.default=skip", "monitor.port=0"]
    settings += ["challengers.flat.l1=10"]
    command = build_command(
        "run", "--brokers", broker.address, "--topic", topic, "--labels", f"{topic}-labels"
    )
    command += ["--label", "y", "--out", directory / "run", *(f"--set={each}" for each in settings)]
    with run_in_background(
        command, directory / "run.log", env=os.environ | {"TIDEMILL_TOKEN": TOKEN}
    ) as process:
        url = wait_for_dashboard_url(process, directory / "run.log")

        def get_metrics():
            assert process.poll() is None
            return http_get(f"{url}metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text

        wait_until(
            lambda: parse_samples(get_metrics()).get(("tidemill_events_total",)) == EVENT_COUNT + 1,
            TIMEOUT_SECONDS,
        )
        wait_until(
            lambda: parse_samples(get_metrics())["tidemill_learned_total",] > EVENT_COUNT / 2, TIMEOUT_SECONDS
        )
        wait_until(
            lambda: ("tidemill_drift_incident_feature", SCRIPT) in parse_samples(get_metrics()),
            TIMEOUT_SECONDS,
        )
        yield SimpleNamespace(
            url=url, directory=directory, get_metrics=get_metrics, send=lambda file: send(file, topic)
        )


@pytest.fixture(scope="module")
def prometheus(live):
    """A function that calls the Prometheus API. Only the target, token file and intervals are overridden."""
    config = yaml.safe_load((DOCKER / "prometheus" / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(config["global"], "500ms")
    config["rule_files"] = [str(ALERTS.with_name(name)) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [live.url.split("/")[2]]}]
    job["authorization"]["credentials_file"] = "token"
    (live.directory / "token").write_text(TOKEN)
    (live.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    command = [find_executable("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=series"]

    def call_api(path, **parameters):
        response = http_get(f"http://{address}/api/v1/{path}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return http_get(f"http://{address}/-/ready").is_success

    log = live.directory / "prometheus.log"
    with run_in_background([*command, f"--web.listen-address={address}"], log, cwd=live.directory):
        wait_until(is_ready, TIMEOUT_SECONDS)
        wait_until(lambda: call_api("query", query="tidemill_events_total")["result"], TIMEOUT_SECONDS)
        yield call_api


def test_every_alert_rule_has_a_passing_unit_test():
    cases = Path(__file__).with_name("alerts_test.yml")
    run_promtool("check", "config", "--syntax-only", DOCKER / "prometheus" / "prometheus.yml")
    run_promtool("check", "rules", ALERTS)
    run_promtool("test", "rules", cases)
    assert set(re.findall(r"Tidemill\w+", ALERTS.read_text())) == set(
        re.findall(r"Tidemill\w+", cases.read_text())
    )


def test_promtool_accepts_the_metrics(live):
    run_promtool("check", "metrics", input=live.get_metrics())


def test_metrics_match_the_input_stream(live):
    samples = parse_samples(live.get_metrics())
    assert samples["tidemill_rejected_total",] == 1
    assert samples["tidemill_join_pending_events",] >= PENDING_COUNT
    assert samples["tidemill_loss", "overall"] < 0.9 * samples["tidemill_base_rate_loss", "overall"]
    assert samples["tidemill_challenger_loss_difference", "flat"] > 0
    assert 0.8 < samples["tidemill_auc", "overall"] < 1
    assert samples["tidemill_drift_score", SCRIPT] > 10 * samples["tidemill_drift_score", MARKUP]


def test_prometheus_preserves_markup_in_label_values(prometheus):
    scores = prometheus("query", query="tidemill_drift_score")["result"]
    assert {each["metric"]["feature"] for each in scores} == {SCRIPT, MARKUP, "site"}


def test_every_grafana_query_returns_data(live, prometheus):
    # A latency quantile needs steps between two scrapes.
    (live.directory / "more.jsonl").write_text(json.dumps({"id": "more", "time": time.time()}))
    live.send("more.jsonl")
    queries = [target["expr"] for panel in GRAFANA["panels"] for target in panel["targets"]]
    assert len(queries) >= len(GRAFANA["panels"]) > 10

    def has_data(query):
        series = prometheus("query", query=query.replace("$__rate_interval", "10m"))["result"]
        return series and all(each["value"][1] != "NaN" for each in series)

    for query in queries:
        print(query)
        wait_until(lambda query=query: has_data(query), TIMEOUT_SECONDS)


def test_alerts_use_published_metrics_and_fire_on_drift(prometheus):
    published = set(prometheus("label/__name__/values"))
    assert set(re.findall(r"tidemill_\w+", ALERTS.read_text())) <= published

    def get_drift_alerts():
        alerts = prometheus("alerts")["alerts"]
        return [
            each["annotations"] for each in alerts if each["labels"]["alertname"] == "TidemillFeatureDrift"
        ]

    assert wait_until(get_drift_alerts, TIMEOUT_SECONDS) == [{"summary": f"The column {SCRIPT} has changed."}]
    assert {rule["health"] for group in prometheus("rules")["groups"] for rule in group["rules"]} <= {
        "ok",
        "unknown",
    }


def test_docs_list_every_metric(live):
    docs = (DOCKER.parent / "docs" / "monitoring.md").read_text()
    names = re.findall(r"^# TYPE tidemill_(\w+)", live.get_metrics(), re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in docs and not name.endswith("_created")] == []
