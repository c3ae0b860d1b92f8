"""Jacobians of the form −(blockdiag + U Uᵀ), and linear systems with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import get_lapack_funcs

type LinearSolver = Callable[[np.ndarray], np.ndarray]  # right-hand side ↦ solution


def _factorise_lu(matrix: np.ndarray) -> LinearSolver:
    """A singular `matrix` gives infinities with no warning, and Radau then halves its step."""
    getrf, getrs = get_lapack_funcs(("getrf", "getrs"), (matrix,))
    lu, pivots, _ = getrf(matrix)
    return lambda rhs: getrs(lu, pivots, rhs)[0]


@dataclass(frozen=True)
class Jacobian:
    """J = −(blockdiag(blocks) + factor · factorᵀ)."""

    blocks: np.ndarray  # (block count, block size, block size)
    factor: np.ndarray  # (block count, block size, rank)

    def __rsub__(self, shift: complex) -> tuple[complex, Self]:
        """Defer `shift * I - J`, which SciPy forms with I = 1 here and passes to its `lu`."""
        return shift, self

    __array_ufunc__ = None  # so that a numpy scalar leaves the subtraction to __rsub__

    def factorise_shifted(self, shift: complex) -> LinearSolver:
        """Return the solver of (`shift`·I − J) x = b, for flat vectors x and b.

        At low rank it uses Woodbury's identity, whose cost is linear in the number of blocks.
        """
        block_count, block_size, rank = self.factor.shape
        blocks = self.blocks + shift * np.eye(block_size)
        factor = self.factor.reshape(-1, rank)
        if block_count * block_size <= 2 * rank:
            matrix = (factor @ factor.T).astype(blocks.dtype)
            diagonal = range(block_count)
            matrix.reshape((block_count, block_size) * 2)[diagonal, :, diagonal] += blocks
            return _factorise_lu(matrix)
        inverse_blocks = np.linalg.inv(blocks)
        solved_factor = (inverse_blocks @ self.factor).reshape(-1, rank)
        # The view multiplies a real matrix by a complex one, without making both complex.
        capacitance = (factor.T @ solved_factor.view(float)).view(solved_factor.dtype)
        solve_capacitance = _factorise_lu(capacitance + np.eye(rank))

        def solve_system(rhs: np.ndarray) -> np.ndarray:
            block_solution = (inverse_blocks @ rhs.reshape(block_count, block_size, 1)).ravel()
            return block_solution - solved_factor @ solve_capacitance(rhs @ solved_factor)

        return solve_system
