"""Following the growing neurons to their limit, once all the others have frozen.

They can drift until ln t is far beyond float64. But the others no longer affect them, and only
their direction matters. So a copy of them continues by the equations of `field`, at a constant
norm, until `optimality` finds a local maximum of the margin. The companion solution does the same
at its lower cap. The run itself stays at its last frame. All of this is on the host.
"""

import math
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.flow.asymptotic.control import MAX_STIFFNESS, MIN_TREND, TARGET_ERROR_RATIO
from flowsim.flow.asymptotic.field import FastPartition, StepPlan, take_fast_step
from flowsim.flow.asymptotic.optimality import MAX_WEIGHTS, check_second_order
from flowsim.flow.neuron_subset import NeuronSubset
from flowsim.flow.tolerances import DEFAULT_TOLERANCE, Tolerances
from flowsim.groups import Group
from flowsim.measures.norms import compute_max_relative_change, compute_neuron_norms
from flowsim.measures.purity import compute_shares_and_norms
from flowsim.models.network import Network
from flowsim.solvers.chebyshev import ERROR_ORDER
from flowsim.solvers.controller import ControllerState, adapt_step_size, create_controller
from flowsim.solvers.spectral_radius import create_initial_eigenvector
from flowsim.support.arrays import to_host
from flowsim.support.trees import (
    concatenate_rows,
    iterate_rows,
    put_rows,
    select_rows,
    take_rows,
    update_rows,
)

_MAX_EVALUATIONS = 150_000  # at the default tolerance. Most runs up to order 24 need fewer.
_MAX_EVALUATIONS_EXPONENT = 0.375  # of the default tolerance over the run's
_FIRST_STEP = 0.04
_MAX_STEP = 20.0
_MAX_STEP_FACTOR = 2.0
_STEPS_PER_CALL = 10  # between two checks of the run's budgets
_TOLERANCE_FACTOR = 2.0  # on that of a micro step
_MAX_RELATIVE_STIFFNESS = 70  # ρ over the cap. Above it the margin is thin, and steps are tighter.
_PRUNE_THRESHOLD = 3e-4  # of the largest norm: a neuron below it has stopped growing and rotating
# In units of 1/cap, the size of the cap's effects: the speed below which a solution has converged,
# and the rate within which a direction is flat.
_SPEED_TOLERANCE = 1.0
_FLAT_RATE = 12.0
# The cap can create a shallow maximum where the margin has none, so the test is repeated at a cap
# this many times as high.
_CAP_FACTOR = 5
_MAX_FLAT_SHARE_CHANGE = 0.02  # a neuron whose shares can drift more has unknown shares
_FLAT_FAMILY_SPEED = 1e-6  # a solution this slow is in a flat family, and not crossing a plateau
_SADDLE_PERTURBATION = 0.02  # relative to the largest norm


class LimitOutcome(IntEnum):
    """Run files store these values."""

    RUNNING = 0
    STRICT_MAXIMUM = 1
    FLAT_MAXIMUM = 2
    NOT_CONVERGED = 3
    NOT_TESTABLE = 4
    WEIGHTED = 5


class LimitTrajectory(NamedTuple):
    """The growing neurons at one cap. Those that have stopped growing, and padding, are zero."""

    weights: np.ndarray  # (runs, 3, n, k)
    shares: np.ndarray  # (runs, k, classes); the last ones, for a neuron that has stopped
    min_shares: np.ndarray  # so far
    max_shares: np.ndarray
    eigenvector: np.ndarray  # like `weights`
    growth_rate: np.ndarray  # (runs, k)
    controller: ControllerState
    speed: np.ndarray  # (runs,): of the fastest neuron, relative to its norm
    clock: np.ndarray  # (runs,): σ


class LimitState(NamedTuple):
    """Arrays have shape (runs,) unless stated."""

    neuron_index: np.ndarray  # (runs, k): the growing neurons in ascending order, padded with 0
    primary: LimitTrajectory
    companion: LimitTrajectory
    share_uncertainty: np.ndarray  # (runs, k): how far a share may still change; 1 if unknown
    margin: np.ndarray  # the limit of margin / ‖θ‖ᵖ; NaN until it is known
    evaluations: np.ndarray
    next_test_clock: np.ndarray  # the primary's σ before which there is no second-order test
    cap_factor: np.ndarray  # on the primary's cap
    stiffness: np.ndarray  # ρ over the cap, at the run's last frame
    outcome: np.ndarray  # `LimitOutcome` values


