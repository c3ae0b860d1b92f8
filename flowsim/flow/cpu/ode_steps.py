"""Several steps of the ODE phase in one kernel call."""

from typing import TYPE_CHECKING, Any

import numpy as np

from flowsim.backends.cpu.parameters import FRAME_OVERLAPS
from flowsim.engine.state import BatchState, Frame, FrameBatch, create_frame
from flowsim.flow.cpu.field import CompiledField, launch_kernel
from flowsim.flow.cpu.layouts import ODE_ROW, FrameBuffers, OdeParameters, SchemeTables
from flowsim.flow.tolerances import estimate_frame_drift
from flowsim.solvers.chebyshev import ChebyshevState
from flowsim.solvers.controller import ControllerState, check_step_underflow
from flowsim.solvers.integrator import SolverState
from flowsim.solvers.multistep import SUBSTEP_COUNT, NordsieckState, build_schemes
from flowsim.solvers.spectral_radius import SpectralRadiusState
from flowsim.solvers.switching import WINDOW_STEPS
from flowsim.support.arrays import allocate_aligned, as_contiguous
from flowsim.support.trees import put_rows, take_rows

if TYPE_CHECKING:
    from flowsim.flow.metrics import MetricsEvaluator

_MAX_CALL_WORK = 1e9  # order³ × neurons × evaluations of one run, so that signals are served
_MAX_FRAME_BUFFER_SIZE = 4e6  # weights in one run's frames of one call


