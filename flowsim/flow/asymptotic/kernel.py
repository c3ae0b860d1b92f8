"""The compiled loops of the asymptotic phase: `take_fast_step`, and `MicroStepper`'s loop."""

import math
from typing import NamedTuple

import numpy as np

from flowsim.backends.cpu.compiler import allocating_helper, compiled, helper, to_fixed_tuple
from flowsim.backends.cpu.flow_kernels import (
    Workspace,
    allocate_workspace,
    evaluate_run,
    load_run,
    run_chebyshev_stages,
    run_power_iterations,
)
from flowsim.backends.cpu.metric_kernels import (
    add_logits,
    allocate_logit_workspace,
    compute_log_loss,
)
from flowsim.backends.cpu.network_kernels import fill_zeros, pack_columns
from flowsim.backends.cpu.parameters import (
    NEURON_COUNT,
    NEURON_DAMPING,
    NEURON_SCALE_RATE,
    RKC_COLUMN_COUNT,
    FieldParameters,
)
from flowsim.backends.cpu.vector_kernels import (
    combine_arrays,
    compute_max_ratio,
    compute_neuron_squares,
    copy_values,
)
from flowsim.flow.asymptotic.control import (
    DIVERGED_ERROR,
    POWER_ITERATIONS,
    ControlParameters,
    MacroLimits,
    MacroProgress,
    MicroMeasurements,
    accept_micro_step,
    extrapolate_radius,
    is_macro_step_finished,
    judge_micro_step,
    measure_neuron,
    plan_micro_step,
)
from flowsim.flow.cpu.layouts import MACRO_GROWTH_RATE, MACRO_NORM, MACRO_PATH_LENGTH
from flowsim.solvers.chebyshev import MAX_STAGES, count_stages, fill_tableau
from flowsim.solvers.controller import ControllerState
from flowsim.solvers.spectral_radius import get_relative_perturbation

_PROGRESS_FIELD_COUNT = len(MacroProgress._fields)
_LIMIT_FIELD_COUNT = len(MacroLimits._fields)


class _StepBuffers(NamedTuple):
    z: np.ndarray
    slope: np.ndarray  # with the integrated residual's
    new_slope: np.ndarray
    error: np.ndarray
    squares: np.ndarray  # (2, k)
    tableau: np.ndarray


@allocating_helper
def _allocate_step_buffers(field: FieldParameters) -> _StepBuffers:
    n = field.model.order
    width = field.neurons.shape[2]
    size = 3 * n * width
    return _StepBuffers(
        np.empty(size),
        np.empty(size + n * n * n * (len(field.logit_offset) > 0)),
        np.empty(size),
        np.empty(size),
        np.empty((2, width)),
        np.empty((MAX_STAGES + 1, RKC_COLUMN_COUNT)),
    )


@helper
def _take_fast_step(
    weights: np.ndarray, eigenvector: np.ndarray, h: float, log_margin_rate: float,
    start_log_scale: float, end_log_scale: float, sensitivity: float, out: np.ndarray,
    field: FieldParameters, row: int, workspace: Workspace, buffers: _StepBuffers,
) -> tuple[float, int, float]:  # fmt: skip
    """Return the error, the evaluations and the spectral radius of one step of `row`.

    The arguments are as in `StepPlan`. `field.neurons` must hold the growth rates as its damping,
    and `field.logit_offset` is at the true scale. `out` receives the weights, followed by the
    integrated residual.
    """
    n = field.model.order
    degree = field.degree
    width = field.neurons.shape[2]
    size = len(weights)
    scale = math.exp(start_log_scale)
    scale_rate = (end_log_scale - start_log_scale) / h
    field.offset_rate[row] = -scale_rate
    for neuron in range(width):
        growth_rate = field.neurons[row, NEURON_DAMPING, neuron]
        field.neurons[row, NEURON_SCALE_RATE, neuron] = growth_rate - scale_rate
    load_run(field, row, scale**-degree, workspace)
    z = buffers.z
    slope = buffers.slope
    combine_arrays(1 / scale, weights, 0.0, weights, size, z)
    evaluate_run(np.float64(0), z, slope, field, row, workspace)
    perturbation = get_relative_perturbation(workspace.gains.itemsize == 4, sensitivity)
    radius = run_power_iterations(
        np.float64(0), z, slope, eigenvector, np.intp(POWER_ITERATIONS), perturbation,
        buffers.error, field, row, workspace,
    )  # fmt: skip
    radius = extrapolate_radius(
        radius, log_margin_rate * h, end_log_scale - start_log_scale, degree
    )
    stage_count = int(count_stages(h, radius))
    fill_tableau(stage_count, buffers.tableau)
    run_chebyshev_stages(
        np.float64(0), z, slope, h, buffers.tableau[: stage_count + 1], out, buffers.new_slope,
        buffers.error, field, row, workspace,
    )  # fmt: skip
    compute_neuron_squares(out, 3 * n, width, buffers.squares[0])
    error = compute_max_ratio(buffers.error, 3 * n, buffers.squares[0], buffers.squares[1])
    factors = buffers.squares[0]
    for neuron in range(width):
        factors[neuron] = scale * math.exp(field.neurons[row, NEURON_DAMPING, neuron] * h)
    for start in range(0, size, width):
        for neuron in range(width):
            out[start + neuron] *= factors[neuron]
    residual = out[size:]
    combine_arrays(scale ** (2 - degree), residual, 0.0, residual, len(residual), residual)
    return error, stage_count + 1 + POWER_ITERATIONS, radius


