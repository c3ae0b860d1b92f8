"""The order, stability and error estimate of each stepper, on problems with exact solutions."""

import math

import numpy as np
import pytest
from scipy.linalg import block_diag, expm

from flowsim.solvers import multistep
from flowsim.solvers.base import Problem, combine_terms
from flowsim.solvers.chebyshev import Chebyshev
from flowsim.solvers.jacobian import Jacobian
from flowsim.solvers.multistep import Multistep, NordsieckState
from flowsim.solvers.radau import Radau
from flowsim.solvers.spectral_radius import SAFETY_FACTOR, estimate_spectral_radius
from flowsim.support.arrays import to_device_of
from flowsim.support.registry import SOLVERS


class Riccati:
    """y′ = −2t y², so y = 1 / (1 + t²)."""

    def __call__(self, t, y):
        return -2 * to_device_of(t[:, None], y) * y * y

    def take_rows(self, index):
        return self


class Relaxation:
    """y′ = −rate (y − cos t) − sin t, so y = cos t."""

    def __init__(self, rates):
        self.rates = rates

    def __call__(self, t, y):
        return -self.rates[:, None] * (y - np.cos(t)[:, None]) - np.sin(t)[:, None]

    def take_rows(self, index):
        return Relaxation(self.rates[index])


def compute_max_norm(error, _):
    return abs(error).max(axis=-1)


def create_problem(field, t, y, radius=0.0, local_tolerance=1.0, end_time=np.inf):
    ones = np.ones(len(y))
    return Problem(
        field, t * ones, y, end_time * ones, radius * ones, compute_max_norm, local_tolerance * ones
    )


def compute_exact_history(rates, h):
    """Return the Nordsieck history of y = exp(`rates` · t) at t = 0, for the step sizes `h`."""
    terms = [(rates * h) ** k / math.factorial(k) for k in range(multistep.TERM_COUNT)]
    return np.stack(terms, axis=1)[:, :, None]


def run_multistep(field, history, h, radius, steps):
    """Take `steps` steps of size `h` from `history`. Return the last trial and its history."""
    state = NordsieckState(history, h)
    for k in range(steps):
        trial = Multistep().step(create_problem(field, k * h, history[:, 0], radius), state, h)
        state = trial.state
    return trial, state.history


def run_chebyshev(field, t, y, h, radius=None):
    problem = create_problem(field, t, y, SAFETY_FACTOR * (50 / h if radius is None else radius))
    return Chebyshev().step(problem, Chebyshev().create_state(problem, field(t, y))[0], h)


def measure_order(compute_solution, step_counts):
    errors = [abs(compute_solution(step_count) - 0.5) for step_count in step_counts]
    return -np.polyfit(np.log(step_counts), np.log(errors), 1)[0]


def test_order_of_chebyshev():
    def compute_solution(step_count):
        y = np.ones((1, 1))
        for k in range(step_count):
            y = run_chebyshev(
                Riccati(), np.array([k / step_count]), y, np.array([1 / step_count])
            ).y
        return y.item()

    assert measure_order(compute_solution, (32, 64, 128)) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("stiffness", "order", "step_counts"),
    [(0, 7, (12, 16, 24)), (12, 7, (24, 32, 48)), (40, 6, (64, 96, 128))],
)
def test_order_of_the_multistep_method(stiffness, order, step_counts):
    """Local extrapolation raises the order to 7. y = 1 / (1 + t²), to t = 1."""

    def compute_solution(step_count):
        h = np.array([1 / step_count])
        history = (np.array([1, 0, -1, 0, 1, 0, -1]) * h ** np.arange(7)).reshape(1, 7, 1)
        return run_multistep(Riccati(), history, h, stiffness / h, step_count)[1][0, 0, 0]

    assert measure_order(compute_solution, step_counts) > 0.9 * order


def test_each_multistep_scheme_is_stable_on_its_interval():
    """It builds the amplification matrix for y′ = λy. The integrator's safety margin is 15%."""
    for stiffness in np.geomspace(1, Multistep().stable_interval, 60):
        rates = np.repeat(np.linspace(0.002, 1 / 1.1, 200) * stiffness, 7)
        ones = np.ones(1400)
        history = np.tile(np.eye(7), (200, 1))[:, :, None]
        decay = lambda _, y: -rates[:, None] * y  # noqa: B023, E731
        new_history = run_multistep(decay, history, ones, stiffness * ones, 1)[1]
        assert abs(np.linalg.eigvals(new_history.reshape(200, 7, 7))).max() < 1, stiffness


def test_the_multistep_method_solves_a_stiff_problem_with_independent_rows():
    """At 12 evaluations a step, DOP853 would need 3,800 for the stiffest of these."""
    rates = np.array([1.0, 100.0, 2000.0])
    h = np.full(3, 1 / 40)
    history = compute_exact_history(1j, h).real
    batched = run_multistep(Relaxation(rates), history, h, 1.15 * rates, 40)[1]
    np.testing.assert_allclose(batched[:, 0], np.cos(1), atol=1e-9)
    single = run_multistep(Relaxation(rates[1:2]), history[1:2], h[:1], 1.15 * rates[1:2], 40)
    np.testing.assert_allclose(single[1][0, 0], batched[1, 0], rtol=1e-13)


def test_the_multistep_error_estimate_detects_an_underestimated_radius():
    rates = np.array([200.0])
    h = np.array([0.1])
    history = compute_exact_history(1j, h).real
    history[:, 0] += 1e-10
    trial, new_history = run_multistep(Relaxation(rates), history, h, rates / 2, 2)
    error = abs(new_history[0, 0, 0] - np.cos(0.2))
    assert 1e-8 < error < 10 * trial.error


