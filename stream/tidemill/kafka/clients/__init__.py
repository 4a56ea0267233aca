"""One client protocol, with adapters for confluent-kafka and kafka-python."""
