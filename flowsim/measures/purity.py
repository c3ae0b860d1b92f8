"""Shares, purity and multiplicity."""

import numpy as np

from flowsim.groups import Group
from flowsim.measures.norms import compute_squared_norms
from flowsim.support.arrays import Array, is_on_host, namespace, to_device_of
from flowsim.support.options import parse_purity_threshold, parse_setting

_ROUNDING_ENERGY = 1e-28  # relative: what rounding leaves in the centred part of a constant
# Outside this range each neuron is rescaled first, so that no square underflows or overflows.
_MIN_SQUARED_NORM = 1e-200
_MAX_SQUARED_NORM = 1e200


def compute_shares_and_norms(weights: Array, group: Group) -> tuple[Array, Array]:
    """Return the shares (..., m, classes) and norms (..., m) of `weights` (..., 3, n, m).

    A share is (‖Πu‖² + ‖Πv‖² + ‖Πw‖²) / E, where Π projects on a class of `group`, and E is the
    neuron's squared norm without each vector's mean. A dead neuron (E = 0) has all its shares 0.
    """
    xp = namespace(weights)
    scale = 1
    squared_norms = compute_squared_norms(weights)
    if not (is_on_host(squared_norms) and _is_in_safe_range(squared_norms)):
        scale = xp.amax(abs(weights), axis=(-3, -2))
        weights = weights / (scale + (scale == 0))[..., None, None, :]
        squared_norms = compute_squared_norms(weights)
    coefficients = to_device_of(group.basis, weights) @ weights
    basis_energies = xp.einsum("...vem,...vem->...em", coefficients, coefficients)
    membership = np.repeat(np.eye(len(group.ranks)), group.ranks, axis=0)
    class_energies = basis_energies.mT @ to_device_of(membership, weights)
    centred_energies = xp.sum(basis_energies, axis=-2)
    is_live = centred_energies > _ROUNDING_ENERGY * squared_norms
    shares = class_energies * (is_live / (centred_energies + ~is_live))[..., None]
    return shares, scale * xp.sqrt(squared_norms)


def _is_in_safe_range(squared_norms: np.ndarray) -> bool:
    return (
        squared_norms.min(initial=1) > _MIN_SQUARED_NORM
        and squared_norms.max(initial=1) < _MAX_SQUARED_NORM
    )


def is_pure(shares: np.ndarray, delta: float) -> np.ndarray:
    """Return where `shares` (of any shape) are at least 1 − `delta`."""
    return shares >= 1 - parse_setting("delta", delta, parse_purity_threshold)


def compute_multiplicity(
    shares: np.ndarray, delta: float, counts: np.ndarray | None = None
) -> np.ndarray:
    """Return the fraction (..., classes) of neurons with `shares` (..., m, classes) ≥ 1 − `delta`.

    `counts` (m,) is the number of neurons that each one represents.
    """
    pure = np.ascontiguousarray(is_pure(shares, delta).swapaxes(-1, -2))
    if counts is None:
        return np.count_nonzero(pure, axis=-1) / shares.shape[-2]
    return pure @ counts / counts.sum()
