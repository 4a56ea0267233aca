"""Run directories in S3, for replays and readers."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import tidemill
from tests.runtime.support import create_settings, generate_events, read_outputs, write_events
from tests.s3_server import SECRET_KEY
from tests.support import run_replay
from tidemill.errors import TidemillError, UsageError
from tidemill.monitor.dashboard import write_report
from tidemill.runtime.frozen import FrozenRun, inspect_run
from tidemill.serving.reloader import ModelReloader
from tidemill.store import archive, lease
from tidemill.store.directory import ObjectStorageError
from tidemill.store.locations import open_directory
from tidemill.store.replication import replicate_directory
from tidemill.store.snapshots import SnapshotStore

SETTINGS = ("engine.snapshot_every=100", "snapshots.keep=3", "snapshots.keep_days=0", "snapshots.max_held=0")


@pytest.fixture
def url(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return s3.create_url()


@pytest.fixture
def files(tmp_path):
    return [write_events(tmp_path / f"{seed}.csv", 400, seed=seed) for seed in range(2)]


def test_a_resume_with_no_local_state_equals_a_local_run(s3, url, files, tmp_path):
    with files[0].open("a") as file:
        file.write("1,2,3,4,5\n")
    for location in (url, tmp_path / "local"):
        for count in (1, 2):
            run_replay(files[:count], location, create_settings(*SETTINGS))
    copy = s3.download_directory(url, tmp_path / "copy")
    assert read_outputs(copy) == read_outputs(tmp_path / "local")
    assert SnapshotStore(url).list_names() == SnapshotStore(tmp_path / "local").list_names()
    assert not [*tmp_path.glob("s3*"), *tmp_path.glob("tidemill-*")]
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in copy.rglob("*") if path.is_file())


def test_spilled_events_are_restored_and_inherited(s3, url, tmp_path):
    events = generate_events(30_000).assign(id=range(30_000), time=range(10**9, 10**9 + 30_000))
    events[events.y == 1][["id", "time", "y"]].to_csv("labels.csv", index=False)
    events[:15_000].drop(columns="y").to_csv("first.csv", index=False)
    events[15_000:].drop(columns="y").to_csv("second.csv", index=False)
    settings = create_settings("data.id=id", "data.time=time", "labels.window=4h", "labels.default=0")
    for location, child in ((url, "from-s3"), ("local", "from-local")):
        run_replay("first.csv", location, settings, labels="labels.csv")
        assert SnapshotStore(location).get_promoted().spill_files
        run_replay("second.csv", child, settings, labels="labels.csv", start_from=location)
        run_replay(["first.csv", "second.csv"], location, settings, labels="labels.csv")
    assert read_outputs(s3.download_directory(url, tmp_path / "copy")) == read_outputs(Path("local"))
    assert read_outputs(Path("from-s3")) == read_outputs(Path("from-local"))


def test_readers_follow_a_rollback_and_the_next_writer_applies_it(url, files):
    run_replay(files[0], url, create_settings(*SETTINGS))
    reloader, events = ModelReloader(Path(url)), pd.read_csv(files[1])
    reloader.reload_model()
    assert reloader.current.header.version == tidemill.load(url).version == 400
    SnapshotStore(url).request_rollback(300)
    reloader.reload_model()
    assert list(reloader.current.model.predict(events)) == list(tidemill.load(f"{url}@300").predict(events))
    assert run_replay(files, url, create_settings(*SETTINGS))["model_version"] == 700
    run = inspect_run(url)
    assert (run["run_state"]["phase"], run["waiting_requests"]) == ("finished", [])
    assert write_report(FrozenRun(url)) == f"{url}/report.html"
    assert open_directory(url).exists("report.html")


def test_a_reader_loads_a_pickled_model(url, files, monkeypatch):
    monkeypatch.setenv("TIDEMILL_TRUST_PICKLE", "1")
    settings = create_settings("model.kind=sklearn", "model.class=sklearn.naive_bayes.BernoulliNB", *SETTINGS)
    for location in (url, "local"):
        run_replay(files[0], location, settings)
    actual, expected = (tidemill.load(location).predict(pd.read_csv(files[1])) for location in (url, "local"))
    assert list(actual) == list(expected)
    assert len(set(actual)) > 1


def test_the_commands_accept_a_url(url, files):
    def run_command(*arguments):
        command = [sys.executable, "-m", "tidemill", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert f"Saved in {url}." in run_command("replay", files[0], "--label", "y", "--out", url)
    run_command("pause", url)
    assert json.loads(run_command("inspect", url, "--json"))["waiting_requests"][0]["kind"] == "pause"


def test_an_outage_is_not_reported_as_corruption(s3, url, files):
    run_replay(files[0], url, create_settings(*SETTINGS))
    store = SnapshotStore(url)
    with (
        store.directory.open(f"snapshots/{store.list_names()[-1]}") as file,
        s3.simulate_outage(),
        pytest.raises(ObjectStorageError, match=url),
    ):
        archive.read_header(file, "snapshot")


def test_a_live_writer_keeps_its_lease_and_a_replaced_one_stops(url, monkeypatch):
    remote = open_directory(url)
    with replicate_directory(remote) as first:
        with pytest.raises(TidemillError, match="Another run is writing"), replicate_directory(remote):
            pass
        monkeypatch.setattr(lease.Lease, "_wait_for_expiry", lambda _: None)
        with lease.Lease(remote), pytest.raises(TidemillError, match="taken over"):
            first.flush()


def test_a_prefix_with_other_objects_is_refused(url, files):
    open_directory(url).write_json("notes.json", {})
    with pytest.raises(UsageError, match="not a run directory"):
        run_replay(files[0], url, create_settings())
    assert open_directory(url).list_names() == ["notes.json"]


@pytest.mark.parametrize(
    "location", ["s3://key:hunter2@runs/a", "s3://runs/a?secret_key=hunter2", "gs://runs/a"]
)
def test_an_unsupported_url_is_refused_without_being_quoted(s3, location):
    with pytest.raises(UsageError) as error:
        open_directory(Path(location))
    assert "hunter2" not in str(error.value)
