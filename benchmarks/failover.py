"""The pause in a run's output when each of three brokers is killed, and when a standby takes over."""

import os
import shutil
from pathlib import Path

from benchmarks.common import print_table
from tests.broker import Broker, Cluster
from tests.kafka.broker_failures import CLIENTS, kill_brokers, list_partitions
from tests.kafka.process_failures import kill_active_process
from tests.kafka.support import LiveRun
from tests.s3_server import S3Server


def run_benchmark(options):
    directory = options.work_directory / "failover"
    shutil.rmtree(directory, ignore_errors=True)
    with Cluster(directory / "cluster") as cluster:
        broker_results = kill_brokers(cluster, directory, cluster.brokers)
        if (replica_counts := {len(partition.replicas) for partition in list_partitions(cluster)}) != {3}:
            raise RuntimeError(f"Every topic should have 3 replicas, not {replica_counts}.")
    print_table("SIGKILL of each of three brokers in turn", broker_results)
    standby_results = []
    with Broker(directory / "broker") as broker, S3Server(directory / "s3") as s3:
        os.environ.update(s3.environment)
        for client in CLIENTS:
            live = LiveRun(broker, client, Path(s3.create_url()), (f"kafka.client={client}",))
            standby_results.append(
                {"client": client} | kill_active_process(live, directory / "disks" / client)
            )
    print_table("SIGKILL of the active process, with the run directory in S3", standby_results)
    for result in (*broker_results, *standby_results):
        if not result["every id once"]:
            raise RuntimeError(f"The output in {directory} is not exactly-once: {result}.")
    shutil.rmtree(directory)
