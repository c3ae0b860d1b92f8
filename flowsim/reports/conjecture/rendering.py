"""Rendering of the report's figures, shared between this process and a pool of workers.

Matplotlib is imported inside the functions, so that a report without figures never loads it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowsim.reports.conjecture.samples import Sample
from flowsim.studies.local import LocalPool

if TYPE_CHECKING:
    from flowsim.reports.conjecture.pages import Chart


def import_figure_modules() -> None:
    """Import the drawing code, so that a worker is ready when its first figure arrives."""
    import_module("flowsim.reports.conjecture.figures")


@contextmanager
def render_figures(
    output_directory: Path, samples: Sequence[Sample], file_format: str, pool: LocalPool | None
) -> Iterator[None]:
    """Write the figures of `samples` into `output_directory`, as `file_format`, by the block's end.

    The workers of `pool` draw while the block runs. Figures of the wide model are drawn by this
    process afterwards, since the block has computed the model and a worker would repeat that.
    """
    import matplotlib

    from flowsim.reports.conjecture.figures import choose_figures
    from flowsim.reports.conjecture.pages import write_pages

    charts = choose_figures(samples)
    rc_params = {
        name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name != "backend"
    }
    futures = {
        chart.name: pool.submit(_write_in_worker, output_directory, chart, file_format, rc_params)
        for chart in charts
        if pool and chart.panels and not chart.uses_model
    }
    yield
    for chart in charts:
        if chart.name not in futures:
            write_pages(output_directory, chart, file_format)
    # Take back the figures that no worker has started, from the end of the queue. Also repeat a
    # failed one: a worker lacks the dynamics that the caller has registered at run time.
    for chart in reversed(charts):
        if (future := futures.get(chart.name)) and (future.cancel() or future.exception()):
            write_pages(output_directory, chart, file_format)


def _write_in_worker(
    output_directory: Path, chart: "Chart", file_format: str, rc_params: dict[Any, Any]
) -> None:
    """Call `write_pages` under the `rc_params` of the calling process."""
    import matplotlib

    from flowsim.reports.conjecture.pages import write_pages

    with matplotlib.rc_context(rc_params):
        write_pages(output_directory, chart, file_format)
