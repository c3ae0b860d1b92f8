"""Running a job until it ends, pauses, exhausts its wall-clock budget or is interrupted."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from flowsim.runs.advice import advise_continuation
from flowsim.runs.checkpointer import Checkpointer
from flowsim.runs.estimates import estimate_job_seconds
from flowsim.runs.experiment import Experiment, Job
from flowsim.runs.record import Record
from flowsim.runs.signals import defer_signals
from flowsim.support import clock
from flowsim.support.progress import LONG_WORK_SECONDS, show_progress
from flowsim.support.threads import Cancelled, cancel_when

if TYPE_CHECKING:
    from flowsim.storage.writer import RunFile

CHECKPOINT_SECONDS = 30.0
_STEP_GRACE_SECONDS = 1.0  # a signal or the budget cancels a step only after this grace period
# A run that costs this many times its proxy reports progress too late for an early time estimate.
_SLOW_COST_RATIO = 30


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM arrived, and the runs were checkpointed."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def run_job[R: Record](
    experiment: type[Experiment],
    initial_records: Iterable[R],
    files: Sequence["RunFile"] = (),
    progress: bool = True,
    pause_after: float = math.inf,
    new_settings: Sequence[Any] = (),
) -> list[R]:
    """Advance runs of `experiment` that differ only in their seed, and return their records.

    Args:
        initial_records: May be lazy, so that creating them shows as progress and uses the budget.
        files: An open file for each run, or none.
        progress: Whether to show a progress bar.
        pause_after: Seconds after which runs are returned as `unfinished`. A pause never cancels a
            step, since a run with longer steps would then never advance.
        new_settings: The settings of the runs that are new, so that a long job can announce its
            duration before their records exist.
    """
    start_time = clock.get_time()
    with show_progress("starting", progress) as progress_state:
        if progress and new_settings:
            progress_state.remaining_seconds = _estimate_slow_job(
                experiment, new_settings[0], len(new_settings)
            )
        records = list(initial_records)
        progress_state.is_predictable = experiment.is_predictable(records[0].settings)
        job = experiment.job(records)
        checkpointer = Checkpointer(job, records, files, start_time)
        with defer_signals(bool(files)) as signals:
            if len(files) == 1:  # a batch often ends sooner than its files could be written
                checkpointer.save_records()
            progress_state.fraction, progress_state.text = job.progress()
            while _advance_job(job, lambda: bool(signals) or checkpointer.is_out_of_time()):
                if signals:
                    checkpointer.save_records()
                    advice = advise_continuation([file.path for file in files], records[0].settings)
                    raise Interrupted(signals[0], f"interrupted; {advice}")
                if checkpointer.is_out_of_time() or checkpointer.elapsed_seconds > pause_after:
                    break
                next_save_seconds = checkpointer.last_save_seconds + CHECKPOINT_SECONDS
                if files and checkpointer.elapsed_seconds > next_save_seconds:
                    checkpointer.save_records()
                if progress:
                    fraction, text = job.progress()
                    progress_state.report(fraction, text, checkpointer.remaining_seconds)
            return checkpointer.save_records(checkpointer.is_out_of_time())


def _estimate_slow_job(experiment: type[Experiment], settings: Any, run_count: int) -> float | None:
    """Return a job's seconds from a probe, or None unless it is both predictable and slow."""
    budget = settings.max_seconds or math.inf
    if not experiment.is_predictable(settings) or budget <= LONG_WORK_SECONDS:
        return None
    proxy_cost = experiment.cost(experiment.make_proxy_settings(settings))
    if experiment.cost(settings) <= _SLOW_COST_RATIO * proxy_cost:
        return None
    return min(run_count * estimate_job_seconds(experiment, settings), budget)


def _advance_job(job: Job, must_stop: Callable[[], bool]) -> bool:
    """Take a step, or cancel it if `must_stop()`. Return False once all runs have ended."""
    deadline = clock.get_time() + _STEP_GRACE_SECONDS
    with suppress(Cancelled), cancel_when(lambda: clock.get_time() > deadline and must_stop()):
        return job.advance()
    return True
