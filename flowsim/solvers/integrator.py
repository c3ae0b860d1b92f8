"""One adaptive step for a batch of problems, each with its own time and step size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowsim.solvers.base import Field, Problem, Stepper, Trial
from flowsim.solvers.controller import (
    DEFAULT_MIN_TREND,
    ControllerState,
    adapt_step_size,
    check_step_underflow,
    clip_step_size,
    create_controller,
)
from flowsim.solvers.counters import Counters
from flowsim.solvers.spectral_radius import (
    SpectralRadiusState,
    create_initial_eigenvector,
    estimate_spectral_radius,
    predict_radius,
    update_spectral_radius,
)
from flowsim.solvers.switching import WINDOW_STEPS, SwitchingState, select_stepper
from flowsim.support.arrays import Array, to_device_of
from flowsim.support.elementwise import Values, elementwise, where
from flowsim.support.trees import put_rows, select_rows, take_rows

_FIRST_RELATIVE_CHANGE = 0.05  # of y, for a stepper that does not select its first step size
# A step with a larger error ratio ends too far from the solution to measure the stiffness there.
_MAX_SAMPLED_ERROR_RATIO = 1e3
_STEP_FACTOR_AFTER_SWITCH = 0.2
_INITIAL_POWER_ITERATIONS = 2


class SolverState(NamedTuple):
    stepper_index: np.ndarray  # (runs,), into `Integrator.steppers`
    controller: ControllerState
    switching: SwitchingState
    spectrum: SpectralRadiusState
    is_initialised: np.ndarray  # (runs,): whether the row of `stepper_state` is valid
    stepper_state: Any = None

    def discard_history(self, mask: np.ndarray) -> "SolverState":
        """Restart the stepper for the rows in `mask` (runs,), whose field or y has changed."""
        return self._replace(is_initialised=self.is_initialised & ~mask)


class StepResult(NamedTuple):
    """A batch after an attempt. Rejected rows keep their `t` and `y`."""

    t: np.ndarray
    y: Array
    state: SolverState
    counters: Counters
    relative_change: np.ndarray  # (runs,): of y; 0 for a rejected step
    error_ratio: np.ndarray  # (runs,)
    has_underflowed: np.ndarray  # (runs,): whether no smaller step size is left to try


def create_solver_state(t: np.ndarray, y: Array, evaluations: np.ndarray) -> SolverState:
    """Return the state before the first step from `t` (runs,) and `y` (runs, ...)."""
    zeros = np.zeros(len(t))
    integer_zeros = np.zeros(len(t), int)
    return SolverState(
        stepper_index=integer_zeros,
        controller=create_controller(zeros),
        switching=SwitchingState(t, evaluations, integer_zeros, integer_zeros, integer_zeros),
        spectrum=SpectralRadiusState(create_initial_eigenvector(y), zeros, zeros, zeros),
        is_initialised=np.zeros(len(t), bool),
    )


@elementwise
def plan_step(
    step_size: Values,
    t: Values,
    end_time: Values,
    radius: Values,
    log_rate: Values,
    radius_time: Values,
    stable_interval: float,
) -> tuple[Values, Values, Values]:
    """Return the size of the next attempt, the time at its end, and the predicted spectral radius.

    `step_size` is the controller's. `radius`, `log_rate` and `radius_time` are last measured.
    """
    predicted_radius = predict_radius(radius, log_rate, t + step_size / 2 - radius_time)
    stable_step_size = stable_interval / (predicted_radius + 1e-300)
    remaining_time = end_time - t
    h = clip_step_size(np.minimum(step_size, stable_step_size), remaining_time)
    return h, where(h == remaining_time, end_time, t + h), predicted_radius


@elementwise
def should_sample_stiffness(error_ratio: Values, step_count: Values, interval: Values) -> Values:
    """Return whether a power iteration follows: after a rejection, and every `interval` steps."""
    is_due = (error_ratio > 1) | ((step_count + 1) % interval == 0)
    return is_due & (error_ratio < _MAX_SAMPLED_ERROR_RATIO)


@elementwise
def limit_step_factor(max_factor: Values, change: Values, max_change: float) -> Values:
    """Lower `max_factor` so that the next step changes y by at most `max_change`, relatively."""
    return np.fmin(max_factor, max_change / (change + 1e-9))


@dataclass(frozen=True)
class Integrator:
    steppers: Sequence[Stepper]  # in order of increasing stiffness
    norm: Callable[[Array, Array], np.ndarray]  # see `Problem.norm`
    max_relative_change: float  # of y in one step

    def step(
        self,
        field: Field,
        t: np.ndarray,
        y: Array,
        end_time: np.ndarray,
        local_tolerance: np.ndarray,
        sensitivity: np.ndarray,
        state: SolverState,
        counters: Counters,
    ) -> StepResult:
        """Attempt one step for each problem. No argument is modified.

        Args:
            field: The right-hand side.
            t: Times (runs,).
            y: States (runs, ...).
            end_time: Times (runs,) that no step may pass.
            local_tolerance: The allowed error (runs,) of one step, in `norm`.
            sensitivity: See `estimate_spectral_radius`.
            state: Its rows must share one `stepper_index`. Those of the result may differ.
            counters: The work so far.
        """
        stepper_index = int(state.stepper_index[0])
        stepper = self.steppers[stepper_index]
        state, counters = self.initialise(
            field, t, y, local_tolerance, sensitivity, state, counters
        )
        spectrum = state.spectrum
        h, trial_time, radius = plan_step(
            state.controller.step_size,
            t,
            end_time,
            spectrum.radius,
            spectrum.log_rate,
            spectrum.time,
            stepper.stable_interval,
        )
        problem = Problem(field, t, y, end_time, radius, self.norm, local_tolerance)
        trial = stepper.step(problem, state.stepper_state, h)
        error_ratio = trial.error / local_tolerance
        host_step = trial.host_step
        if host_step:
            trial_time = np.array([host_step.time])

        is_sampled = should_sample_stiffness(error_ratio, counters.steps, trial.sampling_interval)
        spectrum = _measure_stiffness(
            field, trial_time, trial, sensitivity, state.spectrum, is_sampled
        )
        evaluations = trial.evaluations + is_sampled * (1 if trial.sample else 2)

        change = self.norm(trial.y - y, trial.y)
        is_accepted, controller = adapt_step_size(
            state.controller,
            h,
            error_ratio,
            stepper.order + 1 if trial.order is None else trial.order,
            stepper.target_error_ratio,
            limit_step_factor(trial.max_factor, change, self.max_relative_change),
            DEFAULT_MIN_TREND,
        )
        attempt_count = 1
        if host_step and is_accepted[0]:
            controller = controller._replace(step_size=np.array([host_step.next_step_size]))
            attempt_count = host_step.steps + host_step.rejected_steps
            counters = counters.add_steps(stepper.name, evaluations, *host_step[2:])
        else:
            counters = counters.add_steps(stepper.name, evaluations, is_accepted, ~is_accepted)

        stepper_state = _select_stepper_state(is_accepted, trial.state, state.stepper_state)
        t = np.where(is_accepted, trial_time, t)
        switching = state.switching
        switching = switching._replace(attempt_count=switching.attempt_count + attempt_count)
        state = SolverState(
            state.stepper_index,
            controller,
            switching,
            spectrum,
            state.is_initialised,
            stepper_state,
        )
        return StepResult(
            t=t,
            y=select_rows(is_accepted, trial.y, y),
            state=self.switch_steppers(stepper_index, state, t, counters.evaluations),
            counters=counters,
            relative_change=np.where(is_accepted, change, 0.0),
            error_ratio=error_ratio,
            has_underflowed=check_step_underflow(controller, t),
        )

    def initialise(
        self,
        field: Field,
        t: np.ndarray,
        y: Array,
        local_tolerance: np.ndarray,
        sensitivity: np.ndarray,
        state: SolverState,
        counters: Counters,
    ) -> tuple[SolverState, Counters]:
        """Return `state` and `counters` with every row initialised. Arguments: see `step`."""
        if state.is_initialised.all():
            return state, counters
        stepper = self.steppers[state.stepper_index[0]]
        problem = Problem(field, t, y, t, t, self.norm, local_tolerance)
        counters = counters.add_evaluations((1 + _INITIAL_POWER_ITERATIONS) * ~state.is_initialised)
        return _initialise_rows(stepper, problem, sensitivity, state), counters

    def switch_steppers(
        self, stepper_index: int, state: SolverState, t: np.ndarray, evaluations: np.ndarray
    ) -> SolverState:
        """Select the stepper again for the rows whose window is complete."""
        is_due = state.switching.attempt_count >= WINDOW_STEPS
        if not is_due.any():
            return state
        selected, switching = select_stepper(
            self.steppers, stepper_index, state.switching, t, evaluations, state.spectrum.radius
        )
        is_switched = is_due & (selected != stepper_index)
        factor = np.where(is_switched, _STEP_FACTOR_AFTER_SWITCH, 1.0)
        return state.discard_history(is_switched)._replace(
            stepper_index=np.where(is_switched, selected, stepper_index),
            controller=state.controller._replace(step_size=factor * state.controller.step_size),
            switching=select_rows(is_due, switching, state.switching),
        )


def drop_unused_history(state: SolverState) -> SolverState:
    """Remove a `stepper_state` that no row uses. After a switch it has another stepper's type."""
    if state.stepper_state is None or state.is_initialised.any():
        return state
    return state._replace(stepper_state=None)


