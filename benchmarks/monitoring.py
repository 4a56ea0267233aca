"""The overhead of monitoring in a replay of the click log, and the drift monitor's delays and CPU time."""

import contextlib
import socket
import statistics
import threading
import time

import httpx
import numpy as np

from benchmarks import clicklog
from benchmarks.common import measure_replay, print_table
from tidemill_models.drift.monitor import DriftMonitor, LabelledBatch, ScoredBatch
from tidemill_models.drift.options import DriftOptions
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, ColumnValues

ROW_COUNT = 5_000_000
REPEAT_COUNT = 3
STREAM_COUNT, STATIONARY_ROW_COUNT, WARMUP_ROW_COUNT = 100, 250_000, 12_000
MAX_DELAYS = {"50% null": 1000, "0.5 sd shift": 4000}
_NUMERIC_COLUMN_COUNT, _COLUMN_COUNT, _BATCH_ROWS = 13, 39, 8192


def _monitor_stream(seed, row_count, change=None, change_row=0):
    """Return the incidents that open in a generated stream, and the monitor's CPU seconds.

    There are 13 normal columns, of which the last 5 are 20% null, and 26 skewed categories. `x0` changes.
    """
    random, names = np.random.default_rng(seed), [f"x{index}" for index in range(_COLUMN_COUNT)]
    monitor, records, cpu_seconds = DriftMonitor(DriftOptions(), "binary"), [], 0.0
    levels = random.integers(4, 2**32, 2**16, np.uint32)[np.minimum(random.zipf(1.3, 2**16), 2**16 - 1)]
    for start in range(0, row_count, _BATCH_ROWS):
        rows = np.arange(start, min(start + _BATCH_ROWS, row_count))
        tokens = levels[random.integers(2**16, size=(_COLUMN_COUNT, len(rows)), dtype=np.uint16)]
        numbers = np.zeros(tokens.shape)
        tokens[:_NUMERIC_COLUMN_COUNT] = NUMBER_TOKEN
        random.standard_normal(out=numbers[:_NUMERIC_COLUMN_COUNT])
        tokens[8:_NUMERIC_COLUMN_COUNT][random.random((5, len(rows))) < 0.2] = MISSING_TOKEN
        if change == "50% null":
            tokens[0, (rows >= change_row) & (random.random(len(rows)) < 0.5)] = MISSING_TOKEN
        elif change:
            numbers[0] += 0.5 * (rows >= change_row)
        margins = numbers[0] * (tokens[0] == NUMBER_TOKEN) + numbers[1] - 1
        predictions = 1 / (1 + np.exp(-margins))
        labels = (random.random(len(rows)) < predictions).astype(float)
        indices, start_time = np.arange(_COLUMN_COUNT), time.process_time()
        cells = ColumnValues(indices, tokens, numbers, indices)
        scored = ScoredBatch(names, cells, margins, rows, None)
        records += monitor.observe_step(scored, LabelledBatch(names, cells, labels, predictions, rows))
        cpu_seconds += time.process_time() - start_time
    return [record for record in records if record["state"] == "open"], cpu_seconds


def measure_detection(stream_count):
    """Print the delays of `stream_count` changes of each kind, and the false alarms in as many streams."""
    results = []
    for change, max_delay in MAX_DELAYS.items():
        delays, correct_count = [], 0
        for seed in range(stream_count):
            change_row = int(np.random.default_rng(seed).integers(WARMUP_ROW_COUNT, 60_000))
            incidents, _ = _monitor_stream(seed, change_row + 40_000, change, change_row)
            delays.append(incidents[0]["row"] - change_row if incidents else np.inf)
            correct_count += [incident["features"] for incident in incidents] == [["x0"]]
        results.append(
            {
                "change": change,
                "limit": max_delay,
                "within the limit": sum(0 < delay <= max_delay for delay in delays),
                "one incident, correctly attributed": correct_count,
                "median delay": float(np.median(delays)),
                "maximum delay": max(delays),
            }
        )
    print_table(f"Detection delay in rows, {stream_count} trials each", results)
    runs = [_monitor_stream(stream_count + seed, STATIONARY_ROW_COUNT) for seed in range(stream_count)]
    result = {
        "false alarms": sum(len(incidents) for incidents, _ in runs),
        "median CPU µs per event": statistics.median(run[1] for run in runs) / STATIONARY_ROW_COUNT * 1e6,
    }
    print_table(f"{stream_count} stationary streams of {STATIONARY_ROW_COUNT:,} rows", [result])


@contextlib.contextmanager
def _poll_endpoints():
    """Yield a free port, and the status codes of polling it as the page does, and `/metrics` as often."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    stop_event, status_codes = threading.Event(), []

    def send_requests():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            is_live = False
            while not stop_event.wait(0 if is_live else 1):
                is_live, path = False, "/view.json?wait" if is_live else "/view.json"
                with contextlib.suppress(httpx.TransportError):
                    response = client.get(path)
                    status_codes.extend([response.status_code, client.get("/metrics").status_code])
                    is_live = (response.json() or {}).get("mode") == "live"

    thread = threading.Thread(target=send_requests)
    thread.start()
    try:
        yield port, status_codes
    finally:
        stop_event.set()
        thread.join()


def run_benchmark(options):
    measure_detection(max(round(STREAM_COUNT * options.scale), 1))
    row_count, results = max(int(ROW_COUNT * options.scale), 1000), []
    run_directory = options.work_directory / "monitoring"
    for suffix in ("csv", "parquet"):
        with _poll_endpoints() as (port, status_codes):
            configurations = {
                "none": ["--set=drift.enabled=false"],
                "drift (the default)": [],
                "drift, dashboard and Prometheus": [f"--set=monitor.port={port}"],
            }
            warmup_path = clicklog.ensure_file(options.work_directory, 1000, suffix)
            measure_replay([warmup_path], run_directory, "--set=monitor.port=0")  # Fills the kernel cache.
            path = clicklog.ensure_file(options.work_directory, row_count, suffix)
            durations = {name: [] for name in configurations}
            for _ in range(REPEAT_COUNT):
                for name, arguments in configurations.items():
                    durations[name].append(measure_replay([path], run_directory, *arguments)[0].seconds)
        rates = {name: row_count / statistics.median(seconds) for name, seconds in durations.items()}
        results += [
            {
                "input": suffix,
                "monitoring": name,
                "rows/s": rate,
                "overhead": f"{1 - rate / rates['none']:.1%}",
            }
            for name, rate in rates.items()
        ]
        results[-1]["successful requests"] = status_codes.count(200)
    print_table(f"Monitoring overhead: {row_count:,} rows, whole process, median of {REPEAT_COUNT}", results)
