"""Step-size control and stepper selection, with stub steppers whose errors are known."""

import math

import numpy as np
import pytest

from flowsim.solvers.base import Stepper, Trial
from flowsim.solvers.counters import Counters
from flowsim.solvers.integrator import Integrator, StepResult, create_solver_state
from flowsim.support.threads import configure_numerics
from flowsim.support.trees import update_rows


class LinearDecay:
    """y′ = −rate · y, which gives the stubs a spectral radius."""

    def __init__(self, rate=0.0):
        self.rate = rate

    def __call__(self, t, y):
        return -self.rate * y

    def take_rows(self, index):
        return self


class StubStepper(Stepper):
    """It leaves y unchanged, and reports the error `compute_error(t, h)`."""

    order = 3

    def __init__(self, compute_error, **attributes):
        self.compute_error = compute_error
        self.attempted_steps = []
        vars(self).update(attributes)

    def step(self, problem, state, h):
        self.attempted_steps.append(h.copy())
        return Trial(problem.y, self.compute_error(problem.t, h), self.stages)


def run_integrator(steppers, end_times, rate=0.0):
    integrator = Integrator(steppers, lambda change, y: abs(change / y).max(axis=1), math.inf)
    end_times = np.array(end_times)
    t = np.zeros(len(end_times))
    y = np.ones((len(t), 1))
    zeros = np.zeros(len(t), int)
    counters = Counters(zeros, zeros, zeros, zeros, {})
    result = StepResult(t, y, create_solver_state(t, y, zeros), counters, t, t, t > 0)
    while (is_running := (result.t < end_times) & ~result.has_underflowed).any():

        def step_rows(rows, end_time=end_times[is_running]):
            ones = np.ones(len(end_time))
            field = LinearDecay(rate)
            return integrator.step(field, rows.t, rows.y, end_time, ones, ones, *rows[2:4])

        with configure_numerics():
            result = update_rows(result, is_running, step_rows)
    return result


def test_the_step_size_converges_to_the_target_error_and_ends_at_the_end_time():
    stub = StubStepper(lambda t, h: (h / 0.01) ** 4)
    result = run_integrator([stub], [1.0])
    assert result.t == 1.0 and result.counters.rejected_steps <= 3
    expected = 0.01 * stub.target_error_ratio**0.25
    np.testing.assert_allclose(stub.attempted_steps[10:-3], expected, rtol=1e-6)
    assert min(stub.attempted_steps[-3:]) > 0.005  # no tiny final step


def test_a_decreasing_step_size_is_predicted():
    """The ideal step falls by a fifth with each step. Without the trend every other would fail."""
    result = run_integrator([StubStepper(lambda t, h: (h / (0.25 * (1 + 1e-9 - t))) ** 4)], [1.0])
    assert result.counters.steps > 60 and result.counters.rejected_steps <= 3


def test_the_step_size_grows_by_a_bounded_factor_and_not_after_a_rejection():
    stub = StubStepper(lambda t, h: np.where((t > 20) & (t < 200) & (h > 10), 2.0, 0.0))
    run_integrator([stub], [1e4])
    steps = np.ravel(stub.attempted_steps)
    assert (steps[1:] <= 4 * steps[:-1]).all()
    first_decrease = np.argmax(np.diff(steps) < 0) + 1
    first_accepted = first_decrease + np.argmax(steps[first_decrease:] <= 10)
    assert steps[first_accepted + 1] <= steps[first_accepted]


def test_the_stable_interval_limits_the_step_size():
    stub = StubStepper(lambda t, h: 0 * h, stable_interval=2.0)
    run_integrator([stub], [1.0], rate=100.0)
    assert 0.015 < np.max(stub.attempted_steps) <= 0.02


@pytest.mark.parametrize("error", [np.nan, 5.0])
def test_a_step_that_always_fails_underflows_without_affecting_other_rows(error):
    result = run_integrator([StubStepper(lambda t, h: np.where(t + h > 2, error, 0.0))], [5.0, 1.5])
    assert result.has_underflowed.tolist() == [True, False]
    np.testing.assert_equal(result.error_ratio[0], error)
    assert result.t.tolist() == [pytest.approx(2), 1.5]


@pytest.mark.parametrize(("rate", "expected_method"), [(0.1, "cheap"), (1e4, "stable")])
def test_the_stepper_that_is_cheaper_at_this_stiffness_is_selected(rate, expected_method):
    def compute_error(t, h):
        return (h / 0.01) ** 4

    stable = StubStepper(compute_error, name="stable", stages=60, stable_interval=math.inf)
    stable.estimate_cost = lambda time_scale, _: 60 / time_scale
    stable.estimate_time_scale = lambda h, _: h
    counters = run_integrator(
        [StubStepper(compute_error, name="cheap"), stable], [2.0], rate
    ).counters
    assert max(counters.steps_by_method, key=counters.steps_by_method.get) == expected_method
    assert counters.evaluations < 20_000
