"""The `tidemill` command without some of its tuning: `python -m benchmarks.tuning_cli NAMES ARGUMENT...`.

NAMES is a comma-separated list of `OPTIMIZATIONS` to disable, which may be empty. This module imports no
third-party package before the command does, since import order and earlier allocations affect the result.
"""

import atexit
import gc
import os
import sys

from tidemill.runtime import process

OPTIMIZATIONS = (
    "mmap_threshold",
    "arrow_allocator",
    "blas_timeout",
    "gc_threshold",
    "gc_freeze_at_exit",
    "switch_interval",
    "skip_optional_imports",
)


def _patch_process_module(name, value):
    """Replace the attribute `name`. Raise if it is missing, since assigning it would disable nothing."""
    if not hasattr(process, name):
        raise AttributeError(f"{process.__name__} has no attribute {name!r}.")
    setattr(process, name, value)


def disable_optimizations(names):
    """Disable `names` in `tidemill.runtime.process`. Call this before importing `tidemill.cli`."""
    if unknown_names := set(names) - set(OPTIMIZATIONS):
        raise ValueError(f"Unknown optimizations {sorted(unknown_names)}; expected any of {OPTIMIZATIONS}.")
    tune_process = process.tune_process
    default_threshold, default_interval_seconds = gc.get_threshold(), sys.getswitchinterval()

    def tune_process_partially(*arguments):
        tune_process(*arguments)
        if "arrow_allocator" in names:
            del os.environ["ARROW_DEFAULT_MEMORY_POOL"]
        if "blas_timeout" in names:
            del os.environ["OPENBLAS_THREAD_TIMEOUT"]
        if "gc_threshold" in names:
            gc.set_threshold(*default_threshold)
        if "gc_freeze_at_exit" in names:
            atexit.unregister(gc.freeze)
        if "switch_interval" in names:
            sys.setswitchinterval(default_interval_seconds)

    _patch_process_module("tune_process", tune_process_partially)
    if "mmap_threshold" in names:  # glibc never lowers the threshold, so the allocation must not happen.
        _patch_process_module("_MMAP_THRESHOLD_BYTES", 0)
    if "skip_optional_imports" in names:
        _patch_process_module("skip_optional_imports", lambda: None)


if __name__ == "__main__":
    disable_optimizations([name for name in sys.argv.pop(1).split(",") if name])
    from tidemill.cli.app import main

    main()
