"""The estimators, compared with River's logistic regression and scikit-learn's SGDClassifier.

Each pair runs in alternation in one process, on events that are already in memory, and the fastest of three
repeats is reported. A repeat ends with a prediction, which flushes any buffered events.
"""

import math
import time

import numpy as np
import pyarrow as pa
from river import linear_model, preprocessing
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss

import tidemill
from benchmarks import clicklog
from benchmarks.common import print_table

_REPEAT_COUNT = 3
_HOLDOUT_ROWS = 2000


def _generate_clicks(row_count):
    table = pa.Table.from_batches(clicklog.generate_batches(row_count + _HOLDOUT_ROWS))
    return table.drop_columns("label"), table["label"].to_numpy()


def _generate_numeric_data(row_count, column_count):
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count + _HOLDOUT_ROWS, column_count))
    margins = X @ random.normal(0, 2 / math.sqrt(column_count), column_count)
    return X, (margins + random.logistic(size=len(X)) > 0).astype(int)


def _encode_one_hot(event):
    """Return the baselines' features: an indicator for each category, and the logarithm of each count."""
    counts = {name: math.log1p(event[name]) for name in clicklog.COUNT_COLUMNS if event[name] is not None}
    return counts | {f"{name}={event[name]}": 1.0 for name in clicklog.CATEGORY_COLUMNS}


def _create_linear_classifier():
    return tidemill.Classifier(numeric="linear")


def _compare_trainers(train_tidemill, train_baseline, labels):
    """Time two functions that train on all but the holdout and return a function that predicts it."""
    seconds, losses = {train_tidemill: math.inf, train_baseline: math.inf}, {}
    for _ in range(_REPEAT_COUNT):
        for train_model in seconds:
            start_time = time.perf_counter()
            predict_holdout = train_model()
            seconds[train_model] = min(seconds[train_model], time.perf_counter() - start_time)
            losses[train_model] = log_loss(labels[-_HOLDOUT_ROWS:], predict_holdout())
    event_count = len(labels) - _HOLDOUT_ROWS
    return {
        "tidemill, events/s": event_count / seconds[train_tidemill],
        "baseline, events/s": event_count / seconds[train_baseline],
        "ratio": seconds[train_baseline] / seconds[train_tidemill],
        "tidemill, log loss": losses[train_tidemill],
        "baseline, log loss": losses[train_baseline],
    }


def _create_event_trainer(create_model, events, labels, predict_first):
    examples = list(zip(events[:-_HOLDOUT_ROWS], map(bool, labels), strict=False))

    def train_model():
        model = create_model()
        for event, label in examples:
            if predict_first:
                model.predict_proba_one(event)
            model.learn_one(event, label)
        model.predict_proba_one(events[0])
        return lambda: [model.predict_proba_one(event)[True] for event in events[-_HOLDOUT_ROWS:]]

    return train_model


def _create_batch_trainer(create_model, X, labels, batch_size, transform=lambda batch: batch):
    X_train, y_train = X[:-_HOLDOUT_ROWS], labels[:-_HOLDOUT_ROWS]
    starts = range(0, len(y_train), batch_size)
    batches = [(X_train[start : start + batch_size], y_train[start : start + batch_size]) for start in starts]

    def train_model():
        model = create_model()
        for batch, batch_labels in batches:
            model.partial_fit(transform(batch), batch_labels, classes=[0, 1])
        model.predict_proba(transform(X[:1]))
        return lambda: model.predict_proba(transform(X[-_HOLDOUT_ROWS:]))[:, 1]

    return train_model


def _measure_single_events(row_count):
    def create_scaled_model():
        return preprocessing.StandardScaler() | linear_model.LogisticRegression()

    table, click_labels = _generate_clicks(row_count)
    clicks, (X, y) = table.to_pylist(), _generate_numeric_data(row_count, 10)
    numbers = [{f"x{index}": value for index, value in enumerate(row)} for row in X.tolist()]
    one_hot = list(map(_encode_one_hot, clicks))
    cases = [
        ("click log", "precomputed one-hot", clicks, one_hot, click_labels, linear_model.LogisticRegression),
        ("10 numbers", "no preprocessing", numbers, numbers, y, linear_model.LogisticRegression),
        ("10 numbers", "after StandardScaler", numbers, numbers, y, create_scaled_model),
    ]
    for data_name, baseline_name, events, baseline_events, labels, create_baseline in cases:
        for predict_first in (False, True):
            metrics = _compare_trainers(
                _create_event_trainer(tidemill.Classifier, events, labels, predict_first),
                _create_event_trainer(create_baseline, baseline_events, labels, predict_first),
                labels,
            )
            loop_name = "predict, learn" if predict_first else "learn"
            yield {"events": data_name, "River": baseline_name, "loop": loop_name, **metrics}


def _measure_batches(row_count):
    def create_baseline():
        return SGDClassifier("log_loss", learning_rate="constant", eta0=0.01, alpha=1e-7, shuffle=False)

    table, click_labels = _generate_clicks(row_count)
    hasher, frame, (X, y) = FeatureHasher(2**20), table.to_pandas(), _generate_numeric_data(row_count, 39)
    one_hot = list(map(_encode_one_hot, table.to_pylist()))
    hashed = hasher.transform(one_hot)
    cases = [
        (
            "click log, data frame",
            "one-hot dicts, hashing timed",
            frame,
            (one_hot, hasher.transform),
            click_labels,
        ),
        ("click log, data frame", "precomputed hashed matrix", frame, (hashed,), click_labels),
        ("click log, hashed matrix", "identical", hashed, (hashed,), click_labels),
        ("39 numbers, array", "identical", X, (X,), y),
    ]
    for input_name, baseline_name, inputs, (baseline_inputs, *transform), labels in cases:
        for batch_size in (100, 1000, 100_000):
            end = min(len(labels), 300 * batch_size + _HOLDOUT_ROWS)
            # Arrays and matrices are compared on the same linear terms, and data frames on the defaults.
            create_model = _create_linear_classifier if baseline_name == "identical" else tidemill.Classifier
            metrics = _compare_trainers(
                _create_batch_trainer(create_model, inputs[:end], labels[:end], batch_size),
                _create_batch_trainer(
                    create_baseline, baseline_inputs[:end], labels[:end], batch_size, *transform
                ),
                labels[:end],
            )
            yield {
                "tidemill input": input_name,
                "baseline input": baseline_name,
                "batch size": batch_size,
                **metrics,
            }


def run_benchmark(options):
    results = list(_measure_single_events(int(100_000 * options.scale)))
    print_table("Single events, compared with River's LogisticRegression", results)
    results = list(_measure_batches(int(200_000 * options.scale)))
    print_table("partial_fit, compared with SGDClassifier", results)
