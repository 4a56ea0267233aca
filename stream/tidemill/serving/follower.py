"""Advances a loaded snapshot's aggregates along the run's topics, from the snapshot's offsets."""

import contextlib
import logging
import threading
from typing import Any, cast

import numpy as np

from tidemill.errors import TidemillError
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.clients.protocol import EARLIEST, LATEST, Client, Consumer
from tidemill.kafka.decoder import MessageDecoder, Messages
from tidemill.kafka.topics import require_topic
from tidemill.kafka.union import UnionClient, split_topics
from tidemill.positions import get_kafka_position
from tidemill.runtime.frozen import FrozenRun
from tidemill.serving.publisher import RETRY_SECONDS, EventTopic
from tidemill.steps import Batch

log = logging.getLogger(__name__)

_POLL_MESSAGES, _POLL_SECONDS = 256, 0.05
_CATCH_UP_SECONDS = 10.0


class AggregateFollower:
    """Updates the aggregates of `run` on a thread, under the `lock` that scoring holds.

    The result may differ from the run's own by the order of messages. The next snapshot replaces it.
    """

    def __init__(self, run: FrozenRun, lock: Any, topic: EventTopic) -> None:
        self._run, self._lock, self._topic = run, lock, topic
        position = get_kafka_position(run.header.position)
        topics = position.topics if position else {}
        self._names = {"events": topic.name} | {role: entry.topic for role, entry in topics.items()}
        self._offsets = {role: dict(entry.offsets) for role, entry in topics.items()}
        self._stop, self._caught_up = threading.Event(), threading.Event()

    def start(self, *, wait: bool) -> None:
        """With `wait`, return when it has caught up, has failed to connect, or has had ten seconds."""
        threading.Thread(target=self._follow_until_stopped, name="tidemill-follow").start()
        self._caught_up.wait(_CATCH_UP_SECONDS * wait)

    def stop(self) -> None:
        self._stop.set()

    def _follow_until_stopped(self) -> None:
        has_warned = False
        while not self._stop.is_set():
            try:
                with contextlib.ExitStack() as stack:
                    self._follow_on_connection(stack)
            except TidemillError as error:
                if not has_warned:
                    log.warning("The aggregates do not follow the stream for now: %s", error)
                has_warned = True
                self._caught_up.set()
                self._stop.wait(RETRY_SECONDS)

    def _follow_on_connection(self, stack: contextlib.ExitStack) -> None:
        client = stack.enter_context(contextlib.closing(connect(self._topic.brokers, self._topic.settings)))
        client = cast(Client, UnionClient(client)) if len(split_topics(self._names["events"])) > 1 else client
        settings = self._run.settings.model_copy(update={"kafka": self._topic.settings})
        decoders = {
            role: MessageDecoder(settings, client.accessors, name) for role, name in self._names.items()
        }
        consumers, end_offsets = {}, {}
        for role in sorted(self._names, reverse=True):  # Labels come first, since events release them.
            consumers[role] = stack.enter_context(
                contextlib.closing(client.create_consumer(self._names[role]))
            )
            end_offsets[role] = self._assign_partitions(client, consumers[role], role)
        while not self._stop.is_set():
            message_count = 0
            for role, consumer in consumers.items():
                for partition, items, next_offset in consumer.poll(_POLL_MESSAGES, 0):
                    offsets = np.fromiter(map(client.accessors.offset, items), np.int64, len(items))
                    messages = Messages(self._names[role], items, np.full(len(items), partition), offsets)
                    for batch in decoders[role].decode_batches(messages):
                        self._add_batch(batch, is_labels=role == "labels")
                    previous = self._offsets[role][partition]
                    self._offsets[role][partition] = max(
                        next_offset or 0, int(offsets.max(initial=previous - 1)) + 1
                    )
                    message_count += len(items)
            if all(
                self._offsets[role][key] >= end
                for role, ends in end_offsets.items()
                for key, end in ends.items()
            ):
                self._caught_up.set()
            self._stop.wait(_POLL_SECONDS * (message_count < _POLL_MESSAGES))

    def _assign_partitions(self, client: Client, consumer: Consumer, role: str) -> dict[int, int]:
        """Start at the snapshot's offsets or, for a replay's, at its time. Return the end offsets."""
        name = self._names[role]
        partitions = range(require_topic(client, name, "READ").partition_count)
        first, end = (client.list_offsets(name, partitions, bound) for bound in (EARLIEST, LATEST))
        if role not in self._offsets:
            later = client.list_offsets(name, partitions, int(self._run.header.time * 1000))
            self._offsets[role] = {key: end[key] if offset < 0 else offset for key, offset in later.items()}
        self._offsets[role] = {key: max(first[key], self._offsets[role].get(key, 0)) for key in partitions}
        consumer.assign_partitions(self._offsets[role])
        return end

    def _add_batch(self, batch: Batch, *, is_labels: bool) -> None:
        preprocessor = self._run.preprocessor
        validator = preprocessor.label_validator if is_labels else preprocessor.event_validator
        with self._lock:
            examples = validator.validate_batch(batch, is_live=True)[0]
            if examples.times is None or not (count := len(examples.rows)):
                return
            if is_labels:
                preprocessor.add_labels(examples.ids, examples.times, examples.labels)
            else:
                watermarks = np.full(count, np.median(examples.times)) if preprocessor.join else None
                preprocessor.prepare_events(examples, watermarks, np.zeros(count, np.bool_))
