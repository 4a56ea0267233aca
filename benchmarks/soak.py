"""A soak test on a local broker, with unbounded unique ids, delayed labels, drift, scrapes and scoring."""

import re
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import polars as pl
import psutil
from scipy.special import expit

from benchmarks.common import TIDEMILL, print_table
from tests.broker import Broker, find_free_ports
from tests.kafka import topics
from tests.support import wait_until

EVENT_COUNT = 50_000_000
SAMPLE_COUNT = 10
_CHUNK_ROWS = 100_000
_MAX_LAG_EVENTS = 1_000_000
_EVENTS_PER_SECOND = 10_000
"""In event time, so that 200,000 events are pending in a window of 20 seconds."""
_SETTINGS = [
    "data.id=id",
    "data.time=time",
    "labels.window=20s",
    "labels.default=0",
    "labels.value=1",
    "engine.snapshot_every=10s",
]


def _generate_chunk(first_id, event_count):
    """Return events and their clicks. The coefficient of `price` changes sign every `event_count / 4`."""
    random, ids = np.random.default_rng(first_id), np.arange(first_id, first_id + _CHUNK_ROWS)
    price, site = random.normal(size=_CHUNK_ROWS).round(3), random.integers(0, 50, _CHUNK_ROWS)
    events = pl.DataFrame({"id": ids, "time": 1.7e9 + ids / _EVENTS_PER_SECOND, "price": price, "site": site})
    events = events.with_columns(site=pl.format("s{}", "site"), session=pl.format("v{}", "id"))
    probabilities = expit(-3 + (-1) ** (4 * first_id // event_count) * price + site / 50)
    return events, events.filter(random.random(_CHUNK_ROWS) < probabilities).select("id", pl.col("time") + 5)


def _produce_frame(producer, topic, frame):
    for line in frame.write_ndjson().encode().splitlines():
        producer.produce(topic, line)
    producer.flush()


def _scrape_event_count(client, port):
    with suppress(httpx.TransportError):
        metrics = client.get(f"http://127.0.0.1:{port}/metrics").text
        return sum(map(float, re.findall(r"^tidemill_events_total (\S+)", metrics, re.MULTILINE)))
    return 0


def _get_size_mb(directory):
    total_bytes = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total_bytes += path.stat().st_size
    return total_bytes / 1e6


def _start_tidemill(stack, *arguments):
    process = stack.enter_context(psutil.Popen([*TIDEMILL, *map(str, arguments)], stdout=subprocess.DEVNULL))
    stack.callback(process.terminate)
    return process


def run_benchmark(options):
    event_count, directory = int(EVENT_COUNT * options.scale), options.work_directory / "soak"
    run_directory, (monitor_port, serve_port) = directory / "run", find_free_ports(2)
    shutil.rmtree(directory, ignore_errors=True)
    with (
        Broker(directory / "broker", use_c1_compiler=False) as broker,
        httpx.Client(timeout=60) as client,
        ExitStack() as stack,
    ):
        for topic in ("views", "clicks"):
            topics.create_topic(broker, topic)
        arguments = ["--brokers", broker.address, "--topic", "views", "--labels", "clicks"]
        arguments += [f"--set={setting}" for setting in (*_SETTINGS, f"monitor.port={monitor_port}")]
        learner = _start_tidemill(stack, "run", "--label", "label", "--out", run_directory, *arguments)
        wait_until((run_directory / "summary.json").exists, timeout_seconds=180)
        server = _start_tidemill(stack, "serve", run_directory, "--port", serve_port)
        predict_url = f"http://127.0.0.1:{serve_port}/predict"
        producer = topics.create_producer(broker, **{"queue.buffering.max.messages": 2 * _CHUNK_ROWS})
        results, sent_count, read_count = [], 0, 0
        previous_count, previous_time = 0, time.perf_counter()
        while read_count < event_count:
            if learner.poll() is not None:
                raise RuntimeError(f"`tidemill run` exited with status {learner.returncode}.")
            if sent_count < min(event_count, read_count + _MAX_LAG_EVENTS):
                for topic, frame in zip(
                    ("views", "clicks"), _generate_chunk(sent_count, event_count), strict=True
                ):
                    _produce_frame(producer, topic, frame)
                sent_count += _CHUNK_ROWS
            else:
                time.sleep(0.2)
            read_count = _scrape_event_count(client, monitor_port)
            if results:
                events = [
                    {"price": 1.0, "site": f"s{site}", "session": f"v{sent_count}"} for site in range(30)
                ]
                client.post(predict_url, json={"events": events}).raise_for_status()
            if read_count >= (len(results) + 1) * event_count / SAMPLE_COUNT:
                rate = (read_count - previous_count) / (time.perf_counter() - previous_time)
                result = {"events": int(read_count), "events/s": rate}
                for name, process in (("run", learner), ("serve", server)):
                    result[f"{name} MB"] = process.memory_info().rss / 1e6
                    result[f"{name} file descriptors"] = process.num_fds()
                incident_count = (run_directory / "drift.jsonl").read_text().count('"open"')
                results.append(
                    result | {"directory MB": _get_size_mb(run_directory), "incidents": incident_count}
                )
                previous_count, previous_time = read_count, time.perf_counter()
    print_table("Soak test", results)
    shutil.rmtree(directory)
