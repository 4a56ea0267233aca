"""SIGKILL of an active run that has a standby, with the run directory in S3."""

import os
import shutil

from tests.kafka import topics
from tests.kafka.broker_failures import Traffic, report_output, start_run
from tests.support import wait_until
from tidemill.store.snapshots import SnapshotStore


def kill_active_process(live, directory):
    """Kill the active process and delete its disk under load, and report on the output."""
    live = live.derive_run(live.output_directory.name, "engine.snapshot_every=1s", "features.bits=10")
    environments = {}
    for name in ("active", "standby"):
        (directory / name).mkdir(parents=True)
        environments[name] = os.environ | {"TMPDIR": str(directory / name)}
    store, log_path = SnapshotStore(live.output_directory), directory / "standby.log"
    with (
        Traffic(live) as traffic,
        log_path.open("w") as log,
        start_run(live, env=environments["active"]) as active,
    ):
        traffic.wait_for_new_predictions()
        with start_run(live, "--standby", env=environments["standby"], stderr=log) as standby:
            wait_until(lambda: "Standing by" in log_path.read_text(), topics.TIMEOUT_SECONDS)
            wait_until(lambda: store.list_headers()[-1].event_count, topics.TIMEOUT_SECONDS)
            traffic.wait_for_new_predictions()
            assert "Taking over" not in log_path.read_text()
            active.kill()
            active.wait()
            shutil.rmtree(directory / "active")
            traffic.wait_for_new_predictions()
            traffic.drain()
            standby.terminate()
            assert standby.wait(topics.TIMEOUT_SECONDS) == 0, log_path.read_text()
    versions = sorted(record["model_version"] for record in live.read())
    return report_output(live, traffic) | {
        "learned": store.list_headers()[-1].summary["learned"],
        "every version once": versions == list(range(traffic.sent_count)),
    }
