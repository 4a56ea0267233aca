"""The stream job: learning from Kafka, with recovery after each retriable failure."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from tidemill.commands import Command
from tidemill.concurrency import Clock
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError, UsageError
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.clients.protocol import Client, RetriableKafkaError
from tidemill.kafka.committer import KafkaCommitter
from tidemill.kafka.journal import EVENTS, LABELS, Journal, WriterMarker
from tidemill.kafka.source import KafkaCursor, KafkaSource
from tidemill.kafka.start_offsets import ensure_output_topics, initialize_position
from tidemill.kafka.topics import Shard, TopicNames, require_topic
from tidemill.kafka.union import UnionClient, split_topics
from tidemill.positions import KafkaPosition, get_kafka_position
from tidemill.protocols import Observer, RunStatus, Summary
from tidemill.runtime import validation
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.runner import Runner
from tidemill.runtime.standby import wait_for_takeover
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 15.0
"""Longer than a cluster takes to replace a dead broker's leaders, with Kafka's default timeouts."""


class KafkaInput(NamedTuple):
    brokers: str
    topic: str
    """The topic of events, or the name of a union of topics."""
    label_topic: str | None = None
    idle_timeout_seconds: float | None = None
    """If set, stop after catching up and receiving nothing for this long."""

    @property
    def topics(self) -> dict[str, str]:
        return {EVENTS: self.topic} | ({LABELS: self.label_topic} if self.label_topic else {})

    def get_names(self, settings: Settings, run_id: str) -> TopicNames:
        return TopicNames(settings.kafka.output_prefix or split_topics(self.topic)[0], run_id)

    def validate(self, settings: Settings, position: KafkaPosition | None) -> None:
        """Check the label settings, and that a resumed run's topics are those of its `position`."""
        if self.label_topic in split_topics(self.topic):
            raise UsageError("--labels must name another topic than --topic.")
        validation.validate_labels(settings, has_label_input=bool(self.label_topic))
        if position is None:
            return
        topics = {role: offsets.topic for role, offsets in position.topics.items()}
        if (topics, position.prefix) != (self.topics, self.get_names(settings, "").prefix):
            raise UsageError(
                f"The run in --out reads {' and '.join(topics.values())} and writes {position.prefix}.*. "
                "Keep --topic, --labels and kafka.output_prefix as they were, or choose a new --out."
            )


@contextlib.contextmanager
def connect_to_input(kafka_input: KafkaInput, settings: Settings) -> Iterator[Client]:
    """Yield a client once the topics are readable, so that a misspelt one creates no run directory."""
    with contextlib.closing(connect(kafka_input.brokers, settings.kafka)) as client:
        topics = [topic for union in kafka_input.topics.values() for topic in split_topics(union)]
        for topic in topics:
            require_topic(client, topic, "READ")
        yield cast(Client, UnionClient(client)) if len(topics) > len(kafka_input.topics) else client


def run_stream(
    request: RunRequest,
    kafka_input: KafkaInput,
    observers: Sequence[Observer],
    stop: threading.Event,
    *,
    is_standby: bool = False,
) -> Summary | None:
    """Predict, then learn, each event exactly once, until `stop` is set or the input is idle.

    A standby first waits until the run has no writer, and returns None if it is stopped before that.
    """
    checkpoints = CheckpointManager(request, Engine)
    with connect_to_input(kafka_input, request.settings) as client, contextlib.ExitStack() as stack:
        if not is_standby:
            stack.enter_context(checkpoints)
        elif not wait_for_takeover(client, split_topics(kafka_input.topic)[0], checkpoints, stack, stop):
            return None
        settings, parent = checkpoints.settings, checkpoints.parent_position
        is_from_files = checkpoints.position is None and parent and not get_kafka_position(parent)
        if is_from_files and not settings.data.time and settings.kafka.start == "earliest":
            log.warning(
                "Without data.time, events that are both in the replayed files and in the topic cannot be "
                "deduplicated. If there are any, start a new --out with kafka.start set to the files' end."
            )
        StreamJob(client, checkpoints, kafka_input, observers).run(stop)
        return checkpoints.get_summary(checkpoints.position)


