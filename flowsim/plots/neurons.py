"""Figures with a curve or a row for each neuron."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from flowsim.measures.commitment import find_pure_class
from flowsim.measures.timeline import interpolate_frames
from flowsim.network.run import Run
from flowsim.plots.labels import (
    accept_run_list,
    add_class_legend,
    add_note,
    get_line_properties,
    get_timeline,
    label_axes,
    make_legend_entry,
)
from flowsim.plots.style import FOREGROUND, GREY, extend_y_limits, get_class_colours
from flowsim.support.options import DEFAULT_DELTA

_MAX_CURVES = 400  # more neurons only make a figure darker and slower
_LARGEST_COUNT = 40  # the largest neurons determine the logits, and a sample would miss them
_HEATMAP_COLUMNS = 240
MIXED_SATURATION = 0.45  # the largest colour saturation of a neuron that is not pure


@accept_run_list
def purity(ax: Axes, run: Run, delta: float = DEFAULT_DELTA) -> Axes:
    """Draw on `ax` the largest share of each neuron of `run`, coloured by its class at `delta`."""
    indices = select_neurons(run)
    threshold = 1 - float(delta)
    values = run.shares[:, indices].max(axis=-1)
    extra_entries = _draw_neurons(ax, run, indices, values, delta)
    extra_entries.append(
        ax.axhline(threshold, c=FOREGROUND, lw=0.9, ls="--", label=f"pure: {threshold:g}")
    )
    extend_y_limits(ax, min(values.min(), threshold) - 0.02, 1.01)
    return add_class_legend(
        label_axes(ax, run, _format_y_label("largest share", run)), run, extra_entries
    )


@accept_run_list
def norms(ax: Axes, run: Run, delta: float = DEFAULT_DELTA) -> Axes:
    """Draw on `ax` the norm of each neuron of `run`, coloured by its final class at `delta`."""
    indices = select_neurons(run)
    values = run.norms[:, indices].astype(float)
    positive = values[(values > 0) & np.isfinite(values)]
    if len(positive) and (positive.max() > 3 * positive.min() or ax.get_yscale() == "log"):
        # Decayed neurons fall by hundreds of decades, and would flatten all the others.
        y_min = 1e-6 * (values[0].max() or positive.max())
        extend_y_limits(ax, max(positive.min() / 1.5, y_min), 1.5 * positive.max())
        if ax.get_ylim()[0] > 0:
            ax.set_yscale("log")
        values = np.maximum(values, y_min / 1e6)
    else:
        extend_y_limits(ax, 0, 1.1 * positive.max(initial=0) or 1)
    if zero_count := np.count_nonzero(run.norms[-1] == 0):
        add_note(ax, f"{zero_count:,} of the neurons are zero")
    extra_entries = _draw_neurons(ax, run, indices, values, delta)
    return add_class_legend(
        label_axes(ax, run, _format_y_label("neuron norm", run)), run, extra_entries
    )


def heatmap(ax: Axes, run: Run, delta: float = DEFAULT_DELTA) -> Axes:
    """Draw on `ax` a row for each neuron of `run`, in the colour of its largest class.

    A row is pale while the neuron is not `delta`-pure. Rows are sorted by the largest class at the
    end, and then by how long the neuron is pure.
    """
    width, class_count = run.shares.shape[1:]
    # An even sample, without the largest neurons in addition, so that areas are fractions.
    indices = _sample_evenly(run.counts, min(width, _MAX_CURVES))
    edges = get_timeline(run).build_grid(2 * _HEATMAP_COLUMNS + 1)
    shares = interpolate_frames(
        np.log1p(run.log_time), run.shares[:, indices], np.log1p(edges[1::2])
    )
    leading = shares.argmax(-1)
    largest = shares.max(-1)
    pure = find_pure_class(shares, delta) >= 0
    order = np.lexsort((-largest[-1], -pure.sum(axis=0), ~pure[-1], leading[-1]))
    excess_share = ((largest - 1 / class_count) / max(1 - 1 / class_count, 0.5)).clip(0)
    saturation = np.where(pure, 1, MIXED_SATURATION * excess_share)[..., None]
    image = 1 - saturation * (1 - to_rgba_array(get_class_colours(class_count))[leading, :3])
    rows = np.arange(len(indices) + 1)
    ax.pcolormesh(edges[::2], rows, image[:, order].swapaxes(0, 1), rasterized=True)
    ax.set_ylim(len(indices), 0)
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    pale_entry = Patch(
        color=FOREGROUND, alpha=0.2, lw=0, label=f"pale: not pure (δ = {float(delta):g})"
    )
    return add_class_legend(
        label_axes(ax, run, _format_y_label("neurons, sorted", run)), run, [pale_entry]
    )


def select_neurons(run: Run, max_count: int = _MAX_CURVES) -> np.ndarray:
    """Select up to `max_count` neuron indices of `run`: the largest, and an even sample."""
    final_norms = run.norms[-1]
    if len(final_norms) <= max_count:
        return np.arange(len(final_norms))
    largest_count = min(_LARGEST_COUNT, max_count // 2)
    largest = np.argpartition(final_norms, -largest_count)[-largest_count:]
    other_indices = np.delete(np.arange(len(final_norms)), largest)
    return np.concatenate(
        [
            other_indices[_sample_evenly(run.counts[other_indices], max_count - largest_count)],
            largest,
        ]
    )


def _sample_evenly(counts: np.ndarray, size: int) -> np.ndarray:
    """Return `size` evenly spaced indices, where neuron i has the weight `counts[i]`."""
    cumulative_counts = np.cumsum(counts)
    return cumulative_counts.searchsorted((np.arange(size) + 0.5) * cumulative_counts[-1] / size)


def _format_y_label(name: str, run: Run) -> str:
    drawn_count = min(run.norms.shape[1], _MAX_CURVES)
    width = run.settings.width
    return name if drawn_count == width else f"{name} ({drawn_count} of {width:,.7g})"


def _draw_neurons(
    ax: Axes, run: Run, indices: np.ndarray, values: np.ndarray, delta: float
) -> list[Artist]:
    """Draw each column of `values` (frames, indices). Return the legend entry for grey, if used."""
    classes = find_pure_class(run.shares[-1, indices], delta)
    # Draw the neurons that are not pure first, and the rarest classes last.
    order = np.lexsort((-np.bincount(classes + 1)[classes + 1], classes >= 0))
    colours = np.array([*get_class_colours(len(run.class_names)), GREY])[classes[order]].tolist()
    points = np.stack(np.broadcast_arrays(run.log_time, values.T[order]), axis=-1)
    if len(run.log_time) == 1:
        ax.scatter(points[:, 0, 0], points[:, 0, 1], s=12, c=colours, clip_on=False)
    else:
        is_sparse = len(indices) <= 32
        properties: dict[str, Any] = {
            "linewidths": 1.2 if is_sparse else 0.6,
            "alpha": 0.9 if is_sparse else 0.55,
        }
        lines = LineCollection(
            list(points), colors=colours, **properties, **get_line_properties(ax, run)
        )
        ax.add_collection(lines, autolim=False)
    return [make_legend_entry("not pure at the end", linewidth=2.2)] if (classes < 0).any() else []
