"""Publishes scored events to Kafka from a bounded buffer, so that no response waits for a broker."""

import collections
import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from tidemill.api.records import serialize_event
from tidemill.concurrency import run_in_background
from tidemill.errors import TidemillError
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.topics import ensure_topic
from tidemill.settings.base import flatten_keys
from tidemill.settings.learning import DataSettings
from tidemill.settings.operations import KafkaSettings
from tidemill.steps import JsonObject
from tidemill_models.features.tables import get_column_key

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
_MAX_BUFFERED_BYTES, _MAX_SEND_COUNT = 64 << 20, 5000
_IDLE_SECONDS, _SHUTDOWN_SECONDS = 0.02, 10.0


class EventTopic(NamedTuple):
    brokers: str
    name: str
    settings: KafkaSettings


def stamp_events(events: Sequence[JsonObject], data: DataSettings) -> list[Any]:
    """Give each event the `data.id` and `data.time` that it lacks, and return the ids."""
    ids, now = [], time.time()
    for event in events:
        if data.time and _get_field(event, data.time) is None:
            event[data.time] = now
        if (event_id := _get_field(event, data.id or "id")) is None and data.id:
            event[data.id] = event_id = uuid.uuid4().hex
        ids.append(event_id)
    return ids


def _get_field(event: JsonObject, name: str) -> Any:
    if name in event:
        return event[name]
    key = get_column_key(name)
    return next((value for field, value in flatten_keys(event).items() if get_column_key(field) == key), None)


class EventPublisher:
    """Sends each event at most once, and counts those that may not have arrived."""

    def __init__(self, topic: EventTopic, registry: CollectorRegistry) -> None:
        self._topic, self._lock = topic, threading.Lock()
        self._buffer: collections.deque[tuple[bytes | None, bytes]] = collections.deque()
        self._byte_count = self._in_flight_count = 0
        self._published = Counter(
            "tidemill_serve_published_events", "Events that Kafka acknowledged.", registry=registry
        )
        self._lost = Counter(
            "tidemill_serve_lost_events", "Scored events that Kafka did not acknowledge.", registry=registry
        )
        buffered = Gauge(
            "tidemill_serve_buffered_events", "Scored events that wait for Kafka.", registry=registry
        )
        buffered.set_function(lambda: len(self._buffer))

    def add_events(
        self, events: Sequence[JsonObject], ids: Sequence[Any], columns: Mapping[str, Sequence[Any]]
    ) -> None:
        """Buffer `events`, each with its value of each of `columns`, keyed by `ids`."""
        messages = [
            (
                None if event_id is None else str(event_id).encode(errors="replace"),
                serialize_event(event | dict(zip(columns, values, strict=True)), _MAX_BUFFERED_BYTES),
            )
            for event, event_id, *values in zip(events, ids, *columns.values(), strict=True)
        ]
        byte_count = sum(len(value) for _, value in messages)
        with self._lock:
            if self._byte_count + byte_count > _MAX_BUFFERED_BYTES:
                self._lost.inc(len(messages))
            else:
                self._byte_count += byte_count
                self._buffer.extend(messages)

    @contextlib.contextmanager
    def publish_in_background(self) -> Iterator[None]:
        try:
            with run_in_background("tidemill-publish", self._publish_until_stopped, _SHUTDOWN_SECONDS):
                yield
        finally:
            if count := len(self._buffer) + self._in_flight_count:
                log.warning("%d scored events were not published to %s.", count, self._topic.name)

    def _publish_until_stopped(self, stop: threading.Event) -> None:
        last_error = None
        while True:
            try:
                return self._publish_on_connection(stop)
            except TidemillError as error:
                self._lost.inc(self._in_flight_count)
                self._in_flight_count = 0
                if str(error) != last_error:
                    log.warning("Cannot publish scored events: %s", last_error := str(error))
            if stop.wait(RETRY_SECONDS):
                return None

    def _publish_on_connection(self, stop: threading.Event) -> None:
        brokers, name, settings = self._topic
        with contextlib.closing(connect(brokers, settings)) as client:
            ensure_topic(client, name, 1, {}, "WRITE")
            with contextlib.closing(client.create_producer(None)) as producer:
                while not stop.wait(0 if self._buffer else _IDLE_SECONDS) or self._buffer:
                    with self._lock:
                        messages = [
                            self._buffer.popleft() for _ in range(min(len(self._buffer), _MAX_SEND_COUNT))
                        ]
                        self._byte_count -= sum(len(value) for _, value in messages)
                    if messages:
                        self._in_flight_count = len(messages)
                        producer.send(name, [value for _, value in messages], [key for key, _ in messages])
                        producer.flush()
                        self._published.inc(len(messages))
                        self._in_flight_count = 0
