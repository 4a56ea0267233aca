"""Real Apache Kafka brokers on loopback. `python -m tests.broker` runs a temporary one."""

import base64
import contextlib
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

POM_PATH = Path(__file__).with_name("broker.pom.xml")
CACHE_DIRECTORY = Path(__file__).parent.parent / ".kafka"
USERS = {"ada": "ada-s3cret-7f1c", "bob": "bob-s3cret-92ae"}
"""The passwords of the SASL_SSL listener's users, who have no permissions until ACLs grant them."""

_COPY_JARS_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_STORE_PASSWORD = "test-only"
_START_TIMEOUT_SECONDS = 180


class BrokerUnavailableError(Exception):
    """Java or Maven is not installed."""


def fetch_jars() -> Path:
    """Return the directory of the broker's jars, which Maven downloads on the first call."""
    directory = CACHE_DIRECTORY / f"libs-{hashlib.sha256(POM_PATH.read_bytes()).hexdigest()[:12]}"
    if not shutil.which("java") or not (directory.exists() or shutil.which("mvn")):
        raise BrokerUnavailableError(
            "The Kafka broker needs Java 17 or newer and Maven: "
            "`apt install default-jre-headless maven` or `brew install openjdk maven`."
        )
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(CACHE_DIRECTORY / "lock"):
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            command = [
                "mvn",
                "--batch-mode",
                "--quiet",
                "-f",
                POM_PATH,
                _COPY_JARS_GOAL,
                f"-DoutputDirectory={partial_directory}",
            ]
            subprocess.run(command, check=True)
            partial_directory.rename(directory)
    return directory


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


