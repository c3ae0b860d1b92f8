"""Measurements of the transformer: the frequency of each neuron, and the rank of each update."""

import numpy as np

from flowsim.groups import Group
from flowsim.support.arrays import Array, namespace, to_device_of

_NEURON_CHUNK_SIZE = 64  # limits the memory of the float64 transforms


def compute_activation_shares(activations: Array, group: Group) -> Array:
    """Compute the class shares (neurons, classes) of `activations` A[a, b, neuron] on `group`.

    With A centred and P = mean + Π, the share is ‖P A Pᵀ‖² / ‖A‖². For a cyclic group that is the
    energy of the 2-D Fourier transform in the block {0, ±k}², the measure of Nanda et al. (2023).
    The shares of a neuron sum to at most 1, and those of a constant neuron are 0.
    """
    xp = namespace(activations)
    n = group.order
    basis = to_device_of(np.vstack([np.full(n, n**-0.5), group.basis]), activations)
    classes = np.repeat(np.eye(len(group.ranks)), group.ranks, axis=0)
    blocks = to_device_of(np.vstack([np.ones(len(group.ranks)), classes]), activations)
    shares = []
    for start in range(0, activations.shape[-1], _NEURON_CHUNK_SIZE):
        chunk = xp.moveaxis(activations[..., start : start + _NEURON_CHUNK_SIZE], -1, 0)
        chunk = xp.asarray(chunk, dtype=xp.float64)
        # Subtracting one entry changes only the mean, and leaves a constant exactly zero.
        power = xp.square(basis @ (chunk - chunk[:, :1, :1]) @ basis.mT)
        power[:, 0, 0] = 0
        total = power.sum(axis=(-2, -1))[:, None]
        shares.append(((power @ blocks) * blocks).sum(axis=-2) / (total + (total == 0)))
    return xp.concatenate(shares)


def compute_effective_rank(matrix: Array) -> float:
    """Compute exp(−Σ p ln p), with p = σ / Σσ for the singular values σ of `matrix`.

    It is r for r equal singular values (Roy and Vetterli, 2007).
    """
    xp = namespace(matrix)
    if not xp.isfinite(matrix).all():
        return np.nan
    singular_values = xp.linalg.svdvals(matrix)
    p = singular_values[singular_values > 0] / singular_values.sum()
    return float(xp.exp(-(p * xp.log(p)).sum())) if len(p) else 0.0
