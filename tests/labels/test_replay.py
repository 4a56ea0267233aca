"""The join as a user of `replay --labels` sees it."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from tests.labels.join_support import START
from tests.labels.replay_support import WINDOW, ReplayRun, generate_impressions
from tests.runtime.support import read_outputs
from tidemill.errors import TidemillError, UsageError

SECONDS = np.arange(3000) / 10
PENDING = 10 * WINDOW


def make_labels(*triples):
    """Build labels from (id, seconds after the start, label)."""
    frame = pd.DataFrame(triples, columns=["id", "time", "y"])
    return frame.assign(time=START + frame.time)


def test_outcomes_hold_each_prediction_as_it_was_served(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    run = ReplayRun(tmp_path / "run").replay(events, clicks)
    outcomes, closed = run.read_table("outcomes"), events[:-PENDING]
    predictions = run.read_table("predictions")[:-PENDING]
    pd.testing.assert_frame_equal(outcomes[predictions.columns], predictions)
    assert outcomes.observed.tolist() == (outcomes.label == 1).tolist() == closed.id.isin(clicks.id).tolist()
    assert [time.timestamp() for time in outcomes.time] == pytest.approx(closed.time.tolist(), abs=1e-5)
    assert (run.summary["learned"], *run.get_counts("pending")) == (len(closed), PENDING)
    probability = np.where(outcomes.label, outcomes.prediction, 1 - outcomes.prediction)
    assert run.summary["log_loss"] == pytest.approx(-np.log(probability[outcomes.model_version > 0]).mean())


@pytest.mark.parametrize(("is_early", "delay_rows"), [("false", PENDING), ("true", PENDING // 4)])
def test_no_label_is_learned_before_its_bucket_or_window_closes(tmp_path, is_early, delay_rows):
    events, clicks, _ = generate_impressions(SECONDS, delays=(0, 0.01))
    run = ReplayRun(tmp_path / "run", f"labels.early_learning={is_early}").replay(events, clicks)
    errors = run.read_table("predictions").model_version - np.maximum(
        np.arange(len(events)) - delay_rows + 1, 0
    )
    assert errors.max() <= 1 and errors[delay_rows + 50 :].min() >= -1


@pytest.mark.parametrize("assignments", [[], ["sampler.kind=local"], ["model.kind=linear"]])
def test_batch_size_changes_nothing(tmp_path, assignments):
    events, clicks, _ = generate_impressions(np.arange(300) / 2)
    actual = [
        read_outputs(
            ReplayRun(tmp_path / str(size), f"engine.batch_size={size}", *assignments)
            .replay(events, clicks)
            .directory
        )
        for size in (1, 7, 8192)
    ]
    assert actual[0] == actual[1] == actual[2]


def test_the_order_of_the_labels_changes_nothing(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    orders = {"time": clicks, "id": clicks.sort_values("id"), "none": clicks.sample(frac=1, random_state=0)}
    first, *others = (
        read_outputs(ReplayRun(tmp_path / name, "engine.batch_size=50").replay(events, frame).directory)
        for name, frame in orders.items()
    )
    assert others == [first, first]


def test_resuming_with_events_spilled_to_disk_changes_nothing(tmp_path):
    events, clicks, _ = generate_impressions(np.arange(40_000) / 200)
    events["note"] = "n" * 200
    uninterrupted = ReplayRun(tmp_path / "uninterrupted").replay(events, clicks)
    resumed = ReplayRun(
        tmp_path / "resumed", "labels.memory_mb=1", "engine.batch_size=999", "engine.snapshot_every=7000"
    )
    resumed.replay(events[:10], clicks).replay(events[10:15_000], None)
    assert len(list((resumed.directory / "pending").glob("events-*"))) > 1
    resumed.replay(events[15_000:29_001], None).replay(events[29_001:], None)
    assert read_outputs(resumed.directory) == read_outputs(uninterrupted.directory)


def test_logs_that_arrive_day_by_day_equal_a_single_replay(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    daily = ReplayRun(tmp_path / "daily")
    for start in START + np.arange(0, 300, 100):
        end = start + (100 if start < START + 200 else 200)
        daily.replay(*(frame[frame.time.between(start, end, "left")] for frame in (events, clicks)))
    assert read_outputs(daily.directory) == read_outputs(
        ReplayRun(tmp_path / "baseline").replay(events, clicks).directory
    )


@pytest.mark.parametrize(("duplicates", "expected_label"), [("first", 1), ("last", 0)])
def test_early_duplicate_late_orphan_and_withdrawing_labels(tmp_path, duplicates, expected_label):
    records = [(0, -5, 1), (1, 2, 1), (1, 3, 0), (2, 4, 1), (2, 5, "skip"), (999, 6, 1), (3, 70, 1)]
    run = ReplayRun(tmp_path / "run", f"labels.duplicates={duplicates}")
    run.replay(generate_impressions(np.arange(200.0))[0], make_labels(*records))
    np.testing.assert_array_equal(run.read_table("outcomes").label[:5], [1, expected_label, np.nan, 0, 0])
    kinds = ("labels_early", "labels_duplicate", "labels_late", "labels_orphan", "withdrawn")
    assert (run.get_counts(*kinds), run.summary["learned"]) == ((1, 1, 1, 1, 1), 139)


@pytest.mark.parametrize(("clicks", "label"), [([(77, 0, 1)], 0), ([(0, 1, 1)], 1)])
def test_one_impression_is_learned_once_and_never_at_shutdown(tmp_path, clicks, label):
    events, run = (
        generate_impressions(np.array([0.0, 10, 10, 10, 10]))[0],
        ReplayRun(tmp_path / "run", "labels.window=2s"),
    )
    assert run.replay(events[:1], make_labels(*clicks)).summary["learned"] == 0
    assert run.replay(events[1:], None).read_table("outcomes").label.tolist() == [label]


def test_the_default_skip_learns_only_what_was_observed(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    run = ReplayRun(tmp_path / "run", "labels.default=skip").replay(events, clicks.assign(y=clicks.id % 2))
    assert run.summary["learned"] == run.read_table("outcomes").label.count() == (clicks.id < 2400).sum()


def test_labels_value_replaces_a_missing_label_column(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    implied = ReplayRun(tmp_path / "implied", "labels.value=1").replay(events, clicks.drop(columns="y"))
    assert read_outputs(implied.directory) == read_outputs(
        ReplayRun(tmp_path / "explicit").replay(events, clicks).directory
    )
    with pytest.raises(TidemillError, match=r"names the column 'y'|labels\.value"):
        ReplayRun(tmp_path / "neither").replay(events, clicks.drop(columns="y"))


def test_a_label_column_in_the_events_is_neither_feature_nor_label(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    leaking = ReplayRun(tmp_path / "leaking").replay(events.assign(y=events.id.isin(clicks.id) * 1), clicks)
    assert leaking.read_table("outcomes").equals(
        ReplayRun(tmp_path / "clean").replay(events, clicks).read_table("outcomes")
    )


def test_ids_and_times_may_be_formatted_differently_in_the_two_files(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    iso = (
        pd.to_datetime(clicks.time, unit="s", utc=True)
        .dt.tz_convert("Asia/Tokyo")
        .map(pd.Timestamp.isoformat)
    )
    other = ReplayRun(tmp_path / "other").replay(
        events.assign(time=(events.time * 1000).round().astype(int)),
        clicks.assign(id=clicks.id * 1.0, time=iso),
    )
    assert other.read_table("outcomes").label.tolist() == events.id[:-PENDING].isin(clicks.id).tolist()


def test_invalid_label_records_are_rejected(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    invalid = make_labels((1, 1, "maybe"), (None, 2, 1), (3, np.nan, 1))
    run = ReplayRun(tmp_path / "run").replay(events, pd.concat([invalid.astype({"id": "Int64"}), clicks]))
    assert [(record["input"], record["line"]) for record in run.read_jsonl("rejected")] == [
        ("labels", number) for number in (2, 3, 4)
    ]
    assert run.read_table("outcomes").label.tolist() == events.id[:-PENDING].isin(clicks.id).tolist()


def test_labels_without_the_id_column_raise(tmp_path):
    events, clicks, _ = generate_impressions(SECONDS)
    with pytest.raises(UsageError, match="no column 'id'"):
        ReplayRun(tmp_path / "run").replay(events, clicks.rename(columns={"id": "impression"}))


@pytest.mark.parametrize("fault", ["other ids", "other clock"])
def test_labels_that_match_no_event_do_not_make_every_event_a_negative(tmp_path, caplog, fault):
    events, clicks, _ = generate_impressions(np.arange(20_000) / 20)
    mismatched_clicks = (
        clicks.assign(id=clicks.id + 10**6) if fault == "other ids" else clicks.assign(time=clicks.time + 120)
    )
    run = ReplayRun(tmp_path / "run")
    with pytest.raises(TidemillError, match="belongs to an event") if fault == "other ids" else nullcontext():
        run.replay(events, mismatched_clicks)
    assert run.summary["learned"] < 4000
    last = run.read_jsonl("drift")[-1]
    assert (last["kind"], last["state"], *run.get_counts("outage")) == ("labels", "open", True)
    assert "match no event" in caplog.text


@pytest.mark.parametrize("overlap", [0, 900])
def test_a_new_run_inherits_the_pending_events(tmp_path, overlap):
    events, clicks, _ = generate_impressions(np.arange(30_000) / 200)
    events["note"] = "n" * 200
    baseline, split = ReplayRun(tmp_path / "baseline").replay(events, clicks), 20_000
    old = ReplayRun(tmp_path / "old", "labels.memory_mb=1").replay(
        events[:split], clicks[clicks.time < events.time[split]]
    )
    new = ReplayRun(tmp_path / "new", start_from=str(old.directory))
    new.replay(events[split - overlap :], clicks[clicks.time >= events.time[split - overlap]])
    assert old.summary["learned"] + new.summary["learned"] == baseline.summary["learned"]
    both = pd.concat([old.read_table("outcomes"), new.read_table("outcomes")]).dropna(subset="label")
    columns = ["id", "label", "prediction"]
    assert both[columns].to_dict("list") == baseline.read_table("outcomes")[columns].to_dict("list")
    actual, expected = (
        run.read_table("predictions").prediction[-10_000:].tolist() for run in (new, baseline)
    )
    assert actual == pytest.approx(expected, abs=0.01 if overlap else 0)
