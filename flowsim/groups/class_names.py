"""The order and the names of a group's classes, from its table and characters alone."""

import math
from collections import Counter
from collections.abc import Iterator
from string import ascii_lowercase

import numpy as np

from flowsim.groups.characters import compute_dimensions_and_ranks, compute_frobenius_schur
from flowsim.groups.structure import (
    compute_discrete_logarithms,
    compute_element_orders,
    find_conjugacy_representatives,
    find_identity,
    find_inverses,
    generate_subgroup,
)


def name_classes(table: np.ndarray, characters: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the class names of `table` (n, n), and `characters` (classes, n) in their order."""
    orders = compute_element_orders(table)
    representatives = find_conjugacy_representatives(table)
    class_sizes = np.bincount(representatives)[representatives]
    characters = characters[_sort_by_invariants(table, characters, orders, class_sizes)]
    dimensions, ranks = compute_dimensions_and_ranks(table, characters)
    cosines = characters / characters[:, [find_identity(table)]]

    names: dict[int, str] = {}
    sort_keys: dict[int, int] = {}  # for names that imply an order
    if np.count_nonzero(ranks == 1) == 1:
        names[0] = "sign"
    if symmetric := _find_transposition(table, orders, class_sizes):
        degree, transposition = symmetric
        names = _name_by_partition(degree, dimensions, cosines[:, transposition])
        by_partition = np.lexsort((-cosines[:, transposition], dimensions))
        sort_keys = {index: key for key, index in enumerate(by_partition)}
    elif (rotation := _find_rotation(table, orders)) is not None:
        angle_fractions = np.arccos(np.clip(cosines[:, rotation], -1, 1)) / (2 * np.pi)
        for index, frequency in enumerate(np.round(angle_fractions * orders[rotation]).astype(int)):
            if frequency == 0:
                names[index] = "sign"
            elif orders[rotation] == len(table) or dimensions[index] == 2:
                names[index] = f"k={frequency}"
                sort_keys[index] = frequency

    order = sorted(range(len(ranks)), key=lambda k: (names.get(k) != "sign", sort_keys.get(k, 0)))
    counts_by_dimension: Counter[int] = Counter()
    for index in order:
        if index not in names:
            counts_by_dimension[dimensions[index]] += 1
            names[index] = (
                f"{dimensions[index]}{_format_letters(counts_by_dimension[dimensions[index]])}"
            )
    return [names[index] for index in order], characters[order]


def _format_letters(position: int) -> str:
    """Return `position` 1, 2, …, 26, 27, … as a, b, …, z, aa, …"""
    prefix, remainder = divmod(position - 1, 26)
    return (_format_letters(prefix) if prefix else "") + ascii_lowercase[remainder]


def _sort_by_invariants(
    table: np.ndarray, characters: np.ndarray, orders: np.ndarray, class_sizes: np.ndarray
) -> list[int]:
    """Sort by dimension, then real, complex, quaternionic, then by descending character values.

    Values are first compared as sorted lists among elements with equal invariants, which is
    independent of the labelling. The element order breaks only the remaining ties.
    """
    dimensions, _ = compute_dimensions_and_ranks(table, characters)
    indicators = compute_frobenius_schur(table, characters)
    # Up to a constant, the number of ways to write each element as a commutator (Frobenius).
    commutator_counts = np.round(len(table) * (dimensions**-1.0 @ characters))
    element_ranks = _rank_elements(table, orders, class_sizes, commutator_counts)

    def get_sort_key(index: int) -> tuple[int, int, bytes, bytes]:
        # Big-endian unsigned integers compare as their bytes do. |χ| stays far below 1,000.
        descending = np.round((1000 - characters[index]) * 1e6).astype(">u4")
        by_element_rank = descending[np.lexsort((descending, element_ranks))]
        return (
            dimensions[index],
            -indicators[index],
            by_element_rank.tobytes(),
            descending.tobytes(),
        )

    return sorted(range(len(characters)), key=get_sort_key)


def _rank_elements(table: np.ndarray, *known_invariants: np.ndarray) -> np.ndarray:
    """Rank the elements by their invariants under relabelling, then by those of their squares.

    To `known_invariants`, each (n,), this adds the number of square roots of x, and the sum of the
    exponents k for which x y x⁻¹ = yᵏ, which distinguishes the cosets of a Frobenius group's
    kernel.
    """
    elements = np.arange(len(table))
    squares = table.diagonal()
    logarithms = compute_discrete_logarithms(table)
    inverses = find_inverses(table)
    # x y x⁻¹ = (x (x y)⁻¹)⁻¹ reads only row x of the table.
    exponents = [logarithms[elements, inverses[row[inverses[row]]]].sum() for row in table]
    invariants = np.stack(
        [*known_invariants, np.bincount(squares, minlength=len(table)), exponents], axis=1
    )
    rows = [tuple(row) for row in np.hstack([invariants, invariants[squares]]).tolist()]
    rank = {row: index for index, row in enumerate(sorted(set(rows)))}
    return np.array([rank[row] for row in rows])


def _find_rotation(table: np.ndarray, orders: np.ndarray) -> int | None:
    """Return the first generator of a cyclic group or of a dihedral group's rotations, or None."""
    rotation = int(np.argmax(orders))
    if orders[rotation] == len(table):
        return rotation
    if (
        2 * orders[rotation] == len(table) > 4
        and (orders[~generate_subgroup(table, [rotation])] == 2).all()
    ):
        return rotation
    return None


def _find_transposition(
    table: np.ndarray, orders: np.ndarray, class_sizes: np.ndarray
) -> tuple[int, int] | None:
    """Return (k, a transposition) if the group is Sk, or else None.

    A group of order k! is Sk if it is generated by k − 1 involutions whose products have order 3
    for neighbours and 2 otherwise. S6 has two classes that qualify; the first element's is taken.
    """
    degree = next(k for k in range(2, len(table) + 1) if math.factorial(k) >= len(table))
    if math.factorial(degree) != len(table):
        return None
    candidates = np.flatnonzero((orders == 2) & (class_sizes == math.comb(degree, 2)))
    for start in candidates.tolist():
        chain = [start]
        for _ in range(degree - 2):
            expected_orders = [2] * (len(chain) - 1) + [3]
            matches = (orders[table[candidates[:, None], chain]] == expected_orders).all(axis=1)
            chain.extend(candidates[matches][:1].tolist())
        if len(chain) == degree - 1 and generate_subgroup(table, chain).all():
            return degree, start
    return None


def _name_by_partition(degree: int, dimensions: np.ndarray, cosines: np.ndarray) -> dict[int, str]:
    """Name the classes of Sk, given χ(transposition)/d for each.

    That ratio times k(k−1)/2 is the sum of column − row over the partition's diagram (Frobenius).
    Together with d, from the hook lengths, it determines the partition at least up to S7.
    """
    special_names = {(degree - 1, 1): "standard", (1,) * degree: "sign"}
    names_by_invariants = {}
    for parts in _iter_partitions(degree, degree):
        boxes = [(row, column) for row, length in enumerate(parts) for column in range(length)]
        hooks = (parts[i] - j + sum(length > j for length in parts[i + 1 :]) for i, j in boxes)
        invariants = math.factorial(degree) // math.prod(hooks), sum(j - i for i, j in boxes)
        names_by_invariants[invariants] = special_names.get(
            parts, str(list(parts)).replace(" ", "")
        )
    contents = np.round(cosines * math.comb(degree, 2)).astype(int)
    return {
        k: names_by_invariants[invariants]
        for k, invariants in enumerate(zip(dimensions, contents, strict=True))
    }


def _iter_partitions(total: int, max_part: int) -> Iterator[tuple[int, ...]]:
    if total == 0:
        yield ()
    for first in range(min(total, max_part), 0, -1):
        for rest in _iter_partitions(total - first, first):
            yield (first, *rest)
