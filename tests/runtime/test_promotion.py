"""The promotion gate, through replays that resume one run directory with one file after another."""

import json
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import pytest

import tidemill
from tests.engine.support import compute_log_loss
from tests.monitor.support import serve_run
from tests.runtime.support import create_settings, generate_events
from tests.support import run_replay
from tidemill.serving.reloader import ModelReloader
from tidemill.store.snapshots import SnapshotStore

TEST_EVENTS = generate_events(20_000, seed=99)


class IncrementalRun:
    """A run directory that takes one snapshot for each call of `learn`."""

    def __init__(self, directory, *assignments):
        self.path, self._settings, self._files = directory / "run", create_settings(*assignments), []
        self.store = SnapshotStore(self.path)

    def learn(self, *frames):
        self._files.append(self.path.parent / f"{len(self._files):03}.parquet")
        pd.concat(frames).to_parquet(self._files[-1], index=False)
        return run_replay(self._files, self.path, self._settings)

    def compute_served_loss(self, events=TEST_EVENTS):
        return compute_log_loss(events["y"], tidemill.load(self.path).predict(events.drop(columns="y")))

    def read_incidents(self):
        records = map(json.loads, (self.path / "drift.jsonl").read_text().splitlines())
        return [record for record in records if record["kind"] == "promotion"]


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("length", [50, 300, 5000])
def test_served_loss_stays_within_five_percent_during_and_after_a_burst(tmp_path, length, label):
    run = IncrementalRun(tmp_path)
    run.learn(generate_events(100_000))
    clean_loss = run.compute_served_loss()
    summary = run.learn(generate_events(length, seed=1).assign(y=label))
    assert summary["label_run"]["label"] == label and summary["label_run"]["length"] >= length
    assert f"consecutive labels of class {label}" in run.store.list_headers()[-1].hold_reason
    assert run.store.get_promoted().version == 100_000
    for seed, row_count in enumerate([200, 1000, 4000, 16_000, 16_000], start=2):
        run.learn(generate_events(row_count, seed))
        assert run.compute_served_loss() < 1.05 * clean_loss
    assert run.store.get_promoted().version == 137_200 + length
    assert [incident["state"] for incident in run.read_incidents()] == ["open", "closed"]


@pytest.mark.parametrize("length", [50, 300, 5000])
def test_a_first_snapshot_that_ends_in_a_burst_serves_the_weights_from_before_it(tmp_path, length):
    clean, run = IncrementalRun(tmp_path / "clean"), IncrementalRun(tmp_path)
    clean.path.parent.mkdir()
    clean.learn(generate_events(100_000))
    run.learn(generate_events(100_000), generate_events(length, seed=1).assign(y=1))
    assert run.compute_served_loss() < 1.05 * clean.compute_served_loss()


def test_rows_sorted_by_label_are_not_promoted_and_the_error_names_the_cause(tmp_path):
    run = IncrementalRun(tmp_path)
    run.learn(generate_events(20_000).sort_values("y"))
    assert run.store.get_promoted().version == 0
    with pytest.raises(tidemill.TidemillError, match=r"consecutive labels of class 1.*sorted by label"):
        tidemill.load(run.path)
    assert tidemill.load(run.path, 20_000).version == 20_000
    with serve_run(ModelReloader(run.path)) as url, pytest.raises(urllib.error.HTTPError) as error:
        urllib.request.urlopen(f"{url.rstrip('/')}/predict", b'{"events": [{}]}')
    assert error.value.code == 503


def test_worse_snapshots_are_never_promoted_by_default(tmp_path):
    run = IncrementalRun(tmp_path)
    run.learn(generate_events(20_000))
    for seed in range(1, 14):
        # Each file starts with inverted labels, which mislead the model but are a minority.
        run.learn(generate_events(1000, seed, flipped=True), generate_events(1000, seed + 50))
        run.learn(generate_events(1000, seed + 100))
    headers = run.store.list_headers()
    served_loss, newest = run.compute_served_loss(), tidemill.load(run.path, headers[-1].version)
    assert served_loss <= compute_log_loss(TEST_EVENTS["y"], newest.predict(TEST_EVENTS.drop(columns="y")))
    assert headers[-1].unpromoted_count > 11 and "frozen loss" in headers[-2].hold_reason


def test_max_held_promotes_a_snapshot_that_would_be_held_back(tmp_path):
    run = IncrementalRun(tmp_path, "snapshots.max_held=2")
    run.learn(generate_events(20_000))
    versions = []
    for seed in range(3):
        run.learn(generate_events(100, seed).assign(y=1))
        versions.append(run.store.get_promoted().version)
    assert versions == [20_000, 20_000, 20_300]


def test_after_a_lasting_change_the_new_model_is_promoted(tmp_path):
    run = IncrementalRun(tmp_path)
    run.learn(generate_events(20_000))
    run.learn(generate_events(100, seed=1).assign(y=1))
    run.learn(generate_events(20_000, seed=2, flipped=True))
    assert run.store.get_promoted().version == 40_100
    assert run.compute_served_loss(TEST_EVENTS.assign(y=1 - TEST_EVENTS["y"])) < 0.5
    closed = run.read_incidents()[-1]
    assert closed["state"] == "closed" and "that of version 20000 is" in closed["message"]


def test_every_snapshot_of_a_stationary_stream_is_promoted(tmp_path):
    run = IncrementalRun(tmp_path)
    for seed, row_count in enumerate(np.random.default_rng(0).integers(100, 5000, 15)):
        summary = run.learn(generate_events(row_count, seed))
        assert run.store.get_promoted().version == summary["learned"]
