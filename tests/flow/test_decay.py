"""Decaying neurons, and the bounds on the shares of a `stationary` run."""

import json

import numpy as np
import oracles
import pytest
from scipy.integrate import solve_ivp

import flowsim
from flowsim.flow import ode_phase

COLLAPSE_SETTINGS = {"width": 8, "tau": 0.02, "weight_decay": 0.01}
RELU_SETTINGS = {"activation": "relu", "width": 3}


def to_directions_and_log_norms(weights):
    norms = np.linalg.norm(weights, axis=(0, 2))
    return weights / norms[:, None], np.log(norms)


def integrate_undamped_flow(run, until):
    """Return y = e^(2λt) θ of `run` at t = `until`, by SciPy. It converges where θ collapses."""
    initial = run.initial_weights
    rate = 2 * run.settings.weight_decay

    def evaluate_field(t, y):
        scale = np.exp(-rate * t)
        return (
            -oracles.compute_gradient(scale * y.reshape(initial.shape), run.group.table).ravel()
            / scale
        )

    solution = solve_ivp(
        evaluate_field, (0, until), initial.ravel(), "DOP853", rtol=1e-10, atol=1e-13
    )
    return solution.y[:, -1].reshape(initial.shape)


def continue_past_convergence(run, monkeypatch, until):
    with monkeypatch.context() as patch:
        patch.setattr(ode_phase, "check_flow_convergence", lambda batch, *_: batch)
        continued = flowsim.resume(run, until=until)
    assert continued.status == "horizon"
    return continued


@pytest.mark.parametrize("settings", [{}, {"solver": "dopri5"}, {"device": "cpu:0"}])
def test_a_collapsing_network_has_accurate_norms_and_spectrum(settings, monkeypatch):
    run = flowsim.simulate("C7", seed=1, **COLLAPSE_SETTINGS, **settings)
    assert (run.status, run.decayed.all()) == ("stationary", True)
    limit = integrate_undamped_flow(run, 1500)
    expected = flowsim.analyze(limit, "C7")
    continued = continue_past_convergence(run, monkeypatch, 1e6)
    for result in (run, continued):
        np.testing.assert_allclose(result.shares[-1], expected.shares, atol=1e-6)
        np.testing.assert_allclose(
            result.spectral_weights[-1], expected.spectral_weights, atol=1e-6
        )
    np.testing.assert_allclose(
        continued.final_log_norms + 0.02 * 1e6, to_directions_and_log_norms(limit)[1], atol=1e-5
    )
    analysis = flowsim.analyze(continued.final_weights, "C7")
    np.testing.assert_allclose(analysis.spectral_weights, expected.spectral_weights, atol=1e-6)


def test_vanishing_neurons_beside_live_ones_follow_the_exact_flow():
    run = flowsim.simulate("C3", width=6, tau=0.4, weight_decay=0.02, until=400)
    assert 0 < run.decayed.sum() < 6
    reference = integrate_undamped_flow(run, 400) * np.exp(-0.04 * 400)
    assert oracles.compute_neuron_error(run.final_weights, reference) < 1e-6


def test_vanishing_relu_neurons_continue_to_rotate():
    """At this scale the flow is homogeneous in each neuron, so the scale has no effect."""
    settings = {"weight_decay": 0.5, "until": 60, **RELU_SETTINGS}
    run = flowsim.simulate("C3", tau=1e-200, **settings)
    initial = run.initial_weights * 1e190
    descent_settings = {"dynamics": "gd", "learning_rate": 5e-3, "until": 12_000, "weight_decay": 0}
    reference, log_norms = to_directions_and_log_norms(
        flowsim.simulate("C3", init=initial, **settings | descent_settings).final_weights
    )
    assert oracles.compute_neuron_error(reference, to_directions_and_log_norms(initial)[0]) > 0.5
    assert (
        oracles.compute_neuron_error(to_directions_and_log_norms(run.final_weights)[0], reference)
        < 3e-3
    )
    np.testing.assert_allclose(run.final_log_norms + 60 + 190 * np.log(10), log_norms, atol=1e-2)


def test_tiny_relu_neurons_can_grow_again():
    run = flowsim.simulate("C2", activation="relu", width=8, tau=1e-9, weight_decay=0.03)
    assert run.status == "stationary"
    assert run.norms[-1].max() > 0.3
    assert run.log_loss[-1] < np.log(0.9 * np.log(2))


def test_a_softplus_collapse_follows_the_exact_flow(monkeypatch):
    run = flowsim.simulate("C5", width=4, weight_decay=0.05, activation="softplus")
    assert (run.status, run.decayed.all()) == ("stationary", True)
    reference = oracles.integrate_flow(
        run.initial_weights, run.group.table, 120, activation="softplus", decay=0.05
    )
    expected = flowsim.analyze(reference, "C5")  # quadratic, since the cubic term sets the spectrum
    for result in (run, continue_past_convergence(run, monkeypatch, 1e5)):
        np.testing.assert_allclose(result.shares[-1], expected.shares, atol=1e-5)
        weights = result.spectral_weights[-1]
        np.testing.assert_allclose(
            weights / weights.max(),
            expected.spectral_weights / expected.spectral_weights.max(),
            1e-3,
        )


