"""Case-control and local case-control sampling (Fithian and Hastie, 2014), and their bias corrections."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64

_SAMPLER = np.dtype(
    [("is_local", np.bool_), ("rate", np.float64), ("warm_up", np.int64), ("seed", np.int64)], align=True
)
_MIN_ERROR_FRACTION = 0.05
"""The floor of a row's error, as a fraction of the minority class's rate. It bounds the weights 1/a."""


@dataclass(frozen=True)
class Sampler:
    """`rate` is c for `local`, else negatives per positive. The first `warm_up` rows are all accepted."""

    kind: Literal["case-control", "local"]
    rate: float = 1.0
    warm_up: int = 1000
    seed: int = 0

    def to_record(self) -> Any:
        """Return the parameters as a structured array of length 1, for kernels."""
        return np.array([(self.kind == "local", self.rate, self.warm_up, self.seed)], _SAMPLER)


@inline_kernel
def compute_absolute_error(pilot: float, label: float, base_rate: float) -> float:
    """Return |`label` - `pilot`|, with a floor proportional to the minority class's rate."""
    return max(abs(label - pilot), _MIN_ERROR_FRACTION * min(base_rate, 1 - base_rate), 1e-9)


@inline_kernel
def compute_acceptance(sampler: Any, pilot: float, label: float, base_rate: float) -> tuple[float, ...]:
    """Return a row's acceptance probability, and the offset and the weight that together remove the bias.

    The weight is scaled so that the sample's total information is not overstated.
    """
    if not sampler.is_local:
        negative_probability = min(1.0, sampler.rate * base_rate / (1 - base_rate))
        return (1.0 if label else negative_probability), -math.log(negative_probability), 1.0
    probability = min(1.0, sampler.rate * compute_absolute_error(pilot, label, base_rate))
    weight = sampler.rate * abs(label - pilot) / probability
    return probability, math.log((1 - pilot) / pilot), weight / max(1.0, (1 + sampler.rate) / 2)


@kernel
def compute_acceptances(samplers: Any, pilots: F64, labels: F64, base_rates: F64) -> F64:
    """Return `compute_acceptance` for each row, with shape (3, rows): probabilities, offsets and weights."""
    result = np.empty((3, len(labels)))
    for row in range(len(labels)):
        acceptance = compute_acceptance(samplers[0], pilots[row], labels[row], base_rates[row])
        result[0, row], result[1, row], result[2, row] = acceptance
    return result
