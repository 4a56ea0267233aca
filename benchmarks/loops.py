"""Baseline Python loops that call River, Vowpal Wabbit and scikit-learn.

`python -m benchmarks.loops LIBRARY FILE` runs one over JSON lines, and prints its events/s and log loss.
"""

import math
import sys
import time
from pathlib import Path

import orjson

_SKLEARN_BATCH_SIZE = 1000


def _encode_features(event):
    """One-hot encode categories, and log-scale counts, on which plain gradient descent otherwise diverges."""
    return {
        f"{name}={value}" if type(value) is str else name: 1.0 if type(value) is str else math.log1p(value)
        for name, value in event.items()
        if value is not None and name != "id"
    }


def _create_vowpal_wabbit_learner():
    from vowpalwabbit import Workspace

    model = Workspace("--loss_function logistic --link logistic -b 22 --quiet")

    def process_event(event):
        label = 2 * event.pop("label") - 1
        features = " ".join(
            [
                f"{name}={value}" if type(value) is str else f"{name}:{value}"
                for name, value in event.items()
                if value is not None and name != "id"
            ]
        )
        example = model.parse(f"{label} | {features}")
        model.learn(example)
        prediction = example.get_simplelabel_prediction()
        model.finish_example(example)
        return prediction

    return process_event


def _create_river_learner():
    from river import linear_model

    model = linear_model.LogisticRegression()

    def process_event(event):
        label = event.pop("label")
        features = _encode_features(event)
        prediction = model.predict_proba_one(features)[True]
        model.learn_one(features, bool(label))
        return prediction

    return process_event


LEARNER_FACTORIES = {"vowpalwabbit": _create_vowpal_wabbit_learner, "river": _create_river_learner}
"""Each returns a function that takes a labelled event, predicts, learns and returns the prediction."""


def _create_per_event_learner(library):
    process_event = LEARNER_FACTORIES[library]()
    return lambda events: [process_event(event) for event in events]


def _create_sklearn_learner():
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.linear_model import SGDClassifier

    hasher = FeatureHasher(2**22)
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.003)

    def process_batch(events):
        labels = [event.pop("label") for event in events]
        matrix = hasher.transform(map(_encode_features, events))
        predictions = model.predict_proba(matrix)[:, 1] if hasattr(model, "coef_") else [0.5] * len(labels)
        model.partial_fit(matrix, labels, classes=[0, 1])
        return predictions

    return process_batch


def main(library, path):
    process_batch = _create_sklearn_learner() if library == "sklearn" else _create_per_event_learner(library)
    batch_size = _SKLEARN_BATCH_SIZE if library == "sklearn" else 100
    start_time, total_loss = time.perf_counter(), 0.0
    lines = Path(path).read_bytes().splitlines()
    for start in range(0, len(lines), batch_size):
        events = [orjson.loads(line) for line in lines[start : start + batch_size]]
        labels = [event["label"] for event in events]
        for label, prediction in zip(labels, process_batch(events), strict=True):
            total_loss -= math.log(max(prediction if label else 1 - prediction, 1e-7))
    print(len(lines) / (time.perf_counter() - start_time), total_loss / len(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
