"""The time that a sweep has left, from the seconds that its workers have reported for each cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from flowsim.runs.experiment import Experiment
from flowsim.runs.record import Record
from flowsim.studies.batches import Batch
from flowsim.studies.results import Cell
from flowsim.support import clock
from flowsim.support.progress import EstimateHistory, ProgressState

SAVE_SECONDS = 0.01  # to write one run's file
_WARMUP_SECONDS = 60.0  # until then, loading libraries can dominate the seconds of the ended runs
_UPDATE_SECONDS = 0.25  # between updates, each of which visits every cell
# A cheap run is mostly overhead, so its seconds are scaled up by at most this ratio of costs.
_MAX_COST_RATIO = 4
_MAX_OVERRUN = 2  # an unfinished run that exceeds its cell's mean by this factor refutes that mean


@dataclass
class _RunTiming:
    seconds: float = 0.0  # of a worker; the seeds of a batch share its seconds equally
    fraction: float = 0.0
    is_stable: bool = False  # whether `seconds / fraction` has been confirmed
    history: EstimateHistory = field(default_factory=EstimateHistory)


@dataclass
class _CellTiming:
    run_cost: float
    is_predictable: bool
    max_run_seconds: float
    run_count: int = 0
    ended_count: int = 0
    ended_seconds: float = 0.0
    paused: dict[int, _RunTiming] = field(default_factory=dict)  # by seed

    @property
    def cost_left(self) -> float:
        completed = self.ended_count + sum(run.fraction for run in self.paused.values())
        return self.run_cost * (self.run_count - completed)

    @property
    def run_seconds(self) -> float | None:
        """The measured seconds of one whole run, or None without a usable measurement."""
        stable = [run for run in self.paused.values() if run.is_stable]
        if not (completed := self.ended_count + sum(run.fraction for run in stable)):
            return None
        mean = (self.ended_seconds + sum(run.seconds for run in stable)) / completed
        longest = max((run.seconds for run in self.paused.values()), default=0)
        return mean if self.is_predictable or longest <= _MAX_OVERRUN * mean else None


class SweepProgress:
    """Shows how many runs have ended and, once every cell's time is known, the time left."""

    def __init__(
        self, experiment: type[Experiment], batches: Sequence[Batch], progress_state: ProgressState
    ) -> None:
        self._progress_state = progress_state
        self._cells: dict[Cell, _CellTiming] = {}
        for batch in batches:
            if batch.cell not in self._cells:
                max_run_seconds = (batch.settings.max_seconds or math.inf) / len(batch.seeds)
                self._cells[batch.cell] = _CellTiming(
                    batch.run_cost, experiment.is_predictable(batch.settings), max_run_seconds
                )
            self._cells[batch.cell].run_count += len(batch.seeds)
        self._run_count = sum(len(batch.seeds) for batch in batches)
        self._cost = sum(batch.cost for batch in batches)
        self._start_time = clock.get_time()
        self._report_time = self._start_time
        self._update_time = -math.inf

    def record_slice(self, batch: Batch, seed: int, record: Record) -> None:
        """Account for the time slice in which a worker advanced one run of `batch`."""
        timing = self._cells[batch.cell]
        earlier = batch.paused[seed].statistics["seconds"] if seed in batch.paused else 0
        run = timing.paused.setdefault(seed, _RunTiming())
        run.seconds += (record.statistics["seconds"] - earlier) / len(batch.seeds)
        run.fraction = record.statistics.get("progress", 1)
        if timing.is_predictable and run.fraction:
            run.is_stable = run.history.confirm(run.seconds, run.seconds / run.fraction)
        self._report_time = clock.get_time()

    def record_end(self, batch: Batch, seed: int, has_failed: bool) -> None:
        """Count a run as ended. One that has failed says nothing about the time of the others."""
        timing = self._cells[batch.cell]
        run = timing.paused.pop(seed, _RunTiming())
        if has_failed:
            timing.run_count -= 1
        else:
            timing.ended_count += 1
            timing.ended_seconds += run.seconds

    def update_meter(self, worker_count: int) -> None:
        """Update the progress bar, for a sweep with `worker_count` workers."""
        now = clock.get_time()
        if now < self._update_time + _UPDATE_SECONDS:
            return
        self._update_time = now
        timings = self._cells.values()
        pending_count = sum(timing.run_count - timing.ended_count for timing in timings)
        ended_count = self._run_count - pending_count
        seconds = self._estimate_seconds(max(worker_count, 1))
        end_time = None if seconds is None else self._report_time + seconds
        self._progress_state.set_end_time(
            end_time, is_confirmed=now - self._start_time > _WARMUP_SECONDS
        )
        if (
            left := self._progress_state.remaining_seconds
        ):  # this keeps the bar moving between the workers' reports
            self._progress_state.fraction = 1 - left / (left + now - self._start_time)
        else:
            self._progress_state.fraction = (
                1 - sum(timing.cost_left for timing in timings) / self._cost
            )
        workers = f"{worker_count} worker{'s' * (worker_count != 1)}"
        self._progress_state.text = f"{ended_count:,} of {self._run_count:,} runs, {workers}"

    def _estimate_seconds(self, worker_count: int) -> float | None:
        """Estimate the wall time from the last report to the end, if every cell's is known.

        A predictable cell that has not reported is scaled by its cost from those that have.
        """
        measured = [
            (timing.run_cost, seconds)
            for timing in self._cells.values()
            if timing.is_predictable and (seconds := timing.run_seconds) is not None
        ]
        measured_cost = sum(cost for cost, _ in measured)
        measured_seconds = sum(seconds for _, seconds in measured)
        max_cost = _MAX_COST_RATIO * max((cost for cost, _ in measured), default=0)
        total = 0.0
        longest = 0.0
        for timing in self._cells.values():
            if timing.ended_count == timing.run_count:
                continue
            if (seconds := timing.run_seconds) is None:
                if not timing.is_predictable or timing.run_cost > max_cost:
                    return None
                seconds = timing.run_cost * measured_seconds / measured_cost
            seconds = min(seconds, timing.max_run_seconds) + SAVE_SECONDS
            queued_count = timing.run_count - timing.ended_count - len(timing.paused)
            paused_left = [max(seconds - run.seconds, 0) for run in timing.paused.values()]
            total += queued_count * seconds + sum(paused_left)
            longest = max(longest, seconds if queued_count else 0, *paused_left)
        return max(total / worker_count, longest)
