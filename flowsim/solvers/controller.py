"""The step-size controller of every method and every clock. All arrays have shape (runs,).

For a local error ratio e ∝ hᵖ (error over tolerance), the ideal step size is h·(target/e)^(1/p).
The ratio of the last two ideal step sizes predicts the next (Gustafsson 1994).
"""

from typing import NamedTuple

import numpy as np

from flowsim.support.elementwise import Values, elementwise, where

_MIN_FACTOR_AFTER_REJECTION = 0.2
_MIN_FACTOR_AFTER_ACCEPTANCE = 0.4
# A decreasing trend is extrapolated further than an increasing one: a rejection wastes a step.
DEFAULT_MIN_TREND = 0.6
_MAX_TREND = 1.1
# The last steps before an end time are equal, since a tiny one would spoil a multistep history.
_EQUAL_FINAL_STEPS = 3
_MIN_RELATIVE_STEP = 1e-15


class ControllerState(NamedTuple):
    step_size: Values  # of the next attempt; 0 until the first is selected
    ideal_step_size: Values  # suggested by the last accepted step; 0 if there is none
    was_rejected: Values


def create_controller(step_size: np.ndarray) -> ControllerState:
    """Return a controller without history whose next attempt has `step_size`."""
    return ControllerState(step_size, np.zeros(len(step_size)), np.zeros(len(step_size), bool))


@elementwise
def clip_step_size(step_size: Values, remaining_time: Values) -> Values:
    """Shorten `step_size` so that a whole number of steps covers a short `remaining_time`."""
    step_count = remaining_time / step_size
    return where(step_count < _EQUAL_FINAL_STEPS, remaining_time / np.ceil(step_count), step_size)


@elementwise
def adapt_step_size(
    state: ControllerState,
    step_size: Values,
    error_ratio: Values,
    order: Values,
    target_error_ratio: float,
    max_factor: Values,
    min_trend: float,
) -> tuple[Values, ControllerState]:
    """Return whether each attempted step is accepted, and the controller for the next.

    Args:
        state: The controller before the attempt.
        step_size: That of the attempt.
        error_ratio: Its local error over the tolerance. NaN rejects the step.
        order: The power of the step size in the error.
        target_error_ratio: The error ratio for which the next step is sized.
        max_factor: Upper limit on the next step size over `step_size`.
        min_trend: Lower limit on the factor by which a trend shortens the next step.
    """
    factor = np.fmax((target_error_ratio / (error_ratio + 1e-30)) ** (1 / order), 0.0)
    is_accepted = error_ratio <= 1
    ideal_step_size = step_size * factor
    previous_ideal = where(state.ideal_step_size > 0, state.ideal_step_size, ideal_step_size)
    trend = np.minimum(np.maximum(ideal_step_size / previous_ideal, min_trend), _MAX_TREND)
    max_factor = where(state.was_rejected, np.minimum(max_factor, 1.0), max_factor)
    next_factor = where(
        is_accepted,
        np.minimum(np.maximum(factor * trend, _MIN_FACTOR_AFTER_ACCEPTANCE), max_factor),
        np.maximum(factor, _MIN_FACTOR_AFTER_REJECTION),
    )
    ideal_step_size = where(is_accepted, ideal_step_size, state.ideal_step_size)
    return is_accepted, ControllerState(step_size * next_factor, ideal_step_size, ~is_accepted)


@elementwise
def check_step_underflow(state: ControllerState, t: Values) -> Values:
    """Return where rejections have left a step size that float64 cannot add to `t`."""
    return state.was_rejected & (state.step_size < _MIN_RELATIVE_STEP * t + 1e-200)
