"""A Kafka run stored by the release must recover from its journal and resume as it did."""

import json

from tests.compatibility.kafka_scenario import resume_kafka_run
from tests.compatibility.scenarios import assert_resumed_matches, extract_fixture


def test_stored_kafka_run_recovers_and_resumes_as_the_release_did(broker, tmp_path):
    expected = extract_fixture("kafka", tmp_path)
    entries = [
        json.loads(value) for _, value in json.loads((tmp_path / "topics.json").read_text())["journal"]
    ]
    commands = [command for entry in entries for command in entry.get("controls", ())]
    assert {command["kind"] for command in commands} == {"skip", "pause", "resume"}
    assert expected["resumed"]["recovered_summary"]["challengers"]["refit"]["skipped"] > 0
    assert_resumed_matches(resume_kafka_run(broker.address, tmp_path), expected["resumed"])
