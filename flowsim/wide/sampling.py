"""A few thousand weighted neurons that represent a random network of any width.

Neurons come in *pairs* that differ in the sign of w, so the logits start at zero. A pair's blow-up
time in a class is that of the member whose block has Ω ≥ 0.

A neuron's blocks are independent, and the few that blow up first determine the flow. So for each
class the earliest ranks are drawn individually, as order statistics of the blow-up time. Later
ranks form strata whose size is proportional to the rank, with one pair each. These are the *rare*
pairs. *Ordinary* pairs, in which no block is that early, represent the rest of the width. Finally
`balancing` cancels the sampling noise in the logits. The wide model only selects the neurons; they
then follow the full equations.

Rare pairs are stored in order of rank, and ordinary ones in order of predicted purity, so that
`measures.sampling` can estimate the variance from the differences of adjacent pairs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from flowsim.groups import Group
from flowsim.measures.sampling import POOL_FACTOR, compute_min_sample_size
from flowsim.support.errors import InputError
from flowsim.wide import blocks
from flowsim.wide.balancing import balance_pairs, translate_neurons
from flowsim.wide.clocks import Population, compute_clock
from flowsim.wide.growing import GROWING_PER_MULTIPLICATION

# The fraction of the network's pairs that are rare, in all classes together. Under 0.1% are then
# rare in two classes, and the sample has none of those.
_RARE_FRACTION = 0.04
_RARE_SAMPLE_FRACTION = 0.45  # the largest fraction of the sample that the rare pairs take
# The logits are balanced at this fraction of the final clocks. Later the individually drawn neurons
# dominate the logits, and absorb the noise. From 0.85 to 0.92 the bias is the same.
_BALANCING_CLOCK_FRACTION = 0.88
_MAX_BLOW_UP_FRACTION = 0.01  # limits the predicted clocks of a narrow network


class WeightedSample(NamedTuple):
    """What `draw_sample` returns."""

    weights: np.ndarray  # (3, size, n), standard normal
    counts: np.ndarray  # (size,), summing to the width
    imbalance: np.ndarray  # (classes,), as `balance_pairs` returns it


def draw_sample(
    group: Group, width: int, size: int, random: np.random.RandomState
) -> WeightedSample:
    """Draw from `random` an even number `size` of neurons that represent `width` on `group`."""
    if size < (min_size := compute_min_sample_size(group.order)):
        remedy = f"use sample {min_size} or more" if min_size < width else "leave sample out"
        raise InputError(
            f"sample {size} is too small for {group.name}: a group of order {group.order} needs "
            f"{min_size:,} neurons, or ν is biased low; {remedy}"
        )
    pair_count = width // 2
    samplers = [_ClassSampler(group, index, width, random) for index in range(len(group.ranks))]
    strata = _allocate_strata(blocks.get_kinds(group), pair_count, size // 2)
    rare_blocks = [
        sampler.draw_rare(_draw_ranks(edges, random) / pair_count, edges[-1] / pair_count)
        for sampler, edges in zip(samplers, strata, strict=True)
    ]
    rare_counts = [np.diff(edges) for edges in strata]
    ordinary_size = size // 2 - sum(map(len, rare_counts))
    ordinary_width = pair_count - sum(int(edges[-1]) for edges in strata)
    ordinary_edges = [k * ordinary_width // ordinary_size for k in range(ordinary_size + 1)]
    counts = np.concatenate([*rare_counts, np.diff(ordinary_edges)]).astype(np.int64)
    ordinary_blocks = _draw_stratified_blocks(samplers, ordinary_size, random)

    means = random.standard_normal((3, size // 2, 1)) / math.sqrt(group.order)
    weights = np.repeat(means, group.order, axis=2)
    for sampler, ordinary in zip(samplers, ordinary_blocks, strict=True):
        segments = [
            rare if owner is sampler else sampler.draw_ordinary(rare.shape[-1])
            for owner, rare in zip(samplers, rare_blocks, strict=True)
        ]
        weights += sampler.convert_to_weights(np.concatenate([*segments, ordinary], axis=-1))
    # Directions from one population can repeat. Random translations make such neurons distinct.
    weights = translate_neurons(weights, random.randint(group.order, size=(3, size // 2)), group)
    pairs = np.stack([weights, weights * [[[1]], [[1]], [[-1]]]], axis=2)
    pairs, imbalance = balance_pairs(
        pairs, _predict_weights(pairs, samplers, group), counts, group, random
    )
    counts = np.repeat(counts, 2)
    counts[-1] += width % 2
    return WeightedSample(pairs.reshape(3, size, -1), counts, imbalance)


def _allocate_strata(kinds: list[blocks.Kind], pair_count: int, size: int) -> list[np.ndarray]:
    """Return the edges of each class's strata of ranks, for a sample of `size` pairs."""
    # A class with more growing neurons gets more strata for each factor e of rank.
    proportions = np.sqrt([kind.multiplication_count for kind in kinds])
    proportions /= proportions.sum()
    density = _RARE_SAMPLE_FRACTION * size
    while True:
        strata = [_build_edges(pair_count * _RARE_FRACTION * p, density * p) for p in proportions]
        if sum(len(edges) - 1 for edges in strata) <= _RARE_SAMPLE_FRACTION * size or density < 1:
            return strata
        density *= 0.95


def _build_edges(last_rank: float, density: float) -> np.ndarray:
    """Return integer edges from 0 to about `last_rank`, rank/`density` but at least 1 apart."""
    edges = [0]
    while edges[-1] < max(1, last_rank):
        edges.append(edges[-1] + max(1, int(edges[-1] / density)))
    return np.array(edges)


