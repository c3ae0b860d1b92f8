"""The accuracy of runs, against stored reference solutions, SciPy and exact invariants."""

import math
from functools import cache

import numpy as np
import oracles
import pytest
import torch

import flowsim
from flowsim.support.registry import SOLVERS

REFERENCE_NAMES = ["S3_m32", "D4_m48"]


@cache
def load_reference(name):
    """Return the stored solution `name`, its group, and flowsim's index of each of its classes."""
    data = dict(np.load(oracles.DATA / "trajectories" / f"{name}.npz"))
    group = flowsim.group(data["table"])
    distances = abs(data["projectors"][:, None] - group.projectors).max(axis=(2, 3))
    return data, group, distances.argmin(axis=1)


@cache
def simulate_reference_start(name, until="limit", **settings):
    data, group, _ = load_reference(name)
    return flowsim.simulate(group, init=data["init"], until=until, **settings)


@pytest.mark.parametrize("name", REFERENCE_NAMES)
@pytest.mark.parametrize(("index", "max_error"), [(0, 1e-6), (1, 1e-6), (2, 1e-6), (3, 1e-4)])
def test_the_weights_match_the_reference(name, index, max_error):
    data = load_reference(name)[0]
    until = 10.0 ** data["log10_t"][index]
    run = simulate_reference_start(name, until)
    assert run.status == "horizon"
    assert run.log_time[-1] == pytest.approx(math.log1p(until), rel=1e-14)
    assert oracles.compute_neuron_error(run.final_weights, data["weights"][index]) < max_error


@pytest.mark.parametrize("name", REFERENCE_NAMES)
@pytest.mark.parametrize("index", [0, 1])
def test_the_asymptotic_shares_match_the_reference(name, index):
    data, _, class_indices = load_reference(name)
    run = simulate_reference_start(name, f"10^{data['ln_t_deep'][index] / math.log(10)}")
    assert run.log_time[-1] == pytest.approx(data["ln_t_deep"][index])
    errors = abs(run.shares[-1][:, class_indices] - data["shares_deep"][index]).max(axis=1)
    assert errors.max() < 5e-3
    assert (errors <= run.share_error).all()


@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_the_limit_matches_the_reference(name):
    data, _, class_indices = load_reference(name)
    run = simulate_reference_start(name)
    assert run.status == "limit"
    assert run.statistics["evaluations"] <= 30_000
    np.testing.assert_array_equal(run.growing, data["growing"])
    errors = abs(run.shares[-1][:, class_indices] - data["shares_limit"]).max(axis=1)
    assert errors[~run.growing].max() < 5e-3
    for delta in np.linspace(0.01, 0.49, 49):
        low, high = run.multiplicity_bounds(delta)
        expected = (data["shares_limit"] >= 1 - delta).mean(axis=0)
        assert (low[class_indices] <= expected).all() and (expected <= high[class_indices]).all()


def test_a_tighter_tolerance_raises_the_cap_and_reduces_the_errors():
    data, _, class_indices = load_reference("D4_m48")
    early = simulate_reference_start("D4_m48", 1e6, tolerance=1e-8)
    assert oracles.compute_neuron_error(early.final_weights, data["weights"][1]) < 1e-8
    until = f"10^{1e5 / math.log(10)}"
    default = simulate_reference_start("D4_m48", until)
    tight = simulate_reference_start("D4_m48", until, tolerance=1e-8)
    assert tight.statistics["held_level"] == pytest.approx(10 * default.statistics["held_level"])
    errors = [
        abs(r.shares[-1][:, class_indices] - data["shares_deep"][1]).max() for r in (default, tight)
    ]
    assert errors[1] < errors[0] / 4


@pytest.mark.parametrize("solver", [name for name in SOLVERS if name != "auto"])
def test_torchdiffeq_solvers_match_the_reference(solver):
    data = load_reference("D4_m48")[0]
    if solver.startswith("dopri"):
        run = simulate_reference_start("D4_m48", 1e12, solver=solver)
        assert oracles.compute_neuron_error(run.final_weights, data["weights"][2]) < 1e-6
        assert run.statistics["evaluations"] < 1500  # the step must grow between segments
        assert simulate_reference_start("D4_m48", 1e100, solver=solver).statistics[
            "steps_by_method"
        ]["chebyshev"]
    else:
        run = simulate_reference_start("D4_m48", 0.1, solver=solver)
        assert (
            oracles.compute_neuron_error(
                run.final_weights, simulate_reference_start("D4_m48", 0.1).final_weights
            )
            < 1e-6
        )


