"""The base class of every training dynamics. `registry.DYNAMICS` lists them by name."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from flowsim.engine.state import BatchKey, BatchState, FrameBatch, RunConstants
from flowsim.engine.status import Status
from flowsim.flow.cpu.loading import is_worth_compiling
from flowsim.flow.metrics import MetricsEvaluator
from flowsim.flow.tolerances import SHORT_RANGE_END
from flowsim.models.assembly import assemble_network
from flowsim.models.network import LOSS_WIDTH, Network
from flowsim.support.arrays import Array
from flowsim.support.registry import MODEL_SETTINGS
from flowsim.support.times import format_time

if TYPE_CHECKING:
    from flowsim.network.settings import Settings

TRAINING_SETTINGS = (
    *MODEL_SETTINGS,
    *("weight_decay", "tau", "tau_out", "train_fraction", "train_pairs"),
)
_SHORT_RUN_EVALUATIONS = 500


class RunHistory(NamedTuple):
    """What the final variables of a batch need to know of its runs' past."""

    log_time: np.ndarray  # (runs,): the present ln(1 + t)
    initial_norms: np.ndarray  # (runs, m)
    previous_norms: np.ndarray  # (runs, m): in the frame before the present one
    loosest_tolerance: float  # errors made before the tolerance was tightened remain


class Dynamics:
    """A way of training. A subclass must define `step`.

    It implements `engine.state.System`. No method may modify a batch. Construction must be cheap,
    because validating `Settings` constructs one.
    """

    SETTINGS: ClassVar[tuple[str, ...]] = (
        TRAINING_SETTINGS  # beyond those that every dynamics takes
    )
    # Entries to add to `stored_state.STORED_KEYS`, for a subclass's own state.
    STORED_KEYS: ClassVar[Mapping[str, str]] = {}
    time_label = "flow time $t$"  # of a figure's axis
    default_budget: float = 500_000  # evaluations
    has_frozen_limit = False  # whether most neurons freeze while the others diverge
    has_independent_neurons = False
    is_discrete = False  # whether t counts updates
    is_complete_at_budget = False  # whether a study accepts a run that exhausted its budget

    def __init__(self, settings: "Settings") -> None:
        self.settings = settings
        self.penalty = settings.weight_decay  # the λ of the term λ‖θ‖² in the loss
        self.run_count = 1  # in its job

    def resolve_settings(self) -> dict[str, Any]:
        """Return defaults for the settings left open. Raise `InputError` for unsupported ones."""
        return {}

    def format_time(self, log_time: float) -> str:
        """Return `log_time` = ln(1 + t) as text for a message."""
        return f"t = {format_time(log_time)}"

    @cached_property
    def network(self) -> Network:
        return assemble_network(self.settings, self.should_compile)

    @property
    def should_compile(self) -> bool:
        return is_worth_compiling(self.estimate_work())

    def estimate_work(self) -> float:
        """Return roughly how many hidden-layer values the job will compute."""
        settings = self.settings
        evaluations = math.inf
        if self.is_discrete:
            evaluations = math.expm1(min(settings.log_horizon, 50))
        elif settings.log_horizon <= SHORT_RANGE_END and not self.penalty:
            evaluations = _SHORT_RUN_EVALUATIONS
        return (
            evaluations * self.run_count * settings.group.order**2 * (settings.neurons + LOSS_WIDTH)
        )

    @cached_property
    def pair_count(self) -> int:
        """The number of training pairs."""
        return self.settings.training_pairs

    @cached_property
    def metrics(self) -> MetricsEvaluator:
        return MetricsEvaluator(self.settings.group, self.network, self.penalty)

    def prepare_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the start (3, m, n), from the `weights` that were drawn or given."""
        return weights

    def create_state(
        self, batch: BatchState, stored: dict[str, Any], initial_weights: np.ndarray
    ) -> BatchState:
        """Return `batch` with its `state`.

        Args:
            batch: New or resumed runs.
            stored: Their saved state, as nested dictionaries of arrays (runs, ...)
                under the state's field names. It is empty for new runs.
            initial_weights: (runs, 3, m, n), at the start or after the last edit.
        """
        return batch._replace(state=stored)

    def prune_state(self, batch: BatchState) -> BatchState:
        """Return a `batch` of one run without the padding and placeholders that batching added."""
        return batch

    def get_state_after_edit(
        self, stored: dict[str, np.ndarray], log_time: float
    ) -> dict[str, np.ndarray]:
        """Return what is still valid of a `stored` state after a weight edit at `log_time`."""
        return {}

    def step(self, batch: BatchState) -> BatchState:
        """Return `batch` with `y`, `time` and `counters` advanced, no further than `end_time`."""
        raise NotImplementedError

    def advance(
        self, batch: BatchState, pause_time: np.ndarray | None
    ) -> tuple[BatchState, FrameBatch | None]:
        """Return `batch` after one `step`. An override may take several, and return their frames.

        The result must then be as from single steps, and a step that passes `pause_time` (runs,)
        must be its run's only one.
        """
        return self.step(batch), None

    def needs_frame(self, batch: BatchState) -> np.ndarray:
        """Return which runs (runs,) should record a frame after this step."""
        return batch.time > batch.frame.time

    def get_weights(self, batch: BatchState) -> Array:
        """Return θ (runs, 3, n, m) as it is recorded."""
        return batch.y

    def compute_metrics(self, weights: Array, constants: RunConstants) -> dict[str, np.ndarray]:
        """Return the variables of a frame, for `weights` (runs, 3, n, m)."""
        return self.metrics(weights, constants.log_mask, constants.counts)

    def check_termination(self, batch: BatchState) -> BatchState:
        """Return `batch` with a status for each run that meets one of this dynamics' own rules."""
        return batch

    def split_batch(self, batch: BatchState) -> list[BatchState]:
        """Return the rows of `batch` in batches that each have one `key` for their next step."""
        return [batch._replace(key=BatchKey(batch.y.shape[-1]))]

    def release_history(self, batch: BatchState) -> BatchState:
        """Return `batch` without the large arrays that only speed up its next step."""
        return batch

    def describe_convergence(self, status_value: float) -> str:
        """Return the reason for the status `stationary`."""
        return "the weights converged"

    def compute_neuron_variables(
        self, batch: BatchState, history: RunHistory
    ) -> dict[str, np.ndarray]:
        """Return the run file's per-neuron variables, each (runs, m). The frames are current."""
        shape = batch.frame.norms.shape
        return {
            "growing": np.broadcast_to(~is_stationary(batch)[:, None], shape),
            "decayed": np.zeros(shape, bool),
            "share_error": np.zeros(shape),
        }

    def summarise_run(
        self, batch: BatchState, variables: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the neuron `variables` of a `batch` of one run, and entries for its statistics."""
        return variables, {}


def is_stationary(batch: BatchState) -> np.ndarray:
    """Return which runs (runs,) have terminated at a finite point."""
    return (batch.status == Status.STATIONARY) | (batch.status == Status.ZERO_WEIGHTS)
