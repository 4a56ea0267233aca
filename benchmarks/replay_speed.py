"""Replay throughput on the click log, compared with baselines: whole processes on default settings."""

import re
import sys
from functools import partial

from benchmarks import clicklog
from benchmarks.common import VOWPAL_WABBIT, measure_command, measure_medians, measure_replay, print_table

ROW_COUNT = 10_000_000
LOOP_ROW_COUNT = 200_000
"""The Python loops are too slow for `ROW_COUNT`. Their timer starts after their imports."""
LOOP_LIBRARIES = ("vowpalwabbit", "river", "sklearn")
CROSSES = [("c1", "c2"), ("c3", "c4"), ("c5", "c6"), ("c7", "c8")]


def measure_vowpal_wabbit(name, row_count, path, *arguments):
    command = [*VOWPAL_WABBIT, "-d", path, "--loss_function", "logistic", "-b", 22, *arguments]
    measurement = measure_command(command)
    loss = float(re.search(r"average loss = ([\d.]+)", measurement.output)[1])
    rate = row_count / measurement.seconds
    return {"run": name, "events/s": rate, "log loss": loss, "peak MB": measurement.peak_mb}


def _measure_tidemill(run_directory, name, row_count, path, baseline, *arguments):
    measurement, summary = measure_replay([path], run_directory, *arguments)
    rate = row_count / measurement.seconds
    result = {"run": name, "events/s": rate, "log loss": summary["log_loss"], "peak MB": measurement.peak_mb}
    return result | {"speedup over its baseline": baseline and rate / baseline["events/s"]}


def _measure_python_loop(library, path):
    measurement = measure_command([sys.executable, "-m", "benchmarks.loops", library, path])
    rate, loss = map(float, measurement.output.split()[-2:])
    return {"run": f"{library} loop, JSON lines", "events/s": rate, "log loss": loss}


def run_benchmark(options):
    row_count = int(ROW_COUNT * options.scale)
    run_directory, cache_path = options.work_directory / "replay", options.work_directory / "clicks.cache"
    ensure_file = partial(clicklog.ensure_file, options.work_directory)
    measure_tidemill = partial(_measure_tidemill, run_directory)
    namespaces = dict(zip([name for pair in CROSSES for name in pair], "ABCDEFGH", strict=True))
    paths = {suffix: ensure_file(row_count, suffix) for suffix in ("csv", "parquet", "jsonl", "vw")}
    crossed_path = ensure_file(row_count, "vw", namespaces=namespaces)
    for suffix in paths:  # Fills the kernel cache.
        measure_replay([ensure_file(20_000, suffix)], run_directory)

    loop_path, short_path = (
        ensure_file(min(row_count, LOOP_ROW_COUNT), "jsonl"),
        ensure_file(row_count // 10, "csv"),
    )
    cache_arguments = ["--cache_file", cache_path]
    quadratics = [token for left, right in CROSSES for token in ("-q", namespaces[left] + namespaces[right])]
    crosses = ["--set", f"features.crosses={[list(pair) for pair in CROSSES]}"]
    measure_vowpal_wabbit("cache creation", row_count, paths["vw"], *cache_arguments, "-k")

    def measure_round():
        yield (text := measure_vowpal_wabbit("Vowpal Wabbit, text", row_count, paths["vw"]))
        yield measure_tidemill("tidemill, CSV", row_count, paths["csv"], text)
        yield measure_tidemill("tidemill, Vowpal Wabbit text", row_count, paths["vw"], text)
        yield measure_tidemill("tidemill, CSV, 10% of the rows", row_count // 10, short_path, None)
        yield (
            cache := measure_vowpal_wabbit("Vowpal Wabbit, cache", row_count, paths["vw"], *cache_arguments)
        )
        yield measure_tidemill("tidemill, Parquet", row_count, paths["parquet"], cache)
        yield (
            crossed := measure_vowpal_wabbit("Vowpal Wabbit, 4 crosses", row_count, crossed_path, *quadratics)
        )
        yield measure_tidemill("tidemill, CSV, 4 crosses", row_count, paths["csv"], crossed, *crosses)
        yield from (loops := [_measure_python_loop(name, loop_path) for name in LOOP_LIBRARIES])
        fastest_loop = max(loops, key=lambda result: result["events/s"])
        yield measure_tidemill("tidemill, JSON lines", row_count, paths["jsonl"], fastest_loop)

    print_table(f"Replay of {row_count:,} clicks", measure_medians(measure_round))
    cache_path.unlink()
