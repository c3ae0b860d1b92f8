"""Writing the report on a study of the two-layer network."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from flowsim.reports.conjecture import neighbour_summary, neighbour_tables, overview, tables
from flowsim.reports.conjecture.model import is_in_scope
from flowsim.reports.conjecture.rendering import import_figure_modules, render_figures
from flowsim.reports.conjecture.run_statistics import Thresholds
from flowsim.reports.conjecture.samples import (
    Sample,
    group_samples,
    include_sample_setting,
    read_sample,
)
from flowsim.reports.conjecture.summary import format_summary
from flowsim.reports.conjecture.tables import Row
from flowsim.reports.conjecture.verdicts import Clause, evaluate_clauses
from flowsim.studies.local import LocalPool
from flowsim.studies.results import Cell, find_varying_settings
from flowsim.support.errors import InputError
from flowsim.support.machine import count_cores
from flowsim.support.options import parse_key_threshold, parse_purity_threshold, parse_setting
from flowsim.support.outputs import lock_for_writing, write_atomically
from flowsim.support.tables import write_rows

_MAX_WORKERS = 8
# Below both counts, reading the runs takes less time than starting workers for it.
_MIN_PARALLEL_CELLS = 12
_MIN_PARALLEL_RUNS = 300


def write_report(
    study_directory: Path, cells: Sequence[Cell], delta: float, epsilon: float, figures: str | None
) -> str:
    """Write the report on `cells` into `study_directory`, and return the summary.

    `delta` is the purity threshold, and `epsilon` the key threshold. `figures` is the file format
    of the figures, or None for no figures.
    """
    thresholds = Thresholds(
        parse_setting("delta", delta, parse_purity_threshold),
        parse_setting("epsilon", epsilon, parse_key_threshold),
    )
    run_count = sum(len(cell.seeds) for cell in cells)
    is_large = len(cells) >= _MIN_PARALLEL_CELLS or run_count >= _MIN_PARALLEL_RUNS
    summary_path = study_directory / "summary.txt"
    # One worker draws a small study's figures in less time than this process needs for the model. A
    # pool starts no process until it gets a task.
    worker_count = min(count_cores(), _MAX_WORKERS) if is_large else 1
    with lock_for_writing(summary_path), closing(LocalPool(worker_count)) as local_pool:
        pool = local_pool if count_cores() > 1 else None
        if pool and figures and not is_large:
            pool.submit(import_figure_modules)  # overlaps with reading the runs
        samples = _read_samples(cells, thresholds, pool if is_large else None)
        if not any(sample.settings for sample in samples):
            raise InputError(
                f"no run in {study_directory} has a readable checkpoint yet; sweep it first"
            )
        with render_figures(study_directory, samples, figures, pool) if figures else nullcontext():
            clauses = evaluate_clauses(samples)
            for name, rows in _build_tables(samples, clauses):
                write_rows(study_directory / f"{name}.csv", rows)
        sections = [
            format_summary(study_directory, samples, clauses),
            *overview.format_growing_section(samples),
            *neighbour_summary.format_neighbour_sections(samples),
        ]
        text = "\n\n".join(sections)
        write_atomically(summary_path, f"{text}\n".encode(errors="backslashreplace"))
    return text


def _read_samples(
    cells: Sequence[Cell], thresholds: Thresholds, pool: LocalPool | None
) -> list[Sample]:
    if pool is None:
        return [read_sample(cell, thresholds) for cell in cells]
    futures = [pool.submit(read_sample, cell, thresholds) for cell in cells]
    return [future.result() for future in futures]


def _build_tables(
    samples: Sequence[Sample], clauses: Sequence[Clause]
) -> Iterator[tuple[str, Iterable[Row]]]:
    """Yield the name and the rows of each CSV file."""
    varying = find_varying_settings([sample.cell for sample in samples])

    def get_settings(sample: Sample, *omitted: str) -> Row:
        row = {name: sample.cell.settings[name] for name in ("group", "width", "tau", *varying)}
        row["tau"] = None if sample.is_surrogate else row["tau"]
        return {
            name: value
            for name, value in row.items()
            if name not in include_sample_setting(omitted)
        }

    started = [sample for sample in samples if sample.settings]
    started_tables = (
        tables.TABLES_OF_STARTED_SAMPLES
        | neighbour_tables.TABLES
        | {"growing": overview.tabulate_growing}
    )
    for selected, tabulators in (
        (samples, tables.TABLES_OF_ALL_SAMPLES),
        (started, started_tables),
    ):
        for name, tabulate in tabulators.items():
            rows = [get_settings(sample) | row for sample in selected for row in tabulate(sample)]
            yield name, rows

    extrapolation_rows = [
        get_settings(series[0], "width") | row
        for series in group_samples(filter(is_in_scope, started), "width")
        for row in tables.tabulate_extrapolation(series)
    ]
    yield "extrapolation", extrapolation_rows

    overview_rows = [
        get_settings(sample, "width", "tau") | row
        for sample, row in overview.tabulate_verdicts(clauses)
    ]
    yield "overview", overview_rows

    verdict_rows = [
        get_settings(sample, "width", "tau")
        | {"clause": clause.number, "claim": clause.claim}
        | implied._asdict()
        | {f"measured_{name}": value for name, value in measured._asdict().items()}
        for clause in clauses
        for sample, implied, measured in clause.findings
    ]
    yield "verdicts", verdict_rows
