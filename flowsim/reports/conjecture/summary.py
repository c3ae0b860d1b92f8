"""The report's summary, as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from flowsim.reports.conjecture.model import is_in_scope
from flowsim.reports.conjecture.samples import Sample, group_samples, include_sample_setting
from flowsim.reports.conjecture.tables import count_pair_events, count_values, format_key_set
from flowsim.reports.conjecture.verdicts import Clause, is_abelian
from flowsim.studies.outcome import format_status_counts
from flowsim.studies.results import Cell, find_varying_settings, format_label
from flowsim.studies.statistics import Interval
from flowsim.wide.scope import list_unmet_assumptions

_MAX_ROWS = 30
_MAX_FAMILIES = 8
_MAX_CLASSES = 4
_MAX_REASONS = 4


def format_summary(
    study_directory: Path, samples: Sequence[Sample], clauses: Sequence[Clause]
) -> str:
    """Format the counts, verdicts and main tables of `samples`, with the findings `clauses`.

    The name of `study_directory` is the title.
    """
    sections = [
        _format_counts(study_directory, samples),
        _format_verdicts(samples, clauses),
        _format_multiplicities(samples),
        _format_key_sets(samples),
        _format_pairs(samples),
    ]
    return "\n\n".join(text for section in sections if (text := "\n".join(section)))


def label_samples(samples: Sequence[Sample], *omitted: str) -> list[str]:
    """Label each of `samples` with its group, and the settings that distinguish it.

    The settings in `omitted` are left out, as are those that follow from the group or that the
    surrogate does not have.
    """
    cells_by_group: dict[tuple[str, bool], list[Cell]] = {}
    for sample in samples:
        cells_by_group.setdefault((sample.group_name, sample.is_surrogate), []).append(sample.cell)
    labels: dict[Cell, str] = {}
    for (_, is_surrogate), cells in cells_by_group.items():
        selected = ["group", *["dynamics"] * is_surrogate, *find_varying_settings(cells)]
        selected = [name for name in selected if name not in include_sample_setting(omitted)]
        labels |= {cell: format_label(cell.settings, selected) for cell in cells}
    return [labels[sample.cell] for sample in samples]


def _format_counts(study_directory: Path, samples: Sequence[Sample]) -> Iterator[str]:
    statuses: Counter[str] = sum((sample.statuses for sample in samples), Counter())
    name = study_directory.resolve().name
    yield f"Study in {name}: {statuses.total():,} runs ({format_status_counts(statuses)})"
    if incomplete := sum(sample.incomplete_count for sample in samples):
        yield (
            f"Short of their limit or horizon: {incomplete:,}. These enter no mean, and widen the "
            "intervals as if they could end anywhere."
        )
    if unconverged_count := sum(
        r["complete"] and r["status"] == "budget" for s in samples for r in s.rows
    ):
        yield (
            f"Optimizer runs that did not converge: {unconverged_count:,}. "
            "They are measured at their last update."
        )
    if invalid_count := sum(row.get("weighted_grows", 0) for s in samples for row in s.rows):
        yield (
            f"Runs in which a neuron that stands for many grows: {invalid_count:,}. "
            "Use a larger sample."
        )
    if statuses["missing"]:
        yield f"Not started: {statuses['missing']:,}. Sweep again to finish the study."


def _explain_missing_verdicts(samples: Sequence[Sample]) -> str:
    """Explain why no sample counts towards the conjecture."""
    if any(map(is_in_scope, samples)):
        return "no run that meets its assumptions has a readable file yet"
    unmet = [" and ".join(list_unmet_assumptions(sample.cell.settings)) for sample in samples]
    reasons = list(dict.fromkeys(unmet))
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = ["one of its other assumptions fails"]
    return "in every run " + "; or ".join(reasons)


def _format_verdicts(samples: Sequence[Sample], clauses: Sequence[Clause]) -> Iterator[str]:
    if not (families := [sample for sample, *_ in clauses[0].findings]):
        reason = _explain_missing_verdicts(samples)
        yield f"The multiplicity conjecture: every clause is undecided, since {reason}."
        return
    delta = families[0].thresholds.delta
    yield (
        f"The multiplicity conjecture, at δ = {delta:g}. From clause 2 on, verdicts in capitals "
        "are for m = ∞ and rest on the wide model, a heuristic; measurements are at finite width."
    )
    if any(map(is_abelian, families)):
        yield "It says nothing of abelian groups (*), which do not count towards a clause."
    labels = label_samples(families, "width", "tau")
    labels = [text + "*" * is_abelian(s) for text, s in zip(labels, families, strict=True)]
    for clause in clauses:
        yield f"{clause.number}. {clause.claim}: {clause.verdict.upper()}"
        rows = []
        for text, (_, implied, measured) in zip(labels, clause.findings, strict=True):
            rows.append([text, "measured", *measured])
            rows += [["", "model, m = ∞", *implied]] * (clause.number > 1)
        yield from align_rows(rows, "verdicts", 2 * _MAX_FAMILIES)


def _format_multiplicities(samples: Sequence[Sample]) -> Iterator[str]:
    series = group_samples([sample for sample in samples if sample.run_count], "width")
    if not (widest := [widths[-1] for widths in series]):
        return
    delta = widest[0].thresholds.delta
    yield f"Multiplicities at δ = {delta:g} and the greatest width m, over n seeds [95% interval]"
    rows = []
    for text, sample in zip(label_samples(widest, "width"), widest, strict=True):
        pure = sample.estimate_mean(sample.get_multiplicities()).interval
        order = sorted(sorted(range(len(pure.mean)), key=lambda k: -pure.mean[k])[:_MAX_CLASSES])
        parts = [f"{sample.group.class_names[k]} {pure.mean[k]:.3f}" for k in order]
        if sample.has_decay:
            live = sample.estimate_live().mean[order]
            parts = [f"{part} ({mean:.3f} live)" for part, mean in zip(parts, live, strict=True)]
        uncommitted = sample.estimate_mean(sample.get_uncommitted()).interval
        parts += ["…"] * (len(order) < len(pure.mean))
        rows.append(
            [
                text,
                f"m = {sample.width:,.7g}",
                f"n = {sample.run_count}",
                f"uncommitted {format_interval(uncommitted)}",
                ", ".join(parts),
            ]
        )
    yield from align_rows(rows, "multiplicities")


def _format_key_sets(samples: Sequence[Sample]) -> Iterator[str]:
    """Format the most common key set of each sample that is outside the conjecture's scope."""
    selected = [s for s in samples if s.run_count and not (is_in_scope(s) or s.is_surrogate)]
    if not selected:
        return
    yield f"Commonest key set at ε = {selected[0].thresholds.epsilon:g}, and its probability"
    rows = []
    for text, sample in zip(label_samples(selected), selected, strict=True):
        counts = count_values(sample, "key_set")
        (keys, collapsed), count = counts.most_common()[0]
        keys = format_key_set(keys if len(keys) <= 40 else keys[:38] + "…}", collapsed)
        status_text = format_status_counts(sample.statuses)
        if collapsed_count := sum(
            run_count for (_, collapsed), run_count in counts.items() if collapsed
        ):
            status_text += f"; {collapsed_count:,} collapsed"
        probability = format_interval(sample.estimate_probability(count), digits=2)
        rows.append([text, keys, probability, status_text])
    yield from align_rows(rows, "key_sets")


