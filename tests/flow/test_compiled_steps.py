"""Whole runs with compiled steps against the array code, which every other device runs."""

import numpy as np
import oracles
import pytest

import flowsim
from flowsim.flow.asymptotic import macro_step
from flowsim.flow.cpu import loading
from flowsim.models.compiled import CompiledNetwork

pytestmark = pytest.mark.usefixtures("use_kernels")
INITIAL_WEIGHTS = 0.1 * np.random.default_rng(0).normal(size=(3, 10, 3))
ASYMPTOTIC_RUN = {"group": "C4", "width": 160, "until": "10^1e7"}


@pytest.fixture
def disable_float32(monkeypatch):
    monkeypatch.setattr(CompiledNetwork, "as_float32", property(lambda network: network))


def simulate_with_arrays(**settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledNetwork, "uses_kernels", lambda *_: False)
        return flowsim.simulate(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"group": "S3", "width": 21, "until": 1e9},
        {"group": "C5", "width": 20, "until": 1e4, "train_fraction": 0.7},
        {"group": "C3", "width": 9, "until": 100, "tau": 0.5, "weight_decay": 0.01},
        {"group": "C4", "width": 17, "until": 1e6, "architecture": "bilinear"},
        {"group": "C3", "until": 1e6, "init": INITIAL_WEIGHTS, "counts": range(1, 11)},
    ],
    ids=["plain", "split", "decay", "bilinear", "counts"],
)
def test_the_ode_phase_takes_the_same_steps_and_frames(settings, disable_float32):
    run = flowsim.simulate(**settings)
    expected = simulate_with_arrays(**settings)
    assert run.statistics["steps"] == expected.statistics["steps"]
    for name, values in expected.arrays.items():
        if values.dtype == float:
            np.testing.assert_allclose(run.arrays[name], values, 1e-6, 1e-6, err_msg=name)


@pytest.mark.parametrize("is_macro_step_compiled", [True, False])
def test_the_asymptotic_phase_has_the_same_result(
    is_macro_step_compiled, disable_float32, monkeypatch
):
    if not is_macro_step_compiled:
        monkeypatch.setattr(macro_step, "THREAD_WORK", 0)
    run = flowsim.simulate(**ASYMPTOTIC_RUN)
    expected = simulate_with_arrays(**ASYMPTOTIC_RUN)
    assert oracles.compute_neuron_error(run.final_weights, expected.final_weights) < 1e-5


def test_float32_adds_little_to_the_error_of_the_asymptotic_phase(request):
    def compute_mean_error():
        runs = flowsim.ensemble(seeds=4, **ASYMPTOTIC_RUN)
        return np.mean(
            [
                oracles.compute_neuron_error(run.final_weights, reference.final_weights)
                for run, reference in zip(runs, references, strict=True)
            ]
        )

    references = flowsim.ensemble(seeds=4, tolerance=1e-8, **ASYMPTOTIC_RUN)
    float32_error = compute_mean_error()
    request.getfixturevalue("disable_float32")
    assert float32_error < 1.25 * compute_mean_error()


def test_short_jobs_use_the_kernels_once_they_add_up(monkeypatch):
    monkeypatch.setattr(loading, "_LOADING_WORK", 10)
    monkeypatch.setattr(loading, "_TOTAL_WORK", 20)
    monkeypatch.setattr(loading._Process, "total_work", 0)
    decisions = []
    for _ in range(4):
        decisions.append(loading.is_worth_compiling(8))
        loading.count_work(8)
    assert decisions == [False, False, False, True]


def test_relu_reaches_a_time_beyond_the_range_of_the_ode_phase():
    settings = {"group": "C3", "width": 12, "activation": "relu"}
    run = flowsim.simulate(until="10^1e15", **settings)
    assert run.status == "horizon"
    assert run.log_time[-1] == pytest.approx(1e15 * np.log(10))
    # For logits of degree 2, ln t = −ln L + O(ln ln t).
    assert -run.log_loss[-1] == pytest.approx(run.log_time[-1], rel=0.01)
