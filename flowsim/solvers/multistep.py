"""An explicit multistep method of order 6 whose stable interval adapts to the stiffness.

**Recurrence.** The state is Nordsieck's vector z = (y, k y′, …, k⁶ y⁽⁶⁾/6!), for a substep k. With
Pascal's matrix P, which shifts a polynomial by one substep,

    predictor  ẑ = P z,     defect  d = k f(t + k, ẑ₀) − ẑ₁,     corrector  z ← ẑ + K d,  K₀ = 0.

The defect vanishes for a polynomial of degree 6, so any gains K that are stable give order 6.

**Gains.** An error in z₁ … z₆ is multiplied by L = (I − K e₁ᵀ) P in each substep, and Ackermann's
formula finds the K that gives L any six eigenvalues. Six zeros give the method of Adams and
Bashforth, which interpolates each slope and is stable only for kλ > −0.09. Here they are the poles
of a Butterworth filter, which is the steady Kalman filter for a polynomial in noise: the roots
inside the unit circle of (2 − ζ − 1/ζ)⁶ = −c¹². A lower cutoff c averages over more slopes.

**Stability.** For y′ = λy a substep multiplies z by L + kλ K e₀ᵀP. That has the eigenvalue −1 at
−kλ = 1 / e₀ᵀP (I + L)⁻¹ K, and the tests confirm that no eigenvalue leaves the unit circle sooner.
This interval grows like 1/c and the local error like k⁷/c⁶, so that the cost, as for a Chebyshev
method, goes about like the square root of the stiffness. λ must be real, as in a gradient flow.

**Local error.** For y = t⁷, z tends to a constant lag behind the exact vector, and the local
error of y is then a fixed multiple of the defect. That gives the estimate, and local extrapolation
gives order 7 where stability allows. A step is eight equal substeps, unrolled into one matrix.
"""

from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from flowsim.solvers.base import Field, Problem, Stepper, StiffnessSample, Trial, combine_terms
from flowsim.support.arrays import Array, allocate_aligned, namespace
from flowsim.support.elementwise import Values, elementwise, where

ORDER = 6
SUBSTEP_COUNT = 8
TERM_COUNT = ORDER + 1
_POWERS = np.arange(TERM_COUNT)
_PASCAL = np.array([[comb(j, i) for j in range(TERM_COUNT)] for i in range(TERM_COUNT)], float)
_CUTOFFS = np.geomspace(1.4, 0.07, 48)  # radians per substep; stable intervals from 0.3 to 14
# Local extrapolation has weight 1 up to the first substep interval, and weight 0 from the second.
_EXTRAPOLATION_INTERVALS = (2, 4)
# Below this interval it is applied every second substep, and otherwise once per step.
_FREQUENT_EXTRAPOLATION_INTERVAL = 0.6
_UNEXTRAPOLATED_ERROR_WEIGHT = 4  # an error that is not removed accumulates
_STARTUP_ORDER = 5  # the startup substeps double in length, which is unstable at a higher order
_STARTUP_MAX_FACTOR = 8.0  # on the step size after the startup step
_STARTUP_MAX_FRACTION = 0.06  # of the problem's fastest time scale
# A change of h excites the filter, whose transient is long at a low cutoff. So the step size grows
# by at most min(_MAX_FACTOR, 1 + _TRANSIENT_CONSTANT / (hρ)^1.5), tuned for the fewest rejections.
_MAX_FACTOR = 1.6
_TRANSIENT_CONSTANT = 32
# Above this fraction of the shortest stable interval, stiffness is sampled twice as often.
_FREQUENT_SAMPLING_FRACTION = 0.2
_TOLERANCE_FACTOR = 0.7  # the estimate is for a substep, before extrapolation removes most of it
_MIN_LOCAL_TOLERANCE = 1e-13  # the defect's rounding error
_MAX_LOCAL_TOLERANCE = 3e-5  # the estimate needs a field that is nearly linear over the error


class NordsieckState(NamedTuple):
    history: Array  # (runs, TERM_COUNT, ...): hᵏ y⁽ᵏ⁾ / k!
    step_size: np.ndarray  # (runs,): that h; 0 at startup, where only y and y′ are known and h is 1


class _Scheme(NamedTuple):
    """One step, as a linear map of the old history and of h × the substeps' slopes.

    The rows of `matrix` give each substep's y, the new history, the mean local error, and the
    component of that error that alternates in sign.
    """

    matrix: np.ndarray
    nodes: np.ndarray  # the substeps end at t + h · nodes


