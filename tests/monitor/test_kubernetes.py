"""Static checks that the manifests agree with Kubernetes' schemas, with each other and with the program."""

import re
import tomllib

import kubernetes_validate
import pytest
import typer
import yaml

from tests.monitor.support import DOCKER
from tidemill.cli.app import app
from tidemill.settings.loading import load_settings

KUBERNETES_VERSION = "1.32"
RESOURCES = {
    (resource["kind"], resource["metadata"]["name"]): resource
    for path in sorted((DOCKER / "kubernetes").iterdir())
    for resource in yaml.safe_load_all(path.read_text())
}


def get_pod(name):
    return RESOURCES["Deployment", name]["spec"]["template"]


def read_variables(container):
    references = [item["configMapRef"] for item in container.get("envFrom", []) if "configMapRef" in item]
    variables = {}
    for reference in references:
        variables |= RESOURCES["ConfigMap", reference["name"]]["data"]
    return variables | {item["name"]: item["value"] for item in container.get("env", [])}


def parse_arguments(container):
    variables = read_variables(container)
    name, *arguments = (
        re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], a) for a in container["args"]
    )
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("key", RESOURCES, ids="/".join)
def test_resource_matches_its_schema(key):
    assert kubernetes_validate.validate(RESOURCES[key], KUBERNETES_VERSION, strict=True)


def test_schema_rejects_an_unknown_field():
    with pytest.raises(kubernetes_validate.ValidationError):
        resource = RESOURCES["Service", "tidemill-serve"] | {"spec": {"prots": []}}
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)


@pytest.mark.parametrize(("name", "section"), [("tidemill-run", "monitor"), ("tidemill-serve", "serve")])
def test_service_reaches_the_port_that_the_settings_open(name, section, monkeypatch):
    pod, service = get_pod(name), RESOURCES["Service", name]["spec"]
    (container,) = pod["spec"]["containers"]
    for variable, value in read_variables(container).items():
        monkeypatch.setenv(variable, value)
    server = getattr(load_settings(), section)
    assert server.host == "0.0.0.0"
    assert container["ports"] == [{"name": service["ports"][0]["targetPort"], "containerPort": server.port}]
    budget = RESOURCES["PodDisruptionBudget", name]["spec"]
    assert service["selector"] == budget["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert all("emptyDir" in volume for volume in pod["spec"]["volumes"])
    version = tomllib.loads((DOCKER.parent / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"] == f"tidemill:{version}"


def test_servers_read_the_directory_that_the_standbys_write():
    run_pod, serve_pod = get_pod("tidemill-run")["spec"], get_pod("tidemill-serve")["spec"]
    run, serve = parse_arguments(run_pod["containers"][0]), parse_arguments(serve_pod["containers"][0])
    assert run["is_standby"]
    assert run["output_directory"] == serve["directory"]
    assert str(serve["directory"]).startswith("s3:/")
    (file,) = parse_arguments(run_pod["initContainers"][0])["files"]
    assert (DOCKER.parent / file.removeprefix("/opt/tidemill/")).is_file()
