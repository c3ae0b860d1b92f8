"""Integrating factors for neurons that are too small to be stepped, or stored, at their true size.

Neuron i is θ_i = e^(s_i) y_i, and the solvers step y. Most neurons have s = 0. A small one has
s(t) = s(t₀) − μ (t − t₀). With g the gradient without the penalty,

    dy/dt = −g(θ) / e^s − (2λ − μ) y,

which is exact for any rate μ. If μ is the rate at which the neuron shrinks, y converges, so the
neuron neither underflows nor limits the step size. `rescaling` selects the neurons and their rates.
"""

import math
from typing import NamedTuple

import numpy as np

from flowsim.backends.cpu.parameters import MAX_LOG_TIME
from flowsim.engine.state import BatchState
from flowsim.measures.norms import compute_neuron_norms
from flowsim.support.arrays import Array, namespace, to_device_of, to_host

# The least recorded norms, of the largest neuron and of any. Their squares do not underflow.
_MIN_RECORDED_MAX_LOG_NORM = math.log(1e-100)
_MIN_RECORDED_LOG_NORM = math.log(1e-140)


class Scaling(NamedTuple):
    """s(t), on the host. Zeros mean that no neuron is scaled."""

    parameters: np.ndarray  # (runs, 2, m): s(t₀) and μ
    reference_time: np.ndarray  # (runs,): ln(1 + t₀)

    @property
    def log_scale(self) -> np.ndarray:
        return self.parameters[:, 0]

    @property
    def rate(self) -> np.ndarray:
        return self.parameters[:, 1]

    def compute_elapsed_time(self, log_time: np.ndarray) -> np.ndarray:
        """Return t − t₀ (runs,) at `log_time` = ln(1 + t)."""
        reference_time = np.minimum(self.reference_time, MAX_LOG_TIME)
        return np.exp(reference_time) * np.expm1(
            np.minimum(log_time, MAX_LOG_TIME) - reference_time
        )


def create_scaling(log_scale: np.ndarray, rate: np.ndarray, time: np.ndarray) -> Scaling | None:
    """Return the scaling with `log_scale` and `rate` (runs, m) at `time`, or None if trivial."""
    return Scaling(np.stack([log_scale, rate], axis=1), time) if log_scale.any() else None


def get_log_scales(batch: BatchState) -> np.ndarray:
    """Return the present s (runs, m)."""
    scaling = batch.state.scaling
    if scaling is None:
        return np.zeros((batch.run_count, batch.y.shape[-1]))
    return scaling.log_scale - scaling.rate * scaling.compute_elapsed_time(batch.time)[:, None]


def broadcast_neurons(values: np.ndarray, weights: Array) -> Array:
    """Return host `values` (runs, m) in a shape and on a device that broadcast with `weights`."""
    return to_device_of(values[:, None, None], weights)


def to_polar(weights: Array) -> tuple[Array, np.ndarray]:
    """Return the directions of `weights` (runs, 3, n, m) and ln of their norms (runs, m).

    No square underflows on the way.
    """
    max_entry = namespace(weights).amax(abs(weights), axis=(1, 2))
    is_zero = max_entry == 0
    scaled = weights / (max_entry + is_zero)[:, None, None]
    norms = compute_neuron_norms(scaled)
    with np.errstate(divide="ignore"):
        return scaled / (norms + is_zero)[:, None, None], np.log(to_host(max_entry * norms))


def compute_log_norms(batch: BatchState) -> np.ndarray:
    """Return ln ‖θ_i‖ (runs, m), however small the norms are."""
    return to_polar(batch.y)[1] + get_log_scales(batch)


def get_recorded_weights(batch: BatchState) -> Array:
    """Return θ (runs, 3, n, m), scaled up where it would underflow.

    A collapsing network is scaled as a whole, which keeps its spectrum. A single neuron is scaled,
    which keeps its shares, only if it is below 1e-40 of the largest.
    """
    if batch.state.scaling is None:
        return batch.y
    directions, log_sizes = to_polar(batch.y)
    log_scales = get_log_scales(batch)
    log_norms = log_sizes + log_scales
    shift = np.maximum(0, _MIN_RECORDED_MAX_LOG_NORM - log_norms.max(axis=1, keepdims=True))
    norms = np.exp(np.maximum(log_norms + shift, _MIN_RECORDED_LOG_NORM))
    is_unscaled = broadcast_neurons(log_scales == 0, directions)
    scaled = directions * broadcast_neurons(norms, directions)
    return namespace(directions).where(is_unscaled, batch.y, scaled)


def prune_scaling(batch: BatchState) -> BatchState:
    """Return `batch` without a `scaling` that scales no neuron."""
    scaling = batch.state.scaling
    return (
        batch if scaling is None or scaling.log_scale.any() else batch.replace_state(scaling=None)
    )
