"""Records with thousands of fields among narrow ones."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tests.engine.support import EngineHarness, compute_log_loss, create_batch, sample_bernoulli
from tidemill import Classifier
from tidemill.adapters.vectorizer import DenseVectorizer
from tidemill.settings import Settings
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.table_shape import decode_in_slices
from tidemill.steps import Step
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.sparse_tables import SMALL_TABLE_CELLS

LATE_LABELS = "data.id=id", "data.time=time", "labels.window=100s", "labels.default=0"
# The peak is read from /proc, because `ru_maxrss` inherits that of the parent process.
REPLAY_SCRIPT = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module("tidemill", run_name="__main__")
"""


def generate_records(count, new_column_start=0):
    """Return records whose label depends only on `signal`, which occurs from row `new_column_start` on."""
    random = np.random.default_rng(0)
    noise, signal = random.normal(size=(2, count)).round(3).tolist()
    labels = sample_bernoulli(random, 4 * np.array(signal)).tolist()
    return [
        {"id": row, "time": 1_700_000_000 + row, "noise": noise[row], "tags": ["a"], "label": labels[row]}
        | ({"signal": signal[row]} if row >= new_column_start else {})
        for row in range(count)
    ]


def add_junk_fields(records, rows, field_count=7000):
    for row in rows:
        records[row] |= {f"junk{row}_{index}": index for index in range(field_count)}
    return records


def iter_tables(records, batch_size):
    decoder = JsonDecoder(Settings())
    for start in range(0, len(records), batch_size):
        values = [json.dumps(record).encode() for record in records[start : start + batch_size]]
        for table, _ in decode_in_slices(
            lambda part, values=values: decoder.decode(values[part]), len(values)
        ):
            yield table


def run_engine(records, batch_size, *assignments, restart_interval=None):
    harness = EngineHarness("features.bits=18", *assignments)
    if harness.engine.preprocessor.join:
        labels = [{key: record[key] for key in ("id", "time", "label")} for record in records]
        harness.engine.process_step(Step(labels=create_batch(pa.RecordBatch.from_pylist(labels))))
    for index, table in enumerate(iter_tables(records, batch_size), 1):
        harness.outputs.append(harness.engine.process_step(Step(create_batch(table), labels_drained=True)))
        if restart_interval and index % restart_interval == 0:
            state, harness.engine = (
                harness.engine.get_state(),
                EngineHarness("features.bits=18", *assignments).engine,
            )
            harness.engine.set_state(state)
    return harness


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_wide_record_adds_under_20_percent_to_the_peak_memory_of_a_replay(tmp_path):
    def measure_peak_kilobytes(name, records):
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        command = [
            sys.executable,
            "-c",
            REPLAY_SCRIPT,
            "replay",
            path,
            "--label=label",
            "--set=features.bits=18",  # The clean records are too few to make a default table resident.
            "--out",
            tmp_path / name,
        ]
        return int(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])

    wide_records = add_junk_fields(generate_records(40_000), [20_000])
    measure_peak_kilobytes("compilation", wide_records[19_000:21_000])
    clean_peak = measure_peak_kilobytes("clean", generate_records(40_000))
    assert measure_peak_kilobytes("wide", wide_records) < 1.2 * clean_peak


@pytest.mark.parametrize("assignments", [(), LATE_LABELS])
def test_a_wide_record_widens_no_large_table_and_does_not_shrink_the_sample(assignments, monkeypatch):
    encode, cell_counts = Encoder.encode, []

    def record_cell_count(encoder, table, **options):
        encoded = encode(encoder, table, **options)
        cell_counts.append(encoded.column_values.tokens.size)
        return encoded

    monkeypatch.setattr(Encoder, "encode", record_cell_count)
    records = add_junk_fields(generate_records(3000), [10])
    harness = run_engine(records, 8192, *assignments)
    assert max(cell_counts) <= SMALL_TABLE_CELLS
    assert harness.engine.sample.get_state()["table"].nbytes < 1_000_000
    sample = harness.engine.sample.export_table()
    assert sample.num_rows == 3000 - harness.engine.pending_count
    assert sample["signal"].to_pylist() == [record["signal"] for record in records[: sample.num_rows]]
    assert len(json.loads(sample["rare_fields"][10].as_py())) == 7000
    other = run_engine(records, 331, *assignments)
    np.testing.assert_array_equal(other.predictions, harness.predictions)
    assert other.engine.sample.export_table().equals(sample)


