"""The trust that loading a pickle or a class name from a run directory requires."""

import json
import os
import secrets
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.challengers.estimators import UPGRADE_VARIABLE
from tests.challengers.support import (
    TREE,
    add_prefix,
    build_engine,
    build_settings,
    generate_events,
    process_steps,
    split_steps,
)
from tests.engine.support import predict_table
from tests.serving.support import start_server
from tests.support import run_replay
from tidemill.adapters import pickles
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError
from tidemill.monitor.dashboard import write_report
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.frozen import FrozenRun, inspect_run
from tidemill.store.snapshots import SnapshotStore

PROBES = generate_events(50, seed=9)
UPGRADED = add_prefix(
    "model", ["kind=river", "class=tests.challengers.estimators.UpgradedClassifier", "calibrate=false"]
)


@pytest.fixture(autouse=True)
def disable_trust(monkeypatch):
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "0")
    monkeypatch.setattr(pickles, "PROCESS_KEY", secrets.token_bytes(32))


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for seed, path in enumerate(paths):
        pyarrow.csv.write_csv(generate_events(1500, seed), path)
    return paths


def replay_and_rotate_key(files, run_directory, *assignments):
    """Replay `files`, then replace the signing key to simulate a new process."""
    run_replay(files, run_directory, build_settings(*assignments))
    pickles.PROCESS_KEY = secrets.token_bytes(32)
    return run_directory


def predict_probes(run_directory):
    return predict_table(FrozenRun(run_directory).engine, PROBES)


