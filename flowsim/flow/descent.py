"""Training with a discrete optimizer. The time t counts updates."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowsim.engine.state import BatchKey, BatchState
from flowsim.engine.status import Status
from flowsim.flow.convergence import (
    ReferencePoint,
    check_zero_weights,
    measure_movement,
    move_reference,
)
from flowsim.flow.decay import SMALL_NORM, DecayModel
from flowsim.flow.dynamics import TRAINING_SETTINGS, Dynamics, RunHistory
from flowsim.flow.minibatches import draw_minibatches
from flowsim.flow.rescaling import rescale_for_optimizer
from flowsim.flow.scaling import (
    Scaling,
    compute_log_norms,
    get_recorded_weights,
    prune_scaling,
    to_polar,
)
from flowsim.flow.stored_state import MOMENTS_KEY, SCALING_KEY
from flowsim.measures.norms import compute_neuron_norms
from flowsim.solvers import optimizers
from flowsim.support.arrays import Array, copy_array, dot_rows, namespace, to_device_of, to_host
from flowsim.support.errors import InputError
from flowsim.support.trees import map_arrays, select_rows, split_rows
from flowsim.support.user_values import to_list

if TYPE_CHECKING:
    from flowsim.network.settings import Settings

SMALL_UPDATE = 1e-7  # relative change of the loss and of the weights
MIN_SMALL_UPDATES = 500  # consecutive ones, for convergence
# Small updates can add up, and say nothing of small neurons. So no neuron may move by more than
# twice their sum while the number of updates grows by this factor.
_MAX_MOVEMENT = 1e-4
_MOVEMENT_SPAN = 1.25
# An estimate of how far the shares can still move, if the rest fades by a tenth in each such span.
STATIONARY_SHARE_ERROR = 10 * _MAX_MOVEMENT
_DEFAULT_UPDATES = 20_000
_MAX_UPDATES_PER_STEP = 100  # so that checkpoints and signals are served between steps
_MAX_WORK_PER_STEP = 1e9  # order³ × width × updates, likewise
_MAX_LOG_SHRINKAGE = 5.0  # of a norm in one step, so that rescaling comes before underflow
_MAX_NORM = 1e40
_FRAME_INTERVAL = 0.02  # in ln(1 + t)


class OptimizerState(NamedTuple):
    """Arrays have shape (runs,) unless stated."""

    moments: dict[str, Array]  # the optimizer's own, each like the weights; empty at the start
    small_update_count: np.ndarray  # consecutive ones, up to the present
    log_loss: np.ndarray  # before the last update
    max_gradient_norm: np.ndarray  # so far
    reference: ReferencePoint | None = None
    scaling: Scaling | None = None


class Descent(Dynamics):
    """Gradient descent. A subclass returns another `optimizer`."""

    SETTINGS = (*TRAINING_SETTINGS, "learning_rate", "batch_size")
    time_label = "updates"
    is_discrete = True
    default_rate = 0.1
    is_decoupled = False  # whether the decay is applied apart from the loss
    is_linear = True  # whether an update is proportional to the gradient
    # Whether a vanishing neuron will rotate again, however constant it is now, as Adam's √v fades.
    rotates_vanishing_neurons = False

    def __init__(self, settings: "Settings") -> None:
        super().__init__(settings)
        self.rate = settings.learning_rate or 0.0
        self.is_complete_at_budget = settings.until == "limit"
        self.penalty *= not self.is_decoupled

    def optimizer(self) -> optimizers.Optimizer:
        """Return the update rule, with the learning rate `self.rate`."""
        return optimizers.GradientDescent(self.rate)

    def resolve_settings(self) -> dict[str, Any]:
        until = self.settings.until
        if until != "limit" and ("^" in until or not float(until).is_integer()):
            raise InputError(
                f"until counts the updates of {self.settings.dynamics}, so it must be a whole "
                f"number or limit, not {until}"
            )
        if not all(float(time).is_integer() for time in to_list(self.settings.save_at or "")):
            raise InputError(
                f"save_at counts the updates of {self.settings.dynamics}, so give whole numbers"
            )
        return {"learning_rate": self.rate or self.default_rate}

    @property
    def default_budget(self) -> float:  # type: ignore[override]
        return _DEFAULT_UPDATES if self.settings.until == "limit" else float(self.settings.until)

    def format_time(self, log_time: float) -> str:
        return f"update {math.expm1(log_time):,.0f}"

    @cached_property
    def _decay_model(self) -> DecayModel:
        jitter = 0 if self.is_linear else self.rate * math.sqrt(3 * self.settings.group.order)
        return DecayModel(self.network, self.settings.weight_decay, self.penalty, jitter)

    @cached_property
    def _max_updates_per_step(self) -> float:
        settings = self.settings
        shrinkage = abs(1 - self.rate * (settings.weight_decay + self.penalty))
        by_decay = _MAX_LOG_SHRINKAGE / (abs(math.log(shrinkage or 1)) + 1e-300)
        by_work = _MAX_WORK_PER_STEP / (settings.group.order**3 * settings.width)
        return max(1, min(_MAX_UPDATES_PER_STEP, by_work, by_decay))

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        run_count = batch.run_count
        state = OptimizerState(
            moments=stored.get("moments", {}),
            small_update_count=stored.get("small_update_count", np.zeros(run_count, int)),
            log_loss=stored.get("log_loss", np.full(run_count, math.nan)),
            max_gradient_norm=stored.get("max_gradient_norm", np.zeros(run_count)),
            reference=ReferencePoint(**stored["reference"]) if "reference" in stored else None,
            scaling=Scaling(**stored["scaling"]) if "scaling" in stored else None,
        )
        return check_zero_weights(batch._replace(state=state), self.network)

    def prune_state(self, batch: BatchState) -> BatchState:
        return prune_scaling(batch)

    def get_state_after_edit(
        self, stored: dict[str, np.ndarray], log_time: float
    ) -> dict[str, np.ndarray]:
        """The moments stay, as they do in torch. Those of scaled neurons are negligible."""
        is_unscaled = stored[SCALING_KEY][0] == 0 if SCALING_KEY in stored else True
        return {
            key: array * is_unscaled for key, array in stored.items() if key.startswith(MOMENTS_KEY)
        }

    def split_batch(self, batch: BatchState) -> list[BatchState]:
        """Runs share a step only if they have done equally many updates."""
        return [
            rows._replace(key=BatchKey(batch.y.shape[-1], update_count))
            for update_count, rows in split_rows(batch, batch.counters.steps)
        ]

    def step(self, batch: BatchState) -> BatchState:
        """Take several updates."""
        done_count = int(batch.counters.steps[0])
        end_update = round(math.expm1(min(batch.end_time.min(), 700)))
        remaining = min(batch.max_evaluations.min(), end_update) - done_count
        update_count = int(min(self._max_updates_per_step, 1 + done_count // 20, remaining))
        batch = self._rescale_neurons(batch)
        optimizer = self.optimizer()
        y = copy_array(batch.y)
        xp = namespace(y)
        moments = map_arrays(copy_array, batch.state.moments) or optimizer.create_state(y)
        records = []
        minibatches = self._draw_masks(batch, done_count, update_count)
        for update, (log_mask, pair_count) in enumerate(minibatches, done_count + 1):
            squared_norm = dot_rows(y, y)
            gradient, log_loss = self._compute_gradient(y, squared_norm, log_mask, pair_count)
            change = copy_array(y)
            optimizer.update(y, gradient, moments, update)
            change -= y
            squared_change = dot_rows(change, change) / (squared_norm + 1e-300)
            records += [log_loss, squared_change, dot_rows(gradient, gradient)]

        history = to_host(xp.concatenate(records, 1)).reshape(len(y), update_count, 3)
        norms = to_host(compute_neuron_norms(y))
        stepped = batch._replace(
            time=np.full(len(y), math.log1p(done_count + update_count)),
            y=y,
            state=_count_small_updates(batch.state, history)._replace(moments=moments),
            counters=batch.counters.add_steps("optimizer", update_count, update_count),
        )
        if self.settings.until == "limit":
            stepped = self._check_convergence(stepped, np.sqrt(history[:, -1, 2]), norms)
        has_overflowed = ~(norms.max(axis=1) < _MAX_NORM)
        return select_rows(has_overflowed, batch, stepped).terminate(
            has_overflowed, Status.WEIGHT_OVERFLOW
        )

    def _draw_masks(
        self, batch: BatchState, done_count: int, update_count: int
    ) -> list[tuple[Array | None, int]]:
        """Return the log mask (runs, pairs) and the number of pairs of each update."""
        log_mask = batch.constants.log_mask
        batch_size = self.settings.batch_size
        if not batch_size:
            return [(log_mask, self.pair_count)] * update_count
        is_training = np.ones((batch.run_count, self.network.order**2), bool)
        if log_mask is not None:
            is_training = to_host(log_mask == 0)
        is_included = np.stack(
            [
                draw_minibatches(seed, pairs, batch_size, done_count, update_count)
                for seed, pairs in zip(batch.constants.seed.tolist(), is_training, strict=True)
            ],
            axis=1,
        )
        masks = to_device_of(np.where(is_included, 0, -np.inf), batch.y)
        return list(zip(masks, is_included[:, 0].sum(axis=1).tolist(), strict=True))

    def _rescale_neurons(self, batch: BatchState) -> BatchState:
        is_full_batch = batch.constants.log_mask is None and not self.settings.batch_size
        can_collapse = self.is_linear and self.penalty > 0 and is_full_batch
        batch, factors = rescale_for_optimizer(batch, self._decay_model, can_collapse)
        if factors is None:
            return batch
        moments = {
            name: moment if name == "square" else moment * factors
            for name, moment in batch.state.moments.items()
        }
        return batch.replace_state(moments=moments)

    def _compute_gradient(
        self, y: Array, squared_norm: Array, log_mask: Array | None, pair_count: int
    ) -> tuple[Array, Array]:
        """Return ∇L and ln L (runs, 1), with the penalty."""
        xp = namespace(y)
        gradient, losses, lift, _ = self.network.compute_gradient(y, log_mask)
        gradient *= (xp.exp(-lift) / pair_count)[:, :, None, None]
        log_loss = xp.log(xp.sum(losses, axis=1, keepdims=True) / pair_count) - lift
        if self.penalty:
            gradient += 2 * self.penalty * y
            log_loss = xp.logaddexp(log_loss, xp.log(self.penalty * squared_norm))
        return gradient, log_loss

    def _check_convergence(
        self, batch: BatchState, gradient_norm: np.ndarray, norms: np.ndarray
    ) -> BatchState:
        """Terminate the runs whose updates are small and whose neurons have all stopped moving.

        Updates are also small with a tiny learning rate and on the first plateau, so the gradient
        must have fallen, and the loss must have left its value at zero weights. A collapsing
        network need only stop rotating, for as long as a flow must: updates × rate > 10 / λ.
        """
        state = batch.state
        is_vanishing = self._decay_model.check_vanishing(np.log(norms))
        is_collapsing = is_vanishing.all(axis=1)
        is_candidate = (state.small_update_count > 0) | is_collapsing
        if self.rotates_vanishing_neurons:
            is_candidate &= ~(is_vanishing & (norms > 0)).any(axis=1)
        batch = batch.replace_state(reference=select_rows(is_candidate, state.reference, None))
        if not is_candidate.any():
            return batch
        has_moved = ~(measure_movement(batch, self._decay_model) <= _MAX_MOVEMENT)
        batch = move_reference(batch, is_candidate & has_moved)
        is_candidate &= batch.time >= batch.state.reference.time + math.log(_MOVEMENT_SPAN)
        if not is_candidate.any():
            return batch
        zeros = namespace(batch.y).zeros_like(batch.y)
        _, zero_log_loss = self._compute_gradient(
            zeros, dot_rows(zeros, zeros), batch.constants.log_mask, self.pair_count
        )
        is_on_plateau = abs(state.log_loss - to_host(zero_log_loss)[:, 0]) < 1e-6
        has_fallen = gradient_norm < np.maximum(0.01 * state.max_gradient_norm, 1e-9)
        is_exactly_flat = (gradient_norm == 0) & (norms.max(axis=1) > SMALL_NORM)  # not underflow
        has_converged = np.where(
            is_collapsing,
            batch.counters.steps * self.rate * self.settings.weight_decay > 10,
            (state.small_update_count >= MIN_SMALL_UPDATES)
            & ((has_fallen & ~is_on_plateau) | is_exactly_flat),
        )
        return batch.terminate(is_candidate & has_converged, Status.STATIONARY)

    def needs_frame(self, batch: BatchState) -> np.ndarray:
        return batch.time > batch.frame.time + _FRAME_INTERVAL

    def get_weights(self, batch: BatchState) -> Array:
        return get_recorded_weights(batch)

    def describe_convergence(self, status_value: float) -> str:
        return (
            f"loss and weights changed by under {SMALL_UPDATE:g} in each of the last "
            f"{MIN_SMALL_UPDATES} updates, and no neuron is moving"
        )

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        """An update has no numerical error, but a stationary point is only approached."""
        variables = self._decay_model.classify_neurons(batch, compute_log_norms(batch), history)
        error = np.zeros(batch.frame.norms.shape)
        error[batch.status == Status.STATIONARY] = STATIONARY_SHARE_ERROR
        # Rounding can sustain a neuron's norm.
        if self._decay_model.rate and not self.network.degree:
            log_error = math.log(1e-16 / self._decay_model.rate) - to_polar(batch.y)[1]
            error = np.maximum(error, np.exp(np.minimum(log_error, 0)))
        return variables | {"share_error": error}


def _count_small_updates(state: OptimizerState, history: np.ndarray) -> OptimizerState:
    """`history` (runs, updates, 3) has ln L and the squared relative change and gradient."""
    log_losses, squared_changes, squared_gradients = history.transpose(2, 0, 1)
    loss_changes = abs(np.expm1(np.diff(log_losses, prepend=state.log_loss[:, None])))
    is_small = (loss_changes < SMALL_UPDATE) & (squared_changes < SMALL_UPDATE**2)
    count = np.where(
        is_small.all(axis=1),
        state.small_update_count + is_small.shape[1],
        is_small[:, ::-1].argmin(axis=1),
    )
    max_gradient_norm = np.maximum(state.max_gradient_norm, np.sqrt(squared_gradients.max(axis=1)))
    return state._replace(
        small_update_count=count, log_loss=log_losses[:, -1], max_gradient_norm=max_gradient_norm
    )
