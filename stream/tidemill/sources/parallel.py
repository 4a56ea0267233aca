"""Decodes the records of a block on several threads, where the engine's own threads leave cores idle."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TypeVar

import pyarrow as pa

from tidemill_models.threads import MAX_THREADS, call_in_threads

_Result = TypeVar("_Result")

_MIN_THREAD_RECORDS = 1024


def count_decode_threads() -> int:
    """Return one thread for one or two cores, and one more for each further core, up to four.

    Arrow's count of the cores honours `OMP_NUM_THREADS`, which Ray sets for its workers.
    """
    return min(max(pa.cpu_count() - 1, 1), MAX_THREADS)


def map_record_slices(parse: Callable[[slice], _Result], record_count: int) -> list[tuple[slice, _Result]]:
    """Divide `record_count` records into consecutive slices. Return each with its result from `parse`."""
    count = max(min(count_decode_threads(), record_count // _MIN_THREAD_RECORDS), 1)
    slices = [slice(*pair) for pair in pairwise(record_count * index // count for index in range(count + 1))]
    return list(zip(slices, call_in_threads([partial(parse, rows) for rows in slices], count), strict=True))
