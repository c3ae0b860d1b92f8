"""Detect ReLU neurons that are inactive on every input."""

import numpy as np


def find_inactive(weights: np.ndarray) -> np.ndarray:
    """Return (..., m): whether u(a) + v(b) ≤ 0 for all a and b, for `weights` (..., 3, m, n).

    Such a ReLU neuron contributes to no logit. Equality counts, because the neuron's gradient
    vanishes as soon as its last active pair reaches the kink.
    """
    return weights[..., :2, :, :].max(axis=-1).sum(axis=-2) <= 0
