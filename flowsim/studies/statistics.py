"""Confidence intervals over seeds. The neurons of one network are not independent; its seeds are.

Samples have the seeds on their first axis, and further axes are broadcast. Each interval is
two-sided, with confidence level 1 − `alpha`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, chdtri, digamma, ndtri, polygamma, stdtrit

from flowsim.support.randomness import make_generator

ALPHA = 0.05
_MONTE_CARLO_DRAWS = 9999  # so the smallest p-value is 1e-4


class Interval(NamedTuple):
    """An estimate and its limits: numbers, or arrays of one shape."""

    mean: Any
    low: Any
    high: Any


class BoundedMean(NamedTuple):
    """A mean of values that are each known only within bounds.

    `floor` and `ceiling` are the means of the bounds, and `interval` adds their sampling error.
    """

    interval: Interval
    floor: Any
    ceiling: Any


def compute_mean_interval(sample: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Return Student's interval for the mean of `sample` (seeds, ...).

    One seed gives (−∞, ∞), and none gives NaN.
    """
    values = np.asarray(sample, float)
    if len(values) == 0:
        return Interval(*np.full((3, *values.shape[1:]), np.nan))
    mean = values.mean(axis=0)
    half_width = np.inf
    if len(values) > 1:
        critical_t = compute_critical_t(len(values) - 1, alpha)
        half_width = critical_t * values.std(axis=0, ddof=1) / len(values) ** 0.5
    return Interval(mean, mean - half_width, mean + half_width)


def compute_proportion_interval(
    successes: ArrayLike, trials: ArrayLike, alpha: float = ALPHA
) -> Interval:
    """Return the Clopper–Pearson interval for a probability, from `successes` in `trials`."""
    success_count, trial_count = np.broadcast_arrays(
        np.asarray(successes, float), np.asarray(trials, float)
    )
    failure_count = trial_count - success_count
    low = np.where(success_count > 0, betaincinv(success_count, failure_count + 1, alpha / 2), 0.0)
    high = np.where(
        failure_count > 0, betaincinv(success_count + 1, failure_count, 1 - alpha / 2), 1.0
    )
    return Interval(
        (success_count / np.where(trial_count > 0, trial_count, np.nan))[()], low[()], high[()]
    )


def compute_fraction_interval(sample: ArrayLike, width: float, alpha: float = ALPHA) -> Interval:
    """Return an interval for the mean of `sample` (seeds, ...), fractions of `width` neurons.

    The neurons need not be independent.

    It is Korn and Graubard's interval for cluster samples: Clopper–Pearson's at the effective size
    p(1 − p)/se², where se is the standard error over seeds. That size is capped at the number of
    neurons, so that equal counts do not imply certainty, and scaled by (z/t)² for few seeds.
    One seed gives [0, 1].
    """
    values = np.asarray(sample, float)
    seed_count = len(values)
    mean = compute_mean_interval(values).mean
    if seed_count < 2:
        return Interval(mean, mean * 0, mean * 0 + 1)
    bernoulli_variance = mean * (1 - mean)
    neuron_count = seed_count * width
    variance = values.var(axis=0, ddof=1) / seed_count
    variance = np.maximum(variance, bernoulli_variance / neuron_count)
    size = bernoulli_variance / np.where(variance > 0, variance, 1)
    size = np.where(bernoulli_variance > 0, size, neuron_count)
    ratio = compute_critical_t(neuron_count - 1, alpha) / compute_critical_t(seed_count - 1, alpha)
    size = size * ratio**2
    return Interval(mean, *compute_proportion_interval(np.clip(mean, 0, 1) * size, size, alpha)[1:])


def compute_bounded_fraction(
    sample: np.ndarray, width: int, unknown: int = 0, alpha: float = ALPHA, pooled: bool = False
) -> BoundedMean:
    """Return the mean of `sample` (seeds, 3, ...): fractions of `width` neurons, with bounds.

    The second axis has the value, the lower bound and the upper bound.
    `unknown` further seeds gave no value, so each of them counts as anything from 0 to 1.
    `pooled` is for neurons that are known to be independent.
    """
    if len(sample) == 0:
        zero = np.zeros(sample.shape[2:])
        return BoundedMean(Interval(zero + np.nan, zero, zero + 1), zero, zero + 1)
    means, lows, highs = (
        compute_proportion_interval(np.rint(sample.sum(axis=0) * width), len(sample) * width, alpha)
        if pooled
        else compute_fraction_interval(sample, width, alpha)
    )
    known = len(sample) / (len(sample) + unknown)
    interval = Interval(means[0], known * lows[1], 1 - known * (1 - highs[2]))
    return BoundedMean(interval, known * means[1], 1 - known * (1 - means[2]))


def compute_spread_interval(variance: ArrayLike, seeds: int, alpha: float = ALPHA) -> Interval:
    """Return the χ² interval for a standard deviation, from the `variance` of `seeds` ≥ 2."""
    factors = (1, *((seeds - 1) / chdtri(seeds - 1, tail) for tail in (alpha / 2, 1 - alpha / 2)))
    return Interval(*(np.sqrt(np.multiply(variance, factor)) for factor in factors))


def fit_spread_exponent(
    widths: ArrayLike, variances: ArrayLike, seeds: ArrayLike, alpha: float = ALPHA
) -> Interval:
    """Fit the exponent p in standard deviation ∝ width^p.

    Each of two or more `widths` has an entry in `variances`, which is positive, and in `seeds`.
    For normal samples ln s² has bias ψ(k) − ln k and variance ψ′(k), with k = (seeds − 1)/2. The
    line is fitted with those weights, and its error grows by any excess scatter about it.
    """
    x = np.log(widths)
    k = (np.asarray(seeds) - 1) / 2
    y = (np.log(variances) - digamma(k) + np.log(k)) / 2
    weights = 4 / polygamma(1, k)
    x = x - np.average(x, weights=weights)
    y = y - np.average(y, weights=weights)
    slope = weights @ (x * y) / (weights @ x**2)
    scatter = weights @ (y - slope * x) ** 2 / max(len(x) - 2, 1)
    half_width = ndtri(1 - alpha / 2) * np.sqrt(max(scatter, 1) / (weights @ x**2))
    return Interval(slope, slope - half_width, slope + half_width)


def compute_multinomial_p_value(counts: ArrayLike, probabilities: ArrayLike) -> float:
    """Return the p-value of `counts` (categories,) under `probabilities` (categories,).

    It is the Monte Carlo probability, with a fixed seed, of a Pearson's χ² at least as large.
    Unlike the χ² distribution, that is valid for small expected counts.
    """
    observed = np.asarray(counts)
    probabilities = np.asarray(probabilities, float)
    draws = make_generator(0).multinomial(observed.sum(), probabilities, _MONTE_CARLO_DRAWS)
    # χ² rises with Σ count² / probability. The factor keeps rounding from breaking ties.
    threshold = (1 - 1e-12) * np.square(observed) @ (1 / probabilities)
    is_as_large = np.square(draws) @ (1 / probabilities) >= threshold
    return (1 + int(is_as_large.sum())) / (1 + _MONTE_CARLO_DRAWS)


def compute_critical_t(degrees_of_freedom: ArrayLike, alpha: float) -> Any:
    """Return the two-sided critical value of Student's t at level `alpha`."""
    return stdtrit(degrees_of_freedom, 1 - alpha / 2)
