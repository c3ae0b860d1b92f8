"""Refitting the table after an edit so late that the logits are far too large to step.

With such logits the loss is the sum of the worst gaps, and the flow of θ/c follows the same path
for any c, as long as its own logits are large too. So, as in the asymptotic phase, a scale c keeps
them near the cap. All of this takes a time that is negligible beside t.
"""

from typing import NamedTuple

import numpy as np

from flowsim.engine.state import BatchState, Frame, create_frame
from flowsim.flow.tolerances import ASYMPTOTIC_START
from flowsim.measures.norms import compute_neuron_norms
from flowsim.models.network import Network
from flowsim.solvers.base import column
from flowsim.support.arrays import Array, dot_rows, namespace, to_host

# Wrong answers shrink the network. c follows once ‖θ/c‖ has fallen to this fraction of its target.
_MIN_NORM_RATIO = 0.8


class EditScaling(NamedTuple):
    scale: np.ndarray  # (runs,): c
    target_norm: np.ndarray  # (runs,): of θ/c
    edited_weights: Array  # (runs, 3, n, m): θ at the edit


def start_edit_scaling(batch: BatchState, network: Network, cap: float) -> BatchState:
    """Scale the just-edited runs of `batch` that no longer fit and have logits above `cap`."""
    logits = network.compute_logits(batch.y)
    centred = abs(logits - logits.mean(axis=1, keepdims=True))
    max_logit = to_host(namespace(logits).amax(centred, axis=(1, 2)))
    is_scaled = (max_logit > cap) & (-batch.frame.log_loss <= ASYMPTOTIC_START)
    if not is_scaled.any():
        return batch
    scale = np.where(is_scaled, max_logit / cap, 1) ** (1 / (network.degree or 1))
    scaling = EditScaling(scale, _compute_norm(batch.y) / scale, batch.y)
    return batch._replace(y=batch.y / column(scale, batch.y)).replace_state(edit_scaling=scaling)


def update_edit_scaling(batch: BatchState, mask: np.ndarray) -> BatchState:
    """Lower c for the runs in `mask` (runs,) whose network has shrunk."""
    scaling = batch.state.edit_scaling
    norm_ratio = _compute_norm(batch.y) / scaling.target_norm
    mask = mask & (scaling.scale > 1) & (norm_ratio < _MIN_NORM_RATIO)
    if not mask.any():
        return batch
    scale = np.where(mask, np.maximum(1.0, scaling.scale * norm_ratio), scaling.scale)
    return batch._replace(y=batch.y * column(scaling.scale / scale, batch.y)).replace_state(
        solver=batch.state.solver.discard_history(mask), edit_scaling=scaling._replace(scale=scale)
    )


def measure_path_since_edit(scaling: EditScaling, weights: Array) -> np.ndarray:
    """Return each neuron's distance (runs, m) from its edited value, over its norm in `weights`."""
    distance = compute_neuron_norms(weights - scaling.edited_weights)
    return to_host(distance / (compute_neuron_norms(weights) + 1e-150))


def estimate_scaled_frame(frame: Frame, scaling: EditScaling, degree: int) -> Frame:
    """Approximate the frame of θ/c. Its loss is linear in a negative margin, else exponential."""
    factor = scaling.scale**degree
    log_loss = np.where(
        frame.log_loss < 0, frame.log_loss / factor, np.maximum(0, frame.log_loss - np.log(factor))
    )
    changes = {"log_loss": log_loss, "norms": frame.norms / scaling.scale[:, None]}
    return create_frame(frame.time, frame.variables | changes)


def _compute_norm(y: Array) -> np.ndarray:
    return np.sqrt(to_host(dot_rows(y, y))[:, 0])
