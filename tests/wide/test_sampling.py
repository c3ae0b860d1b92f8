"""The sample of weighted neurons: its distribution, its balancing, and ν against direct runs."""

import shutil

import numpy as np
import oracles
import pandas
import pytest
from scipy.special import betaincc

import flowsim
from flowsim.measures import purity
from flowsim.measures.sampling import estimate_standard_error
from flowsim.runs.identity import compute_identity
from flowsim.wide import balancing, blocks, clocks, sampling

# ν of A4's three-dimensional class in a direct run of width 250,000.
DIRECT_MULTIPLICITY = 0.238
A4_SETTINGS = {"group": "A4", "width": 250_000, "tolerance": 1e-4, "until": "10^1e7"}
UNBALANCED_FILE = oracles.DATA / "unbalanced-sample.h5"  # by commit c5b1e08, with sample=200


def compute_blow_up_times(weights, group):
    return [
        blocks.integrate_blocks(x).blow_up_times / blocks.compute_norms(x)
        for x in blocks.compute_blocks(weights, group)
    ]


def compute_interaction_noise(pairs, counts, group):
    """Return the squared norm of the non-invariant logits that depend on all of a, b and c."""
    u, v, w = pairs - pairs.mean(axis=-1, keepdims=True)
    logits = np.einsum("p,pia,pib,pic->abc", counts, u, v, w, optimize=True)
    quotients = group.table[group.table[:, :, None], group.inverses]
    for character in group.characters[:, quotients]:
        logits -= character * np.vdot(character, logits) / np.vdot(character, character)
    return np.vdot(logits, logits)


@pytest.mark.parametrize(("name", "width"), [("S3", 10**12 + 1), ("Q8", 5000), ("C5", 10**6)])
def test_a_sample_has_the_distribution_of_the_network(name, width):
    group = flowsim.group(name)
    weights, counts, _ = sampling.draw_sample(group, width, 2000, np.random.RandomState(0))
    assert counts.sum() == width and counts.min() == 1
    variance = np.average(np.square(weights).mean(axis=(0, 2)), weights=counts)
    assert variance == pytest.approx(1, 0.04)
    shares = purity.compute_shares_and_norms(weights.mT, group)[0]
    shapes = 1.5 * group.ranks
    error = purity.compute_multiplicity(shares, 0.3, counts) - betaincc(
        shapes, shapes.sum() - shapes, 0.7
    )
    assert (abs(error) < 3 * estimate_standard_error(np.stack([shares] * 2), 0.3, counts)).all()
    kinds = blocks.get_kinds(group)
    for times, kind in zip(compute_blow_up_times(weights, group), kinds, strict=True):
        fastest = np.argsort(times)[:15]
        assert (counts[fastest[:8]] == 1).all()
        assert times[fastest[-1]] == pytest.approx(clocks.compute_clock(kind, 15 / width), 0.15)


def test_a_rare_pair_is_ranked_by_its_member_with_positive_potential():
    """Otherwise its other member can blow up far earlier than the pair's count allows."""
    group = flowsim.group("S3")
    sampler = sampling._ClassSampler(group, 1, 10**6, np.random.RandomState(0))
    rare = sampler.draw_rare(np.linspace(1e-3, 0.039, 500), 0.04)
    assert (np.einsum("vijn,vijn->n", blocks.compute_gradient(rare), rare) > 0).all()


@pytest.mark.parametrize("name", ["S3", "Q8", "C5", "A4"])
def test_a_translation_preserves_shares_and_blow_up_times(name):
    group = flowsim.group(name)
    random = np.random.RandomState(0)
    weights = random.standard_normal((3, 30, group.order))
    elements = random.randint(group.order, size=(3, 30))
    translated = balancing.translate_neurons(weights, elements, group)
    assert not np.allclose(translated, weights)
    np.testing.assert_allclose(*(compute_blow_up_times(x, group) for x in (translated, weights)))
    np.testing.assert_allclose(
        *(purity.compute_shares_and_norms(x.mT, group)[0] for x in (translated, weights))
    )


@pytest.mark.parametrize(("count", "min_ratio", "max_ratio"), [(1000, 0, 0.05), (4, 0.1, 0.4)])
def test_balancing_lowers_the_noise_towards_that_of_the_network(count, min_ratio, max_ratio):
    """The network's noise variance is 1/`count` of the unbalanced sample's."""
    group = flowsim.group("D4")
    random = np.random.RandomState(0)
    pairs = random.standard_normal((3, 500, 2, group.order))
    counts = np.array([1] * 5 + [count] * 495)
    balanced, imbalance = balancing.balance_pairs(pairs, pairs, counts, group, random)
    np.testing.assert_array_equal(balanced[:, :5], pairs[:, :5])
    np.testing.assert_array_equal(np.sort(balanced), np.sort(pairs))
    after, before = (compute_interaction_noise(x, counts, group) for x in (balanced, pairs))
    assert min_ratio < after / before < max_ratio
    assert np.average(imbalance, weights=group.ranks) == pytest.approx(after / before, 0.5)


def test_the_least_sample_gives_the_multiplicity_of_a_direct_run():
    runs = flowsim.ensemble(**A4_SETTINGS, sample=2200, seeds=2)
    values = [run.multiplicity()[-1, -1] for run in runs]
    assert np.mean(values) == pytest.approx(DIRECT_MULTIPLICITY, abs=0.01)
    for run in runs:
        low, high = run.multiplicity_bounds()
        assert low[-1] < DIRECT_MULTIPLICITY < high[-1] < low[-1] + 0.07


def test_a_stored_unbalanced_sample_resumes_and_its_bias_is_in_the_bounds(tmp_path):
    stored = flowsim.load(UNBALANCED_FILE)
    path = tmp_path / "runs" / compute_identity(stored.settings) / "seed-0.h5"
    path.parent.mkdir(parents=True)
    shutil.copy(UNBALANCED_FILE, path)
    outcome = flowsim.sweep(A4_SETTINGS | {"sample": 200, "seeds": 1}, tmp_path, 1)
    assert (outcome.resumed, outcome.statuses) == (1, {"horizon": 1})
    run = flowsim.load(path)
    value = run.multiplicity()[-1, -1]
    assert value + 3 * run.sampling_error()[-1] < DIRECT_MULTIPLICITY
    assert run.multiplicity_bounds()[1][-1] > DIRECT_MULTIPLICITY
    flowsim.report(tmp_path, figures=False)
    row = pandas.read_csv(tmp_path / "multiplicities.csv").query("delta == 0.05").iloc[-1]
    assert row["bound_high"] == pytest.approx(value + run.sampling_bias()[-1], 1e-4)
