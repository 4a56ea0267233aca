"""Start-up time of the commands: `--help`, the first replay, which compiles the kernels, and later runs."""

import os
import statistics
from tempfile import TemporaryDirectory

from benchmarks import clicklog
from benchmarks.common import TIDEMILL, measure_command, measure_replay, print_table

REPEAT_COUNT = 5


def run_benchmark(options):
    path = clicklog.ensure_file(options.work_directory, 1000, "csv")
    run_directory = options.work_directory / "startup"
    with TemporaryDirectory() as cache_directory:
        env = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        first_seconds = measure_replay([path], run_directory, env=env)[0].seconds
        results = [{"command": "first replay of 1,000 rows", "seconds": first_seconds}]
        for name, measure_once in {
            "later replay of 1,000 rows": lambda: measure_replay([path], run_directory, env=env)[0],
            "predict, 1,000 rows": lambda: measure_command(
                [*TIDEMILL, "predict", run_directory, path], env=env
            ),
            "inspect": lambda: measure_command([*TIDEMILL, "inspect", run_directory], env=env),
            "report": lambda: measure_command([*TIDEMILL, "report", run_directory], env=env),
            "--help": lambda: measure_command([*TIDEMILL, "--help"]),
        }.items():
            seconds = statistics.median(measure_once().seconds for _ in range(REPEAT_COUNT))
            results.append({"command": name, "seconds": seconds})
    print_table(f"Start-up, median of {REPEAT_COUNT}", results)
