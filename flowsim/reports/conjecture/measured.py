"""Tests of each clause of the conjecture at the measured widths, without the wide model.

A clause holds only if every one of its tests passes at 95%, which needs no correction for their
number. It fails if one test rejects it at the stricter level `alpha`. A finding prints the interval
that decided it, with its level. An undecided finding prints the interval at `alpha`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowsim.reports.conjecture.samples import Sample, Series, predict_by_dimension
from flowsim.studies.statistics import ALPHA, Interval, compute_spread_interval, fit_spread_exponent

HOLDS = "holds"
FAILS = "fails"
UNDECIDED = "undecided"
_MAX_DISCREPANCY = 0.05  # an equality holds if its discrepancy is shown to be below this
_MIN_DISCREPANCY = 0.01  # an equality fails if its discrepancy is shown to be above this
_MAX_EXPONENT = -0.1  # a spread that falls more slowly than this power of m does not concentrate
_MIN_RUN_COUNT = 10  # to show that the limit in t exists

Family = Sequence[Series]  # series that differ only in τ


class Finding(NamedTuple):
    """A verdict on one clause, and the evidence for it as text."""

    verdict: str
    evidence: str


def select_weakest(findings: Sequence[Finding]) -> Finding:
    """Return the first of `findings` that fails, or else the first undecided, or else the first."""
    order = {"contradicted": 0, FAILS: 0, UNDECIDED: 1}
    return min(findings, key=lambda finding: order.get(finding.verdict, 2))


def apply_at_each_tau(rule: Callable[[Series], Finding]) -> Callable[[Family], Finding]:
    """Extend `rule` to a family: the weakest finding over τ, and among equals the largest τ."""

    def apply(series: Series) -> Finding:
        verdict, evidence = rule(series)
        return Finding(verdict, f"τ = {_get_tau(series):g}: {evidence}")

    return lambda family: select_weakest(
        [apply(s) for s in sorted(family, key=_get_tau, reverse=True)]
    )


def apply_at_greatest_width(
    rule: Callable[[Sample, float], Finding], alpha: float
) -> Callable[[Family], Finding]:
    """Extend `rule(sample, alpha)` to a family, at the greatest width with two complete runs."""

    def apply(series: Series) -> Finding:
        if not (usable := [sample for sample in series if sample.run_count > 1]):
            return Finding(UNDECIDED, "needs two finished seeds")
        verdict, evidence = rule(usable[-1], alpha)
        return Finding(verdict, f"at m = {usable[-1].width:,.7g}, {evidence}")

    return apply_at_each_tau(apply)


def _decide_verdict(test: Callable[[float], tuple[Any, Any, str]], alpha: float) -> Finding:
    """Decide a clause by `test(level)`, which returns (fails, holds, evidence)."""
    (fails, _, strict_evidence) = test(alpha)
    (_, holds, usual_evidence) = test(ALPHA)
    if holds and not fails:
        return Finding(HOLDS, f"{usual_evidence} ({1 - ALPHA:.0%} confidence)")
    return Finding(
        FAILS if fails else UNDECIDED, f"{strict_evidence} ({100 * (1 - alpha):.4g}% confidence)"
    )


def _get_tau(series: Series) -> float:
    return series[0].cell.settings["tau"]


def _format_interval(interval: Interval, index: Any = ()) -> str:
    low, high = (np.clip(limit, 0, 1)[index] for limit in interval[1:])
    return " to ".join(
        f"{limit:.1g}" if 1e-9 < limit < 1e-3 else f"{limit:.3f}" for limit in (low, high)
    )


def _compute_unresolved_fraction(sample: Sample) -> float:
    """Compute the largest mean gap, over the classes, between the runs' bounds on ν."""
    estimate = sample.estimate_mean(sample.get_multiplicities())
    return float(np.max(estimate.ceiling - estimate.floor))


