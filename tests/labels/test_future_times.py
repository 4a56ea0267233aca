"""Future timestamps neither stall nor flush the join, and a real time jump is still followed."""

import numpy as np
import pytest

from tests.labels.join_support import START, JoinDriver, generate_traffic
from tests.labels.replay_support import ReplayRun, generate_impressions
from tests.labels.test_reference import feed_with_restarts
from tests.runtime.support import read_outputs
from tidemill.schema.watermark import Watermark

SECONDS = np.arange(8000) / 10
PENDING = 600
DAY = 86400
OUTLIER_INDICES = {
    "four": np.arange(2000, 2004),
    "start": np.arange(4),
    "near start": np.arange(6, 40),
    "long run": np.arange(2000, 2300),
    "scattered": np.arange(5, 6000, 97),
    "repeated runs": (np.arange(500, 6000, 50)[:, None] + np.arange(5)).ravel(),
}


def assert_only_outliers_are_unlearned(driver, events, indices):
    expected = events.values.copy()
    expected[indices] = np.nan
    np.testing.assert_array_equal(driver.labels, expected[:-PENDING])
    assert driver.get_counts("unlearned_untimely", "pending") == (len(indices), PENDING)
    assert driver.incidents == []


@pytest.mark.parametrize("error", [300, 5 * 3600, DAY])
@pytest.mark.parametrize("layout", OUTLIER_INDICES)
def test_future_events_do_not_change_when_the_others_are_learned(layout, error):
    (events, labels), indices = generate_traffic(SECONDS), OUTLIER_INDICES[layout]
    events.times[indices] += error
    driver = JoinDriver().replay(events, labels)
    assert_only_outliers_are_unlearned(driver, events, indices)
    rows, _, _, release_rows = np.delete(driver.released, indices, axis=0).T
    delays = release_rows - rows
    assert delays.min() >= PENDING - 1
    assert delays.max() <= PENDING + min(len(indices), 300) * 2 + 20


@pytest.mark.parametrize("count", [1, 4, 20])
def test_events_less_than_a_window_ahead_do_not_block_the_queue(count):
    events, labels = generate_traffic(SECONDS)
    events.times[2000 : 2000 + count] += 45
    driver = JoinDriver().replay(events, labels)
    assert_only_outliers_are_unlearned(driver, events, np.arange(2000, 2000 + count))
    assert np.max(driver.released[:, 3] - driver.released[:, 0]) <= PENDING + 260


@pytest.mark.parametrize("errors", [[5 * 3600, DAY], [DAY, 5 * 3600], 3600 * np.arange(1, 20)])
def test_successive_runs_with_different_errors(errors):
    events, labels = generate_traffic(SECONDS)
    indices = 2000 + np.arange(20 * len(errors))
    events.times[indices] += np.repeat(errors, 20)
    assert_only_outliers_are_unlearned(JoinDriver().replay(events, labels), events, indices)


@pytest.mark.parametrize("layout", OUTLIER_INDICES)
def test_rewinds_are_independent_of_batching_and_restarts(layout, tmp_path):
    events, labels = generate_traffic(SECONDS)
    events.times[OUTLIER_INDICES[layout]] += 300
    baseline = JoinDriver().replay(events, labels)
    driver = feed_with_restarts(JoinDriver(tmp_path), events, labels, np.random.default_rng(0), 60)
    np.testing.assert_array_equal(driver.released, baseline.released)
    assert driver.join.get_report() == baseline.join.get_report()


@pytest.mark.parametrize("clock_offset", [0, 1e8])
@pytest.mark.parametrize("layout", ["four", "start", "long run"])
def test_a_live_run_closes_no_window_before_its_labels_arrive(layout, clock_offset):
    (events, labels), indices = generate_traffic(SECONDS), OUTLIER_INDICES[layout]
    events.times[indices] += DAY
    driver = JoinDriver()
    for start in range(0, len(SECONDS), 20):
        now = START + start / 10 + 2
        arrived = labels[(labels.times > now - 2) & (labels.times <= now)]
        driver.step(events[start : start + 20], arrived, now=now + clock_offset, events_drained=True)
    assert_only_outliers_are_unlearned(driver, events, indices)


@pytest.mark.parametrize("start", [0, 400])
def test_future_labels_affect_only_their_own_events(start):
    events, labels = generate_traffic(SECONDS)
    labels.times[start : start + 10] += DAY
    driver = JoinDriver().replay(events, labels)
    assert driver.get_counts("pending", "labels_late") == (PENDING, 10)
    assert driver.count_mislabelled(events) == 10


def test_a_label_outage_after_a_rewind_is_detected():
    events, labels = generate_traffic(SECONDS)
    events.times[1000:2100] += DAY
    driver = JoinDriver().replay(events, labels[(labels.times < START + 500) | (labels.times > START + 650)])
    assert [incident["state"] for incident in driver.incidents[-2:]] == ["open", "closed"]
    assert driver.get_counts("pending") == (PENDING,)
    assert not np.isnan(driver.labels[2100:4500]).any()
    assert not np.any(np.abs(driver.labels - events.values[:-PENDING])[2100:] > 0)


@pytest.mark.parametrize("interval", [0.01, 0.1, 3])
@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_ordinary_disorder_causes_no_rewind_and_no_outlier(interval, distribution, caplog):
    delays = getattr(np.random.default_rng(0), distribution)(scale=10, size=10_000)
    driver = JoinDriver().replay(*generate_traffic(interval * np.arange(10_000) - delays))
    assert driver.get_counts("unlearned_untimely") == (0,)
    assert "ahead of the stream's time" not in caplog.text


def test_a_warm_start_from_a_run_that_ended_on_future_events_learns():
    events, labels = generate_traffic(SECONDS)
    events.times[1996:2000] += DAY
    driver = JoinDriver().replay(events[:2000], labels).restart(warm_start=True)
    driver.replay(events[2000:], None)
    assert_only_outliers_are_unlearned(driver, events, np.arange(1996, 2000))


def test_a_real_gap_is_followed_at_the_fourth_event_despite_late_events():
    times = START + np.concatenate([SECONDS[:1000], DAY + SECONDS[:1000]])
    times[1100:1150] = times[999] + 1
    watermarks = Watermark(60).advance(times).times
    assert watermarks[1002:1004].tolist() == [times[999], times[1000]]
    assert (np.diff(watermarks[3:]) >= 0).all()


@pytest.mark.parametrize("batch_size", [100, 8192])
def test_a_replay_keeps_learning_and_counts_the_future_events(tmp_path, batch_size):
    events, clicks, _ = generate_impressions(SECONDS[:4000])
    events.loc[1996:1999, "time"] += 5 * 3600
    run = ReplayRun(tmp_path / "run", f"engine.batch_size={batch_size}").replay(events, clicks)
    assert (run.summary["learned"], *run.get_counts("unlearned_untimely")) == (4000 - PENDING - 4, 4)
    assert run.read_table("predictions").model_version[PENDING:].value_counts().max() < 20
    resumed = ReplayRun(tmp_path / "resumed").replay(events[:2002], clicks).replay(events[2002:], None)
    assert read_outputs(resumed.directory) == read_outputs(run.directory)
