"""The Kafka broker and the S3 server that the tests share, as a pytest plugin."""

import os
import uuid

import pytest

from tests.broker import Broker, BrokerUnavailableError
from tests.s3_server import S3Server, S3UnavailableError


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """A running `Broker`. Clients connect to `broker.address`."""
    try:
        instance = Broker(tmp_path_factory.mktemp("broker"), secure=True)
    except BrokerUnavailableError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    with instance:
        yield instance


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    try:
        instance = S3Server(tmp_path_factory.mktemp("s3"))
    except S3UnavailableError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    with instance:
        yield instance


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A running `S3Server`, which this process and its children are configured to use."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def topic():
    """A topic name that no other test uses."""
    return f"events-{uuid.uuid4().hex[:8]}"
