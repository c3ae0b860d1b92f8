"""A verdict on each clause of the conjecture, from the measurements and from the wide model.

The two are separate. A clause *holds* or *fails* at a measured width, which decides nothing about
infinite width. It is *supported* or *contradicted* there by the wide model's exact limit, and only
where the measured widths follow that model.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowsim.reports.conjecture import measured
from flowsim.reports.conjecture.measured import (
    UNDECIDED,
    Family,
    Finding,
    apply_at_each_tau,
    select_weakest,
)
from flowsim.reports.conjecture.model import WideModel, get_wide_model, is_in_scope
from flowsim.reports.conjecture.samples import Sample, Series, group_samples, predict_by_dimension
from flowsim.studies.statistics import ALPHA

SUPPORTED = "supported"
CONTRADICTED = "contradicted"
_ROUNDING = 1e-9


class FamilyFindings(NamedTuple):
    """The findings on one clause for one family."""

    sample: Sample  # its settings label the family
    implied: Finding  # by the wide model, at infinite width
    measured: Finding


@dataclass(frozen=True)
class Clause:
    """One clause of the conjecture, with its findings for each family."""

    number: int
    claim: str
    findings: list[FamilyFindings]

    @property
    def verdict(self) -> str:
        """The verdict at infinite width over the nonabelian groups, which the conjecture covers."""
        counted = [finding for sample, finding, _ in self.findings if not is_abelian(sample)]
        return select_weakest(counted).verdict if counted else UNDECIDED


def is_abelian(sample: Sample) -> bool:
    """Test whether the group of `sample` is abelian."""
    return bool((sample.group.dimensions == 1).all())


def evaluate_clauses(samples: Iterable[Sample]) -> list[Clause]:
    """Evaluate every clause on those `samples` that meet the conjecture's assumptions."""
    relevant = [sample for sample in samples if sample.settings and is_in_scope(sample)]
    families = [
        group_samples(family, "width") for family in group_samples(relevant, "width", "tau")
    ]
    # One test can make a clause fail, so those intervals are widened by Bonferroni's rule.
    all_series = [series for family in families for series in family]
    series_alpha = ALPHA / max(len(all_series), 1)
    class_alpha = ALPHA / max(sum(len(series[0].group.ranks) for series in all_series), 1)
    rules: list[tuple[str, Callable[[Family], Finding], Callable[[Family], Finding]]] = [
        ("The limit t → ∞ exists", _infer_time_limit, measured.check_time_limit),
        (
            "ν concentrates as the width grows",
            apply_at_each_tau(lambda series: _infer_concentration(series, series_alpha)),
            apply_at_each_tau(lambda series: measured.check_concentration(series, series_alpha)),
        ),
        (
            "The limits sum to 1",
            _make_model_rule(_infer_sum_to_one),
            measured.apply_at_greatest_width(measured.check_sum_to_one, series_alpha),
        ),
        (
            "They do not depend on τ",
            _infer_tau_independence,
            lambda family: measured.check_tau_independence(family, class_alpha),
        ),
        (
            "They do not depend on δ",
            _make_model_rule(_infer_delta_independence),
            measured.apply_at_greatest_width(measured.check_delta_independence, series_alpha),
        ),
        (
            "Every class gets a positive fraction",
            _make_model_rule(_infer_positivity),
            measured.apply_at_greatest_width(measured.check_positivity, class_alpha),
        ),
        (
            "They are proportional to the projectors' ranks (O54)",
            _make_model_rule(_infer_proportionality),
            measured.apply_at_greatest_width(measured.check_proportionality, class_alpha),
        ),
    ]
    return [
        Clause(
            number,
            claim,
            [FamilyFindings(family[0][0], imply(family), measure(family)) for family in families],
        )
        for number, (claim, imply, measure) in enumerate(rules, 1)
    ]