@compiled
def take_fast_steps(
    weights: np.ndarray, eigenvectors: np.ndarray, plans: np.ndarray, out: np.ndarray,
    results: np.ndarray, first_row: int, last_row: int, scratch: np.ndarray, field: FieldParameters,
) -> None:  # fmt: skip
    """Take one step for each row of the range. `plans` (rows, 5) and `results` (rows, 3) hold the
    scalar arguments and the results of `_take_fast_step`."""
    workspace = allocate_workspace(field, scratch)
    buffers = _allocate_step_buffers(field)
    for row in range(first_row, last_row):
        results[row, 0], results[row, 1], results[row, 2] = _take_fast_step(
            weights[row], eigenvectors[row], plans[row, 0], plans[row, 1], plans[row, 2],
            plans[row, 3], plans[row, 4], out[row], field, row, workspace, buffers,
        )  # fmt: skip


@helper
def _measure_changes(
    old_norms: np.ndarray, norms: np.ndarray, changes: np.ndarray, counts: np.ndarray,
    growth: np.ndarray,
) -> tuple[float, float, float, float, float]:  # fmt: skip
    """Return the last five `MicroMeasurements`.

    `norms` and `changes` (k,) come in squared, and leave as the norms and the relative changes.
    `growth` receives the growth factors.
    """
    squared_norm = 0.0
    max_change = 0.0
    max_squared_rotation = 0.0
    total_weight = 0.0
    distance_sum = 0.0
    squared_distance_sum = 0.0
    for neuron in range(len(norms)):
        squared_norm += counts[neuron] * norms[neuron]
        norms[neuron] = math.sqrt(norms[neuron])
        growth[neuron], changes[neuron], squared_rotation, distance = measure_neuron(
            old_norms[neuron], norms[neuron], math.sqrt(changes[neuron])
        )
        max_change = max(max_change, changes[neuron])
        max_squared_rotation = max(max_squared_rotation, squared_rotation)
        weight = counts[neuron] * old_norms[neuron] * norms[neuron]
        total_weight += weight
        distance_sum += weight * distance
        squared_distance_sum += weight * distance * distance
    mean_distance = distance_sum / total_weight
    return (
        squared_norm,
        max_change,
        max_squared_rotation,
        mean_distance,
        squared_distance_sum / total_weight,
    )


