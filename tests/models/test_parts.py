"""A registered part needs no code outside its own class."""

import numpy as np
import oracles
import pytest

import flowsim
from flowsim.models.losses import Loss, Losses, Squared
from flowsim.solvers.base import Stepper, Trial, column
from flowsim.support import registry

SETTINGS = {"group": "C3", "width": 12, "tau": 0.5}


class ScaledSquared(Squared):
    def __init__(self, factor=1.0):
        self.factor = factor

    def __call__(self, *arguments):
        lift, losses, residual = super().__call__(*arguments)
        return Losses(lift, self.factor * losses, self.factor * residual)


class Heun(Stepper):
    order = 1
    stages = 2
    stable_interval = 2.0

    def step(self, problem, state, h):
        step_size = column(h, problem.y)
        slope = problem.field(problem.t, problem.y)
        euler = problem.y + step_size * slope
        correction = step_size / 2 * (problem.field(problem.t + h, euler) - slope)
        return Trial(euler + correction, problem.norm(correction, problem.y), evaluations=2)


def test_a_parameter_of_a_loss_is_stored_and_resumed(monkeypatch, tmp_path):
    monkeypatch.setitem(registry.LOSSES, "scaled", ScaledSquared)
    path = tmp_path / "run.h5"
    flowsim.simulate(loss="scaled( factor = 3.0 )", until=1, out=path, **SETTINGS)
    run = flowsim.resume(path, until=2)
    assert run.settings.loss == "scaled(factor=3)"
    # Three times the loss is the same flow at three times the speed.
    expected = flowsim.simulate(loss="squared", until=6, **SETTINGS)
    assert oracles.compute_neuron_error(run.final_weights, expected.final_weights) < 1e-5


@pytest.mark.parametrize(
    ("name", "message"),
    [("scaled(size=2)", "factor"), ("scaled(factor=x)", "number"), ("squared(a=1)", "no param")],
)
def test_the_error_names_an_invalid_parameter(name, message, monkeypatch):
    monkeypatch.setitem(registry.LOSSES, "scaled", ScaledSquared)
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.Settings(loss=name)


def test_a_copy_of_the_squared_loss_behaves_like_the_original(monkeypatch):
    members = {name: value for name, value in vars(Squared).items() if callable(value)}
    monkeypatch.setitem(registry.LOSSES, "copy", type("Copy", (Loss,), members))
    run = flowsim.simulate(loss="copy", **SETTINGS)
    expected = flowsim.simulate(loss="squared", **SETTINGS)
    assert run.status == expected.status == "stationary"
    np.testing.assert_array_equal(run.final_weights, expected.final_weights)


def test_a_solver_of_low_order_meets_the_tolerance_in_few_evaluations(monkeypatch):
    monkeypatch.setitem(registry.SOLVERS, "heun", Heun)
    settings = {"group": "C3", "width": 16, "until": 1}
    run = flowsim.simulate(solver="heun", **settings)
    expected = flowsim.simulate(tolerance=1e-9, **settings)
    assert run.statistics["evaluations"] < 1500
    assert oracles.compute_neuron_error(run.final_weights, expected.final_weights) < 1e-6
