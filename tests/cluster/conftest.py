import pytest


@pytest.fixture(scope="module")
def cluster():
    from tests.cluster.nodes import start_cluster

    with start_cluster() as two_node_cluster:
        yield two_node_cluster