@pytest.fixture
def custom_module(tmp_path, monkeypatch):
    """An importable module with an estimator class. `sys.modules` shows whether it was imported."""
    (tmp_path / "custom_tree.py").write_text(
        "from river import tree\n\nclass Tree(tree.HoeffdingTreeClassifier):\n    pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield "custom_tree"
    sys.modules.pop("custom_tree", None)


NESTED = ["class=river.ensemble.BaggingClassifier", "params={n_models=2, model={class='custom_tree.Tree'}}"]


@pytest.mark.parametrize("model", [["class=custom_tree.Tree"], NESTED], ids=["top-level", "nested"])
def test_nothing_is_unpickled_or_imported_without_trust(files, tmp_path, monkeypatch, custom_module, model):
    run_directory = replay_and_rotate_key(
        files[0], tmp_path / "run", "model.kind=river", *add_prefix("model", model)
    )
    del sys.modules[custom_module]
    assert inspect_run(run_directory)["metrics"]["learned"] == 1500
    write_report(FrozenRun(run_directory), tmp_path / "report.html")
    for operation in (
        lambda: predict_probes(run_directory),
        lambda: run_replay(files, run_directory, build_settings()),
        lambda: run_replay(
            files,
            run_directory,
            build_settings("model.kind=river", f"model.{model[0]}") if model is NESTED else build_settings(),
        ),
        lambda: run_replay(files[1], tmp_path / "new", build_settings(), start_from=str(run_directory)),
    ):
        with pytest.raises(TidemillError, match="--trust-pickle"):
            operation()
    assert custom_module not in sys.modules

    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    summary = run_replay(files[1], tmp_path / "new", build_settings(), start_from=str(run_directory))
    assert summary["model_version"] == 3000
    assert run_replay(files, run_directory, build_settings())["learned"] == 3000
    assert pq.read_table(tmp_path / "new/predictions")["prediction"].equals(
        pq.read_table(run_directory / "predictions")["prediction"][1500:]
    )


def test_a_run_with_no_events_does_not_import_its_class_when_other_settings_change(
    files, tmp_path, custom_module
):
    request = RunRequest(tmp_path / "run", build_settings("model.kind=river", "model.class=custom_tree.Tree"))
    with CheckpointManager(request, Engine):
        del sys.modules[custom_module]
    with pytest.raises(TidemillError, match="--trust-pickle"):
        run_replay(files, tmp_path / "run", build_settings("engine.seed=5"))
    assert custom_module not in sys.modules


def test_a_native_champion_scores_without_its_challengers_pickles(files, tmp_path):
    run_directory = replay_and_rotate_key(files[0], tmp_path / "run", *add_prefix("challengers.tree", TREE))
    native_directory = replay_and_rotate_key(files[0], tmp_path / "native")
    assert predict_probes(run_directory).equals(predict_probes(native_directory))
    with pytest.raises(TidemillError, match="--trust-pickle"):
        run_replay(files, run_directory, build_settings(*add_prefix("challengers.tree", TREE)))
    assert inspect_run(run_directory)["metrics"]["challengers"]["tree"]["failure"] is None


def test_pickles_are_separate_files_and_are_pruned_with_their_snapshots(files, tmp_path):
    assignments = [
        "engine.batch_size=100",
        "engine.snapshot_every=100",
        "snapshots.keep=2",
        "snapshots.keep_days=0",
    ]
    run_directory = replay_and_rotate_key(
        files[0], tmp_path / "run", *add_prefix("model", TREE), *assignments
    )
    snapshots = sorted((run_directory / "snapshots").iterdir())
    assert len(list((run_directory / "pending").glob("*.pickle"))) == len(snapshots) == 2
    with zipfile.ZipFile(snapshots[-1]) as archive:
        matching_members = [
            name for name in archive.namelist() if b"HoeffdingTreeClassifier" in archive.read(name)
        ]
    assert matching_members == ["header.json"]


def test_a_process_reloads_its_own_pickles_without_trust(files, tmp_path):
    run_replay(files[0], tmp_path / "run", build_settings(*add_prefix("model", TREE)))
    assert run_replay(files, tmp_path / "run", build_settings(*add_prefix("model", TREE)))["learned"] == 3000


@pytest.mark.parametrize("signature", ["", "0" * 64, "é", None, 7], ids=repr)
def test_a_pickle_with_an_invalid_signature_requires_trust(signature):
    source, resumed = (build_engine(*add_prefix("model", TREE)) for _ in range(2))
    process_steps(source, split_steps(generate_events(200), 200))
    state = source.get_state()
    state["champion"]["learner"]["pupil"]["pickle"]["signature"] = signature
    resumed.set_state(state)
    with pytest.raises(TidemillError, match="--trust-pickle"):
        process_steps(resumed, split_steps(PROBES, 50))


def test_a_valid_signature_does_not_load_other_content():
    store = pickles.PickleStore(None, trust_pickle=False)
    signed, other = store.dump_objects([1]), store.dump_objects([2])
    assert store.load_objects(signed) == [1]
    with pytest.raises(ValueError, match="corrupt"):
        store.load_objects(signed._replace(content=other.content))
    with pytest.raises(pickles.UntrustedPickleError):
        store.load_objects(other._replace(signature=signed.signature))


@pytest.mark.parametrize("sampler", ["none", "case-control", "local"])
@pytest.mark.parametrize("fault", ["load", "train", "corruption"])
def test_an_unusable_pickle_is_rebuilt_from_the_sample(tmp_path, monkeypatch, caplog, fault, sampler):
    pq.write_table(pyarrow.table(generate_events(8000, interaction=0)), tmp_path / "events.parquet")
    assignments = [*UPGRADED, f"sampler.kind={sampler}", "sample.size=2000"]
    run_directory = replay_and_rotate_key(tmp_path / "events.parquet", tmp_path / "run", *assignments)
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    before = predict_probes(run_directory)["prediction"]
    assert "rebuilt" not in caplog.text
    if fault == "corruption":
        for path in (run_directory / "pending").iterdir():
            path.write_bytes(path.read_bytes()[:-3])
    else:
        monkeypatch.setenv(UPGRADE_VARIABLE, fault)
    rebuilt = FrozenRun(run_directory).engine
    assert "rebuilt from" in caplog.text
    assert rebuilt.selector.champion.estimator.require_estimator().objects[0].row_count > 500
    assert np.mean(predict_table(rebuilt, PROBES)["prediction"]) == pytest.approx(np.mean(before), rel=0.15)


def test_rebuilding_without_a_stored_sample_raises(files, tmp_path, monkeypatch):
    run_directory = replay_and_rotate_key(files[0], tmp_path / "run", *UPGRADED, "sample.size=0")
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    monkeypatch.setenv(UPGRADE_VARIABLE, "load")
    with pytest.raises(TidemillError, match="no stored sample"):
        FrozenRun(run_directory)


def test_trust_pickle_resumes_in_a_new_process_with_identical_results(files, tmp_path):
    forest = ["model.kind=river", "model.class=river.forest.ARFClassifier", "model.params.n_models=3"]
    uninterrupted, run_directory = (
        replay_and_rotate_key(files, tmp_path / "uninterrupted", *forest),
        replay_and_rotate_key(files[0], tmp_path / "run", *forest),
    )
    executable = Path(sys.executable).with_name("tidemill")
    command = [executable, "replay", *files, "--out", run_directory, "--trust-pickle"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert pq.read_table(run_directory / "predictions").equals(pq.read_table(uninterrupted / "predictions"))
    assert json.loads((run_directory / "summary.json").read_text()) == json.loads(
        (uninterrupted / "summary.json").read_text()
    )


def test_serve_returns_the_predictions_of_the_estimator(files, tmp_path, monkeypatch):
    run_directory = replay_and_rotate_key(
        files[0], tmp_path / "run", *add_prefix("model", TREE), "sampler.kind=local"
    )
    with start_server(run_directory, "--trust-pickle") as server:
        served = server.predict(PROBES.to_pylist())["predictions"]
        assert server.client.get("/").status_code == 200
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    assert served == predict_probes(run_directory)["prediction"].to_pylist()


def test_a_rollback_restores_an_estimator_from_its_own_pickle(files, tmp_path, monkeypatch):
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    run_directory = replay_and_rotate_key(files[0], tmp_path / "run", *add_prefix("model", TREE))
    expected = predict_probes(run_directory)
    assert not predict_probes(replay_and_rotate_key(files, run_directory)).equals(expected)
    SnapshotStore(run_directory).request_rollback(1500)
    assert run_replay(files, run_directory, build_settings())["model_version"] == 1500
    assert predict_probes(run_directory).equals(expected)


def test_an_unsupervised_model_is_rebuilt_from_the_sample(files, tmp_path, monkeypatch):
    model = ["kind=sklearn", "class=sklearn.cluster.MiniBatchKMeans", "params.n_clusters=3"]
    run_replay(files[0], tmp_path / "run", build_settings(*add_prefix("model", model), label=None))
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    for path in (tmp_path / "run" / "pending").iterdir():
        path.write_bytes(b"")
    assert set(predict_probes(tmp_path / "run")["prediction"].to_pylist()) == {0, 1, 2}
