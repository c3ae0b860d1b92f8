"""The network's logits and normalised margin, in the shapes of the public API."""

from typing import Any

import numpy as np

from flowsim.models.counts import absorb_counts
from flowsim.support.machine import require_memory


def compute_logits(
    network: Any, weights: np.ndarray, counts: np.ndarray | None = None
) -> np.ndarray:
    """Return f(a, b, c) (n, n, n) of `network`, for `weights` (3, m, n) and their `counts` (m,)."""
    n = weights.shape[-1]
    require_memory(16 * n**3, f"the array of logits at order {n:,}", "use its Fourier blocks")
    batch = absorb_counts(np.ascontiguousarray(weights.mT)[None], counts)
    return network.compute_logits(batch)[0].T.reshape(n, n, n)


def compute_normalised_margin(
    network: Any, margin: Any, norms: np.ndarray, counts: Any = 1
) -> np.ndarray:
    """Return `margin` (...) / ‖θ‖ᵖ, from the neurons' `norms` (..., m) and `counts` (m,).

    p is the degree of `network`, so the result is invariant under scaling all weights. It is NaN
    for θ = 0, and if the logits are not homogeneous.
    """
    counts = np.broadcast_to(counts, norms.shape[-1])
    total_norm = np.sqrt(np.einsum("...m,...m,m->...", norms, norms, counts, dtype=float))
    if not network.degree:
        return margin * np.nan
    with np.errstate(all="ignore"):
        return margin / np.where(total_norm > 0, total_norm, np.nan) ** network.degree
