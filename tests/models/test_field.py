"""The gradient, the Hessian and a frame's metrics, against autograd and exact arithmetic."""

import decimal
from decimal import Decimal

import numpy as np
import oracles
import pytest
import torch

import flowsim
from flowsim.flow.metrics import MetricsEvaluator
from flowsim.models import compiled
from flowsim.models import network as network_module
from flowsim.models.activations import Relu
from flowsim.models.assembly import assemble_network
from flowsim.models.hessian import compute_hessian
from flowsim.models.losses import CrossEntropy, Exponential
from flowsim.support.arrays import to_device, to_host
from flowsim.support.registry import ACTIVATIONS


@pytest.fixture(params=["compiled", "compiled chunks", "one block", "tiles", "blocks and tiles"])
def work_partition(request, monkeypatch):
    if request.param == "compiled chunks":
        monkeypatch.setattr(compiled, "_THREAD_CHUNK_WORK", 500)
    if "compiled" not in request.param:
        monkeypatch.setattr(compiled, "MAX_ORDER", 0)
    if "tiles" in request.param:
        for name in ("_HOST_TILE_SIZE", "_DEVICE_TILE_SIZE", "_MIN_TILE_NEURONS"):
            monkeypatch.setattr(network_module, name, 3)
    if request.param == "blocks and tiles":
        monkeypatch.setattr(network_module, "_MIN_TILE_PAIRS", 3)


def draw_weights_and_pairs(seed, order, runs=2, width=7):
    rng = np.random.default_rng(seed)
    pairs = rng.random((runs, order, order)) < 0.6
    pairs[:, 0] = False  # a block without any training pair
    return rng.normal(size=(runs, 3, order, width)), pairs


def build_network(table, **settings):
    return assemble_network(flowsim.Settings(group=table, width=7, **settings))


def to_log_mask(pairs):
    return np.where(pairs.reshape(len(pairs), -1), 0, -np.inf)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", ["S3", "Q8"])
def test_the_gradient_matches_autograd(name, activation, device, work_partition):
    table = flowsim.group(name).table
    weights, pairs = draw_weights_and_pairs(1, len(table))
    result = build_network(table, activation=activation).compute_gradient(
        to_device(weights, device), to_device(to_log_mask(pairs), device)
    )
    for run in range(2):
        scale = np.exp(-to_host(result.lift)[run]) / pairs[run].sum()
        expected = oracles.compute_gradient(
            weights[run].mT, table, activation=activation, pairs=pairs[run]
        )
        np.testing.assert_allclose(to_host(result.gradient)[run].mT * scale, expected, atol=1e-13)


@pytest.mark.parametrize("loss", [CrossEntropy(), Exponential()])
@pytest.mark.parametrize("scale", [1.2, 30.0])
def test_log_gradient_is_exact_at_margins_that_underflow(loss, scale, work_partition):
    group = flowsim.group("C3")
    weights = scale * flowsim.simulate(group, width=8, tau=0.5, until=1e20).final_weights
    direction = np.random.default_rng(0).normal(size=weights.shape)
    result = build_network(group.table).replace_loss(loss).compute_gradient(weights.mT[None].copy())

    def compute_log_loss(step):
        to_decimal = np.vectorize(Decimal, otypes=[object])
        u, v, w = to_decimal(weights) + step * to_decimal(direction)
        total = Decimal(0)
        for (a, b), answer in np.ndenumerate(group.table):
            logits = (u[:, a] + v[:, b]) ** 2 @ w
            odds = sum((logits[c] - logits[answer]).exp() for c in range(3) if c != answer)
            total += odds - odds**2 / 2
        return total.ln()

    with decimal.localcontext(prec=60, Emin=-(10**12)):
        value = compute_log_loss(Decimal(0))
        step = Decimal("1e-25")
        slope = (compute_log_loss(step) - value) / step
    total = result.losses.sum()
    assert np.log(total) - result.lift.item() == pytest.approx(float(value), rel=1e-13)
    assert np.vdot(result.gradient[0].mT, direction) / total == pytest.approx(
        float(slope), rel=1e-7
    )


def test_an_offset_replaces_the_slow_neurons_and_the_residual_gives_their_gradient(work_partition):
    table = flowsim.group("S3").table
    weights = draw_weights_and_pairs(2, 6, width=12)[0]
    network = build_network(table).replace_loss(Exponential())
    fast = weights[..., :4].copy()
    slow = weights[..., 4:].copy()
    expected = network.compute_gradient(weights).gradient
    result = network.compute_gradient(fast, offset=network.compute_logits(slow))
    actual = np.concatenate([result.gradient, network.compute_vjp(slow, result.residual)], axis=3)
    np.testing.assert_allclose(actual, expected, atol=1e-11)


@pytest.mark.parametrize("activation", ["quadratic", "softplus"])
def test_the_hessian_matches_autograd(activation):
    table = flowsim.group("S3").table
    weights, pairs = draw_weights_and_pairs(3, 6, runs=1, width=3)
    blocks, factor, lift = compute_hessian(
        build_network(table, activation=activation), weights, to_log_mask(pairs)
    )
    actual = np.einsum("iak,jbk->iajb", factor, factor)
    actual[range(3), :, range(3)] += blocks
    expected = torch.autograd.functional.hessian(
        lambda theta: oracles.compute_loss(theta, table, activation, pairs=pairs[0]),
        torch.tensor(weights[0].mT),
    ).permute(1, 0, 2, 4, 3, 5)
    np.testing.assert_allclose(
        actual * np.exp(-lift) / pairs.sum(), expected.reshape(actual.shape), atol=1e-12
    )


def test_the_smoothed_relu_slope_is_exact_outside_the_smoothing_width():
    x = np.array([-0.3, -0.1, 0, 0.05, 0.3]).reshape(1, 1, 5, 1)
    weights = np.full((1, 3, 5, 1), 2.0)
    relu = Relu(0.1)
    np.testing.assert_allclose(relu.slope(x, weights).ravel(), [0, 0.25, 0.5, 0.625, 1])


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_the_metrics_match_their_definitions(device, work_partition):
    group = flowsim.group("D4")
    weights, pairs = draw_weights_and_pairs(4, 8)
    with np.errstate(divide="ignore"):
        metrics = MetricsEvaluator(group, build_network(group.table, activation="softplus"), 0.01)(
            to_device(weights, device), to_device(to_log_mask(pairs), device)
        )
    theta = weights[1].mT
    is_train = pairs[1]
    logits = oracles.compute_logits(torch.tensor(theta), "softplus").numpy()
    is_answer = group.table[:, :, None] == np.arange(8)
    margins = logits[is_answer].reshape(8, 8) - np.where(is_answer, -np.inf, logits).max(axis=2)
    energies = np.square(np.einsum("kxy,viy->ikvx", group.projectors, theta)).sum(axis=(2, 3))
    expected = {
        "log_loss": oracles.compute_loss(
            torch.tensor(theta), group.table, "softplus", 0.01, is_train
        ).log(),
        "test_log_loss": oracles.compute_loss(
            torch.tensor(theta), group.table, "softplus", 0, ~is_train
        ).log(),
        "margin": margins[is_train].min(),
        "accuracy": (margins[is_train] > 0).mean(),
        "test_accuracy": (margins[~is_train] > 0).mean(),
        "norms": np.linalg.norm(theta, axis=(0, 2)),
        "shares": energies / energies.sum(axis=1, keepdims=True),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(metrics[name][1], value, rtol=1e-12, err_msg=name)
