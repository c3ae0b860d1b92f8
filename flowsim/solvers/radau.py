"""SciPy's Radau method, with linear algebra that uses the Jacobian's structure.

SciPy does the stepping, the Newton iteration and the error control. It has no public way to take
another linear solver, so `_create_solver` replaces undocumented attributes, which
tests/test_dependencies.py checks. For S3 at width 256 the two factorisations then take 0.08 s, and
SciPy's dense ones 7.6 s.

The field needs `compute_jacobian(t, y)`, whose blocks correspond to the last axis of y.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowsim.solvers.base import HostStep, Problem, Stepper, Trial
from flowsim.support.arrays import to_device_of, to_host

_EVALUATIONS_PER_STEP = 20  # typical, for the cost prediction
# Relative to the local tolerance. SciPy would derive it from rtol, which is not used here.
_NEWTON_TOLERANCE = 0.02


class RadauState(NamedTuple):
    solver: Any  # SciPy's object, which is reused while its time and end time are the problem's


class Radau(Stepper):
    name = "implicit"
    order = 5
    is_batched = False
    is_implicit = True
    stable_interval = math.inf
    switching_margin = 2.0
    setup_evaluations = 6000  # for importing SciPy

    def __init__(self, factorisation_cost: float) -> None:
        """`factorisation_cost` is that of a Jacobian and its two LU, in field evaluations."""
        self._factorisation_cost = factorisation_cost

    def step(self, problem: Problem, state: RadauState | None, h: np.ndarray) -> Trial:
        y = problem.y
        solver = state.solver if state else None
        expected = ("running", problem.t[0], problem.end_time[0])
        if not solver or (solver.status, solver.t, solver.t_bound) != expected:
            solver = _create_solver(problem, h[0])
        blocks = solver.y.reshape(y.shape[-1], -1)
        # SciPy takes an RMS over all of y. This scale keeps each block within its own tolerance.
        norms = np.repeat(np.linalg.norm(blocks, axis=1) + 1e-150, blocks.shape[1])
        solver.atol = norms * problem.local_tolerance / blocks.size**0.5
        solver.nfev = 0
        solver.nlu = 0
        attempted_step_size = solver.h_abs
        try:
            solver.step()
        except np.linalg.LinAlgError:
            solver.status = "failed"
        factorisations = solver.nlu // 2
        evaluations = int(solver.nfev + factorisations * self._factorisation_cost)
        if solver.status == "failed":
            error = 1e300 if np.isfinite(solver.f).all() else np.nan
            return Trial(y, np.array([error]), evaluations)
        # SciPy may grow h tenfold right after Newton's iteration failed, and then fail again.
        if solver.step_size < 0.9 * attempted_step_size and solver.LU_real is None:
            solver.h_abs = min(solver.h_abs, solver.step_size)
        return Trial(
            to_device_of(_unflatten_blocks(solver.y, y.shape), y),
            np.zeros(1),
            evaluations,
            RadauState(solver),
            host_step=HostStep(solver.t, solver.t - problem.t[0], factorisations=factorisations),
        )

    def estimate_time_scale(self, h: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        return h

    def estimate_cost(self, time_scale: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        return (self._factorisation_cost + _EVALUATIONS_PER_STEP) / time_scale


def _create_solver(problem: Problem, first_step_size: float) -> Any:
    from scipy import integrate, sparse  # imported lazily, since most runs do not need SciPy

    field: Any = problem.field
    y = problem.y
    start_time = problem.t[0]
    end_time = problem.end_time[0]

    def evaluate_field(t: float, flat: np.ndarray) -> np.ndarray:
        point = to_device_of(_unflatten_blocks(flat, y.shape), y)
        return _flatten_blocks(to_host(field(np.array([t]), point)))

    def compute_jacobian(t: float, flat: np.ndarray, _: object = None) -> Any:
        return field.compute_jacobian(t, to_device_of(_unflatten_blocks(flat, y.shape), y))

    def factorise_shifted(shifted: tuple[complex, Any]) -> Any:
        shift, jacobian = shifted
        solver.nlu += 1
        return jacobian.factorise_shifted(shift)

    start = _flatten_blocks(to_host(y))
    solver = integrate.Radau(
        evaluate_field,
        start_time,
        start,
        end_time,
        rtol=1e-13,
        atol=1.0,
        first_step=min(first_step_size, end_time - start_time),
        jac=lambda *_: sparse.csc_array((len(start), len(start))),  # avoids dense allocations
    )
    solver.jac = compute_jacobian
    solver.J = compute_jacobian(start_time, start)
    solver.I = 1.0
    solver.lu = factorise_shifted
    solver.solve_lu = lambda solve, right_side: solve(right_side)
    solver.newton_tol = _NEWTON_TOLERANCE
    return solver


def _flatten_blocks(y: np.ndarray) -> np.ndarray:
    """Return `y` as a vector ordered by its last axis, as the Jacobian's blocks are."""
    return y.reshape(-1, y.shape[-1]).T.ravel()


def _unflatten_blocks(flat: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.ascontiguousarray(flat.reshape(shape[-1], -1).T).reshape(shape)
