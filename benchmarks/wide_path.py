"""A lasso path of 100 models, from a click log that is generated into a pipe and never stored."""

import subprocess
import sys

import numpy as np
import polars as pl
from scipy import special

from benchmarks.common import print_table
from benchmarks.path_fits import compute_deviance, fit_tidemill, predict_file

ROW_COUNT = 54_000_000
CARDINALITIES = np.array([6, 40, 300, 3_000, 30_000, 200_000, 700_000, 1_500_000, 2_300_000, 3_000_000])
"""The level count of each column. Frequencies follow Zipf's law, and about 7 million levels occur."""
COLUMN_NAMES = [f"c{index}" for index in range(len(CARDINALITIES))]
_NONZERO_FRACTION = 0.3
"""The fraction of levels with a non-zero effect."""
_POSITIVE_FRACTION = 0.01
_CHUNK_ROWS = 250_000
_TEST_ROW_COUNT = 1_000_000


def _generate_chunks(row_count, seed):
    """Yield frames and their true probabilities. `seed` changes the rows but not the model."""
    model_random = np.random.default_rng(54)
    effects = [
        model_random.normal(0, 0.7, size + 1) * (model_random.random(size + 1) < _NONZERO_FRACTION)
        for size in CARDINALITIES
    ]

    def sample_features(random, count):
        ranks = [np.exp(np.log(size + 1) * random.random(count)).astype(np.int32) for size in CARDINALITIES]
        return ranks, sum(effect[rank] for effect, rank in zip(effects, ranks, strict=True))

    intercept = np.log(_POSITIVE_FRACTION / np.exp(sample_features(model_random, 200_000)[1]).mean())
    random = np.random.default_rng(seed)
    for start in range(0, row_count, _CHUNK_ROWS):
        ranks, margins = sample_features(random, min(_CHUNK_ROWS, row_count - start))
        probabilities = special.expit(intercept + margins)
        labels = (random.random(len(probabilities)) < probabilities).astype(np.int8)
        yield pl.DataFrame({"label": labels, **dict(zip(COLUMN_NAMES, ranks, strict=True))}), probabilities


def _write_log(row_count):
    """Write the log to standard output, and then its number of distinct features to standard error."""
    seen_masks = [np.zeros(size + 1, bool) for size in CARDINALITIES]
    for index, (frame, _) in enumerate(_generate_chunks(row_count, seed=1)):
        sys.stdout.buffer.write(frame.write_csv(include_header=not index).encode())
        for name, seen_mask in zip(COLUMN_NAMES, seen_masks, strict=True):
            seen_mask[frame[name].to_numpy()] = True
    print(sum(map(np.count_nonzero, seen_masks)), file=sys.stderr)


def run_benchmark(options):
    run_directory, test_path = (
        options.work_directory / "wide-path",
        options.work_directory / "wide-test.parquet",
    )
    command = [sys.executable, "-m", "benchmarks.wide_path", str(int(ROW_COUNT * options.scale))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as generator:
        assignments = f"data.categorical={','.join(COLUMN_NAMES)}", "path.folds=4"
        measurement, summary = fit_tidemill("-", run_directory, *assignments, stdin=generator.stdout)
        feature_count = int(generator.stderr.read())
    frames, probability_chunks = zip(*_generate_chunks(_TEST_ROW_COUNT, seed=2), strict=True)
    pl.concat(frames).write_parquet(test_path)
    probabilities, fit = np.concatenate(probability_chunks), summary["path"]
    metrics = {
        "rows": summary["events"],
        "features": feature_count,
        "rows fitted": fit["rows"],
        "features fitted": fit["features"],
        "models": fit["penalties"],
        "non-zeros of the selected model": fit["chosen"]["nonzeros"],
        "peak MB": measurement.peak_mb,
        "seconds, with 4-fold CV and a concurrent generator": measurement.seconds,
    }
    for name, predictions in {
        "base rate": np.full(len(probabilities), probabilities.mean()),
        "selected model": predict_file(run_directory, test_path),
        "true model": probabilities,
    }.items():
        metrics[f"expected test deviance, {name}"] = compute_deviance(probabilities, predictions)
    results = [{"metric": name, "value": value} for name, value in metrics.items()]
    print_table("A wide log through a pipe", results)


if __name__ == "__main__":
    _write_log(int(sys.argv[1]))
