"""Real characters and isotypic bases, from the multiplication table alone.

A class's real character χ is that of an irreducible representation of dimension d, plus its
conjugate if that differs. The class's projector is Π[x, y] = d/n · χ(x y⁻¹).
"""

import random

import numpy as np

from flowsim.groups.structure import find_conjugacy_representatives, find_identity, find_inverses
from flowsim.support.errors import FlowsimError

MAX_ATTEMPTS = 5  # a random convolution is rarely degenerate, so a few draws suffice
CHECK_TOLERANCE = 1e-10  # relative; above the rounding error at the largest order
_PIVOT_TOLERANCE = 1e-6  # symmetry makes exact ties common, and rounding must not break them


class SymmetricClassFunctions:
    """The algebra, under convolution, of the class functions with f(x⁻¹) = f(x).

    It has one dimension per class, the trivial one included, and its primitive idempotents are the
    functions d/n · χ. Its eigenproblem is far smaller than that of the n × n convolution
    matrix. Coordinates are orthonormal: the value on each orbit times √(size of the orbit).
    """

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        self.inverses = find_inverses(table)
        representatives = find_conjugacy_representatives(table)
        self.representatives, self.orbit_index, orbit_sizes = np.unique(
            np.minimum(representatives, representatives[self.inverses]),
            return_inverse=True,
            return_counts=True,
        )
        self.scale = np.sqrt(orbit_sizes)
        self.identity_orbit = self.orbit_index[find_identity(table)]

    def build_convolution(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the symmetric matrix of g ↦ f ∗ g, for the f with `coordinates` (orbits,).

        The convolution is (f ∗ g)(x) = Σ_y f(x y⁻¹) g(y).
        """
        values = (coordinates / self.scale)[self.orbit_index]
        sums = [
            np.bincount(self.orbit_index, values[self.table[x, self.inverses]])
            for x in self.representatives
        ]
        return np.array(sums) * self.scale[:, None] / self.scale

    def compute_eigenvectors(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the unit eigenvectors of the convolution with `coordinates` (orbits,).

        They are the columns. Column v has the idempotent v(e)·v.
        """
        return np.linalg.eigh(self.build_convolution(coordinates))[1]


def compute_real_characters(table: np.ndarray) -> np.ndarray:
    """Return the real characters (classes, n) of the nontrivial classes of `table`, unordered.

    The eigenvectors of a generic convolution are the characters up to scale. A draw is accepted
    only if they also diagonalise an independent one and the ranks are integers. Being an
    orthonormal basis, they then give projectors that are idempotent, orthogonal and complete.
    """
    algebra = SymmetricClassFunctions(table)
    orbit_count = len(algebra.representatives)
    generator = random.Random(0)  # numpy.random takes longer to import than S4 takes to build
    for _ in range(MAX_ATTEMPTS):
        coordinates, test_coordinates = np.array(
            [[generator.gauss() for _ in range(orbit_count)] for _ in range(2)]
        )
        vectors = algebra.compute_eigenvectors(coordinates)
        # Random eigenvalues come as close as 1/orbits², which loses accuracy. Space them evenly.
        vectors = algebra.compute_eigenvectors(
            vectors @ (vectors[algebra.identity_orbit] * np.arange(orbit_count))
        )
        ranks = len(table) * vectors[algebra.identity_orbit] ** 2
        if (
            _is_eigenbasis(vectors, algebra.build_convolution(test_coordinates))
            and _is_integer(ranks).all()
        ):
            break
    else:
        raise FlowsimError("the group's characters failed their check; please report the table")
    # A rank is d² or 2d², and never both.
    dimensions = np.sqrt(np.round(ranks) / np.where(_is_integer(np.sqrt(ranks)), 1, 2))
    characters = (
        vectors.T
        / algebra.scale
        * (len(table) * vectors[algebra.identity_orbit] / dimensions)[:, None]
    )
    characters = np.where(_is_integer(characters), np.round(characters) + 0.0, characters)
    return characters[(characters != 1).any(axis=1)][:, algebra.orbit_index]


def _is_eigenbasis(vectors: np.ndarray, matrix: np.ndarray) -> bool:
    images = matrix @ vectors
    eigenvalues = np.einsum("ij,ij->j", vectors, images)
    return (
        np.abs(images - vectors * eigenvalues).max() <= CHECK_TOLERANCE * np.abs(eigenvalues).max()
    )


def _is_integer(values: np.ndarray) -> np.ndarray:
    nearest = np.round(values)
    return np.abs(values - nearest) <= CHECK_TOLERANCE * np.maximum(1, np.abs(nearest))


def compute_dimensions_and_ranks(
    table: np.ndarray, characters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return d and the projector's rank d·χ(e) for each row of `characters` (classes, n).

    The mean of χ² over the elements of `table` is the number of irreducibles in the class.
    """
    irreducible_counts = np.einsum("kx,kx->k", characters, characters) / len(table)
    degrees = characters[:, find_identity(table)]
    dimensions = np.round(degrees / irreducible_counts).astype(np.int64)
    return dimensions, np.round(dimensions * degrees).astype(np.int64)


def compute_frobenius_schur(table: np.ndarray, characters: np.ndarray) -> np.ndarray:
    """Return the Frobenius–Schur indicator of each row of `characters` (classes, n).

    It is the mean of χ(x²) over the elements of `table`: 1 if real, 0 if complex, −1 if
    quaternionic.
    """
    square_root_counts = np.bincount(table.diagonal(), minlength=len(table))
    return np.round(characters @ square_root_counts / len(table)).astype(np.int64)


def fill_basis(
    rows: np.ndarray, idempotent: np.ndarray, table: np.ndarray, inverses: np.ndarray
) -> None:
    """Fill `rows` (rank, n) with an orthonormal basis of the range of Π[x, y] = idempotent(x y⁻¹).

    This is the pivoted Cholesky factor B of Π. It reads only `rank` rows of Π, and BᵀB = Π = Π²
    makes its rows orthonormal.
    """
    residual_diagonal = np.full(len(table), idempotent[find_identity(table)])
    for row_index in range(len(rows)):
        pivot = np.argmax(residual_diagonal >= (1 - _PIVOT_TOLERANCE) * residual_diagonal.max())
        row = idempotent[table[pivot, inverses]] - rows[:row_index, pivot] @ rows[:row_index]
        rows[row_index] = row / np.sqrt(row[pivot])
        residual_diagonal -= rows[row_index] ** 2
