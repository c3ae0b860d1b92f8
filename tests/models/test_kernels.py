"""The CPU's compiled kernels against the array code, which every other device runs."""

import os
import subprocess
import sys

import numba
import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsim
from flowsim.flow.field import GradientField
from flowsim.flow.scaling import Scaling
from flowsim.models import compiled
from flowsim.models.assembly import assemble_network
from flowsim.models.losses import CrossEntropy, Exponential
from flowsim.models.network import Network

ONE_TINY_NEURON = (
    np.random.default_rng(0).normal(size=(3, 32, 6)) * np.append(np.ones(31), 1e-50)[:, None]
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(["C2", "C5", "S3", "A4", "C37"]),
    width=st.integers(1, 700),
    size=st.sampled_from([1e-3, 0.3, 4.0]),
    loss=st.sampled_from([CrossEntropy(), Exponential()]),
    model=st.sampled_from([{}, {"architecture": "bilinear"}, {"activation": "relu"}]),
    smoothing_width=st.sampled_from([0.0, 0.1]),
    seed=st.integers(0, 99),
)
def test_the_compiled_gradient_matches_the_array_code(
    name, width, size, loss, model, smoothing_width, seed
):
    table = flowsim.group(name).table
    rng = np.random.default_rng(seed)
    compiled_network = assemble_network(
        flowsim.Settings(group=name, **model), smoothing_width=smoothing_width
    ).replace_loss(loss)
    array_network = Network(table, compiled_network.architecture, loss)
    assert isinstance(compiled_network, compiled.CompiledNetwork)
    weights = size * rng.normal(size=(2, 3, len(table), width))
    log_mask = np.where(rng.random((2, table.size)) < 0.7, 0, -np.inf)
    log_mask[:, 0] = 0
    actual, expected = (
        network.compute_gradient(weights, log_mask) for network in (compiled_network, array_network)
    )
    factor = np.exp(expected.lift - actual.lift)
    for actual_array, expected_array in (
        (actual.gradient * factor[..., None, None], expected.gradient),
        (actual.losses * factor, expected.losses),
    ):
        np.testing.assert_allclose(
            actual_array, expected_array, atol=1e-9 * abs(expected_array).max()
        )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(activation=st.sampled_from(["quadratic", "relu"]), seed=st.integers(0, 99))
def test_the_compiled_field_matches_the_array_code(activation, seed):
    network = assemble_network(
        flowsim.Settings(group="S3", activation=activation), smoothing_width=1e-2
    )
    rng = np.random.default_rng(seed)
    t = np.array([0.3, 1.1])
    y = rng.normal(size=(2, 3, 6, 5))
    counts = rng.integers(1, 9, (2, 1, 1, 5)) * 1.0 if activation == "quadratic" else None
    log_scale = rng.choice([0, -3, -200], (2, 5)) * 1.0
    rate = rng.random((2, 5))
    scaling = Scaling(np.stack([log_scale, rate * (log_scale < 0)], 1), np.array([0.1, 0.2]))
    field = GradientField(network, 5, 2, 36, 0.01, counts=counts, scaling=scaling)
    np.testing.assert_allclose(field.compile()(t, y), field(t, y), 1e-9, 1e-12)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(["C3", "S3", "A4", "C67"]),
    width=st.integers(1, 1200),
    model=st.sampled_from([{}, {"architecture": "bilinear"}, {"activation": "relu"}]),
)
def test_float32_adds_only_rounding_errors(name, width, model):
    network = assemble_network(flowsim.Settings(group=name, **model), smoothing_width=0.1)
    y = 0.3 * np.random.default_rng(width).normal(size=(1, 3, network.order, width))
    float64_field, float32_field = (
        GradientField(variant, width, 1, 9, 0.01) for variant in (network, network.as_float32)
    )
    expected = float64_field(np.ones(1), y)
    t = np.ones(1)
    for field in (float32_field, float32_field.compile()):
        assert 0 < abs(field(t, y) - expected).max() < 2e-5 * abs(expected).max()


