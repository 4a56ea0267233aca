"""Repeated SIGKILL of a real run. The tests send a few signals, and `benchmarks.crashes` many."""

import random
import signal
import subprocess
import time

import numpy as np

from tests.kafka import topics
from tests.kafka.support import (
    CLI_COMMAND,
    LONG_TIMEOUT,
    build_set_options,
    generate_records,
    index_by_id,
    replay_records,
)
from tests.support import wait_until

PARTITION_COUNT = 3


def kill_repeatedly(live, event_count, kill_count, restart_broker=False):
    """Send the events in chunks, kill the run during each chunk but the last, and report on its output."""
    rng, rows = random.Random(0), generate_records(event_count)
    options = build_set_options(f"engine.snapshot_every={event_count // 7}", "features.bits=10", LONG_TIMEOUT)
    command = [*CLI_COMMAND, *live.build_arguments(*options)]
    chunks = np.array_split(np.array(rows), kill_count + 1 + restart_broker)
    topics.create_topic(live.broker, live.topic, PARTITION_COUNT)
    topics.create_topic(live.broker, f"{live.topic}.predictions", PARTITION_COUNT)
    for kill_index in range(kill_count):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                if restart_broker and kill_index == kill_count // 2:
                    _write_and_wait_for_output(live, chunks.pop(0), 0.3, process)
                    live.broker.restart(signal.SIGKILL)
                _write_and_wait_for_output(live, chunks.pop(0), rng.uniform(0.05, 0.95), process)
                time.sleep(rng.choice([0, 0, 0.02, 0.1]))
            finally:
                process.kill()
    live.write(chunks.pop(), PARTITION_COUNT)
    subprocess.run([*command, "--until-idle", "0"], check=True, stdout=subprocess.DEVNULL)
    predictions, summary = live.read(), live.summary()
    actual = index_by_id(predictions)
    ordered_rows = [rows[id] for id in sorted(actual, key=lambda id: actual[id][1])]
    return {
        "predictions": len(predictions),
        "distinct ids": len(actual),
        "learned": summary["learned"],
        "equal to a replay in that order": replay_records(
            live.output_directory.with_name("replay"), ordered_rows
        )
        == actual,
        "aborted offsets and markers": _sum_end_offsets(live) - len(predictions),
    }


def _write_and_wait_for_output(live, chunk, fraction, process):
    """Return when the output for `fraction` of `chunk` has been written, whether or not it is committed."""
    target_offset = _sum_end_offsets(live) + fraction * len(chunk)
    live.write(chunk, PARTITION_COUNT)
    wait_until(lambda: process.poll() is not None or _sum_end_offsets(live) >= target_offset, 600)
    assert process.poll() is None, f"The run exited with status {process.returncode} before the kill."


def _sum_end_offsets(live):
    return topics.sum_end_offsets(live.broker, f"{live.topic}.predictions", PARTITION_COUNT)
