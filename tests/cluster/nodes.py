"""Real Ray nodes on loopback, with fault injection."""

import contextlib

import psutil
from ray.cluster_utils import Cluster

from tidemill.cluster.actors import NO_ACCELERATORS, isolate_ray_node

_NODE_OPTIONS = NO_ACCELERATORS | {"object_store_memory": 80 << 20}


def _add_node(cluster, attempt_count=3):
    """Retry, because a loaded machine can exceed Ray's fixed startup timeout."""
    try:
        return cluster.add_node(num_cpus=1, include_dashboard=False, **_NODE_OPTIONS)
    except Exception as error:
        if "timed out" not in str(error).lower() or attempt_count == 1:
            raise
        return _add_node(cluster, attempt_count - 1)


class TwoNodeCluster:
    """A head and a second node with one CPU each, so that two workers run on different nodes."""

    def __init__(self, cluster):
        self._cluster, self.address = cluster, cluster.address
        self._second_node = _add_node(cluster)

    def find_second_node_worker(self):
        raylet = psutil.Process(self._second_node.all_processes["raylet"][0].process.pid)
        for child in raylet.children():
            with contextlib.suppress(psutil.Error):
                if " ".join(child.cmdline()).startswith(("ray::ReplayWorker", "ray::StreamWorker")):
                    return child
        raise AssertionError("No worker is on the second node.")

    def kill_actor(self):
        self.find_second_node_worker().kill()

    def kill_node(self):
        """Kill the second node with its worker. Then add a replacement, as an autoscaler would."""
        worker = self.find_second_node_worker()
        self._cluster.remove_node(self._second_node, allow_graceful=False)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
        self._second_node = _add_node(self._cluster)


@contextlib.contextmanager
def start_cluster():
    with isolate_ray_node():
        cluster = Cluster(shutdown_at_exit=True)
        try:
            _add_node(cluster)
            yield TwoNodeCluster(cluster)
        finally:
            cluster.shutdown()


class ActionScheduler:
    """An observer that calls each of `actions`, pairs of an event count and a callback, once and in order."""

    def __init__(self, *actions):
        self.actions = list(actions)

    def update(self, status):
        if self.actions and status.run.event_count >= self.actions[0][0]:
            self.actions.pop(0)[1]()
