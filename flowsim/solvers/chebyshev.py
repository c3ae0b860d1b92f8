"""The second-order Runge–Kutta–Chebyshev method of Sommeijer, Shampine and Verwer (1998).

With s stages it is stable for hλ in about [−0.6 s², 0], so for a nearly symmetric Jacobian the cost
grows like the square root of the stiffness, with no linear algebra. With F_j = f(Y_j),

    Y_j = (1 − μ_j − ν_j) Y_0 + μ_j Y_{j−1} + ν_j Y_{j−2} + h μ̃_j F_{j−1} + h γ̃_j F_0.

The damping and the error estimate differ from the paper's, for the reasons given beside them.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flowsim.backends.cpu.parameters import (
    RKC_COLUMN_COUNT,
    RKC_ERROR_WEIGHT,
    RKC_LATEST_SLOPE,
    RKC_NODE,
    RKC_QUADRATURE_WEIGHT,
    RKC_RECENT_STAGES,
    RKC_START,
    RKC_START_SLOPE,
    RKC_TERM_COUNT,
)
from flowsim.solvers.base import Problem, Stepper, StiffnessSample, Trial, column, combine_terms
from flowsim.support.arrays import Array, allocate_aligned, dot_rows, namespace, to_device_of
from flowsim.support.elementwise import Values, elementwise

ERROR_ORDER = 3.0  # the power of h in the error estimate
_DAMPING = 1.0  # with the paper's 2/13, stiff errors persist for dozens of steps
_STABILITY_CONSTANT = 0.585  # the stable interval is at least this times s² − 1
_MIN_STAGES = 4  # the error estimate needs four distinct nodes
MAX_STAGES = 2000  # rounding errors grow like the square of the stage count
_STEPS_PER_TIME_SCALE = 60  # at the usual tolerances, one Radau step spans this many steps
# The local tolerance that gives a global error of 1e-6 on the reference trajectories.
_CALIBRATED_LOCAL_TOLERANCE = 6e-10


@elementwise
def count_stages(h: Values, spectral_radius: Values) -> Values:
    """Return the number of stages, as a float, that makes a step `h` stable."""
    required = np.ceil(np.sqrt(1 + h * spectral_radius / _STABILITY_CONSTANT))
    return np.minimum(np.fmax(required, _MIN_STAGES), MAX_STAGES)


@elementwise
def get_sampling_interval(stage_count: Values) -> Values:
    """Return the steps between two power iterations. A long step can afford one each time."""
    return 1 + (stage_count <= 2 * _MIN_STAGES)


@elementwise
def _evaluate_polynomial(j: int, w0: float, angle: float) -> tuple[float, float, float]:
    """Return the Chebyshev polynomial T_j and its first two derivatives at w0 = cosh(`angle`)."""
    sinh = math.sinh(j * angle)
    value = math.sqrt(1 + sinh * sinh)
    squared_sinh = (w0 - 1) * (w0 + 1)
    derivative = j * sinh / math.sqrt(squared_sinh)
    return value, derivative, (j * j * value - w0 * derivative) / squared_sinh


@elementwise
def fill_tableau(s: int, tableau: np.ndarray) -> None:
    """Write the first s + 1 rows of `tableau`, for h = 1, with the columns of `parameters`."""
    w0 = 1 + _DAMPING / s**2
    angle = math.acosh(w0)
    _, derivative, second_derivative = _evaluate_polynomial(s, w0, angle)
    w1 = derivative / second_derivative
    for j in range(s + 1):
        for column_index in range(RKC_COLUMN_COUNT):
            tableau[j, column_index] = 0.0
    previous_b = 1 / (4 * w0 * w0)  # b_j = T_j″ / T_j′², and b_0 = b_1 = b_2
    earlier_b = previous_b
    previous_value = w0
    tableau[1, RKC_START] = 1.0
    tableau[1, RKC_START_SLOPE] = previous_b * w1
    tableau[1, RKC_NODE] = previous_b * w1
    for j in range(2, s + 1):
        value, derivative, second_derivative = _evaluate_polynomial(j, w0, angle)
        b = second_derivative / derivative**2
        mu = 2 * w0 * b / previous_b
        nu = -b / earlier_b
        tableau[j, RKC_START] = 1 - mu - nu
        tableau[j, RKC_RECENT_STAGES + (j - 1) % 2] = mu
        tableau[j, RKC_RECENT_STAGES + j % 2] = nu
        tableau[j, RKC_LATEST_SLOPE] = mu * w1 / w0
        tableau[j, RKC_START_SLOPE] = -(1 - previous_b * previous_value) * mu * w1 / w0
        tableau[j, RKC_NODE] = b * w1 * derivative if j < s else 1.0
        earlier_b = previous_b
        previous_b = b
        previous_value = value

    # The stages follow a cubic with h³y‴/10 where the solution has h³y‴/6, so the local error is
    # 2/3 of their third divided difference. The paper's estimate multiplies stiff errors by hλ.
    sampled = (0, max(2, round(s / 2)), min(s - 1, round(0.85 * s)), s)
    for j in sampled:
        tableau[j, RKC_ERROR_WEIGHT] = 2 / 3
        for other in sampled:
            if other != j:
                tableau[j, RKC_ERROR_WEIGHT] /= tableau[j, RKC_NODE] - tableau[other, RKC_NODE]

    influence = 1.0  # ∂Y_s/∂Y_j, with the slopes held fixed
    indirect_influence = 0.0  # the part of ∂Y_s/∂Y_{j−1} that passes through Y_{j+1}
    for j in range(s, 0, -1):
        tableau[j - 1, RKC_QUADRATURE_WEIGHT] += influence * tableau[j, RKC_LATEST_SLOPE]
        tableau[0, RKC_QUADRATURE_WEIGHT] += influence * tableau[j, RKC_START_SLOPE]
        next_influence = (
            indirect_influence + influence * tableau[j, RKC_RECENT_STAGES + (j - 1) % 2]
        )
        indirect_influence = influence * tableau[j, RKC_RECENT_STAGES + j % 2]
        influence = next_influence


@lru_cache(maxsize=MAX_STAGES // 2)
def _get_tableau(s: int) -> np.ndarray:
    tableau = np.empty((s + 1, RKC_COLUMN_COUNT))
    fill_tableau(s, tableau)
    return tableau


class ChebyshevState(NamedTuple):
    slope: Array  # the field at y, which is the last stage of the previous step


class Chebyshev(Stepper):
    name = "chebyshev"
    order = 2
    stable_interval = _STABILITY_CONSTANT * (MAX_STAGES**2 - 1)

    def create_state(self, problem: Problem, slope: Array) -> tuple[ChebyshevState, None]:
        return ChebyshevState(slope), None

    def step(self, problem: Problem, state: ChebyshevState, h: np.ndarray) -> Trial:
        stage_counts = count_stages(h, problem.spectral_radius).astype(int)
        y, slope, error = _run_stages(problem, state.slope, h, stage_counts)
        # The last slope has no weight in the error estimate, but a NaN in it must reject the step.
        error[:, :1] += 0 * dot_rows(slope, slope).reshape((-1,) + (1,) * (y.ndim - 1))
        return Trial(
            y,
            problem.norm(error, y),
            stage_counts,
            ChebyshevState(slope),
            sample=StiffnessSample(y, slope, error),
            sampling_interval=get_sampling_interval(stage_counts),
        )

    def get_local_tolerance(self, global_tolerance: np.ndarray) -> np.ndarray:
        """Without extrapolation, local errors ∝ h³ add up to a global error ∝ h²."""
        return _CALIBRATED_LOCAL_TOLERANCE * (global_tolerance / 1e-6) ** 1.5

    def estimate_time_scale(self, h: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        return _STEPS_PER_TIME_SCALE * h

    def estimate_cost(self, time_scale: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        h = time_scale / _STEPS_PER_TIME_SCALE
        return np.maximum(_MIN_STAGES, np.sqrt(h * spectral_radius / _STABILITY_CONSTANT)) / h

    def estimate_stability_cost(self, spectral_radius: np.ndarray) -> np.ndarray:
        """Stability never limits the step size, since the method adds stages instead."""
        return np.zeros_like(spectral_radius)


def _run_stages(
    problem: Problem, slope: Array, h: np.ndarray, stage_counts: np.ndarray
) -> list[Array]:
    """Return y, f(y) and the local error after the step. Rows drop out after their last stage."""
    field = problem.field
    y = problem.y
    tableaus = list(map(_get_tableau, stage_counts.tolist()))
    max_stage = stage_counts.max()
    table = np.zeros((max_stage + 1, len(h), RKC_COLUMN_COUNT))
    table.swapaxes(0, 1)[np.arange(max_stage + 1) <= stage_counts[:, None]] = np.vstack(tableaus)
    table[:, :, [RKC_START_SLOPE, RKC_LATEST_SLOPE]] *= h[:, None]
    table[:, :, RKC_NODE] = problem.t + table[:, :, RKC_NODE] * h
    has_error_weight = table[:, :, RKC_ERROR_WEIGHT].any(axis=1).tolist()
    last_stages = set(stage_counts.tolist())

    terms = allocate_aligned((len(y), RKC_TERM_COUNT, *y.shape[1:]), y)
    terms[:] = y[:, None]
    terms[:, RKC_START_SLOPE] = slope
    error = column(table[0, :, RKC_ERROR_WEIGHT], y) * y
    active = np.arange(len(h))
    results = [namespace(y).empty_like(y) for _ in range(3)]
    for j in range(1, max_stage + 1):
        y = combine_terms(table[j, :, None, :RKC_TERM_COUNT], terms)[:, 0]
        slope = field(table[j, :, RKC_NODE], y)
        terms[:, RKC_RECENT_STAGES + j % 2] = y
        terms[:, RKC_LATEST_SLOPE] = slope
        if has_error_weight[j]:
            error += column(table[j, :, RKC_ERROR_WEIGHT], y) * y
        if j not in last_stages:
            continue
        finished = np.flatnonzero(stage_counts[active] == j)
        for result, values in zip(results, (y, slope, error), strict=True):
            result[to_device_of(active[finished], y)] = values[to_device_of(finished, y)]
        if j < max_stage:
            remaining = np.flatnonzero(stage_counts[active] > j)
            active = active[remaining]
            field = field.take_rows(remaining)
            terms = terms[to_device_of(remaining, y)]
            error = error[to_device_of(remaining, y)]
            table = table[:, remaining]
    return results
