"""The kafka-python adapter's use of the host program's logging configuration."""

import importlib
import logging
import socket

import pytest

from tidemill.kafka.clients import kafka_python
from tidemill.kafka.clients.protocol import ClientConfig, RetriableKafkaError


def test_import_and_a_failed_connection_leave_the_kafka_logger_unchanged(monkeypatch):
    logger, host_handler = logging.getLogger("kafka"), logging.NullHandler()
    monkeypatch.setattr(logger, "handlers", [host_handler])
    monkeypatch.setattr(logger, "propagate", True)
    importlib.reload(kafka_python)
    with socket.socket() as closed_port:  # Bound, so that no other process can listen on it.
        closed_port.bind(("127.0.0.1", 0))
        config = ClientConfig(f"127.0.0.1:{closed_port.getsockname()[1]}", 1.0, {}, [])
        with pytest.raises(RetriableKafkaError, match="Cannot connect"):
            kafka_python.KafkaPythonClient(config)
    assert (logger.handlers, logger.propagate) == ([host_handler], True)
