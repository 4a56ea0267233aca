"""An in-memory Kafka cluster, executor and clock, all deterministic for one seed.

The cluster implements the semantics that recovery depends on: transaction markers occupy offsets, consumers
stop at an open transaction and skip an aborted one, and a new producer aborts and fences its predecessor.
"""

import collections
import itertools
from concurrent.futures import CancelledError
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple

from tidemill.kafka.clients.protocol import (
    EARLIEST,
    FetchResult,
    MessageAccessors,
    RetriableKafkaError,
    TopicMetadata,
)


class Record(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    transaction: SimpleNamespace
    headers: None = None
    timestamp: int = 0


COMMITTED, ABORTED = SimpleNamespace(state="committed"), SimpleNamespace(state="aborted")


class PartitionLog:
    def __init__(self):
        self.records, self.start_offset = [], 0

    def append(self, value, transaction=COMMITTED, key=None):
        self.records.append(Record(len(self.records), key, value, transaction))
        return len(self.records) - 1

    def get_last_stable_offset(self):
        open_offsets = (record.offset for record in self.records if record.transaction.state == "open")
        return next(open_offsets, len(self.records))

    def read_committed(self, start=0, end=None):
        return [record for record in self.records[start:end] if record.transaction.state == "committed"]


class Cluster:
    def __init__(self):
        self.topics: dict[str, list[PartitionLog]] = {}
        self.producers: dict[str, Producer] = {}


class Client:
    """One process's connection. `inject_fault(point)` is called around each side effect, and may raise."""

    accessors = MessageAccessors(*map(attrgetter, ("offset", "key", "value", "headers", "timestamp")))

    def __init__(self, cluster, rng, inject_fault):
        self.cluster, self.rng, self.inject_fault = cluster, rng, inject_fault

    def list_topics(self):
        return list(self.cluster.topics)

    def describe_topic(self, topic):
        logs = self.cluster.topics.get(topic)
        return logs and TopicMetadata(topic, len(logs), frozenset({"READ", "WRITE"}))

    def create_topic(self, topic, partition_count, config, **_):
        self.inject_fault("create")
        self.cluster.topics.setdefault(topic, [PartitionLog() for _ in range(partition_count)])

    def list_offsets(self, topic, partitions, timestamp_ms):
        logs = self.cluster.topics[topic]
        if timestamp_ms == EARLIEST:
            return {partition: logs[partition].start_offset for partition in partitions}
        return {partition: logs[partition].get_last_stable_offset() for partition in partitions}

    def delete_records(self, topic, partition, before_offset):
        self.inject_fault("before truncation")
        log = self.cluster.topics[topic][partition]
        log.start_offset = max(log.start_offset, before_offset)
        self.inject_fault("after truncation")

    def create_consumer(self, topic):
        return Consumer(self, self.cluster.topics[topic])

    def create_producer(self, transactional_id):
        return Producer(self, transactional_id)


class Consumer:
    def __init__(self, client, logs):
        self._client, self._logs, self._next_offsets = client, logs, {}
        self.assign_partitions, self.unassign_partition = self._next_offsets.update, self._next_offsets.pop

    def poll(self, max_messages, timeout_seconds):
        """Return a random number of messages from each partition, with the partitions in random order."""
        self._client.inject_fault("poll")
        rng, results = self._client.rng, []
        for partition in rng.sample(list(self._next_offsets), len(self._next_offsets)):
            log, start = self._logs[partition], self._next_offsets[partition]
            if start < log.start_offset:
                raise RetriableKafkaError(f"Offset {start} is below the start offset {log.start_offset}.")
            end = max(start, min(log.get_last_stable_offset(), start + rng.randint(0, max_messages)))
            self._next_offsets[partition] = end
            results.append(FetchResult(partition, log.read_committed(start, end), end))
            max_messages -= end - start
        return results

    def close(self):
        pass


class Producer:
    def __init__(self, client, transactional_id):
        self._client, self._transactional_id, self._transaction = client, transactional_id, None

    def init_transactions(self):
        self._client.inject_fault("before fence")
        if previous := self._client.cluster.producers.get(self._transactional_id):
            previous.end_transaction("aborted")
        self._client.cluster.producers[self._transactional_id] = self
        self._client.inject_fault("after fence")

    def begin_transaction(self):
        self._transaction = SimpleNamespace(state="open", logs=[])

    def send(self, topic, values, keys=None):
        for value, key in zip(values, keys or itertools.repeat(None), strict=False):
            self._append_record(topic, 0, value, key)
        self._visit_fault_point("output")

    def send_tracked(self, topic, partition, value):
        offset = self._append_record(topic, partition, value, None)
        self._visit_fault_point("manifest")
        return lambda: offset

    def send_offsets(self, group, offsets):
        self._visit_fault_point("offsets")

    def commit_transaction(self):
        self._visit_fault_point("before commit")
        self.end_transaction("committed")
        self._client.inject_fault("after commit")

    def end_transaction(self, state):
        transaction, self._transaction = self._transaction, None
        if transaction:
            transaction.state = state
            for log in transaction.logs:
                log.append(None, ABORTED)  # The transaction marker, which consumers skip.

    def close(self):
        pass

    def _visit_fault_point(self, point):
        self._client.inject_fault(point)
        self._check_not_fenced()

    def _check_not_fenced(self):
        if self._client.cluster.producers[self._transactional_id] is not self:
            raise RetriableKafkaError(f"The producer {self._transactional_id} was fenced.")

    def _append_record(self, topic, partition, value, key):
        self._check_not_fenced()
        log = self._client.cluster.topics[topic][partition]
        if log not in self._transaction.logs:
            self._transaction.logs.append(log)
        return log.append(value, self._transaction, key)


class Executor:
    """A fake one-thread `ThreadPoolExecutor`. Tasks run in order, on submission or when they are awaited."""

    def __init__(self, rng):
        self._rng, self._futures = rng, collections.deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()

    def submit(self, function, *arguments):
        future = Future(self, lambda: function(*arguments))
        self._futures.append(future)
        if self._rng.random() < 0.5:
            self.run_next_task()
        return future

    def run_next_task(self):
        self._futures.popleft().run_task()

    def shutdown(self, cancel_futures=False):
        while self._futures and not cancel_futures:
            self.run_next_task()


class Future:
    def __init__(self, executor, task):
        self._executor, self._task = executor, task
        self._value, self._error = None, CancelledError()

    def run_task(self):
        task, self._task = self._task, None
        try:
            self._value, self._error = task(), None
        except BaseException as error:
            self._error = error

    def done(self):
        return self._task is None

    def result(self):
        while not self.done():
            self._executor.run_next_task()
        if self._error:
            raise self._error
        return self._value


class Clock:
    """Also implements the stop event, because a job sleeps by waiting on that event."""

    def __init__(self):
        self.now, self.is_stop_requested = 1_700_000_000.0, False

    def time(self):
        return self.now

    monotonic = time

    def wait(self, timeout_seconds):
        self.now += timeout_seconds

    def is_set(self):
        return self.is_stop_requested
