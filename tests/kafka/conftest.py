import pytest

from tests.kafka.support import LiveRun


@pytest.fixture(params=["confluent", "kafka-python"])
def client(request):
    return request.param


@pytest.fixture
def live(request, broker, topic, tmp_path):
    """A `LiveRun` on each client if the test requests the `client` fixture, or else on the default."""
    client = request.getfixturevalue("client") if "client" in request.fixturenames else "confluent"
    return LiveRun(broker, topic, tmp_path / "run", (f"kafka.client={client}",))