def take_compiled_steps(
    batch: BatchState,
    field: CompiledField,
    method: str,
    parameters: OdeParameters,
    metrics: "MetricsEvaluator",
    takes_frames: bool,
    solver_frame: Frame,
    row_values: dict[str, Any],
) -> tuple[BatchState, FrameBatch | None]:
    """Return `batch` after up to a window of attempts for each run, and the frames on the way.

    Args:
        batch: Its solver must be initialised, for the multistep or the Chebyshev method.
        field: Its gradient flow.
        method: The name under which the steps are counted.
        parameters: Of the stepper and the tolerances.
        metrics: For the frames.
        takes_frames: If False, the kernel returns whenever a frame is due.
        solver_frame: See `Continuous.get_solver_frame`.
        row_values: The `end_time`, `pause_time`, `convergence_time` and `tolerance` of `ODE_ROW`.
    """
    from flowsim.flow.cpu.ode_kernel import advance_runs

    solver: SolverState = batch.state.solver
    run_count, _, order, width = shape = batch.y.shape
    size = 3 * order * width
    is_multistep = type(solver.stepper_state) is NordsieckState
    rows = _pack_rows(batch, parameters, solver_frame, row_values)
    if is_multistep:
        states = as_contiguous(solver.stepper_state.history).reshape(run_count, -1, size)
        rows["history_step_size"] = solver.stepper_state.step_size
    else:
        states = np.stack([batch.y, solver.stepper_state.slope], 1).reshape(run_count, 2, size)
    new_states = allocate_aligned(states.shape, states)
    eigenvectors = solver.spectrum.eigenvector.reshape(run_count, size).copy()
    slot_count = min(WINDOW_STEPS, int(_MAX_FRAME_BUFFER_SIZE // size)) if takes_frames else 0
    frames = FrameBuffers(
        np.empty((run_count, slot_count)),
        np.empty((run_count, slot_count, size)),
        np.empty((run_count, slot_count, *batch.frame.variables["shares"].shape[1:])),
        np.empty((run_count, slot_count, width)),
        np.empty((run_count, slot_count, FRAME_OVERLAPS + order)),
    )
    intervals, schemes = build_schemes()
    metric_parameters = metrics.get_kernel_parameters(
        width, batch.constants.log_mask, batch.constants.counts
    )
    arguments = (
        rows,
        states,
        new_states,
        eigenvectors,
        parameters,
        SchemeTables(intervals, *schemes),
        metric_parameters,
        frames,
    )
    launch_kernel(
        advance_runs, arguments, field.network, field.parameters, WINDOW_STEPS * SUBSTEP_COUNT
    )

    new_states = new_states.reshape(run_count, -1, *shape[1:])
    stepper_state: Any = ChebyshevState(new_states[:, 1])
    if is_multistep:
        stepper_state = NordsieckState(new_states, rows["history_step_size"])
    controller = ControllerState(
        rows["step_size"], rows["ideal_step_size"], rows["was_rejected"] > 0
    )
    solver = SolverState(
        solver.stepper_index,
        controller,
        solver.switching._replace(attempt_count=rows["attempt_count"].astype(int)),
        SpectralRadiusState(
            eigenvectors.reshape(shape), rows["radius"], rows["radius_time"], rows["log_rate"]
        ),
        solver.is_initialised,
        stepper_state,
    )
    counters = batch.counters
    counters = counters.add_steps(
        method,
        rows["evaluations"].astype(int) - counters.evaluations,
        rows["steps"].astype(int) - counters.steps,
        rows["rejected_steps"].astype(int),
    )
    batch = batch._replace(
        time=rows["time"],
        y=new_states[:, 0],
        state=batch.state._replace(solver=solver),
        change_since_frame=rows["change_since_frame"],
        counters=counters,
    ).terminate_underflowed(check_step_underflow(controller, rows["time"]), rows["error_ratio"])
    if not rows["frame_count"].any():
        return batch, None
    return _unpack_frames(batch, frames, rows["frame_count"].astype(int), metrics)


def _pack_rows(
    batch: BatchState, parameters: OdeParameters, solver_frame: Frame, values: dict[str, Any]
) -> np.ndarray:
    solver: SolverState = batch.state.solver
    evaluations = batch.counters.evaluations
    max_call_evaluations = _MAX_CALL_WORK / (parameters.order**3 * batch.y.shape[-1])
    rows = np.zeros(batch.run_count, ODE_ROW)
    for name, value in values.items():
        rows[name] = value
    rows["time"] = batch.time
    rows["sensitivity"] = batch.constants.sensitivity
    rows["step_size"] = solver.controller.step_size
    rows["ideal_step_size"] = solver.controller.ideal_step_size
    rows["was_rejected"] = solver.controller.was_rejected
    rows["radius"] = solver.spectrum.radius
    rows["radius_time"] = solver.spectrum.time
    rows["log_rate"] = solver.spectrum.log_rate
    rows["attempt_count"] = solver.switching.attempt_count
    rows["evaluations"] = evaluations
    rows["max_evaluations"] = np.minimum(batch.max_evaluations, evaluations + max_call_evaluations)
    rows["steps"] = batch.counters.steps
    rows["frame_time"] = batch.frame.time
    rows["change_since_frame"] = batch.change_since_frame
    rows["log_loss"] = solver_frame.log_loss
    rows["margin"] = batch.frame.margin
    rows["drift"] = estimate_frame_drift(solver_frame, parameters.logit_scale)
    return rows


def _unpack_frames(
    batch: BatchState, buffers: FrameBuffers, counts: np.ndarray, metrics: "MetricsEvaluator"
) -> tuple[BatchState, FrameBatch]:
    """Return the frames in the first `counts` (runs,) slots, and `batch` with the last ones."""
    is_filled = np.arange(buffers.times.shape[1]) < counts[:, None]
    times, weights, shares, norms, scalars = (buffer[is_filled] for buffer in buffers)
    variables = metrics.build_variables(
        shares, norms, scalars, batch.constants.log_mask is not None
    )
    has_frames = counts > 0
    last = counts.cumsum()[has_frames] - 1
    frame = put_rows(batch.frame, has_frames, create_frame(times[last], take_rows(variables, last)))
    run_index = batch.constants.run_index.repeat(counts)
    weights = weights.reshape(-1, *batch.y.shape[1:])
    return batch._replace(frame=frame), FrameBatch(run_index, times, variables, weights)
