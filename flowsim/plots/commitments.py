"""Figures of how many neurons are pure, and of when they commit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from flowsim.analysis.history import History, merge_timelines
from flowsim.measures.commitment import compute_commitments
from flowsim.measures.timeline import Timeline
from flowsim.network.run import Run
from flowsim.network.summary import get_decayed_mask
from flowsim.plots.labels import (
    accept_run_list,
    add_class_legend,
    add_legend,
    add_note,
    count_drawn_runs,
    get_line_properties,
    get_timeline,
    label_axes,
    make_class_entries,
    make_legend_entry,
    set_title,
)
from flowsim.plots.style import FOREGROUND, PALETTE_SIZE, extend_y_limits, get_class_colours
from flowsim.plots.time_axis import time_axis
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA

_BIN_COUNT = 40
_SHADE_STYLE: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}
_BAR_STYLE: dict[str, Any] = {
    "linewidth": 2.5,
    "solid_capstyle": "butt",
    "marker": "_",
    "markersize": 5,
}
_BAR_GAP = 0.09  # inches
_CURVE_POINTS = 600


@accept_run_list
def commitment(ax: Axes, run: Run, delta: float = DEFAULT_DELTA) -> Axes:
    """Draw on `ax` the fraction of the neurons of `run` that are `delta`-pure for each class.

    The part that loses purity later is shaded. Many classes are stacked instead. A run that reached
    the limit shows its bounds on the right.
    """
    colours = get_class_colours(len(run.class_names))
    line_properties = get_line_properties(ax, run)
    grid = get_timeline(run).build_grid(_CURVE_POINTS) if run.log_time[-1] > 0 else run.log_time
    pure, committed = run.commitments(delta).compute_curves(grid)
    extra_entries: list[Artist] = []
    if len(colours) > PALETTE_SIZE:
        if not count_drawn_runs(ax):  # a second stacked plot would hide the first
            ax.stackplot(grid, pure.T, colors=colours, edgecolor="white", linewidth=0.2)
        colours = []
    for index, colour in enumerate(colours):
        ax.fill_between(grid, committed[:, index], pure[:, index], color=colour, **_SHADE_STYLE)
        ax.plot(grid, pure[:, index], color=colour, linewidth=1.7, **line_properties)
    if len(colours) != 1:
        ax.plot(grid, pure.sum(axis=1), color=FOREGROUND, linewidth=0.8, **line_properties)
        extra_entries.append(make_legend_entry("any class", FOREGROUND, linewidth=0.8))
    if colours and (pure > committed).any():
        extra_entries.append(Patch(color=FOREGROUND, label="loses purity later", **_SHADE_STYLE))
    extra_entries += _draw_live(ax, run, delta, grid, colours)
    if not (y_max := pure.sum(axis=1).max()):
        add_note(ax, "no neuron is pure at any time")
    if run.status == "limit":
        y_max = max(y_max, _draw_bounds(ax, run, delta, colours))
        extra_entries.append(
            make_legend_entry("bounds, t → ∞", FOREGROUND, "|", markersize=9, markeredgewidth=2.5)
        )
    extend_y_limits(ax, 0, min(1.02, 1.1 * y_max) or 1)
    return add_class_legend(
        label_axes(ax, run, f"fraction pure (δ = {float(delta):g})"), run, extra_entries
    )


def times(ax: Axes, run: Run | Sequence[Run], delta: float = DEFAULT_DELTA) -> Axes:
    """Draw on `ax` the histogram of commitment times at `delta`, stacked by class.

    `run` is one run, or several on one group, which are pooled.
    """
    runs = [run] if isinstance(run, Run) else run
    histories = [History(single_run, delta) for single_run in runs]
    draw_histogram(ax, histories, merge_timelines(histories))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.set_ylabel(f"commitments (δ = {float(delta):g})")
    set_title(ax, runs[0].caption() if len(runs) == 1 else f"{len(runs):,} runs")
    return add_legend(ax, make_class_entries(runs[0].class_names, runs[0].spectral_weights[-1]))


def draw_histogram(
    ax: Axes, histories: Sequence[History], timeline: Timeline, neuron_weight: float = 1
) -> None:
    """Draw on `ax` the commitment times of `histories`, in bins of equal width on `timeline`.

    Each neuron adds `neuron_weight` to its bin. Neurons that are pure from the start are counted in
    a note instead.
    """
    if len({tuple(history.class_names) for history in histories}) > 1:
        raise InputError("only runs on one group can be pooled; give the others their own Axes")
    log_times = np.concatenate([history.commitments.log_time for history in histories])
    classes = np.concatenate([history.commitments.class_index for history in histories])
    neuron_counts = np.concatenate([history.commitments.counts for history in histories])
    edges = timeline.build_grid(_BIN_COUNT + 1)
    baseline = np.zeros(_BIN_COUNT)
    for index, colour in enumerate(get_class_colours(len(histories[0].class_names))):
        in_class = (classes == index) & (log_times > 0)
        if (
            counts := neuron_weight
            * np.histogram(log_times[in_class], edges, weights=neuron_counts[in_class])[0]
        ).any():
            ax.stairs(
                baseline + counts, edges, baseline=baseline, fill=True, color=colour, linewidth=0
            )
            baseline = baseline + counts
    extend_y_limits(ax, 0, 1.25 * max(baseline.max(), neuron_weight))
    add_note(
        ax,
        f"pure from the start: {neuron_counts @ (log_times == 0):,} of {neuron_counts.sum():,}",
        "right",
    )
    add_note(ax, f"not committed: {neuron_counts @ (classes < 0):,}", "right")
    time_axis(ax, timeline, histories[0].settings.training.time_label)


def _draw_live(
    ax: Axes, run: Run, delta: float, grid: np.ndarray, colours: list[str]
) -> list[Artist]:
    """Draw the curves of the neurons that do not decay: by class, or in total without `colours`."""
    if (decayed := get_decayed_mask(run)) is None or not decayed.any():
        return []
    if (is_decayed := decayed[run.commitments(delta).committed]).any():
        add_note(
            ax,
            f"{is_decayed.sum():,} of the {len(is_decayed):,} that end pure have decayed",
        )
    live = compute_commitments(run.log_time, run.shares * ~decayed[:, None], delta, run.class_names)
    pure = live.compute_curves(grid)[0]
    line_properties = get_line_properties(ax, run)
    line_properties |= {"linestyle": ":", "linewidth": 1.7}
    curves = pure.T if colours else [pure.sum(axis=1)]
    for curve, colour in zip(curves, colours or [FOREGROUND], strict=True):
        ax.plot(grid, curve, color=colour, **line_properties)
    return [make_legend_entry("live neurons only", FOREGROUND, ":")]


def _draw_bounds(ax: Axes, run: Run, delta: float, colours: list[str]) -> float:
    """Draw the bounds beside the axis, by class and in total. Return the largest upper bound."""
    columns = list(range(len(colours)))
    if len(colours) != 1:
        columns = [*columns, -1]
        colours = [*colours, FOREGROUND]
    lows, highs = (bound[columns] for bound in run.multiplicity_bounds(delta, any_class=True))
    first_slot = 2 + count_drawn_runs(ax) * (len(colours) + 1)
    for slot, (low, high, colour) in enumerate(zip(lows, highs, colours, strict=True), first_slot):
        shift = ScaledTranslation(_BAR_GAP * slot, 0, ax.figure.dpi_scale_trans)
        transform = ax.get_yaxis_transform() + shift
        ax.plot([1, 1], [low, high], color=colour, transform=transform, clip_on=False, **_BAR_STYLE)
    return highs.max()
