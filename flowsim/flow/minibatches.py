"""Minibatches. Each epoch reshuffles the training pairs, and its last minibatch may be smaller."""

import numpy as np

from flowsim.support.randomness import make_generator

_SHUFFLE_STREAM = 2


def draw_minibatches(
    seed: int, is_training: np.ndarray, batch_size: int, first_update: int, update_count: int
) -> np.ndarray:
    """Return whether each pair is in each minibatch: (update_count, pairs).

    Args:
        seed: The run's.
        is_training: (pairs,).
        batch_size: Pairs per minibatch.
        first_update: How many updates precede these.
        update_count: How many minibatches to draw.
    """
    pairs = np.flatnonzero(is_training)
    updates = np.arange(first_update, first_update + update_count)
    epochs, positions = np.divmod(updates, -(-len(pairs) // batch_size))
    # For each epoch, the position of the minibatch that each pair is in.
    membership = np.full((epochs[-1] - epochs[0] + 1, len(is_training)), -1)
    for epoch, row in enumerate(membership, int(epochs[0])):
        order = make_generator(seed, _SHUFFLE_STREAM, epoch).permutation(pairs)
        row[order] = np.arange(len(pairs)) // batch_size
    return membership[epochs - epochs[0]] == positions[:, None]
