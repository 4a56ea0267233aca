"""Drift detection through `replay` and `drift.jsonl`."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.drift.support import filter_opened, generate_noise, sample_bernoulli, sigmoid
from tests.support import run_replay
from tidemill.settings.loading import load_settings

LENGTH, CHANGE = 60_000, 20_700
AFTER = np.arange(LENGTH) >= CHANGE


@pytest.fixture
def random():
    return np.random.default_rng(11)


@pytest.fixture
def replay_frames(tmp_path):
    def run(*frames, name="run", overrides=()):
        paths = [tmp_path / f"{name}-{index}.csv" for index in range(len(frames))]
        for frame, path in zip(frames, paths, strict=True):
            if not path.exists():
                frame.to_csv(path, index=False, float_format="%.12g")
        run_replay(
            paths, tmp_path / name, load_settings(None, ["data.label=y", "features.bits=16", *overrides])
        )
        return [json.loads(record) for record in (tmp_path / name / "drift.jsonl").read_text().splitlines()]

    return run


def generate_events(random, change=None):
    frame = pd.DataFrame(generate_noise(random, LENGTH)).round(3)
    frame["site"] = random.choice(["north", "south", "west"], LENGTH)
    frame["x0"] += 0.5 * AFTER * (change == "shift")
    slope = np.where(AFTER & (change == "flip"), -1, 1)
    frame["y"] = sample_bernoulli(
        random, frame.x0 + frame.x1 + slope * frame.x2 + (frame.site == "west") - 1.5
    )
    frame.loc[AFTER & (change == "category") & (random.random(LENGTH) < 0.2), "site"] = "east"
    frame.loc[AFTER & (change == "nulls") & (random.random(LENGTH) < 0.5), "x1"] = np.nan
    return frame


@pytest.mark.parametrize(
    ("change", "kind", "feature"),
    [
        ("shift", "feature", "x0"),
        ("category", "feature", "site"),
        ("nulls", "feature", "x1"),
        ("flip", "concept", "x2"),
    ],
)
def test_abrupt_change_opens_one_incident(replay_frames, random, change, kind, feature):
    opening, closing = replay_frames(generate_events(random, change))
    for record, state in ((opening, "open"), (closing, "closed")):
        assert (record["state"], record["kind"], record["feature"], record["features"]) == (
            state,
            kind,
            feature,
            [feature],
        )
        assert record["effect"] > 0.05
    assert CHANGE < opening["row"] <= CHANGE + 10_000 < closing["row"]


def test_incidents_do_not_depend_on_batch_size_or_resumes(replay_frames, random):
    frame = generate_events(random, "shift")
    expected = replay_frames(frame)
    assert len(expected) == 2
    assert replay_frames(frame, name="small", overrides=["engine.batch_size=333"]) == expected
    parts = [frame[:1234], frame[1234:23_000], frame[23_000:31_111], frame[31_111:]]
    *_, resumed = (replay_frames(*parts[:count], name="resumed") for count in range(1, 5))
    assert resumed == expected


def test_drift_detection_can_be_disabled(replay_frames, random):
    assert replay_frames(generate_events(random, "shift"), overrides=["drift.enabled=false"]) == []


def test_only_the_column_above_the_threshold_is_reported(replay_frames, random):
    frame = pd.DataFrame(generate_noise(random, 40_000, 50)).round(3)
    frame.iloc[10_000:] += 0.01
    frame.loc[30_000:, "x7"] += 1
    frame["y"] = sample_bernoulli(random, frame.x7 - frame.x8)
    (record,) = replay_frames(frame)
    assert record["features"] == ["x7"]
    assert 30_000 < record["row"] <= 34_000


def test_constant_and_null_columns_give_valid_json_and_mask_no_incident(replay_frames, random, tmp_path):
    records = replay_frames(generate_events(random, "shift").assign(constant=7, word="same", null=np.nan))
    assert [record["features"] for record in filter_opened(records)] == [["x0"]]
    for text in (json.dumps(records), (tmp_path / "run" / "summary.json").read_text()):
        json.loads(text, parse_constant=pytest.fail)


def test_undeclared_ids_counters_and_timestamps_open_no_incident(replay_frames, random):
    rows = np.arange(LENGTH)
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(rows * 7, "s")
    frame = generate_events(random).assign(
        counter=rows,
        countdown=LENGTH - rows,
        order=[f"order-{row}" for row in rows],
        uuid=[f"{number:016x}" for number in random.integers(2**62, size=LENGTH)],
        session=[f"s{row // 30}" for row in rows],
        iso=times.strftime("%Y-%m-%dT%H:%M:%SZ"),
        date=times.strftime("%Y-%m-%d"),
        seconds=1.7e9 + rows * 7 + random.integers(100, size=LENGTH),
        milliseconds=1_700_000_000_000 + rows * 7000,
    )
    assert replay_frames(frame) == []


@pytest.mark.parametrize("has_times", [False, True])
def test_daily_cycle_stops_opening_incidents(replay_frames, random, has_times):
    days = np.arange(180_000) / 30_000
    wave = np.sin(2 * np.pi * days)
    frame = pd.DataFrame(
        {
            "time": 1.7e9 + np.round(days * 86_400),
            "hour": (days % 1 * 24).astype(int),
            "load": (random.normal(size=len(days)) + wave).round(3),
            "device": np.where(random.random(len(days)) < sigmoid(1.5 * wave), "phone", "desk"),
        }
    )
    frame["y"] = sample_bernoulli(random, frame.load + (frame.device == "phone") - 2)
    rows = [
        record["row"]
        for record in filter_opened(replay_frames(frame, overrides=["data.time=time"] * has_times))
    ]
    assert rows
    assert max(rows) < (30_000 if has_times else 60_000)


@pytest.mark.parametrize("starts_rounded", [False, True])
def test_rounding_to_float32_opens_no_incident(replay_frames, random, starts_rounded):
    frame, prices = generate_events(random), random.choice([4.99, 9.99, 19.99], LENGTH)
    for name, values in {"price": prices, "fee": np.full(LENGTH, 0.1)}.items():
        frame[name] = np.where(starts_rounded ^ AFTER, values.astype(np.float32), values)
    assert replay_frames(frame) == []


def test_incident_names_the_category_that_changed(replay_frames, random):
    frame = generate_events(random)
    frame.loc[AFTER & (random.random(LENGTH) < 0.5), "site"] = "north"
    assert "the share of “north” rose from 3" in replay_frames(frame)[0]["message"]