def check_time_limit(family: Family) -> Finding:
    """Check that the runs of `family` reach t = ∞. No finite run refutes that, so none fails."""
    sampled_count = sum(
        s.run_count + s.incomplete_count for series in family for s in series if s.is_sampled
    )
    family = [
        unsampled for series in family if (unsampled := [s for s in series if not s.is_sampled])
    ]
    if not family:
        return Finding(UNDECIDED, f"needs runs without `sample`; all {sampled_count:,} have it")
    samples = [sample for series in family for sample in series]
    complete_count = sum(sample.run_count for sample in samples)
    incomplete_count = sum(sample.incomplete_count for sample in samples)
    qualifier = " without `sample`" if sampled_count else ""
    evidence = (
        f"{complete_count:,} of {complete_count + incomplete_count:,} runs{qualifier} reached it"
    )
    if incomplete_count:
        return Finding(UNDECIDED, evidence)
    if complete_count < _MIN_RUN_COUNT:
        return Finding(UNDECIDED, f"{evidence}; needs {_MIN_RUN_COUNT} runs")
    unresolved = max(_compute_unresolved_fraction(series[-1]) for series in family)
    evidence += f"; at the greatest width ν is known to {unresolved:.3f}"
    if unresolved > _MAX_DISCREPANCY:
        return Finding(UNDECIDED, f"{evidence}; needs {_MAX_DISCREPANCY}")
    return Finding(HOLDS, evidence)


def compute_total_variance(sample: Sample) -> float:
    """Sum the variance of ν over the classes of `sample`. It is exactly 0 if all seeds agree."""
    counts = np.rint(sample.get_multiplicities()[:, 0] * sample.width)
    return counts.var(axis=0, ddof=1).sum() / sample.width**2


def select_with_spread(series: Series) -> Series:
    """Select the samples of `series` without weighted neurons whose seeds give different ν."""
    return [
        s for s in series if s.run_count > 1 and compute_total_variance(s) > 0 and not s.is_sampled
    ]


def check_concentration(series: Series, alpha: float) -> Finding:
    """Check at level `alpha` that the spread of ν over seeds falls with the width in `series`."""
    if any(sample.incomplete_count for sample in series if not sample.is_sampled):
        return Finding(UNDECIDED, "some runs did not reach the limit")
    varied = select_with_spread(series)
    if len(varied) < 3 or varied[-1].width < 4 * varied[0].width:
        qualifier = " without `sample`" if any(sample.is_sampled for sample in series) else ""
        return Finding(
            UNDECIDED, f"needs three widths{qualifier} over a factor of 4, at which seeds differ"
        )
    widths, variances, seeds = zip(
        *((s.width, compute_total_variance(s), s.run_count) for s in varied), strict=True
    )
    widest = varied[-1]
    unresolved = _compute_unresolved_fraction(varied[-1])

    def test(level: float) -> tuple[bool, bool, str]:
        exponent = fit_spread_exponent(widths, variances, seeds, level)
        _, low, high = compute_spread_interval(variances[-1], widest.run_count, level)
        # Independent neurons alone can give a spread of up to m^(−1/2).
        expected_spread = max(_MIN_DISCREPANCY, widest.width**-0.5) + unresolved
        return (
            exponent.low > _MAX_EXPONENT and low > expected_spread,
            exponent.high < 0 and max(high, unresolved) <= _MAX_DISCREPANCY,
            f"spread ∝ m^({exponent.low:.2f} to {exponent.high:.2f}); at m = {widest.width:,} "
            f"it is {low:.3f} to {high:.3f}, and the bounds leave {unresolved:.3f} open",
        )

    return _decide_verdict(test, alpha)


def _check_vanishing(
    sample: Sample, fractions: np.ndarray, alpha: float, description: str
) -> Finding:
    def test(level: float) -> tuple[bool, bool, str]:
        interval = sample.estimate_mean(fractions, level).interval
        return (
            interval.low > _MIN_DISCREPANCY,
            interval.high <= _MAX_DISCREPANCY,
            f"{_format_interval(interval)} of the neurons {description}",
        )

    return _decide_verdict(test, alpha)


def check_sum_to_one(sample: Sample, alpha: float) -> Finding:
    """Check at level `alpha` that the uncommitted fraction of `sample` vanishes."""
    return _check_vanishing(sample, sample.get_uncommitted(), alpha, "never commit")


