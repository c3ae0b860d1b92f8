"""Multiplicities in which each neuron counts by a power of its norm."""

from collections.abc import Sequence

import numpy as np

from flowsim.measures.purity import is_pure
from flowsim.support.errors import InputError
from flowsim.support.options import make_choice_parser, parse_setting

WEIGHT_NAMES = ("count", "energy", "logit")
_CHUNK_ENTRIES = 2**17  # shares that are processed at once, so that temporaries stay in the cache


def get_norm_exponent(weight: str, degree: float | None) -> float:
    """Return p for the `weight` ‖θᵢ‖ᵖ of a neuron: 0 for count, 2 for energy, `degree` for logit.

    A neuron's term in homogeneous logits is ‖θᵢ‖ to their `degree`, times a function of its
    direction. `degree` is None if the logits are not homogeneous.
    """
    name = parse_setting("weight", weight, make_choice_parser(*WEIGHT_NAMES))
    exponent = {"count": 0, "energy": 2, "logit": degree or None}[name]
    if exponent is None:
        raise InputError(
            "weight logit needs logits that are homogeneous in the weights; use count or energy"
        )
    return exponent


def compute_weighted_multiplicities(
    shares: np.ndarray,
    norms: np.ndarray,
    counts: np.ndarray,
    deltas: Sequence[float],
    exponents: Sequence[float],
) -> np.ndarray:
    """Return the part (deltas, exponents, frames, classes) of Σ countᵢ ‖θᵢ‖ᵖ in pure neurons.

    `shares` is (frames, m, classes), `norms` (frames, m) and `counts` (m,). Each of `deltas` is a
    purity threshold, and each of `exponents` a value of p. The result is 0 where the sum is 0.
    """
    frame_count, _, class_count = shares.shape
    result = np.empty((len(deltas), len(exponents), frame_count, class_count))
    chunk_size = max(_CHUNK_ENTRIES // shares[0].size, 1)
    for start in range(0, frame_count, chunk_size):
        frames = slice(start, start + chunk_size)
        with np.errstate(invalid="ignore"):  # a failed run may end with infinite norms
            # Relative norms, since a power of the norm itself can overflow or underflow.
            largest = norms[frames].max(axis=-1, keepdims=True)
            relative = norms[frames] / np.where(largest > 0, largest, 1)
            weights = counts * np.stack([relative**exponent for exponent in exponents], axis=1)
            totals = weights.sum(axis=-1, keepdims=True)
            for index, delta in enumerate(deltas):
                pure_weights = weights @ is_pure(shares[frames], delta).astype(float)
                result[index, :, frames] = (pure_weights / (totals + (totals == 0))).swapaxes(0, 1)
    return result
