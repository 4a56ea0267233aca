"""The private Ray API that `isolate_ray_node` patches, and the private instance that depends on it."""

import inspect
from unittest import mock

import numpy as np
import pytest
import ray
from ray._private import node, ray_constants, services

from tests.cluster.support import make_settings
from tidemill.cluster.actors import connect_to_ray, isolate_ray_node, parallel_map
from tidemill.errors import UsageError


def test_patched_attributes_exist_and_ray_uses_them():
    original_method = node.Node.start_api_server
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    # The patched method is the node's only call of the function that starts the process.
    assert "services.start_api_server(" in inspect.getsource(original_method)
    assert inspect.getsource(node).count("services.start_api_server(") == 1
    assert "ray_constants.ENABLE_RAY_CLUSTER:" in inspect.getsource(services.get_node_ip_address)
    with isolate_ray_node():
        assert node.Node.start_api_server is not original_method
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert ray_constants.env_bool(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True) is False
    assert node.Node.start_api_server is original_method


@pytest.fixture(scope="module")
def started_process_types():
    """Start a private instance, and yield the type of every process that Ray's launcher was called for."""
    start_process, process_types = services.start_ray_process, []

    def record_process(command, process_type, *arguments, **options):
        process_types.append(process_type)
        # The API server queries metadata addresses, so it must not start even if the isolation is broken.
        assert process_type != ray_constants.PROCESS_TYPE_DASHBOARD
        return start_process(command, process_type, *arguments, **options)

    with mock.patch.object(services, "start_ray_process", record_process), connect_to_ray(make_settings(), 1):
        yield process_types


def test_private_instance_never_starts_the_api_server(started_process_types):
    assert "PROCESS_TYPE_DASHBOARD" in inspect.getsource(services.start_api_server)
    assert ray_constants.PROCESS_TYPE_RAYLET in started_process_types
    assert ray_constants.PROCESS_TYPE_DASHBOARD not in started_process_types
    assert [entry["NodeManagerAddress"] for entry in ray.nodes()] == ["127.0.0.1"]


@pytest.mark.usefixtures("started_process_types")
def test_parallel_map_keeps_order_and_passes_writable_arrays():
    arrays = [np.full(100_000, index) for index in range(3)]
    results = list(parallel_map(lambda array: np.add(array, 1, out=array), arrays, 2))
    assert [(result[0], result.flags.writeable) for result in results] == [(1, True), (2, True), (3, True)]


@pytest.mark.usefixtures("started_process_types")
def test_parallel_map_raises_a_usage_error_unwrapped():
    def raise_usage_error(item):
        raise UsageError(f"Invalid item {item}.")

    with pytest.raises(UsageError, match=r"^Invalid item 7\.$"):
        list(parallel_map(raise_usage_error, [7], 1))
