"""The histograms, estimated start and description that an incident stores."""

import json
import re

import numpy as np
import pytest

from tests.drift.support import TOKEN_TEXTS, Stream, create_monitor, generate_noise, sample_bernoulli

LENGTH, CHANGE = 60_000, 20_700
AFTER = np.arange(LENGTH) >= CHANGE
TIMES = 1.7e9 + 10.0 * np.arange(LENGTH)


def generate_stream(fault):
    random = np.random.default_rng(8)
    columns = generate_noise(random, LENGTH) | {"c": random.integers(4, size=LENGTH)}
    margins = columns["x1"] * np.where(AFTER & (fault == "concept"), -1, 1)
    labels = sample_bernoulli(random, margins) * ~(AFTER & (fault == "label"))
    columns["x0"] += 10 + 2 * AFTER * (fault == "shift")
    is_affected = AFTER & (random.random(LENGTH) < 0.6)
    columns["x0"][is_affected & (fault == "null")] = np.nan
    columns["c"][is_affected & (fault == "category")] = 2
    return Stream(columns, margins, labels, times=TIMES)


@pytest.mark.parametrize(
    ("fault", "pattern", "expected", "tolerance"),
    [
        ("null", r"x0 changed: missing rose from (\d+)% to (\d+)%", (0, 60), 4),
        ("shift", r"x0 changed: the mean rose from ([\d.]+) to ([\d.]+)\.", (10, 12), 0.15),
        ("category", r"the share of “v2” rose from (\d+)% to (\d+)%", (25, 70), 4),
        ("label", r"the positive rate fell from (\d+)% to (\d+)%", (50, 0), 2),
        (
            "concept",
            r"x1: among positive labels, the share above \S+ fell from (\d+)% to (\d+)%",
            (68, 32),
            12,
        ),
    ],
)
def test_settled_incident_keeps_its_description_start_and_histograms(fault, pattern, expected, tolerance):
    monitor, restored = create_monitor(), create_monitor()
    opening, closing = generate_stream(fault).feed(monitor)
    assert closing["outcome"] == "settled"
    numbers = tuple(map(float, re.search(pattern, closing["message"]).groups()))
    assert numbers == pytest.approx(expected, abs=tolerance)
    max_error = 2000 if fault in ("label", "concept") else 250
    assert opening["start_row"] == closing["start_row"] == pytest.approx(CHANGE, abs=max_error)
    assert closing["start_time"] == pytest.approx(TIMES[CHANGE], abs=10 * max_error + 200)
    (histogram,) = closing["histograms"]
    assert np.abs(np.subtract(histogram["after"], histogram["before"])).sum() > 0.5
    assert len(json.dumps(closing, allow_nan=False)) < 1500
    restored.set_state(monitor.get_state())
    assert restored.get_report(TOKEN_TEXTS.get)["recent_incidents"] == [closing]


@pytest.mark.parametrize(("fault", "name"), [("shift", "x0"), ("category", "c"), ("concept", "x1")])
def test_incident_of_a_sensitive_column_has_no_histogram_or_value(fault, name):
    for record in generate_stream(fault).feed(create_monitor(sensitive_columns=(name,))):
        assert record["histograms"] == []
        assert record["message"].endswith((f"{name} changed.", f"on {name}."))


def test_incident_of_many_columns_has_three_histograms():
    columns = {
        name: values + AFTER for name, values in generate_noise(np.random.default_rng(0), LENGTH, 20).items()
    }
    opening, _ = Stream(columns).detect_incidents()
    assert len(opening["features"]) == 20
    assert [histogram["name"] for histogram in opening["histograms"]] == opening["features"][:3]
