"""Writes the fixtures with the code of a release. Format 1 was written by commit 634c607.

    git worktree add /tmp/release 634c607
    export PYTHONPATH=/tmp/release/stream:/tmp/release/models
    python -m tests.compatibility.generate_fixtures [NAME...]

Each fixture is an archive of the stored data and `expected.json`, the release's results for that data.
Snapshots record the absolute paths of their inputs, so the runs are written under `--work-directory`.
Never regenerate a fixture with newer code: for a new format, add a directory of fixtures.
"""

import argparse
import json
import os
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import tidemill
from tests.broker import Broker
from tests.compatibility import kafka_scenario, scenarios, sensitive_scenario
from tests.compatibility.kafka_scenario import EVENT_TOPIC, KAFKA_SCENARIO
from tests.compatibility.scenarios import ESTIMATOR_LABELS, PATH_SCENARIO, REPLAY_SCENARIOS


def write_replay(name, directory):
    scenarios.replay_scenario(REPLAY_SCENARIOS[name], directory, resume=False)
    if name == "rollback":
        scenarios.run_cli("rollback", directory / "run", 1000)


def write_path(directory):
    events = scenarios.generate_events(0, PATH_SCENARIO.row_count)
    input_path = scenarios.write_csv(directory / "events.csv", events)
    options = scenarios.format_set_options(PATH_SCENARIO.get_settings())
    scenarios.run_cli("path", input_path, "--label", "clicked", "--out", directory / "run", *options)


def write_estimators(directory):
    estimators = {
        "binary": tidemill.Classifier(bits=9, text=["title"], crosses=[("site", "age")]),
        "softmax": tidemill.Classifier(bits=9, settings={"model.max_classes": 4}),
        "regressor": tidemill.Regressor(bits=9, l1=0.001),
    }
    for name, estimator in estimators.items():
        scenarios.train_estimator(estimator, ESTIMATOR_LABELS[name], 0, 600)
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(estimator))


def write_kafka_run(directory):
    """Keep the run directory as it was after 600 events, and the topics as they were after 1,600."""
    with tempfile.TemporaryDirectory() as temporary, Broker(Path(temporary, "broker")) as broker:
        address, run_directory = broker.address, directory / "run"
        topic_id = kafka_scenario.create_topic(address, EVENT_TOPIC)
        kafka_scenario.produce_events(address, 0, 600)
        kafka_scenario.run_until_idle(address, directory, KAFKA_SCENARIO.get_settings())
        backup = shutil.copytree(run_directory, Path(temporary, "backup"))
        for command, start, stop in (("pause", 600, 800), ("resume", 800, 1600)):
            scenarios.run_cli(command, run_directory)
            kafka_scenario.produce_events(address, start, stop)
            kafka_scenario.run_until_idle(address, directory)
        shutil.rmtree(run_directory)
        shutil.copytree(backup, run_directory)
        run_id = json.loads((run_directory / "run.json").read_text())["id"]
        journal_topic = f"{EVENT_TOPIC}.journal.{run_id}"
        topics = {
            "event_topic_id": topic_id,
            "events": kafka_scenario.consume_messages(address, EVENT_TOPIC),
            "journal_topic": journal_topic,
            "journal": kafka_scenario.consume_messages(address, journal_topic),
        }
    (directory / "topics.json").write_text(json.dumps(topics))


def record_results(name, directory):
    """Return the results that the tests compare, computed from the stored data in `directory`."""
    if name == "estimators":
        return {estimator: scenarios.resume_estimator(estimator, directory) for estimator in ESTIMATOR_LABELS}
    if name == "sensitive":
        return sensitive_scenario.predict_probes(directory)
    results = {"inspect": scenarios.inspect_run(directory), "probes": scenarios.predict_probes(directory)}
    if name == "kafka":
        with Broker(directory / "broker") as broker:
            results["resumed"] = kafka_scenario.resume_kafka_run(broker.address, directory)
    elif name in REPLAY_SCENARIOS:
        results["resumed"] = scenarios.resume_replay(REPLAY_SCENARIOS[name], directory)
    return results


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


WRITERS = {
    "path": write_path,
    "estimators": write_estimators,
    "kafka": write_kafka_run,
    "sensitive": sensitive_scenario.write_runs,
}


def generate_fixture(name, directory):
    directory.mkdir(parents=True)
    if name in WRITERS:
        WRITERS[name](directory)
    else:
        write_replay(name, directory)
    for input_path in directory.glob("*.csv"):
        input_path.unlink()
    with tempfile.TemporaryDirectory() as temporary:
        results = record_results(name, shutil.copytree(directory, Path(temporary, name)))
    (directory / "expected.json").write_text(json.dumps(results))
    with tarfile.open(scenarios.FIXTURE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=clear_owner)
    shutil.rmtree(directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*REPLAY_SCENARIOS, *WRITERS])
    parser.add_argument("--work-directory", type=Path, default=Path("/data/tidemill"))
    arguments = parser.parse_args()
    os.environ["TIDEMILL_TRUST_PICKLE"] = "1"
    for name in arguments.names:
        generate_fixture(name, arguments.work_directory / name)
        print(f"Wrote {name} with {Path(tidemill.__file__).parent}", flush=True)


if __name__ == "__main__":
    main()
