"""Intervals for a path's coefficients: coverage, and little bootstraps against the ordinary bootstrap."""

import time

import numpy as np
import statsmodels.api as sm

from benchmarks.common import print_table
from tidemill_models.paths.features import InputMatrix
from tidemill_models.paths.intervals import BootstrapOptions, combine_parts, run_little_bootstraps
from tidemill_models.paths.losses import Response
from tidemill_models.paths.path import PathOptions, Problem, fit_path
from tidemill_models.paths.resampling import divide_and_average, map_in_threads

TRUE_COEFFICIENTS = np.array([0.3, 0.5, -0.5, 0.3, -0.3, 0.1, 0, 0, 0, 0, 0])
"""The intercept is first."""
COVERAGE_ROW_COUNT, TRIAL_COUNT, PART_COUNT = 10_000, 200, 5
SPEED_ROW_COUNT = 1_000_000
SUBSET_COUNT, RESAMPLE_COUNT = 4, 25
_OPTIONS = PathOptions(lambdas=[0])


def _generate_problem(loss, row_count, seed):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(row_count, len(TRUE_COEFFICIENTS) - 1)) + 0.5 * random.normal(
        size=(row_count, 1)
    )
    signal = TRUE_COEFFICIENTS[0] + matrix @ TRUE_COEFFICIENTS[1:]
    labels = (
        signal + random.normal(size=row_count)
        if loss == "squared"
        else signal > random.logistic(size=row_count)
    )
    inputs, response = (
        InputMatrix.from_matrix(matrix),
        Response(loss, labels.astype(float), np.ones(row_count)),
    )
    return inputs, response, fit_path(Problem.from_inputs(inputs, response.weights, _OPTIONS), response)


def _run_trial(loss, seed):
    """Return each method's intervals on one simulated data set."""
    inputs, response, path = _generate_problem(loss, COVERAGE_ROW_COUNT, seed)
    parts = np.arange(COVERAGE_ROW_COUNT) % PART_COUNT
    averaged = divide_and_average(inputs, response, parts, _OPTIONS)
    bootstrap = BootstrapOptions(SUBSET_COUNT, RESAMPLE_COUNT, seed)
    return {
        "little bootstraps": run_little_bootstraps(inputs, response, path, 0, _OPTIONS, bootstrap),
        "consensus of parts": combine_parts(inputs, response, parts, averaged, 0, COVERAGE_ROW_COUNT),
        "mean of parts": averaged.compute_intervals(0),
    }


def _measure_coverage(options):
    results, trial_count = [], max(2, round(TRIAL_COUNT * options.scale))
    for loss in ("squared", "logistic"):
        trials = [_run_trial(loss, seed) for seed in range(trial_count)]
        for method in trials[0]:
            lower, upper = np.array(
                [(trial[method].lower, trial[method].upper) for trial in trials]
            ).swapaxes(0, 1)
            coverage = np.mean((lower <= TRUE_COEFFICIENTS) & (upper >= TRUE_COEFFICIENTS))
            metrics = {"coverage": f"{coverage:.1%}", "mean width": float(np.mean(upper - lower))}
            results.append({"loss": loss, "method": method, "intervals": lower.size, **metrics})
    print_table(f"95% intervals on {COVERAGE_ROW_COUNT:,} rows, with no penalty", results)


def _measure_speed(options):
    """Both methods make the same number of refits on two threads, so their Monte Carlo errors are equal."""
    row_count, results = max(int(SPEED_ROW_COUNT * options.scale), 10_000), []
    inputs, response, path = _generate_problem("logistic", row_count, seed=0)
    expected = sm.Logit(response.labels, sm.add_constant(inputs.matrix.toarray())).fit(disp=0).bse
    for method, subset_size in (("ordinary bootstrap", row_count), ("little bootstraps", None)):
        bootstrap = BootstrapOptions(SUBSET_COUNT, RESAMPLE_COUNT, subset_size=subset_size)
        start_time = time.perf_counter()
        intervals = run_little_bootstraps(inputs, response, path, 0, _OPTIONS, bootstrap, map_in_threads)
        seconds, error = (
            time.perf_counter() - start_time,
            np.abs(intervals.standard_errors / expected - 1).mean(),
        )
        speedup = results[0]["seconds"] / seconds if results else 1.0
        results.append(
            {"method": method, "error of the width": f"{error:.1%}", "seconds": seconds, "speedup": speedup}
        )
    print_table(
        f"{SUBSET_COUNT * RESAMPLE_COUNT} logistic refits on {row_count:,} rows, against statsmodels", results
    )


def run_benchmark(options):
    _measure_coverage(options)
    _measure_speed(options)
