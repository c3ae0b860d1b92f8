"""The split into fast neurons, which take the stiff solver's stages, and slow ones."""

from typing import NamedTuple

import numpy as np

from flowsim.flow.scaling import broadcast_neurons
from flowsim.measures.norms import compute_neuron_norms
from flowsim.models.network import Network
from flowsim.support.arrays import Array, to_host
from flowsim.support.trees import select_rows

# The slow neurons' fraction of the Jacobian is kept between these multiples of the micro-step
# tolerance. Between them, hρ × that multiple is `_MAX_SLOW_STIFFNESS`, stable for an explicit step.
_MIN_SLOW_FRACTION = 0.03
_MAX_SLOW_FRACTION = 2.0
_MAX_SLOW_STIFFNESS = 300.0
_EXTRA_FAST_COUNT = 5  # a neuron that trails the largest ones for long amplifies errors
_MIN_SLOW_WEIGHTS = 400  # slow neurons × order; for fewer, a split costs more than it saves
_MAX_FAST_FRACTION = 2 / 3  # likewise
_MAX_SPLIT_ORDER = 128  # a split keeps several arrays of order³ numbers
# Relative changes of the slow neurons, over the micro-step tolerance, above which their update uses
# the midpoint rule instead of Euler's, and above which the companion gets an update of its own.
_MIDPOINT_THRESHOLD = 2
_COMPANION_THRESHOLD = 0.1
_MAX_SLOW_CHANGE = 0.03  # relative, in one macro step at a micro-step tolerance of 1e-3


class SlowUpdate(NamedTuple):
    change: Array  # (runs, 3, n, m): of the primary solution
    companion_change: Array | None  # of the companion's difference from it
    evaluations: np.ndarray  # (runs,)


def estimate_jacobian_fractions(
    network: Network, norms: np.ndarray, counts: np.ndarray | None
) -> np.ndarray:
    """Return each neuron's fraction (runs, m) of the Jacobian, proportional to r^(2p − 2)."""
    fractions = (norms / norms.max(axis=1, keepdims=True)) ** (2 * (network.degree or 0) - 2)
    if counts is not None:
        fractions *= counts
    fractions /= fractions.sum(axis=1, keepdims=True)
    return fractions


def select_fast_count(
    network: Network,
    norms: np.ndarray,
    counts: np.ndarray | None,
    stiffness: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Return how many of the largest neurons (runs,) should be fast.

    Args:
        network: The model.
        norms: (runs, m).
        counts: (runs, m), for weighted neurons.
        stiffness: The last micro step's hρ (runs,).
        tolerance: That of a micro step.
    """
    run_count, width = norms.shape
    is_too_small = width * network.order <= _MIN_SLOW_WEIGHTS
    # At degree 2 a neuron's relative speed does not depend on its norm, so none is slow.
    if is_too_small or network.order > _MAX_SPLIT_ORDER or network.degree == 2:
        return np.full(run_count, width)
    fractions = estimate_jacobian_fractions(network, norms, counts)
    if counts is None:
        fractions.sort(axis=1)
    else:
        fractions = np.take_along_axis(fractions, norms.argsort(axis=1), axis=1)
    multiple = np.maximum(_MAX_SLOW_STIFFNESS / (stiffness + 1), _MIN_SLOW_FRACTION)
    max_slow_fraction = tolerance * np.minimum(multiple, _MAX_SLOW_FRACTION)
    slow_count = (fractions.cumsum(axis=1) < max_slow_fraction[:, None]).sum(axis=1)
    slow_count -= _EXTRA_FAST_COUNT
    is_split = slow_count > max(_MIN_SLOW_WEIGHTS / network.order, (1 - _MAX_FAST_FRACTION) * width)
    return width - slow_count * is_split


def select_fast_neurons(norms: np.ndarray, fast_count: np.ndarray) -> np.ndarray:
    """Return the mask (runs, m) of the `fast_count` (runs,) largest nonzero `norms` and ties."""
    threshold = np.sort(norms, axis=1)[np.arange(len(norms)), -fast_count]
    return norms >= np.maximum(threshold, 1e-300)[:, None]


def get_slow_update_limits(
    slow_speed: np.ndarray, slow_fraction: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the σ and the Σ hρ (runs,) up to which one update of the slow neurons is adequate.

    `slow_speed` is their largest relative change per unit of σ, `slow_fraction` their fraction of
    the Jacobian, and `tolerance` that of a micro step.
    """
    max_change = _MAX_SLOW_CHANGE * (tolerance / 1e-3) ** (
        1 / 3
    )  # the midpoint rule's error is cubic
    return max_change / slow_speed, _MAX_SLOW_STIFFNESS * tolerance / slow_fraction


def remove_fast_neurons(weights: Array, is_fast: np.ndarray) -> Array:
    """Return `weights` (runs, 3, n, m) with the neurons in `is_fast` (runs, m) set to zero."""
    return weights * broadcast_neurons(~is_fast, weights)


def update_slow_neurons(
    network: Network,
    slow_weights: Array,
    norms: np.ndarray,
    integrated_residual: Array,
    tolerance: float,
) -> SlowUpdate:
    """Return the change of the slow neurons over a macro step.

    Args:
        network: The model.
        slow_weights: (runs, 3, n, m), zero for the fast neurons.
        norms: (runs, m).
        integrated_residual: (runs, 2, n, pairs), of the primary and the companion solution.
        tolerance: That of a micro step.
    """
    primary_residual = integrated_residual[:, 0]
    change = network.compute_vjp(slow_weights, primary_residual)
    size = (to_host(compute_neuron_norms(change)) / (norms + 1e-300)).max(axis=1) / tolerance
    needs_midpoint = size > _MIDPOINT_THRESHOLD
    if needs_midpoint.any():
        midpoint_change = network.compute_vjp(slow_weights + change / 2, primary_residual)
        change = select_rows(needs_midpoint, midpoint_change, change)
    needs_companion = size > _COMPANION_THRESHOLD
    companion_change = None
    if needs_companion.any():
        residual_difference = integrated_residual[:, 1] - primary_residual
        companion_change = network.compute_vjp(slow_weights, residual_difference)
        companion_change = select_rows(needs_companion, companion_change, None)
    return SlowUpdate(change, companion_change, 1 + needs_midpoint + needs_companion)
