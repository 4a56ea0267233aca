"""Paths on data above `path.max_cells`, and on a run's stored sample."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.paths.commands import PathRun, run_cli
from tidemill.errors import UsageError
from tidemill.paths import builder
from tidemill.paths.dataset import LabelledRows, count_cells
from tidemill.paths.sample import CellSample
from tidemill.settings import Settings

UNPENALISED = "path.lambdas=0", "path.folds=0"


def generate_rare_positives(count, intercept):
    rng = np.random.default_rng(0)
    x = rng.normal(size=count).round(3)
    return pd.DataFrame({"x": x, "y": (intercept + 2 * x > rng.logistic(size=count)).astype(int)})


def generate_prices(count=3000):
    """A level, a column and the missing values of another column first appear in late rows."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"size": rng.normal(size=count) + np.linspace(0, 4, count)})
    frame["shop"] = np.where(frame.index > 2500, "late", rng.choice(["a", "b"], count))
    frame["age"] = np.where(frame.index > 2000, rng.exponential(size=count), np.nan)
    frame["y"] = frame["size"] + (frame.shop == "late") - frame.age.fillna(0) + rng.normal(size=count)
    frame.loc[::5, "size"] = np.nan
    frame["rooms"] = np.where((frame.index > 1500) & (frame.index % 4 == 0), np.nan, frame.y.round() % 3)
    return frame.assign(weight=rng.uniform(0.5, 2, count))


@pytest.mark.parametrize("terms", ["linear", "groups"])
def test_squared_loss_is_exact_in_one_pass(tmp_path, monkeypatch, terms):
    monkeypatch.setattr(
        builder, "SufficientStatistics", partial(builder.SufficientStatistics, chunk_cells=2000)
    )
    common = "model.kind=linear", "data.weight=weight", f"path.terms={terms}", "path.smallest_ratio=0.02"
    in_memory = PathRun(tmp_path / "memory", generate_prices(), *common)
    one_pass = PathRun(
        tmp_path / "moments", generate_prices(), *common, "path.max_cells=1000", "engine.batch_size=250"
    )
    assert (one_pass.details["method"], one_pass.summary["learned"]) == ("one-pass", 3000)
    pd.testing.assert_frame_equal(one_pass.read_path(), in_memory.read_path(), atol=1e-5)
    assert one_pass.details["fills"] == pytest.approx(in_memory.details["fills"])
    np.testing.assert_allclose(
        one_pass.read_table("penalties").cv_deviance, in_memory.read_table("penalties").cv_deviance, rtol=0.02
    )


def test_squared_loss_with_too_many_features_reports_that_it_samples(tmp_path):
    frame = generate_prices().assign(user=[f"u{index}" for index in range(3000)])
    path_run = PathRun(tmp_path / "out", frame, "model.kind=linear", "path.max_cells=5000")
    assert (path_run.details["method"], path_run.summary["learned"]) == ("sample", 500)
    assert "more than 500 features" in path_run.stdout


@pytest.mark.parametrize("intercept", [-5, -8])
def test_a_sample_approximates_the_full_fit(tmp_path, intercept):
    full = PathRun(tmp_path / "full", generate_rare_positives(150_000, intercept), *UNPENALISED)
    sampled = PathRun(tmp_path / "sampled", full.source, *UNPENALISED, "path.max_cells=100000")
    assert sampled.summary["learned"] <= 10_000
    assert f"sample of {sampled.summary['learned']:,} of the 150,000 rows" in sampled.stdout
    np.testing.assert_allclose(sampled.read_coefficients(), full.read_coefficients(), rtol=0.03)
    np.testing.assert_allclose(sampled.read_coefficients(), [intercept, 2], rtol=0.08)


def test_the_batch_size_does_not_change_the_sample(tmp_path):
    first = PathRun(tmp_path / "first", generate_rare_positives(20_000, -7), "path.max_cells=10000")
    second = PathRun(tmp_path / "second", first.source, "path.max_cells=10000", "engine.batch_size=97")
    pd.testing.assert_frame_equal(first.read_path(), second.read_path())


def test_rare_levels_whose_negatives_were_not_sampled_do_not_enter_first(tmp_path):
    frame = generate_rare_positives(60_000, -6)
    frame["x"] += np.random.default_rng(1).normal(0, 5, len(frame))
    frame["user"] = np.char.add("u", np.random.default_rng(2).integers(0, 10_000, len(frame)).astype(str))
    path_run = PathRun(tmp_path / "out", frame, "path.max_cells=30000", "path.lambdas=0.0033", "path.folds=0")
    assert list(path_run.read_coefficients().index) == ["(intercept)", "x"]


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=200), st.integers(1, 50), st.integers(100, 2000))
def test_a_sample_respects_max_cells_for_any_batch_size(lengths, batch_size, max_cells):
    table = pa.record_batch(
        {"tags[]": pa.array([["a"] * length for length in lengths], pa.list_(pa.string()))}
    )
    count = len(lengths)
    rows = LabelledRows(table, np.arange(count), np.ones(count), np.ones(count))
    samples = []
    for size in (batch_size, count):
        sample = CellSample(Settings(), max_cells, local=False)
        for start in range(0, count, size):
            sample.update(rows.filter_rows(rows.positions // size == start // size))
        samples.append(sample.get_rows())
    assert count_cells(samples[0].table, ()).sum() <= max_cells
    assert samples[0].table.equals(samples[1].table)
    np.testing.assert_array_equal(samples[0].weights, samples[1].weights)


def test_a_path_on_the_stored_sample_of_a_run(tmp_path):
    generate_rare_positives(40_000, -5).assign(other=1).to_csv(log := tmp_path / "events.csv", index=False)
    run_cli("replay", log, "--label=y", "--out", run := tmp_path / "run", "--set=sample.size=3000")
    path_run = PathRun(tmp_path / "out", run, *UNPENALISED, "data.ignore=other")
    assert (path_run.details["method"], path_run.summary["learned"], path_run.details["features"]) == (
        "sample",
        3000,
        1,
    )
    np.testing.assert_allclose(path_run.read_coefficients(), [-5, 2], rtol=0.08)
    assert path_run.predict(log).mean() == pytest.approx(pd.read_csv(log).y.mean(), rel=0.1)
    with pytest.raises(UsageError, match=r"data\.label"):
        PathRun(tmp_path / "relabelled", run, "data.label=x")
    with pytest.raises(UsageError, match="othr"):
        PathRun(tmp_path / "misspelt", run, "data.ignore=othr")
    with pytest.raises(UsageError, match="not a path"):
        PathRun(run, log)
