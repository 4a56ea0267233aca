"""Measurement of whole processes, and Markdown output."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

TIDEMILL = [str(Path(sys.executable).with_name("tidemill"))]
VOWPAL_WABBIT = [sys.executable, "-m", "vowpalwabbit"]


class Measurement(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def _read_peak_mb(process):
    """Return Linux's `VmHWM`, or elsewhere the RSS. The peak from `wait4` would start at the parent's RSS."""
    status_path = Path(f"/proc/{process.pid}/status")
    if not status_path.exists():
        return psutil.Process(process.pid).memory_info().rss / 1e6
    return int(status_path.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _warm_page_cache(paths):
    """Read `paths`, so that disk latency affects none of the compared programs."""
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def measure_command(command, **popen_options):
    """Run `command` to completion and return its `Measurement`. Raise if its exit status is not 0."""
    _warm_page_cache(argument for argument in command if isinstance(argument, Path) and argument.is_file())
    with TemporaryFile() as log:
        start_time, peak_mb = time.perf_counter(), 0.0
        process = subprocess.Popen(
            list(map(str, command)), **({"stdout": log, "stderr": log} | popen_options)
        )
        while process.poll() is None:
            with suppress(IndexError, OSError, psutil.Error):
                peak_mb = max(peak_mb, _read_peak_mb(process))
            time.sleep(0.005)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read().decode()
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output[-3000:]}")
    return Measurement(seconds, peak_mb, output)


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def measure_replay(paths, run_directory, *arguments, label="label", program=TIDEMILL, **popen_options):
    """Delete `run_directory` and replay `paths` into it. Return the `Measurement` and the run's summary."""
    shutil.rmtree(run_directory, ignore_errors=True)
    command = [*program, "replay", *paths, "--label", label, "--out", run_directory, *arguments]
    return measure_command(command, **popen_options), read_summary(run_directory)


def measure_medians(measure_round, round_count=3):
    """Return the medians of what `measure_round()` yields, so that compared programs alternate."""
    rounds = [list(measure_round()) for _ in range(round_count)]
    return [
        {
            key: statistics.median(other[key] for other in repeats) if isinstance(value, float) else value
            for key, value in repeats[0].items()
        }
        for repeats in zip(*rounds, strict=True)
    ]


def _format_cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def print_table(title, results):
    """Print a Markdown table with a row for each dict in `results`, and a column for each key."""
    columns = list(dict.fromkeys(name for result in results for name in result))
    rows = [columns, ["---"] * len(columns)]
    rows += [[_format_cell(result.get(name)) for name in columns] for result in results]
    print(f"\n## {title}\n", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
