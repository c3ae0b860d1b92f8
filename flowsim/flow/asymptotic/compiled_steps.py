"""The steps of the asymptotic phase as kernel calls."""

from typing import TYPE_CHECKING

import numpy as np

from flowsim.backends.cpu.parameters import (
    NEURON_COUNT,
    NEURON_DAMPING,
    NEURON_PARAMETER_COUNT,
    FieldParameters,
)
from flowsim.flow.cpu.field import create_field_parameters, launch_kernel
from flowsim.flow.cpu.layouts import MACRO_CONTROL, MACRO_GROWTH_RATE, MACRO_NORM, MACRO_PATH_LENGTH
from flowsim.models.network import Network
from flowsim.solvers.controller import ControllerState
from flowsim.support.arrays import as_contiguous

if TYPE_CHECKING:
    from flowsim.flow.asymptotic.control import ControlParameters
    from flowsim.flow.asymptotic.field import FastPartition, StepPlan
    from flowsim.flow.asymptotic.macro_step import MacroStep

# Rough evaluations of one solution, which decide how the runs are split among threads.
_STEP_EVALUATIONS = 100
_MACRO_STEP_EVALUATIONS = 300


def take_compiled_fast_step(
    network: Network, partition: "FastPartition", plan: "StepPlan"
) -> tuple[np.ndarray, ...]:
    """Return the fields of the `FastStep` that `take_fast_step` would."""
    from flowsim.flow.asymptotic.kernel import take_fast_steps

    shape = partition.weights.shape
    row_count = shape[0]
    offset = partition.logit_offset
    field = _create_field(network, shape, offset, partition.log_mask, partition.counts)
    field.neurons[:, NEURON_DAMPING] = plan.growth_rate
    weights = as_contiguous(partition.weights).reshape(row_count, -1)
    size = weights.shape[1]
    eigenvectors = partition.eigenvector.reshape(row_count, size).copy()
    scalars = plan.step_size, plan.log_margin_rate, plan.start_log_scale, plan.end_log_scale
    plans = np.array([*scalars, plan.sensitivity]).T.copy()
    out = np.empty((row_count, size + (0 if offset is None else network.order**3)))
    results = np.empty((row_count, 3))
    arguments = weights, eigenvectors, plans, out, results
    launch_kernel(take_fast_steps, arguments, network, field, _STEP_EVALUATIONS)
    residual = None if offset is None else out[:, size:].reshape(offset.shape)
    error, evaluations, radius = results.T
    new_weights = out[:, :size].reshape(shape)
    return (
        new_weights,
        eigenvectors.reshape(shape),
        residual,
        error,
        evaluations.astype(int),
        radius,
    )  # type: ignore[return-value]


def take_compiled_micro_steps(
    network: Network, macro: "MacroStep", parameters: "ControlParameters"
) -> "MacroStep":
    """Return the new `macro` step after all of its micro steps, with the field of `network`."""
    from flowsim.flow.asymptotic.kernel import run_macro_steps

    old = macro.neurons
    shape = old.weights.shape
    run_count = shape[0]
    offset, log_mask, counts = (
        None if array is None else array.reshape(-1, *array.shape[2:])
        for array in macro.constants[:3]
    )
    field = _create_field(network, (2 * run_count, *shape[2:]), offset, log_mask, counts)
    eigenvectors = macro.eigenvector.reshape(run_count, 2, -1).copy()
    size = eigenvectors.shape[2]
    solutions = np.zeros((run_count, 2, size + (0 if offset is None else network.order**3)))
    solutions[:, :, :size] = old.weights.reshape(run_count, 2, size)
    neurons = np.empty((run_count, 3, shape[-1]))
    neurons[:, MACRO_NORM] = old.norms
    neurons[:, MACRO_GROWTH_RATE] = old.growth_rate
    neurons[:, MACRO_PATH_LENGTH] = old.path_length
    progress = np.array(macro.progress).T.copy()
    controls = np.zeros(run_count, MACRO_CONTROL)
    for name, values in zip(ControllerState._fields, macro.controller, strict=True):
        controls[name] = values
    limits = np.array(macro.limits).T.copy()
    arguments = solutions, eigenvectors, neurons, progress, limits, controls, parameters
    launch_kernel(run_macro_steps, arguments, network, field, _MACRO_STEP_EVALUATIONS, group_size=2)
    residual = None
    if old.integrated_residual is not None:
        residual = solutions[:, :, size:].reshape(old.integrated_residual.shape)
    return macro._replace(
        neurons=old._replace(
            weights=solutions[:, :, :size].reshape(shape),
            integrated_residual=residual,
            norms=neurons[:, MACRO_NORM],
            growth_rate=neurons[:, MACRO_GROWTH_RATE],
            path_length=neurons[:, MACRO_PATH_LENGTH],
        ),
        progress=type(macro.progress)(*progress.T),
        eigenvector=eigenvectors.reshape(shape),
        controller=ControllerState(*(controls[name] for name in ControllerState._fields)),
        evaluations=controls["evaluations"],
        attempt_count=controls["attempt_count"],
        error_ratio=controls["error_ratio"],
    )


def _create_field(
    network: Network,
    shape: tuple[int, ...],
    logit_offset: np.ndarray | None,
    log_mask: np.ndarray | None,
    counts: np.ndarray | None,
) -> FieldParameters:
    """Return the field of weights of `shape` (rows, 3, n, k). The kernels fill in its rates."""
    neurons = np.zeros((shape[0], NEURON_PARAMETER_COUNT, shape[-1]))
    neurons[:, NEURON_COUNT] = 1 if counts is None else counts[:, 0, 0]
    offset_rate = np.zeros(shape[0])
    return create_field_parameters(
        network, neurons, log_mask, offset_rate=offset_rate, logit_offset=logit_offset
    )
