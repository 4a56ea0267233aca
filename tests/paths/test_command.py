"""End-to-end tests of the `tidemill path` command."""

import json
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import special
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LogisticRegression
from starlette.testclient import TestClient

from tests.paths.commands import PathRun, run_cli
from tests.paths.frames import generate_visits
from tidemill.errors import TidemillError, UsageError
from tidemill.runtime.frozen import FrozenRun
from tidemill.serving.app import build_app
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.operations import ServeSettings
from tidemill.store.snapshots import SnapshotStore


def test_coefficients_are_on_the_scale_of_the_input(tmp_path):
    inputs, labels = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    run = PathRun(tmp_path / "out", inputs.assign(y=labels), "model.kind=linear", "path.lambdas=[0.5, 5]")
    for penalty, actual in run.read_path().iterrows():
        reference = Lasso(penalty, tol=1e-12, max_iter=10**6).fit(inputs / inputs.std(ddof=0), labels)
        expected = reference.coef_ / inputs.std(ddof=0)
        np.testing.assert_allclose(actual.reindex(inputs.columns, fill_value=0), expected, atol=1e-4)
        assert actual["(intercept)"] == pytest.approx(reference.intercept_, abs=1e-2)
    assert (run.read_table("path").coefficient != 0).all()
    assert run.details["method"] == "exact"


def test_the_selected_model_supports_predict_inspect_report_and_serve(tmp_path):
    frame = generate_visits()
    run = PathRun(tmp_path / "out", frame)
    features = pd.get_dummies(frame.drop(columns="y"), prefix_sep="=", dtype=float).assign(
        **{"(intercept)": 1}
    )
    expected = special.expit(features[run.read_coefficients().index] @ run.read_coefficients())
    np.testing.assert_allclose(run.predict(), expected)
    assert run.details["chosen"]["lambda"] == pytest.approx(
        run.read_table("penalties").set_index("lambda").cv_deviance.idxmin()
    )
    assert json.loads(run_cli("inspect", run.directory, "--json"))["features"][0]["feature"] == "x"
    run_cli("report", run.directory)
    assert "site=w" in (run.directory / "report.html").read_text()
    (reloader := ModelReloader(run.directory)).reload_model()
    with TestClient(build_app(reloader, ServeSettings()), "http://127.0.0.1") as client:
        body = client.post("/predict", json={"events": [*frame.head(2).to_dict("records"), {}]}).json()
    np.testing.assert_allclose(body["predictions"][:2], expected[:2])
    assert 0 < body["predictions"][2] < 1


@pytest.mark.parametrize("terms", ["additive", "interactions"])
def test_contributions_add_up_to_the_margin(tmp_path, terms):
    run = PathRun(tmp_path / "out", generate_visits(), f"path.terms={terms}", "path.folds=0")
    predictor = FrozenRun(run.directory).get_predictor()
    table = pa.record_batch({"x": [-1.0, 2.0], "site": ["w", "n"]})
    sums = [sum(record["contribution"] for record in row) for row in predictor.get_contributions(table, 10)]
    assert np.diff(sums) == pytest.approx(np.diff(predictor.predict(table).margins))


def test_main_effects_are_reported_at_the_means_of_interacting_columns(tmp_path):
    frame = generate_visits()
    frame = frame.assign(y=frame.x + frame.x * frame.noise, noise=frame.noise + 1000)
    run = PathRun(tmp_path / "out", frame, "model.kind=linear", "path.terms=interactions")
    coefficients = {record["feature"]: record["coefficient"] for record in run.details["heaviest"]}
    assert (coefficients["x"], coefficients["noise & x"]) == pytest.approx((1, 1), abs=0.15)
    assert run.read_coefficients()["x"] < -900


def test_zero_moderate_and_huge_penalties(tmp_path):
    path = (
        PathRun(tmp_path / "out", generate_visits(), "path.lambdas=[0, 0.05, 100]")
        .read_path()
        .drop(columns="(intercept)")
    )
    huge, moderate, unpenalised = (set(row.index[row != 0]) for _, row in path.iterrows())
    assert (huge, moderate) == (set(), {"x", "site=w"})
    assert "noise" in unpenalised


def test_one_standard_error_chooses_a_simpler_model(tmp_path):
    details = PathRun(tmp_path / "out", generate_visits(), "path.choose=one-se", "path.count=40").details
    assert details["chosen"] == details["one_standard_error"]
    assert details["chosen"]["lambda"] > details["minimum"]["lambda"]


