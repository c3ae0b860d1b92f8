"""The loop over all runs of a job: step each batch, record its frames, and regroup the rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.recorder import Trajectory, TrajectoryRecorder
from flowsim.engine.save_at import integrate_to_save_times
from flowsim.engine.state import BatchKey, BatchState, FrameBatch, System
from flowsim.engine.stepping import (
    SortedRuns,
    refresh_frames,
    sort_runs,
    step_batch,
    update_statuses,
)
from flowsim.engine.time_offset import to_log_time, to_solver_time
from flowsim.support.machine import count_cores
from flowsim.support.threads import parallel_map
from flowsim.support.trees import concatenate_rows, take_rows


class BatchLimits(NamedTuple):
    """How many runs with one key share a batch."""

    max_rows: int  # so that a step's arrays fit the cache, or the device
    rows_per_thread: float  # with fewer, a second thread would only wait for the interpreter


class _StepOutput(NamedTuple):
    runs: SortedRuns
    frames: list[FrameBatch]
    pinned_frames: list[FrameBatch]


class IntegrationLoop:
    """Owns the batches of a job. If `advance` is cancelled, every run keeps a valid state."""

    def __init__(
        self,
        system: System,
        batches: Iterable[BatchState],
        recorder: TrajectoryRecorder,
        get_limits: Callable[[BatchKey], BatchLimits],
        end_log_time: float,
        save_times: Sequence[float] = (),
    ) -> None:
        """Start from `batches`, whose rows are the runs of `recorder`.

        `end_log_time` and the sorted `save_times` are values of ln(1 + t).
        """
        self._system = system
        self._recorder = recorder
        self._get_limits = get_limits
        self._end_log_time = end_log_time
        self._save_times = np.array([*save_times, math.inf])
        self._use_threads = False
        self.running: list[BatchState] = []
        self.terminated: list[BatchState] = []
        for batch in batches:
            running, terminated = sort_runs(system, update_statuses(system, batch))
            self.running += running
            self.terminated += terminated
        self._regroup_batches()

    def advance(self) -> None:
        """Take one step for each running batch."""
        pending = self.running
        stepped: list[BatchState] = []
        outputs = (parallel_map if self._use_threads else map)(self._advance_batch, tuple(pending))
        try:
            for runs, frames, pinned_frames in outputs:
                del pending[0]
                stepped += runs.running
                self.terminated += runs.terminated
                for pinned in pinned_frames:
                    self._recorder.append_pinned(pinned)
                for frame_batch in frames:
                    self._recorder.append(frame_batch)
        finally:
            self.running = stepped + pending
        self._regroup_batches()

    def get_log_time(self, batch: BatchState) -> np.ndarray:
        """Return ln(1 + t) (runs,), which is exactly `end_log_time` for a run that reached it."""
        edit_time = batch.constants.edit_time
        if edit_time is None:
            return batch.time
        log_time = to_log_time(batch.time, edit_time)
        return np.where(batch.time >= batch.end_time, self._end_log_time, log_time)

    def snapshot(self, batch: BatchState) -> tuple[BatchState, list[Trajectory]]:
        """Return `batch` with frames at its present times, and its runs' trajectories up to those.

        The loop's own state is unchanged, so saving a run has no effect on it.
        """
        is_stale = batch.time > batch.frame.time
        batch = refresh_frames(self._system, batch, is_stale)
        latest = self._collect_frames(batch, is_stale)
        return batch, self._recorder.snapshot(batch.constants.run_index, latest)

    def _advance_batch(self, batch: BatchState) -> _StepOutput:
        """This runs on any thread, so it only reads the loop's state."""
        assert batch.key
        save_times = self._save_times
        pause_time = None
        if len(save_times) > 1:
            start_time = self.get_log_time(batch)
            next_times = save_times[save_times.searchsorted(start_time, "right")]
            pause_time = to_solver_time(next_times, batch.constants.edit_time)
        stepped, earlier_frames, has_new_frame = step_batch(self._system, batch, pause_time)
        pinned_frames = []
        if pause_time is not None:
            interval = start_time, self.get_log_time(stepped)
            max_rows = self._get_limits(batch.key).max_rows
            pinned_frames = list(
                integrate_to_save_times(
                    self._system, batch, stepped, save_times, interval, max_rows
                )
            )
        frames = filter(None, [earlier_frames, self._collect_frames(stepped, has_new_frame)])
        return _StepOutput(sort_runs(self._system, stepped), list(frames), pinned_frames)

    def _collect_frames(self, batch: BatchState, mask: np.ndarray) -> FrameBatch | None:
        """Return the frames of the runs in `mask` (runs,), which are at the present time."""
        index = mask.nonzero()[0]
        if not len(index):
            return None
        frames = FrameBatch(
            batch.constants.run_index,
            self.get_log_time(batch),
            batch.frame.variables,
            self._system.get_weights(batch),
        )
        return frames if len(index) == len(mask) else take_rows(frames, index)

    def _regroup_batches(self) -> None:
        """Merge the batches that have one key, and split those that are too large."""
        if len(self.running) == 1 and self.running[0].run_count == 1:
            self._use_threads = False
            return
        groups: dict[Any, list[BatchState]] = defaultdict(list)
        for batch in self.running:
            groups[batch.key].append(batch)
        self.running = []
        self._use_threads = False
        for key, batches in groups.items():
            limits = self._get_limits(key)
            row_count = sum(batch.run_count for batch in batches)
            thread_count = int(min(count_cores(), row_count / limits.rows_per_thread))
            max_rows = limits.max_rows if key.is_batched else 1
            max_rows = min(max_rows, -(-row_count // max(1, thread_count)))
            self.running += _repack_batches(batches, max_rows)
            self._use_threads |= min(max_rows, row_count) >= limits.rows_per_thread


def _repack_batches(batches: list[BatchState], max_rows: int) -> list[BatchState]:
    """Return the same rows in few batches, with little copying.

    Copying a batch costs a good part of a step, so a batch is split only when it is half as large
    again as `max_rows`, and two are merged only if they fit within that.
    """
    split_threshold = max_rows + max_rows // 2
    bins: list[list[BatchState]] = []
    free_rows: list[int] = []
    for batch in sorted(batches, key=lambda batch: -batch.run_count):
        if batch.run_count > split_threshold:
            part_count = -(-batch.run_count // max_rows)
            for rows in np.array_split(np.arange(batch.run_count), part_count):
                bins.append([take_rows(batch, rows)])
                free_rows.append(split_threshold - len(rows))
        elif bins and max(free_rows) >= batch.run_count:
            index = free_rows.index(max(free_rows))
            bins[index].append(batch)
            free_rows[index] -= batch.run_count
        else:
            bins.append([batch])
            free_rows.append(split_threshold - batch.run_count)
    return [concatenate_rows(parts, [part.run_count for part in parts]) for parts in bins]
