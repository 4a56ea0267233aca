"""On the first run, compiles the learner and the drift monitor, each in a process of its own.

Numba compiles one function at a time in a process. Meanwhile the run compiles its reader and encoder, and
then finds these kernels in the cache.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tidemill.runtime.process import tune_process
from tidemill_models.drift.monitor import DriftMonitor
from tidemill_models.drift.observation import observe_rows
from tidemill_models.drift.options import DriftOptions
from tidemill_models.evaluation.metrics import Metrics
from tidemill_models.features.rows import SparseRows
from tidemill_models.jit import delay_loading, has_cache_directory, has_cache_entry
from tidemill_models.learners.kernels import run_linear
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import LearnerBatch


def compile_learner() -> None:
    indices, ones = np.arange(1), np.ones(1)
    rows = SparseRows(indices, indices + 1, np.zeros(1, np.uint32), ones.astype(np.float32))
    result = LinearLearner(bits=10).predict_and_learn(LearnerBatch.from_rows(rows, ones))
    Metrics("binary").update(ones, result.predictions, ones, indices)


def compile_drift_monitor() -> None:
    DriftMonitor(DriftOptions(), "binary").observe_step(None, None)


_JOBS: dict[str, tuple[Callable[..., Any], Callable[[], None]]] = {
    "learner": (run_linear, compile_learner),
    "drift": (observe_rows, compile_drift_monitor),
}


def start_precompilation() -> None:
    """Start a process for each kernel that is not cached, unless there is one core. It exits when done."""
    for name, (kernel, _) in _JOBS.items():
        if (os.cpu_count() or 1) > 1 and has_cache_directory(kernel) and not has_cache_entry(kernel):
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            process = subprocess.Popen([sys.executable, "-P", "-m", __name__, name], **streams)  # type: ignore[call-overload]
            delay_loading(kernel, process.wait)


if __name__ == "__main__":
    tune_process()
    _JOBS[sys.argv[1]][1]()
