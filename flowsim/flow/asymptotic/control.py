"""The control of the micro steps within one macro step.

Each run has two solutions. The *companion* takes the same steps as the primary at a lower cap on
−ln L. Their difference measures the cap's effect on each neuron, for which there is no formula.
All fields are floats, so that a kernel can keep a run's tuple in one array.
"""

import math
from typing import NamedTuple

import numpy as np

from flowsim.flow.tolerances import get_cap_reduction, get_caps
from flowsim.solvers.chebyshev import ERROR_ORDER, Chebyshev
from flowsim.solvers.controller import ControllerState, adapt_step_size, check_step_underflow
from flowsim.support.elementwise import Values, elementwise, where

# This is below the method's own target: the error jumps when a gap joins the smallest ones, and a
# rejection wastes the companion's step too.
TARGET_ERROR_RATIO = 0.4
MIN_TREND = 0.85  # such a jump is no trend
MAX_STIFFNESS = 0.8 * Chebyshev.stable_interval  # of h × the previous step's spectral radius
POWER_ITERATIONS = 2  # before every step
_RADIUS_SAFETY_FACTOR = 1.1
_MAX_STEP_FACTOR = 1.6  # each neuron's growth rate is from the previous step, so steps grow slowly
_LOSS_INCREASE_ERROR_RATIO = 8.0  # for a step that raises the loss; it about halves the step size
# In units of the end-time tolerance. The speeds in a step with a smaller change are mostly noise.
_MIN_MEASURABLE_CHANGE = 10
# The companion limits the step only if its error is this many tolerances. That means an
# instability, which would be mistaken for the cap's effect.
_COMPANION_TOLERANCE_FACTOR = 10
DIVERGED_ERROR = 1.0  # after such a step, the companion keeps its relative difference instead
MIN_TIME_FACTOR = 1 + 1e-12  # ln t is inferred from the loss, and is kept increasing
_MAX_FAST_ROTATION = 0.15  # of a fast neuron in one macro step, since that ends in a frame


class ControlParameters(NamedTuple):
    """The same for all runs. `Tolerances` describes the first four."""

    log_loss_cap: float
    micro_step_tolerance: float
    max_micro_step: float
    end_time_tolerance: float
    degree: float


class MacroLimits(NamedTuple):
    """The values at which a run's macro step ends."""

    end_time: Values
    evaluations: Values
    negative_log_loss: Values
    elapsed: Values  # the slow neurons' one update would be inaccurate beyond it
    stiffness_sum: Values  # and unstable beyond this


class MacroProgress(NamedTuple):
    """A run's scalars after its last accepted micro step. See also `MultirateState`."""

    time: Values  # ln t
    negative_log_loss: Values  # q
    squared_norm: Values
    margin_rate: Values
    sensitivity: Values
    spectral_radius: Values
    log_scale: Values
    companion_log_scale: Values
    elapsed: Values  # σ since the start of the macro step
    stiffness: Values  # the last hρ
    stiffness_sum: Values  # Σ hρ
    rotation: Values  # the sum of each step's largest
    step_count: Values


class MicroPlan(NamedTuple):
    step_size: Values
    log_margin_rate: Values  # d ln q / dσ
    end_log_scale: Values  # ln c after the step
    companion_end_log_scale: Values
    max_growth_rate: Values  # of a neuron's unit of length
    tolerance: Values


class MicroMeasurements(NamedTuple):
    """The primary solution after an attempt. A *change* is relative to the neuron's old norm."""

    error: Values
    companion_error: Values
    spectral_radius: Values
    negative_log_loss: Values
    squared_norm: Values
    max_change: Values
    max_squared_rotation: Values
    mean_distance: Values  # of `measure_neuron`, weighted by its weights
    mean_squared_distance: Values


@elementwise
def infer_log_time(
    degree: float, negative_log_loss: Values, squared_norm: Values, margin_rate: Values
) -> Values:
    """Return ln t = q − ln ‖F‖², with ‖F‖² = (pq)² · `margin_rate` / `squared_norm`."""
    return negative_log_loss - np.log(
        (degree * negative_log_loss) ** 2 * margin_rate / squared_norm
    )


@elementwise
def extrapolate_radius(
    radius: Values, log_margin_rise: Values, log_scale_change: Values, degree: float
) -> Values:
    """Return the `radius` at a step's end. It follows the −ln L that the softmax sees."""
    log_change = np.maximum(0.0, log_margin_rise - degree * log_scale_change)
    return radius * _RADIUS_SAFETY_FACTOR * np.exp(log_change)


@elementwise
def measure_neuron(
    old_norm: Values, norm: Values, absolute_change: Values
) -> tuple[Values, Values, Values, Values]:
    """Return a neuron's growth factor, relative change, squared rotation and relative distance.

    The distance is relative to the geometric mean of its two norms.
    """
    growth = (norm + 1e-300) / (old_norm + 1e-300)
    change = absolute_change / (old_norm + 1e-300)
    return growth, change, (change**2 - (growth - 1) ** 2) / growth, change / np.sqrt(growth)


