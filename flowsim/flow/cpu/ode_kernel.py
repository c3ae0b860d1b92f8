"""The compiled loop of the ODE phase. It does what `Integrator.step` does, for several steps."""

import math

import numpy as np

from flowsim.backends.cpu.compiler import compiled, helper
from flowsim.backends.cpu.flow_kernels import (
    allocate_workspace,
    load_run,
    run_chebyshev_stages,
    run_multistep_substeps,
    run_power_iterations,
)
from flowsim.backends.cpu.metric_kernels import allocate_logit_workspace, measure_frame
from flowsim.backends.cpu.parameters import (
    FRAME_LOG_LOSS,
    FRAME_MARGIN,
    FRAME_MAX_NORM,
    FRAME_NORM_POWER_SUM,
    RKC_COLUMN_COUNT,
    FieldParameters,
    MetricParameters,
)
from flowsim.backends.cpu.vector_kernels import (
    combine_arrays,
    compute_dot,
    compute_max_ratio,
    compute_neuron_squares,
    copy_values,
)
from flowsim.flow.cpu.layouts import FrameBuffers, OdeParameters, SchemeTables
from flowsim.flow.tolerances import (
    ASYMPTOTIC_START,
    check_float32_frame,
    check_precision_exhausted,
    estimate_rounding_drift,
    is_frame_due,
)
from flowsim.solvers.base import DEFAULT_MAX_FACTOR
from flowsim.solvers.chebyshev import (
    ERROR_ORDER,
    MAX_STAGES,
    count_stages,
    fill_tableau,
    get_sampling_interval,
)
from flowsim.solvers.controller import (
    DEFAULT_MIN_TREND,
    ControllerState,
    adapt_step_size,
    check_step_underflow,
)
from flowsim.solvers.integrator import limit_step_factor, plan_step, should_sample_stiffness
from flowsim.solvers.multistep import SUBSTEP_COUNT, TERM_COUNT, get_control_parameters
from flowsim.solvers.spectral_radius import (
    STIFF_MODE_WEIGHT,
    get_relative_perturbation,
    update_log_rate,
)
from flowsim.solvers.switching import WINDOW_STEPS


@helper
def _scale_scheme(
    row: np.void, h: float, stiffness: float, schemes: SchemeTables, matrix: np.ndarray,
    times: np.ndarray,
) -> None:  # fmt: skip
    """Write the transposed `matrix` and the substeps' `times` of a multistep step of size `h`."""
    index = len(schemes.intervals)  # the startup scheme
    step_ratio = h
    if row["history_step_size"] > 0:
        step_ratio = h / row["history_step_size"]
        index = 0
        while index < len(schemes.intervals) - 1 and schemes.intervals[index] < stiffness:
            index += 1
    factor = 1.0
    for j in range(TERM_COUNT + SUBSTEP_COUNT):
        for i in range(matrix.shape[1]):
            matrix[j, i] = schemes.matrices[index, i, j] * (factor if j < TERM_COUNT else h)
        factor *= step_ratio
    for j in range(SUBSTEP_COUNT):
        times[j] = row["time"] + h * schemes.nodes[index, j]


@helper
def _needs_host(row: np.void, scalars: np.ndarray, parameters: OdeParameters) -> bool:
    """Return whether the frame with `scalars` changes the run's precision, phase or status."""
    log_loss = scalars[FRAME_LOG_LOSS]
    max_norm = scalars[FRAME_MAX_NORM]
    row["log_loss"] = log_loss
    row["margin"] = scalars[FRAME_MARGIN]
    row["drift"] = estimate_rounding_drift(row["time"], log_loss, max_norm, parameters.logit_scale)
    use_float32 = parameters.allows_float32 and check_float32_frame(
        row["tolerance"],
        scalars[FRAME_NORM_POWER_SUM],
        row["drift"],
        max_norm,
        parameters.order,
        parameters.degree,
        parameters.logit_scale,
    )
    return use_float32 != parameters.use_float32 or log_loss < -ASYMPTOTIC_START


