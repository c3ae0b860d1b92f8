"""Dynamics that are an ODE in the clock ℓ = ln(1 + t)."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchKey, BatchState, Frame
from flowsim.engine.status import Status
from flowsim.flow.dynamics import Dynamics, RunHistory
from flowsim.flow.stored_state import EDIT_TIME_KEY, apply_stored
from flowsim.flow.tolerances import (
    SHORT_RANGE_END,
    Tolerances,
    check_finite_fit,
    check_precision_exhausted,
    estimate_error_amplification,
    estimate_frame_drift,
    is_frame_due,
)
from flowsim.measures.norms import compute_max_relative_change
from flowsim.solvers.base import Field, Stepper
from flowsim.solvers.chebyshev import Chebyshev
from flowsim.solvers.integrator import (
    Integrator,
    SolverState,
    create_solver_state,
    drop_unused_history,
)
from flowsim.support.registry import SOLVERS
from flowsim.support.trees import split_rows

_MAX_STEP_CHANGE = 0.3  # of a neuron in one step, relative to its norm
_LONG_RUN_MAX_STEP_CHANGE = 0.06  # a long run takes more steps early, for denser frames
_MAX_AMPLIFICATION_AFTER_EDIT = 10.0  # trained weights are large, but do not take sharp turns
# A user's loss may compute p − 1, so its gradient's rounding error does not fall with the loss.
# For torch's cross-entropy, that error was measured to be as for a loss of this size.
_USER_LOSS_LOG_FLOOR = math.log(5e-3)


class OdeState(NamedTuple):
    """A subclass's state must have these two fields, and may have more."""

    solver: SolverState
    error_amplification: np.ndarray  # (runs,): see `estimate_error_amplification`


