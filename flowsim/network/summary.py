"""The main results of a run or of a network, as JSON values."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsim.measures import purity, spectrum
from flowsim.measures.fourier import ALIGNMENT_NAMES
from flowsim.support.options import DEFAULT_DELTA, DEFAULT_EPSILON
from flowsim.support.times import format_time

if TYPE_CHECKING:
    from flowsim.groups import Group
    from flowsim.network.run import Run

_FIT_VARIABLES = ("log_loss", "margin", "accuracy", "test_log_loss", "test_accuracy")


def summarise_network(
    group: "Group",
    shares: np.ndarray,
    spectral_weights: np.ndarray,
    delta: float,
    epsilon: float,
    counts: np.ndarray,
) -> dict[str, Any]:
    """Summarise one network on `group`, from `shares` (m, classes) and `counts` (m,).

    `spectral_weights` is (classes,). `delta` and `epsilon` are the purity and key-set thresholds.
    """
    width = counts.sum()
    pure_counts = counts @ purity.is_pure(shares, delta)
    key_indices = spectrum.find_key_set(spectral_weights, epsilon)
    return {
        "group": group.name,
        "order": group.order,
        "width": width,
        "delta": float(delta),
        "epsilon": float(epsilon),
        "multiplicity": _label_by_class(group, pure_counts / width),
        "pure_neurons": _label_by_class(group, pure_counts),
        "dead_neurons": counts @ ~shares.any(axis=-1),
        "spectral_weights": _label_by_class(group, spectral_weights),
        "key_set": [group.class_names[index] for index in key_indices],
        "spectral_count": spectrum.compute_spectral_count(spectral_weights, delta),
    }


def summarise_run(
    run: "Run", delta: float = DEFAULT_DELTA, epsilon: float = DEFAULT_EPSILON
) -> dict[str, Any]:
    """Summarise the last frame of `run` as strict JSON values. None means "does not apply".

    `delta` and `epsilon` are the purity and key-set thresholds.
    """
    group = run.group
    arrays = run.arrays
    counts = run.counts
    last_frame = summarise_network(
        group, run.shares[-1], run.spectral_weights[-1], delta, epsilon, counts
    )
    history = run.commitments(delta)
    class_masks = [history.class_index == index for index in range(len(run.class_names))]
    is_pure_from_start = history.log_time == 0
    initial_counts = [counts @ (mask & is_pure_from_start) for mask in class_masks]
    late_masks = [mask & ~is_pure_from_start for mask in class_masks]
    median_times = [_compute_median(history.log_time[mask], counts[mask]) for mask in late_masks]
    bounds = np.transpose(run.multiplicity_bounds(delta))
    growing = get_growing_mask(run)
    decayed = get_decayed_mask(run)
    live = None
    if decayed is not None:
        live_shares = run.shares[-1] * ~decayed[:, None]
        live = _label_by_class(group, purity.compute_multiplicity(live_shares, delta))
    error = _label_by_class(group, run.sampling_error(delta)) if run.settings.sample else None
    return to_json_value(
        {
            "status": run.status,
            "message": run.message,
            "time": format_time(run.log_time[-1]),
            "log_time": run.log_time[-1],
            "frames": len(run.log_time),
            **last_frame,
            "live_multiplicity": live,
            "multiplicity_bounds": _label_by_class(group, bounds),
            "pure_from_start": _label_by_class(group, initial_counts),
            "median_commitment_log_time": _label_by_class(group, median_times),
            "never_committed": counts @ ~history.committed / counts.sum(),
            "neurons_that_lost_purity": counts @ (history.losses > 0),
            "growing_neurons": None if growing is None else counts @ growing,
            "frozen_neurons": None if growing is None else counts @ ~growing,
            "sampling_error": error,
            "limit": _summarise_limit(run, delta) if "settled" in arrays else None,
            "decayed_neurons": None if decayed is None else decayed.sum(),
            "decayed_pure_neurons": None if decayed is None else decayed[history.committed].sum(),
            **compute_median_alignments(arrays, history.committed, counts),
            "normalised_margin": run.normalised_margin[-1],
            **{name: arrays[name][-1] if name in arrays else None for name in _FIT_VARIABLES},
            "edits": [
                {"time": format_time(time), "log_time": time, "neurons": neurons.sum()}
                for time, neurons in zip(run.edit_log_time, arrays.get("edited", ()), strict=True)
            ],
            "settings": run.settings.to_dict(),
            "statistics": run.statistics,
            "versions": run.versions,
        }
    )


def _summarise_limit(run: "Run", delta: float) -> dict[str, Any]:
    """Return the estimates of the limit phase, and the bounds that hold without them."""
    growing_counts, pure_counts = run.growing_by_class(delta)
    by_class = {
        "multiplicity": purity.compute_multiplicity(
            run.limit_shares, delta, run.arrays.get("counts")
        ),
        "bounds_without_settling": np.transpose(run.multiplicity_bounds(delta, settled=False)),
        "keep_growing": growing_counts,
        "keep_growing_pure": pure_counts,
    }
    return {
        "settled_neurons": run.counts @ run.settled,
        "normalised_margin": run.limit_margin,
        **{key: _label_by_class(run.group, values) for key, values in by_class.items()},
    }


def compute_median_alignments(
    arrays: Mapping[str, np.ndarray], pure: np.ndarray, counts: np.ndarray
) -> dict[str, Any]:
    """Return the median of each alignment in `arrays`, over the mask `pure` (m,), by `counts`."""
    medians = {
        k: _compute_median(arrays[k][pure], counts[pure]) for k in ALIGNMENT_NAMES if k in arrays
    }
    return {f"median_{name}": medians.get(name) for name in ALIGNMENT_NAMES}


def get_growing_mask(run: "Run") -> np.ndarray | None:
    """Return the mask `run.growing` (m,), or None for dynamics in which neurons do not freeze."""
    return run.arrays.get("growing") if run.settings.training.has_frozen_limit else None


def get_decayed_mask(run: "Run") -> np.ndarray | None:
    """Return the mask `run.decayed` (m,), or None without weight decay."""
    return run.arrays.get("decayed") if run.settings.weight_decay else None


def to_json_value(value: Any) -> Any:
    """Return `value` in built-in types, with None for the numbers that JSON cannot represent."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _label_by_class(group: "Group", values: Any) -> dict[str, Any]:
    return dict(zip(group.class_names, values, strict=True))


def _compute_median(values: np.ndarray, counts: np.ndarray) -> float | None:
    """Return the weighted lower median, which commutes with any increasing map of `values`."""
    order = np.argsort(values)
    cumulative = np.cumsum(counts[order])
    return values[order[cumulative.searchsorted(cumulative[-1] / 2)]] if len(values) else None