def _compute_gains(cutoff: float) -> np.ndarray:
    """Return the gains K (TERM_COUNT,) that place the eigenvalues of L at Butterworth's poles."""
    centres = 1 - cutoff**2 / 2 * np.exp(1j * np.pi * (2 * np.arange(ORDER) + 1) / ORDER)
    poles = centres + np.sqrt(centres**2 - 1)
    poles = np.where(abs(poles) < 1, poles, 1 / poles)
    observability = _POWERS[1:] * np.arange(1.0, TERM_COUNT)[:, None] ** np.arange(ORDER)
    gains = np.linalg.solve(observability, np.eye(ORDER)[-1])
    for pole in poles:
        gains = _PASCAL[1:, 1:] @ gains - pole * gains
    return np.append(0, gains.real)


def _analyse_gains(gains: np.ndarray) -> tuple[float, float]:
    """Return a substep's stable interval, and the ratio of its local error to its defect."""
    transition = _PASCAL - np.outer(gains, _PASCAL[1])
    interval = 1 / (_PASCAL[0] @ np.linalg.solve(np.eye(TERM_COUNT) + transition, gains))
    # The forcing by y = t⁷.
    forcing = np.array([comb(TERM_COUNT, k) for k in range(TERM_COUNT)]) - TERM_COUNT * gains
    lag = np.linalg.solve((np.eye(TERM_COUNT) - transition)[1:, 1:], forcing[1:])
    return interval, (lag.sum() + 1) / (_POWERS[1:] @ lag + TERM_COUNT)


def _unroll_substeps(
    lengths: np.ndarray,
    gains: list[np.ndarray],
    extrapolation: float,
    period: int,
    error_weight: float,
) -> _Scheme:
    """After each `period` substeps, `extrapolation` × the sum of their defects is added to y."""
    basis = np.eye(TERM_COUNT + SUBSTEP_COUNT)
    history = basis[:TERM_COUNT]
    points = []
    defects = []
    for length, gain, slope in zip(lengths, gains, basis[TERM_COUNT:], strict=True):
        scale = length ** _POWERS[:, None]
        history = _PASCAL @ (scale * history)
        points.append(history[0])
        defects.append(length * slope - history[1])
        history = (history + np.outer(gain, defects[-1])) / scale
        if len(defects) % period == 0:
            history[0] += extrapolation * sum(defects[-period:])
    mean_error = error_weight * sum(defects) / SUBSTEP_COUNT
    # A high-pass filter of the defects, which exposes any undamped mode.
    alternating_error = error_weight * (polynomial.polypow([0.5, -0.5], 3) @ defects[-4:]) / 2
    matrix = np.array([*points, *history, mean_error, alternating_error])
    return _Scheme(matrix, np.cumsum(lengths))


def _build_startup_scheme() -> _Scheme:
    """Return Adams–Bashforth substeps that double in length while their order rises from 1."""
    lengths = 2.0 ** np.arange(SUBSTEP_COUNT) / (2**SUBSTEP_COUNT - 1)
    nodes = np.append(0, np.cumsum(lengths))
    gains = []
    for j, length in enumerate(lengths, 1):
        earlier_nodes = nodes[max(0, j + 1 - _STARTUP_ORDER) : j]
        correction = polynomial.polyfromroots((earlier_nodes - nodes[j]) / length)
        gain = polynomial.polyint(correction / correction[0])
        gains.append(np.append(gain, np.zeros(TERM_COUNT - len(gain))))
    return _unroll_substeps(lengths, gains, 0, SUBSTEP_COUNT, 1)


@cache
def build_schemes() -> tuple[np.ndarray, _Scheme]:
    """Return the stable intervals of a step and their stacked schemes, plus the startup scheme."""
    lengths = np.full(SUBSTEP_COUNT, 1 / SUBSTEP_COUNT)
    intervals = []
    schemes = []
    for gains in map(_compute_gains, _CUTOFFS):
        interval, error_per_defect = _analyse_gains(gains)
        fraction = float(np.interp(interval, _EXTRAPOLATION_INTERVALS, (1, 0)))
        error_weight = fraction + (1 - fraction) * _UNEXTRAPOLATED_ERROR_WEIGHT
        period = 2 if interval < _FREQUENT_EXTRAPOLATION_INTERVAL else SUBSTEP_COUNT
        extrapolation = fraction * error_per_defect
        intervals.append(SUBSTEP_COUNT * interval)
        schemes.append(
            _unroll_substeps(lengths, [gains] * SUBSTEP_COUNT, extrapolation, period, error_weight)
        )
    schemes.append(_build_startup_scheme())
    return np.array(intervals), _Scheme(*map(np.array, zip(*schemes, strict=True)))