def test_groups_keep_or_drop_whole_columns(tmp_path):
    run = PathRun(tmp_path / "out", generate_visits(), "path.terms=groups", "path.lambdas=0.04")
    assert set(run.read_coefficients().index) == {"(intercept)", "x", "site=n", "site=s", "site=w"}
    assert run.details["columns"] == {"linear": ["x"], "selected": ["site"], "zero": ["control", "noise"]}


def test_additive_terms_name_the_curved_column(tmp_path):
    frame = generate_visits().assign(quadratic=np.linspace(-2, 2, 600))
    frame["y"] = frame.x + frame.quadratic**2 + np.random.default_rng(1).normal(0, 0.5, 600)
    run = PathRun(tmp_path / "out", frame, "model.kind=linear", "path.terms=additive", "path.choose=one-se")
    assert (run.details["columns"]["curved"], run.details["columns"]["linear"]) == (["quadratic"], ["x"])
    assert np.mean((run.predict() - frame.y) ** 2) < 0.4


def test_printed_interactions_can_be_pasted_into_a_replay_or_a_path(tmp_path):
    frame = generate_visits(1500).rename(columns={"control": "user's"}).drop(columns="x")
    frame["y"] = ((frame.site == "n") == (frame["user's"] == "a")) ^ (frame.noise.abs() * 1000 % 10 < 1)
    run = PathRun(tmp_path / "out", frame, "path.terms=interactions")
    option, assignment = shlex.split(run.stdout.split("online: ")[1].splitlines()[0])
    assert assignment == 'features.crosses=[["site", "user\'s"]]'
    run_cli("replay", run.source, "--label=y", "--out", tmp_path / "run", option, assignment)
    crossed = PathRun(tmp_path / "crossed", frame, assignment)
    for model in (run, crossed):
        assert np.mean((model.predict() > 0.5) == frame.y) > 0.85


def test_parts_give_intervals_and_selection_frequencies(tmp_path):
    run = PathRun(tmp_path / "out", generate_visits(3000), "path.parts=5", "path.lambdas=0.0")
    slope = run.read_table("coefficients").set_index("feature").loc["x"]
    assert slope.lower < 2.05 < slope.upper < 2.6
    assert slope.selection_frequency == 1
    assert "standard_error" in run.stdout


@pytest.mark.parametrize("file_format", ["jsonl", "parquet", "reordered"])
def test_the_file_format_does_not_change_the_path(tmp_path, file_format):
    frame = generate_visits()
    frame.loc[::7, "x"] = frame.loc[::9, "site"] = None
    other = tmp_path / f"other.{file_format.replace('reordered', 'csv')}"
    if file_format == "jsonl":
        frame.to_json(other, orient="records", lines=True)
    elif file_format == "parquet":
        frame.to_parquet(other)
    else:
        frame.iloc[:, ::-1].assign(y=frame.y.map({0: "No", 1: "YES"})).to_csv(other, index=False, na_rep="NA")
    expected = PathRun(tmp_path / "plain", frame).read_path()
    pd.testing.assert_frame_equal(
        PathRun(tmp_path / "other", other, "engine.batch_size=7").read_path(), expected
    )


def test_sparse_text_needs_no_label(tmp_path):
    rng = np.random.default_rng(0)
    matrix = rng.integers(1, 4, (400, 6)) * (rng.random((400, 6)) < 0.4)
    labels = matrix[:, 0] - matrix[:, 3] > rng.logistic(size=400)
    lines = (
        f"{2 * label - 1} " + " ".join(f"{index + 1}:{row[index]}" for index in np.flatnonzero(row))
        for label, row in zip(labels, matrix, strict=True)
    )
    (file := tmp_path / "events.libsvm").write_text("\n".join(lines))
    run_cli("path", file, "--out", tmp_path / "out", "--set=path.lambdas=0")
    reference = LogisticRegression(C=np.inf, tol=1e-10).fit(matrix, labels)
    actual = pd.read_csv(tmp_path / "out/path.csv").coefficient
    np.testing.assert_allclose(actual, [*reference.intercept_, *reference.coef_[0]], atol=1e-4)


def test_words_lists_and_times_are_features_by_name(tmp_path):
    frame = generate_visits().drop(columns=["x", "site"])
    frame["note"] = np.where(frame.y & (frame.index % 3 == 0), "Free money!", "see you")
    frame["tags"] = [["sale", "new"] if flag else ["new"] for flag in frame.y & (frame.index % 3 == 1)]
    frame["at"] = np.where(frame.y & (frame.index % 3 == 2), "2024-01-01T03:00:00Z", "2024-01-01T14:00:00Z")
    frame.to_json(file := tmp_path / "events.jsonl", orient="records", lines=True)
    run = PathRun(tmp_path / "out", file, "data.text=note", "path.alpha=0.5")
    assert {"note has free money", "tags=sale", "at: hour 03"} <= set(run.read_coefficients().index)
    assert ((run.predict() > 0.5) == frame.y).all()


