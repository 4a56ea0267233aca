"""The server reloads the promoted snapshot, and drops no request during a swap."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

import tidemill
from tests.runtime.support import corrupt_file
from tests.serving.support import Server, create_run, start_server
from tests.support import wait_until
from tidemill.commands import Rollback
from tidemill.serving.reloader import ModelReloader
from tidemill.store.snapshots import SnapshotStore

EVENTS = [{"x": 0.5, "site": "west", "visits": 3}, {"x": -1}]


def test_server_waits_for_a_run_then_reloads_snapshots_and_rollbacks(tmp_path):
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    with start_server(run_directory, "--set", "serve.poll_every=20ms") as server:
        assert [server.client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert server.client.post("/predict", json={"events": EVENTS}).status_code == 503
        create_run(tmp_path)
        wait_until(
            lambda: server.client.get("/readyz").status_code == 200 and server.get_model_version() == 1500
        )

        SnapshotStore(run_directory).request_rollback(500)
        wait_until(lambda: server.get_model_version() == 500)
        assert (
            server.predict(EVENTS)["predictions"]
            == tidemill.load(run_directory, 500).predict(EVENTS).tolist()
        )

        shutil.rmtree(run_directory)
        assert server.get_model_version() == 500
        expected = tidemill.load(create_run(tmp_path, 500, seed=5)).predict(EVENTS).tolist()
        wait_until(lambda: server.predict(EVENTS)["predictions"] == expected)


def test_corrupt_snapshots_leave_the_current_model_in_use(tmp_path):
    run_directory = create_run(tmp_path)
    reloader, paths = ModelReloader(run_directory), sorted((run_directory / "snapshots").iterdir())
    corrupt_file(paths[-1])
    reloader.reload_model()
    assert reloader.current.model.version == 1000

    for path in paths:
        path.write_bytes(b"")
    paths[0].unlink()
    with reloader.poll_in_background(0.01, on_first_load=lambda: None):
        wait_until(lambda: reloader.failure_count)
    assert reloader.current.model.version == 1000


def test_250_swaps_under_load_leak_no_memory_or_file_descriptors(tmp_path):
    run_directory = create_run(tmp_path, **{"sample.size": 0})
    expected = {
        version: tidemill.load(run_directory, version).predict(EVENTS).tolist() for version in (500, 1000)
    }
    store, stop = SnapshotStore(run_directory), threading.Event()
    names = {version: store.list_candidates(version)[0].name for version in expected}

    def apply_rollback(server, version):
        command_id = store.commands.get_next_id(0)
        store.commands.add(Rollback(id=command_id, version=version, snapshot=names[version]))
        store.commands.remove_through(command_id - 1)
        wait_until(lambda: server.get_model_version() == version, timeout_seconds=120)

    def send_requests(server):
        response_count = 0
        with httpx.Client(base_url=server.client.base_url, timeout=120, trust_env=False) as client:
            while not stop.wait(0.005):
                response = Server(client, server.process).predict(EVENTS * 15)
                assert response["predictions"] == expected[response["model_version"]] * 15
                response_count += 1
        return response_count

    with (
        start_server(run_directory, "--set", "serve.poll_every=1ms") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        process, rss_megabytes, descriptor_counts = psutil.Process(server.process.pid), [], []
        apply_rollback(server, 1000)
        load_future = pool.submit(send_requests, server)
        try:
            for swap_index in range(250):
                apply_rollback(server, (500, 1000)[swap_index % 2])
                if swap_index % 25 == 0:
                    assert server.client.get("/metrics").status_code == 200
                rss_megabytes.append(process.memory_info().rss / 1e6)
                descriptor_counts.append(process.num_fds())
        finally:
            stop.set()
        assert load_future.result() > 50
    assert min(rss_megabytes[-50:]) < min(rss_megabytes[25:75]) + 10
    assert min(descriptor_counts[-50:]) <= min(descriptor_counts[25:75])
