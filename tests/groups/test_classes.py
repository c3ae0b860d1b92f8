"""Projectors, characters and class names, against GAP's results and closed forms."""

import itertools
import json
import math
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowsim.groups import MAX_ORDER, Group, characters, group
from flowsim.support.errors import FlowsimError, InputError

GAP_FILES = sorted((Path(__file__).parents[1] / "data" / "groups").glob("*.json"))
for_each_gap_group = pytest.mark.parametrize("path", GAP_FILES, ids=lambda path: path.stem)


def shuffle_table(table, seed):
    """Return `table` with element i taken from element order[i], and that order."""
    order = np.random.default_rng(seed).permutation(len(table))
    return np.argsort(order)[np.asarray(table)[np.ix_(order, order)]], order


def get_character(finite_group, name):
    return finite_group.characters[finite_group.class_names.index(name)]


@for_each_gap_group
@pytest.mark.parametrize("seed", range(3))
def test_classes_match_gap_in_any_element_order(path, seed):
    reference = json.loads(path.read_text())
    table, order = shuffle_table(reference["table"], seed)
    finite_group = group(table)
    n = len(table)
    assert_array_equal(finite_group.table, table)
    assert order[finite_group.identity] == 0
    assert (table[np.arange(n), finite_group.inverses] == finite_group.identity).all()
    assert len(set(finite_group.class_names)) == len(reference["classes"])
    quotients = np.argmax(table.T[None] == np.arange(n)[:, None, None], axis=2)  # z with zy = x
    for expected in reference["classes"]:
        values = np.array(expected["real_character"])[order]
        (k,) = np.flatnonzero(np.abs(finite_group.characters - values).max(axis=1) < 1e-10)
        projector = expected["irrep_dim"] / n * values[quotients]
        rows = np.split(finite_group.basis, np.cumsum(finite_group.ranks))[k]
        assert_allclose(finite_group.projectors[k], projector, rtol=0, atol=1e-10)
        assert_allclose(rows.T @ rows, projector, rtol=0, atol=1e-10)
        assert (
            finite_group.dimensions[k],
            finite_group.ranks[k],
            finite_group.frobenius_schur[k],
            finite_group.faithful[k],
        ) == tuple(
            expected[key] for key in ("irrep_dim", "isotypic_dim", "frobenius_schur", "faithful")
        )


@for_each_gap_group
def test_named_groups_have_gaps_character_tables(path):
    reference = json.loads(path.read_text())
    named = group(path.stem)
    from_table = group(reference["table"])
    assert named.class_names == from_table.class_names
    assert_array_equal(named.frobenius_schur, from_table.frobenius_schur)
    assert_allclose(np.sort(named.characters), np.sort(from_table.characters), rtol=0, atol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_projectors_of_random_products_split_the_regular_representation(seed):
    factors = ["C2", "C3", "C4", "C5", "S3", "D4", "Q8", "A4", "Dic3"]
    name = "x".join(np.random.default_rng(seed).choice(factors, 2))
    finite_group = group(shuffle_table(group(name).table, seed)[0])
    assert finite_group.class_names == group(name).class_names
    assert_allclose(
        finite_group.basis @ finite_group.basis.T,
        np.eye(finite_group.order - 1),
        rtol=0,
        atol=1e-12,
    )
    assert_allclose(
        finite_group.projectors.sum(axis=0),
        np.eye(finite_group.order) - 1 / finite_group.order,
        rtol=0,
        atol=1e-12,
    )
    translation = finite_group.table[seed % finite_group.order]
    for projector in finite_group.projectors:
        assert_allclose(projector @ projector, projector, rtol=0, atol=1e-12)
        assert_allclose(projector[np.ix_(translation, translation)], projector, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("C2", "sign"),
        ("C6", "k=1 k=2 k=3"),
        ("S3", "sign standard"),
        ("D3", "sign standard"),
        ("D4", "sign 1a 1b k=1"),
        ("D7", "sign k=1 k=2 k=3"),
        ("Q8", "1a 1b 1c 2a"),
        ("S4", "sign [2,2] standard [2,1,1]"),
        ("S5", "sign standard [2,1,1,1] [3,2] [2,2,1] [3,1,1]"),
        ("A5", "3a 3b 4a 5a"),
        ("F20", "sign 1a 4a"),
        ("C2xA4", "sign 1a 1b 3a 3b"),
        ("SL(2,5)", "2a 2b 3a 3b 4a 4b 5a 6a"),
    ],
)
def test_class_names(name, expected):
    assert group(name).class_names == expected.split()


@pytest.mark.parametrize("name", ["S3", "S4", "S5", "F20", "F55", "Dic3", "C3xS3", "SL(2,3)"])
@pytest.mark.parametrize("seed", range(3))
def test_classes_that_no_automorphism_exchanges_keep_their_names(name, seed):
    finite_group = group(name)
    table, order = shuffle_table(finite_group.table, seed)
    assert group(table).class_names == finite_group.class_names
    assert_allclose(group(table).characters, finite_group.characters[:, order], rtol=0, atol=1e-10)


