"""A small table with a known signal, and replays of it in any form."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tidemill

ROW_COUNT = 400


def generate_orders(row_count=ROW_COUNT, seed=0):
    random = np.random.default_rng(seed)
    amounts, shops = random.normal(100, 20, row_count).round(2), random.choice(["north", "south"], row_count)
    labels = random.random(row_count) < 1 / (1 + np.exp((100 - amounts) / 10 - (shops == "north")))
    return pd.DataFrame({"amount": amounts, "shop": shops, "y": labels.astype(int)})


class Replayer:
    """Writes inputs into `directory`, and replays each into a new run."""

    def __init__(self, directory):
        self.directory, self._run_count = directory, 0

    def write_file(self, name, content):
        """Write text, bytes, an Arrow table, or a frame in the format of the suffix of `name`."""
        (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif not isinstance(content, pd.DataFrame):
            pq.write_table(content, path)
        elif ".jsonl" in name:
            content.to_json(path, orient="records", lines=True)
        else:
            (content.to_parquet if name.endswith(".parquet") else content.to_csv)(path, index=False)
        return path

    def replay(self, paths, settings=None, label="y", **options):
        """Return the summary, with the predictions under `table`."""
        self._run_count += 1
        self.output_directory = options.pop("out", None) or self.directory / f"run{self._run_count}"
        settings = {"features.bits": 16} | (settings or {})
        summary = tidemill.replay(paths, out=self.output_directory, label=label, settings=settings, **options)
        return summary | {"table": pq.read_table(self.output_directory / "predictions")}

    def replay_content(self, name, content, settings=None, **options):
        return self.replay(self.write_file(name, content), settings, **options)

    def assert_same_as(self, summary, frame, tolerance=1e-7):
        """Assert that `summary` has the predictions of a clean CSV file of `frame`."""
        expected = self.replay_content("reference.csv", frame)["table"]["prediction"].to_pylist()
        assert summary["rejected"] == 0
        assert summary["table"]["prediction"].to_pylist() == pytest.approx(expected, abs=tolerance)
