"""Row operations on trees of arrays, against the same operations on lists of rows."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsim.engine.series import DecimatedSeries
from flowsim.flow.neuron_subset import NeuronSubset
from flowsim.support import trees

MASKS = st.lists(st.booleans(), min_size=1, max_size=6).map(np.array)
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


class Node(NamedTuple):
    label: np.ndarray
    children: dict
    optional: Any = None
    static: str = "name"


def create_tree(labels):
    labels = np.array(labels, float)
    return Node(labels, {"tensor": torch.tensor(labels)[:, None] * torch.ones(2)})


def assert_labels(tree, expected):
    assert tree.label.tolist() == list(expected)
    assert tree.children["tensor"][:, 1].tolist() == list(expected)
    assert tree.static == "name"


@quick
@given(mask=MASKS)
def test_rows_are_taken_selected_and_replaced_without_modifying_the_arguments(mask):
    labels = np.arange(1, len(mask) + 1)
    tree = create_tree(labels)
    expected = np.where(mask, -labels, labels)
    assert_labels(trees.take_rows(tree, mask), labels[mask])
    assert_labels(trees.select_rows(mask, create_tree(-labels), tree), expected)
    assert_labels(trees.update_rows(tree, mask, lambda rows: create_tree(-rows.label)), expected)
    assert_labels(tree, labels)


def test_concatenation_fills_missing_subtrees_and_axis_ends_with_zeros():
    first = Node(np.ones((1, 1)), {"a": np.ones(1)}, optional=create_tree([7]))
    second = Node(np.ones((2, 3)), {"b": np.ones(2)})
    merged = trees.concatenate_rows([first, second], [1, 2])
    assert merged.label.tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 1]]
    assert (merged.children["a"].tolist(), merged.children["b"].tolist()) == ([1, 0, 0], [0, 1, 1])
    assert_labels(merged.optional, [7, 0, 0])


@quick
@given(starts=st.lists(st.integers(0, 9), min_size=1, max_size=8))
def test_iteration_stops_each_row_on_its_own_and_keeps_the_order(starts):
    stepped_rows = []

    def step(tree):
        stepped_rows.append(len(tree.label))
        return create_tree(tree.label + 3)

    result = trees.iterate_rows(create_tree(starts), step, lambda tree: tree.label >= 10)
    assert_labels(result, [10 + (start - 10) % 3 for start in starts])
    assert sum(stepped_rows) == (result.label - starts).sum() / 3


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_neuron_subset_is_gathered_with_padding_and_scattered_back(convert):
    random = np.random.default_rng(0)
    mask = random.random((4, 9)) < 0.5
    whole = random.normal(size=(4, 3, 2, 9))
    subset = NeuronSubset.from_mask(mask)
    part = subset.gather(convert(whole))
    for row, run_mask, run_whole in zip(np.asarray(part), mask, whole, strict=True):
        np.testing.assert_array_equal(row[..., : run_mask.sum()], run_whole[..., run_mask])
        assert not row[..., run_mask.sum() :].any()
    expected = np.where(mask[:, None, None], -whole, whole)
    np.testing.assert_array_equal(subset.scatter(convert(whole), -part), expected)


def test_a_full_series_stays_bounded_and_evenly_spaced_for_each_run():
    random = np.random.default_rng(0)
    series = DecimatedSeries(3, 50)
    positions = np.zeros(3)
    series.append(np.arange(3), {"x": positions}, positions)
    for _ in range(5000):
        runs = np.flatnonzero(random.random(3) < [1, 0.3, 0.005])
        positions[runs] += random.exponential(size=len(runs))
        series.append(runs, {"x": positions[runs]}, positions[runs])
    for run, last in enumerate(positions):
        kept = series.get_columns(run)["x"]
        assert (kept[0], kept[-1]) == (0, last) and (np.diff(kept) > 0).all()
        assert (
            len(kept) < 50 if run == 2 else np.diff(kept).max() < 3 * last / len(kept) < last / 16
        )
