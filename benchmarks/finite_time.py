"""The standard model to t = 1e9, against diffrax and torchdiffeq.

flowsim runs at its defaults. Each baseline's tolerance is tightened until it is as accurate as
flowsim promises to be, and diffrax uses the fastest of three solvers.
"""

import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np

import flowsim
from benchmarks import with_diffrax
from benchmarks.baselines import REFERENCE_TOLERANCE, compare_with_torchdiffeq, tune_tolerance
from benchmarks.timing import (
    Row,
    build_speedup_row,
    compute_neuron_error,
    describe_size,
    measure_process,
    time_interleaved,
)

_END_TIME = 1e9
_MAX_SMALL_HIDDEN_SIZE = 1e4  # order² × width, below which start-up outweighs the solve
# Each size is a group, a width and a seed count.
_CPU_SIZES = [("S3", 256, 1), ("S3", 256, 64), ("S4", 512, 1), ("A5", 256, 1)]
_DEVICE_SIZES = [("S3", 256, 4096), ("S4", 512, 64), ("S5", 4096, 1)]
_OTHER_SIZES = [
    ("D5", 100, 24),
    ("C7", 64, 128),
    ("S3", 8192, 1),
    ("C31", 128, 1),
    ("A4", 512, 1),
    ("Q8", 128, 1),
]


def compare_standard_sizes(device: str) -> Iterator[Row]:
    """Yield the rows for the sizes that suit `device`."""
    for size in _CPU_SIZES if device == "cpu" else _DEVICE_SIZES:
        yield from compare_size(*size, device=device)


def compare_other_sizes() -> Iterator[Row]:
    """Yield the rows for further groups, widths and seed counts, on the CPU."""
    for size in _OTHER_SIZES:
        yield from compare_size(*size)


def compare_size(name: str, width: int, seed_count: int, device: str = "cpu") -> Iterator[Row]:
    """Yield the rows for `seed_count` runs of that `width` on the group `name`, on `device`."""
    table = flowsim.group(name).table
    solve = partial(
        flowsim.ensemble, name, width=width, seeds=seed_count, until=_END_TIME, device=device
    )
    initial, final = np.array([run.weights[[0, -1]] for run in solve()]).swapaxes(0, 1)
    reference = np.array([run.final_weights for run in solve(tolerance=REFERENCE_TOLERANCE)])
    error = compute_neuron_error(final, reference)
    work = f"{describe_size(name, width, seed_count)}, to t = 1e9"

    solvers = {}
    trials = {}
    for method in with_diffrax.METHODS:
        solvers[method] = with_diffrax.make_flow_solver(table, method, _END_TIME)
        solvers[method](np.zeros_like(initial), 1e-3)  # compiles
        trials[method] = tune_tolerance(partial(solvers[method], initial), reference)
    method = min(trials, key=lambda method: trials[method].seconds)
    rtol = trials[method].rtol
    baseline = f"diffrax {method}"
    seconds, baseline_seconds = time_interleaved(solve, partial(solvers[method], initial, rtol))
    check = f"errors {error:.0e} and {trials[method].error:.0e}"
    if seed_count == 1 and width * table.size < _MAX_SMALL_HIDDEN_SIZE:
        yield build_speedup_row(f"{work}, warm", seconds, baseline, baseline_seconds, check)
        with tempfile.TemporaryDirectory() as directory:
            problem_path = f"{directory}/problem.npz"
            np.savez(problem_path, table=table, initial=initial, method=method, rtol=rtol)
            command = f"run --group {name} --width {width} --until 1e9 --overwrite --out".split()
            seconds, baseline_seconds = time_interleaved(
                partial(measure_process, "-m", "flowsim", *command, f"{directory}/run.h5"),
                partial(measure_process, "-m", "benchmarks.with_diffrax", problem_path),
            )
        yield build_speedup_row(f"{work}, whole process", seconds, baseline, baseline_seconds)
        return
    yield build_speedup_row(work, seconds, baseline, baseline_seconds, check)
    if device == "cpu":
        yield compare_with_torchdiffeq(work, solve, error, table, initial, reference, _END_TIME)
