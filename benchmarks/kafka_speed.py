"""Kafka-to-Kafka throughput on the click log, compared with Python loops, and end-to-end latency."""

import itertools
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import orjson

from benchmarks import clicklog
from benchmarks.common import TIDEMILL, measure_command, measure_medians, print_table, read_summary
from tests.broker import Broker
from tests.kafka import topics

EVENT_COUNT = 4_000_000
LOOP_EVENT_COUNT = 500_000
"""The loops are too slow for `EVENT_COUNT`. Their start-up is short, so it barely lowers their throughput."""
LOOP_LIBRARIES = ("vowpalwabbit", "river")
PARTITION_COUNT = 3
EVENTS_PER_SECOND = 20_000
LATENCY_TEST_SECONDS = 40
_WARMUP_SECONDS = 5
_TIMEOUT_SECONDS = 300


def run_benchmark(options):
    event_count, directory = int(EVENT_COUNT * options.scale), options.work_directory / "kafka"
    log_path = clicklog.ensure_file(options.work_directory, event_count, "jsonl")
    shutil.rmtree(directory, ignore_errors=True)
    with Broker(directory / "broker", use_c1_compiler=False) as broker:
        topic_arguments = ["--brokers", broker.address, "--topic", "clicks"]
        measure_command([*TIDEMILL, "feed", log_path, *topic_arguments, "--partitions", PARTITION_COUNT])
        # The first run warms up the broker's JIT compiler and the kernel cache for all measured runs.
        _measure_tidemill(directory / "warm-up", *topic_arguments, "--set", "kafka.output_prefix=warm-up")
        run_numbers = itertools.count()

        def measure_round():
            name = f"run-{next(run_numbers)}"
            yield _measure_tidemill(
                directory / name, *topic_arguments, "--set", f"kafka.output_prefix={name}"
            )
            for library in LOOP_LIBRARIES:
                yield _measure_loop(broker, library, int(LOOP_EVENT_COUNT * options.scale))

        for library in (*LOOP_LIBRARIES, "no-op"):
            topics.create_topic(broker, f"clicks.{library}", PARTITION_COUNT)
        results = measure_medians(measure_round)
        best_rate = max(result["events/s"] for result in results[1:])
        results.append(_measure_loop(broker, "no-op", event_count))
        for result in results:
            result["speedup over the fastest loop"] = result["events/s"] / best_rate
        print_table("Kafka to Kafka", results)
        result = _measure_latency(broker, directory, log_path, max(LATENCY_TEST_SECONDS * options.scale, 1))
        print_table(f"End-to-end latency at {EVENTS_PER_SECOND:,} events/s", [result])
    shutil.rmtree(directory)


def _measure_tidemill(run_directory, *arguments):
    command = [*TIDEMILL, "run", "--label", "label", "--out", run_directory, "--until-idle", 0, *arguments]
    measurement, summary = measure_command(command), read_summary(run_directory)
    return _build_result("tidemill run", "exactly once", summary["events"], measurement, summary["log_loss"])


def _measure_loop(broker, library, event_count):
    measurement = measure_command(
        [sys.executable, "-m", "benchmarks.kafka_loop", library, broker.address, "clicks", event_count]
    )
    processed_count, loss = json.loads(measurement.output.splitlines()[-1])
    program = f"confluent-kafka loop: {library}"
    return _build_result(program, "no transactions", processed_count, measurement, loss)


def _build_result(program, delivery, event_count, measurement, loss):
    return {
        "program": program,
        "delivery": delivery,
        "events": event_count,
        "events/s": event_count / measurement.seconds,
        "peak MB": measurement.peak_mb,
        "log loss": loss,
    }


def _measure_latency(broker, directory, log_path, duration_seconds):
    """Measure from an event's scheduled send time until a read-committed consumer receives its prediction."""
    with log_path.open("rb") as file:
        lines = [line for line, _ in zip(file, range(100_000), strict=False)]
    for topic in ("latency", "latency.predictions"):
        topics.create_topic(broker, topic, PARTITION_COUNT)
    arguments = ["--brokers", broker.address, "--topic", "latency", "--out", directory / "latency"]
    producer = topics.create_producer(broker)
    startup_count = PARTITION_COUNT * 100
    warmup_count = int(min(_WARMUP_SECONDS, duration_seconds) * EVENTS_PER_SECOND)
    event_count = warmup_count + int(duration_seconds * EVENTS_PER_SECOND)
    with (
        subprocess.Popen(
            [*TIDEMILL, "run", *arguments, "--label", "label"], stdout=subprocess.DEVNULL
        ) as process,
        topics.create_consumer(broker, "latency.predictions", **{"fetch.wait.max.ms": 100}) as consumer,
    ):
        try:
            _collect_latencies(
                producer, consumer, lines, 0, startup_count
            )  # Blocks until the run has started.
            latencies = _collect_latencies(producer, consumer, lines, startup_count, event_count)[
                warmup_count:
            ]
        finally:
            process.terminate()
    return {
        "events": len(latencies),
        "median, ms": 1000 * np.quantile(latencies, 0.5),
        "99th percentile, ms": 1000 * np.quantile(latencies, 0.99),
        "maximum, ms": 1000 * latencies.max(),
    }


def _collect_latencies(producer, consumer, lines, first_index, event_count):
    """Return latencies in seconds. Events are sent round-robin, so partition and offset identify each one."""
    latencies, start_time, sent_count, received_count = (
        np.full(event_count, np.nan),
        time.perf_counter(),
        0,
        0,
    )
    while received_count < event_count:
        if time.perf_counter() - start_time > event_count / EVENTS_PER_SECOND + _TIMEOUT_SECONDS:
            raise RuntimeError(f"Timed out with {received_count} of {event_count} predictions received.")
        scheduled_count = min(event_count, int((time.perf_counter() - start_time) * EVENTS_PER_SECOND) + 1)
        for index in range(first_index + sent_count, first_index + scheduled_count):
            producer.produce("latency", lines[index % len(lines)], None, index % PARTITION_COUNT)
        producer.poll(0)
        sent_count, messages = scheduled_count, consumer.consume(10_000, 0.002)
        elapsed_seconds = time.perf_counter() - start_time
        for message in messages:
            record = orjson.loads(message.value())
            index = record["offset"] * PARTITION_COUNT + record["partition"] - first_index
            latencies[index] = elapsed_seconds - index / EVENTS_PER_SECOND
        received_count += len(messages)
    return latencies
