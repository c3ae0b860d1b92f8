"""How many neurons of each class grow, and how many blocks blow up to produce them.

The formulas are empirical. The constants are round numbers that match direct runs on the
calibration groups of scripts/check_wide_model.py. The multiplicities depend on them only through
ln(m/k).
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flowsim.groups import Group
from flowsim.wide.blocks import Kind

GROWING_PER_MULTIPLICATION = 1.25  # neurons for each of `Kind.multiplication_count`
# At a small and at a large m·τ³: the fraction of those neurons that keep growing.
_GROWING_FRACTION_RANGE = (0.3, 1.0)
# Likewise: the blocks that have blown up when the clock stops, for each neuron that keeps growing.
_BLOW_UP_RATIO_RANGE = (0.6, 1.2)
# The m·τ³ midway between the two regimes. It measures what the frozen neurons add to the logits.
_CROSSOVER_SCALE = 0.5
# At a small m·τ³ a network can omit a matrix class if the others distinguish all elements. Its
# clock then stops with theirs, when only this fraction of the usual number of blocks has blown up.
_OMITTED_CLASS_FACTOR = 0.002
MAX_DIRECT_WIDTH = 1e5  # of the direct runs that calibrated the constants above
# Beyond it the blow-ups fall like this power of 1/ln m. That matches the fitted clocks of weighted
# runs on S3, Q8 and A4 at widths from 1e6 to 1e12.
_BLOW_UP_DECAY_EXPONENT = 3


class GrowingCounts(NamedTuple):
    """The growing neurons (classes,) of a run, split by their shares, or their mean over runs."""

    width: int
    tau: float
    growing: np.ndarray
    runs: int = 1


def estimate_growing_counts(
    kinds: Sequence[Kind], width: float, tau: float, observations: Iterable[GrowingCounts] = ()
) -> np.ndarray:
    """Estimate k (classes,) for classes of `kinds`, at `width` and `tau`.

    The empirical formula is scaled to match `observations`. Classes of one kind are pooled, since
    the model does not distinguish them.
    """
    labels = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    observed = np.zeros(len(kinds))
    expected = np.zeros(len(kinds))
    for observation in observations:
        observed += observation.runs * observation.growing
        expected += observation.runs * _compute_prior(kinds, observation.width, observation.tau)
    # A pseudocount of one neuron gives a clock also to a class in which no neuron grew.
    scale = (np.bincount(labels, observed) + 1) / (np.bincount(labels, expected) + 1)
    return _compute_prior(kinds, width, tau) * scale[labels]


def estimate_blow_up_counts(growing: np.ndarray, width: float, tau: float) -> np.ndarray:
    """Return the blow-ups (classes,) that produce `growing` (classes,) at `width` and `tau`."""
    log_ratio = max(1, math.log(width) / math.log(MAX_DIRECT_WIDTH))
    ratio = _interpolate_regimes(_BLOW_UP_RATIO_RANGE, width, tau)
    return growing * ratio / log_ratio**_BLOW_UP_DECAY_EXPONENT


def compute_omission_factors(group: Group, width: float, tau: float) -> np.ndarray:
    """Return the factors (classes,) on the blow-up counts if the network omits that class.

    A factor is 1 for a class that a network on `group`, of `width` and `tau`, cannot omit.
    """
    factor = _OMITTED_CLASS_FACTOR ** (_CROSSOVER_SCALE / (_CROSSOVER_SCALE + width * tau**3))
    is_nontrivial = ~group.kernels
    is_required = (is_nontrivial & (is_nontrivial.sum(axis=0) == 1)).any(axis=1)
    return np.where(is_required | (group.dimensions == 1), 1.0, factor)


def _compute_prior(kinds: Sequence[Kind], width: float, tau: float) -> np.ndarray:
    """Return k without observations. A neuron of rank one is one term of the matrix product."""
    multiplication_counts = np.array([kind.multiplication_count for kind in kinds])
    fraction = _interpolate_regimes(_GROWING_FRACTION_RANGE, width, tau)
    return GROWING_PER_MULTIPLICATION * fraction * multiplication_counts


def _interpolate_regimes(limits: tuple[float, float], width: float, tau: float) -> float:
    odds = math.sqrt(width / _CROSSOVER_SCALE) * tau**1.5
    return limits[0] + (limits[1] - limits[0]) * odds / (1 + odds)
