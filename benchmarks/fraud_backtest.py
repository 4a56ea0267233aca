"""The baseline for fraud: the same aggregates in pandas, and LightGBM refitted weekly on all mature labels.

Run as `python -m benchmarks.fraud_backtest DIRECTORY`. It prints the average precision and the log loss.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

EVALUATED_DAYS = 35
WINDOW = pd.Timedelta(days=7)
HALF_LIVES = {name: pd.Timedelta(name.replace("d", "D")) for name in ("1h", "1d", "7d", "30d")}


def _sum_decayed(timeline, key, half_life):
    """Return each key's decayed sums, up to and including each row of `timeline`, which is sorted by key."""
    exponents = ((timeline["time"] - timeline["time"].min()) / half_life).to_numpy() * np.log(2)
    logs = {
        "count": np.where(timeline["is_event"], exponents, -np.inf),
        "amount": np.log(timeline["amount"].fillna(0).to_numpy()) + exponents,
        "labels": np.where(
            timeline["is_event"], -np.inf, exponents - timeline["delay"] / half_life * np.log(2)
        ),
    }
    # Sums of logarithms, because 2 to the power of a stream's length in hours overflows.
    matrix = np.column_stack(list(logs.values()))
    groups = np.split(matrix, np.flatnonzero(np.diff(timeline[key])) + 1)
    earlier = [np.vstack([np.full(3, -np.inf), np.logaddexp.accumulate(group)[:-1]]) for group in groups]
    return pd.DataFrame(np.exp(np.vstack(earlier) - exponents[:, None]), timeline.index, list(logs))


def build_features(events, labels):
    arrivals = labels.merge(events, on="id", suffixes=("", "_event"))
    arrivals = arrivals.assign(delay=arrivals["time"] - arrivals["time_event"], amount=np.nan, is_event=False)
    timeline = pd.concat([events.assign(is_event=True), arrivals], ignore_index=True).sort_values(
        "time", kind="stable"
    )
    features = {"amount": events["amount"]}
    for key in ("card", "terminal"):
        features[f"{key}_seconds"] = events.groupby(key)["time"].diff().dt.total_seconds()
        by_key = timeline.sort_values(key, kind="stable")
        for name, half_life in HALF_LIVES.items():
            sums = _sum_decayed(by_key, key, half_life).loc[events.index]
            features[f"{key}_count_{name}"], features[f"{key}_label_sum_{name}"] = (
                sums["count"],
                sums["labels"],
            )
            features[f"{key}_label_rate_{name}"] = sums["labels"] / (sums["count"] + 1)
            features[f"{key}_ratio_{name}"] = events["amount"] * sums["count"] / sums["amount"]
    return pd.DataFrame(features).replace(np.inf, np.nan)


def run_backtest(directory):
    import lightgbm
    from sklearn.metrics import average_precision_score, log_loss

    events, labels = (
        pd.read_parquet(directory / f"{name}.parquet") for name in ("transactions", "chargebacks")
    )
    with np.errstate(all="ignore"):
        features = build_features(events, labels)
    times, targets, predictions = events["time"], events["id"].isin(labels["id"]), np.zeros(len(events))
    parameters = {
        "objective": "binary",
        "learning_rate": 0.05,
        "num_leaves": 16,
        "lambda_l2": 10,
        "verbosity": -1,
    }
    for start in pd.date_range(times.min() + 2 * WINDOW, times.max(), freq=WINDOW):
        is_mature, is_scored = times < start - WINDOW, times.between(start, start + WINDOW, "left")
        booster = lightgbm.train(parameters, lightgbm.Dataset(features[is_mature], targets[is_mature]), 200)
        predictions[is_scored] = booster.predict(features[is_scored])
    mask = times > times.max() - pd.Timedelta(days=EVALUATED_DAYS)
    print(
        f"{average_precision_score(targets[mask], predictions[mask]):.4f},",
        f"{log_loss(targets[mask], predictions[mask]):.5f}",
    )


if __name__ == "__main__":
    run_backtest(Path(sys.argv[1]))
