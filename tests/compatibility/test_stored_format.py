"""Data stored by the release must open, predict and resume as it did. See `generate_fixtures.py`."""

import json
import shutil

import pandas as pd
import pytest

import tidemill
from tests.compatibility import scenarios
from tests.compatibility.scenarios import ESTIMATOR_LABELS, REPLAY_SCENARIOS, assert_matches, extract_fixture

RUN_NAMES = [*REPLAY_SCENARIOS, "path", "kafka"]


@pytest.fixture(autouse=True)
def trust_pickles(monkeypatch):
    monkeypatch.setenv("TIDEMILL_TRUST_PICKLE", "1")


@pytest.mark.parametrize("name", RUN_NAMES)
def test_inspect_and_report_open_the_stored_run(name, tmp_path):
    expected = extract_fixture(name, tmp_path)
    assert_matches(scenarios.inspect_run(tmp_path), expected["inspect"])
    scenarios.run_cli("report", tmp_path / "run")
    assert (tmp_path / "run" / "report.html").stat().st_size > 0


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_predicts_as_the_release_did(name, tmp_path):
    expected = extract_fixture(name, tmp_path)
    assert_matches(scenarios.predict_probes(tmp_path), expected["probes"])


@pytest.mark.parametrize("name", REPLAY_SCENARIOS)
def test_stored_replay_resumes_as_the_release_did(name, tmp_path):
    expected = extract_fixture(name, tmp_path)
    actual, expected = scenarios.resume_replay(REPLAY_SCENARIOS[name], tmp_path), expected["resumed"]
    if REPLAY_SCENARIOS[name].has_late_labels:
        # The release also evaluated the pending events that were scored before any label had been learned.
        assert actual["summary"]["judged"] < expected["summary"]["judged"]
        expected["summary"] = {
            key: expected["summary"][key] for key in ("events", "learned", "model_version", "labels")
        }
    if name == "rollback":  # The recent window's blocks are summed in another order.
        actual_recent, expected_recent = actual["summary"].pop("recent"), expected["summary"].pop("recent")
        expected_values, actual_values = (
            pd.json_normalize(recent).iloc[0].to_dict() for recent in (expected_recent, actual_recent)
        )
        actual_values = {key: actual_values[key] for key in expected_values}
        assert actual_values == pytest.approx(expected_values, rel=scenarios.ROUNDING_TOLERANCE)
    scenarios.assert_resumed_matches(actual, expected)


@pytest.mark.parametrize("name", ESTIMATOR_LABELS)
def test_pickled_estimator_predicts_and_trains_as_the_release_did(name, tmp_path):
    expected = extract_fixture("estimators", tmp_path)
    actual = scenarios.resume_estimator(name, tmp_path)
    assert_matches(actual["loaded"], expected[name]["loaded"])
    scenarios.assert_resumed_matches(actual["resumed"], expected[name]["resumed"])


def test_run_directory_with_only_a_snapshot_predicts_and_resumes(tmp_path):
    fixture_directory = scenarios.FIXTURE_DIRECTORY / "minimal"
    run_directory = shutil.copytree(fixture_directory / "run", tmp_path / "run")
    events = [{"x": -1.0, "site": "north"}, {"x": 0.0, "site": "west"}, {"x": 2.0, "site": "unseen"}]
    expected = json.loads((fixture_directory / "predictions.json").read_text())
    assert tidemill.load(run_directory).predict(events).tolist() == pytest.approx(expected, rel=1e-6)
    records = [{"x": index / 50, "site": "west", "y": index % 2} for index in range(100)]
    summary = tidemill.replay(scenarios.write_csv(tmp_path / "more.csv", records), out=run_directory)
    assert (summary["events"], summary["learned"]) == (300, 300)
