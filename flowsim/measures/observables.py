"""The built-in observables. Each maps the weights and the group to an array."""

import numpy as np

from flowsim.groups import Group
from flowsim.measures.fourier import compute_alignments


def get_weights(theta: np.ndarray, group: Group) -> np.ndarray:
    """Return the weights `theta` (3, m, n) unchanged."""
    return theta


def compute_layer_norms(theta: np.ndarray, group: Group) -> np.ndarray:
    """Return ‖u‖, ‖v‖ and ‖w‖ (3, m) of each neuron of `theta` (3, m, n)."""
    return np.linalg.norm(theta, axis=2)


def compute_alignment(theta: np.ndarray, group: Group) -> np.ndarray:
    """Return the alignment (m,) of each neuron of `theta` (3, m, n) on `group`."""
    return compute_alignments(theta, group)["alignment"]
