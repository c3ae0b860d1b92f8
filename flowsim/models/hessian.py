"""The exact Hessian of the summed loss, for one run on the host.

As in the formulas, n is the group's order and m the width. In subscripts, (a, b) is a pair, c an
answer, and i and j are neurons.
"""

import math
from typing import NamedTuple

import numpy as np

from flowsim.models.network import Block, Network

_MAX_FACTOR_SIZE = 2e7  # entries of the Gauss–Newton factor: 160 MB
# The interpreter's time for one call, in floating-point operations.
_FACTORISATION_OVERHEAD = 1e7
_GRADIENT_OVERHEAD = 2e6
_ELEMENTWISE_COST = 100  # of one hidden value in a gradient, besides the matrix products


class Hessian(NamedTuple):
    """e^lift ∇²(Σ loss) = blockdiag(blocks) + factor · factorᵀ, with the weights ordered by neuron.

    The blocks are the curvature of each neuron under a fixed residual. The factor is the
    Gauss–Newton part, which couples the neurons and makes the flow stiff.
    """

    blocks: np.ndarray  # (m, 3n, 3n)
    factor: np.ndarray  # (m, 3n, n²k), with k = n − 1 for the cross-entropy
    lift: float


class _HiddenDerivatives(NamedTuple):
    """The hidden layer and its partial derivatives, each (a, b, m)."""

    h: np.ndarray
    h_u: np.ndarray
    h_v: np.ndarray
    h_uu: np.ndarray
    h_uv: np.ndarray
    h_vv: np.ndarray


def compute_hessian(network: Network, weights: np.ndarray, log_mask: np.ndarray | None) -> Hessian:
    """Return the Hessian of `network` at `weights` (1, 3, n, m), with `log_mask` (1, pairs)."""
    _, _, n, m = weights.shape
    w = weights[0, 2]
    hidden = _compute_hidden_derivatives(network, weights[0])
    logits = network.scale * (w @ hidden.h.reshape(-1, m).T)[None]
    losses = network.loss(logits, Block(network.table, slice(0, n), weights).correct, log_mask)
    residual = losses.residual[0].reshape(n, n, n)
    lift = float(losses.lift[0, 0])

    is_train = np.ones((n, n), bool) if log_mask is None else log_mask.reshape(n, n) == 0
    loss_factor = network.scale * network.loss.compute_hessian_factor(
        network.table, residual, lift, is_train
    )
    hidden_factor = loss_factor @ w  # (a, b, k, m)
    u_factor = (hidden_factor * hidden.h_u[:, :, None]).transpose(3, 0, 1, 2)
    v_factor = (hidden_factor * hidden.h_v[:, :, None]).transpose(3, 0, 1, 2)
    identity = np.eye(n)
    factor = np.empty((m, 3, n, *loss_factor.shape[:3]))
    factor[:, 0] = u_factor[:, None] * identity[:, :, None, None]
    factor[:, 1] = v_factor[:, None] * identity[:, None, :, None]
    factor[:, 2] = hidden.h.transpose(2, 0, 1)[:, None, :, :, None] * loss_factor.transpose(
        3, 0, 1, 2
    )
    blocks = _compute_neuron_blocks(hidden, w, network.scale * residual)
    return Hessian(blocks, factor.reshape(m, 3 * n, -1), lift)