def test_softplus_neurons_that_vanish_under_a_residual_have_unknown_shares():
    settings = {"width": 6, "tau": 1.5, "weight_decay": 0.02, "seed": 3000}
    run = flowsim.simulate("C2", activation="softplus", **settings)
    assert (run.status, run.decayed.sum()) == ("stationary", 2)
    np.testing.assert_array_equal(run.share_error == 1, run.decayed)


def test_a_saddle_is_not_stationary(monkeypatch):
    """From a tiny τ, these neurons first become equal, and separate much later."""
    settings = {"width": 8, "tau": 1e-10, "weight_decay": 0.02, "train_fraction": 0.7}
    run = flowsim.simulate("S3", activation="softplus", seed=3000, **settings)
    assert run.status == "stationary"
    continued = continue_past_convergence(run, monkeypatch, 30 * np.expm1(run.log_time[-1]))
    assert (abs(continued.shares[-1] - run.shares[-1]).max(axis=1) <= run.share_error).all()


@pytest.mark.parametrize("dynamics", ["gd", "adamw", "muon"])
def test_an_optimizer_shrinks_neurons_without_a_lower_bound(dynamics):
    settings = {"width": 4, "tau": 1e-30, "learning_rate": 0.01, "weight_decay": 2, "until": 3000}
    settings["weight_decay"] *= 1 if dynamics == "gd" else 2
    run = flowsim.simulate("C5", dynamics=dynamics, **settings)
    run = flowsim.resume(run, until=9000)
    expected = to_directions_and_log_norms(run.initial_weights)[1] + 9000 * np.log(0.96)
    np.testing.assert_allclose(run.final_log_norms, expected, atol=1e-9)
    np.testing.assert_allclose(run.shares[-1], run.shares[0], atol=1e-9)
    np.testing.assert_allclose(run.spectral_weights[-1], run.spectral_weights[0], atol=1e-9)
    assert run.decayed.all()


def test_adam_is_scale_invariant_for_tiny_weights():
    settings = {"dynamics": "adam", "weight_decay": 1e-4, "until": 60, **RELU_SETTINGS}
    reference, tiny = (
        flowsim.simulate("C3", tau=tau, **settings | {"learning_rate": 1e-8})
        for tau in (1e-40, 1e-250)
    )
    assert abs(reference.final_log_norms - np.log(reference.norms[0])).max() > 0.1
    np.testing.assert_allclose(
        tiny.final_log_norms + 210 * np.log(10), reference.final_log_norms, 1e-9
    )


def test_gradient_descent_counts_its_decayed_neurons():
    run = flowsim.simulate("S3", width=24, dynamics="gd", weight_decay=0.01, learning_rate=1.0)
    assert run.status == "stationary"
    assert 0 < run.decayed.sum() < 24
    np.testing.assert_array_equal(run.decayed, run.norms[-1] < 1e-4)
    continued = flowsim.resume(run, until=3 * run.statistics["steps"])
    assert (abs(continued.shares[-1] - run.shares[-1]).max(axis=1) < run.share_error).all()

    live = ((run.shares[-1] >= 0.95) & (run.norms[-1] > 1e-4)[:, None]).mean(axis=0)
    assert live.sum() < run.multiplicity()[-1].sum()
    np.testing.assert_array_equal(run.multiplicity(0.05, live=True)[-1], live)
    summary = json.loads(json.dumps(run.summary()))
    assert list(summary["live_multiplicity"].values()) == live.tolist()
    assert "live ν" in run.describe()


def test_adam_is_not_stationary_before_a_vanishing_neuron_becomes_unstable():
    settings = {"width": 8, "tau": 5**-0.5, "weight_decay": 0.01, "dynamics": "adam"}
    runs = flowsim.ensemble("C5", seeds=[37, 64], **settings)
    assert [(run.status, run.decayed.any()) for run in runs] == [("budget", True)] * 2


@pytest.mark.parametrize("settings", [{}, {"dynamics": "gd", "max_evaluations": 1000}])
def test_a_gradient_that_underflows_is_not_convergence(settings):
    run = flowsim.simulate("S3", width=16, tau=1e-200, **settings)
    assert run.status == "budget"
    assert run.log_time[-1] < np.log(1e200)  # by when the true flow has moved


def test_a_file_with_neurons_clamped_at_a_minimum_norm_resumes():
    stored = flowsim.load(oracles.DATA / "released" / "held.h5")
    assert stored.decayed.all() and stored.norms[-1].min() > 1e-9
    run = flowsim.resume(stored, until="limit")
    assert (run.status, run.decayed.all()) == ("stationary", True)
    assert run.norms[-1].max() < 1e-12
    np.testing.assert_allclose(run.shares[-1], stored.shares[-1], atol=1e-5)


def test_a_run_with_scaled_neurons_resumes_from_its_file(tmp_path):
    settings = {"width": 6, "tau": 0.4, "weight_decay": 0.02}
    interrupted = flowsim.simulate("C3", until=300, out=tmp_path / "run.h5", **settings)
    assert "scaling.both" in interrupted.state
    run = flowsim.resume(tmp_path / "run.h5", until=500)
    uninterrupted = flowsim.simulate("C3", until=500, **settings)
    assert oracles.compute_neuron_error(run.final_weights, uninterrupted.final_weights) < 1e-6
