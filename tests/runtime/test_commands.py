import importlib.metadata
import io
import json
import subprocess
import sys

import numba
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.runtime.support import generate_events, write_events
from tidemill.cli.app import app
from tidemill.cli.progress import ProgressObserver, report_compilation
from tidemill.errors import TidemillError, UsageError
from tidemill.protocols import RunStatus, SourceProgress
from tidemill.runtime.frozen import FrozenRun

SMALL_MODEL_OPTION = "--set=features.bits=10"


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def predict_with_cli(*arguments):
    return pd.read_csv(io.StringIO(invoke_cli("predict", *arguments)))


@pytest.fixture
def event_path(tmp_path):
    return write_events(tmp_path / "events.csv", 2000)


@pytest.fixture
def run_directory(tmp_path, event_path):
    invoke_cli(
        "replay",
        event_path,
        "--label=y",
        "--out",
        tmp_path / "run",
        SMALL_MODEL_OPTION,
        "--set=engine.snapshot_every=1000",
    )
    return tmp_path / "run"


def test_version_option_prints_the_installed_version():
    assert invoke_cli("--version") == f"tidemill {importlib.metadata.version('tidemill')}\n"


def test_replay_prints_a_summary(event_path, tmp_path):
    stdout = invoke_cli("replay", event_path, "--label=y", "--out", tmp_path / "run", SMALL_MODEL_OPTION)
    assert "2,000 events: 2,000 learned, 0 rejected" in stdout
    assert "log loss" in stdout


def test_replay_requires_a_label(event_path, tmp_path):
    with pytest.raises(UsageError, match="--label"):
        invoke_cli("replay", event_path, "--out", tmp_path / "run", SMALL_MODEL_OPTION)


def test_vowpal_wabbit_and_libsvm_files_need_no_options(tmp_path):
    table = generate_events(300).assign(weight=[1, 2, 0.5] * 100)
    (vw_path := tmp_path / "a.vw").write_text(
        "".join(f"{2 * row.y - 1} {row.weight} 'e{row.Index}|n x:{row.x}\n" for row in table.itertuples())
    )
    (libsvm_path := tmp_path / "a.txt").write_text(
        "".join(f"{row.y} 1:{row.x}\n" for row in table.itertuples())
    )
    for path in (vw_path, libsvm_path, vw_path):
        assert "300 learned" in invoke_cli(
            "replay", path, "--out", tmp_path / path.suffix[1:], SMALL_MODEL_OPTION
        )
    predictions = pd.read_parquet(tmp_path / "vw" / "predictions")
    assert (
        list(predictions.id)
        == list(predict_with_cli(tmp_path / "vw", vw_path).id)
        == [f"e{n}" for n in range(300)]
    )
    losses = -np.log(np.where(table.y, predictions.prediction, 1 - predictions.prediction))
    summary = json.loads((tmp_path / "vw" / "summary.json").read_text())
    assert summary["log_loss"] == pytest.approx(np.average(losses[1:], weights=table.weight[1:]), rel=1e-4)


def test_summary_lists_rejection_reasons(event_path, tmp_path):
    event_path.write_text(event_path.read_text() + "1,2\n")
    stdout = invoke_cli("replay", event_path, "--label=y", "--out", tmp_path / "run", SMALL_MODEL_OPTION)
    assert "1 rejected: expected 3 fields but found 2" in stdout


@pytest.mark.parametrize("content", ["", "x,y\n"])
def test_input_with_no_records_fails(tmp_path, content):
    (empty_path := tmp_path / "empty.csv").write_text(content)
    with pytest.raises(TidemillError, match="no records"):
        invoke_cli("replay", empty_path, "--label=y", "--out", tmp_path / "run", SMALL_MODEL_OPTION)


def test_compilation_is_logged_once(caplog):
    with caplog.at_level("INFO", "tidemill"), report_compilation():
        assert [numba.njit(lambda x: x + 1)(value) for value in (1, 1.5)] == [2, 2.5]
    assert caplog.text.count("Compiling") == 1


def test_predict_is_near_the_next_replay_prediction(run_directory, event_path, tmp_path):
    scores = predict_with_cli(run_directory, second_path := write_events(tmp_path / "more.csv", 5, seed=1))
    assert list(scores) == ["row", "prediction", "model_version"]
    invoke_cli("replay", event_path, second_path, "--out", run_directory)
    assert scores.prediction[0] == pytest.approx(
        pd.read_parquet(run_directory / "predictions").prediction[2000], rel=0.03
    )


def test_predict_logs_rejected_records_and_absent_columns(run_directory, tmp_path, caplog):
    (input_path := tmp_path / "new.jsonl").write_text('{"x": 1, "note": "=1+1"}\n{bad\n{"x": 2}\n')
    scores = predict_with_cli(run_directory, input_path, "--set=data.keep=note")
    assert (list(scores.row), scores.note[0]) == ([0, 2], "'=1+1")
    assert "row 1" in caplog.text
    assert "'site'" in caplog.text


