"""The standard error and the bias of ν in a sample of `wide.sampling`'s weighted neurons.

The constants were calibrated on the runs that scripts/check_sample.py names. Both the variation
between seeds and the bias are errors of the classes' clocks, so both scale with the change of
purity since the start.
"""

import math

import numpy as np

from flowsim.measures.purity import compute_multiplicity, is_pure

POOL_FACTOR = 16  # candidates for each ordinary pair of a sample
# The fastest blocks give ν a standard deviation of this factor over ln m, times the fraction of the
# neurons whose purity has changed.
_CLOCK_DEVIATION = 0.4
# Balancing cancels the noise in the logits, but not that in their response to the growing neurons.
# The latter biases ν as much as this imbalance would.
_RESPONSE_IMBALANCE = 0.1
# The bias over the change of ν is this factor times this power of the relative noise. The best fit
# has a factor of 1, and the rest is a safety margin.
_BIAS_FACTOR = 1.25
_BIAS_EXPONENT = 2 / 3
# With this many neurons for each entry of the table, the bias is about 5% of the change of ν.
_MIN_NEURONS_PER_TABLE_ENTRY = 15
# A smaller sample draws so few neurons individually that one with a count above 1 often grows.
_MIN_SAMPLE_SIZE = 1000


def compute_min_sample_size(order: int) -> int:
    """Return the least sample for a group of `order`, rounded up to a multiple of 100."""
    return max(_MIN_SAMPLE_SIZE, 100 * math.ceil(_MIN_NEURONS_PER_TABLE_ENTRY * order**2 / 100))


def estimate_standard_error(shares: np.ndarray, delta: float, counts: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation (classes,) of the final ν between seeds.

    Args:
        shares: (2, m, classes): at the start and at the end.
        delta: The threshold of purity.
        counts: (m,): how many neurons each one represents.
    """
    was_pure, is_pure_now = is_pure(shares, delta)
    final = compute_multiplicity(shares[-1], delta, counts)
    changed_fraction = counts @ (was_pure != is_pure_now) / counts.sum()
    pair_purity = is_pure_now.reshape(len(counts) // 2, 2, -1).mean(axis=1)
    weights = counts[::2] / counts[::2].sum()
    # Adjacent pairs are from adjacent strata, so their differences estimate the variance.
    variance = (weights[1:] * weights[:-1]) @ np.square(np.diff(pair_purity, axis=0)) / 2
    variance += final * (1 - final) * (weights @ weights) / POOL_FACTOR
    variance += (_CLOCK_DEVIATION * changed_fraction / math.log(counts.sum())) ** 2
    # If no ordinary pair is pure for a class, their expected number may still be about 1.
    return np.sqrt(variance + (weights.max() / 3) ** 2)


def estimate_bias(
    shares: np.ndarray, delta: float, counts: np.ndarray, order: int, imbalance: float
) -> np.ndarray:
    """Estimate by how much (classes,) the final ν may be too low on average.

    The logits have about n³ entries, and each of N neurons has about n weights. So the displacement
    that cancels their noise has a relative variance proportional to n²/N. The full network's own
    noise, of size n²/m, is no bias.

    Args:
        shares: (2, m, classes): at the start and at the end.
        delta: The threshold of purity.
        counts: (m,): how many neurons each one represents.
        order: The group's order n.
        imbalance: The fraction of the logits' noise that balancing left; 1 without balancing.
    """
    initial, final = compute_multiplicity(shares, delta, counts)
    sample_noise = (imbalance + _RESPONSE_IMBALANCE) / len(counts)
    network_noise = min(imbalance / len(counts), 1 / counts.sum())
    relative_noise = order**2 * (sample_noise - network_noise)
    return _BIAS_FACTOR * relative_noise**_BIAS_EXPONENT * abs(final - initial)
