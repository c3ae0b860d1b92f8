"""Blocks, logits and alignments against their definitions, and the elements' labels."""

import dataclasses
import itertools

import numpy as np
import oracles
import pytest
from sympy.combinatorics import Permutation

import flowsim
from flowsim.measures.fourier import compute_alignments


@pytest.fixture(scope="module")
def run():
    return flowsim.simulate("A4", width=12, tau=0.5, until=1e3)


def test_logits_and_margin_follow_the_formula(run):
    table = run.group.table
    pairs = np.indices((12, 12))
    for t, (u, v, w) in [(0, run.initial_weights), (None, run.final_weights)]:
        logits = np.einsum("iab,ic->abc", (u[:, :, None] + v[:, None]) ** 2, w)
        np.testing.assert_allclose(run.logits(t), logits, atol=1e-10)
    network = flowsim.analyze(3 * run.final_weights, "A4")
    np.testing.assert_allclose(network.logits(), 27 * logits, atol=1e-9)
    correct_logits = logits[*pairs, table].copy()
    logits[*pairs, table] = -np.inf
    expected = (correct_logits - logits.max(axis=2)).min() / np.linalg.norm(run.final_weights) ** 3
    assert run.normalised_margin[-1] == pytest.approx(expected)
    assert network.normalised_margin == pytest.approx(expected)
    assert flowsim.analyze(run, activation="softplus").summary()["normalised_margin"] is None


def test_blocks_obey_plancherel_and_the_convolution_theorem(run):
    group = run.group
    (u, v, _) = run.final_weights
    energies = np.array(
        [np.square(abs(blocks)).sum(axis=(0, 2, 3)) for blocks in run.fourier_blocks()]
    )
    energies *= (group.ranks / group.dimensions)[:, None]
    np.testing.assert_allclose((energies / energies.sum(axis=0)).T, run.shares[-1], atol=1e-12)
    product = np.einsum("ia,ib,abc->ic", u, v, np.eye(12)[group.table])
    for a, b, c in flowsim.analyze(np.array([u, v, product]), group).fourier_blocks():
        np.testing.assert_allclose(a @ b, c, atol=1e-10)


@pytest.mark.parametrize("phase", [0, 1, np.pi])
def test_the_layers_alignment_on_a_cyclic_group_is_the_cosine_of_the_phases(phase):
    waves = np.cos(4 * np.pi * np.arange(7) / 7 + np.array([[0.3], [0.9], [1.2 + phase]]))
    actual = compute_alignments(
        1e-150 * np.stack([waves, 0 * waves + 1], axis=1), flowsim.group("C7")
    )
    np.testing.assert_allclose(actual["layer_alignment"], [np.cos(phase), 0], atol=1e-12)
    np.testing.assert_allclose(actual["alignment"], [1, 0], atol=1e-12)


@pytest.mark.parametrize("group", ["S3", "Q8", "F21"])
def test_the_surrogate_ends_aligned_as_he_et_al_prove(group):
    assert flowsim.simulate(group, width=6, dynamics="surrogate").layer_alignment.min() > 1 - 1e-6


def test_every_run_has_alignments_and_never_stale_ones(run):
    without_alignments = dataclasses.replace(
        run, arrays={k: a for k, a in run.arrays.items() if "align" not in k}
    )
    np.testing.assert_array_equal(without_alignments.alignment, run.arrays["alignment"])
    resumed = flowsim.resume(run, until=1e9)
    np.testing.assert_array_equal(resumed.layer_alignment, flowsim.analyze(resumed).layer_alignment)
    assert (resumed.layer_alignment != run.layer_alignment).any()


@pytest.mark.parametrize("name", ["S4", "A4", "(2,5,7),(1,2)(5,7)"])
def test_cycle_labels_multiply_like_the_table(name):
    group = flowsim.group(name)
    cycles = (
        [cycle.split(",") for cycle in label[1:-1].split(")(") if cycle] for label in group.elements
    )
    elements = [
        Permutation([list(map(int, cycle)) for cycle in element_cycles], size=8)
        for element_cycles in cycles
    ]
    assert len(set(elements)) == group.order
    for a, b in itertools.product(range(group.order), repeat=2):
        assert elements[a] * elements[b] == elements[group.table[a, b]]


@pytest.mark.parametrize(
    ("name", "a", "b", "ab"),
    [
        ("D4", "s", "r", "r³s"),
        ("Q8", "i", "j", "k"),
        ("F21", "r²", "s²", "r²s²"),
        ("Dic3", "s", "s", "r³"),
        ("C2xS3", "(1, (1,2))", "(1, (2,3))", "(0, (1,3,2))"),
        ("Heis27", "(1, 0, 0)", "(0, 1, 0)", "(1, 1, 1)"),
        (oracles.DATA / "tables" / "Q8_named.csv", "i", "i", "-1"),
    ],
)
def test_labels_match_the_table_after_saving_and_loading(name, a, b, ab, tmp_path):
    group = flowsim.load(flowsim.simulate(name, width=1, until=1e-3).save(tmp_path / "a.h5")).group
    assert group.elements[group.table[group.elements.index(a), group.elements.index(b)]] == ab