@pytest.mark.parametrize("degree", [3, 4, 5, 6])
def test_symmetric_groups_have_their_textbook_characters(degree):
    finite_group = group(f"S{degree}")
    images = np.array(list(itertools.permutations(range(degree))))
    fixed = (images == np.arange(degree)).sum(axis=1)
    fixed_by_square = (np.take_along_axis(images, images, 1) == np.arange(degree)).sum(axis=1)
    assert_array_equal(get_character(finite_group, "standard"), fixed - 1)
    assert_array_equal(
        get_character(finite_group, "sign"), np.round(np.linalg.det(np.eye(degree)[images]))
    )
    if degree > 3:
        exterior_square = ((fixed - 1) ** 2 - (fixed_by_square - 1)) / 2
        fixed_pairs = fixed * (fixed - 1) / 2 + (fixed_by_square - fixed) / 2
        assert_array_equal(get_character(finite_group, f"[{degree - 2},1,1]"), exterior_square)
        assert_array_equal(get_character(finite_group, f"[{degree - 2},2]"), fixed_pairs - fixed)


def test_partition_names_are_only_needed_up_to_s7():
    assert math.factorial(8) > MAX_ORDER


@pytest.mark.parametrize("n", [5, 8, 12])
def test_dihedral_frequencies(n):
    finite_group = group(f"D{n}")
    assert_array_equal(get_character(finite_group, "sign"), [1] * n + [-1] * n)
    for k in range(1, (n + 1) // 2):
        expected = [*2 * np.cos(2 * np.pi * k * np.arange(n) / n), *np.zeros(n)]
        assert_allclose(get_character(finite_group, f"k={k}"), expected, rtol=0, atol=1e-12)


def test_c719_is_accurate_and_small():
    residues = np.arange(719)
    tracemalloc.start()
    finite_group = group(np.add.outer(residues, residues) % 719)
    gram = finite_group.basis @ finite_group.basis.T
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert finite_group.class_names == [f"k={k}" for k in range(1, 360)]
    assert finite_group.faithful.all()
    expected = 2 * np.cos(2 * np.pi * np.outer(residues[1:360], residues) / 719)
    assert_allclose(finite_group.characters, expected, rtol=0, atol=1e-10)
    assert_allclose(gram, np.eye(718), rtol=0, atol=1e-10)
    lines = finite_group.describe().splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 100


def test_oversized_dense_projectors_are_rejected(monkeypatch):
    monkeypatch.setattr("flowsim.groups.finite_group.MAX_PROJECTOR_BYTES", 2 * 6 * 6 * 8)
    assert group("S3").projectors.shape == (2, 6, 6)
    with pytest.raises(InputError, match="use the group's basis"):
        _ = group("S4").projectors


def test_a_degenerate_draw_is_repeated_or_reported(monkeypatch):
    solve = characters.SymmetricClassFunctions.compute_eigenvectors
    remaining_failures = [2]

    def solve_or_fail(algebra, coordinates):
        remaining_failures[0] -= 1
        return (
            np.eye(len(coordinates)) if remaining_failures[0] >= 0 else solve(algebra, coordinates)
        )

    s4 = group("S4")
    monkeypatch.setattr(characters.SymmetricClassFunctions, "compute_eigenvectors", solve_or_fail)
    assert_array_equal(group(s4.table).characters, s4.characters)
    remaining_failures[0] = 100
    with pytest.raises(FlowsimError, match="failed their check"):
        group(s4.table)


def test_stored_groups_keep_their_order_and_names():
    finite_group = group("SL(2,3)")
    copy = Group.from_characters(
        "old", finite_group.table, ["w", "x", "y", "z"], finite_group.characters[::-1]
    )
    assert copy.class_names == ["w", "x", "y", "z"]
    assert_array_equal(copy.projectors, finite_group.projectors[::-1])
    assert_array_equal(copy.frobenius_schur, finite_group.frobenius_schur[::-1])
    with pytest.raises(InputError, match="3 class names"):
        Group.from_characters("old", finite_group.table, ["x", "y", "z"], finite_group.characters)


def test_groups_are_picklable_and_read_only():
    finite_group = group("Q8")
    copy = pickle.loads(pickle.dumps(finite_group))
    assert (copy.name, copy.class_names) == (finite_group.name, finite_group.class_names)
    assert_array_equal(copy.basis, finite_group.basis)
    for array in (copy.table, copy.characters, copy.basis, copy.ranks):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_description_has_the_character_table():
    lines = [" ".join(line.split()) for line in group("Q8").describe().splitlines()]
    assert lines[0] == "Q8: order 8, 4 nontrivial classes"
    assert {"2a 2 4 quaternionic yes", "size 1 1 2 2 2", "2a 2 -2 0 0 0"} <= set(lines)


def test_small_groups_import_no_slow_library():
    script = (
        "import sys; from flowsim.groups import group;"
        "[group(name).basis for name in ('S4', 'D4', 'Q8', 'C5')];"
        "assert not {'torch', 'h5py', 'scipy', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
