"""Scoring with only the needed slots of a stored state equals scoring with the whole state."""

import io

import numpy as np
import pyarrow as pa
import pytest

from tests.runtime.support import create_header, create_settings
from tidemill.engine.engine import Engine
from tidemill.engine.stored_scoring import predict_with_state
from tidemill.steps import Batch, Step
from tidemill.store import archive
from tidemill_models.learners import lazy_rows
from tidemill_models.learners.lazy_rows import borrow_tables


@pytest.mark.parametrize(
    "setting", ["model.kind=logistic", "model.kind=softmax", "model.kind=fm", "model.l1=auto"]
)
@pytest.mark.parametrize("has_label_run", [False, True])
def test_predictions_equal_those_of_the_whole_model(tmp_path, monkeypatch, setting, has_label_run):
    for module in (archive, lazy_rows):
        monkeypatch.setattr(module, "CHUNK_ROWS", 500)
    random = np.random.default_rng(0)
    users, values = random.integers(2000, size=4000), random.normal(size=4000)
    labels = (values + users % 2 + random.logistic(size=4000) > 0) | (
        has_label_run & (np.arange(4000) > 3800)
    )
    table = pa.record_batch({"user": [f"u{user}" for user in users], "x": values, "y": labels.astype(int)})
    settings = create_settings(setting, "features.bits=14")
    engine = Engine(settings, tmp_path)
    engine.process_step(Step(Batch(table, str, dict)))
    tables = [table.slice(0, 1200), table.slice(3000, 7)]
    with borrow_tables():
        state = engine.get_state()
    archive.write_archive(file := io.BytesIO(), create_header(), state)
    stored = archive.read_state(file, "snapshot", defers_tables=True)
    actual = predict_with_state(settings, tmp_path, stored, tables, trust_pickle=False)
    for part, predictions in zip(tables, actual, strict=True):
        np.testing.assert_array_equal(predictions, engine.get_predictor().predict(part).predictions)
