import numpy as np
import pytest

from tests.drift.support import (
    Stream,
    assert_one_incident,
    create_monitor,
    encode_column,
    filter_opened,
    generate_noise,
    sample_bernoulli,
    sigmoid,
)

LENGTH = 80_000
ROWS = np.arange(LENGTH)
CHANGES = [10_000, 20_001, 20_700, 31_999]


@pytest.fixture
def random():
    return np.random.default_rng(5)


def make_labelled_stream(random, columns, margins, true_margins=None):
    return Stream(
        columns, margins, sample_bernoulli(random, margins if true_margins is None else true_margins)
    )


@pytest.mark.parametrize("change", CHANGES)
def test_feature_shift_that_changes_predictions_and_labels_opens_one_incident(change):
    random = np.random.default_rng(change)
    columns = generate_noise(random, LENGTH)
    columns["x1"][change:] += 0.5
    records = make_labelled_stream(random, columns, 3 * columns["x1"]).detect_incidents()
    assert_one_incident(records, "feature", ["x1"], change)
    assert records[1]["outcome"] == "settled"
    assert "label" in records[1]["signals"]


@pytest.mark.parametrize("categories", [1, 3, 50, 50_000])
def test_new_category_opens_one_incident(random, categories):
    codes = random.integers(categories, size=LENGTH)
    codes[(ROWS >= 20_700) & (random.random(LENGTH) < 0.2)] = 10**6
    assert_one_incident(
        Stream(generate_noise(random, LENGTH) | {"c": codes}).detect_incidents(), "feature", ["c"], 20_700
    )


def test_replacing_1000_categories_opens_one_incident(random):
    codes = random.integers(1000, size=LENGTH) + 1000 * (ROWS >= 30_000)
    assert_one_incident(Stream({"c": codes}).detect_incidents(), "feature", ["c"], 30_000)


@pytest.mark.parametrize(
    "fault", ["half null", "vanishes", "appears", "becomes text", "variance grows", "was constant"]
)
def test_corrupted_column_opens_one_incident(random, fault):
    after, values = ROWS >= 20_700, random.normal(size=LENGTH)
    column = {
        "half null": np.where(after & (random.random(LENGTH) < 0.5), np.nan, values),
        "vanishes": np.where(after, np.nan, values),
        "appears": np.where(after, values, np.nan),
        "becomes text": (np.where(after, encode_column(ROWS % 7)[0], 1), values),
        "variance grows": values * (1 + after),
        "was constant": 3.0 + after,
    }[fault]
    assert_one_incident(
        Stream(generate_noise(random, LENGTH) | {"f": column}).detect_incidents(), "feature", ["f"], 20_700
    )


def test_only_the_column_above_the_threshold_is_reported(random):
    columns = {
        name: values + 0.01 * (ROWS >= 20_000) for name, values in generate_noise(random, LENGTH, 50).items()
    }
    assert Stream(columns).feed(create_monitor(sample_rate=1.0)) == []
    columns["x7"][30_000:] += 1
    assert_one_incident(Stream(columns).detect_incidents(), "feature", ["x7"], 30_000)


def test_columns_are_ranked_by_impact_on_predictions(random):
    columns = generate_noise(random, LENGTH)
    for name, shift in {"x0": 2.0, "x1": 0.7, "x2": 0.7}.items():
        columns[name][30_000:] += shift
    records = Stream(columns, 0.5 * columns["x1"] - 1.5 * columns["x2"]).detect_incidents()
    assert_one_incident(records, "feature", ["x2", "x1", "x0"], 30_000)


def test_short_spike_opens_no_incident(random):
    columns = generate_noise(random, LENGTH)
    columns["x0"][31_000:32_900] += 5
    assert Stream(columns).detect_incidents() == []


