"""The optimizers, the ReLU flow and the surrogate dynamics."""

import numpy as np
import oracles
import pytest
import torch

import flowsim
from flowsim.flow.surrogate import SurrogateField
from flowsim.measures.fourier import compute_alignments

SMALL_RUN = {"width": 5, "tau": 0.5}


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
@pytest.mark.parametrize("activation", ["quadratic", "relu"])
@pytest.mark.parametrize(
    ("name", "torch_type"),
    [("gd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)],
)
def test_optimizers_match_torch(name, torch_type, activation, device):
    settings = {"weight_decay": 0.02, "learning_rate": 0.01, "activation": activation, **SMALL_RUN}
    run = flowsim.simulate("S3", dynamics=name, until=60, device=device, **settings)
    assert (run.status, np.expm1(run.log_time[-1])) == ("horizon", pytest.approx(60))
    theta = torch.tensor(run.initial_weights, requires_grad=True)
    decoupled_decay = 0.02 * (name == "adamw")
    optimizer = torch_type([theta], lr=0.01, weight_decay=decoupled_decay)
    for _ in range(60):
        optimizer.zero_grad()
        oracles.compute_loss(theta, run.group.table, activation, 0.02 - decoupled_decay).backward()
        optimizer.step()
    np.testing.assert_allclose(run.final_weights, theta.detach(), atol=1e-10)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_an_optimizer_resumes_exactly(name, tmp_path):
    flowsim.simulate("S3", dynamics=name, until=137, out=tmp_path / "run.h5", **SMALL_RUN)
    resumed = flowsim.resume(tmp_path / "run.h5", until=300)
    uninterrupted = flowsim.simulate("S3", dynamics=name, until=300, **SMALL_RUN)
    np.testing.assert_array_equal(resumed.final_weights, uninterrupted.final_weights)
    assert uninterrupted.log_loss[-1] < uninterrupted.log_loss[0]


def test_gradient_descent_converges_to_the_flow_at_first_order():
    reference = flowsim.simulate("S3", until=20, **SMALL_RUN).final_weights
    runs = [
        flowsim.simulate("S3", dynamics="gd", learning_rate=20 / steps, until=steps, **SMALL_RUN)
        for steps in (200, 400, 800)
    ]
    errors = np.array([oracles.compute_neuron_error(run.final_weights, reference) for run in runs])
    np.testing.assert_allclose(errors[:-1] / errors[1:], 2, rtol=0.05)


def test_an_optimizer_converges_after_500_small_updates():
    settings = {"weight_decay": 0.01, "learning_rate": 0.5, "width": 2, "tau": 0.7}
    run = flowsim.simulate("C2", dynamics="gd", **settings)
    assert run.status == "stationary"
    theta = run.initial_weights
    is_small_update = []
    for _ in range(run.statistics["steps"]):
        change = 0.5 * oracles.compute_gradient(theta, run.group.table, decay=0.01)
        is_small_update.append(np.linalg.norm(change) < 1e-7 * np.linalg.norm(theta))
        theta = theta - change
    assert all(is_small_update[-500:]) and not all(is_small_update[-601:])


def test_an_optimizer_that_overflows_fails_and_keeps_its_frames():
    run = flowsim.simulate("S3", dynamics="gd", learning_rate=1e4, **SMALL_RUN)
    assert run.status == "failed"
    assert "learning rate" in run.message
    assert np.isfinite(run.final_weights).all()


def test_the_relu_flow_converges_as_its_smoothing_width_decreases():
    settings = {"activation": "relu", **SMALL_RUN}
    # Descent with tiny steps chatters along the kinks, which approximates the Filippov solution.
    reference = flowsim.simulate("C3", dynamics="gd", learning_rate=2e-3, until=15_000, **settings)
    *runs, finest = (
        flowsim.simulate("C3", until=30, tolerance=t, **settings).final_weights
        for t in (1e-3, 1e-5, 1e-7, 1e-9)
    )
    errors = np.array([oracles.compute_neuron_error(weights, finest) for weights in runs])
    assert (errors[:-1] > 5 * errors[1:]).all()
    assert oracles.compute_neuron_error(finest, reference.final_weights) < 1e-3


def test_the_surrogate_ascends_its_objective_on_the_spheres():
    settings = flowsim.Settings(group="D4", dynamics="surrogate")
    theta = torch.nn.functional.normalize(
        torch.tensor(np.sin(np.arange(96.0) ** 2)).view(3, 4, 8), dim=2
    )
    u, v, w = theta.requires_grad_()
    products = (w - w.mean(1, keepdim=True))[:, torch.tensor(settings.group.table)]
    objective = (u[:, :, None] * v[:, None] * products).mean((1, 2))
    gradient = torch.autograd.grad(objective.sum(), theta)[0].numpy()
    unit = theta.detach().numpy()
    ascent, actual_objective = SurrogateField.create(
        settings.training.network, unit
    ).compute_ascent(unit.mT[None].copy())
    np.testing.assert_allclose(actual_objective[0], objective.detach(), atol=1e-15)
    expected = gradient - (gradient * unit).sum(axis=2, keepdims=True) * unit
    np.testing.assert_allclose(ascent[0].mT, expected, atol=1e-15)


@pytest.mark.parametrize("name", ["C5", "C7"])
def test_the_surrogate_is_uniform_over_the_classes_of_odd_cyclic_groups(name):
    run = flowsim.simulate(name, width=3000, dynamics="surrogate")
    assert run.status == "stationary"
    fractions = run.multiplicity(1e-6)[-1]
    assert fractions.sum() == pytest.approx(1)
    np.testing.assert_allclose(fractions, 1 / len(fractions), atol=3 * 0.5 / 3000**0.5)
    np.testing.assert_allclose(np.linalg.norm(run.final_weights, axis=2), 1, atol=1e-4)


@pytest.mark.parametrize("name", ["S3", "Q8"])
def test_the_surrogate_ends_at_rank_one_even_if_resumed(name, tmp_path):
    path = tmp_path / "run.h5"
    settings = {"width": 1000, "dynamics": "surrogate"}
    segments = [flowsim.simulate(name, max_evaluations=100, out=path, **settings)]
    while (run := segments[-1]).status == "budget":
        segments.append(flowsim.resume(path))
    assert any("retired.moving" in segment.state for segment in segments[:-1])
    assert run.alignment.min() > 1 - 1e-6
    uninterrupted = flowsim.simulate(name, **settings)
    np.testing.assert_allclose(run.shares[-1], uninterrupted.shares[-1], atol=1e-6)


def test_a_character_has_full_rank():
    group = flowsim.group("S4")
    weights = np.array([group.characters] * 3)
    np.testing.assert_allclose(
        compute_alignments(weights, group)["alignment"], 1 / group.dimensions
    )
