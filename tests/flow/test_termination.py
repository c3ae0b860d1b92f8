"""The status with which a run terminates, and what that status guarantees."""

import math

import numpy as np
import oracles
import pytest

import flowsim
from flowsim.flow.field import GradientField
from flowsim.models.activations import Quadratic
from flowsim.network.experiment import NetworkExperiment


@pytest.mark.parametrize(("tau", "width"), [(1e-4, 12), (10, 12)])
def test_extreme_starts_reach_the_limit(tau, width):
    run = flowsim.simulate("S3", width=width, tau=tau)
    assert run.status == "limit"
    assert run.margin[-1] > 1e14
    assert (np.diff(run.log_loss) <= 1e-12).all()


def test_a_narrow_network_switches_to_the_implicit_solver():
    run = flowsim.simulate("C5", width=2, tau=1, seed=1, until=1e6)
    assert run.status == "horizon"
    assert run.log_loss[-1] > math.log(0.1)
    assert run.statistics["steps_by_method"]["implicit"] > 0
    squares = np.square(run.weights).sum(axis=3)
    balance = squares[:, 0] + squares[:, 1] - 2 * squares[:, 2]
    assert (abs(balance - balance[0]) < 1e-6 * squares.sum(axis=1)).all()


@pytest.mark.parametrize("name", ["C2", "S3"])
def test_a_network_that_cannot_fit_has_no_limit(name):
    run = flowsim.simulate(name, width=1)
    assert run.status == "budget"
    assert "precision" in run.message
    assert run.growing.all()
    assert flowsim.resume(run, until=1e20).log_time[-1] == run.log_time[-1]


@pytest.mark.parametrize("activation", ["quadratic", "relu", "softplus"])
def test_a_start_at_zero_is_stationary_and_dead(activation):
    run = flowsim.simulate("S3", width=3, tau=0, activation=activation)
    assert run.status == "stationary"
    assert not run.multiplicity().any()


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 1e-14}, {"dynamics": "gd"}])
def test_the_first_plateau_is_not_convergence(settings):
    until = "limit" if "dynamics" in settings else 1e8
    run = flowsim.simulate("S3", width=8, tau=1e-9, until=until, max_evaluations=2000, **settings)
    assert run.status in ("horizon", "budget")


def test_fitted_weights_do_not_move_until_t_reaches_the_inverse_loss():
    first = flowsim.simulate("C3", width=10, tau=0.5, until="1e1000")
    early = flowsim.simulate("C3", init=first.final_weights, until="1e500")
    assert (early.status, early.log_time[-1]) == ("horizon", pytest.approx(500 * math.log(10)))
    assert oracles.compute_neuron_error(early.final_weights, first.final_weights) < 1e-4
    late = flowsim.simulate("C3", init=first.final_weights, until="1e3000")
    expected = flowsim.resume(first, until="1e3000")
    assert oracles.compute_neuron_error(late.final_weights, expected.final_weights) < 5e-3


@pytest.mark.parametrize(("name", "width", "tau"), [("C2", 6, 0.5), ("C3", 16, 1.0)])
def test_nothing_leaves_its_bounds_after_the_limit(name, width, tau):
    run = flowsim.simulate(name, width=width, tau=tau)
    assert run.status == "limit"
    continued = flowsim.resume(run, until=f"10^{run.log_time[-1] * 1e20}", tolerance=1e-7)
    assert continued.status == "horizon"
    assert (abs(continued.shares[-1] - run.shares[-1]).max(axis=1) <= run.share_error).all()


def test_the_bound_on_a_neurons_gradient_holds_and_is_tight():
    u, v, w, w_other = np.random.default_rng(0).normal(size=(4, 200_000))
    # The gradient of one gap, (u + v)² (w − w_other), in its four weights.
    force = np.sqrt(8 * ((u + v) * (w - w_other)) ** 2 + 2 * (u + v) ** 4)
    max_force = (force / (u**2 + v**2 + w**2 + w_other**2)).max()
    assert 0.99 * Quadratic.force < max_force <= Quadratic.force


