"""Named groups, permutation generators and the limits on the order."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sympy.combinatorics import Permutation, PermutationGroup

from flowsim.groups import group
from flowsim.groups.catalogue import MAX_CATALOGUE_ORDER, build_small_group, load_catalogue
from flowsim.support.errors import InputError


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("S3", ["s_3", " S 3 ", "Sym(3)", "S₃", "$S_{3}$", "symmetric-3", "C1xS3"]),
        ("C5", ["Z5", "z_5", "Z/5", "Z/5Z", "ℤ/5ℤ", r"\mathbb{Z}_5", "cyclic(5)"]),
        ("D4", ["d4", "Dih(4)", "dihedral 4"]),
        ("A5", ["a_5", "Alt(5)"]),
        ("C2xC2", ["V4", "K4", "klein", "Z2^2", "C2²", "(Z/2Z)^2", "C2 × C2", r"C_2 \times C_2"]),
        ("C3xS3", ["c3 X s3", "Z3*S3"]),
        ("Dic3", ["dic_3", "Dicyclic(3)"]),
        ("F21", ["Frob21", "C7:C3", "Z7 ⋊ Z3"]),
        ("SD16", ["QD16", "sd_16", "semidihedral(16)"]),
        ("C2xC3:C4", ["C2 x (C3 : C4)", r"C_2 \times C_3 \rtimes C_4"]),
        ("PSL(2,5)", ["psl2(5)", "PSL_2(F_5)"]),
        ("SmallGroup(8,3)", ["smallgroup( 8, 3 )", "SmallGroup([8,3]);"]),
        ("Heis27", ["Heis(3)", "heis3", "He3", "Heisenberg27"]),
        ("SL(2,3)", ["sl2_3", "SL2(3)", "SL(2, 3)", "SL_2(F_3)"]),
    ],
)
def test_spellings_resolve_to_the_canonical_name(canonical, spellings):
    assert [group(spelling).name for spelling in spellings] == [canonical] * len(spellings)


def test_named_groups_are_cached_and_groups_pass_through():
    assert group("s_3") is group("S3") is group(group("S3"))


@pytest.mark.parametrize(
    ("name", "order", "involutions"),
    [
        ("D1", 2, 1),
        ("D2", 4, 3),
        ("D6", 12, 7),
        ("A3", 3, 0),
        ("A5", 60, 15),
        ("S2", 2, 1),
        ("Q16", 16, 1),
        ("Dic1", 4, 1),
        ("Dic5", 20, 1),
        ("F42", 42, 7),
        ("Heis8", 8, 5),
        ("Heis(5)", 125, 0),
        ("SL(2,2)", 6, 3),
        ("SL(2,5)", 120, 1),
        ("C2^3xS3", 48, 31),
        ("V4^2", 16, 15),
        ("(1,2)", 2, 1),
        ("<(8,3)>", 2, 1),
        ("PSL(2,2)", 6, 3),
        ("PSL(2,7)", 168, 21),
        ("GL(2,2)", 6, 3),
        ("GL(2,3)", 48, 13),
        ("SD32", 32, 9),
        ("C3:C4", 12, 1),
        ("C4:C4", 16, 3),
        ("C7:C9", 63, 0),
        ("SmallGroup(8,3)", 8, 5),
        ("SmallGroup(8,4)", 8, 1),
        ("SmallGroup(24,12)", 24, 9),
    ],
)
def test_families_have_the_expected_order_and_involution_count(name, order, involutions):
    table = group(name).table
    assert table.dtype == np.int64
    assert_array_equal(table[0], np.arange(order))
    assert_array_equal(table[table], table[:, table])
    assert np.count_nonzero(table.diagonal() == 0) == involutions + 1


def test_the_catalogue_has_every_group_of_each_order():
    counts = Counter(order for order, _ in load_catalogue())
    assert sorted(counts) == list(range(2, MAX_CATALOGUE_ORDER + 1))
    assert [counts[n] for n in (8, 16, 24, 32, 48, 60)] == [5, 14, 15, 51, 52, 13]
    assert all(len(build_small_group(n, k)) == n for n, k in load_catalogue())


def test_documented_element_orders():
    assert_array_equal(group("C7").table, np.add.outer(range(7), range(7)) % 7)
    i = np.array([[1j, 0], [0, -1j]])
    j = np.array([[0, 1], [-1, 0]])
    units = np.array([np.eye(2), i, -np.eye(2), -i, j, i @ j, -j, -i @ j])
    assert_array_equal(units[group("Q8").table], units[:, None] @ units)
    entries = itertools.product(range(3), repeat=4)
    matrices = np.array([[[a, b], [c, d]] for c, d, a, b in entries if (a * d - b * c) % 3 == 1])
    assert_array_equal(matrices[group("SL(2,3)").table], matrices[:, None] @ matrices % 3)


@pytest.mark.parametrize("seed", range(8))
def test_random_generators_agree_with_sympy(seed):
    rng = np.random.default_rng(seed)
    generators = [Permutation(rng.permutation(5).tolist()) for _ in range(2)]
    generator_texts = [
        "".join(str(tuple(points)) for points in permutation.cyclic_form) or "()"
        for permutation in generators
    ]
    elements = sorted(
        PermutationGroup(generators).elements, key=lambda permutation: permutation.array_form
    )
    table = group(", ".join(generator_texts)).table
    assert len(table) == len(elements)
    for a, b in rng.integers(len(table), size=(50, 2)):
        assert elements[table[a, b]] == elements[a] * elements[b]


@pytest.mark.parametrize(
    "spec",
    [
        "(1,2,3),(1,2)",
        "(1 2 3); (1 2)",
        "(123), (12)",
        "<(1,2,3),(1,2)(3)>",
        "Group([ (1,2,3), (1,2) ]);",
        ["(1,2,3)", "(1,2)"],
    ],
)
def test_cycle_notations_give_the_same_group(spec):
    finite_group = group(spec)
    assert finite_group.name == group(finite_group.name).name == "<(1,2,3),(1,2)>"
    assert_array_equal(finite_group.table, group("S3").table)


def format_cycle(length):
    return str(tuple(range(length)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("S", "unknown group 'S'"),
        ("C0", "unknown group"),
        ("", "unknown group"),
        ("C8:C2", "ambiguous, since C2 can act on C8 in 3 ways"),
        ("C5:C3", "write C5xC3"),
        ("SD24", "no group SD24"),
        ("PSL(2,9)", "needs a prime"),
        ("GL(2,1)", "needs a prime"),
        ("GL(2,11)", "order 13,200"),
        ("SmallGroup(8,6)", "end at 5"),
        ("SmallGroup(64,1)", "ends at order 63"),
        *((pair, "ambiguous; write SmallGroup") for pair in ["(8,3)", "[ 32, 49 ]", "(64,100)"]),
        (5, "5 is not a group"),
        ("nowhere.csv", "cannot read table file nowhere.csv"),
        ("Q6", "no group Q6"),
        ("F5", "no group F5"),
        ("F15", "no group F15"),
        ("SL(2,4)", "needs a prime"),
        ("SL(2,1)", "needs a prime"),
        ("(1,2,3) (1,2)", "commas between generators"),
        ("(1,2,3),(12)", "separate its points"),
        ("(1,2", "cannot read the generators"),
        *((name, "trivial group") for name in ["C1", "S1", "A2", "C1^1000000000000", "()", [[0]]]),
        ("S12", "order 479,001,600 and needs 3,671,080,52"),
        ("C5041", "order 5,041 and needs 0.4 GB"),
        ("C1000000000", "order 1,000,000,000 and"),
        ("S1000000000", "order 9.9e8565705522"),
        ("S7xS7", "order 25,401,600"),
        ("C2^1000", "order 1.1e301"),
        ("SL(2,1000003)", "order 1.0e18"),
        ("F" + "9" * 40, "order 1.0e40"),
        (format_cycle(9) + ",(0,1)", "order 362,880"),
        (format_cycle(100) + ",(0,1)", "order at least 5,041"),
        (np.broadcast_to(0, (10**5, 10**5)), "order 100,000 and needs 160.0 GB"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else None,
)
def test_invalid_specs_give_one_line_and_allocate_little(spec, message):
    tracemalloc.start()
    with pytest.raises(InputError, match=message) as error:
        group(spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "\n" not in str(error.value)
    assert peak < 20e6
