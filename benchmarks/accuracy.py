"""One-pass log loss on real streams, compared with eight configurations of Vowpal Wabbit and River.

`--data` is a directory with `streams/*.csv.gz`, each with a 0/1 column `label`. The baselines' losses are
cached in the `--work` directory, since computing them takes minutes.
"""

import json
import pickle
import statistics

import numpy as np
import polars as pl

import tidemill
from benchmarks.common import VOWPAL_WABBIT, measure_command, measure_replay, print_table

LABEL_DELAY_ROWS = FROZEN_ROWS = 1000
VOWPAL_WABBIT_SETTINGS = ["", "--coin", "--ftrl", "-l 0.1", "-l 2", "-l 8"]


def compute_log_loss(labels, predictions):
    return float(-np.log(np.maximum(np.where(labels, predictions, 1 - predictions), 1e-7)).mean())


def _predict_with_vowpal_wabbit(frame, release_rows, work_directory):
    """Each row is written twice: unlabelled for prediction, and labelled after its `release_rows`."""
    tokens = [
        pl.format(
            f"f{index}:{{}}" if column.dtype.is_numeric() else f"f{index}={{}}", column.name
        ).str.replace_all(r"[ |]", "_")
        for index, column in enumerate(frame.drop("label"))
    ]
    expression = pl.concat_str([pl.lit("|"), *tokens], separator=" ", ignore_nulls=True)
    unlabelled_lines = frame.select(expression).to_series()
    labelled_lines = (frame["label"] * 2 - 1).cast(str) + " " + unlabelled_lines
    order = np.argsort(np.concatenate([np.arange(len(frame)), release_rows]), kind="stable")
    input_path, scores_path = work_directory / "stream.vw", work_directory / "scores.txt"
    input_path.write_text("\n".join(pl.concat([unlabelled_lines, labelled_lines]).gather(order)) + "\n")
    for setting in VOWPAL_WABBIT_SETTINGS:
        arguments = ["--loss_function", "logistic", "--link", "logistic", "-b", 22, *setting.split()]
        measure_command([*VOWPAL_WABBIT, "-d", input_path, "-p", scores_path, *arguments])
        yield f"VW {setting or 'default'}", np.loadtxt(scores_path)[order < len(frame)]


def _predict_with_river(frame, delay_rows):
    """Numeric columns are standardised, and categorical columns are one-hot encoded."""
    from river import linear_model, optim, preprocessing

    models = {
        "River default": linear_model.LogisticRegression(),
        "River AdaGrad": linear_model.LogisticRegression(optim.AdaGrad(0.1)),
    }
    scaler, pending_examples, predictions = preprocessing.StandardScaler(), {}, []
    for row_index, event in enumerate(frame.iter_rows(named=True)):
        label = bool(event.pop("label"))
        numbers = {name: value for name, value in event.items() if isinstance(value, int | float)}
        scaler.learn_one(numbers)
        features = scaler.transform_one(numbers)
        features |= {f"{name}={value}": 1.0 for name, value in event.items() if isinstance(value, str)}
        predictions.append([model.predict_proba_one(features)[True] for model in models.values()])
        pending_examples[row_index] = features, label
        if example := pending_examples.pop(row_index - delay_rows, None):
            for model in models.values():
                model.learn_one(*example)
    return zip(models, np.array(predictions).T, strict=True)


def write_delayed_stream(frame, delay_rows, work_directory):
    """Return the paths of the events and the labels, and the settings that delay learning by `delay_rows`."""
    # One row per second, so that `labels.window` in seconds equals `delay_rows`.
    events = frame.with_row_index("event_id").with_columns(event_time=pl.col("event_id") + 1_700_000_000)
    events_path, labels_path = work_directory / "events.parquet", work_directory / "labels.parquet"
    events.drop("label").write_parquet(events_path)
    events.select("event_id", "event_time", "label").write_parquet(labels_path)
    settings = {"data.id": "event_id", "data.time": "event_time", "labels.default": "skip"}
    return events_path, labels_path, settings | {"labels.window": f"{delay_rows}s"}


