"""A label outage causes no false negatives, and a healthy label stream opens no incident."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.labels.join_support import DATA, START, JoinDriver, Records, generate_traffic

STEADY_SECONDS = np.arange(40_000) / 40
DAY = 86400


def drop_time_range(labels, start, end):
    return labels[(labels.times < START + start) | (labels.times > START + end)]


def get_incident_states(driver):
    return [incident["state"] for incident in driver.incidents]


@pytest.mark.parametrize("delays", [(0, 0.1), (0, 60), (45, 50)])
@pytest.mark.parametrize(("start", "end"), [(300, 320), (300, 500)])
def test_events_whose_labels_were_lost_are_not_learned(start, end, delays):
    events, labels = generate_traffic(STEADY_SECONDS, delays=delays)
    driver = JoinDriver().replay(events, drop_time_range(labels, start, end))
    assert driver.count_mislabelled(events) <= 30
    assert driver.get_counts("unlearned_outage")[0] <= 40 * (end - start + delays[1] - delays[0] + 2)
    assert get_incident_states(driver) == (["open", "closed"] if end == 500 else [])
    assert driver.join.pending_count == 2400


def test_windows_are_held_for_the_whole_outage():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver().step(events, drop_time_range(labels, 300, 9999), now=0).step_idle(1e6)
    assert (get_incident_states(driver), driver.get_counts("holding", "outage", "outages")) == (
        ["open"],
        (True, True, 1),
    )
    assert driver.count_mislabelled(events) == 0


def test_labels_that_arrive_after_an_outage_are_all_used():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver, read_count = JoinDriver(), 0
    for second in range(1000):
        end_index = (
            read_count
            if 300 <= second < 500
            else min(read_count + 40, np.searchsorted(labels.times, START + second + 1))
        )
        driver.step(events[40 * second : 40 * second + 40], labels[read_count:end_index], now=second)
        read_count = end_index
    np.testing.assert_array_equal(driver.labels, events.values[:37_600])
    assert get_incident_states(driver) == ["open", "closed"]


@pytest.mark.parametrize(
    ("first_label_seconds", "expected_states"), [(50, []), (500, ["open", "closed"]), (9999, ["open"])]
)
def test_outage_from_the_start_is_detected(first_label_seconds, expected_states):
    events, labels = generate_traffic(STEADY_SECONDS, delays=(0, 2))
    driver = JoinDriver().replay(events, drop_time_range(labels, 0, first_label_seconds))
    assert get_incident_states(driver) == expected_states
    assert driver.count_mislabelled(events) <= 50


def test_a_second_outage_is_detected_like_the_first():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver().replay(events, drop_time_range(drop_time_range(labels, 200, 350), 600, 750))
    assert get_incident_states(driver) == ["open", "closed"] * 2
    assert driver.count_mislabelled(events) <= 30


def test_holding_can_be_turned_off():
    events, labels = generate_traffic(STEADY_SECONDS)
    driver = JoinDriver(outage="release").replay(events, drop_time_range(labels, 300, 9999))
    assert (driver.incidents, driver.join.pending_count, np.isnan(driver.labels).any()) == ([], 2400, False)


@pytest.mark.parametrize("delays", [(0, 5), (0, 3600), (1800, 1800)])
@pytest.mark.parametrize("rate", [0.002, 0.3])
@pytest.mark.parametrize("busy_seconds", [8 * 3600, 600])
def test_idle_periods_and_bursts_are_not_outages(busy_seconds, rate, delays):
    times = np.concatenate([day * DAY + np.linspace(0, busy_seconds, 10_000) for day in range(6)])
    driver = JoinDriver(window="1h").replay(*generate_traffic(times, rate, delays))
    assert driver.incidents == []
    assert driver.get_counts("unlearned_outage")[0] <= 0.05 * len(times)


def test_labels_with_coarse_times_are_not_an_outage():
    events, labels = generate_traffic(np.arange(100_000) / 500)
    driver = JoinDriver().replay(events, labels._replace(times=np.ceil(labels.times / 5) * 5))
    np.testing.assert_array_equal(driver.labels, events.values[:70_000])


def test_a_year_of_flights_has_no_outage():
    def read_records(name):
        table = pq.read_table(DATA / name)
        seconds = table["time"].cast("int64").to_numpy() / 1000
        return Records(table["id"].to_numpy(), seconds, table["label"].to_numpy().astype(float))

    driver = JoinDriver(window="12h").replay(
        read_records("flights.parquet"), read_records("flight_labels.parquet")
    )
    assert (driver.incidents, driver.get_counts("unlearned_outage", "unlearned_untimely")) == ([], (0, 0))


@pytest.mark.parametrize("size", [100, 8192])
def test_events_are_not_learned_while_the_labels_carry_other_ids(size):
    events, labels = generate_traffic(STEADY_SECONDS)
    labels.ids[(labels.times > START + 300) & (labels.times < START + 700)] += 10**6
    driver = JoinDriver().replay(events, labels, size)
    assert (get_incident_states(driver), driver.get_counts("outage", "outages")) == (
        ["open", "closed"],
        (False, 1),
    )
    assert driver.count_mislabelled(events) < 400, "of the 3,200 whose labels were lost"


@pytest.mark.parametrize("subset", ["a sample", "the end", "all but a gap"])
def test_labels_of_events_that_were_filtered_out_open_no_incident(subset):
    events, labels = generate_traffic(STEADY_SECONDS)
    masks = {
        "a sample": events.ids % 20 == 0,
        "the end": STEADY_SECONDS > 500,
        "all but a gap": abs(STEADY_SECONDS - 500) > 200,
    }
    driver = JoinDriver().replay(events[masks[subset]], labels)
    assert (driver.incidents, driver.get_counts("unlearned_unmatched")) == ([], (0,))