def compute_dense_hessian(network: Network, weights: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return the upper triangle of ∇² Σ `odds` (3nm, 3nm), at `weights` (3, n, m) of `network`.

    `odds` (c, a, b) is proportional to exp(wrong logit − correct logit), and 0 at the correct
    answers. The result is ordered like `weights`. A gap between two logits depends on only 4m
    weights, which makes this much cheaper than the product of `compute_hessian`'s factor.
    """
    _, n, m = weights.shape
    w = weights[2]
    table = network.table
    hidden = _compute_hidden_derivatives(network, weights)
    a, b = np.indices(table.shape)
    odds = odds.transpose(1, 2, 0)
    residual = odds.copy()
    residual[a, b, table] = -odds.sum(axis=2)
    odds = network.scale**2 * odds

    # Each pair's second derivatives with respect to its hidden values and its logits.
    gap_gradients = w - w[table][:, :, None]  # (a, b, c, m): with respect to the hidden values
    logit_hidden = odds[..., None] * gap_gradients  # (a, b, c, m)
    hidden_hidden = gap_gradients.mT @ logit_hidden  # (a, b, m, m)
    logit_hidden[a, b, table] = -logit_hidden.sum(axis=2)
    logit_logit = odds[..., None] * np.eye(n)  # (a, b, c, c)
    logit_logit[a, b, table] = -odds
    logit_logit[a, b, :, table] = -odds
    logit_logit[a, b, table, table] = odds.sum(axis=2)

    hessian = np.zeros((3, n, m, 3, n, m))
    elements = np.arange(n)
    hessian[0, :, :, 1] = np.einsum("abi,abj,abij->aibj", hidden.h_u, hidden.h_v, hidden_hidden)
    for layer, partial in enumerate((hidden.h_u, hidden.h_v)):
        # The axis of the element that indexes this layer, a for u and b for v, comes first.
        slope = partial.swapaxes(0, layer)
        hessian[layer, elements, :, layer, elements] = np.einsum(
            "abi,abj,abij->aij", slope, slope, hidden_hidden.swapaxes(0, layer)
        )
        logit_input = (logit_hidden.swapaxes(0, layer) * slope[:, :, None]).reshape(n, n, -1)
        input_output = logit_input.mT @ hidden.h.swapaxes(0, layer)
        hessian[layer, :, :, 2] = input_output.reshape(n, n, m, m).swapaxes(1, 2)
    hidden_products = (hidden.h[..., None] * hidden.h[..., None, :]).reshape(n * n, -1)
    output_output = logit_logit.reshape(n * n, -1).T @ hidden_products
    hessian[2, :, :, 2] = output_output.reshape(n, n, m, m).swapaxes(1, 2)
    blocks = _compute_neuron_blocks(hidden, w, network.scale * residual.transpose(2, 0, 1))
    hessian.reshape(3 * n, m, 3 * n, m)[:, np.arange(m), :, np.arange(m)] += blocks
    return hessian.reshape(3 * n * m, -1)


def _compute_hidden_derivatives(network: Network, weights: np.ndarray) -> _HiddenDerivatives:
    u = weights[None, 0, :, None]
    v = weights[None, 1, None]
    architecture = network.architecture
    arrays = np.broadcast_arrays(
        architecture.hidden(u, v), *architecture.partials(u, v), *architecture.curvatures(u, v)
    )
    return _HiddenDerivatives(*(array[0] for array in arrays))


def _compute_neuron_blocks(
    hidden: _HiddenDerivatives, w: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """Return each neuron's ∇²⟨`residual` (c, a, b), logits⟩ (m, 3n, 3n), for `w` (n, m)."""
    n, m = w.shape
    cotangent = np.tensordot(residual, w, (0, 0))
    blocks = np.zeros((m, 3, n, 3, n))
    blocks[:, 0, :, 1] = (cotangent * hidden.h_uv).transpose(2, 0, 1)
    blocks[:, 0, :, 2] = np.einsum("cab,abi->iac", residual, hidden.h_u)
    blocks[:, 1, :, 2] = np.einsum("cab,abi->ibc", residual, hidden.h_v)
    blocks = blocks + blocks.transpose(0, 3, 4, 1, 2)
    blocks[:, 0, :, 0] = (cotangent * hidden.h_uu).sum(axis=1).T[:, None] * np.eye(n)
    blocks[:, 1, :, 1] = (cotangent * hidden.h_vv).sum(axis=0).T[:, None] * np.eye(n)
    return blocks.reshape(m, 3 * n, 3 * n)


def estimate_factorisation_cost(network: Network, width: int) -> float:
    """Return the cost of a Hessian and two factorisations for `network` at `width`, in gradients.

    It is infinite if the network has no Hessian, or the factor would be too large.
    """
    n = network.order
    size = 3 * n * width
    rank = n * n * (n - 1)
    has_hessian = network.architecture.curvatures and network.loss.compute_hessian_factor
    if not has_hessian or size * rank > _MAX_FACTOR_SIZE:
        return math.inf
    lu_size = size if size <= 2 * rank else rank  # as in `Jacobian.factorise_shifted`
    cost = _FACTORISATION_OVERHEAD + 6 * size * rank * (min(size, rank) + 6 * n) + 4 * lu_size**3
    return cost / (_GRADIENT_OVERHEAD + n * n * width * (_ELEMENTWISE_COST + 6 * n))
