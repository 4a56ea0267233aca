"""`tidemill set`: changes of settings on a run that has learned."""

import numpy as np
import pyarrow as pa
import pytest

import tidemill
from tests.challengers.support import build_engine, generate_events, process_steps, split_steps
from tests.runtime.support import assert_deep_equal
from tidemill.commands import ChangeSettings
from tidemill.engine.engine import Engine
from tidemill.errors import UsageError
from tidemill.runtime.changes import request_changes
from tidemill.settings.live import parse_changes
from tidemill.steps import Step


@pytest.fixture
def replay_leak(tmp_path):
    """Replays the first rows of a log whose column `leak` gives the label away."""
    frame = generate_events(6000).to_pandas().assign(time=lambda frame: frame.index + 1.7e9)
    frame["leak"] = frame.y + 1.0
    settings = {"features.bits": 14, "data.ignore": "noise", "data.time": "time"}
    settings |= {"aggregates.keys": "site", "aggregates.values": "leak"}

    def replay(row_count):
        frame[:row_count].to_csv(tmp_path / "events.csv", index=False)
        return tidemill.replay(tmp_path / "events.csv", out=tmp_path / "run", label="y", settings=settings)

    return frame, replay


def test_no_prediction_depends_on_an_ignored_column_even_after_a_restart(replay_leak, tmp_path):
    frame, replay = replay_leak
    assert replay(3000)["auc"] > 0.99
    assert (
        "site:leak_ratio_1h" in request_changes(tmp_path / "run", ["data.ignore=noise,leak"])["data.ignore"]
    )
    for row_count in (4000, 6000):
        summary, model = replay(row_count), tidemill.load(tmp_path / "run")
        assert model.version == row_count and summary["changes"][0]["row"] == 3000
        np.testing.assert_array_equal(model.predict(frame), model.predict(frame.assign(leak=3 - frame.leak)))


def test_changes_that_a_run_cannot_take_are_refused(replay_leak, tmp_path):
    replay_leak[1](100)
    refusals = {
        "model.l1=0.1": "cannot change on a live run",
        "data.ignore=laek": "no column 'laek'.*leak",
        "aggregates.keys=a": "can only grow",
        "challengers.rival=off": "can be off",
        "challengers.rival.kind=linear": "predicts a number",
    }
    for assignment, message in refusals.items():
        with pytest.raises(UsageError, match=message):
            request_changes(tmp_path / "run", [assignment])
    assert not list((tmp_path / "run").glob("controls/*.json"))


SCHEDULE = [
    ['features.crosses=[["b", "site"]]', "challengers.trees.kind=boosted", "challengers.trees.trees=5"],
    [
        "aggregates.keys=site",
        "challengers.fm.kind=fm",
        "challengers.fm.ignore=noise",
        "evaluation.alert_rate=0.1",
    ],
    ["aggregates.keys=site,noise", "challengers.trees=off", "data.ignore=a"],
    ["challengers.fm=off", "evaluation.alert_rate=off"],
]


@pytest.mark.parametrize("has_late_labels", [False, True])
def test_recovery_across_changes_is_exact(has_late_labels):
    def process_schedule(batch_size, restarts):
        engine = build_engine(
            "data.time=time",
            "labels.early_learning=true",
            "labels.default=0",
            "data.id=id",
            *["labels.window=100s"] * has_late_labels,
        )
        steps, predictions, summaries = (
            split_steps(generate_events(3000), batch_size, late_labels=True),
            [],
            [],
        )
        if not has_late_labels:
            table = generate_events(3000)
            steps = split_steps(
                table.append_column("time", pa.array(np.arange(3000) + 1.7e9)).append_column(
                    "id", pa.array(np.arange(3000))
                ),
                batch_size,
            )
        count = 600 // batch_size
        for index, assignments in enumerate([[], *SCHEDULE]):
            commands = [ChangeSettings(id=index, changes=parse_changes(engine.settings, assignments))] * bool(
                index
            )
            predictions += process_steps(
                engine, [Step(commands=commands), *steps[index * count :][:count]]
            ).to_pylist()
            summaries.append(engine.get_summary())
            if restarts:
                state, engine = engine.get_state(), Engine(engine.settings)
                engine.set_state(state)
        return predictions, summaries

    predictions, summaries = process_schedule(600, restarts=False)
    assert_deep_equal(process_schedule(50, restarts=True)[0], predictions)
    assert [sorted(summary.get("challengers", ())) for summary in summaries] == [
        [],
        ["trees"],
        ["fm", "trees"],
        ["fm"],
        [],
    ]
    challengers = summaries[2]["challengers"]
    assert challengers["trees"]["learned"] == 1200 and not any(
        entry["failure"] for entry in challengers.values()
    )
    assert "alert" in predictions[1500] and summaries[3]["aggregates"]["keys"] > 100
