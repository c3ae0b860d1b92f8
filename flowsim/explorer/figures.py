"""Figures that no control changes, as the plain dictionaries that plotly.js takes."""

import html
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from flowsim.measures.timeline import Timeline
from flowsim.plots.time_axis import format_tick, select_ticks

type Figure = dict[str, Any]

_TICK_CAPACITY = 9  # see `select_ticks`; for a panel of a third of a laptop's screen


def escape_label(text: str) -> str:
    """Escape `text` for plotly.js, which interprets HTML tags, entities and %{...} in labels."""
    return html.escape(text, quote=False).replace("%", "&#37;")


def make_line(name: str, x: np.ndarray, y: np.ndarray, colour: str, **line: Any) -> dict[str, Any]:
    """Make the trace `name` of `y` against `x` (points,), in `colour` and the style `line`."""
    return {
        "name": escape_label(name),
        "x": np.asarray(x, float),
        "y": np.asarray(y, float),
        "mode": "lines" if len(x) > 1 else "markers",
        "line": {"color": colour, "width": 1.7, **line},
    }


def make_figure(
    name: str, title: str, traces: Iterable[dict[str, Any]], /, **y_axis: Any
) -> Figure:
    """Make a figure of `traces` against time, with `title` and the plotly.js options `y_axis`.

    Figures with the same `name` share a checkbox.
    """
    return {"name": name, "title": title, "traces": list(traces), "y_axis": y_axis}


def make_time_axis(timeline: Timeline, label: str) -> dict[str, Any]:
    """Make the x axis for positions on `timeline`, with the title `label` in mathtext."""
    ticks = [
        tick
        for tick in select_ticks(timeline, 0, timeline.end, _TICK_CAPACITY)
        if tick <= timeline.end * (1 + 1e-9)
    ]
    return {
        "title": {"text": convert_mathtext(label)},
        "range": [0, float(timeline.get_position(timeline.end))],
        "tickvals": [float(timeline.get_position(tick)) for tick in ticks],
        "ticktext": [convert_mathtext(format_tick(timeline, tick)) for tick in ticks],
        "tickangle": 0,
    }


def convert_mathtext(label: str) -> str:
    """Convert the `label` of a static figure, whose only markup is an exponent, to plotly.js's."""
    plain = re.sub(r"\\mathrm|[${}]", "", label).replace("-", "−") if "$" in label else label
    return re.sub(r"\^(.*)", r"<sup>\1</sup>", plain)


def thin_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`, with the first and last."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)
