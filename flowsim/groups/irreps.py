"""Unitary irreducible matrices from the table alone, by Dixon's (1970) method.

On the range of a class's projector, left translation is d copies of ρ, and of its conjugate if
that differs. A generic Hermitian right convolution commutes with it, so each of its eigenspaces
is a single copy.
"""

import numpy as np

from flowsim.groups.characters import CHECK_TOLERANCE, MAX_ATTEMPTS
from flowsim.support.errors import FlowsimError

_MIN_RELATIVE_GAP = 1e-3  # an eigenspace's error is the rounding error over its eigenvalue gap
_IMAGINARY_TOLERANCE = 1e-6  # far above the rounding error of a real character value


def compute_irreducible(
    table: np.ndarray, inverses: np.ndarray, rows: np.ndarray, dimension: int, is_real: bool
) -> np.ndarray:
    """Return ρ (n, d, d), with ρ(ab) = ρ(a)ρ(b), for the class that `rows` (rank, n) span.

    `table` (n, n) and `inverses` (n,) define the group, and d is `dimension`. ρ is real if
    `is_real`.
    """
    generator = np.random.RandomState(0)
    for _ in range(MAX_ATTEMPTS):
        real, imaginary = generator.standard_normal((2, len(table)))
        kernel = real if is_real else real + 1j * imaginary
        kernel = kernel + kernel[inverses].conj()
        eigenvalues, eigenvectors = np.linalg.eigh(
            _restrict_convolution(rows, kernel, table[inverses])
        )
        gaps = np.diff(eigenvalues[::dimension], prepend=-np.inf)
        if gaps[-1] > _MIN_RELATIVE_GAP * abs(eigenvalues).max():
            subspace = rows.T @ eigenvectors[:, -dimension:]
            matrices = np.array([subspace[row].conj().T @ subspace for row in table])
            # A unitary compression of a unitary matrix means that the subspace is invariant.
            if abs(matrices @ matrices.conj().mT - np.eye(dimension)).max() < CHECK_TOLERANCE:
                return _select_conjugate(matrices)
    raise FlowsimError("the group's matrices failed their check; please report the table")


def _restrict_convolution(
    rows: np.ndarray, kernel: np.ndarray, quotients: np.ndarray
) -> np.ndarray:
    """Return the convolution matrix kernel(x⁻¹y) in the coordinates of `rows`."""
    return rows @ kernel[quotients] @ rows.T


def _select_conjugate(matrices: np.ndarray) -> np.ndarray:
    """Return ρ or its conjugate, so that the first non-real character value has Im > 0."""
    imaginary = np.trace(matrices, axis1=1, axis2=2).imag
    first = imaginary[np.argmax(abs(imaginary) > _IMAGINARY_TOLERANCE)]
    return matrices.conj() if first < -_IMAGINARY_TOLERANCE else matrices
