"""The Fourier blocks of a neuron, their rank, and the alignment between those of u, v and w."""

import numpy as np

from flowsim.groups import Group
from flowsim.measures.purity import compute_shares_and_norms

ALIGNMENT_NAMES = ("alignment", "layer_alignment")


def compute_fourier_blocks(weights: np.ndarray, group: Group) -> list[np.ndarray]:
    """Return Σₓ u(x) ρ(x) of `weights` (3, m, n), as (3, m, d, d) for each class of `group`."""
    return [np.tensordot(weights, matrices, 1) for matrices in group.irreps]


def compute_block_moduli(weights: np.ndarray, group: Group) -> list[np.ndarray]:
    """Return the moduli of the Fourier blocks of `weights` (3, m, n), as (3, m, d, d) by class.

    A neuron's squared moduli sum to 1, and those of one class of `group` to its share. They are 0
    for a dead neuron.
    """
    scale = abs(weights).max(axis=(0, 2), keepdims=True)
    blocks = compute_fourier_blocks(weights / (scale + (scale == 0)), group)
    copies = group.ranks / group.dimensions  # by Plancherel's theorem
    moduli = [abs(block) * np.sqrt(count) for block, count in zip(blocks, copies, strict=True)]
    total_norm = np.sqrt(sum(np.square(block).sum(axis=(0, 2, 3)) for block in moduli))
    is_alive = compute_shares_and_norms(weights.mT, group)[0].any(axis=1)
    return [block / np.where(is_alive, total_norm, np.inf)[:, None, None] for block in moduli]


def compute_alignments(weights: np.ndarray, group: Group) -> dict[str, np.ndarray]:
    """Return two arrays (m,) for `weights` (3, m, n) on `group`.

    A, B and C are the Fourier blocks of u, v and w for the neuron's largest class.

    alignment: The least σ₁² / Σσ² over their singular values, so 1 means rank one. For a
        quaternionic class those come in equal pairs, and the rank is taken over the quaternions.
    layer_alignment: The least cosine between C and AB, between A and CB†, and between B and A†C,
        where cos(X, Y) = Re tr(X†Y) / ‖X‖‖Y‖. It is 1 if each is a positive multiple of its
        partner. The cosine is `positive_alignment` in the code of He et al.
        (github.com/Y-Agent/nn-group-representation-learning).

    Both are 0 for a dead neuron.
    """
    weights = np.nan_to_num(weights, posinf=0, neginf=0)  # a failed run may end with these
    scale = abs(weights).max(axis=2, keepdims=True)
    shares = compute_shares_and_norms(weights.mT, group)[0]
    leading_class = np.where(shares.any(axis=1), shares.argmax(axis=1), -1)
    scaled = weights / (scale + (scale == 0))
    values = np.zeros((2, len(leading_class)))
    for class_index in np.unique(leading_class[leading_class >= 0]):
        a, b, c = blocks = np.tensordot(
            scaled[:, leading_class == class_index], group.irreps[class_index], 1
        )
        power = np.linalg.eigvalsh(blocks @ blocks.conj().mT)
        leading_power = power[..., -1] * (2 if group.frobenius_schur[class_index] < 0 else 1)
        cosines = _compute_cosine(blocks, np.stack([c @ b.conj().mT, a.conj().mT @ c, a @ b]))
        values[:, leading_class == class_index] = np.min(
            [leading_power / (power.sum(-1) + 1e-300), cosines], axis=1
        )
    return dict(zip(ALIGNMENT_NAMES, values, strict=True))


def _compute_cosine(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    norm_products = np.linalg.matrix_norm(x) * np.linalg.matrix_norm(y)
    return (x.conj() * y).real.sum(axis=(-2, -1)) / (norm_products + 1e-300)
