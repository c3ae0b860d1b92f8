"""Sets of frequencies of a group of prime order p, up to multiplication.

A frequency is a number k modulo p, up to its sign, and so one of 1 to h = (p − 1)/2. Multiplying
all of them by a unit is an automorphism, so the distribution of key sets is constant on each orbit.
It is uniform, given the size, if each orbit's probability is also proportional to its size.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations

import numpy as np

from flowsim.groups import Group
from flowsim.groups.families import is_prime

Frequencies = tuple[int, ...]  # in ascending order


def compute_frequencies(group: Group) -> np.ndarray | None:
    """Return the frequency (classes,) of each class, or None unless `group` has odd prime order.

    The character is 2 cos(2πk/p) at a generator. Another generator multiplies every k alike.
    """
    p = group.order
    if p == 2 or not is_prime(p):
        return None
    cosines = group.characters[:, int(group.identity == 0)] / 2
    return np.rint(np.arccos(cosines) * p / (2 * np.pi)).astype(int)


def find_orbit_representative(keys: Iterable[int], p: int) -> Frequencies:
    """Return the lexicographically least multiple of the frequencies `keys` modulo `p`."""
    multiples = np.outer(np.arange(1, p // 2 + 1), np.fromiter(keys, int)) % p
    return min(map(tuple, np.sort(np.minimum(multiples, p - multiples)).tolist()))


@lru_cache(maxsize=64)
def count_orbit_sizes(p: int, size: int) -> dict[Frequencies, int]:
    """Return the size of each orbit on sets of `size` frequencies modulo `p`, by enumeration."""
    return Counter(
        find_orbit_representative(keys, p) for keys in combinations(range(1, p // 2 + 1), size)
    )