class Continuous(Dynamics):
    """An ODE. A subclass must define `create_field`."""

    def create_field(self, batch: BatchState, use_float32: bool = False) -> Field:
        """Return dy/dℓ for the runs of `batch`, in float32 if `use_float32` and that is faster."""
        raise NotImplementedError

    def create_steppers(self) -> list[Stepper]:
        """Return the methods in order of increasing stiffness. Files store an index into this."""
        return [SOLVERS[self.settings.solver](), Chebyshev()]

    def get_end_time(self, batch: BatchState) -> np.ndarray:
        """Return the time (runs,) that no step may pass."""
        return batch.end_time

    def review_runs(self, batch: BatchState, mask: np.ndarray) -> BatchState:
        """Return `batch` after any periodic work. Each run is in `mask` (runs,) every few steps."""
        return batch

    def get_solver_frame(self, batch: BatchState) -> Frame:
        """Return the latest frame, adjusted to give the rounding errors of the field of y."""
        frame = batch.frame
        if "loss" not in self.network.functions:
            return frame
        log_loss = np.fmax(frame.log_loss, _USER_LOSS_LOG_FLOOR)
        return frame._replace(variables=frame.variables | {"log_loss": log_loss})

    def check_float32(self, batch: BatchState, stepper: Stepper) -> np.ndarray:
        """Return which runs (runs,) may evaluate the field of their next step in float32."""
        return np.zeros(batch.run_count, bool)

    @cached_property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.settings.tolerance, self.network.is_nonsmooth)

    @cached_property
    def integrator(self) -> Integrator:
        is_long = self.settings.log_horizon > SHORT_RANGE_END * 1.001
        max_change = _LONG_RUN_MAX_STEP_CHANGE if is_long else _MAX_STEP_CHANGE
        return Integrator(self.create_steppers(), compute_max_relative_change, max_change)

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        stored_solver = dict(stored.get("solver", {}))
        history = stored_solver.pop("stepper_state", {})
        solver = create_solver_state(batch.time, batch.y, batch.counters.evaluations)
        solver = apply_stored(solver, stored_solver)
        # A resume may have changed the `solver` setting, whose stepper then starts afresh.
        state_type: Any = self.integrator.steppers[solver.stepper_index[0]].stored_state_type
        if state_type and history.keys() == set(state_type._fields):
            solver = solver._replace(
                stepper_state=state_type(**history), is_initialised=np.ones(batch.run_count, bool)
            )
        amplification = stored.get("error_amplification")
        if amplification is None:
            amplification = estimate_error_amplification(initial_weights, self.network.scale)
            if batch.constants.edit_time is not None:
                amplification = np.minimum(amplification, _MAX_AMPLIFICATION_AFTER_EDIT)
        return batch._replace(state=OdeState(solver, amplification))

    def prune_state(self, batch: BatchState) -> BatchState:
        solver = drop_unused_history(batch.state.solver)
        if not self.integrator.steppers[solver.stepper_index[0]].stored_state_type:
            solver = solver._replace(stepper_state=None)
        return batch.replace_state(solver=solver)

    def get_state_after_edit(
        self, stored: dict[str, np.ndarray], log_time: float
    ) -> dict[str, np.ndarray]:
        return {EDIT_TIME_KEY: np.array(log_time)}

    def step(self, batch: BatchState) -> BatchState:
        assert batch.key
        state = batch.state
        stepper = self.integrator.steppers[state.solver.stepper_index[0]]
        result = self.integrator.step(
            self.create_field(batch, batch.key.use_float32),
            batch.time,
            batch.y,
            self.get_step_end_time(batch),
            self.get_local_tolerance(batch, stepper),
            batch.constants.sensitivity,
            state.solver,
            batch.counters,
        )
        batch = batch._replace(
            time=result.t,
            y=result.y,
            state=state._replace(solver=result.state),
            change_since_frame=batch.change_since_frame + result.relative_change,
            counters=result.counters,
        ).terminate_underflowed(result.has_underflowed, result.error_ratio)
        return self.finish_windows(batch)

    def get_step_end_time(self, batch: BatchState) -> np.ndarray:
        """Return `get_end_time`, or the time before it at which the tolerance changes."""
        range_end = np.where(batch.time < SHORT_RANGE_END, SHORT_RANGE_END, math.inf)
        return np.minimum(self.get_end_time(batch), range_end)

    def finish_windows(self, batch: BatchState) -> BatchState:
        """Review the running runs of `batch` whose switching window has just ended."""
        is_due = (batch.state.solver.switching.attempt_count == 0) & (
            batch.status == Status.RUNNING
        )
        return self.review_runs(batch, is_due) if is_due.any() else batch

    def get_local_tolerance(self, batch: BatchState, stepper: Stepper) -> np.ndarray:
        """Return the error (runs,) that the next step of `stepper` may add."""
        amplification = batch.state.error_amplification
        if self.network.loss.asymptotic_form is None:
            is_fitted = check_finite_fit(batch.frame, self.network.order)
            amplification = np.where(is_fitted, 1.0, amplification)
        tolerance = self.tolerances.get_local_tolerance(stepper, batch.time, amplification)
        if batch.constants.counts is not None:
            sensitivity = batch.constants.sensitivity
            # A low-order estimate is a difference of weights, so rounding limits it.
            floor = 1e-14 if stepper.order <= 3 else 0.0
            limit = np.maximum(self.settings.tolerance / sensitivity, floor)
            tolerance = np.where(sensitivity > 1, np.minimum(tolerance, limit), tolerance)
        if stepper.is_implicit:
            # Radau's estimate has order 3 and its solution order 5. A tolerance below the field's
            # rounding error would stall its Newton iteration.
            drift = estimate_frame_drift(self.get_solver_frame(batch), self.network.scale)
            tolerance = np.maximum(0.1 * tolerance ** (2 / 3), 10 * drift)
        return tolerance

    def needs_frame(self, batch: BatchState) -> np.ndarray:
        active_fraction = batch.y.shape[-1] / batch.frame.norms.shape[1]
        return is_frame_due(
            batch.time, batch.frame.time, active_fraction * batch.change_since_frame
        )

    def check_termination(self, batch: BatchState) -> BatchState:
        frame = self.get_solver_frame(batch)
        is_exhausted = check_precision_exhausted(
            estimate_frame_drift(frame, self.network.scale),
            batch.state.solver.spectrum.radius,
            frame.log_loss,
            self.settings.tolerance,
        )
        return batch.terminate(is_exhausted, Status.PRECISION_EXHAUSTED)

    def split_batch(self, batch: BatchState) -> list[BatchState]:
        parts = []
        width = batch.y.shape[-1]
        for stepper_index, part in split_rows(batch, batch.state.solver.stepper_index):
            stepper = self.integrator.steppers[stepper_index]
            solver = drop_unused_history(part.state.solver)
            if solver is not part.state.solver:
                part = part.replace_state(solver=solver)
            labels = self.check_float32(part, stepper)
            if not stepper.is_batched:
                labels = labels + 2 * np.arange(part.run_count)
            for label, rows in split_rows(part, labels):
                key = BatchKey(width, stepper_index, bool(label % 2), stepper.is_batched)
                parts.append(rows._replace(key=key))
        return parts

    def release_history(self, batch: BatchState) -> BatchState:
        solver = batch.state.solver.discard_history(np.ones(batch.run_count, bool))
        return batch.replace_state(solver=drop_unused_history(solver))

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        variables = super().compute_neuron_variables(batch, history)
        loosest = Tolerances(history.loosest_tolerance, self.network.is_nonsmooth)
        variables["share_error"] += loosest.estimate_share_error(history.log_time)[:, None]
        return variables
