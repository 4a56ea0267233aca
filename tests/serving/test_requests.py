"""The server's responses to valid and invalid requests."""

import json
import socket
import subprocess

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.support import predict_with_cli
from tests.serving.support import build_serve_command, create_run, start_server
from tests.support import wait_until

LIMIT_SETTINGS = [
    "serve.max_events=2000",
    "serve.max_body_bytes=200000",
    "serve.body_timeout=3s",
    "serve.max_requests=2",
]
EDGE_CASE_EVENTS = [
    {},
    {"X": "1.5", " Site": "west", "new": 1},
    {"x": None, "site": 'a "quoted" name', "visits": "NA"},
    {"x": 1e300, "site": 123456789012345678901234567890},
    {"x": float("nan"), "site": ["north", "west"], "more": {"deep": True}},
]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(run_directory):
    with start_server(run_directory, *(f"--set={limit}" for limit in LIMIT_SETTINGS)) as started_server:
        yield started_server


def test_served_predictions_equal_those_of_the_predict_command(server, run_directory, tmp_path):
    lines = (run_directory.parent / "events.jsonl").read_text().splitlines() + list(
        map(json.dumps, EDGE_CASE_EVENTS)
    )
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    expected = predict_with_cli(run_directory, tmp_path / "requests.jsonl").prediction.tolist()

    def post_lines(event_lines):
        return server.client.post("/predict", content=f'{{"events": [{",".join(event_lines)}]}}').json()

    assert post_lines(lines) == {"predictions": expected, "model_version": 1500}
    assert post_lines(lines[:30])["predictions"] == expected[:30]
    assert [post_lines([line])["predictions"][0] for line in lines[-8:]] == expected[-8:]


def test_contributions_are_returned_on_request(server):
    events = [{"x": 3, "site": "west"}, {"x": -3, "site": "west"}]
    high, low = server.predict(events, contributions=1)["contributions"]
    assert [item["column"] for item in high + low] == ["x", "x"]
    assert low[0]["contribution"] < -2 < 2 < high[0]["contribution"]
    assert len(server.predict(events, contributions=True)["contributions"][0]) > 1


@pytest.mark.parametrize(
    ("body", "status_code", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"events": [{"x": secret}]}', 400, "at character 19"),
        (b'{"events": [{"x": "\xff"}]}', 400, "UTF-8"),
        (b'[{"x": 1}]', 400, "no list of events"),
        (b'{"events": {"x": 1}}', 400, "no list of events"),
        (b'{"events": [{}, "secret"]}', 400, "events[1]"),
        (b'{"events": [], "contribution": 3}', 400, "Did you mean 'contributions'"),
        (b'{"events": [], "contributions": "secret"}', 400, "an integer"),
        (b'{"events": [], "contributions": -1}', 400, "an integer"),
        (b'{"events": [{"x": "\\ud800"}]}', 400, "Unicode"),
        (b'{"events": [{"x": ' + b"[" * 40 + b"]" * 40 + b"}]}", 400, "nested more than 32"),
        (b'{"events": [{"x": ' + b"[" * 400 + b"]" * 400 + b"}]}", 400, "nested too deep"),
        (b"[" * 100_000, 400, "nested too deep"),
        (b'{"events": [{"x": ' + b"9" * 5000 + b"}]}", 400, "too long"),
        (json.dumps({"events": [dict.fromkeys(range(10_001), 1)]}).encode(), 400, "input.max_fields"),
        (json.dumps({"events": [{}] * 2001}).encode(), 413, "serve.max_events"),
        (b" " * 200_001, 413, "serve.max_body_bytes"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_invalid_body_is_rejected_with_the_reason(server, body, status_code, message):
    response = server.client.post("/predict", content=body)
    assert response.status_code == status_code
    assert message in response.json()["error"]
    assert "secret" not in response.text
    assert server.get_model_version() == 1500


def test_oversized_chunked_body_compression_and_get_are_rejected(server):
    post = server.client.post
    assert post("/predict", content=iter([b" " * 150_000] * 2)).status_code == 413
    assert post("/predict", content=b"{}", headers={"Content-Encoding": "gzip"}).status_code == 415
    assert server.client.get("/predict").status_code == 405


def test_stalled_clients_are_bounded_and_timed_out(server):
    address = server.client.base_url.host, server.client.base_url.port
    with socket.create_connection(address, 60) as first, socket.create_connection(address, 60) as second:
        for connection in (first, second):
            connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{")
        wait_until(lambda: server.client.post("/predict", json={"events": []}).status_code == 503, 30)
        assert all(connection.recv(100).startswith(b"HTTP/1.1 408") for connection in (first, second))
    assert server.get_model_version() == 1500


def test_dashboard_probes_and_metrics_share_the_port(server):
    def read_metrics():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    initial_count = read_metrics()["tidemill_serve_scored_events_total"]
    server.predict([{}] * 3)
    assert read_metrics()["tidemill_serve_scored_events_total"] == initial_count + 3
    assert (
        read_metrics()["tidemill_model_version"] == server.client.get("/view.json").json()["version"] == 1500
    )
    assert [server.client.get(path).status_code for path in ("/", "/healthz", "/readyz")] == [200] * 3


def test_token_is_required_once_set_and_a_version_can_be_pinned(tmp_path, monkeypatch):
    run_directory = create_run(tmp_path, label="site", **{"model.kind": "softmax"})
    monkeypatch.setenv("TIDEMILL_TOKEN", "made-up")
    with start_server(run_directory, "--version", "1000") as server:
        assert server.client.post("/predict", json={"events": []}).status_code == 401
        assert server.client.get("/readyz").status_code == httpx.codes.OK
        server.client.headers["Authorization"] = "Bearer made-up"
        response = server.predict([{"x": -2, "y": 1}])
    assert response["predictions"] == ["west"]
    assert response["model_version"] == 1000
    assert 1 / 3 < response["probability"][0] < 1


@pytest.mark.parametrize(
    ("name", "options", "exit_code", "message"),
    [("run", ["--host", "0.0.0.0"], 2, "TIDEMILL_TOKEN"), ("misspelt", [], 1, "no directory")],
)
def test_server_does_not_start_with_invalid_arguments(
    run_directory, name, options, exit_code, message, monkeypatch
):
    monkeypatch.delenv("TIDEMILL_TOKEN", raising=False)
    result = subprocess.run(
        build_serve_command(run_directory.parent / name, *options),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == exit_code
    assert message in result.stderr
