"""Runs with a sensitive column of each kind. This uses only the public interface, as `scenarios` does."""

import json
import random

import tidemill
from tests.compatibility.scenarios import START_TIME, format_set_options, run_cli

SENSITIVE = ["email", "contacts", "salary", "note", "born", "aliases"]
SETTINGS = {"data.sensitive": SENSITIVE, "features.bits": 10, "sample.size": 50}
LATE_LABEL_SETTINGS = {"data.id": "id", "data.time": "time", "labels.window": "300s", "labels.default": 0}
EVENT_COUNT = 1500
SALARIES = [73_519_246 + 1_000_003 * person for person in range(12)]
PLANTED_TEXT = ["planted", "1984-0"]
"""Every sensitive string contains one of these."""


def generate_events(start, stop):
    events = []
    for row_index in range(start, stop):
        uniform = random.Random(row_index).random
        person, x = int(uniform() * len(SALARIES)), round(uniform(), 3)
        events.append(
            {
                "id": f"e{row_index}",
                "time": START_TIME + row_index,
                "x": x,
                "user": {"Email": f"planted{person}@example.org", "plan": "ab"[row_index % 2]},
                "contacts": {f"Planted{person % 5}@example.org": 1 + row_index % 3},
                "salary": SALARIES[person] if row_index % 10 else None,
                "note": f"a note about planted{person}" if row_index % 7 else "planted",
                "born": f"1984-0{1 + person % 9}-1{person % 7}",
                "aliases": [f"planted{person}", "NA", "planted"][: row_index % 4],
                "y": int(x + 0.4 * (person % 3) + uniform() > 1.4),
            }
        )
    return events


def write_json_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def select_labels(events):
    return [{"id": event["id"], "time": event["time"] + 5, "y": 1} for event in events if event["y"] == 1]


def write_inputs(directory, stop):
    events = generate_events(0, stop)
    labels = write_json_lines(directory / "labels.jsonl", select_labels(events))
    return write_json_lines(directory / "events.jsonl", events), labels


def write_runs(directory):
    """Write a replay with late labels, a path, and a replay whose id and kept column are sensitive."""
    events, labels = write_inputs(directory, EVENT_COUNT)
    tidemill.replay(
        events, out=directory / "run", label="y", labels=labels, settings=SETTINGS | LATE_LABEL_SETTINGS
    )
    options = format_set_options(
        SETTINGS | {"data.ignore": ["id", "time"], "path.count": 10, "path.folds": 0}
    )
    run_cli("path", events, "--label", "y", "--out", directory / "path", *options)
    conflicting = {"data.id": "id", "data.keep": ["x", "born"], "data.sensitive": [*SENSITIVE, "id"]}
    tidemill.replay(events, out=directory / "conflicting", label="y", settings=SETTINGS | conflicting)
    events.unlink()
    labels.unlink()


def predict_probes(directory):
    probes = generate_events(-40, 0)
    names = ("run", "path", "conflicting")
    return {name: tidemill.load(directory / name).predict(probes).tolist() for name in names}
