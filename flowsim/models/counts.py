"""Weighted neurons: neuron i represents cᵢ identical neurons.

It enters the logits cᵢ times, and moves as each of them would. The logits are linear in w, so they
equal those of an unweighted network with cᵢwᵢ. `counts` is None if every cᵢ is 1.
"""

from flowsim.models.network import Gradient, Network
from flowsim.support.arrays import Array, namespace


def absorb_counts(weights: Array, counts: Array | None) -> Array:
    """Return `weights` (runs, 3, n, m) with w multiplied by `counts` (runs, 1, 1, m)."""
    if counts is None:
        return weights
    return namespace(weights).concatenate([weights[:, :2], weights[:, 2:] * counts], axis=1)


def compute_neuron_gradient(
    network: Network,
    weights: Array,
    counts: Array | None,
    log_mask: Array | None = None,
    offset: Array | None = None,
) -> Gradient:
    """Return the gradient with respect to one of each neuron's `counts` (runs, 1, 1, m) copies.

    `weights`, `log_mask` and `offset` are as for `network.compute_gradient`.
    """
    result = network.compute_gradient(absorb_counts(weights, counts), log_mask, offset)
    if counts is not None:
        result.gradient[:, :2] /= counts
    return result
