"""`replay`, `run` and `load`."""

import json
import threading

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import tidemill
from tests.api.support import BITS, generate_labelled_frame, predict_with_cli, run_python
from tests.kafka import topics
from tidemill.engine.outputs import get_prediction_columns
from tidemill.kafka.file_producer import produce_files
from tidemill.runtime.frozen import FrozenRun
from tidemill_models.features.tables import flatten_table

SMALL_MODEL_SETTINGS = {"features.bits": BITS}


@pytest.fixture
def event_path(tmp_path):
    X, y = generate_labelled_frame(1500)
    X.assign(y=y, id=range(len(y))).to_csv(tmp_path / "events.csv", index=False)
    return tmp_path / "events.csv"


def test_loaded_model_predicts_the_same_as_the_command(event_path, tmp_path):
    output_directory, config = tmp_path / "run", tmp_path / "run.toml"
    config.write_text('[data]\nid = "id"\n[engine]\nsnapshot_every = 500\nbatch_size = 1')
    settings = SMALL_MODEL_SETTINGS | {"engine": {"batch_size": 500}}
    summary = tidemill.replay(event_path, label="y", out=output_directory, config=config, settings=settings)
    assert summary["events"] == 1500
    assert summary["log_loss"] == json.loads((output_directory / "summary.json").read_text())["log_loss"]

    frame = pl.read_csv(event_path)
    for model, options in [
        (tidemill.load(output_directory), []),
        (tidemill.load(f"{output_directory}@500"), ["--version", "500"]),
    ]:
        expected = predict_with_cli(output_directory, event_path, *options)
        assert model.version == expected.model_version[0] == model.summary()["learned"]
        for X in (frame, frame.to_pandas(), frame.to_arrow(), frame.to_dicts()):
            np.testing.assert_array_equal(model.predict(X), expected.prediction)
        assert model.predict_one(frame.row(7, named=True)) == expected.prediction[7]
    assert tidemill.load(output_directory, 1000).version == 1000
    assert model.heaviest(1)[0]["column"] in ("x", "site")
    assert model.contributions([{"x": 3, "site": "west"}], 1)[0][0]["column"] == "x"
    with pytest.raises(tidemill.InvalidInput, match="by name"):
        model.predict(np.ones((2, 3)))

    tidemill.replay([event_path], out=tmp_path / "next", start_from=f"{output_directory}@500")
    assert tidemill.load(tmp_path / "next").version == 2000


@pytest.mark.parametrize(
    ("label", "settings", "columns"),
    [
        ("site", {"model.kind": "softmax"}, ["prediction", "probability"]),
        ("x", {"model.kind": "linear", "model.error_bars": "divide"}, ["prediction", "lower", "upper"]),
        ("y", {"model.kind": "river", "model.class": "river.tree.HoeffdingTreeClassifier"}, ["prediction"]),
    ],
)
def test_other_model_kinds_load(label, settings, columns, event_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEMILL_TRUST_PICKLE", "1")
    tidemill.replay(event_path, label=label, out=tmp_path / "run", settings=SMALL_MODEL_SETTINGS | settings)
    model, frame = tidemill.load(tmp_path / "run"), pl.read_csv(event_path, n_rows=300)
    run = FrozenRun(tmp_path / "run")
    result = run.get_predictor().predict(flatten_table(frame.to_arrow().to_batches()[0]))
    expected_columns = get_prediction_columns(run.preprocessor.label_encoder, result.predictions)
    expected = pa.table(expected_columns | result.extra_columns).to_pydict()
    actual = model.predict_columns(frame.to_dicts())
    assert list(actual) == columns
    assert {name: column.tolist() for name, column in actual.items()} == expected
    if label == "site":
        class_indices = model.predict_proba(frame).argmax(axis=1)
        assert [model.classes[index] for index in class_indices] == expected["prediction"]


def test_path_model_loads(event_path, tmp_path):
    run_python("-m", "tidemill", "path", event_path, "--label", "y", "--out", tmp_path / "path")
    model, frame = tidemill.load(tmp_path / "path"), pl.read_csv(event_path)
    expected = predict_with_cli(tmp_path / "path", event_path).prediction
    np.testing.assert_allclose(model.predict(frame.to_dicts()), expected, rtol=1e-12)
    np.testing.assert_allclose(model.predict_proba(frame)[:, 1], expected, rtol=1e-12)


def test_invalid_arguments_raise_the_public_errors(event_path, tmp_path):
    with pytest.raises(tidemill.UsageError, match="Did you mean"):
        tidemill.replay(event_path, label="y", out=tmp_path / "a", settings={"model.ll1": 1})
    with pytest.raises(tidemill.UsageError, match="takes a path"):
        tidemill.replay(pl.read_csv(event_path), label="y", out=tmp_path / "b")
    with pytest.raises(tidemill.TidemillError, match="no snapshots"):
        tidemill.load(tmp_path / "nowhere")


def test_live_run_learns_the_same_model_as_a_replay(broker, topic, event_path, tmp_path):
    settings = SMALL_MODEL_SETTINGS | {"monitor.port": "off"}
    produce_files([str(event_path)], broker.address, topic, tidemill.Settings())
    stop, output_directory = threading.Event(), tmp_path / "live"
    summary = tidemill.run(
        broker.address, topic, label="y", out=output_directory, until_idle=0.5, settings=settings
    )
    assert summary["learned"] == len(topics.read_values(broker, f"{topic}.predictions")) == 1500
    stop.set()
    assert (
        tidemill.run(broker.address, topic, out=output_directory, stop=stop, settings=settings)["learned"]
        == 1500
    )

    tidemill.replay(event_path, label="y", out=tmp_path / "replayed", settings=settings)
    frame = pl.read_csv(event_path)
    np.testing.assert_array_equal(
        tidemill.load(output_directory).predict(frame), tidemill.load(tmp_path / "replayed").predict(frame)
    )
