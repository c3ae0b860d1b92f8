"""Properties of the elements of a multiplication table, in which `table[a, b]` is ab."""

from collections.abc import Sequence

import numpy as np


def find_identity(table: np.ndarray) -> int:
    """Return the element e of `table` (n, n) with 0·e = 0, which in a group is the identity."""
    return int(np.argmax(table[0] == 0))


def find_inverses(table: np.ndarray) -> np.ndarray:
    """Return the inverse (n,) of each element of `table` (n, n)."""
    return np.argmax(table == find_identity(table), axis=1)


def compute_discrete_logarithms(table: np.ndarray) -> np.ndarray:
    """Return (n, n): at [x, y] the least k ≥ 1 with xᵏ = y in `table`, or 0 if there is none."""
    identity = find_identity(table)
    logarithms = np.zeros(table.shape, dtype=np.int16)
    pending = powers = np.arange(len(table))
    exponent = 1
    while pending.size:
        logarithms[pending, powers] = exponent
        unfinished = powers != identity
        pending = pending[unfinished]
        powers = table[pending, powers[unfinished]]
        exponent += 1
    return logarithms


def compute_element_orders(table: np.ndarray) -> np.ndarray:
    """Return (n,): the least k ≥ 1 with xᵏ = e for each element x of `table` (n, n)."""
    return compute_discrete_logarithms(table)[:, find_identity(table)].astype(np.int64)


def find_conjugacy_representatives(table: np.ndarray) -> np.ndarray:
    """Return (n,): for each element of `table` (n, n), the first of its conjugacy class."""
    inverses = find_inverses(table)
    representatives = np.full(len(table), -1)
    for element in range(len(table)):
        if representatives[element] < 0:
            representatives[table[inverses, table[element]]] = element
    return representatives


def generate_subgroup(table: np.ndarray, generators: Sequence[int]) -> np.ndarray:
    """Return the mask (n,) of the subgroup of `table` (n, n) that `generators` generate."""
    in_subgroup = np.zeros(len(table), dtype=bool)
    frontier = np.array([find_identity(table)])
    while frontier.size:
        in_subgroup[frontier] = True
        products = np.zeros_like(in_subgroup)
        products[table[frontier[:, None], np.array(generators, dtype=int)]] = True
        frontier = np.flatnonzero(products & ~in_subgroup)
    return in_subgroup
