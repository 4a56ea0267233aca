"""Time and memory for other input shapes and formats, for each model kind, and for the other commands."""

import subprocess

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from benchmarks import clicklog
from benchmarks.common import TIDEMILL, VOWPAL_WABBIT, measure_command, measure_replay, print_table

CLICK_COUNT = 1_000_000
MODEL_SETTINGS = [
    "model.kind=logistic",
    "model.kind=linear",
    "model.kind=poisson",
    "model.kind=svm",
    "model.kind=softmax",
    "model.kind=fm",
    "model.l1=0.0001",
    "model.l1=auto",
    "model.error_bars=bootstrap",
    "sampler.kind=local",
]


def _sample_labels(random, margins):
    return (margins + random.logistic(size=len(margins)) > 0).astype(np.int8)


def _create_numeric_writer(column_count):
    def write_numbers(path, row_count, random):
        values = random.normal(size=(row_count, column_count)).round(3)
        frame = pl.from_numpy(values, [f"x{index}" for index in range(column_count)])
        frame.with_columns(label=_sample_labels(random, values[:, 0] - values[:, 1])).write_csv(path)

    return write_numbers


def _write_text(path, row_count, random):
    ranks = (50_000 ** random.random((row_count, 30))).astype(np.int64)
    labels = _sample_labels(random, np.random.default_rng(1).normal(0, 0.4, 50_001)[ranks].sum(1))
    texts = pl.Series(ranks).arr.to_list().list.eval(pl.format("w{}", pl.element())).list.join(" ")
    if path.suffix == ".vw":
        lines = pl.select(pl.format("{} | {}", pl.Series(labels * 2 - 1), texts))
        lines.write_csv(path, include_header=False, quote_style="never")
    else:
        pl.DataFrame({"label": labels, "text": texts}).write_csv(path)


def _write_truncated_clicks(path, row_count, random):
    source_path = clicklog.ensure_file(path.parent, row_count, path.suffix[1:])
    with source_path.open("rb") as source, path.open("wb") as sink:
        sink.writelines(line[:60] + b"\n" if index % 100 == 99 else line for index, line in enumerate(source))


def _write_changing_schema(path, row_count, random):
    """Each record has 12 of 60 fields, and every 50,000 records new fields replace ten of the 60."""
    with path.open("wb") as sink:
        for row_index, values in enumerate(random.integers(0, 100, (row_count, 12)).tolist()):
            first_field = row_index // 50_000 * 10
            names = (f"f{first_field + 5 * index + value % 5}" for index, value in enumerate(values))
            record = dict(zip(names, values, strict=True)) | {"label": int(values[0] > values[1])}
            sink.write(orjson.dumps(record) + b"\n")


