"""`serve --topic` and `run` together, on a real broker."""

import json
import socket
import time

import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from sklearn.metrics import roc_auc_score

from tests.kafka import topics
from tests.kafka.support import LiveRun
from tests.serving.support import start_server
from tests.support import wait_until
from tidemill.runtime.changes import request_changes
from tidemill.serving import publisher
from tidemill.settings.operations import KafkaSettings

SETTINGS = (
    "labels.window=300s",
    "labels.default=0",
    "aggregates.keys=card",
    "aggregates.half_lives=1d",
    "engine.snapshot_every=1000",
)


def read_metrics(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_run_learns_and_evaluates_what_the_server_scored(broker, topic, tmp_path):
    random, start = np.random.default_rng(0), time.time() - 4000
    amounts = random.normal(size=3000).round(3)
    labels = random.random(3000) < 1 / (1 + np.exp(1 - 2 * amounts))
    events = [
        {"time": start + index, "amount": amount, "card": f"c{index % 50}"}
        for index, amount in enumerate(amounts.tolist())
    ]
    run = LiveRun(broker, topic, tmp_path / "run", SETTINGS, f"{topic}-labels")
    for name in (topic, run.label_topic):
        topics.create_topic(broker, name)
    run.run()
    with (
        start_server(run.output_directory, "--brokers", broker.address, "--topic", topic) as server,
        run.run_in_background() as future,
    ):
        scores = []
        for first in range(0, 3000, 500):
            response = server.predict(events[first : first + 500])
            scores += response["predictions"]
            records = [
                {"id": event_id, "time": start + index + 10, "y": 1}
                for index, event_id in enumerate(response["ids"], first)
                if labels[index]
            ]
            topics.write_values(broker, run.label_topic, records)
            run.wait_for_predictions(first + 500, future)
            wait_until(lambda first=first: first < 1000 or server.get_model_version())

        def get_served_count():
            event_id = server.predict([{"amount": 0, "card": "stolen"}])["ids"][0]
            published = wait_until(
                lambda: [row for row in topics.read_values(broker, topic) if row["id"] == event_id]
            )
            assert published[0]["served_model_version"] > 0
            return published[0]["card:count_1d"]

        wait_until(lambda: run.summary()["events"] == 3000)
        served = run.summary()["served"]
        count = served["judged"]
        assert count > 2000 and served["auc"] == pytest.approx(
            roc_auc_score(labels[:count], scores[:count]), abs=0.005
        )
        server.predict([{"amount": 0, "card": "stolen"}] * 20)
        wait_until(lambda: get_served_count() > 19)

        server.predict([{"amt": 1, "card_id": "c1"}] * 60)
        wait_until(lambda: {"amt", "card_id"} <= {incident.get("feature") for incident in run.read("drift")})
        metrics = read_metrics(server)
        assert (
            metrics["tidemill_serve_unknown_fields_total",] == 120
            and not metrics["tidemill_serve_lost_events_total",]
        )
        assert metrics["tidemill_serve_missing_fields_total", "amount"] == 60

        request_changes(run.output_directory, ["data.ignore=amount"])
        probes = [{"amount": amount, "card": "c1"} for amount in (-3, 3)]
        wait_until(lambda: len(set(server.predict(probes)["predictions"])) == 1)
    assert json.dumps(run.run()["changes"][0]["settings"]) == '{"data.ignore": ["amount"]}'


def test_an_absent_broker_blocks_nothing_and_the_loss_is_counted(monkeypatch, caplog):
    monkeypatch.setattr(publisher, "_MAX_BUFFERED_BYTES", 100)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        topic = publisher.EventTopic(
            f"127.0.0.1:{closed_port.getsockname()[1]}", "t", KafkaSettings(timeout="200ms")
        )
        instance = publisher.EventPublisher(topic, registry := CollectorRegistry())
        with instance.publish_in_background():
            for index in range(10):
                instance.add_events([{"x": 1}], [index], {"score": [0.5]})
    assert registry.get_sample_value("tidemill_serve_lost_events_total") == 5
    assert "5 scored events were not published" in caplog.text
