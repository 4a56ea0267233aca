"""`tidemill components`, against scikit-learn's PCA and prince's MCA and FAMD."""

import json

import numpy as np
import pandas as pd
import prince
import pytest
from sklearn.decomposition import PCA

from tests.paths.commands import PathRun, run_cli, run_components
from tests.paths.frames import generate_survey, generate_visits
from tidemill.errors import TidemillError, UsageError
from tidemill.runtime import components

DENSE = "components.penalty=0", "components.count=3"


def generate_numbers(row_count=300):
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(row_count, 6)) @ rng.normal(size=(6, 6)) + 50).add_prefix("x")


def read_matrix(directory, name):
    """Return column `name` of loadings.csv, with shape (features, components)."""
    return pd.read_csv(directory / "loadings.csv").pivot_table(name, "feature", "component", fill_value=0)


def get_values(summary, key):
    return [component[key] for component in summary["components"]["components"]]


def assert_equal_up_to_sign(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_allclose(actual * np.sign(np.sum(actual * expected, axis=0)), expected, atol=1e-7)


@pytest.mark.parametrize("standardise", [True, False])
def test_unpenalised_numbers_equal_pca_with_mean_imputation(tmp_path, monkeypatch, standardise):
    monkeypatch.setattr(components, "_CHUNK_CELLS", 500)
    frame = generate_numbers()
    frame.loc[::7, "x1"] = frame.loc[200::3, "x2"] = np.nan
    assignments = *DENSE, f"components.standardise={standardise}".lower(), "engine.batch_size=50"
    summary = run_components(tmp_path / "out", frame.assign(constant=0.1), *assignments)
    filled = frame.fillna(frame.mean())
    expected = PCA(3).fit(filled / filled.std() if standardise else filled)
    assert_equal_up_to_sign(read_matrix(tmp_path / "out", "loading"), expected.components_.T)
    np.testing.assert_allclose(get_values(summary, "variance_explained"), expected.explained_variance_ratio_)


@pytest.mark.parametrize("column_count", [8, 40])
def test_unpenalised_categories_equal_mca(tmp_path, monkeypatch, column_count):
    monkeypatch.setattr(components, "_CHUNK_CELLS", 1000)
    frame = generate_survey(300, column_count, 4)
    frame.loc[280:, "q001"] = "late"
    summary = run_components(tmp_path / "out", frame, *DENSE, "engine.batch_size=100")
    expected = prince.MCA(3, engine="scipy", one_hot_prefix_sep="=").fit(frame)
    actual = read_matrix(tmp_path / "out", "coordinate")
    assert_equal_up_to_sign(actual, expected.column_coordinates(frame).sort_index())
    np.testing.assert_allclose(
        np.divide(get_values(summary, "variance"), column_count), expected.eigenvalues_
    )
    np.testing.assert_allclose(
        get_values(summary, "variance_explained"), expected.percentage_of_variance_ / 100
    )


def test_mixed_columns_have_the_eigenvalues_of_famd(tmp_path):
    frame = generate_numbers().join(generate_survey(300, 5, 3))
    expected = prince.FAMD(n_components=3, engine="scipy").fit(frame).eigenvalues_
    np.testing.assert_allclose(
        get_values(run_components(tmp_path / "out", frame, *DENSE), "variance"), expected
    )


def test_default_penalty_selects_ten_related_columns_of_five_hundred(tmp_path):
    frame = generate_survey(1000, 500, 10)
    summary = run_components(tmp_path / "out", frame)
    level_counts = pd.read_csv(tmp_path / "out/loadings.csv").groupby(["component", "column"]).size()
    assert (level_counts == 3).all()
    assert set(get_values(summary, "columns")[0]) == set(frame.columns[:10])
    assert summary["components"]["columns"] <= 15
    penalties = pd.read_csv(tmp_path / "out/penalties.csv")
    assert penalties["columns"].iloc[0] == 500
    assert penalties.variance_explained.idxmax() == 0


def test_sparse_components_separate_blocks_and_count_shared_variance_once(tmp_path):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(500, 2)) @ [[1, 0.2], [0, 1]]
    frame = pd.DataFrame(np.repeat(factors, [4, 3], axis=1) + 0.5 * rng.normal(size=(500, 7))).add_prefix("x")
    summary = run_components(tmp_path / "out", frame, "components.penalty=0.6")
    assert [sorted(names) for names in get_values(summary, "columns")] == [list(frame)[:4], list(frame)[4:]]
    scores = (frame - frame.mean()) / frame.std(ddof=0) @ read_matrix(tmp_path / "out", "loading")
    np.testing.assert_allclose(
        get_values(summary, "variance"), np.linalg.qr(scores, "r").diagonal() ** 2 / 500
    )


def test_weights_equal_repeated_rows_and_the_label_is_ignored(tmp_path):
    frame = generate_visits(200).assign(weight=np.arange(200) % 3, y="text")
    run_components(tmp_path / "weighted", frame, "data.weight=weight", "data.label=y", *DENSE)
    repeated = frame.loc[frame.index.repeat(frame.weight)].drop(columns=["weight", "y"])
    run_components(tmp_path / "repeated", repeated, *DENSE)
    assert_equal_up_to_sign(*(read_matrix(tmp_path / name, "loading") for name in ("weighted", "repeated")))


def test_sensitive_values_reach_no_output_and_formula_names_are_escaped(tmp_path):
    frame = (
        generate_visits().rename(columns={"x": "=cmd()"}).assign(site=lambda frame: "secret-" + frame.site)
    )
    run_components(tmp_path / "out", frame, "data.sensitive=site", *DENSE)
    assert b"secret-" not in b"".join(
        file.read_bytes() for file in (tmp_path / "out").glob("*.*") if file.is_file()
    )
    loadings = pd.read_csv(tmp_path / "out/loadings.csv")
    assert {"'=cmd()", "site"} <= set(loadings["column"]) and "'=cmd()" in set(loadings.feature)


def test_a_result_is_reused_and_never_overwritten(tmp_path):
    directory, source = tmp_path / "out", tmp_path / "out.csv"
    summary = run_components(directory, generate_visits(), "components.count=20")
    assert "rank 7" in summary["components"]["notes"][0]
    assert run_components(directory, source, "components.count=20") == summary
    with pytest.raises(UsageError, match=r"components\.count was 20 and is now 2"):
        run_components(directory, source)
    with pytest.raises(TidemillError):
        PathRun(directory, source)
    with pytest.raises(UsageError, match="holds a run or a path"):
        run_components(PathRun(tmp_path / "path", source).directory, source)
    assert json.loads((directory / "summary.json").read_text()) == summary
    assert run_cli("report", directory, "--to", tmp_path / "copy.html").strip() == str(tmp_path / "copy.html")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": [f"u{index}" for index in range(3001)]}, "at most 3,000 features.*'user' has 3,001"),
        ({"x": [1, 1, 1]}, "No column varies"),
        ({"x": [], "z": []}, "no rows"),
    ],
)
def test_a_failure_names_its_cause_and_the_directory_can_be_reused(tmp_path, columns, message):
    with pytest.raises(TidemillError, match=message):
        run_components(tmp_path / "out", pd.DataFrame(columns))
    assert run_components(tmp_path / "out", generate_numbers())["learned"] == 300
