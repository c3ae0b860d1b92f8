"""`analyze`, against the definitions and against published networks."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import flowsim

ACTIVATIONS = {
    "quadratic": np.square,
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.fixture
def analyze_published():
    if not (directory := os.environ.get("FLOWSIM_TRAINED")):
        pytest.skip("FLOWSIM_TRAINED does not name the directory of published networks")
    return lambda name: flowsim.analyze(Path(directory) / f"{name}.npz", activation="relu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_against_the_definitions(activation):
    group = flowsim.group("D4")
    u, v, w = theta = np.random.default_rng(0).normal(size=(3, 5, 8))
    network = flowsim.analyze(theta, group, activation)

    centred = theta - theta.mean(axis=-1, keepdims=True)
    energies = np.square(np.einsum("kxy,jiy->ikjx", group.projectors, centred)).sum(axis=(2, 3))
    np.testing.assert_allclose(
        network.shares, energies / np.square(centred).sum(axis=(0, 2))[:, None]
    )

    logits = np.einsum("iab,ic->abc", ACTIVATIONS[activation](u[:, :, None] + v[:, None]), w)
    logits -= logits.mean(axis=-1, keepdims=True)
    psi = group.characters[:, group.table[group.table[:, :, None], group.inverses]]
    expected = [abs(np.vdot(p, logits)) / np.linalg.norm(p) / np.linalg.norm(logits) for p in psi]
    np.testing.assert_allclose(network.spectral_weights, expected)
    correct = np.take_along_axis(logits, group.table[..., None], -1)[..., 0]
    loss = np.mean(np.logaddexp.reduce(logits, axis=-1) - correct)
    assert network.log_loss == pytest.approx(np.log(loss))
    assert network.accuracy == np.mean(logits.argmax(axis=-1) == group.table)


def test_a_network_of_zeros():
    network = flowsim.analyze(np.zeros((3, 2, 6)), "S3")
    assert (network.key_set(), network.spectral_count(), network.multiplicity().tolist()) == (
        [],
        0,
        [0, 0],
    )
    assert json.loads(json.dumps(network.summary(), allow_nan=False))["dead_neurons"] == 2


def test_a_run_is_analyzed_with_its_own_activation():
    run = flowsim.simulate("S3", width=4, tau=1, activation="relu", dynamics="adam", until=20)
    np.testing.assert_allclose(
        flowsim.analyze(run).spectral_weights, run.spectral_weights[-1], rtol=1e-6
    )


def test_an_unknown_activation_is_rejected():
    with pytest.raises(flowsim.InputError, match="activation must be one of"):
        flowsim.analyze(np.ones((3, 2, 6)), "S3", "tanh")


def test_the_logits_of_a_large_group_are_never_held_at_once():
    group = flowsim.group("C3xS5")
    tracemalloc.start()
    flowsim.analyze(np.random.default_rng(0).normal(size=(3, 4, 360)), group)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 360**3 / 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("S5_MLP_seed1", [(1, 0.309, 3), (4, 0.294, 53), (4, 0.411, 31), (5, 0.199, 30)]),
        ("S5_MLP_seed2", [(1, 0.509, 7), (4, 0.767, 121)]),
    ],
)
def test_published_networks_on_s5(analyze_published, name, expected):
    network = analyze_published(name)
    pure = network.multiplicity(0.05) * 128
    actual = [
        (network.group.dimensions[k], round(float(network.spectral_weights[k]), 3), pure[k])
        for k in network.key_set(0.005)
    ]
    assert sorted(actual) == expected
    assert "standard" in network.summary()["key_set"]


def test_published_network_on_c113(analyze_published):
    network = analyze_published("C113_MLP_seed1")
    frequencies = np.abs(np.fft.rfft(network.group.characters[network.key_set(0.005)])).argmax(
        axis=1
    )
    assert sorted(frequencies) == [1, 4, 8, 11, 13, 16, 17, 22, 25, 32, 34, 44, 50]
    assert round(float(network.spectral_weights.max()), 3) == 0.491
    assert network.multiplicity(0.05).sum() * 128 == 100
