"""Inactive neurons and the outcome of a neuron, against brute force and known limits."""

import numpy as np
import pytest

import flowsim
from flowsim.measures.activity import find_inactive
from flowsim.measures.outcomes import Outcomes, classify_outcomes, estimate_remaining_change


def test_a_neuron_is_inactive_if_it_adds_to_no_logit():
    weights = np.random.default_rng(0).integers(-4, 2, (3, 200, 4)).astype(float)
    weights[2] = 1
    has_zero_logits = [
        not flowsim.analyze(weights[:, [i]], "C4", "relu").logits().any() for i in range(0, 200, 4)
    ]
    assert 0 < sum(has_zero_logits) < 50 and find_inactive(weights)[::4].tolist() == has_zero_logits
    network = flowsim.analyze(weights[:, ::4], "C4", "relu")
    assert network.summary()["inactive_neurons"] == sum(has_zero_logits)
    assert f"{sum(has_zero_logits)} inactive" in network.describe()
    assert not flowsim.analyze(weights, "C4").inactive().any()


def classify_purity(log_time, purity, growth=10.0):
    """Return the outcomes of neurons whose largest shares are `purity` (frames, m)."""
    shares = np.stack([purity, 1 - purity], axis=-1)
    norms = np.linspace(1, growth, len(log_time))[:, None] + 0 * purity
    remaining = estimate_remaining_change(log_time, shares, norms)
    return classify_outcomes(
        shares[-1], remaining, np.zeros((2, purity.shape[1]), bool), False, 0.05
    )


@pytest.mark.parametrize(("end", "power"), [(12, 1), (12, 3), (100, 1), (1e6, 1 / 3)])
def test_a_share_that_converges_like_a_power_is_never_misclassified(end, power):
    rng = np.random.default_rng(1)
    log_time = np.geomspace(1, end, 400)
    limit = np.where(rng.random(2000) < 0.5, 1, rng.uniform(0.7, 1, 2000))
    gap = rng.choice([-1, 1], 2000) * 10 ** rng.uniform(-5, -0.7, 2000)
    gap = np.minimum(gap, 1 - limit)
    result = classify_purity(log_time, limit + gap * (end / log_time[:, None]) ** power)
    assert (abs(gap) <= result.allowance).all()
    assert (limit[result.outcome == "aligns"] >= 0.95).all()
    assert (limit[result.outcome == "memorises"] < 0.95).all()
    assert set(result.outcome) == {"aligns", "memorises", "undecided"}


def test_neurons_on_a_plateau_are_undecided():
    log_time = np.linspace(0, 10, 50)
    purity = np.tile([0.6, 1.0], (50, 1))
    assert classify_purity(log_time, purity).outcome.tolist() == ["memorises", "aligns"]
    assert classify_purity(log_time, purity, growth=1.01).outcome.tolist() == ["undecided"] * 2


@pytest.mark.parametrize(
    ("other", "index", "expected"),
    [("aligns", 1, True), ("aligns", 0, False), ("undecided", -1, None), ("memorises", -1, False)],
)
def test_whether_two_neurons_align_with_one_class(other, index, expected):
    labels = np.array(["aligns", "dies", other])
    result = Outcomes(labels, np.array([1, -1, index]), np.ones(3), np.zeros(3), np.zeros(3, bool))
    assert result.same_class(0, 2) is expected and result.same_class(1, 2) is False


def simulate_relu_neuron(preactivation, w, until):
    """Simulate one neuron that can be active only on the pair (0, 0), with `preactivation`."""
    u = np.array([preactivation / 2, -2, -2, -2, -2])
    start = np.array([u, u, w])[:, None]
    return flowsim.simulate("C5", init=start, activation="relu", until=until, tolerance=1e-5)


def test_a_relu_neuron_dies_if_it_lowers_the_correct_logit_of_its_only_pair():
    run = simulate_relu_neuron(0.2, [-3, 0, 0, 0, 0], 1e3)
    assert (run.inactive(0)[0], run.inactive()[0]) == (False, True)
    assert run.outcomes().outcome.tolist() == ["dies"]
    assert simulate_relu_neuron(-0.2, [3, 0, 0, 0, 0], 10).outcomes().outcome[0] == "never active"


def test_a_single_neuron_with_less_than_the_uniform_loss_cannot_die():
    for output_weight, expected_death in [(-3, None), (3, False)]:
        result = simulate_relu_neuron(0.2, [output_weight, 0, 0, 0, 0], 0.1).outcomes()
        assert result.outcome[0] == "undecided" and result.every("dies") is expected_death


def test_a_neuron_that_starts_in_one_frequency_aligns_with_it():
    """The flow keeps a quadratic neuron in its class, and decay makes it converge there."""
    wave = np.cos(4 * np.pi * np.arange(5) / 5)
    run = flowsim.simulate("C5", init=np.tile(wave, (3, 2, 1)), weight_decay=0.02)
    result = run.outcomes()
    assert result.same_class() and run.class_names[result.class_index[0]] == "k=2"
