"""A sweep's unit of work: a few seeds of one cell, advanced for one time slice."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flowsim.runs.execution import Interrupted, run_job
from flowsim.runs.experiment import Experiment
from flowsim.runs.record import Record
from flowsim.studies.results import Cell

SLICE_SECONDS = 30.0
# The first slices are short, so that the sweep soon has an estimate of its duration.
_FIRST_SLICE_SECONDS = 2.0
_SLICE_GROWTH_FACTOR = 4
# A slice is lengthened until returning its records takes only a small fraction of it.
_MAX_BYTES_PER_SECOND = 5e6
_BATCHES_PER_WORKER = 4  # from this count on, a remainder hardly unbalances the workers
_MAX_OVERLOAD = 1.1  # the greatest cost of a divisible batch, over the mean load of a worker


@dataclass(frozen=True, eq=False)
class Batch:
    cell: Cell
    settings: Any
    seeds: list[int]
    run_cost: float
    paused: dict[int, Record] = field(default_factory=dict)  # by seed, after the last slice
    crash_count: int = 0
    was_deferred: bool = False  # whether it has waited for the other batches once

    @property
    def cost(self) -> float:
        return self.run_cost * len(self.seeds)

    @property
    def elapsed_seconds(self) -> float:
        return max((run.statistics["seconds"] for run in self.paused.values()), default=0)

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for run in self.paused.values() for array in run.arrays.values())

    @property
    def is_long(self) -> bool:
        return self.elapsed_seconds > SLICE_SECONDS

    @property
    def slice_seconds(self) -> float:
        seconds = max(_FIRST_SLICE_SECONDS, _SLICE_GROWTH_FACTOR * self.elapsed_seconds)
        return max(min(SLICE_SECONDS, seconds), self.byte_count / _MAX_BYTES_PER_SECOND)

    def split(self, batch_count: int) -> list["Batch"]:
        """Return `batch_count` batches that share the seeds evenly."""
        return [replace(self, seeds=self.seeds[k::batch_count]) for k in range(batch_count)]


def balance_batches(batches: Sequence[Batch], worker_count: int) -> list[Batch]:
    """Halve `batches` until they load `worker_count` workers evenly. Sort them by falling cost."""
    batches = sorted(batches, key=lambda batch: -batch.cost)
    mean_load = sum(batch.cost for batch in batches) / worker_count
    while divisible := next((batch for batch in batches if len(batch.seeds) > 1), None):
        count = len(batches)
        is_uneven = count < _BATCHES_PER_WORKER * worker_count and count % worker_count
        if not (is_uneven or divisible.cost > _MAX_OVERLOAD * mean_load):
            break
        batches.remove(divisible)
        batches = sorted([*batches, *divisible.split(2)], key=lambda batch: -batch.cost)
    return batches


def prioritize_unpredictable_cells(
    experiment: type[Experiment], batches: Sequence[Batch]
) -> list[Batch]:
    """Return `batches`, led by one batch of each cell whose time `experiment` cannot predict."""
    first_batches = {batch.cell: batch for batch in reversed(batches)}.values()
    promoted = {batch for batch in first_batches if not experiment.is_predictable(batch.settings)}
    return sorted(batches, key=lambda batch: batch not in promoted)


def run_slice(experiment: type[Experiment], runs: Sequence[Any], seconds: float) -> list[Record]:
    """Advance `runs` for `seconds` in a worker, without accessing any file.

    Each of `runs` is a record, or the settings of a new run.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    records = (run if isinstance(run, Record) else experiment.start(run) for run in runs)
    # With files, a job checkpoints on SIGTERM before it stops.
    files: list[Any] = [_InMemoryRunFile() for _ in runs]
    try:
        return run_job(experiment, records, files, progress=False, pause_after=seconds)
    except Interrupted:
        return [file.record for file in files]


class _InMemoryRunFile:
    """A substitute for `RunFile` that keeps the last record."""

    path = "FILE"

    def save(self, record: Record) -> None:
        self.record = record
