"""Access to a real broker's topics through confluent-kafka directly, independent of tidemill's adapters."""

import json

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.support import wait_until

TIMEOUT_SECONDS = 180
"""For conditions that depend on the broker, which is slow on a loaded machine."""


def create_admin_client(broker):
    return AdminClient({"bootstrap.servers": broker.address, "log_level": 0})


def call_admin(broker, method_name, *arguments):
    """Call the `AdminClient` method `method_name`, and return the results of all its futures."""
    client = create_admin_client(broker)
    return [future.result() for future in getattr(client, method_name)(*arguments).values()]


def get_partition_counts(broker):
    metadata = create_admin_client(broker).list_topics(timeout=60).topics
    return {name: len(topic.partitions) for name, topic in metadata.items()}


def create_topic(broker, name, partition_count=1, **config):
    config = {key.replace("_", "."): str(value) for key, value in config.items()}
    call_admin(broker, "create_topics", [NewTopic(name, partition_count, config=config)])
    wait_until(lambda: _has_leaders(broker, name, partition_count), TIMEOUT_SECONDS)


def sum_end_offsets(broker, name, partition_count):
    request = {TopicPartition(name, partition): OffsetSpec.latest() for partition in range(partition_count)}
    return sum(result.offset for result in call_admin(broker, "list_offsets", request))


def _has_leaders(broker, name, partition_count):
    """A broker lists a new topic in its metadata before it leads the topic's partitions."""
    try:
        sum_end_offsets(broker, name, partition_count)
    except KafkaException:
        return False
    return True


def create_producer(broker, **options):
    defaults = {"bootstrap.servers": broker.address, "enable.idempotence": True, "retry.backoff.ms": 10}
    return Producer(defaults | {"log_level": 0} | options)


def write_values(broker, name, values, partitions=1, **options):
    """Send dicts as JSON, and bytes or None unchanged, round-robin over `partitions` partitions.

    Each of `options` is an argument of `produce`, with one entry per value.
    """
    if name not in get_partition_counts(broker):
        create_topic(broker, name, partitions)
    producer = create_producer(broker)
    producer.list_topics(name)
    for index, value in enumerate(values):
        value = json.dumps(value) if isinstance(value, dict) else value
        message_options = {key: column[index] for key, column in options.items()}
        producer.produce(name, value, partition=index % partitions, **message_options)
    assert producer.flush(60) == 0


def create_consumer(broker, name, **options):
    """Return a read-committed consumer at the start of every partition of the topic `name`."""
    defaults = {"bootstrap.servers": broker.address, "group.id": "test", "enable.auto.commit": False}
    consumer = Consumer(defaults | {"isolation.level": "read_committed", "log_level": 0} | options)
    partitions = consumer.list_topics(name, timeout=60).topics[name].partitions
    consumer.assign([TopicPartition(name, partition, OFFSET_BEGINNING) for partition in partitions])
    return consumer


def read_messages(broker, name):
    """Yield every committed message of the topic `name`, which need not exist yet."""
    unfinished_partitions = set(range(get_partition_counts(broker).get(name, 0)))
    if not unfinished_partitions:
        return
    options = {"enable.partition.eof": True, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10}
    with create_consumer(broker, name, **options) as consumer:
        while unfinished_partitions:
            for message in consumer.consume(10_000, 0.02):
                if not message.error():
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished_partitions.discard(message.partition())
                else:
                    raise KafkaException(message.error())


def read_values(broker, name):
    """Return the committed JSON values of the topic `name`."""
    return [json.loads(message.value()) for message in read_messages(broker, name)]
