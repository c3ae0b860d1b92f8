"""The clock by which a given fraction of the blocks has blown up, down to fractions of 1e-100.

A standard normal block is R·x, with x uniform on the unit sphere and R of law χ. It blows up at
B(x)/R, so the fraction is P(T) = E[Q(B(x)/T)], where Q is the survival function of χ.

For small T that mean depends on directions which no uniform sample contains. Sequential Monte Carlo
(Del Moral, Doucet and Jasra 2006) finds them: T decreases in small steps, a population of
directions is weighted by the change in Q, and the mean weight is the change in P. Whenever the
effective sample size has halved, the population is resampled and updated by Metropolis moves whose
stationary density is proportional to Q.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc, ndtr, ndtri

from flowsim.wide.blocks import Kind, compute_norms, draw_blocks, integrate_blocks, orient_blocks

# With this population size and number of moves, other seeds change a clock by under 1%.
_POPULATION_SIZE = 800
_METROPOLIS_MOVE_COUNT = 8
_CLOCK_RATIO = 0.98  # of T from one level to the next
# The least fractions of the two tables. Most widths need only the first, which is cheaper.
_TABLE_MIN_FRACTIONS = (1e-16, 1e-108)
_TARGET_ACCEPTANCE_RATE = 0.3  # near the optimum for a random walk in many dimensions


def compute_clock(kind: Kind, fraction: float) -> float:
    """Return T with P(T) = `fraction`, which is at most ½, for a class of `kind`."""
    fraction = max(fraction, _TABLE_MIN_FRACTIONS[-1])
    min_fraction = next(least for least in _TABLE_MIN_FRACTIONS if least <= fraction)
    clocks, fractions = _build_table(kind, min_fraction)
    # For a normal tail 1/T is linear in the normal quantile of P.
    return 1 / float(np.interp(-ndtri(fraction), -ndtri(fractions), 1 / clocks))


def compute_blow_up_fraction(kind: Kind, clock: np.ndarray) -> np.ndarray:
    """Return P(`clock`), of the same shape, for a class of `kind`; between 1e-108 and about ½."""
    for min_fraction in _TABLE_MIN_FRACTIONS:
        clocks, fractions = _build_table(kind, min_fraction)
        if clocks[-1] <= clock.min():
            break
    return ndtr(-np.interp(1 / (clock + 1e-300), 1 / clocks, -ndtri(fractions)))


@cache
def _build_table(kind: Kind, min_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return decreasing clocks and their fractions. A longer table extends a shorter one."""
    random = np.random.RandomState(0)
    population = Population(kind, random, partial(draw_blocks, kind, random=random))
    rows = []
    for level in population.iterate_levels():
        rows.append((level.clock, level.fraction))
        if level.fraction <= min_fraction:
            break
    clocks, fractions = np.transpose(rows)
    return clocks, fractions


class Level(NamedTuple):
    """One step of the sequential Monte Carlo method."""

    coarse_clock: float  # T by the population's coarse values of B
    clock: float
    fraction: float  # P(T)


class Population:
    """Directions of blocks, drawn with the probability density `_density`, and their coarse B."""

    def __init__(
        self,
        kind: Kind,
        random: np.random.RandomState,
        draw_normal: Callable[[int], np.ndarray],
        is_oriented: bool = False,
    ) -> None:
        """`draw_normal(count)` returns standard normal blocks (3, d, d, count) of `kind`.

        If `is_oriented`, the population is of blocks with Ω ≥ 0, and P is a fraction of those.
        """
        self._kind = kind
        self._random = random
        self._draw_normal = draw_normal
        self._is_oriented = is_oriented
        self._proposal_scale = 0.5
        # B of a large block varies little, so a smaller population suffices.
        self._size = min(_POPULATION_SIZE, max(32, 50_000 // kind.degrees_of_freedom))
        self._blocks = self._project_blocks(draw_normal(32 * self._size))
        self._blow_up_times = self._estimate_blow_up_times(self._blocks)
        self._density = np.ones_like(self._blow_up_times)
        self._calibrate_clock()

    def iterate_levels(self) -> Iterator[Level]:
        """Yield levels of decreasing T without end, and update the population between them."""
        typical_norm = math.sqrt(self._kind.degrees_of_freedom - 1)
        coarse_clock = 1.1 * float(np.median(self._blow_up_times)) / typical_norm
        normaliser = 1.0
        while True:
            weights = self._compute_survival(self._blow_up_times, coarse_clock) / self._density
            yield Level(coarse_clock, coarse_clock * self._correction, normaliser * weights.mean())
            probabilities = weights / weights.sum()
            if probabilities @ probabilities > 2 / len(probabilities):
                normaliser *= weights.mean()
                self._resample_blocks(probabilities, coarse_clock)
            coarse_clock *= _CLOCK_RATIO

    def draw_directions(self, level: Level, count: int) -> np.ndarray:
        """Draw the directions (3, d, d, `count`) of blocks that blow up at the current `level`."""
        radii = self._blow_up_times / level.coarse_clock
        log_weights = self._kind.degrees_of_freedom * np.log(radii) - radii**2 / 2
        log_weights -= np.log(self._density)
        weights = np.exp(log_weights - log_weights.max())
        # Systematic resampling repeats a direction only if its weight requires that.
        points = (np.arange(count) + self._random.random_sample()) / count * weights.sum()
        return self._blocks[..., self._random.permutation(np.cumsum(weights).searchsorted(points))]

    def _project_blocks(self, blocks: np.ndarray) -> np.ndarray:
        directions = blocks / compute_norms(blocks)
        return orient_blocks(directions) if self._is_oriented else directions

    def _compute_survival(self, blow_up_times: np.ndarray, clock: float) -> np.ndarray:
        return gammaincc(self._kind.degrees_of_freedom / 2, (blow_up_times / clock) ** 2 / 2)

    def _resample_blocks(self, probabilities: np.ndarray, clock: float) -> None:
        """Resample, then make Metropolis moves for the density Q(B/`clock`)."""
        index = self._random.choice(len(probabilities), self._size, p=probabilities)
        self._blocks = self._blocks[..., index]
        self._blow_up_times = self._blow_up_times[index]
        self._density = self._compute_survival(self._blow_up_times, clock)
        for _ in range(_METROPOLIS_MOVE_COUNT):
            scale = self._proposal_scale / math.sqrt(self._kind.degrees_of_freedom)
            proposal = self._project_blocks(self._blocks + scale * self._draw_normal(self._size))
            blow_up_times = self._estimate_blow_up_times(proposal)
            density = self._compute_survival(blow_up_times, clock)
            is_accepted = self._random.random_sample(self._size) * self._density < density
            self._blocks = np.where(is_accepted, proposal, self._blocks)
            self._blow_up_times[is_accepted] = blow_up_times[is_accepted]
            self._density[is_accepted] = density[is_accepted]
            factor = math.exp(is_accepted.mean() - _TARGET_ACCEPTANCE_RATE)
            self._proposal_scale = min(2, self._proposal_scale * factor)
        self._calibrate_clock()

    def _estimate_blow_up_times(self, blocks: np.ndarray) -> np.ndarray:
        """Compute B in a few long steps. It is about 1% too large, by nearly a constant factor."""
        step_count = 2 + round(math.sqrt(self._kind.dimension))
        return integrate_blocks(blocks, 1.5, step_count).blow_up_times

    def _calibrate_clock(self) -> None:
        accurate = integrate_blocks(self._blocks[..., :16]).blow_up_times
        self._correction = float(np.median(accurate / self._blow_up_times[:16]))
