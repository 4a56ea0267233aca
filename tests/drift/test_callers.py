"""Logged scores and new fields."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from tests.challengers.support import build_engine, generate_events, process_steps, split_steps


def collect_incidents(engine, tables, batch_size):
    steps = [step for table in tables for step in split_steps(table, batch_size)]
    incidents = [incident for step in steps for incident in engine.process_step(step).incidents]
    return [
        (item["kind"], item["state"], item["feature"], item["row"]) for item in incidents if "id" not in item
    ]


@pytest.mark.parametrize("batch_size", [130, 8192])
def test_a_logged_score_is_evaluated_and_its_skew_opens_an_incident(batch_size):
    table = generate_events(6000)
    scores = process_steps(build_engine(), split_steps(table, 6000))["prediction"].to_numpy().copy()
    scores[3000:4000] = np.random.default_rng(0).permutation(scores[3000:4000])
    engine = build_engine("data.served_prediction=score")
    incidents = collect_incidents(engine, [table.append_column("score", pa.array(scores))], batch_size)
    assert incidents == [("skew", "open", "score", 3499), ("skew", "closed", "score", 4499)]
    summary = engine.get_summary()
    assert summary["served"]["auc"] == pytest.approx(roc_auc_score(table["y"], scores), abs=0.002)
    assert "score" not in summary["column_kinds"]


@pytest.mark.parametrize("batch_size", [130, 8192])
def test_a_common_new_field_opens_an_incident_that_names_it(batch_size):
    frame = generate_events(4000).to_pandas()
    later = frame[2000:].rename(columns={"a": "Amount"}).assign(rare=pd.Series(1.0, frame.index[::30]))
    tables = [pa.RecordBatch.from_pandas(part, preserve_index=False) for part in (frame[:2000], later)]
    incidents = collect_incidents(build_engine("drift.window=500", "drift.settle=2"), tables, batch_size)
    assert incidents == [("new_field", "open", "Amount", 2049), ("new_field", "closed", "Amount", 3049)]