def _initialise_rows(
    stepper: Stepper, problem: Problem, sensitivity: np.ndarray, state: SolverState
) -> SolverState:
    """Measure the stiffness and select the first step size, for rows that are not initialised."""
    mask = ~state.is_initialised
    index = mask.nonzero()[0]
    field = problem.field if mask.all() else problem.field.take_rows(index)
    problem = take_rows(problem, index)._replace(field=field)
    slope = field(problem.t, problem.y)
    radius, eigenvector = estimate_spectral_radius(
        field,
        problem.t,
        problem.y,
        slope,
        take_rows(state.spectrum.eigenvector, index),
        _INITIAL_POWER_ITERATIONS,
        sensitivity[index],
    )
    problem = problem._replace(spectral_radius=radius)
    stepper_state, first_step_size = stepper.create_state(problem, slope)
    speed = np.nan_to_num(problem.norm(slope, problem.y)).clip(0.1, 1e30)
    step_size = state.controller.step_size[index]
    step_size = np.where(step_size > 0, step_size, _FIRST_RELATIVE_CHANGE / speed)
    if first_step_size is not None:
        step_size = np.where(first_step_size > 0, first_step_size, step_size)
    initialised = SolverState(
        stepper_index=state.stepper_index[index],
        controller=create_controller(step_size),
        switching=take_rows(state.switching, index),
        spectrum=SpectralRadiusState(eigenvector, radius, problem.t, np.zeros(len(index))),
        is_initialised=np.ones(len(index), bool),
        stepper_state=stepper_state,
    )
    return put_rows(state, mask, initialised)


