"""River's adaptive random forest, trained on every row and on a local case-control sample."""

import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from river import forest

from benchmarks.common import print_table
from tests.support import run_replay
from tidemill.settings.loading import load_settings

SYNTHETIC_ROW_COUNT = 100_000
FOREST_SETTINGS = ["model.kind=river", "model.class=benchmarks.adapters.TimedForest"]
SAMPLED_SETTINGS = [*FOREST_SETTINGS, "sampler.kind=local"]


class TimedForest(forest.ARFClassifier):
    """River's defaults. The timers are class attributes, so that snapshots do not include them."""

    learn_seconds = predict_seconds = 0.0

    def learn_one(self, x, y, **options):
        start_time = time.process_time()
        super().learn_one(x, y, **options)
        TimedForest.learn_seconds += time.process_time() - start_time

    def predict_proba_one(self, x, **options):
        start_time = time.process_time()
        probabilities = super().predict_proba_one(x, **options)
        TimedForest.predict_seconds += time.process_time() - start_time
        return probabilities


def _generate_interaction_table(row_count):
    """Return a table of ten normal inputs, and the true model's log loss.

    The label depends on `x0` and on the sign of `x1 * x2`.
    """
    random = np.random.default_rng(0)
    inputs = random.normal(size=(10, row_count))
    probabilities = 1 / (1 + np.exp(5.5 - inputs[0] - 3 * (inputs[1] * inputs[2] > 0)))
    labels = random.random(row_count) < probabilities
    true_loss = float(-np.log(np.where(labels, probabilities, 1 - probabilities)).mean())
    columns = {f"x{index}": values for index, values in enumerate(inputs)}
    return pa.table(columns | {"label": labels}), true_loss


def _compare_models(table, models, work_directory):
    path, run_directory, results = work_directory / "adapters.parquet", work_directory / "adapters", []
    pq.write_table(table, path)
    for name, assignments in models.items():
        shutil.rmtree(run_directory, ignore_errors=True)
        TimedForest.learn_seconds = TimedForest.predict_seconds = 0.0
        summary = run_replay(path, run_directory, load_settings(None, ["data.label=label", *assignments]))
        results.append(
            {
                "model": name,
                "rows learned": summary["learned"],
                "forest training, CPU s": TimedForest.learn_seconds or None,
                "forest prediction, CPU s": TimedForest.predict_seconds or None,
                "AUC": summary["auc"],
                "log loss": summary["log_loss"],
                "mean prediction / base rate": summary["mean_prediction"] / summary["mean_label"],
            }
        )
    return results


def run_benchmark(options):
    table, true_loss = _generate_interaction_table(max(int(SYNTHETIC_ROW_COUNT * options.scale), 2000))
    models = {"pilot only": [], "forest, sampled": SAMPLED_SETTINGS}
    results = _compare_models(table, models, options.work_directory)
    results.append({"model": "true model", "log loss": true_loss})
    print_table(f"A synthetic interaction, {len(table):,} rows", results)
    if options.data_directory is None:
        return
    table = pyarrow.csv.read_csv(options.data_directory / "streams" / "protein.csv.gz")
    table = table.slice(0, max(int(len(table) * options.scale), 2000))
    models = {
        "pilot only": [],
        "forest, every row, uncalibrated": [*FOREST_SETTINGS, "model.calibrate=false"],
        "forest, every row": FOREST_SETTINGS,
        "forest, sampled": SAMPLED_SETTINGS,
        "forest, sampled, c = 1": [*SAMPLED_SETTINGS, "sampler.c=1"],
    }
    print_table(f"protein, {len(table):,} rows", _compare_models(table, models, options.work_directory))