class _ActiveTrajectories(NamedTuple):
    """The primary and companion trajectories that are moving, as rows of one batch."""

    trajectory: LimitTrajectory
    log_mask: np.ndarray | None
    tolerance: np.ndarray
    speed_tolerance: np.ndarray
    min_clock: np.ndarray
    evaluations: np.ndarray
    attempt_count: np.ndarray


def restore_limit_state(stored: dict[str, Any]) -> LimitState:
    """Return the state with the arrays of the nested dictionary `stored`."""
    trajectories: dict[str, Any] = {
        name: LimitTrajectory(
            **stored[name] | {"controller": ControllerState(**stored[name]["controller"])}
        )
        for name in ("primary", "companion")
    }
    return LimitState(**stored | trajectories)


def trim_padding(state: LimitState) -> LimitState:
    """Return the `state` of one run without the padding that batching added."""
    count = 1 + np.count_nonzero(state.neuron_index[0, 1:])

    def trim(trajectory: LimitTrajectory) -> LimitTrajectory:
        return trajectory._replace(
            weights=trajectory.weights[..., :count],
            shares=trajectory.shares[:, :count],
            min_shares=trajectory.min_shares[:, :count],
            max_shares=trajectory.max_shares[:, :count],
            eigenvector=trajectory.eigenvector[..., :count],
            growth_rate=trajectory.growth_rate[:, :count],
        )

    return state._replace(
        neuron_index=state.neuron_index[:, :count],
        primary=trim(state.primary),
        companion=trim(state.companion),
        share_uncertainty=state.share_uncertainty[:, :count],
    )


