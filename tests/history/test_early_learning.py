"""Hazards for delay buckets: ranking, calibration, horizons, and the runs that cannot have them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import tidemill
from tests.labels.join_support import START
from tests.labels.replay_support import ReplayRun, generate_impressions
from tidemill.errors import UsageError

DAY = 86400


def simulate_slow_segment(count=150_000, day_count=240, seed=0):
    """Online purchases are reported three times as slowly, and each merchant's risk drifts over months."""
    random, days = np.random.default_rng(seed), np.linspace(0, day_count, count)
    merchants, is_online, x = (
        random.integers(30, size=count),
        random.random(count) < 0.4,
        random.normal(size=count),
    )
    drift = np.sin(2 * np.pi * (days / 200 + random.random(30)[merchants]))
    is_fraud = random.random(count) < 1 / (1 + np.exp(3.3 - 0.6 * x - 0.7 * is_online - drift))
    delays = np.minimum(random.exponential(np.where(is_online, 9, 3)), 44)
    columns = {
        "id": np.arange(count),
        "time": START + days * DAY,
        "merchant": np.char.add("m", merchants.astype(str)),
    }
    events = pd.DataFrame(columns | {"channel": np.where(is_online, "online", "store"), "x": x.round(3)})
    labels = events[["id"]].assign(time=events.time + delays * DAY, y=1)[is_fraud].sort_values("time")
    return events, labels, np.where(is_fraud, delays, np.inf)


def test_a_long_window_ranks_about_as_well_as_a_short_one(tmp_path):
    events, labels, delays = simulate_slow_segment()
    is_late, aucs = (events.time > START + 100 * DAY).to_numpy(), {}
    for window, flag in (("45d", "true"), ("45d", "false"), ("7d", "false")):
        run = ReplayRun(
            tmp_path / (window + flag), f"labels.window={window}", f"labels.early_learning={flag}"
        )
        predictions = run.replay(events, labels).read_table("predictions").prediction
        aucs[window, flag] = roc_auc_score(np.isfinite(delays[is_late]), predictions[is_late])
    assert aucs["45d", "true"] > max(aucs["7d", "false"] - 0.005, aucs["45d", "false"] + 0.05)


def test_each_segment_and_horizon_is_calibrated(tmp_path):
    events, labels, delays = simulate_slow_segment()
    run = ReplayRun(tmp_path / "run", "labels.window=45d", "labels.horizons=3d,7d,45d").replay(events, labels)
    predictions, is_late = run.read_table("predictions"), (events.time > START + 100 * DAY).to_numpy()
    for channel in ("online", "store"):
        mask = is_late & (events.channel == channel)
        for name, days in {"prediction_3d": 3, "prediction_7d": 7, "prediction": 45}.items():
            ratio = predictions[name][mask].mean() / np.mean(delays[mask] <= days)
            assert ratio == pytest.approx(1, abs=0.1), (channel, name)
    assert (predictions.prediction_3d <= predictions.prediction_7d).all()
    assert (predictions.prediction_7d <= predictions.prediction).all()
    np.testing.assert_array_equal(predictions.prediction_45d, predictions.prediction)


def test_it_learns_and_serves_from_the_second_day_of_a_45_day_window(tmp_path):
    events, labels, delays = simulate_slow_segment(30_000, day_count=6)
    run = ReplayRun(tmp_path / "run", "labels.window=45d", "labels.horizons=1d").replay(events, labels)
    assert run.get_counts("pending") == (30_000,) and run.summary["learned"] == 0
    assert run.summary["model_version"] == pytest.approx(25_000, rel=0.01)
    model, is_late = tidemill.load(run.directory), events.index >= 15_000
    for scores in (run.read_table("predictions")[is_late], model.predict_columns(events[is_late])):
        assert roc_auc_score(np.isfinite(delays[is_late]), scores["prediction"]) > 0.6
        # The buckets that have not matured contribute nothing.
        assert scores["prediction"].mean() == pytest.approx(np.mean(delays <= 1), rel=0.25)
        np.testing.assert_allclose(scores["prediction"], scores["prediction_1d"], atol=1e-12)
    assert "x" in [feature["feature"] for feature in model.heaviest(5)]
    assert model.contributions(events[:1], 3)[0]


def test_buckets_that_run_in_parallel_give_the_results_of_small_batches(tmp_path):
    events, labels, _ = simulate_slow_segment(20_000)
    small, large = (
        ReplayRun(tmp_path / size, "labels.window=45d", f"engine.batch_size={size}").replay(events, labels)
        for size in ("1000", "10000")
    )
    pd.testing.assert_frame_equal(
        small.read_table("predictions"), large.read_table("predictions"), check_exact=True
    )
    assert small.summary["hazards"] == large.summary["hazards"]


def test_outcomes_keep_their_labels_and_report_the_served_predictions(tmp_path):
    events, labels, _ = generate_impressions(np.arange(2000) / 5)
    early, plain = (
        ReplayRun(tmp_path / str(flag), f"labels.early_learning={flag}").replay(events, labels)
        for flag in ("true", "false")
    )
    outcomes, columns = early.read_table("outcomes"), ["row", "id", "time", "label", "observed"]
    pd.testing.assert_frame_equal(outcomes[columns], plain.read_table("outcomes")[columns])
    np.testing.assert_array_equal(
        outcomes.prediction, early.read_table("predictions").prediction[: len(outcomes)]
    )
    assert early.summary["warmup_count"] < plain.summary["warmup_count"] / 2


def test_a_positive_default_mirrors_a_negative_one(tmp_path):
    events, labels, _ = generate_impressions(np.arange(3000) / 5)
    negative = ReplayRun(tmp_path / "negative").replay(events, labels)
    positive = ReplayRun(tmp_path / "positive", "labels.default=1").replay(events, labels.assign(y=0))
    sums = sum(run.read_table("predictions").prediction for run in (negative, positive))
    np.testing.assert_allclose(sums, 1, atol=1e-3)


def test_labels_that_stop_matching_do_not_erode_the_hazards(tmp_path):
    events, labels, probabilities = generate_impressions(np.arange(12_000) / 100, delays=(0, 5))
    labels = labels.assign(id=labels.id.where(labels.id < 4000, labels.id + 10**6))
    run = ReplayRun(tmp_path / "run", "labels.window=200s", "labels.horizons=10s").replay(events, labels)
    assert run.read_table("predictions").prediction[-1000:].mean() > 0.4 * probabilities.mean()


def test_a_warm_start_keeps_the_hazards_unless_the_window_changes(tmp_path):
    events, labels, _ = generate_impressions(np.arange(2000) / 5)
    whole = ReplayRun(tmp_path / "whole").replay(events, labels).read_table("predictions")
    parent = str(ReplayRun(tmp_path / "parent").replay(events[:1000], labels).directory)
    child = ReplayRun(tmp_path / "child", start_from=parent).replay(events[1000:], labels)
    np.testing.assert_allclose(child.read_table("predictions").prediction, whole.prediction[1000:])
    other = ReplayRun(tmp_path / "other", "labels.window=90s", start_from=parent).replay(
        events[1000:], labels
    )
    assert "hazards" in child.summary and "hazards" not in other.summary


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("labels.horizons=2m", "within labels.window"),
        ("labels.default=skip", "a class as"),
        ("model.l1=0.1", "no penalty"),
    ],
)
def test_horizons_that_cannot_be_learned_are_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        ReplayRun(tmp_path / "run", "labels.horizons=10s", setting).replay(
            *generate_impressions(np.arange(9.0))[:2]
        )
