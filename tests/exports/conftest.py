import pytest

from tests.exports.support import Replayer, generate_orders


@pytest.fixture
def replayer(tmp_path):
    return Replayer(tmp_path)


@pytest.fixture
def orders():
    return generate_orders()
