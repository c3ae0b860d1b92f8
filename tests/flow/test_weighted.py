"""Weighted neurons: against a network with repeated neurons, and as a sample of a wide one."""

import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsim
from flowsim.models import compiled


def simulate_weighted_and_repeated(group, size, seed, max_count=5, **options):
    random = np.random.default_rng(seed)
    weights = 0.2 * random.normal(size=(3, size, flowsim.group(group).order))
    counts = random.integers(1, max_count, size)
    weighted = flowsim.simulate(group, init=weights, counts=counts, **options)
    return weighted, flowsim.simulate(group, init=np.repeat(weights, counts, axis=1), **options)


@pytest.fixture(scope="module")
def sampled():
    return flowsim.simulate("C4", width=10**9, sample=1000, seed=3)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    group=st.sampled_from(["C3", "C4", "S3"]),
    seed=st.integers(0, 99),
    options=st.sampled_from([{}, {"train_fraction": 0.8}, {"architecture": "bilinear"}]),
)
def test_integer_counts_equal_repeated_neurons(group, seed, options):
    weighted, direct = simulate_weighted_and_repeated(group, 14, seed, until=1e10, **options)
    repeated = np.repeat(weighted.final_weights, weighted.counts, axis=1)
    assert weighted.settings.width == direct.settings.width
    assert oracles.compute_neuron_error(repeated, direct.final_weights) < 2e-6
    np.testing.assert_allclose(weighted.logits(), direct.logits(), atol=1e-3)
    np.testing.assert_allclose(weighted.normalised_margin[-1], direct.normalised_margin[-1], 1e-5)
    actual = weighted.summary(delta=0.3)
    expected = direct.summary(delta=0.3)
    for name in ("multiplicity", "pure_neurons", "never_committed", "width"):
        assert actual[name] == pytest.approx(expected[name])
    assert flowsim.analyze(weighted).margin == pytest.approx(flowsim.analyze(direct).margin, 1e-5)


@pytest.mark.parametrize("max_order", [32, 0], ids=["compiled", "arrays"])
def test_counts_equal_repeated_neurons_in_the_asymptotic_phase(max_order, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_ORDER", max_order)
    weighted, direct = simulate_weighted_and_repeated("C4", 150, 1, until="10^1e6")
    assert weighted.state["tail.core"] < 100
    assert abs(np.repeat(weighted.shares[-1], weighted.counts, 0) - direct.shares[-1]).max() < 2e-3
    assert weighted.log_loss[-1] == pytest.approx(direct.log_loss[-1], 3e-3)
    grid = np.geomspace(0.1, 1e6, 30)
    actual, expected = (run.commitments(0.2).compute_curves(grid)[0] for run in (weighted, direct))
    assert abs(actual - expected).max() <= 8 / direct.settings.width


def test_a_growing_neuron_with_count_above_one_is_reported_and_not_settled():
    weights = 0.2 * np.random.default_rng(0).normal(size=(3, 12, 3))
    run = flowsim.simulate("C3", init=weights, counts=[2] * 12)
    assert run.status == "limit" and "stands for many" in run.message
    assert not run.settled.any() and (run.share_error[run.growing] == 1).all()


def test_a_sampled_run_agrees_with_the_wide_model(sampled):
    assert sampled.status == "limit" and sampled.counts.sum() == 10**9
    assert len(sampled.counts) == 1000 and (sampled.counts[sampled.growing] == 1).all()
    low, high = sampled.multiplicity_bounds(0.2)
    predicted = flowsim.predict("C4", width=1e9, delta=0.2)
    assert (low < predicted.high).all() and (predicted.low < high).all()
    assert (high - low).max() < 0.2
    assert sampled.log_loss[0] == pytest.approx(np.log(np.log(4)))  # the pairs' logits cancel
    last = sampled.commitments(0.2).compute_curves(sampled.log_time[-1:])[0][0]
    np.testing.assert_allclose(last, sampled.multiplicity(0.2)[-1])


def test_a_sampled_file_keeps_the_counts_and_resumes(sampled, tmp_path):
    path = tmp_path / "run.h5"
    flowsim.simulate("C4", width=1e9, sample=1000, seed=3, max_evaluations=3000, out=path)
    resumed = flowsim.resume(path, max_evaluations=10**6)
    np.testing.assert_array_equal(flowsim.load(path).counts, sampled.counts)
    np.testing.assert_array_equal(resumed.shares[-1], sampled.shares[-1])
    np.testing.assert_array_equal(resumed.multiplicity_bounds(), sampled.multiplicity_bounds())
    assert flowsim.simulate(init=path, until=1e-12).settings.width == 10**9
    assert "1,000 weighted neurons" in resumed.describe()


@pytest.mark.parametrize("kind", ["commitment", "times", "heatmap", "purity", "shares", "wide"])
def test_a_sampled_run_can_be_plotted(sampled, kind, tmp_path):
    flowsim.plots.plot(sampled, tmp_path / "figure.png", kind=kind)
    assert (tmp_path / "figure.png").stat().st_size > 10_000


def test_a_sample_no_narrower_than_the_network_is_the_network():
    run = flowsim.simulate("C3", width=200, sample=4000, until=1)
    assert run.settings.sample is None and (run.counts == 1).all()
    assert not run.sampling_error().any() and not run.sampling_bias().any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 10**12}, "sample 4000"),
        ({"width": 10**12, "group": "S4"}, "sample 8700"),
        ({"width": 10**6, "sample": 400}, "too small for S3.*use sample 1000"),
        ({"width": 500, "sample": 400}, "too small for S3.*leave sample out"),
        ({"width": 10**16, "sample": 400}, "use predict"),
        ({"width": 10**13, "sample": 400, "tau": 1}, "τ of at most 0.46"),
        ({"width": 10**6, "sample": 400, "activation": "relu"}, "activation quadratic"),
        ({"width": 10**6, "sample": 400, "dynamics": "adam"}, "sample has no meaning"),
        ({"counts": [1, 2]}, "without init"),
        ({"init": np.ones((3, 2, 6)), "counts": [1, 2, 3]}, "3 numbers for 2 neurons"),
        ({"init": np.ones((3, 2, 6)), "counts": [1, 2.5]}, "integer"),
        ({"init": np.ones((3, 2, 6)), "counts": [1, 2], "weight_decay": 1}, "no weight decay"),
    ],
)
def test_refusals_name_the_cause(options, cause):
    with pytest.raises(flowsim.InputError, match=cause):
        flowsim.simulate(**{"group": "S3"} | options)
