"""CPU time of each replay stage on the click log, measured in one thread with default settings."""

import shutil
import time
from collections import Counter

from benchmarks import clicklog
from benchmarks.common import print_table
from tidemill.engine.engine import Engine
from tidemill.runtime.process import tune_process
from tidemill.settings.loading import load_settings
from tidemill.sinks.files import FileSinks
from tidemill.sources.files import FileSource
from tidemill.steps import Step
from tidemill.store.directory import RunDirectory

ROW_COUNT = 10_000_000
WARMUP_ROW_COUNT = 20_000


def _add_timer(owner, method_name, seconds, stage):
    """Replace a method of the instance `owner` by one that adds its CPU time to `seconds[stage]`."""
    method = getattr(owner, method_name)

    def call_timed(*arguments, **options):
        start_time = time.thread_time()
        result = method(*arguments, **options)
        seconds[stage] += time.thread_time() - start_time
        return result

    setattr(owner, method_name, call_timed)


def _measure_stages(path, run_directory):
    """Return the microseconds per event of each stage."""
    shutil.rmtree(run_directory, ignore_errors=True)
    run_directory.mkdir()
    settings, seconds = load_settings(None, ["data.label=label"]), Counter()
    engine = Engine(settings)
    _add_timer(engine.preprocessor.encoder, "encode", seconds, "encode")
    _add_timer(engine.selector.main.learner, "predict_and_learn", seconds, "learn")
    _add_timer(engine, "_update_drift_monitor", seconds, "drift")
    _add_timer(engine.selector.evaluator, "evaluate", seconds, "metrics")
    _add_timer(engine.sample, "add_events", seconds, "sample")
    with FileSinks(RunDirectory(run_directory), {}, outcomes=False) as sinks:
        _add_timer(sinks, "write", seconds, "write")
        start_time = read_start_time = time.thread_time()
        for batch, _ in FileSource([str(path)], settings, None, keep_dictionaries=True):
            seconds["read"] += time.thread_time() - read_start_time
            sinks.write(engine.process_step(Step(events=batch)))
            read_start_time = time.thread_time()
        total = time.thread_time() - start_time
    stages = {**seconds, "other": total - seconds.total(), "total": total}
    return {stage: 1e6 * value / engine.event_count for stage, value in stages.items()}


def run_benchmark(options):
    tune_process()
    results, run_directory = [], options.work_directory / "stages"
    for suffix in ("parquet", "csv"):
        for row_count in (WARMUP_ROW_COUNT, int(ROW_COUNT * options.scale)):  # The first loads the kernels.
            path = clicklog.ensure_file(options.work_directory, row_count, suffix)
            microseconds = _measure_stages(path, run_directory)
        results.append({"input": suffix, **microseconds})
    print_table("CPU microseconds per event", results)
