"""The frame of given weights, computed outside the engine's loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from flowsim.flow.dynamics import Dynamics
from flowsim.network.batching import to_log_mask
from flowsim.network.settings import Settings
from flowsim.support.errors import InputError
from flowsim.support.threads import configure_numerics

if TYPE_CHECKING:
    from flowsim.network.run import Run


def compute_frame(
    dynamics: Dynamics, weights: np.ndarray, arrays: Mapping[str, np.ndarray]
) -> dict:
    """Return the variables of the frame of `weights` (3, m, n), in a run with `arrays`.

    Raise InputError if a user-defined function of `dynamics` gives NaN at these weights.
    """
    pairs = arrays.get("train_pairs")
    log_mask = None if pairs is None else to_log_mask(pairs[None])
    batch = np.ascontiguousarray(weights.mT)[None]
    network = dynamics.network
    with configure_numerics():
        frame = dynamics.metrics(batch, log_mask, arrays.get("counts"))
        if network.functions:
            network.compute_gradient(batch, log_mask)
    if nan_message := network.get_nan_message():
        raise InputError(f"{nan_message} at these weights")
    return frame


def require_same_functions(run: Run, settings: Settings) -> None:
    """Require that the functions in `settings` reproduce the last frame of `run`.

    Their names do not suffice, since different functions can have the same name.
    """
    if (dynamics := settings.training).network.functions:
        frame = compute_frame(dynamics, run.weights[-1], run.arrays)
        for name in ("log_loss", "margin"):
            if not np.allclose(frame[name], run.arrays[name][-1], 1e-6, 1e-12, equal_nan=True):
                raise InputError(
                    f"with this {' and '.join(dynamics.network.functions)} the run's last {name} "
                    f"would be {frame[name][0]:.8g}, and it is {run.arrays[name][-1]:.8g}; give "
                    "the function that it was trained with, or start a new run with init"
                )
