"""Helpers shared by the tests that use a run directory."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pyarrow as pa

from tidemill.settings.loading import load_settings
from tidemill.store.archive import Header


def create_header(name="a", **overrides):
    default = Header(name, 0, 5000, 0.0, {}, {}, None, 0, [], 0, False, None, None, promoted=name)
    return dataclasses.replace(default, **overrides)


def create_settings(*assignments):
    return load_settings(None, ["data.label=y", "features.bits=10", *assignments])


def generate_events(row_count, seed=0, flipped=False):
    """Return the columns `x`, `site` and the binary label `y`, which `flipped` inverts."""
    random = np.random.default_rng(seed)
    x, site = random.normal(size=row_count).round(3), random.choice(["north", "south", "west"], row_count)
    probability = 1 / (1 + np.exp(1 - 2 * x - 2 * (site == "west")))
    y = (random.random(row_count) < probability) ^ flipped
    return pd.DataFrame({"x": x, "site": site, "y": y.astype(int)})


def write_events(path, row_count, **options):
    generate_events(row_count, **options).to_csv(path, index=False)
    return path


def read_outputs(run_directory):
    """Return the content of every output of a replay, by name."""
    contents = {path.name: path.read_text() for path in run_directory.glob("*.jsonl")}
    for name in ("predictions", "outcomes"):
        if (run_directory / name).exists():
            contents[name] = pd.read_parquet(run_directory / name).to_csv()
    return contents | {"summary": json.loads((run_directory / "summary.json").read_text())}


def assert_deep_equal(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_deep_equal(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_deep_equal(actual_item, expected_item)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, pa.Table | pa.RecordBatch):
        assert actual.equals(expected)
    else:
        assert actual == expected


def corrupt_file(path):
    """Invert 200 bytes in the middle of `path`."""
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 200] = bytes(byte ^ 0xFF for byte in data[middle : middle + 200])
    path.write_bytes(data)
