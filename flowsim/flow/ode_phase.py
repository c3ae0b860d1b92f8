"""The gradient flow in the clock ℓ = ln(1 + t), which every run starts in."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchState, Frame, FrameBatch
from flowsim.engine.status import Status
from flowsim.flow import edit_scaling
from flowsim.flow.asymptotic.bounds import has_movement_bound
from flowsim.flow.continuous import Continuous
from flowsim.flow.convergence import (
    ReferencePoint,
    can_converge_if_fitted,
    check_flow_convergence,
    check_zero_weights,
    get_next_check_time,
)
from flowsim.flow.cpu.field import CompiledField, can_compile
from flowsim.flow.cpu.layouts import OdeParameters
from flowsim.flow.cpu.ode_steps import take_compiled_steps
from flowsim.flow.decay import DecayModel
from flowsim.flow.dynamics import RunHistory
from flowsim.flow.edit_scaling import EditScaling
from flowsim.flow.field import GradientField
from flowsim.flow.rescaling import rescale_for_flow
from flowsim.flow.scaling import Scaling, compute_log_norms, get_recorded_weights, prune_scaling
from flowsim.flow.tolerances import SHORT_RANGE_END, Tolerances
from flowsim.models.assembly import assemble_network
from flowsim.models.compiled import CompiledNetwork
from flowsim.models.hessian import estimate_factorisation_cost
from flowsim.models.network import Network
from flowsim.solvers.base import Field, Stepper, column
from flowsim.solvers.chebyshev import Chebyshev
from flowsim.solvers.integrator import SolverState
from flowsim.solvers.multistep import Multistep
from flowsim.solvers.radau import Radau
from flowsim.support.arrays import Array

_UNDERFLOW_NORM = 1e-140  # a cubic neuron's gradient is of size r², so it underflows not far below
_NEGLECTED_ANGLE_SAFETY_FACTOR = 10


class FlowState(NamedTuple):
    solver: SolverState
    error_amplification: np.ndarray
    reference: ReferencePoint | None = None
    scaling: Scaling | None = None
    neglected_angle: np.ndarray | None = None  # (runs, m): of neurons that continue by decay alone
    edit_scaling: EditScaling | None = None


class OdePhase(Continuous):
    """`GradientFlow` adds the phases that follow this one."""

    @cached_property
    def network(self) -> Network:
        smoothing_width = Tolerances(self.settings.tolerance).smoothing_width
        return assemble_network(self.settings, self.should_compile, smoothing_width=smoothing_width)

    @cached_property
    def has_frozen_limit(self) -> bool:  # type: ignore[override]
        return not self.penalty and has_movement_bound(self.network)

    @cached_property
    def has_asymptotic_phase(self) -> bool:
        """Whether the logits are homogeneous and grow without bound once they fit the table."""
        is_homogeneous = (self.network.degree or 0) >= 2
        return is_homogeneous and self.network.loss.asymptotic_form is not None and not self.penalty

    @cached_property
    def decay(self) -> DecayModel:
        return DecayModel(self.network, self.penalty, self.penalty)

    def create_field(self, batch: BatchState, use_float32: bool = False) -> Field:
        network = self.network.as_float32 if use_float32 else self.network
        field = GradientField(
            network,
            batch.y.shape[-1],
            batch.run_count,
            self.pair_count,
            self.penalty,
            batch.constants.log_mask,
            batch.constants.counts,
            batch.state.scaling,
        )
        return field.compile() if can_compile(network, batch.y) else field

    def create_steppers(self) -> list[Stepper]:
        steppers = super().create_steppers()
        cost = estimate_factorisation_cost(self.network, self.settings.neurons)
        is_symmetric = self.settings.neurons == self.settings.width  # the Jacobian, without counts
        return [*steppers, Radau(cost)] if is_symmetric and cost < math.inf else steppers

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        solver, amplification = super().create_state(batch, stored, initial_weights).state
        state = FlowState(
            solver,
            amplification,
            ReferencePoint(**stored["reference"]) if "reference" in stored else None,
            Scaling(**stored["scaling"]) if "scaling" in stored else None,
            stored.get("neglected_angle"),
            EditScaling(**stored["edit_scaling"]) if "edit_scaling" in stored else None,
        )
        batch = batch._replace(state=state)
        edit_time = batch.constants.edit_time
        cap = self.tolerances.log_loss_cap
        if (
            edit_time is not None
            and not stored
            and self.has_asymptotic_phase
            and edit_time.max() > cap
        ):
            batch = edit_scaling.start_edit_scaling(batch, self.network, cap)
        batch = self.review_runs(batch, np.ones(batch.run_count, bool))
        return check_zero_weights(batch, self.network)

    def prune_state(self, batch: BatchState) -> BatchState:
        return prune_scaling(super().prune_state(batch))

    def advance(
        self, batch: BatchState, pause_time: np.ndarray | None
    ) -> tuple[BatchState, FrameBatch | None]:
        assert batch.key
        stepper_index = int(batch.state.solver.stepper_index[0])
        stepper = self.integrator.steppers[stepper_index]
        has_kernels = type(stepper) in (Multistep, Chebyshev) and isinstance(
            self.network, CompiledNetwork
        )
        field = self.create_field(batch, batch.key.use_float32) if has_kernels else None
        if not isinstance(field, CompiledField):
            return super().advance(batch, pause_time)
        constants = batch.constants
        tolerance = self.get_local_tolerance(batch, stepper)
        solver, counters = self.integrator.initialise(
            field,
            batch.time,
            batch.y,
            tolerance,
            constants.sensitivity,
            batch.state.solver,
            batch.counters,
        )
        if solver is not batch.state.solver:
            batch = batch._replace(counters=counters).replace_state(solver=solver)
        parameters = OdeParameters(
            order=self.network.order,
            degree=float(self.network.degree or 0),
            logit_scale=float(self.network.scale),
            tolerance=self.settings.tolerance,
            stable_interval=stepper.stable_interval,
            target_error_ratio=stepper.target_error_ratio,
            max_relative_change=self.integrator.max_relative_change,
            use_float32=field.use_float32,
            allows_float32=self.tolerances.allows_float32(self.network),
            converges_if_fitted=can_converge_if_fitted(self.decay),
        )
        row_values = {
            "end_time": self.get_step_end_time(batch),
            "pause_time": math.inf if pause_time is None else pause_time,
            "convergence_time": get_next_check_time(batch, self.decay),
            "tolerance": tolerance,
        }
        # The kernel measures frames only where y is θ, and `time` is ln(1 + t).
        takes_frames = batch.state.scaling is None and constants.edit_time is None
        batch, frames = take_compiled_steps(
            batch,
            field,
            stepper.name,
            parameters,
            self.metrics,
            takes_frames,
            self.get_solver_frame(batch),
            row_values,
        )
        solver = self.integrator.switch_steppers(
            stepper_index, batch.state.solver, batch.time, batch.counters.evaluations
        )
        return self.finish_windows(batch.replace_state(solver=solver)), frames

    def review_runs(self, batch: BatchState, mask: np.ndarray) -> BatchState:
        if batch.state.edit_scaling:
            return edit_scaling.update_edit_scaling(batch, mask)
        # Neurons shrink by decay. Without it, only those of degree 2 can grow from any size.
        if self.penalty or self.network.degree == 2:
            return rescale_for_flow(batch, mask, self.decay, self.pair_count, self.create_field)
        return batch

    def get_solver_frame(self, batch: BatchState) -> Frame:
        if scaling := batch.state.edit_scaling:
            return edit_scaling.estimate_scaled_frame(
                batch.frame, scaling, self.network.degree or 1
            )
        return super().get_solver_frame(batch)

    def check_float32(self, batch: BatchState, stepper: Stepper) -> np.ndarray:
        """The frame must show the true size of y, so no scaled run qualifies."""
        state = batch.state
        if (
            stepper.is_implicit
            or state.edit_scaling
            or not self.tolerances.allows_float32(self.network)
        ):
            return super().check_float32(batch, stepper)
        is_allowed = self.tolerances.check_float32_step(
            self.get_local_tolerance(batch, stepper),
            batch.frame,
            self.network,
            batch.constants.host_counts,
        )
        return is_allowed & ~state.scaling.log_scale.any(axis=1) if state.scaling else is_allowed

    def get_end_time(self, batch: BatchState) -> np.ndarray:
        end_time = batch.end_time
        if self.has_frozen_limit:
            if batch.frame.max_norm.min() < _UNDERFLOW_NORM:
                return np.minimum(end_time, self._get_underflow_time(batch))
        elif not self.penalty:
            return np.where(end_time == math.inf, SHORT_RANGE_END, end_time)
        return end_time

    def _get_underflow_time(self, batch: BatchState) -> np.ndarray:
        """Return the ln t (runs,) up to which an underflowed gradient r has negligible t·r."""
        max_norm = batch.frame.max_norm
        is_underflowing = (max_norm > 0) & (max_norm < _UNDERFLOW_NORM)
        return np.where(is_underflowing, np.log(self.settings.tolerance / max_norm), math.inf)

    def check_termination(self, batch: BatchState) -> BatchState:
        batch = check_flow_convergence(
            batch, self.decay, self.settings.tolerance, not self.has_frozen_limit, self.create_field
        )
        batch = super().check_termination(batch)
        end_time = self.get_end_time(batch)
        if end_time is batch.end_time:
            return batch
        status = Status.PRECISION_EXHAUSTED if self.has_frozen_limit else Status.NO_LIMIT_CRITERION
        return batch.terminate((batch.time >= end_time) & (end_time < batch.end_time), status)

    def get_weights(self, batch: BatchState) -> Array:
        if scaling := batch.state.edit_scaling:
            return batch.y * column(scaling.scale, batch.y)
        return get_recorded_weights(batch)

    def describe_convergence(self, status_value: float) -> str:
        return f"the weights converged, with a gradient norm of {status_value:.1e}"

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        variables = super().compute_neuron_variables(batch, history)
        log_norms = compute_log_norms(batch)
        if scaling := batch.state.edit_scaling:
            log_norms += np.log(scaling.scale)[:, None]
        variables |= self.decay.classify_neurons(batch, log_norms, history)
        if (angle := batch.state.neglected_angle) is not None:
            neglected_error = np.minimum(_NEGLECTED_ANGLE_SAFETY_FACTOR * angle, 1)
            variables["share_error"] = np.maximum(variables["share_error"], neglected_error)
        return variables
