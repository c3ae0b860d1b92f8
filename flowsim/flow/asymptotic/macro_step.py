"""The micro steps of the fast partition within one macro step, while the slow neurons are fixed."""

from functools import partial
from typing import NamedTuple

import numpy as np

from flowsim.flow.asymptotic.compiled_steps import take_compiled_micro_steps
from flowsim.flow.asymptotic.control import (
    DIVERGED_ERROR,
    ControlParameters,
    MacroLimits,
    MacroProgress,
    MicroMeasurements,
    accept_micro_step,
    is_macro_step_finished,
    judge_micro_step,
    measure_neuron,
    plan_micro_step,
)
from flowsim.flow.asymptotic.field import FastPartition, FastStep, StepPlan, take_fast_step
from flowsim.flow.cpu.field import THREAD_WORK, can_compile
from flowsim.flow.scaling import broadcast_neurons
from flowsim.measures.norms import compute_neuron_norms, sum_squared_norms
from flowsim.models.counts import absorb_counts
from flowsim.models.network import Network
from flowsim.solvers.controller import ControllerState
from flowsim.support.arrays import Array, namespace, to_host
from flowsim.support.trees import iterate_rows, map_arrays, select_rows

_TYPICAL_STAGE_COUNT = 30


class FastNeurons(NamedTuple):
    """What an accepted micro step changes. Axis 1 holds the primary and the companion."""

    weights: Array  # (runs, 2, 3, n, k)
    integrated_residual: Array | None  # (runs, 2, n, pairs)
    norms: np.ndarray  # (runs, k): of the primary solution, as are the next two
    growth_rate: np.ndarray  # see `MultirateState`
    path_length: np.ndarray


class MacroConstants(NamedTuple):
    logit_offset: Array | None  # (runs, 2, n, pairs): the slow neurons' logits
    log_mask: Array | None  # (runs, 2, pairs)
    counts: Array | None  # (runs, 2, 1, 1, k)
    host_counts: np.ndarray | None  # (runs, k)


class MacroStep(NamedTuple):
    neurons: FastNeurons
    progress: MacroProgress
    constants: MacroConstants
    limits: MacroLimits
    eigenvector: Array  # (runs, 2, 3, n, k)
    controller: ControllerState
    evaluations: np.ndarray  # (runs,), as are the next two
    attempt_count: np.ndarray
    error_ratio: np.ndarray  # of the last attempt


