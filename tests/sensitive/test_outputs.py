"""No value of a sensitive column is in a stored file, a page or a log."""

import json
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tidemill
from tests.compatibility.sensitive_scenario import generate_events, select_labels, write_json_lines
from tests.monitor.support import http_get
from tests.paths.commands import PathRun, run_cli
from tests.runtime.support import create_settings
from tests.sensitive.support import (
    SENSITIVE_SETTING,
    WINDOW_SETTINGS,
    find_leaking_files,
    find_planted_values,
)
from tests.support import run_replay
from tidemill.errors import UsageError
from tidemill.monitor.observer import Monitor
from tidemill.runtime.batch import export_sample
from tidemill.runtime.frozen import FrozenRun, predict_files
from tidemill.settings.operations import MonitorSettings


def replay_with_late_labels(directory, *assignments, observers=()):
    """Replay events of which one is invalid, one is truncated, and the later ones have a shifted object."""
    events = generate_events(0, 7000)
    labels = write_json_lines(directory / "labels.jsonl", select_labels(events))
    events[10]["time"] = "invalid"
    for event in events[4000:]:
        event["contacts"] = {"planted0@example.org": 50}
    path = write_json_lines(directory / "events.jsonl", events)
    path.write_text(json.dumps(events[0])[:-9] + "\n" + path.read_text())
    settings = create_settings(*WINDOW_SETTINGS, "drift.window=400", "drift.watched=1", *assignments)
    return run_replay(path, directory / "run", settings, labels=labels, observers=observers)


def test_search_finds_the_planted_values_without_the_setting(tmp_path):
    replay_with_late_labels(tmp_path)
    names = " ".join(find_leaking_files(tmp_path / "run"))
    assert all(name in names for name in ("events-", ".zip", "rejected.jsonl", "drift.jsonl"))


def test_replay_with_late_labels_stores_and_shows_no_value(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tidemill")
    directory = tmp_path / "run"
    with Monitor(MonitorSettings(port=0), directory) as monitor:
        summary = replay_with_late_labels(tmp_path, SENSITIVE_SETTING, observers=[monitor])
        pages = [http_get(f"{monitor.url}metrics").text, str(monitor.data)]
    assert (summary["rejected"], summary["labels"]["pending"]) == (2, 5000)
    assert list(directory.glob("pending/events-*"))
    assert "contacts.(hidden " in (directory / "drift.jsonl").read_text()
    assert "contacts.(hidden " in pages[0]
    run_cli("report", directory)
    pages += [run_cli("inspect", directory), run_cli("inspect", directory, "--json")]
    pages += [run_cli("predict", directory, tmp_path / "events.jsonl")]
    pages += [str(export_sample([str(directory)], create_settings()).to_pydict())]
    pages += [str(tidemill.load(directory).contributions(generate_events(0, 20), 20))]
    assert not find_planted_values("".join(pages) + caplog.text)
    assert "in none of the first" not in caplog.text
    assert "The input lacks" not in caplog.text
    assert not find_leaking_files(directory)


def test_path_stores_no_key_of_a_sensitive_object_and_scores_raw_events(tmp_path):
    events = [
        {"contacts": {f"planted{index % 3}@example.org": "yes"}, "y": int(index % 3 == 0 or index % 7 == 0)}
        for index in range(300)
    ]
    run = PathRun(
        tmp_path / "path", write_json_lines(tmp_path / "a.jsonl", events), "data.sensitive=contacts"
    )
    run_cli("report", run.directory)
    assert not find_planted_values(run.stdout)
    assert not find_leaking_files(run.directory)
    assert run.predict()[0] > 0.9 > 0.3 > run.predict()[1]


def test_key_of_a_parquet_map_is_matched_and_learned(tmp_path):
    labels = np.arange(400) % 2
    maps = [[("Email", f"planted{label}@example.org"), ("plan", "pro")] for label in labels]
    table = pa.table({"user": pa.array(maps, pa.map_(pa.string(), pa.string())), "y": [7, *labels[1:]]})
    pq.write_table(table, tmp_path / "events.parquet")
    run_replay(tmp_path / "events.parquet", tmp_path / "run", create_settings("data.sensitive=email"))
    assert not find_leaking_files(tmp_path / "run")
    assert "plan=pro" in (tmp_path / "run" / "rejected.jsonl").read_text()
    np.testing.assert_allclose(tidemill.load(tmp_path / "run").predict(table), labels, atol=0.1)


@pytest.fixture
def event_path(tmp_path):
    return write_json_lines(tmp_path / "events.jsonl", generate_events(0, 50))


@pytest.mark.parametrize("role", ["keep", "id", "label", "time", "weight"])
def test_sensitive_column_in_an_output_role_is_refused(role, event_path, tmp_path):
    settings = create_settings("data.sensitive=EMAIL", f"data.{role}=user.email")
    message = f"data.{role} names the column 'user.email', which data.sensitive matches"
    with pytest.raises(UsageError, match=message):
        run_replay(event_path, tmp_path / "run", settings)
    with pytest.raises(UsageError, match=message):
        export_sample([str(event_path)], settings)
    assert not list(tmp_path.glob("run/snapshots/*"))


def test_output_role_is_refused_when_a_stored_run_has_the_sensitive_setting(event_path, tmp_path):
    run_replay(event_path, tmp_path / "run", create_settings("data.sensitive=email"))
    keep = create_settings("data.keep=user.email")
    with pytest.raises(UsageError, match=r"data\.keep names"):
        run_replay(event_path, tmp_path / "run", keep)
    with pytest.raises(UsageError, match=r"data\.keep names"):
        list(predict_files(FrozenRun(tmp_path / "run"), [str(event_path)], keep))
    with pytest.raises(UsageError, match=r"data\.id names"):
        settings = create_settings("data.id=user.email")
        run_replay(event_path, tmp_path / "new", settings, start_from=str(tmp_path / "run"))
