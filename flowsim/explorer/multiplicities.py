"""ν for every position of a page's controls."""

from collections.abc import Sequence

import numpy as np

from flowsim.measures.weighting import (
    WEIGHT_NAMES,
    compute_weighted_multiplicities,
    get_norm_exponent,
)
from flowsim.network.run import Run


def compute_all_multiplicities(run: Run, deltas: Sequence[float], frames: np.ndarray) -> np.ndarray:
    """Return ν (deltas, weights, classes + 1, frames) of `run` at the increasing indices `frames`.

    The last class is the total. The weights are `WEIGHT_NAMES`, and an undefined one gives NaN.
    """
    degree = run.settings.training.network.degree
    names = [name for name in WEIGHT_NAMES if degree or name != "logit"]
    selection = slice(None) if len(frames) == len(run.log_time) else frames  # a slice is no copy
    values = np.full((len(deltas), len(WEIGHT_NAMES), len(frames), run.shares.shape[2]), np.nan)
    values[:, [WEIGHT_NAMES.index(name) for name in names]] = compute_weighted_multiplicities(
        run.shares[selection],
        run.norms[selection],
        run.counts,
        deltas,
        [get_norm_exponent(name, degree) for name in names],
    )
    return append_total(values).swapaxes(-1, -2)


def append_total(values: np.ndarray) -> np.ndarray:
    """Append to `values` (..., classes) the sum over the classes."""
    return np.concatenate([values, values.sum(axis=-1, keepdims=True)], axis=-1)
