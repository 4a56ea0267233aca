"""The aggregates, against a brute-force computation and through every reader of a snapshot."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import tidemill
from tests.engine.support import EngineHarness
from tests.labels.join_support import START
from tests.labels.replay_support import WINDOW, ReplayRun
from tidemill.cli.app import app
from tidemill.errors import UsageError

HALF_LIVES = {"20s": 20, "5m": 300}
SETTINGS = (
    "aggregates.keys=['card', ['card', 'shop'], []]",
    "aggregates.values=amount",
    "aggregates.half_lives=20s,5m",
    "aggregates.keep=true",
)
KEYS = {"card": ["card"], "card+shop": ["card", "shop"], "all": []}


def generate_payments(seed, count=400):
    """Times are slightly out of order. Some keys and amounts are missing. Some labels come first."""
    random = np.random.default_rng(seed)
    events = pd.DataFrame(
        {
            "id": np.arange(count),
            "time": START + np.arange(count) * 1.0 + random.uniform(-2, 0, count).round(2),
            "card": pd.array(random.integers(12, size=count)),
            "shop": random.choice(["a", "b", "c"], count),
            "amount": random.lognormal(3, 1, count).round(2),
        }
    )
    events = events.mask(
        pd.DataFrame({name: random.random(count) < 0.1 for name in ("card", "amount")}).reindex(
            columns=events.columns, fill_value=False
        )
    )
    labels = events[["id", "time"]].assign(
        time=events.time + random.uniform(-5, 1.2 * WINDOW, count).round(3), y=1
    )
    return events, labels[random.random(count) < 0.3].sort_values("time")


def compute_by_brute_force(events, labels):
    label_times, rows = labels.set_index("id").time.reindex(events.id).to_numpy(), []
    times, amounts = events.time.to_numpy(), events.amount.to_numpy()
    for row, watermark in enumerate(np.maximum.accumulate(times)):
        is_positive, features = (label_times < watermark) & (label_times <= times + WINDOW), {}
        for key, columns in KEYS.items():
            if events.loc[row, columns].isna().any():
                continue
            mask = (events[columns] == events.loc[row, columns]).fillna(False).all(axis=1).to_numpy() & (
                events.id < row
            ).to_numpy()
            last_time = times[mask].max(initial=-np.inf)
            features[f"{key}:seconds_since_last"] = max(times[row] - last_time, 0) if mask.any() else np.nan
            for name, seconds in HALF_LIVES.items():
                weights = mask * 0.5 ** ((max(last_time, times[row]) - times) / seconds)
                valued = weights * ~np.isnan(amounts)
                features[f"{key}:count_{name}"], features[f"{key}:label_sum_{name}"] = (
                    weights.sum(),
                    weights @ is_positive,
                )
                features[f"{key}:label_rate_{name}"] = weights @ is_positive / (weights.sum() + 1)
                mean = valued @ np.nan_to_num(amounts) / valued.sum() if valued.any() else np.nan
                features[f"{key}:amount_ratio_{name}"] = amounts[row] / mean
        rows.append(features)
    return pd.DataFrame(rows)


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 8192), (1, 7)])
def test_aggregates_equal_a_brute_force_computation(tmp_path, seed, batch_size):
    events, labels = generate_payments(seed, 250)
    run = ReplayRun(tmp_path / "run", *SETTINGS, f"engine.batch_size={batch_size}").replay(events, labels)
    expected = compute_by_brute_force(events, labels)[4:]  # The watermark starts at the fourth event.
    pd.testing.assert_frame_equal(
        run.read_table("predictions")[4:][expected.columns], expected, rtol=1e-9, atol=1e-12
    )


@pytest.mark.parametrize("seed", range(3))
def test_changing_later_events_and_labels_changes_no_earlier_prediction(tmp_path, seed):
    (events, labels), (other_events, other_labels) = generate_payments(seed), generate_payments(seed + 100)
    cut = int(np.random.default_rng(seed).integers(200, 350))
    cut_time = events.time[:cut].max()
    changed_events = pd.concat([events[:cut], other_events[cut:]])
    changed_labels = pd.concat([labels[labels.time <= cut_time], other_labels[other_labels.time > cut_time]])
    settings = (*SETTINGS, "model.kind=boosted", "model.trees=5", "evaluation.alert_rate=0.1")
    first = ReplayRun(tmp_path / "first", *settings).replay(events, labels).read_table("predictions")
    second = (
        ReplayRun(tmp_path / "second", *settings)
        .replay(changed_events, changed_labels)
        .read_table("predictions")
    )
    pd.testing.assert_frame_equal(first[:cut], second[:cut], check_exact=True)
    assert not first[cut:].equals(second[cut:])


def test_a_label_counts_on_arrival_although_its_event_has_spilled(tmp_path):
    events = pd.DataFrame(
        {"id": range(3000), "time": START + np.arange(3000) / 100, "card": "other", "pad": "x" * 900}
    )
    events.loc[[0, 1500, 2999], "card"] = "stolen"
    settings = "aggregates.keys=card", "aggregates.keep=true", "labels.memory_mb=1", "engine.batch_size=500"
    run = ReplayRun(tmp_path / "run", *settings).replay(
        events, pd.DataFrame({"id": [0], "time": [START + 20], "y": 1})
    )
    assert any((run.directory / "pending").iterdir()) and run.get_counts("pending") == (3000,)
    assert run.read_table("predictions")["card:label_sum_30d"][[0, 1500, 2999]].round(3).tolist() == [0, 0, 1]


def create_inline_harness(*assignments):
    return EngineHarness(
        "features.bits=12", "data.time=time", "aggregates.keys=card", "aggregates.keep=true", *assignments
    )


@pytest.mark.parametrize("batch_size", [1, 37])
def test_eviction_is_bounded_and_independent_of_the_batch_size(batch_size):
    random = np.random.default_rng(0)
    cards = np.where(np.arange(600) % 5, random.integers(1, 10**6, 600), 0)
    columns = {"time": START + np.arange(600) // 3, "card": cards, "label": random.integers(2, size=600)}
    whole, split = (
        create_inline_harness("aggregates.max_keys=64").process_events(columns, size)
        for size in (600, batch_size)
    )
    np.testing.assert_array_equal(whole.predictions, split.predictions)
    summary = split.engine.get_summary()["aggregates"]
    assert summary["keys"] <= 64 and summary["keys"] + summary["evicted_keys"] == len(set(cards))
    assert split.get_column("card:count_30d")[595] == pytest.approx(119, rel=1e-3)


def test_a_future_timestamp_does_not_freeze_its_key():
    times = START + np.arange(100.0)
    times[10] += 1e9
    harness = create_inline_harness().process_events({"time": times, "card": ["a"] * 100, "label": [0] * 100})
    assert (
        harness.get_column("card:count_30d")[-1] > 70
        and harness.get_column("card:seconds_since_last")[-1] == 1
    )


def test_a_stored_state_is_not_changed_by_later_events():
    harness = create_inline_harness().process_events({"time": [START], "card": ["a"], "label": [1]})
    records = harness.engine.get_state()["intake"]["aggregates"]["keys"]
    expected = records.tobytes()
    harness.process_events({"time": [START + 5], "card": ["a"], "label": [1]})
    assert (
        records.tobytes() == expected != harness.engine.get_state()["intake"]["aggregates"]["keys"].tobytes()
    )


def test_predict_and_load_read_the_history_from_the_snapshot(tmp_path):
    events, labels = generate_payments(0)
    labels = labels[labels.time < events.time[:-1].max()]
    run = ReplayRun(tmp_path / "run", *SETTINGS).replay(events[:-1], labels)
    events[-1:].to_csv(tmp_path / "last.csv", index=False)
    result = CliRunner().invoke(app, ["predict", str(run.directory), str(tmp_path / "last.csv")])
    (tmp_path / "scores.csv").write_text(result.stdout)
    frozen, model = pd.read_csv(tmp_path / "scores.csv").iloc[0], tidemill.load(run.directory)
    assert "lacks" not in result.output
    assert model.predict(events[-1:]) == pytest.approx(frozen["prediction"])
    assert model.predict_one(events.iloc[-1].to_dict()) == pytest.approx(frozen["prediction"])
    assert any(":" in entry["column"] for entry in model.contributions(events[-1:], 20)[0])
    live = run.replay(events[-1:], None).read_table("predictions").iloc[-1]
    names = [name for name in live.index if ":" in name]
    np.testing.assert_allclose(frozen[names].astype(float), live[names].astype(float), rtol=1e-6)


def test_a_sensitive_key_has_history_and_is_not_stored(tmp_path):
    events, labels = generate_payments(0)
    events["card"] = "secret-" + events["shop"]
    run = ReplayRun(
        tmp_path / "run", "aggregates.keys=card", "aggregates.keep=true", "data.sensitive=card"
    ).replay(events, labels)
    assert run.read_table("predictions")["card:count_1d"].iloc[-1] > 100
    assert not any(b"secret-" in path.read_bytes() for path in run.directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["aggregates.keys=card"], "needs data.time"),
        (["data.time=time", "aggregates.keys=crad"], "aggregates.keys names the column 'crad'.*'card'"),
        (["data.time=time", "aggregates.values=amount"], "needs aggregates.keys"),
        (["data.time=time", "aggregates.keys=label"], "cannot read the label"),
        (
            ["data.time=time", "aggregates.keys=card", "aggregates.values=amount", "data.sensitive=amount"],
            "sensitive",
        ),
    ],
)
def test_unusable_settings_are_refused_with_the_cause(assignments, message):
    events = pa.RecordBatch.from_pandas(generate_payments(0, 1000)[0].assign(label=0))
    with pytest.raises(UsageError, match=message):
        EngineHarness("features.bits=8", *assignments).process_events(events)
