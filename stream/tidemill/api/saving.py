"""Converts an estimator to a run directory, and a loaded model to and from the files of its snapshot."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tidemill.api.trainer import Trainer
from tidemill.engine.engine import Engine
from tidemill.errors import UsageError
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.frozen import FrozenRun
from tidemill.settings import Settings
from tidemill.store.snapshots import SnapshotStore, is_run_directory

_PICKLE_NAME = re.compile(r"[0-9a-f]+\.pickle")


def save_trainer(trainer: Trainer, directory: Path, settings: Settings, classes: Sequence[str]) -> None:
    """Write a run directory whose only snapshot has the model of `trainer`. `classes` is for softmax."""
    if is_run_directory(directory):
        raise UsageError(f"{directory} already has a run, which is never overwritten. Give a new directory.")

    def build_engine(*arguments: Any, **options: Any) -> Engine:
        engine = Engine(*arguments, **options)
        with trainer.flush_and_lock():
            encoder_state, learner_state = trainer.encoder.get_state(), trainer.learner.get_state()
        engine.preprocessor.set_encoder_states({"reader": {"classes": classes}, "encoder": encoder_state})
        model, row_count = engine.selector.main, encoder_state["position"]
        model.restore_weights({"learner": learner_state, "version": row_count}, {})
        # A run that has read no event would be restarted, and not refused, by a command with other settings.
        engine.preprocessor.event_validator.record_count = model.learned_count = row_count
        return engine

    with CheckpointManager(RunRequest(directory, settings), build_engine):
        pass  # A new run starts with a snapshot.


def read_snapshot_files(run: FrozenRun) -> dict[str, bytes]:
    """Return the contents of the files that scoring with `run` needs, by their names in its directory."""
    directory, contents = SnapshotStore(run.directory).directory, {}
    pickles = [f"pending/{name}" for name in run.header.spill_files if _PICKLE_NAME.fullmatch(name)]
    for name in (f"snapshots/{run.header.name}", *filter(directory.exists, pickles)):
        with directory.open(name) as file:
            contents[name] = file.read()
    return contents


def open_snapshot_files(contents: Mapping[str, bytes]) -> FrozenRun:
    """Return the run of which `read_snapshot_files` returned `contents`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, content in contents.items():
            path = Path(temp_directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return FrozenRun(temp_directory)
