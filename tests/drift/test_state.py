"""The monitor's state: independence from batching, memory bounds and merging."""

import json

import numpy as np
import pytest

from tests.drift.support import (
    TOKEN_TEXTS,
    Stream,
    create_monitor,
    filter_opened,
    generate_noise,
    sample_bernoulli,
)
from tests.runtime.support import assert_deep_equal

LENGTH = 40_000


def generate_drifting_stream(seed, length=LENGTH):
    random, after = np.random.default_rng(seed), np.arange(length) >= 20_700
    columns = generate_noise(random, length)
    columns["x1"] += after
    columns["c"] = np.where(after & (random.random(length) < 0.3), 99, random.integers(5, size=length))
    columns["late"] = np.where(np.arange(length) > 133, random.normal(size=length), np.nan)
    return Stream(
        columns,
        columns["x1"],
        sample_bernoulli(random, columns["x1"]),
        times=1.7e9 + 60.0 * np.arange(length),
    )


def run_monitor(stream, **options):
    monitor = create_monitor(**options)
    stream.feed(monitor)
    return monitor


def get_feature_report(monitor, name):
    return next(each for each in monitor.get_report(TOKEN_TEXTS.get)["features"] if each["name"] == name)


@pytest.mark.parametrize("delay", [0, 4321])
@pytest.mark.parametrize("batch_size", [37, 2000, LENGTH])
def test_state_does_not_depend_on_batch_size_column_order_or_restarts(batch_size, delay):
    stream, uninterrupted, first, second = (
        generate_drifting_stream(0),
        create_monitor(),
        create_monitor(),
        create_monitor(),
    )
    expected = stream.feed(uninterrupted, delay=delay)
    feed_options = {"batch_size": batch_size, "delay": delay, "random": np.random.default_rng(1)}
    records = stream.feed(first, end=23_456, **feed_options)
    second.set_state(first.get_state())
    assert expected
    assert records + stream.feed(second, start=23_456, **feed_options) == expected
    assert_deep_equal(second.get_state(), uninterrupted.get_state())


def test_report_has_reference_and_recent_histograms():
    report = get_feature_report(run_monitor(generate_drifting_stream(0)), "c")
    fractions = dict(zip(report["bins"], zip(report["before"], report["after"], strict=True), strict=True))
    assert report["state"] == "drifting"
    assert fractions["unseen, such as v99"] == pytest.approx((0, 0.3), abs=0.05)
    assert fractions["v0"] == pytest.approx((0.2, 0.14), abs=0.04)


def test_sensitive_column_is_monitored_without_reporting_values():
    monitor = run_monitor(generate_drifting_stream(0), sensitive_columns=("c", "x1"))
    assert set(monitor.get_open_incidents()[0]["features"]) == {"c", "x1"}
    for name in ("c", "x1"):
        assert all(
            text.split()[0] in ("group", "rare", "unseen")
            for text in get_feature_report(monitor, name)["bins"]
        )


def test_columns_beyond_max_columns_are_counted():
    summary = run_monitor(generate_drifting_stream(0), max_columns=2).get_summary()
    assert (summary["columns"], summary["unwatched_columns"]) == (2, 4)


def test_state_does_not_grow_with_new_ids():
    def count_bytes(value):
        if isinstance(value, dict | list):
            return sum(map(count_bytes, value.values() if isinstance(value, dict) else value))
        return getattr(value, "nbytes", 8)

    def build_state(length):
        tokens = np.random.default_rng(0).integers(4, 2**32, length)
        return run_monitor(Stream({"user": (tokens, np.zeros(length))})).get_state()

    assert count_bytes(build_state(1_000_000)) == count_bytes(build_state(20_000))


def test_merge_deduplicates_an_incident_of_two_shards():
    monitor, other_shard = run_monitor(generate_drifting_stream(1)), run_monitor(generate_drifting_stream(2))
    unmerged = get_feature_report(monitor, "x1")
    monitor.merge(other_shard.get_state())
    merged = get_feature_report(monitor, "x1")
    assert (monitor.get_summary()["incidents"], len(monitor.get_open_incidents())) == (1, 1)
    assert merged["after"] != unmerged["after"]
    assert merged["after"] == pytest.approx(unmerged["after"], abs=0.06)
    json.dumps(monitor.get_report(TOKEN_TEXTS.get), allow_nan=False)


def test_merge_keeps_incidents_and_columns_of_a_single_shard():
    monitor = run_monitor(Stream(generate_noise(np.random.default_rng(3), LENGTH)))
    monitor.merge(run_monitor(generate_drifting_stream(2)).get_state())
    assert set(monitor.get_open_incidents()[0]["features"]) == {"x1", "c"}
    assert (
        get_feature_report(monitor, "x1")["state"] == get_feature_report(monitor, "c")["state"] == "drifting"
    )


def test_warm_start_keeps_the_references_and_needs_no_warm_up():
    random, monitor = np.random.default_rng(4), create_monitor()
    monitor.warm_start(run_monitor(Stream(generate_noise(random, LENGTH))).get_state())
    columns = generate_noise(random, 9000)
    columns["x2"] += 1
    assert [
        (record["row"], record["features"]) for record in filter_opened(Stream(columns).feed(monitor))
    ] == [(6000, ["x2"])]


@pytest.mark.parametrize("batch_size", [777, LENGTH])
def test_columns_that_no_longer_occur_are_evicted_from_a_full_table(batch_size):
    random, rows = np.random.default_rng(6), np.arange(60_000)
    junk = {f"junk{index}": np.where(rows == 0, 1.0, np.nan) for index in range(30)}
    real = np.where(rows > 0, random.normal(size=len(rows)) + (rows >= 45_000), np.nan)
    monitor = create_monitor(max_columns=20)
    records = Stream(junk | {"real": real}).feed(monitor, batch_size=batch_size)
    assert [(record["features"], record["row"] // 5000) for record in records] == [(["real"], 9)]
    assert (monitor.get_summary()["columns"], monitor.get_summary()["unwatched_columns"]) == (1, 0)
