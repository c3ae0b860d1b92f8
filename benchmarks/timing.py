"""Timers, error norms and table rows for the benchmarks."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MAX_ROUNDS = 30  # further rounds hardly lower a minimum
# A child inherits its parent's peak memory, so it is started from this small parent.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Row(NamedTuple):
    """One row of the printed table."""

    work: str
    duration: str
    baseline: str
    result: str
    check: str = ""


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that one call of `function` takes, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_fastest_call(function: Callable[[], Any], budget: float = 2.0) -> tuple[float, Any]:
    """Call `function` for `budget` seconds. Return the shortest time and the last result."""
    times: list[float] = []
    while sum(times) < budget:
        seconds, result = time_call(function)
        times.append(seconds)
    return min(times), result


def time_interleaved(*functions: Callable[[], Any], budget: float = 5.0) -> list[float]:
    """Return the shortest time of each of `functions`, over rounds that fill `budget` seconds.

    Interleaving exposes all of them to the same changes in a shared machine's load.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _MAX_ROUNDS and sum(map(sum, rounds)) < budget:
        rounds.append([time_call(function)[0] for function in functions])
    return [min(times) for times in zip(*rounds, strict=True)]


def measure_process(*arguments: str) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak bytes of a Python process with `arguments`."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *arguments]
    seconds, kilobytes = subprocess.check_output(command).split()
    return float(seconds), 1024 * float(kilobytes)


def format_duration(seconds: float) -> str:
    """Format `seconds` in s or ms."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"


def build_speedup_row(
    work: str, seconds: float, baseline: str, baseline_seconds: float, check: str = ""
) -> Row:
    """Return the row for `work`, whose result is `baseline_seconds` / `seconds`."""
    return Row(
        work,
        format_duration(seconds),
        f"{baseline}: {format_duration(baseline_seconds)}",
        f"{baseline_seconds / seconds:.2f}x",
        check,
    )


def describe_size(group_name: str, width: int, seed_count: int = 1) -> str:
    """Describe a job of `seed_count` runs of that `width` on the group `group_name`."""
    return f"{group_name}, m = {width:,}" + (f", {seed_count:,} seeds" if seed_count > 1 else "")


def compute_neuron_error(weights: np.ndarray, reference: np.ndarray) -> float:
    """Return the largest relative error of a neuron of `weights` (..., 3, m, n) to `reference`."""
    errors = np.linalg.norm(weights - reference, axis=(-3, -1))
    return float((errors / np.linalg.norm(reference, axis=(-3, -1))).max())
