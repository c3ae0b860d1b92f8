"""Estimating the time, memory and disk space of a sweep."""

import math
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowsim.experiments.dispatch import get_experiment
from flowsim.runs.estimates import PROCESS_BYTES, Estimate, estimate_job_seconds
from flowsim.runs.experiment import Experiment
from flowsim.studies.local import LocalPool
from flowsim.studies.progress import SAVE_SECONDS
from flowsim.studies.results import RUNS_DIRECTORY, Cell, parse_study_for_directory
from flowsim.studies.study import Study, StudySpec
from flowsim.studies.sweeping import get_worker_count
from flowsim.support.machine import count_cores

# Together these keep the estimate to a few seconds.
_PROBE_COUNT = 4
_PROBE_SECONDS = 1.0
_MAX_PROBED_RUNS = 16  # a larger batch is hardly cheaper per run
_WORKER_STARTUP_SECONDS = 1.0


class _PendingCell(NamedTuple):
    settings: Any
    run_cost: float
    run_count: int


def estimate_sweep(
    study: StudySpec, out: str | PathLike[str] | None = None, workers: int | None = None
) -> Estimate:
    """Estimate a sweep of `study` by `workers` processes on this machine.

    Runs that have a file in the directory `out` count as done.
    """
    parsed = parse_study_for_directory(study, out)
    experiment = get_experiment(parsed.kind)
    worker_count = get_worker_count(workers, parsed)
    cells = _list_pending_cells(experiment, parsed, out)
    if not cells:
        return Estimate(0, int(PROCESS_BYTES), 0)
    run_counts = [cell.run_count for cell in cells]
    worker_count = min(worker_count, sum(run_counts))
    runs_per_worker = math.ceil(sum(run_counts) / worker_count)
    batch_sizes = [
        min(cell.run_count, runs_per_worker, experiment.batch_size(cell.settings)) for cell in cells
    ]
    run_seconds = _estimate_run_seconds(experiment, cells, batch_sizes)
    seconds = max(run_seconds @ run_counts / min(worker_count, count_cores()), run_seconds.max())
    batch_bytes = max(
        experiment.memory(cell.settings, size).total()
        for cell, size in zip(cells, batch_sizes, strict=True)
    )
    return Estimate(
        _WORKER_STARTUP_SECONDS + float(seconds),
        int(PROCESS_BYTES + worker_count * (PROCESS_BYTES + batch_bytes)),
        int(sum(cell.run_count * experiment.file_bytes(cell.settings) for cell in cells)),
    )


def _list_pending_cells(
    experiment: type[Experiment], study: Study, out: str | PathLike[str] | None
) -> list[_PendingCell]:
    """Return the cells of `study` that have runs without a file in `out`, by rising cost."""
    cells = []
    for key, (settings, seeds) in study.cells.items():
        experiment.check(settings)
        cell = Cell(Path(out or "", RUNS_DIRECTORY, key).expanduser(), {}, seeds)
        if run_count := sum(not (out and cell.path(seed).exists()) for seed in seeds):
            cells.append(_PendingCell(settings, experiment.cost(settings), run_count))
    return sorted(cells, key=lambda cell: cell.run_cost)


def _estimate_run_seconds(
    experiment: type[Experiment], cells: list[_PendingCell], batch_sizes: list[int]
) -> np.ndarray:
    """Return the seconds (cells,) of one run of each of `cells`, in batches of `batch_sizes`.

    The cells at evenly spaced quantiles of the total cost are probed. Each other cell is scaled
    from the probed one that is nearest in cost.
    """
    costs = np.array([cell.run_cost for cell in cells], float)
    cumulative_costs = np.cumsum(costs * [cell.run_count for cell in cells])
    quantiles = (np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT
    probed = np.unique(np.searchsorted(cumulative_costs, cumulative_costs[-1] * quantiles))
    seconds_per_cost = []
    with closing(LocalPool(1)) as pool:  # single-threaded, like a sweep's worker
        for index in probed:
            run_count = min(batch_sizes[index], _MAX_PROBED_RUNS)
            future = pool.submit(
                estimate_job_seconds, experiment, cells[index].settings, run_count, _PROBE_SECONDS
            )
            seconds_per_cost.append(future.result() / run_count / costs[index])
    nearest = abs(np.log(costs[:, None] / costs[probed])).argmin(axis=1)
    budgets = [cell.settings.max_seconds or math.inf for cell in cells]
    return np.minimum(costs * np.take(seconds_per_cost, nearest), budgets) + SAVE_SECONDS
