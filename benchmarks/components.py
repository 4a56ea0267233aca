"""Sparse MCA of three-level columns: selection, memory on a long file, and speed against prince."""

import shutil
import sys

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import TIDEMILL, measure_command, print_table, read_summary

ROW_COUNT, COLUMN_COUNT, RELATED_COUNT = 5_000_000, 500, 10
_CHUNK_ROWS, _MIN_ROW_COUNT, _PROBE_ROW_COUNT = 50_000, 2000, 5000
_USABLE_MEMORY_FRACTION = 0.8
_PRINCE_SCRIPT = """
import sys, pandas, prince
print(prince.MCA(n_components=2, random_state=0).fit(pandas.read_parquet(sys.argv[1])).eigenvalues_)
"""


def _write_survey(work_directory, row_count):
    """Write a Parquet file in which each related column copies one hidden answer half of the time."""
    path, random, levels = work_directory / "survey.parquet", np.random.default_rng(0), pa.array(list("abc"))
    schema = pa.schema({f"q{index}": pa.dictionary(pa.int8(), pa.string()) for index in range(COLUMN_COUNT)})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, row_count, _CHUNK_ROWS):
            codes = random.integers(0, 3, (COLUMN_COUNT, min(_CHUNK_ROWS, row_count - start)), np.int8)
            related, hidden = codes[:RELATED_COUNT], random.integers(0, 3, codes.shape[1], np.int8)
            related[:] = np.where(random.random(related.shape) < 0.5, hidden, related)
            writer.write_table(
                pa.table([pa.DictionaryArray.from_arrays(row, levels) for row in codes], schema)
            )
    return path


def _measure_prince(path):
    return measure_command([sys.executable, "-c", _PRINCE_SCRIPT, path])


def _estimate_prince_capacity(work_directory):
    """Extrapolate prince's peak memory to the available memory, which avoids running out of it."""
    small, large = (
        _measure_prince(_write_survey(work_directory, count)).peak_mb
        for count in (_PROBE_ROW_COUNT, 2 * _PROBE_ROW_COUNT)
    )
    usable_mb = _USABLE_MEMORY_FRACTION * psutil.virtual_memory().available / 1e6
    return int(_PROBE_ROW_COUNT * (1 + (usable_mb - small) / (large - small)))


def _measure_tidemill(path, row_count):
    shutil.rmtree(run_directory := path.with_name("components"), ignore_errors=True)
    measurement = measure_command([*TIDEMILL, "components", path, "--out", run_directory])
    components = read_summary(run_directory)["components"]["components"]
    selected = {name for component in components for name in component["columns"]}
    related = {f"q{index}" for index in range(RELATED_COUNT)}
    counts = {"related selected": len(selected & related), "others selected": len(selected - related)}
    return _format_result("tidemill", row_count, measurement) | counts


def _format_result(program, row_count, measurement):
    return {
        "program": program,
        "rows": row_count,
        "peak MB": measurement.peak_mb,
        "seconds": measurement.seconds,
    }


def run_benchmark(options):
    directory = options.work_directory
    _measure_tidemill(_write_survey(directory, _MIN_ROW_COUNT), _MIN_ROW_COUNT)  # Compiles the kernels.
    shared_count, long_count = (
        max(int(count * options.scale), _MIN_ROW_COUNT)
        for count in (_estimate_prince_capacity(directory), ROW_COUNT)
    )
    path = _write_survey(directory, shared_count)
    baseline, result = _measure_prince(path), _measure_tidemill(path, shared_count)
    results = [
        _format_result("prince", shared_count, baseline),
        result | {"speedup": baseline.seconds / result["seconds"]},
    ]
    results.append(_measure_tidemill(_write_survey(directory, long_count), long_count))
    path.unlink()
    print_table(
        f"Two components of {COLUMN_COUNT} three-level columns, {RELATED_COUNT} of them related", results
    )
