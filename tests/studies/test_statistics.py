"""Intervals against SciPy's, and their coverage on data with a known mean."""

import numpy as np
import pytest
from scipy import stats

from flowsim.studies import statistics

TRIALS = 4000
MIN_COVERAGE = 0.95 - 3 * (0.05 * 0.95 / TRIALS) ** 0.5  # minus three standard errors


def compute_coverage(interval, truth):
    return np.mean((interval.low <= truth) & (truth <= interval.high))


def test_mean_and_proportion_intervals_match_scipy():
    sample = np.random.default_rng(0).normal(size=7)
    expected = stats.ttest_1samp(sample, 0).confidence_interval()
    assert statistics.compute_mean_interval(sample)[1:] == pytest.approx(expected)
    for count in (0, 1, 12, 30):
        expected = stats.binomtest(count, 30).proportion_ci()
        assert statistics.compute_proportion_interval(count, 30)[1:] == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "width"), [(2, 64), (4, 4096), (16, 64), (100, 2)])
@pytest.mark.parametrize("mean", [0.0005, 0.02, 0.4, 0.999])
def test_fractions_of_independent_neurons_are_covered(seeds, width, mean):
    sample = np.random.default_rng(1).binomial(width, mean, (seeds, TRIALS)) / width
    assert (
        compute_coverage(statistics.compute_fraction_interval(sample, width), mean) >= MIN_COVERAGE
    )


@pytest.mark.parametrize("seeds", [4, 16, 64])
def test_dependent_neurons_are_covered_where_pooling_them_fails(seeds):
    rng = np.random.default_rng(2)
    width = 1024
    counts = rng.binomial(width, rng.beta(20, 30, (seeds, TRIALS)))
    assert (
        MIN_COVERAGE
        <= compute_coverage(statistics.compute_fraction_interval(counts / width, width), 0.4)
        < 0.97
    )
    assert (
        compute_coverage(
            statistics.compute_proportion_interval(counts.sum(axis=0), seeds * width), 0.4
        )
        < 0.5
    )


def test_small_samples_give_wide_intervals():
    assert statistics.compute_fraction_interval([0.3], 10) == (0.3, 0, 1)
    assert statistics.compute_mean_interval([0.3]) == (0.3, -np.inf, np.inf)
    assert np.isnan(statistics.compute_mean_interval([])).all()
    for value in (0, 0.5, 1):
        mean, low, high = statistics.compute_fraction_interval([value] * 8, 64)
        assert low <= mean == value <= high and high - low > 3 / (8 * 64)


@pytest.mark.parametrize("hidden", [0, 1])
def test_bounds_and_unknown_seeds_cover_the_worst_case(hidden):
    """Every run has the same bias, and two seeds in ten have an unobserved extreme value."""
    true = np.random.default_rng(3).binomial(256, 0.4, (8, TRIALS)) / 256
    observed = true + (0.1 if hidden == 0 else -0.1)
    sample = np.stack([observed, observed - 0.1, observed + 0.1], axis=1)
    bounded = statistics.compute_bounded_fraction(sample, 256, unknown=2)
    assert compute_coverage(bounded.interval, 0.8 * 0.4 + 0.2 * hidden) >= MIN_COVERAGE


@pytest.mark.parametrize("exponent", [-0.5, 0])
def test_the_spread_and_its_exponent_are_covered(exponent):
    rng = np.random.default_rng(5)
    widths = [64, 256, 1024, 4096]
    seeds = [16, 16, 8, 4]
    variances = np.array(
        [
            rng.normal(0, width**exponent, (count, TRIALS)).var(axis=0, ddof=1)
            for width, count in zip(widths, seeds, strict=True)
        ]
    )
    assert (
        compute_coverage(statistics.compute_spread_interval(variances[-1], 4), 4096**exponent)
        >= MIN_COVERAGE
    )
    fits = [
        statistics.fit_spread_exponent(widths, trial_variances, seeds)
        for trial_variances in variances.T
    ]
    fits = statistics.Interval(*np.transpose(fits))
    assert compute_coverage(fits, exponent) >= MIN_COVERAGE
    assert fits.mean.mean() == pytest.approx(exponent, abs=0.01)
