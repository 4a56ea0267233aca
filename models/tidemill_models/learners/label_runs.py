"""Detects a run of one class that the stream's history does not explain, such as a label outage.

A run is anomalous if independent labels at the long-run rate would almost never produce it, and it is also
far longer than any earlier run of its class. The second condition exempts streams whose labels cluster.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.jit import inline_kernel
from tidemill_models.types import F64

RUN = np.dtype(
    [
        ("label", np.int64),
        ("length", np.int64),
        ("max_length", np.float64),  # beyond which the current run is anomalous
        ("hold_until", np.int64),  # the labelled row count up to which the weights are not trusted
        ("anomalous_label", np.int64),
        ("anomalous_length", np.int64),
        ("prior_class_count", np.int64),  # the classes seen before the hold began
    ]
)
CLASS_ROW_COUNT, LONGEST_RUN = range(2)
"""The columns of the class statistics."""

_MIN_LENGTH = 20
_MAX_EXPECTED_OCCURRENCES = 1e-4
_RECORD_FACTOR = 2
_HEAVY_TAIL_SHARE = 0.1
"""If one run has this share of its class's rows, the history sets no bound on the length of the next."""
_MIN_RECOVERY_ROWS, _RECOVERY_FACTOR = 1000, 4
"""After an anomalous run, the hold lasts this many rows, or this multiple of its length if that is more."""


class LabelRun(NamedTuple):
    """An anomalous run that is in progress, or from which the weights have not yet recovered."""

    label: int
    length: int
    has_fallback: bool
    """Whether frozen scoring uses weights from before the run that were trained on several classes."""


@inline_kernel
def _compute_max_length(longest: float, class_row_count: float, row_count: int) -> float:
    """Return the length beyond which a run is anomalous, given its class's history when it began."""
    rate = (class_row_count + 0.5) / (row_count + 1)
    independent_limit = math.log(_MAX_EXPECTED_OCCURRENCES / (row_count + 1)) / math.log(rate)
    if longest > max(independent_limit, _HEAVY_TAIL_SHARE * class_row_count) or not row_count:
        return math.inf
    return max(independent_limit, _RECORD_FACTOR * longest, _MIN_LENGTH)


@inline_kernel
def update_run(run: Any, classes: F64, label: int, row_count: int) -> None:
    """Add the `label` of labelled row number `row_count`, from 0. `run` is a `RUN` record."""
    if label != run.label or run.length == 0:
        # An anomalous run only doubles the record, so that repeated outages stay anomalous.
        length = min(run.length, run.max_length)
        classes[run.label, LONGEST_RUN] = max(classes[run.label, LONGEST_RUN], length)
        run.label, run.length, run.max_length = label, 0, _MIN_LENGTH
    if run.length == _MIN_LENGTH:  # Few runs get this long, so the logarithms are rarely needed.
        prior_rows = classes[label, CLASS_ROW_COUNT] - run.length, row_count - run.length
        run.max_length = _compute_max_length(classes[label, LONGEST_RUN], *prior_rows)
    run.length += 1
    classes[label, CLASS_ROW_COUNT] += 1
    if run.length > run.max_length:
        if row_count > run.hold_until:
            run.prior_class_count = 0
            for other in range(len(classes)):
                run.prior_class_count += classes[other, CLASS_ROW_COUNT] > run.length * (other == label)
        run.anomalous_label, run.anomalous_length = label, run.length
        recovery_rows = max(_MIN_RECOVERY_ROWS, _RECOVERY_FACTOR * run.length)
        run.hold_until = max(run.hold_until, row_count + 1 + recovery_rows)
