"""`replay --workers` on two real Ray nodes, and on a private instance."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

from tests.cluster.nodes import ActionScheduler
from tests.cluster.support import compute_log_loss, generate_clicks, make_settings, write_json_lines
from tests.runtime.support import assert_deep_equal, corrupt_file, read_outputs
from tests.support import run_replay, wait_until
from tidemill.api.jobs import execute_path
from tidemill.errors import RunInterruptedError, TidemillError, UsageError
from tidemill.runtime.frozen import FrozenRun
from tidemill.store.snapshots import SnapshotStore

EVENT_COUNT, HOLDOUT = 60_000, generate_clicks(20_000, seed=1)
MALFORMED_ROWS = (100, 30_000, 59_000)


@pytest.fixture(scope="module")
def input_path(tmp_path_factory):
    table = generate_clicks(EVENT_COUNT)
    load = np.random.default_rng(2).normal(size=EVENT_COUNT) + 2 * (np.arange(EVENT_COUNT) > 35_000)
    table = table.append_column("load", pa.array(load))
    path = write_json_lines(tmp_path_factory.mktemp("input") / "log.jsonl", table)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(b"{bad\n" if row in MALFORMED_ROWS else line for row, line in enumerate(lines)))
    return str(path)


def run_workers(cluster, input_path, output_directory, *assignments, worker_count=2, observers=()):
    defaults = [f'cluster.address="{cluster.address}"', "data.id=id", "engine.snapshot_every=15000"]
    return run_replay(
        input_path,
        output_directory,
        make_settings(*defaults, *assignments),
        observers=observers,
        worker_count=worker_count,
    )


@pytest.fixture(scope="module")
def baseline_directory(cluster, input_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("baseline")
    run_workers(cluster, input_path, output_directory)
    return output_directory


def assert_each_event_once(output_directory):
    predictions = pd.read_parquet(output_directory / "predictions").sort_values("row")
    assert predictions["row"].tolist() == [row for row in range(EVENT_COUNT) if row not in MALFORMED_ROWS]
    assert (predictions["id"].astype(int) == predictions["row"]).all()
    rejected = [json.loads(line) for line in (output_directory / "rejected.jsonl").read_text().splitlines()]
    assert sorted((record["row"], record["line"]) for record in rejected) == [
        (row, row + 1) for row in MALFORMED_ROWS
    ]
    summary = json.loads((output_directory / "summary.json").read_text())
    counts = [summary[key] for key in ("events", "learned", "rejected", "model_version")]
    assert counts == [EVENT_COUNT, EVENT_COUNT - 3, 3, EVENT_COUNT - 3]


def read_results(output_directory):
    actual = read_outputs(output_directory) | {
        "predictions": pd.read_parquet(output_directory / "predictions")
        .sort_values("row")
        .to_csv(index=False)
    }
    return actual | {"learner": FrozenRun(output_directory).engine.selector.main.learner.get_state()}


def test_root_directory_is_a_standard_run_directory(baseline_directory, input_path, tmp_path):
    assert_each_event_once(baseline_directory)
    run_replay(input_path, tmp_path / "single", make_settings("data.id=id"))
    holdout = HOLDOUT.append_column("load", pa.array(np.full(len(HOLDOUT), 2.0)))
    merged, single = FrozenRun(baseline_directory), FrozenRun(tmp_path / "single")
    assert compute_log_loss(merged, holdout) < 1.01 * compute_log_loss(single, holdout)
    assert "x" in [record["feature"] for record in merged.get_predictor().get_top_features(3)]
    incidents = [json.loads(line) for line in (baseline_directory / "drift.jsonl").read_text().splitlines()]
    [opened] = [record for record in incidents if record["state"] == "open"]
    assert opened["feature"] == "load" and 35_000 < opened["row"] < EVENT_COUNT
    assert (
        execute_path([str(baseline_directory)], tmp_path / "path", make_settings("path.lambdas=[0.01]"))[
            "learned"
        ]
        > 1000
    )


def test_results_are_identical_after_actor_and_node_failures(
    cluster, baseline_directory, input_path, tmp_path, caplog
):
    scheduler = ActionScheduler((20_000, cluster.kill_actor), (35_000, cluster.kill_node))
    run_workers(cluster, input_path, tmp_path, observers=[scheduler])
    assert not scheduler.actions and caplog.text.count("Recovering") >= 2
    assert_deep_equal(read_results(tmp_path), read_results(baseline_directory))


def test_worker_count_can_change_and_commands_apply_to_shards(cluster, input_path, tmp_path):
    def schedule_sigterm(event_count):
        return [ActionScheduler((event_count, lambda: os.kill(os.getpid(), signal.SIGTERM)))]

    with pytest.raises(RunInterruptedError):
        run_workers(cluster, input_path, tmp_path, worker_count=1, observers=schedule_sigterm(10_000))
    with pytest.raises(RunInterruptedError):
        run_workers(cluster, input_path, tmp_path, observers=schedule_sigterm(25_000))
    corrupt_file(sorted((tmp_path / "shards/2-1/snapshots").iterdir())[-1])
    run_workers(cluster, input_path, tmp_path)
    assert_each_event_once(tmp_path)
    assert sorted(path.name for path in (tmp_path / "shards").iterdir()) == ["3-0", "3-1"]

    snapshots = SnapshotStore(tmp_path)
    earlier_version = snapshots.list_headers()[-2].version
    expected = compute_log_loss(FrozenRun(tmp_path, earlier_version), HOLDOUT)
    snapshots.request_rollback(earlier_version)
    snapshots.request_learning("pause")
    summary = run_workers(cluster, input_path, tmp_path)
    assert (summary["model_version"], summary["paused"]) == (earlier_version, True)
    assert compute_log_loss(FrozenRun(tmp_path / "shards/3-1"), HOLDOUT) == pytest.approx(expected, rel=1e-3)


def test_unknown_label_and_scheduling_timeout_raise_with_their_causes(cluster, input_path, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'label'"):
        run_workers(cluster, input_path, tmp_path, "data.label=lable", worker_count=1)
    assert not SnapshotStore(tmp_path).list_names()
    with pytest.raises(TidemillError, match="no free CPU"):
        run_workers(cluster, input_path, tmp_path, "cluster.patience=1s", worker_count=3)


@pytest.mark.parametrize("assignment", ["path.parts=3", "path.folds=3", "path.bootstrap=2"])
def test_path_is_identical_with_and_without_workers(cluster, tmp_path, assignment):
    paths = [
        str(write_json_lines(tmp_path / "log.jsonl", generate_clicks(3000).drop_columns(["id", "user"])))
    ]
    settings = make_settings(f'cluster.address="{cluster.address}"', assignment, "path.lambdas=[0.02,0.005]")
    expected, actual = tmp_path / "threads", tmp_path / "workers"
    expected_summary = execute_path(paths, expected, settings)
    assert execute_path(paths, actual, settings, worker_count=2) == expected_summary
    assert (actual / "path.csv").read_text() == (expected / "path.csv").read_text()
    assert_deep_equal(
        *(SnapshotStore(directory).load_snapshot()[1]["fitted"] for directory in (actual, expected))
    )


def test_private_instance_uses_only_loopback_and_serves_one_dashboard(input_path, tmp_path):
    options = ["--set", "monitor.port=0", "--set", "data.id=id", "--set", "cluster.merge_events=1000"]
    command = [
        "-m",
        "tidemill",
        "replay",
        input_path,
        "--label",
        "label",
        "--out",
        tmp_path,
        "--workers",
        "2",
        *options,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, *command], stderr=subprocess.PIPE, text=True, env=environment
    ) as driver:
        url = next(line.split()[-1] for line in driver.stderr if line.startswith("Dashboard"))
        command_lines, hosts, responses = {}, set(), [""]

        def sample_until_exit():
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(driver.pid).children(recursive=True):
                    command_lines[child] = " ".join(child.cmdline()) or command_lines.get(child, "")
                    for connection in child.net_connections():
                        hosts.update(
                            address.ip for address in (connection.laddr, connection.raddr) if address
                        )
                with urllib.request.urlopen(f"{url.rstrip('/')}/metrics", timeout=30) as response:
                    responses.append(response.read().decode())
            return driver.poll() is not None

        wait_until(sample_until_exit, timeout_seconds=600)
        assert driver.returncode == 0, driver.stderr.read()
    assert_each_event_once(tmp_path)
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in line for line in command_lines.values())
    assert "tidemill_events_total" in responses[-1]
    _, alive = psutil.wait_procs(command_lines, timeout=60)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_label_files_with_workers_raise(input_path, tmp_path):
    with pytest.raises(UsageError, match="not partitioned by id"):
        run_replay(input_path, tmp_path, make_settings(), input_path, worker_count=2)


def test_only_the_workers_option_requires_ray(input_path, tmp_path):
    source = """
import importlib, pkgutil, sys
sys.modules["ray"] = None  # As if it were not installed.
import tidemill, tidemill.cli.app
for module in pkgutil.walk_packages(tidemill.__path__, "tidemill."):
    if not module.name.startswith(("tidemill.cluster.", "tidemill.adapters.", "tidemill.__main__")):
        importlib.import_module(module.name)
tidemill.cli.app.main()
"""
    arguments = ["replay", input_path, "--label", "label", "--out", tmp_path / "out", "--workers", "2"]
    result = subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and "pip install '.[ray]'" in result.stderr, result.stderr
    assert not (tmp_path / "out").exists()
