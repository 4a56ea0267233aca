"""Challengers with their own `ignore` and `crosses`."""

import pytest

from tests.challengers.support import build_engine, generate_events, process_steps, split_steps

CROSSES = 'crosses=[["b", "site"]]'


@pytest.mark.parametrize("has_late_labels", [False, True])
def test_a_challenger_equals_a_run_with_its_features_and_is_served_with_them(has_late_labels):
    table = generate_events(6000)
    join = ["data.id=id", "data.time=time", "labels.window=100s", "labels.default=0"] * has_late_labels
    rival = [f"challengers.rival.{key}" for key in (CROSSES, "ignore=noise", "promote=true")]
    contest = build_engine("data.ignore=a", *rival, *join)
    alone = build_engine("data.ignore=noise", f"features.{CROSSES}", *join)
    for engine, batch_size in ((contest, 700), (alone, 6000)):
        process_steps(engine, split_steps(table, batch_size, has_late_labels))
    assert contest.get_summary()["champion"] == "rival"
    assert contest.selector.champion.evaluator.metrics.get_summary()["loss"] == pytest.approx(
        alone.get_summary()["loss"]
    )
    assert contest.get_predictor().predict(table).predictions == pytest.approx(
        alone.get_predictor().predict(table).predictions
    )
