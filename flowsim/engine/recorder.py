"""The recorded frames and weight checkpoints of a job's runs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowsim.engine.series import POSITION_RESOLUTION, DecimatedSeries
from flowsim.engine.state import FrameBatch
from flowsim.support.arrays import Array, to_device, to_host
from flowsim.support.trees import concatenate_rows, map_arrays, take_rows

type Columns = dict[str, np.ndarray]  # arrays (entries, ...), named as in a run file
OBSERVED = "observed"  # a frame's column of Python objects, which the observer returned
_TIME_WEIGHT = 3  # of the time axis against the largest change of a share, between two frames


class RecordingLimits(NamedTuple):
    """The most that a run keeps, apart from its pinned frames."""

    frame_count: int
    checkpoint_count: int
    share_dtype: type


class Trajectory(NamedTuple):
    """What one run has recorded."""

    frames: Columns  # with "log_time"
    checkpoints: Columns  # "checkpoint_log_time", and "weights" (checkpoints, 3, m, n)


class TrajectoryRecorder:
    """Decimated frames and checkpoints, and *pinned* ones, which are never dropped."""

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        pinned_times: Collection[float],
        limits: RecordingLimits,
        device: str,
        observe: Callable[[int, np.ndarray], Any] | None = None,
    ) -> None:
        """Continue `trajectories`, one for each run.

        Args:
            trajectories: What the runs have recorded so far.
            pinned_times: The values of ln(1 + t) at which those have pinned entries.
            limits: One entry of each limit is reserved for the state at the moment of a snapshot.
            device: Where the checkpoints stay until a snapshot.
            observe: (run index, weights (3, m, n)) ↦ the frame's value of `OBSERVED`.
        """
        run_count = len(trajectories)
        self._share_dtype = limits.share_dtype
        self._observe = observe
        self._frames = DecimatedSeries(run_count, limits.frame_count - 1)
        self._checkpoints = DecimatedSeries(run_count, limits.checkpoint_count - 1)
        self._pinned: list[list[Trajectory]] = [[] for _ in trajectories]
        self._last_times = np.array(
            [trajectory.frames["log_time"][-1] for trajectory in trajectories]
        )
        self._path_lengths = np.zeros(run_count, int)  # of the shares, as positions
        self._restore_trajectories(trajectories, list(pinned_times), device)

    def append(self, batch: FrameBatch) -> None:
        """Record the frames of `batch`."""
        runs = batch.run_index
        frames = self._build_frames(batch, self._advance_clock(batch))
        ranks = _rank_within_runs(runs)
        np.maximum.at(self._last_times, runs, frames["log_time"])
        self._append_frames(runs, ranks, frames)
        self._append_checkpoints(runs, ranks, frames["log_time"], batch.weights)

    def append_pinned(self, batch: FrameBatch) -> None:
        """Record the frames of `batch` at their exact times, and keep them."""
        entries = self._build_entries(batch, batch.log_time)
        for run, entry in zip(batch.run_index.tolist(), entries, strict=True):
            self._pinned[run].append(entry)

    def snapshot(self, runs: np.ndarray, latest: FrameBatch | None) -> list[Trajectory]:
        """Return copies of the trajectories of `runs`, extended by `latest`, which is not kept."""
        latest_entries = {}
        if latest:
            entries = self._build_entries(latest, self._advance_clock(latest))
            latest_entries = dict(zip(latest.run_index.tolist(), entries, strict=True))
        self._frames.decimate(runs)
        self._checkpoints.decimate(runs)
        trajectories = []
        for run in runs.tolist():
            checkpoints = map_arrays(to_host, self._checkpoints.get_columns(run))
            checkpoints["weights"] = checkpoints["weights"].mT
            parts = [*self._pinned[run], Trajectory(self._frames.get_columns(run), checkpoints)]
            if run in latest_entries:
                parts.append(latest_entries[run])
            trajectories.append(
                Trajectory(
                    _merge_columns([part.frames for part in parts], "log_time"),
                    _merge_columns([part.checkpoints for part in parts], "checkpoint_log_time"),
                )
            )
        return trajectories

    def _restore_trajectories(
        self, trajectories: Sequence[Trajectory], pinned_times: list[float], device: str
    ) -> None:
        decimated = []
        for pinned, trajectory in zip(self._pinned, trajectories, strict=True):
            frames, checkpoints = trajectory
            frames = frames | {"shares": frames["shares"].astype(self._share_dtype, copy=False)}
            if pinned_times:
                is_frame_pinned = np.isin(frames["log_time"], pinned_times)
                is_checkpoint_pinned = np.isin(checkpoints["checkpoint_log_time"], pinned_times)
                is_frame_pinned[0] = False  # the series keep the start
                is_checkpoint_pinned[0] = False
                pinned.append(
                    Trajectory(
                        take_rows(frames, is_frame_pinned),
                        take_rows(checkpoints, is_checkpoint_pinned),
                    )
                )
                frames = take_rows(frames, ~is_frame_pinned)
                checkpoints = take_rows(checkpoints, ~is_checkpoint_pinned)
            decimated.append(Trajectory(frames, checkpoints))
        self._append_frames(
            *_concatenate_runs([trajectory.frames for trajectory in decimated]), is_first=True
        )
        runs, ranks, checkpoints = _concatenate_runs(
            [trajectory.checkpoints for trajectory in decimated]
        )
        weights = to_device(np.ascontiguousarray(checkpoints["weights"].mT), device)
        self._append_checkpoints(runs, ranks, checkpoints["checkpoint_log_time"], weights)

    def _advance_clock(self, batch: FrameBatch) -> np.ndarray:
        """Steps after a late edit can be too short for ln(1 + t), which must still increase."""
        return np.maximum(batch.log_time, np.nextafter(self._last_times[batch.run_index], math.inf))

    def _build_frames(self, batch: FrameBatch, log_time: np.ndarray) -> Columns:
        frames = batch.variables | {"log_time": log_time}
        frames["shares"] = frames["shares"].astype(self._share_dtype, copy=False)
        if self._observe:
            frames[OBSERVED] = np.empty(len(log_time), object)
            weights = to_host(batch.weights).mT
            frames[OBSERVED][:] = list(map(self._observe, batch.run_index.tolist(), weights))
        return frames

    def _build_entries(self, batch: FrameBatch, log_time: np.ndarray) -> list[Trajectory]:
        checkpoints = {"checkpoint_log_time": log_time, "weights": to_host(batch.weights).mT}
        entries = Trajectory(self._build_frames(batch, log_time), checkpoints)
        return [take_rows(entries, index) for index in np.arange(len(log_time))[:, None]]

    def _append_frames(
        self, runs: np.ndarray, ranks: np.ndarray, frames: Columns, is_first: bool = False
    ) -> None:
        """A frame's position adds up the changes of the shares and of the time since the start."""
        shares = frames["shares"]
        is_run_start = ranks == 0
        changes = np.empty_like(shares)
        changes[1:] = shares[:-1]
        changes[is_run_start] = (
            shares[is_run_start]
            if is_first
            else self._frames.get_last(runs[is_run_start], "shares")
        )
        changes -= shares
        max_changes = np.abs(changes, out=changes).reshape(len(runs), -1).max(axis=1)
        distances = _to_position(np.fmax(max_changes, 0))
        totals = distances.cumsum()
        path_lengths = totals - (totals - distances)[np.arange(len(runs)) - ranks]
        path_lengths += self._path_lengths[runs]
        np.maximum.at(self._path_lengths, runs, path_lengths)
        positions = path_lengths + _to_position(_TIME_WEIGHT * _warp_time(frames["log_time"]))
        self._frames.append(runs, ranks, frames, positions)

    def _append_checkpoints(
        self, runs: np.ndarray, ranks: np.ndarray, log_time: np.ndarray, weights: Array
    ) -> None:
        entries = {"checkpoint_log_time": log_time, "weights": weights}
        self._checkpoints.append(runs, ranks, entries, _to_position(_warp_time(log_time)))


