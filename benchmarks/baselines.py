"""Timing another solver at the accuracy that flowsim promises."""

import math
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import with_torch
from benchmarks.timing import (
    Row,
    build_speedup_row,
    compute_neuron_error,
    time_fastest_call,
    time_interleaved,
)

REFERENCE_TOLERANCE = 1e-8  # of the flowsim run against which errors are measured
_TARGET_ERROR = 1e-6  # relative, for each neuron: flowsim's default tolerance
_MIN_RTOL = 1e-12  # a baseline that needs less disagrees with the reference solution


class Trial(NamedTuple):
    """A baseline's time and error at one relative tolerance."""

    seconds: float
    rtol: float
    error: float


def tune_tolerance(solve: Callable[[float], np.ndarray], reference: np.ndarray) -> Trial:
    """Tighten rtol by powers of √10 until `solve(rtol)` matches `reference` (runs, 3, m, n)."""
    rtol = _TARGET_ERROR
    while rtol >= _MIN_RTOL:
        seconds, weights = time_fastest_call(partial(solve, rtol), budget=0.2)
        if (error := compute_neuron_error(weights, reference)) <= _TARGET_ERROR:
            return Trial(seconds, rtol, error)
        rtol /= math.sqrt(10) ** max(1, round(2 * math.log10(error / _TARGET_ERROR)))
    raise RuntimeError(f"a baseline and flowsim disagree by {error:.1e}")


def compare_with_torchdiffeq(
    work: str,
    solve: Callable[[], object],
    error: float,
    table: np.ndarray,
    initial: np.ndarray,
    reference: np.ndarray,
    until: float,
    **model: Any,
) -> Row:
    """Return the row for `work`. torchdiffeq gets a new process, where it is up to twice as fast.

    Args:
        solve: Does the work with flowsim, whose error is `error`.
        table: The group's multiplication table (n, n).
        initial: The weights (runs, 3, m, n) at t = 0.
        reference: The accurate weights (runs, 3, m, n) at t = `until`.
        model: flowsim's settings of the architecture, activation and loss.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:

        def solve_baseline(rtol: float) -> np.ndarray:
            return pool.apply(with_torch.solve_flow, (table, initial, until, rtol), model)

        pool.apply(with_torch.solve_flow, (table, initial, 1e-3, 1e-3))  # loads torch
        trial = tune_tolerance(solve_baseline, reference)
        seconds, baseline_seconds = time_interleaved(
            solve, partial(solve_baseline, trial.rtol), budget=2
        )
    check = f"errors {error:.0e} and {trial.error:.0e}"
    return build_speedup_row(work, seconds, "torchdiffeq", baseline_seconds, check)
