"""With late clicks and implicit negatives, predictions stay within 10% of the true probabilities."""

import numpy as np
import pytest

from tests.labels.join_support import START
from tests.labels.replay_support import WINDOW, ReplayRun, generate_impressions

RATE = 100
STEADY_SECONDS = np.arange(900 * RATE) / RATE


def assert_calibrated(run, probabilities, seconds, start, subset_mask=True):
    """Check the mean prediction in each window from `start` seconds on."""
    predictions = run.read_table("predictions").prediction.to_numpy()
    for window_start in np.arange(start, seconds[-1], WINDOW):
        mask = (seconds >= window_start) & (seconds < window_start + WINDOW) & subset_mask
        assert predictions[mask].mean() / probabilities[mask].mean() == pytest.approx(1, abs=0.1), (
            window_start
        )


@pytest.mark.parametrize("delays", [(0, 1), (0, 50), (40, 55)])
def test_calibrated_after_a_cold_start(tmp_path, delays):
    events, clicks, probabilities = generate_impressions(STEADY_SECONDS[:40_000], delays=delays)
    assert_calibrated(
        ReplayRun(tmp_path / "run").replay(events, clicks), probabilities, STEADY_SECONDS[:40_000], 2 * WINDOW
    )


def test_calibrated_when_traffic_doubles(tmp_path):
    seconds = np.concatenate([STEADY_SECONDS[:30_000], 300 + STEADY_SECONDS[:48_000] / 2])
    events, clicks, probabilities = generate_impressions(seconds)
    run = ReplayRun(tmp_path / "run").replay(events, clicks)
    assert_calibrated(run, probabilities, seconds, 2 * WINDOW)
    assert run.read_jsonl("drift") == []


def test_calibrated_on_a_new_category(tmp_path):
    random, seconds = np.random.default_rng(1), STEADY_SECONDS[:66_000]
    is_new = (seconds >= 300) & (random.random(len(seconds)) < 0.3)
    sites = np.where(is_new, "new", random.choice(["north", "south", "west"], len(seconds)))
    events, clicks, probabilities = generate_impressions(seconds, sites=sites)
    run = ReplayRun(tmp_path / "run").replay(events, clicks)
    assert_calibrated(run, probabilities, seconds, 300 + 2 * WINDOW, subset_mask=is_new)
    first_window = is_new & (seconds < 300 + WINDOW)
    assert run.read_table("predictions").prediction[first_window].mean() < probabilities[first_window].mean()


def test_calibrated_through_a_label_outage_longer_than_the_window(tmp_path):
    events, clicks, probabilities = generate_impressions(STEADY_SECONDS)
    run = ReplayRun(tmp_path / "run").replay(events, clicks[~clicks.time.between(START + 300, START + 600)])
    assert_calibrated(run, probabilities, STEADY_SECONDS, 2 * WINDOW)
    assert [(record["kind"], record["state"]) for record in run.read_jsonl("drift")] == [
        ("labels", "open"),
        ("labels", "closed"),
    ]
    assert run.summary["learned"] + run.get_counts("unlearned_outage")[0] == len(events) - WINDOW * RATE


def test_outage_without_holding_biases_predictions_low(tmp_path):
    events, clicks, probabilities = generate_impressions(STEADY_SECONDS[:60_000])
    run = ReplayRun(tmp_path / "run", "labels.outage=release").replay(
        events, clicks[clicks.time < START + 300]
    )
    assert run.read_table("predictions").prediction[-6000:].mean() < probabilities.mean() / 2