@compiled
def run_macro_steps(
    solutions: np.ndarray, eigenvectors: np.ndarray, neurons: np.ndarray, progress_rows: np.ndarray,
    limit_rows: np.ndarray, controls: np.ndarray, parameters: ControlParameters, first_run: int,
    last_run: int, scratch: np.ndarray, field: FieldParameters,
) -> None:  # fmt: skip
    """Take each run's micro steps until its macro step ends. All but `limit_rows` change in place.

    Args:
        solutions: (runs, 2, size): the weights, followed by the integrated residual.
        eigenvectors: (runs, 2, weights).
        neurons: (runs, 3, k), with the rows named in `layouts`.
        progress_rows: (runs, fields of `MacroProgress`).
        limit_rows: (runs, fields of `MacroLimits`).
        controls: (runs,) of `MACRO_CONTROL`.
        parameters: Of the control.
        first_run: The start of the range.
        last_run: Its end.
        scratch: See `Workspace`.
        field: With two rows for each run.
    """
    n = field.model.order
    width = neurons.shape[2]
    size = 3 * n * width
    workspace = allocate_workspace(field, scratch)
    logit_workspace = allocate_logit_workspace(n)
    buffers = _allocate_step_buffers(field)
    trial = np.empty(solutions.shape[1:])
    norms = np.empty(width)
    changes = np.empty(width)
    growth = np.empty(width)
    for run in range(first_run, last_run):
        row = 2 * run
        primary = solutions[run, 0]
        companion = solutions[run, 1]
        control = controls[run]
        counts = field.neurons[row, NEURON_COUNT]
        progress = MacroProgress(*to_fixed_tuple(progress_rows[run], _PROGRESS_FIELD_COUNT))
        limits = MacroLimits(*to_fixed_tuple(limit_rows[run], _LIMIT_FIELD_COUNT))
        controller = ControllerState(
            control["step_size"], control["ideal_step_size"], control["was_rejected"]
        )
        is_finished = False
        while not is_finished:
            plan = plan_micro_step(progress, controller.step_size, limits.end_time, parameters)
            h = plan.step_size
            for neuron in range(width):
                rate = min(max(neurons[run, MACRO_GROWTH_RATE, neuron], 0.0), plan.max_growth_rate)
                field.neurons[row, NEURON_DAMPING, neuron] = rate
                field.neurons[row + 1, NEURON_DAMPING, neuron] = rate
            error, evaluations, radius = _take_fast_step(
                primary[:size], eigenvectors[run, 0], h, plan.log_margin_rate, progress.log_scale,
                plan.end_log_scale, progress.sensitivity, trial[0], field, row, workspace, buffers,
            )  # fmt: skip
            control["evaluations"] += evaluations + 1
            companion_error = 0.0
            if error * progress.sensitivity <= plan.tolerance:  # otherwise the step is rejected
                companion_error, evaluations, _ = _take_fast_step(
                    companion[:size], eigenvectors[run, 1], h, plan.log_margin_rate,
                    progress.companion_log_scale, plan.companion_end_log_scale,
                    progress.sensitivity, trial[1], field, row + 1, workspace, buffers,
                )  # fmt: skip
                control["evaluations"] += evaluations
            fill_zeros(logit_workspace.packed_logits)
            if len(field.logit_offset):
                pack_columns(field.logit_offset[row], n, n * n, logit_workspace.packed_logits)
            add_logits(trial[0], counts, field.model, logit_workspace)
            log_mask = field.log_mask[row % len(field.log_mask)]
            log_loss = compute_log_loss(n, field.answer_index, log_mask, logit_workspace)
            compute_neuron_squares(trial[0], 3 * n, width, norms)
            combine_arrays(1.0, trial[0], -1.0, primary, size, buffers.error)
            compute_neuron_squares(buffers.error, 3 * n, width, changes)
            measured = MicroMeasurements(
                error, companion_error, radius, -log_loss,
                *_measure_changes(neurons[run, MACRO_NORM], norms, changes, counts, growth),
            )  # fmt: skip
            is_accepted, control["error_ratio"], controller = judge_micro_step(
                progress, controller, plan, measured, limits.end_time, parameters
            )
            control["attempt_count"] += 1
            if is_accepted:
                if not companion_error < DIVERGED_ERROR:
                    copy_values(trial[0], trial.shape[1], trial[1])
                    for k in range(size):
                        trial[1, k] += (companion[k] - primary[k]) * growth[k % width]
                for index in range(2):
                    solution = solutions[run, index]
                    copy_values(trial[index], size, solution)
                    residual = solution[size:]
                    combine_arrays(1.0, residual, 1.0, trial[index, size:], len(residual), residual)
                for neuron in range(width):
                    neurons[run, MACRO_NORM, neuron] = norms[neuron]
                    neurons[run, MACRO_GROWTH_RATE, neuron] = math.log(growth[neuron]) / h
                    neurons[run, MACRO_PATH_LENGTH, neuron] += changes[neuron]
                progress = accept_micro_step(progress, plan, measured, parameters)
            is_finished = is_macro_step_finished(
                progress, controller, control["evaluations"], limits, parameters
            )
        for index in range(_PROGRESS_FIELD_COUNT):
            progress_rows[run, index] = progress[index]
        control["step_size"] = controller.step_size
        control["ideal_step_size"] = controller.ideal_step_size
        control["was_rejected"] = controller.was_rejected