def _write_european_csv(path, row_count, random):
    prices = random.lognormal(3, 1, row_count).round(2)
    dates = pl.Series(np.datetime64("2025-01-13") + np.arange(row_count) * 300 // row_count)
    labels = _sample_labels(random, np.log(prices) - 3)
    frame = pl.DataFrame({"Day": dates.dt.strftime("%d.%m.%Y"), "Price": prices, "Label": labels})
    frame.write_csv(path, separator=";", decimal_comma=True, line_terminator="\r\n")


def _write_gzipped_clicks(path, row_count, random):
    with pa.output_stream(path) as sink:
        sink.write(clicklog.ensure_file(path.parent, row_count, "csv").read_bytes())


def _read_clicks(path, row_count):
    return pl.read_parquet(clicklog.ensure_file(path.parent, row_count, "parquet"))


def _write_quoted_clicks(path, row_count, random):
    _read_clicks(path, row_count).write_csv(path, quote_style="non_numeric")


def _write_nested_clicks(path, row_count, random):
    groups = {"counts": pl.struct(clicklog.COUNT_COLUMNS), "ids": pl.struct(clicklog.CATEGORY_COLUMNS)}
    _read_clicks(path, row_count).select("label", **groups).write_ndjson(path)


def _write_avro_clicks(path, row_count, random):
    _read_clicks(path, row_count).write_avro(path, name="Click")


SHAPES = [
    ("5 numbers", "csv", 10_000_000, _create_numeric_writer(5)),
    ("2,000 numbers", "csv", 20_000, _create_numeric_writer(2000)),
    ("30 words", "csv", 1_000_000, _write_text),
    ("30 words", "vw", 1_000_000, _write_text),
    ("clicks, 1% truncated", "csv", CLICK_COUNT, _write_truncated_clicks),
    ("clicks, 1% truncated", "jsonl", CLICK_COUNT, _write_truncated_clicks),
    ("changing schema", "jsonl", 1_000_000, _write_changing_schema),
    ("decimal commas and locale dates", "csv", 2_000_000, _write_european_csv),
    ("clicks", "csv.gz", CLICK_COUNT, _write_gzipped_clicks),
    ("clicks, quoted", "csv", CLICK_COUNT, _write_quoted_clicks),
    ("clicks, nested", "jsonl", CLICK_COUNT, _write_nested_clicks),
    ("clicks", "avro", CLICK_COUNT, _write_avro_clicks),
]


def _measure_file(name, path, run_directory, *arguments):
    (seconds, peak_mb, _), summary = measure_replay([path], run_directory, *arguments)
    result = {"run": name, "rows": summary["events"], "seconds": seconds, "peak MB": peak_mb}
    if path.suffix == ".vw":
        command = [*VOWPAL_WABBIT, "-d", path, "--loss_function", "logistic", "-b", 22]
        result["Vowpal Wabbit, seconds"] = measure_command(command).seconds
    return result


def _measure_inputs(options):
    run_directory, results = options.work_directory / "shapes", []
    for index, (name, suffix, full_row_count, write_file) in enumerate(SHAPES):
        sizes = []
        for row_count in (
            1000,
            1000,
            int(full_row_count * options.scale),
        ):  # The first fills the kernel cache.
            if not (path := options.work_directory / f"shape-{index}-{row_count}.{suffix}").exists():
                write_file(path, row_count, np.random.default_rng(index))
            sizes.append(_measure_file(f"{name}, {suffix}", path, run_directory))
        results.append(sizes[2] | {"seconds for 1,000 rows": sizes[1]["seconds"]})
    for suffix in ("csv", "jsonl", "vw"):
        path = clicklog.ensure_file(options.work_directory, int(CLICK_COUNT * options.scale), suffix)
        results.append(_measure_file(f"clicks, {suffix}", path, run_directory))
    if options.data_directory:
        for name in ("flights", "protein"):
            path = options.data_directory / f"streams/{name}.csv.gz"
            results.append(_measure_file(f"{name}, csv.gz", path, run_directory))
    print_table("Replay of other inputs", results)


def _measure_models_and_commands(options):
    run_directory, results = options.work_directory / "shapes", []
    warmup_path = clicklog.ensure_file(options.work_directory, 1000, "csv")
    path = clicklog.ensure_file(options.work_directory, int(CLICK_COUNT * options.scale), "csv")
    for setting in MODEL_SETTINGS:
        measure_replay([warmup_path], run_directory, "--set", setting)
        results.append(_measure_file(setting, path, run_directory, "--set", setting))
    commands = {"predict": [path], "sample": ["--to", run_directory / "sample.parquet"], "report": []}
    for name, arguments in commands.items():
        for _ in range(2):  # The first fills the kernel cache.
            measurement = measure_command(
                [*TIDEMILL, name, run_directory, *arguments], stdout=subprocess.DEVNULL
            )
        results.append({"run": name, "seconds": measurement.seconds, "peak MB": measurement.peak_mb})
    print_table("Each model kind and command, on the click log", results)


def run_benchmark(options):
    _measure_inputs(options)
    _measure_models_and_commands(options)