def _draw_ranks(edges: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Draw a Poisson process's point for each stratum of size 1, and a uniform one in the rest."""
    sizes = np.diff(edges)
    ends = np.cumsum(random.gamma(sizes))
    ends *= np.interp(edges[1:], [edges[-1] / 2, edges[-1]], [1, edges[-1] / ends[-1]])
    return np.sort(ends - (sizes > 1) * sizes * random.random_sample(len(sizes))).clip(1e-3)


def _draw_stratified_blocks(
    samplers: list["_ClassSampler"], count: int, random: np.random.RandomState
) -> list[np.ndarray]:
    """Draw each class's blocks of `count` ordinary pairs, stratified by predicted purity.

    A larger pool is sorted by class and then by the largest share of the pair's purer member.
    Short runs of that order are sorted again, in alternate directions, by the other member's.
    """
    pools = [sampler.draw_ordinary(POOL_FACTOR * count) for sampler in samplers]
    norms = [
        [blocks.compute_norms(blocks.advance_blocks(x, sampler.final_clock)) for x in (pool, -pool)]
        for sampler, pool in zip(samplers, pools, strict=True)
    ]
    energies = np.square(norms)  # class, member, pair
    shares = energies / energies.sum(axis=0)
    lower, upper = np.sort(shares.max(axis=0), axis=0)
    ranks = np.argsort(np.argsort(shares.max(axis=1).argmax(axis=0) + upper))
    bins = ranks // (POOL_FACTOR * math.isqrt(count // 4 + 1))
    order = np.lexsort((np.where(bins % 2, lower, -lower), bins))
    index = order[POOL_FACTOR * np.arange(count) + random.randint(POOL_FACTOR, size=count)]
    return [pool[..., index] for pool in pools]


def _predict_weights(
    pairs: np.ndarray, samplers: list["_ClassSampler"], group: Group
) -> np.ndarray:
    """Return the weights that the blocks' flow gives `pairs` (3, pairs, 2, n), for balancing."""
    initial = pairs.reshape(3, -1, group.order)
    predicted = initial.copy()
    for sampler, start in zip(samplers, blocks.compute_blocks(initial, group), strict=True):
        end = blocks.advance_blocks(start, _BALANCING_CLOCK_FRACTION * sampler.final_clock)
        predicted += sampler.convert_to_weights(end - start)
    return predicted.reshape(pairs.shape)


class _ClassSampler:
    """Draws the blocks (3, d, d, count) of one class. `draw_rare` must be called first."""

    def __init__(self, group: Group, index: int, width: int, random: np.random.RandomState) -> None:
        self._random = random
        self._kind = blocks.get_kinds(group)[index]
        first_row = int(group.ranks[:index].sum())
        self._basis = group.basis[first_row : first_row + group.ranks[index]]
        # The blocks (d, d, rank) of that basis, which is orthonormal.
        basis_blocks = blocks.compute_blocks(np.array([self._basis] * 3), group)
        self._basis_blocks = list(basis_blocks)[index][0]
        self._max_rare_time = 0.0
        fraction = GROWING_PER_MULTIPLICATION * self._kind.multiplication_count / width
        self.final_clock = compute_clock(self._kind, min(fraction, _MAX_BLOW_UP_FRACTION))

    def convert_to_weights(self, class_blocks: np.ndarray) -> np.ndarray:
        """Return the weights (3, count, n) in this class whose blocks are `class_blocks`."""
        coefficients = np.einsum("ijr,vijn->vnr", self._basis_blocks.conj(), class_blocks)
        return coefficients.real @ self._basis

    def draw_ordinary(self, count: int) -> np.ndarray:
        """Draw `count` blocks of pairs that are not rare in this class, by rejection."""
        drawn = self._draw_normal(count)
        rejected = np.arange(count)
        while len(rejected := rejected[self._is_rare(drawn[..., rejected])]):
            drawn[..., rejected] = self._draw_normal(len(rejected))
        return drawn

    def draw_rare(self, fractions: np.ndarray, max_fraction: float) -> np.ndarray:
        """Draw a block at each of the increasing quantiles `fractions` of the blow-up time.

        Pairs count as rare up to the quantile `max_fraction`.
        """
        batches = list(self._draw_at_quantiles(np.append(fractions, max_fraction)[::-1]))
        directions = np.concatenate([batch[0] for batch in batches], axis=-1)[..., ::-1]
        times = np.concatenate([batch[1] for batch in batches])[::-1]
        self._max_rare_time = times[-1]
        return (directions * blocks.integrate_blocks(directions).blow_up_times / times)[..., :-1]

    def _draw_normal(self, count: int) -> np.ndarray:
        return self._basis_blocks @ self._random.standard_normal((3, 1, len(self._basis), count))

    def _is_rare(self, candidates: np.ndarray) -> np.ndarray:
        thresholds = blocks.compute_norms(candidates) * self._max_rare_time
        is_rare = thresholds > self._kind.min_blow_up_time
        if is_rare.any():
            oriented = blocks.orient_blocks(candidates[..., is_rare])
            times = blocks.integrate_blocks(oriented, 0.8, 10).blow_up_times  # to 0.1%
            is_rare[is_rare] = times < thresholds[is_rare]
        return is_rare

    def _draw_at_quantiles(self, fractions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of unit blocks and their blow-up times, for decreasing `fractions`."""
        population = Population(self._kind, self._random, self._draw_normal, is_oriented=True)
        levels = population.iterate_levels()
        previous = next(levels)
        while len(fractions):
            level = next(levels)
            if count := int((fractions >= level.fraction).sum()):
                inverse_times = np.interp(
                    -ndtri(fractions[:count]),
                    -ndtri([previous.fraction, level.fraction]),
                    [1 / previous.clock, 1 / level.clock],
                )
                yield population.draw_directions(level, count), 1 / inverse_times
                fractions = fractions[count:]
            previous = level
