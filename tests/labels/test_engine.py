"""The join in an engine that is driven step by step, as a live run drives it."""

import numpy as np
import pyarrow as pa
import pytest

from tests.labels.replay_support import generate_impressions
from tidemill.commands import Rollback, SetLearning
from tidemill.engine.engine import Engine
from tidemill.settings.loading import load_settings
from tidemill.steps import Batch, Step
from tidemill_models.features.columns import SCALE_FIELDS
from tidemill_models.features.tables import flatten_table

NOW = 1.9e9


def build_engine(window, **options):
    assignments = ["data.label=y", "data.id=id", "data.time=time", "features.bits=12", "labels.default=0"]
    return Engine(load_settings(None, [*assignments, f"labels.window={window}"]), **options)


def to_batch(frame):
    return Batch(flatten_table(pa.RecordBatch.from_pandas(frame, preserve_index=False)), str, lambda _: {})


@pytest.mark.parametrize("clicked", [False, True])
def test_single_impression_is_learned_after_an_idle_window(clicked):
    engine, (event, _, _) = build_engine("2s"), generate_impressions(np.zeros(1))
    click = to_batch(event[["id"]].assign(time=event.time + 1, y=1)) if clicked else None
    drained = {"events_drained": True, "labels_drained": True}
    steps = [Step(to_batch(event), now=NOW, **drained), Step(labels=click, now=NOW + 1, **drained)]
    steps += [Step(now=NOW + seconds, **drained) for seconds in (1.9, 2.1, 100)]
    outcomes = [engine.process_step(step).outcomes for step in steps]
    assert [table and table["label"].to_pylist() for table in outcomes] == [None, None, None, [clicked], None]
    assert engine.get_summary()["learned"] == 1


@pytest.mark.parametrize("command", ["pause", "rollback"])
def test_pending_outliers_have_no_effect_after_a_pause_or_a_rollback(command):
    events, clicks, probabilities = generate_impressions(np.arange(40_000) / 20)
    events.loc[10_000:10_999, "x"] += 4
    engine = build_engine("60s", load_state=lambda _: saved)
    engine.process_step(Step(to_batch(events[:10_000]), to_batch(clicks), labels_drained=True))
    saved, saved_version = engine.get_state(), engine.get_summary()["learned"]
    if command == "pause":
        before, after = [SetLearning(id=1, kind="pause")], [SetLearning(id=2, kind="resume")]
    else:
        before, after = [], [Rollback(id=1, version=saved_version, snapshot="saved")]
    engine.process_step(Step(to_batch(events[10_000:11_000]), commands=before, labels_drained=True))
    engine.process_step(Step(commands=after))
    restarted = build_engine("60s")
    restarted.set_state(engine.get_state())
    output = restarted.process_step(Step(to_batch(events[11_000:]), labels_drained=True))
    predictions = output.predictions["prediction"]
    assert predictions.to_numpy()[-10_000:].mean() / probabilities[-10_000:].mean() == pytest.approx(
        1, abs=0.05
    )
    if command == "pause":
        assert restarted.get_summary()["learned"] == 38_800 - 2 * 1000
    preprocessor = restarted.preprocessor
    pending = preprocessor.columns.select_features(to_batch(events[38_800:]).table)
    delayed_encoder = preprocessor.features.delayed_encoders[0].encoder
    delayed_encoder.encode(pending)
    scales = [encoder.columns[SCALE_FIELDS] for encoder in (preprocessor.encoder, delayed_encoder)]
    assert scales[0].tolist() == scales[1].tolist()
