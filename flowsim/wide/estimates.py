"""ν at a width, with an interval for the model's uncertainty.

Errors add in quadrature: the uncertainty of each class's number of blow-ups; the variation between
seeds, in the fastest blocks and in the frozen neurons; the model's neglect of the growing neurons
and of leakage between the classes; and its Monte Carlo error. scripts/check_wide_model.py names the
runs on which the constants were calibrated.
"""

import math
from typing import NamedTuple

import numpy as np

from flowsim.groups import Group
from flowsim.wide import clocks, energies
from flowsim.wide.blocks import Kind, get_kinds
from flowsim.wide.growing import MAX_DIRECT_WIDTH, compute_omission_factors, estimate_blow_up_counts

# The factor by which the mean number of blow-ups may be wrong. Beyond `MAX_DIRECT_WIDTH` it grows
# like ln m.
_COUNT_UNCERTAINTY = 1.25
_SEED_DEVIATIONS = 1.4  # standard deviations between seeds, which cover five seeds in six
_GROWING_ERROR = 0.9  # the model's error in ν, over the fraction of the neurons that grow
LEAKAGE = 0.009  # the share that a large block transfers to other classes; the least δ it attains
_MONTE_CARLO_ERROR = 0.012  # relative to the distance in ln ν from the limit, which is exact


class Estimate(NamedTuple):
    """ν and its interval, as arrays (deltas, classes + 1). The last column is for any class."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate_multiplicity(
    group: Group,
    width: float,
    tau: float,
    growing: np.ndarray,
    deltas: np.ndarray,
    seeds: int = 1,
) -> Estimate:
    """Estimate the mean ν of `seeds` runs on `group`, at `width` and `tau`.

    `growing` (classes,) is k at this width, and `deltas` (deltas,) are the thresholds of purity.
    """
    kinds = get_kinds(group)
    limit = _append_total(energies.compute_initial_multiplicity(kinds, deltas))
    if width == math.inf or len(kinds) == 1:
        return Estimate(limit, limit, limit)
    counts = dict(zip(kinds, estimate_blow_up_counts(growing, width, tau), strict=True))

    def compute_multiplicity(overrides: dict[Kind, float]) -> np.ndarray:
        final_clocks = {
            kind: clocks.compute_clock(kind, min(count / width, 0.5))
            for kind, count in (counts | overrides).items()
        }
        return _append_total(energies.compute_multiplicity(kinds, final_clocks, deltas))

    mean = compute_multiplicity({})
    uncertainty = _COUNT_UNCERTAINTY * max(1, math.log(width) / math.log(MAX_DIRECT_WIDTH))
    omission_factors = compute_omission_factors(group, width, tau)
    shifts = []
    for kind, count in counts.items():
        # The fraction that has blown up by the count-th blow-up has a Gamma law of that shape.
        seed_deviation = _SEED_DEVIATIONS / math.sqrt(seeds * (count + 0.5))
        max_factor = math.exp(math.hypot(math.log(uncertainty), seed_deviation))
        min_factor = min(1 / max_factor, omission_factors[[other == kind for other in kinds]].min())
        shifts += [compute_multiplicity({kind: count * f}) - mean for f in (min_factor, max_factor)]
    # Growing neurons may be mixed, and they break the symmetry that decouples the classes.
    affected_count = np.append(growing, 0) + growing.sum() * np.minimum(1, np.sqrt(mean))
    variance = (
        _SEED_DEVIATIONS**2 * mean * (1 - mean) / (seeds * width)
        + (_GROWING_ERROR * affected_count / width) ** 2
        + (_MONTE_CARLO_ERROR * mean * np.log((mean + 1e-300) / (limit + 1e-300))) ** 2
    )
    lower_variance = variance + np.square(np.minimum(shifts, 0)).sum(axis=0)
    lower_variance += ((mean - limit).clip(0) / (1 + (deltas[:, None] / LEAKAGE) ** 2)) ** 2
    upper_variance = variance + np.square(np.maximum(shifts, 0)).sum(axis=0)
    interval = mean - np.sqrt(lower_variance), mean + np.sqrt(upper_variance)
    return Estimate(mean, *np.clip(interval, 0, 1))


def _append_total(multiplicity: np.ndarray) -> np.ndarray:
    return np.column_stack([multiplicity, np.minimum(multiplicity.sum(axis=1), 1)])
