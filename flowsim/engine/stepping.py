"""One iteration of the loop, for one batch: step, measure, test for termination, and split."""

from typing import NamedTuple

import numpy as np

from flowsim.engine.state import BatchState, FrameBatch, System, create_frame
from flowsim.engine.status import Status
from flowsim.support.trees import put_rows, take_rows


class SortedRuns(NamedTuple):
    running: list[BatchState]  # each with one `key`
    terminated: list[BatchState]


class StepResult(NamedTuple):
    batch: BatchState  # with its frames and statuses up to date
    earlier_frames: FrameBatch | None  # that the system took between its steps
    has_new_frame: np.ndarray  # (runs,): whether `batch.frame` is new, at the present time


def step_batch(
    system: System, batch: BatchState, pause_time: np.ndarray | None = None
) -> StepResult:
    """Advance `batch`. A step that passes `pause_time` (runs,) is its run's only one."""
    frame_time = batch.frame.time
    batch, earlier_frames = system.advance(batch, pause_time)
    if earlier_frames:
        frame_time = batch.frame.time
    is_due = batch.time > batch.frame.time
    if is_due.any():
        batch = refresh_frames(system, batch, is_due & system.needs_frame(batch))
    return StepResult(update_statuses(system, batch), earlier_frames, batch.frame.time > frame_time)


def refresh_frames(system: System, batch: BatchState, mask: np.ndarray) -> BatchState:
    """Return `batch` with new frames, at the present time, for the rows in `mask` (runs,)."""
    index = mask.nonzero()[0]
    if not len(index):
        return batch
    weights = system.get_weights(batch)
    constants = batch.constants
    if len(index) < len(mask):
        weights = take_rows(weights, index)
        constants = take_rows(constants, index)
    frame = create_frame(batch.time[index], system.compute_metrics(weights, constants))
    return batch._replace(
        frame=put_rows(batch.frame, mask, frame),
        change_since_frame=np.where(mask, 0.0, batch.change_since_frame),
    )


def update_statuses(system: System, batch: BatchState) -> BatchState:
    """Apply the system's termination rules, then the end time, then the evaluation budget."""
    batch = system.check_termination(batch)
    batch = batch.terminate(batch.time >= batch.end_time, Status.REACHED_END)
    is_over_budget = batch.counters.evaluations >= batch.max_evaluations
    return batch.terminate(is_over_budget, Status.EVALUATIONS_EXHAUSTED)


def sort_runs(system: System, batch: BatchState) -> SortedRuns:
    """Separate the terminated rows of `batch`, and split the others by their batch key."""
    if not batch.status.any():
        return SortedRuns(system.split_batch(batch), [])
    is_running = batch.status == Status.RUNNING
    terminated = take_rows(system.release_history(batch), ~is_running)
    running = system.split_batch(take_rows(batch, is_running)) if is_running.any() else []
    return SortedRuns(running, [terminated])