@pytest.mark.parametrize("error", [1e-6, 1e-10])
def test_the_multistep_method_starts_within_its_tolerance(error):
    problem = create_problem(lambda _, y: -3 * y, 0, np.ones((1, 1)), 3.0, error)
    state, h = Multistep().create_state(problem, -3 * problem.y)
    assert abs(Multistep().step(problem, state, h).y - np.exp(-3 * h)) < error


@pytest.mark.parametrize(
    ("method", "order"),
    [("dopri5", 5), ("dopri8", 8), ("bosh3", 3), ("fehlberg2", 2), ("adaptive_heun", 2)],
)
def test_order_of_torchdiffeq(method, order):
    def compute_solution(step_count):
        y = np.ones((1, 1))
        for k in range(step_count):
            problem = create_problem(
                Riccati(), k / step_count, y, local_tolerance=np.inf, end_time=(k + 1) / step_count
            )
            y = SOLVERS[method]().step(problem, None, np.array([2 / step_count])).y
        return y.item()

    assert measure_order(compute_solution, (6, 8, 12) if order == 8 else (16, 32, 64)) > 0.9 * order


def test_torchdiffeq_reports_failure_without_an_assertion():
    problem = create_problem(Riccati(), 0, np.full((1, 1), np.nan), end_time=1)
    assert np.isnan(SOLVERS["dopri5"]().step(problem, None, np.array([0.1])).error)


def test_order_of_radau(monkeypatch):
    monkeypatch.setattr("flowsim.solvers.radau._NEWTON_TOLERANCE", 1e-11)
    field = Riccati()
    field.compute_jacobian = lambda t, y: Jacobian(4 * t * y.reshape(1, 1, 1), np.zeros((1, 1, 1)))

    def compute_solution(step_count):
        y = np.ones((1, 1))
        for k in range(step_count):
            problem = create_problem(field, k / step_count, y, end_time=(k + 1) / step_count)
            trial = Radau(0).step(problem, Radau(0).create_state(problem, None)[0], np.ones(1))
            y = trial.y
            assert trial.host_step.time == problem.end_time
        return y.item()

    assert measure_order(compute_solution, (10, 20, 40)) > 0.9 * 5


@pytest.mark.parametrize("rank", [2, 9], ids=["woodbury", "dense"])
def test_radau_solves_a_stiff_linear_system_in_few_steps(rank):
    rng = np.random.default_rng(rank)
    blocks = rng.normal(size=(4, 3, 3))
    factor = 300 * rng.normal(size=(4, 3, rank))
    matrix = -block_diag(*blocks) - factor.reshape(12, -1) @ factor.reshape(12, -1).T
    initial = rng.normal(size=12)

    def evaluate_field(_, y):
        return (matrix @ y[0].T.ravel()).reshape(4, 3).T[None]

    evaluate_field.compute_jacobian = lambda *_: Jacobian(blocks, factor)
    t = 0.0
    y = initial.reshape(4, 3).T[None]
    steps = 0
    state, _ = Radau(0).create_state(None, None)
    while t < 1:
        trial = Radau(0).step(
            create_problem(evaluate_field, t, y, local_tolerance=1e-5, end_time=1),
            state,
            np.array([1e-7]),
        )
        t = trial.host_step.time
        y = trial.y
        state = trial.state
        steps += 1
    np.testing.assert_allclose(y[0].T.ravel(), expm(matrix) @ initial, atol=1e-6)
    assert steps < np.linalg.norm(matrix, 2) / 1000  # an explicit method needs norm / 3


def test_chebyshev_is_stable_at_square_root_cost_with_independent_rows():
    rates = np.geomspace(1, 1e8, 40)
    t = np.zeros(40)
    y = np.full((40, 1), 1.001)
    h = np.full(40, 0.01)
    batched = run_chebyshev(Relaxation(rates), t, y, h, rates)
    assert (abs(batched.y - np.cos(0.01)) < 0.001).all()
    assert (batched.evaluations <= 4 + 1.5 * np.sqrt(h * rates)).all()
    for k in (slice(0, 1), slice(25, 26), slice(39, 40)):
        single = run_chebyshev(Relaxation(rates[k]), t[k], y[k], h[k], rates[k])
        np.testing.assert_allclose(single.y, batched.y[k], rtol=1e-12)


def test_chebyshev_estimates_its_error():
    t = np.zeros(1)
    h = np.array([0.02])
    trial = run_chebyshev(lambda t, y: -y, t, np.ones((1, 1)), h)
    assert trial.error.item() == pytest.approx(abs(trial.y.item() - np.exp(-0.02)), rel=0.3)


def test_power_iteration_finds_the_spectral_radius():
    rates = np.array([[1.0, 30.0, 500.0], [2.0, 1.0, 0.0]])
    y = np.ones((2, 3))
    radius, _ = estimate_spectral_radius(lambda t, y: -rates * y, np.zeros(2), y, -rates, y, 12)
    np.testing.assert_allclose(radius, [500, 2], rtol=1e-4)


@pytest.mark.parametrize("chunk_size", [50, 10**6])
def test_a_linear_combination_is_the_same_in_chunks(chunk_size, monkeypatch):
    monkeypatch.setattr("flowsim.solvers.base._THREAD_CHUNK_SIZE", chunk_size)
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(2, 2, 3))
    terms = rng.normal(size=(2, 5, 3, 101))
    expected = np.einsum("rij,rjab->riab", coefficients, terms[:, :3])
    np.testing.assert_allclose(combine_terms(coefficients, terms), expected, atol=1e-14)
    combine_terms(coefficients, terms, out=terms[:, 3:])
    np.testing.assert_allclose(terms[:, 3:], expected, atol=1e-14)
