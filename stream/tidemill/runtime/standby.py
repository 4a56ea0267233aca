"""A standby's wait for its turn to write a run directory.

A consumer group elects one of the run's standbys, and that one waits for the directory's lock. Recovery then
fences the previous writer's transactions, so even a wrong suspicion of its death repeats no output.
"""

import contextlib
import logging
import threading
from typing import Any

from tidemill.kafka.clients.protocol import Client, RetriableKafkaError
from tidemill.kafka.topics import get_standby_group
from tidemill.runtime.checkpoints import CheckpointManager
from tidemill.store.directory import ObjectStorageError
from tidemill.store.writer import DirectoryLockedError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def wait_for_takeover(
    client: Client,
    topic: str,
    checkpoints: CheckpointManager[Any],
    stack: contextlib.ExitStack,
    stop: threading.Event,
) -> bool:
    """Enter `checkpoints` on `stack` once this process is elected and the directory has no live writer.

    Return False if `stop` was set first.
    """
    log.info("Standing by for %s.", checkpoints.location)
    group, last_error = get_standby_group(topic, checkpoints.location.get_canonical_name()), None
    while not stop.is_set():
        try:
            # Leaving the group on takeover elects the next standby.
            with contextlib.closing(client.join_group(group, topic)) as member:
                while not stop.is_set():
                    if 0 in member.poll_assignment(_POLL_SECONDS):
                        with contextlib.suppress(DirectoryLockedError):
                            stack.enter_context(checkpoints)
                            log.info("Taking over %s.", checkpoints.location)
                            return True
        except (RetriableKafkaError, ObjectStorageError) as error:
            if str(error) != last_error:
                log.warning("%s Still standing by.", error)
            last_error = str(error)
            stop.wait(_POLL_SECONDS)
    return False
