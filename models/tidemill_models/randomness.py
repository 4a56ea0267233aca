"""Counter-based random numbers: a hash of a seed and a counter, so that a replay draws the same values."""

import numpy as np

from tidemill_models.jit import inline_kernel, kernel
from tidemill_models.types import F64, I64

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@inline_kernel
def mix_bits(bits: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finaliser: a bijection in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def draw_uniform(seed: int, counter: int) -> float:
    """Return the uniform variate in the open interval (0, 1) for `seed` and `counter`."""
    bits = mix_bits(mix_bits(np.uint64(seed) + _GOLDEN_GAMMA) + np.uint64(counter) * _GOLDEN_GAMMA)
    return (float(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def draw_uniforms(seed: int, counters: I64) -> F64:
    """Return `draw_uniform(seed, counter)` for each of `counters`."""
    variates = np.empty(len(counters))
    for index in range(len(counters)):
        variates[index] = draw_uniform(seed, counters[index])
    return variates
