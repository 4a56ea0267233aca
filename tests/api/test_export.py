"""`tidemill export`: the documented formula reproduces `predict` from the table."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, softmax
from typer.testing import CliRunner

import tidemill
from tests.api.support import generate_labelled_frame
from tidemill.cli.app import app
from tidemill.runtime.export import export_model
from tidemill.runtime.frozen import FrozenRun

PAGE = (Path(__file__).parents[2] / "docs/export.md").read_text()
RECIPE = re.search(r"```python test\n(.*?)```", PAGE, re.DOTALL)[1]
INVERSE_LINKS = {"logit": expit, "log": np.exp, "identity": np.asarray}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def replay_frame(frame, settings=None, **options):
    frame.to_parquet("events.parquet")
    settings = {"features.bits": 20, "snapshots.max_held": 0} | (settings or {})
    tidemill.replay("events.parquet", label="y", out="run", settings=settings, **options)
    return FrozenRun("run")


def load_recipe(table):
    pq.write_table(table, "model.parquet")
    namespace = {}
    exec(RECIPE, namespace)
    return namespace


def compute_margins(table, events):
    return np.array(list(map(load_recipe(table)["compute_margin"], events)))


def list_events(frame):
    return pa.table(frame).to_pylist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"features.numeric": "linear", "evaluation.alert_rate": 0.1},
        {"model.kind": "linear"},
        {"model.kind": "poisson"},
        {"model.kind": "svm"},
        {"model.l1": [0.001, 0.01]},
        {"model.error_bars": "bootstrap", "model.replicas": 2},
        {"sampler.kind": "case-control", "sampler.negatives_per_positive": 0.5, "sampler.warm_up": 100},
    ],
    ids=str,
)
def test_table_reproduces_predictions(settings):
    X, y = generate_labelled_frame(2500)
    table = pa.table(export_model(replay_frame(X.assign(y=y), settings)).table)
    category = X.select_dtypes(exclude="number").columns[0]
    events = list_events(X[:200])
    events += [events[0] | {category: "new", "visits": number} for number in (0, -0.0, -3.5, 1e-9, 1e7)]
    predictions = INVERSE_LINKS[table["link"][0].as_py()](compute_margins(table, events))
    np.testing.assert_allclose(predictions, tidemill.load("run").predict(events), rtol=1e-5, atol=1e-5)


def test_table_reproduces_the_standardised_coordinates_of_a_vector():
    vectors = np.random.default_rng(0).uniform(-0.9, 0.9, (500, 3))
    run = replay_frame(
        pd.DataFrame({"v": vectors.tolist(), "y": vectors @ [1, 2, 3]}), {"model.kind": "linear"}
    )
    rows = pa.table(export_model(run).table).to_pandas().set_index("term")
    terms = rows.loc["coordinate"]
    margins = ((vectors - terms["mean"].values) * terms.inverse_std.values) @ terms.coefficient.values
    expected = tidemill.load("run").predict([{"v": vector} for vector in vectors.tolist()])
    np.testing.assert_allclose(margins + rows.coefficient["intercept"], expected, atol=1e-5)


def test_softmax_table_reproduces_probabilities_with_a_late_class():
    X, y = generate_labelled_frame(2500)
    X["shop"] = np.where(X.index < 100, "closed", "open")
    labels = np.where((X.index > 1000) & (X.visits > 5), "c", np.array(["a", "b"])[y])
    table = pa.table(export_model(replay_frame(X.assign(y=labels), {"model.kind": "softmax"})).table)
    model, events = tidemill.load("run"), list_events(X[:200])
    margins = [compute_margins(table.filter(table["class"].to_numpy() == c), events) for c in model.classes]
    np.testing.assert_allclose(softmax(margins, axis=0).T, model.predict_proba(events), atol=1e-5)


def test_table_has_the_weights_from_before_a_run_of_one_class():
    X, y = generate_labelled_frame(4000)
    run = replay_frame(X.assign(y=np.where(X.index < 3300, y, 1)))
    assert run.get_predictor().learner.is_held
    margins = compute_margins(pa.table(export_model(run).table), events := list_events(X[:200]))
    np.testing.assert_allclose(expit(margins), tidemill.load("run").predict(events), atol=1e-5)


def test_words_calendar_features_and_crosses_have_their_documented_names():
    X = pd.DataFrame({"note": "Too, LATE", "at": "2024-03-04T07:00:00Z", "a": "True", "b": "x"}, range(300))
    settings = {"data.text": ["note"], "features.crosses": [["a", "b"]], "model.kind": "linear"}
    table, _, unnamed_count = export_model(replay_frame(X.assign(y=X.index % 7), settings))
    names = ["(intercept)", "note has too", "note has late", "note has too late", "a=true", "b=x"]
    names += ["a=true & b=x", "at: hour 7", "at: Monday", "at: month 3", "at: Monday, hour 7"]
    margin = table.to_pandas().set_index("feature").coefficient[names].sum()
    assert margin == pytest.approx(tidemill.load("run").predict(X[:1])[0], abs=1e-5)
    assert unnamed_count == 0


def test_names_file_supplies_the_names_that_were_not_sampled():
    rows = np.arange(60_000)
    ids = np.where(rows < 59_900, "common", np.char.add("rare", rows.astype(str)))
    run = replay_frame(pd.DataFrame({"user": ids, "y": rows % 3 == 0}))
    partial, complete = export_model(run), export_model(run, ["events.parquet"])
    assert 0.1 < partial.unnamed_fraction < 1
    assert complete.table.num_rows == partial.table.num_rows + partial.unnamed_count
    assert complete[1:] == (0, 0)


def test_command_writes_text_as_text_and_omits_sensitive_columns(caplog):
    X, y = generate_labelled_frame(500)
    frame = X.assign(y=y, email="ann@example.org", salary=77_000 + y, code="=1+1", long="x" * 50)
    replay_frame(frame, {"data.sensitive": ["email", "salary"], "features.crosses": [["email", "code"]]})
    for target in ("model.csv", "model.parquet"):
        result = CliRunner().invoke(app, ["export", "run", "--to", target, "--names", "events.parquet"])
        assert 0 < float(re.search(r"([\d.]+)% of the absolute weight has no name", result.stdout)[1]) < 100
    assert "data.sensitive" in caplog.text
    assert not re.search("email|ann@|salary|xxx", Path("model.csv").read_text())
    from_csv, from_parquet = pd.read_csv("model.csv"), pd.read_parquet("model.parquet")
    np.testing.assert_allclose(from_csv.coefficient, from_parquet.coefficient)
    assert from_csv.set_index("feature").value["code==1+1"] == "'=1+1"
    result = CliRunner().invoke(app, ["export", "run", "--to", "model.txt"])
    assert isinstance(result.exception, tidemill.UsageError)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.kind": "fm"}, "model.kind=fm"),
        ({"model.kind": "boosted", "model.trees": 2}, "its kind is boosted"),
        ({"aggregates.keys": ["visits"]}, "aggregates.keys"),
        ({"labels.window": "1d", "labels.default": 0}, "labels.early_learning=false"),
    ],
)
def test_model_that_a_table_cannot_express_is_refused(settings, cause):
    X, y = generate_labelled_frame(6000)
    frame = X.assign(y=y, id=X.index, time=1_700_000_000 + 60 * X.index)
    frame[y == 1][["id", "time", "y"]].to_parquet("labels.parquet")
    labels = "labels.parquet" if "labels.window" in settings else None
    run = replay_frame(frame, settings | {"data.id": "id", "data.time": "time"}, labels=labels)
    with pytest.raises(tidemill.TidemillError, match=cause):
        export_model(run)
