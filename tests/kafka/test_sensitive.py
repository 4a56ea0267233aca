"""No value of a sensitive column is in an output topic, the journal or the run directory."""

import dataclasses
import json

from tests.compatibility.sensitive_scenario import generate_events, select_labels
from tests.kafka import topics
from tests.sensitive.support import (
    SENSITIVE_SETTING,
    WINDOW_SETTINGS,
    find_leaking_files,
    find_planted_values,
)


def test_run_with_late_labels_writes_no_value(live, caplog):
    run = live.derive_run("run", SENSITIVE_SETTING, *WINDOW_SETTINGS)
    run = dataclasses.replace(run, label_topic=f"{live.topic}-labels")
    events = generate_events(0, 6000)
    topics.write_values(run.broker, run.label_topic, select_labels(events))
    run.write([json.dumps(events[0])[:-9].encode(), events[0] | {"time": "invalid"}, *events[:5500]])
    run.run()
    run.write(events[5500:])
    summary = run.run()
    assert (summary["learned"], summary["rejected"], summary["labels"]["pending"]) == (1000, 2, 5000)
    names = [name for name in topics.get_partition_counts(run.broker) if name.startswith(f"{run.topic}.")]
    assert any(".journal." in name for name in names)
    for name in names:
        messages = topics.read_messages(run.broker, name)
        assert not find_planted_values(b" ".join((item.key() or b"") + item.value() for item in messages)), (
            name
        )
    assert not find_leaking_files(run.output_directory)
    assert not find_planted_values(caplog.text)
