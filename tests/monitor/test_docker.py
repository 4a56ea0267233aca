"""Static checks that the files of docker/ agree with each other and with the program."""

import itertools
import json
import re
import shlex
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from tests.monitor.support import DOCKER
from tidemill.cli.app import app
from tidemill.settings.loading import load_settings


def read_yaml(path):
    return yaml.safe_load((DOCKER / path).read_text())


COMPOSE = read_yaml("compose.yaml")
SERVICES = COMPOSE["services"]
DOCKERFILE = (DOCKER / "Dockerfile").read_text()


def parse_command(service):
    name, *arguments = shlex.split(SERVICES[service]["command"])
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def resolve_mount(service, path):
    """Return the file in docker/ that is mounted at `path` in `service`."""
    mounts = (volume.split(":")[:2] for volume in SERVICES[service]["volumes"])
    return next(
        DOCKER / path.replace(container_path, host_path, 1)
        for host_path, container_path in mounts
        if path.startswith(container_path)
    )


def test_image_runs_as_non_root_and_copies_existing_paths():
    assert int(re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE)[-1]) >= 1000
    copied = " ".join(re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.MULTILINE)).split()
    included = re.findall(r"^!(.+)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert set(copied) == set(included)
    assert all((DOCKER.parent / path).exists() for path in copied)


def test_compose_commands_are_valid_cli_invocations():
    run, feed = parse_command("tidemill"), parse_command("feeder")
    assert (run["brokers"], *run["topics"]) == (feed["brokers"], feed["topic"])
    assert f"://{run['brokers']}" in SERVICES["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert (DOCKER.parent / feed["file"].removeprefix("/opt/tidemill/")).is_file()
    assert str(run["output_directory"]).startswith(SERVICES["tidemill"]["volumes"][0].split(":")[1])

    (job,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    port = load_settings(None, run["assignments"]).monitor.port
    assert job["static_configs"] == [{"targets": [f"tidemill:{port}"]}]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{SERVICES['prometheus']['secrets'][0]}"


@pytest.mark.parametrize("name", SERVICES)
def test_service_is_pinned_bound_to_loopback_and_has_valid_references(name):
    service = SERVICES[name]
    assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    assert set(service.get("depends_on", [])) <= set(SERVICES)
    for source in (volume.split(":")[0] for volume in service.get("volumes", [])):
        assert source in COMPOSE["volumes"] or (DOCKER / source).is_dir()


def test_grafana_provisioning_references_the_dashboard_and_data_source():
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    (provider,) = read_yaml("grafana/provisioning/dashboards/tidemill.yaml")["providers"]
    assert urlsplit(source["url"]).hostname in SERVICES
    home = resolve_mount(
        "grafana", SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    )
    assert home.parent == resolve_mount("grafana", provider["options"]["path"])

    panels = json.loads(home.read_text())["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        cell
        for box in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) < 24
