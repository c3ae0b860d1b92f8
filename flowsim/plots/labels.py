"""Axis labels, titles, notes and legends of the figures of runs."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from flowsim.measures.timeline import Timeline
from flowsim.network.run import Run
from flowsim.plots.style import FOREGROUND, GREY, escape_label, get_class_colours
from flowsim.plots.time_axis import time_axis
from flowsim.runs.record import Record

LINE_STYLES = ("-", "--", ":", "-.")
_CHARACTERS_PER_INCH = 15  # of the Axes' width, measured before the layout engine widens it
_MAX_LEGEND_CLASSES = 20  # a longer legend would be larger than the plot
_captions: WeakKeyDictionary[Axes, list[str]] = WeakKeyDictionary()  # of the runs on each Axes


def accept_run_list[**P](
    draw: Callable[Concatenate[Axes, Any, P], Axes],
) -> Callable[Concatenate[Axes, Any, P], Axes]:
    """Decorate `draw(ax, run)` so that it also takes a list of runs, and overlays them."""

    @wraps(draw)
    def draw_runs(ax: Axes, run: Any, *args: P.args, **options: P.kwargs) -> Axes:
        for single_run in [run] if isinstance(run, Record) else run:
            draw(ax, single_run, *args, **options)
        return ax

    return draw_runs


def get_timeline(run: Run) -> Timeline:
    """Return the time scale that covers `run`."""
    return Timeline.from_frames(run.log_time, run.log_loss)


def count_drawn_runs(ax: Axes) -> int:
    """Count the runs that have been drawn on `ax`."""
    return len(_captions.get(ax, ()))


def get_line_properties(ax: Axes, run: Run) -> dict[str, Any]:
    """Return the line style of the next run on `ax`, with a marker if `run` has only one frame."""
    marker = {"marker": "o", "clip_on": False} if len(run.log_time) == 1 else {}
    return marker | {"linestyle": LINE_STYLES[count_drawn_runs(ax) % len(LINE_STYLES)]}


def label_axes(ax: Axes, run: Run, quantity: str) -> Axes:
    """Set the time axis, the y label `quantity` and the title of `ax`, after `run` is drawn.

    If `ax` has several runs, the legend names them and the title is empty.
    """
    time_axis(ax, get_timeline(run), run.settings.training.time_label).set_ylabel(quantity)
    _mark_edits(ax, run.edit_log_time)
    captions = _captions.setdefault(ax, [])
    captions.append(run.caption() + f" ({run.status})" * (run.status != "horizon"))
    return set_title(ax, captions[0] * (len(captions) == 1))


def _mark_edits(ax: Axes, log_times: np.ndarray) -> None:
    for log_time in log_times:
        line = ax.axvline(
            log_time, color=FOREGROUND, linewidth=0.8, linestyle=(0, (1, 2)), clip_on=False
        )
        properties: dict[str, Any] = {
            "ha": "right",
            "va": "top",
            "rotation": 90,
            "fontsize": "small",
        }
        ax.annotate(
            "edit", (0, 1), (-1, -2), xycoords=line, textcoords="offset points", **properties
        )


def set_title(ax: Axes, text: str) -> Axes:
    """Set the title of `ax` to `text`, wrapped at the width of `ax` instead of the figure's."""
    line_length = max(20, int(_CHARACTERS_PER_INCH * ax.bbox.width / ax.figure.dpi))
    ax.set_title(
        "\n".join(map(escape_label, textwrap.wrap(text, line_length))),
        loc="left",
        fontsize="medium",
    )
    return ax


def add_note(ax: Axes, text: str, side: str = "left") -> None:
    """Write `text` in the top corner of `ax` on `side` ("left" or "right"), below earlier notes."""
    x = 0.01 if side == "left" else 0.99
    note_count = sum(artist.get_gid() == side for artist in ax.texts)
    properties: dict[str, Any] = {"ha": side, "va": "top", "fontsize": "small", "gid": side}
    ax.text(x, 0.99, "\n" * note_count + text, transform=ax.transAxes, **properties)


def make_legend_entry(
    label: str, colour: Any = GREY, symbol: str = "-", **properties: Any
) -> Line2D:
    """Make a legend entry with `label` and `colour`.

    `symbol` is a line style, or a marker without a line. `properties` go to `Line2D`.
    """
    properties |= (
        {"linestyle": symbol} if symbol in Line2D.lineStyles else {"marker": symbol, "ls": ""}
    )
    return Line2D([], [], label=escape_label(label), color=colour, **properties)


def make_class_entries(names: Sequence[str], priority: Any = None) -> list[Artist]:
    """Make legend entries for the class `names`, up to a limit, by `priority` (classes,)."""
    order = np.arange(len(names)) if priority is None else np.argsort(-priority, kind="stable")
    colours = get_class_colours(len(names))
    hidden_count = len(names) - _MAX_LEGEND_CLASSES
    entries = [
        make_legend_entry(names[k], colours[k], linewidth=2.2)
        for k in sorted(order[:_MAX_LEGEND_CLASSES])
    ]
    return [
        *entries,
        *[make_legend_entry(f"and {hidden_count:,} more", symbol="")] * (hidden_count > 0),
    ]


def add_class_legend(ax: Axes, run: Run, extra_entries: Sequence[Artist] = ()) -> Axes:
    """Add a legend of the classes of `run` and `extra_entries` to `ax`."""
    return add_legend(
        ax, [*make_class_entries(run.class_names, run.spectral_weights[-1]), *extra_entries]
    )


def add_legend(ax: Axes, handles: Sequence[Artist]) -> Axes:
    """Add a legend of `handles` below `ax`, where it hides no data."""
    if len(captions := _captions.get(ax, [])) > 1:
        run_entries = [
            make_legend_entry(text, FOREGROUND, LINE_STYLES[k % len(LINE_STYLES)])
            for k, text in enumerate(captions)
        ]
        handles = [*handles, *run_entries]
    if handles:
        ax.legend(
            handles=handles,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=5.2,
            **choose_legend_layout(handles, ax.bbox.width / ax.figure.dpi),
        )
    return ax


def choose_legend_layout(handles: Sequence[Artist], width_inches: float) -> dict[str, Any]:
    """Return legend options that put `handles` in as many columns as fit `width_inches`."""
    widths = [0.5 + 0.06 * len(str(handle.get_label())) for handle in handles]
    for row_count in range(1, len(widths) + 1):
        columns = np.array_split(widths, math.ceil(len(widths) / row_count))
        if sum(column.max() for column in columns) <= 1.15 * width_inches:
            break
    properties = {"frameon": False, "fontsize": "small", "handlelength": 1.8, "columnspacing": 1.3}
    return properties | {"ncols": len(columns)}
