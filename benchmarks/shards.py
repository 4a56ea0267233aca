"""`--workers`: the effect of merging on accuracy and on time, and the speedup from a second worker."""

import re

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import clicklog
from benchmarks.common import measure_replay, print_table
from tidemill.runtime.frozen import FrozenRun
from tidemill_models.features.tables import flatten_table
from tidemill_models.learners.protocol import compute_row_losses

THROUGHPUT_ROW_COUNT = 20_000_000
ACCURACY_ROW_COUNT = 2_000_000
HOLDOUT_ROW_COUNT = 200_000
SHUFFLE_COUNT = 3


def _compute_holdout_loss(run_directory, holdout):
    batch = flatten_table(holdout.combine_chunks().to_batches()[0])
    predictions = FrozenRun(run_directory).get_predictor().predict(batch).predictions
    return float(compute_row_losses("binary", holdout["label"].to_numpy(), predictions).mean())


def _compare_holdout_losses(name, path, holdout, run_directory):
    measure_replay([path], run_directory)
    single_loss = _compute_holdout_loss(run_directory, holdout)
    _, summary = measure_replay([path], run_directory, "--workers", 4)
    merged_loss = _compute_holdout_loss(run_directory, holdout)
    row_indices = np.sort(pq.read_table(run_directory / "predictions")["row"].to_numpy())
    return {
        "data": name,
        "events": summary["events"],
        "each predicted once": np.array_equal(row_indices, np.arange(pq.read_metadata(path).num_rows)),
        "merges": summary["merges"],
        "one process": f"{single_loss:.5f}",
        "4 workers": f"{merged_loss:.5f}",
        "difference": f"{merged_loss / single_loss - 1:+.2%}",
    }


def _measure_accuracy(options):
    work_directory, run_directory = options.work_directory, options.work_directory / "shards"
    path = clicklog.ensure_file(work_directory, int(ACCURACY_ROW_COUNT * options.scale), "parquet")
    holdout_path = clicklog.ensure_file(
        work_directory, int(HOLDOUT_ROW_COUNT * options.scale), "parquet", seed=1
    )
    results = [_compare_holdout_losses("click log", path, pq.read_table(holdout_path), run_directory)]
    if options.data_directory:
        credit = pyarrow.csv.read_csv(options.data_directory / "streams/credit.csv.gz")
        path, train_count = work_directory / "credit-shuffled.parquet", len(credit) * 4 // 5
        for seed in range(SHUFFLE_COUNT if options.scale >= 1 else 1):
            shuffled = credit.take(np.random.default_rng(seed).permutation(len(credit)))
            pq.write_table(shuffled.slice(0, train_count), path)
            holdout = shuffled.slice(train_count)
            results.append(_compare_holdout_losses(f"credit, shuffle {seed}", path, holdout, run_directory))
    print_table("Holdout log loss of the merged model", results)


def _measure_throughput(options):
    run_directory, row_count = options.work_directory / "shards", int(THROUGHPUT_ROW_COUNT * options.scale)
    path = clicklog.ensure_file(options.work_directory, row_count, "jsonl")
    short_path = clicklog.ensure_file(options.work_directory, 20_000, "jsonl")
    measure_replay([short_path], run_directory, "--workers", 2)  # Fills the kernel cache.
    results, durations = [], {}
    for worker_count in (1, 2):
        startup_seconds = measure_replay([short_path], run_directory, "--workers", worker_count)[0].seconds
        (seconds, _, output), summary = measure_replay([path], run_directory, "--workers", worker_count)
        durations[worker_count] = seconds
        merge_seconds = float(re.search(r"Merging took ([\d.]+) s", output)[1])
        worker_seconds = worker_count * (seconds - startup_seconds - merge_seconds)
        results.append(
            {
                "workers": worker_count,
                "seconds": seconds,
                "events/s": row_count / seconds,
                "speedup over one worker": durations[1] / seconds,
                "start-up, s": startup_seconds,
                "worker µs per event": 1e6 * worker_seconds / row_count,
                "merges": summary["merges"],
                "seconds per merge": merge_seconds / summary["merges"],
                "time in merges": f"{merge_seconds / seconds:.1%}",
                "log loss": summary["log_loss"],
            }
        )
    title = f"Single-threaded workers on {row_count:,} JSON rows, whole processes with Ray's start-up"
    print_table(title, results)


def run_benchmark(options):
    _measure_accuracy(options)
    _measure_throughput(options)
