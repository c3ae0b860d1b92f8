"""Tables and text that compare the groups of a study: the verdicts and the growing neurons."""

from collections.abc import Iterator, Sequence

import numpy as np

from flowsim.reports.conjecture.model import is_in_scope
from flowsim.reports.conjecture.samples import Sample
from flowsim.reports.conjecture.summary import align_rows, format_interval
from flowsim.reports.conjecture.tables import Row
from flowsim.reports.conjecture.verdicts import Clause
from flowsim.studies.statistics import compute_mean_interval
from flowsim.wide.blocks import Kind, get_kinds

_TYPES = {1: "real", 0: "complex", -1: "quaternionic"}
_MIN_GROWING = 0.5  # a class whose growing neurons' shares sum to less counts as having none


def tabulate_verdicts(clauses: Sequence[Clause]) -> Iterator[tuple[Sample, Row]]:
    """Yield for each family a sample that labels it, and both verdicts on all `clauses`."""
    for k, (sample, *_) in enumerate(clauses[0].findings):
        row: Row = {"order": sample.group.order}
        row |= {
            f"measured_{clause.number}": clause.findings[k].measured.verdict for clause in clauses
        }
        yield (
            sample,
            row
            | {
                f"model_{clause.number}": clause.findings[k].implied.verdict
                for clause in clauses[1:]
            },
        )


def tabulate_growing(sample: Sample) -> Iterator[Row]:
    """Yield for each class of `sample` its growing neurons, counted by their shares."""
    if not (sample.run_count and sample.statuses["limit"]):
        return
    growing = sample.arrays["growing_by_class"]
    pure = sample.arrays["pure_growing_by_class"]
    margins = sample.arrays["margin"]
    settled = margins[margins > 0]
    for k, kind in enumerate(get_kinds(sample.group)):
        mean, low, high = compute_mean_interval(growing[:, k])
        yield {
            "class": sample.group.class_names[k],
            "dimension": kind.dimension,
            "type": _TYPES[kind.indicator],
            "mean": mean,
            "ci_low": max(low, 0),
            "ci_high": high,
            "pure": pure[:, k].mean(),
            "runs": sample.run_count,
            "runs_without": (growing[:, k] < _MIN_GROWING).sum(),
            "runs_settled": len(settled),
            "limit_margin": compute_mean_interval(settled).mean,
        }


def _group_by_kind(samples: Sequence[Sample]) -> dict[Kind, list[tuple[float, float]]]:
    """Map each kind of class to (mean growing neurons, fraction without any) for each group.

    A group counts once, with its greatest width without `sample`, at the τ nearest 0.1.
    """
    unsampled = [s for s in samples if s.run_count and is_in_scope(s) and not s.is_sampled]
    unsampled.sort(key=lambda s: (-abs(np.log(10 * s.cell.settings["tau"])), s.width))
    by_kind: dict[Kind, list[tuple[float, float]]] = {}
    for sample in {other.group_name: other for other in unsampled}.values():
        kinds = get_kinds(sample.group)
        for kind in set(kinds):
            growing = sample.arrays["growing_by_class"][:, [other == kind for other in kinds]]
            by_kind.setdefault(kind, []).append((growing.mean(), (growing < _MIN_GROWING).mean()))
    return dict(sorted(by_kind.items(), key=lambda item: (item[0].dimension, -item[0].indicator)))


def format_growing_section(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield the summary's section on the growing neurons of `samples`, if there are any."""
    rows = [["class", "groups", "neurons", "over d²", "over d³", "has none"]]
    for kind, group_means in _group_by_kind(samples).items():
        (counts, absent) = np.transpose(group_means)
        square = kind.degrees_of_freedom / 3
        mean = counts.mean()
        name = f"d = {kind.dimension}, {_TYPES[kind.indicator]}"
        text = (
            format_interval(compute_mean_interval(counts), 1) if len(counts) > 1 else f"{mean:.1f}"
        )
        ratios = (f"{mean / divisor:.2f}" for divisor in (square, square * kind.dimension))
        rows.append([name, str(len(counts)), text, *ratios, f"{absent.mean():.0%}"])
    if len(rows) > 1:
        heading = "Neurons that keep growing, for each class [95% interval over groups]. "
        yield "\n".join(
            [f"{heading}A complex pair has twice d² and d³.", *align_rows(rows, "growing")]
        )
