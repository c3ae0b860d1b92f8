"""Norms of neurons."""

import numpy as np

from flowsim.support.arrays import Array, namespace, to_host


def compute_squared_norms(weights: Array) -> Array:
    """Return the squared norms (..., m) of the neurons of `weights` (..., 3, n, m)."""
    return namespace(weights).einsum("...vem,...vem->...m", weights, weights)


def compute_neuron_norms(weights: Array) -> Array:
    """Return the norms (..., m) of the neurons of `weights` (..., 3, n, m)."""
    return namespace(weights).sqrt(compute_squared_norms(weights))


def sum_squared_norms(norms: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Return ‖θ‖² (runs,), for `norms` and the `counts` of weighted neurons, both (runs, m)."""
    return np.vecdot(norms if counts is None else counts * norms, norms)


def compute_max_relative_change(change: Array, weights: Array) -> np.ndarray:
    """Return the largest `change` (...) of a neuron of `weights` (..., 3, n, m), over its own norm.

    One norm over the whole state would ignore the small neurons, and they decide ν.
    """
    ratios = compute_neuron_norms(change) / (compute_neuron_norms(weights) + 1e-300)
    return to_host(namespace(change).amax(ratios, axis=-1))
