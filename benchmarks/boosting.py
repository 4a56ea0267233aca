"""Aggregates, early learning and `model.kind=boosted`: accuracy on real data, and speed.

`--data` has `fraud/`, `textbook/spam.csv.gz`, and `streams/` with the baselines' losses in `lightgbm.csv`.
"""

import shutil
import statistics
import sys
from importlib.resources import files

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

import tidemill
from benchmarks import clicklog
from benchmarks.accuracy import compute_log_loss, write_delayed_stream
from benchmarks.common import measure_command, measure_medians, measure_replay, print_table
from benchmarks.fraud_backtest import EVALUATED_DAYS
from benchmarks.replay_speed import measure_vowpal_wabbit

BOOSTED = {"model.kind": "boosted"}
JOIN = {"data.id": "id", "data.time": "time", "labels.default": 0}
FRAUD = JOIN | {"labels.window": "7d"}
FRAUD_AGGREGATES = {"aggregates.keys": "card,terminal", "aggregates.values": "amount"}
FLIGHT_AGGREGATES = {"aggregates.keys": ["origin", "carrier", "dest", []]}


def replay_in_process(work_directory, path, settings, labels=None):
    """Return the predictions of a replay into `work_directory / "boosting"`."""
    shutil.rmtree(run_directory := work_directory / "boosting", ignore_errors=True)
    tidemill.replay(path, out=run_directory, label="label", labels=labels, settings=settings)
    return pl.read_parquet(run_directory / "predictions")["prediction"].to_numpy()


def measure_fraud(options, variants):
    events_path, labels_path = (
        options.data_directory / f"fraud/{name}.parquet" for name in ("transactions", "chargebacks")
    )
    events = pl.read_parquet(events_path)
    labels = np.isin(events["id"], pl.read_parquet(labels_path)["id"])
    mask = (events["time"].max() - events["time"]).dt.total_seconds().to_numpy() < EVALUATED_DAYS * 86400
    for name, settings in variants.items():
        predictions = replay_in_process(options.work_directory, events_path, FRAUD | settings, labels_path)[
            mask
        ]
        precision = float(average_precision_score(labels[mask], predictions))
        yield {
            "model": name,
            "average precision": precision,
            "log loss": compute_log_loss(labels[mask], predictions),
        }


def measure_flights(options, variants):
    events_path, labels_path = (
        files("tidemill") / f"replay_data/{name}.parquet" for name in ("flights", "flight_labels")
    )
    labels = pl.read_parquet(events_path)["label"].to_numpy()
    for name, settings in variants.items():
        predictions = replay_in_process(
            options.work_directory, events_path, JOIN | {"labels.window": "12h"} | settings, labels_path
        )
        yield {"model": name, "log loss": compute_log_loss(labels, predictions)}


