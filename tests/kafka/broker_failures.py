"""SIGKILL of a cluster's brokers under load, for `benchmarks.failover`."""

import contextlib
import itertools
import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka.admin import NewTopic

from tests.kafka import topics
from tests.kafka.support import CLI_COMMAND, LiveRun
from tests.support import wait_until

CLIENTS = ("confluent", "kafka-python")
_EVENTS_PER_TICK, _TICK_SECONDS = 10, 0.05


class Traffic:
    """Sends events to the topic of `live` at a steady rate, and records when each prediction is visible."""

    def __init__(self, live, replica_count=1):
        self._live, self._stop_sending, self._stop_reading = live, threading.Event(), threading.Event()
        self.sent_count, self.arrivals = 0, []
        topics.call_admin(live.broker, "create_topics", [NewTopic(live.topic, 3, replica_count)])

    def __enter__(self):
        self._executor = ThreadPoolExecutor(2)
        self._sending = self._executor.submit(self._send_events)
        self._reading = self._executor.submit(self._read_predictions)
        return self

    def __exit__(self, *_):
        self._stop_sending.set()
        self._stop_reading.set()
        self._executor.shutdown()
        self._reading.result()

    def wait_for_new_predictions(self):
        """Return when events that are sent from now on have been predicted."""
        count = self.sent_count + 3 * _EVENTS_PER_TICK
        wait_until(lambda: len(self.arrivals) >= count, topics.TIMEOUT_SECONDS)

    def drain(self):
        """Stop sending, and return when there are as many predictions as events."""
        self._stop_sending.set()
        self._sending.result()
        wait_until(lambda: len(self.arrivals) >= self.sent_count, topics.TIMEOUT_SECONDS)

    def get_longest_pause(self):
        return max(later - earlier for earlier, later in itertools.pairwise(self.arrivals))

    def _send_events(self):
        producer = topics.create_producer(self._live.broker)
        while not self._stop_sending.wait(_TICK_SECONDS):
            for id in range(self.sent_count, self.sent_count + _EVENTS_PER_TICK):
                event = {"id": id, "time": 10**9 + id, "x": id % 7, "y": int(id % 7 > 3)}
                producer.produce(self._live.topic, json.dumps(event), partition=id % 3)
            self.sent_count += _EVENTS_PER_TICK
        assert producer.flush(topics.TIMEOUT_SECONDS) == 0

    def _read_predictions(self):
        broker, name = self._live.broker, f"{self._live.topic}.predictions"
        while name not in topics.get_partition_counts(broker):
            if self._stop_reading.wait(0.2):
                return
        with topics.create_consumer(broker, name) as consumer:
            while not self._stop_reading.is_set():
                messages = consumer.consume(10_000, 0.1)
                self.arrivals += [time.monotonic() for message in messages if not message.error()]


@contextlib.contextmanager
def start_run(live, *arguments, **options):
    """Yield the process of `tidemill run`, and kill it at the end of the block."""
    command = [*CLI_COMMAND, *live.build_arguments(*arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def report_output(live, traffic):
    ids = [int(record["id"]) for record in live.read()]
    return {
        "events": traffic.sent_count,
        "predictions": len(ids),
        "every id once": sorted(ids) == list(range(traffic.sent_count)),
        "longest pause, s": round(traffic.get_longest_pause(), 1),
    }


def kill_brokers(cluster, directory, brokers):
    """Kill `brokers` in turn under a run on each client, and report on each run's output."""
    runs = [LiveRun(cluster, name, directory / name, (f"kafka.client={name}",)) for name in CLIENTS]
    with contextlib.ExitStack() as stack:
        loads = [stack.enter_context(Traffic(live, replica_count=3)) for live in runs]
        for live in runs:
            stack.enter_context(start_run(live))
        for broker in brokers:
            for traffic in loads:
                traffic.wait_for_new_predictions()
            broker.stop(signal.SIGKILL)
            for traffic in loads:
                traffic.wait_for_new_predictions()
            if broker is not brokers[-1]:
                broker.start()
                wait_until(lambda: _is_fully_replicated(cluster), topics.TIMEOUT_SECONDS)
        for traffic in loads:
            traffic.drain()
    return [
        {"client": live.topic} | report_output(live, traffic)
        for live, traffic in zip(runs, loads, strict=True)
    ]


def list_partitions(cluster):
    """Return the metadata of every partition of every topic."""
    metadata = topics.create_admin_client(cluster).list_topics(timeout=60).topics
    return [partition for topic in metadata.values() for partition in topic.partitions.values()]


def _is_fully_replicated(cluster):
    return all(len(partition.isrs) == len(partition.replicas) for partition in list_partitions(cluster))
