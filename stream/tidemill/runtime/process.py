"""Process-wide tuning: for the command and its workers, never for a program that imports tidemill.

The `tuning` benchmark measures the effect of each setting.
"""

import atexit
import gc
import logging
import os
import sys

_GC_THRESHOLD = 200_000
_MMAP_THRESHOLD_BYTES = 30 << 20


def tune_process(switch_interval_seconds: float = 0.0005) -> None:
    """Set the garbage collector, the allocator, and how long a thread may wait for the GIL."""
    # Imports, compilation, Kafka's messages and interpreter exit otherwise spend much time in collections.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    sys.setswitchinterval(switch_interval_seconds)
    # glibc raises its mmap threshold to the largest block freed so far, and then reuses smaller blocks.
    bytes(_MMAP_THRESHOLD_BYTES)
    # Arrow then uses glibc too, where its own allocator would retain more memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # After each call, OpenBLAS's threads otherwise spin for 2**28 cycles, on cores that the engine needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def configure_logging() -> None:
    """Log plain messages to standard error, without kafka-python's retry warnings."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kafka").propagate = False


def freeze_gc() -> None:
    """Exempt all existing objects from collection, since traversing them would stall requests."""
    gc.collect()
    gc.freeze()


class _ImportBlocker:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def skip_optional_imports() -> None:
    """Make Arrow's probe for pandas fail. It imports pandas later on real use."""
    import pyarrow as pa

    sys.meta_path.insert(0, blocker := _ImportBlocker())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(blocker)
