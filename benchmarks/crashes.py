"""Exactly-once output with each client, over 20 SIGKILLs of a run and one of its broker. Not timed."""

import shutil

from benchmarks.common import print_table
from tests.broker import Broker
from tests.kafka.crash_injection import kill_repeatedly
from tests.kafka.support import LiveRun

EVENT_COUNTS = {"confluent": 1_000_000, "kafka-python": 200_000}
KILL_COUNT = 20


def run_benchmark(options):
    directory, results = options.work_directory / "crashes", []
    kill_count = max(2, round(KILL_COUNT * min(options.scale, 1)))
    shutil.rmtree(directory, ignore_errors=True)
    with Broker(directory / "broker") as broker:
        for client, full_count in EVENT_COUNTS.items():
            event_count = int(full_count * options.scale)
            run = LiveRun(broker, client, directory / client / "run", (f"kafka.client={client}",))
            result = {"client": client, "events": event_count, "kills": kill_count, "broker restarts": 1}
            results.append(result | kill_repeatedly(run, event_count, kill_count, restart_broker=True))
    print_table("Crashes on three partitions", results)
    for result in results:
        counts = {result[name] for name in ("events", "predictions", "distinct ids", "learned")}
        if len(counts) > 1 or not result["equal to a replay in that order"]:
            raise RuntimeError(f"The output in {directory} is not exactly-once: {result}.")
    shutil.rmtree(directory)
