"""The Kafka fixture: a run directory whose journal has manifests after its last snapshot."""

import base64
import json
import uuid
import zipfile

from confluent_kafka import Consumer, KafkaError, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

import tidemill
from tests.compatibility.scenarios import Scenario, generate_events, predict_probes

EVENT_TOPIC = "format-1-events"
TIMEOUT_SECONDS = 120
# The path challenger skips rows while it refits, which the journal records as `skip` commands.
KAFKA_SCENARIO = Scenario(
    {
        "engine.batch_size": 200,
        "snapshots.keep": 100,
        "sample.size": 200,
        "path.count": 5,
        "path.folds": 2,
        "challengers.refit.kind": "path",
        "challengers.refit.refit_every": 300,
    }
)


def create_topic(address, topic):
    """Create `topic` with one partition and return its topic id."""
    client = AdminClient({"bootstrap.servers": address, "log_level": 0})
    client.create_topics([NewTopic(topic, 1)])[topic].result()
    while topic not in client.list_topics(timeout=TIMEOUT_SECONDS).topics:
        client.poll(0.05)
    topic_id = client.describe_topics(TopicCollection([topic]))[topic].result().topic_id
    return str(uuid.UUID(bytes=base64.b64decode(f"{topic_id}==")))


def produce_messages(address, topic, values):
    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True, "log_level": 0})
    for value in values:
        producer.produce(topic, value, partition=0)
    assert producer.flush(TIMEOUT_SECONDS) == 0


def produce_events(address, start, stop):
    produce_messages(address, EVENT_TOPIC, map(json.dumps, generate_events(start, stop)))


def consume_messages(address, topic):
    """Return [offset, text] for each committed message in partition 0 of `topic`."""
    options = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False, "log_level": 0}
    messages = []
    with Consumer({"bootstrap.servers": address} | options) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        while not (message := consumer.poll(TIMEOUT_SECONDS)).error():
            messages.append([message.offset(), message.value().decode()])
    assert message.error().code() == KafkaError._PARTITION_EOF
    return messages


def run_until_idle(address, directory, settings=None):
    settings = {"monitor.port": "off", "kafka.timeout": "60s"} | (settings or {})
    return tidemill.run(
        address, EVENT_TOPIC, out=directory / "run", label="clicked", settings=settings, until_idle=0.5
    )


def load_topics(address, directory):
    """Load `directory/topics.json` into the broker. Return the number of events.

    The broker assigns a new topic id, which replaces the recorded one in the journal and the snapshots.
    """
    topics = json.loads((directory / "topics.json").read_text())
    old_id, new_id = topics["event_topic_id"], create_topic(address, EVENT_TOPIC)
    produce_messages(address, EVENT_TOPIC, [value for _, value in topics["events"]])
    # Transaction markers occupied some offsets. Copies of the first writer marker fill those.
    journal = dict(topics["journal"])
    values = [journal.get(offset, journal[0]).replace(old_id, new_id) for offset in range(max(journal) + 1)]
    create_topic(address, topics["journal_topic"])
    produce_messages(address, topics["journal_topic"], values)
    for path in (directory / "run" / "snapshots").iterdir():
        with zipfile.ZipFile(path) as snapshot:
            members = {name: snapshot.read(name) for name in snapshot.namelist()}
        members["header.json"] = members["header.json"].replace(old_id.encode(), new_id.encode())
        with zipfile.ZipFile(path, "w") as snapshot:
            for name, content in members.items():
                snapshot.writestr(name, content)
    return len(topics["events"])


def resume_kafka_run(address, directory):
    """Recover `directory/run` from its journal, then consume more events. Return the results of both."""
    event_count = load_topics(address, directory)
    results = {"recovered_summary": run_until_idle(address, directory)}
    results["recovered_probes"] = predict_probes(directory)
    produce_events(address, event_count, event_count + KAFKA_SCENARIO.resume_row_count)
    run_until_idle(address, directory)
    messages = consume_messages(address, f"{EVENT_TOPIC}.predictions")
    return results | {"predictions": [json.loads(value) for _, value in messages]}
