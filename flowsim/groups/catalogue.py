"""The groups of small order, under the numbers that GAP and Magma give them."""

from functools import cache
from importlib.resources import files

import numpy as np

from flowsim.groups.permutations import build_generated_group
from flowsim.support.errors import InputError

MAX_CATALOGUE_ORDER = 63


@cache
def load_catalogue() -> dict[tuple[int, int], str]:
    """Return the permutation generators of each group, keyed by order and number."""
    lines = files(__package__).joinpath("small_groups.txt").read_text("utf-8").splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {(int(order), int(number)): generators for order, number, generators in rows}


def build_small_group(order: int, number: int) -> np.ndarray:
    """Return the table of SmallGroup(`order`, `number`), with its permutations sorted."""
    name = f"SmallGroup({order},{number})"
    if order > MAX_CATALOGUE_ORDER:
        raise InputError(
            f"{name} is beyond the catalogue, which ends at order {MAX_CATALOGUE_ORDER}; "
            f"give a file with GAP's MultiplicationTable({name})"
        )
    if (order, number) not in load_catalogue():
        last_number = max(k for n, k in load_catalogue() if n == order)
        raise InputError(f"there is no {name}; the numbers of order {order} end at {last_number}")
    return build_generated_group(load_catalogue()[order, number])[1]