@pytest.mark.parametrize("budget", [{"max_evaluations": 300}, {"max_seconds": 1e-9}])
def test_budgets_end_a_run_and_a_resume_renews_them(budget):
    run = flowsim.simulate("S3", width=16, **budget)
    resumed = flowsim.resume(run)
    assert run.status == resumed.status == "budget"
    assert resumed.log_time[-1] > run.log_time[-1] or resumed.statistics["rejected_steps"]


def test_relu_without_decay_claims_no_limit():
    run = flowsim.simulate("C2", width=4, activation="relu", tau=0.5)
    assert run.status == "budget"
    assert run.log_time[-1] == pytest.approx(math.log(1e12))


@pytest.mark.parametrize("solver", ["auto", "dopri5"])
def test_a_failed_run_keeps_its_frames_and_does_not_affect_other_seeds(monkeypatch, solver):
    failing_weights = NetworkExperiment.start(
        flowsim.Settings(width=8, tau=0.5, seed=1)
    ).initial_weights.mT
    original_call = GradientField.__call__

    def evaluate_with_nan(self, t, y):
        is_failing = abs(y - failing_weights).max(axis=(1, 2, 3)) < 1
        return np.where(
            (is_failing & (t > 1))[:, None, None, None], np.nan, original_call(self, t, y)
        )

    monkeypatch.setattr(GradientField, "__call__", evaluate_with_nan)
    runs = flowsim.ensemble("S3", width=8, tau=0.5, seeds=3, until=100, solver=solver)
    assert [run.status for run in runs] == ["horizon", "failed", "horizon"]
    assert "not finite" in runs[1].message
    assert runs[1].log_time[-1] == pytest.approx(1)
    assert np.isfinite(runs[1].shares).all()


@pytest.mark.parametrize("activation", ["quadratic", "softplus"])
def test_decay_ends_at_a_stationary_point(activation):
    run = flowsim.simulate("C3", width=8, tau=0.5, weight_decay=3e-3, activation=activation)
    assert run.status == "stationary"
    gradient = oracles.compute_gradient(
        run.final_weights, run.group.table, activation=activation, decay=3e-3
    )
    assert np.linalg.norm(gradient) < 1e-6
    np.testing.assert_array_equal(run.decayed, run.norms[-1] < 1e-6)
    assert not run.decayed.all()


def test_strong_decay_collapses_the_network_without_making_neurons_pure_or_dead():
    run = flowsim.simulate("S3", width=8, weight_decay=10.0)
    assert (run.status, run.decayed.all()) == ("stationary", True)
    assert "collapsed" in run.message
    np.testing.assert_allclose(run.shares[-1], run.shares[0], atol=1e-3)


def test_decay_is_stationary_at_the_tightest_tolerance():
    assert (
        flowsim.simulate("C3", width=8, weight_decay=1e-2, tolerance=1e-10).status == "stationary"
    )


@pytest.mark.parametrize(
    "settings", [{"learning_rate": 1e-6}, {"activation": "softplus", "tau": 1e-5}]
)
def test_an_optimizer_that_has_hardly_started_has_not_converged(settings):
    run = flowsim.simulate("S3", width=16, dynamics="gd", max_evaluations=3000, **settings)
    assert run.status == "budget"


def test_tightening_the_tolerance_does_not_undo_earlier_errors():
    loose = flowsim.simulate("S3", width=16, tolerance=1e-3, until=1e9)
    with pytest.raises(flowsim.InputError, match="new run"):
        flowsim.resume(loose, tolerance=1e-8)
    run = flowsim.resume(flowsim.resume(loose, tolerance=1e-8, until=2e9), until=3e9)
    reference = flowsim.simulate("S3", width=16, tolerance=1e-8, until=3e9)
    assert (abs(run.shares[-1] - reference.shares[-1]).max(axis=1) <= run.share_error).all()
