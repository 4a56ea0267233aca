"""Runs with `data.sensitive` that the release stored."""

import numpy as np
import pytest

import tidemill
from tests.compatibility import sensitive_scenario
from tests.compatibility.scenarios import extract_fixture
from tests.paths.commands import run_cli


@pytest.fixture
def expected(tmp_path):
    return extract_fixture("sensitive", tmp_path)


def test_stored_runs_predict_as_the_release_did(expected, tmp_path):
    # Redacted column names sort differently, which changes the order of a row's float32 sum.
    for name, predictions in sensitive_scenario.predict_probes(tmp_path).items():
        np.testing.assert_allclose(predictions, expected[name], rtol=1e-5)
        assert np.std(predictions) > 0.05
    assert "planted" not in str(tidemill.load(tmp_path / "run").heaviest(1000)).lower()


def test_stored_run_that_keeps_a_sensitive_column_predicts_without_it(expected, tmp_path):
    events, _ = sensitive_scenario.write_inputs(tmp_path, 10)
    output = run_cli("predict", tmp_path / "conflicting", events)
    assert output.splitlines()[0].replace('"', "") == "row,prediction,model_version,id,x"


def test_stored_raw_pending_events_are_learned_beside_redacted_ones(expected, tmp_path):
    events, labels = sensitive_scenario.write_inputs(tmp_path, 2500)
    summary = tidemill.replay(events, out=tmp_path / "run", label="y", labels=labels)
    assert summary["learned"] == 2200
    assert "misfits" not in summary
    probes = sensitive_scenario.generate_events(-40, 0)
    assert np.corrcoef(tidemill.load(tmp_path / "run").predict(probes), expected["run"])[0, 1] > 0.95