def _predict_with_tidemill(path, frame, delay_rows, work_directory):
    run_directory, arguments = work_directory / "accuracy", []
    if delay_rows:
        path, labels_path, settings = write_delayed_stream(frame, delay_rows, work_directory)
        arguments = ["--labels", labels_path, *(f"--set={key}={value}" for key, value in settings.items())]
    measure_replay([path], run_directory, *arguments)
    return pl.read_parquet(run_directory / "predictions")["prediction"].to_numpy()


def _compare_losses(path, delay_rows, work_directory):
    frame = pl.read_csv(path, infer_schema_length=None)
    labels = frame["label"].to_numpy()
    stream_name = path.name.split(".")[0]
    cache_path = work_directory / f"baselines-{stream_name}-{delay_rows}.json"
    if not cache_path.exists():
        baselines = [
            *_predict_with_vowpal_wabbit(frame, np.arange(len(frame)) + delay_rows, work_directory),
            *_predict_with_river(frame, delay_rows),
        ]
        losses = [(compute_log_loss(labels, predictions), name) for name, predictions in baselines]
        cache_path.write_text(json.dumps(losses))
    best_loss, best_name = min(json.loads(cache_path.read_text()))
    loss = compute_log_loss(labels, _predict_with_tidemill(path, frame, delay_rows, work_directory))
    return {
        "stream": stream_name,
        "tidemill": loss,
        "best baseline": best_loss,
        "baseline name": best_name,
        "ratio": loss / best_loss,
    }


def _predict_frozen(frame):
    """Score each block of `FROZEN_ROWS` after the first with a stored copy of the model from before it."""
    model, features, predictions = tidemill.Classifier(), frame.drop("label"), []
    for start in range(0, len(frame), FROZEN_ROWS):
        block = slice(start, start + FROZEN_ROWS)
        if start:
            predictions.append(pickle.loads(pickle.dumps(model)).predict_proba(features[block])[:, 1])
        model.partial_fit(features[block], frame["label"][block], classes=[0, 1])
    return np.concatenate(predictions)


def _compare_frozen_losses(path, work_directory):
    frame = pl.read_csv(path, infer_schema_length=None)
    labels, stream_name = frame["label"].to_numpy(), path.name.split(".")[0]
    block_starts = np.arange(len(frame)) // FROZEN_ROWS * FROZEN_ROWS
    cache_path = work_directory / f"baselines-{stream_name}-frozen.json"
    if not cache_path.exists():
        baselines = _predict_with_vowpal_wabbit(frame, block_starts + FROZEN_ROWS - 1, work_directory)
        losses = [(compute_log_loss(labels[FROZEN_ROWS:], p[FROZEN_ROWS:]), name) for name, p in baselines]
        cache_path.write_text(json.dumps(losses))
    best_loss, best_name = min(json.loads(cache_path.read_text()))
    base_rates = (np.cumsum(labels) - labels + 0.5) / np.arange(1, len(labels) + 1)
    loss = compute_log_loss(labels[FROZEN_ROWS:], _predict_frozen(frame))
    measure_replay([path], work_directory / "accuracy")
    return {
        "stream": stream_name,
        "tidemill": loss,
        "summary": tidemill.load(work_directory / "accuracy").summary()["frozen"]["log_loss"],
        "base rate": compute_log_loss(labels[FROZEN_ROWS:], base_rates[FROZEN_ROWS:]),
        "best baseline": best_loss,
        "baseline name": best_name,
        "ratio": loss / best_loss,
    }


def _print_results(title, results):
    median = {"stream": "median", "ratio": statistics.median(result["ratio"] for result in results)}
    print_table(title, [*results, median])


def run_benchmark(options):
    if options.data_directory is None:
        raise SystemExit("The accuracy benchmark requires --data.")
    paths = sorted(options.data_directory.glob("streams/*.csv.gz"))
    for delay_rows in (0, LABEL_DELAY_ROWS):
        results = [_compare_losses(path, delay_rows, options.work_directory) for path in paths]
        _print_results(f"Log loss with labels delayed by {delay_rows:,} rows", results)
    results = [_compare_frozen_losses(path, options.work_directory) for path in paths]
    _print_results(f"Log loss of models frozen for their next {FROZEN_ROWS:,} rows", results)
