"""When windows close, and with which label."""

import numpy as np
import pytest

from tests.labels.join_support import START, JoinDriver, generate_traffic, make_records
from tidemill.labels import matching, windows
from tidemill.steps import SKIP

NOW = 1.9e9
STEADY_SECONDS = np.arange(3000) / 10


@pytest.mark.parametrize(("clicks", "label"), [([], 0), ([(7, 1, 1)], 1)])
def test_single_impression_is_released_after_an_idle_window(clicks, label):
    driver = JoinDriver(window="2s").step(make_records((7, 0, 0)), now=NOW, events_drained=True)
    driver.step_idle(NOW + 1, labels=make_records(*clicks)).step_idle(NOW + 1.9)
    assert driver.labels.tolist() == []
    assert driver.step_idle(NOW + 2).step_idle(NOW + 100).labels.tolist() == [label]


def test_idle_time_advances_event_time_by_the_elapsed_wall_clock_time():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver().step(events, labels, now=NOW)
    assert driver.step_idle(NOW).join.pending_count == 600
    assert driver.step_idle(NOW + 10.01).join.pending_count == 500
    assert driver.step_idle(NOW + 60).join.pending_count == 0
    assert driver.count_mislabelled(events) == 0


def test_a_pause_in_the_events_does_not_shorten_the_windows_after_it():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver().step(events[:1000], labels, now=NOW).step_idle(NOW + 1000)
    assert driver.step(events[1000:1500], now=NOW + 1001).join.pending_count == 500


def test_windows_wait_for_a_lagging_label_topic_without_an_incident():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver().step(events, labels[:200], now=NOW, labels_drained=False)
    driver.step_idle(NOW + 1000, labels_drained=False)
    assert events.times[len(driver.labels) - 1] + 60 < labels.times[199]
    driver.step_idle(NOW + 1001, labels=labels[200:])
    assert (driver.join.pending_count, driver.count_mislabelled(events), driver.incidents) == (0, 0, [])


def test_a_backlog_of_events_waits_for_labels_that_are_produced_after_it():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = (
        JoinDriver()
        .step(events, now=NOW)
        .step_idle(NOW + 5)
        .step_idle(NOW + 6, labels=labels)
        .step_idle(NOW + 60)
    )
    assert (driver.get_counts("pending", "unlearned_outage"), driver.count_mislabelled(events)) == ((0, 0), 0)


def test_pending_events_stay_pending_at_the_end_of_a_replay():
    assert (
        JoinDriver().replay(*generate_traffic(STEADY_SECONDS)).step(events_drained=True).join.pending_count
        == 600
    )


@pytest.mark.parametrize("error", [-1.6e9, -3000, 3000, 1e9, 1e200])
@pytest.mark.parametrize("index", [0, 1, 300])
@pytest.mark.parametrize("stream", [0, 1])
def test_one_outlier_time_neither_flushes_nor_blocks(stream, index, error):
    events, labels = streams = generate_traffic(STEADY_SECONDS)
    streams[stream].times[index] += error
    driver = JoinDriver().step(labels=labels[:400]).step(events[:2500], labels_drained=False)
    assert 1000 < len(driver.labels) < 1600, "windows close as far as the labels were read"
    rows, _, _, before = driver.step(events[2500:], labels[400:]).released.T
    assert driver.join.pending_count in (600, 601)
    assert np.sum(before - rows < 599) <= 1
    assert driver.count_mislabelled(events) <= 1


def test_consecutive_times_from_a_faulty_producer_are_not_learned():
    events, labels = generate_traffic(STEADY_SECONDS)
    events.times[1000:1050] *= 1000
    driver = JoinDriver().replay(events, labels)
    assert (driver.get_counts("pending", "unlearned_untimely"), driver.count_mislabelled(events)) == (
        (600, 50),
        0,
    )


