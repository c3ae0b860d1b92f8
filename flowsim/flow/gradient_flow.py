"""The exact gradient flow, and the transitions between its three phases.

A run starts in the ODE phase. If it has a frozen limit, it enters the multirate phase at
−ln L = 300, and the limit phase once its stopping rule holds.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchKey, BatchState, FrameBatch
from flowsim.engine.status import Status
from flowsim.flow.asymptotic.bounds import bound_share_change, check_stopping_rule
from flowsim.flow.asymptotic.limit import (
    LimitOutcome,
    LimitSolver,
    LimitState,
    restore_limit_state,
    trim_padding,
)
from flowsim.flow.asymptotic.multirate import (
    MultirateIntegrator,
    MultirateState,
    create_default_multirate_state,
    estimate_share_error,
)
from flowsim.flow.asymptotic.share_ranges import compute_share_ranges
from flowsim.flow.dynamics import TRAINING_SETTINGS, Dynamics, RunHistory, is_stationary
from flowsim.flow.edit_scaling import measure_path_since_edit
from flowsim.flow.ode_phase import OdePhase
from flowsim.flow.scaling import to_polar
from flowsim.flow.stored_state import apply_stored
from flowsim.flow.tolerances import ASYMPTOTIC_START, Tolerances
from flowsim.support.arrays import Array, copy_array
from flowsim.support.trees import split_rows

# Up to this width a network may barely fit the table. That takes many evaluations of few neurons,
# as does a weighted sample, so both get a larger default budget.
_NARROW_WIDTH = 4
_LARGE_BUDGET_FACTOR = 10
_MIN_PADDED_WIDTH = 32  # runs share a batch if their stepped widths round up to one power of two


class AsymptoticState(NamedTuple):
    multirate: MultirateState
    limit: LimitState | None = None


class GradientFlow(OdePhase):
    SETTINGS = (*TRAINING_SETTINGS, "solver", "tolerance", "sample", "counts")

    @property
    def default_budget(self) -> float:  # type: ignore[override]
        is_narrow = self.settings.width <= _NARROW_WIDTH and self.has_frozen_limit
        factor = _LARGE_BUDGET_FACTOR if self.settings.sample or is_narrow else 1
        return factor * Dynamics.default_budget

    @cached_property
    def _multirate_integrator(self) -> MultirateIntegrator:
        return MultirateIntegrator(self.network, self.metrics, self.tolerances, self.pair_count)

    @cached_property
    def _limit_solver(self) -> LimitSolver:
        return LimitSolver(self.network, self.settings.group, self.tolerances)

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        if "multirate" not in stored:
            return super().create_state(batch, stored, initial_weights)
        multirate = apply_stored(create_default_multirate_state(batch.y), stored["multirate"])
        is_in_limit_phase = "limit" in stored and self.settings.log_horizon == math.inf
        limit = restore_limit_state(stored["limit"]) if is_in_limit_phase else None
        return batch._replace(state=AsymptoticState(multirate, limit))

    def prune_state(self, batch: BatchState) -> BatchState:
        if not _is_asymptotic(batch):
            return super().prune_state(batch)
        limit = batch.state.limit
        return batch.replace_state(limit=trim_padding(limit)) if limit else batch

    def advance(
        self, batch: BatchState, pause_time: np.ndarray | None
    ) -> tuple[BatchState, FrameBatch | None]:
        return (
            (self.step(batch), None)
            if _is_asymptotic(batch)
            else super().advance(batch, pause_time)
        )

    def step(self, batch: BatchState) -> BatchState:
        if not _is_asymptotic(batch):
            return super().step(batch)
        return (self._limit_solver if batch.state.limit else self._multirate_integrator).step(batch)

    def check_termination(self, batch: BatchState) -> BatchState:
        if not _is_asymptotic(batch):
            return super().check_termination(batch)
        if limit := batch.state.limit:
            return batch.terminate(
                limit.outcome != LimitOutcome.RUNNING, Status.LIMIT, limit.outcome
            )
        return batch

    def split_batch(self, batch: BatchState) -> list[BatchState]:
        if _is_asymptotic(batch):
            return self._split_asymptotic_batch(batch)
        if not self.has_asymptotic_phase:
            return super().split_batch(batch)
        frame = self.get_solver_frame(batch)
        parts = []
        is_ready = (frame.log_loss < -ASYMPTOTIC_START) & (frame.time == batch.time)
        for is_entering, rows in split_rows(batch, is_ready):
            if is_entering:
                parts += self._split_asymptotic_batch(self._enter_multirate_phase(rows))
            else:
                parts += super().split_batch(rows)
        return parts

    def _enter_multirate_phase(self, batch: BatchState) -> BatchState:
        state = batch.state
        # The copy releases the solver's history, of which y is a view.
        batch = batch._replace(y=copy_array(self.get_weights(batch)))
        multirate = self._multirate_integrator.create_state(batch, state.solver.spectrum.radius)
        if state.edit_scaling:
            path_length = measure_path_since_edit(state.edit_scaling, batch.y)
            multirate = multirate._replace(path_length=path_length)
        return batch._replace(state=AsymptoticState(multirate))

    def _split_asymptotic_batch(self, batch: BatchState) -> list[BatchState]:
        if limit := batch.state.limit:
            counts = 1 + np.count_nonzero(limit.neuron_index[:, 1:], axis=1)
            return _assign_keys(batch, "limit", counts, self._limit_solver.check_float32(limit))
        threshold = self.tolerances.frozen_threshold
        is_stopped = check_stopping_rule(batch, self.network, self.pair_count, threshold)
        parts = []
        for is_entering, rows in split_rows(batch, is_stopped):
            if is_entering:
                is_growing = self._bound_share_change(rows) > threshold
                limit = self._limit_solver.create_state(rows, is_growing)
                parts += self._split_asymptotic_batch(rows.replace_state(limit=limit))
            else:
                counts = rows.state.multirate.fast_count
                parts += _assign_keys(
                    rows, "multirate", counts, self._multirate_integrator.check_float32(rows)
                )
        return parts

    def release_history(self, batch: BatchState) -> BatchState:
        return batch if _is_asymptotic(batch) else super().release_history(batch)

    def needs_frame(self, batch: BatchState) -> np.ndarray:
        """A macro step takes its own frame."""
        return super().needs_frame(batch) & (not _is_asymptotic(batch))

    def get_weights(self, batch: BatchState) -> Array:
        return batch.y if _is_asymptotic(batch) else super().get_weights(batch)

    def _bound_share_change(self, batch: BatchState) -> np.ndarray:
        return bound_share_change(batch, self.get_weights(batch), self.network, self.pair_count)

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        if _is_asymptotic(batch):
            loosest = Tolerances(history.loosest_tolerance, self.network.is_nonsmooth)
            shares = batch.frame.variables["shares"]
            error = estimate_share_error(batch.state.multirate, loosest, batch.y, shares)
            error += loosest.estimate_share_error(history.log_time)[:, None]
            variables = self.decay.classify_neurons(batch, to_polar(batch.y)[1], history)
            variables["share_error"] = error
        else:
            variables = super().compute_neuron_variables(batch, history)
        if self.has_frozen_limit:
            is_growing = self._bound_share_change(batch) > self.tolerances.frozen_threshold
            variables["growing"] = is_growing & ~is_stationary(batch)[:, None]
        return variables

    def summarise_run(
        self, batch: BatchState, variables: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        statistics: dict[str, Any] = {}
        if _is_asymptotic(batch) and batch.state.multirate.log_scale[0] > 0:
            statistics["held_level"] = self.tolerances.log_loss_cap
        if batch.status[0] == Status.LIMIT:
            limit = batch.state.limit
            statistics["limit_margin"] = float(limit.margin[0]) if limit.margin[0] > 0 else None
            variables = variables | compute_share_ranges(
                limit,
                batch.frame.variables["shares"][0],
                variables["share_error"],
                self._bound_share_change(batch)[0],
            )
        return variables | {"share_error": variables["share_error"].clip(0, 1)}, statistics


def _is_asymptotic(batch: BatchState) -> bool:
    return type(batch.state) is AsymptoticState


def _assign_keys(
    batch: BatchState, phase: str, neuron_counts: np.ndarray, use_float32: np.ndarray
) -> list[BatchState]:
    """Split `batch` by precision, and by the stepped neuron count rounded up to a power of 2."""
    width = batch.y.shape[-1]
    padded = 1 << np.frexp(np.maximum(neuron_counts, _MIN_PADDED_WIDTH) - 1)[1].astype(int)
    # The full width has its own key, because it means that there are no slow neurons.
    padded = np.where(neuron_counts == width, width, np.minimum(padded, width - 1))
    return [
        rows._replace(key=BatchKey(label // 2, phase, bool(label % 2)))
        for label, rows in split_rows(batch, 2 * padded + use_float32)
    ]
