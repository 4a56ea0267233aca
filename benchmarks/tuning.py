"""The effect of each optimization in `tidemill.runtime.process` on a replay's time and peak memory.

Each configuration disables one optimization, or all. The configurations run in alternation as whole
processes, so that changes in the machine's speed affect all of them. The default configuration runs twice
in each round: the difference between its two rows is the measurement noise.
"""

import os
import statistics
import sys

from benchmarks import clicklog
from benchmarks.common import measure_replay, print_table
from benchmarks.tuning_cli import OPTIMIZATIONS

SHORT_ROW_COUNT = 1000
LONG_ROW_COUNT = 3_000_000
ROUND_COUNT = 5
CONFIGURATIONS = {
    "none": (),
    **{name: (name,) for name in OPTIMIZATIONS},
    "all": OPTIMIZATIONS,
    "none (control)": (),
}


def _measure_configuration(disabled_names, path, run_directory):
    program = [sys.executable, "-m", "benchmarks.tuning_cli", ",".join(disabled_names)]
    # An inherited value would take precedence over the one that `tune_process` sets.
    tuned_names = "ARROW_DEFAULT_MEMORY_POOL", "OPENBLAS_THREAD_TIMEOUT"
    env = {name: value for name, value in os.environ.items() if name not in tuned_names}
    return measure_replay([path], run_directory, program=program, env=env)[0]


def _compare_configurations(path, run_directory, round_count):
    """Return a result for each configuration. A time change is the median of the ratios within a round."""
    names = list(CONFIGURATIONS)
    measurements = {name: [] for name in names}
    for round_index in range(round_count):
        for name in reversed(names) if round_index % 2 else names:
            measurements[name].append(_measure_configuration(CONFIGURATIONS[name], path, run_directory))
    default_peak_mb = statistics.median(run.peak_mb for run in measurements["none"])
    results = []
    for name, runs in measurements.items():
        pairs = zip(runs, measurements["none"], strict=True)
        time_changes = [run.seconds / default.seconds - 1 for run, default in pairs]
        peak_mb = statistics.median(run.peak_mb for run in runs)
        results.append(
            {
                "disabled": name,
                "seconds": statistics.median(run.seconds for run in runs),
                "time change": f"{statistics.median(time_changes):+.1%}",
                "time change range": f"{min(time_changes):+.1%} to {max(time_changes):+.1%}",
                "peak MB": peak_mb,
                "memory change": f"{peak_mb / default_peak_mb - 1:+.1%}",
            }
        )
    return results


def run_benchmark(options):
    run_directory = options.work_directory / "tuning"
    round_count = max(1, round(ROUND_COUNT * min(options.scale, 1)))
    for row_count in (SHORT_ROW_COUNT, max(int(LONG_ROW_COUNT * options.scale), SHORT_ROW_COUNT)):
        path = clicklog.ensure_file(options.work_directory, row_count, "csv")
        _measure_configuration((), path, run_directory)  # Fills the kernel cache.
        title = f"Process tuning: replay of {row_count:,} CSV rows, whole process, median of {round_count}"
        print_table(title, _compare_configurations(path, run_directory, round_count))