@compiled
def advance_runs(
    rows: np.ndarray, states: np.ndarray, new_states: np.ndarray, eigenvectors: np.ndarray,
    parameters: OdeParameters, schemes: SchemeTables, metrics: MetricParameters,
    frames: FrameBuffers, first_run: int, last_run: int, scratch: np.ndarray,
    field: FieldParameters,
) -> None:  # fmt: skip
    """Step each run of the range until its switching window ends, or the host has to act.

    Args:
        rows: (runs,) of `ODE_ROW`, updated in place.
        states: (runs, terms, size): the Nordsieck history, or y and its slope.
        new_states: Receives them after the steps.
        eigenvectors: (runs, size), updated in place.
        parameters: Of the stepper and the tolerances.
        schemes: Of the multistep method.
        metrics: For the frames.
        frames: Receives each run's first `frame_count` slots.
        first_run: The start of the range.
        last_run: Its end.
        scratch: See `Workspace`.
        field: The gradient flow.
    """
    term_count, size = states.shape[1:]
    row_count = 3 * parameters.order
    is_multistep = term_count == TERM_COUNT
    workspace = allocate_workspace(field, scratch)
    logit_workspace = allocate_logit_workspace(parameters.order)
    spare_state = np.empty((term_count, size))
    extras = np.empty((4, size))
    squares = np.empty((2, size // row_count))
    matrix = np.empty((TERM_COUNT + SUBSTEP_COUNT, schemes.matrices.shape[1]))
    times = np.empty(SUBSTEP_COUNT)
    tableau = np.empty((0 if is_multistep else MAX_STAGES + 1, RKC_COLUMN_COUNT))
    for run in range(first_run, last_run):
        row = rows[run]
        state = states[run]
        trial = new_states[run]
        other = spare_state
        is_in_place = False  # whether `state` is the output's row
        eigenvector = eigenvectors[run]
        controller = ControllerState(
            row["step_size"], row["ideal_step_size"], row["was_rejected"] > 0
        )
        first_evaluation = row["evaluations"]
        while True:
            t = row["time"]
            h, trial_time, radius = plan_step(
                controller.step_size, t, row["end_time"], row["radius"], row["log_rate"],
                row["radius_time"], parameters.stable_interval,
            )  # fmt: skip
            if trial_time > row["pause_time"] and row["evaluations"] > first_evaluation:
                break
            load_run(field, run, 1.0, workspace)
            if is_multistep:
                _scale_scheme(row, h, h * radius, schemes, matrix, times)
                run_multistep_substeps(state, matrix, times, trial, extras, field, run, workspace)
                order, max_factor, sampling_interval = get_control_parameters(
                    h * radius, row["history_step_size"] > 0, schemes.intervals[0]
                )
                row["evaluations"] += SUBSTEP_COUNT
                sample_y = extras[2]
                sample_slope = extras[3]
            else:
                stage_count = int(count_stages(h, radius))
                fill_tableau(stage_count, tableau)
                run_chebyshev_stages(
                    t, state[0], state[1], h, tableau[: stage_count + 1], trial[0], trial[1],
                    extras[1], field, run, workspace,
                )  # fmt: skip
                order = ERROR_ORDER
                max_factor = DEFAULT_MAX_FACTOR
                sampling_interval = get_sampling_interval(stage_count)
                row["evaluations"] += stage_count
                sample_y = trial[0]
                sample_slope = trial[1]
            stiff_modes = extras[1]
            compute_neuron_squares(trial[0], row_count, squares.shape[1], squares[0])
            error = compute_max_ratio(stiff_modes, row_count, squares[0], squares[1])
            if is_multistep:
                error = np.maximum(
                    error, compute_max_ratio(extras[0], row_count, squares[0], squares[1])
                )
            error_ratio = error / row["tolerance"]
            row["error_ratio"] = error_ratio

            if should_sample_stiffness(error_ratio, row["steps"], sampling_interval):
                length = math.sqrt(compute_dot(stiff_modes, stiff_modes, size))
                overlap = compute_dot(stiff_modes, eigenvector, size)
                weight = math.copysign(STIFF_MODE_WEIGHT / (length + 1e-300), overlap)
                combine_arrays(1.0, eigenvector, weight, stiff_modes, size, eigenvector)
                perturbation = get_relative_perturbation(parameters.use_float32, row["sensitivity"])
                radius = run_power_iterations(
                    trial_time, sample_y, sample_slope, eigenvector, np.intp(1), perturbation,
                    extras[0], field, run, workspace,
                )  # fmt: skip
                elapsed = trial_time - row["radius_time"]
                row["log_rate"] = update_log_rate(row["log_rate"], row["radius"], radius, elapsed)
                row["radius"] = radius
                row["radius_time"] = trial_time
                row["evaluations"] += 1

            combine_arrays(1.0, trial[0], -1.0, state[0], size, extras[0])
            change = compute_max_ratio(extras[0], row_count, squares[0], squares[1])
            max_factor = limit_step_factor(max_factor, change, parameters.max_relative_change)
            is_accepted, controller = adapt_step_size(
                controller, h, error_ratio, order, parameters.target_error_ratio, max_factor,
                DEFAULT_MIN_TREND,
            )  # fmt: skip
            row["attempt_count"] += 1
            row["rejected_steps"] += not is_accepted
            if is_accepted:
                row["steps"] += 1
                row["time"] = trial_time
                row["history_step_size"] = h
                row["change_since_frame"] += change
                state = trial
                trial = other
                other = state
                is_in_place = not is_in_place
                if is_frame_due(trial_time, row["frame_time"], row["change_since_frame"]):
                    slot = int(row["frame_count"])
                    if slot == frames.times.shape[1] or not measure_frame(
                        state[0], metrics, run, logit_workspace, frames.shares[run, slot],
                        frames.norms[run, slot], frames.scalars[run, slot],
                    ):  # fmt: skip
                        break  # the host takes this frame
                    copy_values(state[0], size, frames.weights[run, slot])
                    frames.times[run, slot] = trial_time
                    row["frame_count"] += 1
                    row["frame_time"] = trial_time
                    row["change_since_frame"] = 0.0
                    if _needs_host(row, frames.scalars[run, slot], parameters):
                        break
            may_converge = parameters.converges_if_fitted or row["margin"] <= 0
            if (
                row["attempt_count"] >= WINDOW_STEPS
                or row["time"] >= min(row["end_time"], row["pause_time"])
                or row["evaluations"] >= row["max_evaluations"]
                or (may_converge and row["time"] > row["convergence_time"])
                or check_step_underflow(controller, row["time"])
                or check_precision_exhausted(
                    row["drift"], row["radius"], row["log_loss"], parameters.tolerance
                )
            ):
                break
        row["step_size"] = controller.step_size
        row["ideal_step_size"] = controller.ideal_step_size
        row["was_rejected"] = controller.was_rejected
        if not is_in_place:
            for term in range(term_count):
                copy_values(state[term], size, new_states[run, term])
