"""The TOML recipes in docs/challengers.md."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

from tests.challengers.support import generate_events, process_steps, split_steps
from tests.engine.support import predict_table
from tidemill.engine.engine import Engine
from tidemill.settings import Settings

DOCUMENTATION = (Path(__file__).parents[2] / "docs" / "challengers.md").read_text()
CLASSIFIERS, K_MEANS, COMPONENTS = map(tomllib.loads, re.findall(r"```toml\n(.*?)```", DOCUMENTATION, re.S))


@pytest.fixture(scope="module")
def challenger_engine():
    engine = Engine(Settings(**CLASSIFIERS, data={"label": "y"}, features={"bits": 12}))
    process_steps(engine, split_steps(generate_events(5000), 2500))
    return engine


@pytest.mark.parametrize("name", CLASSIFIERS["challengers"])
def test_each_challenger_is_calibrated_and_outperforms_its_pilot(challenger_engine, name):
    summary = challenger_engine.get_summary()["challengers"][name]
    assert summary["failure"] is None
    assert summary["learned"] < 3500
    assert summary["difference"] < -0.01
    assert summary["mean_prediction"] == pytest.approx(summary["mean_label"], rel=0.05)


def test_the_forest_ranks_an_interacting_feature_above_noise(challenger_engine):
    features = challenger_engine.selector.models["forest"].get_predictor().get_top_features(10)
    importances = {entry["feature"]: entry["importance"] for entry in features}
    assert sum(importances.values()) == pytest.approx(1)
    assert importances["b"] > 1.5 * importances["noise"]


def train_unsupervised(recipe, inputs):
    table = pa.RecordBatch.from_pydict({f"x{index}": column for index, column in enumerate(inputs.T.copy())})
    engine = Engine(Settings(**recipe))
    streamed = process_steps(engine, split_steps(table, 1000))
    assert engine.get_summary()["learned"] == len(inputs)
    return streamed, predict_table(engine, table)


def test_k_means_finds_three_clusters():
    random = np.random.default_rng(0)
    clusters = random.integers(3, size=3000)
    streamed, frozen = train_unsupervised(K_MEANS, 8 * np.eye(3)[clusters] + random.normal(size=(3000, 3)))
    assert adjusted_rand_score(clusters[1000:], streamed["prediction"][1000:].to_pylist()) > 0.99
    assert adjusted_rand_score(clusters, frozen["prediction"].to_pylist()) > 0.99


def test_pca_finds_the_components_of_a_batch_fit():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(3000, 2))[:, [0, 0, 0, 0, 1, 1]] + 0.3 * random.normal(size=(3000, 6))
    streamed, frozen = train_unsupervised(COMPONENTS, inputs)
    assert streamed.column_names == ["row", "prediction", "model_version", "component_1", "component_2"]
    expected = PCA(2).fit_transform(inputs / inputs.std(axis=0))
    for index, name in enumerate(["component_1", "component_2"]):
        assert abs(np.corrcoef(expected[:, index], frozen[name])[0, 1]) > 0.99
