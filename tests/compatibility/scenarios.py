"""The inputs and settings of the fixtures, and the results that are recorded for each.

The generator runs this module on the released code and the tests run it on the current code, so it uses only
tidemill's public interface.
"""

import csv
import json
import math
import pickle
import random
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

import tidemill

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format-1"
START_TIME = 1_700_000_000
SITES = ("north", "south", "east", "west", "central")
WORDS = ("red", "green", "blue", "cheap", "new", "shoes", "hat")
LABEL_COLUMNS = ("clicked", "amount", "color")
BASE_SETTINGS = {
    "data.id": "id",
    "data.time": "time",
    "data.text": ["title"],
    "features.bits": 9,
    "sample.size": 50,
    "evaluation.window": 200,
    "drift.enabled": False,
}
INSPECT_KEYS = (
    "model_version",
    "waiting_requests",
    "metrics",
    "columns",
    "nonzeros",
    "features",
    "survivors",
)


class Scenario(NamedTuple):
    """A replay of `row_count` events that is resumed with `resume_row_count` more."""

    settings: dict
    label: str = "clicked"
    row_count: int = 1500
    resume_row_count: int = 300
    workers: int | None = None

    @property
    def has_late_labels(self):
        return "labels.window" in self.settings

    def get_settings(self):
        ignored_columns = [name for name in LABEL_COLUMNS if name != self.label]
        return BASE_SETTINGS | {"data.ignore": ignored_columns} | self.settings


DRIFT_SETTINGS = {"drift.enabled": True, "drift.window": 400, "drift.watched": 1.0}
REPLAY_SCENARIOS = {
    # `price` shifts at DRIFT_START_ROW, so an incident is open in the snapshot and closes after the resume.
    "default": Scenario(DRIFT_SETTINGS, row_count=9000, resume_row_count=4000),
    # Enough events are pending for a spill file, and the resume trains on all of them.
    "late-labels": Scenario(
        {"labels.window": "5000s", "labels.default": 0}, row_count=6500, resume_row_count=5200
    ),
    "challengers": Scenario(
        {
            "sample.size": 200,
            "path.count": 5,
            "path.folds": 2,
            "challengers.ridge.l2": 0.01,
            "challengers.ridge.promote": True,
            "challengers.refit.kind": "path",
            "challengers.refit.refit_every": 800,
            "challengers.bayes.kind": "sklearn",
            "challengers.bayes.class": "sklearn.naive_bayes.GaussianNB",
            "challengers.bayes.inputs": 16,
        }
    ),
    "lasso": Scenario({"model.l1": [0.0001, 0.01], "model.l2": 0.001}),
    "error-bars": Scenario(
        {"model.kind": "linear", "model.error_bars": "bootstrap", "model.replicas": 3}, label="amount"
    ),
    "fm": Scenario({"model.kind": "fm", "model.factors": 2, "sampler.kind": "local"}),
    "softmax": Scenario({"model.kind": "softmax", "model.max_classes": 4}, label="color"),
    "rollback": Scenario({"engine.snapshot_every": 1000}),
    "workers": Scenario(DRIFT_SETTINGS, row_count=5000, resume_row_count=2500, workers=2),
}
PATH_SCENARIO = Scenario({"path.count": 10, "path.folds": 3, "path.terms": "additive"}, row_count=600)
ESTIMATOR_LABELS = {"binary": "clicked", "softmax": "color", "regressor": "amount"}
DRIFT_START_ROW = 7000
ROUNDING_TOLERANCE = 1e-5
FROZEN_RESULT_KEYS = {"probes", "recovered_probes", "predict", "predict_proba", "top_features"}
RECORDED_ROW_COUNT = 1000


def generate_event(row_index):
    """Return the event at `row_index`. `Random.random` is reproducible across Python versions."""
    uniform = random.Random(row_index).random
    price = round(uniform() + uniform() + uniform() + 1.5 * (row_index >= DRIFT_START_ROW), 2)
    site_index = int(uniform() * len(SITES))
    score = price - 0.4 * site_index + 2 * uniform()
    return {
        "id": f"e{row_index}",
        "time": START_TIME + row_index,
        "price": price,
        "age": int(18 + 60 * uniform()) if uniform() > 0.1 else None,
        "site": SITES[site_index],
        "title": " ".join(WORDS[int(uniform() * len(WORDS))] for _ in range(2)),
        "clicked": int(score > 2.2),
        "amount": round(10 * score, 1),
        "color": WORDS[(score > 1.2) + (score > 2.2)],
    }


def generate_events(start, stop):
    return [generate_event(row_index) for row_index in range(start, stop)]


def select_features(events):
    return [{name: event[name] for name in ("price", "age", "site", "title")} for event in events]


PROBE_EVENTS = [*select_features(generate_events(-40, 0)), {"price": 1e4, "site": "unseen"}, {"age": 30}]


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    return path


def write_labels(path, start, stop):
    """Write the positive labels whose arrival time falls in rows `start` to `stop`."""
    labels = [
        {"id": event["id"], "time": event["time"] + row_index * 37 % 900, "clicked": 1}
        for row_index, event in enumerate(generate_events(0, stop))
        if event["clicked"]
    ]
    arrived = [label for label in labels if start <= label["time"] - START_TIME < stop]
    return write_csv(path, sorted(arrived, key=lambda label: label["time"]))


