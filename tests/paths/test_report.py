"""The data of a path's report."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from tests.paths.commands import PathRun
from tests.paths.frames import COLUMN_COUNT, generate_frequencies
from tidemill.paths import builder, standardisation
from tidemill.paths.fitted import FittedModel
from tidemill.runtime.frozen import FrozenRun


def generate_prices(row_count=2000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.exponential(50, row_count), "age": random.uniform(3, 9, row_count)})
    frame["shop"] = random.choice(["main", "b", "c"], row_count, p=[0.9, 0.05, 0.05])
    frame["y"] = frame["size"] / 50 + (frame.age - 6) ** 2 + 5 * (frame.shop == "main")
    frame["y"] += random.normal(size=row_count)
    return frame.round(3)


def get_plots(run):
    return FrozenRun(run.directory).path_plots


@pytest.mark.parametrize(
    ("method", "assignment"),
    [("exact", "path.terms=linear"), ("exact", "path.terms=additive"), ("one-pass", "path.max_cells=5000")],
)
def test_curves_span_the_range_of_the_data(tmp_path, monkeypatch, method, assignment):
    statistics = partial(builder.SufficientStatistics, chunk_cells=1000)
    monkeypatch.setattr(builder, "SufficientStatistics", statistics)
    frame = generate_prices()
    frame["y"] += frame.age
    frame.loc[:700, "age"] = np.nan
    run = PathRun(tmp_path / "run", frame, "model.kind=linear", "engine.batch_size=300", assignment)
    assert run.details["method"] == method
    for curves in (get_plots(run)["curves"], FrozenRun(run.directory).get_predictor().get_curves(5)):
        ranges = {curve["column"]: (curve["x"][0], curve["x"][-1]) for curve in curves}
        assert ranges == {name: (frame[name].min(), frame[name].max()) for name in ("size", "age")}


def test_state_without_ranges_loads_and_has_no_linear_curve(tmp_path):
    run = PathRun(tmp_path / "run", generate_prices(), "model.kind=linear")
    state = FrozenRun(run.directory).get_predictor().model.get_state()
    del state["sizes"]["ranges"]
    assert FittedModel.from_state(state, "number").get_curves(5) == []


def test_paths_are_coefficients_times_standard_deviations(tmp_path):
    frame = generate_prices()
    run = PathRun(tmp_path / "run", frame, "model.kind=linear")
    features = pd.get_dummies(frame.drop(columns="y"), prefix_sep="=", dtype=float)
    expected = run.read_path().drop(columns="(intercept)")
    paths = {path["feature"]: path["values"] for path in get_plots(run)["coefficients"]}
    assert paths.keys() == set(expected) >= {"size", "shop=main"}
    for name, values in paths.items():
        np.testing.assert_allclose(values, expected[name] * features[name].std(ddof=0), rtol=1e-6)


def test_curve_has_one_path_which_is_its_standard_deviation(tmp_path):
    frame = generate_prices()
    plots = get_plots(PathRun(tmp_path / "run", frame, "model.kind=linear", "path.terms=additive"))
    paths = {path["feature"]: path["values"] for path in plots["coefficients"]}
    assert not [name for name in paths if "~" in name]
    assert paths["age (curve)"][-1] == pytest.approx(((frame.age - 6) ** 2).std(), rel=0.05)


def test_terms_beyond_the_limits_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(standardisation, "MAX_PLOTTED_TERMS", 5)
    monkeypatch.setattr(standardisation, "MAX_LISTED_TERMS", 7)
    plots = get_plots(PathRun(tmp_path / "run", generate_frequencies(), "path.folds=0"))
    assert (len(plots["coefficients"]), plots["path_term_count"]) == (5, COLUMN_COUNT)
    assert (len(plots["selected_terms"]), plots["selected_term_count"]) == (7, COLUMN_COUNT)


def test_model_with_no_feature_has_no_terms(tmp_path):
    plots = get_plots(PathRun(tmp_path / "run", generate_prices(), "model.kind=linear", "path.lambdas=1000"))
    assert plots["coefficients"] == plots["selected_terms"] == plots["curves"] == []


def test_range_of_a_sensitive_column_is_not_stored(tmp_path):
    run = PathRun(tmp_path / "run", generate_prices(), "model.kind=linear", "data.sensitive=size")
    model = FrozenRun(run.directory).get_predictor().model
    is_sensitive = model.vocabulary.get_sensitive_mask()
    assert is_sensitive.any()
    assert np.isnan(model.ranges[is_sensitive]).all()
    assert "size" not in [curve["column"] for curve in model.plots["curves"]]
