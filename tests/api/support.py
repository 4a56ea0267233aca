"""Helpers for the tests of the Python API and the server."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd

from tests.runtime.support import generate_events

BITS = 14


def generate_labelled_frame(row_count, seed=0):
    """Return a frame with a number, a count with missing values and a category, and 0/1 labels."""
    frame = generate_events(row_count, seed)
    random = np.random.default_rng(seed + 1)
    frame["visits"] = np.where(random.random(row_count) < 0.2, np.nan, random.poisson(4, row_count))
    return frame, frame.pop("y").to_numpy()


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def predict_with_cli(run_directory, file, *options):
    output = run_python("-m", "tidemill", "predict", run_directory, file, *options)
    return pd.read_csv(io.StringIO(output), dtype={"prediction": str}).astype({"prediction": float})
