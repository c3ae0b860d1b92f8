"""The element labels of the named families, in the order of their tables."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations, permutations, product

import numpy as np

from flowsim.groups import families
from flowsim.groups.permutations import format_permutation

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_METACYCLIC = (
    families.build_dihedral,
    families.build_dicyclic,
    families.build_quaternion,
    families.build_frobenius,
    families.build_semidihedral,
    families.build_semidirect,
)


def label_family_elements(
    build_table: Callable[..., np.ndarray], n: int, table: np.ndarray
) -> list[str]:
    """Return the labels of `table`, which `build_table` built with the first parameter `n`.

    The elements of a family without a notation are numbered.
    """
    if build_table is families.build_quaternion and n == 8:
        return ["1", "i", "-1", "-i", "j", "k", "-j", "-k"]
    if build_table in _METACYCLIC:  # r is element 1, and the last of its powers takes it to 0
        order = int(table[1].argmin()) + 1
        return [
            _format_power("r", k % order) + _format_power("s", k // order) or "e"
            for k in range(len(table))
        ]
    if build_table in (families.build_symmetric, families.build_alternating):
        members = (
            p for p in permutations(range(n)) if len(table) == math.factorial(n) or _is_even(p)
        )
        return [format_permutation(images, range(1, n + 1)) for images in members]
    if build_table is families.build_heisenberg:
        return label_product_elements([list(map(str, range(n)))] * 3)
    return list(map(str, range(len(table))))


def label_product_elements(factors: Sequence[list[str]]) -> list[str]:
    """Return the labels of a direct product, given those of each of its `factors`."""
    if len(factors) == 1:
        return factors[0]
    return [f"({', '.join(parts)})" for parts in product(*factors)]


def _format_power(letter: str, exponent: int) -> str:
    return letter * exponent if exponent < 2 else letter + str(exponent).translate(_SUPERSCRIPTS)


def _is_even(images: Sequence[int]) -> bool:
    return sum(a > b for a, b in combinations(images, 2)) % 2 == 0
