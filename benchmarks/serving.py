"""The latency of `tidemill serve` for 30 candidates of 39 features, with and without snapshot reloads."""

import http.client
import itertools
import re
import subprocess
import time

import numpy as np
import orjson
import psutil

from benchmarks import clicklog
from benchmarks.common import TIDEMILL, measure_replay, print_table
from tidemill.store.snapshots import SnapshotStore

_CANDIDATE_COUNT = 30
_REQUESTS_PER_SECOND = 250
_RELOAD_INTERVAL_SECONDS = 1.0


def _generate_request_bodies():
    events = next(clicklog.generate_batches(200 * _CANDIDATE_COUNT, seed=1)).drop_columns("label").to_pylist()
    starts = range(0, len(events), _CANDIDATE_COUNT)
    return itertools.cycle(
        [orjson.dumps({"events": events[start : start + _CANDIDATE_COUNT]}) for start in starts]
    )


def _send_request(connection, body):
    """POST `body` to `/predict`, and return the response's `model_version`."""
    connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    response_body = response.read()
    if response.status != 200:
        raise RuntimeError(f"POST /predict returned status {response.status}: {response_body.decode()}")
    return orjson.loads(response_body)["model_version"]


def _measure_latency(port, duration_seconds, trigger_reload):
    """Send requests at a fixed rate. A latency includes any queueing delay behind the previous request."""
    connection, bodies = http.client.HTTPConnection("127.0.0.1", port), _generate_request_bodies()
    latencies_ms, versions = [], []
    _send_request(connection, next(bodies))
    scheduled_time = time.perf_counter()
    for index in range(max(int(duration_seconds * _REQUESTS_PER_SECOND), 2)):
        if trigger_reload and index % int(_RELOAD_INTERVAL_SECONDS * _REQUESTS_PER_SECOND) == 0:
            trigger_reload()
            scheduled_time = time.perf_counter()
        if (sleep_seconds := scheduled_time - time.perf_counter()) > 0:
            time.sleep(sleep_seconds)
            scheduled_time = time.perf_counter()
        versions.append(_send_request(connection, next(bodies)))
        latencies_ms.append(1000 * (time.perf_counter() - scheduled_time))
        scheduled_time += 1 / _REQUESTS_PER_SECOND
    connection.close()
    return {
        "requests": len(latencies_ms),
        "version changes": int(np.count_nonzero(np.diff(versions))),
        "median, ms": float(np.median(latencies_ms)),
        "99th percentile, ms": float(np.percentile(latencies_ms, 99)),
        "maximum, ms": max(latencies_ms),
    }


def _measure_server(options, kind):
    row_count, run_directory = int(1_000_000 * options.scale), options.work_directory / "serving"
    measure_replay(
        [clicklog.ensure_file(options.work_directory, row_count, "parquet")],
        run_directory,
        f"--set=model.kind={kind}",
        f"--set=engine.snapshot_every={row_count // 4}",
        f"--set=engine.batch_size={min(row_count // 4, 8192)}",
    )
    store = SnapshotStore(run_directory)
    versions = itertools.cycle(sorted({header.version for header in store.list_headers()})[-2:])

    def trigger_reload():
        store.request_rollback(next(versions))

    command = [*TIDEMILL, "serve", run_directory, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(
                int(match[1]) for line in server.stderr if (match := re.search(r":(\d+)/predict", line))
            )
            return [
                {"model": kind, "reloads": name, **_measure_latency(port, 30 * options.scale, callback)}
                | {"server, MB": psutil.Process(server.pid).memory_info().rss / 1e6}
                for name, callback in (("none", None), ("one per second", trigger_reload))
            ]
        finally:
            server.terminate()


def run_benchmark(options):
    title = f"Scoring {_CANDIDATE_COUNT} candidates over HTTP, with a model of the click log"
    print_table(title, [row for kind in ("logistic", "boosted") for row in _measure_server(options, kind)])
