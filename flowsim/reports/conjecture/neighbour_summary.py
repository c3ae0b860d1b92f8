"""The sections of the report's summary on the neighbouring problems."""

from collections.abc import Callable, Iterator, Sequence

from flowsim.reports.conjecture import neighbour_tables as tables
from flowsim.reports.conjecture.model import is_in_scope
from flowsim.reports.conjecture.samples import Sample
from flowsim.reports.conjecture.summary import align_rows, format_interval, label_samples
from flowsim.reports.conjecture.tables import Row
from flowsim.studies.statistics import Interval


def format_neighbour_sections(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield the text of each section that applies to `samples`."""
    started = [sample for sample in samples if sample.settings and not sample.is_surrogate]
    delta = samples[0].thresholds.delta
    epsilon = samples[0].thresholds.epsilon

    def format_section(
        table: str, heading: str, format_rows: Callable[[Sample], Iterator[list[str]]]
    ) -> Iterator[str]:
        labelled = zip(label_samples(started), started, strict=True)
        if rows := [[text, *row] for text, sample in labelled for row in format_rows(sample)]:
            yield "\n".join([heading, *align_rows(rows, table)])

    yield from format_section(
        "outcomes",
        f"Estimated outcomes as t → ∞ at δ = {delta:g}, given an active start",
        _format_outcomes,
    )
    yield from format_section(
        "activity", f"Fractions of ReLU neurons at δ = {delta:g}", _format_activity
    )
    yield from format_section(
        "key_orbits",
        f"Are key sets of one size uniform at ε = {epsilon:g}? Each p-value is for one test alone.",
        _format_orbits,
    )
    if len({sample.group.order for sample in started}) > 1:
        yield from format_section(
            "sparsity", f"Mean spectral count at δ = {delta:g}", _format_sparsity
        )


def _format_row_interval(row: Row, name: str, digits: int) -> str:
    return format_interval(Interval(row[name], row["ci_low"], row["ci_high"]), digits)


def _select_at_delta(rows: Iterator[Row], sample: Sample) -> list[Row]:
    return [row for row in rows if row["delta"] == sample.thresholds.delta]


def _format_outcomes(sample: Sample) -> Iterator[list[str]]:
    if (rows := _select_at_delta(tables.tabulate_outcomes(sample), sample)) and rows[0]["among"]:
        parts = [f"{row['event']} {_format_row_interval(row, 'probability', 2)}" for row in rows]
        undecided = max(row["undecided"] for row in rows)
        yield [", ".join(parts), f"{undecided} of {rows[0]['among']} runs undecided"]


def _format_activity(sample: Sample) -> Iterator[list[str]]:
    rows = {row["state"]: row for row in _select_at_delta(tables.tabulate_activity(sample), sample)}
    if rows and sample.run_count:
        states = ("inactive", "pure", "mixed")
        parts = [f"{state} {_format_row_interval(rows[state], 'mean', 3)}" for state in states]
        yield [
            *parts,
            f"{rows['mixed']['runs_with_one']} of {sample.run_count} runs have a mixed one",
        ]


def _format_orbits(sample: Sample) -> Iterator[list[str]]:
    rows = (
        row for row in tables.tabulate_orbits(sample) if row["among"] > 1 and row["p_value"] > 0
    )
    tested = {(row["collapsed"], row["size"]): row for row in rows}
    for (collapsed, size), row in tested.items():
        size_text = f"size {size}" + ", collapsed" * collapsed
        yield [size_text, f"{row['among']} runs", f"p = {row['p_value']:.2g}"]


def _format_sparsity(sample: Sample) -> Iterator[list[str]]:
    if sample.run_count and not is_in_scope(sample):
        (row,) = tables.tabulate_sparsity(sample)
        count = f"{row['count']:.2f} of {row['classes']} classes"
        yield [count, f"over the order {_format_row_interval(row, 'over_order', 3)}"]