class MicroStepper:
    def __init__(self, network: Network, parameters: ControlParameters, pair_count: int) -> None:
        """`network` has the true loss, and `pair_count` is the number of training pairs."""
        self._network = network
        self._parameters = parameters
        self._pair_count = pair_count

    def run_macro_step(self, field_network: Network, macro: MacroStep) -> MacroStep:
        """Take micro steps with the field of `field_network` until each run's macro step ends."""
        weights = macro.neurons.weights[:, 0]
        # A long step is faster with its two solutions on two threads, and can then be interrupted.
        is_short = _TYPICAL_STAGE_COUNT * self._network.order**3 * weights.shape[-1] < THREAD_WORK
        if is_short and can_compile(self._network, weights, is_asymptotic=True):
            return take_compiled_micro_steps(field_network, macro, self._parameters)
        return iterate_rows(macro, partial(self._take_micro_step, field_network), self._is_finished)

    def _is_finished(self, macro: MacroStep) -> np.ndarray:
        return is_macro_step_finished(
            macro.progress, macro.controller, macro.evaluations, macro.limits, self._parameters
        )

    def _take_micro_step(self, field_network: Network, macro: MacroStep) -> MacroStep:
        parameters = self._parameters
        old = macro.neurons
        progress = macro.progress
        constants = macro.constants
        plan = plan_micro_step(
            progress, macro.controller.step_size, macro.limits.end_time, parameters
        )
        growth_rate = np.minimum(np.maximum(old.growth_rate, 0), plan.max_growth_rate[:, None])
        step_plan = StepPlan(
            plan.step_size.repeat(2),
            growth_rate.repeat(2, axis=0),
            plan.log_margin_rate.repeat(2),
            np.column_stack([progress.log_scale, progress.companion_log_scale]).ravel(),
            np.column_stack([plan.end_log_scale, plan.companion_end_log_scale]).ravel(),
            progress.sensitivity.repeat(2),
        )
        partition = FastPartition(
            old.weights,
            macro.eigenvector,
            constants.logit_offset,
            constants.log_mask,
            constants.counts,
        )
        result = take_fast_step(
            field_network, map_arrays(_merge_solution_axis, partition), step_plan
        )
        result = map_arrays(_split_solution_axis, result)

        primary = result.weights[:, 0]
        counts = constants.host_counts
        norms = to_host(compute_neuron_norms(primary))
        absolute_change = to_host(compute_neuron_norms(primary - old.weights[:, 0]))
        growth, change, squared_rotation, distance = measure_neuron(
            old.norms, norms, absolute_change
        )
        fractions = old.norms * norms if counts is None else counts * old.norms * norms
        fractions /= fractions.sum(axis=1, keepdims=True)
        measured = MicroMeasurements(
            error=result.error[:, 0],
            companion_error=result.error[:, 1],
            spectral_radius=result.spectral_radius[:, 0],
            negative_log_loss=-self._compute_log_loss(primary, constants),
            squared_norm=sum_squared_norms(norms, counts),
            max_change=change.max(axis=1),
            max_squared_rotation=squared_rotation.max(axis=1),
            mean_distance=np.vecdot(fractions, distance),
            mean_squared_distance=np.vecdot(fractions, distance**2),
        )
        is_accepted, error_ratio, controller = judge_micro_step(
            progress, macro.controller, plan, measured, macro.limits.end_time, parameters
        )
        weights, residual = _replace_diverged_companions(result, old.weights, growth)
        new = FastNeurons(
            weights,
            None if residual is None else old.integrated_residual + residual,
            norms,
            np.log(growth) / plan.step_size[:, None],
            old.path_length + change,
        )
        return MacroStep(
            select_rows(is_accepted, new, old),
            select_rows(
                is_accepted, accept_micro_step(progress, plan, measured, parameters), progress
            ),
            constants,
            macro.limits,
            result.eigenvector,
            controller,
            macro.evaluations + result.evaluations.sum(axis=1) + 1,
            macro.attempt_count + 1,
            error_ratio,
        )

    def _compute_log_loss(self, weights: Array, constants: MacroConstants) -> np.ndarray:
        """Return the true ln L (runs,) of the primary solution's fast `weights` and slow logits."""
        offset, log_mask, counts = (
            None if array is None else array[:, 0] for array in constants[:3]
        )
        _, losses, lift, _ = self._network.compute_gradient(
            absorb_counts(weights, counts), log_mask, offset
        )
        return np.log(to_host(losses).sum(axis=1) / self._pair_count) - to_host(lift)[:, 0]


def _replace_diverged_companions(
    result: FastStep, old_weights: Array, growth: np.ndarray
) -> tuple[Array, Array | None]:
    """Return the weights and residual. A diverged companion keeps its relative difference."""
    weights = result.weights
    residual = result.integrated_residual
    is_valid = result.error[:, 1] < DIVERGED_ERROR
    if is_valid.all():
        return weights, residual
    xp = namespace(weights)
    difference = (old_weights[:, 1] - old_weights[:, 0]) * broadcast_neurons(growth, weights)
    weights = select_rows(
        is_valid, weights, xp.stack([weights[:, 0], weights[:, 0] + difference], 1)
    )
    if residual is not None:
        residual = select_rows(is_valid, residual, xp.stack([residual[:, 0]] * 2, 1))
    return weights, residual


def _merge_solution_axis(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _split_solution_axis(array: Array) -> Array:
    return array.reshape(-1, 2, *array.shape[1:])