class StreamJob:
    """Runs a `Runner` on one `shard`, and a new one from the last snapshot after each retriable error."""

    def __init__(
        self,
        client: Client,
        checkpoints: CheckpointManager[Any],
        kafka_input: KafkaInput,
        observers: Sequence[Observer] = (),
        *,
        shard: Shard | None = None,
        poll_shard_commands: Callable[[], Sequence[Command]] = tuple,
        clock: Clock = time,
    ) -> None:
        kafka_input.validate(checkpoints.settings, validation.require_position(checkpoints, KafkaPosition))
        self._client, self._checkpoints, self._input, self._clock = client, checkpoints, kafka_input, clock
        self._observers, self._poll_shard_commands = [self, *observers], poll_shard_commands
        self._shard = shard or Shard()
        self._names = kafka_input.get_names(checkpoints.settings, self._shard.run_id or checkpoints.run_id)
        self._journal = Journal(
            client, self._names, self._shard.number, WriterMarker(process=uuid.uuid4().hex)
        )
        self._outage_start: float | None = None
        self._is_healthy: Callable[[], bool] = bool
        self._runner: Runner[KafkaCursor] | None = None

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self._run_attempt(stop)
                break
            except RetriableKafkaError as error:
                self._checkpoints.reload()  # The engine may hold steps that Kafka never committed.
                self._wait_with_backoff(error, stop)
        if self._runner:
            self._runner.notify_observers(is_final=True)

    def update(self, status: RunStatus | None = None) -> None:
        """End an outage once the current attempt has committed a step or caught up."""
        if self._outage_start is not None and self._is_healthy():
            log.info("Recovered.")
            self._outage_start = None

    def _run_attempt(self, stop: threading.Event) -> None:
        client, checkpoints, names, shard = self._client, self._checkpoints, self._names, self._shard
        settings, position = checkpoints.settings, get_kafka_position(checkpoints.position)
        if position is None:
            parent = get_kafka_position(checkpoints.parent_position)
            position = initialize_position(client, self._input.topics, names, settings.kafka, shard, parent)
            checkpoints.save_snapshot(position)
            checkpoints.flush()  # The start offsets must be recoverable before any output is committed.
        ensure_output_topics(client, names, self._input.topic, has_labels=bool(self._input.label_topic))
        source = KafkaSource(
            *(client, settings, position, shard, lambda: checkpoints.engine.pending_count > 0),
            idle_timeout_seconds=self._input.idle_timeout_seconds,
            clock=self._clock,
        )
        committer = KafkaCommitter(
            self._journal,
            source,
            names,
            position,
            self._clock,
            id_from_key=settings.kafka.id_from_key,
            retry_seconds=min(_MAX_RETRY_SECONDS, parse_duration(settings.kafka.outage_limit)),
        )
        with contextlib.closing(committer), contextlib.closing(source):
            self._is_healthy = lambda: committer.has_committed or source.is_idle
            self._runner = Runner(
                *(checkpoints, source, committer, self._observers),
                clock=self._clock,
                poll_shard_commands=self._poll_shard_commands,
            )
            self._runner.run(stop)

    def _wait_with_backoff(self, error: RetriableKafkaError, stop: threading.Event) -> None:
        self.update()
        now, limit = self._clock.monotonic(), self._checkpoints.settings.kafka.outage_limit
        self._outage_start, self._is_healthy = now if self._outage_start is None else self._outage_start, bool
        if now - self._outage_start > parse_duration(limit):
            raise TidemillError(
                f"{error} The outage exceeded kafka.outage_limit={limit}. The same command resumes the run."
            ) from None
        log.warning("%s Recovering.", error)
        stop.wait(min(0.1 + (now - self._outage_start) / 4, 10.0))
