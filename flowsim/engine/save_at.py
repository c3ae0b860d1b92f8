"""Frames at requested times. Copies of a run stop there, so the run's own steps are unaffected."""

import math
from collections.abc import Iterator

import numpy as np

from flowsim.engine.state import BatchState, FrameBatch, System
from flowsim.engine.status import Status
from flowsim.engine.stepping import refresh_frames, sort_runs, step_batch, update_statuses
from flowsim.engine.time_offset import to_solver_time
from flowsim.support.trees import take_rows


def integrate_to_save_times(
    system: System,
    before: BatchState,
    after: BatchState,
    save_times: np.ndarray,
    interval: tuple[np.ndarray, np.ndarray],
    max_rows: int,
) -> Iterator[FrameBatch]:
    """Yield a frame for each run and each of the `save_times` that its last step has passed.

    Args:
        system: The equations.
        before: The batch before the step.
        after: The same rows after it.
        save_times: Sorted values of ln(1 + t).
        interval: ln(1 + t) of `before` and of `after`, each (runs,).
        max_rows: The most copies that may be integrated together.
    """
    first = save_times.searchsorted(interval[0], "right")
    counts = save_times.searchsorted(interval[1], "right") - first
    if not counts.any():
        return
    rows = np.repeat(np.arange(len(counts)), counts)
    times = save_times[np.arange(len(rows)) + (first + counts - counts.cumsum())[rows]]
    is_at_step_end = times == interval[1][rows]
    interior = np.flatnonzero(~is_at_step_end)
    for start in range(0, len(interior), max_rows):
        chunk = interior[start : start + max_rows]
        yield from _integrate_copies(system, take_rows(before, rows[chunk]), times[chunk])
    if is_at_step_end.any():
        yield _measure_frames(system, take_rows(after, rows[is_at_step_end]), times[is_at_step_end])


def _integrate_copies(
    system: System, copies: BatchState, log_times: np.ndarray
) -> Iterator[FrameBatch]:
    """Yield the frame of each row of `copies` at its entry of `log_times`, unless it fails."""
    run_index = copies.constants.run_index
    end_time = to_solver_time(log_times, copies.constants.edit_time)
    copies = copies._replace(
        end_time=np.maximum(end_time, copies.time),
        max_evaluations=np.full(len(end_time), math.inf),
        constants=copies.constants._replace(run_index=np.arange(len(end_time))),
    )
    running, terminated = sort_runs(system, update_statuses(system, copies))
    while running:
        more_running, more_terminated = sort_runs(system, step_batch(system, running.pop()).batch)
        running += more_running
        terminated += more_terminated
    for batch in terminated:
        if (is_valid := batch.status < Status.STEP_UNDERFLOW).any():
            batch = take_rows(batch, is_valid)
            copy_index = batch.constants.run_index
            frames = _measure_frames(system, batch, log_times[copy_index])
            yield frames._replace(run_index=run_index[copy_index])


def _measure_frames(system: System, batch: BatchState, log_times: np.ndarray) -> FrameBatch:
    batch = refresh_frames(system, batch, batch.time > batch.frame.time)
    weights = system.get_weights(batch)
    return FrameBatch(batch.constants.run_index, log_times, batch.frame.variables, weights)