class Broker:
    """Keeps its data in `directory`, so that it can be stopped and started again.

    A `secure` broker also has a SASL_SSL listener for `USERS`, where ACLs apply. `use_c1_compiler` selects
    the JVM's C1 compiler, which reduces CPU time in a test but would increase it in a long benchmark.
    `overrides` replace entries of server.properties, and None removes one.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        secure: bool = False,
        use_c1_compiler: bool = True,
        overrides: dict[str, object] | None = None,
        cluster_id: str | None = None,
    ):
        free_port, self._controller_port, self._secure_port = find_free_ports(3)
        self._directory, self._port, self._process = directory, port or free_port, None
        self.address = f"127.0.0.1:{self._port}"
        self.secure_address = f"127.0.0.1:{self._secure_port}"
        self.certificate = directory / "broker.pem"
        self._java_command = ["java", "-Xms256m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
        self._java_command += ["-XX:TieredStopAtLevel=1"] if use_c1_compiler else []
        self._java_command += ["-cp", f"{fetch_jars()}/*"]
        self._config_path = directory / "server.properties"
        directory.mkdir(parents=True, exist_ok=True)
        properties = self._build_properties() | (self._configure_security() if secure else {})
        properties = {
            key: value for key, value in (properties | (overrides or {})).items() if value is not None
        }
        self._config_path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        quorum_options = [] if cluster_id else ["--standalone"]
        tool = [*self._java_command, "kafka.tools.StorageTool"]
        _run_quietly(
            *tool,
            "format",
            *quorum_options,
            "-t",
            cluster_id or _generate_cluster_id(),
            "-c",
            self._config_path,
        )

    def __enter__(self) -> "Broker":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)

    def start(self) -> None:
        self.launch_process()
        self.wait_until_ready()

    def launch_process(self) -> None:
        with (self._directory / "broker.log").open("a") as output:
            command = [*self._java_command, "kafka.Kafka", self._config_path]
            self._process = subprocess.Popen(command, stdout=output, stderr=output, cwd=self._directory)

    def wait_until_ready(self) -> None:
        """Return when the broker responds to a metadata request."""
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AdminClient

        log = self._directory / "broker.log"
        options = {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        client, deadline = AdminClient(options), time.monotonic() + _START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(KafkaException):
                if client.list_topics(timeout=1).brokers:
                    return
        self.stop(signal.SIGKILL)
        raise RuntimeError(f"The Kafka broker did not start:\n{log.read_text()[-2000:]}")

    def stop(self, signal_number: signal.Signals = signal.SIGTERM) -> None:
        self._process.send_signal(signal_number)
        self.wait()

    def restart(self, signal_number: signal.Signals = signal.SIGTERM) -> None:
        self.stop(signal_number)
        self.start()

    def wait(self) -> int:
        return self._process.wait()

    def _build_properties(self) -> dict[str, object]:
        return {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{self._controller_port}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.bootstrap.servers": f"127.0.0.1:{self._controller_port}",
            "log.dirs": self._directory / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "share.coordinator.state.topic.replication.factor": 1,
            "share.coordinator.state.topic.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            # A restarted broker can register only after its previous session has expired.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 6000,
        }

    def _configure_security(self) -> dict[str, object]:
        keystore_path = self._directory / "broker.p12"
        key_options = ["-alias", "broker", "-keystore", keystore_path, "-storepass", _STORE_PASSWORD]
        subject = ["-dname", "CN=broker", "-ext", "SAN=ip:127.0.0.1"]
        _run_quietly("keytool", "-genkeypair", "-keyalg", "EC", *subject, *key_options)
        _run_quietly("keytool", "-exportcert", "-rfc", "-file", self.certificate, *key_options)
        users = " ".join(f'user_{name}="{password}"' for name, password in USERS.items())
        login_module = "org.apache.kafka.common.security.plain.PlainLoginModule"
        return {
            "listeners": f"{self._build_properties()['listeners']},SASL_SSL://{self.secure_address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{login_module} required {users};",
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": keystore_path,
            "ssl.keystore.password": _STORE_PASSWORD,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }


class Cluster:
    """Three nodes, each a broker and a controller, with Kafka's default failure detection.

    Internal topics have three replicas, but the default for other topics remains one.
    """

    def __init__(self, directory: Path):
        ports, cluster_id = find_free_ports(6), _generate_cluster_id()
        voters = ",".join(f"{node}@127.0.0.1:{port}" for node, port in enumerate(ports[3:]))

        def format_node(node: int) -> Broker:
            overrides = {
                "node.id": node,
                "listeners": f"PLAINTEXT://127.0.0.1:{ports[node]},CONTROLLER://127.0.0.1:{ports[3 + node]}",
                "controller.quorum.bootstrap.servers": None,
                "controller.quorum.voters": voters,
                "offsets.topic.replication.factor": 3,
                "transaction.state.log.replication.factor": 3,
                "transaction.state.log.min.isr": 2,
                "min.insync.replicas": 2,
                "broker.heartbeat.interval.ms": None,
                "broker.session.timeout.ms": None,
            }
            return Broker(directory / f"node-{node}", ports[node], overrides=overrides, cluster_id=cluster_id)

        with ThreadPoolExecutor() as executor:
            self.brokers = list(executor.map(format_node, range(3)))
        self.address = ",".join(broker.address for broker in self.brokers)

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as stack:
            for broker in self.brokers:  # No node is ready until a majority runs.
                broker.launch_process()
                stack.push(broker)
            for broker in self.brokers:
                broker.wait_until_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _generate_cluster_id() -> str:
    return base64.b32encode(uuid.uuid4().bytes).decode()[:21] + "A"


def _run_quietly(*command: object) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")


def main() -> None:
    port = int(os.environ.get("KAFKA_PORT") or 9092)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        sys.exit(f"Cannot listen on port {port}: {error.strerror}. Choose another with KAFKA_PORT.")
    try:
        with (
            tempfile.TemporaryDirectory(prefix="tidemill-kafka-") as directory,
            Broker(Path(directory), port, use_c1_compiler=False) as broker,
        ):
            print(f"Kafka is ready on {broker.address}. Ctrl-C stops it and deletes its data.", flush=True)
            sys.exit(broker.wait())
    except BrokerUnavailableError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
