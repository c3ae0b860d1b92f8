"""The asymptotic phase, against diffrax's and SciPy's solvers on flowsim's field with capped −ln L.

A baseline starts, at no cost, where its cap is reached. It may use any of the caps and tolerances
below that keep every frozen neuron's shares within flowsim's target error. A trial is cancelled
once it has taken longer than the fastest so far, so every reported time is of a complete solve.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import jax
import numpy as np
from scipy import integrate

import flowsim
from benchmarks import with_diffrax
from benchmarks.timing import Row, build_speedup_row, describe_size, time_call, time_fastest_call
from flowsim.measures.purity import compute_shares_and_norms

_TARGET_SHARE_ERROR = 5e-3
_END_LOG_TIME = 1e15
_TIMEOUT_SECONDS = 60.0
# Each trial is a method, a cap on −ln L and a relative tolerance.
_EXPLICIT_TRIALS = list(
    product(("Bosh3", "Tsit5", "Dopri5"), (300, 1000, 5000), (1e-4, 1e-5, 1e-6))
)
# An implicit method's cost hardly depends on the cap.
_IMPLICIT_TRIALS = list(product(("BDF", "LSODA", "Radau", "Kvaerno3"), (5000,), (1e-3, 1e-4, 1e-5)))
_MAX_IMPLICIT_WEIGHT_COUNT = 1000  # up to which a dense Jacobian is affordable
_SEGMENT_COUNT = (
    50  # a diffrax solve cannot be interrupted, so the deadline is checked between these
)

# (weights (3, m, n), Δ ln scale, rtol, deadline) ↦ the final weights, or None on failure or timeout
type Solver = Callable[[np.ndarray, float, float, float], np.ndarray | None]


def compare_asymptotic_phase(device: str) -> Iterator[Row]:
    """Yield the rows for a narrow and a wider network on `device`."""
    yield compare_size("S3", 40, device)
    yield compare_size("D4", 200, device)


def compare_size(name: str, width: int, device: str = "cpu") -> Row:
    """Return the row for one run of that `width` on the group `name`, on `device`."""
    group = flowsim.group(name)
    solve = partial(flowsim.simulate, group, width=width, device=device)
    until = _format_time(_END_LOG_TIME)
    seconds, run = time_fastest_call(partial(solve, until=until))
    reference = solve(until=until, tolerance=1e-8)
    is_frozen = ~solve().growing

    def compute_share_error(weights: np.ndarray) -> float:
        shares, _ = compute_shares_and_norms(weights.mT, group)
        return float(abs(shares - reference.shares[-1])[is_frozen].max())

    trials = _EXPLICIT_TRIALS
    if run.final_weights.size <= _MAX_IMPLICIT_WEIGHT_COUNT:
        trials = _IMPLICIT_TRIALS + trials
    best_seconds = _TIMEOUT_SECONDS
    best_label = None
    best_error = math.nan
    solvers = {}
    timed_out = set()
    for method, cap, rtol in trials:
        if (method, cap) in timed_out:  # a tighter tolerance would only be slower
            continue
        initial = run.weights_at(_format_time(cap))
        is_scipy = hasattr(integrate, method)
        if method not in solvers:
            make_solver = _make_scipy_solver if is_scipy else _make_diffrax_solver
            solvers[method] = make_solver(group.table, method, initial)
        log_growth = math.log(np.linalg.norm(reference.final_weights) / np.linalg.norm(initial))
        deadline = time.perf_counter() + best_seconds
        trial_seconds, final = time_call(
            partial(solvers[method], initial, log_growth, rtol, deadline)
        )
        if trial_seconds > best_seconds:
            timed_out.add((method, cap))
        elif final is not None and (error := compute_share_error(final)) <= _TARGET_SHARE_ERROR:
            best_seconds = trial_seconds
            best_label = (
                f"{'SciPy' if is_scipy else 'diffrax'} {method}, cap {cap:,}, rtol {rtol:g}"
            )
            best_error = error
    if best_label is None:
        raise RuntimeError(
            f"no baseline reached a share error of {_TARGET_SHARE_ERROR} in {_TIMEOUT_SECONDS:g} s"
        )
    work = f"{describe_size(name, width)}, to ln t = 1e15"
    check = f"errors {compute_share_error(run.final_weights):.0e} and {best_error:.0e}"
    return build_speedup_row(work, seconds, best_label, best_seconds, check)


def _format_time(log_time: float) -> str:
    return f"10^{log_time / math.log(10)}"


def _make_diffrax_solver(table: np.ndarray, method: str, example: np.ndarray) -> Solver:
    solve_segment = with_diffrax.make_capped_solver(table, method)
    solve_segment(example, 1e-9, 1e-3)  # compiles

    def solve(x: np.ndarray, log_growth: float, rtol: float, deadline: float) -> np.ndarray | None:
        for _ in range(_SEGMENT_COUNT):
            if time.perf_counter() > deadline or not np.isfinite(x).all():
                return None
            x = solve_segment(x, log_growth / _SEGMENT_COUNT, rtol)
        return x

    return solve


def _make_scipy_solver(table: np.ndarray, method: str, example: np.ndarray) -> Solver:
    """JAX compiles the field and its Jacobian, for weights with the shape of `example`."""
    field = with_diffrax.make_capped_field(table)

    def evaluate_flat_field(y: jax.Array) -> jax.Array:
        return field(y.reshape(example.shape)).ravel()

    compute_slope = jax.jit(evaluate_flat_field)
    compute_jacobian = jax.jit(jax.jacfwd(evaluate_flat_field))
    compute_slope(example.ravel())  # compiles
    compute_jacobian(example.ravel())

    def solve(x: np.ndarray, log_growth: float, rtol: float, deadline: float) -> np.ndarray | None:
        solver = getattr(integrate, method)(
            lambda _, y: np.array(compute_slope(y)),
            0,
            x.ravel(),
            log_growth,
            rtol=rtol,
            atol=rtol * 1e-2,
            jac=lambda _, y: np.array(compute_jacobian(y)),
        )
        while solver.status == "running" and time.perf_counter() < deadline:
            solver.step()
        return solver.y.reshape(x.shape) if solver.status == "finished" else None

    return solve