def _to_position(distance: np.ndarray) -> np.ndarray:
    return (distance / POSITION_RESOLUTION).astype(int)


def _rank_within_runs(runs: np.ndarray) -> np.ndarray:
    """Return each entry's number (k,) among the adjacent entries of its run."""
    index = np.arange(len(runs))
    starts = index.copy()
    starts[1:] *= runs[1:] != runs[:-1]
    return index - np.maximum.accumulate(starts)


def _warp_time(log_time: np.ndarray) -> np.ndarray:
    """Return the coordinate on an axis that resolves both t ≤ 1e12 and ln t up to 1e20."""
    return np.log1p(np.log1p(log_time / 3))


def _concatenate_runs(runs_columns: Sequence[Columns]) -> tuple[np.ndarray, np.ndarray, Columns]:
    """Return the run and the rank of each entry of all `runs_columns`, and those entries."""
    lengths = [len(next(iter(columns.values()))) for columns in runs_columns]
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, _rank_within_runs(runs), concatenate_rows(runs_columns, lengths)


def _merge_columns(parts: Sequence[Mapping[str, np.ndarray]], clock: str) -> Columns:
    """Return the entries of `parts` in order of `clock`. Of equal times, the first part's stays."""
    merged = {}
    times = np.concatenate([part[clock] for part in parts])
    is_sorted = (times[1:] > times[:-1]).all()
    order = None if is_sorted else np.unique(times, return_index=True)[1]
    for name in parts[0]:
        column = parts[0][name]
        if len(parts) > 1:
            column = np.concatenate([part[name] for part in parts])
        merged[name] = np.ascontiguousarray(column if order is None else column[order])
    return merged