def test_watermark_follows_a_real_pause_without_shortening_later_windows():
    events, labels = generate_traffic(np.concatenate([STEADY_SECONDS, STEADY_SECONDS + 86400]), rate=0.9)
    driver = JoinDriver().replay(events, labels)
    np.testing.assert_array_equal(driver.labels, events.values[:5400])


def test_a_sparse_stream_releases_on_time():
    rows, _, _, before = JoinDriver().replay(*generate_traffic(np.arange(50) * 30)).released[10:].T
    assert set(before - rows) == {2}


@pytest.mark.parametrize(("duplicates", "expected_label"), [("first", 2), ("last", 3)])
def test_each_kind_of_label_is_counted(duplicates, expected_label):
    events = make_records(*[(row, row, 9) for row in range(200)])
    labels = make_records(
        (0, -5, 1), (1, 2, 2), (1, 3, 3), (2, 4, 1), (2, 5, SKIP), (999, 6, 1), (3, 63, 1), (4, 65, 1)
    )
    driver = JoinDriver(duplicates=duplicates).replay(events, labels)
    np.testing.assert_array_equal(driver.labels[:6], [1, expected_label, np.nan, 1, 0, 0])
    assert driver.step(labels=make_records((5, 190, 1))).get_counts(
        "labels_matched", "labels_early", "labels_duplicate", "labels_late", "labels_orphan", "withdrawn"
    ) == (5, 1, 1, 2, 1, 1)


def test_the_default_skip_learns_only_observed_labels():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver(default=SKIP).replay(events, labels)
    np.testing.assert_array_equal(driver.labels, np.where(events.values, 1, np.nan)[:2400])


def test_a_redelivered_event_shares_the_label_and_a_later_use_of_the_id_does_not():
    events = make_records(*[(7 if row in (0, 1, 30) else 100 + row, row, 0) for row in range(100)])
    assert np.flatnonzero(JoinDriver().replay(events, make_records((7, 10, 1))).labels).tolist() == [0, 1]


def test_above_max_pending_the_oldest_events_are_released_unlearned():
    driver = JoinDriver(max_pending=100).replay(*generate_traffic(STEADY_SECONDS))
    assert driver.get_counts("pending", "unlearned_overflow") == (101, 2899)
    assert np.isnan(driver.labels).all()


def test_above_max_labels_no_event_becomes_a_false_negative():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver(max_labels=300).replay(events, labels)
    assert driver.join.get_usage()["labels_held"] == 300
    assert driver.count_mislabelled(events) == 0
    assert driver.get_counts("observed")[0] > 100


def test_a_large_backlog_is_released_in_bounded_steps():
    events, labels = generate_traffic(
        np.concatenate([np.arange(100_000) / 1e4, 1000 + np.arange(20_000) / 1e4])
    )
    before = JoinDriver().replay(events, labels).released[:, 3].astype(int)
    assert (len(before), np.bincount(before).max()) == (100_000, windows.MAX_BURST_SIZE)


def test_old_labels_are_evicted_even_behind_an_outlier_time(tmp_path):
    events, labels = generate_traffic(np.arange(4 * matching.GENERATION_SIZE) / 100, rate=0.1)
    labels.times[[5, 6]] = START + 1e9, START + 86400
    driver = JoinDriver(tmp_path).replay(events, labels, size=50_000)
    assert driver.join.get_usage()["labels_held"] < 0.6 * labels.record_count
    assert driver.count_mislabelled(events) == 2


@pytest.mark.parametrize("overlap", [0, 300, 2000])
def test_a_new_run_learns_its_overlap_with_a_backtest_once(overlap):
    events, labels = generate_traffic(np.arange(4000) // 7)
    driver = (
        JoinDriver().replay(events[:2000], labels[labels.times < events.times[2000]]).restart(warm_start=True)
    )
    driver.replay(events[2000 - overlap :], labels[labels.times >= events.times[2000 - overlap]])
    learned = driver.labels[~np.isnan(driver.labels)]
    np.testing.assert_array_equal(learned, JoinDriver().replay(events, labels).labels)
    assert driver.get_counts("unlearned_repeated") == (overlap,)
