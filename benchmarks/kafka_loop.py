"""A baseline consume, learn and produce loop: `python -m benchmarks.kafka_loop LIBRARY BROKERS TOPIC COUNT`.

The library `no-op` neither parses nor learns, and so measures the client's maximum throughput.
"""

import json
import math
import sys

import orjson
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.loops import LEARNER_FACTORIES

_NO_OP_MESSAGE = b'{"partition":0,"offset":1234567,"prediction":0.21234567890123456,"model_version":1234567}'


def main(library, brokers, topic, event_count):
    options = {"bootstrap.servers": brokers}
    consumer = Consumer(options | {"group.id": library, "fetch.queue.backoff.ms": 10})
    producer = Producer(options | {"queue.buffering.max.messages": 0})
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    output_topic = f"{topic}.{library}"
    process_event = None if library == "no-op" else LEARNER_FACTORIES[library]()
    producer.list_topics(output_topic)
    processed_count, total_loss = 0, 0.0
    while processed_count < int(event_count):
        messages = consumer.consume(min(5000, int(event_count) - processed_count), 0.1)
        for message in messages:
            if process_event is None:
                producer.produce(output_topic, _NO_OP_MESSAGE)
                continue
            event = orjson.loads(message.value())
            label = event["label"]
            prediction = process_event(event)
            total_loss -= math.log(max(prediction if label else 1 - prediction, 1e-7))
            record = {"partition": message.partition(), "offset": message.offset(), "prediction": prediction}
            producer.produce(output_topic, orjson.dumps(record))
        producer.poll(0)
        processed_count += len(messages)
    producer.flush()
    print(json.dumps([processed_count, total_loss / processed_count if process_event else None]))


if __name__ == "__main__":
    main(*sys.argv[1:])
