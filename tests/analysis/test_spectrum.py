"""Spectral weights, key sets and spectral counts, against their definitions."""

import itertools

import numpy as np
import pytest

import flowsim
from flowsim.measures.spectrum import compute_spectral_count, compute_spectral_weights, find_key_set


def compute_weights_from_logits(logits, group):
    centred = logits - logits.mean(axis=-1, keepdims=True)
    triple_products = group.table[group.table[:, :, None], group.inverses]
    overlaps = np.bincount(triple_products.ravel(), centred.ravel())
    return compute_spectral_weights(overlaps, np.sum(centred**2), group)


@pytest.mark.parametrize("order", [2, 5, 6, 12])
def test_cyclic_groups_against_complex_characters(order):
    group = flowsim.group(np.add.outer(np.arange(order), np.arange(order)) % order)
    logits = np.random.default_rng(order).normal(size=(order,) * 3)
    centred = logits - logits.mean(axis=-1, keepdims=True)
    a, b, c = np.indices(logits.shape)
    squares = np.zeros(len(group.class_names))
    for frequency in range(1, order):
        psi = np.exp(2j * np.pi * frequency * (a + b - c) / order)
        index = np.argmax(group.characters @ psi[:, 0, 0].real)
        squares[index] += abs(np.vdot(psi, centred) / np.linalg.norm(psi)) ** 2
    expected = np.sqrt(squares) / np.linalg.norm(centred)
    np.testing.assert_allclose(compute_weights_from_logits(logits, group), expected, atol=1e-13)


@pytest.mark.parametrize("name", ["S3", "Q8", "S4"])
def test_real_classes_against_the_definition(name):
    group = flowsim.group(name)
    logits = np.random.default_rng(1).normal(size=(group.order,) * 3)
    logits -= logits.mean(axis=-1, keepdims=True)
    psi = group.characters[:, group.table[group.table[:, :, None], group.inverses]]
    expected = [abs(np.vdot(p, logits)) / np.linalg.norm(p) / np.linalg.norm(logits) for p in psi]
    np.testing.assert_allclose(compute_weights_from_logits(logits, group), expected, atol=1e-13)


@pytest.mark.parametrize("name", ["A4", "F21", "C3xS3"])
def test_one_hot_logits_have_squared_weights_proportional_to_rank(name):
    group = flowsim.group(name)
    squares = compute_weights_from_logits(np.eye(group.order)[group.table], group) ** 2
    np.testing.assert_allclose(squares, group.ranks / (group.order - 1))


def test_batches_and_zero_logits():
    group = flowsim.group("S3")
    overlaps = np.random.default_rng(0).normal(size=(2, 3, 6))
    energy = np.array([[1.0, 2, 3], [4, 5, 0]])
    actual = compute_spectral_weights(overlaps, energy, group)
    np.testing.assert_allclose(actual[1, 1], compute_spectral_weights(overlaps[1, 1], 5.0, group))
    assert not actual[1, 2].any()


def test_key_set_includes_its_threshold():
    assert find_key_set(np.array([0.005, 0.0049, 0.9]), 0.005) == [0, 2]


@pytest.mark.parametrize("seed", range(5))
def test_spectral_count_against_all_subsets(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((20, 5)) ** 3
    delta = rng.uniform(0.01, 0.49)
    weights[0] = 0
    expected = [
        min(
            size
            for size in range(6)
            for subset in itertools.combinations(row, size)
            if sum(subset) >= (1 - delta) * sum(row)
        )
        for row in weights**2
    ]
    assert compute_spectral_count(weights, delta).tolist() == expected
