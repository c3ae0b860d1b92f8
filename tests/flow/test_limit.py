"""The limit of the growing neurons: the second-order test, and the ranges that a run states."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import flowsim
from flowsim.flow.asymptotic import limit, optimality
from flowsim.models.assembly import assemble_network
from flowsim.models.hessian import compute_dense_hessian
from flowsim.models.losses import Exponential


def compute_gaps(weights, table, architecture="additive"):
    """Return correct logit − logit (a, b, c), for the tensor `weights` (3, n, m)."""
    u, v, w = weights
    hidden = (u[:, None] + v) ** 2 if architecture == "additive" else u[:, None] * v
    logits = hidden @ w.T
    return logits.gather(2, torch.tensor(table)[..., None]) - logits


@pytest.fixture(scope="module")
def run():
    return flowsim.simulate("S3", width=256)


@pytest.mark.parametrize("architecture", ["additive", "bilinear"])
@pytest.mark.parametrize("name", ["C2", "S3"])
def test_the_dense_hessian_matches_autograd(name, architecture):
    network = assemble_network(
        flowsim.Settings(group=name, architecture=architecture, output_scale=0.7)
    )
    table = network.table
    n = network.order
    weights = torch.tensor(0.4 * np.random.default_rng(0).normal(size=(3, n, 3)))
    is_wrong = torch.tensor(table[..., None] != np.arange(n))

    def compute_odds(x):
        return torch.exp(-0.7 * compute_gaps(x, table, architecture)) * is_wrong

    expected = torch.autograd.functional.hessian(lambda x: compute_odds(x).sum(), weights)
    actual = compute_dense_hessian(
        network, weights.numpy(), compute_odds(weights).numpy().transpose(2, 0, 1)
    )
    np.testing.assert_allclose(np.triu(actual), np.triu(expected.reshape(9 * n, -1)), atol=1e-10)


def test_the_limit_margin_matches_a_constrained_solver():
    run = flowsim.simulate("C3", width=32)
    table = run.group.table
    initial = run.final_weights[:, run.keeps_growing].mT
    is_wrong = torch.tensor(table[..., None] != np.arange(3))

    def compute_constraints(x):
        return compute_gaps(x.reshape(initial.shape), table)[is_wrong] - 1

    constraint = {
        "type": "ineq",
        "fun": lambda x: compute_constraints(torch.tensor(x)).numpy(),
        "jac": lambda x: torch.autograd.functional.jacobian(
            compute_constraints, torch.tensor(x)
        ).numpy(),
    }
    x = initial.ravel() / run.margin[-1] ** (1 / 3)
    optimum = minimize(lambda x: x @ x, x, jac=lambda x: 2 * x, constraints=constraint, tol=1e-11)
    assert run.limit_margin == pytest.approx(optimum.fun**-1.5, 2e-5)


def test_a_neuron_split_in_two_equal_ones_is_a_saddle(run):
    """Two equal neurons have the logits of one at a greater norm, and stay equal under the flow."""
    weights = run.final_weights[:, run.keeps_growing] / run.margin[-1] ** (1 / 3)
    doubled = np.concatenate([weights, weights[:, :1]], axis=1)
    doubled[:, [0, -1]] /= 2 ** (1 / 3)
    split = flowsim.simulate("S3", init=doubled)
    np.testing.assert_allclose(*split.norms[-1, [0, -1]], 1e-3)  # the run is still at the saddle
    assert split.keeps_growing[[0, -1]].sum() == 1
    assert split.limit_margin > 1.02 * split.normalised_margin[-1]


def test_flat_directions_count_only_if_they_change_shares(run):
    network = run.settings.training.network.replace_loss(Exponential())
    x = np.ascontiguousarray(run.state["settling.own.weights"][..., run.keeps_growing[run.growing]])
    strict = optimality.check_second_order(network, run.group, x, None, flat_rate=0.012)
    assert strict.escape_direction is None
    assert strict.flat_share_change.max() < 1e-3  # its symmetries preserve the shares
    loose = optimality.check_second_order(network, run.group, x, None, flat_rate=5.0)
    assert loose.flat_share_change.max() > 0.1


def test_the_limit_phase_narrows_the_bounds_and_keeps_the_proved_ones_separate(run):
    assert run.log_time[-1] < 1e30  # it does not wait for the cap
    (low, high) = run.multiplicity_bounds()
    (proved_low, proved_high) = run.multiplicity_bounds(settled=False)
    assert (proved_low <= low).all() and (high <= proved_high).all()
    assert (high - low).max() <= 0.02 < 0.04 < (proved_high - proved_low).min()
    np.testing.assert_array_equal(run.settled, run.growing)
    np.testing.assert_array_equal(run.limit_shares[~run.growing], run.shares[-1, ~run.growing])
    assert run.growing_by_class()[1].tolist() == [1, 10]
    assert "proved from the last weights" in run.describe() and "estimated: 11" in run.describe()


@pytest.mark.parametrize(("name", "seed"), [("S3", 1), ("D4", 0), ("Q8", 2)])
def test_a_run_that_continues_stays_within_its_ranges(name, seed):
    run = flowsim.simulate(name, width=96, seed=seed)
    continued = flowsim.resume(run, until="10^1e100", tolerance=3e-7)
    low, high = run.share_range()
    shares = continued.shares[len(run.log_time) :]
    assert (low <= shares).all() and (shares <= high).all()
    assert continued.normalised_margin[-1] < 1.001 * run.limit_margin
    assert "settled" not in continued.arrays and math.isnan(continued.limit_margin)


@pytest.mark.parametrize(
    ("settings", "neuron", "share"),
    [
        ({"group": "S3", "width": 128, "tau": 0.05, "seed": 30157}, 6, 0.7714),
        ({"group": "C5", "width": 48, "seed": 30171}, 34, 0.9256),
        ({"group": "S3", "width": 256, "seed": 31287}, 121, 0.0205),
        ({"group": "C4xC2", "width": 65, "tau": 3, "seed": 880043}, 10, 0.9216),
    ],
    ids=[
        "a maximum that only the cap creates",
        "one that the exact flow does not reach",
        "a new class",
        "two neurons that exchange their limits",
    ],
)
def test_the_range_contains_the_limit_of_a_much_more_accurate_run(settings, neuron, share):
    """The shares are from a tolerance of at most 2e-8. The run's are 0.79, 0.97, 0.91 and 1."""
    run = flowsim.simulate(**settings)
    index = neuron, run.shares[-1, neuron].argmax()
    assert run.share_low[index] < share < run.share_high[index]
    assert run.settled.sum() > run.growing.sum() / 2


def test_neurons_that_have_not_converged_have_unknown_shares(monkeypatch):
    monkeypatch.setattr(limit, "_MAX_EVALUATIONS", 100)
    run = flowsim.simulate("S3", width=256, seed=1)
    assert run.status == "limit" and "still moving" in run.message
    assert not run.settled.any() and math.isnan(run.limit_margin)
    np.testing.assert_array_equal(run.multiplicity_bounds(), run.multiplicity_bounds(settled=False))


def test_a_run_resumes_within_the_limit_phase(tmp_path):
    uninterrupted = flowsim.simulate("S3", width=256, seed=1)
    path = tmp_path / "run.h5"
    budget = (
        uninterrupted.statistics["evaluations"] - uninterrupted.state["settling.evaluations"] // 2
    )
    interrupted = flowsim.simulate("S3", width=256, seed=1, max_evaluations=budget, out=path)
    assert interrupted.status == "budget" and "settling.own.weights" in interrupted.state
    on_torch = flowsim.resume(interrupted, device="cpu:0")
    np.testing.assert_allclose(on_torch.share_low, uninterrupted.share_low, atol=1e-9)
    np.testing.assert_array_equal(flowsim.resume(path).share_low, uninterrupted.share_low)
