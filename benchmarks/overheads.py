"""What flowsim costs beyond the arithmetic, and how that scales."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flowsim
from benchmarks.timing import (
    Row,
    build_speedup_row,
    format_duration,
    measure_process,
    time_fastest_call,
    time_interleaved,
)
from flowsim.support.threads import configure_numerics, parallel_map

# The least that `flowsim inspect` and `flowsim plot` must do, with h5py and matplotlib alone.
_READ_PROGRAM = """
import h5py, sys
file = h5py.File(sys.argv[1])
shares = file["shares"][:]
file["norms"][:]
"""
_PLOT_PROGRAM = f"""{_READ_PROGRAM}
from matplotlib.figure import Figure
figure = Figure()
figure.subplots().plot(shares[:, 0])
figure.savefig(sys.argv[2], dpi=300)
"""
_GRADIENT_SIZES = [("S4", 512), ("A5", 512), ("S5", 1024)]
_LARGE_SIZES = [("S5", 4096), ("C113", 512)]
_WIDTHS = (1000, 10_000, 100_000)
_TYPICAL_JOBS: dict[str, dict[str, Any]] = {
    "S3, m = 256, to the limit": {"group": "S3", "seeds": 1},
    "S3, m = 256, 64 seeds, to t = 1e9": {"group": "S3", "seeds": 64, "until": 1e9},
    "S4, m = 512, to t = 1e9": {"group": "S4", "width": 512, "seeds": 1, "until": 1e9},
}
_OTHER_SETTINGS: list[dict[str, Any]] = [
    {"weight_decay": 1e-3},
    {"activation": "softplus", "until": 1e9},
    {"activation": "relu", "until": 1e6, "width": 64},
    {"train_fraction": 0.8},
    {"architecture": "bilinear"},
    {"loss": "squared"},
    {"dynamics": "surrogate", "width": 10_000},
    {"dynamics": "adamw", "weight_decay": 0.1, "until": 5000},
    {"dynamics": "muon", "until": 5000},
    {"solver": "dopri5", "until": 1e9},
]


def _build_overhead_row(work: str, seconds: float, baseline: str, baseline_seconds: float) -> Row:
    return Row(
        work,
        format_duration(seconds),
        f"{baseline}: {format_duration(baseline_seconds)}",
        f"{seconds / baseline_seconds:.2f} times as long",
    )


def measure_gradient() -> Iterator[Row]:
    """Yield the time of one gradient against that of its three matrix products."""
    for name, width in _GRADIENT_SIZES:
        yield _measure_gradient_size(name, width)


def _measure_gradient_size(name: str, width: int) -> Row:
    """The products use BLAS's threads or flowsim's, whichever is faster."""
    rng = np.random.default_rng(0)
    network = flowsim.Settings(group=name).training.network
    order = network.order
    pair_count = order**2
    weights = 0.1 * rng.normal(size=(1, 3, order, width))
    output_weights = weights[0, 2]
    hidden = rng.normal(size=(pair_count, width))
    residual = rng.normal(size=(order, pair_count))
    cotangent = np.empty_like(hidden)
    halves = [slice(0, pair_count // 2), slice(pair_count // 2, None)]

    def compute_products(pairs: slice) -> None:
        np.matmul(output_weights, hidden[pairs].T)
        np.matmul(residual[:, pairs], hidden[pairs])
        np.matmul(residual[:, pairs].T, output_weights, out=cotangent[pairs])

    blas_seconds, _ = time_fastest_call(partial(compute_products, slice(None)), budget=1)
    time.sleep(0.5)  # BLAS's threads busy-wait for a while after their work
    with configure_numerics():
        calls = (
            partial(network.compute_gradient, weights),
            lambda: list(parallel_map(compute_products, halves)),
        )
        rounds = [[time_fastest_call(call, budget=0.1)[0] for call in calls] for _ in range(15)]
    seconds, split_seconds = np.min(rounds, axis=0)
    work = f"One field evaluation, {name}, m = {width}"
    return _build_overhead_row(work, seconds, "three products", min(blas_seconds, split_seconds))


def measure_width_scaling() -> Iterator[Row]:
    """Yield the cost of whole processes at several widths, then of reading the widest run."""
    with tempfile.TemporaryDirectory() as directory:
        run_path = f"{directory}/run.h5"
        figure_path = f"{directory}/figure.png"
        narrowest_seconds = None
        for width in _WIDTHS:
            command = f"-m flowsim run --width {width} --overwrite --out".split()
            repeats = 3 if width == _WIDTHS[0] else 1
            seconds, memory = min(measure_process(*command, run_path) for _ in range(repeats))
            narrowest_seconds = narrowest_seconds or seconds
            file_bytes = Path(run_path).stat().st_size
            yield Row(
                f"S3, m = {width:,}, to the limit",
                format_duration(seconds),
                f"{memory / 1e6:,.0f} MB of memory, file {file_bytes / 1e6:.0f} MB",
                f"{seconds / narrowest_seconds:.1f} times m = {_WIDTHS[0]:,}",
                flowsim.load(run_path, weights=False).status,
            )
        for command, program in (
            (["inspect", run_path], _READ_PROGRAM),
            (["plot", run_path, "--overwrite", "--out", figure_path], _PLOT_PROGRAM),
        ):
            seconds, baseline_seconds = time_interleaved(
                partial(measure_process, "-m", "flowsim", *command),
                partial(measure_process, "-c", program, run_path, figure_path),
            )
            work = f"`{command[0]}`, m = {_WIDTHS[-1]:,}"
            yield _build_overhead_row(work, seconds, "the libraries alone", baseline_seconds)


def measure_large_groups() -> Iterator[Row]:
    """Yield the time and the memory of the first evaluations on groups of order over 100."""
    for name, width in _LARGE_SIZES:
        command = f"-m flowsim run --group {name} --width {width} --max-evaluations 20"
        seconds, memory = measure_process(*command.split())
        work = f"{name}, m = {width}, 20 evaluations"
        yield Row(work, format_duration(seconds), "", f"{memory / 1e6:,.0f} MB")


def measure_cpu_contention() -> Iterator[Row]:
    """Yield the slowdown of typical jobs while another process occupies one core."""
    for work, settings in _TYPICAL_JOBS.items():
        solve = partial(flowsim.ensemble, **settings)
        idle_seconds, _ = time_fastest_call(solve)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as competitor:
            try:
                busy_seconds, _ = time_fastest_call(solve)
            finally:
                competitor.kill()
        yield _build_overhead_row(f"{work}, one core busy", busy_seconds, "idle", idle_seconds)


def measure_saving() -> Iterator[Row]:
    """Yield the time of typical jobs that write their run files, against that without files."""
    for work, settings in _TYPICAL_JOBS.items():
        solve = partial(flowsim.ensemble, **settings)
        with tempfile.TemporaryDirectory() as directory:
            seconds, baseline_seconds = time_interleaved(
                partial(solve, out=directory, overwrite=True), solve, budget=4
            )
        yield _build_overhead_row(f"{work}, with files", seconds, "without", baseline_seconds)


def measure_save_at() -> Iterator[Row]:
    """Yield the slowdown of a run from 100 times in `save_at`."""
    solve = partial(flowsim.simulate, "S3", until=1e9)
    seconds, baseline_seconds = time_interleaved(
        partial(solve, save_at=np.arange(1, 101)), solve, budget=2
    )
    work = "S3, m = 256, to t = 1e9, with 100 times in `save_at`"
    yield _build_overhead_row(work, seconds, "without", baseline_seconds)


def measure_sweep_scaling() -> Iterator[Row]:
    """Yield the speedup of a sweep from a second worker."""
    study = {"group": ["S3", "D4"], "width": [64, 128], "tau": [0.1, 1.0], "seeds": 4}

    def run_sweep(worker_count: int) -> None:
        with tempfile.TemporaryDirectory() as directory:  # a sweep skips the runs that exist
            flowsim.sweep(study, directory, workers=worker_count)

    seconds, serial_seconds = time_interleaved(partial(run_sweep, 2), partial(run_sweep, 1))
    yield build_speedup_row(
        "Sweep of 32 runs on two workers", seconds, "one worker", serial_seconds
    )


def measure_other_settings() -> Iterator[Row]:
    """Yield the time and the evaluations of a run on S3 at settings other than the defaults."""
    for settings in _OTHER_SETTINGS:
        simulate = partial(flowsim.simulate, "S3", **settings)
        simulate()  # imports what these settings need
        seconds, run = time_fastest_call(simulate, budget=1)
        work = "S3, " + ", ".join(f"{k} {v}" for k, v in ({"width": 256} | settings).items())
        evaluations = f"{run.statistics['evaluations']:,} evaluations"
        yield Row(work, format_duration(seconds), "", evaluations, run.status)
