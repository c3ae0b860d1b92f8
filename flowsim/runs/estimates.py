"""Estimating a job's time, memory and disk space from a short probe of the job."""

import bisect
from dataclasses import dataclass
from typing import Any

from flowsim.runs.experiment import Experiment
from flowsim.support import clock
from flowsim.support.times import format_duration

PROBE_SECONDS = 2.0
PROCESS_BYTES = 150e6  # an interpreter with its libraries
# Up to two steps load a kernel or a library, so a third is needed to recognise them.
_MAX_LOADING_STEPS = 2
_MIN_PROBE_STEPS = _MAX_LOADING_STEPS + 1
# Such a step exceeds both this multiple of the median step and this duration.
_LOADING_FACTOR = 20
_LOADING_SECONDS = 0.15


@dataclass(frozen=True, repr=False)
class Estimate:
    """Wall-clock time on this machine, peak memory and disk space. None of them is a bound."""

    seconds: float
    memory_bytes: int
    file_bytes: int

    def describe(self) -> str:
        """Return the estimate as one line of text."""
        return (
            f"estimate: {format_duration(self.seconds)}, {_format_bytes(self.memory_bytes)} of "
            f"memory, {_format_bytes(self.file_bytes)} on disk"
        )

    def __repr__(self) -> str:
        return self.describe()


def estimate_run(experiment: type[Experiment], settings: Any) -> Estimate:
    """Estimate a run of `experiment`. `settings` that the run would refuse are refused here too."""
    experiment.check(settings)
    memory_bytes = PROCESS_BYTES + experiment.memory(settings).total()
    seconds = min(estimate_job_seconds(experiment, settings), settings.max_seconds or float("inf"))
    return Estimate(seconds, int(memory_bytes), int(experiment.file_bytes(settings)))


def estimate_job_seconds(
    experiment: type[Experiment], settings: Any, run_count: int = 1, seconds: float = PROBE_SECONDS
) -> float:
    """Estimate the seconds of a job of `run_count` runs with `settings`.

    A proxy job runs for `seconds`. Its time is extrapolated by its progress, and scaled by cost.
    """
    proxy = experiment.make_proxy_settings(settings)
    seeds = range(proxy.seed, proxy.seed + run_count)
    job = experiment.job([experiment.start(proxy.replace(seed=seed)) for seed in seeds])
    durations: list[float] = []
    is_running = True
    while is_running and (len(durations) < _MIN_PROBE_STEPS or _sum_durations(durations) < seconds):
        start_time = clock.get_time()
        is_running = job.advance()
        bisect.insort(durations, clock.get_time() - start_time)
    fraction = job.progress()[0] if is_running else 1
    return _sum_durations(durations) / fraction * experiment.cost(settings) / experiment.cost(proxy)


def _sum_durations(durations: list[float]) -> float:
    """Sum the sorted step `durations`, with the median in place of a step that loaded code."""
    median = durations[max(len(durations) // 2 - 1, 0)]
    threshold = max(_LOADING_FACTOR * median, _LOADING_SECONDS)
    longest = durations[-_MAX_LOADING_STEPS:]
    return sum(durations) - sum(duration - median for duration in longest if duration > threshold)


def _format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
