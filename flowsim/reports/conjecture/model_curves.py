"""The wide model's curve through a series' measurements, out to m = ∞."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from scipy.interpolate import PchipInterpolator

from flowsim.plots.labels import add_note, make_legend_entry
from flowsim.plots.style import GREY
from flowsim.reports.conjecture.model import get_wide_model
from flowsim.reports.conjecture.plot_primitives import transform_width
from flowsim.reports.conjecture.samples import Series
from flowsim.wide.scope import MAX_GROWING_FRACTION

_KNOT_COUNT = 9  # the curve is smooth on its axis, so a few widths suffice for interpolation
_MAX_KNOT_WIDTH = 1e60
_BAND_STYLE: dict[str, Any] = {"alpha": 0.18, "linewidth": 0}


def draw_model_curves(
    ax: Axes,
    series: Series,
    select: Callable[[np.ndarray], np.ndarray],
    colours: Sequence[Any],
    by_delta: bool = False,
) -> list[Any]:
    """Draw on `ax` the model's curves for `series` in `colours`, and return legend entries.

    `select` maps the model's (deltas, classes + 1) to one value for each curve. Curves are by
    class, or by δ if `by_delta` is set. A curve reaches m = ∞ only if the runs follow the model.
    """
    model = get_wide_model(series)
    delta_index = series[0].thresholds.delta_index
    min_width = max(
        series[0].width, model.predict_growing(series[-1].width).sum() / MAX_GROWING_FRACTION
    )
    roots = np.linspace(math.log(min_width) ** -0.5, math.log(_MAX_KNOT_WIDTH) ** -0.5, _KNOT_COUNT)
    widths = [*np.exp(roots**-2), math.inf]
    knots = [[select(part) for part in model.predict(width)] for width in widths]
    x = np.linspace(transform_width(min_width), 0, 200)
    curves = PchipInterpolator(transform_width(widths), knots)(x)
    for index, colour in enumerate(colours):
        follows = model.is_followed[index if by_delta else delta_index]
        is_drawn = x <= (0 if follows else transform_width(series[-1].width))
        mean, low, high = curves[is_drawn, :, index].T
        ax.fill_between(x[is_drawn], low, high, color=colour, **_BAND_STYLE)
        ax.plot(x[is_drawn], mean, color=colour, linewidth=1.2)
        if follows:
            ax.plot(0, mean[-1], "D", color=colour, markerfacecolor="white", markersize=4.5)
    if not model.is_followed[delta_index]:
        reason = (
            "the runs do not follow the model"
            if model.tested_samples
            else "too narrow to test the model"
        )
        add_note(ax, reason, "right")
    return [
        make_legend_entry("measured", GREY, "o", markersize=3.2),
        make_legend_entry("wide model", linewidth=1.2),
        Patch(color=GREY, label="its interval for a run", **_BAND_STYLE),
        make_legend_entry("its limit", GREY, "D", markerfacecolor="w", markersize=4.5),
    ]