def _measure_stiffness(
    field: Field,
    t: np.ndarray,
    trial: Trial,
    sensitivity: np.ndarray,
    spectrum: SpectralRadiusState,
    mask: np.ndarray,
) -> SpectralRadiusState:
    """Take one power iteration at the end of the trial step, for the rows in `mask`."""
    index = mask.nonzero()[0]
    if not len(index):
        return spectrum
    previous = spectrum
    y, slope, stiff_mode_estimate = trial.sample or (trial.y, None, None)
    if len(index) < len(mask):
        field = field.take_rows(index)
        t = t[index]
        sensitivity = sensitivity[index]
        previous = take_rows(spectrum, index)
        y = take_rows(y, index)
        slope = take_rows(slope, index)
        stiff_mode_estimate = take_rows(stiff_mode_estimate, index)
    if slope is None:
        slope = field(t, y)
    updated = update_spectral_radius(previous, field, t, y, slope, stiff_mode_estimate, sensitivity)
    return put_rows(spectrum, mask, updated)


def _select_stepper_state(is_accepted: np.ndarray, trial_state: Any, previous_state: Any) -> Any:
    """Copy the rejected rows into `trial_state`, in place because a history is large."""
    rejected = (~is_accepted).nonzero()[0]
    if trial_state is None or len(rejected) == len(is_accepted):
        return previous_state
    if len(rejected):
        for array, previous in zip(trial_state, previous_state, strict=True):
            index = to_device_of(rejected, array)
            array[index] = previous[index]
    return trial_state
