"""`model.kind=boosted`, and the stored forest against LightGBM's own predictions."""

import sys
import threading

import lightgbm
import numpy as np
import pandas as pd
import pytest

import tidemill
from tests.engine.support import EngineHarness, compute_log_loss, sample_bernoulli
from tests.runtime.support import create_settings
from tests.support import run_replay
from tidemill.engine import boosting
from tidemill_models.features.rows import MISSING_TOKEN, NUMBER_TOKEN, ColumnValues
from tidemill_models.trees import fitting

BOOSTED = ("features.bits=12", "model.kind=boosted", "model.trees=30")


def generate_interactions(count, seed=0):
    """The label depends on the product of `a` and `b`, with a sign that `site` decides."""
    random = np.random.default_rng(seed)
    (a, b), site = random.normal(size=(2, count)), random.choice(["north", "south", "west"], count)
    margins = 3 * (a > 0) * b * np.where(site == "west", -1, 1) + 0.5 * a
    return {
        "a": a,
        "b": b,
        "site": site,
        "noise": random.normal(size=count),
        "label": sample_bernoulli(random, margins),
    }, margins


@pytest.mark.parametrize("is_binary", [True, False])
def test_forest_predicts_what_lightgbm_does(monkeypatch, is_binary):
    random, names, count = np.random.default_rng(0), ["full", "gappy", "city"], 3000
    numbers, tokens = random.normal(size=(3, count)), np.full((3, count), NUMBER_TOKEN, np.uint32)
    tokens[2] = 1000 + random.zipf(1.5, count) % 500
    tokens[1:][random.random((2, count)) < 0.2] = MISSING_TOKEN
    tokens[0, 2900:] = MISSING_TOKEN  # The sample has no missing value in this column.
    values = ColumnValues(np.arange(3), tokens, numbers, np.arange(3))
    targets = numbers[0] * (tokens[2] % 3 - 1.0) + np.where(tokens[1], numbers[1], 2) + numbers[0]
    labels, boosters, train = (targets > 0) * 1.0 if is_binary else targets + 1e9, [], lightgbm.train
    monkeypatch.setattr(
        lightgbm, "train", lambda *arguments: boosters.append(train(*arguments)) or boosters[0]
    )
    table = fitting.tabulate_values(names, values, np.arange(2000), lambda _: False)
    forest = fitting.fit_forest(table, labels[:2000], np.ones(2000), 40, is_binary)

    index = forest.names.index("city")
    cuts = forest.cuts[forest.cut_offsets[index] : forest.cut_offsets[index + 1]].tolist()
    codes = [
        token and 1 + (cuts.index(token) if token in cuts else len(cuts)) for token in tokens[2].tolist()
    ]
    expected = boosters[0].predict(
        np.column_stack([codes, *np.where(tokens, numbers, np.nan)[:2]]), raw_score=True
    )
    expected = expected if is_binary else expected * labels[:2000].std() + labels[:2000].mean()
    np.testing.assert_allclose(margins := forest.predict(names, values), expected, rtol=0, atol=1e-5)
    assert np.ptp(margins - forest.get_contributions(names, values).sum(axis=1)) < 1e-5


@pytest.mark.parametrize("target", ["binary", "number"])
def test_trees_learn_an_interaction_that_the_online_model_cannot(target):
    events, margins = generate_interactions(6000)
    events["label"] = events["label"] if target == "binary" else 500 + 10 * margins
    online = EngineHarness(BOOSTED[0], f"model.kind={'logistic' if target == 'binary' else 'linear'}")
    boosted = EngineHarness(*BOOSTED, f"model.target={target}")
    errors = [
        np.mean((harness.process_events(events).predictions - events["label"])[3000:] ** 2)
        for harness in (online, boosted)
    ]
    assert errors[1] < 0.88 * errors[0]


def test_a_stored_model_is_scored_and_explained_without_lightgbm(tmp_path, monkeypatch):
    frame, test = (
        pd.DataFrame(generate_interactions(4000, seed)[0]).rename(columns={"label": "y"}) for seed in (0, 1)
    )
    frame.to_parquet(tmp_path / "events.parquet")
    for name, assignments in {"online": (), "boosted": BOOSTED}.items():
        run_replay(tmp_path / "events.parquet", tmp_path / name, create_settings(*assignments))
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    online, model = (tidemill.load(tmp_path / name) for name in ("online", "boosted"))
    assert compute_log_loss(test.y, model.predict(test)) < 0.9 * compute_log_loss(
        test.y, online.predict(test)
    )
    assert not list(tmp_path.rglob("*.pickle"))
    assert "b (trees)" in [entry["feature"] for entry in model.heaviest(3)]
    effects = {
        entry["column"]: entry["contribution"]
        for entry in model.contributions([{"a": 1, "b": 2, "site": "north", "noise": 0}])[0]
    }
    assert effects["b"] > 5 * abs(effects.get("noise", 0))


def test_scoring_continues_while_a_fit_is_in_progress(monkeypatch):
    may_finish, fit_forest = threading.Event(), boosting.fit_forest
    monkeypatch.setattr(
        boosting, "fit_forest", lambda *arguments: may_finish.wait(60) and fit_forest(*arguments)
    )
    frame, harness = pd.DataFrame(generate_interactions(400)[0]), EngineHarness(*BOOSTED)
    harness.process_events(frame[:107].to_dict("list"), batch_size=1)  # The first fit starts at label 100.
    assert len(harness.predictions) == 107 and harness.engine.selector.main.stages[0].forest is None
    may_finish.set()
    harness.process_events(frame[107:].to_dict("list"))
    np.testing.assert_array_equal(
        harness.predictions, EngineHarness(*BOOSTED).process_events(frame.to_dict("list")).predictions
    )


def test_a_boosted_challenger_is_promoted():
    settings = (
        "challengers.trees.kind=boosted",
        "challengers.trees.trees=30",
        "challengers.trees.promote=true",
    )
    harness = EngineHarness(BOOSTED[0], *settings).process_events(generate_interactions(6000)[0])
    assert harness.engine.get_summary()["champion"] == "trees"
    assert "b (trees)" in harness.get_weights()


def test_trees_omit_sensitive_columns():
    harness = EngineHarness(*BOOSTED, "data.sensitive=b").process_events(generate_interactions(1000)[0])
    state = harness.engine.get_state()["champion"]["stages"]["trees"]
    assert "b" not in state["forest"]["names"] and "nb" not in state["sample"]["table"].column_names
