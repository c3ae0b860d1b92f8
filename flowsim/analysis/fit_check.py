"""Detect imported weights that fit another product or activation than the one being measured."""

import math
from collections.abc import Callable

import numpy as np

from flowsim.models.architectures import Architecture
from flowsim.support.errors import InputError

FITTED_ACCURACY = 0.9

_SAMPLED_ELEMENTS = 24  # all of their pairs are evaluated, at a cost of 24² · width · order
_MIN_TRANSPOSED_ACCURACY = 0.2  # a network that has only memorised its training pairs exceeds it
_MIN_SIGN_TEST_SCORE = 3.5  # standard deviations: 1 false alarm in 4,000
_ALTERNATIVES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "--activation quadratic": lambda u, v: np.square(u + v),
    "--activation relu": lambda u, v: np.maximum(u + v, 0),
    "--architecture bilinear": np.multiply,
}


def require_product_order(
    weights: np.ndarray, table: np.ndarray, architecture: Architecture
) -> None:
    """Raise `InputError` if `weights` (3, m, n) answer ba significantly more often than ab.

    `table` (n, n) holds ab, and `architecture` gives the hidden activity.
    """
    predictions, products = _predict_sample(weights, table, architecture.hidden)
    noncommuting = products != products.T
    direct_count = np.sum(noncommuting & (predictions == products))
    transposed_count = np.sum(noncommuting & (predictions == products.T))
    threshold = _MIN_SIGN_TEST_SCORE * math.sqrt(direct_count + transposed_count)
    is_significant = transposed_count - direct_count > threshold
    if is_significant and transposed_count > _MIN_TRANSPOSED_ACCURACY * noncommuting.sum():
        raise InputError(
            f"the weights fit the transposed table: they answer ba on "
            f"{np.mean(predictions == products.T):.0%} of the pairs tried, and ab on "
            f"{np.mean(predictions == products):.0%}; give --product ba (product='ba' in Python), "
            "or --product ab to measure them against ab"
        )


def suggest_options(weights: np.ndarray, table: np.ndarray) -> str:
    """Return advice for `weights` (3, m, n) that do not fit `table` (n, n) as measured."""
    for option, compute_hidden in _ALTERNATIVES.items():
        predictions, products = _predict_sample(weights, table, compute_hidden)
        for suffix, expected in (("", products), (" and the other --product", products.T)):
            if (accuracy := np.mean(predictions == expected)) >= FITTED_ACCURACY:
                return (
                    f"With {option}{suffix} the network answers {accuracy:.0%} of the pairs tried"
                )
    return "If the network should fit, check the activation and the element order."


def _predict_sample(
    weights: np.ndarray, table: np.ndarray, compute_hidden: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's answers and the table's, for all pairs of a fixed sample of elements."""
    elements = np.random.default_rng(0).permutation(len(table))[:_SAMPLED_ELEMENTS]
    u, v, w = weights
    right_inputs = v.T[None, None, elements]
    logits = [compute_hidden(u[None, None, None, :, a], right_inputs)[0, 0] @ w for a in elements]
    return np.argmax(logits, axis=-1), table[np.ix_(elements, elements)]