def replay_scenario(scenario, directory, *, resume):
    """Write the inputs to `directory` and replay them into `directory/run`. Return the summary."""
    row_ranges = [(0, scenario.row_count)]
    if resume:
        row_ranges.append((scenario.row_count, scenario.row_count + scenario.resume_row_count))
    event_paths = [write_csv(directory / f"events-{a}.csv", generate_events(a, b)) for a, b in row_ranges]
    label_paths = None
    if scenario.has_late_labels:
        label_paths = [write_labels(directory / f"labels-{a}.csv", a, b) for a, b in row_ranges]
    return tidemill.replay(
        event_paths,
        out=directory / "run",
        label=scenario.label,
        labels=label_paths,
        settings=None if resume else scenario.get_settings(),
        workers=scenario.workers,
    )


def run_cli(*arguments):
    """Run `python -m tidemill` with `arguments` and return its standard output."""
    command = [sys.executable, "-m", "tidemill", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def format_set_options(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def inspect_run(directory):
    inspection = json.loads(run_cli("inspect", directory / "run", "--json"))
    return {key: inspection[key] for key in INSPECT_KEYS}


def predict_probes(directory):
    columns = tidemill.load(directory / "run").predict_columns(PROBE_EVENTS)
    return {name: column.tolist() for name, column in columns.items()}


def resume_replay(scenario, directory):
    """Resume `directory/run` with more events and return its outputs, with the last rows of each table."""
    results = {"summary": replay_scenario(scenario, directory, resume=True)}
    for name in ("predictions", "outcomes") if scenario.has_late_labels else ("predictions",):
        table = pq.read_table(directory / "run" / name)
        columns = table.slice(max(0, len(table) - RECORDED_ROW_COUNT)).to_pydict()
        results[name] = json.loads(json.dumps(columns, default=str))  # Timestamps become text.
        results[f"{name}_row_count"] = len(table)
    drift_path = directory / "run" / "drift.jsonl"
    drift_lines = drift_path.read_text().splitlines() if drift_path.exists() else []
    incidents = [json.loads(line) for line in drift_lines]
    for incident in incidents:
        del incident["message"]  # Its wording may change.
    return results | {"incidents": incidents, "probes": predict_probes(directory)}


def train_estimator(estimator, label, start, stop):
    """Train on rows `start` to `stop`: in one batch, except for the last 20, which use `learn_one`."""
    events = generate_events(start, stop)
    features, labels = select_features(events), [event[label] for event in events]
    estimator.partial_fit(features[:-20], labels[:-20])
    for event, value in zip(features[-20:], labels[-20:], strict=True):
        estimator.learn_one(event, value)
    return estimator


def predict_with_estimator(estimator):
    results = {
        "predict": estimator.predict(PROBE_EVENTS).tolist(),
        "predict_one": estimator.predict_one(PROBE_EVENTS[0]),
        "top_features": estimator.heaviest(5),
    }
    if isinstance(estimator, tidemill.Classifier):
        results["classes"] = estimator.classes_.tolist()
        results["predict_proba"] = estimator.predict_proba(PROBE_EVENTS).tolist()
    return results


def resume_estimator(name, directory):
    """Unpickle `directory/NAME.pickle` and return its predictions before and after more training."""
    estimator = pickle.loads((directory / f"{name}.pickle").read_bytes())
    loaded = predict_with_estimator(estimator)
    train_estimator(estimator, ESTIMATOR_LABELS[name], 600, 900)
    return {"loaded": loaded, "resumed": predict_with_estimator(estimator)}


def extract_fixture(name, directory):
    """Extract the fixture `name` into `directory` and return the results that the release recorded."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "expected.json").read_text())


def assert_resumed_matches(actual, expected):
    """Like `assert_matches`, for a model that has learned again and so has a mixture for frozen scoring.

    Its frozen predictions only have to be near those of the release. Live predictions must be equal
    up to float32 rounding, which differs because the weight updates use fused multiply-add.
    """
    exact = {key: value for key, value in expected.items() if key not in FROZEN_RESULT_KEYS}
    assert_matches(actual, exact, tolerance=ROUNDING_TOLERANCE)
    for key in FROZEN_RESULT_KEYS & expected.keys():
        values = [results[key] for results in (actual, expected)]
        if key == "top_features":  # Features of similar importance may change order.
            values = [[feature["importance"] for feature in features] for features in values]
        pairs = list(zip(*map(_list_floats, values), strict=True))
        error = sum(abs(value - expected_value) for value, expected_value in pairs)
        assert error <= 0.15 * sum(abs(expected_value) for _, expected_value in pairs), key


def _list_floats(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in _list_floats(item)]
    return [value] if isinstance(value, float) else []


def assert_matches(actual, expected, path="result", tolerance=0):
    """Assert equality, except that a dict in `actual` may have keys that the release did not write.

    Floats may differ by the relative `tolerance`.
    """
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"{path} lacks {expected.keys() - actual.keys()}"
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}.{key}", tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, expected {len(expected)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]", tolerance)
    elif isinstance(expected, float) and tolerance:
        assert math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance / 100), (
            f"{path} is {actual}, expected {expected}"
        )
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"