@pytest.mark.parametrize("assignments", [(), LATE_LABELS])
def test_a_column_that_starts_after_the_column_table_is_full_is_learned(assignments, small_column_table):
    records = add_junk_fields(generate_records(2000, new_column_start=400), [250, 300, 301], field_count=70)
    harness = run_engine(records, 8192, *assignments)
    labels = np.array([record["label"] for record in records])
    assert compute_log_loss(labels[-500:], harness.predictions[-500:]) < 0.4
    assert {"noise", "tags[]", "signal"} <= set(harness.engine.preprocessor.encoder.column_names)
    assert harness.engine.get_predictor().get_top_features(1)[0]["column"] == "signal"
    for batch_size, restart_interval in [(47, None), (333, 2)]:
        other = run_engine(records, batch_size, *assignments, restart_interval=restart_interval)
        np.testing.assert_array_equal(other.predictions, harness.predictions)
        assert other.engine.get_summary() == harness.engine.get_summary()


def test_three_records_with_21000_names_do_not_block_later_columns():
    junk = add_junk_fields([{}, {}, {}], range(3))
    records = generate_records(6000, new_column_start=1500)
    harness = run_engine(junk + records, 8192)
    labels = np.array([record["label"] for record in records])
    assert compute_log_loss(labels[-500:], harness.predictions[-500:]) < 0.4
    assert "signal" in harness.engine.drift.get_state()["columns"]["names"]


def test_drift_monitors_all_columns_of_a_wide_table_after_a_few_windows():
    random = np.random.default_rng(0)
    columns = {"label": random.integers(2, size=3000)} | {
        f"x{index}": random.normal(size=3000) for index in range(600)
    }
    for batch_size in (700, 3000):
        harness = EngineHarness("features.bits=18", "drift.window=1000")
        summary = harness.process_events(columns, batch_size).engine.drift.get_summary()
        assert (summary["columns"], summary["unwatched_columns"], summary["incidents"]) == (600, 0, 0)


def test_dicts_and_tables_evict_the_same_columns(small_column_table):
    records = add_junk_fields(generate_records(1000, new_column_start=400), [250, 300, 301], field_count=70)
    labels = [record.pop("label") for record in records]
    records = [{name: value for name, value in record.items() if name != "tags"} for record in records]
    by_dict, by_table = Classifier(bits=16), Classifier(bits=16)
    with pytest.warns(UserWarning, match="drops the rarest"):
        for record, label in zip(records, labels, strict=True):
            by_dict.learn_one(record, label)
        by_table.partial_fit(pa.Table.from_batches(iter_tables(records, 1000)), labels)
    np.testing.assert_array_equal(by_dict.predict_proba(records), by_table.predict_proba(records))
    assert by_dict.score(records[500:], labels[500:]) > 0.8


def test_wide_records_are_scored_as_they_are_alone():
    records = generate_records(256)
    model = Classifier(bits=16).partial_fit(records, [record.pop("label") for record in records])
    expected = model.predict_proba(records)
    np.testing.assert_array_equal(model.predict_proba(add_junk_fields(records, [3, 100, 200])), expected)


def test_a_wide_record_just_before_a_snapshot_adds_no_features_to_scored_rows():
    records = generate_records(200)
    encoder = run_engine(add_junk_fields(records, [198], 500), 8192).engine.preprocessor.encoder
    rows = encoder.encode(pa.record_batch({"noise": [1.0], "signal": [1.0]}), learn=False).rows
    assert rows.ends[0] - rows.starts[0] < 10


def test_fields_that_do_not_recur_leave_an_external_estimator_inputs_for_later_columns():
    encoder = Encoder(EncoderOptions())
    vectorizer = DenseVectorizer(16, encoder)
    records = add_junk_fields(generate_records(400, new_column_start=300), [70], 100)
    for table in iter_tables(add_junk_fields(records, [150, 160, 170], 8), 400):
        rows = encoder.encode(table.drop_columns(["id", "time", "label"])).rows
        vectorizer.transform(rows, np.ones(table.num_rows, bool))
    assert encoder.columns["seed"][encoder.column_names.index("signal")] in vectorizer.feature_hashes


@pytest.fixture
def small_column_table(monkeypatch):
    for module in ("tidemill_models.features.encoder", "tidemill.api.records"):
        monkeypatch.setattr(f"{module}.MAX_COLUMNS", 200)
