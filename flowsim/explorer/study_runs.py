"""Read the runs of a study, or several run files, and keep of each only what its page shows."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowsim.experiments.dispatch import load
from flowsim.explorer.multiplicities import compute_all_multiplicities
from flowsim.grokking.run import GrokRun
from flowsim.measures.timeline import Timeline
from flowsim.network.run import Run
from flowsim.reports.conjecture.run_statistics import Thresholds, compute_verdict_statistics
from flowsim.reports.conjecture.samples import is_run_complete
from flowsim.runs.identity import compute_identity
from flowsim.runs.record import Record
from flowsim.studies.local import LocalPool
from flowsim.studies.results import Cell
from flowsim.support.errors import InputError, StoreError
from flowsim.support.machine import count_cores

TRANSFORMER_QUANTITIES = [
    ["single_frequency", "single-frequency fraction"],
    ["max_accuracy", "maximum validation accuracy"],
    ["point", "grokking point (runs that grok)"],
]
_CURVE_POINTS = 48  # of each run; the page of the run itself has the detail
_RUNS_PER_PROCESS = 150  # reading fewer takes less time than starting a worker
_MAX_PROCESSES = 8
_BATCH_SIZE = 25  # about a tenth of a second, which is the longest that a process is idle


class RunSource(NamedTuple):
    """A run in memory, the path of a run file, or a seed of a study's cell."""

    name: str
    location: Record | Path | Cell
    seed: int = 0


@dataclass(eq=False)
class RunSummary:
    """One run. If its file is missing or unreadable, only the first four attributes are set."""

    name: str
    seed: int
    status: str
    message: str
    kind: str = ""
    settings: Any = None
    identity: str = ""
    is_edited: bool = False
    is_complete: bool = False
    timeline: Any = None  # of a network
    # final (deltas, quantities, columns): the last values. The columns of a network are its classes
    #     and their total.
    # times (points,): log_time, or the steps of a transformer.
    # curves (deltas, quantities, columns, points): ν, or (1, 1, 2, points) for two accuracies.
    # A network also has those of `compute_verdict_statistics`.
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def summarise_runs(sources: Sequence[RunSource], thresholds: Thresholds) -> list[RunSummary]:
    """Summarise each of `sources` at `thresholds`, in several processes if there are many files."""
    process_count = min(count_cores(), _MAX_PROCESSES, len(sources) // _RUNS_PER_PROCESS)
    if process_count < 2 or any(isinstance(source.location, Record) for source in sources):
        return _summarise_batch(sources, thresholds)
    batches = [
        sources[start : start + _BATCH_SIZE] for start in range(0, len(sources), _BATCH_SIZE)
    ]
    with closing(LocalPool(process_count - 1)) as pool:
        futures = [pool.submit(_summarise_batch, batch, thresholds) for batch in batches]
        # This process takes batches from the end of the queue, until it meets the workers.
        results = [
            _summarise_batch(batch, thresholds) if future.cancel() else future.result()
            for batch, future in zip(batches[::-1], futures[::-1], strict=True)
        ]
    return [summary for result in results[::-1] for summary in result]


def _summarise_batch(sources: Sequence[RunSource], thresholds: Thresholds) -> list[RunSummary]:
    return [_summarise_source(source, thresholds) for source in sources]


def _summarise_source(source: RunSource, thresholds: Thresholds) -> RunSummary:
    name, location, seed = source
    if not isinstance(location, Cell):
        run = location if isinstance(location, Record) else load(location, weights=False)
        return _summarise_run(name, run, run.settings.max_evaluations, thresholds)
    if not location.path(seed).exists():
        return RunSummary(name, seed, "missing", "not started")
    try:
        run = location.load(seed)
    except StoreError as error:  # as in a report, one damaged file does not hide a study
        message = str(error).replace(str(location.path(seed)), name)
        return RunSummary(name, seed, "unreadable", message)
    return _summarise_run(name, run, location.settings["max_evaluations"], thresholds)


def _summarise_run(
    name: str, run: Record, max_evaluations: int | None, thresholds: Thresholds
) -> RunSummary:
    summary = RunSummary(name, run.settings.seed, run.status, run.message, run.KIND, run.settings)
    summary.identity = compute_identity(run.settings)
    if isinstance(run, Run):
        summary.is_edited = len(run.edit_log_time) > 0
        summary.is_complete = is_run_complete(run, max_evaluations)
        summary.timeline = Timeline.from_frames(run.log_time, run.log_loss)
        frames = _select_frames(run.log_time, summary.timeline.build_grid(_CURVE_POINTS))
        curves = compute_all_multiplicities(run, thresholds.deltas, frames)
        summary.arrays = compute_verdict_statistics(run, thresholds) | {
            "final": curves[..., -1].copy(),
            "times": run.log_time[frames],
            "curves": curves.astype(np.float32),
        }
    elif isinstance(run, GrokRun):
        summary.is_complete = run.status == "horizon"
        summary.arrays = _summarise_transformer(run, thresholds.deltas)
    else:
        raise InputError(f"there is no page for a run of the kind {run.KIND}; use inspect")
    return summary


def _summarise_transformer(run: GrokRun, deltas: Sequence[float]) -> dict[str, np.ndarray]:
    metrics = run.metrics()
    frames = _select_frames(run.step, np.linspace(0, run.step[-1], _CURVE_POINTS))
    final = [
        [
            run.single_frequency(1 - delta)[-1].sum() / run.settings.neurons,
            metrics.max_accuracy,
            metrics.point if metrics.grokked else np.nan,
        ]
        for delta in deltas
    ]
    return {
        "final": np.array(final, float)[..., None],
        "times": run.step[frames],
        "curves": np.array([[[run.train_accuracy[frames], run.validation_accuracy[frames]]]]),
    }


def _select_frames(times: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return index 0, and that of the last of `times` (frames,) up to each point of `grid`."""
    return np.union1d([0], np.maximum(np.searchsorted(times, grid, side="right") - 1, 0))
