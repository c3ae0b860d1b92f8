"""The state of a batch of runs: a tree of arrays whose first axis is the run.

A state is never modified, so an earlier one stays valid. That is what lets the loop cancel a step,
save a run at any moment, and integrate a copy to the times of `save_at`.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from flowsim.engine.status import Status
from flowsim.solvers.counters import Counters
from flowsim.support.arrays import Array


@dataclass(frozen=True)
class BatchKey:
    """What runs must have in common to share a step."""

    neuron_count: int  # how many neurons a step works on; an upper limit if rows are padded
    method: Hashable = None
    use_float32: bool = False
    is_batched: bool = True  # False for a method that takes one run at a time


class Frame(NamedTuple):
    """The latest measurements of each run, on the host. They may be older than its state."""

    time: np.ndarray  # (runs,), in the clock of `BatchState.time`
    variables: dict[str, np.ndarray]  # named as in a run file, each (runs, ...)
    max_norm: np.ndarray  # (runs,): of any neuron

    @property
    def log_loss(self) -> np.ndarray:
        return self.variables["log_loss"]

    @property
    def margin(self) -> np.ndarray:
        return self.variables["margin"]

    @property
    def norms(self) -> np.ndarray:
        return self.variables["norms"]


def create_frame(time: np.ndarray, variables: dict[str, np.ndarray]) -> Frame:
    """Return the frame with `variables` (each (runs, ...)) at `time` (runs,)."""
    return Frame(time, variables, variables["norms"].max(axis=1))


class FrameBatch(NamedTuple):
    """k new frames. Those of one run are adjacent and in order."""

    run_index: np.ndarray  # (k,)
    log_time: np.ndarray  # (k,): ln(1 + t)
    variables: dict[str, np.ndarray]  # each (k, ...)
    weights: Array  # (k, 3, n, m)


class RunConstants(NamedTuple):
    """What differs between the runs of a job, but not along a run."""

    run_index: np.ndarray  # (runs,): the position in the job
    seed: np.ndarray  # (runs,)
    log_mask: Array | None  # (runs, pairs): 0 for a training pair and −∞ for the others
    counts: Array | None  # (runs, 1, 1, m): how many equal neurons each one represents
    host_counts: np.ndarray | None  # (runs, m): the same on the host
    sensitivity: np.ndarray  # (runs,): of the field to the weights, over the usual one
    edit_time: np.ndarray | None  # (runs,): ln(1 + t) of the last edit, where `time` restarted


class BatchState(NamedTuple):
    """Runs that take their steps together. Arrays have shape (runs,) unless stated."""

    time: np.ndarray  # ln(1 + t), with t counted from the last edit
    end_time: np.ndarray  # in the same clock; infinite for the limit
    y: Array  # (runs, 3, n, k): the variables that are stepped, usually the weights
    state: Any  # the tree that the `System` needs for its next step
    frame: Frame
    change_since_frame: np.ndarray  # the sum of the steps' relative sizes
    counters: Counters
    max_evaluations: np.ndarray
    status: np.ndarray  # `Status` codes
    status_value: np.ndarray  # a number for the status's message
    constants: RunConstants
    key: BatchKey | None = None

    @property
    def run_count(self) -> int:
        return len(self.time)

    def replace_state(self, **changes: Any) -> "BatchState":
        """Return the batch with the given fields of `state` replaced."""
        return self._replace(state=self.state._replace(**changes))

    def terminate(self, mask: np.ndarray, status: Any, value: Any = 0.0) -> "BatchState":
        """Return the batch with `status` and `value` set for the running rows in `mask` (runs,)."""
        if not mask.any():
            return self
        mask = mask & (self.status == Status.RUNNING)
        return self._replace(
            status=np.where(mask, status, self.status),
            status_value=np.where(mask, value, self.status_value),
        )

    def terminate_underflowed(self, mask: np.ndarray, error_ratio: np.ndarray) -> "BatchState":
        """Fail the rows in `mask`, whose step size underflowed after a step with `error_ratio`."""
        if not mask.any():
            return self
        is_finite = np.isfinite(error_ratio)
        status = np.where(is_finite, Status.STEP_UNDERFLOW, Status.NON_FINITE_FIELD)
        return self.terminate(mask, status)


class System(Protocol):
    """The equations that the loop integrates. `flow.dynamics.Dynamics` documents each method."""

    def advance(
        self, batch: BatchState, pause_time: np.ndarray | None
    ) -> tuple[BatchState, FrameBatch | None]: ...

    def needs_frame(self, batch: BatchState) -> np.ndarray: ...

    def get_weights(self, batch: BatchState) -> Array: ...

    def compute_metrics(self, weights: Array, constants: RunConstants) -> dict[str, np.ndarray]: ...

    def check_termination(self, batch: BatchState) -> BatchState: ...

    def split_batch(self, batch: BatchState) -> list[BatchState]: ...

    def release_history(self, batch: BatchState) -> BatchState: ...
