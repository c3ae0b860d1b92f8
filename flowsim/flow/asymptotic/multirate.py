"""A multirate method in the clock σ = ln ‖θ‖.

In one macro step the fast neurons take several micro steps. Then the slow neurons move once, by the
residual integrated over those, and a frame is taken. The loss gives the time: d(1/L)/dt = ‖F‖²
implies ln t = q − ln ‖F‖², where q = −ln L.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchState, create_frame
from flowsim.flow.asymptotic.control import (
    MIN_TIME_FACTOR,
    ControlParameters,
    MacroLimits,
    MacroProgress,
    has_underflowed,
    infer_log_time,
)
from flowsim.flow.asymptotic.macro_step import FastNeurons, MacroConstants, MacroStep, MicroStepper
from flowsim.flow.asymptotic.partition import (
    estimate_jacobian_fractions,
    get_slow_update_limits,
    remove_fast_neurons,
    select_fast_count,
    select_fast_neurons,
    update_slow_neurons,
)
from flowsim.flow.metrics import MetricsEvaluator
from flowsim.flow.neuron_subset import NeuronSubset
from flowsim.flow.tolerances import Tolerances
from flowsim.measures.norms import compute_neuron_norms, sum_squared_norms
from flowsim.models.counts import absorb_counts, compute_neuron_gradient
from flowsim.models.network import LOSS_WIDTH, Network
from flowsim.solvers.base import column
from flowsim.solvers.controller import ControllerState, create_controller
from flowsim.solvers.spectral_radius import create_initial_eigenvector
from flowsim.support.arrays import Array, dot_rows, namespace, to_host
from flowsim.support.trees import select_rows

_MAX_FIRST_STEP = 0.01
_MAX_FIRST_RISE = 0.03  # of ln q, over the degree
# The cap's error in a neuron's direction, over the angle to the companion. It would be 1/7 if the
# error fell like 1/cap, but it hardly falls where the fast neurons leave ties among the gaps. The
# largest ratio measured is 1.6.
_COMPANION_SAFETY_FACTOR = 3.0
_MAX_LOG_MARGIN_RISE = 0.12  # relative, of ln q in one macro step, since that ends in a frame
# A macro step also ends once it has cost this many times what ending it does. That is so many
# evaluations at full width, and the interpreter's overhead as a number of multiplications.
_AMORTISATION_FACTOR = 10
_CLOSING_EVALUATIONS = 10
_CLOSING_OVERHEAD = 2e7


class MultirateState(NamedTuple):
    """Arrays have shape (runs,) unless stated."""

    growth_rate: np.ndarray  # (runs, m): each neuron's d ln r / dσ in the last step
    path_length: np.ndarray  # (runs, m): in units of the neuron's own norm
    fast_count: np.ndarray
    log_scale: np.ndarray  # ln c
    companion_log_scale: np.ndarray
    companion_difference: Array  # (runs, 3, n, m): the companion's weights less the primary's
    eigenvector: Array  # (runs, 3, n, m): an estimate of the stiffest direction
    controller: ControllerState
    margin_rate: np.ndarray  # d ln q / d pσ, which tends to 1
    slow_speed: np.ndarray  # the largest relative change of a slow neuron, per unit of σ
    sensitivity: np.ndarray  # the relative change of q over that of the weights, at worst
    squared_norm: np.ndarray  # of the fast partition to whose σ the rates refer; 0 if unknown
    spectral_radius: np.ndarray


class _Partition(NamedTuple):
    fast: NeuronSubset
    slow_weights: Array  # (runs, 3, n, m), zero for the fast neurons


def create_default_multirate_state(weights: Array) -> MultirateState:
    """Return a state for `weights` (runs, 3, n, m) in which nothing has been measured yet."""
    run_count = len(weights)
    zeros = np.zeros(run_count)
    ones = np.ones(run_count)
    neuron_zeros = np.zeros((run_count, weights.shape[-1]))
    return MultirateState(
        growth_rate=neuron_zeros,
        path_length=neuron_zeros,
        fast_count=np.full(run_count, weights.shape[-1]),
        log_scale=zeros,
        companion_log_scale=zeros,
        companion_difference=namespace(weights).zeros_like(weights),
        eigenvector=create_initial_eigenvector(weights),
        controller=create_controller(_MAX_FIRST_STEP * ones),
        margin_rate=ones,
        slow_speed=math.inf * ones,
        sensitivity=ones,
        squared_norm=zeros,
        spectral_radius=zeros,
    )


def estimate_share_error(
    state: MultirateState, tolerances: Tolerances, weights: Array, shares: np.ndarray
) -> np.ndarray:
    """Return an estimate (runs, m) of the numerical error of `shares` (runs, m, classes).

    A share is the cos² of an angle, so a rotation by α changes it by at most 2α√(s(1 − s)) + α².
    """
    primary, companion = (
        solution / (compute_neuron_norms(solution) + 1e-300)[:, None, None]
        for solution in (weights, weights + state.companion_difference)
    )
    angle = tolerances.angle_error_rate * np.sqrt(state.path_length)
    angle += _COMPANION_SAFETY_FACTOR * to_host(compute_neuron_norms(primary - companion))
    max_share = shares.max(axis=2).clip(0.5, 1)
    return angle * (2 * np.sqrt(max_share * (1 - max_share)) + angle)


class MultirateIntegrator:
    def __init__(
        self, network: Network, metrics: MetricsEvaluator, tolerances: Tolerances, pair_count: int
    ) -> None:
        """`network` has the true loss, and `pair_count` is the number of training pairs."""
        self._network = network.replace_loss(network.loss.asymptotic_form)
        self._degree = network.degree or 0
        self._metrics = metrics
        self._tolerances = tolerances
        parameters = ControlParameters(
            float(tolerances.log_loss_cap),
            float(tolerances.micro_step_tolerance),
            float(tolerances.max_micro_step),
            float(tolerances.end_time_tolerance),
            float(self._degree),
        )
        self._micro_stepper = MicroStepper(network, parameters, pair_count)

    def create_state(self, batch: BatchState, spectral_radius: np.ndarray) -> MultirateState:
        """Return the state for a `batch` whose frames are current and whose y is θ.

        `spectral_radius` (runs,) is that of the flow in the clock ln t.
        """
        y = batch.y
        constants = batch.constants
        tolerances = self._tolerances
        negative_log_loss = -batch.frame.log_loss
        caps = np.column_stack(tolerances.get_caps(batch.time))
        log_scales = np.maximum(0.0, np.log(negative_log_loss[:, None] / caps) / self._degree)
        capped = y / column(np.exp(log_scales[:, 0]), y)
        gradient = compute_neuron_gradient(
            self._network, capped, constants.counts, constants.log_mask
        ).gradient
        counted = gradient if constants.counts is None else gradient * constants.counts
        overlap = to_host(dot_rows(counted, y))[:, 0]
        squared_norm = sum_squared_norms(batch.frame.norms, constants.host_counts)
        # This is huge in a wide network that has fitted the table while hardly moving.
        margin_rate = to_host(dot_rows(counted, gradient))[:, 0] / overlap * squared_norm / overlap
        clock_ratio = self._degree * np.minimum(negative_log_loss, caps[:, 0]) * margin_rate
        return create_default_multirate_state(y)._replace(
            fast_count=self._select_fast_count(batch, np.ones(len(y))),
            log_scale=log_scales[:, 0],
            companion_log_scale=log_scales[:, 1],
            controller=create_controller(
                np.minimum(_MAX_FIRST_STEP, _MAX_FIRST_RISE / margin_rate)
            ),
            margin_rate=margin_rate,
            sensitivity=np.sqrt(margin_rate),
            squared_norm=squared_norm,
            spectral_radius=spectral_radius * clock_ratio,
        )

    def check_float32(self, batch: BatchState) -> np.ndarray:
        """Return which runs (runs,) may evaluate the field of their next macro step in float32."""
        tolerances = self._tolerances
        # At degree 2 even a neuron below float32's range keeps moving.
        if self._degree == 2 or not tolerances.allows_float32(self._network):
            return np.zeros(batch.run_count, bool)
        state = batch.state.multirate
        cap = np.minimum(tolerances.get_caps(batch.time)[0], -batch.frame.log_loss)
        return tolerances.check_float32_cap(cap * state.sensitivity, state.spectral_radius / cap)

    def step(self, batch: BatchState) -> BatchState:
        """Take one macro step. Either all runs of `batch` have slow neurons, or none has."""
        assert batch.key
        network = self._network.as_float32 if batch.key.use_float32 else self._network
        macro, partition = self._open_macro_step(batch)
        macro = self._micro_stepper.run_macro_step(network, macro)
        step_count = macro.progress.step_count.astype(int)
        counters = batch.counters.add_steps(
            "tail", macro.evaluations, step_count, macro.attempt_count - step_count
        )
        batch = batch._replace(counters=counters)
        batch = select_rows(step_count > 0, self._close_macro_step(batch, macro, partition), batch)
        return batch.terminate_underflowed(
            has_underflowed(macro.progress, macro.controller), macro.error_ratio
        )

    def _select_fast_count(self, batch: BatchState, stiffness: np.ndarray) -> np.ndarray:
        return select_fast_count(
            self._network,
            batch.frame.norms,
            batch.constants.host_counts,
            stiffness,
            self._tolerances.micro_step_tolerance,
        )

    def _open_macro_step(self, batch: BatchState) -> tuple[MacroStep, _Partition | None]:
        state: MultirateState = batch.state.multirate
        constants = batch.constants
        xp = namespace(batch.y)
        run_count, width = batch.frame.norms.shape
        zeros = np.zeros(run_count)
        integer_zeros = np.zeros(run_count, int)
        partition = None
        offset = None
        slow_fraction = zeros
        if state.fast_count[0] < width:
            is_fast = select_fast_neurons(batch.frame.norms, state.fast_count)
            slow_weights = remove_fast_neurons(batch.y, is_fast)
            partition = _Partition(NeuronSubset.from_mask(is_fast), slow_weights)
            offset = self._network.compute_logits(absorb_counts(slow_weights, constants.counts))
            fractions = estimate_jacobian_fractions(
                self._network, batch.frame.norms, constants.host_counts
            )
            slow_fraction = np.vecdot(fractions, ~is_fast)

        def gather(whole: Any, padding: float = 0) -> Any:
            return (
                partition.fast.gather(whole, padding) if partition and whole is not None else whole
            )

        def duplicate_rows(array: Array | None) -> Array | None:
            return None if array is None else xp.concatenate([array[:, None]] * 2, 1)

        weights = gather(batch.y)
        companion = weights + gather(state.companion_difference)
        norms = gather(batch.frame.norms)
        host_counts = gather(constants.host_counts, 1)
        offset = duplicate_rows(offset)
        # σ advances at a rate proportional to 1/‖θ‖², and this partition may have other neurons.
        squared_norm = sum_squared_norms(norms, host_counts)
        clock_ratio = np.where(state.squared_norm > 0, squared_norm / state.squared_norm, 1.0)
        negative_log_loss = -batch.frame.log_loss
        neurons = FastNeurons(
            weights=xp.concatenate([weights[:, None], companion[:, None]], 1),
            integrated_residual=None if offset is None else xp.zeros_like(offset),
            norms=norms,
            growth_rate=gather(state.growth_rate) * clock_ratio[:, None],
            path_length=gather(state.path_length),
        )
        progress = MacroProgress(
            time=batch.time,
            negative_log_loss=negative_log_loss,
            squared_norm=squared_norm,
            margin_rate=state.margin_rate * clock_ratio,
            sensitivity=state.sensitivity,
            spectral_radius=state.spectral_radius * clock_ratio,
            log_scale=state.log_scale,
            companion_log_scale=np.maximum(state.companion_log_scale, state.log_scale),
            elapsed=zeros,
            stiffness=zeros,
            stiffness_sum=zeros,
            rotation=zeros,
            step_count=zeros,
        )
        closing_cost = (
            _CLOSING_EVALUATIONS * (width + LOSS_WIDTH) + _CLOSING_OVERHEAD / self._network.order**3
        )
        limits = MacroLimits(
            batch.end_time,
            _AMORTISATION_FACTOR * closing_cost / (state.fast_count + LOSS_WIDTH),
            negative_log_loss ** (1 + _MAX_LOG_MARGIN_RISE),
            *get_slow_update_limits(
                state.slow_speed * clock_ratio if partition else zeros,
                slow_fraction,
                self._tolerances.micro_step_tolerance,
            ),
        )
        log_mask = duplicate_rows(constants.log_mask)
        counts = duplicate_rows(gather(constants.counts, 1))
        controller = ControllerState(
            state.controller.step_size / clock_ratio,
            state.controller.ideal_step_size / clock_ratio,
            state.controller.was_rejected,
        )
        macro = MacroStep(
            neurons,
            progress,
            MacroConstants(offset, log_mask, counts, host_counts),
            limits,
            duplicate_rows(gather(state.eigenvector)),
            controller,
            evaluations=integer_zeros,
            attempt_count=integer_zeros,
            error_ratio=zeros,
        )
        return macro, partition

    def _close_macro_step(
        self, batch: BatchState, macro: MacroStep, partition: _Partition | None
    ) -> BatchState:
        """Move the slow neurons, merge the two partitions, and take a frame."""
        state: MultirateState = batch.state.multirate
        neurons = macro.neurons
        progress = macro.progress
        old_norms = batch.frame.norms + 1e-300
        y = neurons.weights[:, 0]
        difference = neurons.weights[:, 1] - y
        eigenvector = macro.eigenvector[:, 0]
        path_length = neurons.path_length
        growth_rate = neurons.growth_rate
        slow_speed = state.slow_speed
        counters = batch.counters
        if partition:
            fast = partition.fast
            update = update_slow_neurons(
                self._network,
                partition.slow_weights,
                batch.frame.norms,
                neurons.integrated_residual,
                self._tolerances.micro_step_tolerance,
            )
            relative_change = to_host(compute_neuron_norms(update.change)) / old_norms
            slow_speed = relative_change.max(axis=1) / progress.elapsed
            path_length = fast.scatter(state.path_length + relative_change, path_length, True)
            y = fast.scatter(batch.y + update.change, y, True)
            if update.companion_change is None:
                difference = fast.scatter(state.companion_difference, difference)
            else:
                whole_difference = state.companion_difference + update.companion_change
                difference = fast.scatter(whole_difference, difference, True)
            eigenvector = fast.scatter(namespace(y).zeros_like(y), eigenvector, True)
            counters = counters.add_evaluations(update.evaluations)
        variables = self._metrics(y, batch.constants.log_mask, batch.constants.counts)
        if partition:
            slow_rate = (
                np.log((variables["norms"] + 1e-300) / old_norms) / progress.elapsed[:, None]
            )
            growth_rate = partition.fast.scatter(slow_rate, growth_rate, True)

        time = infer_log_time(
            self._degree, -variables["log_loss"], progress.squared_norm, progress.margin_rate
        )
        time = np.maximum(time, batch.time * MIN_TIME_FACTOR)
        earliest_end = batch.end_time * (1 - self._tolerances.end_time_tolerance)
        time = np.where(np.maximum(time, progress.time) > earliest_end, batch.end_time, time)
        batch = batch._replace(
            time=time, y=y, frame=create_frame(time, variables), counters=counters
        )
        state = MultirateState(
            growth_rate=growth_rate,
            path_length=path_length,
            fast_count=self._select_fast_count(batch, progress.stiffness),
            log_scale=progress.log_scale,
            companion_log_scale=progress.companion_log_scale,
            companion_difference=difference,
            eigenvector=eigenvector,
            controller=macro.controller,
            margin_rate=progress.margin_rate,
            slow_speed=slow_speed,
            sensitivity=progress.sensitivity,
            squared_norm=progress.squared_norm,
            spectral_radius=progress.spectral_radius,
        )
        return batch.replace_state(multirate=state)
