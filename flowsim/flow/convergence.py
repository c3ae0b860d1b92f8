"""The rule for the status `stationary`: the weights, and the shares with them, have converged."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.engine.status import Status
from flowsim.flow.decay import DecayModel
from flowsim.flow.saddles import check_instability
from flowsim.flow.scaling import broadcast_neurons, compute_log_norms, get_log_scales, to_polar
from flowsim.measures.norms import compute_max_relative_change, compute_neuron_norms
from flowsim.models.network import Network
from flowsim.solvers.base import Field
from flowsim.support.arrays import Array, copy_array, namespace, to_host
from flowsim.support.trees import select_rows, take_rows, update_rows

_MIN_TOLERANCE = 1e-9  # rounding alone moves the weights by nearly this
_NONSMOOTH_FACTOR = 100  # on the tolerance: the movement that the smoothing's own error leaves
_GRADIENT_FACTOR = 0.1  # on the tolerance, for the gradient's norm
_DECAY_TIME_CONSTANTS = 10  # λt must exceed this
_ESCAPE_TIME_CONSTANTS = 1e6  # without decay, t × the smallest norm must exceed this
# A loss this small at a margin this small has no exponential tail, so it is at its minimum of 0.
_EXACT_FIT_LOG_LOSS = math.log(1e-14)
_EXACT_FIT_MAX_MARGIN = 10


class ReferencePoint(NamedTuple):
    """The state from which movement is measured. From zeros, every run counts as moving."""

    time: np.ndarray  # (runs,)
    y: Array
    log_scales: np.ndarray | None = None  # (runs, m)


def check_zero_weights(batch: BatchState, network: Network) -> BatchState:
    """Terminate the runs whose weights and gradient are all zero."""
    is_zero = ~to_host(batch.y.reshape(batch.run_count, -1).any(axis=1))
    if not is_zero.any():
        return batch
    gradient = network.compute_gradient(batch.y, batch.constants.log_mask).gradient
    max_entry = to_host(namespace(gradient).amax(abs(gradient), axis=(1, 2, 3)))
    rounding_error = 1e-14 * network.order**2  # of a sum over the pairs
    return batch.terminate(is_zero & (max_entry < rounding_error), Status.ZERO_WEIGHTS)


def move_reference(batch: BatchState, mask: np.ndarray) -> BatchState:
    """Set the reference point of the runs in `mask` (runs,) to their present state."""
    if not mask.any():
        return batch
    log_scales = None if batch.state.scaling is None else get_log_scales(batch)
    present = ReferencePoint(batch.time, copy_array(batch.y), log_scales)
    return batch.replace_state(reference=select_rows(mask, present, batch.state.reference))


def measure_movement(batch: BatchState, decay: DecayModel) -> np.ndarray:
    """Return the most (runs,) that a neuron has rotated or changed in ln norm since the reference.

    A vanishing neuron may shrink, but neither rotate nor grow. If all vanish, their norms relative
    to the largest determine the spectrum, so those must be constant too.
    """
    reference = batch.state.reference
    if reference is None:
        return np.full(batch.run_count, math.inf)
    directions, log_norms = to_polar(batch.y)
    log_norms += get_log_scales(batch)
    earlier_directions, earlier_log_norms = to_polar(reference.y)
    if reference.log_scales is not None:
        earlier_log_norms += reference.log_scales
    growth = np.maximum(log_norms, -1e300) - np.maximum(earlier_log_norms, -1e300)
    is_vanishing = decay.check_vanishing(log_norms)
    rotation = to_host(compute_neuron_norms(directions - earlier_directions))
    movement = np.maximum(rotation, np.where(is_vanishing, growth, abs(growth))).max(axis=1)
    if (is_collapsing := is_vanishing.all(axis=1)).any():
        ratios = np.exp(log_norms - log_norms.max(axis=1, keepdims=True))
        earlier_ratios = np.exp(earlier_log_norms - earlier_log_norms.max(axis=1, keepdims=True))
        ratio_change = abs(ratios - earlier_ratios).max(axis=1)
        movement = np.where(is_collapsing, np.maximum(movement, ratio_change), movement)
    return movement


def can_converge_if_fitted(decay: DecayModel) -> bool:
    """Without decay, a loss with an exponential tail drives a fitted network to infinity."""
    return bool(decay.penalty) or decay.network.loss.asymptotic_form is None


def get_next_check_time(batch: BatchState, decay: DecayModel) -> np.ndarray:
    """Return the time (runs,) after which the movement of a flow is next measured."""
    earliest = 1.0
    if decay.penalty:
        earliest = max(earliest, math.log(_DECAY_TIME_CONSTANTS / decay.penalty) - 1)
    elif decay.network.loss.asymptotic_form:
        earliest = math.log(_ESCAPE_TIME_CONSTANTS) - 1
    reference = batch.state.reference
    return np.maximum(
        np.zeros(batch.run_count) if reference is None else reference.time + 1, earliest
    )


def check_flow_convergence(
    batch: BatchState,
    decay: DecayModel,
    tolerance: float,
    can_vanish: bool,
    create_field: Callable[[BatchState], Field],
) -> BatchState:
    """Terminate the runs that have not moved for a factor e of time, if they have converged.

    No movement alone proves nothing: small weights do not move on their first plateau, nor does a
    fitted network until t catches up with its loss. So t must also be long on the scale of the
    slowest neuron, the gradient must be small, and a smooth flow with decay must not be at a
    saddle.

    Args:
        batch: Runs of a gradient flow.
        decay: Their decay.
        tolerance: The setting.
        can_vanish: If False, a cheaper measure of movement is used.
        create_field: Gives the float64 field of a batch.
    """
    reference = batch.state.reference
    is_due = batch.time > get_next_check_time(batch, decay)
    if not can_converge_if_fitted(decay):
        is_due &= batch.frame.margin <= 0
    if not is_due.any():
        return batch
    if can_vanish or reference is None:
        movement = measure_movement(batch, decay)
    else:
        movement = compute_max_relative_change(batch.y - reference.y, batch.y)
    batch = move_reference(batch, is_due)
    tolerance = max(tolerance, _MIN_TOLERANCE)
    max_movement = tolerance * (_NONSMOOTH_FACTOR if decay.network.is_nonsmooth else 1)
    is_candidate = is_due & (movement <= max_movement) & (batch.status == Status.RUNNING)
    if not is_candidate.any():
        return batch
    is_candidate &= _check_time_elapsed(batch, decay)
    return update_rows(
        batch,
        is_candidate,
        lambda rows: _check_gradient(rows, decay, tolerance, create_field(rows)),
    )


def _check_time_elapsed(batch: BatchState, decay: DecayModel) -> np.ndarray:
    """Return where t is too long for the run to be on a plateau."""
    if decay.penalty:
        return batch.time > math.log(_DECAY_TIME_CONSTANTS / decay.penalty)
    frame = batch.frame
    network = decay.network
    log_norms = compute_log_norms(batch)
    min_log_norm = log_norms.min(axis=1, initial=0, where=log_norms > -np.inf)
    log_escape_time = math.log(_ESCAPE_TIME_CONSTANTS / min(1, network.scale)) - min_log_norm
    has_escaped = batch.time > log_escape_time
    if not can_converge_if_fitted(decay):
        return has_escaped
    is_exact_fit = (frame.log_loss < _EXACT_FIT_LOG_LOSS) & (frame.margin < _EXACT_FIT_MAX_MARGIN)
    has_caught_up = ~(batch.time + frame.log_loss < 0)
    return is_exact_fit | (has_escaped & ((frame.margin <= 0) | has_caught_up))


def _check_gradient(
    batch: BatchState, decay: DecayModel, tolerance: float, field: Field
) -> BatchState:
    slope = field(batch.time, batch.y)
    evaluations = np.ones(batch.run_count, int)
    is_live = get_log_scales(batch) == 0
    speeds = np.where(is_live, to_host(compute_neuron_norms(slope)), 0)
    gradient_norm = np.linalg.norm(speeds, axis=1) * np.exp(-batch.time)
    has_converged = gradient_norm < _GRADIENT_FACTOR * tolerance
    if decay.penalty and not decay.network.is_nonsmooth:
        for index in np.flatnonzero(has_converged)[:, None]:
            is_unstable, lanczos_evaluations = check_instability(
                field.take_rows(index),
                batch.time[index],
                take_rows(batch.y, index),
                take_rows(slope, index),
                broadcast_neurons(is_live[index], slope),
            )
            has_converged[index] = not is_unstable
            evaluations[index] += lanczos_evaluations
    batch = batch._replace(counters=batch.counters.add_evaluations(evaluations))
    return batch.terminate(has_converged, Status.STATIONARY, gradient_norm)
