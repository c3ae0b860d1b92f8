"""Check the group axioms on a table, and report a counterexample in the user's element names."""

from collections.abc import Sequence

import numpy as np

from flowsim.groups.structure import find_identity, generate_subgroup


def find_violation(table: np.ndarray, names: Sequence[str]) -> str | None:
    """Return why `table` (n, n) is not a group's, in terms of `names`, or None if it is one.

    The entries must be 0, …, n − 1. A finite table is a group's if and only if it is associative
    and no row or column repeats an entry.
    """
    return _find_repeated_entry(table, names) or _find_nonassociative_triple(table, names)


def _find_repeated_entry(table: np.ndarray, names: Sequence[str]) -> str | None:
    for kind, lines, product_format in (("row", table, "{0}·{1}"), ("column", table.T, "{1}·{0}")):
        for name, line in zip(names, lines, strict=True):
            counts = np.bincount(line)
            if counts.max() > 1:
                entry = int(counts.argmax())
                first, second = (
                    product_format.format(name, names[k]) for k in np.flatnonzero(line == entry)[:2]
                )
                return (
                    f"{first} and {second} are both {names[entry]}, "
                    f"but a {kind} cannot repeat an entry"
                )
    return None


def _find_nonassociative_triple(table: np.ndarray, names: Sequence[str]) -> str | None:
    """Apply Light's associativity test, in O(n² log n).

    The elements b with (ab)c = a(bc) for all a and c are closed under products, so it suffices to
    test generators. Each further generator at least doubles the subgroup that has been tested.
    """
    generators: list[int] = []
    middle = find_identity(table)  # it starts every subgroup, so it must be tested too
    while True:
        for a, row in enumerate(table):
            left = table[row[middle]]
            right = row[table[middle]]
            if (left != right).any():
                c = int(np.argmax(left != right))
                x = names[a]
                y = names[middle]
                z = names[c]
                return (
                    f"it is not associative: ({x}·{y})·{z} = {names[left[c]]} "
                    f"but {x}·({y}·{z}) = {names[right[c]]}"
                )
        generators.append(middle)
        in_subgroup = generate_subgroup(table, generators)
        if in_subgroup.all():
            return None
        middle = int(np.argmin(in_subgroup))