@pytest.mark.parametrize(
    ("dtype", "min_exponent", "rtol"), [("f4", -25, 3e-7), ("f8", -200, 5e-16)]
)
def test_the_simd_exponential_is_accurate_to_a_few_ulps(dtype, min_exponent, rtol):
    from flowsim.backends.cpu import compiler, simd

    @compiler.helper
    def exponentiate(x):
        for k in range(0, len(x), simd.LANES):
            simd.store(x, k, simd.exp(simd.load(x, k)))

    x = np.append(np.linspace(min_exponent, 30, 4093), [min_exponent - 1, -np.inf, np.nan]).astype(
        dtype
    )
    expected = np.where(x < min_exponent, 0, np.exp(x.astype(float)))
    numba.njit(lambda x: exponentiate(x))(x)
    np.testing.assert_allclose(x, expected, rtol)


@pytest.mark.parametrize(
    "options",
    [
        {"tolerance": 9e-7, "until": "10^1e4"},
        {"until": 1e12},
        {"tau": 1e-20, "until": 1e15},
        {"weight_decay": 1e-3},
        {"activation": "relu", "until": 10, "init": ONE_TINY_NEURON},
    ],
)
def test_float32_is_not_used_where_it_could_affect_the_result(options, monkeypatch, use_kernels):
    monkeypatch.setattr(compiled.CompiledNetwork, "as_float32", None)
    assert flowsim.simulate("S3", width=32, **options).status in ("horizon", "stationary")


@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1e5])
def test_the_shares_do_not_depend_on_the_logit_scale(scale):
    run = flowsim.simulate("C3", width=24, until="10^1e5")
    initial = run.weights[0] / scale ** (1 / 3)
    scaled = flowsim.simulate("C3", init=initial, output_scale=scale, until="10^1e5")
    np.testing.assert_allclose(scaled.shares[-1], run.shares[-1], atol=2e-3)


@pytest.mark.parametrize("name", ["C3", "S3", "D4"])
def test_a_non_finite_run_does_not_affect_its_batch(name):
    network = assemble_network(flowsim.Settings(group=name))
    y = np.random.default_rng(0).normal(size=(2, 3, network.order, 20))
    y[0, 2, 0, 0] = np.inf
    t = np.ones(2)
    field = GradientField(network, 20, 2, 9, 0.0)
    for evaluate_field in (field, field.compile()):
        np.testing.assert_allclose(
            evaluate_field(t, y)[1], field(t[1:], y[1:])[0], 1e-9, equal_nan=False
        )


@pytest.mark.parametrize(("name", "width", "tau"), [("C2", 1024, 10), ("C3", 512, 3)])
def test_cancellation_of_large_weights_is_not_mistaken_for_stiffness(name, width, tau):
    run, reference = (
        flowsim.simulate(name, width=width, tau=tau, until=1e100, tolerance=tolerance)
        for tolerance in (1e-6, 9e-7)
    )
    assert run.status == "horizon"
    assert oracles.compute_neuron_error(run.final_weights, reference.final_weights) < 1e-4


def test_rounding_does_not_stall_relu_at_a_large_scale():
    options = {"activation": "relu", "output_scale": 100, "weight_decay": 1.0}
    assert flowsim.simulate("C3", width=8, tau=0.05, **options).status == "stationary"


@pytest.mark.parametrize("command", ["inspect", "analyze", "run --until 9 --init"])
def test_reading_a_file_or_a_short_run_does_not_load_the_compiler(command, tmp_path):
    flowsim.simulate(width=4, until=1, out=tmp_path / "run.h5")
    script = "import sys, flowsim.cli as c; c.main(sys.argv[1:]); assert 'numba' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, *command.split(), tmp_path / "run.h5"], check=True
    )


def test_numba_disable_jit_selects_the_array_code(tmp_path):
    script = """
import sys, flowsim
flowsim.simulate("C3", width=24, until="10^1e5", out=sys.argv[1])
assert not [name for name in sys.modules if name.startswith("flowsim") and "kernels" in name]
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "run.h5"], check=True, env=environment)
    run = flowsim.load(tmp_path / "run.h5")
    expected = flowsim.simulate("C3", width=24, until="10^1e5")
    assert run.status == "horizon"
    assert oracles.compute_neuron_error(run.final_weights, expected.final_weights) < 1e-3


def test_a_tiny_margin_reaches_the_limit_in_float64():
    run = flowsim.simulate("C5", width=2, tau=1, seed=47)
    assert run.status == "limit" and run.statistics["rejected_steps"] < 200
    assert flowsim.simulate("C5", width=2, tau=1, seed=0).settled.all()
