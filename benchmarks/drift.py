"""Drift incidents of the whole engine, compared with River's detectors. Not timed."""

import json
from importlib.resources import files

import numpy as np
import pyarrow as pa
from river.drift import ADWIN, PageHinkley

from benchmarks.common import measure_replay, print_table
from tidemill.engine.engine import Engine
from tidemill.settings.loading import load_settings
from tidemill.steps import Batch, Step
from tidemill_models.features.tables import flatten_table

STREAM_COUNT, ROW_COUNT = 100, 1_000_000
RIVER_ROW_COUNT = 250_000
"""River processes one value per call, so it gets only a prefix of the first stream."""
TRIAL_COUNT, MAX_DELAY_ROWS, ROWS_AFTER_CHANGE = 20, 10_000, 50_000
DETECTORS = {"ADWIN": ADWIN, "Page-Hinkley": PageHinkley}
CHANGES = {
    "0.5 sd shift": ("feature", "x0"),
    "new category in 20% of rows": ("feature", "c2"),
    "field becomes 50% null": ("feature", "x1"),
    "negated coefficient": ("concept", "x2"),
}
_NORMAL_COLUMN_COUNT, _SKEWED_COLUMN_COUNT, _INTEGER_COLUMN_COUNT = 25, 10, 5
_CARDINALITIES = [2, 4, 10, 20, 50, 100, 300, 1000, 10_000, 100_000]
_LEVEL_NAMES = pa.array([f"v{code}" for code in range(max(_CARDINALITIES) + 1)])
_BATCH_ROWS = 8192


def _generate_batches(seed, row_count, change=None, change_row=0):
    """Yield 50 features and a logistic label. `seed` also determines the coefficients and the base rate.

    There are 25 normal columns, 10 log-normal ones that are 10% null, 5 counts and 10 skewed categories.
    `x2` has the coefficient 1, and those of the other numeric columns have a standard deviation of 0.2.
    """
    random = np.random.default_rng(seed)
    slopes = random.normal(0, 0.2, _NORMAL_COLUMN_COUNT + _SKEWED_COLUMN_COUNT + _INTEGER_COLUMN_COUNT)
    intercept = random.uniform(-3, 0)
    effects = [random.normal(0, 0.2, size + 1) for size in _CARDINALITIES]
    slopes[2] = 1
    for start in range(0, row_count, _BATCH_ROWS):
        size = min(_BATCH_ROWS, row_count - start)
        changed_mask = start + np.arange(size) >= change_row
        shift_mask, category_mask, null_mask, negate_mask = (
            changed_mask & (key == change) for key in CHANGES
        )
        latents = random.standard_normal((len(slopes), size), np.float32)
        latents[0] += 0.5 * shift_mask
        margins = intercept + np.einsum("c,cr->r", slopes, latents) - 2 * slopes[2] * latents[2] * negate_mask
        columns = {f"x{index}": pa.array(latents[index]) for index in range(_NORMAL_COLUMN_COUNT)}
        columns["x1"] = pa.array(latents[1], mask=null_mask & (random.random(size) < 0.5))
        for index, values in enumerate(np.exp(latents[_NORMAL_COLUMN_COUNT:-_INTEGER_COLUMN_COUNT])):
            columns[f"s{index}"] = pa.array(values, mask=random.random(size) < 0.1)
        for index, values in enumerate(np.exp(latents[-_INTEGER_COLUMN_COUNT:]).astype(np.int64)):
            columns[f"n{index}"] = pa.array(values)
        for index, cardinality in enumerate(_CARDINALITIES):
            codes = ((cardinality + 1) ** random.random(size)).astype(np.int64)
            if index == 2:
                codes[category_mask & (random.random(size) < 0.2)] = 0
            columns[f"c{index}"] = _LEVEL_NAMES.take(codes)
            margins += effects[index][codes]
        labels = margins + random.logistic(size=size) > 0
        yield pa.record_batch(columns | {"label": labels.astype(np.int64)})


def _replay_batches(batches):
    """Return the incidents that opened, and each row's log loss."""
    engine, incidents, losses = Engine(load_settings(None, ["data.label=label"])), [], []
    for table in batches:
        output = engine.process_step(Step(Batch(flatten_table(table), str, lambda _: {})))
        incidents += [incident for incident in output.incidents if incident["state"] == "open"]
        probabilities = output.predictions["prediction"].to_numpy()
        losses.append(-np.log(np.where(table["label"].to_numpy(), probabilities, 1 - probabilities)))
    return incidents, np.concatenate(losses)


def _extract_signal(column, *, use_nulls=False):
    """Return the series whose mean River monitors: a null indicator, a mode indicator or a z-score."""
    if use_nulls:
        return np.asarray(column.is_null(), float)
    if column.type == pa.string():
        return (np.asarray(column) == "v1").astype(float)
    values = np.asarray(column.drop_null(), float)
    return (values - values.mean()) / values.std()


