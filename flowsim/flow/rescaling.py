"""When to change the `scaling` of small neurons, under a flow and under an optimizer."""

import math
from collections.abc import Callable

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.flow.decay import DecayModel
from flowsim.flow.scaling import broadcast_neurons, create_scaling, get_log_scales, to_polar
from flowsim.measures.norms import compute_neuron_norms
from flowsim.solvers.base import Field
from flowsim.support.arrays import Array, namespace, to_host
from flowsim.support.trees import select_rows

# Rounding leaves a gradient of 1e-17 on a softplus neuron of any size, so below this norm no step
# could keep its relative error.
_MIN_RESOLVED_NORM = 1e-8
# Such a neuron is released by this multiple of the gradient below which it was scaled. Less could
# be the numerical error of the other neurons.
_RELEASE_FACTOR = 1e3
_MAX_LOG_DEVIATION = 2.0  # of ‖y‖ from 1. Rescaling restarts the solver, so it waits until then.
_OPTIMIZER_LOG_NORM = math.log(1e-60)  # see `rescale_for_optimizer`
_OPTIMIZER_MAX_LOG_DEVIATION = math.log(1e20)
# This balances the rounding error, 1e-17 / r, against the quadratic term, r / 10.
_SOFTPLUS_OPTIMIZER_LOG_NORM = math.log(1e-8)


def rescale_for_flow(
    batch: BatchState,
    mask: np.ndarray,
    decay: DecayModel,
    pair_count: int,
    create_field: Callable[[BatchState], Field],
) -> BatchState:
    """Give small neurons ‖y‖ = 1 and a new rate, in the runs of `mask` (runs,) that need it."""
    degree = decay.network.degree
    log_threshold = min(decay.log_threshold, -1) if degree else math.log(_MIN_RESOLVED_NORM)
    if batch.state.scaling is None and compute_neuron_norms(batch.y).min() >= math.exp(
        log_threshold
    ):
        return batch
    directions, log_sizes = to_polar(batch.y)
    log_scales = get_log_scales(batch)
    log_norms = log_sizes + log_scales
    was_scaled = log_scales != 0
    is_scaled = (log_norms < log_threshold) & (log_norms > -np.inf)
    if degree is None and (is_tested := mask & is_scaled.any(axis=1)).any():
        is_unforced, tested = _find_unforced_neurons(
            batch, decay, pair_count, log_norms, log_scales
        )
        batch = select_rows(is_tested, tested, batch)
        is_scaled &= is_unforced
    is_overdue = (
        is_scaled & (log_norms < log_threshold - _MAX_LOG_DEVIATION) if degree else is_scaled
    )
    has_deviated = ~is_scaled | (abs(log_sizes) > _MAX_LOG_DEVIATION)
    mask = mask & np.where(was_scaled, has_deviated, is_overdue).any(axis=1)
    if not mask.any():
        return batch

    # A released neuron takes at least the threshold's norm, which its gradient dominates at once.
    norms = np.exp(np.where(is_scaled, 0, np.maximum(log_norms, log_threshold)))
    y = namespace(directions).where(
        broadcast_neurons(is_scaled | was_scaled, directions),
        directions * broadcast_neurons(norms, directions),
        batch.y,
    )
    log_scales = np.where(is_scaled, log_norms, 0)
    rate = 2 * decay.penalty * is_scaled
    rescaled = batch._replace(y=y).replace_state(
        solver=batch.state.solver.discard_history(mask),
        scaling=create_scaling(log_scales, rate, batch.time),
    )
    if degree == 2 and decay.penalty and is_scaled.any():  # its gradient shrinks only as it does
        velocity = create_field(rescaled)(batch.time, y)
        growth_rate = to_host((velocity * y).sum(axis=(1, 2))) * np.exp(-batch.time)[:, None]
        counters = batch.counters.add_evaluations(is_scaled.any(axis=1))
        scaling = create_scaling(log_scales, rate - is_scaled * growth_rate, batch.time)
        rescaled = rescaled._replace(counters=counters).replace_state(scaling=scaling)
    return select_rows(mask, rescaled, batch)


def _find_unforced_neurons(
    batch: BatchState,
    decay: DecayModel,
    pair_count: int,
    log_norms: np.ndarray,
    log_scales: np.ndarray,
) -> tuple[np.ndarray, BatchState]:
    """Return the neurons (runs, m) whose gradient g cannot hold them above the resolved norm.

    They continue by decay alone, which neglects a rotation by about ‖g‖ / rκ. The returned batch
    has that angle, for `share_error`. The gradient fades at a rate κ of at least min(2λ, 1 / 2n).
    """
    network = decay.network
    theta = batch.y * broadcast_neurons(np.exp(log_scales), batch.y)
    gradient, _, lift, _ = network.compute_gradient(theta, batch.constants.log_mask)
    gradient_norms = (
        to_host(compute_neuron_norms(gradient) * namespace(lift).exp(-lift)) / pair_count
    )
    holding_ratio = gradient_norms / (2 * decay.penalty * _MIN_RESOLVED_NORM)
    fading_rate = min(2 * decay.penalty, 0.5 / network.order)
    angle = np.exp(np.minimum(np.log((gradient_norms + 1e-17) / fading_rate) - log_norms, 0))
    was_scaled = log_scales != 0
    previous_angle = batch.state.neglected_angle
    angle = np.where(
        was_scaled & (holding_ratio < 1), 0 if previous_angle is None else previous_angle, angle
    )
    is_unforced = holding_ratio < np.where(was_scaled, _RELEASE_FACTOR, 1)
    is_unforced &= log_norms < math.log(_MIN_RESOLVED_NORM)
    batch = batch._replace(counters=batch.counters.add_evaluations(1))
    return is_unforced, batch.replace_state(neglected_angle=angle * is_unforced)


def rescale_for_optimizer(
    batch: BatchState, decay: DecayModel, can_collapse: bool
) -> tuple[BatchState, Array | None]:
    """Keep tiny neurons near a norm of 1e-60, by powers of two, which change no digit.

    There an update is linear in the neuron and its momentum, to rounding: Adam's √v is negligible
    beside ε, and the neuron adds nothing to the logits. So the momentum need only be multiplied by
    the returned factors (runs, 1, 1, m). Neurons without a degree interact at any size, so they
    are scaled only together, and only if the network `can_collapse` linearly.
    """
    degree = decay.network.degree
    if not (degree or can_collapse):
        return batch, None
    target = _OPTIMIZER_LOG_NORM if degree else _SOFTPLUS_OPTIMIZER_LOG_NORM
    max_deviation = _OPTIMIZER_MAX_LOG_DEVIATION if degree else 1.0
    min_norm = math.exp(target - max_deviation)
    if batch.state.scaling is None and compute_neuron_norms(batch.y).min() >= min_norm:
        return batch, None
    log_sizes = to_polar(batch.y)[1]
    if not degree:
        log_sizes = np.broadcast_to(log_sizes.max(axis=1, keepdims=True), log_sizes.shape)
    has_deviated = (abs(log_sizes - target) > max_deviation) & (log_sizes > -np.inf)
    exponents = np.round(get_log_scales(batch) / math.log(2))
    shifts = np.maximum(np.round((target - log_sizes) / math.log(2)), exponents)
    shifts = np.where(has_deviated, shifts, 0)
    factors = broadcast_neurons(np.exp2(shifts), batch.y)
    scaling = create_scaling((exponents - shifts) * math.log(2), np.zeros_like(shifts), batch.time)
    return batch._replace(y=batch.y * factors).replace_state(scaling=scaling), factors
