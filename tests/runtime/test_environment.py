"""Running in a container: settings from the environment, JSON logs, and installs."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import tidemill
from tests.api.support import BITS, run_python
from tests.runtime.support import generate_events
from tidemill.cli.app import app
from tidemill.settings.loading import load_settings
from tidemill.settings.stored import dump_settings, parse_settings
from tidemill.store.migrations import FORMAT, migrate_header


def set_variables(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"TIDEMILL_{name}", value)


def run_command(*arguments):
    command = [sys.executable, "-m", "tidemill", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    return process, list(map(json.loads, process.stderr.splitlines()))


def test_environment_overrides_the_file_and_not_the_command_line(tmp_path, monkeypatch):
    (config := tmp_path / "run.toml").write_text("[model]\nl1 = 1\nl2 = 1\n[features]\nbits = 10")
    set_variables(monkeypatch, MODEL__L1="0.5", MODEL__L2="0.5", DATA__LABEL="a", FEATURES__BITS="")
    settings = load_settings(config, ["model.l2=0.25"], {"data.label": "b"})
    assert (settings.model.l1, settings.model.l2, settings.features.bits) == (0.5, 0.25, 10)
    assert settings.model_dump(exclude_unset=True)["data"] == {"label": "b"}


def test_values_are_read_as_after_set_and_credentials_verbatim(monkeypatch):
    set_variables(monkeypatch, TOKEN="secret", MODEL="other", SERVE_PORT="tcp://10.0.0.1:1")
    set_variables(monkeypatch, DATA__ID="2024", DATA__IGNORE="a,B", FEATURES__CROSSES='[["a", "b"]]')
    set_variables(monkeypatch, CHALLENGERS__SPARSE__L1="0.001", MODEL__PARAMS="{C = 0.1}")
    set_variables(monkeypatch, KAFKA__OPTIONS__SASL__PASSWORD="0x10", KAFKA__OPTIONS__LINGER_MS="5")
    settings = load_settings()
    assert (settings.data.id, settings.data.ignore) == ("2024", ["a", "B"])
    assert list(map(list, settings.features.crosses)) == [["a", "b"]]
    assert (settings.challengers["sparse"].model.l1, settings.model.params) == (0.001, {"C": 0.1})
    assert settings.kafka.options == {"sasl.password": "0x10", "linger_ms": 5}


@pytest.mark.parametrize("name", ["MODLE__L1", "MODEL__L1", "MODEL__L1__X"])
def test_invalid_variable_is_reported_without_its_value(name, monkeypatch):
    set_variables(monkeypatch, **{name: "hunter2"})
    with pytest.raises(tidemill.UsageError, match=r"model\.l1") as error:
        load_settings()
    assert "hunter2" not in str(error.value)


def test_estimators_ignore_the_environment(monkeypatch):
    set_variables(monkeypatch, SERVE__PORT="1", MODEL__L1="100")
    assert tidemill.Regressor(bits=BITS).fit([[0], [1]] * 50, [0, 1] * 50).coef_[0] > 0.5


def test_pydantic_settings_is_imported_only_for_a_setting(monkeypatch):
    set_variables(monkeypatch, TOKEN="secret")
    code = "import sys; from tidemill.settings.loading import *; load_settings(); print(*sys.modules)"
    assert "pydantic_settings" not in run_python("-c", code).split()


def test_logs_are_json_and_no_output_has_a_secret(tmp_path, monkeypatch):
    generate_events(100).to_csv(path := tmp_path / "events.csv", index=False)
    set_variables(monkeypatch, DATA__LABEL="y", FEATURES__BITS="10", KAFKA__OPTIONS__SASL__PASSWORD="hunter2")
    tidemill.replay(path, out=(directory := tmp_path / "run"))
    process, records = run_command("replay", path, "--out", directory, "--set", "log.format=json")
    assert process.returncode == 0
    assert any(record["level"] == "info" and "Resuming" in record["message"] for record in records)
    assert "hunter2" not in process.stdout + process.stderr
    assert all(map(zipfile.is_zipfile, directory.glob("snapshots/*")))  # Its members are not compressed.
    assert not any(b"hunter2" in file.read_bytes() for file in directory.rglob("*") if file.is_file())

    set_variables(monkeypatch, LOG__FORMAT="json")
    process, (record,) = run_command("replay", path, "--out", directory, "--set", "model.l1=x")
    assert (process.returncode, record["level"]) == (2, "error")
    assert list(record) == ["time", "level", "logger", "message"]


def test_version_option_prints_the_installed_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"tidemill {version('tidemill')}\n"


def test_settings_that_pydantic_2_10_stored_by_attribute_name_load():
    settings = load_settings(None, ["model.class=a.B", "challengers.other.class=c.D"])
    stored = json.loads(json.dumps(dump_settings(settings)).replace('"class":', '"class_":'))
    restored = parse_settings(migrate_header({"settings": stored}, FORMAT)["settings"])
    assert (restored.model.class_, restored.challengers["other"].model.class_) == ("a.B", "c.D")


def test_kernel_runs_with_no_writable_cache_directory(tmp_path):
    (
        blocker := tmp_path / "__pycache__"
    ).touch()  # A file, so that even root cannot create a directory there.
    (script := tmp_path / "script.py").write_text(
        "from tidemill_models import jit\n"
        "double = jit.kernel(lambda x: 2 * x)\n"
        "print(double(21), jit.has_cache_directory(double))\n"
    )
    environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(blocker))
    assert subprocess.check_output([sys.executable, script], env=environment, text=True) == "42 False\n"
