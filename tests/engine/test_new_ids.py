"""Memory use when every event has a new category."""

import gc
import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.engine.support import create_batch
from tests.runtime.support import create_settings
from tidemill.engine.engine import Engine
from tidemill.monitor.observer import Monitor
from tidemill.protocols import RunStatus
from tidemill.settings.operations import MonitorSettings
from tidemill.steps import Step

BATCH_SIZE = 10_000


def generate_users(random, start):
    ids = pa.array(np.arange(start, start + BATCH_SIZE)).cast(pa.string())
    x = random.normal(size=BATCH_SIZE)
    users = pc.binary_join_element_wise("user", ids, "-")
    return pa.record_batch({"user": users, "x": x, "y": (x > random.logistic(size=BATCH_SIZE)).astype(int)})


def test_memory_is_flat_over_a_million_new_ids_with_the_monitor(tmp_path):
    random, engine = np.random.default_rng(0), Engine(create_settings("sample.size=5000"))
    clock, byte_counts = itertools.count(step=1000), []
    with Monitor(MonitorSettings(port=0), tmp_path, lambda: next(clock)) as monitor:
        try:
            for start in range(0, 1_000_000, BATCH_SIZE):
                engine.process_step(Step(events=create_batch(generate_users(random, start))))
                if engine.event_count % 100_000 == 0:
                    monitor.update(RunStatus(engine))
                    tracemalloc.start()  # The first call follows the imports and the compilation.
                    gc.collect()
                    byte_counts.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
        finally:
            tracemalloc.stop()
    assert monitor.data["summary"]["learned"] == 1_000_000
    # Storing 4 bytes for each of the last 500,000 ids would exceed this bound.
    assert min(byte_counts[-2:]) - min(byte_counts[2:4]) < 2**20
