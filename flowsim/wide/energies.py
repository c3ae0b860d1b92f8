"""The multiplicities that given clocks imply.

A neuron's blocks are independent, so it is pure for a class with probability
P(δ·E ≥ (1 − δ)·Σ others), where E is the block's energy ‖x(T)‖², or ∞ after its blow-up. The
distributions of the energies are stored as masses on a geometric grid. Only positive numbers are
added, so a small probability keeps its leading digits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np
from scipy import sparse
from scipy.special import betaincc, gammainc, gammaincc

from flowsim.wide.blocks import Kind, draw_blocks, integrate_blocks
from flowsim.wide.clocks import compute_blow_up_fraction

_ENERGIES = np.geomspace(1e-3, 1e7, 461)  # 5% apart. The last one represents all larger values.
_EDGES = np.sqrt(_ENERGIES[1:] * _ENERGIES[:-1])
_SCALED_NORMS = np.geomspace(1e-3, 1e4, 141)  # the values of T‖x(T)‖ that are tabulated
# With these numbers of directions and quantiles, other seeds change ν by about 0.002.
_DIRECTION_COUNT = 4096
_QUANTILE_COUNT = 32
type _Classes = tuple[tuple[Kind, float, int], ...]  # each kind, its clock, and its class count


def compute_initial_multiplicity(kinds: Sequence[Kind], deltas: np.ndarray) -> np.ndarray:
    """Return ν (deltas, classes) at infinite width, for classes of `kinds` and `deltas` (deltas,).

    It is P(Beta(3r/2, 3(n − 1 − r)/2) ≥ 1 − δ).
    """
    shapes = np.array([kind.degrees_of_freedom / 2 for kind in kinds])
    if len(kinds) == 1:
        return np.ones((len(deltas), 1))
    return betaincc(shapes, shapes.sum() - shapes, 1 - deltas[:, None])


def compute_multiplicity(
    kinds: Sequence[Kind], clocks: Mapping[Kind, float], deltas: np.ndarray
) -> np.ndarray:
    """Return ν (deltas, classes) for classes of `kinds` at `clocks`, and `deltas` (deltas,).

    The discretisation error is nearly independent of the clocks, so its value at T = 0, which is
    known, is subtracted.
    """
    counts = Counter(kinds)
    columns = [list(counts).index(kind) for kind in kinds]

    def evaluate_at(kind_clocks: Mapping[Kind, float]) -> np.ndarray:
        classes = tuple((kind, kind_clocks.get(kind, 0.0), count) for kind, count in counts.items())
        return _compute_grid_multiplicity(classes, tuple(deltas))[:, columns]

    final = evaluate_at(clocks)
    initial = evaluate_at({})
    correction = compute_initial_multiplicity(kinds, deltas) - initial
    return np.clip(final + correction * np.minimum(1, final / (initial + 1e-300)), 0, 1)


@lru_cache(maxsize=4096)
def _compute_grid_multiplicity(classes: _Classes, deltas: tuple[float, ...]) -> np.ndarray:
    """Return ν (deltas, kinds), with the discretisation error."""
    log_thresholds = np.log(np.outer(1 / np.array(deltas) - 1, _ENERGIES))
    columns = []
    for kind, clock, _ in classes:
        others = tuple((k, t, n - (k == kind)) for k, t, n in classes if n > (k == kind))
        if not others:
            return np.ones((len(deltas), 1))
        log_survival = np.log(np.cumsum(_compute_masses(kind, clock)[::-1])[::-1][1:] + 1e-300)
        survival = np.exp(np.interp(log_thresholds, np.log(_EDGES), log_survival))
        columns.append(survival @ _compute_sum_masses(others))
    return np.transpose(columns)


@lru_cache(maxsize=4096)
def _compute_sum_masses(classes: _Classes) -> np.ndarray:
    """Return the distribution of the sum of the independent energies of `classes`."""
    if len(classes) > 1:
        return _convolve_masses(*map(_compute_sum_masses, (classes[:-1], classes[-1:])))
    kind, clock, count = classes[0]
    masses = _compute_masses(kind, clock)
    if count == 1:
        return masses
    half = _compute_sum_masses(((kind, clock, count // 2),))
    even_sum = _convolve_masses(half, half)
    return _convolve_masses(even_sum, masses) if count % 2 else even_sum


@lru_cache(maxsize=256)
def _compute_masses(kind: Kind, clock: float) -> np.ndarray:
    """Return the distribution of the energy on the grid, integrating exactly over the norm.

    Uniform directions miss the rare fast blocks, which form the upper tail. But a block of energy E
    takes at least B/√E to blow up, where B is the least blow-up time, and a fast one takes exactly
    that. So the tail is at least P(T + B/√E), and close to it where the directions are too few.
    """
    initial_energies = _EDGES[:, None]  # of the blocks that end at each edge
    if clock:
        grid = np.log(_SCALED_NORMS)
        points = np.log(clock * np.sqrt(_EDGES))
        logs = np.transpose([np.interp(points, grid, row) for row in _tabulate_initial_norms(kind)])
        is_below_grid = points[:, None] < grid[0]
        initial_energies = np.where(is_below_grid, initial_energies, np.exp(2 * logs) / clock**2)
    cdf = gammainc(kind.degrees_of_freedom / 2, initial_energies / 2).mean(axis=1)
    survival = gammaincc(kind.degrees_of_freedom / 2, initial_energies / 2).mean(axis=1)
    if clock:
        tail = compute_blow_up_fraction(kind, clock + kind.min_blow_up_time / np.sqrt(_EDGES))
        survival = np.where(survival < 0.1, np.maximum(survival, tail), survival)
    lower_masses = np.diff(cdf, prepend=0, append=1)
    upper_masses = -np.diff(survival, prepend=1, append=0)
    return np.maximum(np.where(np.append(cdf, 1) < 0.5, lower_masses, upper_masses), 0)


@cache
def _tabulate_initial_norms(kind: Kind) -> np.ndarray:
    """Return ln T‖x(0)‖ (quantiles over directions, `_SCALED_NORMS`) as a function of T‖x(T)‖.

    By homogeneity the table serves every T. Directions come in antithetic pairs ±x, whose Ω are
    opposite, so that the noise of first order in T cancels.
    """
    direction_count = min(_DIRECTION_COUNT, 150_000 // kind.degrees_of_freedom)
    pair_count = _QUANTILE_COUNT * max(1, direction_count // (2 * _QUANTILE_COUNT))
    directions = draw_blocks(kind, pair_count, np.random.RandomState(1))
    trajectories = integrate_blocks(np.concatenate([directions, -directions], axis=-1))
    fractions = np.geomspace(1e-4, 0.5, 30)
    fractions = np.concatenate([fractions, 1 - fractions[-2::-1]])
    clocks = fractions[:, None] * trajectories.blow_up_times
    inverse_norms = trajectories.interpolate_inverse_norm(clocks)
    final_logs = np.maximum.accumulate(np.log(clocks / (inverse_norms + 1e-300)))
    rows = [
        np.interp(np.log(_SCALED_NORMS), final, initial)
        for final, initial in zip(final_logs.T, np.log(clocks.T), strict=True)
    ]
    return np.sort(rows, axis=0).reshape(_QUANTILE_COUNT, -1, len(_SCALED_NORMS)).mean(axis=1)


def _convolve_masses(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _build_convolution_matrix() @ np.outer(first, second).ravel()


@cache
def _build_convolution_matrix() -> sparse.csc_array:
    """Split each sum of two grid points between its neighbours, preserving the mean logarithm."""
    size = len(_ENERGIES)
    sums = np.add.outer(_ENERGIES, _ENERGIES).ravel()
    position = np.interp(np.log(sums), np.log(_ENERGIES), np.arange(size))
    index = np.minimum(position.astype(int), size - 2)
    weights = np.column_stack([index + 1 - position, position - index]).ravel()
    rows = np.column_stack([index, index + 1]).ravel()
    return sparse.csc_array((weights, rows, 2 * np.arange(size**2 + 1)), (size, size**2))