def test_incident_closes_on_recovery_and_reopens_on_recurrence(random):
    columns = generate_noise(random, LENGTH)
    columns["x0"][20_000:30_000] = columns["x0"][55_000:65_000] = np.nan
    records = Stream(columns).detect_incidents()
    assert [(record["id"], record.get("outcome")) for record in records] == [
        (1, None),
        (1, "returned"),
        (2, None),
        (2, "returned"),
    ]


def test_open_incident_does_not_mask_a_second_change(random):
    columns = generate_noise(random, LENGTH)
    columns["x0"][20_000:] += 1
    columns["x1"][34_000:] += 1
    assert [record["features"] for record in filter_opened(Stream(columns).detect_incidents())] == [
        ["x0"],
        ["x1"],
    ]


def test_out_of_range_column_is_still_monitored(random):
    values = random.normal(size=150_000)
    values[20_000:] += 100
    values[100_000:] += 0.7
    assert [
        record["row"] // 10_000 for record in filter_opened(Stream({"x": values}).detect_incidents())
    ] == [2, 10]


def test_slow_ramp_opens_at_most_four_incidents(random):
    values = random.normal(size=600_000) + np.linspace(0, 2, 600_000)
    assert 1 <= len(filter_opened(Stream({"x": values}).detect_incidents())) <= 4


@pytest.mark.parametrize("change", CHANGES)
def test_flipped_coefficient_opens_a_concept_incident(change):
    random = np.random.default_rng(change)
    columns = generate_noise(random, LENGTH)
    true_margins = columns["x0"] + np.where(change <= ROWS, -0.6, 0.6) * columns["x2"]
    # The model adapts immediately, so its loss does not change.
    assert_one_incident(
        make_labelled_stream(random, columns, true_margins).detect_incidents(), "concept", ["x2"], change
    )


def test_concept_drift_is_detected_with_rare_positives(random):
    columns = generate_noise(random, 120_000)
    true_margins = -5 + np.where(np.arange(120_000) >= 50_000, -1, 1) * columns["x2"]
    assert_one_incident(
        make_labelled_stream(random, columns, true_margins).detect_incidents(),
        "concept",
        ["x2"],
        50_000,
        max_delay=15_000,
    )


@pytest.mark.parametrize("task", ["number", "count", "classes"])
def test_concept_drift_is_detected_for_non_binary_tasks(random, task):
    columns = generate_noise(random, LENGTH)
    signal = columns["x0"] + np.where(ROWS >= 40_700, -1, 1) * columns["x2"]
    if task == "classes":
        scores = np.outer(signal, [-1, 0, 1])
        predictions = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
        labels = (scores + random.gumbel(size=scores.shape)).argmax(axis=1).astype(float)
        stream = Stream(columns, np.log(predictions.max(axis=1)), labels, predictions)
    elif task == "count":
        means = np.exp(signal / 2)
        stream = Stream(columns, means, random.poisson(means).astype(float), means)
    else:
        stream = Stream(columns, signal, signal + random.standard_t(2, LENGTH), signal)
    assert_one_incident(stream.detect_incidents(task), "concept", ["x2"], 40_700)


@pytest.mark.parametrize("base", [0, -4])
def test_label_rate_shift_opens_a_label_incident(random, base):
    columns = generate_noise(random, LENGTH)
    true_margins = base + columns["x0"] + (ROWS >= 40_700)
    assert_one_incident(
        make_labelled_stream(random, columns, true_margins).detect_incidents(), "label", [], 40_700
    )


def test_prediction_shift_without_feature_shift_opens_a_prediction_incident(random):
    margins = random.normal(size=LENGTH) + (ROWS >= 40_700)
    assert_one_incident(
        Stream(generate_noise(random, LENGTH), margins).detect_incidents(), "prediction", [], 40_700
    )


@pytest.mark.parametrize("time_constant", [2000, 20_000])
def test_converging_model_opens_no_incident(random, time_constant):
    columns = generate_noise(random, LENGTH)
    true_margins = -2 + 2 * columns["x0"]
    assert (
        make_labelled_stream(
            random, columns, true_margins * (1 - np.exp(-ROWS / time_constant)), true_margins
        ).detect_incidents()
        == []
    )


