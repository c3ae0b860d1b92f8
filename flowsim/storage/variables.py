"""The description of a stored array."""

from typing import NamedTuple


class Variable(NamedTuple):
    """An array of a record. If it has the name of its only dimension, it labels that dimension."""

    dimensions: tuple[str, ...]
    description: str  # stored as the attribute `long_name`
    weights: bool = False  # whether `load(path, weights=False)` skips it


def describe_variable(name: str, ndim: int) -> Variable:
    """Describe the user-defined array `name`, whose first of `ndim` axes is the frame."""
    dimensions = ("frame", *(f"axis{axis}_{name}" for axis in range(1, ndim)))
    return Variable(dimensions, "user-defined observable")
