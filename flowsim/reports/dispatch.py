"""The report on a study, chosen by the kind of its experiment."""

from os import PathLike
from pathlib import Path

from flowsim.studies.results import read_results
from flowsim.support.errors import InputError
from flowsim.support.options import (
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    make_choice_parser,
    parse_setting,
)
from flowsim.support.registry import Registry

# By the experiment's kind: a function (directory, cells, delta, epsilon, format) -> summary.
REPORTS = Registry(
    network="flowsim.reports.conjecture.report:write_report",
    transformer="flowsim.reports.grokking.report:write_report",
)


def report(
    folder: str | PathLike[str],
    delta: float = DEFAULT_DELTA,
    epsilon: float = DEFAULT_EPSILON,
    figures: bool = True,
    format: str = "png",
) -> str:
    """Write tables, figures and `summary.txt` into the study directory `folder`.

    Return the summary. The tables cover several purity thresholds; `delta` is the one for the
    verdicts and figures, and `epsilon` defines key sets. A transformer study has its own report,
    which uses neither. If `figures` is set, they are written in the `format` png, pdf or svg.
    """
    folder = Path(folder).expanduser()
    format = parse_setting("format", format, make_choice_parser("png", "pdf", "svg"))
    results = read_results(folder)
    if results.kind not in REPORTS:
        raise InputError(f"there is no report for the kind {results.kind}; add one to REPORTS")
    write_report = REPORTS[results.kind]
    return write_report(folder, results.cells, delta, epsilon, format if figures else None)