def test_late_labels_do_not_duplicate_a_closed_incident(random):
    columns = generate_noise(random, 140_000)
    columns["x0"][30_000:] += 1
    records = make_labelled_stream(random, columns, 2 * columns["x0"]).detect_incidents(delay=60_000)
    assert_one_incident(records, "feature", ["x0"], 30_000)


def test_concept_drift_is_detected_with_late_and_sparse_labels(random):
    columns = generate_noise(random, 200_000)
    labels = sample_bernoulli(random, np.where(np.arange(200_000) >= 90_000, -1, 1) * columns["x0"])
    labels[random.random(200_000) < 0.85] = np.nan
    records = Stream(columns, labels=labels).detect_incidents(delay=20_000)
    assert_one_incident(records, "concept", ["x0"], 110_000, max_delay=40_000)


def test_ids_counters_and_timestamps_open_no_incident(random):
    rows = np.arange(200_000)
    columns = {
        "counter": rows * 1.0,
        "batch": rows // 5000 * 1.0,
        "id": rows,
        "session": rows // 40,
        "out of order": rows + 500 * random.normal(size=len(rows)),
        "epoch": 1.7e9 + rows // 30_000 * 3600,
        "signed up": 1.7e12 + rows * 1e5 - random.exponential(1e10, len(rows)),
        "iso": (np.full(len(rows), 2), np.zeros(len(rows))),
        "constant": np.ones(len(rows)),
        "null": np.full(len(rows), np.nan),
    }
    assert Stream(columns).detect_incidents() == []


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("rows_per_day", [5000, 24_000, 100_000])
def test_daily_cycle_is_suppressed_but_a_fault_is_detected(random, rows_per_day, has_times):
    length = max(6 * rows_per_day, 150_000)
    days = np.arange(length) / rows_per_day
    wave = np.sin(2 * np.pi * days)
    columns = {
        "load": random.normal(size=length) + wave,
        "mild": random.normal(size=length) + 0.3 * np.cos(2 * np.pi * days),
        "hour": np.floor(days % 1 * 24),
        "hour name": (days % 1 * 24).astype(int),
        "device": (random.random(length) < sigmoid(1.5 * wave)).astype(int),
    }
    margins = columns["load"] - 1
    columns["load"][-12_000:][random.random(12_000) < 0.5] = np.nan
    stream = Stream(
        columns,
        margins,
        sample_bernoulli(random, margins),
        times=1.7e9 + 86_400 * days if has_times else None,
    )
    *early, fault = filter_opened(stream.detect_incidents())
    assert all(record["row"] < max(1.5 * rows_per_day, 50_000) for record in early)
    assert len(early) <= 5
    assert fault["features"] == ["load"]
    assert length - 12_000 < fault["row"] <= length - 2000


def test_bins_are_refitted_after_a_seasonal_shift(random):
    days = np.arange(400_000) / 2000
    values = random.normal(size=len(days)) + np.minimum(days / 4, 15) + 3 * (days >= 180)
    *early, last = filter_opened(Stream({"temp": values}, times=1.7e9 + 86_400 * days).detect_incidents())
    assert all(record["row"] < 130_000 for record in early)
    assert 360_000 < last["row"] <= 370_000


@pytest.mark.parametrize("session_length", [8, 30, 200])
def test_sessions_and_their_attributes_open_no_incident(session_length):
    random, sessions = np.random.default_rng(session_length), np.arange(200_000) // session_length
    columns = {
        "session": (random.integers(4, 2**32, len(sessions))[sessions], np.zeros(len(sessions))),
        "age": random.normal(size=len(sessions))[sessions],
        "country": random.integers(20, size=len(sessions))[sessions],
    }
    assert Stream(columns).detect_incidents() == []
