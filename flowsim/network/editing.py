"""Replacing the last weights of a run."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsim.network.frames import compute_frame
from flowsim.support.errors import InputError

if TYPE_CHECKING:
    from flowsim.network.run import Run


def apply_edit(run: "Run", weights: np.ndarray) -> "Run":
    """Return `run` with `weights` (3, m, n) in a new frame and checkpoint, one ulp later."""
    if weights.shape != run.weights[-1].shape:
        raise InputError(
            f"weights has width {weights.shape[1]}, and the run {run.settings.neurons}; to remove "
            "neurons, set them to zero"
        )
    dynamics = run.settings.training
    edit_time = float(run.log_time[-1])
    next_time = math.nextafter(edit_time, math.inf)
    is_edited = (weights != run.weights[-1]).any(axis=(0, 2))
    weights = dynamics.prepare_weights(weights)
    # The observers' values stay NaN until the next job evaluates them.
    rows: dict[str, Any] = {
        k: np.nan * values[-1:] for k, values in run.get_arrays_along("frame").items()
    }
    rows |= {
        "edit_log_time": [edit_time],
        "edited": [is_edited],
        "weights": [weights],
        "log_time": [next_time],
        "checkpoint_log_time": [next_time],
        **compute_frame(dynamics, weights, run.arrays),
    }
    arrays = {
        name: np.concatenate([run.arrays.get(name, np.array(row)[:0]), row])
        for name, row in rows.items()
    }
    state = dynamics.get_state_after_edit(run.state, edit_time)
    return replace(run, arrays=run.arrays | arrays, state=state)