def measure_streams(options):
    """The loss is that of the last nine tenths of each stream."""
    for stream, row_count, delay, *losses in pl.read_csv(
        options.data_directory / "streams/lightgbm.csv"
    ).rows():
        frame = pl.read_csv(
            options.data_directory / f"streams/{stream}.csv.gz", infer_schema_length=None
        ).head(row_count)
        events_path, labels_path, settings = write_delayed_stream(frame, delay, options.work_directory)
        predictions = replay_in_process(options.work_directory, events_path, settings | BOOSTED, labels_path)
        loss = compute_log_loss(frame["label"].to_numpy()[row_count // 10 :], predictions[row_count // 10 :])
        yield {
            "stream": stream,
            "boosted": loss,
            "online": losses[0],
            "LightGBM": losses[1],
            "ratio": loss / min(losses),
        }


def measure_spam(options, seed):
    """Return the test error after one pass over the training rows, shuffled by `seed`."""
    frame = pl.read_csv(options.data_directory / "textbook/spam.csv.gz", infer_schema_length=None).rename(
        {"spam": "label"}, strict=False
    )
    test, training = (frame.filter(pl.col("test").cast(bool) == flag).drop("test") for flag in (True, False))
    training.sample(fraction=1, shuffle=True, seed=seed).write_parquet(
        path := options.work_directory / "spam.parquet"
    )
    replay_in_process(options.work_directory, path, BOOSTED)
    predictions = tidemill.load(options.work_directory / "boosting").predict(test)
    return float(np.mean((predictions > 0.5) != test["label"].to_numpy()))


def _measure_command(name, options, path, settings, *arguments):
    assignments = [f"--set={key}={value}" for key, value in settings.items()]
    measurement, _ = measure_replay([path], options.work_directory / "boosting", *assignments, *arguments)
    return {"run": name, "seconds": measurement.seconds, "peak MB": measurement.peak_mb}


def _write_timed_clicks(work_directory, row_count):
    path = work_directory / f"timed-clicks-{row_count}.parquet"
    if not path.exists():
        frame = pl.scan_parquet(clicklog.ensure_file(work_directory, row_count, "parquet"))
        frame.with_row_index("user").with_columns(time=1.7e9 + pl.col("user") / 1000).sink_parquet(path)
    return path


def _measure_speed(options):
    row_count, directory = int(10_000_000 * options.scale), options.work_directory
    clicks = {suffix: clicklog.ensure_file(directory, row_count, suffix) for suffix in ("csv", "vw")}
    timed, fraud = _write_timed_clicks(directory, row_count), options.data_directory / "fraud"
    fraud_input = (
        fraud / "transactions.parquet",
        FRAUD | FRAUD_AGGREGATES,
        "--labels",
        fraud / "chargebacks.parquet",
    )
    unkeyed = {"data.time": "time", "data.ignore": "user"}

    def measure_round():
        baseline = measure_vowpal_wabbit("clicks, Vowpal Wabbit text", row_count, clicks["vw"])
        yield {
            "run": baseline["run"],
            "seconds": row_count / baseline["events/s"],
            "peak MB": baseline["peak MB"],
        }
        yield _measure_command("clicks, boosted", options, clicks["csv"], BOOSTED)
        yield _measure_command("clicks with times", options, timed, unkeyed)
        yield _measure_command(
            "the same with two keys", options, timed, unkeyed | {"aggregates.keys": "c20,c26"}
        )
        backtest = measure_command([sys.executable, "-m", "benchmarks.fraud_backtest", fraud])
        yield {
            "run": "fraud, pandas and LightGBM",
            "seconds": backtest.seconds,
            "peak MB": backtest.peak_mb,
            "result": backtest.output.strip(),
        }
        yield _measure_command("fraud, default model", options, *fraud_input)
        yield _measure_command("fraud, boosted", options, *fraud_input, "--set=model.kind=boosted")

    many_keys = unkeyed | {"aggregates.keys": "user", "aggregates.max_keys": row_count + 1}
    return [
        *measure_medians(measure_round),
        _measure_command(f"{row_count:,} keys", options, timed, many_keys),
    ]


def run_benchmark(options):
    if options.data_directory is None:
        raise SystemExit("The boosting benchmark requires --data.")
    variants = {"raw columns": {}, "aggregates": FRAUD_AGGREGATES, "boosted": FRAUD_AGGREGATES | BOOSTED}
    print_table(f"Fraud, last {EVALUATED_DAYS} days", list(measure_fraud(options, variants)))
    variants = {
        "no early learning": {"labels.early_learning": False},
        "default": {},
        "aggregates": FLIGHT_AGGREGATES,
    }
    print_table(
        "Flights", list(measure_flights(options, variants | {"boosted": FLIGHT_AGGREGATES | BOOSTED}))
    )
    results = list(measure_streams(options))
    mean = {
        "stream": "geometric mean",
        "ratio": statistics.geometric_mean(result["ratio"] for result in results),
    }
    print_table("Log loss with delayed labels", [*results, mean])
    print_table("Spam", [{"seed": seed, "test error": measure_spam(options, seed)} for seed in range(5)])
    print_table("Whole processes", _measure_speed(options))
