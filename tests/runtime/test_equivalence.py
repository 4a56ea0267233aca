"""Results that must not depend on the input format, the interface or the process."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest

import tidemill
from tests.monitor.support import build_command
from tests.paths.commands import run_cli
from tests.runtime.support import create_settings, generate_events, read_outputs
from tests.support import run_replay
from tidemill.runtime.frozen import FrozenRun


@pytest.mark.parametrize("null_marker", ["", "NA"])
def test_csv_json_and_parquet_give_equal_predictions(tmp_path, null_marker):
    frame = generate_events(1500).assign(count=pd.array(np.arange(1500) % 9, "Int64"))
    for period, name in ((5, "x"), (7, "site"), (11, "count")):
        frame.loc[::period, name] = None
    frame.to_csv(tmp_path / "events.csv", index=False, na_rep=null_marker)
    frame.to_json(tmp_path / "events.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "events.parquet")
    predictions = set()
    for suffix in ("csv", "jsonl", "parquet"):
        summary = run_replay(tmp_path / f"events.{suffix}", tmp_path / suffix, create_settings())
        assert summary["learned"] == len(frame)
        predictions.add(read_outputs(tmp_path / suffix)["predictions"])
    assert len(predictions) == 1


@pytest.mark.parametrize("interface", ["option", "settings_file", "python"])
def test_l1_selects_the_slopes_of_a_run(tmp_path, interface):
    random, event_path = np.random.default_rng(0), tmp_path / "events.csv"
    X = pd.DataFrame(random.normal(size=(4000, 6)), columns=["useful", *"abcde"])
    X.assign(y=2 * X.useful > random.logistic(size=len(X))).to_csv(event_path, index=False)

    def fit_slopes(l1):
        output_directory, config_path = tmp_path / f"run-{l1}", tmp_path / "settings.toml"
        config_path.write_text(f"[model]\nl1 = {l1}\n")
        if interface == "python":
            settings = {"model.l1": l1, "features.bits": 12}
            tidemill.replay(event_path, label="y", out=output_directory, settings=settings)
        else:
            option = f"--set=model.l1={l1}" if interface == "option" else f"--config={config_path}"
            run_cli(
                "replay", event_path, "--label=y", "--out", output_directory, "--set=features.bits=12", option
            )
        is_constant = np.ptp(tidemill.load(output_directory).predict(X)) == 0
        features = json.loads(run_cli("inspect", output_directory, "--json"))["features"]
        assert is_constant == (features == [])
        return {entry["feature"]: entry["weight"] for entry in features if entry["feature"] in X}

    unpenalised, moderate, extreme = map(fit_slopes, (0, 0.05, 1000))
    assert (set(unpenalised), set(moderate), extreme) == (set(X), {"useful"}, {})
    assert 0 < moderate["useful"] != unpenalised["useful"]


def test_resuming_in_a_new_process_equals_an_uninterrupted_replay(tmp_path):
    event_path, resumed, uninterrupted = (tmp_path / name for name in ("events.csv", "resumed", "straight"))
    generate_events(20).head(10).to_csv(event_path, index=False)
    run_replay(event_path, resumed, create_settings())
    generate_events(20).to_csv(event_path, index=False)
    subprocess.run(build_command("replay", event_path, "--out", resumed), check=True)
    run_replay(event_path, uninterrupted, create_settings())
    assert read_outputs(resumed) == read_outputs(uninterrupted)
    samples = [FrozenRun(directory).engine.sample.export_table() for directory in (resumed, uninterrupted)]
    assert samples[0].equals(samples[1])