@elementwise
def get_control_parameters(
    stiffness: Values, has_started: Values, min_interval: float
) -> tuple[Values, Values, Values]:
    """Return the `order`, `max_factor` and `sampling_interval` of a `Trial` at hρ `stiffness`."""
    # Where hρ sets the cutoff, the error constant decreases with h too.
    order = TERM_COUNT + ORDER * np.minimum(1.0, stiffness / SUBSTEP_COUNT)
    max_factor = np.minimum(_MAX_FACTOR, 1 + _TRANSIENT_CONSTANT / (stiffness**1.5 + 1e-9))
    return (
        where(has_started, order, 2.0),
        where(has_started, max_factor, _STARTUP_MAX_FACTOR),
        where(stiffness > _FREQUENT_SAMPLING_FRACTION * min_interval, 2, 4),
    )


class Multistep(Stepper):
    order = ORDER
    stages = SUBSTEP_COUNT
    stored_state_type = NordsieckState
    target_error_ratio = 0.1  # a rejection costs far more than a slightly shorter step
    long_range_factor = 1 / 7

    def __init__(self) -> None:
        self.stable_interval = float(build_schemes()[0][-1])

    def get_local_tolerance(self, global_tolerance: np.ndarray) -> np.ndarray:
        local_tolerance = np.maximum(_TOLERANCE_FACTOR * global_tolerance, _MIN_LOCAL_TOLERANCE)
        return np.minimum(local_tolerance, _MAX_LOCAL_TOLERANCE)

    def create_state(self, problem: Problem, slope: Array) -> tuple[NordsieckState, np.ndarray]:
        """The first substep is Euler's. The field may depend on t at a relative rate of about 1."""
        y = problem.y
        rate = 1 + problem.spectral_radius
        speed = problem.norm(slope, y)
        euler_step_size = np.sqrt(problem.local_tolerance / (rate * speed + 1e-300))
        step_size = np.minimum(
            self.target_error_ratio * euler_step_size * 2**SUBSTEP_COUNT,
            _STARTUP_MAX_FRACTION / (rate + speed),
        )
        xp = namespace(y)
        history = xp.stack([y, slope] + [xp.zeros_like(y)] * (TERM_COUNT - 2), 1)
        return NordsieckState(history, np.zeros(len(y))), step_size

    def step(self, problem: Problem, state: NordsieckState, h: np.ndarray) -> Trial:
        intervals, schemes = build_schemes()
        stiffness = h * problem.spectral_radius
        has_started = state.step_size > 0
        scheme_index = np.where(has_started, intervals[:-1].searchsorted(stiffness), -1)
        matrices = schemes.matrix[scheme_index]
        times = problem.t[:, None] + h[:, None] * schemes.nodes[scheme_index]
        step_ratio = h / (state.step_size + ~has_started)
        matrices[:, :, :TERM_COUNT] *= step_ratio[:, None, None] ** _POWERS
        matrices[:, :, TERM_COUNT:] *= h[:, None, None]

        history, errors, y, slope = _run_substeps(problem.field, state.history, matrices, times)
        order, max_factor, sampling_interval = get_control_parameters(
            stiffness, has_started, intervals[0]
        )
        return Trial(
            history[:, 0],
            problem.norm(errors, history[:, :1]).max(axis=1),
            SUBSTEP_COUNT,
            NordsieckState(history, h.copy()),
            order=order,
            max_factor=max_factor,
            sample=StiffnessSample(y, slope, errors[:, 1]),
            sampling_interval=sampling_interval,
        )


def _run_substeps(
    field: Field, history: Array, matrices: np.ndarray, times: np.ndarray
) -> tuple[Array, Array, Array, Array]:
    """Return the new history, the two error rows, and the last substep's y and slope."""
    shape = (len(history), TERM_COUNT + SUBSTEP_COUNT, *history.shape[2:])
    terms = allocate_aligned(shape, history)
    terms[:, :TERM_COUNT] = history
    slopes = terms[:, TERM_COUNT:]
    slope_weights = matrices[:, :SUBSTEP_COUNT, TERM_COUNT:] + np.eye(SUBSTEP_COUNT)
    # Until a slope is known, its slot holds the history's contribution to that substep's y.
    combine_terms(matrices[:, :SUBSTEP_COUNT, :TERM_COUNT], terms, out=slopes)
    for j in range(SUBSTEP_COUNT):
        y = (combine_terms(slope_weights[:, j : j + 1, : j + 1], slopes) if j else slopes)[:, 0]
        slopes[:, j] = field(times[:, j], y)
    outputs = combine_terms(matrices[:, SUBSTEP_COUNT:], terms)
    return outputs[:, :TERM_COUNT], outputs[:, TERM_COUNT:], y, slopes[:, -1]
