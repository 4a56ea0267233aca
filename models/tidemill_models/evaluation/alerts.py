"""The threshold that flags a given fraction of events, tracked over the recent predictions without labels."""

import numpy as np

from tidemill_models.evaluation.accumulator import BIN_COUNT, get_probability_bin
from tidemill_models.evaluation.summary import BIN_LOWER_EDGES
from tidemill_models.jit import kernel
from tidemill_models.types import F64, Bools, State

_MIN_ALERTS_PER_HALF_LIFE = 100


class AlertThreshold:
    """Flags a prediction if at most `rate` of the recent ones are in its histogram bin or above.

    The histogram is halved every `window` events, or less often if that would hold few alerts.
    """

    def __init__(self, rate: float, window: int) -> None:
        self._rate, self._half_life = rate, int(max(window, _MIN_ALERTS_PER_HALF_LIFE / rate))
        self._counts, self._event_count = np.zeros(BIN_COUNT), 0

    @property
    def threshold(self) -> float:
        """The lowest prediction that is flagged now. It is above 1 until there are predictions."""
        within_budget = np.cumsum(self._counts[::-1])[::-1] <= self._rate * self._counts.sum()
        return (
            float(BIN_LOWER_EDGES[within_budget.argmax()])
            if self._counts.any() and within_budget.any()
            else 2.0
        )

    def update(self, predictions: F64, valid_mask: Bools) -> Bools:
        """Count those of `predictions` in `valid_mask`, in order, and return which are flagged."""
        alerts = np.zeros(len(predictions), np.bool_)
        arguments = self._counts, self._event_count, self._rate, self._half_life
        self._event_count = _flag_predictions(*arguments, predictions, valid_mask, alerts)
        return alerts

    def get_state(self) -> State:
        return {"counts": self._counts.copy(), "event_count": self._event_count}

    def set_state(self, state: State) -> None:
        self._counts, self._event_count = np.array(state["counts"]), state["event_count"]

    def merge(self, state: State) -> None:
        """Add the predictions that another shard has counted."""
        self._counts += state["counts"]


@kernel
def _flag_predictions(
    counts: F64,
    event_count: int,
    rate: float,
    half_life: int,
    predictions: F64,
    valid_mask: Bools,
    alerts: Bools,
) -> int:
    """The counts are integers, so that the running sums do not depend on where a batch starts."""
    first_bin, count_above, total = len(counts), 0.0, counts.sum()
    for row in range(len(predictions)):
        if not valid_mask[row]:
            continue
        index = get_probability_bin(predictions[row])
        counts[index], total, event_count = counts[index] + 1, total + 1, event_count + 1
        count_above += index >= first_bin
        while count_above > rate * total:
            count_above, first_bin = count_above - counts[first_bin], first_bin + 1
        while first_bin and count_above + counts[first_bin - 1] <= rate * total:
            count_above, first_bin = count_above + counts[first_bin - 1], first_bin - 1
        alerts[row] = index >= first_bin
        if event_count % half_life == 0:
            carry, total = 0.0, 0.0
            for other in range(
                len(counts) - 1, -1, -1
            ):  # A remainder moves to the next bin that is not empty.
                if counts[other]:
                    counts[other], carry = divmod(counts[other] + carry, 2.0)
                    total += counts[other]
            first_bin, count_above = len(counts), 0.0
    return event_count
