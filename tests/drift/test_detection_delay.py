"""The delays of gross changes, at any row after the warm-up. `benchmarks/monitoring.py` has more trials."""

import numpy as np
import pytest

from tests.drift.support import Stream, assert_one_incident, create_monitor, generate_noise, sample_bernoulli

WARMUP_ROW_COUNT = 12_000


def generate_stream(random, columns):
    margins = np.nan_to_num(columns["x0"]) - 1
    return Stream(columns, margins, sample_bernoulli(random, margins))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("fault", "max_delay"), [("null", 1000), ("shift", 4000)])
def test_gross_change_opens_one_incident_within_the_delay_limit(seed, fault, max_delay):
    random = np.random.default_rng(seed)
    change_row = WARMUP_ROW_COUNT + int(random.integers(40_000)) * (seed > 0)
    columns = generate_noise(random, change_row + 40_000)
    if fault == "null":
        columns["x0"][change_row:][random.random(40_000) < 0.5] = np.nan
    else:
        columns["x0"][change_row:] += 0.5
    records = generate_stream(random, columns).detect_incidents()
    assert_one_incident(records, "feature", ["x0"], change_row, max_delay)
    assert abs(records[0]["start_row"] - change_row) <= (250 if fault == "null" else 2000)


def test_100_stationary_streams_have_at_most_one_false_alarm():
    record_count = 0
    for seed in range(100):
        random = np.random.default_rng(seed)
        columns = generate_noise(random, 40_000)
        columns["x1"][random.random(40_000) < 0.4] = np.nan
        columns["c"] = random.integers(4, 30, 40_000), np.zeros(40_000)
        record_count += bool(generate_stream(random, columns).detect_incidents())
    assert record_count <= 1


def test_summary_reports_the_warm_up():
    stream, monitor = Stream(generate_noise(np.random.default_rng(0), 13_000)), create_monitor()
    stream.feed(monitor, end=WARMUP_ROW_COUNT)
    assert monitor.get_summary()["warming_up"]
    stream.feed(monitor, start=WARMUP_ROW_COUNT)
    assert not monitor.get_summary()["warming_up"]
