"""The layout of a figure with many panels: each group starts a row, which its legend ends."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from flowsim.plots import style
from flowsim.reports.conjecture.samples import Sample
from flowsim.support.outputs import require_writable

_MAX_COLUMNS = 4
_MAX_ROWS = 6
# In inches. A fixed layout draws several times faster than a constrained one.
_PANEL_SIZE = np.array([2.9, 1.75])
_PANEL_GAP = np.array([0.55, 0.85])
_LEFT_MARGIN = 0.75
_RIGHT_MARGIN = 2.6
_BOTTOM_MARGIN = 0.7
_TOP_MARGIN = 0.85
_HEADING_CHARACTER_WIDTH = 0.085  # an upper bound on the mean, which is about 0.07


class Panel(NamedTuple):
    """The data of one Axes."""

    title: str
    series: Sequence[Sample]  # in order of width, each with a complete run
    row: str  # consecutive panels with the same value share a row
    arguments: tuple[Any, ...] = ()  # further arguments of the chart's `draw`


class Chart(NamedTuple):
    """One figure of the report: its file name, heading, y label and panels."""

    name: str
    heading: str
    quantity: str
    draw: Callable[..., Sequence[Any]]  # (ax, series, *arguments) -> legend entries
    panels: Sequence[Panel]
    uses_model: bool = False  # whether `draw` evaluates the wide model


def write_pages(output_directory: Path, chart: Chart, file_format: str) -> None:
    """Write `chart` into `output_directory` as NAME, NAME-2 and so on, in `file_format`.

    Surplus pages of an earlier report are removed.
    """
    name = chart.name
    rows = list(_split_into_rows(chart.panels))
    pages = [
        _draw_page(chart, rows[start : start + _MAX_ROWS])
        for start in range(0, len(rows), _MAX_ROWS)
    ]
    for existing in output_directory.glob(f"{name}*.{file_format}"):
        page_number = "1" if existing.stem == name else existing.stem.removeprefix(f"{name}-")
        if page_number.isdecimal() and int(page_number) > len(pages):
            require_writable(existing)
            existing.unlink()
    by_group: dict[str, list[Axes]] = {}
    for ax, panel in zip((ax for page in pages for ax in page.axes), chain(*rows), strict=True):
        by_group.setdefault(panel.series[0].group_name, []).append(ax)
    for axes in by_group.values():
        if len({ax.get_yscale() for ax in axes}) == 1:
            _share_y_limits(axes)
    for number, page in enumerate(pages, 1):
        suffix = "" if number == 1 else f"-{number}"
        style.save(page, output_directory / f"{name}{suffix}.{file_format}", overwrite=True)


def _share_y_limits(axes: Sequence[Axes]) -> None:
    """Give `axes` the same y limits, so that they can be compared across pages."""
    lows, highs = zip(*(ax.get_ylim() for ax in axes), strict=True)
    for ax in axes:
        ax.set_ylim(min(lows), max(highs))


def _split_into_rows(panels: Sequence[Panel]) -> Iterator[Sequence[Panel]]:
    for _, consecutive in groupby(panels, lambda panel: panel.row):
        members = list(consecutive)
        columns = math.ceil(len(members) / math.ceil(len(members) / _MAX_COLUMNS))
        yield from (members[start : start + columns] for start in range(0, len(members), columns))


def _draw_page(chart: Chart, rows: Sequence[Sequence[Panel]]) -> Any:
    columns = max(map(len, rows))
    panel_size = _PANEL_SIZE * (1.5 if columns == 1 else 1)
    width, height = np.array([columns, len(rows)]) * (panel_size + _PANEL_GAP) - _PANEL_GAP
    width = width + _LEFT_MARGIN + _RIGHT_MARGIN
    height = height + _BOTTOM_MARGIN + _TOP_MARGIN
    figure, grid = style.figure(len(rows), columns, figsize=(width, height), squeeze=False)
    figure.set_layout_engine(None)
    margins = (
        _LEFT_MARGIN / width,
        _BOTTOM_MARGIN / height,
        1 - _RIGHT_MARGIN / width,
        1 - _TOP_MARGIN / height,
    )
    figure.subplots_adjust(*margins, *(_PANEL_GAP / panel_size))
    # Wrapping measures the text once for each word, which is slow, so skip it if the text fits.
    may_overflow = _HEADING_CHARACTER_WIDTH * len(chart.heading) > width
    figure.text(
        0.15 / width, 1 - 0.12 / height, chart.heading, va="top", size=10, wrap=may_overflow
    )
    for axes, row in zip(grid, rows, strict=True):
        entries: dict[str, Any] = {}
        for ax, (title, series, _, arguments) in zip(axes, row, strict=False):
            ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            entries |= {entry.get_label(): entry for entry in chart.draw(ax, series, *arguments)}
            ax.tick_params(labelsize=8)
            ax.xaxis.label.set_size(9)
            ax.set_title(
                textwrap.fill(style.escape_label(title), int(16 * panel_size[0])),
                loc="left",
                size=9,
                y=1,
            )
        for ax in axes[len(row) :]:
            ax.remove()
        axes[0].set_ylabel(chart.quantity, size=9)
        axes[len(row) - 1].legend(
            entries.values(),
            [textwrap.fill(label, 22, max_lines=3, placeholder=" …") for label in entries],
            loc="upper left",
            bbox_to_anchor=(1.05, 1.06),
            ncols=1 + (len(entries) > 13),
            frameon=False,
            fontsize=8,
            labelspacing=0.3,
        )
    return figure
