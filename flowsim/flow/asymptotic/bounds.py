"""A bound on each neuron's remaining movement, for logits of a degree p > 2.

In the clock ds = L dt the flow is dθ/ds = F = −∇ ln L, and two facts bound its future.

1. Little of s remains. Let R = ‖θ‖ and q = −ln Σ loss, and suppose that q > 0. Then ⟨F, θ⟩ ≥ pq,
   and q / Rᵖ never falls (Lyu and Li 2020). Hence dR/ds ≥ p (q/Rᵖ) R^(p−1), and R is infinite
   within S = R² / (p (p − 2) q).
2. A small neuron is slow. F is an average of the gradients of logit gaps, and each has a component
   of norm at most C r^(p−1) in a neuron of norm r, where C is the network's `force`.

So r grows by at most the factor (1 − x)^(−1/(p−2)), where x = (p − 2) C r^(p−2) S < 1. The neuron
moves by no more than r could grow, and a share by at most that over the neuron's centred norm.
"""

import math

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.measures.norms import compute_neuron_norms, sum_squared_norms
from flowsim.models.network import Network
from flowsim.support.arrays import Array, to_host

# The range of ln t in which a run stops, once its growing neurons grow steadily.
_MIN_STOP_TIME = 1e15
MAX_STOP_TIME = 1e40
_STEADY_TOLERANCE = 0.05  # of a growing neuron's d ln r / d ln R, which tends to 1


def has_movement_bound(network: Network) -> bool:
    """Return whether the argument above applies to `network`."""
    return (network.degree or 0) > 2 and network.force < math.inf


def bound_share_change(
    batch: BatchState, weights: Array, network: Network, pair_count: int
) -> np.ndarray:
    """Return the most (runs, m) that any share of a neuron can change from now to t = ∞.

    The frames of `batch` must be those of `weights` (runs, 3, n, m).
    """
    norms = batch.frame.norms
    p = network.degree or 0
    q = -batch.frame.log_loss - math.log(pair_count)
    squared_norm = sum_squared_norms(norms, batch.constants.host_counts)
    x = network.force * norms ** (p - 2) * (squared_norm / (p * q))[:, None]
    growth = np.expm1(-np.log1p(-np.minimum(x, 1 - 1e-9)) / (p - 2))
    centred_norms = to_host(compute_neuron_norms(weights - weights.mean(axis=2, keepdims=True)))
    return np.where(q[:, None] > 0, np.minimum(norms * growth / (centred_norms + 1e-300), 1), 1)


def check_stopping_rule(
    batch: BatchState, network: Network, pair_count: int, frozen_threshold: float
) -> np.ndarray:
    """Return which runs (runs,) to the limit have only neurons that are frozen or growing.

    The stated bounds hold whenever a run stops. This rule only waits until they stop narrowing.
    """
    is_due = (batch.time >= _MIN_STOP_TIME) & (batch.end_time == math.inf)
    if not is_due.any():
        return is_due
    is_frozen = bound_share_change(batch, batch.y, network, pair_count) <= frozen_threshold
    is_steady = abs(batch.state.multirate.growth_rate - 1) < _STEADY_TOLERANCE
    return is_due & ((is_frozen | is_steady).all(axis=1) | (batch.time > MAX_STOP_TIME))
