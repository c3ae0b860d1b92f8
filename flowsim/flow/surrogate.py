"""The small-logit surrogate of He et al. (arXiv 2606.02993), in which the neurons decouple."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.engine.status import Status
from flowsim.flow.continuous import Continuous
from flowsim.flow.dynamics import RunHistory
from flowsim.flow.neuron_subset import NeuronSubset
from flowsim.measures.norms import compute_neuron_norms
from flowsim.models.network import Network
from flowsim.solvers.base import column
from flowsim.solvers.integrator import SolverState, create_solver_state
from flowsim.support.arrays import Array, namespace, to_device_of, to_host
from flowsim.support.errors import InputError
from flowsim.support.trees import split_rows

_GRADIENT_FACTOR = 10  # a neuron has converged at a gradient below this × tolerance × Ω
# The number of stepped neurons is the width times a power of this, so that runs can share batches.
_WIDTH_RATIO = 0.85


@dataclass(frozen=True)
class SurrogateField:
    """Each of u, v, w ascends Ω = mean of u(a) v(b) (w(ab) − mean w) on its own unit sphere.

    Ω is ⟨target, logits⟩ for the quadratic network with target = (one-hot − 1/n) / 2n². The terms
    in u² and v² cancel, because the target sums to zero over a and over b.
    """

    network: Network
    target: Array  # (1, answers, pairs)

    @classmethod
    def create(cls, network: Network, reference: Array) -> Self:
        """Return the field of `network`, on the device of `reference`."""
        n = network.order
        one_hot = network.table.ravel() == np.arange(n)[:, None]
        return cls(network, to_device_of((one_hot[None] - 1 / n) / (2 * n * n), reference))

    def compute_ascent(self, y: Array) -> tuple[Array, Array]:
        """Return the gradient of Ω along the spheres at `y` (runs, 3, n, m), and Ω (runs, m)."""
        xp = namespace(y)
        # Extended off the spheres with degree 0, the flow conserves each length.
        unit = y / xp.sqrt(xp.sum(xp.square(y), axis=2, keepdims=True))
        gradient = self.network.compute_vjp(unit, self.target)
        radial = xp.sum(gradient * unit, axis=2, keepdims=True)
        gradient -= radial * unit
        return gradient, radial[:, 0, 0]

    def __call__(self, t: np.ndarray, y: Array) -> Array:
        return self.compute_ascent(y)[0] * column(np.exp(t), y)

    def take_rows(self, index: np.ndarray) -> Self:
        return self


class SurrogateState(NamedTuple):
    """Converged neurons are no longer stepped, since a few others take very long to converge."""

    solver: SolverState
    error_amplification: np.ndarray
    active_neurons: np.ndarray | None = None  # (runs, k): the neurons in y, in ascending order
    all_weights: Array | None = None  # (runs, 3, n, m), valid for the other neurons
    is_moving: np.ndarray | None = None  # (runs, k): from a review, until the batch is split


class Surrogate(Continuous):
    SETTINGS = ("solver", "tolerance")
    has_independent_neurons = True
    _field: SurrogateField | None = None

    def prepare_weights(self, weights: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(weights, axis=2, keepdims=True)
        if not lengths.all():
            raise InputError("the surrogate starts on unit spheres, but init has a zero vector")
        return weights / lengths

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        solver, amplification = super().create_state(batch, stored, initial_weights).state
        state = SurrogateState(
            solver, amplification, stored.get("active_neurons"), stored.get("all_weights")
        )
        return batch._replace(state=state)

    def create_field(self, batch: BatchState, use_float32: bool = False) -> SurrogateField:
        self._field = self._field or SurrogateField.create(self.network, batch.y)
        return self._field

    def review_runs(self, batch: BatchState, mask: np.ndarray) -> BatchState:
        """A neuron's gradient is compared with its own Ω, which sets its rate of convergence.

        A neuron near a critical point with Ω = 0 therefore continues.
        """
        gradient, objective = self.create_field(batch).compute_ascent(batch.y)
        threshold = _GRADIENT_FACTOR * self.settings.tolerance * objective
        is_moving = ~(to_host(compute_neuron_norms(gradient) <= threshold) & mask[:, None])
        batch = batch._replace(counters=batch.counters.add_evaluations(mask))
        batch = batch.replace_state(is_moving=is_moving)
        return batch.terminate(~is_moving.any(axis=1), Status.STATIONARY)

    def split_batch(self, batch: BatchState) -> list[BatchState]:
        is_moving = batch.state.is_moving
        if is_moving is None:
            return super().split_batch(batch)
        width = self.settings.neurons
        powers = np.floor(np.log(is_moving.sum(axis=1) / width) / math.log(_WIDTH_RATIO))
        active_counts = np.ceil(width * _WIDTH_RATIO**powers).astype(int)
        parts = []
        for active_count, rows in split_rows(batch, np.minimum(active_counts, batch.y.shape[-1])):
            if active_count < rows.y.shape[-1]:
                rows = self._deactivate_neurons(rows, active_count)
            parts += super().split_batch(rows.replace_state(is_moving=None))
        return parts

    def _deactivate_neurons(self, batch: BatchState, active_count: int) -> BatchState:
        """Keep the moving neurons in y, and enough converged ones to make `active_count`."""
        state = batch.state
        kept = np.sort(np.argsort(~state.is_moving, axis=1, stable=True)[:, :active_count], axis=1)
        y = NeuronSubset.from_index(kept).gather(batch.y)
        if state.active_neurons is not None:
            kept = np.take_along_axis(state.active_neurons, kept, axis=1)
        solver = create_solver_state(batch.time, y, batch.counters.evaluations)._replace(
            stepper_index=state.solver.stepper_index,
            controller=state.solver.controller,
            switching=state.solver.switching,
        )
        return batch._replace(y=y).replace_state(
            solver=solver, active_neurons=kept, all_weights=self.get_weights(batch)
        )

    def get_weights(self, batch: BatchState) -> Array:
        state = batch.state
        if state.active_neurons is None:
            return batch.y
        return NeuronSubset.from_index(state.active_neurons).scatter(state.all_weights, batch.y)

    def describe_convergence(self, status_value: float) -> str:
        return "every neuron has converged"

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        variables = super().compute_neuron_variables(batch, history)
        return variables | {"final_log_norms": np.log(batch.frame.norms)}
