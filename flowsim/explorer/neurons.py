"""The data of the single neurons on a run's page: all of them, or as many as its size allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowsim.explorer.figures import thin_indices
from flowsim.groups import Group
from flowsim.measures.commitment import Commitments
from flowsim.measures.fourier import compute_block_moduli
from flowsim.measures.purity import is_pure
from flowsim.network.run import Run
from flowsim.network.summary import get_decayed_mask, get_growing_mask
from flowsim.plots.labels import get_timeline
from flowsim.plots.neurons import select_neurons

_MAX_NEURONS = 1024  # redrawing more points would delay the time cursor
# Before compression. In base 64, with plotly.js and the curves, the page stays below 15 MB.
_MAX_BYTES = 5_500_000
_MAX_CHECKPOINTS = 32  # a run keeps 24, unless `save_at` adds more
_FIXED_POINT_SCALE = 32767  # values from −1 to 1 are stored as int16; assets/common.js has it too


def build_neuron_data(
    run: Run,
    frames: np.ndarray,
    deltas: Sequence[float],
    commitments: Sequence[Commitments],
    selected: int,
) -> dict[str, Any]:
    """Build the data of the neurons of `run` at the indices `frames`, with the index `selected`.

    `commitments` has an item for each of the increasing `deltas`. The neuron is the first axis of
    each array, after δ.
    """
    checkpoints = thin_indices(len(run.arrays.get("weights", ())), _MAX_CHECKPOINTS)
    indices = _select_indices(run, len(frames), len(checkpoints), selected)
    shares = run.shares[frames, indices[:, None]]
    largest_shares = shares.max(axis=-1)
    with np.errstate(divide="ignore"):
        log_norms = np.log10(run.norms[frames, indices[:, None]])
    counts = run.arrays.get("counts")
    return {
        "indices": indices.tolist(),
        "total": run.settings.neurons,
        "counts": None if counts is None else counts[indices].astype(float),
        "shares": to_fixed_point(shares.mT),
        "leading": np.where(largest_shares > 0, shares.argmax(axis=-1), -1).astype(np.int16),
        # A neuron is pure for deltas[k] from this k on.
        "first_pure_delta": np.sum([~is_pure(largest_shares, d) for d in deltas], 0, np.uint8),
        "log_norms": log_norms.astype(np.float32),
        "log_norm_range": _compute_log_norm_range(log_norms),
        "share_errors": run.share_error[indices].astype(float),
        "states": _describe_states(run, indices),
        "commitments": [_describe_commitments(run, item, indices) for item in commitments],
        "checkpoints": (
            _build_checkpoint_data(run, frames, checkpoints, indices) if len(checkpoints) else None
        ),
    }


def to_fixed_point(values: np.ndarray) -> np.ndarray:
    """Round `values` from −1 to 1 to 16 bits. NaN becomes the least integer."""
    rounded = np.rint(np.clip(values, -1, 1) * _FIXED_POINT_SCALE)
    return np.nan_to_num(rounded, nan=-_FIXED_POINT_SCALE - 1).astype(np.int16)


def _select_indices(run: Run, frame_count: int, checkpoint_count: int, selected: int) -> np.ndarray:
    block_entries = int(np.square(run.group.dimensions).sum())
    bytes_per_neuron = frame_count * (2 * len(run.class_names) + 7)
    bytes_per_neuron += checkpoint_count * (6 * (run.group.order + block_entries) + 8)
    max_count = max(min(_MAX_BYTES // bytes_per_neuron, _MAX_NEURONS), 2)
    return np.union1d(select_neurons(run, max_count), [selected])


def _compute_log_norm_range(log_norms: np.ndarray) -> list[float]:
    """Return the axis range for `log_norms` (m, frames). It omits the fall of decayed neurons."""
    finite = log_norms[np.isfinite(log_norms)]
    if not finite.size:
        return [-1, 1]
    low = max(finite.min(), min(log_norms[:, 0].max(), finite.max()) - 6)
    padding = 0.04 * (finite.max() - low) + 0.05
    return [float(low - padding), float(finite.max() + padding)]


def _describe_states(run: Run, indices: np.ndarray) -> list[str]:
    """Name the state at the end of `run` of each neuron in `indices`, or "" if it has none."""
    states = np.full(len(indices), "", object)
    if (growing := get_growing_mask(run)) is not None:
        moving = "growing" if run.status == "limit" else "moving"
        states[:] = np.where(growing[indices], moving, "frozen")
    if (decayed := get_decayed_mask(run)) is not None:
        states[:] = np.where(decayed[indices], "decayed", "live")
    states[~run.shares[-1, indices].any(axis=-1)] = "dead"
    return states.tolist()


def _describe_commitments(run: Run, history: Commitments, indices: np.ndarray) -> dict[str, Any]:
    log_times = history.log_time[indices]
    format_time = run.settings.training.format_time
    return {
        "classes": history.class_index[indices].astype(np.int16),
        "positions": get_timeline(run).get_position(log_times),
        "times": [format_time(time) if time >= 0 else "" for time in log_times.tolist()],
        "losses": history.losses[indices].astype(np.int32),
    }


def _build_checkpoint_data(
    run: Run, frames: np.ndarray, checkpoints: np.ndarray, indices: np.ndarray
) -> dict[str, Any]:
    """Build the weights and Fourier blocks (m, checkpoints, 3, ...) of the neurons `indices`."""
    weights = run.weights[checkpoints, :, indices[:, None]]
    weights = np.nan_to_num(weights, posinf=0, neginf=0)  # a failed run may end with these
    scales = abs(weights).max(axis=(2, 3)).astype(float)
    scaled = weights / (scales + (scales == 0))[..., None, None]
    flat = scaled.reshape(-1, 3, run.group.order).swapaxes(0, 1)
    moduli = np.concatenate(
        [block.reshape(*flat.shape[:2], -1) for block in compute_block_moduli(flat, run.group)], -1
    )
    log_times = run.checkpoint_log_time[checkpoints]
    return {
        "times": [run.settings.training.format_time(time) for time in log_times],
        "nearest": _find_nearest_checkpoints(run, log_times)[frames].tolist(),
        "elements": list(run.group.elements),
        "scales": scales,
        "weights": to_fixed_point(scaled),
        "moduli": to_fixed_point(moduli.swapaxes(0, 1).reshape(*scales.shape, 3, -1)),
        "block_entries": _list_block_entries(run.group),
    }


def _find_nearest_checkpoints(run: Run, log_times: np.ndarray) -> np.ndarray:
    """Return for each frame of `run` the index of the nearest of `log_times` on the time axis."""
    # Search by time, since the checkpoints before and after an edit have the same position.
    earlier = np.maximum(np.searchsorted(log_times, run.log_time, side="right") - 1, 0)
    later = np.minimum(earlier + 1, len(log_times) - 1)
    to_position = get_timeline(run).get_position
    distances = abs(to_position(log_times[[earlier, later]]) - to_position(run.log_time))
    return np.where(distances[0] <= distances[1], earlier, later)


def _list_block_entries(group: Group) -> list[list[int]]:
    """List the class, the row and the column of each entry of the concatenated Fourier blocks."""
    return [
        [class_index, *entry]
        for class_index, dimension in enumerate(group.dimensions.tolist())
        for entry in np.ndindex(dimension, dimension)
    ]
