"""Elements that the report's charts share: the width axis, error bars, bands and level lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flowsim.plots.labels import LINE_STYLES, make_class_entries, make_legend_entry
from flowsim.plots.style import GREY, get_class_colours
from flowsim.reports.conjecture.samples import Sample, Series
from flowsim.studies.statistics import Interval

_AXIS_SCALE = 16  # gives the axis to m = ∞ about the data range of a logarithmic one
_MIN_TICK_GAP = 0.13  # as a fraction of the axis; closer labels would overlap


def get_class_style(sample: Sample) -> tuple[list[str], list[Any]]:
    """Return the colours and the legend entries of the classes of `sample`."""
    names = sample.group.class_names
    return get_class_colours(len(names)), make_class_entries(names)


def transform_width(widths: Any) -> np.ndarray:
    """Map `widths` to a multiple of −1/√(ln m), in which the model's clock is nearly linear.

    The result is 0 at m = ∞.
    """
    return -_AXIS_SCALE / np.sqrt(np.log(np.asarray(widths, float)))


def set_width_axis(ax: Axes, series: Series, to_infinity: bool = False) -> np.ndarray:
    """Give `ax` an x axis for the widths of `series`, and return their positions.

    The scale is logarithmic, or reaches m = ∞ if `to_infinity` is set.
    """
    widths = [sample.width for sample in series]
    # In order of priority where labels would overlap.
    candidate_ticks: dict[float, str] = {
        width: f"{width:.7g}" for width in (widths[-1], widths[0], *widths[-2:0:-1])
    }
    if to_infinity:
        powers = {10.0**k: f"$10^{{{k}}}$" for k in (12, 100, 6, 24)}
        candidate_ticks = {np.inf: "∞"} | candidate_ticks | powers
        tick_positions = transform_width(list(candidate_ticks))
        positions = transform_width(widths)
        x_max = 0.0
        label = r"width $m$, on the scale $1/\sqrt{\ln m}$"
    else:
        scale = min(len(series) - 1, 5) * 1.15 / (np.ptp(np.log(widths)) or 1)
        tick_positions = np.log(list(candidate_ticks)) * scale
        positions = np.log(widths) * scale
        x_max = positions[-1]
        label = "width $m$"
    x_min = positions[0]
    min_gap = _MIN_TICK_GAP * (x_max - x_min)
    ticks: dict[float, str] = {}
    for position, text in zip(tick_positions, candidate_ticks.values(), strict=True):
        if position >= x_min and all(abs(position - other) > min_gap for other in ticks):
            ticks[position] = text
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set(xlim=(x_min - 0.4, x_max + 0.4), xlabel=label)
    ax.grid(False, axis="x")
    return positions


def draw_levels(ax: Axes, levels: dict[str, np.ndarray], colours: Sequence[Any]) -> list[Any]:
    """Draw on `ax` a horizontal line for each class of each of `levels`, in `colours`.

    Classes at the same level share a grey line. Return the legend entries.
    """
    entries = []
    for (name, values), line_style in zip(levels.items(), LINE_STYLES[1:], strict=False):
        for value in np.unique(values):
            (class_index, *others) = np.flatnonzero(values == value).tolist()
            colour = GREY if others else colours[class_index]
            ax.axhline(value, color=colour, zorder=1, ls=line_style, lw=0.8)
        entries.append(make_legend_entry(name, GREY, line_style, lw=0.8))
    return entries


def draw_points(
    ax: Axes,
    x_values: Any,
    intervals: Sequence[Any],
    colours: Sequence[Any],
    markers: str = "o",
    joined: bool = True,
) -> None:
    """Draw on `ax` a line with error bars for each of `colours`, offset from each other.

    `intervals` has (mean, low, high), each of shape (colours,), for each of `x_values`. The lines
    cycle through `markers`, and their points are connected if `joined` is set.
    """
    means, lows, highs = (np.array([interval[part] for interval in intervals]) for part in range(3))
    shifts = (np.arange(len(colours)) - (len(colours) - 1) / 2) * min(0.09, 0.5 / len(colours))
    x = np.add.outer(x_values, shifts)
    bar_colours = list(colours) * len(x)
    ax.vlines(x.ravel(), lows.ravel(), highs.ravel(), colors=bar_colours, linewidth=1, alpha=0.75)
    for index, colour in enumerate(colours):
        line_format = markers[index % len(markers)] + "-" * joined
        ax.plot(
            x[:, index], means[:, index], line_format, color=colour, markersize=3.2, linewidth=1.2
        )


def draw_fractions(
    ax: Axes,
    series: Series,
    intervals: Sequence[Any],
    colours: Any,
    markers: str = "o",
    to_infinity: bool = False,
) -> Any:
    """Draw on `ax` the fractions in `intervals` against the widths of `series`; return their x.

    `colours` and `markers` go to `draw_points`, and `to_infinity` to `set_width_axis`.
    """
    x_values = set_width_axis(ax, series, to_infinity)
    draw_points(ax, x_values, intervals, colours, markers, joined=not to_infinity)
    ax.set_ylim(-0.03, 1.03)
    return x_values


def draw_bands(
    ax: Axes, series: Series, curves: Sequence[tuple[Any, Interval]], widths: list[int]
) -> list[Any]:
    """Draw on `ax` the `curves` (x, interval) of `series`, and return the legend entries.

    The colour of a sample is that of its index in `widths`.
    """
    palette = get_class_colours(len(widths))
    entries = []
    for sample, (x, (mean, low, high)) in zip(series, curves, strict=True):
        colour = palette[widths.index(sample.width)]
        entries += ax.plot(x, mean, color=colour, linewidth=1.3, label=f"m = {sample.width:.7g}")
        if sample.run_count > 1:
            ax.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
    # The intervals of a few seeds can be wide enough to flatten every curve.
    y_max = min(max(1.3 * max(band.mean.max() for _, band in curves), 0.01), 1.03)
    ax.set_ylim(-0.03 * y_max, y_max)
    return entries
