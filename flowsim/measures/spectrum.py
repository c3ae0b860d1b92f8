"""Which classes the logits use: spectral weights, the key set and the spectral count."""

from functools import lru_cache

import numpy as np

from flowsim.groups import Group
from flowsim.groups.structure import find_conjugacy_representatives
from flowsim.support.options import (
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    parse_key_threshold,
    parse_purity_threshold,
    parse_setting,
)


def compute_spectral_weights(
    overlaps: np.ndarray, energy: np.ndarray | float, group: Group
) -> np.ndarray:
    """Return the weight b (..., classes) of each class of `group` in logits f centred over c.

    `overlaps[..., g]` is the sum of f(a,b,c) over the triples with abc⁻¹ = g, and `energy` (...)
    is ‖f‖². With ψ(a,b,c) = χ(abc⁻¹), b² sums |⟨f,ψ⟩|² / (‖f‖²‖ψ‖²) over the one or two members
    of the class, and is 0 where f = 0.

    The characters of a class span the class functions in the image of its projector Π, and
    ‖ψ‖² = n³. So b = ‖Π o‖ / (n‖f‖), where o is `overlaps` averaged over conjugacy classes, and
    no complex character is needed.
    """
    order, starts, sizes, labels = _index_conjugacy_classes(group)
    norm = np.sqrt(np.asarray(energy, float))[..., None]
    scaled = overlaps / np.where(norm > 0, group.order * norm, np.inf)
    class_averages = (np.add.reduceat(scaled[..., order], starts, axis=-1) / sizes)[..., labels]
    power = np.square(class_averages @ group.basis.T)
    return np.sqrt(np.add.reduceat(power, np.cumsum(group.ranks) - group.ranks, axis=-1))


def find_key_set(weights: np.ndarray, epsilon: float = DEFAULT_EPSILON) -> list[int]:
    """Return the indices of the classes whose spectral `weights` (classes,) are ≥ `epsilon`."""
    threshold = parse_setting("epsilon", epsilon, parse_key_threshold)
    return np.flatnonzero(np.asarray(weights) >= threshold).tolist()


def compute_spectral_count(weights: np.ndarray, delta: float = DEFAULT_DELTA) -> np.ndarray:
    """Return (...): the least number of classes that hold 1 − `delta` of Σ b², or 0 if f = 0.

    `weights` (..., classes) are the spectral weights b.
    """
    share = 1 - parse_setting("delta", delta, parse_purity_threshold)
    cumulative = np.cumsum(np.sort(np.square(weights), axis=-1)[..., ::-1], axis=-1)
    total = cumulative[..., -1:]
    return np.count_nonzero(cumulative < share * total, axis=-1) + (total[..., 0] > 0)


@lru_cache(maxsize=4)
def _index_conjugacy_classes(group: Group) -> tuple[np.ndarray, ...]:
    """Return the elements sorted by conjugacy class, class starts and sizes, and class indices."""
    representatives = find_conjugacy_representatives(group.table)
    _, labels, sizes = np.unique(representatives, return_inverse=True, return_counts=True)
    return np.argsort(labels, kind="stable"), np.cumsum(sizes) - sizes, sizes, labels