def _infer_time_limit(family: Family) -> Finding:
    """This clause is about each finite width, so the measurement is the verdict."""
    holds = measured.check_time_limit(family).verdict == measured.HOLDS
    return Finding(SUPPORTED if holds else UNDECIDED, "as measured; the model assumes it")


def _make_model_rule(rule: Callable[[WideModel, Sample], Finding]) -> Callable[[Family], Finding]:
    return apply_at_each_tau(lambda series: _apply_model(series, rule))


def _apply_model(series: Series, rule: Callable[[WideModel, Sample], Finding]) -> Finding:
    """Apply `rule` to the wide model, if the runs of `series` follow that model."""
    if len({sample.width for sample in series if sample.run_count > 1}) < 2:
        return Finding(UNDECIDED, "needs two widths with two finished seeds each")
    model = get_wide_model(series)
    delta_index = series[0].thresholds.delta_index
    agreement = model.describe_agreement(delta_index)
    if not model.is_followed[delta_index]:
        return Finding(UNDECIDED, f"the model is {agreement}")
    verdict, evidence = rule(model, series[0])
    return Finding(verdict, f"{evidence} (model {agreement})")


def _make_finding(holds: bool, evidence: str) -> Finding:
    return Finding(SUPPORTED if holds else CONTRADICTED, evidence)


def _infer_concentration(series: Series, alpha: float) -> Finding:
    """Following the model tests only the mean of ν, so its spread must be measured to fall too."""
    if measured.check_concentration(series, alpha).verdict != measured.HOLDS:
        return Finding(UNDECIDED, "needs the clause to hold as measured")
    return _apply_model(series, lambda *_: Finding(SUPPORTED, "the neurons become independent"))


def _infer_sum_to_one(model: WideModel, sample: Sample) -> Finding:
    uncommitted = 1 - model.limit[sample.thresholds.delta_index, -1]
    return _make_finding(uncommitted < _ROUNDING, f"{uncommitted:.3g} of the neurons never commit")


def _infer_delta_independence(model: WideModel, sample: Sample) -> Finding:
    if len(followed := np.flatnonzero(model.is_followed)) < 2:
        return Finding(UNDECIDED, "needs the model to be followed at two values of δ")
    indices = followed[[0, -1]]
    (strictest, loosest) = np.take(sample.thresholds.deltas, indices)
    (strict_total, loose_total) = model.limit[indices, -1]
    evidence = (
        f"{strict_total:.3g} are pure at δ = {strictest:g}, and {loose_total:.3g} at {loosest:g}"
    )
    return _make_finding(loose_total - strict_total < _ROUNDING * loose_total, evidence)


def _infer_tau_independence(family: Family) -> Finding:
    if len(family) < 2:
        return Finding(UNDECIDED, "needs two values of τ")
    return _make_model_rule(lambda *_: _make_finding(True, "the limit is the same for every τ"))(
        family
    )


def _infer_positivity(model: WideModel, sample: Sample) -> Finding:
    """A Beta density is positive on (0, 1), so the limit is positive even if it underflows."""
    limits = model.limit[sample.thresholds.delta_index, :-1]
    name = sample.group.class_names[limits.argmin()]
    minimum = limits.min()
    return _make_finding(True, f"{name} gets {f'{minimum:.2g}' if minimum else 'under 1e-300'}")


def _infer_proportionality(model: WideModel, sample: Sample) -> Finding:
    limits = model.limit[sample.thresholds.delta_index]
    expected = predict_by_dimension(sample)["rank"]
    ratios = limits[:-1] / (limits[-1] or np.nan)
    if np.isnan(ratios).any():
        return Finding(UNDECIDED, "every limit is under 1e-300")
    index = abs(ratios - expected).argmax()
    evidence = (
        f"{sample.group.class_names[index]} has {ratios[index]:.3g} of the pure neurons, against "
        f"{expected[index]:.3g} by rank"
    )
    return _make_finding(abs(ratios - expected).max() < _ROUNDING, evidence)