@pytest.mark.parametrize(
    "device",
    [
        "cpu:0",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
)
def test_torch_devices_give_the_same_run_and_it_resumes_on_the_cpu(device, tmp_path):
    settings = {"width": 160, "tau": 0.3}
    path = tmp_path / "run.h5"
    flowsim.simulate("S3", until="1e100000", device=device, out=path, **settings)
    resumed = flowsim.resume(path, until="1e300000")
    expected = flowsim.simulate("S3", until="1e300000", **settings)
    assert abs(resumed.shares[-1] - expected.shares[-1]).max() < 5e-3


@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_time_increases_and_the_loss_decreases(name):
    run = simulate_reference_start(name)
    assert (np.diff(run.log_time) > 0).all()
    assert (np.diff(run.log_loss) < 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_each_neuron_conserves_its_balance(seed):
    run = flowsim.simulate("Q8", width=24, tau=0.5, seed=seed, until=1e12)
    squares = np.square(run.weights).sum(axis=3)
    balance = squares[:, 0] + squares[:, 1] - 2 * squares[:, 2]
    assert (abs(balance - balance[0]) < 1e-6 * squares.sum(axis=1)).all()


def test_relabelling_the_group_changes_nothing():
    data, group, _ = load_reference("S3_m32")
    permutation = np.random.default_rng(0).permutation(6)
    table = np.argsort(permutation)[group.table[permutation][:, permutation]]
    run = flowsim.simulate(table, init=data["init"][..., permutation])
    expected = simulate_reference_start("S3_m32")
    assert run.class_names == expected.class_names
    np.testing.assert_array_equal(run.growing, expected.growing)
    assert abs(run.shares[-1] - expected.shares[-1])[~run.growing].max() < 1e-3


def test_the_multirate_method_matches_single_rate_steps(monkeypatch):
    settings = {"width": 200, "tau": 0.2, "until": "10^1e7"}
    multirate = flowsim.simulate("S3", **settings)
    monkeypatch.setattr("flowsim.flow.asymptotic.partition._MAX_SPLIT_ORDER", 0)
    single_rate = flowsim.simulate("S3", **settings)
    assert multirate.state["tail.core"] < 50 < single_rate.state["tail.core"]
    assert abs(multirate.shares[-1] - single_rate.shares[-1]).max() < 1e-3


@pytest.mark.parametrize(
    "options",
    [{"activation": "softplus"}, {"decay": 0.003}, {"activation": "softplus", "decay": 0.001}],
)
def test_other_flows_match_autograd(options):
    run = flowsim.simulate(
        "S3",
        width=6,
        tau=0.5,
        until=60,
        train_fraction=0.75,
        activation=options.get("activation", "quadratic"),
        weight_decay=options.get("decay", 0),
    )
    assert run.train_pairs.sum() == 27
    expected = oracles.integrate_flow(
        run.initial_weights, run.group.table, 60, pairs=run.train_pairs, **options
    )
    assert oracles.compute_neuron_error(run.final_weights, expected) < 1e-6


@pytest.mark.parametrize("seed", range(6))
def test_the_default_solver_matches_scipy_from_random_starts(seed):
    rng = np.random.default_rng(seed)
    name = rng.choice(["S3", "C5", "Q8", "D4"])
    width = rng.integers(8, 40)
    tau = 10 ** rng.uniform(-1.5, 0.2)
    until = 10 ** rng.uniform(1, 6)
    run = flowsim.simulate(name, width=width, tau=tau, seed=seed, until=until)
    expected = oracles.integrate_flow(run.initial_weights, run.group.table, until)
    assert oracles.compute_neuron_error(run.final_weights, expected) < 1e-6


@pytest.mark.parametrize(
    ("settings", "max_evaluations"),
    [
        ({"until": 1e9}, 400),
        ({"until": 1e100, "width": 64, "tolerance": 1e-3}, 1500),
        ({"until": 1e9, "width": 64, "activation": "softplus"}, 5000),
        ({"width": 32, "weight_decay": 1e-5}, 15_000),
        ({"until": 1e12, "width": 64, "tau": 1e-4}, 70_000),  # only if it switches to Radau
    ],
)
def test_stiff_flows_switch_to_an_efficient_method(settings, max_evaluations):
    run = flowsim.simulate("S3", max_evaluations=max_evaluations, **settings)
    assert run.status in ("horizon", "stationary"), run.message


@pytest.mark.parametrize(
    ("name", "width", "tau", "seeds"), [("Q8", 16, 0.3, 60), ("S3", 32, 3.0, 12)]
)
def test_every_seed_of_a_sensitive_setting_meets_the_tolerance(name, width, tau, seeds):
    settings = {"width": width, "tau": tau, "seeds": seeds, "until": 1e12}
    runs, references = (flowsim.ensemble(name, tolerance=t, **settings) for t in (1e-6, 1e-8))
    for run, reference in zip(runs, references, strict=True):
        assert oracles.compute_neuron_error(run.final_weights, reference.final_weights) < 1e-6


def test_an_ensemble_on_a_torch_device_matches_the_cpu():
    settings = {"width": 24, "tau": 0.5, "seeds": 3, "until": 1e9, "train_fraction": 0.8}
    runs, expected = (flowsim.ensemble("S3", device=d, **settings) for d in ("cpu:0", "cpu"))
    for run, reference in zip(runs, expected, strict=True):
        assert oracles.compute_neuron_error(run.final_weights, reference.final_weights) < 1e-6


@pytest.mark.parametrize(("seed", "neuron", "share"), [(7120, 44, 0.9475), (20, 6, 0.5933)])
def test_share_error_covers_a_neuron_that_is_sensitive_to_the_cap(seed, neuron, share):
    """The shares are from runs at tolerances of 1e-10 and 1e-9."""
    run = flowsim.simulate("D5", width=48, tau=0.02, seed=seed)
    assert abs(run.shares[-1, neuron].max() - share) < run.share_error[neuron] < 0.1