class LimitSolver:
    def __init__(self, network: Network, group: Group, tolerances: Tolerances) -> None:
        self._network = network.replace_loss(network.loss.asymptotic_form)
        self._degree = network.degree or 0
        self._group = group
        self._tolerances = tolerances
        self._primary_cap, self._companion_cap = tolerances.limit_caps
        tightness = DEFAULT_TOLERANCE / tolerances.tolerance
        self._max_evaluations = _MAX_EVALUATIONS * tightness**_MAX_EVALUATIONS_EXPONENT

    def create_state(self, batch: BatchState, is_growing: np.ndarray) -> LimitState:
        """Return the state for the neurons `is_growing` (runs, m) of a multirate `batch`."""
        multirate = batch.state.multirate
        tolerances = self._tolerances
        run_count, width = is_growing.shape
        growing = NeuronSubset.from_mask(is_growing)
        log_mask = to_host(batch.constants.log_mask)
        primary = to_host(growing.gather(batch.y))
        companion = primary + to_host(growing.gather(multirate.companion_difference))
        outcome = np.full(run_count, LimitOutcome.RUNNING.value)
        is_too_large = 3 * self._network.order * is_growing.sum(axis=1) > MAX_WEIGHTS
        outcome[is_too_large | (not self._network.architecture.curvatures)] = (
            LimitOutcome.NOT_TESTABLE
        )
        if (counts := batch.constants.host_counts) is not None:
            outcome[(is_growing & (counts > 1)).any(axis=1)] = LimitOutcome.WEIGHTED
        cap, _ = tolerances.get_caps(batch.time)
        return LimitState(
            neuron_index=growing.gather(np.tile(np.arange(width), (run_count, 1))),
            primary=self._create_trajectory(primary, self._primary_cap, log_mask),
            companion=self._create_trajectory(companion, self._companion_cap, log_mask),
            share_uncertainty=np.ones((run_count, growing.width)),
            margin=np.full(run_count, math.nan),
            evaluations=np.zeros(run_count, int),
            next_test_clock=np.zeros(run_count),
            cap_factor=np.ones(run_count),
            stiffness=multirate.spectral_radius / cap,
            outcome=outcome,
        )

    def check_float32(self, state: LimitState) -> np.ndarray:
        """Return which runs (runs,) may evaluate the field of their next steps in float32."""
        is_allowed = self._tolerances.check_float32_cap(
            state.cap_factor * self._primary_cap, state.stiffness
        )
        return is_allowed & self._tolerances.allows_float32(self._network)

    def step(self, batch: BatchState) -> BatchState:
        """Take a few steps of each moving trajectory, and test the runs in which none is moving."""
        assert batch.key
        previous: LimitState = batch.state.limit
        log_mask = to_host(batch.constants.log_mask)
        network = self._network.as_float32 if batch.key.use_float32 else self._network
        state, step_count = self._advance_trajectories(previous, network, log_mask)
        is_running = state.outcome == LimitOutcome.RUNNING
        is_moving = self._check_moving(state).any(axis=0)
        is_exhausted = is_moving & (state.evaluations > self._max_evaluations)
        state = state._replace(
            outcome=np.where(is_exhausted, LimitOutcome.NOT_CONVERGED, state.outcome)
        )
        is_due = is_running & ~is_moving
        if is_due.any():
            tested = [
                self._test_optimality(take_rows(state, index), take_rows(log_mask, index))
                for index in np.flatnonzero(is_due)[:, None]
            ]
            state = put_rows(state, is_due, concatenate_rows(tested, [1] * len(tested)))
        evaluations = state.evaluations - previous.evaluations
        counters = batch.counters.add_steps("settling", evaluations, step_count + is_due)
        return batch._replace(counters=counters).replace_state(limit=state)

    def _create_trajectory(
        self, weights: np.ndarray, cap: float, log_mask: np.ndarray | None
    ) -> LimitTrajectory:
        run_count = len(weights)
        shares, norms = compute_shares_and_norms(weights, self._group)
        weights = self._scale_to_cap(
            weights / norms.max(axis=1)[:, None, None, None], cap, log_mask
        )
        return LimitTrajectory(
            weights=weights,
            shares=shares,
            min_shares=shares,
            max_shares=shares,
            eigenvector=create_initial_eigenvector(weights) * (norms > 0)[:, None, None],
            growth_rate=np.ones(norms.shape),
            controller=create_controller(np.full(run_count, _FIRST_STEP)),
            speed=np.full(run_count, math.inf),
            clock=np.zeros(run_count),
        )

    def _scale_to_cap(
        self, weights: np.ndarray, cap: Any, log_mask: np.ndarray | None
    ) -> np.ndarray:
        """Return `weights` (runs, 3, n, k) at the norm that makes their margin `cap`."""
        margin = self._network.compute_gradient(weights, log_mask).lift[:, 0]
        return weights * (abs(cap / margin) ** (1 / self._degree))[:, None, None, None]

    def _get_speed_tolerances(self, state: LimitState) -> np.ndarray:
        """Return those (2, runs) of the primary and the companion."""
        companion_caps = np.full(len(state.cap_factor), self._companion_cap)
        return _SPEED_TOLERANCE / np.array([state.cap_factor * self._primary_cap, companion_caps])

    def _check_moving(self, state: LimitState) -> np.ndarray:
        """Return whether the primary and the companion (2, runs) have more steps to take."""
        primary_tolerance, companion_tolerance = self._get_speed_tolerances(state)
        primary = _is_moving(state.primary, primary_tolerance, state.next_test_clock)
        companion = _is_moving(state.companion, companion_tolerance, 0.0)
        return np.array([primary, companion]) & (state.outcome == LimitOutcome.RUNNING)

    def _advance_trajectories(
        self, state: LimitState, network: Network, log_mask: np.ndarray | None
    ) -> tuple[LimitState, np.ndarray]:
        """Return the state after a few steps, and the number (runs,) of those."""
        run_count = len(state.outcome)
        zeros = np.zeros(2 * run_count, int)
        tolerance = _TOLERANCE_FACTOR * self._tolerances.micro_step_tolerance
        tolerances = tolerance / np.maximum(1, state.stiffness / _MAX_RELATIVE_STIFFNESS)
        active = _ActiveTrajectories(
            concatenate_rows([state.primary, state.companion], [run_count] * 2),
            concatenate_rows([log_mask] * 2, [run_count] * 2),
            np.tile(tolerances, 2),
            self._get_speed_tolerances(state).ravel(),
            np.concatenate([state.next_test_clock, np.zeros(run_count)]),
            zeros,
            zeros,
        )
        advance = partial(
            iterate_rows, step=partial(self._step_trajectories, network), is_finished=_is_finished
        )
        active = update_rows(active, self._check_moving(state).ravel(), advance)
        runs = np.arange(run_count)
        state = state._replace(
            primary=take_rows(active.trajectory, runs),
            companion=take_rows(active.trajectory, run_count + runs),
            evaluations=state.evaluations + active.evaluations.reshape(2, -1).sum(axis=0),
        )
        return state, active.attempt_count.reshape(2, -1).max(axis=0)

    def _step_trajectories(
        self, network: Network, active: _ActiveTrajectories
    ) -> _ActiveTrajectories:
        old = active.trajectory
        h = np.minimum(old.controller.step_size, _MAX_STEP)
        ones = np.ones(len(h))
        growth_rate = np.minimum(np.maximum(old.growth_rate, 0), 1)
        result = take_fast_step(
            network,
            FastPartition(old.weights, old.eigenvector, None, active.log_mask, None),
            StepPlan(h, growth_rate, self._degree * ones, 0 * ones, h, ones),
        )
        is_accepted, controller = adapt_step_size(
            old.controller,
            h,
            result.error / active.tolerance,
            ERROR_ORDER,
            TARGET_ERROR_RATIO,
            _MAX_STEP_FACTOR,
            MIN_TREND,
        )
        weights = result.weights / np.exp(h)[:, None, None, None]
        shares, norms = compute_shares_and_norms(weights, self._group)
        shares = np.where(norms[:, :, None] > 0, shares, old.shares)
        is_growing = (norms > _PRUNE_THRESHOLD * norms.max(axis=1, keepdims=True))[:, None, None]
        growth = (norms + 1e-300) / (compute_neuron_norms(old.weights) + 1e-300)
        stable_step_size = np.minimum(controller.step_size, MAX_STIFFNESS / result.spectral_radius)
        accepted = LimitTrajectory(
            weights=weights * is_growing,
            shares=shares,
            min_shares=np.minimum(old.min_shares, shares),
            max_shares=np.maximum(old.max_shares, shares),
            eigenvector=result.eigenvector * is_growing,
            growth_rate=1 + np.log(growth) / h[:, None],
            controller=controller._replace(step_size=stable_step_size),
            speed=compute_max_relative_change(weights - old.weights, weights) / h,
            clock=old.clock + h,
        )
        rejected = old._replace(eigenvector=result.eigenvector, controller=controller)
        return active._replace(
            trajectory=select_rows(is_accepted, accepted, rejected),
            evaluations=active.evaluations + result.evaluations,
            attempt_count=active.attempt_count + 1,
        )

    def _test_optimality(self, state: LimitState, log_mask: np.ndarray | None) -> LimitState:
        """Apply the second-order test to the `state` of one run, and act on the result."""
        primary = state.primary
        cap = float(state.cap_factor[0]) * self._primary_cap
        is_growing = compute_neuron_norms(primary.weights[0]) > 0
        x = np.ascontiguousarray(primary.weights[0][..., is_growing])
        result = check_second_order(
            self._network,
            self._group,
            x,
            None if log_mask is None else log_mask[0],
            _FLAT_RATE / cap,
        )
        state = state._replace(
            next_test_clock=1.5 * primary.clock + 10, evaluations=state.evaluations + x.size
        )
        if result is None:
            return state
        if result.escape_direction is not None:
            # Nothing tells to which side the exact flow leaves, so each solution takes one.
            perturbation = np.zeros_like(primary.weights)
            size = _SADDLE_PERTURBATION * compute_neuron_norms(x).max()
            perturbation[0][..., is_growing] = size * result.escape_direction
            ahead = self._scale_to_cap(primary.weights + perturbation, cap, log_mask)
            behind = self._scale_to_cap(
                primary.weights - perturbation, self._companion_cap, log_mask
            )
            return state._replace(
                primary=_restart_trajectory(primary, ahead, _FIRST_STEP / 10),
                companion=_restart_trajectory(state.companion, behind, _FIRST_STEP / 10),
            )
        is_undetermined = result.flat_share_change > _MAX_FLAT_SHARE_CHANGE
        if is_undetermined.any() and primary.speed[0] > _FLAT_FAMILY_SPEED:
            return state
        if state.cap_factor[0] == 1:
            weights = primary.weights * _CAP_FACTOR ** (1 / self._degree)
            return state._replace(
                primary=_restart_trajectory(primary, weights, _FIRST_STEP),
                cap_factor=np.full(1, float(_CAP_FACTOR)),
                next_test_clock=np.zeros(1),
            )
        uncertainty = np.zeros((1, len(is_growing)))
        uncertainty[0, is_growing] = np.where(
            is_undetermined, 1, 2 * result.newton_share_change + result.flat_share_change
        )
        outcome = (
            LimitOutcome.FLAT_MAXIMUM if is_undetermined.any() else LimitOutcome.STRICT_MAXIMUM
        )
        return state._replace(
            share_uncertainty=uncertainty,
            margin=np.array([result.margin]),
            outcome=np.array([outcome.value]),
        )


def _is_moving(
    trajectory: LimitTrajectory, speed_tolerance: np.ndarray, min_clock: np.ndarray | float
) -> np.ndarray:
    return (trajectory.speed > speed_tolerance) | (trajectory.clock < min_clock)


def _is_finished(active: _ActiveTrajectories) -> np.ndarray:
    is_moving = _is_moving(active.trajectory, active.speed_tolerance, active.min_clock)
    return ~is_moving | (active.attempt_count >= _STEPS_PER_CALL)


def _restart_trajectory(
    trajectory: LimitTrajectory, weights: np.ndarray, step_size: float
) -> LimitTrajectory:
    return trajectory._replace(
        weights=weights,
        speed=np.full(1, math.inf),
        controller=create_controller(np.full(1, step_size)),
    )