def test_invalid_records_are_rejected_and_constant_or_empty_columns_are_ignored(tmp_path):
    frame = generate_visits().assign(constant=3, empty=None, weight=1.0).astype({"y": object})
    valid = PathRun(tmp_path / "valid", frame[4:], "data.weight=weight")
    frame.loc[[0, 1], "y"], frame.loc[2, "weight"], frame.loc[3, "weight"] = ["maybe", None], -1, 0
    invalid = PathRun(tmp_path / "invalid", frame, "data.weight=weight")
    pd.testing.assert_frame_equal(invalid.read_path(), valid.read_path())
    assert [invalid.summary[key] for key in ("events", "learned", "rejected")] == [600, 596, 2]
    assert len((invalid.directory / "rejected.jsonl").read_text().splitlines()) == 2


def test_huge_and_infinite_numbers_give_finite_models(tmp_path):
    frame = generate_visits()
    frame.loc[:2, "noise"] = [2e19, np.inf, np.nan]
    run = PathRun(tmp_path / "out", frame)
    assert np.isfinite(run.predict()).all()
    assert run.read_coefficients()["x"] == pytest.approx(2, abs=0.5)


def test_held_out_rows_are_evaluated_and_never_fitted(tmp_path):
    frame = generate_visits(2000)
    run = PathRun(tmp_path / "out", frame, "data.holdout=0.25")
    held_out = run.details["holdout"]
    assert held_out["rows"] + run.summary["learned"] == 2000
    assert held_out["rows"] == pytest.approx(500, abs=80)
    assert held_out["deviance_explained"] == pytest.approx(
        run.details["chosen"]["cv_deviance_explained"], abs=0.1
    )


def test_sensitive_values_reach_no_output_and_formula_names_are_escaped(tmp_path):
    frame = (
        generate_visits().rename(columns={"x": "=cmd()"}).assign(site=lambda frame: "secret-" + frame.site)
    )
    run = PathRun(tmp_path / "out", frame, "data.sensitive=site")
    run_cli("report", run.directory)
    output = b"".join(file.read_bytes() for file in run.directory.rglob("*.*") if file.is_file())
    assert b"secret-" not in output + run.stdout.encode()
    assert "secret-" not in repr(SnapshotStore(run.directory).load_snapshot(None)[1])
    assert "'=cmd()" in run.read_coefficients().index
    assert run.predict()[frame.site == "secret-w"].mean() > run.predict().mean() + 0.1


def test_a_finished_path_is_never_overwritten(tmp_path):
    first = PathRun(tmp_path / "out", generate_visits())
    modified_time = (first.directory / "path.csv").stat().st_mtime_ns
    assert PathRun(first.directory, first.source).stdout == first.stdout
    with pytest.raises(UsageError, match=r"path\.alpha was 1\.0 and is now 0\.5"):
        PathRun(first.directory, first.source, "path.alpha=0.5")
    with pytest.raises(UsageError, match="input may have changed"):
        PathRun(first.directory, generate_visits(seed=1))
    with pytest.raises(TidemillError):
        run_cli("replay", first.source, "--label=y", "--out", first.directory)
    assert (first.directory / "path.csv").stat().st_mtime_ns == modified_time


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.label=why", "why"),
        ("data.positive=never", "same label"),
        ("data.ignore=x,noise,site,control", "No column"),
        ("model.kind=poisson", "logistic"),
        ("path.parts=100", "too few"),
    ],
)
def test_a_failed_fit_names_its_cause_and_leaves_no_model(tmp_path, assignment, message):
    with pytest.raises(TidemillError, match=message):
        PathRun(tmp_path / "out", generate_visits(150), assignment)
    assert not list(tmp_path.glob("out/snapshots/*"))
    assert PathRun(tmp_path / "out", generate_visits(150)).summary["learned"] == 150


@pytest.mark.parametrize("terms", ["linear", "groups", "additive", "interactions"])
@pytest.mark.parametrize("columns", [{"x": [1, 2, 3]}, {"x": [5, 5, 5]}, {"x": ["a", "b", "c"]}])
def test_three_rows_can_be_fitted(tmp_path, terms, columns):
    run = PathRun(tmp_path / "out", pd.DataFrame({**columns, "y": [0, 1, 0]}), f"path.terms={terms}")
    assert run.predict().between(0, 1).all()