@elementwise
def plan_micro_step(
    progress: MacroProgress, step_size: Values, end_time: Values, parameters: ControlParameters
) -> MicroPlan:
    """Return the next attempt, for which the controller proposes `step_size`."""
    degree = parameters.degree
    q = progress.negative_log_loss
    log_margin_rate = degree * progress.margin_rate  # also that of ln ln t
    time = infer_log_time(degree, q, progress.squared_norm, progress.margin_rate)
    remaining = np.log(end_time / np.maximum(progress.time, time))
    max_rise = np.maximum(remaining, 1e-3 * parameters.end_time_tolerance)
    h = np.minimum(max_rise, parameters.max_micro_step) / log_margin_rate
    h = np.minimum(np.minimum(h, step_size), MAX_STIFFNESS / (progress.spectral_radius + 1e-300))
    cap_reduction = get_cap_reduction(progress.time)
    cap, companion_cap = get_caps(parameters.log_loss_cap, cap_reduction)
    return MicroPlan(
        h,
        log_margin_rate,
        np.maximum(0.0, (np.log(q / cap) + log_margin_rate * h) / degree),
        np.maximum(0.0, (np.log(q / companion_cap) + log_margin_rate * h) / degree),
        np.maximum(1.0, progress.margin_rate),
        parameters.micro_step_tolerance * cap_reduction,
    )


@elementwise
def judge_micro_step(
    progress: MacroProgress,
    controller: ControllerState,
    plan: MicroPlan,
    measured: MicroMeasurements,
    end_time: Values,
    parameters: ControlParameters,
) -> tuple[Values, Values, ControllerState]:
    """Return whether an attempt is accepted, its error ratio, and the controller after it.

    A step must be accurate, lower the loss, and not pass `end_time`.
    """
    h = plan.step_size
    time_tolerance = parameters.end_time_tolerance
    companion_error = where(
        measured.companion_error < DIVERGED_ERROR, measured.companion_error, 0.0
    )
    error = np.maximum(measured.error, companion_error / _COMPANION_TOLERANCE_FACTOR)
    error_ratio = error * progress.sensitivity / plan.tolerance
    log_rise = np.log(measured.negative_log_loss / progress.negative_log_loss)
    is_descent = (log_rise >= -time_tolerance) & (log_rise < math.inf)
    error_ratio = where((error_ratio <= 1) & ~is_descent, _LOSS_INCREASE_ERROR_RATIO, error_ratio)
    is_accepted, adapted = adapt_step_size(
        controller, h, error_ratio, ERROR_ORDER, TARGET_ERROR_RATIO, _MAX_STEP_FACTOR, MIN_TREND
    )
    time = infer_log_time(
        parameters.degree, measured.negative_log_loss, measured.squared_norm, progress.margin_rate
    )
    excess = np.log(time / end_time)
    overshoots = is_accepted & (excess > time_tolerance) & (excess < log_rise)
    controller = ControllerState(
        where(overshoots, h * (1 - excess / log_rise), adapted.step_size),
        where(overshoots, controller.ideal_step_size, adapted.ideal_step_size),
        where(overshoots, controller.was_rejected, adapted.was_rejected),
    )
    return is_accepted & ~overshoots, error_ratio, controller


@elementwise
def accept_micro_step(
    progress: MacroProgress,
    plan: MicroPlan,
    measured: MicroMeasurements,
    parameters: ControlParameters,
) -> MacroProgress:
    """Return `progress` after the attempt `plan`."""
    h = plan.step_size
    q = measured.negative_log_loss
    change = np.maximum(np.log(q / progress.negative_log_loss), plan.log_margin_rate * h)
    min_change = _MIN_MEASURABLE_CHANGE * parameters.end_time_tolerance
    is_measurable = np.maximum(change, measured.max_change) > min_change
    # The neurons' mean speeds over a step give their ‖F‖, which one noisy slope would not.
    duration = 2 * np.sinh(h / 2)
    margin_rate = measured.mean_squared_distance / duration**2
    margin_rate = where(is_measurable, margin_rate, progress.margin_rate)
    sensitivity = np.maximum(1.0, measured.mean_distance / duration)
    time = infer_log_time(parameters.degree, q, measured.squared_norm, margin_rate)
    stiffness = h * measured.spectral_radius
    return MacroProgress(
        np.maximum(time, progress.time * MIN_TIME_FACTOR),
        q,
        measured.squared_norm,
        margin_rate,
        where(is_measurable, sensitivity, progress.sensitivity),
        measured.spectral_radius,
        plan.end_log_scale,
        plan.companion_end_log_scale,
        progress.elapsed + h,
        stiffness,
        progress.stiffness_sum + stiffness,
        progress.rotation + np.sqrt(np.maximum(0.0, measured.max_squared_rotation)),
        progress.step_count + 1,
    )


@elementwise
def has_underflowed(progress: MacroProgress, controller: ControllerState) -> Values:
    """Return whether no smaller step size is left to try."""
    return check_step_underflow(controller, 1 / progress.margin_rate)


@elementwise
def is_macro_step_finished(
    progress: MacroProgress,
    controller: ControllerState,
    evaluations: Values,
    limits: MacroLimits,
    parameters: ControlParameters,
) -> Values:
    """Return whether the macro step ends, after `evaluations` in it so far."""
    extension = 1 + 1 / progress.step_count  # by one more step like the earlier ones
    has_reached_limit = (
        (progress.time > limits.end_time * (1 - parameters.end_time_tolerance))
        | (evaluations > limits.evaluations)
        | (progress.rotation > _MAX_FAST_ROTATION)
        | (progress.negative_log_loss > limits.negative_log_loss)
        | (extension * progress.elapsed > limits.elapsed)
        | (extension * progress.stiffness_sum > limits.stiffness_sum)
    )
    return (has_reached_limit & (progress.step_count > 0)) | has_underflowed(progress, controller)