def test_predict_prints_no_error_on_a_closed_pipe(run_directory, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tidemill",
        "predict",
        run_directory,
        write_events(tmp_path / "many.csv", 50_000),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"row,prediction,model_version\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_rollback_changes_the_version_that_predict_uses(run_directory, event_path):
    rollback_predictions = predict_with_cli(run_directory, event_path, "--version=1000")
    assert not predict_with_cli(run_directory, event_path).equals(rollback_predictions)
    invoke_cli("rollback", run_directory, 1000)
    assert predict_with_cli(run_directory, event_path).equals(rollback_predictions)
    invoke_cli("replay", event_path, "--out", run_directory)
    assert list(predict_with_cli(run_directory, event_path).prediction) == pytest.approx(
        list(rollback_predictions.prediction)
    )


def test_pause_and_resume_are_shown_and_applied(run_directory, event_path, tmp_path):
    second_path = write_events(tmp_path / "more.csv", 100, seed=1)
    invoke_cli("pause", run_directory)
    assert "Waiting for the run: pause" in invoke_cli("inspect", run_directory)
    assert "2,100 events: 2,000 learned" in invoke_cli(
        "replay", event_path, second_path, "--out", run_directory
    )
    assert "Learning is paused" in invoke_cli("inspect", run_directory)
    invoke_cli("resume", run_directory)
    third_path = write_events(tmp_path / "last.csv", 100, seed=2)
    assert "2,200 events: 2,100 learned" in invoke_cli(
        "replay", event_path, second_path, third_path, "--out", run_directory
    )


@pytest.mark.parametrize("command", ["inspect", "pause"])
def test_directory_with_no_run_is_rejected_and_unmodified(tmp_path, command):
    with pytest.raises(TidemillError, match="has no snapshots"):
        invoke_cli(command, tmp_path)
    assert not any(tmp_path.iterdir())


def test_inspect_lists_versions_columns_and_features(run_directory):
    report = json.loads(invoke_cli("inspect", run_directory, "--json"))
    assert [(entry["version"], entry["promoted"]) for entry in report["versions"]] == [
        (0, False),
        (1000, False),
        (2000, True),
    ]
    assert report["columns"] == {"x": "number", "site": "category"}
    assert {"x", "site=west"} <= {item["feature"] for item in report["features"][:4]}
    assert "site=west" in invoke_cli("inspect", run_directory)


def test_inspect_lists_the_features_selected_by_the_lasso(tmp_path):
    generate_events(3000).assign(noise=generate_events(3000, seed=9).x).to_csv(
        tmp_path / "events.csv", index=False
    )
    invoke_cli(
        "replay",
        tmp_path / "events.csv",
        "--label=y",
        "--out",
        tmp_path / "run",
        SMALL_MODEL_OPTION,
        "--set=model.l1=0.03",
    )
    selected_features = json.loads(invoke_cli("inspect", tmp_path / "run", "--json"))["survivors"]
    assert "x" in selected_features
    assert "noise" not in selected_features


def test_inspect_escapes_control_characters_and_markup(tmp_path):
    generate_events(300).replace("west", "a\x1b[2J[bold]").to_csv(tmp_path / "events.csv", index=False)
    invoke_cli("replay", tmp_path / "events.csv", "--label=y", "--out", tmp_path / "run", SMALL_MODEL_OPTION)
    assert r"site=a\x1b[2J[bold]" in invoke_cli("inspect", tmp_path / "run")


def test_sample_exports_from_files_or_a_run_directory(run_directory, event_path, tmp_path):
    sample_path = tmp_path / "sample.parquet"
    invoke_cli(
        "sample",
        event_path,
        "--label=y",
        "--size=300",
        "--to",
        sample_path,
        SMALL_MODEL_OPTION,
        "--set=sample.max_cells=10",
    )
    table = pd.read_parquet(sample_path)
    assert list(table) == ["x", "site", "y", "pilot_log_odds", "offset", "weight"]
    assert 270 <= len(table) <= 300
    invoke_cli("sample", run_directory, "--to", sample_path)
    assert len(pd.read_parquet(sample_path)) == 2000
    with pytest.raises(UsageError, match="one of the inputs"):
        invoke_cli("sample", sample_path, "--label=y", "--to", sample_path)


def test_progress_shows_event_count_and_loss(run_directory):
    lines = []
    progress = ProgressObserver(lambda *line: lines.append(line), interval_seconds=1e-9)
    for _ in range(2):
        progress.update(RunStatus(FrozenRun(run_directory).engine, SourceProgress(fraction=0.5)))
    ((text, fraction),) = lines
    assert text.startswith("2,000 events, 0/s, recent log loss 0.4")
    assert fraction == 0.5