def check_delta_independence(sample: Sample, alpha: float) -> Finding:
    """Check at level `alpha` that the total ν of `sample` does not depend on δ.

    Each class's ν grows with δ, so it is constant exactly if the total is.
    """
    strictest, *_, loosest = sample.thresholds.deltas
    description = f"are pure at δ = {loosest:g} but not at {strictest:g}"
    return _check_vanishing(sample, sample.get_between_thresholds(), alpha, description)


def check_tau_independence(family: Family, alpha: float) -> Finding:
    """Check at level `alpha` that ν agrees across `family`, at the greatest common width."""
    by_width = [
        {sample.width: sample for sample in series if sample.run_count > 1} for series in family
    ]
    if len(family) < 2 or not (common := set.intersection(*map(set, by_width))):
        return Finding(UNDECIDED, "needs two values of τ, with two finished seeds at one width")
    samples = [samples_by_width[max(common)] for samples_by_width in by_width]

    def test(level: float) -> tuple[bool, bool, str]:
        intervals = [
            sample.estimate_mean(sample.get_multiplicities(), level).interval for sample in samples
        ]
        _, lows, highs = np.swapaxes(intervals, 0, 1)
        gaps = lows.max(axis=0) - highs.min(axis=0)
        ranges = highs.max(axis=0) - lows.min(axis=0)
        index = gaps.argmax() if gaps.max() > _MIN_DISCREPANCY else ranges.argmax()
        parts = [
            f"{_format_interval(interval, index)} at τ = {_get_tau([s]):g}"
            for interval, s in zip(intervals, samples, strict=True)
        ]
        evidence = f"at m = {max(common):,.7g}, {samples[0].group.class_names[index]} gets "
        return (
            gaps.max() > _MIN_DISCREPANCY,
            ranges.max() <= _MAX_DISCREPANCY,
            evidence + ", ".join(parts),
        )

    return _decide_verdict(test, alpha)


def check_positivity(sample: Sample, alpha: float) -> Finding:
    """Check that every class gets at least the smallest fraction that `sample` resolves.

    That is one neuron in all its runs, since a single pure one lifts the lower limit above 0. No
    sample distinguishes 0 from a tiny fraction, so this never fails, and `alpha` is unused.
    """
    interval = sample.estimate_mean(sample.get_multiplicities()).interval
    index = interval.low.argmin()
    name = sample.group.class_names[index]
    evidence = f"{name} gets {_format_interval(interval, index)} ({1 - ALPHA:.0%} confidence)"
    neuron_count = sample.run_count * sample.neuron_count
    if interval.low[index] * neuron_count >= 1:
        return Finding(HOLDS, evidence)
    return Finding(UNDECIDED, f"{evidence}; needs at least 1 / {neuron_count:,}")


def check_proportionality(sample: Sample, alpha: float) -> Finding:
    """Check at level `alpha` that the classes' ν in `sample` are proportional to their ranks.

    The interval of ν / Σν comes from the limits of the intervals of ν and of Σν.
    """
    expected = predict_by_dimension(sample)["rank"]

    def test(level: float) -> tuple[bool, bool, str]:
        by_class = sample.estimate_mean(sample.get_multiplicities(), level / 2).interval
        _, max_total, min_total = 1 - np.array(
            sample.estimate_mean(sample.get_uncommitted(), level / 2).interval
        )
        ratios = Interval(
            None, by_class.low / max(max_total, 1e-300), by_class.high / max(min_total, 1e-300)
        )
        low, high = np.clip(ratios[1:], 0, 1)
        min_distance = np.maximum(low - expected, expected - high)
        max_distance = np.maximum(expected - low, high - expected)
        index = (
            min_distance.argmax()
            if min_distance.max() > _MIN_DISCREPANCY
            else max_distance.argmax()
        )
        evidence = (
            f"{sample.group.class_names[index]} has {_format_interval(ratios, index)} "
            f"of the pure neurons, against {expected[index]:.3g} by rank"
        )
        return (
            min_distance.max() > _MIN_DISCREPANCY,
            max_distance.max() <= _MAX_DISCREPANCY,
            evidence,
        )

    return _decide_verdict(test, alpha)
