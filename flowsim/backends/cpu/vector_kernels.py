"""Norms and linear combinations of one run's flat float64 arrays, for other kernels."""

import math

import numpy as np

from flowsim.backends.cpu import simd
from flowsim.backends.cpu.compiler import helper
from flowsim.backends.cpu.parameters import LANES
from flowsim.backends.cpu.simd import fill, load_masked, store_masked


@helper
def compute_dot(first: np.ndarray, second: np.ndarray, size: int) -> float:
    """Return the inner product of the first `size` entries."""
    sums = fill(first, 0.0)
    for k in range(0, size, LANES):
        sums += load_masked(first, k, size - k) * load_masked(second, k, size - k)
    return simd.sum_lanes(sums)


@helper
def combine_arrays(
    first_factor: float, first: np.ndarray, second_factor: float, second: np.ndarray, size: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Write the linear combination of the first `size` entries to `out`, which may be an input."""
    for k in range(0, size, LANES):
        values = first_factor * load_masked(first, k, size - k)
        store_masked(out, k, size - k, values + second_factor * load_masked(second, k, size - k))


@helper
def copy_values(source: np.ndarray, size: int, out: np.ndarray) -> None:
    """Copy the first `size` entries of `source` to `out`."""
    for k in range(0, size, LANES):
        store_masked(out, k, size - k, load_masked(source, k, size - k))


@helper
def compute_neuron_squares(
    weights: np.ndarray, row_count: int, width: int, out: np.ndarray
) -> None:
    """Write the squared norm of each column of `weights` (row_count, width) to `out`."""
    for first in range(0, width, LANES):
        sums = fill(weights, 0.0)
        for k in range(first, row_count * width, width):
            values = load_masked(weights, k, width - first)
            sums += values * values
        store_masked(out, first, width - first, sums)


@helper
def compute_max_ratio(
    change: np.ndarray, row_count: int, squared_norms: np.ndarray, scratch: np.ndarray
) -> float:
    """Return the largest norm of a column of `change`, relative to √`squared_norms` (width,).

    A NaN gives NaN. `scratch` has one entry for each column.
    """
    compute_neuron_squares(change, row_count, len(squared_norms), scratch)
    largest = 0.0
    poison = 0.0
    for neuron in range(len(squared_norms)):
        ratio = scratch[neuron] / (squared_norms[neuron] + 5e-324)
        largest = max(largest, ratio)
        poison += 0.0 * ratio
    return math.sqrt(largest) + poison
