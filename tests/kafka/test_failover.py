"""The loss of a broker, of the active process and of object storage."""

import contextlib
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException

from tests.kafka import topics
from tests.kafka.process_failures import kill_active_process
from tests.kafka.support import generate_records, index_by_id, replay_records
from tests.support import wait_until
from tidemill.api.jobs import execute_stream
from tidemill.kafka.clients import confluent
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.preflight import PROBLEM, run_checks
from tidemill.runtime.checkpoints import RunRequest
from tidemill.store import replication
from tidemill.store.directory import ObjectStorageError
from tidemill.store.object_directory import HEARTBEAT_FILE
from tidemill.store.snapshots import SnapshotStore


def test_an_admin_client_that_addresses_a_dead_controller_is_replaced(live, monkeypatch):
    instances = []

    class StaleAdminClient(confluent.AdminClient):
        def __init__(self, options):
            super().__init__(options)
            instances.append(self)

        def list_offsets(self, *arguments, **options):
            if self is instances[0]:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            return super().list_offsets(*arguments, **options)

    monkeypatch.setattr(confluent, "AdminClient", StaleAdminClient)
    live.write(generate_records(10))
    assert live.run("kafka.outage_limit=60s")["events"] == 10


def test_new_topics_need_as_many_replicas_as_the_input(live, client):
    """The one broker cannot hold three replicas. `benchmarks.failover` uses three brokers."""
    live.write([])
    with contextlib.closing(connect(live.broker.address, live.build_settings().kafka)) as connection:
        describe_topic = connection.describe_topic
        connection.describe_topic = lambda name: (
            (topic := describe_topic(name)) and topic._replace(replica_count=3)
        )
        results = list(run_checks(connection, live.topic, None, live.build_settings()))
    problems = [message for severity, message in results if severity == PROBLEM]
    assert len(problems) == 4
    assert all("replica" in message.lower() for message in problems)


def test_a_standby_resumes_from_s3_after_the_active_process_is_killed(live, s3, tmp_path):
    result = kill_active_process(dataclasses.replace(live, output_directory=Path(s3.create_url())), tmp_path)
    assert result["every id once"] and result["every version once"]
    assert result["learned"] == result["events"]


def test_one_member_is_elected_and_another_follows_it(live, client):
    live.write([], partitions=2)
    with contextlib.closing(connect(live.broker.address, live.build_settings().kafka)) as connection:
        members = [connection.join_group(f"tidemill-{live.topic}", live.topic) for _ in range(2)]

        def find_leader():
            with ThreadPoolExecutor() as executor:
                assignments = list(executor.map(lambda member: member.poll_assignment(1), members))
            return sorted(map(list, assignments)) == [[0], [1]] and members[assignments.index({0})]

        members.remove(leader := wait_until(find_leader, topics.TIMEOUT_SECONDS))
        leader.close()
        with contextlib.closing(members[0]) as follower:
            wait_until(lambda: 0 in follower.poll_assignment(1), topics.TIMEOUT_SECONDS)


def test_a_standby_that_is_stopped_leaves_the_active_run_alone(live):
    live.write(generate_records(10))
    request, stop = RunRequest(live.output_directory, live.build_settings()), threading.Event()
    with live.run_in_background() as active:
        live.wait_for_predictions(10, active)
        threading.Timer(2, stop.set).start()
        assert execute_stream(request, live.broker.address, live.topic, stop=stop, is_standby=True) is None
        live.write(generate_records(10, first_id=10))
        live.wait_for_predictions(20, active)
    assert active.result()["events"] == 20


def test_an_s3_outage_delays_snapshots_and_loses_nothing(live, s3, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(replication, "FLUSH_TIMEOUT_SECONDS", 0)
    assignments = (
        "engine.snapshot_every=20",
        "engine.batch_size=20",
        "snapshots.keep=2",
        "snapshots.keep_days=0",
        "snapshots.max_held=0",
    )
    live = dataclasses.replace(live, output_directory=Path(s3.create_url()), assignments=assignments)
    rows, store = generate_records(600), SnapshotStore(live.output_directory)

    def write_and_wait(start, end):
        for index in range(start, end, 50):
            live.write(rows[index : index + 50])
            live.wait_for_predictions(index + 50, future)

    def is_uploaded(event_count):
        return any(header.event_count == event_count for header in store.list_headers())

    live.write([])
    with contextlib.ExitStack() as outage, live.run_in_background() as future:
        write_and_wait(0, 100)
        wait_until(lambda: is_uploaded(100))
        with s3.simulate_outage():
            write_and_wait(100, 200)
            wait_until(lambda: "will be uploaded later" in caplog.text)
        wait_until(lambda: is_uploaded(200))
        outage.enter_context(s3.simulate_outage())
        write_and_wait(200, 500)
    assert isinstance(future.exception(), ObjectStorageError)
    assert store.list_headers()[-1].event_count == 200
    store.directory.remove(HEARTBEAT_FILE)  # Skips the wait for the lease, which the run could not release.
    live.write(rows[500:])
    assert live.run()["learned"] == 600
    assert index_by_id(live.read()) == replay_records(tmp_path / "replay", rows)
