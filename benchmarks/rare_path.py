"""A logistic path on rare positives, from file to model, compared with R's glmnet."""

import numpy as np
import polars as pl
from scipy import special

from benchmarks.common import print_table
from benchmarks.path_fits import compute_deviance, fit_glmnet, fit_tidemill, predict_file

IMBALANCED_ROW_COUNT, IMBALANCED_COLUMN_COUNT, POSITIVE_FRACTION = 5_000_000, 20, 0.001
_CHUNK_ROWS = 250_000


def _generate_imbalanced_chunks(row_count, seed):
    """Yield frames of correlated normal inputs, half with non-zero slopes, and their true probabilities."""
    active_count = IMBALANCED_COLUMN_COUNT // 2
    slopes = np.append(np.linspace(0.6, 0.1, active_count) * (-1) ** np.arange(active_count), [0] * 10)

    def sample_inputs(random, size):
        independent = 0.8 * random.normal(size=(size, IMBALANCED_COLUMN_COUNT))
        return (independent + 0.6 * random.normal(size=(size, 1))).round(3)

    mean_odds = np.exp(sample_inputs(np.random.default_rng(0), 100_000) @ slopes).mean()
    intercept, random = np.log(POSITIVE_FRACTION / mean_odds), np.random.default_rng(seed)
    for start in range(0, row_count, _CHUNK_ROWS):
        matrix = sample_inputs(random, min(_CHUNK_ROWS, row_count - start))
        probabilities = special.expit(intercept + matrix @ slopes)
        frame = pl.from_numpy(matrix, [f"x{index}" for index in range(IMBALANCED_COLUMN_COUNT)])
        yield frame.with_columns(label=(random.random(len(frame)) < probabilities).astype(int)), probabilities


def run_benchmark(options):
    row_count, work_directory = max(int(IMBALANCED_ROW_COUNT * options.scale), 50_000), options.work_directory
    train_path, test_path = work_directory / f"rare-{row_count}.csv", work_directory / "rare-test.csv"
    with train_path.open("wb", buffering=0) as sink:
        for index, (frame, _) in enumerate(_generate_imbalanced_chunks(row_count, seed=1)):
            frame.write_csv(sink, include_header=not index)
    test_frame, probabilities = next(_generate_imbalanced_chunks(_CHUNK_ROWS, seed=2))
    test_frame.write_csv(test_path)
    baseline, _, coefficients = fit_glmnet(train_path, work_directory, "family = 'binomial'")
    design = np.column_stack([np.ones(len(test_frame)), test_frame.drop("label").to_numpy()])
    path_margins = coefficients.to_numpy() @ design.T
    best_deviance = min(compute_deviance(probabilities, special.expit(margins)) for margins in path_margins)
    fits = [("glmnet, no CV, best penalty on the test set", baseline, row_count, best_deviance)]
    for name, fold_count in (("tidemill, no CV, last penalty", 0), ("tidemill, 10-fold CV", 10)):
        measurement, summary = fit_tidemill(train_path, work_directory / "path", f"path.folds={fold_count}")
        deviance = compute_deviance(probabilities, predict_file(work_directory / "path", test_path))
        fits.append((name, measurement, summary["learned"], deviance))
    train_path.unlink()
    results = [
        {
            "program": name,
            "rows fitted": fitted_count,
            "peak MB": measurement.peak_mb,
            "expected test deviance": f"{deviance:.6f}",
            "relative to glmnet": f"{deviance / best_deviance - 1:+.3%}",
            "file to model, s": measurement.seconds,
            "speedup": baseline.seconds / measurement.seconds,
        }
        for name, measurement, fitted_count, deviance in fits
    ]
    title = f"{row_count:,} rows of {IMBALANCED_COLUMN_COUNT} numbers, {POSITIVE_FRACTION:.1%} positives"
    print_table(title, results)