def _format_pairs(samples: Sequence[Sample]) -> Iterator[str]:
    if not (selected := [sample for sample in samples if sample.run_count and sample.width == 2]):
        return
    yield "Probability that the two neurons of width 2 are pure for the same class"
    rows = []
    for text, sample in zip(label_samples(selected), selected, strict=True):
        same, both = count_pair_events(sample)["same class, given both pure"]
        probability = format_interval(sample.estimate_probability(same), digits=2)
        rows.append([text, probability, f"both are pure in {both} of {sample.run_count} runs"])
    yield from align_rows(rows, "pairs")


def format_interval(interval: Interval, digits: int = 3) -> str:
    """Format `interval` as "mean [low, high]" with `digits` decimals, clipped at 0."""
    mean, low, high = (f"{max(value, 0):.{digits}f}" for value in interval)
    return f"{mean} [{low}, {high}]"


def align_rows(
    rows: Sequence[Sequence[str]], table: str, max_rows: int = _MAX_ROWS
) -> Iterator[str]:
    """Yield up to `max_rows` of `rows` as aligned lines, then a reference to `table`.csv."""
    widths = [max(map(len, column)) for column in zip(*rows[:max_rows], strict=True)]
    for row in rows[:max_rows]:
        yield ("   " + "  ".join(map(str.ljust, row, widths))).rstrip()
    if len(rows) > max_rows:
        yield f"   and {len(rows) - max_rows:,} more in {table}.csv"
