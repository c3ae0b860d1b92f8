"""Random numbers that are reproducible across numpy versions."""

import numpy as np


def make_generator(seed: int, *stream: int) -> np.random.RandomState:
    """Return the generator for `seed` and an independent `stream`.

    numpy guarantees that the output of `RandomState` never changes, but not that of `Generator`.
    """
    return np.random.RandomState(np.random.PCG64([seed, *stream]))
