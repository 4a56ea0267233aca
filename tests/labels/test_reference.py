"""The join against a reference implementation, under any batching, label read-ahead and restarts."""

import numpy as np
import pytest

from tests.labels.join_support import START, JoinDriver, Records, generate_traffic
from tidemill.steps import SKIP

WINDOW = 60


def run_reference_join(events, labels, duplicates):
    """Return (row, label, observed, release row) for events in time order, with only short gaps."""
    pending, matched_indices, released = [], set(), []
    for row, now in enumerate(events.times):
        while pending and events.times[pending[0]] + WINDOW <= now:
            event = pending.pop(0)
            time = events.times[event]
            matching_indices = [
                label
                for label in np.flatnonzero(labels.ids == events.ids[event])
                if (time if label in matched_indices else time - WINDOW)
                <= labels.times[label]
                <= time + WINDOW
            ]
            matched_indices.update(matching_indices)
            values = [
                labels.values[label]
                for label in sorted(matching_indices, key=lambda label: labels.times[label])
            ]
            valid_values = [value for value in values if value != SKIP]
            label = valid_values[0 if duplicates == "first" else -1] if valid_values else 0.0
            released.append((event, np.nan if SKIP in values else label, bool(valid_values), row))
        pending.append(row)
    return np.array(released)


def generate_edge_case_streams(random):
    """Reused ids, tied times, and labels that are early, late, repeated, withdrawn or orphaned."""
    count = 600
    ids = random.integers(0, 500, count)
    events = Records(ids, START + np.cumsum(random.integers(0, 4, count)), np.ones(count))
    event_indices = random.integers(0, count, 500)
    times = events.times[event_indices] + random.integers(-80, 100, len(event_indices))
    values = random.choice([1.0, 2.0, 3.0, SKIP], len(event_indices), p=[0.3, 0.3, 0.3, 0.1])
    return events, Records(
        ids[event_indices] + 1000 * (random.random(len(event_indices)) < 0.05), times, values
    ).sort_by_time()


def feed_with_restarts(driver, events, labels, random, max_batch_size):
    """Feed batches of random sizes, with a random label read-ahead and random restarts."""
    read_count = 0
    while driver.rows < events.record_count:
        batch = events[driver.rows : driver.rows + random.integers(1, max_batch_size)]
        required_count = np.searchsorted(labels.times, batch.times.max(), "right") + 4
        end_index = max(read_count, required_count + random.choice([0, 0, 50]))
        driver.step(batch, labels[read_count:end_index], labels_drained=end_index >= labels.record_count)
        read_count = end_index
        if random.random() < 0.1:
            driver.restart()
    return driver.step(labels=labels[read_count:])


@pytest.mark.parametrize("seed", range(20))
def test_the_join_follows_the_reference(seed, tmp_path):
    random = np.random.default_rng(seed)
    events, labels = generate_edge_case_streams(random)
    duplicates = ["first", "last"][seed % 2]
    driver = feed_with_restarts(
        JoinDriver(tmp_path, duplicates=duplicates), events, labels, random, max_batch_size=30
    )
    np.testing.assert_array_equal(driver.released, run_reference_join(events, labels, duplicates))
    assert (
        driver.join.get_report() == JoinDriver(duplicates=duplicates).replay(events, labels).join.get_report()
    )


@pytest.mark.parametrize("seed", range(8))
def test_outages_idle_periods_and_outlier_times_are_independent_of_batching(seed, tmp_path):
    random = np.random.default_rng(seed)
    gaps = random.exponential(0.1, 12_000) + 500 * (random.random(12_000) < 0.0003)
    events, labels = generate_traffic(np.cumsum(gaps) + random.normal(0, 0.5, 12_000), seed=seed)
    labels = labels[(labels.times < events.times[5000]) | (labels.times > events.times[7000])]
    events.times[[0, *random.integers(0, 12_000, 3)]] += random.choice([-1e9, -500], 4)
    baseline = JoinDriver().replay(events, labels)
    driver = feed_with_restarts(JoinDriver(tmp_path), events, labels, random, max_batch_size=300)
    np.testing.assert_array_equal(driver.released, baseline.released)
    assert driver.incidents == baseline.incidents
    assert [incident["state"] for incident in baseline.incidents] == ["open", "closed"]
    assert driver.join.get_report() == baseline.join.get_report()
