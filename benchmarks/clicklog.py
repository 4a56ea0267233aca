"""The click-log workload: 13 heavy-tailed counts, 26 hexadecimal categories, labels from a known model."""

from contextlib import ExitStack

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

COUNT_COLUMNS = [f"i{number}" for number in range(1, 14)]
CATEGORY_COLUMNS = [f"c{number}" for number in range(1, 27)]
_CARDINALITIES = np.geomspace(3, 1_000_000, len(CATEGORY_COLUMNS)).round()
_MISSING_FRACTION = 0.15
_POSITIVE_FRACTION = 0.22
_CHUNK_ROWS = 250_000
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def _format_hexadecimal(numbers):
    digits = _HEX_DIGITS[(numbers[:, None] >> np.arange(28, -1, -4, dtype=np.uint32)) & 15]
    offsets = np.arange(0, digits.size + 1, 8, dtype=np.int32)
    return pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(digits))


def generate_batches(row_count, seed=0):
    """Yield record batches with a `label` and the features. `seed` changes the rows but not the model."""
    model_random = np.random.default_rng(2013)
    slopes = model_random.normal(0, 0.12, len(COUNT_COLUMNS))
    effects = [model_random.normal(0, 0.22, int(size) + 1) for size in _CARDINALITIES]
    level_ids = [model_random.integers(0, 2**32, int(size) + 1, dtype=np.uint32) for size in _CARDINALITIES]

    def sample_features(random, size):
        columns, margins = {}, np.zeros(size)
        for index, name in enumerate(COUNT_COLUMNS):
            counts = random.lognormal(0.5 + index / 4, 1.5, size).astype(np.int64)
            missing_mask = random.random(size) < _MISSING_FRACTION
            columns[name] = pa.array(counts, mask=missing_mask)
            margins += slopes[index] * np.log1p(counts) * ~missing_mask
        for index, name in enumerate(CATEGORY_COLUMNS):
            ranks = ((_CARDINALITIES[index] + 1) ** random.random(size)).astype(np.int64)
            columns[name] = _format_hexadecimal(level_ids[index][ranks])
            margins += effects[index][ranks]
        return columns, margins

    noisy_margins = sample_features(model_random, 100_000)[1] + model_random.logistic(size=100_000)
    threshold, random = np.quantile(noisy_margins, 1 - _POSITIVE_FRACTION), np.random.default_rng(seed)
    for start in range(0, row_count, _CHUNK_ROWS):
        columns, margins = sample_features(random, min(_CHUNK_ROWS, row_count - start))
        labels = margins + random.logistic(size=len(margins)) > threshold
        yield pa.RecordBatch.from_pydict({"label": labels.astype(np.int64), **columns})


def _write_vowpal_wabbit(frame, file, namespaces):
    """Write counts to namespace `i`, and categories to `c` unless `namespaces` maps them to another."""
    counts = [pl.format(f"{name}:{{}}", name) for name in COUNT_COLUMNS]
    uncrossed = [name for name in CATEGORY_COLUMNS if name not in namespaces]
    crossed = [part for name, letter in namespaces.items() for part in (pl.lit(f"|{letter}"), pl.col(name))]
    parts = [(pl.col("label") * 2 - 1), pl.lit("|i"), *counts, pl.lit("|c"), *uncrossed, *crossed]
    lines = frame.select(pl.concat_str(parts, separator=" ", ignore_nulls=True))
    lines.write_csv(file, include_header=False, quote_style="never")


def ensure_file(work_directory, row_count, suffix, seed=0, namespaces=None):
    """Return the path of the log as `csv`, `jsonl`, `parquet` or `vw`, cached in `work_directory`."""
    path = work_directory / f"clicks-{row_count}-{seed}{''.join(namespaces or ())}.{suffix}"
    if path.exists():
        return path
    temporary_path = path.with_name(f"{path.name}.partial")
    with ExitStack() as stack:
        sink, writer = stack.enter_context(temporary_path.open("wb", buffering=0)), None
        for index, batch in enumerate(generate_batches(row_count, seed)):
            if suffix == "parquet":
                writer = writer or stack.enter_context(pq.ParquetWriter(sink, batch.schema))
                writer.write_batch(batch)
            elif suffix == "csv":
                pl.from_arrow(batch).write_csv(sink, include_header=not index)
            elif suffix == "jsonl":
                pl.from_arrow(batch).write_ndjson(sink)
            else:
                _write_vowpal_wabbit(pl.from_arrow(batch), sink, namespaces or {})
    return temporary_path.rename(path)
