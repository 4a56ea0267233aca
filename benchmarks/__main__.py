"""Run benchmarks: `python -m benchmarks [NAME...] [--data DIR] [--work DIR] [--scale FRACTION]`."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path

DEFAULT_NAMES = ["replay_speed", "kafka_speed", "startup"]
ALL_NAMES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if re.search(r"^def run_benchmark\(", path.read_text(), re.M)
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "names", nargs="*", help=f"'all', or any of {', '.join(ALL_NAMES)}; default: {' '.join(DEFAULT_NAMES)}"
)
parser.add_argument("--data", dest="data_directory", type=Path, help="the directory of the public data sets")
parser.add_argument(
    "--work", dest="work_directory", type=Path, default=Path(".bench"), help="the cache of generated inputs"
)
parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the full input sizes")
options = parser.parse_args()
names = ALL_NAMES if options.names == ["all"] else options.names or DEFAULT_NAMES
if unknown_names := set(names) - set(ALL_NAMES):
    parser.error(f"unknown benchmark: {', '.join(sorted(unknown_names))}")
options.work_directory = options.work_directory.resolve()
options.work_directory.mkdir(parents=True, exist_ok=True)
machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
print(f"{machine}, scale {options.scale:g}")
for name in names:
    importlib.import_module(f"benchmarks.{name}").run_benchmark(options)
