"""The label join on the click log: speed relative to Vowpal Wabbit, and memory with many pending events."""

import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import clicklog
from benchmarks.common import measure_medians, measure_replay, print_table
from benchmarks.replay_speed import measure_vowpal_wabbit

ROW_COUNT, PENDING_COUNT = 5_000_000, 10_000_000
_EVENTS_PER_SECOND = 1000
_START_TIME_MS = 1_700_000_000_000
_MEAN_DELAY_SECONDS = 5
_COLUMN_ARGUMENTS = ["--set", "data.id=id", "--set", "data.time=time"]


def _ensure_files(work_directory, row_count):
    """Return the cached paths of the log, with an id and a time in milliseconds, and of its clicks."""
    events_path = work_directory / f"impressions-{row_count}.parquet"
    clicks_path = work_directory / f"late-clicks-{row_count}.parquet"
    if clicks_path.exists():
        return events_path, clicks_path
    random, start, click_batches, writer = np.random.default_rng(0), 0, [], None
    for batch in clicklog.generate_batches(row_count):
        ids = start + np.arange(len(batch))
        keys = pa.record_batch({"id": ids, "time": _START_TIME_MS + ids * 1000 // _EVENTS_PER_SECOND})
        batch = batch.append_column("id", keys["id"]).append_column("time", keys["time"])
        writer = writer or pq.ParquetWriter(events_path, batch.schema)
        writer.write_batch(batch)
        click_batches.append(keys.filter(batch["label"].cast(pa.bool_())))
        start += len(batch)
    writer.close()
    frame = pl.from_arrow(pa.Table.from_batches(click_batches))
    delays_ms = random.exponential(1000 * _MEAN_DELAY_SECONDS, len(frame)).astype(np.int64)
    frame.with_columns(pl.col("time") + delays_ms, label=1).sort("time").write_parquet(clicks_path)
    return events_path, clicks_path


def _convert_to_csv(parquet_path):
    csv_path = parquet_path.with_suffix(".csv")
    if not csv_path.exists():
        pl.scan_parquet(parquet_path).sink_csv(temporary_path := csv_path.with_suffix(".partial"))
        temporary_path.rename(csv_path)
    return csv_path


def _measure_run(name, work_directory, events_path, clicks_path=None, pending_count=0):
    run_directory, arguments = work_directory / "join", list(_COLUMN_ARGUMENTS)
    if clicks_path:
        window = f"labels.window={pending_count // _EVENTS_PER_SECOND}s"
        arguments += ["--labels", clicks_path, "--set", window, "--set", "labels.default=0"]
    measurement, summary = measure_replay([events_path], run_directory, *arguments)
    result = {
        "run": name,
        "events/s": summary["events"] / measurement.seconds,
        "learned": summary["learned"],
        "pending": summary.get("labels", {}).get("pending"),
        "recent calibration": summary["recent"]["calibration"],
        "peak MB": measurement.peak_mb,
        "MB in pending/": sum(path.stat().st_size for path in run_directory.glob("pending/*")) / 1e6,
    }
    shutil.rmtree(run_directory)
    return result


def _measure_throughput(work_directory, row_count):
    parquet_paths, pending_count = _ensure_files(work_directory, row_count), max(row_count // 20, 1000)
    inputs = {"CSV": list(map(_convert_to_csv, parquet_paths)), "Parquet": parquet_paths}
    text_path = clicklog.ensure_file(work_directory, row_count, "vw")

    def measure_round():
        yield (baseline := measure_vowpal_wabbit("Vowpal Wabbit, text, no join", row_count, text_path))
        for format_name, paths in inputs.items():
            joined = _measure_run(f"joined, {format_name}", work_directory, *paths, pending_count)
            yield joined | {"speedup": joined["events/s"] / baseline["events/s"]}

    print_table(f"The label join on {row_count:,} impressions", measure_medians(measure_round))


def _measure_memory(work_directory, pending_count):
    """Replay 10% more than `pending_count` events, so that the oldest are read from the spill and learned."""
    paths = _ensure_files(work_directory, pending_count + pending_count // 10)
    result = _measure_run("joined, Parquet", work_directory, *paths, pending_count)
    del result["recent calibration"]  # Those events were all scored before the first label was learned.
    print_table(f"{pending_count:,} pending events", [result])


def run_benchmark(options):
    work_directory = options.work_directory
    _measure_run("kernel cache warm-up", work_directory, *_ensure_files(work_directory, 20_000), 5000)
    _measure_throughput(work_directory, int(ROW_COUNT * options.scale))
    _measure_memory(work_directory, max(int(PENDING_COUNT * options.scale), 1000))
