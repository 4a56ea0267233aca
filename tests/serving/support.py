"""A `tidemill serve` subprocess, and run directories for it to serve."""

import contextlib
import re
import subprocess
import sys
from typing import NamedTuple

import httpx

import tidemill
from tests.api.support import generate_labelled_frame
from tests.support import wait_until


class Server(NamedTuple):
    client: httpx.Client
    process: subprocess.Popen

    def predict(self, events, **fields):
        response = self.client.post("/predict", json={"events": events, **fields})
        assert response.status_code == 200, response.text
        return response.json()

    def get_model_version(self):
        return self.predict([])["model_version"]


def create_run(directory, row_count=1500, label="y", seed=0, **overrides):
    """Replay `directory/events.jsonl` into `directory/run`, with a snapshot every 500 events."""
    X, y = generate_labelled_frame(row_count, seed)
    X.assign(y=y).to_json(directory / "events.jsonl", orient="records", lines=True)
    settings = {"features.bits": 14, "engine.snapshot_every": 500, "engine.batch_size": 500} | overrides
    tidemill.replay(directory / "events.jsonl", label=label, out=directory / "run", settings=settings)
    return directory / "run"


def build_serve_command(run_directory, *options):
    return [sys.executable, "-m", "tidemill", "serve", str(run_directory), "--port", "0", *options]


@contextlib.contextmanager
def start_server(run_directory, *options):
    log_path = run_directory.parent / "serve.log"
    with log_path.open("w") as stderr:
        process = subprocess.Popen(build_serve_command(run_directory, *options), stderr=stderr)

    def find_address():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"Dashboard: (\S+)\n", log_path.read_text())

    try:
        with httpx.Client(base_url=wait_until(find_address, 120)[1], timeout=120, trust_env=False) as client:
            yield Server(client, process)
    finally:
        process.terminate()
        exit_code = process.wait(60)
    assert exit_code == 0
    assert "Traceback" not in log_path.read_text()
