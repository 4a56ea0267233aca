import gc
import os

from hypothesis import settings

pytest_plugins = ["tests.kafka_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The workers outnumber the cores, so an idle BLAS or OpenMP thread must sleep and not spin.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="16", OMP_WAIT_POLICY="passive")
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Otherwise each full garbage collection would traverse every imported module."""
    gc.freeze()
