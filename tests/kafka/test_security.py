"""TLS, SASL and permissions, on the broker's secured listener."""

import dataclasses
import socketserver
import threading
import zipfile
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import AclBinding, AclBindingFilter

from tests.broker import USERS, Broker
from tests.kafka import topics
from tests.kafka.support import LONG_TIMEOUT, build_set_options, generate_records, index_by_id, run_cli
from tests.support import wait_until
from tidemill.errors import TidemillError
from tidemill.kafka.clients.factory import connect
from tidemill.kafka.preflight import PROBLEM, WARNING, run_checks

SECURITY_OPTION_NAMES = {
    "confluent": ("security.protocol", "sasl.mechanism", "ssl.ca.location", "sasl.username", "sasl.password"),
    "kafka-python": (
        "security_protocol",
        "sasl_mechanism",
        "ssl_cafile",
        "sasl_plain_username",
        "sasl_plain_password",
    ),
}


def get_required_acls(topic):
    """Return the permissions that docs/kafka.md lists."""
    return {
        "input": [("TOPIC", topic, "LITERAL", "READ")],
        "output": [
            ("TOPIC", f"{topic}.", "PREFIXED", operation)
            for operation in ("CREATE", "READ", "WRITE", "DELETE")
        ],
        "transactions": [("TRANSACTIONAL_ID", "tidemill-", "PREFIXED", "WRITE")],
        "group": [("GROUP", "tidemill-", "PREFIXED", "READ")],
    }


def replace_acls(broker, rules):
    acl_filter = AclBindingFilter("ANY", None, "ANY", "User:ada", None, "ANY", "ANY")
    topics.call_admin(broker, "delete_acls", [acl_filter])
    bindings = [AclBinding(*resource, "User:ada", "*", operation, "ALLOW") for *resource, operation in rules]
    topics.call_admin(broker, "create_acls", bindings)
    client = topics.create_admin_client(broker)
    wait_until(
        lambda: set(client.describe_acls(acl_filter).result()) == set(bindings), topics.TIMEOUT_SECONDS
    )


@pytest.fixture
def secured_run(live, client, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", USERS["ada"])
    live.write(generate_records(20))
    values = ("SASL_SSL", "PLAIN", live.broker.certificate, "ada", "${KAFKA_PASSWORD}")
    options = [
        f"kafka.options.{key}={value}"
        for key, value in zip(SECURITY_OPTION_NAMES[client], values, strict=True)
    ]
    return dataclasses.replace(
        live.derive_run("run", *options), broker=SimpleNamespace(address=live.broker.secure_address)
    )


def run_preflight_checks(run, *assignments):
    settings = run.build_settings(*assignments)
    client = connect(run.broker.address, settings.kafka)
    try:
        return list(run_checks(client, run.topic, None, settings))
    finally:
        client.close()


def test_a_secured_run_needs_only_the_listed_permissions_and_leaks_no_secret(live, secured_run):
    replace_acls(live.broker, [rule for rules in get_required_acls(live.topic).values() for rule in rules])
    assert PROBLEM not in dict(run_preflight_checks(secured_run))
    result = run_cli(*secured_run.build_arguments("--until-idle", "0", *build_set_options(LONG_TIMEOUT)))
    assert result.returncode == 0, result.stderr
    assert len(index_by_id(live.read())) == 20
    texts = [result.stdout.encode(), result.stderr.encode()]
    for path in filter(lambda path: path.is_file(), live.output_directory.rglob("*")):
        texts.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                texts += map(archive.read, archive.namelist())
    for name in filter(lambda name: name.startswith(live.topic), topics.get_partition_counts(live.broker)):
        texts += [message.value() for message in topics.read_messages(live.broker, name)]
    assert not any(USERS["ada"].encode() in text for text in texts)


def test_a_wrong_password_is_rejected_and_not_printed(secured_run):
    result = run_cli(*secured_run.build_arguments(), KAFKA_PASSWORD="wrong-s3cret")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot connect") and result.stderr.count("\n") == 1
    assert "uthentication" in result.stderr and "s3cret" not in result.stderr


class DisconnectingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(4096)


def test_kafka_python_names_authentication_when_a_sasl_broker_only_disconnects():
    sasl_options = "security_protocol=SASL_PLAINTEXT", "sasl_mechanism=PLAIN"
    sasl_options += "sasl_plain_username=ada", "sasl_plain_password=${KAFKA_PASSWORD}"
    settings = build_set_options(
        "kafka.client=kafka-python",
        "kafka.timeout=2s",
        *(f"kafka.options.{option}" for option in sasl_options),
    )
    with socketserver.TCPServer(("127.0.0.1", 0), DisconnectingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_address[1]}"
        result = run_cli("check", "--brokers", address, "--topic", "a", *settings, KAFKA_PASSWORD="s3cret")
        server.shutdown()
    assert result.returncode == 1
    assert "closed the connection, as it does when authentication fails" in result.stderr


@pytest.mark.parametrize("missing_acl", ["input", "output", "transactions", "group"])
def test_a_missing_permission_is_named_by_check_and_stops_a_run(live, secured_run, missing_acl):
    replace_acls(
        live.broker,
        [
            rule
            for name, rules in get_required_acls(live.topic).items()
            if name != missing_acl
            for rule in rules
        ],
    )
    problems = [text for severity, text in run_preflight_checks(secured_run) if severity == PROBLEM]
    assert problems and all(text.startswith("A permission is missing") for text in problems)
    with pytest.raises(TidemillError, match="Kafka denied a permission"):
        secured_run.run("kafka.outage_limit=20s")
    assert live.read() == []


def test_check_warns_of_short_retention_and_creates_nothing(live, client):
    topics.create_topic(live.broker, live.topic, retention_ms=60_000, cleanup_policy="compact,delete")
    warnings = " ".join(text for severity, text in run_preflight_checks(live) if severity == WARNING)
    assert "only 60 s" in warnings and "is compacted" in warnings
    assert [name for name in topics.get_partition_counts(live.broker) if live.topic in name] == [live.topic]


@pytest.mark.usefixtures("broker")
def test_check_passes_on_a_cluster_that_has_never_had_a_group(tmp_path):
    with Broker(tmp_path) as new_broker:
        topics.create_topic(new_broker, "clicks")
        result = run_cli("check", "--brokers", new_broker.address, "--topic", "clicks")
    assert result.returncode == 0, result.stdout


def test_check_fails_on_a_missing_topic(live):
    result = run_cli(
        "check", "--brokers", live.broker.address, "--topic", live.topic, *build_set_options(LONG_TIMEOUT)
    )
    assert result.returncode == 1
    assert f"problem Kafka has no topic '{live.topic}'" in result.stdout