def _find_alarm_rows(detector, signal):
    alarm_rows = []
    for row_index, value in enumerate(signal.tolist()):
        detector.update(value)
        if detector.drift_detected:
            alarm_rows.append(row_index)
    return alarm_rows


def _summarize_alarms(detector_name, stream_count, row_count, alarm_count):
    return {
        "detector": detector_name,
        "streams": stream_count,
        "rows per stream": row_count,
        "alarms": alarm_count,
        "per million rows": 1e6 * alarm_count / stream_count / row_count,
    }


def _measure_false_alarms(scale):
    stream_count, row_count = max(1, round(STREAM_COUNT * scale)), max(50_000, int(ROW_COUNT * scale))
    streams = (_generate_batches(seed, row_count) for seed in range(stream_count))
    alarm_count = sum(len(_replay_batches(batches)[0]) for batches in streams)
    results = [_summarize_alarms("tidemill", stream_count, row_count, alarm_count)]
    row_count = int(RIVER_ROW_COUNT * scale)
    table = pa.Table.from_batches(_generate_batches(0, row_count)).drop_columns("label")
    signal_groups = {
        "each column": list(map(_extract_signal, table.columns)),
        "the loss": [_replay_batches(_generate_batches(0, row_count))[1]],
    }
    for name, detector_class in DETECTORS.items():
        for group_name, signals in signal_groups.items():
            alarm_count = sum(len(_find_alarm_rows(detector_class(), signal)) for signal in signals)
            results.append(_summarize_alarms(f"{name} on {group_name}", 1, row_count, alarm_count))
    print_table("False alarms on stationary streams of 50 features", results)


def _run_trial(change, seed):
    """Return each detector's alarm rows relative to the change, and whether the incident was correct."""
    kind, column = CHANGES[change]
    change_row = int(np.random.default_rng(seed).integers(30_000, 60_000))
    batches = list(_generate_batches(seed, change_row + ROWS_AFTER_CHANGE, change, change_row))
    incidents, signal = _replay_batches(batches)
    if kind == "feature":
        signal = _extract_signal(pa.Table.from_batches(batches)[column], use_nulls="null" in change)
    alarms = {"tidemill": [incident["row"] for incident in incidents]}
    alarms |= {name: _find_alarm_rows(detector_class(), signal) for name, detector_class in DETECTORS.items()}
    is_correct = [(incident["kind"], incident["feature"]) for incident in incidents] == [(kind, column)]
    return {name: np.array(rows) - change_row for name, rows in alarms.items()}, is_correct


def _measure_detection_delays(scale):
    results, trial_count = [], max(1, round(TRIAL_COUNT * scale))
    for index, change in enumerate(CHANGES, 1):
        trials = [_run_trial(change, 1000 * index + trial_index) for trial_index in range(trial_count)]
        correct_count = sum(is_correct for _, is_correct in trials)
        for name in trials[0][0]:
            alarm_rows = [alarms[name] for alarms, _ in trials]
            delays = [int(rows[rows >= 0][0]) for rows in alarm_rows if (rows >= 0).any()]
            results.append(
                {
                    "change": change,
                    "detector": name,
                    f"detected within {MAX_DELAY_ROWS:,} rows": sum(
                        delay <= MAX_DELAY_ROWS for delay in delays
                    ),
                    "one incident, correctly attributed": correct_count if name == "tidemill" else None,
                    "median delay": int(np.median(delays)) if delays else None,
                    "maximum delay": max(delays, default=None),
                    "mean alarms before": float(np.mean([np.sum(rows < 0) for rows in alarm_rows])),
                    "mean alarms after": float(np.mean([np.sum(rows >= 0) for rows in alarm_rows])),
                }
            )
    title = f"One change, {trial_count} trials each. River monitors only the changed column, or the loss"
    print_table(title, results)


def _print_incidents(title, path, run_directory, *arguments):
    measure_replay([path], run_directory, *arguments)
    records = map(json.loads, (run_directory / "drift.jsonl").read_text().splitlines())
    latest_records = {record["id"]: record for record in records if "id" in record}
    results = [
        {
            "opened at row": record["opened_row"],
            "closed at row": record["row"] if record["state"] == "closed" else None,
            "kind": record["kind"],
            "features": ", ".join(record["features"]),
            "effect": record["effect"],
            "outcome": record.get("outcome"),
        }
        for record in latest_records.values()
    ]
    print_table(title, results)


def run_benchmark(options):
    run_directory = options.work_directory / "drift"
    path = files("tidemill") / "replay_data" / "flights.parquet"
    arguments = ["--set", "data.id=id", "--set", "data.time=time"]
    _print_incidents("Incidents on replay_data/flights.parquet", path, run_directory, *arguments)
    if options.data_directory:
        path = options.data_directory / "streams" / "flights.csv.gz"
        _print_incidents("Incidents on streams/flights.csv.gz", path, run_directory)
    _measure_detection_delays(options.scale)
    _measure_false_alarms(options.scale)
