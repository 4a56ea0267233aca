"""How a `KafkaCommitter` groups steps into transactions while the broker is slow."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from tidemill.errors import TidemillError
from tidemill.kafka.committer import KafkaCommitter
from tidemill.kafka.journal import EVENTS, OffsetRange
from tidemill.kafka.source import KafkaCursor
from tidemill.kafka.topics import TopicNames
from tidemill.positions import KafkaPosition, TopicOffsets
from tidemill.protocols import Poll
from tidemill.steps import Output

TIMEOUT_SECONDS = 60


class BlockingJournal:
    """Each commit waits for `is_released`, and then raises `error` if there is one."""

    def __init__(self, error=None):
        self.error, self.transactions = error, []
        self.has_started, self.is_released = threading.Event(), threading.Event()

    def commit(self, manifests, messages, group_offsets):
        self.transactions.append([manifest.step for manifest in manifests])
        self.has_started.set()
        assert self.is_released.wait(TIMEOUT_SECONDS)
        if self.error:
            raise self.error
        return len(self.transactions)

    def close(self):
        pass


def create_offsets(offset):
    return TopicOffsets(topic="clicks", id="id", offsets={0: offset})


@contextlib.contextmanager
def queue_steps_behind_first(journal, step_count):
    """Yield a committer that was given `step_count` steps while the first one's transaction was open."""
    position = KafkaPosition(prefix="clicks", topics={EVENTS: create_offsets(0)})
    clock = SimpleNamespace(time=float, monotonic=float)
    committer = KafkaCommitter(journal, None, TopicNames("clicks", "run"), position, clock)
    with contextlib.closing(committer):
        for offset in range(1, step_count + 1):
            ranges = {EVENTS: OffsetRange(next_offsets=create_offsets(offset), record_count=1)}
            committer.add(Poll([], KafkaCursor(ranges, [], has_backlog=False), 0.0), [Output()])
            assert journal.has_started.wait(TIMEOUT_SECONDS)
        journal.is_released.set()
        yield committer


def test_steps_that_arrive_during_a_transaction_share_the_next():
    journal = BlockingJournal()
    with queue_steps_behind_first(journal, 4) as committer:
        position = committer.flush()
    assert list(filter(None, journal.transactions)) == [[1], [2, 3, 4]]
    assert (position.step, position.topics[EVENTS].offsets) == (4, {0: 4})


def test_queued_steps_are_not_committed_after_a_failed_transaction():
    journal = BlockingJournal(TidemillError("fenced"))
    with queue_steps_behind_first(journal, 4) as committer, pytest.raises(TidemillError, match="fenced"):
        committer.flush()
    assert journal.transactions == [[1]]
    assert committer.committed_position.step == 0
