"""Fills the kernel cache before the tests, whose workers would otherwise each compile the same kernels."""

import subprocess
import sys
import tempfile
from pathlib import Path

EVENTS_PATH = Path(__file__).parents[1] / "replay_data/flights.parquet"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            "-m",
            "tidemill",
            "replay",
            EVENTS_PATH,
            "--label",
            "label",
            "--out",
            directory,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
