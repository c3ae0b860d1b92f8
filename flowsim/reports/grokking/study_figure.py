"""The figure of a transformer study."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from flowsim.grokking.settings import OPTIMIZERS
from flowsim.plots import style
from flowsim.plots.labels import make_legend_entry, set_title
from flowsim.plots.overlay import MAX_PANELS
from flowsim.reports.grokking.comparisons import (
    TUNED_SETTINGS,
    Row,
    compute_geometric_mean,
    estimate_cost,
    get_defined_values,
    group_rows,
)
from flowsim.studies.results import format_label

_COLOURS = dict(zip(OPTIMIZERS, style.get_class_colours(2), strict=True))
_MILESTONE_STYLES = {
    "start_steps": ("grokking start", ":"),
    "fit_steps": ("training set fitted", "--"),
}
_MAX_COLUMNS = 3


def draw_grokking_points(
    runs: Sequence[Row], axes: Sequence[str], optimizers: Mapping[str, str]
) -> Figure:
    """Draw the fit, start and point of the rows `runs` against the first setting in `axes`.

    Each combination of the other settings has a panel. `optimizers` has the legend's label for each
    optimizer.
    """
    names = [name for name in axes if name != "optimizer"] or ["optimizer"]
    x_setting, *panel_settings = sorted(names, key=TUNED_SETTINGS.__contains__)
    levels = [level[x_setting] for level, _ in group_rows(runs, [x_setting])]
    panels = group_rows(runs, panel_settings)
    drawn_panels = panels[:MAX_PANELS]
    rows = -(-len(drawn_panels) // _MAX_COLUMNS)
    columns = min(len(drawn_panels), _MAX_COLUMNS)
    size = (max(7, 1 + 3 * columns), 1.8 + 3 * rows)
    figure, grid = style.figure(rows, columns, figsize=size, squeeze=False, sharey=True)
    for ax, (settings, members) in zip(grid.flat, drawn_panels, strict=False):
        _draw_panel(ax, members, x_setting, levels)
        set_title(ax, format_label(settings, panel_settings))
    for ax in grid.flat[len(drawn_panels) :]:
        ax.remove()
    steps = [run["steps"] for run in runs]
    steps += [step for name in _MILESTONE_STYLES for step in get_defined_values(runs, name)]
    for ax in grid[:, 0]:
        ax.set_ylim(min(steps) / 1.3, max(steps) * 1.3)
        ax.set(ylabel="step", yscale="log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    entries = [make_legend_entry(optimizers[name], _COLOURS[name]) for name in sorted(optimizers)]
    entries += [
        make_legend_entry("grokking point", marker="o"),
        *(
            make_legend_entry(text, style.FOREGROUND, line_style, linewidth=1.2)
            for text, line_style in _MILESTONE_STYLES.values()
        ),
        make_legend_entry("95% interval", symbol="|"),
        make_legend_entry("one run", symbol="."),
    ]
    if not all(run["grokked"] for run in runs):
        entries += [
            make_legend_entry("censored run, at its cut-off", symbol="x"),
            make_legend_entry("lower bound on the point", symbol="^", markerfacecolor="white"),
        ]
    figure.legend(handles=entries, loc="outside lower center", ncols=max(columns, 2), frameon=False)
    if len(panels) > len(drawn_panels):
        figure.suptitle(f"The first {len(drawn_panels)} of {len(panels)} panels; cells.csv has all")
    return figure


def _draw_panel(ax: Axes, runs: Sequence[Row], x_setting: str, levels: list[object]) -> None:
    lines = group_rows(runs, ["optimizer"])
    for index, (settings, members) in enumerate(lines):
        colour = _COLOURS[settings["optimizer"]]
        shift = 0.2 * (index - (len(lines) - 1) / 2)
        x_values = []
        intervals = []
        cells = group_rows(members, [x_setting])
        for level, cell in cells:
            x_values.append(levels.index(level[x_setting]) + shift)
            intervals.append(estimate_cost(cell, "steps"))
            for run, offset in zip(cell, np.linspace(0.04, 0.12, len(cell)), strict=True):
                marker = "." if run["grokked"] else "x"
                ax.plot(x_values[-1] + offset, run["steps"], marker, color=colour, alpha=0.5, ms=5)
        for name, (_, line_style) in _MILESTONE_STYLES.items():
            milestone_steps = [
                compute_geometric_mean(get_defined_values(cell, name)).mean for _, cell in cells
            ]
            ax.plot(
                x_values,
                milestone_steps,
                linestyle=line_style,
                marker="_",
                color=colour,
                linewidth=1.2,
            )
        means, lows, highs = np.transpose(intervals)
        positions = np.array(x_values)
        is_censored = np.array([not all(run["grokked"] for run in cell) for _, cell in cells])
        ax.plot(positions, np.where(is_censored, np.nan, means), "o-", color=colour, markersize=4.5)
        ax.plot(positions[is_censored], means[is_censored], "^", color=colour, mfc="white", ms=7)
        has_interval = (lows > 0) & ~is_censored
        ax.vlines(
            positions[has_interval],
            lows[has_interval],
            highs[has_interval],
            color=colour,
            linewidth=1,
        )
    ax.set_xticks(range(len(levels)), [style.escape_label(str(level)) for level in levels])
    ax.set(xlabel=x_setting.replace("_", " "), xlim=(-0.4, len(levels) - 0.6))
