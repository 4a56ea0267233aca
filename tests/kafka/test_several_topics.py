"""A run with more than one `--topic`."""

import dataclasses
import shutil

from tests.kafka import topics
from tests.kafka.support import generate_records, index_by_id, run_cli
from tidemill.store.snapshots import SnapshotStore


def test_each_event_of_two_topics_is_predicted_once_across_a_recovery(live, client):
    rows, other_topic = generate_records(120), f"{live.topic}-other"
    both = dataclasses.replace(live, topic=[live.topic, other_topic])
    live.write(rows[:30])
    topics.write_values(live.broker, other_topic, [*rows[30:60], b"{bad"], partitions=3)
    both.run()
    shutil.copytree(live.output_directory, backup := live.output_directory.with_name("backup"))
    live.write(rows[60:90])
    topics.write_values(live.broker, other_topic, rows[90:], partitions=3)
    expected = both.run()
    recovered = dataclasses.replace(both, output_directory=backup).run()
    assert (recovered["learned"], recovered["log_loss"]) == (120, expected["log_loss"])
    predictions = live.read()
    assert sorted(index_by_id(predictions)) == list(range(120))
    locations = {
        int(record["id"]): (record["topic"], record["partition"], record["offset"]) for record in predictions
    }
    assert (locations[61], locations[35]) == ((live.topic, 0, 31), (other_topic, 2, 1))
    assert [(record["topic"], record["partition"]) for record in live.read("rejected")] == [(other_topic, 0)]


def test_a_take_over_adds_a_topic_and_repeats_nothing(live):
    rows, other_topic, successor = (
        generate_records(90),
        f"{live.topic}-other",
        live.derive_run("successor", "kafka.take_over=true"),
    )
    live.write(rows[:30], partitions=2)
    live.run()
    live.write(rows[30:60], partitions=2)
    topics.write_values(live.broker, other_topic, rows[60:])
    options = ("--topic", other_topic, "--from", live.output_directory, "--until-idle", "0")
    result = run_cli(*successor.build_arguments(*options))
    assert result.returncode == 0, result.stderr
    assert sorted(index_by_id(live.read())) == list(range(90))
    assert SnapshotStore(successor.output_directory).list_headers()[-1].version == 90
