"""The flow of a neuron's component in one class, under a residual that is group-invariant.

That component, a *block*, is the Fourier coefficients (A, B, C) of u, v and w: three d × d
matrices, scaled so that their squared norm is the neuron's energy in the class. Up to a factor that
the class's clock T absorbs, Σ u(a) v(b) w(ab) is the potential Ω = Re tr(A B C†), and the block
follows its gradient:

    dA/dT = C B†,   dB/dT = A† C,   dC/dT = A B.

So the group enters only through d, and through whether the class is real, complex or quaternionic.
Arrays of blocks have shape (3, d, d, count).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowsim.groups import Group
from flowsim.measures.fourier import compute_fourier_blocks

# Up to this d, einsum along the last axis is faster than a matrix product for each block.
_MAX_EINSUM_DIMENSION = 4
# `advance_blocks` takes this many Runge–Kutta steps. A block that is not within a quarter of its
# blow-up time then has a relative error below 1%.
_ADVANCE_STEP_COUNT = 3
# The largest relative change of a block in one of those steps, which keeps a blow-up finite.
_MAX_RELATIVE_STEP = 1.5


class Kind(NamedTuple):
    """The properties of a class on which the model depends."""

    dimension: int
    indicator: int  # Frobenius–Schur: 1 real, 0 complex, −1 quaternionic

    @property
    def degrees_of_freedom(self) -> int:
        """A block's real dimension: three times the rank of the class's projector."""
        return 3 * self.dimension**2 * (2 if self.indicator == 0 else 1)

    @property
    def multiplication_count(self) -> int:
        """The real multiplications in the schoolbook product AB."""
        return self.dimension**3 * (4 if self.indicator == 0 else 1)

    @property
    def min_blow_up_time(self) -> float:
        """The blow-up time of the fastest unit block, in which A, B and C have rank one."""
        return (6 if self.indicator == -1 else 3) ** 0.5


def get_kinds(group: Group) -> list[Kind]:
    """Return the kind of each class of `group`."""
    return list(map(Kind, group.dimensions.tolist(), group.frobenius_schur.tolist()))


def compute_blocks(weights: np.ndarray, group: Group) -> Iterator[np.ndarray]:
    """Yield the blocks (3, d, d, m) of `weights` (3, m, n), for each class of `group`."""
    for blocks, rank in zip(compute_fourier_blocks(weights, group), group.ranks, strict=True):
        scale = np.sqrt(rank / blocks.shape[-1] / group.order)  # by Plancherel's theorem
        yield np.ascontiguousarray(scale * np.moveaxis(blocks, 1, -1))


def draw_blocks(kind: Kind, count: int, random: np.random.RandomState) -> np.ndarray:
    """Draw from `random` the blocks (3, d, d, `count`) of standard normal weights, for `kind`."""
    d = kind.dimension
    if kind.indicator == 1:
        return random.standard_normal((3, d, d, count))
    if kind.indicator == 0:
        return random.standard_normal((3, d, d, count, 2)).view(complex)[..., 0]
    p = draw_blocks(Kind(d // 2, 0), count, random) / np.sqrt(2)
    q = draw_blocks(Kind(d // 2, 0), count, random) / np.sqrt(2)
    return np.concatenate([np.concatenate(row, 2) for row in ((p, q), (-q.conj(), p.conj()))], 1)


def compute_norms(blocks: np.ndarray) -> np.ndarray:
    """Return the Euclidean norms (count,) of `blocks` (3, d, d, count)."""
    return np.sqrt(_compute_inner_products(blocks, blocks))


def _compute_inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("vijn,vijn->n", left, right.conj()).real


def compute_gradient(blocks: np.ndarray) -> np.ndarray:
    """Return ∇Ω at `blocks`; both have shape (3, d, d, count)."""
    a, b, c = blocks
    factors = ((c, b.conj().swapaxes(0, 1)), (a.conj().swapaxes(0, 1), c), (a, b))
    gradient = np.empty_like(blocks)
    for (left, right), out in zip(factors, gradient, strict=True):
        if len(a) <= _MAX_EINSUM_DIMENSION:
            np.einsum("ijn,jkn->ikn", left, right, out=out)
        else:
            stacks = (np.ascontiguousarray(factor.transpose(2, 0, 1)) for factor in (left, right))
            out[:] = np.matmul(*stacks).transpose(1, 2, 0)
    return gradient


def orient_blocks(blocks: np.ndarray) -> np.ndarray:
    """Return x or −x for each x of `blocks` (3, d, d, count), whichever has Ω ≥ 0."""
    return np.where(_compute_inner_products(compute_gradient(blocks), blocks) < 0, -blocks, blocks)


def advance_blocks(blocks: np.ndarray, clock: float) -> np.ndarray:
    """Approximate x(`clock`) from x(0) = `blocks` (3, d, d, count), with a finite result."""
    step = clock / _ADVANCE_STEP_COUNT

    def compute_increment(x: np.ndarray) -> np.ndarray:
        increment = step * compute_gradient(x)
        relative_step = compute_norms(increment) / (compute_norms(x) + 1e-300)
        return increment / np.maximum(1, relative_step / _MAX_RELATIVE_STEP)

    for _ in range(_ADVANCE_STEP_COUNT):
        k1 = compute_increment(blocks)
        k2 = compute_increment(blocks + k1 / 2)
        k3 = compute_increment(blocks + k2 / 2)
        k4 = compute_increment(blocks + k3)
        blocks = blocks + (k1 + 2 * (k2 + k3) + k4) / 6
    return blocks


class Trajectories(NamedTuple):
    """Solutions x(T) from unit blocks, as arrays (nodes, count). The last node is the blow-up.

    The flow is homogeneous, so the solution from R·x(0) is R·x(RT), and one serves every norm.
    """

    clocks: np.ndarray
    inverse_norms: np.ndarray  # 1/‖x‖, which falls to 0 almost linearly
    slopes: np.ndarray  # its derivative by T, which is −3Ω(x/‖x‖)

    @property
    def blow_up_times(self) -> np.ndarray:
        """Shape (count,)."""
        return self.clocks[-1]

    def interpolate_inverse_norm(self, clock: np.ndarray) -> np.ndarray:
        """Return 1/‖x‖ at `clock` (..., count) by cubic Hermite interpolation; 0 after blow-up."""
        node = sum(clock >= node_clock for node_clock in self.clocks[1:-1])
        column = np.arange(self.clocks.shape[1])
        start, y0, s0 = (array[node, column] for array in self)
        end, y1, s1 = (array[node + 1, column] for array in self)
        step = end - start
        x = np.minimum((clock - start) / step, 1)
        cubic_term = (1 - x) * (step * s0 - y1 + y0) - x * (step * s1 - y1 + y0)
        return np.maximum(y0 + x * (y1 - y0) + x * (1 - x) * cubic_term, 0) * (x < 1)


def integrate_blocks(blocks: np.ndarray, step: float = 0.6, step_count: int = 24) -> Trajectories:
    """Integrate from the directions of `blocks` (3, d, d, count) to their blow-up.

    The classical Runge–Kutta method takes `step_count` steps of length `step` in the variable
    ds = ‖x‖ dT, in which the solution is finite and every rate is at most of order 1. After that,
    x is taken to be at a maximum of Ω on the sphere, where 1/‖x‖ falls at the constant rate
    ‖∇Ω(x/‖x‖)‖. The defaults give the blow-up times of fast blocks to 5e-4.
    """

    def compute_field(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inverse_norm = 1 / compute_norms(x)
        velocity = compute_gradient(x)
        velocity *= inverse_norm
        return velocity, inverse_norm

    x = _normalise_blocks(blocks)
    clock = np.zeros(blocks.shape[-1])
    nodes = []
    for node in range(step_count + 1):
        k1, z1 = compute_field(x)
        nodes.append((clock, z1, -_compute_inner_products(k1, x) * z1**2))
        if node < step_count:
            k2, z2 = compute_field(x + step / 2 * k1)
            k3, z3 = compute_field(x + step / 2 * k2)
            k4, z4 = compute_field(x + step * k3)
            x = x + step / 6 * (k1 + 2 * (k2 + k3) + k4)
            clock = clock + step / 6 * (z1 + 2 * (z2 + z3) + z4)
    rate = np.maximum(compute_norms(k1) * z1, 1e-9)  # a block on a critical point never blows up
    nodes.append((clock + z1 / rate, 0 * z1, -rate))
    return Trajectories(*map(np.array, zip(*nodes, strict=True)))


def _normalise_blocks(blocks: np.ndarray) -> np.ndarray:
    """Return unit blocks. A zero block, which stays zero, gets an arbitrary direction."""
    blocks = blocks + (compute_norms(blocks) == 0)
    return blocks / compute_norms(blocks)
