"""A repeated fault opens an incident every time, unless it recurs on a daily or weekly period."""

import numpy as np
import pytest

from tests.drift.support import Stream, filter_opened, generate_noise, sample_bernoulli

ROWS_PER_DAY, FAULT_ROW_COUNT = 40_000, 16_000
IRREGULAR_DAYS = [1.3, 3.9, 6.15, 9.6, 12.45]


def detect_faults(fault, start_days, *, day_count=14, has_times=True, has_cycle=False):
    """Return the opening records of a stream that has `fault` from each of `start_days`."""
    random, days = np.random.default_rng(3), np.arange(day_count * ROWS_PER_DAY) / ROWS_PER_DAY
    is_faulty = np.zeros(len(days), bool)
    for day in start_days:
        is_faulty[round(day * ROWS_PER_DAY) :][:FAULT_ROW_COUNT] = True
    columns = generate_noise(random, len(days), 2)
    columns["x0"] += has_cycle * np.sin(2 * np.pi * days)
    margins = columns["x0"] + columns["x1"] - 1
    labels = sample_bernoulli(random, margins)
    if fault == "null":
        columns["x0"][is_faulty] = np.nan
    elif fault == "shift":
        columns["x1"][is_faulty] += 1
    else:
        labels[is_faulty] = 1 - labels[is_faulty] if fault == "flipped labels" else 0
    stream = Stream(columns, margins, labels, times=1.7e9 + 86_400 * days if has_times else None)
    return filter_opened(stream.detect_incidents())


def assert_detected(records, start_days):
    assert len(records) == len(start_days)
    for record, day in zip(records, start_days, strict=True):
        assert 0 < record["row"] - day * ROWS_PER_DAY <= 10_000


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("fault", ["null", "shift", "flipped labels", "zero labels"])
def test_five_irregular_faults_open_five_incidents(fault, has_times):
    assert_detected(detect_faults(fault, IRREGULAR_DAYS, has_times=has_times), IRREGULAR_DAYS)


@pytest.mark.parametrize("fault", ["null", "flipped labels", "zero labels"])
def test_irregular_faults_are_detected_during_a_daily_cycle(fault):
    start_days = [3.3, 5.9, 8.15, 10.6, 12.45]
    records = detect_faults(fault, start_days, has_cycle=True)
    assert_detected([record for record in records if record["row"] > 3 * ROWS_PER_DAY], start_days)


@pytest.mark.parametrize("fault", ["null", "zero labels"])
def test_daily_fault_is_suppressed_from_its_third_day_except_off_schedule(fault):
    records = detect_faults(fault, [*np.arange(1.1, 10), 11.6])
    assert_detected(records, [1.1, 2.1, 11.6])


def test_weekly_fault_is_suppressed_from_its_third_week():
    assert_detected(detect_faults("null", np.arange(1.1, 23, 7), day_count=23), [1.1, 8.1])


def test_regular_fault_is_suppressed_from_its_fourth_occurrence_without_event_times():
    assert_detected(detect_faults("null", np.arange(1.1, 13), has_times=False), [1.1, 2.1, 3.1])
